"""Astropy's tables, positions and quantities keep their meaning."""

import astropy.units as u
import h5py
import numpy as np
import pytest
from astropy.coordinates import FK4, ICRS, AltAz, Angle, EarthLocation, Latitude, Longitude, SkyCoord
from astropy.table import MaskedColumn, QTable, Table
from astropy.time import Time
from astropy.utils.masked import Masked

import kdstore
from kdstore import InputError

pytestmark = pytest.mark.filterwarnings("ignore:skipped 1 row")

RA, DEC = np.array([15.0, 30.0, 30.0]), np.array([-10.0, 20.0, 20.001])
STARS = SkyCoord(RA * u.deg, DEC * u.deg)


def rows(index):
    return index.get(np.arange(len(index))).to_arrow().drop_columns("id").to_pydict()


@pytest.fixture
def sky(path):
    return kdstore.build(path, {"ra": RA, "dec": DEC})


@pytest.mark.parametrize("kind", [Table, QTable])
def test_a_table_keeps_its_masks_units_times_bytes_and_vectors(path, kind):
    times = Time(["2020-01-01T00:00:37.000000001"] * 3, scale="tai")
    times[1] = np.ma.masked
    table = kind({"ra": (RA * u.deg).to(u.hourangle), "dec": (DEC * u.deg).to(u.rad), "seen": times})
    table["flux"] = MaskedColumn(np.array([1, 2, 3], ">f4"), mask=[0, 1, 0], unit="mJy")
    table["source"] = MaskedColumn(np.array([2**62 + 1, 0, 3], ">i8"), mask=[0, 1, 0])
    table["name"] = MaskedColumn([b"a", b"bb", b"c"], mask=[0, 0, 1])
    table["mag"] = np.arange(6.0).reshape(3, 2) * u.ABmag

    index = kdstore.build(path, table)

    found = rows(index)
    np.testing.assert_allclose([found["ra"], found["dec"]], [RA, DEC], rtol=1e-14)
    assert (found["flux"], found["source"]) == ([1, None, 3], [2**62 + 1, None, 3])
    assert (found["name"], found["mag_1"]) == (["a", "bb", None], [1, 3, 5])
    assert index.get([0, 1])["seen"].astype(str).tolist() == ["2020-01-01T00:00:00.000000001", None]
    assert index.info()["column_units"] == {"flux": "mJy", "mag_0": "mag(AB)", "mag_1": "mag(AB)"}
    assert index.nearest(table[1]).ids.tolist() == [1]
    assert index.nearest(table[-1]).ids.tolist() == [2]


@pytest.mark.parametrize("ra", [MaskedColumn(RA, mask=[0, 1, 0]), Masked(Longitude(RA, u.deg), [0, 1, 0])])
def test_a_masked_position_is_refused_or_skipped(path, ra):
    for points in QTable({"ra": ra, "dec": DEC}), {"ra": ra, "dec": DEC}:
        with pytest.raises(InputError, match="row 1.*skip.invalid"):
            kdstore.build(path, points, overwrite=True)
        assert len(kdstore.build(path, points, skip_invalid=True, overwrite=True)) == 2


@pytest.mark.parametrize("stars", [STARS, STARS.frame, STARS.galactic, STARS.transform_to(FK4()).frame])
def test_positions_in_any_fixed_frame_become_icrs(tmp_path, sky, stars):
    for points in stars, Table({"x": RA, "y": DEC, "where": SkyCoord(stars)}):
        found = rows(kdstore.build(tmp_path / "other.h5", points, overwrite=True))
        np.testing.assert_allclose([found["ra"], found["dec"]], [RA, DEC], atol=1e-8)
    assert sky.nearest(stars[2]).ids.tolist() == [2]
    assert sky.nearest([stars[2], stars[0]]).ids.tolist() == [[2], [0]]


