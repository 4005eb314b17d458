"""Every write to an index or an output goes through here, so that tests can crash or fail each one."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from typing import Any

from kdstore.errors import from_os_error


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
        written = os.pwrite(descriptor, view, offset)
        view, offset = view[written:], offset + written


def truncate(descriptor: int, size: int) -> None:
    os.ftruncate(descriptor, size)


def sync(descriptor: int) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync stops at the drive's cache
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fsync(descriptor)


def start_writeback(descriptor: int, offset: int, length: int) -> None:
    """Have the disk begin on bytes just written, so that the final sync has little left to wait for."""
    if hasattr(os, "posix_fadvise"):  # on Linux this queues dirty pages, and leaves them cached
        os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)


def rename(folder: int, source: str, target: str, overwrite: bool) -> None:
    if not overwrite:
        try:  # a link fails if the name is taken, with no window for a race
            os.link(source, target, src_dir_fd=folder, dst_dir_fd=folder)
            return
        except OSError:  # or the file system has no links
            if os.access(target, os.F_OK, dir_fd=folder):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST)) from None
    os.replace(source, target, src_dir_fd=folder, dst_dir_fd=folder)
