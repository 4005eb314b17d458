"""A crash, a full disk or Ctrl-C at any step of any change leaves the old state or the new one."""

import contextlib
import errno
import gc
import itertools
import os
import signal
import stat
import sys
import warnings
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from storage_checks import beside, contents, expected, finish, labelled, plain_contents, start, stored

import kdstore
from kdstore.changes import policy
from kdstore.system import disk, host

SEAM = ["write", "truncate", "sync", "rename"]
BASE = expected(range(400))


def prepare(path):
    """Make an index of two segments, in which 30 more points call for a merge of the later ones."""
    kdstore.build(path, labelled(range(370))).append(labelled(range(370, 400)))


def writer(path, **options):
    return kdstore.open(path, "r+", workers=1, **options)


def mixed(path):
    with writer(path, auto_rebalance=False) as index, index.transaction():
        index.append(labelled(range(400, 410)))
        index.delete([5, 380, 405])


def repacking(path):
    with mock.patch.object(policy, "needs_repacking", return_value=True):
        mixed(path)


def without(ids, rows=BASE):
    return {i: row for i, row in rows.items() if i not in ids}


def update(ids, **options):
    """Return a change that sets a column and adds one."""
    after = {i: (*row[:2], -1, row[3], "new") if i in ids else (*row, None) for i, row in BASE.items()}
    return Change(lambda path: writer(path, **options).update({"number": -1, "mark": "new"}, list(ids)), BASE, after)


class Change(NamedTuple):
    run: object
    before: dict | None
    after: dict


CHANGES = {
    "build": Change(lambda path: kdstore.build(path, labelled(range(400)), workers=1), None, BASE),
    "spilled build": Change(
        lambda path: kdstore.build(path, labelled(range(400)), memory=30_000, workers=1), None, BASE
    ),
    "overwrite": Change(
        lambda path: kdstore.build(path, labelled(range(50)), overwrite=True), BASE, expected(range(50))
    ),
    "append": Change(
        lambda path: writer(path, auto_rebalance=False).append(labelled([400])), BASE, expected(range(401))
    ),
    "delete": Change(lambda path: writer(path).delete([5, 380]), BASE, without({5, 380})),
    "transaction": Change(mixed, BASE, without({5, 380, 405}, expected(range(410)))),
    "repack": Change(repacking, BASE, without({5, 380, 405}, expected(range(410)))),
    "merge": Change(lambda path: writer(path).append(labelled(range(400, 430))), BASE, expected(range(430))),
    "reclaim": Change(lambda path: writer(path).delete(range(200)), BASE, without(range(200))),
    "patch": update([5, 380]),
    "spilled update": update(range(0, 400, 2), memory=16_000),
    "drop": Change(lambda path: writer(path).drop_columns("name"), BASE, {i: row[:3] for i, row in BASE.items()}),
    "replace": Change(
        lambda path: writer(path).append(labelled([400]), replace="number < 3"), BASE, expected(range(3, 401))
    ),
    "rebalance": Change(lambda path: writer(path).rebalance(), BASE, BASE),
}


@pytest.fixture(scope="module", autouse=True)
def compiled(tmp_path_factory):
    """Make every change once. The cache of kernels is written through the seam too, and would count as steps."""
    for change in CHANGES.values():
        path = tmp_path_factory.mktemp("compiled") / "index.h5"
        if change.before:
            prepare(path)
        change.run(path)


@pytest.fixture(params=CHANGES)
def change(request, path):
    if CHANGES[request.param].before:
        prepare(path)
    return CHANGES[request.param]


