"""`cluster`: DBSCAN, in about four bytes a point beside the labels, however many pairs there are."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kdstore.answers.delivery import Tell
from kdstore.answers.neighbourhoods import split_threads
from kdstore.common import options
from kdstore.errors import InputError
from kdstore.filter.projection import masked_scope
from kdstore.filter.selection import Selection
from kdstore.kernels import calls
from kdstore.kernels.arguments import FANOUT, LEAF_SIZE, NO_SLOT, Sets
from kdstore.system.limits import require_room
from kdstore.system.threads import in_order, share_out
from kdstore.tree.build.budget import Progress
from kdstore.tree.masks import leaves_of, pack_masks, unpack_masks
from kdstore.tree.search import nearest
from kdstore.tree.search.ranges import RangeSearch, leaf_regions
from kdstore.tree.segment import Segment
from kdstore.view import Held, View

SLAB_SHARE = 1 / 128  # of the points, for all the slabs in hand
SLAB_SLOTS = 1 << 14, 1 << 18  # the least and the most in one
Step = Callable[[int, Segment, slice, int], None]  # takes a segment's number, the segment, a slab of it, and workers


def slab_slots(view: View, workers: int = 1) -> int:
    return int(np.clip(view.live * SLAB_SHARE / workers, *SLAB_SLOTS))


class Clusters:
    def __init__(self, view: View, radius: Any, min_points: Any, p: Any, where: Any, workers: Any) -> None:
        self._view, self._workers = view, options.worker_count(workers)
        self._radius = view.space.distance("radius", radius)
        self._least = options.whole_number("min_points", min_points, 1)
        self._metric = view.space.metric(view.space.exponent(p), view.scope.tiny)
        self._selection = Selection(view, where, self._workers)
        self._starts, self._slots = view.scope.first_slots, view.slots
        if self._slots >= NO_SLOT:
            raise InputError(
                f"cluster takes {NO_SLOT:,} slots at most, but the index has {self._slots:,}; rebalance it"
            )
        require_room(5 * self._slots, f"the clusters of {view.live:,} points", "a smaller index")

    def _each_slab(self, step: Step, stage: str, tell: Tell) -> None:
        view, size = self._view, slab_slots(self._view, self._workers)
        outer, inner = split_threads(self._metric, view.live / size, self._workers)
        slabs = ((number, own, slab) for number, own in enumerate(view.segments) for slab in own.slabs_of(size))

        def take(part: tuple[int, Segment, slice]) -> int:
            step(*part, inner)
            return self._starts[part[1]] + part[2].stop

        for done in in_order(take, slabs, outer):
            tell(Progress(stage, done * view.live // self._slots, view.live))

    def _cores(self, tell: Tell) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return the leaf masks of the core points, and of those that may be on a border."""
        passing, scope, enough = self._selection.masks(), self._selection.scope(), self._least - 1
        cores, borders = [masks.copy() for masks in passing], [np.zeros_like(masks) for masks in passing]

        def count(number: int, segment: Segment, slab: slice, workers: int) -> None:
            regions = leaf_regions(segment, passing[number], slab, self._radius, "others")
            others = RangeSearch(scope, self._metric, regions, workers).count_up_to(enough)
            cores[number][leaves_of(slab)] = pack_masks(others >= enough)
            borders[number][leaves_of(slab)] = pack_masks((others > 0) & (others < enough))

        if enough:
            self._each_slab(count, "counting", tell)
        return cores, borders

    def _parents(self, tell: Tell) -> np.ndarray:
        """Return the root of each numbered slot's cluster, or NO_SLOT."""
        cores, borders = self._cores(tell)
        scope = masked_scope(self._view, cores).numbered
        earlier = [scope.only(range(number + 1)) for number in range(len(cores))]
        parents, joined = np.arange(self._slots, dtype=np.uint32), np.full(scope.children + FANOUT, NO_SLOT, np.uint32)
        wanted = nearest.wanted_for(self._view.space.dim, 1, self._radius, 0)

        def join(number: int, segment: Segment, slab: slice, workers: int) -> None:
            regions = leaf_regions(segment, cores[number], slab, self._radius, "earlier")
            bind = functools.partial(calls.join_ranges, sets=Sets(parents, joined, scope.trees[number].leaf_base))
            RangeSearch(earlier[number], self._metric, regions, workers).run(bind)

            own = parents[self._starts[segment] :]
            own[slab][~unpack_masks(cores[number][leaves_of(slab)])] = NO_SLOT
            if len(slots := segment.open_slots(borders[number], slab)):
                ids = nearest.search(scope, self._metric, wanted, segment.points_at(slots), workers)[1][:, 0]
                for held in self._view.locate(ids, workers):
                    own[slots[held.positions]] = held.slots + self._starts[held.segment]

        self._each_slab(join, "joining", tell)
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
