"""Sorting networks on *rows*: vectors of int32 that lie one after another. Each lane is sorted by itself."""

from typing import Any

from numba import types

from kdstore.kernels.toolchain.memory import Typed, primitive
from kdstore.kernels.toolchain.simd import INT64, Vector, emit_pick, emit_store

ROWS = 8  # that are sorted at a time


def _merged(builder: Any, first: list[Any], second: list[Any]) -> list[Any]:
    """Batcher's odd-even merge of two sorted lists, whose one length is a power of two."""
    if len(first) == 1:
        return [emit_pick(builder, symbol, first[0], second[0]) for symbol in "<>"]
    even, odd = (_merged(builder, first[start::2], second[start::2]) for start in (0, 1))
    pairs = [_merged(builder, [low], [high]) for low, high in zip(odd[:-1], even[1:], strict=True)]
    return [even[0], *(row for pair in pairs for row in pair), odd[-1]]


def _sorted(builder: Any, rows: list[Any]) -> list[Any]:
    half = len(rows) // 2
    return _merged(builder, _sorted(builder, rows[:half]), _sorted(builder, rows[half:])) if half else rows


def _load_rows(builder: Any, pointer: Any, width: int) -> list[Any]:
    code = Vector(types.int32, width).code
    return [builder.load(builder.gep(pointer, [INT64(row * width)]), align=4, typ=code) for row in range(ROWS)]


def _store_rows(builder: Any, pointer: Any, rows: list[Any]) -> None:
    for number, row in enumerate(rows):
        emit_store(builder, pointer, INT64(number * row.type.count), row)


@primitive
def sort_rows(_: Any, source: Any, target: Any, width: Any) -> Typed | None:
    """Write ROWS rows in order. `width` is a constant."""

    def emit(builder: Any, source: Any, target: Any, _: Any) -> None:
        _store_rows(builder, target, _sorted(builder, _load_rows(builder, source, width.literal_value)))

    return (types.void, emit) if isinstance(width, types.IntegerLiteral) else None


@primitive
def merge_rows(_: Any, low: Any, high: Any, width: Any) -> Typed | None:
    """Given ROWS sorted rows at each of two places, leave the smaller half at `low` and the larger at `high`."""

    def emit(builder: Any, low: Any, high: Any, _: Any) -> None:
        rows = _merged(builder, *(_load_rows(builder, place, width.literal_value) for place in (low, high)))
        _store_rows(builder, low, rows[:ROWS])
        _store_rows(builder, high, rows[ROWS:])

    return (types.void, emit) if isinstance(width, types.IntegerLiteral) else None
