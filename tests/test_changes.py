"""Appends, deletes, transactions and rebalancing."""

import gc
import os
import pickle
import subprocess
import sys

import h5py
import numpy as np
import psutil
import pyarrow as pa
import pytest
from samples import on_earth
from storage_checks import (
    assert_exact,
    beside,
    contents,
    expected,
    finish,
    labelled,
    plain_contents,
    start,
    stored,
)

import kdstore
from kdstore.changes import merging


@pytest.fixture
def index(path):
    return kdstore.build(path, labelled(range(100)))


def test_deleted_stays_deleted(path):
    index = kdstore.build(path, [[0, 0]])
    assert (index.delete([0, 0]), index.delete(0)) == (1, 0)
    index.append([9, 9])
    index.rebalance()

    assert stored(path) == {1: (9, 9)} and index.delete(0) == 0
    with pytest.raises(KeyError):
        index.get(0)


def test_points_appended_one_by_one_answer_as_if_built_at_once(path):
    points = [(3, 6), (17, 15), (13, 15), (6, 12), (9, 1), (2, 7), (10, 19)]
    index = kdstore.build(path, np.empty((0, 2)))

    assert [index.append(point) for point in points] == [range(i, i + 1) for i in range(7)]
    assert_exact(index, points, k=7)


def test_merges_keep_segments_few_and_the_file_small(path, rng):
    points = rng.random((60_000, 2))
    index = kdstore.build(path, points[:500])
    for start_ in range(500, len(points), 500):
        index.append(points[start_ : start_ + 500])
        info = index.info()
        assert info["segments"] <= 5 and info["file_bytes"] < 2.2 * 26 * len(index) + 300_000
    assert_exact(index, points)

    index.delete(range(15_000))
    assert (index.info()["deleted"], index.info()["dead_bytes"]) == (0, 0)


def test_runs_of_deletes_merge_and_lose_none(path, rng):
    points, order = rng.random((40_000, 2)), rng.permutation(40_000)
    kdstore.build(path, points)
    index = kdstore.open(path, "r+", auto_rebalance=False)
    for stop in [9000, 10_500, 10_501, 10_510, 12_000, 30_000]:
        live = len(index)
        assert index.delete(order[:stop]) == live - (40_000 - stop)
        assert_exact(index, points[np.sort(order[stop:])], np.sort(order[stop:]))


@pytest.mark.parametrize("ids", [[1, 100], [-1], np.ones(100, bool), [1.5], None])
def test_a_bad_delete_deletes_nothing(index, path, ids):
    with pytest.raises(kdstore.KDStoreError):
        index.delete(ids)
    assert stored(path) == expected(range(100)) and beside(path) == []


def test_a_change_of_nothing_writes_nothing(index, path):
    original = path.read_bytes()

    assert index.append(labelled([])) == range(100, 100) and index.delete([]) == index.delete(where="x < 0") == 0
    assert path.read_bytes() == original


@pytest.mark.parametrize("spoil", [{"number": [0.5]}, {"number": ["a"]}, {"extra": [1]}, {"name": None}])
def test_an_append_with_lossy_missing_or_unknown_columns_is_refused(index, path, spoil):
    table = {name: values for name, values in (labelled([100]) | spoil).items() if values is not None}
    with pytest.raises(kdstore.InputError, match=next(iter(spoil))):
        index.append(table)
    assert stored(path) == expected(range(100))


@pytest.mark.parametrize("keep", [["number"], []])
def test_columns_that_keep_dropped_are_ignored_on_append(path, keep):
    kdstore.build(path, labelled(range(3)), keep=keep)
    kdstore.open(path, "r+").append(labelled([3]))

    assert stored(path) == {i: row[: 2 + len(keep)] for i, row in expected(range(4)).items()}


def test_a_transaction_is_one_commit_that_queries_do_not_see_early(index, path):
    with index.transaction():
        assert index.append(labelled([100, 101])) == range(100, 102)
        with index.transaction():
            assert index.delete([0, 101]) == 2
        assert index.delete(where=np.arange(index.next_id) == 1) == 1
        assert index.delete(where=np.arange(102) == 2) == 1
        assert contents(index) == stored(path) == expected(range(100))

    assert stored(path) == expected(range(3, 101)) and (index.info()["commit"], index.next_id) == (1, 102)


