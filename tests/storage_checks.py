"""What the storage tests share: an index's whole contents, as kdstore and as plain h5py see them."""

import datetime
import itertools
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import brute
import h5py
import numpy as np
import pyarrow as pa

import kdstore

SMALL_MEMORY = 60_000  # a few thousand points spill


def labelled(ids):
    """Return a table in which everything about a row follows from its number."""
    ids = np.asarray(ids, np.int64)
    names = [None if i % 7 == 3 else f"né {i}" for i in ids.tolist()]
    return {"x": ids * 37 % 101 / 4, "y": ids * 11 % 53 / 2, "number": ids, "name": pa.array(names, pa.large_string())}


def every_type(ids):
    """Return `labelled`, with a column of every type, whole and with missing values."""
    ids = np.asarray(ids, np.int64)
    columns = {"flag": ids % 3 == 0, "text": np.array(["", "a/b", "日本"])[ids % 3], "float32": np.float32(ids / 8)}
    for kind in ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]:
        columns[kind] = np.iinfo(kind).max - (ids % 100).astype(kind)
    columns |= {"float64": ids / 3, "time": ids.astype("M8[s]"), "speed (m/s)": (ids * 1000).astype("M8[ns]")}
    table = {name: pa.array(values) for name, values in (labelled(ids) | columns).items()}
    table["zoned"] = pa.array(ids, pa.timestamp("ms", str(datetime.UTC)))
    gaps = {f"{name} gaps": pa.array(columns[name], mask=ids % 5 == 1) for name in ["flag", "int64", "float64", "time"]}
    return pa.table(table | gaps)


def rows_of(table, ids):
    """Return {id: row}, where a row is a tuple of plain values."""
    return dict(zip(map(int, ids), (tuple(row.values()) for row in pa.table(table).to_pylist()), strict=True))


def expected(ids, make=labelled):
    return rows_of(make(list(ids)), ids)


def contents(index):
    rows = {}
    for records in index.iter_records():
        rows |= rows_of(records.to_arrow().drop_columns("id"), records.ids)
    assert len(rows) == len(index)
    return rows


def stored(path):
    """Return the contents of a file, which must pass `verify`."""
    with kdstore.open(path) as index:
        index.verify()
        return contents(index)


def _plain_column(group, facts, number, kind, rows):
    name = f"column_{number}"
    if name not in group:
        return [None] * rows
    values = group[name][()]
    if kind == "text":
        offsets = group[f"{name}_offsets"][()]
        values = [values[offsets[entry] : offsets[entry + 1]].tobytes().decode() for entry in range(len(offsets) - 1)]
    elif kind == "bool":
        values = np.unpackbits(values, bitorder="little").astype(bool).tolist()
    elif kind.startswith("datetime"):
        values = pa.array(values, pa.timestamp(*kind[9:-1].split(", "))).to_pylist()
    else:
        values = values.tolist()
    if number in facts.get("constant", []):
        values = values[:1] * rows
    elif f"{name}_codes" in group:
        values = [values[code] for code in group[f"{name}_codes"][()]]
    if f"{name}_valid" not in group:
        return values[:rows]
    valid = np.unpackbits(group[f"{name}_valid"][()], bitorder="little")
    return [value if is_valid else None for value, is_valid in zip(values[:rows], valid[:rows], strict=True)]


def _updated_column(file, facts, segment, number, kind):
    slots = file[segment]["ids"].size
    values = _plain_column(file[segment], facts[segment], number, kind, slots)
    updates = [name for name, own in facts.items() if (own.get("segment"), own.get("column")) == (segment, number)]
    for name in sorted(updates, key=lambda name: facts[name]["order"]):
        listed = file[name]["slots"][()].tolist() if "slots" in file[name] else range(slots)
        for slot, value in zip(listed, _plain_column(file[name], facts[name], number, kind, len(listed)), strict=True):
            values[slot] = value
    return values


def plain_contents(path):
    """Return the same as `contents`, by following the format's documentation with h5py."""
    rows = {}
    with h5py.File(path, "r") as file:
        manifest = json.loads(file["manifest"][()].tobytes())
        facts, schema = {name: group["facts"] for name, group in manifest["groups"].items()}, manifest["schema"]
        numbers = (number for number in itertools.count() if number not in schema.get("retired", []))
        kinds = dict(zip(numbers, schema["columns"].values(), strict=False))
        assert set(file) == {"manifest", *facts}
        for name, entry in manifest["groups"].items():
            shapes = {array: list(file[name][array][()].shape) for array in file[name]}
            assert shapes == {array: place[1] for array, place in entry["arrays"].items()}
        for name in (name for name in facts if facts[name]["kind"] == "segment"):
            group = file[name]
            slots = set(group["by_id"][()].tolist())
            for run in (run for run in facts if (facts[run]["kind"], facts[run].get("segment")) == ("deleted", name)):
                slots -= set(file[run]["slots"][()].tolist())
            axes = [axis.reshape(-1).tolist() for axis in group["points"][()].swapaxes(0, 1)]
            columns = [_updated_column(file, facts, name, number, kind) for number, kind in kinds.items()]
            fields, ids = axes * (schema["space"] == "flat") + columns, group["ids"][()].reshape(-1).tolist()
            rows |= {ids[slot] + facts[name]["id_start"]: tuple(field[slot] for field in fields) for slot in slots}
    return rows


def assert_exact(index, points, ids=None, k=5):
    """Check a flat index against brute force, and that it holds just these points."""
    points = np.asarray(points, float)
    queries = np.vstack([points[:: max(len(points) // 8, 1)] + 0.25, np.zeros(index.dim)])
    found, (distances, wanted) = index.nearest(queries, k=k), brute.nearest(points, queries, k, ids=ids)
    assert found.ids.tolist() == wanted.tolist()
    np.testing.assert_allclose(found.distances, distances, rtol=1e-12)
    assert len(index) == len(points)
    assert np.array_equal(index.get(np.arange(len(points)) if ids is None else ids).points, points)
    index.verify()


def beside(path):
    """Return the names of the other files in the index's folder."""
    return sorted(set(os.listdir(path.parent)) - {path.name})


def start(script, *arguments):
    """Run Python in a process of its own, with this module's names and `path`, its first argument."""
    prelude = "import os, sys, time, numpy as np, kdstore\nfrom storage_checks import *\npath = sys.argv[1]\n"
    folders = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return subprocess.Popen(
        [sys.executable, "-u", "-c", prelude + textwrap.dedent(script), *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(folders)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    """Return what a process printed. The time limit only turns a hang into a failure."""
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == status, f"{output[-500:]}\n{errors}"
    return output
