"""One writer at a time, and readers that never wait or see half a commit."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from storage_checks import beside, contents, expected, finish, labelled, plain_contents, start, stored

import kdstore
from kdstore.system import disk
from kdstore.system.threads import in_order, share_out


@pytest.fixture
def index(path):
    return kdstore.build(path, labelled(range(100)))


def test_two_writer_processes_and_a_reader_lose_nothing(path):
    reader = kdstore.build(path, labelled([]))
    script = """
        index, base = kdstore.open(path, "r+", timeout=None), int(sys.argv[2])
        print("ready")
        input()
        for batch in range(30):
            print(index.append(labelled(range(base + 5 * batch, base + 5 * batch + 5))).start)
            if batch % 8 == 7:
                index.rebalance()
            time.sleep(0.002)
    """
    writers = {base: start(script, path, base) for base in (0, 1000)}
    assert [writer.stdout.readline() for writer in writers.values()] == ["ready\n"] * 2
    for writer in writers.values():
        print(file=writer.stdin, flush=True)
    seen = {}
    while any(writer.poll() is None for writer in writers.values()):
        reader.refresh()
        reader.verify()
        rows = contents(reader)
        assert len(rows) % 5 == 0 and seen.items() <= rows.items()
        seen = rows

    wanted = {}
    for base, writer in writers.items():
        ids = [int(first) + offset for first in finish(writer).split() for offset in range(5)]
        wanted |= zip(ids, expected(range(base, base + 150)).values(), strict=True)
    assert len(wanted) == 300 and stored(path) == plain_contents(path) == wanted and beside(path) == []


@pytest.mark.parametrize("on_disk", [False, True])
def test_threads_share_one_index(path, on_disk):
    index = kdstore.build(path if on_disk else None, labelled([]))

    def work(number):
        ids = index.append(labelled([number]))
        index.refresh()
        return index.get(ids)["number"].tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(40))) == [[number] for number in range(40)]
    assert sorted(row[2] for row in contents(index).values()) == list(range(40))


def test_a_write_first_moves_to_the_newest_commit(index, path):
    other = kdstore.open(path, "r+")
    other.append(labelled([100]))
    other.rebalance()

    assert len(index) == 100 and index.append(labelled([101])) == range(101, 102)
    assert contents(index) == expected(range(102))


def test_a_second_writer_times_out_even_through_a_link_and_readers_do_not_wait(index, path):
    link = path.with_name("link.h5")
    link.symlink_to(path)
    with index.transaction():
        index.delete([0])
        for name in [path, link]:
            with pytest.raises(kdstore.IndexLockedError, match="0.02 s"):
                kdstore.open(name, "r+", timeout=0.02).delete([1])
        assert stored(path) == expected(range(100))

    assert stored(path) == expected(range(1, 100)) and beside(path) == ["link.h5"]


def test_another_thread_does_not_join_a_transaction(index, path):
    index = kdstore.open(path, "r+", timeout=0.02)
    with index.transaction(), ThreadPoolExecutor(1) as pool:
        assert isinstance(pool.submit(index.delete, [1]).exception(), kdstore.IndexLockedError)
    assert len(index) == 100


def test_a_replaced_index_is_stale_but_still_readable(index, path):
    kdstore.build(path, labelled(range(5)), overwrite=True)
    for call in [index.refresh, index.rebalance, lambda: index.append(labelled([100]))]:
        with pytest.raises(kdstore.StaleIndexError):
            call()

    assert contents(index) == expected(range(100)) and stored(path) == expected(range(5)) and beside(path) == []


@pytest.mark.parametrize("fate", ["append", "rebalance", "overwrite", "junk", "unlink"])
def test_verify_checks_its_own_snapshot_whatever_became_of_the_path(index, path, fate):
    reader = kdstore.open(path)
    {
        "append": lambda: index.append(labelled([100])),
        "rebalance": index.rebalance,
        "overwrite": lambda: kdstore.build(path, [[1, 2]], overwrite=True),
        "junk": lambda: (path.unlink(), path.write_text("junk")),
        "unlink": path.unlink,
    }[fate]()

    reader.verify()
    assert contents(reader) == expected(range(100))


def test_overwriting_waits_for_a_writer_and_keeps_writers_out(index, path, monkeypatch):
    with monkeypatch.context() as patch, index.transaction():
        patch.setattr("kdstore.index.TIMEOUT", 0.02)
        index.delete([0])
        with pytest.raises(kdstore.IndexLockedError):
            kdstore.build(path, labelled(range(5)), overwrite=True)
    assert stored(path) == expected(range(1, 100))

    impatient, rename = kdstore.open(path, "r+", timeout=0), disk.rename

    def race(*arguments):
        with pytest.raises(kdstore.IndexLockedError):
            impatient.delete([1])
        rename(*arguments)

    monkeypatch.setattr(disk, "rename", race)
    kdstore.build(path, labelled(range(5)), overwrite=True)
    assert stored(path) == expected(range(5)) and beside(path) == []


@pytest.mark.parametrize("change", ["append", "rebalance"])
def test_a_file_moved_into_place_during_a_change_is_not_harmed(index, path, change):
    other, once = path.with_name("other.h5"), threading.Lock()
    kdstore.build(other, labelled(range(5)))

    def move(_):
        if once.acquire(blocking=False):
            os.replace(other, path)

    with pytest.raises(kdstore.StaleIndexError):
        index.append(labelled([100]), progress=move) if change == "append" else index.rebalance(progress=move)
    assert stored(path) == expected(range(5)) and beside(path) == []


def test_a_child_forked_in_a_transaction_neither_commits_nor_unlocks_it(index, path):
    script = """
        index = kdstore.open(path, "r+", timeout=0.02)
        try:
            with index.transaction():
                index.append(labelled([100]))
                if os.fork():
                    os.wait()
                    try:
                        kdstore.open(path, "r+", timeout=0).delete([0])
                    except kdstore.IndexLockedError:
                        print(len(kdstore.open(path)), True)
                else:
                    try:
                        index.append(labelled([999]))
                    except kdstore.IndexLockedError:
                        print("locked", len(index))
        except kdstore.IndexStateError as error:
            print("forked" in str(error))
    """
    assert finish(start(script, path)).splitlines() == ["locked 100", "True", "100 True"]
    assert stored(path) == expected(range(101)) and beside(path) == []


def test_a_child_does_not_keep_the_lock_of_a_parent_that_died(index, path):
    script = """
        index = kdstore.open(path, "r+")
        with index.transaction():
            index.delete([0])
            if not os.fork():
                index.append(labelled([100]))
            os._exit(0)
    """
    finish(start(script, path))  # the child holds the pipes, so this waits for it too

    assert stored(path) == expected(range(101)) and beside(path) == []


def test_work_on_a_pool_stops_once_its_results_are_not_wanted():
    started = threading.Event()

    def endless(start, stop):
        started.set()
        time.sleep((stop - start) / 1000)
        return 0

    def work(item):
        return share_out(lambda: endless, 10**9, workers=1, grain=1) if item else started.wait()

    results = in_order(work, range(9), workers=2)
    before = threading.active_count()
    assert next(results) is True
    results.close()
    assert threading.active_count() == before
