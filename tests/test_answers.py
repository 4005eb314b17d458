"""Answers about neighbourhoods match brute force, on every space, with filters, deletes and several segments."""

from typing import NamedTuple

import brute
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from worlds import INF, SEEDS, SIZES, TEXTURES, World, grow, scatter

import kdstore
from kdstore.answers import neighbourhoods

SPACES = {
    "2-D": (2, {}),
    "3-D": (3, {}),
    "periodic": (2, {"period": [1.0, INF], "p": 1}),
    "scaled": (3, {"scale": [1.0, 2.0, 0.5]}),
    "5-D": (5, {}),
    "earth": (2, {"sphere": brute.EARTH_RADIUS}),
    "sky": (2, {"sphere": brute.SKY_RADIUS}),
}
WHERES = st.sampled_from([None, None, "group > 0", "group == 9"])
RADII = st.sampled_from([0, 0.11, 0.25, 0.6, 3.0])
CASES = {"seed": SEEDS, "count": SIZES, "texture": TEXTURES, "churn": st.booleans(), "where": WHERES}
in_every_space = pytest.mark.parametrize("space", SPACES)


class Scene(NamedTuple):
    world: World
    passing: World
    values: np.ndarray  # of the column "v", by id
    metric: dict
    options: dict  # for each call
    unit: float  # the distance that is about the extent of the points
    table: object  # turns points into queries

    def neighbourhoods(self, queries, **options):
        own = self.world.ids if queries is None else None
        points = self.world.points if queries is None else queries
        return points, list(
            brute.neighbourhoods(self.passing.points, points, ids=self.passing.ids, own=own, **options, **self.metric)
        )


def scene_of(space, seed, count, texture, churn, where):
    rng, (dim, metric) = np.random.default_rng(seed), SPACES[space]
    names = {"earth": ("lat", "lon"), "sky": ("dec", "ra")}.get(space, [f"c{axis}" for axis in range(dim)])

    def draw(count):  # a lattice of degrees has ties that the oracle rounds differently
        points = scatter(rng, count, dim, "repeats" if texture == "lattice" and "sphere" in metric else texture)
        return points * [60, 200] if "sphere" in metric else points

    def table(points):
        return dict(zip(names, points.T, strict=True))

    points, groups = draw(count), rng.integers(3, size=count)
    values = np.where(rng.random(count) < 0.1, np.nan, rng.uniform(1, 9, count))
    building = {name: metric[name] for name in ("period", "scale") if name in metric}
    world = grow(
        rng,
        points,
        churn=churn,
        table=lambda rows: table(points[rows]) | {"v": values[rows], "group": groups[rows]},
        coords=None if "sphere" in metric else names,
        **building,
    )
    passing = world.only({None: groups >= 0, "group > 0": groups > 0, "group == 9": groups == 9}[where])
    options = {"where": where, "p": metric.get("p", 2)}
    return Scene(world, passing, values, metric, options, metric.get("sphere", 1.0), table), draw(9)


def filled(values):
    return np.ma.filled(np.ma.asarray(values, float), np.nan)


@in_every_space
@given(
    **CASES,
    k=st.sampled_from([None, None, 1, 3, 20]),
    radius=RADII,
    column=st.sampled_from(["v", "v", "distance"]),
    how=st.sampled_from(
        [("count", 0), ("min", 0), ("max", 0), *((how, n) for how in ("sum", "mean", "std") for n in (0, 2, 0.5))]
    ),
    asked=st.sampled_from(["given", "stored", "others"]),
)
def test_aggregates_match_brute_force(space, k, radius, column, how, asked, **case):
    scene, queries = scene_of(space, **case)
    (how, power), queries = how, queries if asked == "given" else None
    near = {"k": k, "radius": None if k and radius > 1 else radius * scene.unit, "include_self": asked != "others"}
    weighting = {"weights": "distance", "power": power} if power else {}

    found = scene.world.index.aggregate(
        None if queries is None else scene.table(queries), column, how, **near, **weighting, **scene.options
    )

    values = scene.values[scene.passing.ids]
    expected = [
        brute.aggregate(values[rows] if column == "v" else own, own, how, power)
        for rows, own in scene.neighbourhoods(queries, **near)[1]
    ]
    np.testing.assert_allclose(filled(found), expected, rtol=1e-9, atol=1e-12 * scene.unit)
    np.testing.assert_array_equal(np.ma.getmaskarray(found), np.isnan(expected))


