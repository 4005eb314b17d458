"""Building: any input, in memory or spilled, gives a sound tree of exactly the points given."""

import os
import pickle
import stat

import h5py
import numpy as np
import pytest
from storage_checks import SMALL_MEMORY, assert_exact, beside, contents, every_type, expected, labelled, stored

import kdstore
from kdstore.system import disk

in_ram_and_spilled = pytest.mark.parametrize("memory", ["1GB", 400_000])


def grid(side):
    return np.indices((side, side), float).reshape(2, -1).T.copy()


def leaves_of(index):
    return [node for node in index.nodes() if node.ids is not None]


@in_ram_and_spilled
@pytest.mark.parametrize("order", ["ascending", "descending"])
def test_ordered_input_makes_as_good_a_tree_as_shuffled(path, rng, memory, order):
    points = grid(200) if order == "ascending" else grid(200)[::-1]
    index = kdstore.build(path, points, memory=memory)
    ordered, shuffled = leaves_of(index), leaves_of(kdstore.build(None, rng.permutation(points)))

    def extent(leaves):
        return sum((leaf.high - leaf.low).sum() for leaf in leaves)

    assert extent(ordered) < 1.25 * extent(shuffled)
    assert max(leaf.depth for leaf in ordered) <= max(leaf.depth for leaf in shuffled) + 2
    assert index.nearest([10.2, 20.1]).points.tolist() == [[10, 20]]
    assert_exact(index, points)


@in_ram_and_spilled
def test_duplicates_make_a_shallow_full_tree(path, memory):
    points = np.column_stack([np.arange(60_000) % 2, np.zeros(60_000)])
    index = kdstore.build(path, points, memory=memory)

    assert index.nearest([0.25, 0], k=3).ids.tolist() == [0, 2, 4]
    assert max(leaf.depth for leaf in leaves_of(index)) <= 13 and index.info()["leaf_fill"] > 0.9
    index.verify()


@pytest.mark.parametrize("count", [1, 2, 31, 32, 33, 256, 257, 2049])
def test_every_size_keeps_every_point(path, rng, count):
    points = rng.random((count, 2))
    assert_exact(kdstore.build(path, points), points)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e151])
@pytest.mark.parametrize("memory", ["1GB", 16_000])
def test_a_bad_row_in_the_last_chunk_is_named_and_changes_nothing(path, bad, memory):
    points = grid(40)
    points[1557, 1] = bad
    with pytest.raises(kdstore.InputError, match="row 1,?557"):
        kdstore.build(path, iter(np.split(points, 16)), memory=memory)
    assert os.listdir(path.parent) == []

    index = kdstore.build(path, grid(3), memory=memory)
    original = path.read_bytes()
    with pytest.raises(kdstore.InputError, match="row 1,?557"):
        index.append(iter(np.split(points, 16)))
    assert path.read_bytes() == original and index.next_id == 9 and beside(path) == []


def test_an_empty_index_can_be_reopened_queried_and_grown(path):
    kdstore.build(path, np.empty((0, 3)))
    index = kdstore.open(path, "r+")
    assert len(index) == 0 and not index.nearest([0, 0, 0]).found.any() and list(index.nodes()) == []
    index.rebalance()

    assert index.append([1, 2, 3]) == range(1)
    assert stored(path) == {0: (1, 2, 3)}


def read_only(points):
    points.flags.writeable = False
    return points


@pytest.mark.parametrize("memory", ["1GB", 16_000])
@pytest.mark.parametrize(
    "arrange",
    [
        np.asfortranarray,
        lambda points: np.repeat(points, 2, axis=1)[:, ::2],
        lambda points: points[::-1].copy()[::-1],
        lambda points: points.astype(">f8"),
        lambda points: points.astype(np.uint8),
        read_only,
    ],
)
def test_any_array_layout_builds_like_a_plain_copy(path, arrange, memory):
    given = arrange(grid(30))
    assert_exact(kdstore.build(path, given, memory=memory), grid(30))
    assert np.array_equal(given, grid(30))


def test_transposed_input_suggests_the_transpose(path):
    with pytest.raises(kdstore.InputError, match="(?i)transpose"):
        kdstore.build(path, np.zeros((3, 10_000)))


