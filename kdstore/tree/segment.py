"""One stored tree, with its deletes and updates. An *id* is the user's; a *slot* is a position in the tree's leaves.

Everything here reads through the groups' gates, so what it returns has been checked.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from kdstore.common.pieces import cuts
from kdstore.kernels import calls
from kdstore.kernels.arguments import DAMAGED, FIRST_CHILD, GATED_ARRAYS, LEAF_BITS, LEAF_SIZE, LEAF_START, TWIG, Tree
from kdstore.store import columns
from kdstore.store.groups import Group
from kdstore.system.threads import share_out
from kdstore.tree.fetched_ids import FetchedIds
from kdstore.tree.masks import is_open, leaves_of, listed_slots, open_before, unpack_masks
from kdstore.tree.rows import Rows
from kdstore.tree.trust import SEARCHED_ARRAYS, TRUSTED, GatedTrees, TreeGate

if TYPE_CHECKING:
    from kdstore.tree.columns import ColumnKey, SegmentColumn

LEAVES_PER_SEEK = 256  # a scattered read costs about as much as this many leaves read in sequence
# Deletes can have emptied whole subtrees, which are then worth marking, once they pass this share and this number.
MARKED_SHARE, MARKED_DELETES = 1 / 64, 4096
GRAIN = 4096  # slots or nodes in a piece of work
SHORT_TEXT = 64  # bytes. Counting every value of a column as this long at most wastes little, and needs no reading
NO_LEAF_MASKS, NO_NODE_MASKS = np.empty(0, np.uint32), np.empty(0, np.uint8)


class Segment:
    """`attached` is the groups of later commits that refer to `group`."""

    def __init__(self, group: Group, attached: Sequence[Group]) -> None:
        self.group, self.groups = group, [group, *attached]
        self.deletes = [run for run in attached if run.facts["kind"] == "deleted"]
        self._updates: dict[int, list[Group]] = {}
        for update in sorted(attached, key=lambda other: other.facts.get("order", 0)):
            if update.facts["kind"] == "values":
                self._updates.setdefault(update.facts["column"], []).append(update)
        self.ids, self.tiny = range(group.facts["id_start"], group.facts["id_stop"]), group.facts["tiny"]
        self.leaves, self.dim, _ = group.arrays["points"].shape
        self.slots, self.root = self.leaves * LEAF_SIZE, len(group.arrays["links"]) - 1
        self.stored = len(group.arrays["by_id"])
        self.deleted = sum(len(run.arrays["slots"]) for run in self.deletes)
        self.live = self.stored - self.deleted
        self._columns: dict[int, SegmentColumn] = {}

    # The tree

    @functools.cached_property
    def search_gate(self) -> TreeGate:
        return TreeGate(self.group, SEARCHED_ARRAYS)

    @functools.cached_property
    def _for_lookups(self) -> GatedTrees:
        return GatedTrees([TreeGate(self.group, GATED_ARRAYS)], [self.tree()])

    @functools.cached_property
    def _fetched_ids(self) -> FetchedIds:
        return FetchedIds(self.group)

    @functools.cached_property
    def live_masks(self) -> np.ndarray:
        """For each leaf, a bit for each slot that holds a live point."""
        masks = np.full(self.leaves, 2**LEAF_SIZE - 1, np.uint32)
        for slots in [self.group.gate.read("unused"), *map(listed_slots, self.deletes)]:
            self._run(functools.partial(calls.close_slots, slots, leaf_masks=masks), len(slots))
        return masks

    def tree(self, leaf_masks: np.ndarray = NO_LEAF_MASKS, node_masks: np.ndarray = NO_NODE_MASKS) -> Tree:
        """Return the unchecked arrays, for `GatedTrees`."""
        arrays = self.group.arrays
        return Tree(
            boxes=arrays["boxes"],
            lowest=arrays["lowest"],
            links=arrays["links"],
            points=arrays["points"],
            ids=arrays["ids"].view(np.uint32),
            leaf_masks=leaf_masks,
            node_masks=node_masks,
            open_before=open_before(leaf_masks),
            root=self.root,
            leaves=self.leaves,
            id_base=self.ids.start,
            wide_ids=int(arrays["ids"].itemsize == 8),
            trust=TRUSTED,
        )

    def masked_tree(self, leaf_masks: np.ndarray) -> Tree:
        """Return a tree that yields only the slots in `leaf_masks`, and skips subtrees that have none."""
        tree = self.tree(leaf_masks, np.empty(self.root + 1, np.uint8))
        self.group.expect(bulk=True)
        self.nodes(slice(None))  # the kernel reads them all
        self._run(lambda: calls.mark_open_children(tree), self.root + 1)
        return tree

    @functools.cached_property
    def live_tree(self) -> Tree:
        if self.deleted > max(self.stored * MARKED_SHARE, MARKED_DELETES):
            return self.masked_tree(self.live_masks)
        return self.tree(self.live_masks if self.deleted else NO_LEAF_MASKS)

    def _run(self, make_call: Callable[[], calls.Call], total: int, workers: int = 1) -> None:
        self._require_sound(share_out(make_call, total, workers, GRAIN))

    def _require_sound(self, outcome: int) -> None:
        if outcome == DAMAGED:
            raise self.group.damaged("a slot or a node number is out of range")

    def _run_on_tree(
        self, bind: Callable[[calls.Forest], calls.Call], total: int, workers: int, *kept: np.ndarray
    ) -> None:
        """`kept` are outputs that the kernel may leave partly as they were."""
        outcome = self._for_lookups.run(lambda gated: share_out(lambda: gated(bind), total, workers, GRAIN), sums=kept)
        self._require_sound(outcome)

    def nodes(self, numbers: slice) -> tuple[np.ndarray, np.ndarray]:
        """Return the boxes and the links of a range of nodes."""
        return self.group.gate.read("boxes", numbers), self.group.gate.read("links", numbers)

    def node(self, number: int) -> tuple[np.ndarray, list[int]]:
        boxes, links = self.nodes(slice(number, number + 1))
        return boxes[0], links[0].tolist()

    def children(self, node: int) -> range:
        """Return a node's children: nodes, or leaves if it is a twig."""
        boxes, links = self.node(node)
        first, limit = (links[LEAF_START], self.leaves) if links[FIRST_CHILD] == TWIG else (links[FIRST_CHILD], node)
        count = int(np.count_nonzero(boxes[0, 0] < np.inf))
        if not first < first + count <= limit:
            raise self.group.damaged(f"the children of node {node} are out of range")
        return range(first, first + count)

    @property
    def bounds(self) -> np.ndarray:
        """The low and high corners of a box around every stored point."""
        boxes, _ = self.node(self.root)
        return np.array([boxes[:, 0].min(axis=1), boxes[:, 1].max(axis=1)])

    # Ids, slots and points

    def find(self, ids: np.ndarray, workers: int = 1) -> np.ndarray:
        """Return the slot of each id, deleted or not, or -1 if it isn't stored here."""
        if not self._for_lookups.is_partial:
            return self._look_up(ids, workers)
        slots, own = np.full(len(ids), -1), np.flatnonzero((ids >= self.ids.start) & (ids < self.ids.stop))
        slots[own] = self._fetched_ids.find(ids[own] - self.ids.start)
        if len(rest := own[slots[own] < 0]):
            slots[rest] = self._look_up(ids[rest], workers)
        return slots

    def _look_up(self, ids: np.ndarray, workers: int) -> np.ndarray:
        slots, by_id = np.full(len(ids), -1), self.group.arrays["by_id"]
        for group in self.groups:  # the rows will be read next
            group.expect(bulk=len(ids) > self.leaves // LEAVES_PER_SEEK)
        self._run_on_tree(
            lambda tree: calls.find_slots(tree, len(self.ids), by_id=by_id, ids=ids, slots=slots),
            len(ids),
            workers,
            slots,
        )
        return slots

    def is_deleted(self, slots: np.ndarray) -> np.ndarray:
        deleted, wanted = np.zeros(len(slots), bool), slots.astype(np.uint32)
        for run in map(listed_slots, self.deletes):
            deleted |= run.take(run.searchsorted(wanted), mode="clip") == wanted
        return deleted

    def by_id(self, masks: np.ndarray, ranks: slice) -> np.ndarray:
        """Return the slots in `masks` among a stretch of the stored ones, in id order."""
        self._expect_all()
        slots = self.group.gate.read("by_id", ranks).astype(np.int64)
        if slots.max(initial=0) >= self.slots:
            raise self.group.damaged("'by_id' lists a slot that is out of range")
        return slots if masks is self.live_masks and not self.deleted else slots[is_open(masks, slots)]

    def live_by_id(self) -> np.ndarray:
        """Return every live slot, in id order."""
        if len(slots := self.by_id(self.live_masks, slice(None))) != self.live:
            raise self.group.damaged("'by_id' disagrees with the deletes")
        return slots

    def open_slots(self, masks: np.ndarray, slab: slice) -> np.ndarray:
        return np.flatnonzero(unpack_masks(masks[leaves_of(slab)])) + slab.start

    def ids_at(self, slots: np.ndarray | slice) -> np.ndarray:
        return self.group.gate.take("ids", slots).astype(np.int64) + self.ids.start

    def axis_at(self, axis: int, slots: np.ndarray | slice) -> np.ndarray:
        """Return one coordinate of some slots. A slice covers whole leaves."""
        if isinstance(slots, slice):
            values = self.group.gate.read("points", leaves_of(slots))[:, axis].reshape(-1)
        else:
            row = (slots >> LEAF_BITS) * self.dim + axis
            values = self.group.gate.take("points", (row << LEAF_BITS) + (slots & LEAF_SIZE - 1))
        return values.astype(np.float64, copy=False)

    def points_at(self, slots: np.ndarray, workers: int = 1) -> np.ndarray:
        points = np.empty((len(slots), self.dim))
        self._run_on_tree(lambda tree: calls.copy_points(tree, slots, points=points), len(slots), workers)
        return points

    # Columns

    def updates(self, number: int) -> list[Group]:
        """Return the groups that updates of a column have left, oldest first."""
        return self._updates.get(number, [])

    def layers(self, number: int) -> list[Group]:
        """Return the group that has a column's value for every slot, and then its patches."""
        updates = self.updates(number)
        return updates if updates and "slots" not in updates[0].arrays else [self.group, *updates]

    def column(self, key: "ColumnKey") -> "SegmentColumn":
        if key.number not in self._columns:
            from kdstore.tree.columns import SegmentColumn

            self._columns[key.number] = SegmentColumn(self.layers(key.number), key)
        return self._columns[key.number]

    def longest(self, number: int) -> int:
        """Return a number of bytes that no value of a column exceeds: 0 unless it is text."""
        return max(columns.longest(group, number) for group in self.layers(number))

    def superseded(self, retired: Iterable[int]) -> list[str]:
        """Return the arrays of the segment's own group that belong to `retired` columns, or to replaced ones."""
        replaced = [number for number in self._updates if self.layers(number)[0] is not self.group]
        return [name for number in [*retired, *replaced] for name in columns.arrays_of(self.group, number)]

    # Whole rows

    def _expect_all(self) -> None:
        for group in self.groups:
            group.expect(bulk=True)

    def slabs(self, nbytes: float, keys: Iterable["ColumnKey"] = ()) -> Iterator[slice]:
        """Yield ranges of slots, whole leaves each, whose points and those columns take about `nbytes` at most."""
        self._expect_all()
        lengths = {key: self.longest(key.number) for key in keys}
        long_texts = [key for key, length in lengths.items() if length > SHORT_TEXT]
        row_bytes = 8 * (self.dim + 1 + len(lengths)) + sum(size for size in lengths.values() if size <= SHORT_TEXT)
        step = max(int(nbytes / (row_bytes * LEAF_SIZE)), 1) * LEAF_SIZE
        for start in range(0, self.slots, step):
            slab = slice(start, min(start + step, self.slots))
            if not long_texts:
                yield slab
                continue
            sizes = sum((self.column(key).text_bytes(slab) for key in long_texts), np.array(row_bytes))
            for leaves in cuts(sizes.reshape(-1, LEAF_SIZE).sum(axis=1), nbytes):
                yield slice(start + leaves.start * LEAF_SIZE, start + leaves.stop * LEAF_SIZE)

    def slabs_of(self, slots: int) -> Iterator[slice]:
        """Yield slabs of about so many slots."""
        return self.slabs(slots * 8 * (self.dim + 1))

    def rows(self, masks: np.ndarray, keys: Mapping[str, "ColumnKey"], nbytes: float) -> Iterator[Rows]:
        """Yield the slots in `masks` in leaf order, with those columns."""
        for slab in self.slabs(nbytes, keys.values()):
            slots, table = self.open_slots(masks, slab), None
            if keys:
                import pyarrow as pa

                table = pa.Table.from_arrays([self.column(key).read(slots) for key in keys.values()], names=list(keys))
            yield Rows(self.points_at(slots), self.ids_at(slots), table)


def segments_of(groups: dict[str, Group], known: Iterable[Segment] = ()) -> list[Segment]:
    """Return a commit's segments in id order. Those of `known` that haven't changed keep their caches."""
    unchanged, attached = {tuple(segment.groups): segment for segment in known}, collections.defaultdict(list)
    for group in groups.values():
        attached[group.facts.get("segment")].append(group)
    segments = [
        unchanged.get((group, *attached[group.name])) or Segment(group, attached[group.name])
        for group in attached[None]
    ]
    return sorted(segments, key=lambda segment: segment.ids.start)
