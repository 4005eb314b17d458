"""Joins: filters that depend on the query, searches along some axes, and two files in one command.

Both sides have their index of all the points built. What kdstore derives from it, such as a column's order, stays
between turns; the cases marked "first call" start from a commit that has none of that.
"""

import functools

import numpy as np
import pandas as pd
import scipy.spatial

from benchmarks import inputs
from benchmarks.harness import KDSTORE, run_process, run_script, timed
from kdstore.space.sphere import EARTH_RADIUS

SCANNED = 1 << 18  # pairs that a sorted scan measures at a time, so that they stay in the cache
FETCHED = 1 << 22  # neighbours that SciPy returns at a time
SJOIN = """
import sys, geopandas, pandas as pd
def read(path):
    table = pd.read_csv(path)
    return geopandas.GeoDataFrame(table, geometry=geopandas.points_from_xy(table.x, table.y))
points, queries, target = sys.argv[1:]
geopandas.sjoin_nearest(read(queries), read(points), distance_col="distance").drop(columns="geometry").to_csv(target)
"""


def _same_distances(ours, name, theirs):
    np.testing.assert_allclose(ours.distances[:, 0], theirs, rtol=1e-9, atol=1e-6, err_msg=name)


def _race_warm_and_cold(bench, group, case, threads, index, ours, peers, trials=None):
    bench.race(group, case, threads, ours, peers, _same_distances, trials)
    bench.race(f"{group}, first call", case, threads, ours, peers, _same_distances, trials, index._view.cache.clear)


def _tree_for_each_country(towns, airports, threads):
    distances, in_country = np.full(len(airports), np.inf), towns.groupby("countrycode").indices
    points = inputs.unit_vectors(towns[["latitude", "longitude"]].to_numpy())
    queries = inputs.unit_vectors(airports[["lat", "lon"]].to_numpy())
    for country, rows in airports.groupby("country").indices.items():
        if country in in_country:
            chords, _ = scipy.spatial.KDTree(points[in_country[country]]).query(queries[rows], workers=threads)
            distances[rows] = 2 * EARTH_RADIUS * np.arcsin(chords / 2)
    return distances


def same_country(bench):
    if not bench.wants("airports to towns") or not bench.data or not (bench.data / "places").exists():
        return
    towns, airports = (
        pd.read_csv(bench.data / "places" / name, keep_default_na=False) for name in ("cities500.csv", "airports.csv")
    )
    index = bench.stored(towns)
    for threads in bench.threads:
        ours = functools.partial(index.nearest, airports, where="countrycode == @country", workers=threads)
        peers = {"a SciPy tree for each country": functools.partial(_tree_for_each_country, towns, airports, threads)}
        _race_warm_and_cold(bench, "nearest in the same country", "airports to towns", threads, index, ours, peers)


