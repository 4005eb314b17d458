"""Holds docs/api.md to the code."""

import builtins
import importlib
import inspect
import re
from pathlib import Path

import pytest

import kdstore
from kdstore.common.units import DEGREES, METRES

PAGE = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")


def public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


def written(name, member):
    """Return how the page should write a call: with its defaults, but no annotations."""
    if not callable(member):
        return name
    parameters = inspect.signature(member).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def test_every_exported_name_is_described():
    assert [name for name in kdstore.__all__ if not re.search(rf"`{name}[`(]", PAGE)] == []


def test_the_signatures_are_those_of_the_code():
    expected = {written(f"index.{name}", getattr(kdstore.Index, name)) for name in public(kdstore.Index)}
    expected |= {written("build", kdstore.build), written("open", kdstore.open)}

    assert set(re.findall(r"^\| `((?:index\.|build\(|open\()[^`]*)` \|", PAGE, re.MULTILINE)) == expected


def test_every_part_of_a_result_is_described():
    index = kdstore.build(None, [[0, 0]])
    results = [index.get(0), index.nearest([0, 0]), index.within([0, 0], 1), index.pairs(1)]
    names = [*(name for result in results for name in public(result)), *kdstore.Node._fields, *kdstore.Progress._fields]

    assert [name for name in names if not re.search(rf"`{name}[`(]", PAGE)] == []


def test_every_unit_is_listed():
    assert [unit for unit in METRES | DEGREES if f"`{unit}`" not in PAGE] == []


@pytest.mark.parametrize(
    "name", [name for name in kdstore.__all__ if name.endswith("Error") and name != "KDStoreError"]
)
def test_each_error_is_what_the_page_says_it_is(name):
    [listed] = re.findall(rf"^\| `{name}` \| (.*?) \|", PAGE, re.MULTILINE)
    bases = {getattr(kdstore, base, None) or getattr(builtins, base) for base in re.findall(r"\w+", listed)}

    assert bases == set(getattr(kdstore, name).__bases__) - {kdstore.KDStoreError}


@pytest.mark.parametrize("package", ["", ".io", ".scipy", ".sklearn", ".dask", ".plot"])
def test_every_public_call_has_a_signature_that_tools_can_read(package):
    """Reading one evaluates its annotations, which fails on a name that is imported only for type checking."""
    module = importlib.import_module(f"kdstore{package}")
    exported = [getattr(module, name) for name in module.__all__]
    classes = [kind for kind in exported if inspect.isclass(kind) and not issubclass(kind, Exception)]
    members = [getattr(kind, name, None) for kind in classes for name in public(kind)]
    calls = [*classes, *filter(inspect.isfunction, exported + members)]

    assert calls
    assert all(inspect.signature(call) for call in calls)
