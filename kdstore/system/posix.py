"""What differs between systems, as Linux and macOS have it. `windows` has the same names; use either as `host`."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import signal
import struct
import weakref
from collections.abc import Iterator, Sequence
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from kdstore.system.dacl import Dacl

PINS_MAPPED_FILES = False  # whether a file that anyone has mapped can be neither replaced nor truncated
RENAMES_DURABLY = False  # whether a rename needs no sync of its folder afterwards
HAS_MODES = True  # whether owners, groups and modes say who may use a file
HAS_LASTING_INODES = True  # whether no other file can have the number of one that is mapped. On FAT, Windows's can
EXPANDS_WILDCARDS = True  # whether the shell does
STOPS: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
ALARMS: tuple[int, ...] = (signal.SIGALRM,)
RANDOM, NORMAL, WILL_NEED, DONT_NEED = mmap.MADV_RANDOM, mmap.MADV_NORMAL, mmap.MADV_WILLNEED, mmap.MADV_DONTNEED

_FIRST_BYTE = struct.Struct("hhqqi4x")  # C's struct flock: kind, whence, start, length and process
_NO_ROOM = (
    "the process has no room for another memory map; keep fewer open indexes and their results, "
    "or raise vm.max_map_count or ulimit -v"
)

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

pread, pwrite, advise, at_fork = os.pread, os.pwrite, _libc.madvise, os.register_at_fork


def open_file(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)  # a named pipe must fail, not wait


def create_file(folder: int, name: str, mode: int, replaced: "Dacl | None", sources: Sequence["Dacl"]) -> int:
    """Open a file that must be new. It allows no more than `mode` does, or on Windows, than `restrict` would."""
    return os.open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode, dir_fd=folder)


def temporary_file(folder: str | os.PathLike[str] | None = None, buffering: int = -1) -> IO[bytes]:
    """Return a file that nobody else can open, and that vanishes even after a kill."""
    import tempfile

    return tempfile.TemporaryFile(dir=folder, buffering=buffering)


def grow_sparsely(descriptor: int, size: int) -> None:
    """Give an empty file a size, but no room on the disk until it is written to."""
    os.ftruncate(descriptor, size)


def open_folder(path: str) -> int:
    return os.open(path, os.O_RDONLY)


def status(folder: int | None, name: str) -> os.stat_result:
    return os.stat(name, dir_fd=folder)


def exists(folder: int | None, name: str) -> bool:
    return os.access(name, os.F_OK, dir_fd=folder)


def remove(folder: int, name: str) -> None:
    os.unlink(name, dir_fd=folder)


def link(folder: int, source: str, target: str) -> None:
    os.link(source, target, src_dir_fd=folder, dst_dir_fd=folder)


def rename(folder: int, source: str, target: str, overwrite: bool) -> None:
    if not overwrite:
        try:  # a link fails if the name is taken, with no window for a race
            link(folder, source, target)
            return
        except OSError:  # or the file system has no links
            if exists(folder, target):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST)) from None
    os.replace(source, target, src_dir_fd=folder, dst_dir_fd=folder)


def sync(descriptor: int) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync stops at the drive's cache
        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    else:
        os.fsync(descriptor)


def try_lock(descriptor: int, path: str, is_writable: bool, alone: bool) -> bool:
    """Try to lock a file against writers, ours and HDF5's, and if `alone`, against HDF5's readers too.

    HDF5 holds an exclusive `flock` while a file is open for writing, and a shared one while it is open for
    reading. So a shared one keeps out just its writers. Our own take turns by a lock of another family.
    """
    is_shared = hasattr(fcntl, "F_OFD_SETLK") and not alone
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        if is_shared:
            kind = fcntl.F_WRLCK if is_writable else fcntl.F_RDLCK
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FIRST_BYTE.pack(kind, os.SEEK_SET, 0, 1, 0))
    except BlockingIOError:
        return False
    return True


def close_lock(descriptor: int) -> None:
    os.close(descriptor)


def keeping_writers_out(path: str) -> contextlib.AbstractContextManager[None]:
    """Stand in for the lock on a file while that is closed, so that it can be replaced. Here it needn't be."""
    return contextlib.nullcontext()


def map_file(owner: object, descriptor: int, start: int, size: int) -> int:
    """Return the address of a read-only map, which lasts as long as `owner`."""
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, start)
    if address == -1:
        number = ctypes.get_errno()
        raise OSError(number, _NO_ROOM if number == errno.ENOMEM else os.strerror(number))
    weakref.finalize(owner, _libc.munmap, address, size).atexit = False
    return address


def has_other_readers(path: str) -> bool:
    """Tell whether another process is known to be in the way of replacing the file."""
    return False


def dacl_of(file: str | int) -> "Dacl | None":
    """Return Windows's list of who may use a path or a descriptor."""
    return None


def restrict(descriptor: int, replaced: "Dacl | None", sources: Sequence["Dacl"]) -> None:
    """Give a new file the list of the one that it replaces, less what `sources` deny. Here `access` goes by modes."""


def memory_limits() -> Iterator[tuple[str, int]]:
    """Yield the process's own limits, each with the field of psutil's `memory_info` that counts against it."""
    import resource

    for field, kind in [("vms", resource.RLIMIT_AS), ("data", resource.RLIMIT_DATA)]:
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield field, limit


def signal_self(number: int) -> None:
    os.kill(os.getpid(), number)


def is_broken_pipe(error: OSError) -> bool:
    """Tell whether an error from writing to standard output means that its reader has gone."""
    return isinstance(error, BrokenPipeError)


def prepare_streams() -> None:
    """Do nothing: the locale says how standard output and standard error are encoded."""


def runtime_symbols() -> dict[str, int]:
    """Return the addresses that kernels may need, where a search of the process wouldn't find the right ones."""
    return {}
