"""Rows remember their file, so that a tile can be replaced without touching its neighbours."""

import os
from pathlib import Path

import pytest
from storage_checks import contents, expected, labelled, plain_contents, stored

import kdstore

ODD_NAME = "o'c\\t.csv" if os.sep == "/" else "o'c.csv"


@pytest.fixture
def index(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("new").mkdir()
    for name, rows in {"a.csv": "1,1\n2,2", "b.csv": "2,2\n3,3", "new/b.csv": "4,4", ODD_NAME: "5,5"}.items():
        Path(name).write_text(f"x,y\n{rows}\n")
    return kdstore.build("index.h5", ["a.csv", tmp_path / "b.csv"], source_column="source")


ROWS = {0: (1, 1, "a.csv"), 1: (2, 2, "a.csv"), 2: (2, 2, "b.csv"), 3: (3, 3, "b.csv")}


def test_each_row_has_the_name_of_its_file_without_the_folder(index):
    assert stored("index.h5") == plain_contents("index.h5") == ROWS
    assert index.info()["source_column"] == "source"


def test_a_live_name_is_refused_unless_it_is_replaced(index):
    for replace in [None, "source == 'b.csv' and x > 2"]:
        with pytest.raises(kdstore.InputError, match="replace=\"source == 'b.csv'\""):
            index.append("new/b.csv", replace=replace)
    assert stored("index.h5") == ROWS

    assert index.append("new/b.csv", replace="source == 'b.csv'") == range(4, 5)
    assert stored("index.h5") == {0: ROWS[0], 1: ROWS[1], 4: (4, 4, "b.csv")}


def test_the_filter_that_the_error_suggests_works_for_any_name(index):
    index.append(ODD_NAME)
    with pytest.raises(kdstore.InputError) as caught:
        index.append(ODD_NAME)
    index.append(ODD_NAME, replace=str(caught.value).split('replace="')[1].split('" (--')[0])

    assert stored("index.h5") == ROWS | {5: (5, 5, ODD_NAME)}


def test_a_name_is_free_once_its_rows_are_deleted_and_taken_within_a_transaction(index):
    index.delete(where="source == 'b.csv'")
    with pytest.raises(kdstore.InputError, match="b.csv"), index.transaction():
        index.append("new/b.csv")
        index.append("b.csv")

    assert index.append("new/b.csv") == range(4, 5)


def test_two_files_of_one_name_are_refused(index):
    with pytest.raises(kdstore.InputError, match="two of the files"):
        kdstore.build("other.h5", ["b.csv", "new/b.csv"], source_column="source")
    assert not Path("other.h5").exists()


def test_rows_from_memory_have_no_name_unless_they_bring_one(index):
    index.append([[8, 8]])
    index.append([[9, 9]], values={"source": "survey"})

    assert stored("index.h5") == ROWS | {4: (8, 8, None), 5: (9, 9, "survey")}


@pytest.mark.parametrize(("name", "message"), [("x", "coordinate"), ("Kind", "name of the source"), ("", "name")])
def test_the_source_column_cannot_hide_another(index, name, message):
    Path("c.csv").write_text("x,y,kind\n1,1,oak\n")
    with pytest.raises(kdstore.InputError, match=message):
        kdstore.build(None, "c.csv", source_column=name)


def test_dropping_the_source_column_ends_the_bookkeeping(index):
    index.drop_columns("source")
    index.append("b.csv")

    assert (len(index), index.columns, index.info()["source_column"]) == (6, [], None)


def test_replace_is_one_commit_and_spares_the_new_rows(path):
    index = kdstore.build(path, labelled(range(100)))
    with pytest.raises(kdstore.InputError):
        index.append({"x": [float("nan")], "y": [1], "number": [1], "name": ["a"]}, replace="number >= 50")
    assert contents(index) == stored(path) == expected(range(100))

    index.append(labelled(range(100, 110)), replace="number >= 50")
    assert stored(path) == expected([*range(50), *range(100, 110)])
