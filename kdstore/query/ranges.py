"""Radius and box requests: checked once, then counted, collected or streamed."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kdstore.common import options
from kdstore.common.labels import aligned, is_pandas
from kdstore.filter.projection import unprojected
from kdstore.filter.selection import SLAB_BYTES, Selection
from kdstore.io import Chunk, Source
from kdstore.io.inputs import is_many
from kdstore.io.model import row_namer
from kdstore.io.stream import shifted
from kdstore.kernels.arguments import BOX, Metric, Regions
from kdstore.query.asking import NO_REACH, Reach, conditions_of, join_filter, names_in_filter, open_queries
from kdstore.results import Matches
from kdstore.space.base import OPEN, BoxTest
from kdstore.space.screening import screened
from kdstore.system.limits import require_room
from kdstore.tree.masks import leaves_of, unpack_masks
from kdstore.tree.search.ranges import Found, RangeSearch, offsets_of, regions_of
from kdstore.view import View

if TYPE_CHECKING:
    from kdstore.filter.conditions import Conditions
    from kdstore.query.windows import WindowSearch

WAVE = 1 << 18  # queries streamed at a time
SORTING_BYTES = 32  # that a thread needs for each hit of the query that it sorts
REFINED_HIT_BYTES = 96  # with its place, its coordinates or columns, and the copy that passes
SCANNED_ROWS_PER_HIT = 6  # roughly: rows that a scan tests against a box in the time that one hit is looked up
Refinement = Callable[[int, Found], np.ndarray]  # given the first query's number, which of some hits stay


class Areas(NamedTuple):
    """Some balls or boxes, in the tree's coordinates."""

    metric: Metric
    regions: Regions
    exact: BoxTest | None = None
    conditions: "Conditions | None" = None
    first: int = 0  # the number that `exact` has for the first box


