"""The writer lock: an `flock` on a file beside the index, which exists only while someone writes."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator

from kdstore.errors import IndexLockedError
from kdstore.system import disk, signals

POLL_SECONDS = 0.002
_open_locks: set["_LockFile"] = set()


class _LockFile:
    def __init__(self, path: str) -> None:
        self._path = path

    @signals.deferred()
    def open(self) -> None:
        try:
            self.descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except PermissionError:  # another user's, which locks just as well when open for reading
            self.descriptor = os.open(self._path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        _open_locks.add(self)

    def take(self) -> bool:
        """Try to lock the file. It counts only if its last holder hasn't removed it meanwhile."""
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return os.path.samestat(os.fstat(self.descriptor), os.stat(self._path))
        except (BlockingIOError, FileNotFoundError):
            return False

    def close(self) -> None:
        """Let go, and remove the file unless someone else holds it. One with contents was never ours."""
        if self not in _open_locks:  # it is closed already, or this is a forked child
            return
        with signals.deferred():
            with contextlib.suppress(OSError):
                if self.take() and not os.fstat(self.descriptor).st_size:
                    os.unlink(self._path)
            _open_locks.remove(self)
            os.close(self.descriptor)


def _disown_locks() -> None:
    """A forked child must neither release its parent's locks nor keep them after the parent dies."""
    while _open_locks:
        os.close(_open_locks.pop().descriptor)


os.register_at_fork(after_in_child=_disown_locks)


@contextlib.contextmanager
def writer_lock(path: str, timeout: float) -> Iterator[None]:
    """Hold the lock on the index at the real path `path`. The system releases it if the process dies."""
    folder, name = os.path.split(path)
    lock_path, deadline = os.path.join(folder, f"{disk.shortened(name)}.lock"), time.monotonic() + timeout
    while True:
        file = _LockFile(lock_path)
        try:
            with disk.explained(f"lock {path} for writing"):
                file.open()
                is_held = file.take()
            if is_held:
                yield
                return
        finally:
            try:
                file.close()
            finally:  # Ctrl-C may have struck before the first call could defer it
                file.close()
        if time.monotonic() >= deadline:
            raise IndexLockedError(
                f"another writer has held {path} for over {timeout:g} s; try again, or raise the timeout"
            )
        time.sleep(POLL_SECONDS)
