"""Answers about neighbourhoods as users meet them: beside other libraries, stored, on threads, and asked badly."""

import brute
import numpy as np
import pytest
from scipy.spatial import KDTree
from sklearn.cluster import DBSCAN
from sklearn.neighbors import KernelDensity, KNeighborsRegressor, RadiusNeighborsRegressor
from worlds import grow

import kdstore
from kdstore.answers import clusters
from kdstore.answers.density import KERNELS

MAP_CORNER = [5e5, 5e6, 300]


@pytest.fixture
def cloud(rng):
    points, values = rng.random((4000, 3)), rng.uniform(1, 2, 4000)
    return kdstore.build(None, points, values={"v": values, "name": "a"}), points, values


def test_means_are_those_of_scikit_learn(cloud, rng):
    (index, points, values), queries = cloud, rng.random((500, 3))
    for weights in ("uniform", "distance"):
        for near, model in [({"k": 7}, KNeighborsRegressor(7)), ({"radius": 0.2}, RadiusNeighborsRegressor(0.2))]:
            expected = model.set_params(weights=weights).fit(points, values).predict(queries)
            np.testing.assert_allclose(
                index.aggregate(queries, "v", "mean", weights=weights, **near), expected, rtol=1e-12
            )


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("dim", [2, 3])
def test_densities_are_those_of_scikit_learn(rng, kernel, dim):
    points, weights, queries = rng.random((2000, dim)), rng.random(2000), rng.random((50, dim))
    index, model = kdstore.build(None, points, values={"w": weights}), KernelDensity(bandwidth=0.2, kernel=kernel)
    for name, own in [(None, None), ("w", weights)]:
        expected = np.exp(model.fit(points, sample_weight=own).score_samples(queries))
        np.testing.assert_allclose(index.density(queries, 0.2, kernel=kernel, weights=name), expected, rtol=1e-6)


def test_pair_counts_are_those_of_scipy(rng):
    points, weights, edges = rng.random((20_000, 3)), rng.random(20_000), np.array([0.001, 0.02, 0.3])
    index, tree = kdstore.build(None, points, values={"w": weights}, period=1), KDTree(points, boxsize=1)
    assert (2 * index.count_pairs(edges)).tolist() == tree.count_neighbors(tree, edges, cumulative=False)[1:].tolist()
    expected = tree.count_neighbors(tree, edges, weights=(weights, None), cumulative=False)[1:]
    np.testing.assert_allclose(index.count_pairs(edges, index, weights=("w", None)), expected, rtol=1e-9)


@pytest.mark.parametrize(("radius", "min_points"), [(0.004, 1), (0.006, 5), (0.03, 100)])
def test_core_points_are_clustered_as_by_scikit_learn(monkeypatch, rng, radius, min_points):
    monkeypatch.setattr(clusters, "SLAB_SLOTS", (8192, 8192))
    world = grow(rng, rng.random((12, 2))[rng.integers(12, size=40_000)] + rng.normal(0, 0.04, (40_000, 2)))
    model = DBSCAN(radius, min_samples=min_points).fit(world.points)

    labels = world.index.cluster(radius, min_points, workers=4)

    np.testing.assert_array_equal(labels < 0, model.labels_ < 0)
    pairs = np.unique(np.column_stack([labels, model.labels_])[model.core_sample_indices_], axis=0)
    assert len(pairs) == labels.max() + 1 == model.labels_.max() + 1 > 1
    np.testing.assert_array_equal(labels, world.index.cluster(radius, min_points, workers=1))


def test_normals_are_those_of_scipy_s_neighbours(cloud):
    index, points, _ = cloud
    near = points[KDTree(points).query(points, 16)[1]]
    near -= near.mean(axis=1, keepdims=True)
    values, vectors = np.linalg.eigh(near.transpose(0, 2, 1) @ near / 16)
    (small, middle, large), normals = values.T, vectors[..., 0] * np.sign(vectors[:, 2:, 0])

    shape = index.local_shape(k=16)

    np.testing.assert_allclose(shape.normals, normals, atol=1e-10)
    expected = [(large - middle) / large, (middle - small) / large, small / large, 1 - normals[:, 2]]
    np.testing.assert_allclose(
        [shape.linearity, shape.planarity, shape.sphericity, shape.verticality], expected, atol=1e-10
    )