def test_distances_and_motions_become_columns(path):
    motion = {"pm_ra_cosdec": [1, 2, 3] * u.mas / u.yr, "pm_dec": [4, 5, 6] * u.mas / u.yr}
    index = kdstore.build(path, SkyCoord(RA * u.deg, DEC * u.deg, [1, 2, 3] * u.kpc, **motion).galactic)

    assert index.info()["column_units"] == {"distance": "kpc", "pm_ra_cosdec": "mas / yr", "pm_dec": "mas / yr"}
    np.testing.assert_allclose(index.get([0, 1, 2])["pm_dec"], [4, 5, 6])


@pytest.mark.parametrize(
    ("points", "problem"),
    [
        (AltAz(az=1 * u.deg, alt=2 * u.deg), "altaz"),
        (Table({"a": STARS, "b": STARS}), "a_ra.*b_ra"),
        (ICRS(), "no positions"),
        (STARS.reshape(3, 1), "1-D|shape"),
        ({"ra": [1], "dec": [1], "t": Time(["2016-12-31T23:59:60"])}, "leap second"),
        ({"ra": RA * u.m, "dec": DEC}, "can't be converted"),
    ],
)
def test_what_has_no_place_on_the_sky_is_refused(path, points, problem):
    with pytest.raises(InputError, match=problem):
        kdstore.build(path, points)


def test_earth_locations_are_on_earth(path):
    index = kdstore.build(path, EarthLocation.from_geodetic([10, -70], [50, -30], [100, 2400]))

    np.testing.assert_allclose([rows(index)[name][1] for name in ("lat", "lon", "height")], [-30, -70, 2400])
    assert index.nearest(EarthLocation.from_geodetic(-70, -31), max_distance=120 * u.km).ids.tolist() == [1]


@pytest.mark.parametrize("radius", [5 * u.arcsec, Angle("5s"), (5 * u.arcsec).to(u.rad), Masked(5 * u.arcsec)])
def test_angles_are_converted_wherever_a_distance_goes(sky, radius):
    assert sky.count_within(STARS, radius).tolist() == [1, 2, 2]
    assert sky.within(STARS[0], radius).ids.tolist() == [0]
    assert sky.nearest(STARS[1], k=3, max_distance=radius).found.tolist() == [True, True, False]
    assert len(sky.pairs(radius)) == 1


def test_each_query_may_have_its_own_radius(sky):
    for radii in [1, 1, 5] * u.arcsec, [1 * u.mas, 1 * u.arcsec, 1 * u.arcmin], Table({"r": [1, 1, 5] * u.arcsec})["r"]:
        assert sky.count_within(STARS, radii).tolist() == [1, 1, 2]
    for wrong in Masked([1, 1, 5] * u.arcsec, [0, 1, 0]), 5 * u.pc:
        with pytest.raises(InputError, match="radius"):
            sky.count_within(STARS, wrong)
    with pytest.raises(InputError, match="max_distance"):
        sky.nearest(STARS, max_distance=Masked(5 * u.arcsec, True))


def test_box_corners_are_converted_but_never_turned(sky):
    low, high = SkyCoord("1.5h", "0d"), {"ra": Longitude("3h"), "dec": Latitude(1, u.rad)}

    assert sorted(sky.in_box(low, high).ids.tolist()) == [1, 2]
    with pytest.raises(InputError, match="box.*ICRS"):
        sky.in_box(low.galactic, high)


def test_an_index_in_parsecs_is_asked_in_kiloparsecs(path):
    index = kdstore.build(path, [[0, 0, 0], [1000, 0, 0], [3000, 0, 0]] * u.pc)

    assert index.nearest([2.9, 0, 0] * u.kpc).distances.tolist() == [pytest.approx(100)]
    assert index.count_within([[0, 0, 0]] * u.kpc, 1.5 * u.kpc).tolist() == [2]
    assert index.in_box([0.5, -1, -1] * u.kpc, [2, 1, 1] * u.kpc).ids.tolist() == [1]
    assert len(index.pairs(2.5 * u.kpc)) == 2
    index.close()
    with kdstore.open(path, "r+") as index:
        index.append([[4, 0, 0]] * u.kpc)
        assert rows(index)["x"][3] == pytest.approx(4000)


