"""Every write to an index or an output goes through here, so that tests can crash or fail each one."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from kdstore.errors import from_os_error
from kdstore.system import host


@contextlib.contextmanager
def explained(doing: str) -> Iterator[None]:
    """Turn the operating system's errors into ours. `doing` completes "could not ..."."""
    try:
        yield
    except BrokenPipeError:  # which is no failure: the reader has all that it wants
        raise
    except OSError as error:
        raise from_os_error(error, doing) from error.__cause__


def write(descriptor: int, data: Any, offset: int) -> None:
    """Write all of `data`. Never through a mapping, where a full disk is a SIGBUS."""
    view = memoryview(data).cast("B")
    while view:
        written = host.pwrite(descriptor, view, offset)
        view, offset = view[written:], offset + written


def truncate(descriptor: int, size: int) -> None:
    """Cut a file short. With `host.PINS_MAPPED_FILES`, it must not be mapped."""
    os.ftruncate(descriptor, size)


def sync(descriptor: int) -> None:
    host.sync(descriptor)


def start_writeback(descriptor: int, offset: int, length: int) -> None:
    """Have the disk begin on bytes just written, so that the final sync has little left to wait for."""
    if hasattr(os, "posix_fadvise"):  # on Linux this queues dirty pages, and leaves them cached
        os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)


def rename(folder: int, source: str, target: str, overwrite: bool) -> None:
    host.rename(folder, source, target, overwrite)
