"""Whole processes: each command against a script that does the same job."""

import functools
import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks import inputs
from benchmarks.harness import KDSTORE, run_process, run_script, timed
from benchmarks.latency import large_files

JOBLIB = "import joblib, sys; print(joblib.load(sys.argv[1], mmap_mode='r').query([[0.5, 0.5, 0.5]])[1][0, 0])"

# The least that a command could do: the bare library reads and writes the files, around the Python call.
BARE = """
import sys, numpy as np, pyarrow as pa, kdstore
from kdstore.common.arrow import from_numpy, to_numpy
index_path, source, target = sys.argv[1:]
def read():
    if source.endswith(".laz"):
        import laspy
        scan = laspy.read(source)
        return pa.Table.from_arrays([from_numpy(np.array(scan[axis])) for axis in "xyz"], list("xyz"))
    if source.endswith(".csv"):
        import pyarrow.csv
        return pa.csv.read_csv(source)
    import pyarrow.parquet
    return pa.parquet.ParquetFile(source).read()
def write(table):
    import importlib
    library = importlib.import_module("pyarrow." + target.rpartition(".")[2])
    (library.write_csv if target.endswith(".csv") else library.write_table)(table, target)
index = kdstore.open(index_path)
"""


def _rows(path):
    return (pyarrow.csv.read_csv if path.suffix == ".csv" else pyarrow.parquet.read_table)(path)


def start_up(bench):
    if not bench.wants("start-up"):
        return
    ours, theirs = large_files(bench)

    def check(output, _, found):
        assert output.splitlines()[1].split(",")[1] == found.strip()

    job = functools.partial(run_process, *KDSTORE, "nearest", ours, "--point", "0.5,0.5,0.5")
    jobs = {"scikit-learn by joblib": functools.partial(run_script, JOBLIB, theirs)}
    bench.race("nearest --point, whole process", "10M points", 1, job, jobs, check)
    for name, arguments in {"--help": [], "info": [ours], "tree": [ours, "--depth", 3], "verify": [ours]}.items():
        seconds = min(timed(functools.partial(run_process, *KDSTORE, name, *arguments))[0] for _ in range(3))
        bench.figure(f"kdstore {name}{', 10M points' * bool(arguments)}, whole process", seconds, "s")
    plot = functools.partial(run_process, *KDSTORE, "plot", ours, "-o", bench.folder / "plot.png")
    bench.figure("kdstore plot, 10M points, whole process", min(timed(plot)[0] for _ in range(2)), "s")


def first_runs(bench):
    """Whole processes, one after another, from an empty cache of compiled code."""
    if not bench.wants("first runs"):
        return
    cache, flat, earth = (bench.folder / name for name in ("empty-cache", "flat.h5", "earth.h5"))
    points, places, output = (bench.folder / name for name in ("few.npy", "places.csv", "few.csv"))
    np.save(points, inputs.uniform(100_000, 3))
    np.savetxt(places, inputs.globe(100_000), delimiter=",", header="lat,lon", comments="")
    commands = [
        ["build", flat, points],
        *(["nearest", flat, "--from", points, "-k", k, "-o", output] for k in (1, 5, 12, 30)),
        ["within", flat, "--from", points, "--radius", 0.02, "-o", output],
        ["build", earth, places],
        ["nearest", earth, "--from", places, "-k", 5, "-o", output],
    ]
    fresh = ["env", f"NUMBA_CACHE_DIR={cache}", *KDSTORE]
    seconds = [timed(functools.partial(run_process, *fresh, *command))[0] for command in commands]
    print("each, in seconds:", np.round(seconds, 2))
    bench.figure("first build after install, compilation included", seconds[0], "s")
    bench.figure("first query after that", seconds[1], "s")
    bench.figure("the slowest later command", max(seconds[2:]), "s")
    bench.figure("a build, kNN with k = 1, 5, 12 and 30, within, and a build and a query on earth", sum(seconds), "s")
    shutil.rmtree(cache)


