"""The file is plain HDF5, and other HDF5 software can't make kdstore lose anything."""

import gc
import json

import h5py
import numpy as np
import pytest
from storage_checks import (
    SMALL_MEMORY,
    assert_exact,
    every_type,
    expected,
    labelled,
    plain_contents,
    stored,
)

import kdstore
from kdstore.system import host


@pytest.mark.parametrize(("make", "commits"), [(labelled, 90), (every_type, 20)])
def test_plain_h5py_reads_every_one_of_many_random_commits(path, rng, make, commits):
    kdstore.build(path, make(range(50)))
    index, rows, most_groups = kdstore.open(path, "r+", auto_rebalance=False), expected(range(50), make), 0
    for commit in range(commits):
        with index.transaction():
            if rng.random() < 0.8:
                rows |= expected(index.append(make(range(index.next_id, index.next_id + rng.integers(1, 40)))), make)
            if rng.random() < 0.5:
                doomed = rng.integers(index.next_id, size=3).tolist()
                index.delete(doomed)
                rows = {i: row for i, row in rows.items() if i not in doomed}
        with h5py.File(path, "r") as file:
            most_groups = max(most_groups, len(file))
        if commit % 6 == 0 or commit == commits - 1:
            assert plain_contents(path) == rows
        if commit % 25 == 14:  # past 8 links a group changes its form, so cross that line both ways
            index = kdstore.open(path, "r+", auto_rebalance=commit % 50 == 14)
    assert most_groups > 12 and stored(path) == rows


def test_arrays_are_contiguous_and_aligned(path):
    kdstore.build(path, labelled(range(300))).append(labelled([300]))
    with h5py.File(path, "r") as file:
        datasets = [dataset for name in set(file) - {"manifest"} for dataset in file[name].values() if dataset.size]
        assert {(dataset.chunks, dataset.id.get_offset() % 64) for dataset in datasets} == {(None, 0)}


@pytest.mark.parametrize(
    ("place", "is_attribute"),
    [("/", False), ("/", True), ("manifest", True), ("segment_1", False), ("segment_1", True), ("segment_1/ids", True)],
)
def test_objects_added_with_h5py_are_refused_never_dropped(path, place, is_attribute):
    kdstore.build(path, labelled(range(100))).append(labelled([100]))

    def holder(file):
        return file[place].attrs if is_attribute else file[place]

    with h5py.File(path, "r+") as file:
        holder(file)["notes"] = 7
    original, index = path.read_bytes(), kdstore.open(path, "r+")
    assert stored(path) == expected(range(101))
    for call in [index.rebalance, lambda: index.delete([100])]:
        with pytest.raises(kdstore.FormatError, match="didn't write"):
            call()
    assert path.read_bytes() == original

    if host.PINS_MAPPED_FILES:  # h5py truncates
        index.close()
        gc.collect()
    with h5py.File(path, "r+") as file:
        del holder(file)["notes"]
    index = kdstore.open(path, "r+") if host.PINS_MAPPED_FILES else index
    index.append(labelled([101]))
    assert stored(path) == plain_contents(path) == expected(range(102))


def repack(path, **options):
    """Copy everything into a file of the library's default layout, as h5repack does."""
    with h5py.File(path, "r") as source, h5py.File(path.with_name("new.h5"), "w") as target:
        for name, item in source.items():
            if name == "manifest" or not options:
                source.copy(name, target)
                continue
            for array, dataset in item.items():
                target.create_dataset(f"{name}/{array}", data=dataset[()], **options)
    path.with_name("new.h5").replace(path)


def test_a_repacked_file_can_be_read_and_changed(path):
    index = kdstore.build(path, labelled(range(3000)))
    index.append(labelled([3000]))
    index.delete([0])
    if host.PINS_MAPPED_FILES:
        index.close()
    repack(path)
    with h5py.File(path, "r") as file:
        assert any(dataset.id.get_offset() % 8 for dataset in file["segment_1"].values())
    rows = expected(range(1, 3001))

    assert_exact(kdstore.open(path), [row[:2] for row in rows.values()], list(rows))
    assert stored(path) == rows
    index = kdstore.open(path, "r+") if host.PINS_MAPPED_FILES else index
    index.append(labelled([3001]))
    index.append(labelled([3002]))
    assert stored(path) == plain_contents(path) == expected(range(1, 3003))


def test_a_compressed_file_is_refused_with_the_way_to_mend_it(path):
    kdstore.build(path, np.ones((5, 2)))
    repack(path, compression="gzip")

    with pytest.raises(kdstore.FormatError, match="h5repack -f NONE -l CONTI"):
        kdstore.open(path)


@pytest.mark.parametrize("value", [7, 2.5, True, "a long name for a tile.laz", np.datetime64("2020-01-01T00:00:00")])
def test_a_constant_or_missing_column_takes_no_room(path, rng, value):
    points = rng.random((20_000, 2))
    bare = kdstore.build(path, points).info()["file_bytes"]
    values = {"same": np.full(20_000, value), "none": np.ma.masked_array(np.full(20_000, value), True)}
    index = kdstore.build(path, points, values=values, overwrite=True)

    assert index.info()["file_bytes"] <= bare + 8192
    assert {row[2:] for row in plain_contents(path).values()} == {(np.array(value).item(), None)}
    index.append([[0, 0]], values={"same": None, "none": value})
    index.rebalance()
    assert stored(path) == plain_contents(path) and stored(path)[20_000][2:] == (None, np.array(value).item())


def test_values_that_only_look_the_same_are_not_made_one(path):
    index = kdstore.build(path, [[0], [1]], values={"zero": [0.0, -0.0], "text": ["", None], "nan": [np.nan, 1]})

    assert np.signbit(index.get([0, 1])["zero"]).tolist() == [False, True]
    assert [row[2] for row in plain_contents(path).values()] == ["", None]


@pytest.mark.parametrize("kinds", [3, 256, 257, 3000])
def test_repeated_text_is_stored_once(path, rng, kinds):
    names = [None if i == 5 else f"a rather long name of a file, {i % kinds}" for i in range(30_000)]
    index = kdstore.build(path, rng.random((30_000, 1)), values={"name": names}, memory=SMALL_MEMORY * 20)

    assert (
        [row[1] for _, row in sorted(plain_contents(path).items())]
        == names
        == index.get(range(30_000))["name"].tolist()
    )
    assert index.count_within([0], 2, where=f"name == '{names[1]}'") == names.count(names[1])
    assert kinds > 257 or path.stat().st_size < 30_000 * 25


def test_the_version_stands_where_every_release_looks_for_it(path):
    kdstore.build(path, [[0, 0]])
    with h5py.File(path, "r") as file:
        manifest = json.loads(file["manifest"][()].tobytes())

    assert (manifest["format"], manifest["version"]) == ("kdstore", 2)
