"""`count_pairs`: how many pairs lie in each bin of distance, or how much weight."""

import functools
import math
import numbers
from typing import Any

import numpy as np

from kdstore.answers.delivery import Tell
from kdstore.answers.values import SlotValues
from kdstore.common.labels import aligned, is_pandas
from kdstore.common.messages import show
from kdstore.common.units import split_unit
from kdstore.errors import ArgumentError
from kdstore.kernels import calls
from kdstore.kernels.arguments import ADD, BIN_COPIES, Bins, Histogram, Metric, Regions
from kdstore.query.pairs import PairsRequest
from kdstore.space import Space
from kdstore.tree.build.budget import Budget, Progress
from kdstore.tree.search.folds import totals_of
from kdstore.tree.search.ranges import NO_FLOATS
from kdstore.view import View

MAX_BINS = 100_000
CELLS, CELLS_PER_BIN = 4096, 8  # of the table: at least so many, which fit the cache, and so many for each bin
WIDE_BINS = 8  # that a subtree is tried against whole
WIDE_SHARE = 1 / 64  # of the last edge. A narrower bin holds a subtree too seldom


def edges_of(space: Space, edges: Any) -> np.ndarray:
    """Return ascending distances. The first may be negative, to count the pairs at 0."""
    is_listed = isinstance(edges, list | tuple | range) or getattr(edges, "ndim", 0) == 1
    if not is_listed or not 2 <= len(edges) <= MAX_BINS + 1:
        raise ArgumentError("edges", f"must be from 2 to {MAX_BINS + 1:,} ascending distances, not {show(edges)}")
    first, *others = edges
    if isinstance(first, str):
        is_negative = first.lstrip().startswith("-") and space.distance("edges", first.replace("-", "", 1)) > 0
    else:
        is_negative = isinstance(number := split_unit(first)[0], numbers.Real | np.ndarray) and bool(np.all(number < 0))
    start = -1.0 if is_negative else space.distance("edges", first)
    distances = np.array([start, *(space.distance("edges", edge) for edge in others)])
    if (distances[1:] <= distances[:-1]).any():
        row = int((distances[1:] <= distances[:-1]).argmax())
        raise ArgumentError("edges", f"must ascend, but {distances[row + 1]:g} follows {distances[row]:g}")
    return distances


def _bins(metric: Metric, edges: np.ndarray, weights: np.ndarray, totals: np.ndarray) -> Bins:
    limits = np.empty(len(edges))
    calls.measure_limits(metric, edges, limits=limits)(0, len(edges))
    # Floats order as their bits do, so cells are finest where the measures are small, as bins often are.
    is_inner = (limits > 1e-300) & (edges < math.inf)
    low, high = limits[is_inner][[0, -1]].view(np.int64).tolist() if is_inner.any() else (0, 0)
    shift = max(((high - low) // max(CELLS, CELLS_PER_BIN * len(edges))).bit_length(), 32)
    starts = (np.arange(low >> shift, (high >> shift) + 1) << shift).view(np.float64)
    starts[0] = 0
    widths = np.diff(np.minimum(edges, 1e300))
    wide = np.argsort(widths)[-WIDE_BINS:]
    wide = wide[widths[wide] >= edges[edges < math.inf][-1] * WIDE_SHARE] + 1
    return Bins(
        edges=len(edges),
        limits=limits,
        table=limits.searchsorted(starts).astype(np.uint32),
        shift=shift,
        first_cell=low >> shift,
        last_cell=len(starts) - 1,
        wide=wide,
        wide_count=len(wide),
        weights=weights,
        totals=totals,
        query_weights=NO_FLOATS,
    )


def _weights(request: PairsRequest, weights: Any, budget: Budget) -> list[np.ndarray]:
    """Return the weight in each slot of each side. It is empty for a side that has none."""
    is_pair = isinstance(weights, tuple | list) and any(
        own is None or isinstance(own, str) or np.ndim(own) for own in weights[:1]
    )
    if is_pair and (request.is_own or len(weights) != 2):
        raise ArgumentError(
            "weights", f"must be a column's name or an array, or with other, one for each index, not {show(weights)}"
        )
    if request.is_own:
        return [_slot_weights(request.views[0], weights, budget)] * 2
    sides = weights if is_pair else [weights] * 2
    return [_slot_weights(view, own, budget) for view, own in zip(request.views, sides, strict=True)]


def _slot_weights(view: View, weights: Any, budget: Budget) -> np.ndarray:
    if weights is None:
        return NO_FLOATS
    if isinstance(weights, str):
        return SlotValues.of(view, weights, "weights", budget).array(view)
    by_id = _by_id(weights, view.state.next_id)
    in_segments = (by_id.take(segment.ids_at(slice(0, segment.slots)), mode="clip") for segment in view.segments)
    return np.concatenate([NO_FLOATS, *in_segments])


def _by_id(weights: Any, count: int) -> np.ndarray:
    """Return a float for each of `count` ids. A missing one is NaN, as in a column."""
    weights = aligned(weights, None, "weights", to="the ids")
    if is_pandas(weights, "Series") and weights.dtype.kind in "biuf":  # perhaps of a nullable type
        weights = weights.to_numpy(float, na_value=np.nan)
    try:
        given = np.asarray(weights)
    except ValueError:  # ragged
        given = np.array(None)
    if given.dtype.kind not in "biuf" or given.shape != (count,):
        raise ArgumentError(
            "weights",
            f"must be a column's name, or an array with a number for each of the {count:,} ids, "
            f"not {given.dtype} of shape {given.shape}",
        )
    floats = given.astype(np.float64, copy=False)
    return np.where(np.ma.getmaskarray(weights), np.nan, floats) if np.ma.isMA(weights) else floats


def count_pairs(request: PairsRequest, edges: np.ndarray, weights: Any, budget: Budget, tell: Tell) -> np.ndarray:
    view = request.views[0]
    (ours, theirs), scope = _weights(request, weights, budget), request.right.scope().numbered
    bins = _bins(request.metric, edges, theirs, totals_of(scope, request.right.masks(), theirs, ADD).values)
    total, slots = np.zeros(len(edges)), view.slots

    def bind(
        bins: Bins, histograms: list[Histogram], metric: Metric, forest: calls.Forest, regions: Regions
    ) -> calls.Call:
        histograms.append(own := Histogram(np.zeros((len(edges), BIN_COPIES)), *np.zeros((2, len(edges)))))
        return calls.bin_ranges(metric, forest, regions, bins, own)

    for segment, slab, search in request.searches():
        start = view.scope.first_slots[segment] + slab.start
        histograms: list[Histogram] = []  # one for each thread
        search.run(functools.partial(bind, bins._replace(query_weights=ours[start : start + search.size]), histograms))
        total += sum(own.sums + np.where(np.isfinite(own.sums), own.errors, 0) for own in histograms)
        tell(Progress("counting", (start + search.size) * view.live // slots, view.live))
    return total[1:] if weights is not None else total[1:].astype(np.int64)
