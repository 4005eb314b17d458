"""One point a call: probes answer as brute force does, and as the general path does."""

from concurrent.futures import ThreadPoolExecutor

import brute
import numpy as np
import pandas as pd
import pytest
from worlds import INF, assert_matches, assert_neighbors, grow, scatter

import kdstore
from kdstore import reading
from kdstore.filter import selection
from kdstore.query import calls, prepared
from kdstore.tree.search import probes
from kdstore.tree.search.probes import PROBE_HITS

PERIODS = [None, [1.0, INF]]


def outcome(call):
    try:
        found = call()
    except kdstore.KDStoreError as error:
        return type(error), str(error)
    arrays = [getattr(found, name, None) for name in ("offsets", "ids", "distances")]
    if isinstance(found, np.generic | np.ndarray):
        arrays = [found]
    return type(found), [None if own is None else (own.dtype, own.shape, own.tobytes()) for own in arrays]


def assert_as_general(monkeypatch, method, *arguments, **options):
    found = outcome(lambda: method(*arguments, **options))
    with monkeypatch.context() as patch:
        patch.setattr(calls, "is_plain", lambda *_: False)
        patch.setattr(reading, "plain_points", lambda *_: None)
        assert found == outcome(lambda: method(*arguments, **options)), (method, arguments, options)


def forbid_general(monkeypatch):
    monkeypatch.setattr(probes, "PATIENCE", INF)
    monkeypatch.setattr(calls, "RangeRequest", None)
    monkeypatch.setattr(calls, "nearest_request", None)


def globe(rng):
    points = rng.uniform([-90, -180], [90, 180], (3000, 2))
    return grow(rng, points, table=lambda rows: {"lat": points[rows, 0], "lon": points[rows, 1]})


@pytest.mark.parametrize("period", PERIODS)
def test_one_point_matches_brute_force(monkeypatch, rng, period):
    world = grow(rng, scatter(rng, 3000, 2), period=period)
    forbid_general(monkeypatch)
    for query, radius in zip(scatter(rng, 40, 2), rng.uniform(0, 0.6, 40), strict=True):
        found = world.index.within(query, radius, sort=True)
        assert_matches(found, world, query, radius, period=period)
        assert world.index.count_within(query.tolist(), radius) == len(found)
        assert_neighbors([own[None] for own in world.index.nearest(query)], world, query, 1, period=period)
        expected = brute.in_box(world.points, query, query + radius, ids=world.ids, period=period)
        assert world.index.in_box(query, query + radius, sort=True).ids.tolist() == expected.tolist()
        assert world.index.count_in_box(query, query + radius) == len(expected)
    assert len(world.index._view.probes) == 5  # however many radii there were


def test_one_point_on_earth_matches_brute_force(monkeypatch, rng):
    world, sphere = globe(rng), brute.EARTH_RADIUS
    forbid_general(monkeypatch)
    for lat, lon in rng.uniform([-90, -360], [90, 720], (20, 2)).tolist():
        for query in ({"lat": lat, "lon": lon}, {"longitude": lon, "latitude": lat}):
            assert_matches(world.index.within(query, 2e6, sort=True), world, [lat, lon], 2e6, sphere=sphere)
            assert_neighbors([own[None] for own in world.index.nearest(query)], world, [lat, lon], 1, sphere=sphere)


@pytest.mark.parametrize("period", PERIODS)
def test_odd_arguments_fare_as_on_the_general_path(monkeypatch, rng, period):
    index = grow(rng, scatter(rng, 2 * PROBE_HITS, 2), period=period).index
    points = [[value, 0.5] for value in (0, -0.0, 1, -1e-20, -7.25, 1e150, 1e151, np.nan, INF, True, 2**53 + 1)]
    points += [[-INF, 0.5], [0.5, -INF], [np.float32(0.1), np.uint8(1)], np.array([1, 0]), np.array([2**53 + 1, 0])]
    for point in [*points, [0.5], np.float32([0.1, 0.2]), {"y": 0.25, "x": 0.5}, {"a": 0.25, "b": 0.5}]:
        assert_as_general(monkeypatch, index.nearest, point)
        for radius in (0, -0.0, 0.1, INF, -1, np.nan, True, "0.1", "1km", np.float32(0.1), np.int8(1), 10**400):
            assert_as_general(monkeypatch, index.within, point, radius)
            assert_as_general(monkeypatch, index.count_within, point, radius)
        for other in (
            [0.75, 0.6],
            [1.0, 0.6],
            [3.0, 3.0],
            [INF, INF],
            [-INF, 0.6],
            [-0.25, INF],
            [0.25, 0.25],
            [1e301, 1],
        ):
            assert_as_general(monkeypatch, index.in_box, point, other)
            assert_as_general(monkeypatch, index.count_in_box, point, other)
    for options in ({"p": 0.5}, {"p": True}, {"p": None}, {"sort": 1}, {"sort": "no"}, {"workers": 0}):
        assert_as_general(monkeypatch, index.within, [0.5, 0.5], 0.1, **options)


