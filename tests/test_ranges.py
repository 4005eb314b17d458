import brute
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from worlds import INF, METRICS, SEEDS, SIZES, TEXTURES, World, assert_matches, grid, grow, hits, scatter

import kdstore


def assert_boxes(world, low, high, period=None):
    expected = [brute.in_box(world.points, *box, ids=world.ids, period=period) for box in zip(low, high, strict=True)]
    found = world.index.in_box(low, high, sort=True)
    assert found.distances is None
    assert found.ids.tolist() == np.concatenate(expected).tolist()
    assert found.counts.tolist() == world.index.count_in_box(low, high).tolist() == list(map(len, expected))
    assert hits(*world.index.iter_in_box(low, high)) == hits(found)


@pytest.mark.parametrize(("dim", "p", "period"), METRICS)
@settings(max_examples=12)
@given(SEEDS, SIZES, TEXTURES, st.booleans(), st.sampled_from([0, 0.25, 0.5, 4, INF, "each", "each"]))
def test_within_matches_brute_force(dim, p, period, seed, count, texture, churn, radius):
    rng = np.random.default_rng(seed)
    points = scatter(rng, count + 10, dim, texture, p)
    world, queries = grow(rng, points[:count], churn=churn, period=period), points[-20:]
    radius = rng.choice([0, 0.25, 0.75, 3, INF], len(queries)) if radius == "each" else radius

    found = world.index.within(queries, radius, p=p, sort=True)
    assert_matches(found, world, queries, radius, p=p, period=period)
    np.testing.assert_array_equal(world.index.count_within(queries, radius, p=p), found.counts, strict=True)
    assert hits(world.index.within(queries, radius, p=p)) == hits(found)


@pytest.mark.parametrize(("dim", "period"), [(1, None), (2, None), (3, None), (6, None), (2, [1, INF]), (3, [1, 1, 2])])
@settings(max_examples=15)
@given(SEEDS, SIZES, TEXTURES, st.booleans())
def test_boxes_match_brute_force(dim, period, seed, count, texture, churn):
    rng = np.random.default_rng(seed)
    world = grow(rng, scatter(rng, count, dim, texture), churn=churn, period=period)
    corners = scatter(rng, 40, dim, texture).reshape(2, 20, dim)
    low, high = np.where(np.isfinite(period or INF), corners, np.sort(corners, axis=0))
    low[rng.random(low.shape) < 0.2], high[rng.random(low.shape) < 0.2] = -INF, INF

    assert_boxes(world, low, high, period)


@pytest.mark.parametrize("churn", [False, True])
@pytest.mark.parametrize("period", [None, [1.0, INF]])
def test_whole_subtrees_are_counted_rightly(rng, churn, period):
    world, queries = grow(rng, scatter(rng, 60_000, 2), churn=churn, period=period), scatter(rng, 12, 2)
    radii = np.linspace(0.1, 2, 12)

    expected = (brute.distances(world.points, queries, period=period) <= radii[:, None]).sum(axis=1)
    assert world.index.count_within(queries, radii).tolist() == expected.tolist()
    assert_boxes(world, queries[:4] - 0.4, queries[:4] + 0.45, period)


@pytest.mark.parametrize("workers", [1, 2])
def test_large_batches_keep_each_query_with_its_own_radius(path, rng, workers):
    points, queries, radii = scatter(rng, 40_000, 2), scatter(rng, 5000, 2), rng.uniform(0, 0.02, 5000)
    world = World(kdstore.build(path, points, memory="300kB"), points, np.arange(len(points)))

    found = world.index.within(queries, radii, sort=True, workers=workers)
    offsets, ids, _ = brute.within(points, queries[:100], radii[:100])
    assert (found.offsets[:101].tolist(), found.ids[: offsets[-1]].tolist()) == (offsets.tolist(), ids.tolist())
    chunks = iter(np.array_split(queries, 7))  # each too small to be reordered
    assert hits(*world.index.iter_within(chunks, radii, workers=workers)) == hits(found)
    low, high = queries - radii[:, None], queries + radii[:, None]
    counts = world.index.count_in_box(low, high, workers=workers)
    assert counts[::100].tolist() == [len(brute.in_box(points, low[i], high[i])) for i in range(0, 5000, 100)]


def test_float32_storage_is_compared_in_float64(rng):
    world = grow(rng, (rng.integers(10, size=(900, 3)) / 10).astype(np.float32), dtype="float32")
    queries = rng.integers(10, size=(20, 3)) / 10

    assert_matches(world.index.within(queries, 0.3, sort=True), world, queries, 0.3)
    assert_boxes(world, queries, queries + 0.3)