class RangeRequest:
    def __init__(self, view: View, where: Any, workers: Any, sort: Any = False) -> None:
        self._view, self._workers, self._sort = view, options.worker_count(workers), options.flag("sort", sort)
        self._join, self._names = join_filter(view, where), names_in_filter(where)
        self._selection = Selection(view, where, self._workers, is_shared_part=self._join is not None)

    def centres(self, points: Any, coords: Any, radius: Any, skip_invalid: Any) -> Source:
        """Open the queries that `radius` is for."""
        reach = Reach(self._view, "radius", radius)
        reach.refuse_unseen_labels(points)
        return open_queries(self._view, points, coords, skip_invalid, [*self._names, *reach.names])

    def balls(self, source: Source, radius: Any, p: Any, whole: bool) -> Iterator[Areas]:
        """Check the arguments now, and return the balls as they are read: together if `whole` and they can be."""
        space, reach = self._view.space, Reach(self._view, "radius", radius)
        reach.start(source.labels, source.rows)
        exponent, whole = space.exponent(p), whole and self._join is None

        def areas() -> Iterator[Areas]:
            for chunks in [list(source)] if whole else ([chunk] for chunk in source):
                points, tiny, skipped = space.place_queries(chunks, self._workers)
                metric = space.metric(exponent, tiny or self._view.scope.tiny)
                own = reach.next(source, chunks, whole)
                if len(skipped):
                    own = np.resize(own, len(points))
                    own[skipped] = NO_REACH
                for start in range(0, max(len(points), 1), max(len(points), 1) if whole else WAVE):
                    wave = slice(start, None if whole else start + WAVE)
                    regions = regions_of(points[wave], points[wave], own[wave] if len(own) > 1 else own)
                    yield Areas(metric, regions, conditions=self._conditions(source, chunks[0], wave))
            reach.finish()

        return areas()

    def _conditions(self, source: Source, chunk: Chunk, rows: slice) -> "Conditions | None":
        if self._join is None:
            return None
        columns = None if chunk.columns is None else chunk.columns[rows]
        return conditions_of(
            self._join, source, Chunk(chunk.points[rows], columns, shifted(chunk.name_row, rows.start))
        )

    def corners(self, points: Any, coords: Any, skip_invalid: Any, is_low: bool = True) -> Source:
        """Open one side's corners. They will all be held, so an iterator of frames is listed, to show its labels."""
        if isinstance(points, Iterator) and is_many(points):
            first = list(itertools.islice(points, 1))
            points = itertools.chain(first, points)
            if first and is_pandas(first[0], "DataFrame"):
                points = [part.copy() if hasattr(part, "copy") else part for part in points]  # it may use one again
        names = self._names if is_low else ()  # a box's own columns come with its low corner
        return open_queries(self._view, points, coords, skip_invalid, names, are_corners=True)

    def boxes(self, low: Source, high: Any, coords: Any, skip_invalid: bool) -> list[Areas]:
        high, chunks = self.corners(high, coords, skip_invalid, is_low=False), list(low)
        first, second = (np.concatenate([chunk.points for chunk in side]) for side in (chunks, high))
        if high.labels is not None:
            import pandas as pd

            second = aligned(pd.DataFrame(second, high.labels), low.labels, "high", "the low corners").to_numpy()
        skipped = self._impossible(first, second) if skip_invalid and first.shape == second.shape else None
        sides = (
            (first, second) if skipped is None else (np.where(skipped[:, None], 0.0, own) for own in (first, second))
        )
        lows, highs, walls, exact = self._view.space.boxes(
            *(Chunk(np.ascontiguousarray(own), None, row_namer()) for own in sides)
        )
        if skipped is not None:
            lows[skipped] = highs[skipped] = OPEN  # where no point can be
        metric = self._view.space.metric(None)
        if self._join is None:
            return [Areas(metric, regions_of(lows, highs, walls=walls), exact)]
        all_areas, start = [], 0
        for chunk in chunks:  # each has its own conditions
            rows = slice(start, start := start + len(chunk.points))
            regions = regions_of(lows[rows], highs[rows], walls=walls[rows])
            all_areas.append(Areas(metric, regions, exact, conditions_of(self._join, low, chunk), first=rows.start))
        return all_areas

    def _impossible(self, low: np.ndarray, high: np.ndarray) -> np.ndarray | None:
        """Return which boxes have a corner that is no place, and report them. Infinity only leaves a side open."""

        def is_valid(_: np.ndarray) -> np.ndarray:
            return np.logical_and(*(self._view.space.is_valid(own) | np.isinf(own) for own in (low, high)))

        [chunk] = screened([Chunk(low, None, row_namer())], is_valid)
        return chunk.invalid

    def _plan(self, areas: Areas) -> tuple["RangeSearch | WindowSearch", list[Refinement]]:
        """Return a search, and the tests that its hits have yet to pass."""
        view, exact = self._view, areas.exact
        search, refinements = self._plan_filter(areas)
        if exact is None or not (isinstance(search, RangeSearch) and search.has_doubts()):
            return search, refinements

        def is_in_box(first: int, found: Found) -> np.ndarray:
            points = view.points(view.locate(found.ids, self._workers), len(found.ids))
            return exact.contain(found.queries(areas.first + first), points)

        return search, [is_in_box, *refinements]

    def _plan_filter(self, areas: Areas) -> tuple["RangeSearch | WindowSearch", list[Refinement]]:
        selection, queries = self._selection, len(areas.regions.low)
        if areas.conditions is not None:
            return self._plan_join(areas, areas.conditions)
        if selection.is_cheaper_afterwards(queries):
            plain = RangeSearch(self._view.scope, areas.metric, areas.regions, self._workers)
            if selection.is_cheaper_afterwards(int(plain.count().sum())):
                return plain, [lambda _, found: selection.test_ids(found.ids)]
        return RangeSearch(selection.scope(queries), areas.metric, areas.regions, self._workers), []

    def _plan_join(
        self, areas: Areas, conditions: "Conditions"
    ) -> tuple["RangeSearch | WindowSearch", list[Refinement]]:
        from kdstore.filter import ranks
        from kdstore.query.windows import WindowSearch

        metric, regions, workers, test = areas.metric, areas.regions, self._workers, conditions.whole
        plain = RangeSearch(self._selection.scope(len(regions.low)), metric, regions, workers)
        search: RangeSearch | WindowSearch = plain
        if (
            metric.norm != BOX
            and conditions.join.thresholds
            and ranks.is_worth_ranking(conditions, int(plain.count().sum()))
        ):
            radii = np.where(conditions.possible(), np.broadcast_to(regions.radii, len(regions.low)), NO_REACH)
            windows = ranks.windows_of(conditions, workers)
            search = WindowSearch(self._selection.scope(), metric, regions.low, radii, windows, workers)
            if conditions.beyond_thresholds is None:
                return search, []
            test = conditions.beyond_thresholds

        def suits_query(first: int, found: Found) -> np.ndarray:
            return conditions.test(test, found.queries(first), found.ids, workers)

        return search, [suits_query]

    def _refined(self, first: int, found: Found, refinements: list[Refinement]) -> Found:
        for refinement in refinements:
            found = found.where(refinement(first, found))
        return found

    def _finish(self, first: int, found: Found, refinements: list[Refinement]) -> Found:
        found = self._refined(first, found, refinements)
        if self._sort:
            found.sort(self._workers)
        return found

    def count(self, all_areas: Iterable[Areas]) -> np.ndarray:
        return np.concatenate([self._count(areas) for areas in all_areas])

    def _count(self, areas: Areas) -> np.ndarray:
        search, refinements = self._plan(areas)
        if not refinements:
            return search.count()
        if areas.exact and areas.conditions is None:
            enclosed = search.count()
            if enclosed.sum() * SCANNED_ROWS_PER_HIT > np.count_nonzero(enclosed) * self._view.live:
                return self._count_by_scan(areas.exact, enclosed > 0)
        counts = np.zeros(len(areas.regions.low), np.int64)
        for queries, found in search.pieces():
            counts[queries] += np.diff(self._finish(queries.start, found, refinements).offsets)
        return counts

    def _count_by_scan(self, exact: BoxTest, has_hits: np.ndarray) -> np.ndarray:
        """Count by testing every row, in the order that it is stored, against each box that may have hits."""
        view, counts = self._view, np.zeros(len(has_hits), np.int64)
        for segment, masks in zip(view.segments, self._selection.masks(), strict=True):
            for slab in segment.slabs(SLAB_BYTES, view.keys_of(view.space.axes)):
                points, is_selected = view.stored_coordinates(segment, slab), unpack_masks(masks[leaves_of(slab)])
                for box in np.argwhere(has_hits):
                    counts[box] += np.count_nonzero(exact.contain(box, points) & is_selected)
        return counts

    def collect(self, all_areas: Iterable[Areas], streaming_form: str) -> Matches:
        if self._join is not None:
            return self._result(self._gathered(all_areas, streaming_form))
        [areas] = all_areas
        search, refinements = self._plan(areas)
        counts = search.count()
        hits = int(counts.sum())
        sorting = SORTING_BYTES * int(counts.max(initial=0)) * min(self._workers, len(counts)) if self._sort else 0
        each = REFINED_HIT_BYTES if refinements else 8 * (1 + bool(len(areas.regions.radii)))  # an id, and a distance
        require_room(each * hits + sorting, f"{hits:,} hits", streaming_form)
        return self._result(self._finish(0, search.collect(counts), refinements))

    def _gathered(self, all_areas: Iterable[Areas], streaming_form: str) -> Found:
        """Collect piece by piece, so that the hits that fail the queries' conditions are never all held."""
        counts, ids, distances, hits = [], [np.empty(0, np.int64)], [np.empty(0)], 0
        for areas in all_areas:
            search, refinements = self._plan(areas)
            counts.append(np.zeros(len(areas.regions.low), np.int64))
            for queries, found in search.pieces():
                found = self._refined(queries.start, found, refinements)
                counts[-1][queries] += np.diff(found.offsets)
                ids.append(found.ids)
                if found.distances is not None:
                    distances.append(found.distances)
                hits += len(found.ids)
                require_room(SORTING_BYTES * hits, f"{hits:,} or more hits", streaming_form)
        offsets, is_box = offsets_of(np.concatenate(counts)), areas.metric.norm == BOX
        return self._finish(0, Found(offsets, np.concatenate(ids), None if is_box else np.concatenate(distances)), [])

    def _result(self, found: Found, first: int = 0) -> Matches:
        return Matches(unprojected(self._view), *found, first)._read_with(self._workers)

    def stream(self, all_areas: Iterable[Areas]) -> Iterator[Matches]:
        done = 0
        for areas in all_areas:
            search, refinements = self._plan(areas)
            for queries, found in search.pieces():
                kept = self._finish(queries.start, found, refinements)
                yield self._result(kept, done + queries.start)
            done += len(areas.regions.low)
