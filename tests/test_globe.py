import brute
import numpy as np
import pytest
from worlds import INF, assert_matches, assert_neighbors, assert_pairs, grow, hits, joined

import kdstore

RADII = {"earth": brute.EARTH_RADIUS, "sky": brute.SKY_RADIUS}
NAMES = {"earth": ("lat", "lon"), "sky": ("dec", "ra")}
PLACES = ["everywhere", "north pole", "south pole", "date line"]


def named(degrees, space="earth"):
    return dict(zip(NAMES[space], np.asarray(degrees, float).T, strict=True))


def spread(rng, count, place):
    """Return (latitude, longitude) rows, with longitudes written in several turns."""
    latitudes, longitudes = np.degrees(np.arcsin(rng.uniform(-1, 1, count))), rng.uniform(-180, 180, count)
    if place.endswith("pole"):
        latitudes = (90 - np.abs(latitudes) / 50) * (1 if place == "north pole" else -1)
    if place == "date line":
        latitudes, longitudes = latitudes / 100, 180 + longitudes / 100
    return np.column_stack([latitudes, longitudes % 360 + 360 * rng.integers(-1, 2, count)])


def globe(rng, points, space="earth", **options):
    return grow(rng, points, table=lambda rows: named(points[rows], space), **options)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("space", ["earth", "sky"])
def test_every_search_follows_great_circles(rng, space, place):
    world, sphere = globe(rng, spread(rng, 900, place), space), RADII[space]
    queries = np.vstack([spread(rng, 30, place), spread(rng, 10, "everywhere"), [[90, 0], [-90, 7], [0, 180]]])
    index, asked, radius = world.index, named(queries, space), sphere * (0.3 if place == "everywhere" else 0.004)

    for k in (1, 5, 900):
        assert_neighbors(index.nearest(asked, k), world, queries, k, sphere=sphere)
    found = joined(index.iter_nearest(asked, 5, max_distance=radius))
    assert_neighbors(found, world, queries, 5, sphere=sphere, max_distance=radius)
    assert_neighbors(index.self_nearest(5), world, world.points, 5, sphere=sphere, exclude=world.ids)
    for reach in (radius, rng.uniform(0, 3.2 * sphere, len(queries)), 3.1 * sphere, INF):
        matches = index.within(asked, reach, sort=True)
        assert_matches(matches, world, queries, reach, sphere=sphere)
        assert index.count_within(asked, reach).tolist() == matches.counts.tolist()
    expected = brute.pairs(world.points, radius, ids=world.ids, sphere=sphere)
    assert_pairs(index.pairs(radius, sort=True), expected, sphere=sphere)
    expected = brute.pairs(world.points, radius, queries, ids=world.ids, sphere=sphere)
    assert_pairs(index.pairs(radius, kdstore.build(None, asked), sort=True), expected, sphere=sphere)


@pytest.mark.parametrize("offset", [0, 1e-10, 1e-7, 1e-4, 0.1, 6])
@pytest.mark.parametrize("is_opposite", [False, True])
def test_close_and_opposite_points_are_right_to_a_micrometre_and_bound_themselves(rng, offset, is_opposite):
    centre = np.array([31.7, 12.3])
    points = (np.array([-31.7, -167.7]) if is_opposite else centre) + offset * rng.normal(size=(300, 2))
    index, query = kdstore.build(None, named(points)), named(centre)

    distances, ids = index.nearest(query, 300)
    assert np.abs(distances - brute.distances(points, centre, sphere=brute.EARTH_RADIUS)[0, ids]).max() < 1e-6
    assert np.lexsort((ids, distances)).tolist() == list(range(300))
    copies = named(np.tile(centre, (300, 1)))
    assert index.count_within(copies, distances).tolist() == distances.searchsorted(distances, "right").tolist()
    below = np.nextafter(distances, 0)
    assert index.within(copies, below).counts.tolist() == distances.searchsorted(below, "right").tolist()
    for rank in range(0, 300, 37):
        assert index.nearest(query, 300, max_distance=distances[rank]).ids[rank] == ids[rank]


def test_one_place_under_several_names_is_at_distance_zero():
    index = kdstore.build(None, named([[90, 10], [90, -133], [12, 180], [12, -180], [12, 540], [5, -10], [5, 350]]))

    found = index.within(named([[90, 77], [12, 180], [5, 710]]), 0, sort=True)
    assert hits(found) == [(0, 0, 0), (0, 1, 0), (1, 2, 0), (1, 3, 0), (1, 4, 0), (2, 5, 0), (2, 6, 0)]


def test_the_nearest_point_may_be_across_the_date_line():
    distances, ids = kdstore.build(None, named([[0, 179.9], [0, -179]])).nearest({"lat": 0, "lon": -179.9})

    assert (ids.tolist(), round(distances[0])) == ([0], 22_239)


