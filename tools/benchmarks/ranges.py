"""Radius search, counts, pairs, boxes, and streaming."""

import functools

import flannrust
import numpy as np
import rtree
import scipy.spatial
import sklearn.neighbors
from threadpoolctl import threadpool_limits

from benchmarks import inputs, peers
from benchmarks.harness import run_script


def data_sets(bench):
    """Yield (name, points, queries, the numbers of hits to aim for)."""
    for name, make, count, dim, hits in [
        ("uniform 3-D, 10k", inputs.uniform, 10_000, 3, (10,)),
        ("uniform 3-D, 1M", inputs.uniform, 1_000_000, 3, (3, 30, 1000)),
        ("uniform 2-D, 1M", inputs.uniform, 1_000_000, 2, (10,)),
        ("uniform 6-D, 200k", inputs.uniform, 200_000, 6, (20,)),
        ("track 4-D, 500k", inputs.spiral, 500_000, 4, (20,)),
    ]:
        yield name, make(bench.size(count), dim), make(bench.size(min(count, 300_000 // dim)), dim, seed=1), hits
    for name, pattern in [("scan", "lone-star.laz"), ("tiles", "tiles/*.laz")]:
        if (points := inputs.scan(bench, pattern)) is not None:
            yield f"real {name} in file order", points, points[: bench.size(100_000)], (10, 200)
            yield f"real {name}, the other half", points[::2].copy(), points[1::2].copy(), (4, 40)


def radius_for(index, queries, hits, p=2):
    """Return a radius that typically holds `hits` points, and that no grid of points lies on."""
    return float(np.median(index.nearest(queries[:: len(queries) // 100], hits, p=p).distances[:, -1])) * 1.000123


def _same_hits(ours, name, found):
    np.testing.assert_array_equal(ours.counts, [len(ids) for ids in found], err_msg=name)
    np.testing.assert_array_equal(np.sort(ours.ids[: ours.offsets[1]]), np.sort(found[0]), err_msg=name)


def race_within(bench, case, index, trees, queries, radius, p=2):
    trees = {name: tree for name, tree in trees.items() if name != "pykdtree"}

    for threads in bench.threads:

        def jobs(batch, threads=threads):
            return {n: functools.partial(peers.within, n, tree, batch, radius, p, threads) for n, tree in trees.items()}

        with threadpool_limits(threads):
            ours = functools.partial(index.within, queries, radius, p=p, workers=threads)
            bench.race(
                "radius", case, threads, ours, jobs(queries), _same_hits, jobs(queries[: max(len(queries) // 20, 200)])
            )


def race_counts(bench, case, index, points, queries, radius):
    tree, other = scipy.spatial.KDTree(points), sklearn.neighbors.KDTree(points)
    for threads in bench.threads:
        jobs = {"SciPy": functools.partial(tree.query_ball_point, queries, radius, workers=threads, return_length=True)}
        if threads == 1:
            jobs["scikit-learn"] = functools.partial(other.query_radius, queries, radius, count_only=True)
        ours = functools.partial(index.count_within, queries, radius, workers=threads)
        bench.race(
            "counts", case, threads, ours, jobs, lambda counts, _, theirs: np.testing.assert_equal(counts, theirs)
        )


def balls(bench):
    for name, points, queries, all_hits in data_sets(bench):
        if not any(bench.wants(f"{name}, {hits} hits") for hits in all_hits):
            continue
        index, trees = bench.stored(points), peers.build_all(points)
        for hits in all_hits:
            batch, radius = queries[: len(queries) * 50 // max(hits, 50)], radius_for(index, queries, hits)
            race_within(bench, f"{name}, {hits} hits", index, trees, batch, radius)
            if hits == all_hits[-1]:
                race_counts(bench, f"{name}, {hits} hits", index, points, batch, radius)
    points, queries = inputs.uniform(bench.size(500_000), 3), inputs.uniform(bench.size(50_000), 3, seed=1)
    for p in (1, np.inf, 3):
        if bench.wants(case := f"uniform 3-D, 500k, p={p}, 20 hits"):
            index = bench.stored(points)
            race_within(bench, case, index, peers.build_all(points, p), queries, radius_for(index, queries, 20, p), p)


def caps(bench):
    """On the sphere. The peers search unit vectors, which NumPy makes for them, and leave their hits as chords."""
    for name, read, axes, sphere in inputs.real_spheres():
        if not bench.wants(f"real {name}"):
            continue
        degrees = read()
        index, trees = (
            bench.stored(dict(zip(axes, degrees.T, strict=True))),
            peers.build_all(inputs.unit_vectors(degrees)),
        )
        del trees["pykdtree"]
        queries = degrees[: bench.size(100_000)]
        given = dict(zip(axes, queries.T.copy(), strict=True))
        for hits, threads in [(hits, threads) for hits in (4, 40) for threads in bench.threads]:
            radius = float(np.median(index.nearest(given, hits).distances[:, -1])) * 1.000123
            chord = 2 * np.sin(radius / sphere / 2)

            def theirs(peer, batch, trees=trees, chord=chord, threads=threads):
                return peers.within(peer, trees[peer], inputs.unit_vectors(batch), chord, 2, threads)

            jobs, trials = (
                {peer: functools.partial(theirs, peer, batch) for peer in trees} for batch in (queries, queries[::20])
            )
            with threadpool_limits(threads):
                ours = functools.partial(index.within, given, radius, workers=threads)
                bench.race("radius", f"real {name}, {hits} hits", threads, ours, jobs, _same_hits, trials)


def pairs(bench):
    """SciPy's pair queries have no threads, so these run on one."""

    def check(ours, _, theirs):
        left, right = (theirs["i"], theirs["j"]) if theirs.dtype.names else theirs.T
        np.testing.assert_array_equal(np.sort(ours.left * 2**32 + ours.right), np.sort(left * 2**32 + right))

    for name, points, queries, all_hits in data_sets(bench):
        if not bench.wants(f"pairs, {name}") or points.shape[1] > 4 or "half" in name:
            continue
        index, tree = bench.stored(points), scipy.spatial.KDTree(points)
        radius = radius_for(index, points, all_hits[0])
        jobs = {"SciPy": functools.partial(tree.query_pairs, radius, output_type="ndarray")}
        bench.race("pairs", name, 1, functools.partial(index.pairs, radius, workers=1), jobs, check)
        if name.startswith(("uniform 3-D, 1M", "real scan in")):
            other, other_tree = bench.stored(queries, "other.h5"), scipy.spatial.KDTree(queries)
            jobs = {"SciPy": functools.partial(other_tree.sparse_distance_matrix, tree, radius, output_type="ndarray")}
            bench.race(
                "pairs",
                f"{name}, two indexes",
                1,
                functools.partial(other.pairs, radius, index, workers=1),
                jobs,
                check,
            )


def boxes(bench):
    for name, points, queries, all_hits in data_sets(bench):
        if not bench.wants(f"boxes, {name}") or not name.startswith(("uniform 3-D, 1M", "uniform 2-D", "real scan in")):
            continue
        index, flann = bench.stored(points), flannrust.KDTree(points)
        settings = rtree.index.Property(dimension=points.shape[1])
        boxed = rtree.index.Index((np.arange(len(points)), points, points), properties=settings)
        for hits in {all_hits[0], all_hits[-1]}:
            half, centres = radius_for(index, queries, hits, np.inf), queries[: bench.size(10_000)]
            low, high = centres - half, centres + half
            for peer, job in {
                "Rtree": lambda low=low, high=high, boxed=boxed: boxed.intersection_v(low, high)[1],
                "flannrust": lambda low=low, high=high, flann=flann: [
                    len(ids) for ids in map(flann.query_box, low, high, strict=True)
                ],
            }.items():
                ours = functools.partial(index.in_box, low, high, workers=1)
                check = lambda found, _, counts: np.testing.assert_array_equal(found.counts, counts)  # noqa: E731
                bench.race(f"boxes, against {peer}", f"{name}, {hits} hits", 1, ours, {peer: job}, check)


STREAM = """
import sys, numpy as np, kdstore
from benchmarks.harness import HeapWatch
side = int(sys.argv[1])
grid = np.indices((side, side)).reshape(2, -1).T
with HeapWatch() as heap:
    index = kdstore.build(None, grid)
    assert sum(len(piece.ids) for piece in index.iter_within(grid, 300)) == side**4
    assert sum(len(piece) for piece in index.iter_pairs(300)) == side**2 * (side**2 - 1) // 2
print(heap.peak)
"""


def streamed(bench):
    if bench.wants("streamed"):
        run_script(STREAM, 10)  # compiles, if need be
        side = 80 if bench.quick else 150
        bench.figure(f"heap while streaming {side**4:,} hits", float(run_script(STREAM, side)), "MB")


SUITES = {"radius": [balls, caps], "pairs": [pairs], "boxes": [boxes], "stream": [streamed]}
