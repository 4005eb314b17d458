"""A reference system or a unit is kept, matched and converted, and never dropped."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import astropy.units as u
import numpy as np
import pyproj
import pytest
from storage_checks import contents, every_type, labelled
from test_cli import attempt, folder, run  # noqa: F401

import kdstore

UTM10, UTM11, FEET_UP = "EPSG:32610", "EPSG:32611", "EPSG:26910+6360"
POINTS = {"x": [500_000.0, 500_003.0], "y": [4e6, 4e6 + 4]}


def test_the_system_is_stored_and_survives_every_change(path):
    index = kdstore.build(path, POINTS, crs=32610)
    index.append(POINTS)
    index.update({"a": 1})
    index.rebalance()
    index.save(path.with_name("copy.h5"))
    index = kdstore.open(path.with_name("copy.h5"))

    assert index.crs == pyproj.CRS(UTM10) and kdstore.build(None, POINTS).crs is None
    assert (index.info()["crs"], index.info()["unit"]) == ("WGS 84 / UTM zone 10N", "metre")
    assert pickle.loads(pickle.dumps(kdstore.build(None, index))).crs == index.crs


@pytest.mark.parametrize("other", [UTM11, "EPSG:26910", "EPSG:2992"])
def test_two_systems_are_refused_everywhere_with_both_names(other):
    ours, theirs = kdstore.build(None, POINTS, crs=UTM10), kdstore.build(None, POINTS, crs=other)
    for call in [
        lambda: kdstore.build(None, [ours, theirs]),
        lambda: ours.append(POINTS, crs=other),
        lambda: ours.append(theirs),
        lambda: ours.nearest(theirs),
        lambda: ours.within(theirs.get([0]), 1),
        lambda: ours.in_box(theirs, theirs),
        lambda: ours.pairs(1, theirs),
    ]:
        with pytest.raises(kdstore.InputError) as caught:
            call()
        assert ours.crs.name in str(caught.value) and theirs.crs.name in str(caught.value)
    assert len(ours) == 2


@pytest.mark.parametrize(
    "spelling",
    [
        "epsg:32610",
        "urn:ogc:def:crs:EPSG::32610",
        "+proj=utm +zone=10 +datum=WGS84",
        "EPSG:32610+5703",
        pyproj.CRS(UTM10).to_wkt("WKT1_GDAL"),
        pyproj.CRS(UTM10).to_wkt("WKT1_ESRI"),
        pyproj.CRS(UTM10).to_json_dict(),
    ],
    ids=lambda spelling: str(spelling)[:30],
)
def test_one_system_matches_however_it_is_spelt(spelling):
    assert kdstore.build(None, POINTS, crs=UTM10).append(POINTS, crs=spelling) == range(2, 4)


@pytest.mark.parametrize("spelling", ["OGC:CRS84", "EPSG:4979", "+proj=longlat +datum=WGS84"])
def test_the_order_of_axes_and_a_height_make_no_other_system(spelling):
    index = kdstore.build(None, {"x": [10], "y": [50]}, crs=4326)
    index.append({"x": [11], "y": [51]}, crs=spelling)

    assert index.layout.space == "earth" and index.nearest({"lat": 51, "lon": 11}).distances.tolist() == [0]


def test_the_first_declared_system_is_adopted(path):
    index = kdstore.build(path, POINTS)
    index.append(POINTS, crs=UTM10)

    assert kdstore.open(path).crs == pyproj.CRS(UTM10)
    with pytest.raises(kdstore.InputError, match="zone 11N"):
        index.append(POINTS, crs=UTM11)


def test_heights_in_feet_count_as_metres():
    index = kdstore.build(None, {"x": [0, 0], "y": [0, 0], "z": [0, 3937]}, crs=FEET_UP)
    found = index.within([0, 0, 0], "1.21km", sort=True)

    assert found.distances.tolist() == pytest.approx([0, 1200], rel=1e-12) and found["z"].tolist() == [0, 3937]
    with pytest.raises(kdstore.InputError, match="NAVD88 height"):
        index.append([[0, 0, 0]], crs="EPSG:26910+5703")
    assert kdstore.build(None, index, coords=["z", "x", "y"]).info()["scale"] == pytest.approx([1200 / 3937, 1, 1])
    assert kdstore.build(None, index, coords=["x", "y"]).info()["scale"] is None


@pytest.mark.parametrize(
    ("points", "crs", "message"),
    [
        (POINTS, "EPSG:0", "no known"),
        (POINTS, "EPSG:5703", "horizontal"),
        (POINTS, 4326, "-90 to 90"),
        ({"lat": [1], "lon": [2]}, UTM10, "doesn't suit"),
        ({"ra": [1], "dec": [2]}, UTM10, "doesn't suit"),
        ({"lat": [1], "lon": [2]}, "EPSG:4807", "degrees on the earth"),
        ({"lat": [1], "lon": [2]}, "IAU_2015:49900", "degrees on the earth"),
        ([[1, 2]], 4326, "guess"),
    ],
)
def test_a_system_that_cannot_be_that_of_the_points_is_refused(points, crs, message):
    with pytest.raises(kdstore.InputError, match=message):
        kdstore.build(None, points, crs=crs)


def test_distances_and_coordinates_are_converted_to_the_unit_of_the_index():
    index = kdstore.build(None, [[0, 0], [1000, 0]], crs="EPSG:2992")  # international feet

    assert [index.count_within([0, 0], radius) for radius in ["304.9m", "304m", 0.305 * u.km, 999]] == [2, 1, 2, 1]
    assert index.nearest([0.3048, 0] * u.km).distances == pytest.approx(0, abs=1e-9)
    for call in [lambda: index.within([0, 0], 1 * u.deg), lambda: index.nearest([0, 0] * u.s)]:
        with pytest.raises(kdstore.InputError, match="'foot'"):
            call()
    with pytest.raises(kdstore.InputError, match="no declared unit"):
        kdstore.build(None, POINTS).within([0, 0], 1 * u.m)


def test_a_column_keeps_its_unit_and_refuses_another():
    index = kdstore.build(None, POINTS, values={"mass": [1, 2] * u.kg})
    for call in [lambda: index.append(POINTS, values={"mass": [1, 2] * u.g}), lambda: index.update({"MASS": 1 * u.g})]:
        with pytest.raises(kdstore.InputError, match="'g'.*'kg'"):
            call()
    assert index.info()["column_units"] == {"mass": "kg"}
    index.drop_columns("mass")
    assert index.info()["column_units"] == {}


@pytest.mark.parametrize("form", ["index", "path", "records"])
@pytest.mark.parametrize("options", [{"period": [30, np.inf], "scale": [1, 2]}, {"coords": {"ra": "x", "dec": "y"}}])
def test_an_index_and_its_records_are_points(path, form, options):
    first = kdstore.build(path, every_type(range(100)), **options)
    first.append(every_type(range(100, 110)))
    first.delete([109])
    points = {"index": first, "path": path, "records": first.get(range(109))}[form]
    second = kdstore.build(None, points)

    assert contents(second) == contents(first) and second.layout == first.layout
    assert all(second.info()[fact] == first.info()[fact] for fact in ["period", "scale", "columns"])
    assert first.nearest(points).distances.tolist() == [[0]] * 109


def test_an_index_made_from_a_private_one_is_private(path):
    kdstore.build(path, labelled(range(5)))
    path.chmod(0o600)
    for number, points in enumerate([path, kdstore.open(path)]):
        assert os.stat(kdstore.build(f"{number}.h5", points).path).st_mode & 0o077 == 0


def test_the_commands_take_and_show_a_system_without_importing_pyproj():
    Path("a.csv").write_text("x,y,z\n0,0,0\n")
    run(f"build i.h5 a.csv --crs {FEET_UP}")
    assert "zone 11N" in attempt(f"append i.h5 a.csv --crs {UTM11}").stderr
    assert "zone 11N" in attempt(f"nearest i.h5 --from a.csv --crs {UTM11}").stderr

    for command, shown in {"info i.h5": "unit         metre", "nearest i.h5 --point 0,0,3937": "0,0,1200"}.items():
        line = [sys.executable, "-X", "importtime", "-m", "kdstore", *command.split()]
        done = subprocess.run(line, capture_output=True, text=True, check=True)
        assert shown in done.stdout and "pyproj" not in done.stderr


def test_export_writes_what_the_command_does(path):
    index = kdstore.build(path, labelled(range(50)))

    assert index.export("a.csv", where="number < 9", columns=["name", "x"]) == 9
    assert Path("a.csv").read_text("utf-8") == run(f"export {path.as_posix()} --where 'number < 9' --columns name,x")
    with pytest.raises(kdstore.InputError, match="also read"):
        index.export(path)
