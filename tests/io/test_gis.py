import http.server
import json
import threading
import zipfile

import geopandas
import numpy as np
import pandas as pd
import pyarrow as pa
import pyogrio
import pytest
import shapely
from geo_checks import LATS, LONS, NAMES, built, contents, places

import kdstore
from kdstore.errors import InputError
from kdstore.io.formats import geojson

KINDS = ["gpkg", "shp", "geojson", "fgb"]


def saved(frame, folder, kind, **options):
    if kind == "frame":
        return frame
    frame.to_file(folder / f"places.{kind}", **options, **({"SPATIAL_INDEX": "NO"} if kind == "fgb" else {}))
    return folder / f"places.{kind}"


@pytest.mark.parametrize("kind", ["frame", *KINDS])
@pytest.mark.parametrize(("crs", "x", "y"), [("EPSG:4326", "lon", "lat"), ("EPSG:32610", "x", "y")])
def test_points_come_with_their_system_and_columns(tmp_path, kind, crs, x, y):
    index = built(saved(places(crs), tmp_path, kind))
    assert index.crs == crs and contents(index) == {x: LONS, y: LATS, "name": NAMES}


@pytest.mark.parametrize("kind", ["frame", "gpkg", "geojson"])
def test_missing_single_and_other_shapes(tmp_path, kind):
    shapes = shapely.from_wkt([None, "MULTIPOINT (1 2)", "POINT EMPTY"])
    points = saved(places(geometry=shapes), tmp_path, kind)
    with pytest.raises(InputError, match="row 0.*skip-invalid"):
        built(points)
    with pytest.warns(kdstore.SkippedRowsWarning):
        assert built(points, skip_invalid=True).get([1])["lat"].tolist() == [2]
    shapes[2] = shapely.box(0, 0, 1, 1)
    with pytest.raises(InputError, match="row 2 .*isn't one point"):
        built(saved(places(geometry=shapes), tmp_path, kind), skip_invalid=True)


@pytest.mark.parametrize("kind", ["frame", "gpkg", "geojson"])
def test_heights_on_earth_are_a_column_that_some_points_may_lack(tmp_path, kind):
    frame = places(geometry=shapely.from_wkt(["POINT (1 2)", "POINT Z (3 4 5)"]))
    assert contents(built(saved(frame, tmp_path, kind)))["z"] == [None, 5]


@pytest.mark.parametrize("kind", ["frame", "gpkg"])
def test_plain_coordinates_serve_beside_other_shapes(tmp_path, kind):
    frame = places(geometry=[shapely.box(0, 0, 1, 1)] * 3).assign(lat=LATS, lon=LONS)
    assert contents(built(saved(frame, tmp_path, kind))) == {"lat": LATS, "lon": LONS, "name": NAMES}


@pytest.mark.filterwarnings("ignore:Measured")
def test_measures_in_a_geopackage_are_kept(tmp_path):
    table = pa.table({"g": [b"\x01\xd1\x07\0\0" + np.array([1.0, 2, 3]).tobytes()]})
    pyogrio.write_arrow(table, tmp_path / "m.gpkg", geometry_name="g", geometry_type="Unknown", crs="EPSG:32610")
    assert contents(built(tmp_path / "m.gpkg")) == {"x": [1], "y": [2], "m": [3]}


def test_pandas_labels_match_values_to_geometries():
    frame = places().set_axis(["a", "b", "c"])
    for points in frame, frame.geometry:
        assert contents(built(points, values={"n": pd.Series({"c": 3, "a": 1, "b": 2})}))["n"] == [1, 2, 3]


@pytest.mark.parametrize(("ours", "theirs"), [(32610, 32611), (32610, 4326), (4326, 32610)])
def test_queries_in_another_system_are_refused_with_both_names(ours, theirs):
    index = built(places(ours))
    assert index.nearest(places(ours).assign(ra=0, dec=0)).ids.ravel().tolist() == [0, 1, 2]
    with pytest.raises(InputError, match="reference system 'WGS 84.*differs from 'WGS 84"):
        index.nearest(places(theirs))


