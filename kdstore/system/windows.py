"""What differs between systems, as Windows has it. `posix` has the same names, and says what they are for.

Files are opened through Win32, since Python's own `open` lets nobody rename or remove a file meanwhile.
"""

import contextlib
import ctypes
import errno
import functools
import msvcrt
import os
import signal
import stat
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_size_t, c_uint64, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR
from typing import IO, Any

from kdstore.system import dacl
from kdstore.system.dacl import Dacl

assert sys.platform == "win32"  # which also tells mypy

PINS_MAPPED_FILES = True
RENAMES_DURABLY = True
HAS_MODES = False
HAS_LASTING_INODES = False
EXPANDS_WILDCARDS = False
STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
ALARMS = ()
RANDOM, NORMAL, WILL_NEED, DONT_NEED = range(4)

_READ, _WRITE, _WRITE_ACL = 0x8000_0000, 0x4000_0000, 0x4_0000
_SHARE_ALL = 7
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_TEMPORARY, _MAY_BE_FOLDER, _DELETE_ON_CLOSE = 0x100, 0x200_0000, 0x400_0000
_REPLACE, _WRITE_THROUGH = 1, 8
_AT_ONCE, _EXCLUSIVE = 1, 2
_PAGE_READONLY, _MAP_READ, _ACL = 2, 4, 4
_SET_SPARSE, _SIZE_INFO = 0x900C4, 6
_OWN_TOKEN, _USER_INFO = -4, 1
_IN_USE, _LOCKED, _END_OF_FILE = 32, 33, 38
_NO_ACLS = (1, 50)  # the errors of a file system without them
_FAILED = (None, 0, HANDLE(-1).value)
_MOST_AT_ONCE = 1 << 30  # bytes, since counts have 32 bits
# A lock bars reads and writes of its bytes, so ours lie past any file's end. HDF5 locks all bytes but the last.
_WRITERS_BYTE, _READERS_BYTE = 2**62, 2**64 - 1
_RENAME_PAUSES = (0.001, 0.003, 0.01, 0.02, 0.05, 0.1, 0.2, 0.4)  # seconds. Virus scanners look into new files
_MATHS = "acos asin atan atan2 ceil cos exp exp2 expm1 floor fma fmod hypot log log1p log2 pow round sin sqrt tan trunc"

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_security = ctypes.WinDLL("advapi32", use_last_error=True)


class _Position(ctypes.Structure):  # Win32's OVERLAPPED
    _fields_ = (("status", c_size_t * 2), ("offset", c_uint64), ("event", HANDLE))


class _Attributes(ctypes.Structure):  # Win32's SECURITY_ATTRIBUTES
    _fields_ = (("size", DWORD), ("descriptor", ctypes.c_char_p), ("is_inherited", BOOL))


def _at(offset: int) -> Any:
    return ctypes.byref(_Position(offset=offset))


def _declared(function: Any, result: Any, *arguments: Any) -> Callable[..., Any]:
    """Give a Win32 function its types, and have it raise when it fails."""

    def check(value: Any, *_: Any) -> Any:
        if value in _FAILED:
            raise ctypes.WinError(ctypes.get_last_error())
        return value

    function.restype, function.argtypes, function.errcheck = result, arguments, check
    return function


_create = _declared(_kernel.CreateFileW, HANDLE, LPCWSTR, DWORD, DWORD, c_void_p, DWORD, DWORD, HANDLE)
_reopen = _declared(_kernel.ReOpenFile, HANDLE, HANDLE, DWORD, DWORD, DWORD)
_close = _declared(_kernel.CloseHandle, BOOL, HANDLE)
_read = _declared(_kernel.ReadFile, BOOL, HANDLE, c_void_p, DWORD, c_void_p, c_void_p)
_write = _declared(_kernel.WriteFile, BOOL, HANDLE, c_void_p, DWORD, c_void_p, c_void_p)
_flush = _declared(_kernel.FlushFileBuffers, BOOL, HANDLE)
_control = _declared(_kernel.DeviceIoControl, BOOL, HANDLE, DWORD, c_void_p, DWORD, c_void_p, DWORD, c_void_p, c_void_p)
_set_info = _declared(_kernel.SetFileInformationByHandle, BOOL, HANDLE, DWORD, c_void_p, DWORD)
_move = _declared(_kernel.MoveFileExW, BOOL, LPCWSTR, LPCWSTR, DWORD)
_lock = _declared(_kernel.LockFileEx, BOOL, HANDLE, DWORD, DWORD, DWORD, DWORD, c_void_p)
_unlock = _declared(_kernel.UnlockFileEx, BOOL, HANDLE, DWORD, DWORD, DWORD, c_void_p)
_section = _declared(_kernel.CreateFileMappingW, HANDLE, HANDLE, c_void_p, DWORD, DWORD, DWORD, LPCWSTR)
_map = _declared(_kernel.MapViewOfFile, c_void_p, HANDLE, DWORD, DWORD, DWORD, c_size_t)
_unmap = _declared(_kernel.UnmapViewOfFile, BOOL, c_void_p)
_prefetch = _declared(_kernel.PrefetchVirtualMemory, BOOL, HANDLE, c_size_t, c_void_p, DWORD)
_page_out = _declared(_kernel.VirtualUnlock, BOOL, c_void_p, c_size_t)
_get_acl = _declared(_security.GetFileSecurityW, BOOL, LPCWSTR, DWORD, c_void_p, DWORD, c_void_p)
_get_own_acl = _declared(_security.GetKernelObjectSecurity, BOOL, HANDLE, DWORD, c_void_p, DWORD, c_void_p)
_token_info = _declared(_security.GetTokenInformation, BOOL, HANDLE, DWORD, c_void_p, DWORD, c_void_p)
_sid_length = _declared(_security.GetLengthSid, DWORD, c_void_p)
_set_acl = _declared(_security.SetKernelObjectSecurity, BOOL, HANDLE, DWORD, c_void_p)
_handle = msvcrt.get_osfhandle