@pytest.mark.parametrize("space", ["earth", "sky"])
def test_boxes_are_decided_on_the_stored_degrees(rng, monkeypatch, space):
    monkeypatch.setattr("kdstore.tree.search.ranges.PIECE", 500)
    lattice = np.column_stack([rng.integers(-6, 7, 3200), rng.integers(-24, 36, 3200)]) * 15.0
    world = globe(rng, np.vstack([lattice[:3000], spread(rng, 1000, "everywhere")]), space)
    low, high = lattice[3000:].reshape(2, 100, 2).copy()
    low[:, 0], high[:, 0] = np.sort([low[:, 0], high[:, 0]], axis=0)
    low[rng.random(low.shape) < 0.1], high[rng.random(low.shape) < 0.1] = -INF, INF

    boxes = zip(low, high, strict=True)
    expected = [brute.in_box(world.points, *box, ids=world.ids, period=[INF, 360]) for box in boxes]
    low, high = named(low, space), named(high, space)
    found = world.index.in_box(low, high, sort=True)
    assert found.ids.tolist() == np.concatenate(expected).tolist()
    assert found.counts.tolist() == world.index.count_in_box(low, high).tolist() == list(map(len, expected))
    assert hits(*world.index.iter_in_box(low, high)) == hits(found)
    north = world.index.count_in_box(low, high, where=f"{NAMES[space][0]} > 0")
    assert north.tolist() == [(world.points[world.ids.searchsorted(ids), 0] > 0).sum() for ids in expected]


def test_a_box_around_just_one_point_finds_it(rng):
    points = named(spread(rng, 2000, "everywhere"))

    assert kdstore.build(None, points).in_box(points, points).ids.tolist() == list(range(2000))


@pytest.mark.parametrize(
    ("space", "text", "value"),
    [
        ("earth", "25km", 25_000),
        ("earth", " 2.5E1 KM ", 25_000),
        ("earth", "300", 300),
        ("earth", "2mi", 3218.688),
        ("earth", "1nmi", 1852),
        ("earth", "1deg", 111_195.08),
        ("sky", "1arcsec", 1 / 3600),
        ("sky", "3 arcmin", 0.05),
        ("sky", "500mas", 0.5 / 3600),
        ("sky", "1rad", 57.29578),
    ],
)
def test_a_distance_may_have_a_unit(space, text, value):
    angle = np.degrees(value / RADII[space])
    index = kdstore.build(None, named([[0, 0], [0, angle * 0.9999], [0, -angle * 1.0001]], space))
    origin = named([0, 0], space)

    assert index.count_within(origin, text) == index.nearest(origin, 3, max_distance=text).found.sum() == 2
    assert index.count_within(named([[0, 0]] * 2, space), [text, 0]).tolist() == [2, 1]
    assert index.pairs(text).right.tolist() == [1]


@pytest.mark.parametrize("space", ["earth", "sky"])
def test_points_are_the_original_degrees_and_serve_as_a_query(rng, space):
    points = spread(rng, 50, "everywhere")
    index = kdstore.build(None, named(points, space))

    stored = index.get(range(50)).points
    assert np.array_equal(np.column_stack([stored[name] for name in NAMES[space]]), points)
    assert index.nearest(stored).ids[:, 0].tolist() == list(range(50))
    assert index.nearest(stored[7]).ids.tolist() == index.nearest(index.get(7).points).ids.tolist() == [7]
    assert index.nearest(index.nearest(stored).points).distances.max() == 0
    assert index.count_in_box(*index.bounds) == 50


def test_coordinates_are_matched_by_name_or_by_a_mapping():
    index = kdstore.build(None, {"Longitude": [10, 50], "Latitude": [50, 10]})

    assert index.nearest({"lng": 50, "lat": 10})["lat"].tolist() == [10]
    assert index.nearest({"a": 10, "b": 50}, coords={"lat": "b", "lon": "a"}).ids.tolist() == [0]


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda index: index.nearest([1.0, 2.0]), "bare array"),
        (lambda index: index.in_box([0, 0], [1, 1]), "bare array"),
        (lambda index: index.nearest(named([[0, 0], [90.5, 0]])), "row 1 .* -90 to 90"),
        (lambda index: index.nearest(named([0, INF])), "row 0"),
        (lambda index: index.nearest(named([0, 0]), p=1), "p must be 2"),
        (lambda index: index.pairs("3 parsecs"), "units .*km"),
        (lambda index: index.within(named([0, 0]), "-1km"), "from 0 up"),
        (lambda index: index.in_box(named([5, 0]), named([4, 1])), "low can't be above high"),
        (lambda index: index.in_box(named([5, 0]), named([91, 1])), "-90 to 90"),
        (lambda index: index.in_box(named([5, np.nan]), named([6, 1])), "NaN"),
        (lambda index: index.pairs(1, kdstore.build(None, {"ra": [0], "dec": [0]})), "same space"),
    ],
)
def test_what_would_be_a_guess_or_off_the_globe_is_refused(ask, message):
    with pytest.raises(kdstore.InputError, match=message):
        ask(kdstore.build(None, named([[1, 2]])))


@pytest.mark.parametrize("spread", [1e-5, 0.5, 12.0])
def test_regional_data_are_found_from_the_far_side(rng, spread):
    points = rng.uniform(-spread, spread, (6000, 2))[rng.integers(6000, size=6000)] + [48, 11]
    world = grow(rng, points, table=lambda rows: {"lat": points[rows, 0], "lon": points[rows, 1]})
    queries = rng.normal(0, 1, (60, 2)) * np.repeat([spread, 5, 12], 20)[:, None] + [-48, -169]
    given, metric = {"lat": queries[:, 0], "lon": queries[:, 1]}, {"sphere": brute.EARTH_RADIUS}

    found = world.index.nearest(given, 7)

    assert_neighbors(found, world, queries, 7, **metric)
    radii = found.distances[:, -1]
    matches = world.index.within(given, radii, sort=True)
    assert matches.ids[matches.offsets[:-1, None] + np.arange(7)].tolist() == found.ids.tolist()
