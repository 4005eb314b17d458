"""Installing, compiling and caching, in real processes. Most tests use one tiny kernel, as compiling takes seconds."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import brute
import numpy as np
import pytest

import kdstore
from kdstore.kernels.toolchain import cache, native
from kdstore.system import lock

TESTS = Path(__file__).parent
PACKAGE = Path(kdstore.__file__).parent
HASWELL = "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+popcnt,+sse4.2"

PRELUDE = """
import logging, sys
import numpy as np
import kdstore
from kdstore.kernels.toolchain.native import bind
logging.basicConfig(stream=sys.stdout, format="%(message).9s")  # one word for each compilation
logging.root.handlers[0].addFilter(lambda record: record.levelno == logging.INFO)
logging.getLogger("kdstore.compile").setLevel(logging.INFO)
"""
INSPECT = 'print(bind("rows.inspect", np.array([1.0, 1e149, 1e151]))(0, 3))\n'
ANSWER = "5"  # HAS_INVALID and HAS_WIDE
FIXED = """
from kdstore.kernels.arguments import Fixed
print(bind("example.twice", {})(0, 0), "numba" in sys.modules)
"""
# Twelve dimensions, so that one compilation of the search covers both the descent and the sweep.
SEARCHES = """
from worlds import assert_matches, assert_neighbors, grow
rng = np.random.default_rng(0)
points = rng.integers(0, 4, (5000, 12)) / 4
world, queries = grow(rng, points, churn=False), points[:50] + 0.25
for k in (7, 100):
    assert_neighbors(world.index.nearest(queries, k), world, queries, k)
assert_matches(world.index.within(queries, 1.5, sort=True), world, queries, 1.5)
print("exact", "numba" in sys.modules)
"""


def start(folder, script, **variables):
    """Start Python in `folder`, which holds its cache, and may hold a copy of the package to use."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    paths = os.pathsep.join([str(TESTS), str(PACKAGE.parent)])
    env = inherited | {"NUMBA_CACHE_DIR": str(folder / "cache"), "PYTHONPATH": paths} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-B", "-c", PRELUDE + script], cwd=folder, env=env, text=True, **pipes)


def words(process):
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output.split()


def run(folder, script, **variables):
    return words(start(folder, script, **variables))


def cached(folder):
    return sorted(path for path in (folder / "cache").rglob("*") if path.is_file())


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(PACKAGE, tmp_path / "kdstore", ignore=shutil.ignore_patterns("__pycache__"))


@pytest.mark.parametrize(("name", "features"), [("generic", ""), ("haswell", HASWELL)], ids=["generic", "haswell"])
def test_other_processors_get_exact_answers_and_a_second_process_needs_no_numba(tmp_path, name, features):
    if features and not set(features.split(",")) <= set(native.target().features.split(",")):
        pytest.skip("this processor can't run AVX2 code")
    processor = {"NUMBA_CPU_NAME": name} | ({"NUMBA_CPU_FEATURES": features} if features else {})

    assert run(tmp_path, SEARCHES, **processor)[-3:] == ["compiling", "exact", "True"]
    assert run(tmp_path, SEARCHES, **processor) == ["exact", "False"]


def test_code_for_one_processor_is_never_given_to_another(tmp_path):
    assert run(tmp_path, INSPECT) == ["compiling", ANSWER]
    assert run(tmp_path, INSPECT, NUMBA_CPU_NAME="generic") == ["compiling", ANSWER]


def test_an_edit_to_a_file_that_a_kernel_imports_takes_effect(tmp_path, copy):
    assert run(tmp_path, INSPECT) == ["compiling", ANSWER]
    source = copy / "kernels" / "arguments.py"
    before = source.stat()
    source.write_text(source.read_text().replace("LARGEST_COORDINATE = 1e150", "LARGEST_COORDINATE = 1e152"))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))

    assert run(tmp_path, INSPECT) == ["compiling", "4"]


def test_every_kernel_file_is_part_of_the_cache_key(copy, monkeypatch):
    monkeypatch.setattr(native, "__file__", str(copy / "kernels" / "toolchain" / "native.py"))
    sources, digests = list((copy / "kernels").rglob("*.py")), {native._source_digest()}
    for source in sources:
        source.write_text(source.read_text() + "\n")
        digests.add(native._source_digest())

    assert len(digests) == len(sources) + 1


def test_an_upgrade_under_a_running_process_leaves_no_wrong_code_in_the_cache(tmp_path, copy):
    upgrade = """
from pathlib import Path
source = Path("kdstore/kernels/arguments.py")
source.write_text(source.read_text().replace("LARGEST_COORDINATE = 1e150", "LARGEST_COORDINATE = 1e152"))
"""
    assert run(tmp_path, upgrade + INSPECT) == ["compiling", ANSWER]
    assert cached(tmp_path) == []
    assert run(tmp_path, INSPECT) == ["compiling", "4"]


