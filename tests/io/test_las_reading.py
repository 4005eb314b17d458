import io
import logging

import laspy
import pyproj
import pytest
from las_tiles import FAR, POINTS, cloud, patch, tile
from laspy import ExtraBytesParams
from source_checks import load, saved

import kdstore
from kdstore import InputError
from kdstore.io import Layout, read

US_FOOT = 1200 / 3937
UTM_10 = {1024: 1, 3072: 26910}
LAMBERT = {1024: 1, 2048: 4269, 3072: 32767, 3075: 8, 3076: 9002, 3078: 43.0}
LEGACY_COUNT, COUNT = (107, "<I"), (247, "<Q")


@pytest.mark.parametrize("name", ["scan.LAS", "scan.laz"])
def test_fields_are_columns(tmp_path, name):
    fields = {"classification": [2, 6, 2], "return_number": [1, 2, 3]}
    path = tile(tmp_path / name, POINTS, extra=[ExtraBytesParams("normal", "3f4")], normal=POINTS, **fields)
    loaded = load(path, chunk_bytes=150)
    assert loaded.points == load(path, keep=()).points == POINTS
    assert {name: loaded.columns[name] for name in [*fields, "normal_2"]} == fields | {"normal_2": [2, 5.25, 8]}


@pytest.mark.parametrize(
    "label",
    [
        {"crs": 4326},
        {"scales": [2.0**-23, 2.0**-23, 0.25]},
        {"keys": {1024: 2}},
        {"keys": {2048: 4269}},
        {"keys": {1024: 2, 2048: 32767, 2050: 6269}},
        {"keys": {1024: 2, 2048: 32767, 2054: 9102, 2057: 6378206.4}},
    ],
)
def test_degrees_are_flat_only_on_request(tmp_path, label):
    path = tile(tmp_path / "scan.las", POINTS, **label)
    loaded = load(path)
    assert (loaded.layout, loaded.points[0], loaded.columns["z"][0]) == (("earth", 2, ("lat", "lon")), [1, 0.5], 2)
    assert load(path, like=Layout("earth", 2, ("y", "x"))).points == loaded.points
    assert load(path, coords="lat=y,lon=x").points == loaded.points
    assert load(path, space="flat").points == load([path, path], space="flat").points[3:] == POINTS
    for by_default in {"coords": "x,y,z"}, {"like": Layout("flat", 3, ("x", "y", "z"))}:
        with pytest.raises(InputError, match="degrees"):
            read(path, **by_default)


@pytest.mark.parametrize(
    "label",
    [
        {"crs": "EPSG:26910+6360"},
        {"keys": UTM_10 | {4096: 6360}},
        {"keys": UTM_10 | {4099: 9003}},
        {"keys": UTM_10 | {4096: 5703, 4099: 9003}},
        {"keys": UTM_10 | {4096: 5103, 4099: 9003}},
        {"crs": 26910, "keys": {4099: 9003}},
        {"keys": LAMBERT | {3076: 9001, 4099: 9003}},
    ],
)
def test_heights_in_feet_give_distances_in_metres(tmp_path, label):
    index = kdstore.build(None, tile(tmp_path / "a.las", point_format=1, **label))
    near = index.nearest(FAR[0] - [0, 0, 10])
    assert (index.info()["unit"], near.distances.item()) == ("metre", pytest.approx(10 * US_FOOT))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (UTM_10, {1024: 1, 3072: 26911}),
        (UTM_10, UTM_10 | {3076: 9002}),
        (UTM_10 | {4096: 5703}, UTM_10 | {4096: 5703, 4099: 9003}),
        (UTM_10 | {4099: 9001}, UTM_10 | {4099: 9002}),
        (UTM_10, LAMBERT),
        (LAMBERT, LAMBERT | {3078: 44.0}),
        (LAMBERT, LAMBERT | {3076: 9001}),
    ],
)
def test_tiles_in_different_systems_are_refused(tmp_path, first, second):
    a, b = tile(tmp_path / "a.las", keys=first), tile(tmp_path / "b.las", keys=second)
    index = kdstore.build(None, [a, a])
    for call in (lambda: kdstore.build(None, [a, b])), (lambda: index.append(b)), (lambda: index.nearest(b)):
        with pytest.raises(InputError, match="reference system .* differs from"):
            call()
    assert len(index.append(b, crs=index.crs)) == 3


@pytest.mark.parametrize("vertical", [{}, {4096: 6360}, {4096: 5703, 4099: 9003}, {4096: 5103, 4099: 9003}])
def test_keys_match_the_wkt_of_the_same_system(tmp_path, vertical):
    tiles = [tile(tmp_path / "a.las", keys=UTM_10 | vertical), tile(tmp_path / "b.las", crs="EPSG:26910+6360")]
    assert len(kdstore.build(None, tiles)) == 6


