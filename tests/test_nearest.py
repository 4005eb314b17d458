import itertools
import multiprocessing
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import brute
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from worlds import (
    INF,
    METRICS,
    SEEDS,
    SIZES,
    TEXTURES,
    World,
    assert_matches,
    assert_neighbors,
    assert_pairs,
    grid,
    grow,
    joined,
    scatter,
)

import kdstore
from kdstore import MISSING


@pytest.mark.parametrize(("dim", "p", "period"), METRICS)
@settings(max_examples=15)
@given(SEEDS, SIZES, TEXTURES, st.booleans(), st.integers(2, 8), st.sampled_from([INF, INF, 0, 0.25, 1]))
def test_nearest_matches_brute_force(dim, p, period, seed, count, texture, churn, k, reach):
    rng = np.random.default_rng(seed)
    points = scatter(rng, count + 20, dim, texture, p)
    world, queries = grow(rng, points[:count], churn=churn, period=period), points[-40:]

    found = world.index.nearest(queries, k, p=p, max_distance=reach)
    assert_neighbors(found, world, queries, k, p=p, period=period, max_distance=reach)


@pytest.mark.parametrize(("dim", "p", "period"), [(2, 2, None), (2, 3.5, [1.0, INF]), (12, 2, None)])
@settings(max_examples=15)
@given(SEEDS, SIZES, TEXTURES, st.booleans(), st.integers(2, 8), st.sampled_from([INF, 0, 0.25]))
def test_self_nearest_leaves_out_only_the_point_itself(dim, p, period, seed, count, texture, churn, k, reach):
    rng = np.random.default_rng(seed)
    world = grow(rng, scatter(rng, count, dim, texture, p), churn=churn, period=period)

    found = world.index.self_nearest(k, p=p, max_distance=reach)
    assert found.query_ids.tolist() == world.ids.tolist()
    assert_neighbors(found, world, world.points, k, p=p, period=period, max_distance=reach, exclude=world.ids)


@pytest.mark.parametrize("texture", ["smooth", "lattice"])
@pytest.mark.parametrize("k", [1, 2, 8, 9, 16, 17, 32, 33, 100, 2000, 5000])
def test_every_k_is_exact_even_past_the_number_of_points(rng, k, texture):
    world, queries = grow(rng, scatter(rng, 4000, 2, texture)), scatter(rng, 40, 2, texture)

    assert world.index.info()["segments"] > 1
    assert world.index.info()["deleted"] > 0
    assert_neighbors(world.index.nearest(queries, k), world, queries, k)
    assert_neighbors(world.index.nearest(queries, k, max_distance=0.25), world, queries, k, max_distance=0.25)


@pytest.mark.parametrize("k", [1, 40, 700])
def test_self_nearest_takes_any_k_and_streams_the_same(rng, k):
    world = grow(rng, scatter(rng, 700, 2, "repeats"))

    assert_neighbors(world.index.self_nearest(k), world, world.points, k, exclude=world.ids)
    streamed = joined(world.index.iter_self_nearest(k))
    assert streamed[2].tolist() == world.ids.tolist()
    assert_neighbors(streamed, world, world.points, k, exclude=world.ids)


@pytest.mark.parametrize("texture", ["smooth", "lattice"])
@pytest.mark.parametrize(("dim", "k"), [(10, 1), (16, 5), (64, 5), (24, 50)])
def test_batches_that_prune_badly_stay_exact(rng, dim, k, texture):
    world, queries = grow(rng, scatter(rng, 9000, dim, texture)), scatter(rng, 40, dim, texture)

    assert_neighbors(world.index.nearest(queries, k), world, queries, k)


def test_self_nearest_stays_exact_where_it_prunes_badly(rng):
    world = grow(rng, scatter(rng, 5000, 20, "lattice"))

    distances, ids = world.index.self_nearest(3)
    assert_neighbors((distances[::50], ids[::50]), world, world.points[::50], 3, exclude=world.ids[::50])


@pytest.mark.parametrize("memory", ["1GB", "300kB"])
def test_large_batches_over_many_buckets_are_exact_on_any_threads(path, rng, memory):
    points, queries = rng.integers(60, size=(70_000, 3)) / 4, rng.integers(60, size=(5000, 3)) / 4
    world = World(kdstore.build(path, points, memory=memory), points, np.arange(len(points)))

    distances, ids = world.index.nearest(queries, 5, workers=2)
    assert np.array_equal(world.index.nearest(queries, 5, workers=1).ids, ids)
    assert_neighbors((distances[::200], ids[::200]), world, queries[::200], 5)
    distances, ids = world.index.self_nearest(5, workers=2)
    assert_neighbors((distances[::3000], ids[::3000]), world, points[::3000], 5, exclude=world.ids[::3000])


