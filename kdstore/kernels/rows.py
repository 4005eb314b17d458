"""Passes over rows of points: checking them, giving each a key, and grouping them by key."""

import math

import numpy as np

from kdstore.kernels.access import row_id
from kdstore.kernels.arguments import (
    HAS_INVALID,
    HAS_TINY,
    HAS_WIDE,
    LARGEST_COORDINATE,
    SMALLEST_ORDINARY,
    Array,
    Grid,
    Ids,
    Metric,
    Splits,
)
from kdstore.kernels.metric import Span, child_gaps, distance_of, key_of
from kdstore.kernels.sorting import precedes
from kdstore.kernels.toolchain.compiler import kernel
from kdstore.kernels.toolchain.memory import at, local, prefetch, to_int
from kdstore.kernels.toolchain.simd import bits, load, smallest

INTERLEAVE = 16
ALL_ROWS = 2**INTERLEAVE - 1


@kernel
def inspect(start: int, stop: int, values: Array) -> int:
    """Return a HAS_ bit for each unusual kind of value: invalid, tiny, or too precise for float32."""
    found = 0
    for position in range(start, stop):
        size = abs(values[position])
        found |= HAS_INVALID * (not size <= LARGEST_COORDINATE)
        found |= HAS_TINY * ((size > 0) & (size < SMALLEST_ORDINARY))
        found |= HAS_WIDE * (np.float64(np.float32(size)) != size)
    return found


@kernel
def route(start: int, stop: int, dim: int, points: Array, ids: Ids, splits: Splits, buckets: Array) -> int:
    """Send each row down a complete binary tree of splits, numbered from 1, to its bucket.

    A row that lies on a split goes by a blend of all its coordinates, which keeps copies of a point together,
    and then by its id, which divides even a heap of duplicates evenly.
    """
    nodes = local(np.int64, INTERLEAVE)
    for first in range(start, stop, INTERLEAVE):
        count = min(INTERLEAVE, stop - first)
        for member in range(count):
            nodes[member] = 1
        for _ in range(splits.levels):
            for member in range(count):
                # Besides its own use, this keeps LLVM from turning the loop into slow gathers.
                prefetch(at(points, (first + member + 4 * INTERLEAVE) * dim))
                node = nodes[member]
                value = points[(first + member) * dim + splits.axes[node]]
                if value == splits.values[node]:
                    blend = 0.0
                    for axis in range(dim):
                        blend += points[(first + member) * dim + axis] * splits.weights[axis]
                    own_id = row_id(ids, first + member)
                    goes_left = precedes(blend, own_id, splits.tie_blends[node], splits.tie_ids[node])
                    nodes[member] = 2 * node + 1 - goes_left
                else:
                    nodes[member] = 2 * node + (value > splits.values[node])
        for member in range(count):
            buckets[first + member] = nodes[member] - (1 << splits.levels)
    return 0


@kernel
def grid_cells(start: int, stop: int, dim: int, points: Array, grid: Grid, cells: Array) -> int:
    """Give each point its cell on a Z-order curve."""
    for row in range(start, stop):
        cell = 0
        for axis in range(dim):
            step = min(max((points[row * dim + axis] - grid.low[axis]) * grid.scale[axis], 0.0), grid.steps - 1.0)
            cell |= grid.codes[axis * grid.steps + to_int(step)]
        cells[row] = cell
    return 0


@kernel
def run_at(keys: Array, row: int, stop: int) -> int:
    """Return INTERLEAVE if so many rows share a key, or else 1. One by one, each would wait for the last's count."""
    is_run = row & (INTERLEAVE - 1) == 0 and row + INTERLEAVE <= stop
    return INTERLEAVE if is_run and bits(load(keys, row, INTERLEAVE) == keys[row]) == ALL_ROWS else 1


@kernel
def count_keys(start: int, stop: int, keys: Array, counts: Array) -> int:
    row = start
    while row < stop:
        run = run_at(keys, row, stop)
        counts[keys[row]] += run
        row += run
    return 0


@kernel
def place_rows(start: int, stop: int, keys: Array, cursors: Array, order: Array) -> int:
    """The second half of a counting sort: write each row's number at its key's cursor."""
    row = start
    while row < stop:
        position, run = cursors[keys[row]], run_at(keys, row, stop)
        cursors[keys[row]], order[position] = position + run, row
        for step in range(1, INTERLEAVE if run > 1 else 1):
            order[position + step] = row + step
        row += run
    return 0


@kernel
def sine_and_cosine(degrees: float) -> tuple[float, float]:
    """Reduce the angle in degrees, where that is exact, so that 180 and -180 give the same point."""
    if abs(degrees) > 360:
        degrees = np.fmod(degrees, 360.0)
    quarters = to_int(np.rint(degrees / 90))
    rest = (degrees - 90 * quarters) * (math.pi / 180)
    sine, cosine = math.sin(rest), math.cos(rest)
    sine, cosine = (cosine, -sine) if quarters & 1 else (sine, cosine)
    return (-sine, -cosine) if quarters & 2 else (sine, cosine)


@kernel
def unit_vectors(start: int, stop: int, degrees: Array, latitude_axis: int, vectors: Array) -> int:
    for row in range(start, stop):
        height, ring = sine_and_cosine(degrees[2 * row + latitude_axis])
        sine, cosine = sine_and_cosine(degrees[2 * row + 1 - latitude_axis])
        vectors[3 * row], vectors[3 * row + 1], vectors[3 * row + 2] = ring * cosine, ring * sine, height
    return 0


@kernel
def box_gaps(start: int, stop: int, metric: Metric, points: Array, boxes: Array, gaps: Array) -> int:
    """Write each point's distance to the nearest of a node's boxes, which no point inside them can measure below."""
    for row in range(start, stop):
        point = at(points, row * metric.dim)
        least = smallest(child_gaps(metric, Span(point, point, boxes)))
        gaps[row] = distance_of(metric, key_of(metric, least))
    return 0
