"""Turns a kernel into an object file that needs only the C library to run."""

import contextlib
import importlib
import re
from collections.abc import Iterator
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import binding
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from kdstore.kernels.toolchain.target import target
from kdstore.kernels.toolchain.words import ENTRY, Structs

Function = TypeVar("Function")

# No fastmath: exactness relies on every sum being rounded as written. No reference counting or Python
# exceptions: they would tie the code to numba's runtime.
_OPTIONS: Any = {"error_model": "numpy", "_nrt": False}
# numba would optimise each function before it knows any `Fixed` value, and again inside every caller. That is
# slow, and leaves loops over three axes unrolled for thousands. So it is told not to, and `_emit` does it once.
_INNER: Any = {"_dbg_optnone": True, "no_rewrites": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
# Switches for debugging the user's own numba code. Kernels can't run as Python, and must not be cached with traces.
_DEBUG_SWITCHES = ("DISABLE_JIT", "DEBUG_JIT", "DEBUGINFO_DEFAULT")


def kernel(function: Function) -> Function:
    """Compile `function` into its callers, where `Fixed` arguments fold its branches away."""
    return numba.njit(**_OPTIONS, **_INNER)(function)


@contextlib.contextmanager
def _without_debugging() -> Iterator[None]:
    with global_compiler_lock:
        numba.config.reload_config()  # now, or the compiler would do it and undo the following
        settings = {name: getattr(numba.config, name) for name in _DEBUG_SWITCHES}
        try:
            vars(numba.config).update(dict.fromkeys(settings, 0))
            yield
        finally:
            vars(numba.config).update(settings)


@_without_debugging()
def compile_kernel(name: str, signature: Any) -> bytes:
    """Return object code for the kernel `name`, given arguments as `words.flatten` describes them."""
    module, function = name.split(".")
    body = getattr(importlib.import_module(f"kdstore.kernels.{module}"), function)

    @intrinsic
    def unpack(_: Any, words: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return _with_constants(builder, builder.load(values[0]), signature)

        return words.dtype(words), generate

    def entry(words: Any, start: int, stop: int) -> int:
        return body(start, stop, *unpack(words))  # type: ignore[call-arg]

    prototype = types.int64(types.CPointer(_numba_type(signature)), types.int64, types.int64)
    compiled = numba.cfunc(prototype, **_OPTIONS)(entry)
    return _emit(compiled.inspect_llvm(), compiled.native_name)


def _numba_type(signature: Any) -> Any:
    if isinstance(signature, str):
        return types.CPointer(numba.from_dtype(np.dtype(signature)))
    if not isinstance(signature, tuple):
        return types.float64 if signature is float else types.int64
    kind, *fields = signature
    if kind is Structs:
        return types.CPointer(_numba_type(fields[0]))
    return types.BaseTuple.from_types([_numba_type(field) for field in fields], kind)


def _with_constants(builder: Any, value: Any, signature: Any) -> Any:
    """Replace the `Fixed` fields of a loaded argument by constants."""
    if isinstance(signature, int):
        return value.type(signature)
    if isinstance(signature, tuple) and signature[0] is not Structs:
        for position, field in enumerate(signature[1:]):
            part = _with_constants(builder, builder.extract_value(value, position), field)
            value = builder.insert_value(value, part, position)
    return value


def _emit(assembly: str, entry: str) -> bytes:
    """Keep `entry` and what it calls, optimise that for the processor, and return it as an object file."""
    # The attributes are changed in the text: llvmlite 0.45 would add them to a function's result instead.
    assembly = re.sub(r"\boptnone\b", "nounwind", re.sub(r"\bnoinline\b", "alwaysinline", assembly))
    module = binding.parse_assembly(assembly)
    for value in [*module.functions, *module.global_variables]:
        if value.name == entry:
            value.name = ENTRY
        elif not value.is_declaration:
            value.linkage = "internal"
    triple, cpu, features = target()
    machine = binding.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=features, opt=3, reloc="pic", codemodel="small"
    )
    tuning = binding.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization = tuning.loop_unrolling = True
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)
