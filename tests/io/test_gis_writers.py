import os
import signal
import subprocess
import sys

import astropy.units as u
import geopandas
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyogrio
import pytest
from click.testing import CliRunner
from geo_checks import LATS, LONS, NAMES, built, contents, places

import kdstore
from kdstore.cli import main
from kdstore.errors import InputError

KINDS = ["parquet", "geoparquet", "gpkg"]
A, B = np.array(LONS), np.array(LATS)
TIMES = np.array(["0001-01-01", "NaT", "9999-12-31T01:02:03"], "M8[s]")
COLUMNS = {
    "name": ["", None, "=Zürich"],
    "flag": [True, None, False],
    "small": np.array([0, 1, 255], np.uint8),
    "wide": np.array([0, 1, 2**32 - 1], np.uint32),
    "big": np.array([0, 1, 2**63 - 1], np.uint64),
    "single": np.array([0.1, np.inf, 2], np.float32),
    "when": TIMES,
    "zoned": pa.array([0, None, 10**12], pa.timestamp("ms", "Europe/Zurich")),
    "mass": [1, 2, 3] * u.kg,
    "FID": [7, 7, 7],
    "geom": ["a", "b", "c"],
    "geometry": [1.5, 2, 3],
}
INDEXES = {
    "earth": ({"Latitude": B, "Longitude": A}, {}),
    "nad83": ({"lat": B, "lon": A}, {"crs": 4269}),
    "feet up": ({"z": A * 2, "y": B, "x": A}, {"crs": "EPSG:26910+6360", "coords": "z,y,x"}),
    "sky": ({"ra": A % 360, "dec": B}, {}),
    "flat": ({"a": A * u.km, "b": B * u.km, "c": A * u.km, "d": B * u.km}, {"coords": "a:d", "scale": [1, 2, 3, 4]}),
    "periodic": ({"x": A % 7, "y": B % 7}, {"period": [7, np.inf]}),
}


def opened(path):
    return geopandas.read_file(path) if path.suffix == ".gpkg" else geopandas.read_parquet(path)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", INDEXES)
def test_an_export_builds_the_same_index(tmp_path, kind, name):
    points, options = INDEXES[name]
    index = built(points | COLUMNS, **options)
    index.export(tmp_path / f"out.{kind}", ids=False)
    again = built(tmp_path / f"out.{kind}")

    facts = ["space", "coords", "columns", "unit", "column_units", "scale", "period"]
    assert [again.info()[fact] for fact in facts] == [index.info()[fact] for fact in facts]
    assert again.crs == index.crs and contents(again) == contents(index)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("crs", [None, "EPSG:32610"])
def test_geopandas_opens_an_export(tmp_path, kind, crs):
    index = built(places(crs) if crs else {"lat": LATS, "lon": LONS, "name": NAMES})
    index.export(path := tmp_path / f"out.{kind}")
    frame = opened(path)
    assert frame.crs == (crs or "EPSG:4326")
    assert [list(values) for values in (frame.geometry.x, frame.geometry.y, frame["name"])] == [LONS, LATS, NAMES]
    index.export(path, where="name == 'nowhere'")
    assert len(opened(path)) == len(built(path)) == 0
    assert os.listdir(tmp_path) == [path.name]


def test_parquet_keeps_its_coordinate_columns_and_has_a_geometry_only_on_a_map(tmp_path):
    def names(index, name, **options):
        index.export(tmp_path / name, **options)
        return pq.read_schema(tmp_path / name).names

    earth, flat = built(places()), built({"x": A, "y": B})
    assert names(earth, "a.parquet") == ["id", "lat", "lon", "name", "geometry"]
    assert names(earth, "a.parquet", columns=["name"]) == ["id", "name"]
    assert names(flat, "a.parquet") == ["id", "x", "y"]
    assert names(flat, "a.geoparquet", columns=[]) == ["id", "x", "y", "geometry"]
    assert opened(tmp_path / "a.geoparquet").crs is None