def test_a_damaged_cache_file_is_compiled_again(tmp_path):
    run(tmp_path, INSPECT)
    wholes = {file: file.read_bytes() for file in cached(tmp_path)}
    assert sorted(file.suffix for file in wholes) == [".ir", ".o"]
    for is_emptied in (True, False):
        for file, whole in wholes.items():
            file.write_bytes(b"" if is_emptied else whole[:200] + bytes([whole[200] ^ 1]) + whole[201:])
        assert run(tmp_path, INSPECT) == ["compiling", ANSWER]
    assert run(tmp_path, INSPECT) == [ANSWER]


def test_a_read_only_install_works_with_nowhere_to_cache(tmp_path, copy):
    (tmp_path / "cache").touch()  # not even root can make a folder in a file
    contents = sorted(tmp_path.rglob("*"))
    folders = [copy, *(path for path in copy.rglob("*") if path.is_dir())]
    for folder in folders:
        folder.chmod(0o555)
    try:
        assert run(tmp_path, INSPECT + INSPECT) == ["compiling", ANSWER, ANSWER]
        assert sorted(tmp_path.rglob("*")) == contents
    finally:
        for folder in folders:
            folder.chmod(0o755)


def test_a_new_fixed_value_is_folded_in_without_numba(tmp_path, copy):
    (copy / "kernels" / "example.py").write_text(
        "from kdstore.kernels.toolchain.compiler import kernel\n"
        "@kernel\n"
        "def twice(start, stop, first, pair):\n"
        "    return 2 * first + pair[1]\n"
    )

    assert run(tmp_path, FIXED.format("Fixed(3), (0.5, 1)")) == ["compiling", "7", "True"]
    assert run(tmp_path, FIXED.format("4, (0.5, Fixed(-1))")) == ["compiling", "7", "False"]
    assert run(tmp_path, FIXED.format("Fixed(0x1234567), (0.5, Fixed(0))")) == ["compiling", "38177486", "False"]
    if native.target().triple.startswith("x86"):  # where an instruction holds its constant in one piece
        assert any((2 * 0x1234567).to_bytes(4, "little") in file.read_bytes() for file in cached(tmp_path))


def test_processes_that_start_together_compile_once(tmp_path):
    processes = [start(tmp_path, INSPECT) for _ in range(4)]

    assert sorted(word for process in processes for word in words(process)) == [ANSWER] * 4 + ["compiling"]
    assert sorted(file.suffix for file in cached(tmp_path)) == [".ir", ".o"]
    assert run(tmp_path, INSPECT) == [ANSWER]


def test_a_process_killed_while_compiling_leaves_nothing_in_the_way(tmp_path):
    die = "import os\nfrom kdstore.kernels.toolchain import native\nnative._assembly = lambda *_: os._exit(0)\n"
    run(tmp_path, die + INSPECT)
    assert [file.suffix for file in cached(tmp_path)] == [".lock"]

    assert run(tmp_path, INSPECT) == ["compiling", ANSWER]
    assert sorted(file.suffix for file in cached(tmp_path)) == [".ir", ".o"]


def test_a_suspended_process_is_not_waited_for_without_end(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "PATIENCE_SECONDS", 0.1)
    (tmp_path / "code.o.lock").touch()
    with lock.attempt(str(tmp_path / "code.o.lock"), alone=True):
        assert cache.fetch(tmp_path / "code.o", lambda: b"code", lambda: True) == b"code"


def test_only_our_own_long_unused_folders_are_pruned(tmp_path):
    root, ours = tmp_path / "cache" / "kdstore", f"rows.inspect-{'0' * 16}.o"

    def folder(path, file=ours, days=31):
        path.mkdir(parents=True)
        (path / file).touch()
        os.utime(path, (time.time() - days * 24 * 3600,) * 2)
        return path / file

    unused, used = folder(root / ("a" * 16)), folder(root / ("b" * 16))
    cache.read(used)
    kept = [used, folder(root / ("c" * 16), days=29), folder(root / ("d" * 16), "notes.txt"), folder(root / "mine")]
    kept.append(folder(tmp_path / "elsewhere"))
    (root / ("e" * 16)).symlink_to(tmp_path / "elsewhere")
    run(tmp_path, INSPECT)

    assert not unused.parent.exists()
    assert [file for file in kept if not file.exists()] == []


def test_python_explains_the_wait_once_and_only_if_there_is_one(tmp_path):
    script = "logging.root.handlers.clear()\n" + INSPECT + INSPECT.replace("1e151]", "1e151], 'f4'")
    first, second = (start(tmp_path, script).communicate()[1] for _ in range(2))

    assert (first.count("compiling"), first.count("only once"), second.count("compiling")) == (1, 1, 0)


