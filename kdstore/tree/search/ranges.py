"""Runs the range kernel: counts hits, collects them, or streams them in pieces of bounded size."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kdstore.common.pieces import cuts
from kdstore.kernels import calls
from kdstore.kernels.arguments import BOX, COUNT, FIRST_CHILD, LEAF_SIZE, RUN, TWIG, Fixed, Hits, Metric, Pile, Regions
from kdstore.system.threads import Call, share_out
from kdstore.tree.grouping import NO_ORDER, spatial_order
from kdstore.tree.masks import unpack_masks
from kdstore.tree.search.arrays import empty_arrays
from kdstore.tree.search.scope import Scope
from kdstore.tree.segment import Segment

PIECE = 1 << 20  # hits in one streamed piece
NO_INTS, NO_FLOATS = np.empty(0, np.int64), np.empty(0)


class Found(NamedTuple):
    """Query `i` owns `offsets[i]:offsets[i + 1]` of `ids` and, unless it is a box, of `distances`."""

    offsets: np.ndarray
    ids: np.ndarray
    distances: np.ndarray | None

    def where(self, kept: np.ndarray) -> "Found":
        offsets = offsets_of(kept)[self.offsets]
        return Found(offsets, self.ids[kept], None if self.distances is None else self.distances[kept])

    def sort(self, workers: int) -> None:
        """Order each query's hits by distance, then id."""
        most = int(np.diff(self.offsets).max(initial=0))
        distances = NO_FLOATS if self.distances is None else self.distances

        def make_call() -> Call:
            return calls.sort_matches(self.offsets, pile_for(most), distances=distances, ids=self.ids)

        share_out(make_call, len(self.offsets) - 1, workers, grain=1)


def pile_for(hits: int) -> Pile:
    """Return room to sort that many hits in."""
    room = hits + 2 * LEAF_SIZE
    return Pile(np.empty(room), np.empty(room, np.int64), np.empty(room), np.empty(room, np.int64))


def offsets_of(counts: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def regions_of(low: np.ndarray, high: np.ndarray, radii: np.ndarray = NO_FLOATS) -> Regions:
    """Return separate queries: boxes, or if `low` is `high`, balls with one radius or one each."""
    return Regions(low, high, radii, int(len(radii) > 1), NO_ORDER, Fixed(1), Fixed(-1), Fixed(0))


def leaf_regions(segment: Segment, masks: np.ndarray, slab: slice, radius: float, is_own: bool) -> Regions:
    """Return balls around the stored points in `masks`, in groups of a leaf. The other slots are NaN."""
    first, last = slab.start // LEAF_SIZE, slab.stop // LEAF_SIZE
    points = segment.points_at(np.arange(slab.start, slab.stop))
    points[np.flatnonzero(~unpack_masks(masks[first:last]))] = np.nan
    own_base = segment.ids.start if is_own else -1
    return Regions(points, points, np.array([radius]), 0, NO_ORDER, Fixed(LEAF_SIZE), own_base, first)


class RangeSearch:
    def __init__(self, scope: Scope, metric: Metric, regions: Regions, workers: int) -> None:
        self._scope, self._metric, self._workers = scope, metric, workers
        self._groups = len(regions.low) // regions.group
        if regions.group == 1 and scope.gains_from_order(self._groups):
            regions = regions._replace(order=spatial_order(regions.low, workers))
        self._regions = regions

    def _run(self, hits: Hits) -> None:
        scope = self._scope
        if scope.points and self._groups:
            scope.expect(len(hits.cursors), len(hits.ids))
            bind = functools.partial(calls.search_ranges, self._metric, regions=self._regions, hits=hits)
            # A few regions may each be huge. Many are dealt in the runs whose walks the kernel shares.
            grain = 1 if self._groups < RUN * RUN else RUN
            if share_out(lambda: scope.gated.call(bind), self._groups, self._workers, grain):
                raise scope.damaged()

    def count(self) -> np.ndarray:
        counts = np.zeros(len(self._regions.low), np.int64)
        self._run(Hits(counts, NO_INTS, NO_INTS, NO_FLOATS))
        return counts

    def fill(self, found: Found) -> None:
        """Write the hits into `found`, whose offsets come from `count`."""
        if found.offsets[-1] > found.offsets[0]:
            cursors, stops = found.offsets[:-1].copy(), found.offsets[1:]
            self._run(Hits(cursors, stops, found.ids, NO_FLOATS if found.distances is None else found.distances))
            if not np.array_equal(cursors, stops):
                raise self._scope.damaged()

    def collect(self, counts: np.ndarray) -> Found:
        offsets = offsets_of(counts)
        if self._metric.norm == BOX:
            found = Found(offsets, np.empty(offsets[-1], np.int64), None)
        else:
            found = Found(offsets, *empty_arrays((offsets[-1],), np.int64, np.float64))
        self.fill(found)
        return found

    def pieces(self) -> Iterator[tuple[slice, Found]]:
        """Yield ranges of queries and their hits. A query with very many comes in several pieces."""
        size, counts = self._regions.group, self.count()
        for groups in cuts(counts.reshape(-1, size).sum(axis=1), PIECE):
            queries = slice(groups.start * size, groups.stop * size)
            regions = self._between(queries)
            if counts[queries].sum() <= PIECE:
                yield (queries, RangeSearch(self._scope, self._metric, regions, self._workers).collect(counts[queries]))
            else:
                for scope in _subtrees(self._scope, PIECE // size):
                    search = RangeSearch(scope, self._metric, regions, self._workers)
                    if (found := search.collect(search.count())).ids.size:
                        yield queries, found

    def _between(self, queries: slice) -> Regions:
        regions = self._regions
        return regions._replace(
            low=regions.low[queries],
            high=regions.high[queries],
            radii=regions.radii[queries] if regions.radius_step else regions.radii,
            order=NO_ORDER,
            own_leaf=regions.own_leaf + queries.start // LEAF_SIZE if regions.group > 1 else regions.own_leaf,
        )


def _subtrees(scope: Scope, most: int) -> Iterator[Scope]:
    """Cut a scope into subtrees of at most `most` points."""
    for segment, tree in zip(scope.segments, scope.trees, strict=True):
        pending = [tree.root]
        while pending:
            node = pending.pop()
            _, links = segment.node(node)
            if links[COUNT] <= most or links[FIRST_CHILD] == TWIG:
                yield Scope([segment], [tree._replace(root=node)], scope.points)
            else:
                pending += segment.children(node)
