"""FITS, VOTable, ECSV and IPAC in, and FITS out."""

import gzip

import astropy.units as u
import numpy as np
import pyarrow as pa
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import MaskedColumn, Table
from astropy.time import Time
from click.testing import CliRunner

import kdstore
from kdstore import InputError, io
from kdstore.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:skipped 1 row")

FORMATS = {"a.fits": "fits", "a.vot": "votable", "a.xml": "votable", "a.ecsv": "ascii.ecsv", "a.tbl": "ascii.ipac"}
VOTABLE = """<?xml version="1.0"?><VOTABLE version="1.3"><RESOURCE>{}<TABLE>
<FIELD name="alpha" datatype="double" unit="deg" ucd="pos.eq.ra;meta.main" ref="s"/>
<FIELD name="delta" datatype="double" unit="deg" ucd="pos.eq.dec;meta.main" ref="s"/>
<DATA>{}</DATA></TABLE></RESOURCE></VOTABLE>"""
ONE_ROW = "<TABLEDATA><TR><TD>10</TD><TD>20</TD></TR></TABLEDATA>"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def built(points, **options):
    return kdstore.build("built.h5", points, overwrite=True, **options)


def arrow(index):
    return index.get(np.arange(len(index))).to_arrow().drop_columns("id")


def rows(points, **options):
    return arrow(built(points, **options)).to_pydict()


def stars():
    table = Table({"ra": [0.5, 1.0, 1.5] * u.rad, "dec": [1.0, 2.0, 3.0] * u.deg, "name": ["a b", "null0", "c"]})
    table["source"] = MaskedColumn([2**62 + 1, 5, 6], mask=[0, 1, 0])
    table["flux"] = MaskedColumn([1.5, 2.5, 3.5], mask=[0, 0, 1], unit="mJy")
    return table


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_behaves_as_its_table_does(tmp_path, name):
    stars().write(name, format=FORMATS[name])
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress((tmp_path / name).read_bytes()))

    expected = rows(stars())
    assert expected["ra"] == pytest.approx(np.degrees([0.5, 1, 1.5]))
    assert rows(name) == rows(f"{name}.gz") == expected
    assert built(name).info()["column_units"] == {"flux": "mJy"}
    assert [len(chunk.points) for chunk in io.read(name, chunk_bytes=1) if len(chunk.points)] in ([1, 1, 1], [2, 1])


@pytest.mark.parametrize("name", FORMATS)
def test_masked_positions_and_empty_tables_are_seen_for_what_they_are(name):
    table = stars()
    table["ra"] = MaskedColumn(table["ra"], mask=[0, 1, 0])
    table.write(name, format=FORMATS[name])
    with pytest.raises(InputError, match="row 1.*skip.invalid"):
        built(name)
    stars()[:0].write(name, format=FORMATS[name], overwrite=True)
    assert len(built(name)) == 0


@pytest.mark.parametrize("name", FORMATS)
def test_damaged_files_are_refused_by_name(tmp_path, name):
    stars().write(name, format=FORMATS[name])
    whole = (tmp_path / name).read_bytes()
    for damaged in b"", b"not what it seems", whole[:-2850] if name == "a.fits" else whole[:20]:
        (tmp_path / name).write_bytes(damaged)
        with pytest.raises(InputError, match=name):
            built(name)


@pytest.mark.parametrize("name", ["a.fits", "a.ecsv", "a.hdf5"])
def test_astropys_special_columns_come_back_from_its_files(name):
    table = Table({"at": SkyCoord([1, 2], [3, 4], unit="deg", frame="galactic"), "band": [[1, 2], [3, 4]]})
    table["ok"] = MaskedColumn([True, False], mask=[0, 1])
    table["seen"] = Time(["2020-01-01", "2021-01-01"], scale="tt")
    table["ok"].info.serialize_method["fits"] = "data_mask"
    table.write(name, **({"serialize_meta": True, "path": "t"} if name == "a.hdf5" else {}))

    found, expected = rows(name), rows(table)
    assert found.pop("ra") == pytest.approx(expected.pop("ra"))
    assert found.pop("dec") == pytest.approx(expected.pop("dec"))
    assert found == expected


