"""One point a call on every space, and calls that are easily far slower than their neighbours."""

import functools

import numpy as np
from scipy.spatial import cKDTree

import kdstore
from benchmarks import inputs
from benchmarks.harness import timed
from kdstore.space.sphere import EARTH_RADIUS

ONE_POINT = "one point a call"


def _loop(call, queries):
    return lambda: [call(query) for query in queries]


def _same_ids(ours, _, theirs):
    assert [sorted(found.ids.tolist()) for found in ours] == [sorted(ids) for ids in theirs]


def _same_nearest(ours, _, theirs):
    assert [found.ids[0] for found in ours] == [found[1] for found in theirs]


def _same_counts(ours, _, theirs):
    np.testing.assert_array_equal(ours, theirs)


def _race_points(bench, space, index, queries, radius, tree, their_queries, their_radius):
    ball = functools.partial(tree.query_ball_point, r=their_radius)
    for name, ours, theirs, check in [
        ("nearest", index.nearest, tree.query, _same_nearest),
        ("within", lambda query: index.within(query, radius), ball, _same_ids),
        (
            "count_within",
            lambda query: index.count_within(query, radius),
            functools.partial(ball, return_length=True),
            _same_counts,
        ),
    ]:
        if (name, space) != ("nearest", "flat"):  # latency.py has that, with more peers
            peers = {"SciPy": _loop(theirs, their_queries)}
            bench.race(ONE_POINT, f"{name}, {space}", 1, _loop(ours, queries), peers, check)


def flat_points(bench):
    """SciPy has no boxes, so it gets each as a ball of the maximum norm."""
    if not bench.wants(ONE_POINT):
        return
    points, queries = inputs.uniform(bench.size(1_000_000), 3), list(inputs.uniform(2000, 3, seed=1))
    boxes = [(query - 0.012, query + 0.012) for query in queries]
    for space, period in [("flat", None), ("periodic", 1.0)]:
        index, tree = bench.stored(points, f"{space}.h5", period=period), cKDTree(points, boxsize=period)
        _race_points(bench, space, index, queries, 0.015, tree, queries, 0.015)
        ours = _loop(lambda box, index=index: index.in_box(*box), boxes)
        theirs = _loop(functools.partial(tree.query_ball_point, r=0.012, p=np.inf), queries)
        bench.race(ONE_POINT, f"in_box, {space}", 1, ours, {"SciPy": theirs}, _same_ids)


def earth_points(bench):
    """SciPy gets unit vectors and a chord, made beforehand."""
    if not bench.wants(f"{ONE_POINT} on earth, cliffs"):
        return
    degrees, asked = inputs.globe(bench.size(1_000_000)), inputs.globe(2000, seed=1)
    (lat, lon), their_queries = degrees.T.copy(), inputs.unit_vectors(asked)
    index, tree = bench.stored({"lat": lat, "lon": lon}, "earth.h5"), cKDTree(inputs.unit_vectors(degrees))
    queries = [{"lat": up, "lon": around} for up, around in asked.tolist()]
    chord = 2 * np.sin(50_000 / EARTH_RADIUS / 2)
    _race_points(bench, "earth", index, queries, 50_000, tree, list(their_queries), chord)

    ours = functools.partial(index.count_in_box, {"lat": -90, "lon": -180}, {"lat": 90, "lon": 180}, workers=1)
    peers = {"NumPy": lambda: np.count_nonzero((lat >= -90) & (lat <= 90) & (lon >= -180) & (lon <= 180))}
    bench.race("cliffs", "count_in_box of the whole globe", 1, ours, peers, _same_counts)


def antipode(bench):
    if not bench.wants("cliffs"):
        return
    degrees, asked = (
        inputs.uniform(bench.size(1_000_000), 2) * 5 + [45, 10],
        inputs.uniform(200, 2, seed=1) * 5 + [-50, -170],
    )
    index, tree = bench.stored({"lat": degrees[:, 0], "lon": degrees[:, 1]}), cKDTree(inputs.unit_vectors(degrees))
    ours = functools.partial(index.nearest, {"lat": asked[:, 0], "lon": asked[:, 1]}, workers=1)
    peers = {"SciPy": functools.partial(tree.query, inputs.unit_vectors(asked))}
    bench.race(
        "cliffs",
        "200 queries near the antipode",
        1,
        ours,
        peers,
        lambda found, _, theirs: np.testing.assert_equal(found.ids[:, 0], theirs[1]),
    )


def filters_and_deletes(bench):
    """SciPy has neither, so it gets a tree of just the right points, made beforehand."""
    if not bench.wants("cliffs"):
        return
    points, queries = inputs.uniform(bench.size(1_000_000), 3), inputs.uniform(100, 3, seed=1)
    index = bench.stored(points)
    turns = [(query, limit) for query in queries for limit in (200, 400)]
    trees = {limit: cKDTree(points[:limit]) for limit in (200, 400)}
    ours = _loop(lambda turn: index.nearest(turn[0], where=f"id < {turn[1]}", workers=1), turns)
    peers = {"SciPy, a tree for each filter": _loop(lambda turn: trees[turn[1]].query(turn[0]), turns)}
    bench.race("cliffs", "two selective filters in turn", 1, ours, peers, _same_nearest)

    index.delete([0])
    ours = functools.partial(index.count_within, queries, 0.5, workers=1)
    peers = {"SciPy": functools.partial(cKDTree(points[1:]).query_ball_point, queries, 0.5, return_length=True)}
    bench.race("cliffs", "large counts after deleting one point", 1, ours, peers, _same_counts)


def long_list(bench):
    """Each turn has a list of its own, so that nothing is remembered."""
    if not bench.wants("cliffs"):
        return
    count = bench.size(1_000_000)
    codes = np.random.default_rng(0).permutation(count)
    index, times = bench.stored(inputs.uniform(count, 3), values={"code": codes}), []
    for turn in range(3):
        listed = np.arange(turn, count, 10)
        where = f"code in {listed.tolist()}"
        seconds, found = timed(functools.partial(index.count_within, [0.5] * 3, np.inf, where=where, workers=1))
        assert found == np.count_nonzero(np.isin(codes, listed))
        times.append(seconds)
    bench.figure(f"first use of an `in` list of {len(listed):,} items", 1e3 * min(times), "ms")


def small_appends(bench):
    if not bench.wants("cliffs"):
        return
    points, added = inputs.uniform(100_000, 3), inputs.uniform(342, 3, seed=1)
    commits = 50 if bench.quick else len(added)
    with bench.stored(points) as built:
        path = built.path
    with kdstore.open(path, "r+", auto_rebalance=False) as index:
        seconds, _ = timed(_loop(index.append, added[:commits]))
        np.testing.assert_array_equal(index.nearest(added[:commits]).distances, 0)
        bench.figure(f"{commits} unmerged one-point appends", seconds, "s")
        bench.figure(f"file after {commits} unmerged one-point appends", index.info()["file_bytes"] / 1e6, "MB")


SUITES = {"cliffs": [flat_points, earth_points, antipode, filters_and_deletes, long_list, small_appends]}
