"""What kdstore writes as CSV it reads back unchanged, and other writers' values are left alone."""

import csv
import itertools

import pyarrow as pa
import pytest
from click.testing import CliRunner
from source_checks import saved

import kdstore
from kdstore.cli import main

PIECES = ["", "'", "=", "+44 20", "-", "@a", " ", "\t", "\r\n", '"', "#", "//", ",", "1", "é"]
AWKWARD = ["".join(pieces) for pieces in itertools.product(PIECES, repeat=3)]


def run(arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.stderr


def columns_of(index):
    rows = index.get(range(len(index)))
    return {name: rows[name].tolist() for name in index.columns}


def through(folder, name, columns):
    """Return `columns` after an export to the file `name` and a build from it."""
    zeros = [0.5] * len(next(iter(columns.values())))
    kdstore.build(folder / "a.h5", pa.table({"x": zeros, "y": zeros, **columns})).close()
    run(["export", str(folder / "a.h5"), "--no-ids", "-o", str(folder / name)])
    return columns_of(kdstore.build(None, folder / name))


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
def test_any_text_comes_back_and_none_is_a_formula(tmp_path, name):
    columns = {"text": [*AWKWARD, "+44 20 7946", "=1+1", None]}
    assert through(tmp_path, name, columns) == columns
    with open(tmp_path / name, newline="", encoding="utf-8") as file:
        cells = [row[2] for row in csv.reader(file, delimiter="," if name == "out.csv" else "\t")]
    assert {"'+44 20 7946", "'=1+1"} <= set(cells)
    assert not any(cell.lstrip().startswith(("=", "@a", "+44 20")) for cell in cells)


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
@pytest.mark.parametrize("gap", [0, 300])
def test_text_that_looks_like_something_else_stays_text(tmp_path, name, gap):
    columns = {
        "zip": ["12", "13"],
        "code": ["007", "-1.5"],
        "land": ["NA", "5"],
        "word": ["true", "false"],
        "blank": ["", None],
        "phone": ["+44 20", "'tis"],
        "number": [12, None],
        "flag": [True, False],
    }
    columns = {column: [None] * gap + values for column, values in columns.items()}
    assert through(tmp_path, name, columns) == columns


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
def test_names_come_back(tmp_path, name):
    names = ["=h", "'=h", "'tis", " padded ", "#n", "12", "NA", 'a "b"', "a,b\tc", "two\nlines"]
    columns = {column: ["a"] for column in names}
    assert through(tmp_path, name, columns) == columns


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_the_apostrophes_of_other_writers_stay(tmp_path, quoting, end):
    values = ["'=1+1", "'+44, 20", "'tis"]
    with open(tmp_path / "in.csv", "w", newline="") as file:
        rows = [["x", "y", "v", "n"], *([1, 2, value, "12"] for value in values)]
        csv.writer(file, quoting=quoting, lineterminator=end).writerows(rows)
    assert columns_of(kdstore.build(None, tmp_path / "in.csv")) == {"v": values, "n": [12] * 3}


def test_quoted_numbers_still_fit_a_column_of_numbers(tmp_path):
    index = kdstore.build(None, saved(tmp_path, 'x,y,n\n1,2,"12"\n'), types={"n": "int"})
    index.append(tmp_path / "points.csv")
    assert columns_of(index) == {"n": [12, 12]}


def test_the_command_line_takes_the_options_as_they_are_typed(tmp_path):
    path = saved(tmp_path, 'junk\n0,5\t2\t"a\t-9999\n1\t2\tb"\t7\n')
    options = r"--delimiter \t --decimal , --quote none --no-header --skip-rows 1 --missing -9999,n/a --coords c0,c1"
    run(["build", str(tmp_path / "a.h5"), str(path), *options.split()])
    with kdstore.open(tmp_path / "a.h5") as index:
        assert columns_of(index) == {"c2": ['"a', 'b"'], "c3": [None, 7]}


@pytest.mark.parametrize(("lat", "lon", "notes"), [("y", "x", 1), ("POINT_Y", "POINT_X", 1), ("lat", "lon", 0)])
def test_angles_that_would_read_back_as_flat_are_written_with_a_note(tmp_path, caplog, lat, lon, notes):
    index = kdstore.build(None, {lon: [8.5], lat: [47.25]}, coords={"lat": lat, "lon": lon})
    with caplog.at_level("INFO", "kdstore.files"):
        index.export(tmp_path / "out.csv")

    assert len(caplog.messages) == notes
    for note in caplog.messages:
        again = kdstore.build(None, tmp_path / "out.csv", coords=note.split("'")[-2])
        assert again.info()["space"] == "earth" and again.get([0]).points.tolist() == [(47.25, 8.5)]