def test_fits_nulls_are_found_before_scaling():
    columns = [fits.Column(name, "J", array=[1000, -1, 3000]) for name in ("x", "y", "depth", "count")]
    hdu = fits.BinTableHDU.from_columns([*columns, fits.Column("bits", "2X", array=np.array([[1, 0]] * 3, bool))])
    hdu.writeto("a.fits")
    for key, value in {"TSCAL1": 0.5, "TZERO1": 7, "TSCAL3": 0.25, "TNULL3": -1, "TZERO4": 2**31, "TNULL4": -1}.items():
        fits.setval("a.fits", key, value=value, ext=1)

    found = rows("a.fits")
    assert (found["x"], found["depth"]) == ([507, 6.5, 1507], [250, None, 750])
    assert found["count"] == [2**31 + 1000, None, 2**31 + 3000]
    assert (found["bits_0"], found["bits_1"]) == ([True] * 3, [False] * 3)


def test_a_fits_table_in_memory_behaves_as_its_file_does():
    stars().write("a.fits")

    with fits.open("a.fits") as hdus:
        assert rows(hdus[1]) == rows(hdus[1].data) == rows(fits.table_to_hdu(stars())) == rows("a.fits")


def test_astropys_own_unsigned_nulls_are_missing():
    Table({"x": [1, 2], "y": [1, 2], "n": MaskedColumn([1, 2], dtype="u4", mask=[0, 1])}).write("a.fits")

    assert rows("a.fits")["n"] == [1, None]


def test_fits_ascii_tables_have_nulls_too():
    columns = [fits.Column(name, "F8.2", array=[1.5, 2.5]) for name in "xy"]
    fits.TableHDU.from_columns([*columns, fits.Column("n", "I4", null="-99", array=[-99, 4])]).writeto("a.fits")

    assert rows("a.fits") == {"x": [1.5, 2.5], "y": [1.5, 2.5], "n": [None, 4]}


def test_arrays_of_varying_length_are_refused_unless_left_out():
    columns = [fits.Column(name, "D", array=[1, 2]) for name in "xy"]
    fits.BinTableHDU.from_columns([*columns, fits.Column("v", "PJ()", array=[[1], [2, 3]])]).writeto("a.fits")

    with pytest.raises(InputError, match="'v'.*keep"):
        built("a.fits")
    assert len(built("a.fits", keep=[])) == 2


@pytest.mark.parametrize("name", ["a.fits", "a.fits.gz"])
def test_one_of_several_tables_is_chosen_by_number_or_name(name):
    hdus = [fits.BinTableHDU(stars()[:count], name=label) for count, label in [(1, "FEW"), (3, "MANY")]]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(name)

    assert [len(built(name + choice)) for choice in ("[1]", "[2]", ":few", "[MANY]")] == [1, 3, 1, 3]
    for unclear in name, f"{name}[0]":
        with pytest.raises(InputError, match=r"\[1\] FEW.*\[2\] MANY"):
            built(unclear)


@pytest.mark.parametrize(
    ("keywords", "frame"),
    [
        ({"RADESYS": "FK4"}, {"frame": "fk4"}),
        ({"EQUINOX": 1950.0}, {"frame": "fk4"}),
        ({"RADESYS": "FK5", "EQUINOX": 1975.0}, {"frame": "fk5", "equinox": "J1975"}),
        ({"RADESYS": "ICRS", "EQUINOX": 2000.0}, {}),
        ({"EQUINOX": 2000.0}, {}),
        ({"EPOCH": 1950.0}, {"frame": "fk4"}),
        ({"EPOCH": 1950.0, "EQUINOX": 2000.0}, {}),
        ({"EPOCH": 1991.25}, {}),
    ],
)
def test_the_frame_in_the_keywords_is_honoured(keywords, frame):
    table = Table({"ra": [10.0, 10.0], "dec": [20.0, -999]}, meta=keywords)
    table.write("a.fits")
    table.meta = {"keywords": {key: {"value": value} for key, value in keywords.items()}}
    table.write("a.tbl", format="ascii.ipac")

    for points in "a.fits", "a.tbl", Table.read("a.fits"):
        index = built(points, skip_invalid=True)
        assert len(index) == 1
        assert index.nearest(SkyCoord(10, 20, unit="deg", **frame)).distances[0] < 1e-10


@pytest.mark.parametrize("keywords", [{"EQUINOX": 1950.0}, {"RADESYS": "FK4"}, {"RADESYS": "FK5", "EQUINOX": 1975.0}])
def test_columns_named_j2000_are_not_precessed_from_the_tables_older_equinox(keywords):
    Table({"RA1950": [9.0], "DE1950": [19.0], "RAJ2000": [10.0], "DEJ2000": [20.0]}, meta=keywords).write("a.fits")

    assert built("a.fits").get([0]).points.tolist() == [(10, 20)]
    assert built("a.fits", coords={"ra": "RA1950", "dec": "DE1950"}).get([0])["RA1950"] > 9.3


