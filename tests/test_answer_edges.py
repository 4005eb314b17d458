"""Answers about neighbourhoods at the edges of what they take: units, extreme scales, and coordinates that wrap."""

import astropy.units as u
import numpy as np
import pandas as pd
import pytest
from astropy.table import QTable

import kdstore


@pytest.fixture
def points(rng):
    return rng.random((300, 2))


def right_or_refused(call, is_right):
    try:
        found = call()
    except kdstore.InputError:
        return True
    return is_right(found)


def with_masses(points):
    table = QTable({"x": points[:, 0] * u.m, "y": points[:, 1] * u.m, "mass": points[:, 0] * u.kg})
    return kdstore.build(None, table, coords=["x", "y"])


def test_stored_distances_do_not_take_the_unit_of_the_column_that_they_replace(points):
    index = with_masses(points)

    assert right_or_refused(
        lambda: index.aggregate(None, "distance", "mean", k=3, store="mass"),
        lambda _: index.info()["column_units"].get("mass") != "kg",
    )


def test_a_stored_mean_keeps_the_unit_of_its_column(points):
    index = with_masses(points)
    index.aggregate(None, "mass", "mean", k=3, store="smoothed")

    assert index.info()["column_units"].get("smoothed") == "kg"


def test_a_coordinate_that_wraps_is_averaged_about_the_query_and_otherwise_taken_as_stored():
    index = kdstore.build(None, np.array([[0.75, 0], [1.125, 0]]), period=1)

    assert index.aggregate([0, 0], "x", "mean", k=2) == 0.9375
    assert index.aggregate([0, 0], "x", "max", k=2) == 0.75
    assert index.aggregate([0], "x", "mean", k=2, axes=["y"]) == 0.4375


@pytest.mark.parametrize("kind", ["bool", "float32", "str"])
def test_answers_are_not_squeezed_into_a_column_of_another_type(points, kind):
    index = kdstore.build(None, points, values={"v": np.ones(300).astype(kind)})

    with pytest.raises(kdstore.InputError, match="choose another name"):
        index.density(None, 0.1, store="v")


@pytest.mark.parametrize(("power", "scale"), [(16, 1e-18), (16, 1e22), (2, 1e-145)])
def test_a_weighted_mean_does_not_depend_on_the_unit_of_length(points, power, scale):
    def mean(scale):
        index = kdstore.build(None, points * scale, values={"v": points[:, 0]})
        return np.ma.filled(index.aggregate([scale / 2] * 2, "v", "mean", k=9, weights="distance", power=power), np.nan)

    assert right_or_refused(lambda: mean(scale), lambda found: np.isclose(found, mean(1), rtol=1e-9))


def test_a_shape_does_not_depend_on_how_far_off_its_query_is(points):
    found = kdstore.build(None, points).local_shape([1e6, 1e6], radius=np.inf)

    np.testing.assert_allclose(found.eigenvalues, np.linalg.eigvalsh(np.cov(points.T, bias=True))[::-1], rtol=1e-9)


def test_copies_of_one_point_are_not_a_line():
    index = kdstore.build(None, np.full((9, 2), 0.1))

    assert index.local_shape([0.37, 0.73], k=9).eigenvalues.tolist() == [0, 0]
    assert index.local_shape([0.37, 0.73], radius=5).eigenvalues.tolist() == [0, 0]


@pytest.mark.parametrize("scale", [1e-160, 1e-200, 1e149])
def test_normals_do_not_depend_on_the_unit_of_length(points, scale):
    def normal(scale):
        return kdstore.build(None, points * scale).local_shape([scale / 2] * 2, k=9).normals

    assert right_or_refused(lambda: normal(scale), lambda found: np.allclose(found, normal(1)))


@pytest.mark.parametrize(
    "edges",
    [pd.Series([-1, 5e3, 1e4], index=[5, 6, 7]), [-1, 5, 10] * u.km, ["-1km", "5km", "10km"]],
    ids=["series", "quantity", "texts"],
)
def test_edges_mean_the_same_however_they_are_given(points, edges):
    index = kdstore.build(None, {"lat": points[:, 0], "lon": points[:, 1]})

    assert index.count_pairs(edges).tolist() == index.count_pairs([-1, 5e3, 1e4]).tolist()


@pytest.mark.parametrize("edges", [{0: 0.0, 1: 0.1}, b"ab"], ids=["dict", "bytes"])
def test_edges_that_are_not_a_list_of_distances_are_refused(points, edges):
    with pytest.raises(kdstore.InputError, match="edges"):
        kdstore.build(None, points).count_pairs(edges)


def test_answers_follow_an_update_of_their_column(path, points):
    index = kdstore.build(path, points, values={"v": points[:, 0]})
    reader, sums = kdstore.open(path), index.aggregate(None, "v", "sum", radius=0.1)
    reader.aggregate(None, "v", "max", radius=0)
    index.aggregate(None, "v", "sum", radius=0.1, store="v")

    np.testing.assert_array_equal(index.aggregate(None, "v", "max", radius=0), sums)
    np.testing.assert_array_equal(reader.aggregate(None, "v", "max", radius=0), points[:, 0])
    reader.refresh()
    np.testing.assert_array_equal(reader.aggregate(None, "v", "max", radius=0), sums)
