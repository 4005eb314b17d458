"""Runs the range kernel: counts hits, collects them, or streams them in pieces of bounded size."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from kdstore.common.pieces import cuts
from kdstore.kernels import calls
from kdstore.kernels.arguments import (
    BOX,
    COUNT,
    DAMAGED,
    FIRST_CHILD,
    LEAF_SIZE,
    TEAM,
    TWIG,
    UNUSUAL,
    Hits,
    Metric,
    Pile,
    Regions,
)
from kdstore.system.threads import Call, share_out
from kdstore.tree.grouping import NO_ORDER, spatial_order
from kdstore.tree.masks import leaves_of, unpack_masks
from kdstore.tree.search.arrays import empty_arrays
from kdstore.tree.search.scope import Scope
from kdstore.tree.search.scout import scout_regions
from kdstore.tree.segment import Segment
from kdstore.tree.trust import Gated

PIECE = 1 << 20  # hits in one streamed piece
NO_INTS, NO_FLOATS = np.empty(0, np.int64), np.empty(0)
Own = Literal["all", "others", "earlier"]  # the slots of its own segment that a stored point may find


class Found(NamedTuple):
    """Query `i` owns `offsets[i]:offsets[i + 1]` of `ids` and, unless it is a box, of `distances`."""

    offsets: np.ndarray
    ids: np.ndarray
    distances: np.ndarray | None

    def queries(self, first: int) -> np.ndarray:
        """Return each hit's query, if they are numbered from `first`."""
        return np.repeat(np.arange(first, first + len(self.offsets) - 1), np.diff(self.offsets))

    def where(self, kept: np.ndarray) -> Found:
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
    counts.cumsum(out=offsets[1:])
    return offsets


def regions_of(
    low: np.ndarray, high: np.ndarray, radii: np.ndarray = NO_FLOATS, walls: np.ndarray = NO_FLOATS
) -> Regions:
    """Return boxes, or if `low` is `high`, balls with one radius or one each."""
    return Regions(low, high, radii, int(len(radii) > 1), NO_ORDER, walls)


def leaf_regions(segment: Segment, masks: np.ndarray, slab: slice, radius: float, own: Own) -> Regions:
    """Return balls around the slots of a slab. Those that aren't in `masks` find nothing."""
    points = segment.points_at(np.arange(slab.start, slab.stop))
    points[np.flatnonzero(~unpack_masks(masks[leaves_of(slab)]))] = np.nan
    return regions_of(points, points, np.array([radius]))._replace(
        own_base=-1 if own == "all" else segment.ids.start,
        own_leaf=slab.start // LEAF_SIZE,
        finds_later=int(own != "earlier"),
    )


class RangeSearch:
    def __init__(self, scope: Scope, metric: Metric, regions: Regions, workers: int) -> None:
        self._scope, self._metric, self._workers = scope, metric, workers
        self.size, self._is_stored = len(regions.low), regions.own_leaf >= 0
        if not self._is_stored and scope.gains_from_order(self.size):
            regions = regions._replace(order=spatial_order(regions.low, workers))
        self._regions = regions
        self._counts: np.ndarray | None = None
        self._is_doubtful = False

    def run(
        self,
        bind: Callable[[Metric, calls.Forest, Regions], Call],
        hits: int = 0,
        sums: Sequence[np.ndarray] = (),
        only_counts: bool = False,
    ) -> None:
        """Search into a sink. `bind` is called once for each thread.

        `sums` are all that the sink adds to. Without them it can't start again, so remote trees are fetched whole.
        """
        scope = self._scope
        if scope.points and self.size:
            scope.expect(self.size, hits)
            # A few regions may each be huge. Many are dealt in whole teams, as stored leaves must be.
            grain = TEAM if self._is_stored or self.size >= 8 * TEAM else 1

            def search(gated: Gated) -> int:
                def make_call() -> Call:
                    return gated(lambda forest: bind(self._metric, forest, self._regions))

                return share_out(make_call, self.size, self._workers, grain)

            if self._is_stored or not sums:
                scope.gated.fetch_all()
            scout = functools.partial(scout_regions, scope, self._metric, self._regions, only_counts)
            if (outcome := scope.gated.run(search, scout, sums)) == DAMAGED:
                raise scope.damaged()
            self._is_doubtful |= outcome == UNUSUAL

    def _run(self, hits: Hits) -> None:
        self.run(functools.partial(calls.search_ranges, hits=hits), len(hits.ids), [hits.cursors], not len(hits.ids))

    def count(self) -> np.ndarray:
        if self._counts is None:
            self._counts = self.count_up_to(0)
        return self._counts

    def count_up_to(self, enough: int) -> np.ndarray:
        """Count, but stop for a query once it has `enough` hits, unless that is 0."""
        counts = np.zeros(self.size, np.int64)
        self._run(Hits(counts, NO_INTS, NO_INTS, NO_FLOATS, enough))
        return counts

    def has_doubts(self) -> bool:
        """Return whether any hit is too near a wall to be sure of."""
        self.count()
        return self._is_doubtful

    def fill(self, found: Found) -> None:
        """Write the hits into `found`, whose offsets come from `count`."""
        if found.offsets[-1] > found.offsets[0]:
            cursors, stops = found.offsets[:-1].copy(), found.offsets[1:]
            self._run(Hits(cursors, stops, found.ids, NO_FLOATS if found.distances is None else found.distances))
            if (cursors != stops).any():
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
        size, counts = TEAM if self._is_stored else 1, self.count()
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
            own_leaf=regions.own_leaf + queries.start // LEAF_SIZE * self._is_stored,
            walls=regions.walls[queries],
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
