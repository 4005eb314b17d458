"""`count_pairs` with weights that are given as arrays."""

import brute
import numpy as np
import pandas as pd
import pytest
import worlds

import kdstore

EDGES = [0, 0.05, 0.2]


def test_an_array_has_a_weight_for_each_id(rng):
    world, weights = worlds.grow(rng, rng.random((500, 2))), rng.random(500)
    left, right, distances = brute.pairs(world.points, 0.2, ids=world.ids)
    is_missing = rng.random(500) < 0.1
    known = np.where(is_missing, 0, weights)
    expected = np.histogram(distances, EDGES, weights=known[left] * known[right])[0]

    for given in (
        known.tolist(),
        np.ma.array(weights, mask=is_missing),
        pd.Series(weights, dtype="Float64").mask(is_missing),
    ):
        np.testing.assert_allclose(world.index.count_pairs(EDGES, weights=given), expected)


def test_each_index_may_have_an_array_a_column_or_nothing():
    ours, theirs = kdstore.build(None, [[0], [1]]), kdstore.build(None, [[0], [1], [9]], values={"w": [2, 3, 4]})

    assert ours.count_pairs([-1, 0, 1], theirs, weights=([10, 100], "w")).tolist() == [320, 230]
    assert ours.count_pairs([-1, 0, 1], theirs, weights=(None, [1, 0, 1])).tolist() == [1, 1]
    assert ours.count_pairs([-1, 0, 1], ours, weights=[2, 3]).tolist() == [13, 12]


@pytest.mark.parametrize(
    "weights, message",
    [
        ([1, 2, 3], "each of the 2 ids"),
        (np.array(["a", "b"]), "a number"),
        (([1, 2], [1, 2]), "with other"),
        (pd.Series([1, 2], index=[1, 0]), "labels"),
    ],
)
def test_weights_that_do_not_fit_are_refused(weights, message):
    with pytest.raises(kdstore.InputError, match=message):
        kdstore.build(None, [[0], [1]]).count_pairs(EDGES, weights=weights)