@pytest.mark.parametrize("kind", ["geoparquet", "gpkg"])
def test_a_query_that_finds_nothing_has_no_geometry(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    kdstore.build("a.h5", places()).close()
    (tmp_path / "q.csv").write_text("lat,lon\n0,0\n-12,-77\n")
    result = CliRunner().invoke(main, f"nearest a.h5 --from q.csv --max-distance 1km --columns name -o out.{kind}")
    assert result.exit_code == 0, result.output
    assert [shape and shape.wkt for shape in opened(tmp_path / f"out.{kind}").geometry] == [None, "POINT (-77 -12)"]


def test_a_geopackage_that_was_reprojected_since_is_in_its_new_system(tmp_path):
    built(places()).export(path := tmp_path / "a.gpkg")
    metadata = pyogrio.read_info(path)["layer_metadata"]
    opened(path).to_crs(3857).to_file(tmp_path / "b.gpkg", layer_metadata=metadata)
    index = built(tmp_path / "b.gpkg")
    assert (index.layout.names, index.crs) == (("x", "y"), "EPSG:3857")


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        ({"a": np.uint64(2**63)}, "2\\^63"),
        ({"a": np.datetime64(1, "us")}, "millisecond"),
        ({"a": np.datetime64("10000-01-01")}, "9999"),
        ({"a": "x\0y"}, "zero byte"),
    ],
)
def test_what_a_geopackage_cannot_hold_is_refused_and_leaves_no_file(tmp_path, values, problem):
    with pytest.raises(InputError, match=f"'a'.*{problem}"):
        built(places(), values=values).export(tmp_path / "out.gpkg")
    assert os.listdir(tmp_path) == []


def test_a_geopackage_is_as_private_as_its_index(tmp_path):
    kdstore.build(tmp_path / "a.h5", places()).close()
    (tmp_path / "a.h5").chmod(0o600)
    kdstore.open(tmp_path / "a.h5").export(tmp_path / "out.gpkg")
    assert (tmp_path / "out.gpkg").stat().st_mode & 0o077 == 0


@pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="elsewhere a hidden draft stays until the next write")
def test_a_kill_while_a_geopackage_is_written_leaves_nothing(tmp_path):
    code = (
        "import kdstore as k, os; k.build(None, [[0, 1]]).export('a.gpkg', progress=lambda _: os.kill(os.getpid(), 9))"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == -signal.SIGKILL
    assert os.listdir(tmp_path) == []


def test_to_geopandas_is_to_pandas_with_points():
    found = built({"lat": LATS, "lon": LONS, "name": NAMES}).nearest(
        {"lat": [0, -12], "lon": [0, -77]}, 2, max_distance=9
    )
    frame = found.to_geopandas(["name"])
    pd.testing.assert_frame_equal(pd.DataFrame(frame.drop(columns="geometry")), found.to_pandas(["name"]))
    assert frame.crs == "EPSG:4326" and [shape and shape.wkt for shape in frame.geometry] == [None, "POINT (-77 -12)"]

    frame = built({"z": [3], "y": [2], "x": [1], "geometry": ["a"]}, coords="z,y,x", crs=32610).get(0).to_geopandas()
    assert (frame.crs, frame.geometry[0].wkt, frame["geometry"][0]) == ("EPSG:32610", "POINT Z (1 2 3)", "a")
    with pytest.raises(InputError, match="two coordinates"):
        built([[1.0]]).get(0).to_geopandas()


def _handed_on(index, folder, kind):
    if kind == "index":
        return index
    index.export(folder / f"a.{kind}", ids=False)
    return folder / f"a.{kind}"


@pytest.mark.parametrize("kind", ["index", "fits", "parquet", "gpkg", "las"])
def test_a_stated_system_relabels_coordinates_and_never_converts_them(tmp_path, kind):
    metres_and_feet = built([[1000.0, 2000.0, 30.0]], crs="EPSG:2991+6360")

    again = built(_handed_on(metres_and_feet, tmp_path, kind), crs="EPSG:2992+8228")

    assert again.get([0]).points.tolist() == [[1000, 2000, 30]]
    assert (again.info()["unit"], again.info()["scale"]) == ("foot", None)


@pytest.mark.parametrize("kind", ["index", "fits", "parquet", "gpkg"])
def test_a_stated_system_in_the_same_units_keeps_the_scale_and_the_units_of_columns(tmp_path, kind):
    units = pytest.importorskip("astropy.units")
    index = built([[1000.0, 2000.0]], crs=32610, scale=[1, 5], values={"depth": [3.0] * units.km})

    facts = built(_handed_on(index, tmp_path, kind), crs=32611).info()

    assert (facts["scale"], facts["column_units"]) == ([1, 5], {"depth": "km"})
