"""What checking blocks costs, against the last release that checked none. Each has its own file and processes."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np

from benchmarks.latency import evict

ROOT = Path(__file__).parents[2]
UNCHECKED_RELEASE = "1bf8e01"
PRELUDE = """
import json, sys, time, numpy as np, psutil, kdstore
path, count, workers = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
queries = np.random.default_rng(1).random((100_000, 3))
def timed(job):
    start = time.perf_counter()
    return float(job().sum()), time.perf_counter() - start
"""
BUILD = "kdstore.build(path, np.random.default_rng(0).random((count, 3)), overwrite=True); print('{}')"
FIRST = "print(json.dumps({'k=%d': timed(lambda: kdstore.open(path).nearest(queries, %d, workers=workers).distances)}))"
WARM = """
index, radius = kdstore.open(path), (3 / count) ** (1 / 3)
jobs = {
    "kNN, k=1": lambda: index.nearest(queries, workers=workers).distances,
    "kNN, k=10": lambda: index.nearest(queries, 10, workers=workers).distances,
    "radius": lambda: index.within(queries, radius, workers=workers).ids,
    "count": lambda: index.count_within(queries, radius, workers=workers),
    "box": lambda: index.in_box(queries, queries + radius, workers=workers).ids,
}
print(json.dumps({name: min(timed(job) for _ in range(6)) for name, job in jobs.items()}))
"""
READ = """
kdstore.build(None, queries).nearest(queries[:100])
before = psutil.Process().io_counters().read_bytes
kdstore.open(path).nearest(queries[:100])
print(json.dumps({"bytes": psutil.Process().io_counters().read_bytes - before}))
"""


def _sources(bench):
    """Return the folder to import each contender from."""
    folder = bench.folder / "released"
    if not folder.exists():
        archive = bench.folder / "released.tar"
        subprocess.run(["git", "archive", "-o", archive, UNCHECKED_RELEASE, "kdstore"], cwd=ROOT, check=True)
        with tarfile.open(archive) as files:
            files.extractall(folder, filter="data")
    return {"ours": ROOT, "released": folder}


def _run(bench, source, script, name, count, threads=1):
    command = [sys.executable, "-c", PRELUDE + script, bench.folder / f"{name}.h5", str(count), str(threads)]
    environment = os.environ | {"PYTHONPATH": str(source)}
    return json.loads(
        subprocess.run(command, cwd=bench.folder, env=environment, check=True, capture_output=True).stdout
    )


def _race(bench, group, size, script, count, threads, turns):
    sources, best = _sources(bench), {"ours": {}, "released": {}}
    for _ in range(turns + 1):  # the first may compile, and so is never the best
        for name, source in sources.items():
            for case, outcome in _run(bench, source, script, name, count, threads).items():
                best[name][case] = min(best[name].get(case, outcome), outcome, key=lambda pair: pair[1])
    for case, (total, seconds) in best["ours"].items():
        np.testing.assert_allclose(total, best["released"][case][0], rtol=1e-12)
        bench.ratio(group, f"{size}, {case}", threads, seconds, "kdstore 0.1", best["released"][case][1])


def against_release(bench):
    for size, count in {"1M": bench.size(10**6), "10M": bench.size(10**7)}.items():
        if not bench.wants(f"checking, {size}"):
            continue
        for name, source in _sources(bench).items():
            _run(bench, source, BUILD, name, count)
        for threads in bench.threads:
            _race(bench, "warm batches, against no checking", size, WARM, count, threads, turns=3)
            for k in (1, 10) if size == "10M" else ():
                _race(bench, "a process's first batch, against no checking", size, FIRST % (k, k), count, threads, 7)


def cold_after_append(bench):
    if not bench.wants("checking, cold"):
        return
    _run(bench, ROOT, BUILD, "ours", bench.size(4_000_000))
    for when, change in {"as built": "", "after an append": "kdstore.open(path, 'r+').append([0.5] * 3); "}.items():
        _run(bench, ROOT, change + "print('{}')", "ours", 0)
        evict(bench.folder / "ours.h5")
        read = _run(bench, ROOT, READ, "ours", 0)["bytes"]
        bench.figure(f"read for 100 cold queries on 4M points, {when}", read / 1e6, "MB")


SUITES = {"checking": [against_release, cold_after_append]}
