"""What SciPy's own tests, in test_scipy_suite.py, leave out."""

import gc
import inspect
import pickle
import subprocess
import sys

import brute
import numpy as np
import pytest
import worlds
from astropy import units as u
from scipy import spatial

import kdstore
from kdstore.scipy import KDTree, cKDTree

METHODS = ["query", "query_ball_point", "query_ball_tree", "query_pairs", "count_neighbors", "sparse_distance_matrix"]


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif np.asarray(ours).dtype == object:
        assert (ours.shape, ours.tolist()) == (theirs.shape, theirs.tolist())
    else:
        np.testing.assert_allclose(ours, theirs, rtol=1e-12, strict=True)


@pytest.fixture(params=[("KDTree", None), ("cKDTree", [1, 0, 2])], ids=["open", "periodic"])
def both(request, rng):
    """Our tree and SciPy's, of the same points."""
    (name, boxsize), points = request.param, rng.random((400, 3))
    return [getattr(module, name)(points, boxsize=boxsize) for module in (kdstore.scipy, spatial)]


@pytest.mark.parametrize("name", ["__init__", *METHODS])
def test_arguments_have_scipys_names_order_and_defaults(name):
    ours, theirs = (
        [(own.name, own.default) for own in inspect.signature(getattr(kind, name)).parameters.values()]
        for kind in (KDTree, spatial.KDTree)
    )

    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("shape", [(3,), (0, 3), (1, 3), (2, 5, 3), (300, 3)])
def test_searches_have_scipys_values_shapes_and_types(both, rng, shape):
    x, radii = rng.random(shape) * 1.2, rng.random(shape[-2:-1]) / 4
    for call in [
        lambda tree: tree.query(x),
        lambda tree: tree.query(x, 4, p=1, distance_upper_bound=0.15),
        lambda tree: tree.query(x, np.int32(1), distance_upper_bound=0),
        lambda tree: tree.query(x, [3, 1, 400, 401, 900]),
        lambda tree: tree.query_ball_point(x, radii, return_sorted=True),
        lambda tree: tree.query_ball_point(x, np.float32(0.2), p=np.inf, return_length=True),
    ]:
        assert_same(*map(call, both))


def test_the_two_names_differ_as_scipys_do():
    for module in (kdstore.scipy, spatial):
        assert issubclass(module.KDTree, module.cKDTree)
        assert [type(kind([[0]]).query([0])[1]) for kind in (module.KDTree, module.cKDTree)] == [np.intp, int]


def test_attributes_are_scipys(both):
    ours, theirs = both
    for name in ("data", "n", "m", "mins", "maxes", "leafsize"):
        assert_same(getattr(ours, name), getattr(theirs, name))
    assert np.array_equal(ours.boxsize, theirs.boxsize)
    assert sorted(ours.indices) == list(range(400))


def test_the_upper_bound_is_strict_and_a_radius_is_not():
    tree = KDTree([[0, 0], [3, 4]])

    assert tree.query([0, 0], 2, distance_upper_bound=5)[1].tolist() == [0, 2]
    assert tree.query([0, 0], 2, distance_upper_bound=np.nextafter(5, 6))[1].tolist() == [0, 1]
    assert tree.query([0, 0], distance_upper_bound=0) == (np.inf, 2)
    assert tree.query_ball_point([0, 0], 5, return_sorted=True) == [0, 1]


