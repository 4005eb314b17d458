import datetime
import json
import struct
import uuid
from decimal import Decimal

import dask.dataframe
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import shapely
from geo_checks import LATS, LONS, NAMES, built, contents, places
from source_checks import load

import kdstore
from kdstore.errors import InputError

POINTS = [[0.5, 1, 2], [3, 4, 5.25], [6, 7, 8]]
RED = pa.array([250, 251, 252], pa.uint8())
CLOUD = (("flat", 3, ("x", "y", "z")), POINTS, {"red": [250, 251, 252]}, {"red": "uint8"})


def with_geo(geometry, **facts):
    geo = {"primary_column": "geometry", "columns": {"geometry": facts}}
    return pa.table({"red": RED[: len(geometry)], "geometry": geometry}, metadata={"geo": json.dumps(geo)})


def parquet(folder, table, name="points.parquet", **options):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(table) if isinstance(table, dict) else table, folder / name, **options)
    return folder / name


@pytest.fixture(params=["table", "stream", "parquet", "feather", "saved stream"])
def given(request, tmp_path):
    """Turns a table into each form that must behave as it does."""

    def convert(table):
        if request.param in ("table", "stream"):
            return table if request.param == "table" else table.to_reader(2)
        if request.param == "parquet":
            return parquet(tmp_path, table)
        new = pa.ipc.new_file if request.param == "feather" else pa.ipc.new_stream
        with new(tmp_path / "points.arrow", table.schema) as writer:
            writer.write_table(table, 2)
        return tmp_path / "points.arrow"

    return convert


@pytest.mark.parametrize(
    "geometry",
    [
        [
            struct.pack("<BI3d", 1, 1001, *POINTS[0]),
            struct.pack(">BI3d", 0, 1001, *POINTS[1]),
            struct.pack("<BII3d", 1, 0xA0000001, 2154, *POINTS[2]),
        ],
        [shapely.MultiPoint([point]).wkb for point in POINTS],
        [dict(zip("xyz", point, strict=True)) for point in POINTS],
        POINTS,
        pa.array(POINTS, pa.list_(pa.float32(), 3)),
    ],
)
@pytest.mark.parametrize("chunk_bytes", [1, 1 << 20])
def test_points_in_every_encoding(given, geometry, chunk_bytes):
    assert load(given(with_geo(geometry, crs="EPSG:2154")), chunk_bytes=chunk_bytes) == CLOUD


@pytest.mark.parametrize("facts", [{}, {"crs": "EPSG:4490"}, {"crs": "epsg:4326"}])
def test_degrees_are_on_earth(given, facts):
    index = built(given(with_geo([shapely.Point(120, 45).wkb], **facts)))
    assert index.layout.space == "earth" and index.crs == facts.get("crs", "OGC:CRS84")
    assert contents(index) == {"lat": [45], "lon": [120], "red": [250]}


class Wkb(pa.ExtensionType):
    """What pyarrow writes as Parquet's own GEOMETRY or GEOGRAPHY."""

    def __init__(self, facts):
        self.facts = facts
        super().__init__(pa.binary(), "geoarrow.wkb")

    def __arrow_ext_serialize__(self):
        return json.dumps(self.facts).encode()

    @classmethod
    def __arrow_ext_deserialize__(cls, storage, text):
        return cls(json.loads(text))


@pytest.mark.parametrize(
    ("facts", "space", "crs"),
    [
        ({"crs": "OGC:CRS84"}, "earth", "OGC:CRS84"),
        ({"crs": "OGC:CRS84", "edges": "spherical"}, "earth", "OGC:CRS84"),
        ({"crs": "srid:32610"}, "flat", "EPSG:32610"),
        ({"crs": "srid:0"}, "flat", None),
    ],
)
def test_parquets_own_geometry_types_need_no_geo_key(tmp_path, facts, space, crs):
    table = pa.table({"place": Wkb(facts).wrap_array(pa.array([shapely.Point(120, 45).wkb]))})
    for points in table, parquet(tmp_path, table, store_schema=False):
        index = built(points)
        assert (index.layout.space, index.crs) == (space, crs)


