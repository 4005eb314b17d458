"""Distances are measured after scaling, while coordinates stay as they were given."""

import brute
import numpy as np
import pytest
from hypothesis import given, settings
from worlds import INF, SEEDS, SIZES, TEXTURES, assert_matches, assert_neighbors, assert_pairs, grow, scatter

import kdstore


@pytest.mark.parametrize(("dim", "p", "period"), [(3, 2, None), (2, 3.5, [1.0, INF]), (12, 2, None)])
@settings(max_examples=20)
@given(seed=SEEDS, count=SIZES, texture=TEXTURES)
def test_every_search_matches_brute_force(dim, p, period, seed, count, texture):
    rng = np.random.default_rng(seed)
    scale = rng.choice([0.3048, 1, 3, 1e3], dim) * [2, *[1] * (dim - 1)]
    world = grow(rng, scatter(rng, count, dim, texture, p), period=period, scale=scale)
    queries, metric, radius = (
        scatter(rng, 70, dim, texture, p),
        {"p": p, "period": period, "scale": scale},
        scale.max() / 3,
    )

    assert_neighbors(world.index.nearest(queries, 5, p=p), world, queries, 5, **metric)
    assert_neighbors(world.index.nearest(queries[:1], 5, p=p), world, queries[:1], 5, **metric)
    assert_neighbors(world.index.self_nearest(5, p=p), world, world.points, 5, exclude=world.ids, **metric)
    assert_matches(world.index.within(queries, radius, p=p, sort=True), world, queries, radius, **metric)
    assert_pairs(world.index.pairs(radius, p=p, sort=True), brute.pairs(world.points, radius, ids=world.ids, **metric))


def test_a_sweep_in_many_dimensions_is_exact(rng):
    scale = 10.0 ** rng.uniform(-3, 3, 12)
    world = grow(rng, rng.random((20_000, 12)) / scale, scale=scale)
    queries = rng.random((200, 12)) / scale

    assert_neighbors(world.index.nearest(queries, 5), world, queries, 5, scale=scale)


def test_coordinates_boxes_and_filters_are_as_given(path):
    kdstore.build(path, [[0, 0], [3, 0.4]], scale=[1, 10]).rebalance()
    index = kdstore.open(path)
    found = index.nearest([0, 0], where="y == 0.4")

    assert (found.distances.tolist(), found.points.tolist(), index.info()["scale"]) == ([5], [[3, 0.4]], [1, 10])
    assert index.count_in_box([0, 0], [3, 0.5]) == 2


def test_standard_is_one_over_the_deviation_at_the_build(path, rng):
    points = rng.normal([1e9, 0, 0.1], [1, 1e-3, 0], (5000, 3))
    index = kdstore.build(path, iter(np.split(points, [0, 7, 900])), scale="standard", memory=60_000)
    index.append([[0, 5, 5]])

    assert index.info()["scale"] == pytest.approx([*1 / points[:, :2].std(axis=0), 1], rel=1e-9)


def test_extreme_scales_lose_no_point():
    small = kdstore.build(None, [[0, 0], [2e-100, 0], [1e-100, 0]], scale=1e-100)
    assert small.nearest([0.0, 0.0], 3).distances.tolist() == pytest.approx([0, 1e-200, 2e-200], rel=1e-12, abs=0)

    large = kdstore.build(None, [[0, 0, 0]], scale=1e100)
    with pytest.raises(kdstore.InputError, match="scaled"):
        large.nearest([1e60, 0.0, 0.0], 5)


@pytest.mark.parametrize("scale", [0, -1, [1], [1, np.nan], [1, INF], "robust", [[1, 1]]])
def test_a_scale_is_a_positive_factor_for_each_axis(scale):
    with pytest.raises(kdstore.InputError, match="scale"):
        kdstore.build(None, [[0, 0]], scale=scale)


def test_only_flat_space_of_the_same_scale_will_do():
    with pytest.raises(kdstore.InputError, match="flat"):
        kdstore.build(None, {"lat": [0], "lon": [0]}, scale=2)
    with pytest.raises(kdstore.InputError, match="scale"):
        kdstore.build(None, [[0, 0]], scale=2).pairs(1, kdstore.build(None, [[0, 0]]))
