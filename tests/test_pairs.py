import brute
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from worlds import INF, SEEDS, SIZES, TEXTURES, assert_pairs, grid, grow, links, scatter

import kdstore

METRICS = [(2, 2, None), (2, INF, None), (2, 3.5, [1, INF]), (3, 1, [1, 0.75, 0.5]), (1, 2, None), (12, 2, None)]
RADII = st.sampled_from([0, 0.25, 0.5, 1.5, INF])


@pytest.mark.parametrize(("dim", "p", "period"), METRICS)
@settings(max_examples=12)
@given(SEEDS, SIZES, TEXTURES, st.booleans(), RADII)
def test_each_pair_is_found_once(dim, p, period, seed, count, texture, churn, radius):
    rng = np.random.default_rng(seed)
    world = grow(rng, scatter(rng, count, dim, texture, p), churn=churn, period=period)

    expected = brute.pairs(world.points, radius, ids=world.ids, p=p, period=period)
    assert_pairs(world.index.pairs(radius, p=p, sort=True), expected)


@pytest.mark.parametrize(("dim", "p", "period"), METRICS)
@settings(max_examples=10)
@given(SEEDS, SIZES, SIZES, TEXTURES, RADII)
def test_a_join_gives_each_index_its_own_ids(dim, p, period, seed, count, other_count, texture, radius):
    rng = np.random.default_rng(seed)
    points = scatter(rng, count + other_count, dim, texture, p)
    ours, theirs = grow(rng, points[:count], period=period), grow(rng, points[count:], period=period)

    left, right, distances = brute.pairs(ours.points, radius, theirs.points, ids=ours.ids, p=p, period=period)
    assert_pairs(ours.index.pairs(radius, theirs.index, p=p, sort=True), (left, theirs.ids[right], distances))


def test_a_join_with_itself_has_both_orders_and_the_diagonal():
    index = kdstore.build(None, [[0, 0], [3, 4], [9, 9]])

    assert links(index.pairs(5, index)) == [(0, 0, 0), (0, 1, 5), (1, 0, 5), (1, 1, 0), (2, 2, 0)]


def test_float32_and_float64_indexes_join(rng):
    ours = grow(rng, scatter(rng, 300, 2).astype(np.float32), churn=False, dtype="float32")
    theirs = grow(rng, scatter(rng, 300, 2), churn=False)

    assert_pairs(ours.index.pairs(0.1, theirs.index, sort=True), brute.pairs(ours.points, 0.1, theirs.points))
    assert_pairs(theirs.index.pairs(0.1, ours.index, sort=True), brute.pairs(theirs.points, 0.1, ours.points))


@pytest.mark.parametrize("is_join", [False, True])
@pytest.mark.parametrize("radius", [0.02, 0.4])
def test_streamed_pairs_are_the_same_in_bounded_pieces(rng, monkeypatch, is_join, radius):
    index = grow(rng, scatter(rng, 1300, 2), churn=radius < 0.1).index
    other = grow(rng, scatter(rng, 600, 2)).index if is_join else None
    whole = links(index.pairs(radius, other))
    monkeypatch.setattr("kdstore.tree.search.ranges.PIECE", 8192)  # a leaf against a twig
    monkeypatch.setattr("kdstore.query.pairs.SLAB_BYTES", 8000)

    pieces = list(index.iter_pairs(radius, other))
    assert len(pieces) > 2
    assert max(map(len, pieces)) <= 8192
    assert links(*pieces) == links(index.pairs(radius, other)) == whole


@pytest.mark.parametrize("workers", [1, 2])
def test_pairs_across_many_buckets_are_the_edges_of_a_grid(path, workers):
    found = kdstore.build(path, grid(250), memory="300kB").pairs(1, sort=True, workers=workers)

    ids = np.arange(250 * 250).reshape(250, 250)
    edges = sorted([(i, i + 1) for i in ids[:, :-1].flat] + [(i, i + 250) for i in ids[:-1].flat])
    assert np.array_equal(np.column_stack([found.left, found.right]), edges)
    assert set(found.distances) == {1}


def test_where_filters_both_ends_within_one_index_and_one_end_of_a_join(rng):
    world, allowed = grow(rng, scatter(rng, 600, 2)), rng.random(600) < 0.4
    some, rest = world.only(allowed), world.only(~allowed)

    assert_pairs(world.index.pairs(0.2, where=allowed, sort=True), brute.pairs(some.points, 0.2, ids=some.ids))
    left, right, distances = brute.pairs(some.points, 0.2, rest.points, ids=some.ids)
    found = world.index.pairs(0.2, world.index, where=allowed, other_where=~allowed, sort=True)
    assert_pairs(found, (left, rest.ids[right], distances))


@pytest.mark.parametrize(
    ("points", "options"),
    [
        ([[0, 0, 0]], {}),
        ([[0, 0]], {"period": 5}),
        ({"lat": [0], "lon": [0]}, {}),
        ({"X": [0], "Y": [0]}, {"coords": ["Y", "X"]}),
    ],
)
def test_indexes_in_different_spaces_do_not_join(points, options):
    with pytest.raises(kdstore.InputError, match="same space|differently"):
        kdstore.build(None, {"x": [0], "y": [0]}).pairs(1, kdstore.build(None, points, **options))


@pytest.mark.filterwarnings("ignore:Precomputed sparse input was not sorted")
def test_sparse_pairs_give_dbscan_the_clusters_of_the_points(rng):
    from sklearn.cluster import DBSCAN

    points = rng.random((1500, 2))
    points[:50] = points[50:100]  # a distance of zero is a link too
    graph = kdstore.build(None, points).pairs(0.02).to_sparse()

    found = DBSCAN(0.02, min_samples=3, metric="precomputed").fit_predict(graph)
    assert found.tolist() == DBSCAN(0.02, min_samples=3).fit_predict(points).tolist()
