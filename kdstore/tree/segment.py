"""One stored tree and its deletes. An *id* is the user's; a *slot* is a position in the tree's leaves."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from kdstore.kernels import calls
from kdstore.kernels.arguments import DAMAGED, FIRST_CHILD, LEAF_SIZE, LEAF_START, TWIG, Tree
from kdstore.store.groups import Group
from kdstore.system.threads import share_out
from kdstore.tree.rows import Rows

if TYPE_CHECKING:
    import pyarrow as pa

LEAVES_PER_SEEK = 256  # a scattered read costs about as much as this many leaves read in sequence
NO_LEAF_MASKS, NO_NODE_MASKS = np.empty(0, np.uint32), np.empty(0, np.uint8)


def unpack_masks(masks: np.ndarray) -> np.ndarray:
    """Return leaf masks as a bool for each slot."""
    return np.unpackbits(masks.view(np.uint8), bitorder="little").view(bool)


def is_open(masks: np.ndarray, slots: np.ndarray) -> np.ndarray:
    return masks[slots >> 5] >> (slots & 31) & 1 == 1


def count_open(masks: np.ndarray) -> int:
    return int(np.bitwise_count(masks).sum(dtype=np.int64))


class Segment:
    def __init__(self, group: Group, deletes: list[Group]) -> None:
        self.group, self.deletes, self.arrays = group, deletes, group.arrays
        facts = group.entry.facts
        self.ids, self.tiny = range(facts["id_start"], facts["id_stop"]), facts["tiny"]
        self.leaves, self.dim, _ = self.arrays["points"].shape
        self.stored = len(self.arrays["by_id"])
        self.deleted = sum(len(run.arrays["slots"]) for run in deletes)
        self.live = self.stored - self.deleted

    @property
    def groups(self) -> list[Group]:
        return [self.group, *self.deletes]

    @functools.cached_property
    def live_masks(self) -> np.ndarray:
        """For each leaf, a bit for each slot that holds a live point."""
        masks = np.full(self.leaves, 2**LEAF_SIZE - 1, np.uint32)
        for run in self.deletes:
            run.check()  # it is read whole anyway, and damage would bring a point back
        for slots in [self.arrays["unused"], *(run.arrays["slots"] for run in self.deletes)]:
            self.run(calls.close_slots(slots, leaf_masks=masks), len(slots))
        return masks

    def tree(self, leaf_masks: np.ndarray = NO_LEAF_MASKS, node_masks: np.ndarray = NO_NODE_MASKS) -> Tree:
        boxes, lowest, links, points, ids = (self.arrays[name] for name in Tree._fields[:5])
        numbers = (len(links) - 1, self.leaves, self.ids.start, int(ids.itemsize == 8))
        return Tree(boxes, lowest, links, points, ids.view(np.uint32), leaf_masks, node_masks, *numbers)

    def masked_tree(self, leaf_masks: np.ndarray) -> Tree:
        """Return a tree that yields only the slots in `leaf_masks`, and skips subtrees that have none."""
        tree = self.tree(leaf_masks, np.empty(len(self.arrays["links"]), np.uint8))
        self.group.expect(bulk=True)
        self.run(calls.mark_open_children(tree), len(tree.links))
        return tree

    @functools.cached_property
    def live_tree(self) -> Tree:
        if self.deleted > max(self.stored // 64, 4096):  # enough to have emptied whole subtrees
            return self.masked_tree(self.live_masks)
        return self.tree(self.live_masks if self.deleted else NO_LEAF_MASKS)

    def run(self, call: Callable[[int, int], int], total: int, workers: int = 1) -> None:
        if share_out(lambda: call, total, workers, grain=4096) == DAMAGED:
            raise self.group.damaged("a slot or a node number is out of range")

    def children(self, node: int) -> range:
        """Return a node's children: nodes, or leaves if it is a twig."""
        first_child, first_leaf = self.arrays["links"][node, [FIRST_CHILD, LEAF_START]].tolist()
        first, limit = (first_leaf, self.leaves) if first_child == TWIG else (first_child, node)
        count = np.count_nonzero(self.arrays["boxes"][node, 0, 0] < np.inf)
        if not first < first + count <= limit:
            raise self.group.damaged(f"the children of node {node} are out of range")
        return range(first, first + count)

    @property
    def bounds(self) -> np.ndarray:
        """The low and high corners of a box around every stored point."""
        root = self.arrays["boxes"][-1]
        return np.array([root[:, 0].min(axis=1), root[:, 1].max(axis=1)])

    def find(self, ids: np.ndarray, workers: int = 1) -> np.ndarray:
        """Return the slot of each id, deleted or not, or -1 if it isn't stored here."""
        slots = np.full(len(ids), -1)
        self.group.expect(bulk=len(ids) > self.leaves // LEAVES_PER_SEEK)
        call = calls.find_slots(self.tree(), len(self.ids), by_id=self.arrays["by_id"], ids=ids, slots=slots)
        self.run(call, len(ids), workers)
        return slots

    def is_deleted(self, slots: np.ndarray) -> np.ndarray:
        deleted, wanted = np.zeros(len(slots), bool), slots.astype(np.uint32)
        for run in (group.arrays["slots"] for group in self.deletes):
            deleted |= run.take(run.searchsorted(wanted), mode="clip") == wanted
        return deleted

    def by_id(self, masks: np.ndarray, ranks: slice) -> np.ndarray:
        """Return the slots in `masks` among a stretch of the stored ones, in id order."""
        self.group.expect(bulk=True)
        slots = self.arrays["by_id"][ranks].astype(np.int64)
        if slots.max(initial=0) >= self.leaves * LEAF_SIZE:
            raise self.group.damaged("'by_id' lists a slot that is out of range")
        return slots if masks is self.live_masks and not self.deleted else slots[is_open(masks, slots)]

    def ids_at(self, slots: np.ndarray | slice) -> np.ndarray:
        return self.arrays["ids"].reshape(-1)[slots].astype(np.int64) + self.ids.start

    def axis_at(self, axis: int, slots: np.ndarray | slice) -> np.ndarray:
        """Return one coordinate of some slots. A slice covers whole leaves."""
        points = self.arrays["points"]
        if isinstance(slots, slice):
            values = points[slots.start // LEAF_SIZE : slots.stop // LEAF_SIZE, axis].reshape(-1)
        else:
            values = points.reshape(-1).take(((slots >> 5) * self.dim + axis << 5) + (slots & 31))
        return values.astype(np.float64, copy=False)

    def points_at(self, slots: np.ndarray, workers: int = 1) -> np.ndarray:
        points = np.empty((len(slots), self.dim))
        self.run(calls.copy_points(self.tree(), slots, points=points), len(slots), workers)
        return points

    def column_at(self, number: int, kind: "pa.DataType", slots: np.ndarray | slice) -> "pa.Array":
        from kdstore.store.columns import read_column

        return read_column(self.group, number, kind, slots)

    def slabs(self, nbytes: float) -> Iterator[slice]:
        """Yield ranges of slots, whole leaves each, whose rows take about `nbytes` at most."""
        self.group.expect(bulk=True)
        texts = [array for name, array in self.arrays.items() if name.endswith("_offsets")]
        fixed = (self.group.nbytes - sum(int(offsets[-1]) for offsets in texts)) / self.leaves
        start = 0
        while start < self.leaves:
            count = min(max(int(nbytes / max(fixed, 1)), 1), self.leaves - start)
            while count > 1 and nbytes < sum(
                int(offsets[(start + count) * LEAF_SIZE]) - int(offsets[start * LEAF_SIZE]) for offsets in texts
            ):
                count //= 2
            yield slice(start * LEAF_SIZE, (start + count) * LEAF_SIZE)
            start += count

    def open_slots(self, masks: np.ndarray, slab: slice) -> np.ndarray:
        return np.flatnonzero(unpack_masks(masks[slab.start // LEAF_SIZE : slab.stop // LEAF_SIZE])) + slab.start

    def rows(self, masks: np.ndarray, schema: "pa.Schema | None", nbytes: float) -> Iterator[Rows]:
        """Yield the slots in `masks` in leaf order, with the columns of `schema`."""
        for slab in self.slabs(nbytes):
            slots, columns = self.open_slots(masks, slab), None
            if schema:
                import pyarrow as pa

                arrays = [self.column_at(number, kind, slots) for number, kind in enumerate(schema.types)]
                columns = pa.Table.from_arrays(arrays, schema=schema)
            yield Rows(self.points_at(slots), self.ids_at(slots), columns)


def segments_of(groups: dict[str, Group], known: Iterable[Segment] = ()) -> list[Segment]:
    """Return a commit's segments in id order. Those of `known` that haven't changed keep their caches."""
    unchanged = {tuple(segment.groups): segment for segment in known}
    segments = []
    for name, group in groups.items():
        if group.entry.facts["kind"] == "segment":
            deletes = [run for run in groups.values() if run.entry.facts.get("segment") == name]
            segments.append(unchanged.get((group, *deletes)) or Segment(group, deletes))
    return sorted(segments, key=lambda segment: segment.ids.start)
