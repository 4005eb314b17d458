"""A guess about a text file never changes a value or drops a row, and what is given is never guessed."""

import bz2
import gzip
import io
import lzma
import sys
import zipfile

import numpy as np
import pyarrow as pa
import pytest
from source_checks import saved

import kdstore
from kdstore import InputError
from kdstore.io import read

PLAIN = b"x,y,n\n1,2,a\n3,4,b\n"
BLOCKS = 150_000  # rows that fill more than one block, at the smallest size of a block


def built(folder, content, name="in.csv", **options):
    """Return the points and the columns of an index built from `content`."""
    index = kdstore.build(None, saved(folder, content, name), **options)
    rows = index.get(range(len(index)))
    return list(map(list, rows.points.tolist())), {column: rows[column].tolist() for column in index.columns}


@pytest.mark.parametrize("delimiter", ",\t| ")
def test_commas_beside_whole_coordinates_stay_text_until_they_are_called_decimal(tmp_path, delimiter):
    text = 'x~y~lanes\n1~2~"1,10"\n3~4~"1,1"\n'.replace("~", delimiter)
    with pytest.warns(UserWarning, match=r'decimal="," \(--decimal ,\)'):
        assert built(tmp_path, text)[1] == {"lanes": ["1,10", "1,1"]}
    assert built(tmp_path, text, decimal=",")[1] == {"lanes": [1.1, 1.1]}


@pytest.mark.parametrize("delimiter", ",\t|")
def test_the_coordinates_decide_the_decimal_mark(tmp_path, delimiter):
    text = 'lat~lon~lines\n48.857~2.352~"1,14"\n'.replace("~", delimiter)
    assert built(tmp_path, text) == ([[48.857, 2.352]], {"lines": ["1,14"]})


@pytest.mark.parametrize(
    ("text", "mark", "point"), [("x\ty\n1,234\t2\n", ",", [1.234, 2]), ("x;y;v\n1.234;2;0,5\n", ".", [1.234, 2])]
)
def test_a_coordinate_with_two_meanings_names_the_option(tmp_path, text, mark, point):
    with pytest.raises(InputError, match=f"line 2.*--decimal {mark}"):
        built(tmp_path, text)
    assert built(tmp_path, text, decimal=mark)[0] == [point]


@pytest.mark.parametrize("delimiter", ",\t;")
def test_stray_quotes_never_swallow_rows(tmp_path, delimiter):
    remarks = ['"old mill', "well", 'pipe 12"', "gate"]
    text = "x~y~remark\n".replace("~", delimiter) + "".join(delimiter.join(["1", "2", r]) + "\n" for r in remarks)
    with pytest.raises(InputError, match=r'in.csv, line 2 opens a quote.*quote="none" \(--quote none\)'):
        built(tmp_path, text)
    assert built(tmp_path, text, quote="none")[1] == {"remark": remarks}
    assert len(built(tmp_path, text, quote='"')[0]) == 2


@pytest.mark.parametrize("before", [250, 3 * BLOCKS])
@pytest.mark.parametrize("names", [['"Long Meadow" north end'], ['"unclosed', "b"], ['"Big"', '"Big" Apple']])
def test_a_misplaced_quote_shows_that_tabs_are_not_quoted(tmp_path, before, names):
    names = ['5" pipe'] * before + names
    text = "name\tx\ty\n" + "".join(f"{name}\t1\t2\n" for name in names)
    assert built(tmp_path, text, memory="8MB")[1] == {"name": names}


def test_a_misplaced_quote_after_real_ones_names_the_option(tmp_path):
    with pytest.raises(InputError, match="line 3 has a field that starts with a quote.*--quote none"):
        built(tmp_path, '"x"\t"y"\t"n"\n1\t2\t"a"\n1\t2\t"b" c\n')


