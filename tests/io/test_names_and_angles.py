"""Coordinates as people name and write them: usual names, angles as text, and units."""

import csv

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from click.testing import CliRunner
from source_checks import saved

import kdstore
from kdstore import InputError
from kdstore.cli import main

SIRIUS = [101.28708333333333, -16.71611111111111]


def points(source, **options):
    index = kdstore.build(None, source, **options)
    return np.array(index.get(range(len(index))).points.tolist())


def chosen(header, **options):
    info = kdstore.build(None, {name: [1.0] for name in header.split(",")}, **options).info()
    return f"{info['space']} {','.join(info['coords'])}"


@pytest.mark.parametrize(
    "expected",
    [
        "sky RAJ2000,DEJ2000",
        "sky _RAJ2000,_DEJ2000",
        "sky RA_ICRS,DE_ICRS",
        "sky RAdeg,DEdeg",
        "sky ra_deg,dec_deg",
        "sky ALPHA_J2000,DELTA_J2000",
        "sky RA (J2000),Dec (J2000)",
        "earth decimalLatitude,decimalLongitude",
        "earth stop_lat,stop_lon",
        "earth latitude_deg,longitude_deg",
        "earth Latitude (decimal degrees),Longitude (decimal degrees)",
        "flat Easting,Northing",
        "flat Easting,Northing,Elevation",
        "flat x [km],y [km]",
    ],
)
def test_usual_names_choose_the_coordinates_in_any_order(expected):
    names = expected.partition(" ")[2].split(",")
    assert chosen(",".join(["e_RAJ2000", "e_DEJ2000", "pmRA", "pmDE", *reversed(names)])) == expected


@pytest.mark.parametrize(
    ("header", "options", "expected"),
    [
        ("Easting,Northing,x,y,Elevation", {}, "flat x,y"),
        ("RAJ2000,DEJ2000,ra,dec", {}, "sky ra,dec"),
        ("stop_lat,stop_lon,x,y", {}, "flat x,y"),
        ("stop_lat,stop_lon,x,y", {"space": "earth"}, "earth stop_lat,stop_lon"),
        ("Easting,Northing,lon,lat", {"space": "flat"}, "flat lon,lat"),
        ("RAJ2000,DEJ2000,RA_ICRS,DE_ICRS", {"coords": "DE_ICRS,RA_ICRS", "space": "sky"}, "sky RA_ICRS,DE_ICRS"),
    ],
)
def test_plain_names_and_options_outrank_usual_names(header, options, expected):
    assert chosen(header, **options) == expected


def test_a_list_of_usual_names_stays_flat_with_a_warning():
    with pytest.warns(UserWarning, match="--space earth"):
        assert chosen("stop_lat,stop_lon", coords="stop_lon,stop_lat") == "flat stop_lon,stop_lat"


@pytest.mark.parametrize(
    "header",
    [
        "RAJ2000,DEJ2000,_RAJ2000,_DEJ2000",
        "stop_lat,stop_lon,Easting,Northing",
        "lat,latitude,lon,Easting,Northing",
        "RAJ2000,DE_ICRS",
        "RAB1950,DEB1950",
        "RA (B1950),Dec (B1950)",
        "e_RAJ2000,e_DEJ2000",
        "ecl_lat,ecl_lon",
        "alpha,delta",
        "lat_deg,lat_min,lon_deg,lon_min",
    ],
)
def test_doubtful_names_are_never_guessed(header):
    with pytest.raises(InputError, match="--coords"):
        chosen(header)


def test_usual_names_match_in_queries_but_not_in_filters():
    index = kdstore.build(None, {"x": [0, 9], "y": [0, 1], "z": [0, 0], "elevation": [5, 7], "Easting": [3, 4]})
    assert index.nearest({"Northing": 1, "Easting": 9, "Elevation": 0}).distances.tolist() == [0]
    assert index.nearest([0, 0, 0], where="Elevation > 6 and easting == 4").ids.tolist() == [1]


@pytest.mark.parametrize(
    "row",
    [
        "06:45:08.9,-16:42:58",
        "06 45 08.9,-16 42 58",
        "6h45m08.9s,-16d42m58s",
        "101°17'13.5\",\N{MINUS SIGN}16° 42\N{PRIME} 58\N{DOUBLE PRIME}",
        '"06:45:08,9",16:42:58S',
    ],
)
def test_a_star_is_where_its_text_says(tmp_path, row):
    found = points(saved(tmp_path, f"name,ra,dec\n#1,{row}\nb,10.5,-00:30:00\n#2,{row}\n"))
    np.testing.assert_allclose(found, [SIRIUS, [10.5, -0.5], SIRIUS], rtol=1e-14)
    np.testing.assert_allclose(points(saved(tmp_path, f"{row}\n"), coords="ra=c0,dec=c1"), [SIRIUS], rtol=1e-14)


@pytest.mark.parametrize("table", [dict, pd.DataFrame, pa.table, lambda data: pd.DataFrame(data, dtype=object)])
def test_hemispheres_are_read_from_any_table(table):
    data = {"lat": ["28.0N", "S28.5", "48°51'36\"N", "-3"], "lon": ["94.8W", "E 94", "2°21.0' W", "1E2"]}
    assert points(table(data)).tolist() == [[28, -94.8], [-28.5, 94], [48.86, -2.35], [-3, 100]]


