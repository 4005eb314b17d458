"""A cross-section that runs every kernel against brute force, with as little compiling as that allows.

It is what `tools/test-on arm` runs, since compiling is slow under emulation. Nearly all of it shares one kind of index.
"""

import re
from pathlib import Path

import brute
import numpy as np
import worlds

import kdstore
from kdstore.filter import ranks
from kdstore.kernels import calls, join_calls
from kdstore.kernels.arguments import WALL_FIELDS
from kdstore.query import chains, matching
from kdstore.space import space_of

COUNT, RADIUS = 1500, 0.06


def table(points, **columns):
    return {"x": points[:, 0], "y": points[:, 1], **columns}


def changed_index(path, points, values):
    """Build with a spill, then append, delete, update and rebalance beside a reader."""
    columns = table(points, v=values, kind=np.arange(COUNT) % 3)
    first, rest = ({name: own[rows] for name, own in columns.items()} for rows in (slice(1400), slice(1400, None)))
    index, ids = kdstore.build(path, first, memory=60_000), np.arange(COUNT)
    reader = kdstore.open(path)
    index.append(rest)
    index.delete(ids[::7])
    index.update({"v": 2.5}, ids=[1, 2])
    values[[1, 2]] = 2.5
    index.rebalance()
    assert np.array_equal(reader.get(ids[:1400]).points, points[:1400])
    index.delete(ids[3::50])
    index.verify()
    live = (ids % 7 > 0) & (ids % 50 != 3)
    return worlds.World(index, points[live], ids[live])


def check_searches(world, queries, rng):
    index = world.index
    worlds.assert_neighbors(index.nearest(table(queries), 5), world, queries, 5)
    worlds.assert_matches(index.within(table(queries), RADIUS, sort=True), world, queries, RADIUS)
    worlds.assert_pairs(index.pairs(0.01, sort=True), brute.pairs(world.points, 0.01, ids=world.ids))

    many, crowd = rng.random((70_000, 2)), rng.random((70_000, 2))  # enough to be put in order, and go in packets
    distances, ids = kdstore.build(None, crowd).nearest(many, 5)
    worlds.assert_neighbors((distances[:30], ids[:30]), worlds.World(None, crowd, np.arange(len(crowd))), many[:30], 5)


def check_joins(world, queries, monkeypatch):
    index, kinds = world.index, np.arange(len(queries)) % 3
    found = index.nearest(table(queries, kind=kinds), 5, where="kind <= @kind")
    worlds.assert_neighbors(found, world, queries, 5, allowed=world.ids % 3 <= kinds[:, None])
    monkeypatch.setattr(chains, "FEWEST_RIVALS", 5)
    for patience in (10**15, -(10**15)):  # by proposals, and by chains
        monkeypatch.setattr(matching, "SHOWN_AT_LEAST", patience)
        found = index.nearest(table(queries), max_distance=RADIUS, unique=True)
        assert found.ids[:, 0].tolist() == brute.one_to_one(world.points, queries, RADIUS, ids=world.ids)


def check_answers(world, queries, values):
    index, points, ids = world
    assert index.classify(table(queries), "kind", 5).tolist() == brute.classify(
        points, np.arange(COUNT) % 3, queries, 5, ids=ids
    )
    for near in ({"k": 5}, {"radius": 0.3}):
        around = list(brute.neighbourhoods(points, queries, ids=ids, **near))
        sums = [brute.aggregate(values[ids[rows]], distances, "sum") for rows, distances in around]
        np.testing.assert_allclose(index.aggregate(table(queries), "v", "sum", **near), sums, rtol=1e-9)
        spreads = [np.linalg.eigvalsh(np.cov(points[rows].T, bias=True))[::-1] for rows, _ in around]
        np.testing.assert_allclose(index.local_shape(table(queries), **near).eigenvalues, spreads, atol=1e-13)
    bells = np.exp(-((brute.distances(points, queries) / RADIUS) ** 2) / 2) / (2 * np.pi * RADIUS**2)
    np.testing.assert_allclose(
        index.density(table(queries), RADIUS, weights="v", rtol=0), np.average(bells, 1, values[ids])
    )
    edges = np.array([0, 0.02, RADIUS])
    counts = np.bincount(edges.searchsorted(brute.pairs(points, RADIUS)[2]))[1:]
    assert index.count_pairs(edges).tolist() == counts.tolist()
    assert index.cluster(0.025, 4).tolist() == list(brute.cluster(points, 0.025, 4))
    assert index.thin(RADIUS).tolist() == ids[brute.thin(points, RADIUS)].tolist()


def check_spaces(world, queries):
    """Use the geometry of the globe and of shards directly: an index of each would compile the searches again."""
    schema, low, high = world.index._view.schema, np.array([0.25, 0.25]), np.array([0.5, 0.75])
    gaps = space_of(schema).gaps(queries, low, high, 2)
    np.testing.assert_allclose(gaps, np.hypot(*(queries - queries.clip(low, high)).T), rtol=1e-9)

    degrees, vectors = queries * [80, 170], np.empty((len(queries), 3))
    calls.unit_vectors(degrees, 0, vectors=vectors)(0, len(queries))
    up, around = np.radians(degrees.T)
    expected = np.column_stack([np.cos(up) * np.cos(around), np.cos(up) * np.sin(around), np.sin(up)])
    np.testing.assert_allclose(vectors, expected, atol=1e-15)

    low, high, walls = np.empty((1, 3)), np.empty((1, 3)), np.empty((1, WALL_FIELDS))
    calls.enclose_degrees(np.array([[10.0, 60, 20, 120]]), low=low, high=high, walls=walls)(0, 1)
    inside = vectors[brute.in_box(degrees, np.array([10, 20]), np.array([60, 120]))]
    assert len(inside) and ((low <= inside) & (inside <= high)).all() and 0.17 < low[0, 2] < high[0, 2] < 0.87


def test_every_kernel_is_linked_and_agrees_with_brute_force(path, rng, monkeypatch):
    named, bound, bind = set(), set(), calls.bind
    for source in Path(calls.__file__).parent.glob("*calls.py"):
        named.update(re.findall(r'bind\(\s*"([\w.]+)"', source.read_text("utf-8")))
    for module in (calls, join_calls):
        monkeypatch.setattr(module, "bind", lambda name, *arguments: bound.add(name) or bind(name, *arguments))
    monkeypatch.setattr(ranks, "is_worth_ranking", lambda *_: True)
    points, values, queries = rng.random((COUNT, 2)), rng.uniform(1, 9, COUNT), rng.random((40, 2))

    world = changed_index(path, points, values)
    check_searches(world, queries, rng)
    check_joins(world, queries, monkeypatch)
    check_answers(world, queries, values)
    check_spaces(world, queries)

    assert named and bound == named