@pytest.mark.parametrize("first", ["Alpha,,,DE,north", "Alpha,NA,NA,DE,north", "Alpha,-,-,DE,north", "Alpha"])
def test_a_first_row_without_its_numbers_is_refused_like_any_other(tmp_path, first):
    for line, rows in (1, [first, "Beta,20.5,20.5,FR,south"]), (2, ["Beta,20.5,20.5,FR,south", first]):
        with pytest.raises(InputError, match=rf"in.csv, line {line}\b"):
            built(tmp_path, "\n".join(rows), coords="c1,c2")


@pytest.mark.parametrize("coords", ["450:650", ["450", "550", "650"], [450, 550, 650]])
def test_the_row_with_the_names_asked_for_is_the_header(tmp_path, coords):
    assert built(tmp_path, "Spectra\nsample,450,550,650\na,1,2,3\n", coords=coords) == ([[1, 2, 3]], {"sample": ["a"]})


def test_the_numbered_header_of_pandas_is_no_point(tmp_path):
    text = "0,1,2\n0.5,1.0,2.5\n"
    assert built(tmp_path, text, coords="0:2")[0] == built(tmp_path, text, "a.xyz")[0] == [[0.5, 1, 2.5]]
    assert built(tmp_path, ",0,1\n0,0.5,1.0\n", coords="0:1")[0] == [[0.5, 1]]
    assert len(kdstore.build(None, np.zeros((1, 3))).append(saved(tmp_path, text))) == 1
    assert len(built(tmp_path, text, "a.xyz", header=False)[0]) == 2
    with pytest.warns(UserWarning, match="line 1 is read as a point.*--header"):
        assert len(built(tmp_path, "0,1,2\n3,4,5\n", "a.xyz")[0]) == 2
    assert built(tmp_path, "0,1,2\n3,4,5\n", "a.xyz", header=True)[0] == [[3, 4, 5]]


@pytest.mark.parametrize("header", ["Punkt,Rechts,Hoch,H", "PtID,a,b,c"])
def test_the_number_of_a_surveyed_point_is_no_coordinate(tmp_path, header):
    with pytest.raises(InputError, match="--coords"):
        built(tmp_path, f"{header}\n1,500.5,400.5,9\n", "a.xyz")
    assert built(tmp_path, "Point,Easting,Northing,Elevation\n1,5,4,9\n", "a.xyz") == ([[5, 4, 9]], {"Point": [1]})
    assert built(tmp_path, "Northing,Easting,Elevation\n5,4,9\n", "a.xyz")[0] == [[5, 4, 9]]
    assert built(tmp_path, "east north up strength\n1 2 3 4\n", "a.xyz")[0] == [[1, 2, 3]]


@pytest.mark.parametrize("word", ["null", "NA", "NaN", "N/A", "\\N", "?"])
def test_a_placeholder_is_missing_among_numbers_and_a_word_among_words(tmp_path, word):
    text = f"x,y,parallax,country\n1,2,{word},{word}\n1,2,7.5,BW\n1,2,1.5,ZA\n"
    expected = {"parallax": [None, 7.5, 1.5], "country": [word, "BW", "ZA"]}
    assert built(tmp_path, text)[1] == built(tmp_path, text, types={"parallax": "float"})[1] == expected
    index = kdstore.build(None, tmp_path / "in.csv")
    assert index.get(index.append(tmp_path / "in.csv"))["parallax"].tolist() == expected["parallax"]


@pytest.mark.parametrize("missing", ["-9999,n/a", ["-9999", "n/a"], [-9999, "n/a"], np.array(["-9999.0", "n/a"])])
def test_missing_lists_every_spelling_of_no_value(tmp_path, missing):
    text = "x,y,a,b,c\n1,2,-9999.00,n/a,NA\n1,2,0.5,oak,1\n1,2,, -9999,2\n"
    expected = {"a": [None, 0.5, None], "b": [None, "oak", None], "c": ["NA", "1", "2"]}
    assert built(tmp_path, text, missing=missing)[1] == expected
    with pytest.raises(InputError, match=r"line 3\) has a missing"):
        built(tmp_path, "x,y\n1,2\n-9999.0,2\n", missing=missing)


