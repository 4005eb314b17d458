"""Pairs of stored points within a radius, in one index or between two, found leaf against leaf."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kdstore.common import options
from kdstore.errors import InputError
from kdstore.filter.selection import Selection
from kdstore.kernels import calls
from kdstore.results import Pairs
from kdstore.system.limits import require_room
from kdstore.system.threads import share_out
from kdstore.tree.search.arrays import empty_arrays
from kdstore.tree.search.ranges import Found, RangeSearch, leaf_regions, offsets_of
from kdstore.tree.segment import Segment
from kdstore.view import View

SLAB_BYTES = 8 << 20
KEPT_SLOTS = 1 << 16  # up to this, searches are kept from counting to filling. Each has a copy of its slab's points
PAIR_BYTES = 24
SORTED_PAIR_BYTES = 2 * PAIR_BYTES + 8  # a copy, and the order


class PairsRequest:
    def __init__(
        self, view: View, other: View | None, radius: Any, p: Any, where: Any, other_where: Any, workers: Any, sort: Any
    ) -> None:
        space = view.space
        self._radius, self._p = space.distance("radius", radius), space.exponent(p)
        self._sort = options.flag("sort", sort)
        self.views, self.is_own, self._workers = (view, other or view), other is None, options.worker_count(workers)
        self._left = self.right = Selection(view, where, self._workers)
        self._shape = (view.state.next_id, (other or view).state.next_id)
        if other is not None:
            space.require_same(other.space)
            self.right = Selection(other, other_where, self._workers)
        elif other_where is not None:
            raise InputError(
                "other_where filters the other index, but there is none; where filters both ends of a pair"
            )
        self.metric = space.metric(self._p, any(own.scope.tiny for own in self.views))

    def searches(self) -> Iterator[tuple[Segment, slice, RangeSearch]]:
        """Yield each slab of our segments, and the search for its points' partners in numbered trees."""
        right = self.right.scope().numbered
        for number, (segment, masks) in enumerate(zip(self.views[0].segments, self._left.masks(), strict=True)):
            # A pair across two segments of one index is found from the later.
            scope = right.only(range(number + 1)) if self.is_own else right
            for slab in segment.slabs(SLAB_BYTES):
                regions = leaf_regions(segment, masks, slab, self._radius, "earlier" if self.is_own else "all")
                yield segment, slab, RangeSearch(scope, self.metric, regions, self._workers)

    def _name_left(self, ids: np.ndarray, found: Found, left: np.ndarray) -> None:
        call = calls.name_pairs(found.offsets, self.is_own, query_ids=ids, left=left, right=found.ids)
        share_out(lambda: call, len(ids), self._workers, grain=256)

    def _pairs(self, left: np.ndarray, right: np.ndarray, distances: Any) -> Pairs:
        order = np.lexsort((right, left)) if self._sort else slice(None)
        return Pairs(left[order], right[order], distances[order], self._shape, self.is_own)

    def collect(self) -> Pairs:
        all_offsets, total = [], 0
        kept = list(self.searches()) if self.views[0].slots <= KEPT_SLOTS else None
        for *_, search in kept or self.searches():
            all_offsets.append(offsets_of(search.count()) + total)
            total = int(all_offsets[-1][-1])
            require_room(
                total * (SORTED_PAIR_BYTES if self._sort else PAIR_BYTES), f"{total:,} or more pairs", "iter_pairs"
            )
        left, right, distances = empty_arrays((total,), np.int64, np.int64, np.float64)
        for offsets, (segment, slab, search) in zip(all_offsets, kept or self.searches(), strict=True):
            search.fill(found := Found(offsets, right, distances))
            self._name_left(segment.ids_at(slab), found, left)
        return self._pairs(left, right, distances)

    def stream(self) -> Iterator[Pairs]:
        for segment, slab, search in self.searches():
            ids = segment.ids_at(slab)
            for queries, found in search.pieces():
                if len(left := np.empty_like(found.ids)):
                    self._name_left(ids[queries], found, left)
                    yield self._pairs(left, found.ids, found.distances)
