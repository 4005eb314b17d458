"""The drop-in classes, against those that they stand in for. Each job builds or fits, and then makes one call."""

import functools
import math

import numpy as np
import scipy.spatial
import sklearn.neighbors
from threadpoolctl import threadpool_limits

import kdstore.scipy
import kdstore.sklearn
from benchmarks import inputs

SIZES = {"1k": 10**3, "10k": 10**4, "100k": 10**5, "1M": 10**6, "10M": 10**7}
# The large sizes take long, so they have only these methods.
ONLY_METHODS = {
    "1M": ("query, k=1", "query_ball_point, lengths", "query_pairs, ndarray"),
    "10M": ("query, k=1",),
}
MOST_QUERIES = 250_000
MOST_HITS = 4 * 10**6  # as Python objects, each takes up to 200 bytes, and two results are held at once


def close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-9)


def same_neighbours(ours, theirs):
    close(ours[0], theirs[0])
    np.testing.assert_array_equal(ours[1], theirs[1])


def same_lists(ours, theirs):
    assert all(own == sorted(other) for own, other in zip(ours, theirs, strict=True))


def same_sets(ours, theirs):
    assert ours == theirs


def same_pairs(ours, theirs):
    np.testing.assert_array_equal(*(pairs[np.lexsort(pairs.T)] for pairs in (ours, theirs)))


def same_matrices(ours, theirs):
    assert ours.nnz == theirs.nnz and abs(ours.tocsr() - theirs.tocsr()).max() < 1e-9


def _methods(points, queries, threads):
    """Return each case's call, which is given a tree and a function that makes another, and its check."""
    hits = min(10, MOST_HITS / len(queries))  # for each query
    r, own_r = (
        (each / len(points) / (4 / 3 * math.pi)) ** (1 / 3) for each in (hits, min(10, MOST_HITS / len(points)))
    )
    radii, weights = np.linspace(r / 5, 2 * r, 10), (points[:, 0], queries[:, 0])
    return {
        "query, k=1": (lambda tree, _: tree.query(queries, workers=threads), same_neighbours),
        "query, k=10": (lambda tree, _: tree.query(queries, 10, workers=threads), same_neighbours),
        "query_ball_point": (lambda tree, _: tree.query_ball_point(queries, r, workers=threads), same_lists),
        "query_ball_point, lengths": (
            lambda tree, _: tree.query_ball_point(queries, r, workers=threads, return_length=True),
            close,
        ),
        "query_ball_tree": (lambda tree, make: make(queries).query_ball_tree(tree, r), same_lists),
        "query_pairs, set": (lambda tree, _: tree.query_pairs(own_r), same_sets),
        "query_pairs, ndarray": (lambda tree, _: tree.query_pairs(own_r, output_type="ndarray"), same_pairs),
        "count_neighbors, 10 radii": (lambda tree, make: tree.count_neighbors(make(queries), radii), close),
        "count_neighbors, 10 weighted bins": (
            lambda tree, make: tree.count_neighbors(make(queries), radii, weights=weights, cumulative=False),
            close,
        ),
        "sparse_distance_matrix, dok": (
            lambda tree, make: tree.sparse_distance_matrix(make(queries), r),
            same_matrices,
        ),
        "sparse_distance_matrix, coo": (
            lambda tree, make: tree.sparse_distance_matrix(make(queries), r, output_type="coo_matrix"),
            same_matrices,
        ),
    }


def _race(bench, group, case, threads, job, ours, peer, theirs, check):
    """Race `job`, given our class, against the same job given the peer's."""
    ours, peers = functools.partial(job, ours), {peer: functools.partial(job, theirs)}
    bench.race(group, case, threads, ours, peers, lambda found, _, expected: check(found, expected), seconds=0.2)


def trees(bench):
    for size, count in SIZES.items():
        points = inputs.uniform(bench.size(count), 3)
        queries = inputs.uniform(bench.size(min(count, MOST_QUERIES)), 3, seed=1)
        for threads in bench.threads:
            ours = functools.partial(kdstore.scipy.KDTree, workers=threads)
            for name, (call, check) in _methods(points, queries, threads).items():
                # SciPy has threads for only two of its methods.
                has_threads = name.partition(",")[0] in ("query", "query_ball_point")
                is_timed = name in ONLY_METHODS.get(size, [name]) and (threads == 1 or (has_threads and size != "10M"))
                if is_timed and bench.wants(f"drop-in KDTree, {size}, {name}"):

                    def job(make, call=call, points=points):
                        return call(make(points), make)

                    group, case = "drop-in KDTree, build and one call", f"{size}, {name}"
                    _race(bench, group, case, threads, job, ours, "SciPy", scipy.spatial.KDTree, check)


def one_point(bench):
    if not bench.wants("drop-in KDTree, one point"):
        return
    points, queries = inputs.uniform(bench.size(100_000), 3), list(inputs.uniform(1000, 3, seed=1))
    ours, theirs = kdstore.scipy.KDTree(points), scipy.spatial.KDTree(points)
    cases = {
        "query": (lambda tree: [tree.query(x) for x in queries], close),
        "query_ball_point": (
            lambda tree: [tree.query_ball_point(x, 0.03, return_sorted=True) for x in queries],
            same_lists,
        ),
    }
    for name, (job, check) in cases.items():
        _race(bench, "drop-in KDTree, one point at a time", f"100k, {name}", 1, job, ours, "SciPy", theirs, check)


def estimators(bench):
    for metric, dim, count, radius in [
        ("euclidean", 3, 100_000, 0.05),
        ("haversine", 2, 40_000, 0.016),
        ("cosine", 8, 10_000, 0.03),
    ]:
        points, queries = inputs.uniform(bench.size(count), dim), inputs.uniform(bench.size(count // 4), dim, seed=1)
        labels = np.floor(points[:, 0] * 5)
        cases = {
            "NearestNeighbors": ({}, "kneighbors", same_neighbours),
            "RadiusNeighborsClassifier": ({"outlier_label": 0}, "predict", close),
            "RadiusNeighborsRegressor": ({}, "predict", close),
            "RadiusNeighborsTransformer": ({}, "transform", same_matrices),
        }
        for name, (extra, method, check) in cases.items():
            case = f"{name}, {metric} {dim}-D, {count // 1000}k"
            for threads in bench.threads if bench.wants(f"drop-in estimators, {case}") else ():
                settings = {"metric": metric, "radius": radius, "n_jobs": threads, **extra}
                job = functools.partial(_fit_and_call, name, settings, points, labels, method, queries)
                with threadpool_limits(threads):
                    group = "drop-in estimators, fit and one call"
                    _race(bench, group, case, threads, job, kdstore.sklearn, "scikit-learn", sklearn.neighbors, check)


def _fit_and_call(name, settings, points, labels, method, queries, module):
    return getattr(getattr(module, name)(**settings).fit(points, labels), method)(queries)


SUITES = {"drop-in": [trees, one_point, estimators]}
