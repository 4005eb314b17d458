"""Dense batches are screened in float32. These inputs are chosen to make its errors matter."""

import brute
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from worlds import SEEDS, assert_neighbors, grow

import kdstore
from kdstore.tree.search import nearest, packets


def rings(rng, count, dim):
    """Points whose distances from a few centres differ by far less than float32 can tell."""
    directions = rng.standard_normal((count, dim))
    radii = 1 + rng.integers(-50, 50, (count, 1)) * 10.0 ** rng.integers(-15, -5)
    return directions / np.linalg.norm(directions, axis=1, keepdims=True) * radii * (rng.random((count, 1)) < 0.9)


TERRAINS = {
    "smooth": lambda rng, count, dim: rng.random((count, dim)),
    "map": lambda rng, count, dim: rng.integers(300, size=(count, dim)) * 0.01 + [515_396.17, 4_918_376.5, 2_322][:dim],
    "lattice": lambda rng, count, dim: rng.integers(12, size=(count, dim)) / 10,
    "duplicates": lambda rng, count, dim: rng.random((count // 30 + 1, dim))[rng.integers(count // 30 + 1, size=count)],
    "mixed scales": lambda rng, count, dim: (
        rng.standard_normal((count, dim)) * 10.0 ** rng.integers(-30, 30, (count, 1))
    ),
    "specks": lambda rng, count, dim: rng.integers(3, size=(count, dim)) + rng.random((count, dim)) * 1e-7,
    "huge": lambda rng, count, dim: rng.standard_normal((count, dim)) * 1e148,
    "small": lambda rng, count, dim: (1 + rng.random((count, dim))) * 1e-120,
    "rings": rings,
}
KS = st.sampled_from([2, 7, 8, 9, 16, 40])


@pytest.fixture(autouse=True)
def always_in_packets(monkeypatch):
    monkeypatch.setattr(packets, "FEWEST_QUERIES", 1)
    monkeypatch.setattr(packets, "BUDGET", 1000)


@pytest.mark.parametrize("terrain", TERRAINS)
@settings(max_examples=14)
@given(seed=SEEDS, count=st.sampled_from([1, 33, 900, 1500]), dim=st.sampled_from([2, 3]), k=KS, churn=st.booleans())
def test_packets_match_brute_force(terrain, seed, count, dim, k, churn):
    rng = np.random.default_rng(seed)
    points, queries = np.split(TERRAINS[terrain](rng, count + 300, dim), [count])
    world = grow(rng, points, churn=churn)
    assert_neighbors(world.index.nearest(queries, k), world, queries, k)
    assert_neighbors(world.index.self_nearest(k), world, world.points, k, exclude=world.ids)

    limit = float(rng.choice(brute.nearest(points, queries, 2)[0].reshape(-1)))  # so that one lies on the bound
    allowed = rng.random(count) < 0.6
    found = world.index.nearest(queries, k, max_distance=limit, where=allowed)
    assert_neighbors(found, world.only(allowed), queries, k, max_distance=limit)


@settings(max_examples=25)
@given(seed=SEEDS, k=KS, width=st.sampled_from([1e-7, 1, 80]), turn=st.sampled_from([0, 180]))
def test_packets_on_the_sphere_give_the_general_answers(seed, k, width, turn):
    rng = np.random.default_rng(seed)
    points, queries = (rng.integers(-40, 40, (2, count)) * width / 40 for count in (1200, 300))
    index = kdstore.build(None, {"lat": points[0], "lon": points[1]})
    named = {"lat": queries[0], "lon": queries[1] + turn}
    found = index.nearest(named, k)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packets, "FEWEST_QUERIES", 10**9)
        expected = index.nearest(named, k)

    assert np.array_equal(found.ids, expected.ids) and np.array_equal(found.distances, expected.distances)


@pytest.mark.parametrize("options", [{"dtype": "float32"}, {"scale": [1, 1e-3, 40]}])
def test_packets_take_float32_and_scaled_indexes(rng, options):
    world, queries = grow(rng, np.float32(rng.random((2000, 3))), **options), rng.random((500, 3))

    assert_neighbors(world.index.nearest(queries, 9), world, queries, 9, scale=options.get("scale"))


def test_a_dense_batch_needs_no_general_search_and_a_sparse_one_falls_back(rng, monkeypatch):
    world, queries = grow(rng, rng.random((3000, 3))), rng.random((5000, 3))
    with monkeypatch.context() as patch:
        patch.delattr(nearest, "bind_nearest")
        assert_neighbors(world.index.nearest(queries, 10, workers=2), world, queries, 10)

    monkeypatch.setattr(packets, "BUDGET", -25)
    assert_neighbors(world.index.nearest(queries, 10, workers=2), world, queries, 10)