def test_one_of_several_layers_must_be_chosen(tmp_path):
    path = saved(places(), tmp_path, "gpkg", layer="towns", FID="town_id")
    pyogrio.write_dataframe(pd.DataFrame({"style": ["plain"]}), path, layer="layer_styles")
    assert contents(built(path))["town_id"] == [1, 2, 3]
    saved(places()[:1], tmp_path, "gpkg", layer="ports")
    assert len(built(f"{path}:ports")) == 1
    for unclear in path, f"{path}:typo":
        with pytest.raises(InputError, match="'towns', 'ports'.*places.gpkg:towns"):
            built(unclear)


def test_a_zipped_shapefile_is_read(tmp_path):
    saved(places(), tmp_path, "shp")
    with zipfile.ZipFile(tmp_path / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in tmp_path.glob("places.*"):
            archive.write(path, f"data/{path.name}")
    assert contents(built(tmp_path / "all.zip")) == contents(built(places()))


def test_a_shapefile_that_hides_its_encoding_needs_it_named(tmp_path):
    path = saved(places(), tmp_path, "shp", encoding="cp1252")
    assert contents(built(path))["name"] == NAMES
    path.with_suffix(".cpg").unlink()
    with pytest.raises(InputError, match="'name'.*encoding"):
        built(path)
    assert contents(built(path, encoding="cp1252"))["name"] == NAMES


@pytest.mark.parametrize("kind", [*KINDS, "dbf"])
def test_damaged_files_are_refused(tmp_path, kind):
    frame = geopandas.GeoDataFrame({"n": range(500)}, geometry=shapely.points(np.ones((500, 2))), crs=4326)
    path = saved(frame, tmp_path, kind.replace("dbf", "shp"))
    whole = path.with_suffix(f".{kind}").read_bytes()
    for damaged in [whole[: len(whole) // 2], whole[:-3000], whole[:20], b"not what it seems"]:
        path.with_suffix(f".{kind}").write_bytes(damaged)
        with pytest.raises(InputError, match=f"{path.name}.*damaged"):
            built(path, skip_invalid=True)


@pytest.fixture
def server():
    """A local server, which lists the requests that it gets."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

        do_HEAD = do_GET

    requests = []
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{running.server_port}/a", requests
        running.shutdown()


def test_a_file_leads_to_no_request(tmp_path, server):
    url, requests = server
    layer = f'<OGRVRTLayer name="a"><SrcDataSource>/vsicurl/{url}</SrcDataSource></OGRVRTLayer>'
    linked = json.dumps({**places().__geo_interface__, "crs": {"type": "link", "properties": {"href": url}}})
    files = [(kind, f"<OGRVRTDataSource>{layer}</OGRVRTDataSource>") for kind in KINDS]
    for kind, text in [*files, ("geojson", linked), ("geojson", linked.replace('"crs"', '"CRS"'))]:
        (tmp_path / f"a.{kind}").write_text(text)
        with pytest.raises(InputError):
            built(tmp_path / f"a.{kind}")
    assert requests == []


def test_an_unknown_geojson_system_is_not_taken_for_wgs_84(tmp_path):
    crs = {"type": "name", "properties": {"name": "site grid 7"}}
    (tmp_path / "a.geojson").write_text(json.dumps({**places().__geo_interface__, "crs": crs}))
    with pytest.raises(InputError, match="site grid 7"):
        built(tmp_path / "a.geojson")
    assert built(tmp_path / "a.geojson", crs=32610).layout.space == "flat"


@pytest.mark.parametrize(
    ("times", "kind", "first"),
    [
        (["2020-01-01T10:00:00+02:00", "2020-01-01T10:00:00Z"], "datetime[us, UTC]", "2020-01-01 08:00:00+00:00"),
        (["2020-01-01T10:00:00.123456", None], "datetime[us]", "2020-01-01 10:00:00.123456"),
        (["2020-01-01T10:00:00+02:00", "2020-01-01T10:00:00"], "text", "2020-01-01T10:00:00+02:00"),
    ],
)
def test_geojson_times_keep_their_zones_and_digits(tmp_path, times, kind, first):
    (tmp_path / "a.geojson").write_text(places()[:2].assign(time=times).to_json(drop_id=True))
    index = built(tmp_path / "a.geojson")
    assert (index.info()["columns"]["time"], str(contents(index)["time"][0])) == (kind, first)


@pytest.mark.parametrize("kind", ["gpkg", "fgb"])
@pytest.mark.parametrize("zone", [None, "UTC"])
def test_times_in_a_file_are_as_in_its_frame(tmp_path, kind, zone):
    frame = places().assign(time=pd.to_datetime(["2020-01-01 10:00:00.5", None, None]).tz_localize(zone))
    assert contents(built(saved(frame, tmp_path, kind))) == contents(built(frame))


@pytest.mark.parametrize("block_bytes", [1, 7, 1 << 20])
@pytest.mark.parametrize("odd", [{"type": "feature"}, {"type": "Point"}, {}])
def test_no_geojson_feature_is_passed_over(tmp_path, monkeypatch, odd, block_bytes):
    monkeypatch.setattr(geojson, "_BLOCK_BYTES", block_bytes)
    body = {"geometry": {"type": "Point", "coordinates": [1, 2]}, "properties": {"name": '\\"}],{"features":[{\\'}}
    path, good = tmp_path / "a.geojson", {"type": "Feature", **body}

    def write(*features):
        members = {"links": [{}], "features": features, "more": {"features": [{}]}}
        path.write_text(json.dumps({"type": "FeatureCollection", **members}))

    write(good, good, good)
    assert len(built(path)) == 3
    write(good, odd | body, good)
    with pytest.raises(InputError, match="a.geojson.*only 2 of its 3 features"):
        built(path)


def test_long_integers_in_a_shapefile_are_exact(tmp_path):
    columns = {"cell": [2**62 + 1, 5, -(2**62) - 1], "small": [1, 2, 3], "part": [0.5, 1, 2]}
    index = built(saved(places().assign(**columns), tmp_path, "shp"))
    assert contents(index) == {"lat": LATS, "lon": LONS, "name": NAMES, **columns}
    assert index.get([0])["small"].dtype == np.int64


@pytest.mark.parametrize("is_zipped", [False, True])
def test_a_prj_that_gdal_passes_over_is_honoured_or_refused(tmp_path, is_zipped):
    shapes = saved(places(), tmp_path, "shp")

    def with_prj(text):
        shapes.with_suffix(".prj").write_text(text)
        with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
            for part in tmp_path.glob("places.*"):
                archive.write(part, f"inner/{part.name}")
        return tmp_path / "all.zip" if is_zipped else shapes

    for text in (places().crs.to_wkt(), "EPSG:4326\n"):
        assert built(with_prj(text)).crs == "EPSG:4326"
    for text in ("\n", "{B286C06B-0879-11D2-AACA-00C04FA33C20}"):
        assert built(with_prj(text)).crs is None
    with pytest.raises(InputError, match="'our site grid' is no known.*--crs"):
        built(with_prj("our site grid"))
    assert built(with_prj("our site grid"), crs=32610).crs == "EPSG:32610"


@pytest.mark.parametrize("kind", ["frame", "gpkg"])
def test_heights_on_earth_have_the_unit_of_their_system(tmp_path, kind):
    index = built(saved(places("EPSG:4326+6360", shapely.points(LONS, LATS, 100)), tmp_path, kind))
    assert index.info()["column_units"] == {"z": "US survey foot"}


@pytest.mark.parametrize("crs", ["IAU_2015:49901", "IAU_2015:49902"])
def test_angles_on_mars_are_no_lengths(crs):
    with pytest.raises(InputError, match="isn't in degrees on the earth"):
        built(places(crs))
