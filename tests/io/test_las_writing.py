import logging
import uuid

import laspy
import numpy as np
import pyproj
import pytest
from click.testing import CliRunner
from las_tiles import FAR, POINTS, cloud, tile
from laspy import ExtraBytesParams

import kdstore
from kdstore import InputError
from kdstore.cli import main


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.laz"


def written(index, path, **options):
    index.export(path, **options)
    return laspy.read(path)


@pytest.mark.parametrize("name", ["out.las", "out.LAZ"])
@pytest.mark.parametrize("point_format", [0, 1, 2, 3, 4, 6, 7, 8, 10])
def test_records_and_header_come_back_as_they_were(tmp_path, path, rng, name, point_format):
    extra = [
        ExtraBytesParams("height", "i2", "above ground", offsets=[5], scales=[0.1], no_data=[-1]),
        ExtraBytesParams("normal", "3f4"),
        ExtraBytesParams("raw", "5u1"),
    ]
    keys = {"crs": 26910} if point_format > 5 else {"keys": {1024: 1, 3072: 26910}}
    data = cloud(
        np.zeros((300, 3)), point_format, scales=[0.001, 0.00025, 1.1e-3], offsets=123.456, extra=extra, **keys
    )
    data.points.array.view("u1")[:] = rng.integers(120, size=data.points.array.nbytes)
    data.points.array["height"][7], data.withheld[3] = -1, 1
    if point_format == 10:
        data.scanner_channel[:] = 0
    data.header.global_encoding.gps_time_type = point_format not in (0, 2)
    data.header.file_source_id, data.header.uuid, data.header.system_identifier = 7, uuid.UUID(int=9), "scanner"
    data.update_header()
    data.write(tmp_path / "in.las")
    kdstore.build(path, tmp_path / "in.las").close()
    (tmp_path / "in.las").unlink()

    back = written(kdstore.open(path), tmp_path / name)

    assert back.points.array.tobytes() == data.points.array.tobytes()
    assert back.header.are_points_compressed == name.endswith("Z")
    for fact in "version", "scales", "offsets", "mins", "maxs", "file_source_id", "uuid", "system_identifier":
        assert np.all(getattr(back.header, fact) == getattr(data.header, fact)), fact
    assert back.header.global_encoding.gps_time_type == data.header.global_encoding.gps_time_type
    assert back.header.parse_crs().to_epsg() == 26910
    height = back.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs[0]
    assert (height.no_data, height.scale, height.offset, height.description) == ([-1], [0.1], [5], b"above ground")


def test_added_columns_become_extra_bytes(tmp_path, out, caplog):
    index = kdstore.build(None, tile(tmp_path / "a.las"), source_column="tile", values={"full": np.uint8([0, 1, 255])})
    added = {"spacing": np.array([0.1, 0.2]), "tree": np.array([2**60 + 1, -4]), "is_edge": np.array([True, False])}
    index.update(added, [0, 2])
    with caplog.at_level(logging.INFO):
        back = written(index, out)
    assert "source column 'tile' is left out" in caplog.text
    assert list(back.point_format.extra_dimension_names) == ["full", *added]
    assert back.tree[1] == back.vlrs.get("ExtraBytesVlr")[0].extra_bytes_structs[2].no_data[0]
    again = kdstore.build(None, out).get([0, 1, 2])
    assert again["full"].tolist() == [0, 1, 255]
    assert [again[name].tolist() for name in added] == [[first, None, last] for first, last in added.values()]


