"""Orders rows by a small integer key: by bucket for a build, and by place for a batch of queries."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from kdstore.kernels.arguments import Fixed
from kdstore.kernels.toolchain.native import bind
from kdstore.system.threads import Call, all_at_once

PIECE = 1 << 21  # most rows in one kernel call
THREAD_ROWS = 1 << 16  # fewest rows that are worth a thread
NO_ORDER = np.empty(0, np.uint32)


def fixed_dim(dim: int) -> int:
    """Return `dim` for a kernel. The commonest get unrolled code of their own; the rest share one version."""
    return Fixed(dim) if dim in (2, 3) else dim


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
        bind("rows.count_keys", keys, counts[piece])(*spans[piece])

    all_at_once([functools.partial(count, piece) for piece in range(pieces)], workers)
    starts = np.concatenate([[0], np.cumsum(counts.sum(axis=0))])
    cursors = [starts[:-1].copy()]
    for earlier in counts[:-1]:
        cursors.append(cursors[-1] + earlier)
    calls = [bind("rows.place_rows", keys, own, order) for own in cursors]
    all_at_once([functools.partial(call, *span) for call, span in zip(calls, spans, strict=True)], workers)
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
    sample = np.arange(0, count - 16, max(count // 128, 1))
    low, high = points[sample].min(axis=0), points[sample].max(axis=0)
    extent = np.maximum(high - low, 1e-100)
    strides = np.abs(points[sample + 1] - points[sample]).max(axis=1)
    if np.count_nonzero(strides < extent.max() / 32) > len(sample) * 3 // 4:
        return NO_ORDER
    bits = min(count.bit_length() - 3, 15)
    codes, cells = _z_order_codes(dim, bits), np.empty(count, np.uint32)
    grid = (codes.shape[1], low, codes.shape[1] / extent, codes)
    return group_by_key(cells, 1 << bits, workers, bind("rows.grid_cells", fixed_dim(dim), points, grid, cells)).order
