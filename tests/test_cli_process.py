"""What only a real process shows: pipes, signals, terminals and imports."""

import contextlib
import os
import signal
import subprocess
import sys
from subprocess import PIPE

import numpy as np
import pytest

import kdstore

KDSTORE = [sys.executable, "-m", "kdstore"]


@pytest.fixture(autouse=True)
def grid(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = np.divmod(np.arange(22_500), 150)
    kdstore.build("grid.h5", {"x": x, "y": y, "name": ["\x1b[2Jwiped"] * len(x)})


def run(*arguments, **options):
    return subprocess.run([*KDSTORE, *arguments], capture_output=True, text=True, **options)


def on_a_terminal(*arguments):
    import pty
    import termios

    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    with subprocess.Popen([*KDSTORE, *arguments], stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # how Linux says that the other end has closed
            while more := os.read(ours, 4096):
                shown += more
    os.close(ours)
    assert process.returncode == 0
    return shown.decode()


def test_queries_come_from_standard_input():
    result = run("nearest", "grid.h5", "--from", "-", "--columns", "x", input="y x\n3 2.25\n")

    assert result.stdout == "query,id,distance,x\n0,303,0.25,2\n"
    assert "standard input: text separated by" in result.stderr


@pytest.mark.parametrize("command", ["pairs grid.h5 --radius 300 -q", "info grid.h5", "--help"])
def test_a_closed_pipe_ends_the_command_quietly(command):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*KDSTORE, *command.split()], stdout=writer, stderr=PIPE)
    os.close(writer)

    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_under_standard_output_is_one_line():
    with open("/dev/full", "wb") as full:
        result = subprocess.run([*KDSTORE, "export", "grid.h5", "-q"], stdout=full, stderr=PIPE, text=True)

    assert (result.returncode, result.stderr) == (1, "kdstore: error: standard output: No space left on device\n")


@pytest.mark.parametrize(("number", "said"), [(signal.SIGINT, b"kdstore: interrupted\n"), (signal.SIGTERM, b"")])
@pytest.mark.parametrize("command", ["build new.h5 - --memory 1MB -q", "nearest grid.h5 --from - -o out.csv -q"])
def test_a_signal_stops_the_command_and_leaves_no_files(command, number, said):
    def hear_ctrl_c():  # a test run in the background inherits it as ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen([*KDSTORE, *command.split()], stdin=PIPE, stderr=PIPE, preexec_fn=hear_ctrl_c) as process:
        process.stdin.write(b"x,y\n" + b"1.0000000001,2.0000000001\n" * 250_000)  # returns once most is read
        process.stdin.flush()
        process.send_signal(number)
        process.stdin.close()

        assert (process.stderr.read(), process.wait()) == (said, 128 + number)
    assert os.listdir() == ["grid.h5"]


def test_ctrl_c_inside_a_callback_from_c_is_not_lost():
    program = """
import ctypes, signal, time, kdstore.cli
signal.signal(signal.SIGINT, signal.default_int_handler)
callback = ctypes.CFUNCTYPE(None)(lambda: signal.raise_signal(signal.SIGINT))
kdstore.Index.verify = lambda _: (callback(), time.sleep(30))
kdstore.cli.main(["verify", "grid.h5"])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert (result.returncode, result.stderr) == (130, "kdstore: interrupted\n")


def test_a_terminal_gets_progress_bars_and_no_control_codes_from_cells():
    assert "building" in on_a_terminal("rebalance", "grid.h5")
    assert "\N{REPLACEMENT CHARACTER}[2Jwiped" in on_a_terminal("nearest", "grid.h5", "--point", "0,0")


def test_compiling_is_explained_once(tmp_path):
    command = "box", "grid.h5", "--low", "0,0", "--high", "1,1", "--count"
    first, second = (run(*command, env={**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}) for _ in range(2))

    assert first.stdout == second.stdout == "query,count\n0,4\n"
    assert (first.stderr.count("only once"), second.stderr) == (1, "")


@pytest.mark.parametrize(
    ("command", "also_absent"),
    [("--help", {"pyarrow"}), ("info grid.h5", {"pyarrow"}), ("nearest grid.h5 --point 1,2 --columns x", set())],
)
def test_quick_commands_import_nothing_slow(command, also_absent):
    run(*command.split())  # compiles, if it must
    result = run(*command.split(), env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}

    assert result.returncode == 0
    assert "click" in imported
    assert not imported & {"numba", "h5py", "pandas", "tqdm", "matplotlib", "pyarrow.compute", *also_absent}


def test_the_extras_are_imported_when_they_are_first_named():
    program = "import sys, kdstore; print('kdstore.plot' in sys.modules, kdstore.plot.__name__, hasattr(kdstore, 'no'))"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert result.stdout == "False kdstore.plot False\n"
