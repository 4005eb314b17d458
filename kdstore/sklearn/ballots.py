"""Votes among the neighbours within a radius, of which each row has its own number."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kdstore.common.messages import show
from kdstore.errors import InputError
from kdstore.query import voting
from kdstore.sklearn.neighbors import RadiusHits
from kdstore.system.limits import require_room


def weigh(hits: RadiusHits, weighting: str | Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Return each hit's weight. In a row with infinite ones, those share all the weight."""
    if weighting == "uniform":
        return np.ones(len(hits.ids))
    if callable(weighting):
        rows = list(weighting(hits.split(hits.distances)))
        is_shaped = list(map(np.shape, rows)) == [(count,) for count in hits.counts.tolist()]
        if not is_shaped or not ((weights := np.concatenate(rows, dtype=np.float64)) >= 0).all():
            raise InputError(
                "the weights function must return an array for each row, as long as that row's distances, "
                "with nothing negative or NaN"
            )
    else:
        with np.errstate(divide="ignore", over="ignore"):
            weights = 1 / hits.distances
    is_exact = weights > voting.HEAVIEST
    return np.where(hits.spread(hits.sums(is_exact) > 0), is_exact, weights) if is_exact.any() else weights


def shares(hits: RadiusHits, classes: np.ndarray, weights: np.ndarray, class_count: int) -> np.ndarray:
    """Return each class's share of each row's weight: all zero if there is none."""
    count = len(hits.counts)
    require_room(16 * count * class_count, f"shares of {class_count:,} classes", "fewer rows at a time")
    return voting.shares_by_row(hits.spread(np.arange(count)), count, classes.astype(np.int64), weights, class_count)


def outlier_labels(given: Any, every_classes: Sequence[np.ndarray]) -> list[Any]:
    """Return a label for each output, having checked that it is of the same kind as that output's classes."""
    labels = list(given) if np.iterable(given) and not isinstance(given, str) else [given] * len(every_classes)
    if len(labels) != len(every_classes):
        raise InputError(
            f"outlier_label has {len(labels)} labels; give one, or one for each of {len(every_classes)} outputs"
        )
    for label, classes in zip(labels, every_classes, strict=True):
        if np.ndim(label):
            raise TypeError(f"each output's outlier_label must be a scalar, not {show(label)}")
        if isinstance(label, str) != isinstance(classes[0], str):
            raise TypeError(f"outlier_label is {show(label)}, but it must be of the classes' kind, as {classes[0]} is")
    return labels