def test_odd_points_on_earth_fare_as_on_the_general_path(monkeypatch, rng):
    index = globe(rng).index
    points = [{"lat": lat, "lon": lon} for lat, lon in [(90, 0), (91, 0), (0, -999), (np.nan, 0), (1e-200, 0)]]
    for point in [*points, [1.0, 2.0], {"lat_rad": 0.5, "lon_rad": 0.25}, {"ra": 1.0, "dec": 2.0}, {1: 1.0, 2: 2.0}]:
        assert_as_general(monkeypatch, index.nearest, point)
        assert_as_general(monkeypatch, index.within, point, 1e6)
        assert_as_general(monkeypatch, index.within, point, 1e6, p=1)


def test_threads_get_their_own_answers(rng):
    world, queries = grow(rng, scatter(rng, 3000, 2)), scatter(rng, 400, 2)
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda query: world.index.within(query, abs(query[0]) / 4, sort=True), queries))
    for query, found in zip(queries, answers, strict=True):
        assert_matches(found, world, query, abs(query[0]) / 4)


def test_a_probe_refuses_a_damaged_page(monkeypatch, path, rng):
    points = rng.random((20_000, 2))
    kdstore.build(path, points).close()
    stored = bytearray(path.read_bytes())
    stored[stored.index(points[7, 0].tobytes())] ^= 1
    path.write_bytes(stored)
    forbid_general(monkeypatch)
    with kdstore.open(path) as index:
        for call in (index.within, index.count_within) * 2:
            with pytest.raises(kdstore.CorruptIndexError):
                call(points[7], 0.001)


def test_the_whole_globe_holds_every_live_point(rng):
    world = globe(rng)
    low, high = {"lat": -90, "lon": -180}, {"lat": 90, "lon": 180}
    assert world.index.count_in_box(low, high) == len(world.ids)
    assert world.index.in_box(low, high, sort=True).ids.tolist() == world.ids.tolist()


@pytest.mark.parametrize("first", [0, 1000])
def test_large_boxes_on_earth_are_counted_rightly(rng, first):
    world = globe(rng).only(np.arange(3000) >= first)
    low, high = np.array([[-90, -180], [-60, 20], [-80, -100]]), np.array([[80, 180], [70, -30], [5, 100]])
    corners = ({"lat": side[:, 0], "lon": side[:, 1]} for side in (low, high))
    expected = [len(brute.in_box(world.points, *box, period=[INF, 360])) for box in zip(low, high, strict=True)]
    assert world.index.count_in_box(*corners, where=f"id >= {first}" if first else None).tolist() == expected


def test_recent_filters_are_kept_within_a_bound(monkeypatch, rng):
    world, query = grow(rng, scatter(rng, 3000, 2)), scatter(rng, 1, 2)

    def use(limit):
        found = world.index.nearest(query, where=f"id < {limit}")
        assert_neighbors(found, world.only(np.arange(3000) < limit), query, 1)
        return world.index._view.cache["where"]

    first = use(10)[0]
    use(20)
    assert use(10)[0] is first
    assert max(len(use(limit)) for limit in range(30, 60)) == selection.KEPT_FILTERS + 1
    monkeypatch.setattr(selection, "KEPT_BYTES", 2 * use(60)[0].nbytes)
    assert len(use(99)) == 3


@pytest.mark.parametrize("limit", [0, 40, 30_000])
def test_a_repeated_filter_gets_probes_of_its_own(monkeypatch, rng, limit):
    world, where = grow(rng, scatter(rng, 60_000, 2)), f"id < {limit}"
    passing = world.only(np.arange(60_000) < limit)
    for turn, query in enumerate(scatter(rng, 12, 2)):
        if turn == 8 and limit:
            forbid_general(monkeypatch)
        assert_neighbors([own[None] for own in world.index.nearest(query, 3, where=where)], passing, query, 3)
        assert_matches(world.index.within(query, 0.1, sort=True, where=where), passing, query, 0.1)
        expected = brute.in_box(passing.points, query, query + 0.1, ids=passing.ids)
        assert world.index.in_box(query, query + 0.1, sort=True, where=where).ids.tolist() == expected.tolist()
        assert_neighbors([own[None] for own in world.index.nearest(query, 3)], world, query, 3)


def test_the_sky_matches_brute_force(monkeypatch, rng):
    points, sphere = rng.uniform([-90, 0], [90, 360], (3000, 2)), np.degrees(1)
    index = kdstore.build(None, {"ra": points[:, 1], "dec": points[:, 0]})
    queries = rng.uniform([-90, -360], [90, 720], (20, 2))
    vectors, asked = (
        np.column_stack([np.cos(up) * np.cos(around), np.cos(up) * np.sin(around), np.sin(up)])
        for up, around in (np.radians(points).T, np.radians(queries).T)
    )
    angles = np.arccos(asked @ vectors.T) * sphere
    forbid_general(monkeypatch)
    for (dec, ra), own in zip(queries.tolist(), angles, strict=True):
        assert index.nearest({"dec": dec, "ra": ra}, 3).ids.tolist() == own.argsort()[:3].tolist()
        assert sorted(index.within({"ra": ra, "dec": dec}, "600arcmin").ids) == np.flatnonzero(own <= 10).tolist()
    counts = index.count_within({"dec": queries[:, 0], "ra": queries[:, 1]}, 10)
    assert counts.tolist() == (angles <= 10).sum(axis=1).tolist()


