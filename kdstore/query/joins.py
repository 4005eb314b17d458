"""Nearest neighbours where each query has a filter or a limit of its own, or where no two may share a point."""

import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from kdstore.common import options
from kdstore.errors import ArgumentError
from kdstore.filter.lookup import lookup_in, values_at
from kdstore.filter.selection import SLAB_BYTES, Selection
from kdstore.io import Chunk, Source
from kdstore.io.model import row_namer
from kdstore.query.asking import NO_REACH, Reach, conditions_of, join_filter, names_in_filter, open_queries
from kdstore.query.nearest import HIT_BYTES, PIECE, NearestRequest
from kdstore.results import Neighbors
from kdstore.system.limits import require_room
from kdstore.tree.search import nearest
from kdstore.tree.segment import Segment
from kdstore.view import View

if TYPE_CHECKING:
    from kdstore.filter.conditions import Conditions, QueryColumn
    from kdstore.query.chains import Chains
    from kdstore.query.partners import Partners


def nearest_request(
    view: View, k: Any, p: Any, max_distance: Any, eps: Any, where: Any, workers: Any, unique: Any = False
) -> NearestRequest:
    reach = Reach(view, "max_distance", max_distance)
    if not options.flag("unique", unique) and not reach.varies and not names_in_filter(where):
        return NearestRequest(view, k, p, max_distance, eps, where, workers)
    if unique and options.whole_number("k", k, 1) != 1:
        raise ArgumentError("unique", f"gives each query one point, so k must be 1, not {k}")
    if unique and not reach.varies and view.space.distance("max_distance", max_distance) == math.inf:
        raise ArgumentError("unique", "needs a max_distance (--max-distance), beyond which a query stays unmatched")
    return JoinRequest(view, k, p, reach, eps, where, workers, bool(unique))


class JoinRequest(NearestRequest):
    """Always exact, which any `eps` allows."""

    def __init__(
        self, view: View, k: Any, p: Any, reach: Reach, eps: Any, where: Any, workers: Any, unique: bool
    ) -> None:
        super().__init__(view, k, p, math.inf, eps, None, workers)
        self._reach, self._unique, self._join = reach, unique, join_filter(view, where)
        self._selection = Selection(view, where, self._workers, is_shared_part=self._join is not None)
        self._names = [*names_in_filter(where), *reach.names]
        self._tiny = view.scope.tiny  # or any query so far is

    def open(self, points: Any, coords: Any, skip_invalid: Any) -> Source:
        self._reach.refuse_unseen_labels(points)
        source = open_queries(self._view, points, coords, skip_invalid, self._names)
        self._reach.start(source.labels, source.rows)
        return source

    def _partners(
        self, queries: np.ndarray, tiny: bool, limits: np.ndarray, conditions: "Conditions | None"
    ) -> "Partners":
        from kdstore.query.partners import Partners

        self._tiny |= tiny
        metric = self._view.space.metric(self._p, tiny or self._view.scope.tiny)
        return Partners(self._view, self._selection, metric, queries, limits, conditions, self._workers)

    def _batches(self, source: Source) -> Iterator["Partners"]:
        for chunk in source:
            queries, tiny, skipped = self._view.space.place_queries([chunk], self._workers)
            limits = np.broadcast_to(self._reach.next(source, [chunk]), len(queries)).copy()
            limits[skipped] = NO_REACH
            yield self._partners(queries, tiny, limits, conditions_of(self._join, source, chunk))
        self._reach.finish()

    def _found(self, source: Source) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if self._unique:
            from kdstore.query.matching import one_to_one

            batches = list(self._batches(source))
            yield one_to_one(batches, self._view, functools.partial(self._chains, batches))
            return
        step = max(PIECE // self._k, 1)
        for batch in self._batches(source):
            for start in range(0, batch.count, step):
                yield batch.nearest(np.arange(start, min(start + step, batch.count)), self._k)

    def _chains(self, batches: list["Partners"]) -> "Chains":
        from kdstore.query.chains import Chains

        metric = self._view.space.metric(self._p, self._tiny)
        return Chains(self._view, self._selection, self._join, metric, batches, self._workers)

    def answer(self, source: Source) -> Neighbors:
        parts, count = [(np.empty((0, self._k)), np.empty((0, self._k), np.int64))], 0
        for part in self._found(source):
            parts.append(part)
            count += part[1].size
            expected = max(count, (source.rows or 0) * self._k)
            require_room(HIT_BYTES * (2 * expected - count), f"{expected:,} neighbours", "iter_nearest")
        distances, ids = parts[1] if len(parts) == 2 else map(np.concatenate, zip(*parts, strict=True))
        return self._result(distances[0], ids[0]) if source.single else self._result(distances, ids)

    def stream(self, source: Source) -> Iterator[Neighbors]:
        done = 0
        for distances, ids in self._found(source):
            if len(ids):
                yield self._result(distances, ids, first=done)
            done += len(ids)

    def answer_own(self) -> Neighbors:
        view, done = self._view, 0
        require_room(HIT_BYTES * view.live * (self._k + 2), f"{view.live * self._k:,} neighbours", "iter_self_nearest")
        distances, ids = nearest.blank_results(view.scope, view.live, self._k)
        query_ids = np.empty(view.live, np.int64)
        for piece in self.stream_own():
            rows, done = slice(done, done + len(piece)), done + len(piece)
            distances[rows], ids[rows], query_ids[rows] = piece.distances, piece.ids, piece.query_ids
        return self._result(distances, ids, query_ids)

    def stream_own(self) -> Iterator[Neighbors]:
        for name in self._names:
            lookup_in(self._view)(name)
        self._reach.start(None, self._view.live)
        return self._own_pieces()

    def _own_pieces(self) -> Iterator[Neighbors]:
        """Yield the neighbours of the live points, in id order."""
        view, k = self._view, self._k
        stored = view.columns if self._names else []
        step = max(min(PIECE // (k + 1), SLAB_BYTES // (8 + max(map(view.longest, stored), default=0))), 1)
        for segment, _, slots in view.by_id(step):
            own_ids, queries = segment.ids_at(slots), segment.points_at(slots, self._workers)
            chunk = Chunk(queries, None, functools.partial(_name_by_id, own_ids))
            column = functools.partial(self._stored_column, segment, slots)
            if self._reach.names:
                limits = self._reach.of_column(column(self._reach.names[0]), chunk)
            else:
                limits = self._reach.next(Source.of(view.space.layout, chunk), [chunk])
            conditions = self._join.on(column, row_namer()) if self._join else None
            partners = self._partners(queries, False, np.broadcast_to(limits, len(slots)).copy(), conditions)
            distances, ids = partners.nearest(np.arange(len(slots)), k + 1)
            is_self = ids == own_ids[:, None]
            is_self[:, -1] |= ~is_self.any(axis=1)
            yield self._result(distances[~is_self].reshape(-1, k), ids[~is_self].reshape(-1, k), own_ids)

    def _stored_column(self, segment: Segment, slots: np.ndarray, name: str) -> "QueryColumn":
        """Return what `@name` means when the queries are stored points."""
        from kdstore.filter.conditions import QueryColumn

        view, found = self._view, lookup_in(self._view)(name).name
        return QueryColumn(values_at(view, segment, found, slots), view.units.get(found))


def _name_by_id(ids: np.ndarray, row: int) -> str:
    return f"id {ids[row]}"
