"""No damaged byte reaches an answer: with any bit flipped, each call is right or says that the file is damaged."""

import collections
import contextlib
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from click.testing import CliRunner
from storage_checks import labelled
from test_damage import extents, flip

import kdstore
from kdstore.cli import main
from kdstore.plot import plot

FLIPS = int(os.environ.get("KDSTORE_TEST_FLIPS", 80))  # try 1000 after a change to the store


def changed(path, count):
    """Make an index with every kind of group and of column."""
    kinds = np.array(["oak", "ash", "elm"])
    index = kdstore.build(path, labelled(range(count)), values={"kind": kinds[np.arange(count) % 3], "same": 4})
    index.append(labelled(range(count, count + 40)), values={"kind": "yew", "same": 5})
    index.update({"whole": np.arange(count + 40) / 2})
    index.update({"number": [-1, -2], "name": ["p", None]}, [1, 2])
    index.delete([0, 13, 70, count + 1])


FILES = {
    "format 1": lambda path: shutil.copy(Path(__file__).parent / "data" / "format1_earth.h5", path),
    "format 2": lambda path: changed(path, 500),
    "format 2, with page checksums": lambda path: changed(path, 7000),
}


def everything(result):
    return result.to_arrow(), result.points


def exported(path, *arguments):
    result = CliRunner().invoke(main, [arguments[0], str(path), *arguments[1:], "-q"], catch_exceptions=False)
    if result.exit_code:
        assert "damaged" in result.stderr
        raise kdstore.CorruptIndexError(result.stderr)
    return result.stdout


def drawn(index):
    import matplotlib.figure

    axes = matplotlib.figure.Figure().add_subplot()
    plot(index, ax=axes, depth=3)
    marks = [np.asarray(own.get_offsets()) for own in axes.collections] + [own.get_xydata() for own in axes.lines]
    return marks, [line.vertices for own in axes.collections for line in own.get_paths()]


def after(change):
    """Return a call that changes a copy of the index, and reads all of that."""

    def call(index):
        copy = Path(shutil.copy(index.path, f"{index.path}.copy"))
        change(kdstore.open(copy, "r+"))
        index = kdstore.open(copy)
        return [everything(records) for records in index.iter_records()]

    return call


def saved(index):
    index.save(copy := f"{index.path}.saved", overwrite=True)
    return [everything(records) for records in kdstore.open(copy).iter_records()]


def calls_for(index):
    """Return {name: call}. Those that read little come first, since they show what the others would hide."""
    axes, is_flat = index.info()["coords"], index.layout.space == "flat"
    points = np.random.default_rng(0).random((30, 2)) * (25 if is_flat else 80)
    many, one = dict(zip(axes, points.T, strict=True)), dict(zip(axes, points[0], strict=True))
    low, high = dict.fromkeys(axes, 3), dict.fromkeys(axes, 12)
    radius = 1 if is_flat else 1e6
    return {
        "one nearest": lambda index: index.nearest(points[0] if is_flat else one, 3).ids,
        "nearest": lambda index: everything(index.nearest(many, 3)),
        "packets": lambda index: index.nearest({axis: np.tile(many[axis], 40) for axis in axes}, 3).ids,
        "filtered": lambda index: index.nearest(many, 3, where="number > 300 and name != 'né 400'").ids,
        "masked": lambda index: index.nearest(many, 2, where=np.arange(index.next_id) % 9 == 0).ids,
        "within": lambda index: everything(index.within(many, radius, sort=True)),
        "count": lambda index: (index.count_within(many, 9 * radius), index.count_in_box(low, high)),
        "box": lambda index: np.sort(index.in_box(low, high).ids),
        "self_nearest": lambda index: index.self_nearest(2).distances,
        "pairs": lambda index: index.pairs(radius / 4, sort=True).to_sparse().nonzero(),
        "predict": lambda index: (index.classify(many, "name").tolist(), index.regress(many, "number")),
        "one aggregate": lambda index: index.aggregate(one, "number", "sum", radius=9 * radius),
        "aggregate": lambda index: [index.aggregate(many, "number", how, radius=9 * radius) for how in ("sum", "max")],
        "aggregate of k": lambda index: index.aggregate(None, "number", "mean", k=3),
        "density": lambda index: index.density(many, radius, where="number > 300", weights="number"),
        "local_shape": lambda index: index.local_shape(many, radius=3 * radius).eigenvalues,
        "local_shape of k": lambda index: index.local_shape(many, k=5).eigenvalues,
        "count_pairs": lambda index: index.count_pairs([0, radius / 4, radius], weights="number", workers=1),
        "cluster": lambda index: index.cluster(radius / 4, 3),
        "thin": lambda index: index.thin(radius),
        "get": lambda index: everything(index.get([1, 2, 300, 499])),
        "records": lambda index: [everything(records) for records in index.iter_records()],
        "inspect": lambda index: (index.info(), index.bounds, index.sample(50).points),
        "nodes": lambda index: list(index.nodes(5)),
        "export": lambda index: exported(index.path, "export"),
        "plot": drawn,
        "delete": after(lambda index: index.delete(where="number < 20")),
        "update": after(lambda index: index.update({"number": 5}, where="id < 200")),
        "store": after(lambda index: index.cluster(radius / 4, store="cluster")),
        "rebalance": after(lambda index: index.rebalance()),
        "save": saved,
    }


def plain(value):
    """Return an answer in a form that `==` compares."""
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    return value.replace_schema_metadata() if isinstance(value, pa.Table) else value


@pytest.mark.parametrize("kind", FILES)
def test_a_flipped_bit_never_changes_an_answer(path, rng, kind, monkeypatch):
    monkeypatch.setattr("kdstore.system.disk.sync", lambda *_: None)
    FILES[kind](path)
    calls, refusals = calls_for(kdstore.open(path)), collections.Counter()
    right = {name: plain(call(kdstore.open(path))) for name, call in calls.items()}
    spans = [*extents(path).values(), *[range(path.stat().st_size)] * 10]
    for number in range(FLIPS):
        span = spans[number % len(spans)]
        offset, bit = int(rng.integers(span.start, span.stop)), 1 << int(rng.integers(8))
        flip(path, offset, bit)
        for name, call in calls.items():
            refusals[name] += 1
            with contextlib.suppress(kdstore.FormatError):
                assert plain(call(kdstore.open(path))) == right[name], f"{name}, with bit {bit} of byte {offset}"
                refusals[name] -= 1
        flip(path, offset, bit)
    assert all(0 < refusals[name] < FLIPS for name in calls)


def test_damage_stays_an_error_however_often_it_is_met(path):
    changed(path, 7000)
    span = extents(path)["segment_0", "points"]
    for offset in span[::4096]:
        flip(path, offset)
    index = kdstore.open(path)
    for query in [[5.0, 5.0], [[5.0, 5.0]] * 5000] * 2:
        with pytest.raises(kdstore.CorruptIndexError, match="'points'"):
            index.nearest(np.array(query), workers=2)
