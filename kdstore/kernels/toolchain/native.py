"""Finds a kernel's machine code and calls it, importing numba only if it has to be compiled.

numba's own cache would cost every process half a second of imports and every call two microseconds of
dispatch, and it misses edits to a callee. So `compiler` turns a kernel into a self-contained object file,
which is kept on disk under a hash of everything that shaped it, and linked here with llvmlite.

A kernel is `function(start, stop, *arguments) -> int`. It runs without the GIL.
"""

import contextlib
import ctypes
import functools
import importlib.util
import logging
import os
import signal
import struct
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from kdstore.kernels.arguments import Fixed

log = logging.getLogger("kdstore.compile")

ENTRY = "kdstore_entry"
_PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_linked: dict[tuple[str, Any], Any] = {}
_lock = threading.Lock()


class Cpu(NamedTuple):
    name: str
    features: str


class Structs:
    """Tuples of one type, which a kernel indexes like an array. There must be at least one."""

    def __init__(self, items: Iterable[tuple[Any, ...]]) -> None:
        self.items = list(items)  # keeps their arrays alive
        words: list[int] = []
        self.signature = [_flatten(item, words) for item in self.items][-1]
        self.words = np.array(words, np.int64)


def bind(name: str, *arguments: Any) -> Callable[[int, int], int]:
    """Return the kernel `name` ("module.function") as a function of `start` and `stop`."""
    words: list[int] = []
    signature = _flatten(arguments, words)
    function = _linked.get((name, signature)) or _link(name, signature)
    call: Any = functools.partial(function, struct.pack(f"{len(words)}q", *words))
    call.arguments = arguments  # the words are addresses, so their arrays must outlive the call
    return call


def _flatten(value: Any, words: list[int]) -> Any:
    """Append `value` to `words` as a C struct of 8-byte fields, and return a description of its type."""
    if isinstance(value, np.ndarray):
        assert value.flags.c_contiguous
        words.append(value.ctypes.data if value.size else 0)
        return value.dtype.str
    if isinstance(value, tuple):
        return (type(value), *[_flatten(field, words) for field in value])
    if isinstance(value, Structs):
        words.append(value.words.ctypes.data)
        return (Structs, value.signature)
    if isinstance(value, float):
        words += struct.unpack("q", struct.pack("d", value))
        return float
    words.append(value)
    return int(value) if isinstance(value, Fixed) else int


@functools.cache
def cpu() -> Cpu:
    """Return the processor to compile for: this one, unless numba's variables name another."""
    from llvmlite import binding

    name = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
    own = "" if name == "generic" else binding.get_host_cpu_features().flatten()
    features = os.environ.get("NUMBA_CPU_FEATURES", own)
    return Cpu(name, features or ("+avx2" if name == "haswell" else ""))  # `shuffles` goes by the listed features


def _source_digest() -> bytes:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return xxhash.xxh3_64_digest(b"".join(source.read_bytes() for source in sources))


_IMPORTED_SOURCE = _source_digest()


@functools.cache
def _cache_folder() -> Path:
    """Return a folder whose name changes with the kernels' source, the compiler and the processor."""
    import llvmlite
    import platformdirs

    numba: Any = importlib.util.find_spec("numba")
    numba_version = Path(numba.origin).with_name("_version.py").read_bytes()
    key = repr((_IMPORTED_SOURCE, numba_version, llvmlite.__version__, cpu()))
    root = os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir()
    return Path(root, "kdstore", xxhash.xxh3_64_hexdigest(key.encode()))


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """See that Ctrl-C isn't lost. LLVM calls back into Python, and exceptions raised there are dropped."""
    handler, heard = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or handler is not signal.default_int_handler:
        yield
        return

    def note(*_: object) -> None:
        heard.append(True)
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if heard:
            raise KeyboardInterrupt


def _object_code(name: str, signature: Any) -> bytes:
    path = _cache_folder() / f"{name}-{xxhash.xxh3_64_hexdigest(repr(signature).encode())}.o"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:8] == xxhash.xxh3_64_digest(stored[8:]):
            return stored[8:]

    log.info("compiling %s for this processor", name)
    with _interruptible():
        from kdstore.kernels.toolchain.compiler import compile_kernel

        code = compile_kernel(name, signature)
    with contextlib.suppress(OSError):  # with nowhere to write, each process compiles for itself
        if _source_digest() == _IMPORTED_SOURCE:  # after an upgrade, this process has a mix of two versions
            _keep(path, xxhash.xxh3_64_digest(code) + code)
    return code


def _keep(path: Path, contents: bytes) -> None:
    """Write a file that appears whole or not at all, and that other users of the folder can read."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(contents)
        draft.replace(path)


@functools.cache
def _linker() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.create_lljit_compiler()


def _link(name: str, signature: Any) -> Any:
    from llvmlite import binding

    with _lock:
        if (name, signature) not in _linked:
            builder = binding.JITLibraryBuilder().add_object_img(_object_code(name, signature))
            library = builder.add_current_process().export_symbol(ENTRY).link(_linker(), str(len(_linked)))
            function: Any = _PROTOTYPE(library[ENTRY])
            function.library = library  # the code is unmapped when this is collected
            library.detach()  # and must not be at exit, when a daemon thread may be running it
            _linked[name, signature] = function
    return _linked[name, signature]


# A child must not inherit a half-finished compilation, so a fork waits for it.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
