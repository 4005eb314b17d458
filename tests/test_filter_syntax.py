"""An expression means what its user typed, or is refused."""

import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kdstore

NAMES = ["O'Brien", "OBrien", r"C:\temp\new.las", r"D:\data\old.las", 'a "b"', "'s-Hertogenbosch", "a # b", "a\tb"]


def named(names, **more):
    return kdstore.build(None, {"x": range(len(names)), "y": [0] * len(names), "name": names, **more})


def passing(index, where):
    return index.within([0, 0], np.inf, where=where, sort=True).ids.tolist()


@pytest.fixture
def index():
    return named(NAMES, n=[0, 1, 8, 10, 1000, 2**53, 2**53 + 1, 202401])


@pytest.mark.parametrize(
    ("where", "ids"),
    [
        ("name == 'O''Brien'", [0]),
        ('name == "O\'Brien"', [0]),
        ('name == "a ""b"""', [4]),
        ("name == '''s-Hertogenbosch'", [5]),
        (r"name == r'C:\temp\new.las'", [2]),
        (r"name in [r'D:\', 'D:\data\old.las']", [3]),
        ("name == 'a # b'", [6]),
        ("name == 'a\tb'", [7]),
        ("name in ('OBrien')", [1]),
        ("name in {'OBrien',}", [1]),
        ("n == (1, 8)", [1, 2]),
        ("n in ()", []),
        ("(n) == (1_000)", [4]),
        ("n==1 or(n>=.8e1)and~(n>10.)", [1, 2, 3]),
        (f"n == {2**53 + 1}.0", [6]),
        ("(" * 100 + "n == 1" + ")" * 100, [1]),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_constants_mean_what_was_typed(index, where, ids):
    assert passing(index, where) == ids


def test_a_doubled_quote_deletes_the_row_that_has_the_quote(index):
    assert index.delete(where="name == 'O''Brien'") == 1
    assert index.get([1])["name"].tolist() == ["OBrien"]


@pytest.mark.parametrize(
    ("where", "advice"),
    [
        (r"name != 'C:\temp\new.las'", "put r before"),
        (r"name != 'C:\\temp'", "put r before"),
        (r"name != 'it\'s'", "double a quote"),
        ("name not in ['oak' 'ash']", "put a comma"),
        ("name != 'oak' 'ash'", "character 15"),
        ("name != u'oak'", "character 10"),
        ("name != '''oak'''", "triple quotes"),
        ("name != “oak”", "curly quote"),
        ("name != 'oak", "never closed"),
        ("n > 0 # or 1\n", "'#' has no meaning"),
        ("n > 0) or (n < 1", "character 6"),
        ("n not in [1,000]", "leading zero"),
        ("n != 010", "leading zero"),
        ("n != 0x10", "not a number"),
        ("n != 2024_01", "not a number"),
        ("n != 1e-999", "range of float64"),
        ("not " * 101 + "n > 0", "nested over 100"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_can_be_read_two_ways_is_refused_and_deletes_nothing(index, where, advice):
    with pytest.raises(kdstore.InputError, match=advice):
        index.delete(where=where)
    assert len(index) == len(NAMES)


def as_documented(name):
    return "r'" + name.replace("'", "''") + "'"


@pytest.mark.parametrize("quoted", [repr, ascii, json.dumps, as_documented])
@given(name=st.text("a'\"\\ntx0 ,`#\n\x08\xa0é😀", max_size=6))
def test_text_quoted_by_a_program_finds_its_row_or_is_refused(quoted, name):
    index = named([name, name + "a"])
    try:
        assert passing(index, f"name == {quoted(name)}") == [0]
    except kdstore.InputError:
        is_in_quotes = len(name) > 1 and name[0] == name[-1] == "'"
        assert is_in_quotes if quoted is as_documented else "\\" in quoted(name)


@pytest.mark.parametrize("name", ["size_µm", "area_m²", "ﬁeld", "ऊँचाई", "e\u0301", "class", "r"])
def test_a_name_is_taken_as_typed(name):
    assert passing(named(["a", "b"], **{name: [1, 3]}), f"{name} > 2") == [1]


def test_a_backtick_in_a_name_is_doubled():
    assert passing(named(["a", "b"], **{"a`b": [1, 3]}), "`a``b` > 2") == [1]


def test_long_expressions_do_not_hang():
    code = r"""if True:
        import kdstore, pytest
        index = kdstore.build(None, {"x": [0, 1], "y": [0, 0], "name": ["7", "a"], "n": [-1, 7]})
        for where in ["name == '" + "\\'" * 200_000, 'name == "' + "''" * 200_000, "n > 1" + " " * 900_000 + "`"]:
            with pytest.raises(kdstore.InputError):
                index.delete(where=where)
        for column, kind, row in [("n", int, 1), ("x", float, 0), ("name", str, 0)]:
            members = [kind(number) for number in range(100_000) if number != 1]
            assert index.within([0, 0], 9, where=f"{column} in {members}").ids.tolist() == [row]"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_renaming_touches_only_names(index):
    from kdstore.filter.tokens import renamed

    where = renamed(r"name in ['id', r'\', 'it''s id'] or id==1 or`id`>1e3 and idle<9", {"id": "n", "idle": "x"})
    assert r"['id', r'\', 'it''s id']" in where
    assert passing(index, where) == [1, 5, 6, 7]