def test_every_list_is_its_own_and_the_collector_is_left_as_it_was(rng):
    tree = KDTree(rng.random((300, 2)))
    assert len(set(map(id, tree.query_ball_point(np.full((300, 2), 9), 1)))) == 300
    assert gc.isenabled()
    gc.disable()
    try:
        tree.query_ball_tree(tree, 0.1)
        assert not gc.isenabled()
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", [KDTree, spatial.KDTree])
def test_another_tree_is_measured_in_our_box(both, rng, kind):
    (ours, theirs), points = both, rng.random((90, 3))
    other, reference = kind(points), spatial.KDTree(points, boxsize=theirs.boxsize)
    expected = theirs.sparse_distance_matrix(reference, 0.2)

    assert ours.query_ball_tree(other, 0.2) == list(map(sorted, theirs.query_ball_tree(reference, 0.2)))
    assert ours.sparse_distance_matrix(other, 0.2, output_type="dict") == pytest.approx(dict(expected.items()))
    for name in ("dok_matrix", "coo_matrix", "dok_array", "coo_array"):
        matrix = ours.sparse_distance_matrix(other, 0.2, output_type=name)
        assert type(matrix).__name__ == name
        np.testing.assert_allclose(matrix.tocsr().toarray(), expected.toarray())


def test_zero_distances_are_stored(both):
    ours, theirs = (tree.sparse_distance_matrix(tree, 0.05) for tree in both)

    assert ours.keys() == theirs.keys()
    assert_same(ours[3, 3], theirs[3, 3])


@pytest.mark.parametrize("r", [0.3, [], [0.3], [0, 0.1, 0.1, 0.4, np.inf]])
@pytest.mark.parametrize("cumulative", [True, False])
def test_counts_and_weighted_counts_are_scipys(both, rng, r, cumulative):
    first, second = rng.random((2, 400))
    for weights in (None, (None, None), first, (first, second), (first, None), (None, second.tolist())):
        assert_same(*(tree.count_neighbors(tree, r, 1, weights, cumulative) for tree in both))


def test_a_weight_of_nan_spoils_its_bins_and_radii_may_be_many():
    tree, weights = KDTree([[0], [1], [10]]), np.array([1, 2, np.nan])

    totals = tree.count_neighbors(tree, [0, 1, 5, 20], weights=weights, cumulative=False)
    np.testing.assert_array_equal(totals, [np.nan, 4, 0, np.nan])
    radii = np.arange(100_005) / 10_000
    assert tree.count_neighbors(tree, radii)[[0, 10_000, 99_999, 100_000, -1]].tolist() == [3, 5, 7, 9, 9]


def test_a_negative_radius_counts_nothing():
    tree = cKDTree([[0], [1]])

    assert tree.count_neighbors(tree, [1, -1, 0]).tolist() == [4, 0, 2]


@pytest.mark.parametrize("metric", [{}, {"period": [1, np.inf]}, {"scale": [1, 3]}], ids=str)
def test_a_stored_index_keeps_its_ids_through_appends_and_deletes(rng, path, metric):
    points, queries, weights = rng.random((500, 2)), rng.random((30, 2)), rng.random(500)
    index = kdstore.build(path, {"east": points[:400, 0], "north": points[:400, 1]}, coords=["east", "north"], **metric)
    index.append(points[400:])
    index.delete(dead := [*range(0, 500, 3), 499])
    tree, ids = pickle.loads(pickle.dumps(KDTree.open(path))), np.setdiff1d(range(500), dead)
    index.append(queries)  # which the tree doesn't see
    live, oracle = points[ids], {"ids": ids, **metric}
    left, right, _ = brute.pairs(live, 0.1, **oracle)
    near = np.zeros((500, 500), bool)
    near[left, right] = near[right, left] = near[ids, ids] = True

    distances, rows = tree.query(queries, len(ids) + 1)
    expected = brute.nearest(live, queries, len(ids) + 1, **oracle)
    worlds.assert_close(distances, expected[0], metric)
    assert rows.tolist() == np.minimum(expected[1], 500).tolist()
    assert tree.query_pairs(0.1) == set(zip(left, right, strict=True))
    assert tree.query_ball_tree(tree, 0.1) == [np.flatnonzero(row).tolist() for row in near]
    assert tree.count_neighbors(tree, 0.1) == tree.sparse_distance_matrix(tree, 0.1).nnz == near.sum()
    assert tree.count_neighbors(tree, 0.1, weights=weights) == pytest.approx(weights @ near @ weights)
    assert (tree.n, tree.data[ids].tolist(), np.isnan(tree.data[dead]).all()) == (500, live.tolist(), True)
    assert tree.maxes.tolist() == live.max(axis=0).tolist()
    assert np.array_equal(tree.boxsize, [1, 0] if "period" in metric else None)


