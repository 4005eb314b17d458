"""Builds one subtree for each bucket, and then the levels above them.

Nodes are numbered children first. Each bucket's root is held back, so that at the end the roots can lie
side by side, as the children of one node must.
"""

import itertools
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kdstore.common.aligned import aligned_empty
from kdstore.kernels import calls
from kdstore.kernels.arguments import FANOUT, LEAF_SIZE, LINK_FIELDS, BucketPlace, BucketRoom, BucketRows, Leaves, Nodes
from kdstore.store.manifest import Shape
from kdstore.tree.grouping import Grouping
from kdstore.tree.rows import Rows

if TYPE_CHECKING:
    import pyarrow as pa

NODE_ARRAYS = ("boxes", "lowest", "links")


def nodes_over(count: int) -> int:
    """Return the number of nodes in a tree whose lowest level has `count`."""
    return count + nodes_over(-(-count // FANOUT)) if count > 1 else count


def _copies(size: int) -> int:
    """Return the slots that each point takes. A tiny set is spread thin, so that it still has splits."""
    return min(FANOUT * LEAF_SIZE >> (size - 1).bit_length(), LEAF_SIZE) if size <= LEAF_SIZE else 1


class Load(NamedTuple):
    """Consecutive buckets that are in memory together."""

    first_bucket: int
    rows: Rows
    grouping: Grouping


class Subtree(NamedTuple):
    arrays: dict[str, np.ndarray]
    columns: "list[pa.Array]"  # a value for each slot, with nulls in the unused ones


class TreeBuilder:
    """Knows where every bucket goes, so buckets can be built on any thread and written in order."""

    def __init__(self, sizes: np.ndarray, dim: int, dtype: str, ids: range) -> None:
        self._sizes, self._dim, self._dtype, self._ids = sizes.tolist(), dim, np.dtype(dtype).str, ids
        self._id_dtype = "<u4" if len(ids) <= 2**32 else "<i8"
        self._leaves = [-(-size * _copies(size) // LEAF_SIZE) for size in self._sizes]
        self._nodes = [nodes_over(-(-leaves // FANOUT)) for leaves in self._leaves]
        self._first_leaf = list(itertools.accumulate(self._leaves, initial=0))
        self._first_node = list(itertools.accumulate((nodes - 1 for nodes in self._nodes), initial=0))
        self._top = self._new_nodes(nodes_over(len(sizes)), self._first_node[-1])
        self._scratch = threading.local()
        self.slots = self._first_leaf[-1] * LEAF_SIZE

    def shapes(self) -> dict[str, Shape]:
        nodes, leaves, count = self._top.base + len(self._top.links), self._first_leaf[-1], sum(self._sizes)
        top = {name: getattr(self._top, name) for name in NODE_ARRAYS}
        return {
            **{name: Shape(array.dtype.str, (nodes, *array.shape[1:])) for name, array in top.items()},
            "points": Shape(self._dtype, (leaves, self._dim, LEAF_SIZE)),
            "ids": Shape(self._id_dtype, (leaves, LEAF_SIZE)),
            "unused": Shape("<u4", (self.slots - count,)),
            "by_id": Shape("<u4", (count,)),
        }

    def _new_nodes(self, count: int, base: int) -> Nodes:
        boxes = np.empty((count, self._dim, 2, FANOUT))
        return Nodes(boxes, np.empty((count, FANOUT), np.uint32), np.empty((count, LINK_FIELDS), np.uint32), base)

    def _room(self) -> BucketRoom:
        """Return this thread's working arrays for `construct.build_bucket`."""
        if not hasattr(self._scratch, "room"):
            self._scratch.room = bucket_room(self._dim, max(self._leaves) * LEAF_SIZE)
        return self._scratch.room

    def build(self, load: Load, number: int, row_slots: np.ndarray) -> Subtree:
        """Build the load's bucket `number`, and note each of its rows' slot in `row_slots`."""
        bucket = load.first_bucket + number
        first_leaf, leaves = self._first_leaf[bucket], self._leaves[bucket]
        points = np.empty((leaves, self._dim, LEAF_SIZE), self._dtype)
        ids, slot_rows = np.empty(leaves * LEAF_SIZE, self._id_dtype), np.empty(leaves * LEAF_SIZE, np.int64)
        nodes = self._new_nodes(self._nodes[bucket], self._first_node[bucket])
        calls.build_bucket(
            BucketRows(load.rows.points, load.rows.kernel_ids(), order=load.grouping.order, slots=row_slots),
            BucketPlace(first_leaf, leaves, copies=_copies(self._sizes[bucket]), id_base=self._ids.start),
            self._room(),
            Leaves(points=points, ids=ids, rows=slot_rows),
            nodes,
        )(*load.grouping.starts[number : number + 2].tolist())

        unused = (np.flatnonzero(slot_rows < 0) + first_leaf * LEAF_SIZE).astype(np.uint32)
        arrays = {"points": points, "ids": ids, "unused": unused}
        for name in NODE_ARRAYS:
            arrays[name], getattr(self._top, name)[bucket] = (getattr(nodes, name)[:-1], getattr(nodes, name)[-1])
        if load.rows.columns is None:
            return Subtree(arrays, [])
        from kdstore.common.arrow import from_numpy, whole

        in_slot_order = load.rows.columns.take(from_numpy(slot_rows, slot_rows < 0))
        return Subtree(arrays, list(map(whole, in_slot_order.columns)))

    def top_pieces(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the buckets' roots and the levels above them, once every bucket is built."""
        if len(self._sizes) > 1:
            calls.grow_levels(self._top)(0, len(self._sizes))
        return ((name, getattr(self._top, name)) for name in NODE_ARRAYS)


def bucket_room(dim: int, slots: int) -> BucketRoom:
    # The blocks on the way to any leaf add up to less than five times the first, plus their margins.
    blocks = aligned_empty((dim + 1) * (5 * slots + 2048), np.int32)
    coordinates, spare = aligned_empty(dim * slots, np.float64), aligned_empty(dim * slots, np.float64)
    return BucketRoom(coordinates, np.empty(slots, np.int64), blocks, spare, np.empty(slots, np.int32))
