"""Runs the kernels that fold values over neighbours: those within a radius, or those in lists."""

import functools
from typing import NamedTuple

import numpy as np

from kdstore.kernels import calls
from kdstore.kernels.arguments import ADD, FANOUT, ONES, UNIFORM, Fixed, Terms, Totals
from kdstore.system.threads import share_out
from kdstore.tree.search.ranges import NO_FLOATS, RangeSearch
from kdstore.tree.search.scope import Scope

NO_TOTALS = Totals(NO_FLOATS, NO_FLOATS)


class Folding(NamedTuple):
    """`Terms`, without the room for its answers."""

    weighting: int = UNIFORM
    parameter: float = 1.0
    source: int = ONES
    fold: int = ADD
    values: np.ndarray = NO_FLOATS
    totals: Totals = NO_TOTALS
    centres: np.ndarray = NO_FLOATS
    period: float = 0.0
    squares: bool = False
    length: float = 1.0

    def terms(self, queries: int) -> Terms:
        return Terms(
            weighting=Fixed(self.weighting),
            parameter=float(self.parameter),
            length=self.length,
            source=Fixed(self.source),
            fold=Fixed(self.fold),
            values=self.values,
            totals=self.totals,
            centres=self.centres,
            period=self.period,
            squares=int(self.squares),
            weights=np.zeros(queries),
            folded=np.zeros(queries),
        )


class Folded(NamedTuple):
    """For each query: the sum of its neighbours' weights, and their weighted values, folded."""

    weights: np.ndarray
    values: np.ndarray

    def means(self) -> np.ndarray:
        """Return NaN where there is no weight."""
        with np.errstate(invalid="ignore"):
            return self.values / self.weights


def fold_ranges(search: RangeSearch, folding: Folding) -> Folded:
    terms = folding.terms(search.size)
    search.run(functools.partial(calls.fold_ranges, terms=terms), sums=[terms.weights, terms.folded])
    return Folded(terms.weights, terms.folded)


def fold_lists(offsets: np.ndarray, distances: np.ndarray, folding: Folding, workers: int) -> Folded:
    """Query `i` owns `offsets[i]:offsets[i + 1]` of the distances, and of any values."""
    terms = folding.terms(len(offsets) - 1)
    call = calls.fold_lists(terms, offsets=offsets, distances=distances)
    share_out(lambda: call, len(offsets) - 1, workers, grain=256)
    return Folded(terms.weights, terms.folded)


def fold_nearest(distances: np.ndarray, folding: Folding, workers: int) -> Folded:
    """Do the same for distances of the shape (m, k)."""
    return fold_lists(np.arange(len(distances) + 1) * distances.shape[1], distances, folding, workers)


def totals_of(scope: Scope, masks: list[np.ndarray], values: np.ndarray, fold: int) -> Totals:
    """Fold the `values` of the slots in `masks`, or ones, below each leaf and node of a numbered scope."""
    totals = Totals(np.zeros(scope.children + FANOUT), np.zeros(scope.children + FANOUT))
    for segment, tree, own in zip(scope.segments, scope.trees, masks, strict=True):
        boxes, _ = segment.nodes(slice(None))  # the kernel reads them all
        bind = functools.partial(calls.total_up, tree._replace(boxes=boxes, leaf_masks=own), fold, values, totals)
        if share_out(bind, tree.root + 1, workers=1, grain=1024):
            raise scope.damaged()
    return totals


def at_roots(scope: Scope, totals: Totals) -> np.ndarray:
    """Return the folded value of each whole tree."""
    return totals.values[[tree.node_base + tree.root for tree in scope.trees]]