def test_self_nearest_comes_in_pieces_that_cover_every_point(rng):
    index = grow(rng, scatter(rng, 30_000, 2)).index

    pieces, whole = list(index.iter_self_nearest(150)), index.self_nearest(150)
    assert len(pieces) > index.info()["segments"]
    assert all(map(np.array_equal, joined(pieces), (*whole, whole.query_ids), strict=True))


def test_iter_nearest_reads_chunks_lazily_and_bounds_its_pieces(rng, monkeypatch):
    monkeypatch.setattr("kdstore.query.nearest.PIECE", 50)
    world, queries = grow(rng, scatter(rng, 500, 2)), scatter(rng, 90, 2)
    chunks = iter([queries[:35], queries[:0], queries[35:]])

    pieces = list(world.index.iter_nearest(chunks, 4))
    assert max(piece.ids.size for piece in pieces) <= 50
    assert joined(pieces)[2].tolist() == list(range(90))
    assert_neighbors(joined(pieces), world, queries, 4)
    assert next(world.index.iter_nearest(itertools.repeat(queries), 4)).query_ids[0] == 0


def test_float32_storage_answers_float64_queries_exactly(rng):
    points = scatter(rng, 2000, 3).astype(np.float32)
    world, queries = grow(rng, points, dtype="float32"), scatter(rng, 50, 3)

    assert_neighbors(world.index.nearest(queries, 5), world, queries, 5)
    assert_neighbors(world.index.self_nearest(5), world, world.points, 5, exclude=world.ids)


@pytest.mark.parametrize(("dim", "p", "k"), [(2, 2, 1), (2, 1, 5), (2, 3.5, 5), (5, 2, 5), (16, 2, 5), (2, 2, 60)])
@pytest.mark.parametrize("eps", [0.3, 5, INF])
def test_eps_bounds_every_distance_and_loses_no_neighbour(rng, dim, p, k, eps):
    points, queries = scatter(rng, 3000, dim), scatter(rng, 50, dim)
    index, table = kdstore.build(None, points), brute.distances(points, queries, p)
    best = np.sort(table)[:, :k]

    distances, ids = index.nearest(queries, k, p=p, eps=eps, max_distance=best.max() * 1.001)
    assert (distances <= best * (1 + eps) * (1 + 1e-12)).all()
    np.testing.assert_allclose(distances, np.take_along_axis(table, ids, 1), rtol=1e-12)
    assert all(len(set(row)) == k for row in ids.tolist())


@pytest.mark.parametrize(("dim", "p", "period"), METRICS)
def test_a_returned_distance_is_an_inclusive_bound(rng, dim, p, period):
    points = np.vstack([scatter(rng, 300, dim), rng.integers(8, size=(300, dim)) / 10])
    index, queries = kdstore.build(None, points, period=period), points[270:330] + 0.1

    distances, ids = index.nearest(queries, 6, p=p)
    matches = index.within(queries, distances[:, -1], p=p, sort=True)
    firsts = matches.offsets[:-1, None] + np.arange(6)
    assert np.array_equal(matches.ids[firsts], ids)
    assert np.array_equal(matches.distances[firsts], distances)
    for query, row, expected in zip(queries, distances, ids, strict=True):
        assert index.nearest(query, 6, p=p, max_distance=row[-1]).ids.tolist() == expected.tolist()
        if row[-1]:
            below = np.nextafter(row[-1], 0)
            assert index.nearest(query, 6, p=p, max_distance=below).found.sum() == (row <= below).sum()
            assert index.count_within(query, below, p=p) == (row <= below).sum()


@pytest.mark.parametrize(
    "point",
    [
        [0.25, 1],
        (1, 0),
        [True, False],
        [-0.0, 1e100],
        [1e-200, 0],
        [np.float32(0.1), np.int8(1)],
        np.array([0.1, 0.7], np.float32),
        np.array([0.1, 0.7], ">f8"),
        np.array([1, 0], np.uint8),
        np.ma.array([0.1, 0.7]),
    ],
    ids=repr,
)
def test_one_point_gets_the_same_answer_as_a_batch(rng, point):
    index = grow(rng, scatter(rng, 500, 2, "lattice")).index

    for options in [{"k": 3}, {"k": 3, "max_distance": 0.2}, {"k": 3, "eps": 0.0, "workers": 2}] * 2:
        one, batch = index.nearest(point, **options), index.nearest(np.array([point], float), **options)
        np.testing.assert_array_equal(one.ids, batch.ids[0], strict=True)
        np.testing.assert_array_equal(one.distances, batch.distances[0], strict=True)