def test_a_fits_column_may_have_a_frame_of_its_own():
    keywords = {"RADESYS": "ICRS", "RADE2": "FK4", "EQUI2": 1900.0}
    Table({"mag": [1], "ra": [10.0], "dec": [20.0]}, meta=keywords).write("a.fits")

    assert built("a.fits").nearest(SkyCoord(10, 20, unit="deg", frame="fk4", equinox="B1900")).distances[0] < 1e-10


def test_one_of_a_votables_several_frames_is_found_or_refused(tmp_path):
    old, new = '<COOSYS ID="old" system="eq_FK4"/>', '<COOSYS ID="new" system="ICRS"/>'
    plain = VOTABLE.replace(' ref="s"', "")
    both = plain.format(old + new, ONE_ROW)
    grouped = both.replace("<DATA>", '<GROUP ref="old"><FIELDref ref="alpha"/><FIELDref ref="delta"/></GROUP><DATA>')
    nearer = plain.format(old, ONE_ROW).replace("<RESOURCE>", f"<RESOURCE>{new}</RESOURCE><RESOURCE>")

    for text in grouped, nearer:
        (tmp_path / "a.vot").write_text(text)
        assert built("a.vot").nearest(SkyCoord(10, 20, unit="deg", frame="fk4")).distances[0] < 1e-10
    (tmp_path / "a.vot").write_text(both)
    with pytest.raises(InputError, match="EQ_FK4 or ICRS.*SkyCoord"):
        built("a.vot")
    (tmp_path / "a.vot").write_text(both.replace("alpha", "RA_ICRS").replace("delta", "DE_ICRS"))
    assert built("a.vot").get([0]).points.tolist() == [(10, 20)]


def test_a_votable_declares_its_coordinates_and_their_frame(tmp_path):
    (tmp_path / "a.vot").write_text(VOTABLE.format('<COOSYS ID="s" system="eq_FK4" equinox="B1900"/>', ONE_ROW))
    (tmp_path / "b.vot").write_text(VOTABLE.format('<COOSYS ID="s" system="ecl_FK5"/>', ONE_ROW))

    assert built("a.vot").nearest(SkyCoord(10, 20, unit="deg", frame="fk4", equinox="B1900")).distances[0] < 1e-10
    with pytest.raises(InputError, match="ECL_FK5.*SkyCoord"):
        built("b.vot")


@pytest.mark.parametrize("kind", ["BINARY", "FITS"])
def test_a_votables_links_are_never_followed(tmp_path, kind):
    (tmp_path / "rows").write_bytes(bytes(16))
    link = f'<{kind}><STREAM href="{(tmp_path / "rows").as_uri()}"/></{kind}>'
    (tmp_path / "a.vot").write_text(VOTABLE.format("", link), encoding="utf-16")

    with pytest.raises(InputError, match="kept elsewhere"):
        built("a.vot")


def test_a_votables_link_is_shown_without_its_secrets(tmp_path):
    (tmp_path / "a.vot").write_text(VOTABLE.format("", '<BINARY><STREAM href="store://a/b?sig=SECRET"/></BINARY>'))

    with pytest.raises(InputError, match="at 'store://a/b';"):
        built("a.vot")


def test_ecsv_is_known_by_its_header_and_runs_no_code(tmp_path):
    header = "# %ECSV 1.0\n# ---\n# datatype:\n# - {name: ra, unit: rad, datatype: float64}\n"
    header += "# - {name: dec, datatype: float64}\n# - {name: n, datatype: int64}\n# - {name: t, datatype: string}\n"
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(f"{header}ra dec n t\n1 2 null null\n".encode()))
    (tmp_path / "b.ecsv").write_text(f"{header}# meta: !!python/object/apply:os.mkdir [made]\nra dec n t\n1 2 3 4\n")

    assert rows("a.csv.gz") == {"ra": [np.degrees(1)], "dec": [2], "n": [None], "t": ["null"]}
    with pytest.raises(InputError, match="b.ecsv"):
        built("b.ecsv")
    assert not (tmp_path / "made").exists()