@pytest.mark.parametrize(
    ("space", "axis", "column", "start", "period"),
    [("periodic", 0, "c0", 0, 1), ("earth", 1, "lon", -180, 360), ("sky", 1, "ra", 0, 360)],
)
@given(**CASES, k=st.sampled_from([None, 1, 5]), power=st.sampled_from([0, 2]), is_stored=st.booleans())
def test_a_mean_along_an_axis_that_wraps_goes_the_short_way_round(
    space, axis, column, start, period, k, power, is_stored, **case
):
    scene, queries = scene_of(space, **case)
    queries, near = None if is_stored else queries, {"k": k, "radius": 0.2 * scene.unit}
    ask = {"points": None if is_stored else scene.table(queries), "weights": "distance", "power": power, **near}

    means, spreads = (
        filled(scene.world.index.aggregate(column=column, how=how, **ask, **scene.options)) for how in ("mean", "std")
    )

    points, neighbourhoods = scene.neighbourhoods(queries, **near)
    steps = [
        (brute.offsets(scene.passing.points[rows, axis], point[axis], period=np.array(period)), own)
        for point, (rows, own) in zip(points, neighbourhoods, strict=True)
    ]
    expected = points[:, axis] + [brute.aggregate(*pair, "mean", power) for pair in steps]
    misses = (means - expected + period / 2) % period - period / 2
    np.testing.assert_allclose(misses, expected * 0, atol=1e-9 * period)
    np.testing.assert_allclose(spreads, [brute.aggregate(*pair, "std", power) for pair in steps], atol=1e-9 * period)
    assert not ((means < start) | (means >= start + period)).any()


def test_the_middle_of_two_places_across_the_date_line_lies_between_them():
    index = kdstore.build(None, {"lat": [0, 0], "lon": [179, -177]})

    assert index.aggregate({"lat": 0, "lon": 180}, "lon", "mean", k=2) == pytest.approx(-179)
    assert index.aggregate({"lat": 0, "lon": 180}, "lon", "std", radius="500km") == pytest.approx(2)


@pytest.mark.parametrize("space", [space for space in SPACES if space != "5-D"])
@given(**CASES, k=st.sampled_from([None, None, 2, 4, 20]), radius=RADII, is_stored=st.booleans())
def test_shapes_match_brute_force(space, k, radius, is_stored, **case):
    scene, queries = scene_of(space, **case)
    near, queries = {"k": k, "radius": radius * scene.unit}, None if is_stored else queries

    shape = scene.world.index.local_shape(None if is_stored else scene.table(queries), **near, **scene.options)

    points, expected = scene.neighbourhoods(queries, **near)
    assert shape.counts.tolist() == [len(rows) for rows, _ in expected]
    for query, (rows, _), values, normal in zip(points, expected, shape.eigenvalues, shape.normals, strict=True):
        if len(rows) < len(query):
            assert np.isnan([*values, *normal]).all()
            continue
        offsets = brute.offsets(scene.passing.points[rows], query, **scene.metric)[:, :: -1 if space == "sky" else 1]
        covariance, tolerance = np.cov(offsets.T, bias=True), 1e-13 * scene.unit**2
        np.testing.assert_allclose(values, np.linalg.eigvalsh(covariance)[::-1], atol=tolerance)
        np.testing.assert_allclose(covariance @ normal, values[-1] * normal, atol=tolerance)
        assert normal @ normal == pytest.approx(1) and normal[-1] >= 0


PROFILES = {
    "gaussian": lambda ratio: np.exp(-(ratio**2) / 2),
    "exponential": lambda ratio: np.exp(-ratio),
    "tophat": lambda ratio: 1.0 * (ratio < 1),
    "epanechnikov": lambda ratio: (1 - ratio**2) * (ratio < 1),
    "linear": lambda ratio: (1 - ratio) * (ratio < 1),
    "cosine": lambda ratio: np.cos(np.pi / 2 * ratio) * (ratio < 1),
}


