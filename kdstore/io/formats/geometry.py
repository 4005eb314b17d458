"""Columns that hold a whole point in each row: WKB, lists of numbers, and structs of x, y and z."""

import re
from typing import Any

import numpy as np
import pyarrow as pa

from kdstore.common.arrow import null_mask, raw_bytes, raw_values, whole
from kdstore.common.messages import show
from kdstore.errors import InputError
from kdstore.io.arrays import to_float64
from kdstore.io.model import row_namer
from kdstore.kernels.arguments import MAX_DIM

_EWKB_Z, _EWKB_M, _EWKB_SRID = 0x80000000, 0x40000000, 0x20000000
_WKB_HEADER_BYTES = 5  # the byte order, then the kind of geometry
_GEOGRAPHIC = re.compile(r"^\s*GEOG(CS|CRS)|CRS(84|83|27)|^EPSG:(4326|4979|4269|4258|4283|4167|4171)$")


def is_geographic(crs: Any) -> bool:
    """Tell whether a reference system, as PROJJSON, WKT or a code, is in longitude and latitude."""
    if not isinstance(crs, dict):
        return isinstance(crs, str) and _GEOGRAPHIC.search(crs) is not None
    if inner := crs.get("source_crs") or (crs.get("components") or [None])[0]:
        return is_geographic(inner)
    if "type" in crs:
        return bool(crs["type"] == "GeographicCRS")
    return is_geographic("{authority}:{code}".format(**{"authority": "", "code": "", **crs.get("id", {})}))


def _is_wkb(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary())


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _struct_axes(kind: pa.DataType) -> list[str]:
    names = [field.name for field in kind if _is_number(field.type)] if pa.types.is_struct(kind) else []
    return [axis for axis in "xyz" if axis in names] if {"x", "y"} <= set(names) else []


def holds_points(kind: pa.DataType) -> bool:
    return _is_wkb(kind) or (_is_list(kind) and _is_number(kind.value_type)) or bool(_struct_axes(kind))


def _storage(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    array = whole(column)
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def width(column: pa.Array | pa.ChunkedArray) -> int:
    """Return how many coordinates the column's first point has."""
    array = _storage(column)[:1]
    if not holds_points(array.type):
        raise InputError(f"the geometry has the type {show(str(array.type))}, but must be points; save centroids")
    if pa.types.is_struct(array.type):
        return len(_struct_axes(array.type))
    if len(array) == 0 or array.null_count:
        return int(getattr(array.type, "list_size", 2))
    found = int(_wkb_headers(array, 0)[2][0]) if _is_wkb(array.type) else len(array[0])
    if not 1 <= found <= MAX_DIM:
        raise InputError(f"row 0 has {found} coordinates, but 1 to {MAX_DIM} are supported")
    return found


def _refuse_any(bad: np.ndarray, start: int, problem: str) -> None:
    if bad.any():
        raise InputError(f"row {start + int(bad.argmax())} {problem}; correct or drop that row")


def unpack(column: pa.Array, dim: int, start: int) -> np.ndarray:
    """Return the points of a column as (n, dim) float64. `start` numbers its first row, for errors."""
    array = _storage(column)
    if array.null_count:
        unpack(array[: int(null_mask(array).argmax())], dim, start)  # an earlier row may be bad too
        _refuse_any(null_mask(array), start, "has a null geometry")
    if len(array) == 0:
        return np.empty((0, dim))
    other_width = f"doesn't have {dim} coordinates, as the first row does"
    if _is_wkb(array.type):
        offsets, swapped, widths = _wkb_headers(array, start)
        _refuse_any(widths != dim, start, other_width)
        points = _gather(raw_bytes(array)[1], offsets, "<f8", dim, swapped)
    elif _is_list(array.type):
        if not pa.types.is_fixed_size_list(array.type):
            _refuse_any(np.diff(raw_values(array.offsets)) != dim, start, other_width)
        points = _numbers(array.flatten(), dim, start)
    else:
        points = np.hstack([_numbers(array.field(axis), 1, start) for axis in _struct_axes(array.type)])
    if np.isnan(points).any():
        _refuse_any(np.isnan(points).all(axis=1), start, "has an empty point (its coordinates are NaN)")
    return points


def _numbers(array: pa.Array, dim: int, start: int) -> np.ndarray:
    numbers = raw_values(array)
    if array.null_count:
        numbers = np.ma.MaskedArray(numbers, null_mask(array))
    return to_float64(numbers.reshape(-1, dim), row_namer(start))


def _gather(data: np.ndarray, offsets: np.ndarray, dtype: str, count: int, swapped: np.ndarray) -> np.ndarray:
    """Return `count` numbers from each of `offsets` in `data`, which are big-endian where `swapped`."""
    windows = np.lib.stride_tricks.sliding_window_view(data, count * np.dtype(dtype).itemsize)
    numbers = windows[offsets].view(dtype)
    numbers[swapped] = numbers[swapped].byteswap()
    return numbers


def _wkb_headers(array: pa.Array, start: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return for each point where its numbers start, whether they are big-endian, and its dimension."""
    offsets, data = raw_bytes(array)
    starts, sizes = offsets[:-1], np.diff(offsets)
    not_a_point = "has a geometry that isn't a WKB point (for other shapes, save their centroids)"
    _refuse_any(sizes < _WKB_HEADER_BYTES, start, not_a_point)
    swapped = data[starts] == 0
    code = _gather(data, starts + 1, "<u4", 1, swapped)[:, 0]
    # ISO adds 1000 to the code for z, 2000 for m and 3000 for both. PostGIS sets high bits instead.
    iso, kind = np.divmod(code & 0x0FFFFFFF, 1000)
    has_z = (iso & 1 > 0) | (code & _EWKB_Z > 0)
    has_m = (iso & 2 > 0) | (code & _EWKB_M > 0)
    header = _WKB_HEADER_BYTES + 4 * (code & _EWKB_SRID > 0)
    _refuse_any((kind != 1) | (sizes != header + 16 + 8 * has_z + 8 * has_m), start, not_a_point)
    return starts + header, swapped, 2 + has_z