@pytest.mark.parametrize("where", [None, "x > 0.1"])
def test_pieces_are_bounded_even_for_one_query(rng, monkeypatch, where):
    monkeypatch.setattr("kdstore.tree.search.ranges.PIECE", 300)
    monkeypatch.setattr("kdstore.query.ranges.WAVE", 7)
    index, queries = grow(rng, scatter(rng, 5000, 2)).index, scatter(rng, 22, 2)
    radii = np.resize([0.05, 0, 0.1, INF, 0.4], 22)
    low, high = queries - radii[:, None], queries + radii[:, None]

    for pieces, whole in [
        (index.iter_within(queries, radii, where=where, sort=True), index.within(queries, radii, where=where)),
        (index.iter_within(queries[0], INF, where=where), index.within(queries[0], INF, where=where)),
        (index.iter_in_box(low, high, where=where), index.in_box(low, high, where=where)),
    ]:
        pieces = list(pieces)
        assert max(len(piece.ids) for piece in pieces) <= 300 < whole.counts.max()
        assert hits(*pieces) == hits(whole)
    assert np.array_equal(
        index.count_within(queries, radii, where=where), index.within(queries, radii, where=where).counts
    )


@pytest.mark.parametrize("radii", [[1, 1], [1] * 4, [1], []])
@pytest.mark.parametrize("method", ["within", "count_within", "iter_within"])
def test_radii_must_number_the_queries_even_when_those_are_streamed(method, radii):
    search = getattr(kdstore.build(None, grid(3)), method)

    for queries in [grid(2)[:3], iter([grid(2)[:1], grid(2)[:2]])]:
        with pytest.raises(kdstore.InputError, match="radii"):
            list(search(queries, radii))


def test_a_zero_radius_finds_exact_copies():
    assert kdstore.build(None, [*grid(3), [1, 1]]).within([1, 1], 0, sort=True).ids.tolist() == [4, 9]


def test_the_rim_is_inside():
    index = kdstore.build(None, grid(11) - 5)

    assert len(index.within([0, 0], 5).ids) == index.count_within([0, 0], 5) == 81
    assert index.nearest([0, 0], 121, max_distance=5).found.sum() == 81


def test_a_distance_used_as_a_radius_finds_its_point():
    index = kdstore.build(None, [[1, 1, 1]])

    assert index.within([0, 0, 0], index.nearest([0, 0, 0], 2).distances[0]).ids.tolist() == [0]


def test_a_box_includes_its_sides():
    index = kdstore.build(None, grid(10))

    assert index.in_box([2, 5], [4, 6], sort=True).ids.tolist() == [25, 26, 35, 36, 45, 46]
    assert index.count_in_box({"y": 5, "x": 2}, {"x": 4, "y": 6}).tolist() == 6
    assert index.count_in_box([INF, -INF], [INF, INF]) == 0


def test_a_box_wraps_only_on_periodic_axes():
    index = kdstore.build(None, grid(10), period=[10, INF])

    assert index.in_box([9, 0], [1, 0], sort=True).ids.tolist() == [0, 10, 90]
    assert index.in_box([-1, 0], [1, 0], sort=True).ids.tolist() == [0, 10, 90]
    assert index.count_in_box([3, 0], [13, 0]) == 10
    with pytest.raises(kdstore.InputError, match="row 0.*'y'"):
        index.in_box([0, 9], [1, 1])


def test_half_a_billion_hits_are_counted_or_streamed_but_not_collected_without_room(monkeypatch):
    monkeypatch.setattr("kdstore.system.limits._free_memory", lambda: 10**9)
    points = grid(150)
    index = kdstore.build(None, points)

    assert index.count_within(points, 300).sum() == 506_250_000
    assert 0 < len(next(index.iter_within(points, 300)).ids) <= 1 << 20
    for collect, streaming_form in [
        (lambda: index.within(points, 300), "iter_within"),
        (lambda: index.in_box(points - 300, points + 300), "iter_in_box"),
        (lambda: index.pairs(300), "iter_pairs"),
        (lambda: index.nearest(points, 22_500), "iter_nearest"),
        (lambda: index.self_nearest(22_500), "iter_self_nearest"),
    ]:
        with pytest.raises(kdstore.ResultTooLargeError, match=streaming_form):
            collect()


def test_a_result_that_no_machine_holds_is_a_memory_error():
    with pytest.raises(MemoryError, match="neighbours need"):
        kdstore.build(None, grid(3)).nearest([0, 0], 10**15)
