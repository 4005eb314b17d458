"""The other libraries, each behind the same few calls, with its default settings."""

import flannrust
import napf
import numpy as np
import pykdtree.kdtree
import scipy.spatial
import sklearn.neighbors

from benchmarks import inputs

SQUARED = ("napf", "flannrust")  # their Euclidean distances
SKLEARN_LIMIT = 2_000_000  # its tree takes minutes to build above this, and is never the fastest


def _neighbors(algorithm):
    return lambda points, p: sklearn.neighbors.NearestNeighbors(algorithm=algorithm, p=p).fit(points)


BUILDERS = {
    "SciPy": lambda points, p: scipy.spatial.KDTree(points),
    "pykdtree": lambda points, p: pykdtree.kdtree.KDTree(points),
    "napf": lambda points, p: napf.KDT(points, metric=int(p)),
    "flannrust": lambda points, p: flannrust.KDTree(points, metric=f"l{p:g}"),
    "scikit-learn": _neighbors("kd_tree"),
    "scikit-learn brute": _neighbors("brute"),
}


def build_all(points, p=2):
    """Return every peer's index that suits these points and this norm."""
    count, dim = points.shape
    suits = {
        "pykdtree": p == 2,
        "napf": p in (1, 2) and dim <= 20,
        "flannrust": p in (1, 2),
        "scikit-learn": count <= SKLEARN_LIMIT,
        "scikit-learn brute": dim >= 8,
    }
    return {name: build(points, p) for name, build in BUILDERS.items() if suits.get(name, True)}


def nearest(name, tree, queries, k, p, threads):
    """Return the peer's own result. pykdtree takes its threads from OpenMP's limit."""
    if name == "SciPy":
        return tree.query(queries, k, p=p, workers=threads)
    if name == "napf":
        return tree.knn_search(queries, k, nthread=threads)
    if name == "flannrust":
        return tree.query(queries, k, workers=threads)
    if name == "pykdtree":
        return tree.query(queries, k)
    tree.n_jobs = threads
    return tree.kneighbors(queries, k)


def nearest_arcs(name, tree, degrees, k, threads, radius):
    """Return great-circle distances, from a tree of unit vectors."""
    chords = np.asarray(nearest(name, tree, inputs.unit_vectors(degrees), k, 2, threads)[0])
    return 2 * radius * np.arcsin((np.sqrt(chords) if name in SQUARED else chords) / 2)


def check_distances(ours, name, result, p=2, tolerance=1e-9):
    distances = np.reshape(result[0], ours.shape)
    distances = np.sqrt(distances) if name in SQUARED and p == 2 else distances
    np.testing.assert_allclose(ours, distances, rtol=tolerance, atol=1e-6 * ("brute" in name), err_msg=name)


def within(name, tree, queries, radius, p, threads):
    """Return each query's ids. Peers that can skip sorting do, and SciPy computes no distances."""
    if name == "SciPy":
        return tree.query_ball_point(queries, radius, p=p, workers=threads, return_sorted=False)
    if name == "napf":
        return tree.radius_search(queries, radius**p, False, nthread=threads)[0]
    if name == "flannrust":
        found = tree.query_radius(queries, radius**p, sorted=False, workers=threads)
        return next(part for part in found if np.asarray(part[0]).dtype.kind in "iu")
    tree.n_jobs = threads
    return tree.radius_neighbors(queries, radius)[1]
