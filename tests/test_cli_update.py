"""The commands that change stored rows."""

from pathlib import Path

import pytest
from storage_checks import stored
from test_cli import attempt, folder, run  # noqa: F401

import kdstore

ROWS = {0: (1, 1, 5, "oak"), 1: (2, 2, 6, "ash"), 2: (3, 3, 7, "elm")}


@pytest.fixture(autouse=True)
def trees(folder):  # noqa: F811
    Path("a.csv").write_text("x,y,age,kind\n1,1,5,oak\n2,2,6,ash\n3,3,7,elm\n")
    run("build i.h5 a.csv")


def test_set_reads_a_value_as_the_column_needs_it():
    assert "updated 2 points" in run("update i.h5 --set age=9 --set kind=007 --ids 0,2")
    run("update i.h5 --set age= --set 'note=a = b' --set height=2.5 --where \"kind == 'ash'\"")

    assert stored("i.h5") == {
        0: (1, 1, 9, "007", None, None),
        1: (2, 2, None, "ash", "a = b", 2.5),
        2: (3, 3, 9, "007", None, None),
    }


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_what_was_exported_can_be_taken_back(name):
    run(f"export i.h5 --columns age,kind --where 'age > 5' -o {name}")
    run("update i.h5 --set age=0 --set kind= --where 'age > 0'")
    run(f"update i.h5 --from {name}")

    assert stored("i.h5") == ROWS | {0: (1, 1, 0, None)}


def test_from_takes_standard_input_and_keeps_what_it_is_told_to():
    run("update i.h5 --from - --keep class --types class=uint8", "id;x;class\n2;9;4\n")

    assert stored("i.h5")[2] == (*ROWS[2], 4) and kdstore.open("i.h5").info()["columns"]["class"] == "uint8"


def test_drop():
    run("update i.h5 --drop age,kind")

    assert stored("i.h5") == {i: row[:2] for i, row in ROWS.items()}


def test_a_tile_is_replaced_by_its_name():
    Path("b.csv").write_text("x,y,age,kind\n1,1,8,yew\n")
    run("build t.h5 a.csv b.csv --source-column source")
    assert "--replace" in attempt("append t.h5 a.csv").stderr
    run("append t.h5 a.csv --replace \"source == 'a.csv'\"")

    assert stored("t.h5") == {3: (1, 1, 8, "yew", "b.csv")} | {i + 4: (*row, "a.csv") for i, row in ROWS.items()}


@pytest.mark.parametrize(
    ("arguments", "table", "message"),
    [
        ("", None, "--set"),
        ("--set age=1", None, "--ids"),
        ("--set age --ids 1", None, "NAME=VALUE"),
        ("--set age=old --ids 1", None, "old"),
        ("--set x=1 --ids 1", None, "coordinate"),
        ("--drop age --ids 1", None, "--ids"),
        ("--drop size", None, "size"),
        ("--from -", "age,kind\n1,a\n", "id"),
        ("--from -", "id\n1\n", "no column to set"),
        ("--from -", "id,age\n1.5,1\n", "whole"),
        ("--from -", "id,age\n1,1\n,2\n", "id"),
        ("--from -", "id,age\n1,1\n1,2\n", "more than once"),
        ("--from -", "id,age\n1,1\n9,2\n", "9"),
    ],
)
def test_a_bad_update_names_the_cause_and_changes_nothing(arguments, table, message):
    result = attempt(f"update i.h5 {arguments}", table)

    assert result.exit_code in (1, 2) and message in result.stderr
    assert stored("i.h5") == ROWS
