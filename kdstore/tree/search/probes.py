"""Probes: searches with everything but the query prepared, so that a call costs little more than its kernel.

A probe is for one thread at a time. It returns None if anything is unusual, and leaves that to the general search.
"""

import ctypes
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kdstore.common.memo import remember
from kdstore.kernels import calls
from kdstore.kernels.arguments import BOX, WALL_FIELDS, Batch, Fixed, Hits, Metric, Wanted
from kdstore.tree.grouping import NO_ORDER
from kdstore.tree.search.nearest import NO_ROWS, bind_nearest, blank_results
from kdstore.tree.search.ranges import NO_FLOATS, NO_INTS, pile_for, regions_of
from kdstore.tree.search.scope import Scope

PROBE_QUERIES, PROBE_DIM, PROBE_HITS = 256, 4, 4096  # with more, preparing a search is a small part of it
BATCH_HITS = 4 * PROBE_HITS
FIRST_PIECE, LATER_PIECE = 8, 128  # queries in one call of a kernel
PATIENCE = 1e-3  # seconds of work left. With more, a batch needs the general search, for its threads and Ctrl-C
ZERO, ONE = ctypes.c_int64(0), ctypes.c_int64(1)  # converted once

# Writes one query, from the user's coordinates, where a probe reads it. It returns False if the query is unusual.
Placer = Callable[[list[float]], bool]
MakePlacer = Callable[[np.ndarray], Placer]  # given the array to write to
Hitlist = tuple[np.ndarray, np.ndarray, np.ndarray | None]  # as a `Found`, which takes longer to make


class Probe:
    def __init__(self, scope: Scope, bind: Callable[[calls.Forest], calls.Call]) -> None:
        scope.expect(1, 0)
        self._watch = scope.gated.new_watch()
        self._unsure = self._watch.unsure
        self._call: Any = bind(self._watch.forest)

    def _run(self, call: Any, start: Any = ZERO, stop: Any = ONE) -> bool:
        """Search, check the pages that were read, and return whether the answer is complete."""
        outcome = call(start, stop)
        if self._unsure[0]:
            if self._watch.is_partial:  # the general search knows how to fetch them in few rounds
                self._watch.take_lacking()
                self._watch.catch_up()
                return False
            self._watch.admit()
        return not outcome

    def _run_batch(self, count: int) -> bool:
        """Do the same for several queries, but give up once they prove slow."""
        start, stop, began = 0, min(FIRST_PIECE, count), time.perf_counter()
        while self._run(self._call, start, stop):
            if stop == count:
                return True
            if (time.perf_counter() - began) / stop * (count - stop) > PATIENCE:
                break
            start, stop = stop, min(stop + LATER_PIECE, count)
        return False


