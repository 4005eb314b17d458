"""A damaged file gives a clear error, never a crash or a hang, and `verify` says where the damage is."""

import gc
import json
import os
import re

import h5py
import numpy as np
import pytest
from storage_checks import contents, expected, finish, labelled, plain_contents, start, stored

import kdstore
from kdstore.store import manifest, superblock
from kdstore.system import host


def layered(path):
    """Make an index of two segments, each with deletes, and return the live ids."""
    table = labelled(range(600))
    kdstore.build(path, table)
    with kdstore.open(path, "r+", auto_rebalance=False) as index:
        index.append(labelled(range(600, 640)))
        index.delete([*range(0, 640, 9)])
    return [i for i in range(640) if i % 9]


def extents(path):
    """Return {(group, array): range of bytes}, as h5py sees them."""
    found = {}
    with h5py.File(path, "r") as file:
        for name in set(file) - {"manifest"}:
            found |= {(name, array): dataset.id for array, dataset in file[name].items() if dataset.size}
        found["manifest", ""] = file["manifest"].id
        spans = {
            key: range(dataset.get_offset(), dataset.get_offset() + dataset.get_storage_size())
            for key, dataset in found.items()
        }
    return dict(sorted(spans.items()))


def flip(path, offset, bits=0x10):
    with open(path, "r+b") as file:
        host.pwrite(file.fileno(), bytes([host.pread(file.fileno(), 1, offset)[0] ^ bits]), offset)


def test_verify_finds_a_flipped_bit_in_any_array_and_says_where(path, rng):
    layered(path)
    spans = extents(path)
    for (group, array), span in spans.items():
        for offset in [span[0], span[-1], *rng.integers(span.start, span.stop, 20).tolist()]:
            bits = 1 << int(rng.integers(8))
            flip(path, offset, bits)
            with pytest.raises(kdstore.CorruptIndexError, match=group) as caught:
                kdstore.open(path).verify()
            assert array in str(caught.value)
            if array not in ("", "checksums"):
                assert offset in range(*map(int, re.search(r"bytes (\d+) to (\d+)", str(caught.value)).groups()))
            flip(path, offset, bits)


def test_verify_finds_damage_past_the_first_checksum_block(path, rng):
    index = kdstore.build(path, rng.random((40_000, 2)))
    span = extents(path)["segment_0", "points"]
    flip(path, span[-1])

    with pytest.raises(kdstore.CorruptIndexError, match=f"'points', at bytes {span.start + 2**19} to {span.stop}"):
        index.verify()


def test_damage_that_verify_passes_is_in_dead_space(path, rng):
    rows, caught = expected(layered(path)), 0
    live = {offset for span in extents(path).values() for offset in span}
    image = path.read_bytes()
    others = [offset for offset, byte in enumerate(image) if byte and offset not in live]
    for offset in rng.choice(others, 150, replace=False).tolist():
        flip(path, offset)
        try:
            assert stored(path) == plain_contents(path) == rows
        except kdstore.CorruptIndexError:
            caught += 1
        flip(path, offset)
    assert caught > 50


@pytest.mark.parametrize("part", ["superblock", "trailer"])
def test_either_end_of_the_file_can_be_lost_and_mended(path, part):
    rows = expected(layered(path))
    size = path.stat().st_size
    span = range(superblock.SIZE) if part == "superblock" else range(size - superblock.TRAILER_SIZE, size)
    for offset in span[::3]:
        flip(path, offset)
        index = kdstore.open(path, "r+")
        assert contents(index) == rows
        with pytest.raises(kdstore.CorruptIndexError, match=f"{part}, at bytes {span.start} to {span.stop}"):
            index.verify()
        flip(path, offset)

    index.close()
    gc.collect()
    flip(path, span[9])
    kdstore.open(path, "r+").rebalance()
    assert stored(path) == plain_contents(path) == rows


def test_save_recovers_an_index_whose_hdf5_metadata_is_damaged(path):
    rows = expected(layered(path))
    flip(path, superblock.Superblock.unpack(path.read_bytes()[: superblock.SIZE]).root + 20)
    index = kdstore.open(path)
    with pytest.raises(kdstore.CorruptIndexError, match="HDF5 metadata"):
        index.verify()

    target = path.with_name("sound.h5") if host.PINS_MAPPED_FILES else path
    index.save(target, overwrite=True)
    assert stored(target) == plain_contents(target) == rows


@pytest.mark.parametrize(
    "where", [("segment_0", "points"), ("segment_0", "column_1"), ("segment_1_deleted_2", "slots")]
)
def test_a_copy_never_signs_damage_as_good(path, where):
    layered(path)
    flip(path, extents(path)[where][0])
    damaged, index = path.read_bytes(), kdstore.open(path, "r+")

    for call in [index.rebalance, lambda: index.save(path.with_name("copy.h5"))]:
        with pytest.raises(kdstore.CorruptIndexError, match=where[1]):
            call()
    assert path.read_bytes() == damaged and os.listdir(path.parent) == [path.name]


def test_a_damaged_run_of_deletes_cannot_make_a_delete_drop_a_live_point(path):
    index = kdstore.build(path, labelled(range(100)))
    index.append(labelled(range(100, 103)))
    index.delete([100])
    flip(path, extents(path)["segment_1_deleted_2", "slots"][-1])

    with pytest.raises(kdstore.CorruptIndexError):
        kdstore.open(path, "r+").delete([100, 101])
    assert kdstore.open(path).info()["segment_points"] == [100, 2]


