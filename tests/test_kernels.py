"""The compiled loops against brute force, on the inputs likeliest to defeat their shortcuts."""

import subprocess
import sys

import brute
import h5py
import numpy as np
import pytest
from worlds import INF, World, assert_matches, assert_neighbors, assert_pairs, grow

import kdstore


def awkward(rng, kind, count, dim):
    """Return points, and queries of which some are stored points and some are far away."""
    points = rng.random((count + 70, dim))
    if kind == "offset":
        points += 1e9
    elif kind in ("small", "large"):
        points *= 1e-120 if kind == "small" else 1e140
    elif kind == "outlier":  # the rest are then one point in float32
        points[rng.integers(count, size=3)] *= 1e12
    elif kind == "ties":
        points = np.round(points)
    elif kind == "copies":
        points = points[rng.integers(count // 40, size=len(points))]
    elif kind == "shell":  # distances from the centre that differ in their last bits
        points = rng.permuted(np.tile(points[0], (len(points), 1)), axis=1)
        points[count:] = 0.5
    far = points[:10] * 10.0 ** np.array([1, 2, 3, 4, 5, 6, 7, 8, 9, 9])[:, None]
    beyond_float32 = np.full((4, dim), [[1e19], [-3e19], [1e39], [1e149]])
    return points[:count], np.vstack([points[count:], points[:20], np.clip(far, -1e150, 1e150), beyond_float32])


@pytest.mark.parametrize("dim", [10, 23, 64])
@pytest.mark.parametrize("kind", ["offset", "small", "large", "outlier", "ties", "copies", "shell"])
def test_a_sweep_is_exact_where_float32_is_not(rng, kind, dim):
    points, queries = awkward(rng, kind, 4000, dim)
    world, allowed = grow(rng, points), rng.random(len(points)) < 0.7
    limit = float(np.median(brute.nearest(world.points, queries, 3)[0][:, -1]))
    for k in (1, 7, 20):
        assert_neighbors(world.index.nearest(queries, k), world, queries, k)
    assert_neighbors(world.index.nearest(queries, 7, max_distance=limit), world, queries, 7, max_distance=limit)
    assert_neighbors(world.index.nearest(queries, 7, where=allowed), world.only(allowed), queries, 7)


@pytest.mark.parametrize("kind", ["offset", "ties", "copies"])
def test_a_sweep_never_gives_a_point_as_its_own_neighbour(rng, kind):
    world = grow(rng, awkward(rng, kind, 4000, 16)[0])
    some = rng.choice(len(world.ids), 200, replace=False)
    for k in (1, 20):
        distances, ids = world.index.self_nearest(k)
        assert_neighbors((distances[some], ids[some]), world, world.points[some], k, exclude=world.ids[some])


@pytest.mark.parametrize("dim", [2, 16])
@pytest.mark.parametrize("k", [1, 7, 20])
def test_eps_keeps_its_bound_and_loses_no_neighbour(rng, dim, k):
    world, queries = grow(rng, rng.random((5000, dim))), rng.random((100, dim))
    exact = brute.nearest(world.points, queries, k)[0]
    limit = float(np.median(exact[:, -1]))
    for eps in (0.5, 1e6):
        distances, ids = world.index.nearest(queries, k, eps=eps, max_distance=limit)
        np.testing.assert_array_equal(ids != brute.MISSING, exact <= limit)
        assert np.all((exact <= distances) & (distances <= exact * (1 + eps)) | (exact > limit))
        assert all(len(set(row[row != brute.MISSING])) == np.sum(row != brute.MISSING) for row in ids)


@pytest.mark.parametrize("p", [1 + 2**-52, 1.001, 3, 16, 17, 1e3, 1e15, 1e308])
@pytest.mark.parametrize("scale", [1e-300, 1, 1e149])
def test_any_exponent_is_exact_at_any_scale(rng, p, scale):
    world, queries = grow(rng, rng.random((900, 2)) * scale), rng.random((40, 2)) * scale
    found = world.index.nearest(queries, 7, p=p)
    with np.errstate(under="ignore"):
        assert_neighbors(found, world, queries, 7, p=p)
    assert world.index.count_within(queries, found.distances[:, -1], p=p).tolist() == [7] * len(queries)


@pytest.mark.parametrize("count", [*range(1, 35), 257, 2049, 16385, 40_000])  # 8**n leaves and a point split worst
def test_every_point_of_a_grid_with_copies_is_stored_and_found(rng, count):
    points = rng.integers(0, [2, 30, 3], (count, 3)).astype(float)
    world, queries = grow(rng, points, churn=False), points[:20] + np.array([0, 0.5, 0])
    world.index.verify()
    assert_neighbors(world.index.nearest(queries, 7), world, queries, 7)
    assert world.index.count_in_box([-INF] * 3, [INF] * 3) == count


def test_balls_that_share_a_descent_find_their_own_points(rng):
    world = grow(rng, rng.integers(0, 200, (40_000, 2)) / 4)
    track = np.cumsum(rng.integers(-1, 2, (150, 2)), axis=0) / 4 + 25
    for radius in (0, 0.25, 1.25):
        assert_matches(world.index.within(track, radius, sort=True), world, track, radius)


def test_a_merge_that_spills_keeps_sparse_ids_past_32_bits(path, rng):
    points = rng.integers(0, 60, (30_000, 2)).astype(float)
    kdstore.build(path, points[:10_000])
    with kdstore.open(path, "r+", auto_rebalance=False, memory="64KB") as index:
        ids = [np.arange(10_000)]
        for first, rows in [(2**32 - 5_000, points[10_000:20_000]), (2**40, points[20_000:])]:
            snapshot = index._view.snapshot
            state = snapshot.state._replace(commit=snapshot.state.commit + 1, next_id=first)
            index._store.commit(snapshot, state, list(snapshot.groups), [])
            index.refresh()
            ids.append(np.array(index.append(rows)))
        ids, is_dead = np.concatenate(ids), rng.random(len(points)) < 0.6
        index.delete(ids[is_dead])
        stages = set()
        index.rebalance(progress=lambda step: stages.add(step.stage))
        index.verify()
        world, queries = World(index, points[~is_dead], ids[~is_dead]), points[:100]

        assert "sorting" in stages
        for k in (1, 7, 20):
            assert_neighbors(index.nearest(queries, k), world, queries, k)
        assert_matches(index.within(queries, 1, sort=True), world, queries, 1)
        assert index.delete(world.ids[::7]) == len(world.ids[::7])


def test_pairs_of_a_lattice_are_each_found_once(rng):
    world = grow(rng, rng.integers(0, 12, (1500, 2)).astype(float))
    for radius in (0, 1, 9):
        assert_pairs(world.index.pairs(radius, sort=True), brute.pairs(world.points, radius, ids=world.ids))


def overwrite(path, name, change):
    """Change one array of a file's only segment in place, as a bad disk would."""
    with h5py.File(path, "r") as file:
        (dataset,) = (file[group][name] for group in file if group != "manifest")
        layout = {"dtype": dataset.dtype, "offset": dataset.id.get_offset(), "shape": dataset.shape}
    array = np.memmap(path, mode="r+", **layout)
    change(array)
    array.flush()


def search_in_a_process(path, call):
    """Return the shape of the answer, or "damaged". A crash or a hang fails the test without ending the run."""
    script = f"""
import kdstore, numpy as np
try:
    print(kdstore.open({str(path)!r}).{call}.ids.shape)
except kdstore.CorruptIndexError:
    print("damaged")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_nan_in_the_boxes_of_a_periodic_index_cannot_hang_a_search(path, rng):
    def spoil(boxes):
        boxes[rng.random(boxes.shape) < 0.1] = np.nan

    kdstore.build(path, rng.random((3000, 2)), period=1)
    overwrite(path, "boxes", spoil)

    assert search_in_a_process(path, "nearest(np.random.default_rng(0).random((200, 2)), 500)") == "damaged"


def test_links_that_repeat_a_subtree_cannot_overflow_a_search(path, rng):
    def spoil(links):
        links[1:, 0] = 0  # every node but the first now has the first eight for children

    def open_all(boxes):
        for node in range(1, 8):
            boxes[node, :, 0, node:], boxes[node, :, 1, node:] = INF, -INF

    kdstore.build(path, rng.random((2048, 2)))
    overwrite(path, "links", spoil)
    overwrite(path, "boxes", open_all)

    assert search_in_a_process(path, "nearest(np.zeros((3, 2)), 50_000)") == "damaged"  # found out afterwards
