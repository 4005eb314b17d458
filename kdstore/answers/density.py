"""`density`: kernel density estimates, with scikit-learn's six kernels and its normalisation."""

import math
from typing import Any

import numpy as np

from kdstore.answers.neighbourhoods import Balls, Columns, Lists, Neighbourhoods
from kdstore.answers.values import SlotValues
from kdstore.common import options
from kdstore.common.messages import show
from kdstore.errors import ArgumentError, InputError
from kdstore.filter.projection import measured_axes
from kdstore.kernels.arguments import ADD, COSINE, EPANECHNIKOV, EXPONENTIAL, GAUSSIAN, LEAST, LINEAR, STORED, UNIFORM
from kdstore.query.asking import NO_REACH
from kdstore.tree.build.budget import Budget
from kdstore.tree.search.folds import Folding, at_roots, fold_ranges
from kdstore.tree.search.ranges import RangeSearch
from kdstore.view import View

KERNELS = {
    "gaussian": GAUSSIAN,
    "tophat": UNIFORM,
    "epanechnikov": EPANECHNIKOV,
    "exponential": EXPONENTIAL,
    "linear": LINEAR,
    "cosine": COSINE,
}
BANDWIDTHS = 1e-150, 1e150  # whose squares are floats
FIRST_DROP, LAST_DROP = 1.5, 1000 * math.log(2)  # in the logarithm of a kernel's height. Past the last, it is 0


def _log_volume(weighting: int, dim: int) -> float:
    """Return the logarithm of a kernel's integral, for a bandwidth of 1."""
    ball = dim / 2 * math.log(math.pi) - math.lgamma(dim / 2 + 1)
    if weighting == GAUSSIAN:
        return dim / 2 * math.log(2 * math.pi)
    if weighting == COSINE:
        # Integration by parts. Like scikit-learn, this leaves out the last term, which is 0 only in odd dimensions.
        share = dim * sum((-1) ** (n // 2) * math.perm(dim - 1, n) * (2 / math.pi) ** (n + 1) for n in range(0, dim, 2))
        if share <= 0:
            raise ArgumentError("kernel", f"can't be 'cosine' in {dim} dimensions, where it has no agreed integral")
        return ball + math.log(share)
    shares = {UNIFORM: 1, EPANECHNIKOV: 2 / (dim + 2), LINEAR: 1 / (dim + 1), EXPONENTIAL: math.factorial(dim)}
    return ball + math.log(shares[weighting])


class Density:
    def __init__(
        self,
        view: View,
        bandwidth: Any,
        kernel: Any,
        weights: Any,
        rtol: Any,
        p: Any,
        where: Any,
        workers: Any,
        budget: Budget,
    ) -> None:
        weighting = KERNELS[options.choice("kernel", kernel, tuple(KERNELS))]
        self._bandwidth, self._rtol = view.space.distance("bandwidth", bandwidth), options.number("rtol", rtol, 0)
        if not BANDWIDTHS[0] <= self._bandwidth <= BANDWIDTHS[1]:
            raise ArgumentError(
                "bandwidth", f"must be from {BANDWIDTHS[0]:g} to {BANDWIDTHS[1]:g}, not {show(bandwidth)}"
            )
        self._folding, self._has_tail = Folding(weighting, self._bandwidth), weighting in (GAUSSIAN, EXPONENTIAL)
        radius = float(self._reach(FIRST_DROP)) if self._has_tail else math.nextafter(self._bandwidth, 0)
        self.near = Neighbourhoods(view, None, radius, p, where, workers)
        self._scope = self.near.selection.scope().numbered
        self._total = (
            self._scope.points if weights is None else self._weigh(SlotValues.of(view, weights, "weights", budget))
        )
        dim = len(measured_axes(view))
        self._log_volume = _log_volume(weighting, dim) + dim * math.log(self._bandwidth)

    def _weigh(self, values: SlotValues) -> float:
        """Take the points' weights, and return their sum."""
        view, scope = self.near.view, self._scope
        totals, lowest = (values.totals(view, scope, self.near.selection, fold) for fold in (ADD, LEAST))
        if (least := at_roots(scope, lowest).min(initial=0)) < 0 or not np.isfinite(at_roots(scope, totals).sum()):
            found = f"{least:g}" if least < 0 else "an infinite sum"
            raise InputError(f"weights must be finite and not negative, but {show(values.name)} has {found}")
        self._folding = self._folding._replace(source=STORED, values=values.array(view))
        if self._folding.weighting == UNIFORM:
            self._folding = self._folding._replace(totals=totals)
        return float(at_roots(scope, totals).sum())

    def _reach(self, drop: np.ndarray | float) -> np.ndarray:
        """Return the distance at which the logarithm of the kernel's height has dropped so far."""
        return self._bandwidth * (np.sqrt(2 * drop) if self._folding.weighting == GAUSSIAN else np.asarray(drop))

    def _sums(self, balls: Balls) -> np.ndarray:
        search = RangeSearch(self._scope, *balls)
        is_count = self._folding.weighting == UNIFORM and self._folding.source != STORED
        return search.count() if is_count else fold_ranges(search, self._folding).values

    def __call__(self, balls: Balls | Lists) -> Columns:
        assert isinstance(balls, Balls)
        sums = self._sums(balls)
        is_asked = (balls.regions.radii >= 0) & ~np.isnan(balls.queries[:, 0])
        if self._has_tail and self._total:
            self._add_tails(balls, sums, is_asked)
        with np.errstate(divide="ignore", over="ignore"):
            densities = np.exp(np.log(sums / (self._total or 1)) - self._log_volume)
        return {"density": np.where(is_asked, densities, np.nan)}

    def _add_tails(self, balls: Balls, sums: np.ndarray, is_asked: np.ndarray) -> None:
        """Search again, so far that all the weight in the index would add less than `rtol` of each sum from there.

        A sum so far is a lower bound on the whole. While it is 0 it says nothing, and the search widens in steps.
        """
        drops = np.full(len(sums), FIRST_DROP)
        while is_asked.any():
            with np.errstate(divide="ignore"):
                needed = math.log(self._total) - np.log(sums) - np.log(min(self._rtol, 1))
            needed = np.minimum(np.where(sums > 0, needed, 4 * drops), LAST_DROP)
            is_asked = is_asked & (needed > drops)
            drops = np.where(is_asked, needed, drops)
            regions = balls.regions._replace(radii=np.where(is_asked, self._reach(drops), NO_REACH), radius_step=1)
            if is_asked.any():
                np.copyto(sums, self._sums(balls._replace(regions=regions)), where=is_asked)