def test_after_compile_ordinary_work_waits_for_nothing(tmp_path, rng):
    work = """
index = kdstore.open("index.h5", "r+")
points = np.random.default_rng(1).random((6000, 3))
index.append(points)
index.delete([5])
index.update({"height": 2.5})
for queries in (points[0], points[:100], points):
    for k in (1, 3, 16, 40):
        index.nearest(queries, k)["height"]
    index.within(queries, 0.01).points
    index.count_within(queries, 0.01)
    index.in_box(queries, queries + 0.01)
index.self_nearest(10)
index.pairs(0.01)
kdstore.build(None, points).nearest(points)
asked = {"x": points[:, 0], "y": points[:, 1], "z": points[:, 2], "height": np.ones(len(points))}
for options in ({"where": "height >= @height"}, {"axes": ["x", "y"]}):
    index.nearest(asked, 3, **options)
    index.within(asked, 0.01, **options)
index.nearest(points, max_distance=0.01, unique=True)
for queries in (points[0], points, None):
    for near in ({"k": 8}, {"k": 16}, {"radius": 0.02}):
        index.aggregate(queries, "height", "max", **near)
        index.aggregate(queries, "distance", "mean", **near)
        index.local_shape(queries, **near)
    index.density(queries, 0.005)
index.aggregate(None, "distance", "mean", k=8, include_self=False, store="spacing")
index.count_pairs([0, 0.01, 0.02])
index.cluster(0.02, 5)
index.thin(0.02)
print("done")
"""
    kdstore.build(tmp_path / "index.h5", rng.random((100_000, 3))).close()
    before = (tmp_path / "index.h5").read_bytes()
    command = "from kdstore.cli import main\nmain(['compile', 'index.h5', 'index.h5'])"

    assert [word for word in run(tmp_path, command) if word != "compiling"] == ["preparing", "3-D", "flat", "ready"]
    assert (tmp_path / "index.h5").read_bytes() == before
    assert run(tmp_path, work) == ["done"]


@pytest.mark.parametrize(
    ("points", "options", "stage"),
    [
        ({"ra": [1.0], "dec": [2.0]}, {}, "2-D sky"),
        ([[1.0]], {"period": 3, "dtype": "float32"}, "1-D flat"),
        ([[1.0] * 12], {"scale": [2] * 12}, "12-D flat"),
    ],
)
def test_compile_takes_an_open_index_of_any_space(points, options, stage):
    index, heard = kdstore.build(None, points, **options), []
    kdstore.compile(index, progress=heard.append)

    assert {progress.stage for progress in heard} == {stage} and len(index) == 1


def test_compile_refuses_a_missing_index_and_a_cache_that_it_cannot_fill(tmp_path, monkeypatch):
    with pytest.raises(kdstore.MissingFileError):
        kdstore.compile(tmp_path / "absent.h5")
    (tmp_path / "file").touch()
    monkeypatch.setattr(native, "_cache_folder", lambda: tmp_path / "file" / "kdstore")
    with pytest.raises(kdstore.StorageError, match="NUMBA_CACHE_DIR"):
        kdstore.compile()


def test_switches_for_debugging_numba_reach_the_users_code_but_not_kernels(tmp_path):
    own = "import numba\nprint(type(numba.njit(lambda: 1)).__name__)\n"
    switches = {"DISABLE_JIT": "1", "DEBUG_JIT": "1", "DEBUGINFO": "1", "BOUNDSCHECK": "1", "OPT": "0"}
    variables = {f"NUMBA_{name}": value for name, value in switches.items()}

    assert run(tmp_path, own + INSPECT + own, **variables) == ["function", "compiling", ANSWER, "function"]
    assert run(tmp_path, INSPECT) == [ANSWER]


def test_the_users_own_numba_code_works_before_and_after_a_compilation(tmp_path):
    own = "import numba\nprint(numba.njit(lambda n: max((np.arange(n) * 2 - 1).sum(), 0))(4))\n"

    assert run(tmp_path, own + INSPECT + own) == ["8", "compiling", ANSWER, "8"]


def test_a_wheel_builds_and_queries_an_index_outside_the_checkout(tmp_path, rng):
    def call(*command, cwd=tmp_path, **options):
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=TESTS.parent)
    (wheel,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    call(sys.executable, "-m", "installer", "--destdir", site, "--no-compile-bytecode", wheel)
    script = "Scripts/kdstore.exe" if sys.platform == "win32" else "bin/kdstore"
    (package,), (program,) = site.rglob("kdstore/__init__.py"), site.rglob(script)
    env = os.environ | {"PYTHONPATH": str(package.parents[1])}
    points = rng.random((500, 3))
    np.save(tmp_path / "points.npy", points)

    assert call(sys.executable, "-c", "import kdstore; print(kdstore.__file__)", env=env).strip() == str(package)
    call(program, "build", "index.h5", "points.npy", env=env)
    rows = call(program, "nearest", "index.h5", "--from", "points.npy", "-k", "3", env=env).splitlines()[1:]
    assert [int(row.split(",")[1]) for row in rows] == brute.nearest(points, points, 3)[1].ravel().tolist()
