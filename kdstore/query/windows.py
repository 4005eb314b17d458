"""Runs the kernel that searches within each query's windows of ranks."""

from collections.abc import Iterator

import numpy as np

from kdstore.common.pieces import cuts
from kdstore.filter.ranks import RankWindows
from kdstore.kernels import join_calls
from kdstore.kernels.arguments import LEAF_SIZE, Fixed, Metric, Wanted
from kdstore.kernels.calls import Call, Forest
from kdstore.kernels.join_calls import SHORT_RUN, Catch, Windows
from kdstore.system.threads import share_out
from kdstore.tree.grouping import NO_ORDER, group_by_key, spatial_order
from kdstore.tree.search.nearest import wanted_for
from kdstore.tree.search.ranges import PIECE, Found, offsets_of, pile_for
from kdstore.tree.search.scope import Scope

ORDER_KEYS = 1 << 15  # stretches of ranks that scanning queries are sorted into
_ALL_IN_REACH = Wanted(0, Fixed(0), 0.0, 1.0, Fixed(0))


class WindowSearch:
    """`scope` has a tree for each segment. For all the points in reach, this serves as a `RangeSearch` does."""

    def __init__(
        self, scope: Scope, metric: Metric, queries: np.ndarray, limits: np.ndarray, windows: RankWindows, workers: int
    ) -> None:
        self._scope, self._metric, self._workers = scope, metric, workers
        self._rankings, ends = windows
        self._windows = Windows(queries, NO_ORDER, limits, ends, ends.shape[2])
        self._counts: np.ndarray | None = None
        if scope.gains_from_order(len(queries)):
            self._windows = self._windows._replace(order=self._order())

    def _order(self) -> np.ndarray:
        """Put together the queries that will read the same points: by place, unless most will scan."""
        ends = self._windows.ends[:, 0]
        sample = ends[:: len(ends) // 256]
        widths = np.median(np.abs(sample[..., 1] - sample[..., 0]), axis=0)
        if widths.min() > 2 * SHORT_RUN:
            return spatial_order(self._windows.queries, self._workers)
        starts = ends[:, widths.argmin(), 0]
        keys = starts // (starts.max() // ORDER_KEYS + 1)
        return group_by_key(keys.astype(np.uint32), ORDER_KEYS, self._workers).order

    def _run(self, wanted: Wanted, catch: Catch) -> None:
        forest = Forest(self._scope.trees)

        def make_call() -> Call:
            pile = pile_for(2 * wanted.k + 2 * LEAF_SIZE)
            return join_calls.search_windows(self._metric, wanted, forest, self._rankings, self._windows, pile, catch)

        if share_out(make_call, len(self._windows.queries), self._workers, grain=4):
            raise self._scope.damaged()

    def nearest(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        shape = (len(self._windows.queries), k)
        catch = Catch(np.empty(shape), np.empty(shape, np.int64), np.empty(0, np.int64))
        self._run(wanted_for(0, k, 0.0, 0.0), catch)
        return catch.distances, catch.ids

    def count(self) -> np.ndarray:
        if self._counts is None:
            self._counts = np.empty(len(self._windows.queries), np.int64)
            self._run(_ALL_IN_REACH, Catch(np.empty(0), np.empty(0, np.int64), self._counts))
        return self._counts

    def collect(self, counts: np.ndarray) -> Found:
        offsets = offsets_of(counts)
        catch = Catch(np.empty(offsets[-1]), np.empty(offsets[-1], np.int64), offsets)
        if offsets[-1]:
            self._run(_ALL_IN_REACH, catch)
        return Found(offsets, catch.ids, catch.distances)

    def pieces(self) -> Iterator[tuple[slice, Found]]:
        """Yield ranges of queries and their hits. A piece has all of a query's, which the ranks outweigh."""
        counts, (queries, _, limits, ends, _) = self.count(), self._windows
        for rows in cuts(counts, PIECE):
            windows = RankWindows(self._rankings, ends[rows])
            search = WindowSearch(self._scope, self._metric, queries[rows], limits[rows], windows, self._workers)
            yield rows, search.collect(counts[rows])
