"""An index at a URL answers as its file does, from cold, and fetches little to do so."""

import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import worlds
from servers import serving

import kdstore
from kdstore import plot
from kdstore.scipy import KDTree

COUNT = 150_000
NEAR = np.random.default_rng(1).random((12, 3))
MANY = np.random.default_rng(2).random((1500, 3)) / 8
WIDE = np.random.default_rng(3).random((12_000, 3))
RIVALS = MANY[:600] / 100  # which all want the same few points
KINDS = dict(zip("xyz", RIVALS.T, strict=True)) | {"kind": np.arange(len(RIVALS)) % 3}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("served"), np.random.default_rng(0)
    points = rng.random((COUNT, 3))

    def values(count):
        names = [f"tree {number}" for number in range(count)]
        return {"height": rng.random(count), "kind": rng.integers(4, size=count), "name": names}

    kdstore.build(folder / "plain.h5", points, values=values(COUNT))
    with kdstore.build(folder / "changed.h5", points, values=values(COUNT)) as index:
        index.delete(np.arange(0, COUNT, 7))
        index.rebalance()  # which leaves gaps among the ids
        index.append(rng.random((20_000, 3)), values=values(20_000))
        index.append(rng.random((5, 3)), values=values(5))
        index.delete(np.arange(1, COUNT, 700))
        index.update({"height": 2.0}, ids=np.arange(2, COUNT, 70))
    kdstore.build(folder / "periodic.h5", points, period=[1, 1, np.inf], scale=[1, 2, 0.5])
    kdstore.build(folder / "earth.h5", {"lat": points[:, 0] * 180 - 90, "lon": points[:, 1] * 360 - 180})
    kdstore.build(folder / "wide.h5", rng.random((20_000, 12)))
    kdstore.build(folder / "empty.h5", np.empty((0, 3)))
    for sample in (Path(__file__).parent / "data").glob("format1_*.h5"):
        shutil.copy(sample, folder)
    with serving(folder) as server:
        yield server


def both(server, name):
    return kdstore.open(server.url(name)), kdstore.open(server.folder / name)


def saved(index, folder):
    index.save(folder / "copy.h5", overwrite=True)
    return kdstore.open(folder / "copy.h5").nearest(NEAR, 3)


def exported(index, folder):
    index.export(folder / "rows.csv", where="kind == 1")
    return (folder / "rows.csv").read_bytes()


def as_scipy(index, _):
    tree = KDTree.open(index.path)
    return tree.query(NEAR, 3), tree.query_ball_point(NEAR[0], 0.05, return_sorted=True), tree.data, tree.indices


def drawn(index, folder):
    plot.save(index, folder / "tree.png", point=NEAR[0])
    return (folder / "tree.png").read_bytes()


def plain(answer):
    """Return any answer as something that `assert_equal` can compare."""
    if hasattr(answer, "to_arrow"):
        table = answer.to_arrow()
        return {name: table[name].to_numpy() for name in table.column_names}
    if hasattr(answer, "__next__"):
        return [plain(piece) for piece in answer]
    return vars(answer) if hasattr(answer, "__dict__") and not isinstance(answer, np.ndarray) else answer


