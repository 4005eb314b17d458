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
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xxhash

from kdstore.kernels.toolchain.target import target
from kdstore.kernels.toolchain.words import ENTRY, flatten
from kdstore.system import files, signals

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


def _object_code(name: str, signature: Any) -> bytes:
    path = _cache_folder() / f"{name}-{xxhash.xxh3_64_hexdigest(repr(signature).encode())}.o"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:8] == xxhash.xxh3_64_digest(stored[8:]):
            return stored[8:]

    log.info("compiling %s for this processor", name)
    with signals.unwinding([signal.SIGINT]):
        from kdstore.kernels.toolchain.compiler import compile_kernel

        code = compile_kernel(name, signature)
    with contextlib.suppress(OSError):  # with nowhere to write, each process compiles for itself
        if _source_digest() == _IMPORTED_SOURCE:  # after an upgrade, this process has a mix of two versions
            path.parent.mkdir(parents=True, exist_ok=True)
            with files.writing(path) as file:
                file.write(xxhash.xxh3_64_digest(code) + code)
    return code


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
            library = builder.add_current_process().export_symbol(ENTRY).link(_linker(), str(len(_linked)))
            function: Any = _PROTOTYPE(library[ENTRY])
            function.library = library  # the code is unmapped when this is collected
            library.detach()  # and must not be at exit, when a daemon thread may be running it
            _linked[name, signature] = function
    return _linked[name, signature]


# A child must not inherit a half-finished compilation, so a fork waits for it.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