@pytest.mark.parametrize("memory", ["1GB", SMALL_MEMORY])
@pytest.mark.parametrize("kind", ["memmap", "h5py", "iterator", "reused array", "reused table"])
def test_mapped_and_streamed_input_is_read_whole(path, rng, kind, memory):
    points = rng.random((5000, 2))
    np.save(path.with_name("points.npy"), points)

    def refilled(buffer, wrap):
        for chunk in np.split(points, 10):
            buffer[:] = chunk
            yield wrap(buffer)

    with h5py.File(path.with_name("points.h5"), "w") as file:
        given = {
            "memmap": np.load(path.with_name("points.npy"), mmap_mode="r"),
            "h5py": file.create_dataset("points", data=points, chunks=(300, 1), compression="gzip"),
            "iterator": iter(np.split(points, [0, 1, 1, 3000])),
            "reused array": refilled(np.empty((500, 2)), lambda buffer: buffer),
            "reused table": refilled(np.empty((2, 500)).T, lambda b: {"x": b[:, 0], "y": b[:, 1], "again": b[:, 0]}),
        }[kind]
        index = kdstore.build(path, given, memory=memory)

    assert_exact(index, points)
    assert kind != "reused table" or np.array_equal(index.get(range(5000))["again"], points[:, 0])


@pytest.mark.parametrize(("memory", "spills"), [(170_000, False), (79_000, True)])
def test_input_spills_only_when_it_must(path, rng, memory, spills):
    heard = []
    kdstore.build(path, rng.random((5000, 2)), memory=memory, progress=heard.append)

    assert ("sorting" in {progress.stage for progress in heard}) == spills
    assert heard[-1] == ("building", 5000, 5000) and beside(path) == []


def test_float32_is_lossless_or_refused(path, rng):
    points = rng.random((3000, 2), np.float32)
    wide = kdstore.build(path, points).info()["file_bytes"]
    index = kdstore.build(path, points[:2900], dtype="float32", overwrite=True, memory=SMALL_MEMORY)
    index.append(points[2900:])
    with pytest.raises(kdstore.InputError, match="float32"):
        index.append([0.1, 0.5])
    index.rebalance()

    assert_exact(index, points)
    assert index.info()["file_bytes"] < wide - 5 * len(points)


@pytest.mark.parametrize("place", ["memory", "file", "spilled"])
def test_every_column_type_survives_every_change(path, place):
    memory = 100_000 if place == "spilled" else "1GB"
    index = kdstore.build(None if place == "memory" else path, every_type(range(900)), memory=memory)
    types = index.info()["columns"]
    index.append(every_type([900]))
    with index.transaction():
        index.append(every_type(range(901, 1500)))
        index.delete(range(0, 1500, 11))
    rows = expected([i for i in range(1500) if i % 11], every_type)
    assert contents(index) == rows

    index.rebalance()
    index.save(path.with_name("copy.h5"))
    assert contents(index) == stored(path.with_name("copy.h5")) == rows and index.info()["columns"] == types


def test_an_index_in_memory_pickles_and_saves_as_an_index_of_its_own(path):
    index = kdstore.build(None, labelled(range(100)))
    index.delete([3])
    twin = pickle.loads(pickle.dumps(index))
    index.save(path)
    with pytest.raises(FileExistsError):
        index.save(path)

    assert twin.append(labelled([100])) == range(100, 101)
    assert twin.nearest([0, 0]).ids.tolist() == [0] and len(index) == 99
    assert stored(path) == contents(index) == expected({*range(100)} - {3})


def test_an_existing_file_is_replaced_only_on_request(path):
    def racing():
        yield grid(3)
        path.write_text("precious")

    for points in [racing(), grid(3)]:
        with pytest.raises(kdstore.IndexExistsError):
            kdstore.build(path, points)
        assert path.read_text() == "precious" and beside(path) == []
    assert len(kdstore.build(path, grid(3), overwrite=True)) == 9


def test_a_file_system_without_links_or_nameless_files_works(path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.delattr(disk.os, "O_TMPFILE", raising=False)
    monkeypatch.setattr(disk.os, "link", refuse)
    index = kdstore.build(path, labelled(range(40)))
    index.append(labelled([40]))
    index.rebalance()

    assert stored(path) == expected(range(41)) and beside(path) == []


def test_a_rewrite_keeps_symbolic_links_and_the_mode(path):
    real = path.parent / "elsewhere" / "real.h5"
    real.parent.mkdir()
    path.symlink_to(real)
    index = kdstore.build(path, labelled(range(40)))
    real.chmod(0o640)
    index.append(labelled([40]))
    index.rebalance()

    assert path.is_symlink() and stat.S_IMODE(real.stat().st_mode) == 0o640
    assert stored(real) == expected(range(41)) and beside(real) == []


def test_a_path_means_what_it_means_to_the_system(tmp_path, monkeypatch):
    (tmp_path / "a" / "b").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "a" / "b")
    monkeypatch.chdir(tmp_path)
    name = "é" * 126 + ".h5"  # as long as a name can be
    index = kdstore.build(f"link/../{name}", labelled(range(4)))
    monkeypatch.chdir(tmp_path / "a" / "b")
    index.append(labelled([4]))

    assert stored(tmp_path / "a" / name) == expected(range(5))