def test_a_search_writes_the_points_that_it_found(tmp_path, path, out):
    kdstore.build(path, tile(tmp_path / "a.las", intensity=[7, 8, 9])).close()
    queries = tmp_path / "queries.csv"
    queries.write_text("x,y,z\n0,0,0\n500006,4000007,9\n")
    result = CliRunner().invoke(main, f"nearest {path} --from {queries} --max-distance 2 -o {out}".split())
    assert result.exit_code == 0, result.output
    back = laspy.read(out)
    assert [back[name].tolist() for name in ("query", "distance", "intensity")] == [[1], [1], [9]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda index: index.update({"name": "oak"}), "'name' holds text.*--columns"),
        (lambda index: index.update({"seen": np.datetime64("2024-01-01")}), "'seen' holds times"),
        (lambda index: index.update({"classification": 40}), "40.*point format 1.*0 to 31"),
        (lambda index: index.update({"classification": [None]}, [1]), "missing value"),
        (lambda index: index.update({"user_data": 0.5}), "0.5.*only uint8"),
        (lambda index: index.update({"n" * 33: 1}), "32 bytes"),
        (lambda index: index.update({"n": np.uint8([255])}, [0]), "255.*marks a missing value.*wider type"),
        (lambda index: index.append([[0.005, 0, 0]], values={"classification": 1}), "0.005.*steps of 0.01.*--where"),
        (lambda index: index.append([[0, 3e7, 0]], values={"classification": 1}), "30000000.*to 21474836.47"),
    ],
)
def test_what_las_cannot_hold_is_refused_and_leaves_no_file(tmp_path, out, change, message):
    index = kdstore.build(None, tile(tmp_path / "a.las", point_format=1), keep=["classification"])
    change(index)
    with pytest.raises(InputError, match=message):
        index.export(out)
    assert [file.name for file in tmp_path.iterdir()] == ["a.las"]


@pytest.mark.parametrize("points", [{"ra": [1.0], "dec": [2.0]}, [[1.0]]])
def test_points_with_no_map_are_refused(out, points):
    with pytest.raises(InputError, match="an x and a y"):
        kdstore.build(None, points).export(out)


@pytest.mark.parametrize(
    ("grid", "scale"),
    [({"offsets": 1000}, 0.01), ({"scales": 0.001, "offsets": [5e5, 4e6, 0]}, 0.001), ({"offsets": 0.005}, 0.005)],
)
def test_tiles_on_different_grids_share_one(tmp_path, out, grid, scale):
    tiles = [tile(tmp_path / "a.las"), tile(tmp_path / "b.las", FAR + 0.123, **grid)]
    index = kdstore.build(None, tiles[0])
    index.append(tiles[1])
    back = written(index, out)
    assert back.header.scales.tolist() == [scale] * 3
    np.testing.assert_allclose(back.xyz, np.concatenate([laspy.read(one).xyz for one in tiles]), rtol=0, atol=1e-8)


def test_tiles_with_no_grid_in_common_are_refused(out):
    with pytest.raises(kdstore.InputError, match="holds only steps of 1e-08"):
        kdstore.build(None, [cloud(), cloud(offsets=np.pi)]).export(out)
    assert not out.exists()


def test_tiles_of_two_point_formats_get_one_that_holds_both(tmp_path, out):
    old = tile(tmp_path / "a.las", point_format=3, keys={1024: 1, 3072: 26910})
    back = written(kdstore.build(None, [old, cloud(classification=[40] * 3)], keep=["classification"]), out)
    assert (back.point_format.id, back.classification.tolist()) == (7, [0, 0, 0, 40, 40, 40])
    assert back.header.global_encoding.wkt and back.vlrs.get("WktCoordinateSystemVlr")[0].parse_crs().to_epsg() == 26910


def test_the_header_does_not_grow_with_the_tiles():
    few, many = (kdstore.build(None, [cloud(offsets=n, crs=26910) for n in range(count)]) for count in (2, 30))
    assert few._view.schema.header == many._view.schema.header


def test_a_declared_system_replaces_the_files_own(tmp_path, out):
    source = tile(tmp_path / "a.las", point_format=1, keys={1024: 1, 3072: 26910})
    back = written(kdstore.build(None, source, crs="EPSG:26911+6360"), out)
    assert back.point_format.id == 1 and back.header.parse_crs().equals(pyproj.CRS("EPSG:26911+6360"))


def test_records_that_describe_the_source_file_are_not_copied(tmp_path, out):
    data = cloud()
    data.vlrs.append(laspy.VLR("copc", 1, "", bytes(160)))
    data.write(tmp_path / "a.copc.laz")
    written(kdstore.build(None, tmp_path / "a.copc.laz"), out)
    assert b"copc" not in out.read_bytes()


def test_wave_packets_of_several_channels_are_not_compressed(out):
    index = kdstore.build(None, cloud(point_format=9, scanner_channel=[0, 1, 0]))
    with pytest.raises(InputError, match="write .las"):
        index.export(out)
    assert len(written(index, out.with_suffix(".las"))) == 3