def test_a_table_serves_as_values(path):
    values = Table(
        {"flux": MaskedColumn([1.0, 2, 3], mask=[0, 1, 0], unit="Jy"), "seen": Time([59000.5] * 3, format="mjd")}
    )
    kdstore.build(path, STARS, values=values).close()

    with kdstore.open(path, "r+") as index:
        index.update(QTable({"speed": [7, 8] * u.km / u.s}), ids=[2, 0])
        index.update(values[0], ids=[2])
        index.update({"seen": Time("2001-02-03")}, ids=[1])
        assert (rows(index)["flux"], rows(index)["speed"]) == ([1, None, 1], [8, None, 7])
        assert [time.year for time in rows(index)["seen"]] == [2020, 2001, 2020]
        assert index.info()["column_units"] == {"flux": "Jy", "speed": "km / s"}
        with pytest.raises(InputError, match="mJy"):
            index.update({"flux": 1 * u.mJy}, ids=[0])


@pytest.mark.parametrize("kind", ["table", "list", "fits", "ecsv"])
@pytest.mark.parametrize("by_keyword", [False, True])
def test_box_corners_in_a_table_are_refused_in_another_frame(sky, tmp_path, kind, by_keyword):
    def low(frame):
        table = Table({"at": SkyCoord([20], [0], unit="deg", frame=frame)})
        if by_keyword:
            table = Table({"ra": [20.0], "dec": [0.0]}, meta={"RADESYS": frame.upper()})
        if kind in ("table", "list"):
            return table if kind == "table" else [table]
        table.write(tmp_path / f"{frame}.{kind}")
        return tmp_path / f"{frame}.{kind}"

    high = {"ra": [40], "dec": [30]}
    assert sky.count_in_box(low("icrs"), high).tolist() == [2]
    with pytest.raises(InputError, match="(?i)box.*ICRS.*fk4"):
        sky.in_box(low("fk4"), high)


def test_tables_datasets_and_indexes_serve_as_chunks_in_one_list(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["points"] = [[2, 4]]
        file["points"].attrs["scale_factor"] = 0.5
        chunks = [file["points"], Table({"x": [3], "y": [4]}), kdstore.build(None, [[5, 6]])]
        assert rows(kdstore.build(None, chunks))["x"] == [1, 3, 5]
        assert rows(kdstore.build(None, chunks[1:] + chunks[:1]))["x"] == [3, 5, 1]


def test_points_in_kilometres_never_come_under_a_system_in_metres():
    index = kdstore.build(None, [[500, 4000]] * u.km)

    with pytest.raises(InputError, match="'km'.*UTM zone 10N.*'metre'"):
        index.append([[500_000, 4_000_000]], crs=32610)
    assert (len(index), index.crs) == (1, None)


@pytest.mark.parametrize(
    "names", [["radial_velocity"], ["pm_ra_cosdec", "pm_dec"], ["pm_ra_cosdec", "pm_dec", "radial_velocity"]]
)
def test_positions_bring_only_the_motions_that_they_have(names):
    motions = {name: [1, 2, 3] * (u.mas / u.yr if name.startswith("pm") else u.km / u.s) for name in names}
    found = rows(kdstore.build(None, SkyCoord(RA * u.deg, DEC * u.deg, **motions)))
    assert list(found) == ["ra", "dec", *names]
    np.testing.assert_allclose([found[name] for name in names], [[1, 2, 3]] * len(names))


@pytest.mark.parametrize("name", ["inch", "yd", "mi"])
def test_imperial_lengths_are_converted(name):
    unit = getattr(u.imperial, name)
    index = kdstore.build(None, QTable({"x": [0] * u.m, "y": [0] * u.m, "z": [1] * unit}))
    assert index.nearest([0, 0, 0]).distances[0] == pytest.approx(unit.to(u.m), rel=1e-12)