@pytest.mark.parametrize("space", ["3-D", "periodic", "earth"])
@given(
    **CASES,
    kernel=st.sampled_from(list(PROFILES)),
    bandwidth=st.sampled_from([0.02, 0.25, 2.0]),
    rtol=st.sampled_from([0, 1e-6, 0.1]),
    weights=st.sampled_from([None, "v"]),
    is_stored=st.booleans(),
)
def test_densities_are_within_rtol_of_brute_force(space, kernel, bandwidth, rtol, weights, is_stored, **case):
    from sklearn.neighbors._kd_tree import kernel_norm

    (scene, queries), dim = scene_of(space, **case), SPACES[space][0]
    bandwidth *= scene.unit

    found = scene.world.index.density(
        None if is_stored else scene.table(queries),
        bandwidth,
        kernel=kernel,
        weights=weights,
        rtol=rtol,
        **scene.options,
    )

    masses = np.nan_to_num(scene.values[scene.passing.ids]) if weights else np.ones(len(scene.passing.ids))
    sums = [
        PROFILES[kernel](own / bandwidth) @ masses[rows]
        for rows, own in scene.neighbourhoods(None if is_stored else queries)[1]
    ]
    expected = np.array(sums) / (masses.sum() or 1) * kernel_norm(bandwidth, dim, kernel)
    assert (found <= expected * (1 + 1e-9)).all() and (found >= expected * (1 - rtol - 1e-9) - 1e-290).all()


@in_every_space
@given(
    **CASES,
    edges=st.sampled_from(
        [[0, 0.25, 0.5], [-1, 0, 1e-9, 0.3, INF], [0.1, 5], np.linspace(0, 1, 41), np.geomspace(1e-3, 0.7, 9)]
    ),
    weights=st.sampled_from([None, "v"]),
    has_other=st.booleans(),
)
def test_pair_counts_match_brute_force(space, edges, weights, has_other, **case):
    scene, _ = scene_of(space, **case)
    other = scene_of(space, **case | {"seed": case["seed"] + 1, "count": 300})[0] if has_other else scene
    edges, others = (
        np.multiply(edges, scene.unit),
        {"other": other.world.index, "other_where": case["where"]} if has_other else {},
    )

    found = scene.world.index.count_pairs(edges, weights=weights, **others, **scene.options)

    left, right, lengths = brute.pairs(
        scene.passing.points, edges[-1], other.passing.points if has_other else None, **scene.metric
    )
    products = np.nan_to_num(scene.values[scene.passing.ids[left]] * other.values[other.passing.ids[right]])
    expected = np.bincount(edges.searchsorted(lengths), products if weights else None, len(edges))[1:]
    np.testing.assert_allclose(found, expected, rtol=1e-12)
    assert found.dtype == (float if weights else np.int64)


@in_every_space
@given(**CASES, radius=st.sampled_from([0, 0.04, 0.08, 0.15, 0.25, 3.0]), min_points=st.sampled_from([1, 2, 4, 9, 60]))
def test_clusters_match_brute_force(space, radius, min_points, **case):
    scene, _ = scene_of(space, **case)

    labels = scene.world.index.cluster(radius * scene.unit, min_points, **scene.options)

    expected = np.full(len(scene.world.ids), -1)
    expected[np.isin(scene.world.ids, scene.passing.ids)] = brute.cluster(
        scene.passing.points, radius * scene.unit, min_points, **scene.metric
    )
    np.testing.assert_array_equal(labels, expected)


@in_every_space
@given(**CASES, radius=RADII)
def test_thinning_matches_brute_force(space, radius, **case):
    scene, _ = scene_of(space, **case)

    kept = scene.world.index.thin(radius * scene.unit, **scene.options)

    np.testing.assert_array_equal(
        kept, scene.passing.ids[brute.thin(scene.passing.points, radius * scene.unit, **scene.metric)], strict=True
    )


@pytest.mark.parametrize("near", [{"k": 5}, {"radius": 0.1}])
def test_many_small_rounds_give_the_same_answers(monkeypatch, near):
    scene, queries = scene_of("3-D", 0, 3000, "smooth", True, "group > 0")
    index, options = scene.world.index, near | scene.options

    def answers():
        means = [index.aggregate(points, "v", "mean", **options) for points in (None, queries)]
        return [*map(filled, means), index.local_shape(**options).eigenvalues]

    expected = answers()
    for name, size in {"ROUND_QUERIES": 4, "ROUND_NEIGHBOURS": 20, "CACHED_NEIGHBOURS": 500}.items():
        monkeypatch.setattr(neighbourhoods, name, size)
    for found, own in zip(answers(), expected, strict=True):
        np.testing.assert_array_equal(found, own)
