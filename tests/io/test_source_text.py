import gzip
import io
import subprocess
import sys

import pytest
from source_checks import load, saved

from kdstore.errors import InputError, MissingFileError
from kdstore.io import Layout, TextOptions, read

HEADER = "name,lat,lon,size\n"
ROWS = "Würzburg,49.79,9.95,133731\n#1 Well,-17.5,19,2\nNone,0.25,-0.5,\n"
CLEAN = HEADER + ROWS
EXPECTED = (
    [[49.79, 9.95], [-17.5, 19], [0.25, -0.5]],
    {"name": ["Würzburg", "#1 Well", "None"], "size": [133731, 2, None]},
)
QUOTED = "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines())
AS_SAVED = {
    "no last line end": CLEAN.rstrip(),
    "BOM, CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16, tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "decimal commas": "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": QUOTED.replace(".", ","),
    "quoted and padded": QUOTED.replace('","', '", "'),
    "padded": CLEAN.replace(",", " , "),
    "aligned": " " + QUOTED.replace('","', '" \t  "'),
    "bars": CLEAN.replace(",", "|"),
    "titles": "Towns, by lat and lon\nYear,2024,,\n,,,\n" + CLEAN,
    "units": HEADER + ",deg,deg,people\n" + ROWS,
    "dashes": HEADER + ",-,-,-\n" + ROWS,
    "comments": "# from a survey\n" + CLEAN.replace("\nNone", "\n# a, b, c, d\n// more\nNone"),
    "header in a comment": "# " + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing delimiters in rows": HEADER + ROWS.replace("\n", ",\n"),
    "trailing delimiter in the header": HEADER.replace("\n", ",\n") + ROWS,
    "header case": "name, LAT ,Lon,size\n" + ROWS,
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("chunk_bytes", [1, 1 << 20])
@pytest.mark.parametrize("form", AS_SAVED)
def test_text_as_people_save_it_reads_like_a_clean_file(tmp_path, form, chunk_bytes):
    assert load(saved(tmp_path, AS_SAVED[form], "TOWNS.CSV"), chunk_bytes=chunk_bytes)[1:3] == EXPECTED


def test_another_encoding_must_be_named(tmp_path):
    path = saved(tmp_path, CLEAN.encode("cp1252"))
    with pytest.raises(InputError, match="points.csv, line 2 .*--encoding"):
        load(path)
    assert load(path, text=TextOptions(encoding="cp1252"))[1:3] == EXPECTED


def test_standard_input_is_read_and_described(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CLEAN.encode())))
    notes = []
    assert load("-", notify=notes.append)[1:3] == EXPECTED
    assert notes == ["standard input: text separated by commas, header on line 1; coordinates 'lat', 'lon' (earth)"]


@pytest.mark.parametrize(
    "text",
    [
        "1.5 2 3\n4 5 6\n",
        "2\n1,5 2 3\n4 5 6\n",
        "1\n1.5 2 3\n1\n4 5 6\n",
        "//X,Y,Z\n2\n1.5,2,3\n4,5,6\n",
        "A scan\n  1.5\t\t2  3 \n4 5 6",
        "east north up\nm m m\n1.5 2 3\n4 5 6\n",
    ],
)
def test_clouds_start_with_their_coordinates(tmp_path, text):
    assert load(saved(tmp_path, text, "scan.pts")).points == [[1.5, 2, 3], [4, 5, 6]]


def test_a_count_is_checked_and_no_row_is_dropped(tmp_path):
    with pytest.raises(InputError, match="has 3 points, but it has 2"):
        load(saved(tmp_path, "3\n1 2 3\n4 5 6\n", "scan.pts"))
    notes = []
    assert len(load(saved(tmp_path, "1\n1 2 3\n4 5 6\n", "scan.pts"), notify=notes.append).points) == 2
    assert "has 1 points, but it has 2" in notes[-1]


@pytest.mark.filterwarnings("ignore:line 1 is read as a point")
def test_without_a_header_the_columns_are_numbered(tmp_path):
    assert load(saved(tmp_path, ROWS), coords="lat=c1,lon=c2").points == EXPECTED[0]
    path = saved(tmp_path, "0,1\n2,3\n")
    assert load(path, like=Layout("flat", 2, None)).points == [[0, 1], [2, 3]]
    for like in None, Layout("flat", 2, ("x", "y")):
        with pytest.raises(InputError, match="no header.*'c0', 'c1'.*coords"):
            load(path, like=like)