def test_a_saved_tree_opens_with_its_box(path):
    KDTree([[0.5], [9]], boxsize=10).save(path)

    assert cKDTree.open(path).query([9.9]) == (pytest.approx(0.6), 0)
    for search in (KDTree([[1]]).query_ball_tree, KDTree([[1]]).count_neighbors):
        with pytest.raises(kdstore.InputError, match="same space"):
            search(KDTree.open(path), 1)
    assert KDTree([[0]]).query_ball_tree(KDTree([[0.5], [9]], boxsize=10), 2) == [[0]]


def test_an_index_on_a_sphere_is_refused(path):
    kdstore.build(path, {"lat": [0], "lon": [0]})

    with pytest.raises(kdstore.InputError, match="earth space"):
        KDTree.open(path)


def test_declared_units_are_converted():
    tree = KDTree([[0, 0], [3, 4]] * u.km)

    assert tree.query([3000, 3000] * u.m, 2, distance_upper_bound=2000 * u.m)[0].tolist() == [1, np.inf]
    assert tree.query_ball_point([[0, 0], [0, 0]], [10, 6000] * u.m).tolist() == [[0], [0, 1]]
    assert tree.query_pairs(10 * u.m) == set()
    assert tree.count_neighbors(tree, [10, 6000] * u.m).tolist() == [2, 4]
    assert tree.count_neighbors(tree, [10, 6000] * u.m, weights=np.ones(2)).tolist() == [2, 4]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: KDTree([1, 2]), "shape"),
        (lambda _: KDTree(np.zeros((2, 65))), "64"),
        (lambda _: KDTree(np.ma.masked_equal([[1, 2]], 2)), "masked"),
        (lambda _: KDTree([[1, 2]], leafsize=0), "leafsize"),
        (lambda _: KDTree([[1, 2]], boxsize=[3, 2]), "row 0 of data has 2.0 on axis 1"),
        (lambda _: KDTree([[1, 2]], boxsize=[3, 3, 3]), "boxsize"),
        (lambda tree: tree.query([[0, 0], [0, np.inf]]), "must be finite, but row 1"),
        (lambda tree: tree.query([0, 0, 0]), "length 2"),
        (lambda tree: tree.query([0, 0], [0, 1]), "k must be"),
        (lambda tree: tree.query([0, 0], distance_upper_bound=-1), "distance_upper_bound"),
        (lambda tree: tree.query([0, 0], p=0.5), "p must be"),
        (lambda tree: tree.query([0, 0], workers=0), "workers"),
        (lambda tree: tree.query_ball_point([0, 0], -1), "radius"),
        (lambda tree: tree.query_ball_point([[0, 0]], [1, 2]), "r has the shape"),
        (lambda tree: tree.query_pairs(1, output_type="list"), "output_type"),
        (lambda tree: tree.query_ball_tree(KDTree([[0]]), 1), "same dimension"),
        (lambda tree: tree.count_neighbors(tree, 1, weights=[1]), "each of 2 points"),
        (lambda tree: tree.count_neighbors(KDTree(tree.data), 1, weights=[1, 1]), "tuple"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(kdstore.InputError, match=message):
        call(KDTree([[0, 0], [1, 1]]))


def test_neither_kdstore_nor_its_trees_import_scipy_or_scikit_learn():
    code = (
        "import sys, kdstore.scipy; kdstore.scipy.KDTree([[0, 0]]).query([1, 1]); "
        "print({'scipy', 'sklearn'} & set(sys.modules))"
    )

    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