@pytest.mark.parametrize("memory", ["1GB", 16_000])
@pytest.mark.parametrize(("make", "axis", "period"), [(on_earth, "lat", None), (labelled, "x", 30)])
def test_a_transaction_filters_its_own_rows_in_any_space(path, make, axis, period, memory):
    index = kdstore.build(path, make(range(100)), period=period, memory=memory)
    rows = {i: row for i, row in expected(range(600), make).items() if not (row[0] > 20 or row[3] == "né 500")}
    with index.transaction():
        index.append(make(range(100, 600)))
        assert index.delete(where=f"{axis} > 20 or name == 'né 500'") == 600 - len(rows)

    assert stored(path) == rows


def test_a_failed_call_spoils_its_transaction_even_if_caught(index, path):
    with pytest.raises(kdstore.IndexStateError, match="not committed"), index.transaction():
        index.append(labelled([100]))
        with pytest.raises(KeyError):
            index.delete([999])

    assert index.append(labelled([100])) == range(100, 101) and beside(path) == []


@pytest.mark.parametrize("count", [5, 150, 3000])  # held, then spilled with the next, then spilled at once
@pytest.mark.parametrize("wrap", [dict, pa.table])
def test_the_caller_may_reuse_its_arrays_inside_a_transaction(path, count, wrap):
    index = kdstore.build(path, {"x": [0.0], "y": [0.0], "value": [0.0]}, memory=16_000)
    buffer = np.empty(count)
    with index.transaction():
        for value in (1, 2):
            buffer[:] = value
            index.append(wrap({"x": buffer, "y": buffer, "value": buffer}))
        points = np.full((count, 2), 3.0)
        index.append(points, values={"value": buffer})
        buffer[:] = points[:] = np.nan

    assert [row for _, row in sorted(stored(path).items())][1:] == sorted([(1, 1, 1), (2, 2, 2), (3, 3, 2)] * count)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_change_from_inside_a_change_is_refused_rather_than_lost(path, on_disk):
    index = kdstore.build(path if on_disk else None, labelled(range(100)))

    def meddle(progress):
        if progress.stage == "building":
            index.append(labelled([999]))

    def meddling():
        yield labelled([100])
        index.append(labelled([999]))

    for call in [lambda: index.rebalance(progress=meddle), lambda: index.append(meddling())]:
        with pytest.raises(kdstore.IndexStateError, match="can't be changed by"):
            call()
    assert index.append(labelled([100])) == range(100, 101)


def test_a_read_only_or_closed_index_refuses_changes(index, path):
    with pytest.raises(kdstore.IndexStateError, match="read-only"):
        kdstore.open(path).delete([0])
    with pytest.raises(kdstore.IndexStateError, match="rebalance"), index.transaction():
        index.rebalance()
    with pytest.raises(kdstore.IndexStateError, match="closed"), index.transaction():
        index.delete([0])
        index.close()
    with pytest.raises(kdstore.IndexStateError, match="closed"):
        index.delete([0])
    assert stored(path) == expected(range(100)) and beside(path) == []


def test_a_failed_automatic_rebalance_only_warns(index, path, monkeypatch):
    def fail(*_):
        raise MemoryError("no room")

    monkeypatch.setattr(merging, "merge", fail)
    with pytest.warns(kdstore.RebalanceWarning, match="committed.*no room") as heard:
        assert index.append(labelled(range(100, 200))) == range(100, 200)

    assert heard[0].filename == __file__ and stored(path) == contents(index) == expected(range(200))


def test_results_and_iterators_keep_their_snapshot(index, path):
    found, records = index.nearest([0, 0], k=2), index.iter_records()
    wanted = found.ids.tolist()
    index.delete(wanted)
    index.rebalance()
    index.close()
    path.unlink()

    assert found["number"].tolist() == wanted
    assert np.concatenate([piece["number"] for piece in records]).tolist() == list(range(100))


