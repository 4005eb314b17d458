"""Checks arguments by SciPy's conventions, and puts them in the index's terms."""

import math
import os
from typing import Any

import numpy as np

from kdstore.common import options
from kdstore.common.messages import show
from kdstore.errors import InputError

ROUNDING = 1e-12  # how far past a radius, relatively, an approximate search looks
Weights = tuple[np.ndarray | None, np.ndarray | None]


def floats(name: str, values: Any) -> np.ndarray:
    """Return a float64 array. A quantity keeps its unit, for the index to convert."""
    if type(values) is np.ndarray and values.dtype == np.float64:
        return values
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise InputError(f"{name} has masked values; leave those rows out")
    array = np.asanyarray(values) if isinstance(values, np.ndarray) and hasattr(values, "unit") else np.asarray(values)
    if array.dtype.kind == "c":
        raise TypeError(f"{name} must be real, but it holds complex data")
    return array.astype(np.float64, copy=False)


def require_finite(name: str, points: np.ndarray) -> None:
    """Name the cause of a refusal in SciPy's terms, since the index's advice is about its own arguments."""
    if not (is_finite := np.atleast_2d(np.isfinite(points)).all(axis=1)).all():
        raise InputError(f"{name} must be finite, but row {is_finite.argmin()} has NaN or infinity") from None


def queries(x: Any, dim: int) -> tuple[np.ndarray, tuple[int, ...]]:
    """Return one point, or a row for each, and the shape that their answers take."""
    points = floats("x", x)
    shape = points.shape or (1,)
    if shape[-1] != dim:
        raise InputError(f"x must consist of vectors of length {dim} but has shape {points.shape}")
    if points.ndim not in (1, 2):
        points = points.reshape((-1, dim) if points.ndim else 1)
    return points, shape[:-1]


def box(boxsize: Any, points: np.ndarray) -> np.ndarray:
    """Return a length for each axis, having checked that the points are inside. An axis of length 0 is open."""
    lengths, dim = np.asarray(boxsize, np.float64), points.shape[1]
    if lengths.shape not in ((), (1,), (dim,)) or not (lengths >= 0).all():
        raise InputError(f"boxsize must be one length from 0 up, or one for each of {dim} axes, not {show(boxsize)}")
    lengths = np.resize(lengths, dim)
    if points.min(initial=0) >= 0 and points.max(initial=0) < lengths.min():
        return lengths
    for axis in np.flatnonzero(lengths):
        if (is_outside := (points[:, axis] < 0) | (points[:, axis] >= lengths[axis])).any():
            row = is_outside.argmax()
            raise InputError(
                f"row {row} of data has {points[row, axis]} on axis {axis}, outside the periodic box, which runs "
                f"from 0 up to but not including {lengths[axis]}; wrap the data first"
            )
    return lengths


def period(lengths: np.ndarray | None) -> list[float] | None:
    return None if lengths is None else [length or math.inf for length in lengths.tolist()]


def ranks(k: Any) -> tuple[int, np.ndarray | None]:
    """Return how many neighbours to find, and which of their columns to keep if `k` lists some."""
    if type(k) is int and k > 0:
        return k, None
    given = np.asarray(k)
    if given.dtype.kind not in "iuf" or given.ndim > 1 or not given.size or not np.all((given >= 1) & (given % 1 == 0)):
        raise InputError(f"k must be an integer or a sequence of integers, each from 1 up, not {show(k)}")
    return int(given.max()), given.astype(np.intp) - 1 if given.ndim else None


def below(bound: Any) -> Any:
    """Return the greatest distance under a strict bound, since the index's bounds are inclusive."""
    if isinstance(bound, np.ndarray) and bound.ndim == 0 and bound >= 0:  # perhaps a quantity
        return np.nextafter(floats("distance_upper_bound", bound), 0)[()]
    if type(bound) is not float or not bound >= 0:
        bound = options.number("distance_upper_bound", bound, 0)
    return bound if bound == math.inf else math.nextafter(bound, 0)


def reach(r: Any, eps: Any) -> Any:
    """Return the radius to search. All that `eps` changes is to let in points that rounding has put outside."""
    r = r if type(r) in (float, int) else floats("r", r)[()]
    return r * (1 + min(options.number("eps", eps, 0), ROUNDING)) if eps else r


def radii(r: Any, eps: Any, shape: tuple[int, ...]) -> Any:
    """Return one radius to search, or one for each of the queries, whose answers have that `shape`."""
    if not isinstance(r := reach(r, eps), np.ndarray) or not r.ndim:
        return r
    try:
        return np.broadcast_to(r, shape, subok=True).reshape(-1)
    except ValueError:
        raise InputError(f"r has the shape {r.shape}, which doesn't broadcast to the queries', {shape}") from None


def threads(workers: Any) -> int:
    if type(workers) is int and workers > 0:
        return workers
    if workers == -1 and os.cpu_count() is None:
        raise NotImplementedError("Cannot determine the number of processors for workers=-1; give a number of threads")
    return 1 if workers is None else options.worker_count(workers)


def pair_weights(weights: Any, counts: tuple[int, int], is_own: bool) -> Weights:
    """Return the weights of two trees of `counts` points, with None for one that has none."""
    if not isinstance(weights, tuple):
        if weights is not None and not is_own:
            raise InputError("two different trees need a tuple of weights, with an array or None for each")
        weights = weights, weights
    if len(weights) != 2:
        raise InputError(f"a tuple of weights must have an array or None for each of 2 trees, not {len(weights)}")
    first, second = (None if own is None else np.asarray(floats("weights", own)) for own in weights)
    for own, count in zip((first, second), counts, strict=True):
        if own is not None and own.shape != (count,):
            raise InputError(f"weights must have an entry for each of {count:,} points, not the shape {own.shape}")
    return first, second