_folders: dict[int, str] = {}  # paths by descriptor, since Win32 takes no name relative to one


def _path(folder: int | None, name: str) -> str:
    """Return a path in the form that may be longer than 260 characters."""
    path = os.path.abspath(name if folder is None else os.path.join(_folders[folder], name))
    if path.startswith(("\\\\?\\", "\\\\.\\")):
        return path
    return f"\\\\?\\UNC{path[1:]}" if path.startswith("\\\\") else f"\\\\?\\{path}"


def _open(path: str, access: int, sharing: int, how: int, flags: int = 0, acl: Dacl | None = None) -> int:
    attributes = acl and ctypes.byref(_Attributes(ctypes.sizeof(_Attributes), acl.pack(), False))
    arguments = path, access, sharing, attributes, how, flags, None
    for pause in _RENAME_PAUSES[:3]:  # a name is barred for the moment in which its file is replaced or removed
        with contextlib.suppress(PermissionError):
            return msvcrt.open_osfhandle(_create(*arguments), os.O_NOINHERIT)
        time.sleep(pause)
    return msvcrt.open_osfhandle(_create(*arguments), os.O_NOINHERIT)


def open_file(path: str, flags: int) -> int:
    if os.path.isdir(path := _path(None, path)):  # of which Windows would only say that access is denied
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    return _open(path, _READ | (_WRITE if flags & os.O_RDWR else 0), _SHARE_ALL, _OPEN_EXISTING)


def create_file(folder: int, name: str, mode: int, replaced: Dacl | None, sources: Sequence[Dacl]) -> int:
    """Give the file its list from the start, since whoever had opened it before could go on reading."""
    acl = None
    if replaced or sources:
        with temporary_file(_folders[folder]) as probe:
            usual = dacl_of(probe.fileno())
        if (wanted := dacl.narrowed(replaced or usual, sources, _makers())) and wanted != usual:
            acl = wanted.protected()
    return _open(_path(folder, name), _READ | _WRITE, _SHARE_ALL, _CREATE_NEW, acl=acl)


def temporary_file(folder: str | os.PathLike[str] | None = None, buffering: int = -1) -> IO[bytes]:
    """Share it with nobody. `tempfile` lets others read, and tries names for hours where an ACL forbids writing."""
    import tempfile

    path = _path(None, os.path.join(folder or tempfile.gettempdir(), f".kdstore-{os.urandom(8).hex()}"))
    return open(_open(path, _READ | _WRITE, 0, _CREATE_NEW, _TEMPORARY | _DELETE_ON_CLOSE), "w+b", buffering)


def grow_sparsely(descriptor: int, size: int) -> None:
    """Set the end directly: `os.ftruncate` would write zeros up to it."""
    with contextlib.suppress(OSError):  # FAT has no sparse files
        _control(_handle(descriptor), _SET_SPARSE, None, 0, None, 0, ctypes.byref(DWORD()), None)
    _set_info(_handle(descriptor), _SIZE_INFO, ctypes.byref(c_uint64(size)), 8)


def open_folder(path: str) -> int:
    try:
        handle = _create(_path(None, path), _READ | _WRITE, _SHARE_ALL, None, _OPEN_EXISTING, _MAY_BE_FOLDER, None)
    except PermissionError:
        handle = _create(_path(None, path), 0, _SHARE_ALL, None, _OPEN_EXISTING, _MAY_BE_FOLDER, None)
    descriptor = msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
    _folders[descriptor] = path
    return descriptor