@pytest.mark.parametrize("near", [{"k": 12}, {"radius": 1.5}])
def test_flat_ground_and_straight_wires_are_exact_at_map_coordinates(rng, near):
    across = rng.integers(0, 640, (3000, 2)) / 64
    ground = kdstore.build(None, np.column_stack([across, across @ [0.5, 0.25]]) + MAP_CORNER).local_shape(**near)
    np.testing.assert_allclose(ground.normals, np.broadcast_to([-2, -1, 4], (3000, 3)) / 21**0.5, atol=1e-12)
    assert ground.sphericity.max() < 1e-14
    wire = kdstore.build(None, np.arange(500)[:, None] * [1, 2, 2] / 16 + MAP_CORNER).local_shape(**near)
    assert wire.linearity.min() > 1 - 1e-14 and np.abs(wire.normals @ [1, 2, 2]).max() < 1e-13


def test_std_survives_a_large_mean(rng):
    values = 1e9 + rng.random(500)
    index = kdstore.build(None, rng.random((500, 2)), values={"time": values})
    for near in ({"k": 500}, {"radius": 2}):
        np.testing.assert_allclose(index.aggregate(None, "time", "std", **near), (values - 1e9).std(), rtol=1e-9)


def test_answers_depend_neither_on_threads_nor_on_history(rng):
    points, values = rng.random((60_000, 3)), rng.random(60_000)
    grown = grow(
        rng, points, table=lambda rows: {"xyz"[axis]: points[rows, axis] for axis in range(3)} | {"v": values[rows]}
    )
    fresh = kdstore.build(None, grown.points, values={"v": values[grown.ids]})

    def answers(index, workers):
        yield index.aggregate(None, "v", "sum", radius=0.08, workers=workers)
        yield index.aggregate(None, "v", "std", k=12, workers=workers)
        yield index.density(points[:2000], 0.01, weights="v", workers=workers)
        yield index.local_shape(k=12, workers=workers).eigenvalues[:, 0]
        yield index.count_pairs(np.linspace(0, 0.1, 6), weights="v", workers=workers)
        yield index.cluster(0.022, 3, workers=workers)

    for found, expected in zip(answers(grown.index, 3), answers(fresh, 1), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-12)
    np.testing.assert_array_equal(grown.index.thin(0.03), grown.ids[fresh.thin(0.03)])


def test_a_few_queries_read_only_their_own_values_until_a_loop_has_paid_for_all(rng):
    points, values = rng.random((60_000, 2)), rng.random(60_000)
    index, was_read = kdstore.build(None, points, values={"v": values}), []
    for query in rng.random((6, 2)):
        expected = values[brute.within(points, query, 0.01)[1]].sum()
        assert index.aggregate(query, "v", "sum", radius=0.01) == pytest.approx(expected, rel=1e-12)
        was_read.append(index._view.cache["values"].kept["v"].is_read)
    assert was_read[0] is False and was_read[-1] is True


@pytest.mark.parametrize("memory", ["1GB", "64kB"])
def test_stored_answers_are_the_returned_ones(path, rng, memory):
    points = rng.random((6000, 3))
    kdstore.build(path, points[:5000], values={"v": points[:5000, 0]}).close()
    index, steps = kdstore.open(path, "r+", memory=memory), []
    index.append(points[5000:], values={"v": points[5000:, 0]})
    index.delete(range(0, 6000, 7))
    near, commit = {"radius": 0.04, "include_self": False}, index.info()["commit"]
    expected = {
        "mean": index.aggregate(None, "v", "mean", **near),
        "density": index.density(None, 0.05),
        "cluster": index.cluster(0.04, 3),
        **index.local_shape(k=8).columns(["normals", "planarity"]),
    }

    rows = [
        index.aggregate(None, "v", "mean", **near, store="mean", progress=steps.append),
        index.density(None, 0.05, store="density"),
        index.cluster(0.04, 3, store="cluster"),
        index.local_shape(k=8, store=["normals", "planarity"]),
    ]

    assert rows == [len(index)] * 4 and index.info()["commit"] >= commit + 4
    assert ("measuring", len(index), len(index)) in steps and np.ma.is_masked(expected["mean"])
    assert list(expected)[3:] == ["normal_x", "normal_y", "normal_z", "planarity"]
    stored = kdstore.open(path).get([own for own in range(6000) if own % 7])
    for name, values in expected.items():
        np.testing.assert_allclose(np.ma.filled(stored[name], -9), np.ma.filled(values, -9), rtol=1e-12)
    assert [own.name for own in path.parent.iterdir()] == [path.name]


