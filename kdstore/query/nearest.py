"""Nearest-neighbour requests: checked once, then answered whole or in pieces."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from kdstore.common import options
from kdstore.filter.projection import unprojected
from kdstore.filter.selection import Selection
from kdstore.io import Source
from kdstore.kernels.arguments import MISSING
from kdstore.query.asking import open_queries
from kdstore.results import Neighbors
from kdstore.system.limits import require_room
from kdstore.tree.search import nearest
from kdstore.tree.search.probes import NearestProbe
from kdstore.tree.search.scope import Scope
from kdstore.view import View

PIECE = 1 << 20  # neighbours in one streamed piece
HIT_BYTES = 16  # an id and a distance
POOL_BYTES = 80  # for each of one query's neighbours, as they are gathered and sorted
WIDENING = 8  # each try of a filtered search fetches this many times more neighbours


class NearestRequest:
    def __init__(self, view: View, k: Any, p: Any, max_distance: Any, eps: Any, where: Any, workers: Any) -> None:
        self._view, self._p, self._workers = view, view.space.exponent(p), options.worker_count(workers)
        self._k = options.whole_number("k", k, 1)
        self._limits = (view.space.distance("max_distance", max_distance), min(options.number("eps", eps, 0), 1e100))
        self._wanted = nearest.wanted_for(view.space.dim, self._k, *self._limits)
        self._selection = Selection(view, where, self._workers)
        require_room(POOL_BYTES * self._k, f"{self._k:,} neighbours", "a smaller k, or iter_within")

    def probe(self, scope: Scope) -> NearestProbe:
        space = self._view.space
        return NearestProbe(scope, space.metric(self._p, scope.tiny), self._wanted, space.point_placer)

    def open(self, points: Any, coords: Any, skip_invalid: Any) -> Source:
        return open_queries(self._view, points, coords, skip_invalid)

    def _result(
        self, distances: np.ndarray, ids: np.ndarray, own_ids: np.ndarray | None = None, first: int = 0
    ) -> Neighbors:
        return Neighbors(unprojected(self._view), distances, ids, own_ids, first)._read_with(self._workers)

    def answer(self, source: Source) -> Neighbors:
        queries, tiny, skipped = self._view.space.place_queries(source, self._workers)
        require_room(HIT_BYTES * len(queries) * self._k, f"{len(queries) * self._k:,} neighbours", "iter_nearest")
        distances, ids = self._search(queries, tiny)
        if len(skipped):
            distances[skipped], ids[skipped] = math.inf, MISSING
        return self._result(distances[0], ids[0]) if source.single else self._result(distances, ids)

    def stream(self, source: Source) -> Iterator[Neighbors]:
        step, done = max(PIECE // self._k, 1), 0
        for chunk in source:
            queries, tiny, _ = self._view.space.place_queries([chunk], self._workers)
            for start in range(0, len(queries), step):
                distances, ids = self._search(queries[start : start + step], tiny)
                if chunk.invalid is not None:
                    skipped = chunk.invalid[start : start + step]
                    distances[skipped], ids[skipped] = math.inf, MISSING
                yield self._result(distances, ids, first=done)
                done += len(ids)

    def _search(self, queries: np.ndarray, tiny: bool) -> tuple[np.ndarray, np.ndarray]:
        view, wider = self._view, WIDENING * self._k
        metric = view.space.metric(self._p, tiny or view.scope.tiny)
        # A small batch tests just the rows that it meets, and widens until each query has k that pass.
        while len(queries) and self._selection.is_cheaper_afterwards(len(queries) * wider):
            wanted = nearest.wanted_for(view.space.dim, wider, *self._limits)
            distances, ids = nearest.search(view.scope, metric, wanted, queries, self._workers)
            is_settled = (ids == MISSING) | self._selection.test_ids(ids.reshape(-1)).reshape(ids.shape)
            if is_settled.sum(axis=1).min() >= self._k:
                best = np.argsort(~is_settled, axis=1, kind="stable")[:, : self._k]
                return np.take_along_axis(distances, best, 1), np.take_along_axis(ids, best, 1)
            wider *= WIDENING
        return self._selection.nearest(metric, self._wanted, queries)

    def answer_own(self) -> Neighbors:
        view, scope = self._view, self._selection.scope()
        require_room(HIT_BYTES * view.live * (self._k + 2), f"{view.live * self._k:,} neighbours", "iter_self_nearest")
        results, metric = nearest.blank_results(scope, view.live, self._k), view.space.metric(self._p, scope.tiny)
        query_ids, done = np.empty(view.live, np.int64), 0
        for segment in view.segments:
            slots, ids = segment.live_by_id(), segment.ids
            query_ids[done : done + len(slots)] = (
                np.arange(ids.start, ids.stop) if len(ids) == len(slots) else segment.ids_at(slots)
            )
            rows = np.full(segment.slots, -1)
            rows[slots] = np.arange(done, done + len(slots))
            done += len(slots)
            for slab in nearest.own_slabs(segment, 1):
                nearest.search_own(scope, metric, self._wanted, segment, slab, rows[slab], results, self._workers)
        return self._result(*results, query_ids)

    def stream_own(self) -> Iterator[Neighbors]:
        view, scope = self._view, self._selection.scope()
        metric = view.space.metric(self._p, scope.tiny)
        for segment in view.segments:
            for slab in nearest.own_slabs(segment, self._k):
                slots = segment.open_slots(segment.live_masks, slab)
                slots = slots[segment.ids_at(slots).argsort()]
                results = nearest.search_slots(scope, metric, self._wanted, segment, slab, slots, self._workers)
                if len(slots):
                    yield self._result(*results, segment.ids_at(slots))
