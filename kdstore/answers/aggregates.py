"""`aggregate`: one number from the values in each neighbourhood."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kdstore.answers.neighbourhoods import Balls, Columns, Lists, Neighbourhoods
from kdstore.answers.values import SlotValues
from kdstore.common import options
from kdstore.common.messages import show
from kdstore.errors import ArgumentError, InputError
from kdstore.filter.projection import measured_axes
from kdstore.filter.selection import SCANNED_ROWS_PER_HIT, SETUP_HITS
from kdstore.kernels.arguments import ADD, DISTANCES, GREATEST, INVERSE, LEAST, STORED, UNIFORM
from kdstore.query.numbers import floats_by_id
from kdstore.query.voting import WEIGHTS
from kdstore.space.base import Circle
from kdstore.tree.build.budget import Budget
from kdstore.tree.search.folds import NO_TOTALS, Folded, Folding, fold_lists, fold_nearest, fold_ranges
from kdstore.tree.search.ranges import RangeSearch
from kdstore.view import View

FOLDS = {"count": ADD, "sum": ADD, "mean": ADD, "min": LEAST, "max": GREATEST, "std": ADD}
WEIGHTED = ("sum", "mean", "std")
MAX_POWER = 16  # so that weights stay in range for distances from 1e-17 to 1e19 times the points' extent
WHOLE_FLOATS = 2.0**53
Folder = Callable[[Folding], Folded]


def unit_of(view: View, column: str | None, how: str, is_weighted: bool) -> str | None:
    if how == "count" or (how == "sum" and is_weighted):
        return None
    if column == "distance":
        return view.space.unit
    return view.units.get(view.resolve(column))


def _circle_of(view: View, name: str) -> Circle | None:
    """Return a coordinate's axis if it wraps around, and queries have a place on it."""
    axes = view.space.axes
    return view.space.circle(axes.index(name)) if name in axes and axes.index(name) in measured_axes(view) else None


class Aggregate:
    def __init__(self, near: Neighbourhoods, column: Any, how: Any, weights: Any, power: Any, budget: Budget) -> None:
        self._near, self._how = near, options.choice("how", how, tuple(FOLDS))
        is_weighted = options.choice("weights", weights, WEIGHTS) == "distance"
        if is_weighted and how not in WEIGHTED:
            raise ArgumentError("weights", f"must be 'uniform' for {how!r}; only a sum, a mean and std take weights")
        if (power := options.number("power", power, 0)) > MAX_POWER:
            raise ArgumentError("power", f"must be a number from 0 to {MAX_POWER}, not {power:g}")
        self._values = None
        if not (isinstance(column, str) and column == "distance") and not (column is None and how == "count"):
            self._values = SlotValues.of(near.view, column, "aggregate", budget)
        self._circle = _circle_of(near.view, self._values.name) if self._values and how in ("mean", "std") else None
        self.unit = unit_of(near.view, column, how, is_weighted and power > 0)
        weighting = INVERSE if is_weighted and power else UNIFORM
        self._folding = Folding(weighting, power, STORED if self._values else DISTANCES, FOLDS[how])
        if weighting == INVERSE and how != "sum" and near.view.live:
            # Only their ratios count, so weights are measured by the points' extent, which keeps them in range.
            self._folding = self._folding._replace(length=2.0 ** math.frexp(near.view.scope.extent)[1])

    def __call__(self, near: Balls | Lists) -> Columns:
        if isinstance(near, Balls) and self._how == "count" and not self._values:
            return {"value": RangeSearch(self._near.selection.scope(), *near).count()}
        fold, folding = self._listed(near) if isinstance(near, Lists) else self._searched(near)
        if self._how in ("mean", "std"):
            return {"value": self._average(fold, folding, near.queries)}
        folded = fold(folding)
        if self._how == "count":
            return {"value": folded.weights.astype(np.int64)}
        values = np.where(folded.weights > 0, folded.values, np.nan)
        if folding.fold != ADD:
            self._require_exact(values)
        return {"value": values}

    def _average(self, fold: Folder, folding: Folding, queries: np.ndarray) -> np.ndarray:
        """Return the mean or the std."""
        if circle := self._circle:  # each value counts the short way round from its query
            folding = folding._replace(centres=np.array(circle.place_of(queries)), period=circle.period)
            means = circle.wrap(folding.centres + fold(folding).means())
        else:
            means = fold(folding).means()
        if self._how == "mean":
            return means
        # In a second pass, since the mean square less the square of the mean would cancel.
        return np.sqrt(fold(folding._replace(centres=means, squares=True, totals=NO_TOTALS)).means())

    def _require_exact(self, extremes: np.ndarray) -> None:
        kind = self._near.view.schema.columns.get(self._values.name, "") if self._values else ""
        if self._values and "int" in kind and (np.abs(extremes) >= WHOLE_FLOATS).any():
            raise InputError(
                f"{show(self._values.name)} has whole numbers past 2**53, which the floats that aggregate returns "
                "would round; use nearest or within, and read the column from the result"
            )

    def _listed(self, lists: Lists) -> tuple[Folder, Folding]:
        fold = functools.partial(fold_nearest, lists.distances, workers=lists.workers)
        return fold, self._with_values(lists.ids, lists.workers)

    def _with_values(self, ids: np.ndarray, workers: int) -> Folding:
        if self._values is None:
            return self._folding
        return self._folding._replace(values=floats_by_id(self._near.view, self._values.name, ids.reshape(-1), workers))

    def _searched(self, balls: Balls) -> tuple[Folder, Folding]:
        view, selection, values, folding = self._near.view, self._near.selection, self._values, self._folding
        scope = selection.scope().numbered
        search = RangeSearch(scope, *balls)
        if values and not values.is_read and search.size * SCANNED_ROWS_PER_HIT < view.live:
            # A few queries read just their own values, until a loop of them has paid for the whole column.
            counts = search.count()
            values.looked_up += int(counts.sum()) + SETUP_HITS
            if values.looked_up * SCANNED_ROWS_PER_HIT < view.live:
                offsets, ids, distances = search.collect(counts)
                assert distances is not None
                return functools.partial(fold_lists, offsets, distances, workers=1), self._with_values(ids, workers=1)
        if values:
            folding = folding._replace(values=values.array(view))
        # A subtree's total serves only if its values count the same for every query.
        if values and folding.weighting == UNIFORM and not self._circle:
            folding = folding._replace(totals=values.totals(view, scope, selection, folding.fold))
        return functools.partial(fold_ranges, search), folding