def test_the_callers_system_overrules_even_one_that_is_unreadable(given):
    table = with_geo([shapely.Point(120, 45).wkb], crs="nonsense")
    with pytest.raises(InputError, match="no known reference system"):
        built(given(table))
    assert [built(given(table), crs=crs).layout.space for crs in (4326, 32610)] == ["earth", "flat"]


def test_postgis_points_bring_their_system():
    points = [struct.pack("<BII2d", 1, 0x20000001, srid, 1, 2) for srid in (4326, 4269)]
    assert built(pa.table({"geom": points[:1]})).crs == "EPSG:4326"
    with pytest.raises(InputError, match="isn't in EPSG:4326"):
        built(pa.table({"geom": points}))


@pytest.mark.parametrize("axes", ["xym", "xyzm"])
@pytest.mark.parametrize("layout", ["interleaved", "struct", "wkb"])
def test_m_is_a_column_and_no_coordinate(given, axes, layout):
    point = dict(zip(axes, [1.0, 2, 3, 4], strict=False))
    array = {
        "interleaved": pa.array([list(point.values())], pa.list_(pa.field(axes, pa.float64()), len(axes))),
        "struct": pa.array([point]),
        "wkb": pa.array([struct.pack(f"<BI{len(axes)}d", 1, 1000 * len(axes) - 999, *point.values())]),
    }[layout]
    name = "geoarrow.wkb" if layout == "wkb" else "geoarrow.point"
    index = built(
        given(pa.table([array], pa.schema([pa.field("g", array.type, metadata={"ARROW:extension:name": name})])))
    )
    assert (index.dim, contents(index)) == (len(axes) - 1, {axis: [number] for axis, number in point.items()})


def test_null_and_empty_geometries_are_missing_coordinates(given):
    shapes = [None, shapely.Point(1, 2, 3).wkb, shapely.MultiPoint().wkb]
    with pytest.raises(InputError, match="row 0.*skip-invalid"):
        built(given(with_geo(shapes, crs=None)))
    with pytest.warns(kdstore.SkippedRowsWarning):
        index = built(given(with_geo(shapes, crs=None)), skip_invalid=True)
    assert (len(index), index.get(1).points.tolist()) == (1, [1, 2, 3])


@pytest.mark.parametrize("wkt", ["LINESTRING (0 0, 1 1)", "MULTIPOINT (0 0, 1 1)", None])
def test_other_shapes_are_refused_by_row(tmp_path, wkt):
    shapes = [shapely.Point(1, 2).wkb, shapely.from_wkt(wkt).wkb if wkt else b"\x01\x01\0\0\0 cut short"]
    with pytest.raises(InputError, match="points.parquet: row 1 .*isn't one point"):
        built(parquet(tmp_path, with_geo(shapes)), skip_invalid=True)


def test_geoarrow_multipoints_of_one_are_points_and_lines_are_not(tmp_path):
    path = tmp_path / "a.parquet"
    places(geometry=shapely.from_wkt(["MULTIPOINT (1 2)"])).to_parquet(path, geometry_encoding="geoarrow")
    assert contents(built(path))["lat"] == [2]
    places(geometry=shapely.from_wkt(["LINESTRING (1 2, 3 4)"])).to_parquet(path, geometry_encoding="geoarrow")
    with pytest.raises(InputError, match="linestring.*must be points"):
        built(path)


def test_plain_and_list_columns(given):
    table = pa.table({**dict(zip("xyz", np.transpose(POINTS), strict=True)), "red": RED})
    assert load(given(table), chunk_bytes=1) == CLOUD
    assert load(given(table[:0]))[1:] == ([], {"red": []}, {"red": "uint8"})
    features = pa.table({"features": [[1, 2, 3, 4]]})
    first = load(given(features), coords=["features"])
    assert first.points == load(given(features), like=first.layout).points == [[1, 2, 3, 4]]


def test_int96_times_are_kept_or_refused(tmp_path):
    def read(**times):
        columns = {name: pa.array(np.array([time])) for name, time in times.items()}
        index = built(parquet(tmp_path, {"x": [0], "y": [0], **columns}, use_deprecated_int96_timestamps=True))
        return index.get(0)["time"]

    far, fine = np.datetime64("9999-12-31", "us"), np.datetime64("2020-01-01T00:00:00.000000001")
    assert (str(read(time=far)), read(time=fine)) == (str(far), fine)
    with pytest.raises(InputError, match="'other' has times in nanoseconds"):
        read(time=far, other=fine)


