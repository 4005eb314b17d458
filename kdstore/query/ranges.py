"""Radius and box requests: checked once, then counted, collected or streamed."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from kdstore.common import options
from kdstore.common.labels import aligned, is_pandas
from kdstore.errors import InputError
from kdstore.filter.selection import SLAB_BYTES, Selection
from kdstore.io import Chunk, Source
from kdstore.io.inputs import is_many
from kdstore.io.model import row_namer
from kdstore.kernels.arguments import Metric, Regions
from kdstore.reading import read_queries
from kdstore.results import Matches
from kdstore.space.base import OPEN, BoxTest
from kdstore.space.screening import screened
from kdstore.system.limits import require_room
from kdstore.tree.masks import leaves_of, unpack_masks
from kdstore.tree.search.ranges import Found, RangeSearch, regions_of
from kdstore.view import View

WAVE = 1 << 18  # queries streamed at a time
NO_REACH = -1.0  # the radius of a query that is skipped
SORTING_BYTES = 32  # that a thread needs for each hit of the query that it sorts
REFINED_HIT_BYTES = 96  # with its place, its coordinates or columns, and the copy that passes
SCANNED_ROWS_PER_HIT = 6  # roughly: rows that a scan tests against a box in the time that one hit is looked up
Refinement = Callable[[int, Found], np.ndarray]  # given the first query's number, which of some hits stay


class Areas(NamedTuple):
    """Some balls or boxes, in the tree's coordinates."""

    metric: Metric
    regions: Regions
    exact: BoxTest | None = None