def test_one_point_answers_are_their_own_and_follow_changes():
    index = kdstore.build(None, grid(3))
    first = index.nearest([0, 0])
    assert [index.nearest([2, 2], max_distance=n).ids[0] for n in range(200)] == [8] * 200
    assert index.nearest([2, 2]).ids.tolist() == [8]

    index.delete([0])
    assert (first.ids.tolist(), index.nearest([0, 0]).ids.tolist()) == ([0], [1])


def test_many_threads_share_one_index(rng):
    world, queries = grow(rng, scatter(rng, 3000, 2)), scatter(rng, 100, 2)
    everyone = world.index.nearest(queries, 3).ids

    def ask(turn):
        assert np.array_equal([world.index.nearest(query, 3).ids for query in queries], everyone)
        floor = turn % 3 * 900
        found = world.index.nearest(queries, 3, where=f"id >= {floor}")
        assert_neighbors(found, world.only(np.arange(3000) >= floor), queries, 3)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(ask, range(16)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_the_same_answers(path, rng):
    index, queries = kdstore.build(path, scatter(rng, 20_000, 2)), scatter(rng, 20_000, 2)
    expected = index.nearest(queries, 4, where="x > 0.1", workers=2).ids

    def child():
        assert np.array_equal(index.nearest(queries, 4, where="x>0.1", workers=2).ids, expected)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_duplicates_give_the_lowest_ids():
    index = kdstore.build(None, np.column_stack([np.arange(200_000) % 2, np.zeros(200_000)]))

    distances, ids = index.nearest([0.25, 0], k=3)
    assert (distances.tolist(), ids.tolist()) == ([0.25] * 3, [0, 2, 4])
    assert index.self_nearest(2).ids[[0, 1, 2, -1]].tolist() == [[2, 4], [3, 5], [0, 4], [1, 3]]


@pytest.mark.parametrize("step", [1, -1])
def test_ordered_input_is_searched_rightly(step):
    assert kdstore.build(None, grid(500)[::step]).nearest([10.2, 20.1]).points.tolist() == [[10, 20]]


@pytest.mark.parametrize("first", [100, 45, 1])
def test_ties_go_to_the_lower_id_whatever_the_history(first):
    index = kdstore.build(None, grid(10)[:first])
    index.append(grid(10)[first:])

    assert index.nearest([4.5, 4.5], k=2).ids.tolist() == [44, 45]


def test_neighbours_past_the_last_point_are_missing():
    found = kdstore.build(None, [[3, 4], [6, 8]]).nearest([0, 0], k=3)

    assert (found.distances.tolist(), found.ids.tolist()) == ([5, 10, INF], [0, 1, MISSING])
    assert found.found.tolist() == [True, True, False]


def test_an_empty_index_finds_nothing_until_it_grows(path):
    kdstore.build(path, np.empty((0, 3))).close()
    with kdstore.open(path, "r+") as index:
        assert index.nearest([0, 0, 0], 2).ids.tolist() == [MISSING] * 2
        index.append([1, 2, 3])
        assert index.nearest([0, 0, 0], 2).ids.tolist() == [0, MISSING]


def test_tiny_scales_are_exact_and_huge_ones_refused():
    line = np.column_stack([5.0 - np.arange(5), np.zeros(5)])
    index = kdstore.build(None, line * 1e-200)

    distances, ids = index.nearest([0, 0], k=2)
    assert (distances.tolist(), ids.tolist()) == ([1e-200, 2e-200], [4, 3])
    assert index.within([0, 0], 2e-200, sort=True).ids.tolist() == [4, 3]
    assert kdstore.build(None, line - line[4]).nearest([1e-200, 0], k=2).distances.tolist() == [1e-200, 1]
    assert kdstore.build(None, line * 1e149).nearest([-1e150, 0], k=2).ids.tolist() == [4, 3]
    with pytest.raises(kdstore.InputError, match="row 0"):
        kdstore.build(None, line * 1e200)


def test_a_large_p_does_not_overflow():
    distances, ids = kdstore.build(None, [[3000, 0], [2000, 2000], [1000, 0]]).nearest([0, 0], k=3, p=200)

    assert ids.tolist() == [2, 1, 0]
    assert distances == pytest.approx([1000, 2000 * 2 ** (1 / 200), 3000], rel=1e-12)


def test_map_coordinates_keep_their_centimetres():
    index = kdstore.build(None, np.column_stack([np.full(100, 5e5), 5e6 + 0.01 * np.arange(100)]))

    assert index.nearest([5e5, 5e6 + 0.372]).ids.tolist() == [37]


@pytest.mark.parametrize(
    "arrange", [np.asfortranarray, lambda a: np.repeat(a, 2, 1)[:, ::2], lambda a: a[::-1].copy()[::-1], np.copy]
)
def test_queries_of_any_layout_are_read_and_left_alone(arrange):
    queries = arrange(grid(10) + 10)
    queries.flags.writeable = False

    assert kdstore.build(None, grid(10), period=[10, INF]).nearest(queries, 2).ids[:, 0].tolist() == [
        10 * (i // 10) + 9 for i in range(100)
    ]
    assert np.array_equal(queries, grid(10) + 10)


def test_points_on_and_past_a_periodic_edge_are_wrapped():
    distances, ids = kdstore.build(None, [[-1e-20], [1], [0.5], [0.95]], period=1).nearest([0.02], k=3)

    assert ids.tolist() == [0, 1, 3]
    assert distances == pytest.approx([0.02, 0.02, 0.07], rel=1e-12)


def test_textbook_examples():
    points = [(3, 2), (7, 3), (4, 6), (5, 7), (8, 9), (11, 5), (12, 8), (13, 1), (14, 4), (14, 10)]
    distances, ids = kdstore.build(None, points).nearest((3, 2), k=3)
    assert (ids.tolist(), distances.tolist()) == ([0, 1, 2], [0, 4.123105625617661, 4.123105625617661])

    found = kdstore.build(None, [(7, 2), (4, 7), (5, 4), (2, 3), (8, 1), (9, 6)]).nearest((3, 4.5))
    assert (found.points.tolist(), found.distances.tolist()) == ([[2, 3]], [1.8027756377319946])

    found = kdstore.build(None, [(2, 3), (4, 7), (5, 4), (7, 2), (8, 1), (9, 6)]).nearest((2.2, 3.2), k=3)
    assert found.points.tolist() == [[2, 3], [5, 4], [4, 7]]
    assert found.distances.tolist() == [0.2828427124746193, 2.912043955712207, 4.2047592083257275]


def test_points_appended_one_by_one_answer_as_if_built_at_once():
    points = np.array([(3, 6), (17, 15), (13, 15), (6, 12), (9, 1), (2, 7), (10, 19)])
    index = kdstore.build(None, np.empty((0, 2)))
    for point in points:
        index.append(point)

    assert_neighbors(index.nearest(grid(20), 7), World(index, points, np.arange(7)), grid(20), 7)


@pytest.mark.parametrize("workers", [1, 2])
def test_an_interrupt_stops_a_long_query_and_its_threads(rng, workers):
    index, queries = kdstore.build(None, scatter(rng, 30_000, 64)), scatter(rng, 100_000, 64)  # many seconds of work
    expected, threads = index.nearest(queries[:9], 5).ids, threading.active_count()
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)

    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            index.nearest(queries, 5, workers=workers)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert threading.active_count() <= threads
    assert np.array_equal(index.nearest(queries[:9], 5).ids, expected)


@pytest.mark.parametrize("is_merged", [False, True])
def test_every_query_returns_ids_past_32_bits(path, rng, is_merged):
    points, queries = scatter(rng, 600, 2, "lattice"), scatter(rng, 200, 2, "lattice")
    index = kdstore.build(path, points[:560])
    snapshot = index._view.snapshot
    index._store.commit(snapshot, snapshot.state._replace(commit=1, next_id=2**32 + 5), list(snapshot.groups), [])
    ids = np.array([*range(560), *index.append(points[560:])])
    if is_merged:
        index.rebalance()
    world = World(index, points, ids)

    assert ids[-1] == 2**32 + 44
    for k in (1, 5, 100):
        assert_neighbors(index.nearest(queries, k), world, queries, k)
    assert_neighbors(index.nearest(queries, 5, where="id > 550"), World(index, points[551:], ids[551:]), queries, 5)
    assert_neighbors(index.self_nearest(5), world, points, 5, exclude=ids)
    assert_matches(index.within(queries, 0.25, sort=True), world, queries, 0.25)
    assert_pairs(index.pairs(0.25, sort=True), brute.pairs(points, 0.25, ids=ids))
    assert np.array_equal(index.get(ids).points, points)