def test_padding_after_geotiff_keys_is_not_written_as_a_key(out):
    back = written(kdstore.build(None, cloud(point_format=1, keys={1024: 1, 3072: 26910, 0: 0})), out)
    assert [key.id for key in back.vlrs.get("GeoKeyDirectoryVlr")[0].geo_keys] == [1024, 3072]


def test_a_table_gets_a_header_that_holds_it_exactly(out, recwarn):
    table = dict(zip("xyz", (FAR + 0.0001).T, strict=True)) | {"Intensity": [1, 2, 3]}
    back = written(kdstore.build(None, table, values=dict.fromkeys(["red", "green", "blue"], 9), crs=32610), out)
    assert (back.point_format.id, back.header.scales[0], back.header.parse_crs().to_epsg()) == (7, 0.0001, 32610)
    assert (back.intensity.tolist(), list(back.return_number), len(recwarn)) == ([1, 2, 3], [1, 1, 1], 0)
    np.testing.assert_allclose(back.xyz, FAR + 0.0001, rtol=0, atol=1e-8)


@pytest.mark.parametrize("dim", [2, 3, 5])
def test_points_on_no_grid_are_refused_until_they_are_rounded(out, rng, dim):
    points = rng.random((50, dim))
    with pytest.raises(kdstore.InputError, match="round the coordinates"):
        kdstore.build(None, points).export(out)
    back = written(kdstore.build(None, points.round(9)), out)
    np.testing.assert_allclose(back.xyz[:, :dim], points[:, :3], atol=1e-9)
    assert kdstore.build(None, out).dim == 3


def test_places_on_earth_are_written_in_degrees(out):
    back = written(kdstore.build(None, {"lat": [-22.56, 64.1], "lon": [179.5, -179.9], "z": [1650, 12]}), out)
    np.testing.assert_allclose(back.xyz, [[179.5, -22.56, 1650], [-179.9, 64.1, 12]], rtol=0, atol=1e-12)
    assert back.header.parse_crs().to_epsg() == 4326


@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.las"])
@pytest.mark.parametrize("label", [{"crs": 4269}, {"scales": [1e-7, 1e-7, 0.01]}])
def test_an_export_of_a_scan_in_degrees_is_still_on_earth(tmp_path, name, label):
    kdstore.build(None, tile(tmp_path / "a.las", POINTS, **label)).export(tmp_path / name)
    again = kdstore.build(None, tmp_path / name)
    assert (again.info()["space"], again.get([0])["lat"].tolist(), again.get([0])["z"].tolist()) == ("earth", [1], [2])


@pytest.mark.parametrize("name", ["out.las", "out.laz"])
@pytest.mark.parametrize("make", [cloud, lambda: cloud(point_format=1), lambda: FAR])
def test_no_points_make_an_empty_file(tmp_path, name, make):
    assert len(written(kdstore.build(None, make()), tmp_path / name, where="x < 0")) == 0
    assert len(kdstore.build(None, tmp_path / name)) == 0


def test_a_dropped_field_does_not_bind_a_new_column_of_its_name(tmp_path, out):
    source = tile(tmp_path / "a.las", extra=[ExtraBytesParams("height", "i4")], height=[1, 2, 3])
    kdstore.build(tmp_path / "a.h5", source).close()
    with kdstore.open(tmp_path / "a.h5", "r+") as index:
        index.drop_columns("height")
        index.update({"height": [0.5, 1.5, 2.5]})

    assert written(kdstore.open(tmp_path / "a.h5"), out)["height"].tolist() == [0.5, 1.5, 2.5]


def test_withheld_points_stay_marked_whichever_columns_are_chosen(out):
    kdstore.build(None, [[0, 0, 0], [1, 1, 1]], values={"withheld": [False, True], "a": 1}).export(out, columns=["a"])

    assert list(laspy.read(out).withheld) == [0, 1]


@pytest.mark.parametrize("crs", ["EPSG:2193", "EPSG:2193+7839", "EPSG:5513", "EPSG:31467"])
def test_a_system_with_unusual_axes_is_written_whole(out, crs):
    index = kdstore.build(None, FAR, crs=crs)
    index.export(out)

    directions = [axis.direction for axis in laspy.read(out).header.parse_crs().axis_info]
    assert directions == [axis.direction for axis in index.crs.axis_info]
    assert index.nearest(out).ids.tolist() == [[0], [1], [2]]
