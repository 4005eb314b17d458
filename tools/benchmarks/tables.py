"""The globe, filters, and stored columns."""

import functools

import numpy as np
import scipy.spatial
import sklearn.neighbors
from threadpoolctl import threadpool_limits

from benchmarks import inputs, peers
from kdstore.space import EARTH_RADIUS


def earth(bench):
    if not bench.wants("earth"):
        return
    towns, rng = inputs.towns(), np.random.default_rng(0)
    degrees, count = np.column_stack([towns["latitude"], towns["longitude"]]), bench.size(50_000)
    index, tree = bench.stored(towns), scipy.spatial.KDTree(inputs.unit_vectors(degrees))
    ball = sklearn.neighbors.BallTree(np.radians(degrees), metric="haversine")
    places = {
        "near towns": degrees[rng.integers(len(degrees), size=count)] + rng.normal(0, 0.1, (count, 2)),
        "anywhere": inputs.globe(count),
    }

    def check(ours, _, metres):
        np.testing.assert_allclose(ours.distances, metres.reshape(ours.ids.shape), atol=1e-3)

    def by_chords(queries, k, threads):
        return 2 * EARTH_RADIUS * np.arcsin(tree.query(inputs.unit_vectors(queries), k, workers=threads)[0] / 2)

    def ours(queries, k, threads):
        return index.nearest({"lat": queries[:, 0], "lon": queries[:, 1]}, k, workers=threads)

    for name, queries in places.items():
        for k in (1, 10):
            case, few = f"towns, from {name}, k={k}", queries[: count // 5]
            jobs = {"BallTree": lambda few=few, k=k: ball.query(np.radians(few), k)[0] * EARTH_RADIUS}
            bench.race("earth, against haversine BallTree", case, 1, functools.partial(ours, few, k, 1), jobs, check)
            for threads in bench.threads:
                jobs = {"SciPy": functools.partial(by_chords, queries, k, threads)}
                job = functools.partial(ours, queries, k, threads)
                bench.race("earth, against SciPy on unit vectors", case, threads, job, jobs, check)


def filters(bench):
    """A peer selects the rows, builds on them and queries. Our filter differs each time, so nothing is cached."""
    points, queries = inputs.uniform(bench.size(2_000_000), 3), inputs.uniform(bench.size(100_000), 3, seed=1)
    score, index = inputs.uniform(len(points), 1, seed=2)[:, 0], None
    spaces = (" " * (count % 2) for count in range(10**9))

    def theirs(name, share, k, threads):
        rows = np.flatnonzero(score < share)
        distances, found = peers.nearest(name, peers.BUILDERS[name](points[rows], 2), queries, k, 2, threads)
        return distances, rows[found]

    def ours(share, k, threads):
        return index.nearest(queries, k, where=f"score < {share}{next(spaces)}", workers=threads)

    for share, k in [(share, k) for share in (0.5, 0.02, 0.0001) for k in (1, 10)]:
        if bench.wants(case := f"filter keeps {share:.2%} of 2M, k={k}"):
            index = index or bench.stored(points, values={"score": score})
            for threads in bench.threads:
                jobs = {
                    name: functools.partial(theirs, name, share, k, threads)
                    for name in ("pykdtree", "flannrust", "napf")
                }
                with threadpool_limits(threads):
                    check = lambda found, name, result: peers.check_distances(found.distances, name, result)  # noqa: E731
                    bench.race("filtered kNN", case, threads, functools.partial(ours, share, k, threads), jobs, check)


def columns(bench):
    """Neighbours with a column of theirs, against a peer and an array in RAM."""
    if not bench.wants("columns"):
        return
    points, queries = inputs.uniform(bench.size(1_000_000), 3), inputs.uniform(bench.size(100_000), 3, seed=1)
    numbers, tree = np.arange(len(points)) * 7, peers.BUILDERS["pykdtree"](points, 2)
    stored = {"number": numbers, "text": numbers.astype(str).astype(object)}
    index = bench.stored(points, values=stored)
    for name, column in stored.items():
        with threadpool_limits(1):
            bench.race(
                "kNN and a column",
                f"uniform 3-D, 1M, k=5, {name}",
                1,
                lambda name=name: index.nearest(queries, 5, workers=1)[name],
                {"pykdtree": lambda column=column: column[tree.query(queries, 5)[1]]},
                lambda ours, _, theirs: np.testing.assert_array_equal(ours, theirs),
            )


SUITES = {"earth": [earth], "filter": [filters, columns]}
