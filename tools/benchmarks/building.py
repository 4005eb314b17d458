"""Building, appending and deleting."""

import functools
import os

import flannrust
import numpy as np
import rtree

import kdstore
from benchmarks import inputs, peers
from benchmarks.harness import timed


def _same_answers(points, index, peer, tree):
    queries = points[:100] * 1.001
    peers.check_distances(index.nearest(queries, 3).distances, peer, peers.nearest(peer, tree, queries, 3, 2, 1))


def race_build(bench, group, case, points, names):
    path, threads, check = bench.folder / "built.h5", bench.threads[-1], functools.partial(_same_answers, points)
    jobs = {peer: functools.partial(peers.BUILDERS[peer], points, 2) for peer in names}
    path.unlink(missing_ok=True)
    bench.race(
        group, case, threads, lambda: kdstore.build(path, points, workers=threads), jobs, check, tidy=path.unlink
    )
    return path.stat().st_size


def build(bench):
    """To a synced file on all cores, against peers that build in RAM with their defaults."""
    for name, make in {
        "uniform 3-D, 10M": lambda: inputs.uniform(bench.size(10_000_000), 3),
        "clusters 3-D, 1M": lambda: inputs.clusters(bench.size(1_000_000), 3),
        "uniform 16-D, 500k": lambda: inputs.uniform(bench.size(500_000), 16),
        "uniform 3-D, 10k": lambda: inputs.uniform(10_000, 3),
        "scan": lambda: inputs.scan(bench, "lone-star.laz"),
        "tiles": lambda: inputs.scan(bench, "tiles/*.laz"),
    }.items():
        if not bench.wants(f"build, {name}") or (points := make()) is None:
            continue
        group = "build, real scans" if name in ("scan", "tiles") else "build, 10M" if "10M" in name else "build, others"
        size = race_build(bench, group, name, points, ["pykdtree", "flannrust", "napf"])
        if name in ("scan", "tiles"):
            ours = functools.partial(kdstore.build, None, points, workers=1)
            jobs = {"pykdtree": functools.partial(peers.BUILDERS["pykdtree"], points, 2)}
            bench.race("build in memory, real scans", name, 1, ours, jobs, functools.partial(_same_answers, points))
        if "10M" in name:
            bench.figure("file size, 10M 3-D float64 points", size / len(points), "bytes a point")


def _best(job):
    return min(timed(job)[0] for _ in range(3))


def appends(bench):
    """Durable appends of 10,000 points, with the state of the index checked along the way."""
    if not bench.wants("appends"):
        return
    points, queries = inputs.uniform(bench.size(3_000_000), 3), inputs.uniform(20_000, 3, seed=1)
    batches = np.split(points, len(points) // 10_000)
    seconds = theirs = float("inf")
    for _ in range(3):
        index, dynamic = bench.stored(np.empty((0, 3))), flannrust.DynamicKDTree(3, dtype="float64")
        seconds = min(seconds, sum(timed(functools.partial(index.append, batch))[0] for batch in batches))
        theirs = min(theirs, sum(timed(functools.partial(dynamic.add_points, batch))[0] for batch in batches))
    bench.figure("durable appends in batches of 10,000", len(points) / seconds / 1e6, "M points/s")
    peers.check_distances(index.nearest(queries, 3).distances, "flannrust", dynamic.query(queries, 3))
    bench.ratio(
        "appends, against flannrust in RAM", "3M in batches of 10,000", bench.threads[-1], seconds, "flannrust", theirs
    )

    # Rtree gets only the first points, and its time is scaled up. It slows as it grows, so that flatters it.
    boxed, count = (
        rtree.index.Index(str(bench.folder / "rtree"), properties=rtree.index.Property(dimension=3)),
        bench.size(100_000),
    )
    theirs = timed(
        lambda: [boxed.insert(i, (*p, *p)) for i, p in enumerate(points[:count].tolist())] and boxed.close()
    )[0]
    bench.ratio(
        "appends, against Rtree on disk",
        "3M in batches of 10,000",
        bench.threads[-1],
        seconds,
        "Rtree",
        theirs * len(points) / count,
    )

    index, sizes, slowdowns = bench.stored(np.empty((0, 3))), [], {1: [], 10: []}
    for number, batch in enumerate(batches, 1):
        index.append(batch)
        sizes.append(os.path.getsize(index.path) / len(index))
        if number % 7 == 0:
            fresh = bench.stored(points[: len(index)], "fresh.h5")
            for k, ratios in slowdowns.items():
                np.testing.assert_array_equal(index.nearest(queries, k).ids, fresh.nearest(queries, k).ids)
                grown, new = (_best(functools.partial(each.nearest, queries, k, workers=1)) for each in (index, fresh))
                ratios.append(grown / new)
    bench.figure(
        "largest file during those appends", max(sizes) / (os.path.getsize(fresh.path) / len(fresh)), "x a fresh build"
    )
    for k, ratios in slowdowns.items():
        bench.figure(f"kNN time during those appends, k={k}, worst", max(ratios), "x a fresh build")
        bench.figure(f"kNN time during those appends, k={k}, median", float(np.median(ratios)), "x a fresh build")


def single_changes(bench):
    for count in (100_000, bench.size(10_000_000)):
        if not bench.wants("single changes"):
            return
        index, new = bench.stored(inputs.uniform(count, 3)), inputs.uniform(100 if bench.quick else 500, 3, seed=1)
        index.delete(index.append(new[0]))
        seconds = sum(timed(functools.partial(index.append, point))[0] for point in new)
        bench.figure(f"append one point to {count:,}", seconds / len(new) * 1e3, "ms")
        seconds = sum(timed(functools.partial(index.delete, [row * 97]))[0] for row in range(len(new)))
        bench.figure(f"delete one id from {count:,}", seconds / len(new) * 1e3, "ms")
        assert len(index) == count and index.nearest(new[-1]).distances[0] == 0


SUITES = {"build": [build], "append": [appends, single_changes]}
