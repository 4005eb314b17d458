"""Turns a kernel into unoptimised LLVM IR, which serves for any `Fixed` values. `backend` does the rest."""

import contextlib
import copy
import importlib
import re
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from kdstore.kernels.toolchain.words import CONSTANTS, ENTRY, Structs, constants

# No fastmath: exactness relies on every sum being rounded as written. No reference counting or Python
# exceptions: they would tie the code to numba's runtime.
_OPTIONS: Any = {"error_model": "numpy", "_nrt": False}
# numba would optimise each function before it knows any `Fixed` value, and again inside every caller. That is
# slow, and leaves loops over three axes unrolled for thousands. So it is told not to, and `backend` does it once.
_INNER: Any = {"_dbg_optnone": True, "no_rewrites": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
# Switches for debugging the user's own numba code. Kernels can't run as Python, and must not be cached with traces.
_DEBUG_SWITCHES = ("DISABLE_JIT", "DEBUG_JIT", "DEBUGINFO_DEFAULT")


# Passes for features that no kernel uses, by name, so that any which a later numba needs are kept.
_IDLE_PASSES = (
    "WithLifting",
    "InlineClosureLikes",
    "RewriteDynamicRaises",
    "MakeFunctionToJitFunction",
    "InlineInlinables",
    "FindLiterallyCalls",
    "LiteralUnroll",
    "LiteralPropagationSubPipelinePass",
    "NoPythonSupportedFeatureValidation",
)


class _Unloaded(JITCodeLibrary):
    """A function's IR, as it was emitted. numba would link all that it calls into it, and make machine code of that."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    def get_llvm_str(self) -> str:
        """Link each function that this one needs, once."""
        needed: list[Any] = [self]
        for library in needed:
            if isinstance(library, _Unloaded):
                needed += [callee for callee in dict.fromkeys(library._linking_libraries) if callee not in needed]
        module = self._final_module.clone()
        # numba's own come last, since they give only what has been asked for by then.
        for library in sorted(needed[1:], key=lambda own: not isinstance(own, _Unloaded)):
            is_ours = isinstance(library, _Unloaded)
            module.link_in(library._final_module if is_ours else library._get_module_for_linking(), preserve=True)
        return str(module)


class _ToIR(Compiler):
    def define_pipelines(self) -> Any:
        codegen = copy.copy(self.state.targetctx.codegen())
        codegen.set_env = lambda *_: None  # it would write to a variable of the loaded code
        self.state.library = _Unloaded(codegen, self.state.func_id.func_qualname)
        pipelines = super().define_pipelines()
        for pipeline in pipelines:
            pipeline.passes = [own for own in pipeline.passes if own[0].__name__ not in _IDLE_PASSES]
            pipeline.finalize()
        return pipelines


def kernel[Function](function: Function) -> Function:
    """Compile `function` into its callers, where `Fixed` arguments fold its branches away."""
    dispatcher = numba.njit(pipeline_class=_ToIR, **_OPTIONS, **_INNER)(function)
    resolve = dispatcher.get_call_template
    # numba would compile it again for each constant that it is passed, even one that only starts a loop.
    dispatcher.get_call_template = lambda arguments, named: resolve(tuple(map(types.unliteral, arguments)), named)
    return dispatcher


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
def translate(name: str, signature: Any) -> str:
    """Return IR for the kernel `name`, given arguments as `words.unfixed` describes them."""
    module, function = name.split(".")
    body = getattr(importlib.import_module(f"kdstore.kernels.{module}"), function)

    @intrinsic
    def unpack(_: Any, words: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            rows = _blank_table(builder, len(constants(signature)))
            return _with_constants(builder, builder.load(values[0]), signature, rows)

        return words.dtype(words), generate

    def entry(words: Any, start: int, stop: int) -> int:
        return body(start, stop, *unpack(words))  # type: ignore[call-arg]

    prototype = types.int64(types.CPointer(_numba_type(signature)), types.int64, types.int64)
    compiled = numba.cfunc(prototype, pipeline_class=_ToIR, **_OPTIONS)(entry)
    assembly = re.sub(rf'@("?){re.escape(compiled.native_name)}\1(?=\()', f"@{ENTRY}", compiled.inspect_llvm())
    # The attributes are changed in the text: llvmlite 0.45 would add them to a function's result instead.
    return re.sub(r"\boptnone\b", "nounwind", re.sub(r"\bnoinline\b", "alwaysinline", assembly))


def _numba_type(signature: Any) -> Any:
    if isinstance(signature, str):
        return types.CPointer(numba.from_dtype(np.dtype(signature)))
    if not isinstance(signature, tuple):
        return types.float64 if signature is float else types.int64
    kind, *fields = signature
    if kind is Structs:
        return types.CPointer(_numba_type(fields[0]))
    return types.BaseTuple.from_types([_numba_type(field) for field in fields], kind)


def _blank_table(builder: Any, count: int) -> Iterator[Any]:
    """Define the table `CONSTANTS`, and return its rows."""
    table = ir.GlobalVariable(builder.module, ir.ArrayType(ir.ArrayType(ir.IntType(64), 2), count), CONSTANTS)
    table.initializer = table.value_type(None)
    table.linkage = "weak"  # may be replaced, so LLVM assumes nothing about the zeros
    index = ir.IntType(32)
    return (builder.load(builder.gep(table, [index(0), index(row)])) for row in range(count))


def _with_constants(builder: Any, value: Any, signature: Any, rows: Iterator[Any]) -> Any:
    """Take each int of a loaded argument from the next of `rows` instead, if that says it is fixed."""
    if signature is int:
        row = next(rows)
        is_fixed = builder.trunc(builder.extract_value(row, 0), ir.IntType(1))
        return builder.select(is_fixed, builder.extract_value(row, 1), value)
    if isinstance(signature, tuple) and signature[0] is not Structs:
        for position, field in enumerate(signature[1:]):
            part = _with_constants(builder, builder.extract_value(value, position), field, rows)
            value = builder.insert_value(value, part, position)
    return value