@pytest.mark.parametrize("chunk_bytes", [1, 1 << 20])
def test_quoted_fields_may_hold_anything(tmp_path, chunk_bytes):
    path = saved(tmp_path, 'x,y,note\n1,2,"a,\n\n# ""b"""\n\n3,4,5" pipe\n# c\n5,6," d"\n')
    assert load(path, chunk_bytes=chunk_bytes).columns == {"note": ['a,\n\n# "b"', '5" pipe', " d"]}
    places = [chunk.name_row(i) for chunk in read(path, chunk_bytes=chunk_bytes) for i in range(len(chunk.points))]
    assert places == [f"row {row} ({path}, line {line})" for row, line in enumerate([2, 6, 8])]


def test_tab_separated_files_need_not_quote(tmp_path):
    assert load(saved(tmp_path, 'x\ty\tn\n1\t2\t"Big" Apple\n')).columns == {"n": ['"Big" Apple']}


def test_a_late_decimal_comma_is_understood(tmp_path):
    assert load(saved(tmp_path, "x;y\n" + "1;2\n" * 1000 + "0,5;3\n"), chunk_bytes=400).points[-1] == [0.5, 3]


BROKEN = {
    "line 4 has 3 fields, but the header has 2": "x,y\n\n\n1,2,3\n1,2\n1,2\n",
    "line 1002 has 1 field,": "x,y\r\n" + "1,2\r\n" * 1000 + "1",
    r"row 1 \(.*line 4\) has a missing": "x,y,n\n1,2,a\n\n,2,b\n",
    r"line 3\) has a missing.*--skip-invalid": "x,y\n1,2\n#N/A,#N/A\n",
    r"line 3\) has a missing": "n,x,y,size\na,1,2,3\n#1 Well,,,4\n",
    r"line 2\) has a missing.*--skip-invalid": "n,x,y\na,NA,NA\nb,1,2\n",
    r"line 2\) has a missing": "n,x,y\nm,,\nb,1,2\n",
    r"line 3\) has '1.234,5'": "x;y\n0,5;2\n1.234,5;2\n",
    r"line 2\) has '1,234'": "x\ty\n1,234\t2\n",
    r"line 2\) .* exactly": "x,y\n9007199254740993,1\n",
    "line 2 has a field that starts with a quote": 'x,y,n\n1,2,"a\n3,4,b\n5,6,"c\n',
    "line 4 is a row of totals": "n,x,y\nTotal,1,2\nb,3,4\nTotal,4,6\n",
    "line 302 has 'late'": "x,y,\n" + "1,2,\n" * 300 + "1,2,late\n",
    "more than one column is named 'n'": "x,y,n,n\n1,2,3,4\n",
    "line 2 is longer than": "x,y\n" + "1" * 3_000_000,
    "5,000 columns": "1," * 4999 + "1\n",
    "zero byte": "x,y\n".encode("utf-16le"),
    "cut short": gzip.compress(CLEAN.encode())[:-12],
    "empty": "\n\n",
}


@pytest.mark.parametrize("message", BROKEN)
def test_broken_text_is_refused_with_file_line_and_cause(tmp_path, message):
    with pytest.raises(InputError, match=message) as caught:
        load(saved(tmp_path, BROKEN[message]))
    assert str(caught.value).count("points.csv") == 1
    assert "\n" not in str(caught.value)


def test_a_broken_first_row_is_not_taken_for_a_title(tmp_path):
    with pytest.raises(InputError, match="line 1 has 2 fields"):
        load(saved(tmp_path, "1 2\n1 2 3\n4 5 6\n", "scan.xyz"))


def test_files_in_a_list_are_matched_by_name_and_typed_together(tmp_path):
    paths = [
        saved(tmp_path, text, f"{i}.csv") for i, text in enumerate(["x,y,v\n", "x,y,v\n1,2,3\n", "V;Y;X\n0,5;5;4\n"])
    ]
    assert load(paths)[1:3] == ([[1, 2], [4, 5]], {"v": [3, 0.5]})
    with pytest.raises(InputError, match="lack the columns 'v'"):
        load([*paths, saved(tmp_path, "x,y\n1,2\n")])
    with pytest.raises(MissingFileError, match="absent.csv"):
        read([*paths, tmp_path / "absent.csv"])


def test_csv_in_and_out_does_not_import_pandas(tmp_path):
    code = """if True:
        import sys
        from kdstore import io
        [chunk], survey = io.read(sys.argv[1]), io.Survey()
        survey.see(chunk.columns)
        io.write([io.conform(chunk.columns, survey.schema())], None)
        assert "pandas" not in sys.modules"""
    path = saved(tmp_path, "x,y,a,b,c\n1,2,=1,0.5,3\n1,2,,,\n")
    done = subprocess.run([sys.executable, "-c", code, path], check=True, capture_output=True, text=True)
    assert done.stdout == 'a,b,c\n"\'=1",0.5,3\n,,\n'
