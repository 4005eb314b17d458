"""`cluster`: DBSCAN, in about four bytes a point beside the labels, however many pairs there are."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from kdstore.answers.delivery import Tell
from kdstore.common import options
from kdstore.errors import InputError
from kdstore.filter.projection import flattened
from kdstore.filter.selection import Selection
from kdstore.kernels import calls
from kdstore.kernels.arguments import FANOUT, LEAF_SIZE, MISSING, NO_SLOT, Sets
from kdstore.system.limits import require_room
from kdstore.system.threads import share_out
from kdstore.tree.build.budget import Progress
from kdstore.tree.masks import count_open, leaves_of, pack_masks
from kdstore.tree.search import nearest
from kdstore.tree.search.ranges import RangeSearch, leaf_regions
from kdstore.tree.search.scope import Scope
from kdstore.tree.segment import Segment
from kdstore.view import Held, View

SLAB_SLOTS, SLAB_SHARE = (1 << 14, 1 << 18), 1 / 64  # a slab is this share of the points, between those sizes


def slab_slots(view: View) -> int:
    return int(np.clip(view.live * SLAB_SHARE, *SLAB_SLOTS))


class Clusters:
    def __init__(self, view: View, radius: Any, min_points: Any, p: Any, where: Any, workers: Any) -> None:
        self._view, self._workers = view, options.worker_count(workers)
        self._radius, self._least = (
            view.space.distance("radius", radius),
            options.whole_number("min_points", min_points, 1),
        )
        self._metric = view.space.metric(view.space.exponent(p), view.scope.tiny)
        self._selection = Selection(view, where, self._workers)
        self._starts = {
            own: tree.leaf_base * LEAF_SIZE for own, tree in zip(view.segments, view.scope.numbered.trees, strict=True)
        }
        self._slots = sum(segment.slots for segment in view.segments)
        if self._slots >= NO_SLOT:
            raise InputError(
                f"cluster takes {NO_SLOT:,} slots at most, but the index has {self._slots:,}; rebalance it"
            )
        require_room(5 * self._slots, f"the clusters of {view.live:,} points", "a smaller index")

    def _slabs(self, stage: str, tell: Tell) -> Iterator[tuple[int, Segment, slice]]:
        view = self._view
        for number, segment in enumerate(view.segments):
            for slab in segment.slabs(slab_slots(view) * 8 * (segment.dim + 1)):
                yield number, segment, slab
                tell(Progress(stage, (self._starts[segment] + slab.stop) * view.live // self._slots, view.live))

    def _cores(self, tell: Tell) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return the leaf masks of the core points, and of those that may be on a border."""
        passing, scope = self._selection.masks(), self._selection.scope()
        cores, borders = [masks.copy() for masks in passing], [np.zeros_like(masks) for masks in passing]
        for number, segment, slab in self._slabs("counting", tell) if self._least > 1 else ():
            regions = leaf_regions(segment, passing[number], slab, self._radius, "all")
            counts = RangeSearch(scope, self._metric, regions, self._workers).count_up_to(self._least)
            cores[number][leaves_of(slab)] = pack_masks(counts >= self._least)
            borders[number][leaves_of(slab)] = pack_masks((counts > 1) & (counts < self._least))
        return cores, borders

    def _parents(self, tell: Tell) -> np.ndarray:
        """Return the root of each numbered slot's cluster, or NO_SLOT."""
        segments, (cores, borders) = self._view.segments, self._cores(tell)
        trees = list(map(Segment.masked_tree, segments, cores))
        scope = flattened(self._view, Scope(segments, trees, sum(map(count_open, cores)))).numbered
        parents, joined = np.full(self._slots, NO_SLOT, np.uint32), np.full(scope.children + FANOUT, NO_SLOT, np.uint32)
        for number, segment, slab in self._slabs("joining", tell):
            slots = segment.open_slots(cores[number], slab) + self._starts[segment]
            parents[slots] = slots
            regions = leaf_regions(segment, cores[number], slab, self._radius, "earlier")
            join = functools.partial(calls.join_ranges, sets=Sets(parents, joined, scope.trees[number].leaf_base))
            RangeSearch(scope.only(range(number + 1)), self._metric, regions, self._workers).run(join)

        wanted = nearest.wanted_for(self._view.space.dim, 1, self._radius, 0)
        for number, segment, slab in self._slabs("bordering", tell) if any(map(np.any, borders)) else ():
            slots = segment.open_slots(borders[number], slab)
            ids = nearest.search(scope, self._metric, wanted, segment.points_at(slots), self._workers)[1][:, 0]
            slots, ids = slots[ids != MISSING] + self._starts[segment], ids[ids != MISSING]
            for held in self._view.locate(ids, self._workers):
                parents[slots[held.positions]] = held.slots + self._starts[held.segment]
        flatten = calls.flatten_sets(parents)
        share_out(lambda: flatten, self._slots, workers=1, grain=1 << 16)
        return parents

    def labels(self, tell: Tell) -> Iterator[tuple[Held, np.ndarray]]:
        """Yield the labels of the live points, in id order."""
        parents, step = self._parents(tell), slab_slots(self._view)
        numbered, count = np.zeros(self._slots // LEAF_SIZE, np.uint32), np.zeros(1, np.int64)
        for held in self._view.by_id(step):
            slots = held.slots + self._starts[held.segment]
            labels = np.empty(len(slots), label_type(self._view))
            calls.number_sets(parents, numbered=numbered, count=count, slots=slots, labels=labels)(0, len(slots))
            yield held, labels


def label_type(view: View) -> type[np.signedinteger]:
    return np.int32 if view.live < 2**31 else np.int64
