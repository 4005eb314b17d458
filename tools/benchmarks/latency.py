"""Small calls, and cold files."""

import functools
import json
import os
import statistics

import joblib
import numpy as np
import sklearn.neighbors
from threadpoolctl import threadpool_limits

import kdstore
from benchmarks import inputs, peers
from benchmarks.harness import run_script, timed


def best(job):
    return min(timed(job)[0] for _ in range(5))


def small_calls(bench):
    """A Python loop of calls. Peers get the 2-D queries that they need, made beforehand."""
    if not bench.wants("small calls"):
        return
    points, queries = inputs.uniform(bench.size(1_000_000), 3), inputs.uniform(2000, 3, seed=1)
    index, trees = bench.stored(points), peers.build_all(points)
    calls = {name: trees[name].query for name in ("SciPy", "pykdtree", "flannrust")} | {
        "napf": trees["napf"].knn_search
    }
    for size, k in [(1, 1), (1, 10), (10, 1), (100, 1), (100, 10)]:
        batches = np.split(queries, len(queries) // size)
        own = list(queries) if size == 1 else batches

        def loop(call, batches, k=k):
            return [call(batch, k) for batch in batches]

        def check(ours, name, theirs):
            peers.check_distances(ours[-1].distances, name, theirs[-1])

        with threadpool_limits(1):
            jobs = {name: functools.partial(loop, call, batches) for name, call in calls.items()}
            group = "one point a call" if size == 1 else "small batches"
            ours = functools.partial(
                loop, index.nearest if size == 1 else functools.partial(index.nearest, workers=1), own
            )
            bench.race(group, f"{size} a call, k={k}", 1, ours, jobs, check)

    seconds = statistics.median(timed(lambda: kdstore.open(index.path))[0] for _ in range(200))
    bench.figure("open, one segment", seconds * 1e3, "ms")


def upkeep(bench):
    """Calls that no peer has, timed against building the same index."""
    if not bench.wants("upkeep"):
        return
    points = inputs.uniform(bench.size(5_000_000), 3)
    index, ids = bench.stored(points), np.random.default_rng(0).integers(len(points), size=len(points) // 10)
    building = best(lambda: bench.stored(points, "again.h5"))
    for name, job in {
        "verify": index.verify,
        "save": lambda: index.save(bench.folder / "copy.h5", overwrite=True),
        "rebalance": index.rebalance,
        "get a tenth of the points": lambda: np.testing.assert_equal(index.get(ids).points[-1], points[ids[-1]]),
        "iter_records, with points": lambda: [len(rows.points) for rows in index.iter_records()],
    }.items():
        bench.figure(f"{name}, 5M points", best(job) / building, "x a build's time")


def other_forms(bench):
    """The streaming and counting forms, against the collected call, and a transaction against one append."""
    if not bench.wants("other forms"):
        return
    points, queries = inputs.uniform(bench.size(1_000_000), 3), inputs.uniform(bench.size(200_000), 3, seed=1)
    index = bench.stored(points)

    def size(result):
        return len(result) if isinstance(result, kdstore.Pairs) else result.ids.size

    boxes = (queries, queries + 0.02)
    calls = {
        "nearest": (queries, 8),
        "self_nearest": (4,),
        "within": (queries, 0.015),
        "in_box": boxes,
        "pairs": (0.01,),
    }
    for name, arguments in calls.items():
        collected = functools.partial(getattr(index, name), *arguments)

        def streamed(name=name, arguments=arguments):
            return sum(map(size, getattr(index, f"iter_{name}")(*arguments)))

        assert streamed() == size(collected())
        bench.figure(f"iter_{name}, 1M points", best(streamed) / best(collected), f"x the time of {name}")
    np.testing.assert_array_equal(index.count_in_box(*boxes), index.in_box(*boxes).counts)
    ratio = best(lambda: index.count_in_box(*boxes)) / best(lambda: index.in_box(*boxes))
    bench.figure("count_in_box, 1M points", ratio, "x the time of in_box")
    bench.figure("refresh, with nothing new", best(index.refresh) * 1e3, "ms")

    def transaction():
        with index.transaction():
            for point in queries[:1000]:
                index.append(point)

    bench.figure("a transaction of 1,000 one-point appends", best(transaction) * 1e3, "ms")


def evict(path):
    """Drop a file from the page cache. No process may have it mapped."""
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    os.close(descriptor)


# Each contender first answers from a small file, so that imports and code aren't part of the cold time.
COLD = """
import json, sys, time, numpy as np, psutil
{setup}
queries = np.random.default_rng(int(sys.argv[4])).random((int(sys.argv[3]), 3))
search(sys.argv[1], queries)
before, start = psutil.Process().io_counters().read_bytes, time.perf_counter()
distances = search(sys.argv[2], queries)
print(json.dumps([time.perf_counter() - start, psutil.Process().io_counters().read_bytes - before, distances.sum()]))
"""
OURS = "import kdstore; search = lambda path, queries: kdstore.open(path).nearest(queries, workers=1).distances"
THEIRS = "import joblib; search = lambda path, queries: joblib.load(path, mmap_mode='r').query(queries)[0]"


def large_files(bench):
    """Return our file and scikit-learn's for 10M points, which are kept from suite to suite."""
    ours, theirs = bench.folder / "kept/large.h5", bench.folder / "kept/large.joblib"
    if not theirs.exists():
        ours.parent.mkdir()
        points = inputs.uniform(bench.size(10_000_000), 3)
        kdstore.build(ours, points)
        joblib.dump(sklearn.neighbors.KDTree(points), theirs)
    return ours, theirs


def cold(bench):
    if not bench.wants("cold"):
        return
    small = inputs.uniform(50_000, 3)
    bench.stored(small, "small.h5")
    joblib.dump(sklearn.neighbors.KDTree(small), bench.folder / "small.joblib")
    files = large_files(bench)
    for count in (1, 100, 100_000):
        runs = {OURS: [], THEIRS: []}
        for seed in range(1, 4 if bench.quick else 6):
            for (setup, outcomes), path in zip(runs.items(), files, strict=True):
                evict(path)
                output = run_script(COLD.format(setup=setup), bench.folder / f"small{path.suffix}", path, count, seed)
                outcomes.append(json.loads(output))
        ours, theirs = (np.median(outcomes, axis=0) for outcomes in runs.values())
        np.testing.assert_allclose(ours[2], theirs[2])
        bench.ratio(
            "cold file", f"open and a batch of {count:,} on 10M", 1, ours[0], "scikit-learn by joblib", theirs[0]
        )
        if count == 1:
            bench.figure("read for a cold open and one query, 10M points", ours[1] / 1e3, "kB")
            bench.figure("the same for scikit-learn mapped by joblib", theirs[1] / 1e3, "kB")


SUITES = {"latency": [small_calls, upkeep, other_forms], "cold": [cold]}
