"""`unique` among many rivals: both sides get a tree in memory, from which each pair leaves as it is settled.

It takes at most three searches for each query and point, however they lie. A point can't search by its rivals' filters,
so the only conditions with `@name` that this serves are equalities: those split both sides into separate *markets*.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from kdstore.errors import ResultTooLargeError
from kdstore.filter.projection import narrowed, without_ignored
from kdstore.filter.selection import Selection, loose_segment
from kdstore.kernels import join_calls
from kdstore.kernels.arguments import LEAF_SIZE, MISSING, Metric, Tree
from kdstore.kernels.calls import Forest
from kdstore.kernels.join_calls import Chain, Parties, Party
from kdstore.query.partners import Nearest, Partners
from kdstore.system.limits import require_room
from kdstore.system.threads import share_out
from kdstore.tree.masks import count_open, is_open
from kdstore.tree.rows import Rows, join
from kdstore.tree.search.nearest import wanted_for
from kdstore.tree.search.ranges import offsets_of, pile_for
from kdstore.view import View

if TYPE_CHECKING:
    from kdstore.filter.conditions import JoinFilter
    from kdstore.filter.ranks import RankWindows

FEWEST_RIVALS = 64  # that are worth a market's two trees
COPIES = 8  # of each point and its id, at most, while its tree is built


class Chains:
    def __init__(
        self,
        view: View,
        selection: Selection,
        own_filter: "JoinFilter | None",
        metric: Metric,
        batches: list[Partners],
        workers: int,
    ) -> None:
        self._view, self._selection, self._workers = view, selection, workers
        self._metric, self._queries = narrowed(view, metric, np.concatenate([batch.queries for batch in batches]))
        self._limits = np.concatenate([batch.limits for batch in batches])
        self._markets = np.zeros(len(self._limits), np.int64)  # of each query
        self._windows: RankWindows | None = None  # of each market
        thresholds = own_filter.thresholds if own_filter else []
        self._can_serve = not (own_filter and own_filter.others) and all(own.operator == "==" for own in thresholds)
        if self._can_serve and thresholds:
            windows = [own for batch in batches if (own := batch.windows())]
            self._can_serve = len(windows) == len(batches)
            if self._can_serve:
                ends, markets = np.unique(np.concatenate([own.ends for own in windows]), axis=0, return_inverse=True)
                self._windows, self._markets = windows[0]._replace(ends=ends), markets.reshape(-1)
        self._order, self._starts = self._markets.argsort(kind="stable"), offsets_of(np.bincount(self._markets))

    def settle(self, looking: np.ndarray, distances: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Write the partners of all the queries of each market in which many are `looking`. Return who still is."""
        if not self._can_serve:
            return looking
        markets, counts = np.unique(self._markets[looking], return_counts=True)
        settled = []
        for market in markets[counts >= (FEWEST_RIVALS if self._windows else 1)].tolist():
            rows = self._order[self._starts[market] : self._starts[market + 1]]
            rows = rows[self._limits[rows] >= 0]
            try:
                distances[rows], ids[rows] = self._matched(rows, market)
            except ResultTooLargeError:
                self._can_serve = False
                break
            settled.append(market)
        return looking[~np.isin(self._markets[looking], settled)]

    def _matched(self, rows: np.ndarray, market: int) -> Nearest:
        slots = list(self._slots(market)) if self._windows else None
        count = sum(map(count_open, self._selection.masks()) if slots is None else map(len, slots))
        if not count or not len(rows):
            return np.full(len(rows), np.inf), np.full(len(rows), MISSING)
        memory = COPIES * 8 * (self._queries.shape[1] + 1) * (count + len(rows))
        require_room(memory, "the trees of a matching", "a smaller max_distance")
        if slots is None:
            points = join(list(self._selection.rows(narrow=True)))
        else:
            points = join(
                [
                    Rows(without_ignored(self._view, segment.points_at(own)), segment.ids_at(own), None)
                    for segment, own in zip(self._view.segments, slots, strict=True)
                    if len(own)
                ]
            )
        return _follow_chains(self._metric, self._queries[rows], self._limits[rows], points, memory, self._workers)

    def _slots(self, market: int) -> Iterator[np.ndarray]:
        """Yield each segment's slots in a market."""
        assert self._windows is not None
        rankings = iter(self._windows.rankings.items)
        for masks, ends in zip(self._selection.masks(), self._windows.ends[market].tolist(), strict=True):
            columns = [(next(rankings), start, stop) for start, stop in ends]
            ranks, start, stop = min(columns, key=lambda column: column[2] - column[1])
            slots = ranks.slots[start:stop].astype(np.int64)
            for ranks, start, stop in columns:
                slots = slots[(start <= ranks.of_slot[slots]) & (ranks.of_slot[slots] < stop)]
            yield slots[is_open(masks, slots)]


def _follow_chains(
    metric: Metric, queries: np.ndarray, limits: np.ndarray, points: Rows, memory: int, workers: int
) -> Nearest:
    order = np.argsort(points.id_array())  # so that ties fall to the same points
    trees, parties = zip(*(_party(own, memory, workers) for own in (queries, points.points[order])), strict=True)
    longest = 2 * min(points.size, len(queries)) + 1
    pile = pile_for(3 * LEAF_SIZE)
    distances, ids = np.full(len(queries), np.inf), np.full(len(queries), MISSING)
    chain = Chain(np.empty(longest, np.int64), longest, limits, distances, ids)
    call = join_calls.follow_chains(metric, wanted_for(0, 1, 0.0, 0.0), Forest(trees), Parties(parties), pile, chain)
    if share_out(lambda: call, trees[0].leaves * LEAF_SIZE, workers=1, grain=LEAF_SIZE):
        raise AssertionError("a chain of nearest neighbours came back on itself")
    is_matched = ids != MISSING
    ids[is_matched] = points.id_array()[order[ids[is_matched]]]
    return distances, ids


def _party(points: np.ndarray, memory: int, workers: int) -> tuple[Tree, Party]:
    """Return a tree, with row numbers for ids, whose masks and lowest ids may be changed."""
    segment = loose_segment([Rows(points, range(len(points)), None)], "float64", False, memory + (64 << 20), workers)
    tree = segment.masked_tree(segment.live_masks.copy())
    parents = np.zeros(segment.leaves + segment.root + 1, np.int64)
    join_calls.note_parents(tree, parents=parents)(0, segment.root + 1)
    return tree._replace(lowest=tree.lowest.copy()), Party(points, segment.group.gate.read("by_id"), parents)