CALLS = {
    "nearest": lambda index, _: index.nearest(NEAR, 5),
    "nearest, one": lambda index, _: index.nearest([0, 0, 0]),  # where a page that is absent has its points
    "nearest, many": lambda index, _: index.nearest(MANY, 4, workers=2),
    "nearest, large k": lambda index, _: index.nearest(NEAR[:2], 700),
    "nearest, limited": lambda index, _: index.nearest(NEAR * 2, 5, max_distance=0.02),
    "nearest, filtered": lambda index, _: index.nearest(NEAR, 5, where="kind == 1"),
    "nearest, by a scan": lambda index, _: index.nearest(MANY, 2, where="height < 0.001"),
    "nearest, own kind": lambda index, _: index.nearest(
        {"x": [0.5], "y": [0.5], "z": [0.5], "kind": [2]}, 3, where="kind == @kind"
    ),
    "nearest, axes": lambda index, _: index.nearest(NEAR[:, :2], 3, axes=[0, 1]),
    "nearest, unique": lambda index, _: index.nearest(NEAR, unique=True, max_distance=0.05),
    "nearest, axes, many": lambda index, _: index.nearest(WIDE[:, :2], 2, axes=[2, 0], where="height < 0.2"),
    "nearest, rivals": lambda index, _: index.nearest(RIVALS, unique=True, max_distance=0.5),
    "nearest, rivals on axes": lambda index, _: index.nearest(
        RIVALS[:, :2], unique=True, max_distance=0.5, axes=[0, 2]
    ),
    "nearest, rivals by kind": lambda index, _: index.nearest(
        KINDS, unique=True, max_distance=0.5, where="kind == @kind"
    ),
    "nearest, own limit": lambda index, _: index.nearest(KINDS, 2, where="kind < @kind and height > 0.5"),
    "nearest, in a loop": lambda index, _: [index.nearest(point, 2).ids for point in [*NEAR, *NEAR, [0, 0, 0]]],
    "within, own kind": lambda index, _: index.within(KINDS, 0.02, where="kind != @kind", sort=True),
    "within, in a loop": lambda index, _: [index.within(point, 0.03, sort=True).ids for point in NEAR],
    "count_within, axes": lambda index, _: index.count_within(NEAR[:, :1], 0.01, axes=[1]),
    "count_within, many": lambda index, _: index.count_within(WIDE[:5000] / 4, 0.01, workers=2),
    "count_pairs, weights": lambda index, _: index.count_pairs([0, 0.004], weights=np.arange(index.next_id) % 3),
    "count_pairs, with another": lambda index, _: kdstore.build(None, NEAR).count_pairs(
        [0, 0.1, 0.6], index, weights=(None, "kind")
    ),
    "aggregate, a count": lambda index, _: index.aggregate(NEAR, None, "count", radius=0.4),
    "as queries": lambda index, _: kdstore.build(None, NEAR).nearest(index).ids,
    "as SciPy's": as_scipy,
    "as a picture": drawn,
    "iter_nearest": lambda index, _: index.iter_nearest(NEAR, 5),
    "self_nearest": lambda index, _: index.self_nearest(2).ids,
    "iter_self_nearest": lambda index, _: next(index.iter_self_nearest(2)).ids,
    "within": lambda index, _: index.within(NEAR, np.linspace(0, 0.1, 12), sort=True),
    "within, one": lambda index, _: index.within([0, 0, 0], 0.1, sort=True),
    "iter_within": lambda index, _: index.iter_within(NEAR, 0.05, sort=True),
    "count_within": lambda index, _: index.count_within(NEAR, 0.3),
    "in_box": lambda index, _: index.in_box(NEAR, NEAR + 0.05, sort=True),
    "iter_in_box": lambda index, _: index.iter_in_box(NEAR, NEAR + 0.05, sort=True),
    "count_in_box": lambda index, _: index.count_in_box([0, 0, 0], [0.9, 0.8, 0.7]),
    "pairs": lambda index, _: index.pairs(0.002, sort=True),
    "pairs, with another": lambda index, _: kdstore.build(None, NEAR).pairs(0.03, index, sort=True),
    "iter_pairs": lambda index, _: worlds.links(*index.iter_pairs(0.002)),
    "classify": lambda index, _: index.classify(NEAR, "kind"),
    "regress": lambda index, _: index.regress(NEAR, "height"),
    "aggregate": lambda index, _: index.aggregate(NEAR, "height", "sum", radius=0.1),
    "aggregate, stored": lambda index, _: index.aggregate(None, "height", "max", radius=0.005),
    "density": lambda index, _: index.density(NEAR, 0.01),
    "local_shape": lambda index, _: index.local_shape(NEAR, radius=0.05),
    "local_shape, by k": lambda index, _: index.local_shape(NEAR, k=9),
    "count_pairs": lambda index, _: index.count_pairs([0, 0.002, 0.005]),
    "cluster": lambda index, _: index.cluster(0.005, 2),
    "thin": lambda index, _: index.thin(0.05),
    "get": lambda index, _: index.get([3, 72, 99_998, 4]),
    "iter_records": lambda index, _: index.iter_records(where="height < 0.01"),
    "sample": lambda index, _: index.sample(50),
    "nodes": lambda index, _: list(index.nodes(5)),
    "bounds": lambda index, _: index.bounds,
    "info": lambda index, _: (index.info(), index.columns, index.crs, index.dim, index.layout, index.next_id),
    "verify": lambda index, _: index.verify(),
    "save": saved,
    "export": exported,
    "as points": lambda index, _: kdstore.build(None, index).nearest(NEAR),
}