def _over_fetch(tree, times, queries, starts, stops, share, threads):
    distances, pending, k = np.full(len(queries), np.inf), np.arange(len(queries)), max(round(1 / share), 2)
    while len(pending):
        k, left = min(k, tree.n), []
        for rows in np.array_split(pending, len(pending) * k // FETCHED + 1):
            found, ids = tree.query(queries[rows], k, workers=threads)
            passes = (starts[rows, None] <= times[ids]) & (times[ids] <= stops[rows, None])
            distances[rows] = np.where(passes, found, np.inf).min(axis=1)
            left.append(rows[~passes.any(axis=1)])
        pending, k = np.concatenate(left) if k < tree.n else [], 4 * k
    return distances


def _sorted_scan(times, x, y, queries, starts, stops):
    """The events are in the order of their times."""
    order, distances = starts.argsort(), np.empty(len(queries))
    first, last = times.searchsorted(starts[order]), times.searchsorted(stops[order], "right")
    places = np.arange(max((last - first).max(), 1))
    runs = [np.lib.stride_tricks.sliding_window_view(np.append(own, 0 * places), len(places)) for own in (x, y)]
    for part in np.array_split(np.arange(len(queries)), min(len(queries) * len(places) // SCANNED + 1, len(queries))):
        own = queries[order[part]]
        squares = (runs[0][first[part]] - own[:, :1]) ** 2 + (runs[1][first[part]] - own[:, 1:]) ** 2
        squares[places >= (last - first)[part, None]] = np.inf
        distances[order[part]] = np.sqrt(squares.min(axis=1))
    return distances


def time_windows(bench):
    cases = {f"1M events, windows that keep {share * 100:g}%": share for share in (0.5, 0.01, 0.0001)}
    if not any(map(bench.wants, cases)):
        return
    rng, count = np.random.default_rng(2), bench.size(1_000_000)
    points, times, queries = inputs.uniform(count, 2), rng.random(count), inputs.uniform(bench.size(100_000), 2, 1)
    index, tree = bench.stored(points, values={"time": times}), scipy.spatial.KDTree(points)
    by_time = [own[times.argsort()] for own in (times, *points.T)]
    for case in filter(bench.wants, cases):
        starts = rng.random(len(queries)) * (1 - (share := cases[case]))
        table = {"x": queries[:, 0], "y": queries[:, 1], "start": starts, "stop": starts + share}
        for threads in bench.threads:
            peers, trials = (
                {
                    "SciPy, over-fetching": functools.partial(_over_fetch, tree, times, *asked, share, threads),
                    "a sorted scan": functools.partial(_sorted_scan, *by_time, *asked),
                }
                for rows in (slice(None), slice(500))
                for asked in [(queries[rows], starts[rows], starts[rows] + share)]
            )
            ours = functools.partial(index.nearest, table, where="@start <= time <= @stop", workers=threads)
            _race_warm_and_cold(bench, "nearest in a time window", case, threads, index, ours, peers, trials)


def two_axes(bench):
    if not bench.wants("axes"):
        return
    plane = inputs.uniform(bench.size(1_000_000), 2)
    canopy = np.column_stack([plane, inputs.uniform(len(plane), 1, 3) ** 4 / 20])
    for name, points in {"1M points of canopy": canopy, "scan": inputs.scan(bench, "*.laz")}.items():
        if points is None:
            continue
        index, flat = bench.stored(points), bench.stored(np.ascontiguousarray(points[:, :2]), "flat.h5")
        queries = np.ascontiguousarray(points[:, :2] + np.ptp(points[:, :2], axis=0) / 5000)

        def in_two_dimensions(threads, flat=flat, queries=queries):
            return flat.nearest(queries, workers=threads).distances[:, 0]

        for threads in bench.threads:
            ours = functools.partial(index.nearest, queries, axes=["x", "y"], workers=threads)
            peers = {"kdstore on a 2-D index": functools.partial(in_two_dimensions, threads)}
            _race_warm_and_cold(bench, "nearest along two of three axes", f"axes, {name}", threads, index, ours, peers)


def _greedy(tree, queries, limit):
    pairs = scipy.spatial.KDTree(queries).sparse_distance_matrix(tree, limit, output_type="ndarray")
    distances, taken = [np.inf] * len(queries), set()
    for query, point, distance in pairs[np.lexsort((pairs["j"], pairs["i"], pairs["v"]))].tolist():
        if distances[query] == np.inf and point not in taken:
            distances[query] = distance
            taken.add(point)
    return distances


def one_to_one(bench):
    if not bench.wants("one to one"):
        return
    points, queries = (inputs.uniform(bench.size(100_000), 2, seed) for seed in (0, 1))
    index, limit = bench.stored(points), len(points) ** -0.5
    ours = functools.partial(index.nearest, queries, unique=True, workers=1)
    peers = {"SciPy's pairs, taken in order": functools.partial(_greedy, scipy.spatial.KDTree(points), queries, limit)}
    tight = functools.partial(ours, max_distance=limit)
    bench.race("one to one", "one to one, 100k and 100k", 1, tight, peers, _same_distances)

    seconds, found = timed(functools.partial(ours, max_distance=1e9))
    assert sorted(found.ids[:, 0]) == list(range(len(points)))
    _same_distances(tight(), "no limit", np.where(found.distances <= limit, found.distances, np.inf)[:, 0])
    bench.figure("one to one, 100k and 100k, with every pair in reach", seconds, "s")


def two_files(bench):
    if not bench.wants("two files"):
        return
    paths = [bench.folder / name for name in ("points.csv", "queries.csv", "ours.csv", "theirs.csv")]
    for seed, (path, count) in enumerate(zip(paths, (200_000, 30_000), strict=False)):
        x, y = inputs.clusters(bench.size(count), 2, seed).T
        pd.DataFrame({"x": x, "y": y, "name": [f"place {row}" for row in range(len(x))]}).to_csv(path, index=False)

    def check(*_):
        ours, theirs = (pd.read_csv(path) for path in paths[2:])
        assert ours["name"].tolist() == theirs["name_right"].tolist()
        np.testing.assert_allclose(ours["distance"], theirs["distance"], atol=1e-12)

    command = [*KDSTORE, "nearest", paths[0], "--from", paths[1], "--carry", "*", "-o", paths[2], "--workers", 1]
    peers = {"geopandas.sjoin_nearest": functools.partial(run_script, SJOIN, *paths[:2], paths[3])}
    ours = functools.partial(run_process, *command)
    bench.race("two files joined, whole process", "two files, 30k queries on 200k points", 1, ours, peers, check)


SUITES = {"joins": [same_country, time_windows, two_axes, one_to_one, two_files]}