@pytest.mark.parametrize("period", PERIODS)
def test_a_scaled_index_fares_as_on_the_general_path(monkeypatch, rng, period):
    index = kdstore.build(None, scatter(rng, 3000, 2), period=period, scale=[3, 0.5])
    for queries in [*scatter(rng, 5, 2), scatter(rng, 30, 2), np.array([1e150, 0]), np.array([[1e150, 0]] * 2)]:
        assert_as_general(monkeypatch, index.nearest, queries, 3)
        assert_as_general(monkeypatch, index.within, queries, 0.2, sort=True)
        assert_as_general(monkeypatch, index.in_box, queries, queries + 0.1, sort=True)


def test_written_distances_numpy_scalars_and_open_sides_need_no_request(monkeypatch, rng):
    world, flat, place = globe(rng), grow(rng, scatter(rng, 3000, 2)), {"lat": np.float32(8.5), "lon": np.int16(3)}
    limited = world.index.nearest(place, 50, max_distance="500km")
    forbid_general(monkeypatch)
    for radius in ("2000km", np.float32(2e6), np.int64(2e6)):
        assert_matches(world.index.within(place, radius, sort=True), world, [8.5, 3], 2e6, sphere=brute.EARTH_RADIUS)
    found = prepared.answer_nearest(world.index._view, place, np.int64(50), 2, "500km", None)
    assert found.ids.tolist() == limited.ids.tolist()
    low, high = np.array([-INF, 0.25]), np.array([0.5, INF])
    assert flat.index.count_in_box(low, high) == len(brute.in_box(flat.points, low, high, ids=flat.ids))


@pytest.mark.parametrize("count", [1, 8, 9, 137, probes.PROBE_QUERIES])
@pytest.mark.parametrize("period", PERIODS)
def test_a_small_batch_matches_brute_force(monkeypatch, rng, period, count):
    world, queries = grow(rng, scatter(rng, 3000, 2), period=period), scatter(rng, count, 2)
    forbid_general(monkeypatch)
    table = {"y": queries[:, 1], "other": np.arange(count), "x": queries[:, 0]}
    for given in (queries, table, pd.DataFrame(table), pd.DataFrame(table).to_records()):
        found = world.index.within(given, 0.03, sort=True)
        assert_matches(found, world, queries, 0.03, period=period)
        assert world.index.count_within(given, 0.03).tolist() == found.counts.tolist()
        assert_neighbors(world.index.nearest(given, 3), world, queries, 3, period=period)
    boxes = [brute.in_box(world.points, low, low + 0.05, ids=world.ids, period=period) for low in queries]
    assert world.index.in_box(table, queries + 0.05, sort=True).ids.tolist() == np.concatenate(boxes).tolist()
    assert world.index.count_in_box(queries, queries + 0.05).tolist() == list(map(len, boxes))


@pytest.mark.parametrize("patience", [0, INF])
def test_odd_batches_fare_as_on_the_general_path(monkeypatch, rng, patience):
    monkeypatch.setattr(probes, "PATIENCE", patience)
    index, (lat, lon) = globe(rng).index, rng.uniform(-1, 1, (2, 20))
    frame = pd.DataFrame({"lat": lat, "lon": lon}, index=np.arange(20)[::-1])
    odd = [lat[:3], lat[:, None], lat * 1000, lat * np.nan, lat > 0, lat.astype(">f4"), np.ma.masked_less(lat, 0)]
    tables = [{"lat": column, "lon": lon} for column in odd]
    tables += [{"lat_rad": lat, "lon_rad": lon}, {"lat": lat[:0], "lon": lon[:0]}, {"lat": lat}, {}]
    tables += [frame, frame[["lat", "lon", "lat"]], frame.astype("Float64"), frame.to_numpy()]
    for table in tables:
        assert_as_general(monkeypatch, index.nearest, table)
        assert_as_general(monkeypatch, index.nearest, table, coords={"lat": "lon", "lon": "lat"})
        for radius in (1e6, INF, pd.Series(np.arange(20) * 1e5)):
            assert_as_general(monkeypatch, index.within, table, radius, sort=True)
    flat, corners = kdstore.build(None, scatter(rng, 3000, 2)), frame.set_axis(["x", "y"], axis=1)
    for high in (corners + 0.5, (corners + 0.5).sort_index(), corners[:3], corners - 1):
        assert_as_general(monkeypatch, flat.count_in_box, corners, high)