@pytest.mark.parametrize(
    ("lat", "cause"),
    [
        ("10:60:00", "below 60"),
        ("10:00:60", "below 60"),
        ("10.5:30", "fraction"),
        ("28.0W", "hemisphere"),
        ("-28.0S", "one sign"),
        ("33 51 24s", "south"),
        ("2h30m", "hours"),
        ("unknown", "plain number"),
    ],
)
def test_an_impossible_angle_is_refused_or_skipped(lat, cause):
    table = {"lat": [lat, "1N", None], "lon": [1, "2E", 3]}
    with pytest.raises(InputError, match=f"row 0 .*{cause}.*--skip-invalid"):
        kdstore.build(None, table)
    with pytest.warns(UserWarning, match="2"):
        assert len(kdstore.build(None, table, skip_invalid=True)) == 1


def test_angles_are_no_flat_coordinates():
    with pytest.raises(InputError, match="plain number"):
        kdstore.build(None, {"x": ["10:30"], "y": ["28N"]})


@pytest.mark.parametrize(
    "text",
    [
        "name,ra,dec\n,h,deg\nA,6.75,-16.5",
        "name,ra,dec\n,h,deg\nA,06:45:00,-16:30:00",
        'name,ra,dec\n,"h:m:s","d:m:s"\nA,06 45 00,-16 30 00',
        "name,ra,dec\n,hms,dms\nA,6h45m,-16d30m",
        "name,ra,dec\n,(hours),(Degrees)\nA,101d15m,-16.5",
        "name,ra,dec\n,deg,deg\nA,101:15:00,-16:30:00",
        "name,ra,dec\n,d:m:s,d:m:s\nA,101:15:00,-16:30:00",
        "name,ra,dec\n,double,double\n,deg,deg\nA,6h45m,-16.5",
        f"name,ra,dec\n,rad,rad\nA,{np.radians(101.25)},{np.radians(-16.5)}",
        f"ra (rad),dec [rad]\n{np.radians(101.25)},{np.radians(-16.5)}",
        "RA_hms,Dec_dms\n06:45:00,-16:30:00",
        "RAdeg,DEdeg\n101:15:00,-16:30:00",
    ],
)
def test_a_unit_is_applied_once_even_through_an_export(tmp_path, text):
    path = saved(tmp_path, text)
    index = kdstore.build(None, [path, path])
    index.append(path)
    index.export(tmp_path / "out.csv")
    np.testing.assert_allclose(points(tmp_path / "out.csv"), [[101.25, -16.5]] * 3)


@pytest.mark.parametrize("header", ["x,y,z,t\nm,m,ft,s", "x (m),y (m),z (ft),t\n"])
def test_feet_up_and_metres_across_give_metres(tmp_path, header):
    index = kdstore.build(None, saved(tmp_path, f"{header}\n0,0,100,1\n"))
    assert index.nearest([0, 0, 0]).distances.tolist() == [pytest.approx(30.48)]


def test_a_unit_that_is_no_angle_is_refused(tmp_path):
    with pytest.raises(InputError, match="'lon' is in 'degrees_west'"):
        kdstore.build(None, saved(tmp_path, "lat,lon\ndegrees_north,degrees_west\n1,2\n"))


@pytest.mark.parametrize("nothing", ["", "NA", "-", " "])
@pytest.mark.parametrize("first", ["1,Depot", "S,M"])
def test_stops_without_coordinates_can_be_skipped(tmp_path, first, nothing):
    rows = [f"{first},{nothing},{nothing}", "2,Quay,50.5,8.5", f"3,Yard,{nothing},{nothing}", "4,Mill,51.5,9.5"]
    path = saved(tmp_path, "\n".join(["stop_id,stop_name,stop_lat,stop_lon", *rows]), "stops.txt")
    with pytest.raises(InputError, match="line 2.*--skip-invalid"):
        kdstore.build(None, path)
    with pytest.warns(UserWarning, match="2"):
        index = kdstore.build(None, path, skip_invalid=True)
    assert index.nearest({"lat": 50, "lon": 8}, k=2).ids.tolist() == [1, 3]


def test_a_count_above_bare_pairs_is_a_count(tmp_path):
    assert points(saved(tmp_path, "2\n0,0\n1,1"), coords="c0,c1").tolist() == [[0, 0], [1, 1]]
    path = saved(tmp_path, "3\n0,0\n1,1")
    with pytest.raises(InputError, match="has 3 points, but it has 2.*--skip-rows"):
        points(path, coords="c0,c1")
    assert len(points(path, coords="c0,c1", skip_rows=1)) == 2


def test_a_typed_point_may_be_angles(tmp_path):
    kdstore.build(tmp_path / "sky.h5", {"RAJ2000": [6.75, SIRIUS[0]], "DEJ2000": [SIRIUS[1]] * 2}).close()
    command = ["nearest", str(tmp_path / "sky.h5"), "--point"]
    [row] = csv.DictReader(CliRunner().invoke(main, [*command, "ra=06:45:08.9,dec=-16:42:58"]).stdout.splitlines())
    assert row["id"] == "1"
    assert "below 60" in CliRunner().invoke(main, [*command, "ra=06:75:00,dec=0"]).stderr