@pytest.mark.parametrize("missing", ["", []])
def test_an_empty_missing_leaves_only_empty_fields(tmp_path, missing):
    assert built(tmp_path, "x,y,v\n1,2,NA\n1,2,3\n1,2,\n", missing=missing)[1] == {"v": ["NA", "3", None]}


@pytest.mark.parametrize("delimiter", " \t;|")
@pytest.mark.parametrize(
    "below", ["deg~deg~mas/yr~km/s\n---~---~---~---", "deg~deg~mas/yr~km/s", "d~d~Jy~K\n---~---~-~-"]
)
def test_units_and_rules_under_the_header_are_skipped(tmp_path, delimiter, below):
    text = f"ra~dec~pm~rv\n{below}\n10.5~-5.25~3.5~20\n".replace("~", delimiter)
    assert built(tmp_path, text) == ([[10.5, -5.25]], {"pm": [3.5], "rv": [20]})


@pytest.mark.parametrize("name", ["a.txt", "a.asc"])
def test_a_count_under_a_commented_header_is_checked(tmp_path, name):
    assert built(tmp_path, "//X;Y;Z\n2\n1;2;3\n4;5;6\n", name)[0] == [[1, 2, 3], [4, 5, 6]]
    with pytest.raises(InputError, match="has 3 points, but it has 2"):
        built(tmp_path, "//X;Y;Z\n3\n1;2;3\n4;5;6\n", name)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("delimiter", ",\t ")
@pytest.mark.parametrize("value", ["a\r\nb\rc\n", "a long\tline,\r\n" * 60_000], ids=["short", "long"])
def test_a_quoted_value_is_read_as_written(tmp_path, end, delimiter, value):
    text = delimiter.join("xyn") + end + (delimiter.join(["1", "2", f'"{value}"']) + end) * 4
    assert built(tmp_path, text, memory="8MB")[1] == {"n": [value] * 4}


@pytest.mark.parametrize("shift", range(3))
def test_a_quoted_line_end_survives_wherever_the_file_is_cut(tmp_path, shift):
    values = ["a" * (shift + 1), *["\r\n" * 100_000] * 12]
    assert built(tmp_path, "x,y,n\n" + "".join(f'1,2,"{value}"\n' for value in values))[1] == {"n": values}


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_lines_are_counted_across_blocks(tmp_path, end):
    text = ("x,y,n\n" + '1,2,"a\nb"\n\n# c\n' * BLOCKS + "1,oops,c\n").replace("\n", end)
    with pytest.raises(InputError, match=rf"line {4 * BLOCKS + 2}\) has 'oops'"):
        built(tmp_path, text, memory="8MB")


def test_a_quoted_value_that_starts_like_a_comment_is_kept(tmp_path):
    assert built(tmp_path, 'n,x,y\n"#a\nb",1,2\n"# c, d",,\n')[1] == {"n": ["#a\nb"]}


def test_chunks_keep_to_their_size(tmp_path):
    sizes = [len(chunk.points) for chunk in read(saved(tmp_path, "x,y\n" + "1,2\n" * 100_000), chunk_bytes=16_000)]
    assert (sum(sizes), max(sizes) <= 1000) == (100_000, True)


def zipped(data, names=("folder/in.csv",)):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in [*names, "__MACOSX/._in.csv"]:
            archive.writestr(name, data)
    return packed.getvalue()


PACKERS = {
    "in.csv.gz": gzip.compress,
    "in.csv.bz2": bz2.compress,
    "IN.CSV.XZ": lzma.compress,
    "in.csv.zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "in.zip": zipped,
}


@pytest.mark.parametrize("name", PACKERS)
def test_compressed_text_is_read_unless_it_is_cut_short(tmp_path, monkeypatch, name):
    packed = PACKERS[name](PLAIN)
    assert built(tmp_path, packed, name) == built(tmp_path, PLAIN)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(packed)))
    assert len(kdstore.build(None, "-")) == 2
    with pytest.raises(InputError, match=f"{name}.*cut short"):
        built(tmp_path, packed[:-6], name)


