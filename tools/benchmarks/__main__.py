"""The command line of tools/bench."""

import compileall
import importlib
import os
import tempfile
from pathlib import Path

import click

import kdstore
from benchmarks.harness import Bench
from benchmarks.report import summarise, write_page
from kdstore.system.limits import usable_cores

MODULES = (
    "nearest",
    "ranges",
    "building",
    "tables",
    "learning",
    "latency",
    "cliffs",
    "sweep",
    "joins",
    "dropin",
    "answers",
    "remote",
    "commands",
    "formats_las",
    "formats_geo",
    "formats_astro",
    "formats_sheets",
    "checking",
    "updating",
    "scale",
)
SUITES = {}
for module in MODULES:
    for name, jobs in importlib.import_module(f"benchmarks.{module}").SUITES.items():
        SUITES.setdefault(name, []).extend(jobs)
ON_REQUEST = {"scale", "update-scale", "answer-scale"}  # they need 45, 15 and 20 GB of free disk
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--quick", is_flag=True, help="Use inputs a tenth of the size that the cases are named for.")
@click.option(
    "--data", type=FOLDER, help="Real files, as docs/benchmarks.md lists. Without them, only synthetic cases run."
)
@click.option("--avx2", is_flag=True, help="Compile the kernels for a processor without AVX-512.")
@click.option("--only", default="", help="Run just the cases that match this regular expression.")
@click.option("--threads", type=int, multiple=True, help="By default 1, and 2 if there are two cores.")
@click.option("--scratch", type=FOLDER, default=".", help="A folder on a real disk, for index files.")
@click.option("--save", type=click.Path(path_type=Path), help="Write the results here, as JSON Lines.")
@click.option("--publish", type=click.File(), help="Time nothing, but put these saved results in docs/benchmarks.md.")
def main(suites, quick, data, avx2, only, threads, scratch, save, publish):
    """Time kdstore beside its peers, with equal threads and checked results.

    The largest suites run only if named.
    """
    if publish:
        write_page(publish)
        return
    # Installing a package compiles its modules, as it has the peers'. A checkout may be told not to keep them.
    compileall.compile_dir(kdstore.__path__[0], quiet=1)
    if avx2:
        os.environ.update(NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx,+avx2,+fma,+bmi,+bmi2")
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=scratch.resolve()) as folder:
        bench = Bench(
            Path(folder), data and data.resolve(), quick, sorted(threads or {1, min(usable_cores(), 2)}), only
        )
        bench.suffix = ", AVX2 only" * avx2
        for suite in suites or [name for name in SUITES if name not in ON_REQUEST]:
            for job in SUITES[suite]:
                job(bench)
            for path in bench.folder.iterdir():
                if path.is_file():
                    path.unlink()
            if save:
                bench.save(save)
    print("\n" + summarise(bench.results))


main()
