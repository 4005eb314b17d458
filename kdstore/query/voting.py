"""Predictions from neighbours, on plain (m, k) arrays. `Index` and the scikit-learn estimators share them."""

import numpy as np

from kdstore.kernels import calls
from kdstore.system.threads import share_out

WEIGHTS = ("uniform", "distance")
TIES = ("smallest", "nearest")
HEAVIEST = 1e300  # a weight above this is as good as infinite


def weigh(distances: np.ndarray, can_vote: np.ndarray, weights: str) -> np.ndarray:
    """Return each neighbour's weight. By distance, voters at distance 0 share all of it."""
    if weights == "uniform":
        return can_vote.astype(np.float64)
    with np.errstate(divide="ignore", over="ignore"):
        return settle(np.where(can_vote, 1 / distances, 0))


def settle(weights: np.ndarray) -> np.ndarray:
    """Return weights that can be added up: in a row with infinite ones, those share all the weight."""
    is_exact = weights > HEAVIEST
    return np.where(is_exact.any(axis=1, keepdims=True), is_exact, weights) if is_exact.any() else weights


def elect(classes: np.ndarray, weights: np.ndarray, class_count: int, ties: str = "smallest") -> np.ndarray:
    """Return each row's winning class, or -1 if it has no weight. Classes are numbered in label order."""
    classes, weights = np.ascontiguousarray(classes, np.int64), np.ascontiguousarray(weights, np.float64)
    winners, totals = np.empty(len(classes), np.int64), np.zeros(max(class_count, 1))
    call = calls.elect(classes, ties == "nearest", weights=weights, totals=totals, winners=winners)
    share_out(lambda: call, len(classes), workers=1, grain=1024)
    return winners


def shares(classes: np.ndarray, weights: np.ndarray, class_count: int) -> np.ndarray:
    """Return each class's share of each row's weight: all zero if there is none."""
    return shares_by_row(np.arange(len(classes))[:, None], len(classes), classes, weights, class_count)


def shares_by_row(
    rows: np.ndarray, row_count: int, classes: np.ndarray, weights: np.ndarray, class_count: int
) -> np.ndarray:
    """Do the same for votes in any shape, given the row of each."""
    width = max(class_count, 1)
    cells = (rows * width + classes).reshape(-1)
    totals = np.bincount(cells, weights.reshape(-1), row_count * width).reshape(-1, width)[:, :class_count]
    sums = totals.sum(axis=1, keepdims=True)
    return totals / np.where(sums > 0, sums, 1)


def average(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each row's weighted mean, or NaN if it has no weight."""
    with np.errstate(invalid="ignore"):
        return np.einsum("ij,ij->i", np.where(weights > 0, values, 0), weights) / np.einsum("ij->i", weights)
