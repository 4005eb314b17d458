"""Takes turns among one process's changes to an `Index`. `system.lock` does so among processes."""

import contextlib
import os
import threading
from collections.abc import Iterator

from kdstore.changes.transaction import Transaction
from kdstore.errors import IndexLockedError, IndexStateError


class Writer:
    """Lets one process's calls change one `Index` in turn, and holds their open transaction."""

    def __init__(self) -> None:
        self.transaction: Transaction | None = None
        self._lock, self._process, self._is_in_call = threading.RLock(), os.getpid(), False

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child, whose parent's lock and transaction are not its own."""
        return self._process != os.getpid()

    @contextlib.contextmanager
    def turn(self, timeout: float) -> Iterator[Writer]:
        if not self._lock.acquire(timeout=min(timeout, threading.TIMEOUT_MAX)):
            raise IndexLockedError(f"another thread has been writing to this index for over {timeout:g} s")
        try:
            if self._is_in_call:
                raise IndexStateError(
                    "an index can't be changed by the input or the progress callback of a change to it"
                )
            with self._in_call(True):
                yield self
        finally:
            self._lock.release()

    def between_calls(self) -> contextlib.AbstractContextManager[None]:
        """Let the body of a transaction make calls of its own."""
        return self._in_call(False)

    @contextlib.contextmanager
    def _in_call(self, value: bool) -> Iterator[None]:
        try:
            self._is_in_call = value
            yield
        finally:
            self._is_in_call = not value