def test_a_pickle_reopens_read_only_until_the_contents_change(index):
    frozen = pickle.dumps(index)
    index.rebalance()
    twin = pickle.loads(frozen)
    assert contents(twin) == expected(range(100)) and len(frozen) < 500
    with pytest.raises(kdstore.IndexStateError):
        twin.delete([0])

    index.delete([0])
    with pytest.raises(kdstore.StaleIndexError):
        pickle.loads(frozen)


def test_ids_past_32_bits_and_offsets_past_4_gib_are_exact(index, path):
    snapshot, first = index._view.snapshot, 2**32 + 5
    index._store.commit(snapshot, snapshot.state._replace(commit=1, next_id=first), list(snapshot.groups), [])
    os.truncate(path, 2**32 + 12345)  # as a killed append of 4 GiB would, but taking no room
    ids = [*range(1, 100), *range(first, first + 49)]
    with kdstore.open(path, "r+", auto_rebalance=False) as index:
        assert index.append(labelled(range(first, first + 50))) == range(first, first + 50)
        assert index.delete([0, first + 49, 2**31]) == 2
        assert path.stat().st_size > 2**32
        for _ in range(2):
            assert stored(path) == plain_contents(path) == expected(ids)
            assert_exact(index, [row[:2] for row in expected(ids).values()], ids, k=60)
            index.rebalance()


def test_reading_creates_and_changes_nothing(index, path):
    def state():
        return [(s.st_mtime_ns, s.st_ctime_ns, s.st_size) for s in (path.stat(), path.parent.stat())]

    path.chmod(0o444)
    path.parent.chmod(0o555)
    before = state()
    try:
        with kdstore.open(path) as reader:
            reader.refresh()
            reader.verify()
            assert reader.nearest([0, 0], where="number > 0").found.all()
        assert state() == before and beside(path) == []
    finally:
        path.parent.chmod(0o755)


def test_no_descriptor_outlives_its_index(index, path):
    def use():
        with kdstore.open(path, "r+", memory=16_000) as other:
            other.append(labelled(range(500)))
            other.nearest([0, 0])["name"]
            with pytest.raises(KeyError):
                other.delete([10**9])
            other.rebalance()
            other.verify()

    use()
    gc.collect()
    gc.disable()
    try:
        before = psutil.Process().num_fds()
        use()
        assert psutil.Process().num_fds() == before
    finally:
        gc.enable()


def test_many_unmerged_commits_hold_few_descriptors(path):
    kdstore.build(path, [[0, 0]])
    index, before = kdstore.open(path, "r+", auto_rebalance=False), psutil.Process().num_fds()
    for i in range(1, 70):
        index.append([i, 0])

    assert psutil.Process().num_fds() <= before + 33
    assert_exact(index, [[i, 0] for i in range(70)])


def test_unmerged_commits_leave_a_file_in_proportion_to_its_contents(path):
    kdstore.build(path, [[0, 0]])
    index, reader, copy = kdstore.open(path, "r+", auto_rebalance=False), kdstore.open(path), path.with_name("copy.h5")
    for i in range(1, 150):
        index.append([i, 0])
    index.save(copy)

    assert index.info()["segments"] == 150
    assert path.stat().st_size < 4 * copy.stat().st_size
    index.verify()
    assert_exact(reader, [[0, 0]])
    reader.refresh()
    assert_exact(reader, [[i, 0] for i in range(150)])


def test_changes_work_inside_an_h5py_callback_and_while_python_exits(path):
    with h5py.File(path.with_name("tiles.h5"), "w") as file:
        file["a"], file["b"] = [[1.0, 1.0]], [[2.0, 2.0]]
    script = """
        import atexit, threading
        index = kdstore.build(path, [[0, 0]])
        with h5py.File(sys.argv[2]) as file:
            file.visititems(lambda _, tile: index.append(tile) and None)
        threading.Thread(target=lambda: (threading.main_thread().join(), index.append([3, 3]))).start()
        atexit.register(index.append, [4, 4])
    """
    finish(start(script, path, path.with_name("tiles.h5")))

    assert stored(path) == {i: (i, i) for i in range(5)}


def test_opening_imports_neither_hdf5_nor_the_compiler(index, path):
    script = f"import sys, kdstore; kdstore.open({str(path)!r}).info(); print({{'h5py', 'numba'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