@pytest.mark.parametrize(
    ("array", "place", "value", "message"),
    [
        ("boxes", (0, 0, 1, 0), -5, "box"),
        ("lowest", (0, 0), 599, "lowest id"),
        ("links", (0, 3), 1, "add up"),
        ("by_id", slice(0, 2), 0, "id order"),
        ("points", (0, 0, 0), np.nan, "NaN"),
    ],
)
def test_verify_checks_the_tree_as_well_as_its_checksums(array, place, value, message):
    index = kdstore.build(None, labelled(range(600)))
    group = index._view.segments[0].group
    group.arrays[array][place] = value
    group.check = lambda without: None

    with pytest.raises(kdstore.CorruptIndexError, match=message):
        index.verify()


def other_hdf5(path):
    with h5py.File(path, "w") as file:
        file["manifest"] = np.arange(5)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: os.truncate(path, path.stat().st_size // 2), "cut short"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "cut short"),
        (lambda path: os.truncate(path, 20), "damaged"),
        (lambda path: os.truncate(path, 0), "empty"),
        (lambda path: path.write_text("x,y\n1,2\n"), "not an HDF5 file"),
        (other_hdf5, "not a kdstore index"),
    ],
)
def test_open_says_what_is_wrong_with_a_file(path, spoil, message):
    layered(path)
    spoil(path)

    with pytest.raises(kdstore.FormatError, match=message):
        kdstore.open(path)


@pytest.mark.parametrize("newer", [{"version": 3}, {"requires": ["zstd"]}, {"leaf_size": 64}])
def test_a_newer_format_asks_for_an_upgrade(path, monkeypatch, newer):
    encode = manifest.encode
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "encode", lambda *parts: json.dumps(json.loads(encode(*parts)) | newer).encode())
        patch.setattr("kdstore.store.stores.read_snapshot", lambda *_: kdstore.build(None, [[0]])._view.snapshot)
        kdstore.build(path, [[1, 2]])

    with pytest.raises(kdstore.FormatError, match="upgrade kdstore"):
        kdstore.open(path)


def test_what_is_not_a_file_is_refused(path):
    with pytest.raises(FileNotFoundError):
        kdstore.open(path, "r+")
    os.mkfifo(path)
    for other in [path, path.parent]:
        with pytest.raises(kdstore.KDStoreError):
            kdstore.open(other)


def every_call(index, path):
    queries, ids = np.random.default_rng(0).random((40, 2)) * 25, [1, 2, 599, 601]
    return {
        "nearest": lambda: index.nearest(queries, k=3).to_arrow(),
        "one nearest": lambda: index.nearest(queries[0], k=40).points,
        "packets": lambda: index.nearest(np.tile(queries, (30, 1)), k=9),
        "filtered": lambda: index.nearest(queries, k=3, where="number > 300 and name != 'a'")["name"],
        "masked": lambda: index.nearest(queries[:2], k=3, where=np.arange(index.next_id) % 2 == 0),
        "within": lambda: index.within(queries, 4, sort=True).to_arrow(),
        "count_within": lambda: index.count_within(queries, 20),
        "in_box": lambda: (index.in_box([0, 0], [30, 30]).points, index.count_in_box([0, 0], [20, 30])),
        "self_nearest": lambda: (index.self_nearest(2), list(index.iter_self_nearest(2))),
        "pairs": lambda: (index.pairs(1, sort=True), index.pairs(1, index), list(index.iter_pairs(1))),
        "iterators": lambda: (list(index.iter_within(queries, 3)), list(index.iter_nearest(queries, 3))),
        "predict": lambda: (index.classify(queries, "name"), index.regress(queries, "number")),
        "get": lambda: index.get(ids).to_arrow(),
        "records": lambda: [records.to_arrow() for records in index.iter_records()],
        "inspect": lambda: (index.info(), index.bounds, index.sample(50).points),
        "nodes": lambda: list(index.nodes()),
        "verify": index.verify,
        "save": lambda: index.save(f"{path}.copy", overwrite=True),
        "delete": lambda: index.delete(ids),
        "delete where": lambda: index.delete(where="name == 'né 5' or x > 24"),
        "append": lambda: index.append(labelled(range(640, 680))),
        "rebalance": index.rebalance,
    }


def damage_and_use(path, seed, count):
    """Print each call before making it, so that a crash says what replays it. Print any foreign error too."""
    rng, image, spans = np.random.default_rng(seed), np.fromfile(path, np.uint8), extents(path)
    targets = [
        *(span for (_, array), span in spans.items() if array not in ("", "checksums")),
        *[range(len(image))] * 4,
    ]
    for number in range(count):
        span, damaged = targets[number % len(targets)], image.copy()
        size = int(rng.choice([1, 1, 4, 8, 64, 512]))
        for start_ in rng.integers(span.start, span.stop, rng.choice([1, 3, 12])):
            room = damaged[start_ : min(start_ + size, span.stop)]
            room[:] = [0, 0xFF, 0x7F, rng.integers(256, size=len(room))][rng.integers(4)]
        if host.PINS_MAPPED_FILES:  # the last round's file may still be open
            path = os.path.join(os.path.dirname(path), f"{number}.h5")
        else:
            os.unlink(path)
        damaged.tofile(path)
        try:
            index = kdstore.open(path, "r+")
        except kdstore.FormatError:
            continue
        for name, call in every_call(index, path).items():
            print(number, name)
            try:
                call()
            except kdstore.KDStoreError:
                pass
            except Exception as error:
                print("FOREIGN", number, name, repr(error))


@pytest.mark.parametrize("seed", [0, 5])
def test_no_call_on_a_damaged_file_crashes_hangs_or_raises_a_foreign_error(path, seed):
    layered(path)
    script = f"import test_damage; test_damage.damage_and_use(path, seed={seed}, count=120)"

    lines = finish(start(script, path)).splitlines()
    assert [line for line in lines if line.startswith("FOREIGN")] == []
    assert len(lines) > 2000