def test_a_user_defined_system_has_its_unit(tmp_path):
    assert kdstore.build(None, tile(tmp_path / "a.las", keys=LAMBERT)).info()["unit"] == "foot"


@pytest.mark.parametrize("label", [{"crs": 4326}, {"keys": {1024: 3, 2048: 4326}}, {"keys": {1024: 1, 2048: 4269}}])
def test_projected_points_labelled_with_their_datum_alone_are_flat(tmp_path, caplog, label):
    with caplog.at_level(logging.INFO):
        index = kdstore.build(None, tile(tmp_path / "a.las", **label))
    assert (index.dim, index.crs) == (3, None)
    assert "its system is unknown" in caplog.text


@pytest.mark.parametrize("wkt", ['PROJCS["a",GEOGCS["b"]]', 'GEOGCS["WGS 84"]'])
def test_an_unreadable_system_is_refused_unless_overruled(tmp_path, wkt):
    path = tile(tmp_path / "a.las", POINTS, wkt=wkt)
    assert kdstore.build(None, path, crs=26910).crs == pyproj.CRS(26910)
    with pytest.raises(kdstore.InputError, match="can't be read.*--crs"):
        kdstore.build(None, path)


def test_no_data_in_extra_bytes_is_missing(tmp_path):
    extra = [
        ExtraBytesParams("plain", "i2", no_data=[-9999]),
        ExtraBytesParams("scaled", "i2", no_data=[-9999], scales=[0.5], offsets=[10]),
        ExtraBytesParams("real", "f4", no_data=[-9999]),
    ]
    data = cloud(extra=extra)
    for one in extra:
        data.points.array[one.name] = [1, -9999, 3]
    data.write(tmp_path / "a.laz")
    for source in tmp_path / "a.laz", laspy.read(tmp_path / "a.laz"), data:
        rows = kdstore.build(None, source).get([0, 1, 2])
        assert [rows[one.name].tolist() for one in extra] == [[1, None, 3], [10.5, None, 11.5], [1, None, 3]]


@pytest.mark.parametrize("keep", [None, ["classification"], []])
@pytest.mark.parametrize("point_format", [1, 6])
def test_withheld_points_stay_marked(tmp_path, caplog, keep, point_format):
    path = tile(tmp_path / "a.laz", point_format=point_format, withheld=[1, 0, 1])
    with caplog.at_level(logging.INFO):
        index = kdstore.build(None, path, keep=keep)
    index.append(path, keep=keep)
    assert "2 of the points are flagged as withheld" in caplog.text
    for where in "not withheld", "withheld == 0":
        assert index.nearest(FAR[0], k=2, where=where).ids.tolist() == [1, 4]


def test_points_from_elsewhere_are_not_withheld(tmp_path):
    path = tile(tmp_path / "a.las", withheld=[1, 1, 1])
    index = kdstore.build(None, [path, FAR], keep=[])
    index.append(FAR)
    assert index.count_within(FAR[0], 100, where="not withheld") == 6
    assert len(kdstore.build(None, FAR).append(path, keep=[])) == 3


@pytest.mark.parametrize("again", [None, ["classification"]])
def test_a_tile_of_another_point_format_is_appended(tmp_path, again):
    index = kdstore.build(None, tile(tmp_path / "a.las", point_format=1), keep=["classification"])
    ids = index.append(tile(tmp_path / "b.las", classification=[2, 40, 200]), keep=again)
    assert index.get(ids)["classification"].tolist() == [2, 40, 200]


def test_gps_times_of_two_kinds_are_not_mixed(tmp_path):
    week, standard = tile(tmp_path / "a.las"), cloud()
    standard.header.global_encoding.gps_time_type = laspy.header.GpsTimeType.STANDARD
    index = kdstore.build(None, week)
    for call in (lambda: kdstore.build(None, [week, standard])), (lambda: index.append(standard)):
        with pytest.raises(InputError, match="adjusted standard GPS time.*GPS week time.*keep"):
            call()
    assert len(index.nearest([standard, week])) == len(kdstore.build(None, [week, standard], keep=["intensity"])) == 6


