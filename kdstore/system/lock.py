"""Locks on files. They are the system's, so they end with their process and leave nothing behind."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator

from kdstore.errors import IndexLockedError
from kdstore.system import disk, host, signals

POLL_SECONDS = 0.002
_open_locks: set[FileLock] = set()


class FileLock:
    """A lock on whichever file `path` names. `open` it, try to `take` it, and always `close` it.

    It has a descriptor of its own: a lock lasts as long as any map that was made through its descriptor.
    """

    def __init__(self, path: str) -> None:
        self._path = path

    @signals.deferred()
    def open(self) -> None:
        try:
            self.descriptor, self._is_writable = host.open_file(self._path, os.O_RDWR), True
        except PermissionError:  # it can still be replaced or removed, and this keeps its writers out meanwhile
            self.descriptor, self._is_writable = host.open_file(self._path, os.O_RDONLY), False
        _open_locks.add(self)

    def take(self, *, alone: bool = False) -> bool:
        """Try to lock the file against writers, ours and HDF5's, and if `alone`, against HDF5's readers too."""
        if not host.try_lock(self.descriptor, self._path, self._is_writable, alone):
            return False
        try:
            # The last holder may have put another file in its place.
            return os.path.samestat(os.fstat(self.descriptor), host.status(None, self._path))
        except FileNotFoundError:
            return False

    def close(self) -> None:
        if self in _open_locks:  # unless it is closed already, or this is a forked child
            with signals.deferred():
                _open_locks.remove(self)
                host.close_lock(self.descriptor)


def _disown_locks() -> None:
    """A forked child must neither release its parent's locks nor keep them after the parent dies."""
    while _open_locks:
        os.close(_open_locks.pop().descriptor)


host.at_fork(after_in_child=_disown_locks)


@contextlib.contextmanager
def attempt(path: str, *, alone: bool = False) -> Iterator[bool]:
    """Hold the lock on `path` if it is free, and yield whether it was."""
    lock = FileLock(path)
    try:
        with disk.explained(f"lock {path} for writing"):
            lock.open()
            is_held = lock.take(alone=alone)
        yield is_held
    finally:
        try:
            lock.close()
        finally:  # Ctrl-C may have struck before the first call could defer it
            lock.close()


@contextlib.contextmanager
def writer_lock(path: str, timeout: float) -> Iterator[None]:
    """Be the one writer of the file at `path`, under whatever names it has."""
    deadline = time.monotonic() + timeout
    while True:
        with attempt(path) as is_held:
            if is_held:
                yield
                return
        if time.monotonic() >= deadline:
            raise IndexLockedError(
                f"another writer has held {path} for over {timeout:g} s: kdstore, or HDF5 software such as h5py "
                "that has it open for writing; close that and try again, or raise the timeout"
            )
        time.sleep(POLL_SECONDS)


@contextlib.contextmanager
def replacer_lock(path: str, timeout: float) -> Iterator[Callable[[], None]]:
    """Be the one writer, in order to put another file at `path`. Call what this yields just before the rename.

    Where an open file can't be replaced, that closes the lock's descriptor, and keeps writers out by other means.
    """
    with contextlib.ExitStack() as stand_in, contextlib.ExitStack() as held:
        held.enter_context(writer_lock(path, timeout))

        def let_go() -> None:
            if host.PINS_MAPPED_FILES:
                stand_in.enter_context(host.keeping_writers_out(path))
                held.close()

        yield let_go