@contextlib.contextmanager
def intercepted(before):
    """Call `before(name, *arguments)` ahead of everything that goes through the seam."""

    def wrap(name, real):
        def call(*arguments, **options):
            before(name, *arguments)
            return real(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in SEAM:
            patch.setattr(disk, name, wrap(name, getattr(disk, name)))
        yield


class ModelDisk:
    """Follows the seam, and knows what a power cut could leave at the path: any of the unsynced steps."""

    def __init__(self, path):
        self._held = []  # so that no inode number is used twice
        self._random = np.random.default_rng(0)
        self.names = [self._inode(os.open(path, os.O_RDONLY)) if path.exists() else None]  # the first is durable
        self._synced = {self.names[0]: path.read_bytes()} if path.exists() else {}
        self._pending = {}

    def _inode(self, descriptor):
        self._held.append(descriptor)
        return os.fstat(descriptor).st_ino

    def close(self):
        for descriptor in self._held:
            os.close(descriptor)

    def step(self, name, descriptor, *arguments):
        status = os.fstat(descriptor)
        if name == "rename":
            self.names.append(os.stat(arguments[0], dir_fd=descriptor).st_ino)
        elif stat.S_ISDIR(status.st_mode):
            self.names = self.names[-1:]
        elif name == "sync":
            self._synced[status.st_ino] = self._applied(status.st_ino, self._pending.pop(status.st_ino, []))
        else:
            if status.st_ino not in self._pending:
                self._inode(os.dup(descriptor))
            step = (bytes(arguments[0]), arguments[1]) if name == "write" else (None, arguments[0])
            self._pending.setdefault(status.st_ino, []).append(step)

    def _applied(self, inode, steps):
        image = bytearray(self._synced.get(inode, b""))
        for data, offset in steps:
            image += bytes(max(offset - len(image), 0))
            image[offset : len(image) if data is None else offset + len(data)] = data or b""
        return bytes(image)

    def outcomes(self):
        """Yield (contents or None, whether the superblock is torn)."""
        for inode in self.names:
            if inode is None:
                yield None, False
                continue
            steps = self._pending.get(inode, [])
            shuffled = [steps[number] for number in self._random.permutation(len(steps))]
            for survivors in [[], steps, steps[-1:], shuffled[: len(steps) // 2]]:
                yield self._applied(inode, survivors), False
            for data, offset in steps[-1:]:
                if offset == 0:
                    for cut in (29, 37, 45):
                        yield self._applied(inode, [(data[:cut], 0)]), True
                        yield self._applied(inode, [(data[cut:], cut)]), True
                    yield self._applied(inode, [(bytes(len(data)), 0)]), True


def with_one_more(index, rows):
    """Append a row, and return all that there should then be."""
    [(i, row)] = expected(index.append(labelled([index.next_id]))).items()
    return rows | {i: (*row, None)[: 2 + len(index.columns)]}


def test_a_power_cut_at_any_step_leaves_the_old_state_or_the_new(change, path):
    images = {}

    def step(*call):
        model.step(*call)
        images.update(model.outcomes())

    with contextlib.closing(ModelDisk(path)) as model, intercepted(step):
        change.run(path)
    final = {image for image, _ in model.outcomes()}
    assert final == {path.read_bytes()}, "once the call returns, nothing is left to chance"

    old, new, copy = change.before, change.after, path.with_name("crashed.h5")
    assert (None in images) == (old is None)
    images.pop(None, None)
    for number, (image, is_torn) in enumerate(images.items()):
        copy.write_bytes(image)
        with writer(copy, auto_rebalance=False) as index:
            rows = contents(index)
            assert rows in (old, new)
            if not is_torn:
                assert plain_contents(copy) == rows
            if is_torn or number % 8 == 0:  # the next writer needs no recovery step
                rows = with_one_more(index, rows)
                assert plain_contents(copy) == rows
            index.verify()


@pytest.fixture
def quick_collections():
    """Keep the garbage collector from going through all that earlier tests have loaded, at every step."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.parametrize("failure", ["full disk", "Ctrl-C"])
def test_a_failure_at_any_step_changes_nothing(quick_collections, change, path, failure):
    original = path.read_bytes() if path.exists() else None
    old, new = change.before, dict(change.after)
    for failing in itertools.count():
        steps = itertools.count()

        def fail(name, *_, failing=failing, steps=steps):
            step = next(steps)
            if step == failing and failure == "Ctrl-C":
                raise KeyboardInterrupt
            # Once the disk is full, the syncs that would tidy up fail too.
            if step == failing or (step > failing and failure == "full disk" and name == "sync"):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with intercepted(fail), warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            try:
                change.run(path)
                wanted = new
            except kdstore.StorageError as error:
                assert error.errno == errno.ENOSPC and "No space left" in str(error)
                wanted = old
            except KeyboardInterrupt as interrupt:
                wanted = new if "is committed" in str(getattr(interrupt, "__notes__", "")) else old
        assert beside(path) == []
        if next(steps) <= failing:
            break
        if wanted is new and failure != "Ctrl-C":
            assert [warning.category for warning in heard] == [kdstore.RebalanceWarning]
        if wanted is None:
            assert not path.exists()
        elif path.read_bytes() != original:
            assert stored(path) == plain_contents(path) == wanted
            if host.PINS_MAPPED_FILES:  # an exception's frames may still hold a map
                gc.collect()
            path.write_bytes(original)
        else:
            assert wanted is old
    assert failing > 5 and stored(path) == new


def test_a_writer_carries_on_after_a_failed_flip_that_a_reader_saw(path):
    index = kdstore.build(path, labelled(range(400)))
    readers, syncs = [], itertools.count()

    def fail(name, *_):
        if name == "sync" and next(syncs) == 1:
            readers.append(kdstore.open(path))
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    with intercepted(fail), pytest.raises(kdstore.StorageError):
        index.append(labelled([999]))

    assert index.append(labelled([400, 401])) == range(400, 402)
    assert readers[0].get(400)["number"] == 999
    readers[0].refresh()
    assert contents(readers[0]) == plain_contents(path) == expected(range(402))


def test_an_append_makes_sure_of_a_rename_that_a_killed_writer_never_synced(path):
    prepare(path)
    with contextlib.closing(ModelDisk(path)) as model, intercepted(model.step):
        model.names.insert(0, None)
        writer(path).append(labelled([400]))

    assert {image for image, _ in model.outcomes()} == {path.read_bytes()}


def test_a_file_size_limit_is_an_error_and_loses_nothing(path):
    prepare(path)
    script = """
        import errno, resource
        index = kdstore.open(path, "r+")
        index.append(labelled([400]))
        size, many = os.path.getsize(path), labelled(range(401, 9000))
        for limit, call in [
            (size + 5000, lambda: index.append(many)),
            (5000, index.rebalance),
            (5000, lambda: kdstore.build(path, many, overwrite=True)),
            (5000, lambda: kdstore.build(path, many, overwrite=True, memory=SMALL_MEMORY)),
        ]:
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            try:
                call()
            except kdstore.StorageError as error:
                print(errno.errorcode[error.errno], os.path.getsize(path) - size)
    """
    kdstore.build(None, labelled(range(9000)))  # so that no kernel has to be cached under the limit

    assert finish(start(script, path)).splitlines() == ["EFBIG 0"] * 4
    assert stored(path) == expected(range(401)) and beside(path) == []


def test_kill_9_at_any_step_leaves_nothing_in_the_way(tmp_path):
    script = """
        import itertools, pathlib, signal
        from test_crashes import CHANGES, intercepted, prepare
        path = pathlib.Path(path)
        for name in ["build", "overwrite", "append", "patch", "rebalance"]:
            change, steps = CHANGES[name], []
            prepare(path)
            original = path.read_bytes()
            if not change.before:
                path.unlink()
            with intercepted(lambda *_: steps.append(0)):
                change.run(path)
            path.unlink()
            for fatal in {*range(0, len(steps), 6), *range(len(steps) - 5, len(steps))}:
                target = path.parent / f"{name}-{fatal}" / "index.h5"
                target.parent.mkdir()
                if change.before:
                    target.write_bytes(original)
                if not os.fork():
                    count = itertools.count()
                    with intercepted(lambda *_: next(count) == fatal and os.kill(os.getpid(), signal.SIGKILL)):
                        change.run(target)
                    os._exit(0)
                assert os.wait()[1] == signal.SIGKILL
    """
    finish(start(script, tmp_path / "first.h5"))

    folders = list(tmp_path.iterdir())
    for folder in folders:
        path, change = folder / "index.h5", CHANGES[folder.name.split("-")[0]]
        if not path.exists():
            assert change.before is None
            change.run(path)
        rows = stored(path)
        assert rows == plain_contents(path) and rows in (change.before, change.after)
        with writer(path, timeout=0) as index:
            rows = with_one_more(index, rows)
        assert stored(path) == rows and beside(path) == []
    assert len(folders) > 30


def test_kill_9_at_random_moments_loses_no_acknowledged_point(path):
    kdstore.build(path, labelled(range(10)))
    script = """
        import signal
        kdstore.open(path, "r+").append(labelled(range(10, 20)))
        for delay in np.random.default_rng(0).uniform(0, 0.06, 25):
            if not (child := os.fork()):
                index = kdstore.open(path, "r+")
                while True:
                    ids = index.append(labelled(range(index.next_id, index.next_id + 10)))
                    os.write(1, b"%d " % ids.stop)
                    if ids.stop % 70 == 0:
                        index.rebalance()
            time.sleep(delay)
            os.kill(child, signal.SIGKILL)
            assert os.wait()[1] == signal.SIGKILL
            kdstore.open(path).verify()
    """
    acknowledged = [int(word) for word in finish(start(script, path)).split()]

    rows = stored(path)
    assert acknowledged == sorted(set(acknowledged)) and len(rows) >= max(acknowledged, default=20)
    assert len(rows) % 10 == 0 and rows == plain_contents(path) == expected(range(len(rows)))


def test_ctrl_c_stops_a_build_or_a_rebalance_and_leaves_no_trace(path):
    prepare(path)
    original = path.read_bytes()
    script = """
        import itertools, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def wait(progress):
            if progress.stage == "building":
                print("waiting")
                while True:
                    time.sleep(0.01)

        points = np.random.default_rng(0).random((20_000, 2))
        for call in [
            lambda: kdstore.build(path, points, overwrite=True, memory=SMALL_MEMORY, progress=wait),
            lambda: kdstore.open(path, "r+").append(labelled(range(400, 500)), progress=wait),
            lambda: kdstore.open(path, "r+").rebalance(progress=wait),
        ]:
            try:
                call()
            except KeyboardInterrupt:
                print("stopped", os.listdir(os.path.dirname(path)))
    """
    process = start(script, path)
    try:
        for _ in range(3):
            assert process.stdout.readline() == "waiting\n"
            process.send_signal(signal.SIGINT)
            assert process.stdout.readline() == "stopped ['index.h5']\n"
    except BaseException:
        process.kill()
        raise
    finish(process)
    assert path.read_bytes() == original


def test_ctrl_c_at_any_call_in_the_locking_leaves_no_lock(path):
    from kdstore.system import lock, signals

    index = kdstore.build(path, labelled(range(4)))
    previous, tracer = signal.signal(signal.SIGINT, signal.default_int_handler), sys.gettrace()
    try:
        for fatal in itertools.count():
            calls = itertools.count()

            def trace(frame, *_, fatal=fatal, calls=calls):
                if frame.f_code.co_filename in (lock.__file__, signals.__file__) and next(calls) == fatal:
                    signal.raise_signal(signal.SIGINT)

            sys.settrace(trace)
            try:
                index.delete([])
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(tracer)
            assert beside(path) == []
    finally:
        signal.signal(signal.SIGINT, previous)
    assert fatal > 5


def test_ctrl_c_inside_the_hdf5_library_waits_until_it_is_safe(path, monkeypatch):
    from kdstore.store.hdf5 import Overlay

    index, write = kdstore.build(path, labelled(range(40))), Overlay.write
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Overlay, "write", lambda *arguments: signal.raise_signal(signal.SIGINT) or write(*arguments))
            index.append(labelled([99]))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)

    index.append(labelled([40]))
    assert stored(path) == expected(range(41))