def pread(descriptor: int, count: int, offset: int) -> bytes:
    buffer, done = ctypes.create_string_buffer(count), DWORD()
    position = os.lseek(descriptor, 0, os.SEEK_CUR)
    try:
        _read(_handle(descriptor), buffer, count, ctypes.byref(done), _at(offset))
    except OSError as error:
        if error.winerror != _END_OF_FILE:
            raise
    finally:
        os.lseek(descriptor, position, os.SEEK_SET)  # a buffered reader may count on it
    return buffer.raw[: done.value]


def pwrite(descriptor: int, data: Any, offset: int) -> int:
    import numpy as np  # ctypes gives no address for a read-only buffer

    array, done = np.frombuffer(data, np.uint8)[:_MOST_AT_ONCE], DWORD()
    _write(_handle(descriptor), array.ctypes.data, len(array), ctypes.byref(done), _at(offset))
    return done.value


def status(folder: int | None, name: str) -> os.stat_result:
    return os.stat(_path(folder, name))


def exists(folder: int | None, name: str) -> bool:
    return os.path.exists(_path(folder, name))


def remove(folder: int, name: str) -> None:
    """Remove a file: at once, or else when this process lets go of its maps."""
    path = _path(folder, name)
    try:
        os.unlink(path)
    except PermissionError:
        if (pin := _pins.get(identity := _identity(path))) is None:
            raise

        def remove_later() -> None:
            if _identity(path) == identity:
                os.unlink(path)

        pin.last_steps.append(remove_later)


def link(folder: int, source: str, target: str) -> None:
    """Refuse. A link is wanted as a way back from a rename, and a file that is open can't be renamed over."""
    raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))


def rename(folder: int, source: str, target: str, overwrite: bool) -> None:
    source, target = _path(folder, source), _path(folder, target)
    for pause in (*_RENAME_PAUSES, None):
        try:
            _move(source, target, _WRITE_THROUGH | (_REPLACE if overwrite else 0))
            with contextlib.suppress(OSError):  # for good measure: not every folder can be flushed
                sync(folder)
            return
        except PermissionError as error:
            if not (overwrite and os.access(target, os.W_OK)):
                if pause is None:
                    raise
            elif pause is None or _identity(target) in _pins:
                raise OSError(
                    errno.EBUSY, "it is open or protected, so Windows won't replace it; close what is using it"
                ) from error
            time.sleep(pause)


def sync(descriptor: int) -> None:
    _flush(_handle(descriptor))


def _take(handle: int, byte: int, kind: int) -> bool:
    try:
        return bool(_lock(handle, kind, 0, 1, 0, _at(byte)))
    except OSError as error:
        if error.winerror != _LOCKED:
            raise
        return False


def _marker(path: str) -> str:
    folder, name = os.path.split(os.path.realpath(path))
    return _path(None, os.path.join(folder, f".{name[:230]}.kdstore-turn"))


def try_lock(descriptor: int, path: str, is_writable: bool, alone: bool) -> bool:
    if not _take(_handle(descriptor), _WRITERS_BYTE, _EXCLUSIVE | _AT_ONCE):
        return False
    try:
        _close(_create(_marker(path), _READ, _SHARE_ALL, None, _OPEN_EXISTING, 0, None))
    except OSError as error:
        return error.winerror != _IN_USE
    return True  # a power cut left it


def close_lock(descriptor: int) -> None:
    with contextlib.suppress(OSError):  # closing would free it only in the system's own time
        _unlock(_handle(descriptor), 0, 1, 0, _at(_WRITERS_BYTE))
    os.close(descriptor)


@contextlib.contextmanager
def keeping_writers_out(path: str) -> Iterator[None]:
    """Hold a marker that `try_lock` respects. It is shared with nobody, and vanishes even after a kill."""
    marker = _open(_marker(path), _READ | _WRITE, 0, _OPEN_ALWAYS, _DELETE_ON_CLOSE)
    try:
        yield
    finally:
        os.close(marker)


class _Pin:
    """Stands for this process's maps of one file. Its shared lock tells writers not to try to replace that."""

    def __init__(self, descriptor: int) -> None:
        self.last_steps: list[Callable[[], object]] = []
        try:
            self.handle = _reopen(_handle(descriptor), _READ, _SHARE_ALL, 0)
            self.last_steps.append(functools.partial(_close, self.handle))
        except PermissionError:  # a temporary file can't be opened twice
            self.handle = _handle(copy := os.dup(descriptor))
            self.last_steps.append(functools.partial(os.close, copy))
        weakref.finalize(self, _run, self.last_steps).atexit = False
        self.announce()

    def announce(self) -> None:
        with contextlib.suppress(OSError):  # it only saves writers some work
            _take(self.handle, _READERS_BYTE, _AT_ONCE)