def test_decimals_are_numbers_only_if_none_is_rounded(given):
    big = [Decimal(2**53), Decimal(2**53 + 1)]
    columns = {"whole": pa.array(big, pa.decimal128(38)), "cents": pa.array(big, pa.decimal128(38, 2))}
    small = pa.array([Decimal("0.1"), None], pa.decimal128(38, 18))
    found = contents(built(given(pa.table({"x": [0, 1], "y": [0, 1], "small": small, **columns}))))
    assert (found["whole"], list(map(Decimal, found["cents"])), found["small"]) == (big, big, [0.1, None])


def test_uuids_json_and_times_of_day_become_text(given):
    key = uuid.UUID(int=2**100 + 12345)
    columns = {
        "key": pa.array([None, None, key.bytes], pa.uuid()),
        "tags": pa.array([None, None, '{"a": 1}'], pa.json_()),
        "opens": [None, None, datetime.time(9, 30)],
    }
    found = contents(built(given(pa.table({"x": [0, 1, 2], "y": [0, 1, 2], **columns}))))
    assert [found[name][1:] for name in columns] == [[None, str(key)], [None, '{"a": 1}'], [None, "09:30:00.000000"]]


def test_polars_values_are_exact():
    series = pl.Series("big", [2**53 + 1, None])
    for values in {"big": series}, series.to_frame(), series:
        assert contents(built(np.eye(2), values=values))["big"] == [2**53 + 1, None]


def test_polars_and_duckdb_tables_are_points():
    frame = pl.DataFrame({"lat": LATS, "lon": LONS, "name": NAMES})
    for points in frame, duckdb.from_arrow(frame.to_arrow()), frame.to_dict():
        assert contents(built(points)) == frame.to_dict(as_series=False)


def test_a_folder_is_read_in_natural_order_with_its_partition_keys(tmp_path):
    names = ["day=2/zip=007/part.2.parquet", "day=2/zip=007/part.10.parquet", "day=10/zip=a%2Fb/000000_0"]
    for x, name in enumerate([*names, "day=__HIVE_DEFAULT_PARTITION__/zip=NA/a.parquet"]):
        parquet(tmp_path, {"x": [x], "y": [0]}, name)
    for name in "_SUCCESS", "README.md", "day=2/.part.2.parquet.crc":
        (tmp_path / name).touch()
    parquet(tmp_path, {"x": [9], "y": [9]}, "_temporary/a.parquet")

    found = contents(built(tmp_path))
    assert found == {"x": [0, 1, 2, 3], "y": [0] * 4, "day": [2, 2, 10, None], "zip": ["007", "007", "a/b", "NA"]}


def test_the_index_of_a_dask_frame_is_left_out(tmp_path):
    frame = pd.DataFrame({"x": np.arange(12.0), "y": 0.0})
    dask.dataframe.from_pandas(frame, npartitions=12).to_parquet(tmp_path)
    assert contents(built(tmp_path)) == frame.to_dict("list")


def test_folders_that_are_not_one_table_are_refused(tmp_path):
    with pytest.raises(InputError, match="no Parquet files"):
        built(tmp_path)
    places(32610).to_parquet(tmp_path / "a.parquet")
    places(32611).to_parquet(tmp_path / "b.parquet")
    with pytest.raises(InputError, match="b.parquet.*11N.*10N"):
        built(tmp_path)
    places(32610).assign(more=1).to_parquet(tmp_path / "b.parquet")
    with pytest.raises(InputError, match="b.parquet.*'more'"):
        built(tmp_path)
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(InputError, match="deleted rows"):
        built(tmp_path)


def test_geopandas_feather_is_read_and_damage_is_refused(tmp_path):
    places().to_feather(path := tmp_path / "a.feather")
    assert contents(built(path)) == contents(built(places()))
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="a.feather.*damaged"):
        built(path)