def test_every_call_that_only_reads_is_listed():
    changes = {"append", "delete", "update", "drop_columns", "rebalance", "transaction"}
    others = {"close", "path", "refresh", "columns", "crs", "dim", "layout", "next_id"}

    assert {name for name in dir(kdstore.Index) if name[0] != "_"} - changes - others <= CALLS.keys()


@pytest.mark.parametrize("name", ["plain.h5", "changed.h5"])
@pytest.mark.parametrize("call", CALLS)
def test_a_call_gives_the_local_answer(server, tmp_path, call, name):
    remote, local = both(server, name)

    np.testing.assert_equal(plain(CALLS[call](remote, tmp_path)), plain(CALLS[call](local, tmp_path)))


@pytest.fixture
def rounds(caplog):
    """Returns the bytes of each round since it was last called."""
    caplog.set_level(logging.DEBUG, "kdstore.remote")

    def taken():
        sizes = [record.bytes for record in caplog.records if record.name == "kdstore.remote"]
        caplog.clear()
        return sizes

    return taken


DEGREES = {"lat": NEAR[:, 0] * 180 - 90, "lon": np.linspace(-180, 180, 12)}
SEARCHES = {
    "k of 10": ("plain.h5", lambda index: index.nearest(NEAR, 10).ids),
    "segments": ("changed.h5", lambda index: index.nearest(NEAR, 10).ids),
    "p of 1": ("plain.h5", lambda index: index.nearest(NEAR, 10, p=1).ids),
    "p of 3.5": ("plain.h5", lambda index: index.count_within(NEAR, 0.05, p=3.5)),
    "a huge count": ("plain.h5", lambda index: index.count_in_box([-1, -1, -1], [2, 2, 0.99])),
    "a column": ("plain.h5", lambda index: index.in_box([0.4] * 3, [0.6] * 3, sort=True)["height"]),
    "periodic": ("periodic.h5", lambda index: index.nearest(NEAR * [0, 1, 1], 10).ids),
    "a box that wraps": ("periodic.h5", lambda index: index.in_box([0.9, 0, 0], [0.1, 0.1, 0.1], sort=True).ids),
    "earth": ("earth.h5", lambda index: index.nearest(DEGREES, 10).ids),
    "a cap": ("earth.h5", lambda index: index.within(DEGREES, "300km", sort=True).ids),
    "degrees": ("earth.h5", lambda index: index.count_in_box({"lat": 0, "lon": 170}, {"lat": 9, "lon": -170})),
}


@pytest.mark.parametrize("search", SEARCHES)
def test_a_search_takes_few_rounds_and_a_part_of_the_file_and_then_none(server, rounds, search):
    name, ask = SEARCHES[search]
    remote, local = both(server, name)

    np.testing.assert_array_equal(ask(remote), ask(local))
    sizes = rounds()
    assert len(sizes) <= 10 and sum(sizes) < local.info()["file_bytes"] / 2
    for _ in range(3):
        np.testing.assert_array_equal(ask(remote), ask(local))
    assert rounds() == []


@pytest.mark.parametrize("name", ["wide.h5", "empty.h5", "format1_flat.h5", "format1_earth.h5", "format1_periodic.h5"])
def test_other_kinds_of_file_give_the_local_answer(server, name):
    remote, local = both(server, name)
    queries = local.sample(5).points

    assert remote.nearest(queries, 3).to_pandas().equals(local.nearest(queries, 3).to_pandas())
    remote.verify()


def test_threads_share_an_index_from_cold(server, rng):
    remote, local = both(server, "plain.h5")
    queries = rng.random((120, 3))
    world = worlds.World(remote, local.get(np.arange(COUNT)).points, np.arange(COUNT))

    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda query: remote.nearest(query, 3), queries))

    worlds.assert_neighbors([np.array(part) for part in zip(*found, strict=True)], world, queries, 3)


def test_threads_make_different_calls_on_an_index_from_cold(server, tmp_path):
    remote, local = both(server, "changed.h5")
    names = ["nearest", "nearest, many", "nearest, filtered", "within", "count_within", "in_box", "classify", "get"]
    names += ["nearest, in a loop", "within, in a loop", "local_shape, by k", "nearest, axes"]

    with ThreadPoolExecutor(len(names)) as pool:
        found = list(pool.map(lambda name: plain(CALLS[name](remote, tmp_path)), names))

    np.testing.assert_equal(found, [plain(CALLS[name](local, tmp_path)) for name in names])
