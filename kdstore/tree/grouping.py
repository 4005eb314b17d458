"""Orders rows by a small integer key: by bucket for a build, and by place for a batch of queries."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from kdstore.kernels import calls
from kdstore.kernels.arguments import Grid
from kdstore.system.threads import Call, in_order

PIECE = 1 << 21  # most rows in one kernel call
THREAD_ROWS = 1 << 16  # fewest rows that are worth a thread
ORDER_SAMPLE = 128  # pairs of consecutive points that tell whether a batch is in order already
NEAR = 1 / 32  # of the batch's extent: a step from one point to the next that keeps the cache warm
CELL_BITS = 15  # at most. The counts of more cells would leave the cache
NO_ORDER = np.empty(0, np.uint32)


class Grouping(NamedTuple):
    order: np.ndarray  # row numbers, by key and then ascending
    starts: np.ndarray  # key `i` owns `order[starts[i] : starts[i + 1]]`


def group_by_key(keys: np.ndarray, distinct: int, workers: int, fill: Call | None = None) -> Grouping:
    """Counting-sort uint32 `keys` below `distinct`. If given, `fill(start, stop)` first computes them."""
    pieces = max(min(workers, len(keys) // THREAD_ROWS), -(-len(keys) // PIECE), 1)
    spans = list(itertools.pairwise(len(keys) * piece // pieces for piece in range(pieces + 1)))
    counts, order = np.zeros((pieces, distinct), np.int64), np.empty(len(keys), np.uint32)

    def count(piece: int) -> None:
        if fill:
            fill(*spans[piece])
        calls.count_keys(keys, counts=counts[piece])(*spans[piece])

    list(in_order(count, range(pieces), workers))
    starts = np.concatenate([[0], np.cumsum(counts.sum(axis=0))])
    cursors = starts[:-1] + np.cumsum(counts, axis=0) - counts

    def place(piece: int) -> None:
        calls.place_rows(keys, cursors=cursors[piece], order=order)(*spans[piece])

    list(in_order(place, range(pieces), workers))
    return Grouping(order, starts)


@functools.cache
def _z_order_codes(dim: int, bits: int) -> np.ndarray:
    """Return, for each axis and each step along it, its bits of the cell number."""
    per_axis = -(-bits // dim)
    steps, codes = np.arange(1 << per_axis), np.zeros((dim, 1 << per_axis), np.int64)
    for place in range(bits):  # from the most significant
        codes[place % dim] |= (steps >> per_axis - 1 - place // dim & 1) << bits - 1 - place
    return codes


def spatial_order(points: np.ndarray, workers: int) -> np.ndarray:
    """Return an order that puts nearby points together, or NO_ORDER if they arrive that way."""
    count, dim = points.shape
    sample = np.arange(0, count - 16, max(count // ORDER_SAMPLE, 1))
    low, high = points[sample].min(axis=0), points[sample].max(axis=0)
    extent = np.maximum(high - low, 1e-100)
    strides = np.abs(points[sample + 1] - points[sample]).max(axis=1)
    if np.count_nonzero(strides < extent.max() * NEAR) > len(sample) * 3 // 4:
        return NO_ORDER
    bits = min(count.bit_length() - 3, CELL_BITS)  # about eight points to a cell
    codes, cells = _z_order_codes(dim, bits), np.empty(count, np.uint32)
    grid = Grid(codes.shape[1], low, codes.shape[1] / extent, codes)
    return group_by_key(cells, 1 << bits, workers, calls.grid_cells(points, grid, cells=cells)).order
