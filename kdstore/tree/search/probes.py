"""Probes: searches with everything but the query prepared, so that a call costs little more than its kernel.

A probe is for one thread at a time. It returns None if anything is unusual, and leaves that to the general search.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from kdstore.kernels import calls
from kdstore.kernels.arguments import BOX, Batch, Fixed, Hits, Metric, Wanted
from kdstore.tree.grouping import NO_ORDER
from kdstore.tree.search.nearest import NO_ROWS, bind_nearest, blank_results
from kdstore.tree.search.ranges import NO_FLOATS, NO_INTS, pile_for, regions_of
from kdstore.tree.search.scope import Scope

PROBE_QUERIES = 64
PROBE_HITS = 4096  # with more, preparing a search is a small part of it
_ZERO, _ONE = ctypes.c_int64(0), ctypes.c_int64(1)  # converted once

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

    def _run(self, count: Any = _ONE) -> bool:
        """Search, check the pages that were read, and return whether the answer is complete."""
        outcome = self._call(_ZERO, count)
        if self._unsure[0]:
            self._watch.admit()
        return not outcome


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
        return (distances.copy(), ids.copy()) if self._place(point) and self._run() else None

    def search_placed(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Return (distances, ids) for one point or a few in the tree's coordinates. The kernel checks them."""
        if points.ndim == 1:
            query, distances, ids = self._first
            query[...] = points
            return (distances.copy(), ids.copy()) if self._run() else None
        count = len(points)
        self._queries[:count] = points
        return (self._distances[:count].copy(), self._ids[:count].copy()) if self._run(count) else None


class RangeProbe(Probe):
    """Takes a ball's centre, or a box's low corner and then its high one. Hits are written in a single pass."""

    def __init__(self, scope: Scope, metric: Metric, make_placer: MakePlacer, counts: bool, sort: bool) -> None:
        is_box, room = metric.norm == BOX, 0 if counts else PROBE_HITS
        corners, radii = np.empty((1 + is_box, metric.dim)), np.zeros(1)
        self._offsets, self._ids = np.zeros(2, np.int64), np.empty(room, np.int64)
        self._distances = None if is_box else np.empty(room)
        self._place = make_placer(corners.reshape(-1))
        self._radius: Any = radii.data  # a memoryview is quicker than an array, for one element
        self._ends = self._offsets.data
        distances = NO_FLOATS if self._distances is None else self._distances
        regions = regions_of(corners[:1], corners[-1:], NO_FLOATS if is_box else radii)
        hits = Hits(self._offsets[1:], NO_INTS if counts else np.array([room]), self._ids, distances)
        self._sort = (
            calls.sort_matches(self._offsets, pile_for(room), distances=distances, ids=self._ids) if sort else None
        )
        super().__init__(scope, lambda forest: calls.search_ranges(metric, forest, regions, hits))

    def count(self, query: list[float], radius: float) -> np.int64 | None:
        self._radius[0], self._ends[1] = radius, 0
        return self._offsets[1] if self._place(query) and self._run() else None

    def collect(self, query: list[float], radius: float) -> Hitlist | None:
        """Return (offsets, ids, distances). The kernel gives up once the hits don't fit."""
        if (count := self.count(query, radius)) is None:
            return None
        if self._sort:
            self._sort(0, 1)
        found, distances = slice(int(count)), self._distances
        return self._offsets.copy(), self._ids[found].copy(), None if distances is None else distances[found].copy()