def test_store_sees_the_earlier_changes_of_its_transaction():
    index = kdstore.build(None, [[0.0, 0], [5, 5]])
    with index.transaction():
        index.append([[0.5, 0]])
        index.cluster(1, store="cluster")
        index.aggregate(None, "cluster", "max", k=3, store="cluster")
    assert index.get([0, 1, 2])["cluster"].tolist() == [1, 1, 1] and index.info()["commit"] <= 2


def test_an_empty_index_gives_empty_answers_and_still_gains_the_columns():
    index = kdstore.build(None, np.empty((0, 2)))
    assert index.local_shape(k=3).normals.shape == (0, 2) and index.count_pairs([0, 1]).tolist() == [0]
    assert index.local_shape(k=3, store="normals") == index.cluster(1, store="cluster") == 0
    assert index.columns == ["normal_x", "normal_y", "cluster"]


def test_one_point_gets_one_answer_and_a_skipped_one_gets_none(cloud):
    index, points, values = cloud
    assert index.aggregate(points[3], "v", "max", k=1) == values[3]
    assert index.aggregate([9, 9, 9], "v", "max", radius=1) is np.ma.masked
    assert index.aggregate([9, 9, 9], None, "count", radius=1) == 0
    assert index.local_shape(points[3], k=9).normals.shape == (3,) and index.density(points[3], 0.1).shape == ()
    queries = [[np.nan, 0, 0], [0.5, 0.5, 0.5]]
    with pytest.warns(kdstore.SkippedRowsWarning):
        for near in ({"k": 4}, {"radius": 0.2}):
            assert index.aggregate(queries, "v", "sum", **near, skip_invalid=True).mask.tolist() == [True, False]
            assert index.local_shape(queries, **near, skip_invalid=True).counts[0] == 0
        assert index.density(queries, 0.1, skip_invalid=True).mask.tolist() == [True, False]


def test_heaps_of_copies_are_counted_and_clustered_whole():
    index = kdstore.build(None, np.repeat([[0.0, 0], [3, 4]], 50_000, axis=0), values={"v": 2})
    assert index.count_pairs([-1, 0, 5]).tolist() == [50_000 * 49_999, 50_000**2]
    assert set(index.aggregate(None, "v", "sum", radius=1, include_self=False).tolist()) == {2 * 49_999}
    assert index.cluster(1, 5).tolist() == [0] * 50_000 + [1] * 50_000 and index.thin(1).tolist() == [0, 50_000]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda index: index.aggregate(None, "v", "mean"), "needs k, a radius, or both"),
        (lambda index: index.aggregate(None, "v", "median", k=3), "how must be"),
        (lambda index: index.aggregate(None, "name", "mean", k=3), "needs numbers, but 'name' holds text"),
        (lambda index: index.aggregate(None, "nothing", "mean", k=3), "no column 'nothing'"),
        (lambda index: index.aggregate(None, "v", "max", k=3, weights="distance"), "only a sum, a mean and std"),
        (lambda index: index.aggregate(None, "v", "mean", k=3, power=99), "from 0 to 16"),
        (lambda index: index.aggregate(None, "large", "max", k=3), "would round"),
        (lambda index: index.aggregate([0, 0, 0], "v", "mean", k=3, include_self=False), "for the stored points"),
        (lambda index: index.aggregate([0, 0, 0], "v", "mean", k=3, store="m"), "for the stored points"),
        (lambda index: index.aggregate(None, "v", "mean", k=3, store="z"), "is a coordinate"),
        (lambda index: index.density(None, 0), "bandwidth must be"),
        (lambda index: index.density(None, 1, weights="signed"), "not negative, but 'signed' has -1"),
        (lambda index: index.local_shape(k=5, store=["normal"]), "store must be"),
        (lambda index: index.count_pairs([1]), "edges must be from 2"),
        (lambda index: index.count_pairs([0, 2, 1]), "must ascend, but 1 follows 2"),
        (lambda index: index.count_pairs([0, np.nan]), "edges must be a number"),
        (lambda index: index.cluster(1, 0), "min_points must be"),
        (lambda index: index.cluster(1, store=True), "store must be the name"),
        (lambda index: index.thin(-1), "radius must be"),
        (lambda _: kdstore.build(None, np.eye(4)).local_shape(k=3), "2 or 3 dimensions, but the index has 4"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(call, message):
    index = kdstore.build(None, np.eye(3), values={"v": 1.0, "name": "a", "large": 2**60 + 1, "signed": -1})
    with pytest.raises(kdstore.KDStoreError, match=message):
        call(index)
    assert index.info()["commit"] == 0
