"""Vector operations that move values between lanes: a sorting network, and packing."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from kdstore.kernels.toolchain.memory import INT32, Typed, call, primitive
from kdstore.kernels.toolchain.simd import INT64, Vector, emit_booleans, emit_pick, emit_shuffle, emit_store
from kdstore.kernels.toolchain.target import has_wide_vectors, target

INFINITY = INT64(0x7FF << 52)


@primitive
def upper_bound_of_rank(_: Any, vector: Any, rank: Any) -> Typed:
    """Return a little more than the float at `rank` in ascending order. No lane may be negative or NaN.

    Floats order as their bits do, so a bitonic network sorts just the high 32 of each, at half the cost.
    """
    lanes, words = range(vector.width), ir.VectorType(INT32, 2 * vector.width)

    def emit(builder: Any, value: Any, rank: Any) -> Any:
        value = builder.bitcast(value, words)
        value = emit_shuffle(builder, value, value, [2 * lane + 1 for lane in lanes])
        for level in range(1, vector.width.bit_length()):
            for flip in [2**level - 1, *(2**step for step in reversed(range(level - 1)))]:
                partner = emit_shuffle(builder, value, value, [lane ^ flip for lane in lanes])
                low, high = emit_pick(builder, "<", value, partner), emit_pick(builder, ">", value, partner)
                value = emit_shuffle(builder, low, high, [lane + vector.width * (lane ^ flip < lane) for lane in lanes])
        high_bits = builder.zext(builder.extract_element(value, rank), INT64)
        above = builder.shl(builder.add(high_bits, INT64(1)), INT64(32))
        return builder.bitcast(
            builder.select(builder.icmp_unsigned("<", above, INFINITY), above, INFINITY), ir.DoubleType()
        )

    return types.float64, emit


@primitive
def store_packed(_: Any, pointer: Any, offset: Any, vector: Any, mask: Any) -> Typed | None:
    """Store the lanes whose bit is set in `mask` side by side. A whole vector's room may be overwritten."""
    has_compress = has_wide_vectors()
    piece = Vector(vector.element, (512 if has_compress else 256) // vector.element.bitwidth)

    def emit(builder: Any, pointer: Any, offset: Any, value: Any, mask: Any) -> None:
        for start in range(0, vector.width, piece.width):
            part = emit_shuffle(builder, value, value, range(start, start + piece.width))
            chosen = builder.and_(builder.lshr(mask, INT64(start)), INT64(2**piece.width - 1))
            emit_store(
                builder, pointer, offset, (_compress if has_compress else _permute)(builder, piece, part, chosen)
            )
            offset = builder.add(offset, builder.ctpop(chosen))

    return (types.void, emit) if pointer.dtype == vector.element else None


def _compress(builder: Any, piece: Vector, value: Any, mask: Any) -> Any:
    name = f"llvm.x86.avx512.mask.compress.{piece.suffix}"
    return call(builder, name, piece.code, value, value, emit_booleans(builder, mask, piece.width))


def _permute(builder: Any, piece: Vector, value: Any, mask: Any) -> Any:
    """Pack 256 bits through a table of permutations."""
    words, step = ir.VectorType(INT32, 8), 8 // piece.width
    rows = [sorted(range(8), key=lambda word: not row >> word // step & 1) for row in range(2**piece.width)]
    name = f"packing_{piece.width}"
    table = builder.module.globals.get(name) or cgutils.global_constant(
        builder, name, ir.ArrayType(words, len(rows))([words(row) for row in rows])
    )
    sources = builder.load(builder.gep(table, [INT32(0), mask]))
    value, packed = builder.bitcast(value, words), words(None)
    if "+avx2" in target().features:  # LLVM doesn't find this instruction in the loop below
        return builder.bitcast(call(builder, "llvm.x86.avx2.permd", words, value, sources), piece.code)
    for lane in map(INT32, range(8)):
        word = builder.extract_element(value, builder.extract_element(sources, lane))
        packed = builder.insert_element(packed, word, lane)
    return builder.bitcast(packed, piece.code)