def files(bench):
    """A ratio of 0.67 means that the command takes 1.5 times as long as the bare script."""
    points = inputs.uniform(bench.size(1_000_000), 3)
    table = pa.table({"x": points[:, 0], "y": points[:, 1], "z": points[:, 2], "label": (points[:, 0] * 9).astype(int)})
    csv, parquet, few, towns = (bench.folder / name for name in ("in.csv", "in.parquet", "few.csv", "towns.csv"))
    pyarrow.csv.write_csv(table, csv)
    pyarrow.csv.write_csv(table[:1000], few)
    pyarrow.parquet.write_table(table, parquet)
    pyarrow.csv.write_csv(pa.table(inputs.towns()), towns)
    index, globe = bench.stored(table).path, bench.stored(towns, "towns.h5").path
    threads = bench.threads[-1]

    def race(case, index, source, suffix, command, call):
        if not bench.wants(f"files, {case}"):
            return
        ours, theirs = bench.folder / f"ours{suffix}", bench.folder / f"theirs{suffix}"
        job = functools.partial(run_process, *KDSTORE, command[0], index, *command[1:], "-o", ours)
        script = functools.partial(run_script, f"{BARE}write({call})", index, source, theirs)

        def check(*_):
            found, expected = _rows(ours), _rows(theirs)
            name = "id" if "id" in expected.column_names else expected.column_names[0]
            np.testing.assert_array_equal(np.sort(found[name]), np.sort(expected[name]))

        bench.race("command, against bare reads and writes", case, threads, job, {"pyarrow": script}, check)

    nearest = "index.nearest(read(), 2).to_arrow()"
    race("nearest, CSV", index, csv, ".csv", ["nearest", "--from", csv, "-k", 2], nearest)
    race("nearest, small CSV", index, few, ".csv", ["nearest", "--from", few, "-k", 2], nearest)
    race("nearest, Parquet", index, parquet, ".parquet", ["nearest", "--from", parquet, "-k", 2], nearest)
    race("nearest, towns CSV", globe, towns, ".csv", ["nearest", "--from", towns, "-k", 2], nearest)
    race("nearest --self", index, csv, ".parquet", ["nearest", "--self"], "index.self_nearest().to_arrow()")
    race(
        "within",
        index,
        csv,
        ".csv",
        ["within", "--from", csv, "--radius", 0.005],
        "index.within(read(), 0.005).to_arrow()",
    )
    race(
        "box",
        index,
        csv,
        ".csv",
        ["box", "--low", "0,0,0", "--high", "1,1,0.5"],
        "index.in_box([0, 0, 0], [1, 1, 0.5]).to_arrow()",
    )
    race("pairs", index, csv, ".csv", ["pairs", "--radius", 0.01], "index.pairs(0.01).to_arrow()")
    race("export", index, csv, ".parquet", ["export"], "index.get(range(len(index))).to_arrow()")
    columns = "[np.arange(len(index)), index.classify(read(), 'label')]"
    predicted = f"pa.Table.from_arrays(list(map(from_numpy, {columns})), ['query', 'label'])"
    race("predict", index, csv, ".csv", ["predict", "--from", csv, "--column", "label"], predicted)
    if bench.data and (scan := bench.data / "scans/lone-star.laz").exists():
        race(
            "nearest, LAZ",
            bench.stored(scan, "scan.h5", keep=[]).path,
            scan,
            ".csv",
            ["nearest", "--from", scan, "-k", 2],
            nearest,
        )

    for case, source in {"build, CSV": csv, "build, towns CSV": towns, "build, Parquet": parquet}.items():
        if bench.wants(f"files, {case}"):
            ours, theirs = bench.folder / "ours.h5", bench.folder / "theirs.h5"
            job = functools.partial(run_process, *KDSTORE, "build", ours, source, "--overwrite")
            script = functools.partial(
                run_script, f"{BARE}kdstore.build(target, read(), overwrite=True)", index, source, theirs
            )

            def same_size(*_, ours=ours, theirs=theirs):
                np.testing.assert_allclose(os.path.getsize(ours), os.path.getsize(theirs), rtol=0.02)

            bench.race("command, against bare reads and writes", case, threads, job, {"pyarrow": script}, same_size)
    if bench.wants("files, changes"):
        for command in [["append", index, few], ["delete", index, "--ids", "3,7"], ["rebalance", index]]:
            bench.figure(
                f"kdstore {command[0]}, 1M points, whole process",
                timed(functools.partial(run_process, *KDSTORE, *command))[0],
                "s",
            )


SUITES = {"cli": [start_up, files], "compile": [first_runs]}
