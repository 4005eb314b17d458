"""Bare arrays: their shapes, and their exact conversion to float64."""

from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from kdstore.common.messages import show
from kdstore.common.units import split_unit
from kdstore.errors import InputError
from kdstore.io.model import Layout, RowError, RowNamer
from kdstore.kernels.arguments import MAX_DIM

EXACT_LIMIT = 2.0**53  # float64 holds every integer up to here
FLOAT64 = np.dtype(np.float64)


def as_array(points: Any) -> Any:
    """Return `points` with a shape and a numpy dtype. What lives on disk stays there."""
    if isinstance(points, np.ndarray):
        return points
    if hasattr(points, "toarray"):
        raise InputError("points must be dense, not a sparse matrix; call .toarray() on it")
    if hasattr(points, "columns"):  # as an array, it would lose the names that say which column is which
        raise InputError(f"can't read a {type(points).__name__} of this kind; pass pandas or Arrow tables")
    if isinstance(points, list | tuple) and points and any(split_unit(end)[1] for end in (points[0], points[-1])):
        raise InputError("a list of quantities would lose their units; join them into one quantity, or pass a dict")
    if isinstance(getattr(points, "dtype", None), np.dtype) and len(getattr(points, "shape", ())) == 2:
        return points
    try:
        array = np.asarray(points)
    except ValueError:
        raise _ragged(points) from None
    if isinstance(points, list | tuple) and array.dtype.kind == "f" and (abs(array) >= EXACT_LIMIT).any():
        return np.asarray(points, dtype=object)  # numpy may have rounded an integer among floats
    return array


def _ragged(rows: Any) -> InputError:
    lengths = [len(row) if hasattr(row, "__len__") else 1 for row in rows]
    for row, length in enumerate(lengths):
        if length != lengths[0]:
            return InputError(f"row {row} has {length} coordinates, but row 0 has {lengths[0]}")
    return InputError("points must be rows of numbers, but some rows hold nested sequences")


def array_layout(shape: tuple[int, ...], space: str | None, like: Layout | None) -> Layout:
    """Return the layout of a bare array of this shape, or say what is wrong with the shape."""
    space = like.space if like else space
    if space not in (None, "flat"):
        first, second = ("lat", "lon") if space == "earth" else ("ra", "dec")
        raise InputError(
            f"the order of a bare array's columns is a guess in the {space} space; "
            f'pass {{"{first}": ..., "{second}": ...}} (for a file, --coords {first}=c0,{second}=c1 or the reverse)'
        )
    if len(shape) not in (1, 2):
        raise InputError(f"points must have the shape (n, d), or (d,) for one point, not {shape}")
    fits = range(like.dim, like.dim + 1) if like else range(1, MAX_DIM + 1)
    if shape[-1] in fits:
        return Layout("flat", shape[-1], None)

    needed = f"the index has {like.dim} dimensions" if like else f"1 to {MAX_DIM} are supported"
    fix = ""
    if len(shape) == 2 and shape[0] in fits:
        fix = "; if each column is a point, pass the transpose (points.T)"
    elif len(shape) == 1 and 1 in fits:
        fix = "; a 1-D array is one point, so for one-dimensional data reshape it to (n, 1)"
    raise InputError(f"points of shape {shape} have {shape[-1]} coordinates each, but {needed}{fix}")


def is_ready(array: Any) -> bool:
    """Tell whether `array` is in memory and already has the form that chunks have."""
    return type(array) is np.ndarray and array.dtype == FLOAT64 and array.flags.c_contiguous and array.flags.aligned


def to_float64(array: np.ndarray, name_row: RowNamer) -> np.ndarray:
    """Return coordinates, of shape (n,) or (n, d), as C-ordered float64 with the very same values. Missing is NaN."""
    if is_ready(array):
        return array
    kind = array.dtype.kind
    if kind not in "biufO":
        what = {"c": "complex numbers", "U": "text", "S": "text", "T": "text"}.get(kind, f"{array.dtype} values")
        raise RowError(f"coordinates must be real numbers, but {name_row(0)} holds {what}; convert them first")
    if hasattr(array, "mask") and np.ma.is_masked(array):
        return np.where(np.ma.getmaskarray(array), np.nan, to_float64(np.ma.filled(array, 0), name_row))
    array = np.asarray(array)
    if kind == "O":
        return _from_objects(array, name_row)
    with np.errstate(over="ignore"):
        floats = np.require(array, FLOAT64, ["C", "A"])
    changed = inexact(array, floats)
    if changed is not None:
        position = tuple(np.argwhere(changed)[0])
        raise inexact_coordinate(name_row(int(position[0])), str(array[position]))
    return floats


def inexact(array: np.ndarray, floats: np.ndarray) -> np.ndarray | None:
    """Return a mask of the numbers that changed in becoming float64 `floats`, or None if none did."""
    if array.dtype.kind in "iu" and array.itemsize == 8:
        if not array.size or (floats.min() > -EXACT_LIMIT and floats.max() < EXACT_LIMIT):
            return None
        overflows = floats >= float(np.iinfo(array.dtype).max)
        changed = overflows | (np.where(overflows, 0, floats).astype(array.dtype) != array)
    elif array.itemsize > 8:
        changed = (floats != array) & ~np.isnan(array)
    else:
        return None
    return changed if changed.any() else None


def _from_objects(array: np.ndarray, name_row: RowNamer) -> np.ndarray:
    for position, value in np.ndenumerate(array):
        if not isinstance(value, Real | Decimal | None):
            raise RowError(f"{name_row(position[0])} has the coordinate {show(value)}, which isn't a number")
        if isinstance(value, int | np.integer) and not holds_integer(int(value)):
            raise inexact_coordinate(name_row(position[0]), show(value))
    return np.array(array, FLOAT64, order="C")


def holds_integer(value: int) -> bool:
    """Tell whether float64 holds `value` exactly."""
    return value.bit_length() < 1024 and int(float(value)) == value


def inexact_coordinate(row: str, value: str) -> InputError:
    return RowError(
        f"{row} has the coordinate {value}, which float64 can't hold exactly; "
        "subtract an offset, or convert to float64 yourself to accept the rounding"
    )
