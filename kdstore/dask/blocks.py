"""Dask arrays and DataFrames as one thing: blocks of whole rows, each with its global row numbers."""

from typing import Any, NamedTuple

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
from dask.delayed import Delayed, delayed

from kdstore import io
from kdstore.errors import InputError


class Block(NamedTuple):
    data: Delayed
    start: int
    stop: int


def blocks_of(points: Any) -> list[Block]:
    """Return the blocks that have rows, or else one empty block. Unknown lengths cost a pass over the input."""
    if isinstance(points, da.Array):
        points = with_known_chunks(points).rechunk(dict.fromkeys(range(1, points.ndim), -1))
        parts, lengths = list(points.to_delayed().reshape(-1)), points.chunks[0]
    else:
        parts = points.to_delayed()
        lengths = dask.compute(*map(delayed(len), parts))
    blocks = numbered(parts, lengths)
    return [block for block in blocks if block.stop > block.start] or blocks[:1]


def numbered(parts: list[Delayed], lengths: Any) -> list[Block]:
    edges = np.cumsum([0, *lengths]).tolist()
    return list(map(Block, parts, edges[:-1], edges[1:], strict=True))


def with_known_chunks(array: da.Array) -> da.Array:
    return array.copy().compute_chunk_sizes() if np.isnan(array.shape).any() else array


def no_rows(points: Any) -> Any:
    """Return a collection's shape or columns as a local one with no rows, for the core to check at once."""
    if isinstance(points, dd.DataFrame):
        return points._meta
    if isinstance(points, da.Array) and points.ndim == (1 if points.dtype.names else 2):
        known = with_known_chunks(points) if np.isnan(points.shape[1:]).any() else points
        return np.empty((0, *known.shape[1:]), points.dtype)
    arrived = f"an array of shape {points.shape}" if isinstance(points, da.Array) else type(points).__name__
    raise InputError(f"points must be a Dask array of shape (n, d) or a Dask DataFrame, not {arrived}")


def shared(value: Any) -> Delayed:
    """Return `value` as one node of the graph, however many tasks take it."""
    return delayed(value, traverse=False)


def read_block(data: Any, start: int, stop: int, **options: Any) -> io.Source:
    if len(data) != stop - start:
        raise InputError(
            f"the partition at global position {start:,} had {stop - start:,} rows, but now has {len(data):,}; "
            "the input is read more than once and must not change, so persist it first"
        )
    return io.read(data, first_row=start, **options)