class RangeRequest:
    def __init__(self, view: View, where: Any, workers: Any, sort: Any = False) -> None:
        self._view, self._workers, self._sort = view, options.worker_count(workers), options.flag("sort", sort)
        self._selection = Selection(view, where, self._workers)

    def centres(self, points: Any, coords: Any, radius: Any, skip_invalid: Any) -> Source:
        """Open the queries that `radius` is for."""
        if isinstance(points, Iterator) and is_pandas(radius, "Series"):
            raise InputError(
                "radius has pandas labels, but those of an iterator's queries can't be seen beforehand; pass the "
                "queries as a list, or radius.to_numpy() if its rows are in their order"
            )
        return read_queries(self._view, points, coords, skip_invalid)

    def balls(self, source: Source, radius: Any, p: Any, whole: bool) -> Iterator[Areas]:
        """Check the arguments now, and return the balls: all together if `whole`, or else as they are read."""
        space = self._view.space
        radii, exponent = space.radii(aligned(radius, source.labels, "radius", "the queries")), space.exponent(p)

        def check_count(queries: int | None) -> None:
            if radii.ndim and queries not in (None, len(radii)):
                raise InputError(
                    f"there are {len(radii):,} radii; give one, or one for each of the {queries:,} queries"
                )

        def areas() -> Iterator[Areas]:
            done = 0
            for chunks in [source] if whole else ([chunk] for chunk in source):
                points, tiny, skipped = space.place_queries(chunks, self._workers)
                metric = space.metric(exponent, tiny or self._view.scope.tiny)
                own = radii[done : done + len(points)] if radii.ndim else radii[None]
                done += len(points)
                if radii.ndim and (whole or done > len(radii)):
                    check_count(done)
                if len(skipped):
                    own = np.resize(own, len(points))
                    own[skipped] = NO_REACH
                for start in range(0, max(len(points), 1), max(len(points), 1) if whole else WAVE):
                    wave = slice(start, None if whole else start + WAVE)
                    yield Areas(metric, regions_of(points[wave], points[wave], own[wave] if len(own) > 1 else own))
            check_count(done)

        check_count(source.rows)
        return areas()

    def corners(self, points: Any, coords: Any, skip_invalid: Any) -> Source:
        """Open one side's corners. They will all be held, so an iterator of frames is listed, to show its labels."""
        if isinstance(points, Iterator) and is_many(points):
            first = list(itertools.islice(points, 1))
            points = itertools.chain(first, points)
            if first and is_pandas(first[0], "DataFrame"):
                points = [part.copy() if hasattr(part, "copy") else part for part in points]  # it may use one again
        return read_queries(self._view, points, coords, skip_invalid, screens=False, are_corners=True)

    def boxes(self, low: Source, high: Any, coords: Any, skip_invalid: bool) -> Areas:
        high = self.corners(high, coords, skip_invalid)
        first, second = (np.concatenate([chunk.points for chunk in side]) for side in (low, high))
        if high.labels is not None:
            import pandas as pd

            second = aligned(pd.DataFrame(second, high.labels), low.labels, "high", "the low corners").to_numpy()
        skipped = self._impossible(first, second) if skip_invalid and first.shape == second.shape else None
        sides = (
            (first, second) if skipped is None else (np.where(skipped[:, None], 0.0, own) for own in (first, second))
        )
        lows, highs, exact = self._view.space.boxes(
            *(Chunk(np.ascontiguousarray(own), None, row_namer()) for own in sides)
        )
        if skipped is not None:
            lows[skipped] = highs[skipped] = OPEN  # where no point can be
        return Areas(self._view.space.metric(None), regions_of(lows, highs), exact)

    def _impossible(self, low: np.ndarray, high: np.ndarray) -> np.ndarray | None:
        """Return which boxes have a corner that is no place, and report them. Infinity only leaves a side open."""

        def is_valid(_: np.ndarray) -> np.ndarray:
            return np.logical_and(*(self._view.space.is_valid(own) | np.isinf(own) for own in (low, high)))

        [chunk] = screened([Chunk(low, None, row_namer())], is_valid)
        return chunk.invalid

    def _plan(self, areas: Areas) -> tuple[RangeSearch, list[Refinement]]:
        """Return a search, and the tests that its hits have yet to pass."""
        view, selection, queries = self._view, self._selection, len(areas.regions.low)
        refinements: list[Refinement] = []
        if exact := areas.exact:

            def is_in_box(first: int, found: Found) -> np.ndarray:
                points = view.points(view.locate(found.ids, self._workers), len(found.ids))
                boxes = np.repeat(np.arange(first, first + len(found.offsets) - 1), np.diff(found.offsets))
                return exact.contain(boxes, points)

            refinements.append(is_in_box)
        if selection.is_cheaper_afterwards(queries):
            plain = RangeSearch(view.scope, areas.metric, areas.regions, self._workers)
            if selection.is_cheaper_afterwards(int(plain.count().sum())):
                return plain, [*refinements, lambda _, found: selection.test_ids(found.ids)]
        return RangeSearch(selection.scope(queries), areas.metric, areas.regions, self._workers), refinements

    def _finish(self, first: int, found: Found, refinements: list[Refinement]) -> Found:
        for refinement in refinements:
            found = found.where(refinement(first, found))
        if self._sort:
            found.sort(self._workers)
        return found

    def count(self, all_areas: Iterable[Areas]) -> np.ndarray:
        return np.concatenate([self._count(areas) for areas in all_areas])

    def _count(self, areas: Areas) -> np.ndarray:
        search, refinements = self._plan(areas)
        if not refinements:
            return search.count()
        if areas.exact:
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

    def collect(self, areas: Areas, streaming_form: str) -> Matches:
        search, refinements = self._plan(areas)
        counts = search.count()
        hits = int(counts.sum())
        sorting = SORTING_BYTES * int(counts.max(initial=0)) * min(self._workers, len(counts)) if self._sort else 0
        each = REFINED_HIT_BYTES if refinements else 8 * (1 + bool(len(areas.regions.radii)))  # an id, and a distance
        require_room(each * hits + sorting, f"{hits:,} hits", streaming_form)
        return Matches(self._view, *self._finish(0, search.collect(counts), refinements))._read_with(self._workers)

    def stream(self, all_areas: Iterable[Areas]) -> Iterator[Matches]:
        done = 0
        for areas in all_areas:
            search, refinements = self._plan(areas)
            for queries, found in search.pieces():
                kept = self._finish(queries.start, found, refinements)
                yield Matches(self._view, *kept, done + queries.start)._read_with(self._workers)
            done += len(areas.regions.low)
