"""Counts pairs of points by their distance."""

import functools
from typing import Any

import numpy as np

from kdstore.answers.pair_counts import MAX_BINS
from kdstore.common.messages import show
from kdstore.errors import InputError
from kdstore.index import Index
from kdstore.scipy.arguments import Weights, floats


def count_neighbors(
    left: Index, right: Index, r: Any, p: float, weights: Weights, cumulative: bool, workers: int
) -> Any:
    """Return a total for each of `r`, which may repeat, and if the totals are `cumulative` be in any order."""
    given = floats("r", r)
    radii = given.reshape(-1)
    if given.ndim > 1 or np.isnan(radii).any():
        raise InputError(f"r must be one radius or a 1-D array of them, with no NaN, not {show(r)}")
    if not cumulative and (radii[1:] < radii[:-1]).any():
        raise InputError(f"r must be non-decreasing when cumulative=False, not {show(r)}")
    space = left._view.space
    space.require_same(right._view.space)
    radii = np.where(np.asarray(radii) < 0, -1.0, space.radii(abs(radii)))  # in the index's unit
    edges, firsts, places = np.unique(radii, return_index=True, return_inverse=True)
    is_weighted = any(own is not None for own in weights)
    totals = np.zeros(len(edges), np.float64 if is_weighted else np.intp)
    if (can_hold := edges >= 0).any():
        bounds = np.append(-1.0, edges[can_hold])
        runs = (bounds[start : start + MAX_BINS + 1] for start in range(0, len(bounds) - 1, MAX_BINS))
        totals[can_hold] = np.concatenate([_in_bins(left, right, run, p, weights, workers) for run in runs])
    if cumulative:
        totals = totals.cumsum()[places]
    else:  # the bin between a radius and its repeat is empty
        totals = np.where(firsts[places] == np.arange(len(radii)), totals[places], 0)
    if given.ndim:
        return totals
    return totals[0] if is_weighted else int(totals[0])


def _in_bins(left: Index, right: Index, edges: np.ndarray, p: float, weights: Weights, workers: int) -> np.ndarray:
    """Return the number or weight of pairs with `edges[i] < distance <= edges[i + 1]`."""
    count: Any = functools.partial(left.count_pairs, edges, p=p, workers=workers)
    if all(own is None for own in weights):
        if left is not right:
            return count(right)
        totals = 2 * count()  # each pair both ways, and each point with itself
        totals[0] += len(left) if edges[0] < 0 else 0
        return totals
    totals = count(right, weights=weights)
    if any(own is not None and np.isnan(own).any() for own in weights):  # which an index takes as missing
        known: Any = tuple(None if own is None else ~np.isnan(own) for own in weights)
        totals[count(right, weights=known) < count(right)] = np.nan
    return totals
