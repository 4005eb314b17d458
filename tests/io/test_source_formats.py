from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from source_checks import load, saved

import kdstore
from kdstore.errors import InputError
from kdstore.io import read

POINTS = [[0.5, 1, 2], [3, 4, 5.25], [6, 7, 8]]
RECORDS = np.array(
    [(*point, 250 + i) for i, point in enumerate(POINTS)], [("x", "f4"), ("y", "f4"), ("z", "f8"), ("red", "u1")]
)
CLOUD = (("flat", 3, ("x", "y", "z")), POINTS, {"red": [250, 251, 252]}, {"red": "uint8"})


def test_npy_files_come_in_pieces(tmp_path):
    np.save(tmp_path / "plain.npy", POINTS)
    np.save(tmp_path / "records.npy", RECORDS)
    assert [chunk.points.tolist() for chunk in read(tmp_path / "plain.npy", chunk_bytes=48)] == [POINTS[:2], POINTS[2:]]
    assert load(tmp_path / "plain.npy", coords="lat=c1,lon=c0").points[0] == [1, 0.5]
    assert load(tmp_path / "records.npy") == CLOUD


def test_pickles_are_refused(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([[1, 2]], object))
    with pytest.raises(InputError, match="objects.npy.*pickle"):
        read(tmp_path / "objects.npy")


def test_hdf5_datasets_are_found_or_named(tmp_path):
    path = tmp_path / "scan.H5"
    with h5py.File(path, "w") as file:
        file["a/points"], file["weights"] = POINTS, [1, 2, 3]
        assert len(list(read(file["a/points"], chunk_bytes=24))) == 3
    assert load(path).points == POINTS
    with h5py.File(path, "a") as file:
        file["records"] = RECORDS
    assert load(f"{path}:/records") == CLOUD
    for ambiguous in path, f"{path}:/typo":
        with pytest.raises(InputError, match="'/a/points', '/records'"):
            read(ambiguous)


def ply(form, faces=True):
    header = f"ply\nformat {form} 1.0\nelement camera 1\nproperty uchar lens\nelement vertex 3\n"
    header += "property float x\nproperty float32 y\nproperty double z\nproperty uchar red\n"
    header += "element face 1\nproperty list uchar int vertex_indices\n" * faces + "end_header\n"
    if form == "ascii":
        return (header + "10\n0.5 1 2 250 \n\n3 4 5.25 251\n6 7  8 252\n" + "3 0 1 2\n" * faces).encode()
    records = RECORDS.astype(RECORDS.dtype.newbyteorder(">" if "big" in form else "<"))
    return header.encode() + b"\n" + records.tobytes() + bytes(13 * faces)


@pytest.mark.parametrize("form", ["ascii", "binary_little_endian", "binary_big_endian"])
def test_ply_vertices_are_read_and_counted(tmp_path, form):
    assert load(saved(tmp_path, ply(form), "mesh.ply"), chunk_bytes=1) == CLOUD
    with pytest.raises(InputError, match="promises 4 vertices.*after 3"):
        load(saved(tmp_path, ply(form, faces=False).replace(b"vertex 3", b"vertex 4"), "cut.ply"))


def test_ascii_ply_errors_name_the_line(tmp_path):
    with pytest.raises(InputError, match="mesh.ply, line 16 has '999' in column 'red'"):
        load(saved(tmp_path, ply("ascii").replace(b"251", b"999"), "mesh.ply"))


@pytest.mark.parametrize("name", ["a.npy", "a.h5", "a.parquet", "a.ply"])
def test_damaged_files_are_refused_by_name(tmp_path, name):
    np.save(tmp_path / "a.npy", POINTS)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["points"] = POINTS
    pq.write_table(pa.table({"geometry": POINTS}), tmp_path / "a.parquet")
    saved(tmp_path, ply("binary_big_endian"), "a.ply")
    whole = (tmp_path / name).read_bytes()
    for damaged in b"", b"not what it seems", whole[:20], whole[: len(whole) // 2], whole[:-30]:
        with pytest.raises(InputError, match=name):
            load(saved(tmp_path, damaged, name))


@pytest.mark.parametrize("name", ["a.npy", "a.parquet", "folder.parquet"])
def test_a_part_of_a_file_that_has_none_is_refused(tmp_path, name):
    np.save(tmp_path / "a.npy", POINTS)
    pq.write_table(pa.table({"x": [1], "y": [2]}), tmp_path / "a.parquet")
    pq.write_to_dataset(pa.table({"x": [1], "y": [2]}), tmp_path / "folder.parquet")
    with pytest.raises(InputError, match="leave out :towns"):
        read(f"{tmp_path / name}:towns")


def test_a_file_in_an_input_folder_is_never_the_target(tmp_path):
    (tmp_path / "year=2024").mkdir()
    pq.write_table(pa.table({"x": [1], "y": [2]}), member := tmp_path / "year=2024" / "a.parquet")
    (unread := tmp_path / "index.h5").write_bytes(b"other")
    with pytest.raises(InputError, match="also read as input"):
        read(tmp_path, target=str(member))
    assert read(tmp_path, target=str(unread)).rows == 1


@pytest.mark.parametrize("path", ["../survey", "../survey/", "."])
def test_a_folder_s_rows_have_their_own_file_in_the_source_column(tmp_path, monkeypatch, path):
    table, names = pa.table({"x": [1, 3], "y": [2, 4], "year": [7, 8]}), ["year=7/a0.parquet", "year=8/a0.parquet"]
    pq.write_to_dataset(table, tmp_path / "survey", ["year"], basename_template="a{i}.parquet")
    monkeypatch.chdir(tmp_path / "survey")
    index = kdstore.build(None, path, source_column="source")
    assert index.get([0, 1])["source"].tolist() == names
    with pytest.raises(InputError, match=r"points from 'year=7/a0\.parquet' already"):
        index.append(path)


@pytest.mark.parametrize(
    "given",
    [str, Path, lambda url: [np.ones((1, 2)), url], lambda url: iter([url]), lambda url: f"/vsicurl/{url}"],
)
def test_a_url_is_refused_without_its_secrets(given):
    for reader in (load, lambda points: kdstore.build(None, points)):
        with pytest.raises(InputError, match=r"URL \S*store://host/a.csv; download") as refusal:
            reader(given("store://me:SECRET@host/a.csv?sig=SECRET"))
        assert "SECRET" not in str(refusal.value)


def test_an_unknown_system_at_a_url_is_shown_without_its_secrets():
    with pytest.raises(InputError, match="'store://host/a.prj' is no known"):
        read(POINTS, crs="store://host/a.prj?sig=SECRET")