def test_a_zip_file_holds_one_file_whose_name_counts(tmp_path):
    assert built(tmp_path, zipped(b"1 2 3\n", ["scan.xyz"]), "a.zip")[0] == [[1, 2, 3]]
    with pytest.raises(InputError, match="one file.*'a.csv', 'b.csv'"):
        built(tmp_path, zipped(PLAIN, ["a.csv", "b.csv"]), "a.zip")
    with pytest.raises(InputError, match="LAS can't be read compressed"):
        built(tmp_path, zipped(b"LASF", ["scan.las"]), "a.zip")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.e57", b"ASTM-E57\x01\x00\x00\x00\xff"),
        ("a.pcd", b"VERSION .7\nFIELDS x y z\nDATA ascii\n1 2 3\n"),
        ("a.nc", b"CDF\x01\x00\x00"),
        ("a.kmz", zipped(PLAIN)),
        ("a.bin", b"\xc3\x28\xff\x00\x01"),
        ("a.dat", b"ab\x00\x01"),
        ("a.dat.gz", gzip.compress(b"\x89PNG\r\n\x1a\n\x00")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_are_said_to_be_unsupported(tmp_path, name, content):
    with pytest.raises(InputError, match=f"{name}.*format isn't supported"):
        built(tmp_path, content, name)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("x\ty\tn\n1\t2\ta,b\n", {"delimiter": "tab"}),
        ("x\ty\tn\n1\t2\ta,b\n", {"delimiter": "\\t"}),
        ("x  y\tn\n 1 2   a,b\n", {"delimiter": "space"}),
        ("x^y^n\n1^2^a,b\n", {"delimiter": "^"}),
        ("x,y,n\n1,2,'a,b'\n", {"quote": "'"}),
        ('x,y,n\n9,9,old\nx,y,n\n1,2,"a,b"\n', {"skip_rows": 2}),
        ('"\n' * 600_000 + "x;y;n\n1;2;a,b\n", {"skip_rows": 600_000, "memory": "8MB"}),
        ("7;8;n\n1;2;a,b\n", {"header": True, "coords": "7,8"}),
    ],
    ids=range(8),
)
def test_options_say_how_a_file_is_laid_out(tmp_path, text, options):
    assert built(tmp_path, text, **options) == ([[1, 2]], {"n": ["a,b"]})


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (PLAIN, {"delimiter": ";"}, "the columns are 'x,y,n'"),
        (PLAIN, {"header": False, "coords": "c0,c1"}, r"line 1\) has 'x'"),
        (b"Title\n" + PLAIN, {"skip_rows": 0}, "the columns are 'Title'|no header"),
        (PLAIN, {"skip_rows": 9}, "empty after line 9"),
        ("x;y\n0,5;1\n", {"decimal": "."}, "'0,5'"),
        (PLAIN, {"delimiter": ";;"}, "delimiter must be one ASCII character.*';;'"),
        (PLAIN, {"delimiter": "5"}, "delimiter must be"),
        (PLAIN, {"delimiter": '"'}, "quote can't be"),
        (PLAIN, {"quote": False}, 'quote must be.*"none"'),
        (PLAIN, {"decimal": ";"}, "decimal must be '.' or ','"),
        (PLAIN, {"header": "yes"}, "header must be True or False"),
        (PLAIN, {"skip_rows": -1}, "skip_rows must be a whole number"),
        (PLAIN, {"missing": [None]}, "missing must list"),
        (PLAIN, {"encoding": "klingon"}, "'klingon' is unknown"),
    ],
)
def test_what_is_given_is_checked_and_never_overruled(tmp_path, text, options, message):
    with pytest.raises(InputError, match=message):
        built(tmp_path, text, **options)
