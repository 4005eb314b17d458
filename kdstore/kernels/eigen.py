"""Eigenvalues and normals from moments, by Jacobi's rotations, for many neighbourhoods at once.

The closed form for a cubic loses half its digits where two eigenvalues nearly meet, as they do on flat ground and on
straight wires. Rotations don't, and in vectors they cost little.
"""

import numpy as np

from kdstore.kernels.arguments import MOMENT_FIELDS, Array
from kdstore.kernels.toolchain.compiler import kernel
from kdstore.kernels.toolchain.memory import local
from kdstore.kernels.toolchain.simd import (
    Lanes,
    absolute,
    lane_numbers,
    load,
    maximum,
    minimum,
    pick,
    repeat,
    square_root,
    store,
    where,
)

LANES = 32  # several registers, so that one's division runs while another's waits
MATRICES = 9 * LANES
SWEEPS = 5  # each squares what is left off the diagonal
NEGLIGIBLE = 1e-30  # of the trace. Squaring less, again and again, would reach the slow numbers near underflow


@kernel
def entry(matrices: Array, row: int, column: int) -> Lanes:
    return load(matrices, (3 * row + column) * LANES, LANES)


@kernel
def put(matrices: Array, row: int, column: int, values: Lanes) -> None:
    store(matrices, (3 * row + column) * LANES, values)


@kernel
def turn(matrices: Array, row: int, p: int, q: int, cosine: Lanes, sine: Lanes) -> None:
    first, second = entry(matrices, row, p), entry(matrices, row, q)
    put(matrices, row, p, cosine * first - sine * second)
    put(matrices, row, q, sine * first + cosine * second)


@kernel
def rotate(covariances: Array, vectors: Array, p: int, q: int) -> None:
    """Bring the entry (p, q) to zero, turning so that the larger of the two on the diagonal ends up at `p`."""
    first, second, shared = entry(covariances, p, p), entry(covariances, q, q), entry(covariances, p, q)
    shared, half = where(absolute(shared) < NEGLIGIBLE, 0.0, shared), (second - first) * 0.5
    root = absolute(half) + square_root(half * half + shared * shared)
    tangent = where(root > 0.0, shared / where(half < 0.0, 0.0 - root, root), 0.0)
    cosine = 1.0 / square_root(1.0 + tangent * tangent)
    sine, first, second = tangent * cosine, first - tangent * shared, second + tangent * shared
    swaps = first < second  # a further quarter turn
    cosine, sine = where(swaps, 0.0 - sine, cosine), where(swaps, cosine, sine)
    other = 3 - p - q
    turn(covariances, other, p, q, cosine, sine)
    for row in range(3):
        turn(vectors, row, p, q, cosine, sine)
    put(covariances, p, other, entry(covariances, other, p))
    put(covariances, q, other, entry(covariances, other, q))
    put(covariances, p, p, maximum(first, second))
    put(covariances, q, q, minimum(first, second))
    put(covariances, p, q, repeat(0.0, LANES))
    put(covariances, q, p, repeat(0.0, LANES))


@kernel
def decompose(start: int, stop: int, dim: int, sums: Array, eigenvalues: Array, normals: Array) -> int:
    """Write eigenvalues, largest first, and the last one's vector. Both are NaN with fewer points than `dim`."""
    covariances, vectors, results = (
        local(np.float64, MATRICES),
        local(np.float64, MATRICES),
        local(np.float64, MATRICES),
    )
    for first in range(start, stop, LANES):
        places = minimum(lane_numbers(LANES) + first, stop - 1) * MOMENT_FIELDS
        counts = pick(sums, places)
        share, trace = 1.0 / maximum(counts, 1.0), repeat(0.0, LANES)
        for axis in range(3):
            put(results, 0, axis, pick(sums, places + (1 + axis)) * share)
        for row in range(3):
            for column in range(row + 1):
                products = pick(sums, places + (4 + row * (row + 1) // 2 + column)) * share
                put(covariances, row, column, products - entry(results, 0, row) * entry(results, 0, column))
            trace = trace + absolute(entry(covariances, row, row))
        share = 1.0 / maximum(trace, 1e-300)
        for row in range(3):
            for column in range(3):
                put(vectors, row, column, repeat(1.0 * (row == column), LANES))
            for column in range(row + 1):
                put(covariances, row, column, entry(covariances, row, column) * share)
                put(covariances, column, row, entry(covariances, row, column))

        for step in range(3 * SWEEPS if dim == 3 else 1):
            rotate(covariances, vectors, step % 3 >> 1, 1 + (step % 3 > 0))

        sign = repeat(1.0, LANES)
        for axis in range(dim):  # the last component that isn't zero is to be positive
            own = entry(vectors, axis, dim - 1)
            sign = where(own < 0.0, -1.0, where(own > 0.0, 1.0, sign))
        for axis in range(dim):
            value = maximum(entry(covariances, axis, axis), 0.0) * maximum(trace, 1e-300)
            put(results, 0, axis, where(counts < dim, np.nan, value))
            put(results, 1, axis, where(counts < dim, np.nan, entry(vectors, axis, dim - 1) * sign + 0.0))
        for lane in range(min(LANES, stop - first)):
            for axis in range(dim):
                eigenvalues[(first + lane) * dim + axis] = results[axis * LANES + lane]
                normals[(first + lane) * dim + axis] = results[(3 + axis) * LANES + lane]
    return 0