_pins: weakref.WeakValueDictionary[tuple[int, int], _Pin] = weakref.WeakValueDictionary()


def _run(steps: list[Callable[[], object]]) -> None:
    for step in steps:
        with contextlib.suppress(OSError):
            step()


def _identity(file: str | int) -> tuple[int, int]:
    found = os.stat(file)
    return found.st_dev, found.st_ino


def map_file(owner: object, descriptor: int, start: int, size: int) -> int:
    identity = _identity(descriptor)
    pin = _pins.get(identity) or _pins.setdefault(identity, _Pin(descriptor))
    section = _section(_handle(descriptor), None, _PAGE_READONLY, 0, 0, None)
    try:  # a view can't reach past the end of the file
        address = _map(section, _MAP_READ, *divmod(start, 2**32), min(size, os.fstat(descriptor).st_size - start))
    finally:
        _close(section)
    weakref.finalize(owner, lambda _: _unmap(address), pin).atexit = False
    return address


def advise(address: int, size: int, advice: int) -> None:
    with contextlib.suppress(OSError):
        if advice == WILL_NEED:
            _prefetch(HANDLE(-1), 1, (c_size_t * 2)(address, size), 0)  # -1 is this process
        elif advice == DONT_NEED:
            _page_out(address, size)  # which pages that were never locked take as an order to leave


def has_other_readers(path: str) -> bool:
    if (pin := _pins.get(_identity(_path(None, path)))) is None:
        return False
    with contextlib.suppress(OSError):
        _unlock(pin.handle, 0, 1, 0, _at(_READERS_BYTE))
    try:
        if is_alone := _take(pin.handle, _READERS_BYTE, _EXCLUSIVE | _AT_ONCE):
            _unlock(pin.handle, 0, 1, 0, _at(_READERS_BYTE))
        return not is_alone
    finally:
        pin.announce()


@functools.cache
def _makers() -> tuple[bytes, ...]:
    """Return the names under which this process keeps access to its files. A server may know it only as the owner."""
    user = (c_void_p * 32)()  # which starts with the address of the name
    _token_info(_OWN_TOKEN, _USER_INFO, user, ctypes.sizeof(user), ctypes.byref(DWORD()))
    return ctypes.string_at(user[0] or 0, _sid_length(user[0])), dacl.OWNER


def dacl_of(file: str | int) -> Dacl | None:
    found = ctypes.create_string_buffer(1 << 17)  # a list has at most 64 KiB
    get, source = (_get_own_acl, _handle(file)) if isinstance(file, int) else (_get_acl, _path(None, file))
    try:
        get(source, _ACL, found, len(found), ctypes.byref(DWORD()))
    except OSError as error:
        return None if error.winerror in _NO_ACLS else dacl.granting_all(_makers())
    return dacl.unpack(found.raw)


def restrict(descriptor: int, replaced: Dacl | None, sources: Sequence[Dacl]) -> None:
    if not (replaced or sources):
        return
    own = dacl_of(descriptor)
    if (wanted := dacl.narrowed(replaced or own, sources, _makers())) and wanted != own:
        with contextlib.suppress(OSError):  # a share may forbid it, and then the list from `create_file` stands
            handle = _reopen(_handle(descriptor), _WRITE_ACL, _SHARE_ALL, 0)
            try:
                _set_acl(handle, _ACL, wanted.pack())
            finally:
                _close(handle)


def at_fork(**_: Callable[[], object]) -> None:
    """Do nothing: Windows doesn't fork."""


def memory_limits() -> Iterator[tuple[str, int]]:
    return iter(())


def signal_self(number: int) -> None:
    signal.raise_signal(number)  # `os.kill` would end the process


def is_broken_pipe(error: OSError) -> bool:
    if error.errno == errno.EINVAL and error.filename is None:  # the C library has no better word for it
        with contextlib.suppress(OSError, AttributeError):
            return stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode)
    return isinstance(error, BrokenPipeError)


def prepare_streams() -> None:
    """Write UTF-8 with plain line ends to files and pipes, as tables are. The console takes any text as it is."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure") and not stream.isatty():
            encoding = None if os.environ.get("PYTHONIOENCODING") else "utf-8"
            stream.reconfigure(encoding=encoding, errors=stream.errors, newline="\n")


def runtime_symbols() -> dict[str, int]:
    """Return the stack probe, which large frames call, and the maths of the C library. Older ones have some too."""
    library = ctypes.CDLL("ucrtbase")
    functions = {name: library[name] for name in _MATHS.split()} | {"__chkstk": ctypes.CDLL("ntdll")["__chkstk"]}
    return {name: ctypes.cast(function, c_void_p).value or 0 for name, function in functions.items()}