def test_laspy_objects_are_read_as_their_file_is(tmp_path):
    path = tile(tmp_path / "a.laz", crs=26910, intensity=[7, 8, 9])
    data = laspy.read(path)
    with laspy.open(path) as whole, laspy.open(path) as pieces:
        for source in data, data.points, whole, pieces.chunk_iterator(2):
            assert load(source) == load(path)
    assert kdstore.build(None, data).crs.to_epsg() == 26910
    for raw in data.points.array, laspy.PackedPointRecord(data.points.array, data.point_format):
        with pytest.raises(InputError, match="raw integers"):
            kdstore.build(None, raw)


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
@pytest.mark.parametrize(("point_format", "field"), [(1, LEGACY_COUNT), (6, COUNT)])
def test_a_wrong_count_is_refused(tmp_path, rng, name, point_format, field):
    path = tile(tmp_path / name, rng.random((50_100, 3)) * 1000, point_format)  # two chunks of a LAZ
    assert len(kdstore.build(None, path, keep=[])) == 50_100
    for count in 0, 10, 50_000, 50_099, 50_101, 200_000:
        patch(path, *field, count)
        with pytest.raises(InputError, match=f"promises {count:,} points|cut short"):
            kdstore.build(None, path, keep=[])


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
@pytest.mark.parametrize("point_format", [1, 6])
def test_the_file_of_a_killed_writer_is_refused(tmp_path, rng, name, point_format):
    data = cloud(rng.random((110_000, 3)) * 1000, point_format)
    with laspy.open(tmp_path / name, "w", header=data.header) as writer:
        writer.write_points(data.points)
        unfinished = (tmp_path / name).read_bytes()
    with pytest.raises(InputError, match="promises 0 points"):
        kdstore.build(None, saved(tmp_path, unfinished, name))


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
def test_extended_records_are_never_points(tmp_path, name):
    data, path = cloud(), tmp_path / name
    data.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("other", 1, "", b"x" * 300)])
    data.write(path)
    assert len(kdstore.build(None, path)) == 3
    for count in 0, 5:
        patch(path, *COUNT, count)
        with pytest.raises(InputError, match=f"promises {count} points, but the file has 3"):
            kdstore.build(None, path)
    patch(path, *COUNT, 0)
    patch(path, *LEGACY_COUNT, 3)
    assert load(path).points == FAR.tolist()


def test_zeros_after_the_points_are_padding(tmp_path):
    assert load(saved(tmp_path, tile(tmp_path / "a.las").read_bytes() + bytes(100), "b.las")).points == FAR.tolist()


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
def test_damaged_files_are_refused_by_name(tmp_path, name):
    whole = tile(tmp_path / name).read_bytes()
    for damaged in b"", b"not what it seems", whole[:20], whole[: len(whole) // 2], whole[:-30]:
        with pytest.raises(InputError, match=name):
            load(saved(tmp_path, damaged, name))


@pytest.mark.parametrize("version", ["WKT1_GDAL", "WKT1_ESRI"])
@pytest.mark.parametrize("code", [2193, 3006, 3035, 6677])
def test_a_system_that_lists_northing_first_matches_its_wkt_without_axes(tmp_path, code, version):
    index = kdstore.build(None, tile(tmp_path / "a.las", keys={1024: 1, 3072: code}))
    assert index.nearest(tile(tmp_path / "b.las", wkt=pyproj.CRS(code).to_wkt(version))).ids.tolist() == [[0], [1], [2]]
    with pytest.raises(InputError, match="differs"):
        index.nearest(tile(tmp_path / "c.las", crs=6678))


def test_extra_bytes_may_be_called_gps_time(tmp_path):
    path = tile(tmp_path / "a.las", point_format=0, extra=[ExtraBytesParams("gps_time", "f8")], gps_time=[1.5, 2, 3])
    kdstore.build(None, path).export(tmp_path / "b.las")
    assert load(tmp_path / "b.las").columns["gps_time"] == [1.5, 2, 3]


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
def test_a_reader_that_has_not_seen_its_last_records_loses_no_system(tmp_path, name):
    class Stream(io.BytesIO):
        def seekable(self):
            return False

    data, wkt = cloud(), laspy.vlrs.known.WktCoordinateSystemVlr(pyproj.CRS(2263).to_wkt())
    data.evlrs = laspy.vlrs.vlrlist.VLRList([wkt])
    data.write(path := tmp_path / name)

    with laspy.open(path, read_evlrs=False) as reader:
        index = kdstore.build(None, reader)
    assert index.crs == "EPSG:2263" and index.get([0, 1, 2]).points.tolist() == FAR.tolist()
    with pytest.raises(InputError, match=r"system after its points; pass its .read\(\)"):
        load(laspy.open(Stream(path.read_bytes())))
    assert load(laspy.open(Stream(path.read_bytes())), crs=2263).points == FAR.tolist()