class NearestProbe(Probe):
    def __init__(self, scope: Scope, metric: Metric, wanted: Wanted, make_placer: MakePlacer) -> None:
        self._queries = np.empty((PROBE_QUERIES, metric.dim))
        self._distances, self._ids = blank_results(scope, PROBE_QUERIES, wanted.k)
        self._first = self._queries[0], self._distances[0], self._ids[0]
        self._place = make_placer(self._queries[0])
        batch = Batch(self._queries, NO_ORDER, NO_ROWS, Fixed(-1), self._distances, self._ids, unchecked=1)
        super().__init__(scope, lambda forest: bind_nearest(metric, wanted, batch, forest))

    def search(self, point: list[float]) -> tuple[np.ndarray, np.ndarray] | None:
        """Return (distances, ids) for one point in the user's coordinates."""
        _, distances, ids = self._first
        return (distances.copy(), ids.copy()) if self._place(point) and self._run(self._call) else None

    def search_placed(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Return (distances, ids) for one point or a few in the tree's coordinates. The kernel checks them."""
        if points.ndim == 1:
            query, distances, ids = self._first
            query[...] = points
            return (distances.copy(), ids.copy()) if self._run(self._call) else None
        count = len(points)
        self._queries[:count] = points
        return (self._distances[:count].copy(), self._ids[:count].copy()) if self._run_batch(count) else None


class RangeProbe(Probe):
    """Takes a ball's centre, or a box's corners and any walls. Hits are written in a single pass."""

    def __init__(
        self, scope: Scope, metric: Metric, make_placer: MakePlacer, walled: bool, counts: bool, sort: bool
    ) -> None:
        is_box, room = metric.norm == BOX, 0 if counts else PROBE_HITS
        size = (1 + is_box) * metric.dim
        query, radii = np.empty(size + WALL_FIELDS * walled), np.zeros(1)
        corners = query[:size].reshape(-1, metric.dim)
        self._offsets, self._ids = np.zeros(2, np.int64), np.empty(room, np.int64)
        self._distances = None if is_box else np.empty(room)
        self._place = make_placer(query)
        self._radius: Any = radii.data  # a memoryview is quicker than an array, for one element
        self._ends = self._offsets.data
        distances = NO_FLOATS if self._distances is None else self._distances
        regions = regions_of(corners[:1], corners[-1:], NO_FLOATS if is_box else radii, query[size:])
        hits = Hits(self._offsets[1:], NO_INTS if counts else np.array([room]), self._ids, distances)
        self._sort = (
            calls.sort_matches(self._offsets, pile_for(room), distances=distances, ids=self._ids) if sort else None
        )
        self._counts = counts
        self._heads: dict[int, tuple[np.ndarray, np.ndarray | None]] = {}  # slicing takes as long as copying a few
        super().__init__(scope, lambda forest: calls.search_ranges(metric, forest, regions, hits))

    def search(self, query: list[float], radius: float) -> np.int64 | Hitlist | None:
        """Return a count, or else (offsets, ids, distances). The kernel gives up once the hits don't fit."""
        self._radius[0], self._ends[1] = radius, 0
        if not (self._place(query) and self._run(self._call)):
            return None
        if self._counts:
            return self._offsets[1]
        if self._sort:
            self._sort(0, 1)
        count = self._ends[1]
        ids, distances = self._heads.get(count) or remember(self._heads, count, _heads(self, count))
        return self._offsets.copy(), ids.copy(), None if distances is None else distances.copy()


class RangesProbe(Probe):
    """Takes the centres of some balls, or the corners and any walls of some boxes, in the tree's coordinates."""

    def __init__(self, scope: Scope, metric: Metric, walled: bool, counts: bool, sort: bool) -> None:
        is_box, room = metric.norm == BOX, 0 if counts else BATCH_HITS
        widths = [metric.dim] * (1 + is_box) + [WALL_FIELDS] * walled
        self._corners = [np.empty((PROBE_QUERIES, width)) for width in widths]
        self._radius, self._cursors = np.zeros(1), np.empty(PROBE_QUERIES, np.int64)
        self._offsets, self._ids = np.zeros(PROBE_QUERIES + 1, np.int64), np.empty(room, np.int64)
        self._distances = None if is_box else np.empty(room)
        distances = NO_FLOATS if self._distances is None else self._distances
        radii, walls = NO_FLOATS if is_box else self._radius, self._corners[2] if walled else NO_FLOATS
        regions = regions_of(self._corners[0], self._corners[is_box], radii, walls)
        tally = Hits(self._cursors, NO_INTS, NO_INTS, NO_FLOATS)
        hits = Hits(self._cursors, self._offsets[1:], self._ids, distances)
        super().__init__(scope, lambda forest: calls.search_ranges(metric, forest, regions, tally))
        self._fill = None if counts else calls.search_ranges(metric, self._watch.forest, regions, hits)
        self._sort = (
            calls.sort_matches(self._offsets, pile_for(room), distances=distances, ids=self._ids) if sort else None
        )

    def search(self, corners: Sequence[np.ndarray], radius: float) -> np.ndarray | Hitlist | None:
        """Return the counts, or else (offsets, ids, distances)."""
        count = len(corners[0])
        for own, given in zip(self._corners, corners, strict=True):
            own[:count] = given
        cursors, offsets = self._cursors[:count], self._offsets[: count + 1]
        self._radius[0] = radius
        cursors.fill(0)
        if not self._run_batch(count):
            return None
        if self._fill is None:
            return cursors.copy()
        cursors.cumsum(out=offsets[1:])
        cursors[:] = offsets[:-1]
        if offsets[-1] > BATCH_HITS or not self._run(self._fill, 0, count) or (cursors != offsets[1:]).any():
            return None
        if self._sort:
            self._sort(0, count)
        ids, distances = _heads(self, offsets[-1])
        return offsets.copy(), ids.copy(), None if distances is None else distances.copy()


def _heads(probe: RangeProbe | RangesProbe, count: int) -> tuple[np.ndarray, np.ndarray | None]:
    return probe._ids[:count], None if probe._distances is None else probe._distances[:count]
