"""The writer's lock is on the index itself: other programs and other names meet it, and no lock file matters."""

import os

import h5py
import pytest
from storage_checks import beside, expected, finish, labelled, plain_contents, start, stored

import kdstore

HOLD_WITH_H5PY = """
    with h5py.File(path, sys.argv[2]):
        print("open")
        sys.stdin.read()
"""
CHANGES = {
    "append": lambda index: index.append(labelled([100])),
    "delete": lambda index: index.delete([0]),
    "rebalance": lambda index: index.rebalance(),
}


@pytest.fixture(autouse=True)
def index(path, monkeypatch):
    monkeypatch.delenv("HDF5_USE_FILE_LOCKING", raising=False)
    kdstore.build(path, labelled(range(100)))
    return kdstore.open(path, "r+", timeout=0.02)


@pytest.fixture
def link(path):
    os.link(path, path.with_name("link.h5"))
    return path.with_name("link.h5")


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_refused_while_h5py_could_undo_it(index, path, change):
    with start(HOLD_WITH_H5PY, path, "r+") as holder:
        assert holder.stdout.readline() == "open\n"
        with pytest.raises(kdstore.IndexLockedError, match="h5py"):
            CHANGES[change](index)

    assert index.append(labelled([100])) == range(100, 101)
    assert stored(path) == plain_contents(path) == expected(range(101))


def test_an_append_waits_for_h5py_and_outlives_it(path, monkeypatch):
    with start(HOLD_WITH_H5PY, path, "r+") as holder, monkeypatch.context() as patch:
        assert holder.stdout.readline() == "open\n"
        patch.setattr("time.sleep", lambda _: holder.stdin.close())  # it lets go only once the append is waiting
        kdstore.open(path, "r+").append(labelled([100]))

    assert stored(path) == plain_contents(path) == expected(range(101))


def test_h5py_may_read_during_a_change_but_not_write(index, path):
    with index.transaction():
        index.append(labelled([100]))
        assert plain_contents(path) == expected(range(100))
        with pytest.raises(OSError, match="lock"):
            h5py.File(path, "r+")

    assert stored(path) == expected(range(101))


def test_an_h5py_reader_holds_up_no_change(index, path):
    with start(HOLD_WITH_H5PY, path, "r") as holder:
        assert holder.stdout.readline() == "open\n"
        for change in CHANGES.values():
            change(index)

    assert stored(path) == expected(range(1, 101))


@pytest.mark.parametrize("change", CHANGES)
def test_a_writer_keeps_out_one_that_comes_through_a_hard_link(index, path, link, change):
    with index.transaction():
        index.delete([1])
        with pytest.raises(kdstore.IndexLockedError):
            CHANGES[change](kdstore.open(link, "r+", timeout=0.02))

    assert stored(path) == stored(link) == expected([0, *range(2, 100)])


def test_writers_through_two_hard_links_take_turns_across_rebalances(path, link):
    script = """
        index, base = kdstore.open(path, "r+", timeout=None), int(sys.argv[2])
        print("ready")
        input()
        for number in range(base, base + 12):
            print(index.append(labelled([number])).start)
            if number % 4 == 1:
                index.rebalance()
    """
    writers = {1000: start(script, path, 1000), 2000: start(script, link, 2000)}
    assert [writer.stdout.readline() for writer in writers.values()] == ["ready\n"] * 2
    for writer in writers.values():
        print(file=writer.stdin, flush=True)

    wanted = expected(range(100))
    for base, writer in writers.items():
        wanted |= zip(map(int, finish(writer).split()), expected(range(base, base + 12)).values(), strict=True)
    assert len(wanted) == 124 and stored(path) == wanted and path.samefile(link)


def test_a_lock_file_that_the_writer_may_not_open_is_not_in_its_way(path):
    path.with_name("index.h5.lock").touch(mode=0)  # as another user's is, under umask 077
    script = """
        import ctypes
        if sys.platform == "linux":  # give up every capability, or root could open anything
            ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())
        kdstore.open(path, "r+", timeout=0.02).append(labelled([100]))
    """
    finish(start(script, path))

    assert stored(path) == expected(range(101))


def test_a_killed_writer_leaves_no_lock_file(index, path):
    script = """
        os.umask(0o077)
        index = kdstore.open(path, "r+")
        with index.transaction():
            index.delete([0])
            os._exit(0)
    """
    finish(start(script, path))

    assert beside(path) == [] and index.delete([0]) == 1


def test_a_callers_own_lock_file_is_neither_waited_for_nor_touched(index, path):
    import fcntl

    own = path.with_name("index.h5.lock")
    with own.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        for change in CHANGES.values():
            change(index)
        assert os.path.samestat(os.fstat(file.fileno()), own.stat())

    assert stored(path) == expected(range(1, 101))