@pytest.mark.filterwarnings("ignore:It is strongly recommended")
def test_an_export_reads_back_in_astropy_and_unchanged_in_kdstore():
    columns = {"alpha": [1.0, 2.0, 3.0], "it's": [4.0, 5.0, 6.0], "blank": ["", "a", "b"]}
    for kind in "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8":
        low, high = np.iinfo(kind).min, np.iinfo(kind).max
        columns[kind] = np.array([low, high, 1], kind)
        columns[f"{kind}_gaps"] = np.ma.array([low, min(high, 2**63 - 2), 1], kind, mask=[0, 0, 1])
    others = {"f4": [0.1, np.inf, 1], "?": [True, False, True], "U": [" a", "b'c", "d"], "M8[us]": [1, 2, 3]}
    for kind, values in others.items():
        columns[kind], columns[f"{kind}_gaps"] = np.array(values, kind), np.ma.array(values, kind, mask=[0, 0, 1])
    columns["zoned"] = pa.array([1, 10**18, None], pa.timestamp("ns", "Europe/Paris"))
    index = kdstore.build("a.h5", columns, coords={"ra": "alpha", "dec": "it's"}, values={"v": [1, 2, 3] * u.km / u.s})
    index.export("a.fits")

    fits.open("a.fits").verify("exception")
    table = Table.read("a.fits")
    table.sort("id")
    for name in columns.keys() - {"zoned", "blank", "U_gaps", "M8[us]", "M8[us]_gaps"}:
        assert table[name].tolist() == np.ma.array(columns[name]).tolist(), name
    assert table["U_gaps"].mask.tolist() == table["zoned"].mask.tolist() == [False, False, True]
    assert Time(table["zoned"][1]).unix == pytest.approx(1e9)
    assert [table[name].unit for name in ("alpha", "it's", "v", "i4")] == [u.deg, u.deg, u.km / u.s, None]
    again = built("a.fits", keep=index.columns)
    assert (again.layout, again.info()["column_units"]) == (index.layout, {"v": "km / s"})
    assert arrow(again).sort_by("alpha") == arrow(index)


def test_an_export_keeps_its_system_and_its_nan():
    index = kdstore.build("a.h5", {"x": [1.0], "y": [2.0], "v": np.array([np.nan])}, crs="EPSG:32610")
    index.export("a.fit")
    index.export("none.fits", where="x > 5")

    assert Table.read("a.fit")["x"].unit == u.m
    assert built("a.fit").crs == index.crs
    assert np.isnan(rows("a.fit")["v"][0])
    assert len(Table.read("none.fits")) == len(built("none.fits")) == 0


@pytest.mark.parametrize(
    "column",
    [
        {"name": ["Ångström", "a"]},
        {"name": ["a\n", "a"]},
        {"name": ["a ", "a"]},
        {"größe": [1, 2]},
        {"n": pa.array([2**64 - 1, None], pa.uint64())},
        {"t": np.array(["12000-01-01", "2000-01-01"], "M8[s]")},
    ],
)
def test_what_fits_cannot_hold_is_refused(tmp_path, column):
    with pytest.raises(InputError, match="FITS can't hold.*Parquet"):
        built({"x": [1, 2], "y": [1, 2], **column}).export("a.fits")
    assert not (tmp_path / "a.fits").exists()


def test_a_searchs_columns_have_their_units():
    stars().write("a.fits")
    built("a.fits", values={"distance": [1, 2, 3] * u.pc})
    for command in (
        "nearest --from a.fits[1] --carry ra,flux -o near.fits",
        "pairs --radius 40 --columns flux -o p.fits",
    ):
        verb, *options = command.split()
        assert CliRunner().invoke(main, [verb, "built.h5", *options]).exit_code == 0

    near, pairs = Table.read("near.fits"), Table.read("p.fits")
    assert [near[name].unit for name in ("distance", "query_ra", "query_flux")] == [u.deg, u.deg, u.mJy]
    assert [pairs[name].unit for name in ("distance", "left_flux", "right_flux")] == [u.deg, u.mJy, u.mJy]


def test_a_fits_export_keeps_the_period_and_the_scale():
    kdstore.build(None, [[0.125, 0.0], [0.5, 3.0]], period=[1, np.inf], scale=[4, 2]).export("a.fits")

    again = kdstore.build(None, "a.fits")

    assert again.nearest([0.875, 0]).distances.tolist() == [1]
    assert again.info()["scale"] == [4, 2]
