"""Pointers, stack arrays and bit counts for kernels."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

to_int: Any = np.int64  # in a kernel, int() would leave a uint32 unsigned

CACHE_LINE = 64  # bytes
INT32 = ir.IntType(32)
Typed = tuple[Any, Callable[..., Any]]  # a result type, and a function that emits the code for it


def primitive(define: Callable[..., Typed | None]) -> Any:
    """Make a numba intrinsic from `define(_, *argument types) -> (result type, emit(builder, *values))`."""

    def typer(_: Any, *arguments: Any) -> Any:
        typed = define(_, *arguments)
        if typed is None:
            return None
        result, emit = typed

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            builder.context = context
            value = emit(builder, *values)
            return context.get_dummy_value() if result == types.void else value

        return result(*arguments), generate

    typer.__name__, typer.__doc__, typer.__wrapped__ = define.__name__, define.__doc__, define  # type: ignore[attr-defined]
    return intrinsic(prefer_literal=True)(typer)


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    """Emit a call to one of LLVM's built-in functions."""
    prototype = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), values)


@primitive
def at(_: Any, pointer: Any, offset: Any) -> Typed:
    """Return a pointer `offset` elements further on."""
    return pointer, lambda builder, pointer, offset: builder.gep(pointer, [offset])


@primitive
def address(_: Any, pointer: Any) -> Typed:
    return types.int64, lambda builder, pointer: builder.ptrtoint(pointer, ir.IntType(64))


@primitive
def present(_: Any, pointer: Any) -> Typed:
    """Return whether the array has any elements."""
    return types.boolean, cgutils.is_not_null


@primitive
def unlikely(_: Any, condition: Any) -> Typed:
    """Return `condition`, and have the code for when it holds kept out of the way."""
    return types.boolean, lambda builder, value: call(builder, "llvm.expect.i1", value.type, value, cgutils.false_bit)


@primitive
def local(_: Any, element: Any, length: Any) -> Typed | None:
    """Return an uninitialised array on the stack, of a numpy type or like a tuple. `length` is a constant."""
    if not isinstance(length, types.IntegerLiteral):
        return None
    if isinstance(element, types.NumberClass):
        element = element.dtype
    else:
        element = types.BaseTuple.from_types([types.unliteral(field) for field in element], element.instance_class)

    def emit(builder: Any, *_: Any) -> Any:
        with builder.goto_entry_block():
            array = builder.alloca(builder.context.get_data_type(element), length.literal_value)
        array.align = 64
        return array

    return types.CPointer(element), emit


@primitive
def prefetch(_: Any, pointer: Any) -> Typed:
    """Start loading a cache line. Any pointer or address is safe."""

    def emit(builder: Any, place: Any) -> None:
        place = (builder.inttoptr if isinstance(pointer, types.Integer) else builder.bitcast)(place, cgutils.voidptr_t)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), place, INT32(0), INT32(3), INT32(1))

    return types.void, emit


@primitive
def first_bit(_: Any, mask: Any) -> Typed:
    """Return the position of the lowest set bit of an int64."""
    return types.int64, lambda builder, mask: builder.cttz(mask, cgutils.false_bit)


@primitive
def count_bits(_: Any, mask: Any) -> Typed:
    """Return the number of set bits in an int64."""
    return types.int64, lambda builder, mask: builder.ctpop(mask)


@primitive
def swap_if(_: Any, pointer: Any, offset: Any, expected: Any, value: Any) -> Typed:
    """Write a narrower integer if it is still as expected, in one step for all threads. Returns whether it was."""

    def emit(builder: Any, array: Any, offset: Any, *values: Any) -> Any:
        old, new = (builder.trunc(own, ir.IntType(pointer.dtype.bitwidth)) for own in values)
        return builder.extract_value(builder.cmpxchg(builder.gep(array, [offset]), old, new, "seq_cst", "seq_cst"), 1)

    return types.boolean, emit
