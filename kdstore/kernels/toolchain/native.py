"""Finds a kernel's machine code and calls it, importing numba only if it has to be compiled.

numba's own cache would cost every process half a second of imports and every call two microseconds of
dispatch, and it misses edits to a callee. So `compiler` turns a kernel into IR, once for its types, and `backend`
turns that into a self-contained object file for each set of `Fixed` values. Both are kept on disk under a hash of
everything that shaped them, and the object file is linked here with llvmlite.

A kernel is `function(start, stop, *arguments) -> int`. It runs without the GIL.
"""

import contextlib
import ctypes
import functools
import gc
import importlib.util
import logging
import os
import signal
import struct
import threading
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from kdstore.errors import StorageError
from kdstore.kernels.toolchain import cache
from kdstore.kernels.toolchain.target import target
from kdstore.kernels.toolchain.words import ENTRY, flatten, unfixed
from kdstore.system import host, signals

log = logging.getLogger("kdstore.compile")

_PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
_linked: dict[tuple[str, Any], Any] = {}
_lock = threading.Lock()


def bind(name: str, *arguments: Any) -> Callable[[int, int], int]:
    """Return the kernel `name` ("module.function") as a function of `start` and `stop`."""
    words: list[int] = []
    signature = flatten(arguments, words)
    function = _linked.get((name, signature)) or _link(name, signature)
    call: Any = functools.partial(function, struct.pack(f"{len(words)}q", *words))
    call.arguments = arguments  # the words are addresses, so their arrays must outlive the call
    return call


def _source_digest() -> bytes:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return xxhash.xxh3_64_digest(b"".join(source.read_bytes() for source in sources))


_IMPORTED_SOURCE = _source_digest()


@functools.cache
def _cache_folder() -> Path:
    """Return a folder whose name changes with the kernels' source, the compiler and the machine."""
    import llvmlite
    import platformdirs

    numba: Any = importlib.util.find_spec("numba")
    numba_version = Path(numba.origin).with_name("_version.py").read_bytes()
    key = repr((_IMPORTED_SOURCE, numba_version, llvmlite.__version__, target()))
    root = os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir()
    return Path(root, "kdstore", xxhash.xxh3_64_hexdigest(key.encode()))


def require_cache() -> None:
    """Raise unless what this process compiles can be kept for others."""
    if not cache.is_writable(folder := _cache_folder()):
        raise StorageError(f"can't keep compiled code in {folder}; set NUMBA_CACHE_DIR to a folder that you can write")


def _cache_file(name: str, signature: Any, suffix: str) -> Path:
    return _cache_folder() / f"{name}-{xxhash.xxh3_64_hexdigest(repr(signature).encode())}{suffix}"


def _is_current() -> bool:
    """Return False after an upgrade, when this process has a mix of two versions and must cache nothing."""
    return _source_digest() == _IMPORTED_SOURCE


@functools.cache
def _before_first_wait() -> None:
    log.warning("compiling for this processor, which takes a few seconds; it happens only once for each kind of work")
    cache.prune(_cache_folder())


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """numba makes millions of objects, nearly all of which it keeps, and looking for garbage among them is slow."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _assembly(name: str, types: Any) -> str:
    def make() -> bytes:
        with _without_collecting():
            from kdstore.kernels.toolchain.compiler import translate

            return zlib.compress(translate(name, types).encode(), level=1)

    return zlib.decompress(cache.fetch(_cache_file(name, types, ".ir"), make, _is_current)).decode()


def _object_code(name: str, signature: Any) -> bytes:
    def make() -> bytes:
        from kdstore.kernels.toolchain.backend import object_code

        log.info("compiling %s for this processor", name)
        return object_code(_assembly(name, unfixed(signature)), signature)

    path = _cache_file(name, signature, ".o")
    if code := cache.read(path):
        return code
    _before_first_wait()
    with signals.unwinding([signal.SIGINT]):
        return cache.fetch(path, make, _is_current)


@functools.cache
def _linker() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # LLVM's older linker aborts on the relocations of ARM's position-independent code.
    return binding.create_lljit_compiler(use_jit_link=not target().triple.startswith("x86"))


def _link(name: str, signature: Any) -> Any:
    from llvmlite import binding

    with _lock:
        if (name, signature) not in _linked:
            builder = binding.JITLibraryBuilder().add_object_img(_object_code(name, signature))
            for symbol, address in host.runtime_symbols().items():
                builder.import_symbol(symbol, address)
            library = builder.add_current_process().export_symbol(ENTRY).link(_linker(), str(len(_linked)))
            function: Any = _PROTOTYPE(library[ENTRY])
            function.library = library  # the code is unmapped when this is collected
            library.detach()  # and must not be at exit, when a daemon thread may be running it
            _linked[name, signature] = function
    return _linked[name, signature]


# A child must not inherit a half-finished compilation, so a fork waits for it.
host.at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
