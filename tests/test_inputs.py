"""What `build` and `append` read: never their own target, scalars for every row, and files in a forked process."""

import datetime
import subprocess
import sys

import h5py
import laspy
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import kdstore

POINTS = np.arange(8.0).reshape(4, 2)


def mapped(path):
    return np.load(path, mmap_mode="r")


@pytest.mark.parametrize(
    "arguments",
    [
        lambda path: {"points": iter([path])},
        lambda path: {"points": (item for item in [POINTS, str(path)])},
        lambda path: {"points": iter([mapped(path)[1:]])},
        lambda path: {"points": np.asarray(mapped(path))},
        lambda path: {"points": {"x": mapped(path)[:, 0], "y": range(4)}},
        lambda path: {"points": POINTS, "values": {"v": mapped(path)[:, 0]}},
    ],
    ids=["iterator", "generator", "memmap", "view", "column", "values"],
)
def test_a_build_never_replaces_the_file_that_it_reads(tmp_path, arguments):
    np.save(path := tmp_path / "points.npy", POINTS)
    before = path.read_bytes()

    with pytest.raises(kdstore.InputError, match="also read as input"):
        kdstore.build(path, overwrite=True, **arguments(path))
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == {path: before}


@pytest.mark.parametrize(
    "points",
    [lambda file: iter([file["all"]]), lambda file: file["all"].astype(float), lambda file: dict(file["table"])],
    ids=["iterator", "astype", "columns"],
)
def test_a_build_never_replaces_the_file_of_a_dataset(path, points):
    with h5py.File(path, "w") as file:
        file["all"], (file["table/x"], file["table/y"]) = POINTS, POINTS.T
    before = path.read_bytes()

    with h5py.File(path) as file, pytest.raises(kdstore.InputError, match="also read as input"):
        kdstore.build(path, points(file), overwrite=True)
    assert path.read_bytes() == before


def test_a_scalar_in_values_is_repeated_for_every_row():
    day = datetime.datetime(2024, 3, 1)
    index = kdstore.build(None, POINTS, values={"tile": "a", "n": range(4), "band": np.uint8(7), "day": day})
    index.append(iter([POINTS[:1], POINTS[1:2]]), values={"tile": "b", "n": 9, "band": 8, "day": None})

    rows = index.get(range(6))
    assert rows["tile"].tolist() == list("aaaabb") and rows["n"].tolist() == [0, 1, 2, 3, 9, 9]
    assert rows["band"].tolist() == [7, 7, 7, 7, 8, 8] and rows["band"].dtype == np.uint8
    assert rows["day"].tolist() == [day] * 4 + [None] * 2


def test_a_scalar_gives_its_type_to_an_empty_index():
    index = kdstore.build(None, POINTS[:0], values={"tile": "a", "n": 1})

    assert index.get(index.append(POINTS[:1], values={"tile": "7", "n": 2}))["n"].tolist() == [2]


FORKING = """if True:
    import os, signal, sys
    points, path, reader = sys.argv[1:]
    if reader == "laspy":
        import laspy
        laspy.read(points)
    else:
        import kdstore
        kdstore.build(None, points)
    if os.fork() == 0:
        signal.alarm(60)
        import kdstore
        kdstore.open(path, "r+").append(points)
        os._exit(0)
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))"""


def cloud(path):
    columns = dict(zip("xyz", np.random.default_rng(0).random((3, 120_000)), strict=True))  # three chunks of a LAZ
    if path.suffix == ".laz":
        data = laspy.create()
        data.x, data.y, data.z = columns.values()
        data.write(path)
    else:
        (pq.write_table if path.suffix == ".parquet" else pyarrow.csv.write_csv)(pa.table(columns), path)
    return path


@pytest.mark.parametrize(
    ("name", "reader"), [("a.laz", "kdstore"), ("a.laz", "laspy"), ("a.csv", "kdstore"), ("a.parquet", "kdstore")]
)
def test_a_forked_child_appends_a_file_that_its_parent_has_read(tmp_path, path, name, reader):
    if reader == "laspy" and sys.platform != "linux":
        pytest.skip("only Linux tells of a fork that came before the import")
    points = cloud(tmp_path / name)
    kdstore.build(path, points)

    subprocess.run([sys.executable, "-c", FORKING, points, path, reader], check=True)
    assert len(kdstore.open(path)) == 240_000


@pytest.mark.parametrize("start", ["import laspy", "if os.fork(): sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))"])
def test_a_laz_is_decompressed_in_parallel_where_that_is_safe(tmp_path, start):
    code = f"""if True:
        import os, sys, kdstore.io
        {start}
        kdstore.io.read(sys.argv[1])
        import lazrs
        del lazrs.LasZipDecompressor
        assert sum(len(chunk.points) for chunk in kdstore.io.read(sys.argv[1])) == 120_000"""
    subprocess.run([sys.executable, "-c", code, cloud(tmp_path / "a.laz")], check=True, timeout=120)
