"""Every change to an index file goes through here, so that tests can crash or fail each one."""

import contextlib
import errno
import fcntl
import os
import uuid
from collections.abc import Iterator
from typing import Any

from kdstore.errors import from_os_error
from kdstore.system import signals


@contextlib.contextmanager
def explained(doing: str) -> Iterator[None]:
    """Turn the operating system's errors into ours. `doing` completes "could not ..."."""
    try:
        yield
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


def shortened(name: str) -> str:
    """Return as much of a file's name as leaves room for a suffix."""
    return os.fsencode(name)[:230].decode(errors="ignore")


class Folder(contextlib.AbstractContextManager["Folder"]):
    """The folder of the index at the real path `path`. Only the holder of its writer lock may change it."""

    def __init__(self, path: str) -> None:
        folder, self.name = os.path.split(path)
        self.descriptor = os.open(folder, os.O_RDONLY)
        # Two more names exist for a moment while a file is replaced, and stay if the writer is killed then.
        self.incoming, self.outgoing = (f".{shortened(self.name)}.kdstore-{role}" for role in ("new", "old"))

    def __exit__(self, *_: object) -> None:
        os.close(self.descriptor)

    def remove(self, *names: str) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                os.unlink(name, dir_fd=self.descriptor)

    @signals.deferred()
    def clear_leftovers(self) -> None:
        self.remove(self.incoming, self.outgoing)

    def sync(self) -> None:
        try:
            sync(self.descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems can't sync a folder
                raise


class NewFile(contextlib.AbstractContextManager["NewFile"]):
    """A file that takes its name only once it is complete and synced.

    Where the system allows, it has no name at all until then, so not even a kill leaves anything behind.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._draft_name: str | None = None
        if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                self.descriptor = os.open(".", os.O_TMPFILE | os.O_RDWR, 0o666, dir_fd=folder.descriptor)
                return
        self._draft_name = f".kdstore-{uuid.uuid4().hex}.tmp"
        self.descriptor = os.open(self._draft_name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o666, dir_fd=folder.descriptor)

    def __exit__(self, *_: object) -> None:
        os.close(self.descriptor)
        if self._draft_name:
            self._folder.remove(self._draft_name)

    def seal(self) -> None:
        """Make the contents durable. A file that this will replace passes on its mode and owner."""
        with contextlib.suppress(OSError):  # there may be none, and only root may give a file away
            old = os.stat(self._folder.name, dir_fd=self._folder.descriptor)
            os.fchmod(self.descriptor, old.st_mode & 0o7777)
            os.fchown(self.descriptor, -1, old.st_gid)
            os.fchown(self.descriptor, old.st_uid, -1)
        sync(self.descriptor)

    def publish(self, overwrite: bool) -> None:
        """Give the sealed file its name, durably. If that fails, the name means what it did before."""
        folder, at = self._folder, self._folder.descriptor
        folder.clear_leftovers()
        replaces = overwrite and os.access(folder.name, os.F_OK, dir_fd=at)
        try:
            if not self._draft_name:
                os.link(f"/proc/self/fd/{self.descriptor}", folder.incoming, dst_dir_fd=at)
            if replaces:
                with contextlib.suppress(OSError):  # a file system with no links offers no way back
                    os.link(folder.name, folder.outgoing, src_dir_fd=at, dst_dir_fd=at)
            rename(at, self._draft_name or folder.incoming, folder.name, overwrite)
            folder.sync()
        except BaseException:
            with contextlib.suppress(OSError):
                self._withdraw(replaces)
            raise
        finally:
            folder.clear_leftovers()

    def _withdraw(self, replaced: bool) -> None:
        folder = self._folder
        if os.path.samestat(os.fstat(self.descriptor), os.stat(folder.name, dir_fd=folder.descriptor)):
            if replaced:
                rename(folder.descriptor, folder.outgoing, folder.name, overwrite=True)
            else:
                folder.remove(folder.name)
            folder.sync()
