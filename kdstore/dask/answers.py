"""The task that answers one block of queries: it opens the shards in reach, asks each, and merges."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from kdstore.dask.blocks import read_block
from kdstore.dask.manifest import GLOBAL_ID, ShardSet
from kdstore.dask.routing import Router
from kdstore.index import Index
from kdstore.kernels.arguments import MISSING
from kdstore.results import Matches, Records
from kdstore.space import space_of
from kdstore.space.screening import screened


class Question(NamedTuple):
    shard_set: ShardSet
    coords: Any
    skip_invalid: bool
    options: dict[str, Any]  # for the core: p, where and workers


class Answer(NamedTuple):
    """A block's hits: (m, k) arrays of neighbours, or flat arrays of matches."""

    visits: np.ndarray  # the number of shards that each query went to
    counts: np.ndarray  # the hits of each query
    distances: np.ndarray
    ids: np.ndarray
    places: np.ndarray  # each hit's id within its shard, times the number of shards, plus its shard


class _RoutedBlock:
    def __init__(self, data: Any, start: int, stop: int, request: Question) -> None:
        self._shard_set, self._space = request.shard_set, space_of(request.shard_set.schema)
        space, skips = self._space, request.skip_invalid
        source = read_block(
            data,
            start,
            stop,
            coords=request.coords,
            keep=(),
            like=space.layout,
            known=space.meaning,
            skip_invalid=skips,
        )
        chunks = list(screened(source, space.is_valid) if skips else source)
        placed, _, skipped = space.place_queries(chunks)
        self._points = np.concatenate([chunk.points for chunk in chunks])
        self.router = Router(self._shard_set, placed, skipped, request.options["p"])
        self.visits = np.zeros(stop - start, np.int64)

    def visit(self, shard: int, rows: np.ndarray) -> tuple[Index, Any]:
        """Return a shard, and those queries as its input."""
        self.visits[rows] += 1
        return self._shard_set.open_shard(shard), self._space.presented(self._points[rows])

    def identify(self, shard: int, found: Records) -> tuple[np.ndarray, np.ndarray]:
        """Return the global ids and the places of a shard's hits."""
        local_ids = np.where(found.ids == MISSING, 0, found.ids)
        return np.ma.filled(found[GLOBAL_ID], MISSING), local_ids * len(self._shard_set.shards) + shard


def nearest(data: Any, start: int, stop: int, request: Question, k: int, max_distance: float, eps: float) -> Answer:
    queries, shape = _RoutedBlock(data, start, stop, request), (stop - start, k)
    best = distances, ids, _ = np.full(shape, np.inf), np.full(shape, MISSING), np.zeros(shape, np.int64)
    reach, homes = np.full(len(ids), max_distance), np.full(len(ids), -1)

    def search(shard: int, rows: np.ndarray, is_first: bool) -> None:
        if not len(rows):
            return
        index, points = queries.visit(shard, rows)
        found = index.nearest(points, k, max_distance=reach[rows].max(), eps=eps, **request.options)
        hits = [found.distances, *queries.identify(shard, found)]
        if not is_first:
            hits = [np.hstack([old[rows], new]) for old, new in zip(best, hits, strict=True)]
            order = np.lexsort((hits[1], hits[0]))[:, :k]
            hits = [np.take_along_axis(both, order, 1) for both in hits]
        for old, new in zip(best, hits, strict=True):
            old[rows] = new
        reach[rows] = np.minimum(distances[rows, -1], max_distance)

    # The home shard nearly always settles a query, or leaves it a short reach.
    for shard, rows in queries.router.homes():
        homes[rows] = shard
        search(shard, queries.router.reaching(shard, shard + 1, rows, reach), is_first=True)
    for shard, rows in queries.router.in_reach(reach):
        search(shard, rows[homes[rows] != shard], is_first=False)
    return Answer(queries.visits, (ids != MISSING).sum(axis=1), *best)


def _balls(data: Any, start: int, stop: int, request: Question, radius: Any) -> tuple[_RoutedBlock, np.ndarray]:
    radii = space_of(request.shard_set.schema).radii(radius, first_row=start)
    return _RoutedBlock(data, start, stop, request), np.broadcast_to(radii, stop - start)


def count_within(data: Any, start: int, stop: int, request: Question, radius: Any) -> np.ndarray:
    queries, radii = _balls(data, start, stop, request, radius)
    counts = np.zeros(len(radii), np.int64)
    for shard, rows in queries.router.in_reach(radii):
        index, points = queries.visit(shard, rows)
        counts[rows] += index.count_within(points, radii[rows], **request.options)
    return counts


def within(data: Any, start: int, stop: int, request: Question, radius: Any, sort: bool) -> Answer:
    queries, radii = _balls(data, start, stop, request, radius)
    none = np.empty(0, np.int64)
    parts: list[tuple[np.ndarray, ...]] = [(none, np.empty(0), none, none)]
    for shard, rows in queries.router.in_reach(radii):
        index, points = queries.visit(shard, rows)
        found: Any = index.within(points, radii[rows], **request.options)
        parts.append((np.repeat(rows, found.counts), found.distances, *queries.identify(shard, found)))
    owners, distances, ids, places = map(np.concatenate, zip(*parts, strict=True))
    order = np.lexsort((ids, distances, owners)) if sort else owners.argsort(kind="stable")
    counts = np.bincount(owners, minlength=len(radii))
    return Answer(queries.visits, counts, distances[order], ids[order], places[order])


def tabulate(answer: Answer, start: int, shard_set: ShardSet, columns: list[str]) -> pd.DataFrame:
    """Return a block's hits as a DataFrame, with `columns` read from the shards that hold them."""
    found = answer.ids != MISSING
    distances, (local_ids, shards) = answer.distances[found], np.divmod(answer.places[found], len(shard_set.shards))
    queries = np.repeat(np.arange(start, start + len(answer.counts)), answer.counts)
    frame = pd.DataFrame({"query": queries, "id": answer.ids[found], "distance": distances})
    if not columns:
        return frame

    def rows_in(index: Index, hits: np.ndarray) -> pa.Table:
        # By way of the core's table, to name clashing columns as it does.
        return Matches(index._view, np.array([0, len(hits)]), local_ids[hits], distances[hits]).to_arrow(columns)

    order = shards.argsort(kind="stable")
    numbers, starts = np.unique(shards[order], return_index=True)
    groups = zip(numbers.tolist(), np.split(order, starts)[1:], strict=True)
    tables = [rows_in(shard_set.open_shard(shard), hits) for shard, hits in groups]
    table = pa.concat_tables(tables or [rows_in(shard_set.empty_shard(), order)]).take(order.argsort())
    return frame.join(table.drop_columns(list(frame)).to_pandas(types_mapper=pd.ArrowDtype))
