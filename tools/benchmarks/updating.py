"""Changing columns, and the room that columns take."""

import functools
import os
import statistics

import numpy as np
import pyarrow as pa
import pyarrow.parquet

import kdstore
from benchmarks import inputs
from benchmarks.harness import KDSTORE, run_process, run_script, timed


def few_rows(bench):
    if not bench.wants("update, few rows"):
        return
    count, rng = bench.size(10_000_000), np.random.default_rng(0)
    index = bench.stored(inputs.uniform(count, 3), values={"kind": rng.integers(9, size=count, dtype=np.uint8)})
    index.update({"kind": 1}, [0])
    seconds, written = [], []
    for _ in range(100):
        ids, kinds, before = (
            rng.choice(count, 100, replace=False),
            rng.integers(9, size=100),
            os.path.getsize(index.path),
        )
        seconds.append(timed(functools.partial(index.update, {"kind": kinds}, ids))[0])
        written.append(os.path.getsize(index.path) - before)
        np.testing.assert_array_equal(index.get(ids)["kind"], kinds)
    bench.figure("update 100 rows of 10M, median of 100", statistics.median(seconds) * 1e3, "ms")
    bench.figure("written for that, median", statistics.median(written) / 1e3, "kB")
    bench.figure("written for that, most", max(written) / 1e3, "kB")

    queries = inputs.uniform(100_000, 3, seed=1)

    def filtered():
        fresh = (kdstore.open(index.path) for _ in range(5))
        return min(timed(lambda own=own: own.nearest(queries, 5, where="kind > 2")["kind"])[0] for own in fresh)

    patched = filtered()
    index.rebalance()
    bench.figure("filtered kNN and a column after those updates", patched / filtered(), "x its time after a rebalance")
    bench.figure("drop a column of 10M", timed(lambda: index.drop_columns("kind"))[0] * 1e3, "ms")


NEW_COLUMN = """
import sys, numpy as np, kdstore
from benchmarks.harness import HeapWatch, timed
path, source, name, memory = sys.argv[1:]
kdstore.build(None, np.eye(3)).update({name: np.zeros(3)})  # loads the kernels and libraries
index, heights, before = kdstore.open(path, "r+", memory=memory), np.load(source, mmap_mode="r"), HeapWatch.now()
with HeapWatch() as heap:
    seconds = timed(lambda: index.update({name: heights}))[0]
print(seconds, max(heap.peak - before, 0))
"""


def _whole_column(bench, count, name):
    chunks = (inputs.uniform(min(1 << 20, count - start), 3, seed=start) for start in range(0, count, 1 << 20))
    path, source = bench.stored(chunks).path, bench.folder / "heights.npy"
    np.save(source, inputs.uniform(count, 1)[:, 0])
    heights, ids = np.load(source, mmap_mode="r"), np.arange(0, count, count // 1000)
    seconds = {}
    for number, memory in enumerate(["1GB", "256MB"]):
        seconds[memory], heap = map(float, run_script(NEW_COLUMN, path, source, f"height_{number}", memory).split())
        np.testing.assert_array_equal(kdstore.open(path).get(ids)[f"height_{number}"], heights[ids])
        bench.figure(f"heap added by a new column of {name}, memory={memory}", heap, "MB")
    index = kdstore.open(path, "r+")
    index.drop_columns("height_1")
    bench.figure(f"add a column to {name}", seconds["1GB"] / timed(index.rebalance)[0], "x a rebalance's time")


def whole_column(bench):
    if bench.wants("update, whole column"):
        _whole_column(bench, bench.size(10_000_000), "10M points")


def huge_column(bench):
    if bench.wants("update, huge column"):
        _whole_column(bench, bench.size(100_000_000), "100M points")


def commands(bench):
    if not bench.wants("update, commands"):
        return
    count = bench.size(1_000_000)
    index, table = bench.stored(inputs.uniform(count, 3)), bench.folder / "scores.parquet"
    ids = np.random.default_rng(0).permutation(count)
    pyarrow.parquet.write_table(pa.table({"id": ids, "score": ids / 2}), table)
    for name, arguments in {"--from": ["--from", table], "--set": ["--set", "score=1", "--where", "x < 0.01"]}.items():
        seconds = min(
            timed(functools.partial(run_process, *KDSTORE, "update", index.path, *arguments))[0] for _ in "12"
        )
        bench.figure(f"kdstore update {name}, 1M points, whole process", seconds, "s")
    index.refresh()
    rows = index.get(ids[:1000])
    np.testing.assert_array_equal(rows["score"], np.where(rows["x"] < 0.01, 1, ids[:1000] / 2))


def tiles(bench):
    files = sorted(bench.data.glob("scans/tiles/*.laz")) if bench.data else []
    if not files or not bench.wants("update, tiles"):
        return
    one = bench.stored(files[0])
    bench.figure("file size, a LiDAR tile with every field", os.path.getsize(one.path) / len(one), "bytes a point")
    index = bench.stored(files, source_column="source")
    count, rule = len(index), f"source == '{files[2].name}'"
    bench.figure("file size, six tiles with a source column", os.path.getsize(index.path) / count, "bytes a point")
    seconds = min(timed(lambda: index.append(files[2], replace=rule))[0] for _ in range(3))
    bench.figure(
        "replace one of those tiles", seconds / timed(lambda: bench.stored(files, "all.h5"))[0], "x their build"
    )
    assert len(index) == count


SUITES = {"update": [few_rows, whole_column, commands, tiles], "update-scale": [huge_column]}
