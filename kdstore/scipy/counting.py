"""Counts pairs of points by their distance."""

from collections.abc import Iterator
from typing import Any

import numpy as np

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
        raise InputError("r must be one radius or a 1-D array of them, with no NaN")
    if not cumulative and (radii[1:] < radii[:-1]).any():
        raise InputError("r must be non-decreasing when cumulative=False")
    edges, firsts, places = np.unique(radii, return_index=True, return_inverse=True)
    is_weighted = any(own is not None for own in weights)
    totals = np.zeros(len(edges), np.float64 if is_weighted else np.intp)
    if (can_hold := edges >= 0).any():
        totals[can_hold] = _in_bins(left, right, edges[can_hold], p, weights, workers)
    if cumulative:
        totals = totals.cumsum()[places]
    else:  # the bin between a radius and its repeat is empty
        totals = np.where(firsts[places] == np.arange(len(radii)), totals[places], 0)
    if given.ndim:
        return totals
    return totals[0] if is_weighted else int(totals[0])


def _in_bins(left: Index, right: Index, edges: np.ndarray, p: float, weights: Weights, workers: int) -> np.ndarray:
    """Return the number or weight of pairs with `edges[i - 1] < distance <= edges[i]`. The first bin starts at 0."""
    space = left._view.space
    space.require_same(right._view.space)
    edges = space.radii(edges)  # in the index's unit
    if all(own is None for own in weights):
        counts = [
            [right.count_within(points, edge, p=p, workers=workers).sum() for edge in edges] for points in _points(left)
        ]
        return np.diff(np.reshape(counts, (-1, len(edges))).sum(axis=0), prepend=0)
    totals = np.zeros(len(edges))
    for pairs in left.iter_pairs(edges[-1], right, p=p, workers=workers):
        factors = [own[ids] for own, ids in zip(weights, (pairs.left, pairs.right), strict=True) if own is not None]
        totals += np.bincount(np.searchsorted(edges[:-1], pairs.distances), np.prod(factors, axis=0), len(edges))
    return totals


def _points(index: Index) -> Iterator[np.ndarray]:
    return (rows.points for rows in index.iter_records())
