"""Finds the nearest points that suit each query's own conditions and limit.

Thresholds are met during the search, once their columns are worth sorting. Other conditions are tested afterwards, on
ever more neighbours. When that would cost more than scans, the queries with equal values share one scan of every row.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from kdstore.filter.lookup import values_at
from kdstore.filter.projection import masked_scope
from kdstore.filter.selection import SLAB_BYTES, Selection
from kdstore.kernels.arguments import MISSING, Metric
from kdstore.query.asking import NO_REACH
from kdstore.query.nearest import PIECE
from kdstore.tree.masks import leaves_of, pack_masks
from kdstore.tree.search import nearest
from kdstore.tree.search.scope import Scope
from kdstore.view import View

if TYPE_CHECKING:
    from kdstore.filter.conditions import Conditions
    from kdstore.filter.expressions import Expression
    from kdstore.filter.ranks import RankWindows

WIDENING = 4  # each try fetches this many times more neighbours
SCANNED_ROWS_PER_NEIGHBOUR = 16  # roughly: rows that a scan tests in the time that one neighbour is found and tested
SCAN_SETUP_ROWS = 30_000  # and in the time that starting a scan and its search takes
MASK_BYTES = 64 << 20  # of the scans that share one reading of the columns
Nearest = tuple[np.ndarray, np.ndarray]  # distances and ids


class Partners:
    """Some placed queries, each with its limit, which is NO_REACH if it is to find nothing."""

    def __init__(
        self,
        view: View,
        selection: Selection,
        metric: Metric,
        queries: np.ndarray,
        limits: np.ndarray,
        conditions: "Conditions | None",
        workers: int,
    ) -> None:
        self._view, self._selection, self._metric, self._workers = view, selection, metric, workers
        self.queries, self._conditions, self.count = queries, conditions, len(queries)
        self.limits = np.where(conditions.possible(), limits, NO_REACH) if conditions else limits
        self._windows: RankWindows | None = None

    def nearest(self, rows: np.ndarray, k: int) -> Nearest:
        """Return the `k` best points for some of the queries, whose numbers ascend."""
        conditions = self._conditions
        if conditions is None or not self._view.live:
            return self._fetch(rows, k)
        if self._test_after(len(rows) * k) is None:
            return self._fetch(rows, k)
        distances, ids = np.full((len(rows), k), np.inf), np.full((len(rows), k), MISSING)
        pending, width = np.flatnonzero(self.limits[rows] >= 0), WIDENING * k
        while len(pending):
            test = self._test_after(len(pending) * width)
            if test and (groups := self._groups_to_scan(rows[pending], width)):
                for members, scope in zip(groups, self._scans(rows[pending], groups), strict=True):
                    places = pending[members]
                    distances[places], ids[places] = self._search(scope, rows[places], k)
                break
            is_settled, step = np.zeros(len(pending), bool), max(PIECE // width, 1)
            for start in range(0, len(pending), step):
                places = pending[start : start + step]
                distances[places], ids[places], is_settled[start : start + step] = self._sift(
                    rows[places], k, width, test
                )
            pending, width = pending[~is_settled], min(WIDENING * width, max(self._view.live + 1, k))
        return distances, ids

    def windows(self) -> "RankWindows | None":
        """Return the windows of the thresholds, unless there is no room to sort their columns."""
        self._test_after(self._view.live)
        return self._windows

    def _test_after(self, hits: int) -> "Expression | None":
        """Use windows from now on, if they repay this many hits. Return what `_fetch` then leaves untested."""
        from kdstore.filter import ranks

        conditions = self._conditions
        assert conditions is not None
        if self._windows is None and ranks.is_worth_ranking(conditions, hits):
            self._windows = ranks.windows_of(conditions, self._workers)
        if self._windows is None and conditions.join.thresholds:
            return conditions.whole
        return conditions.beyond_thresholds

    def _fetch(self, rows: np.ndarray, k: int) -> Nearest:
        if self._windows is None:
            return self._search(None, rows, k)
        from kdstore.query.windows import WindowSearch

        chosen = slice(None) if len(rows) == self.count else rows
        windows = self._windows._replace(ends=self._windows.ends[chosen])
        queries, limits = self.queries[chosen], self.limits[chosen]
        return WindowSearch(self._selection.scope(), self._metric, queries, limits, windows, self._workers).nearest(k)

    def _search(self, scope: Scope | None, rows: np.ndarray, k: int) -> Nearest:
        """Search some trees, or the whole selection."""
        limits = self.limits[rows]
        wanted = nearest.wanted_for(self._view.space.dim, k, float(limits.max(initial=0)), 0.0)
        if scope is None:
            distances, ids = self._selection.nearest(self._metric, wanted, self.queries[rows])
        else:
            distances, ids = nearest.search(scope, self._metric, wanted, self.queries[rows], self._workers)
        is_beyond = distances > limits[:, None]
        distances[is_beyond], ids[is_beyond] = np.inf, MISSING
        return distances, ids

    def _sift(self, rows: np.ndarray, k: int, width: int, test: "Expression | None") -> tuple[np.ndarray, ...]:
        """Return the best `k` that pass among `width` neighbours, and whether each query's are final."""
        if test is None or self._conditions is None:
            return *self._fetch(rows, k), np.ones(len(rows), bool)
        distances, ids = self._fetch(rows, width)
        passes = ids == MISSING  # once there are no more, any later place will do
        owners, places = np.nonzero(~passes)
        passes[owners, places] = self._conditions.test(test, rows[owners], ids[owners, places], self._workers)
        best = np.argsort(~passes, axis=1, kind="stable")[:, :k]
        distances, ids, passes = (np.take_along_axis(own, best, 1) for own in (distances, ids, passes))
        distances[~passes], ids[~passes] = np.inf, MISSING
        return distances, ids, passes[:, -1] | (np.bincount(owners, minlength=len(rows)) < width)

    def _groups_to_scan(self, rows: np.ndarray, width: int) -> list[np.ndarray]:
        """Return the positions in `rows` of the queries with equal values, unless fetching `width` is cheaper."""
        from kdstore.common.arrow import raw_values

        most = len(rows) * width * SCANNED_ROWS_PER_NEIGHBOUR // (self._view.live + SCAN_SETUP_ROWS)
        if not most or self._conditions is None:
            return []
        codes = np.zeros(len(rows), np.int64)
        for values in self._conditions.of_queries(rows).values():
            own = raw_values(values.dictionary_encode(null_encoding="encode").indices)
            distinct, codes = np.unique(codes * len(rows) + own, return_inverse=True)
            if len(distinct) > most:
                return []
        return np.split(codes.argsort(kind="stable"), np.cumsum(np.bincount(codes))[:-1])

    def _scans(self, rows: np.ndarray, groups: list[np.ndarray]) -> Iterator[Scope]:
        """Yield, for each group of queries, the trees of the points that pass."""
        view, conditions = self._view, self._conditions
        assert conditions is not None
        names, shared = conditions.stored_names(conditions.whole), self._selection.masks()
        step = max(MASK_BYTES // sum(masks.nbytes for masks in shared), 1)
        for start in range(0, len(groups), step):
            leaders = [rows[members[0]] for members in groups[start : start + step]]
            passed = [np.tile(masks, (len(leaders), 1)) for masks in shared]
            for segment, masks in zip(view.segments, passed, strict=True):
                for slab in segment.slabs(SLAB_BYTES, view.keys_of(names)):
                    stored = {name: values_at(view, segment, name, slab) for name in names}
                    for own, leader in zip(masks, leaders, strict=True):
                        repeated = conditions.of_queries(np.full(slab.stop - slab.start, leader))
                        passes = conditions.whole.matches(stored | repeated)
                        own[leaves_of(slab)] &= pack_masks(passes)
            yield from (masked_scope(view, of_group) for of_group in zip(*passed, strict=True))
