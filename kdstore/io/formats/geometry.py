"""Columns that hold a whole point in each row: WKB, lists of numbers, and structs of x, y, z and m."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kdstore.common.arrow import null_mask, raw_bytes, raw_values, whole
from kdstore.common.messages import show
from kdstore.errors import InputError
from kdstore.io.arrays import to_float64
from kdstore.io.model import row_namer
from kdstore.kernels.arguments import MAX_DIM

OTHER_SHAPE = "has a geometry that isn't one point (for other shapes, save their centroids)"
_EWKB_Z, _EWKB_M, _EWKB_SRID = 0x80000000, 0x40000000, 0x20000000
_POINT, _MULTIPOINT = 1, 4
_WKB_HEADER_BYTES = 5  # the byte order, then the kind of geometry
_COUNT_BYTES = 4  # after the header of any other shape


class Form(NamedTuple):
    """What each point of a column has."""

    dim: int
    has_m: bool = False  # a measure, which follows the coordinates and isn't one
    srid: int = 0  # the system's code, which PostGIS puts in every point


def _is_wkb(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _struct_axes(kind: pa.DataType) -> list[str]:
    names = [field.name for field in kind if _is_number(field.type)] if pa.types.is_struct(kind) else []
    return [axis for axis in "xyzm" if axis in names] if {"x", "y"} <= set(names) else []


def holds_points(kind: pa.DataType) -> bool:
    return _is_wkb(kind) or (_is_list(kind) and _is_number(kind.value_type)) or bool(_struct_axes(kind))


def refuse_any(bad: np.ndarray, rows: int | np.ndarray, problem: str) -> None:
    """`rows` has the number of each row, or of the first."""
    if bad.any():
        row = rows + bad.argmax() if isinstance(rows, int) else rows[bad.argmax()]
        raise InputError(f"row {row} {problem}; correct or drop that row")


def form_of_type(kind: pa.DataType, encoding: str) -> Form | None:
    """Return the form that a column's type settles, if it does. `encoding` is GeoArrow's name for it, or empty."""
    kind = getattr(kind, "storage_type", kind)
    if encoding == "multipoint" and _is_list(kind):
        kind = kind.value_type
    if not holds_points(kind):
        found = encoding or str(kind)
        raise InputError(f"the geometry has the type {show(found)}, but must be points; save centroids")
    if axes := _struct_axes(kind):
        return Form(2 + ("z" in axes), "m" in axes)
    if not pa.types.is_fixed_size_list(kind):
        return None
    has_m = kind.value_field.name in ("xym", "xyzm") or (kind.list_size == 4 and bool(encoding))
    return _checked(Form(kind.list_size - has_m, has_m))


def form_of_rows(column: pa.Array | pa.ChunkedArray, start: int) -> Form | None:
    """Return the form of some WKB or lists, or None if they hold no point. `start` numbers their first row."""
    array = _plain(column, start)
    if _is_wkb(array.type):
        rows, heads = _wkb_points(array, start)
        return Form(2 + int(heads.has_z.any()), bool(heads.has_m.any()), int(heads.srid.max())) if len(rows) else None
    lengths = _lengths(array)
    return _checked(Form(int(lengths[lengths > 0][0]))) if lengths.any() else None


def _checked(form: Form) -> Form:
    if not 1 <= form.dim <= MAX_DIM:
        raise InputError(f"the points have {form.dim} coordinates, but 1 to {MAX_DIM} are supported")
    return form


def unpack(column: pa.Array | pa.ChunkedArray, form: Form, start: int) -> Sequence[np.ndarray]:
    """Return each coordinate, and then any measure, as float64. They are NaN for a null or empty geometry."""
    array, width = _plain(column, start), form.dim + form.has_m
    if pa.types.is_struct(array.type):
        fields = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
        return [_numbers(fields[axis], 1, start)[:, 0] for axis in _struct_axes(array.type)]
    if _is_wkb(array.type):
        return _unpack_wkb(array, form, start)
    lengths = _lengths(array)
    refuse_any((lengths != width) & (lengths > 0), start, f"doesn't have {width} coordinates, as the first row does")
    points = found = _numbers(array.flatten(), width, start)
    if len(found) < len(array):
        points = np.full((len(array), width), np.nan)
        points[lengths > 0] = found
    return list(points.T)


def _plain(column: pa.Array | pa.ChunkedArray, start: int) -> pa.Array:
    """Return a column without its extension type, and GeoArrow's multipoints as points."""
    array = whole(column)
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    if array.type == pa.binary_view():
        return array.cast(pa.large_binary())
    if _is_list(array.type) and not _is_number(array.type.value_type):
        lengths = _lengths(array)
        refuse_any(lengths > 1, start, OTHER_SHAPE)
        return array.flatten().take(pa.array(lengths.cumsum() - 1, mask=lengths == 0))
    return array


def _lengths(lists: pa.Array) -> np.ndarray:
    is_fixed = pa.types.is_fixed_size_list(lists.type) or len(lists) == 0
    return ~null_mask(lists) * (getattr(lists.type, "list_size", 0) if is_fixed else np.diff(raw_values(lists.offsets)))


def _numbers(array: pa.Array, width: int, start: int) -> np.ndarray:
    numbers = raw_values(array)
    if array.null_count:
        numbers = np.ma.MaskedArray(numbers, null_mask(array))
    return to_float64(numbers.reshape(-1, width), row_namer(start))


class _Heads(NamedTuple):
    """The headers of some WKB geometries."""

    kind: np.ndarray
    swapped: np.ndarray  # whether it is big-endian
    has_z: np.ndarray
    has_m: np.ndarray
    srid: np.ndarray
    body: np.ndarray  # where the header ends


def _gather(data: np.ndarray, offsets: np.ndarray, dtype: str, swapped: np.ndarray) -> np.ndarray:
    """Return the number at each of `offsets` in `data`. One that would run past the end is arbitrary."""
    if len(offsets) == 0:
        return np.empty(0, dtype)
    last = len(data) - np.dtype(dtype).itemsize
    numbers = np.ndarray(last + 1, dtype, data, strides=(1,))[np.minimum(offsets, last)]
    return np.where(swapped, numbers.byteswap(), numbers) if swapped.any() else numbers


def _heads(data: np.ndarray, starts: np.ndarray) -> _Heads:
    swapped = data[starts] == 0
    code = _gather(data, starts + 1, "<u4", swapped)
    # ISO adds 1000 to the code for z, 2000 for m and 3000 for both. PostGIS sets high bits instead.
    iso = (code & 0x0FFFFFFF) // 1000
    has_z, has_m = (iso & 1 > 0) | (code & _EWKB_Z > 0), (iso & 2 > 0) | (code & _EWKB_M > 0)
    body, srid, has_srid = starts + _WKB_HEADER_BYTES, np.zeros_like(code), code & _EWKB_SRID > 0
    if has_srid.any():
        body, srid = body + 4 * has_srid, _gather(data, body, "<u4", swapped) * has_srid
    return _Heads((code & 0x0FFFFFFF) - 1000 * iso, swapped, has_z, has_m, srid, body)


def _wkb_points(array: pa.Array, start: int) -> tuple[np.ndarray, _Heads]:
    """Return the rows that are neither null nor an empty shape, and the header of the point in each."""
    (offsets, data), rows = raw_bytes(array), np.flatnonzero(~null_mask(array))
    starts, stops = offsets[rows], offsets[rows + 1]
    refuse_any(stops - starts < _WKB_HEADER_BYTES + _COUNT_BYTES, start + rows, OTHER_SHAPE)
    heads = _heads(data, starts)
    if (heads.kind != _POINT).any():
        counts, inner = _gather(data, heads.body, "<u4", heads.swapped), heads.body + _COUNT_BYTES
        is_single = (heads.kind == _MULTIPOINT) & (counts == 1) & (inner < stops)
        kept = (heads.kind == _POINT) | (counts > 0) | (inner != stops)
        rows, stops = rows[kept], stops[kept]
        heads = _heads(data, np.where(is_single, inner, starts)[kept])._replace(srid=heads.srid[kept])
    ends = heads.body + 16 + 8 * heads.has_z + 8 * heads.has_m
    refuse_any((heads.kind != _POINT) | (ends != stops), start + rows, OTHER_SHAPE)
    return rows, heads


def _unpack_wkb(array: pa.Array, form: Form, start: int) -> list[np.ndarray]:
    data, (rows, heads) = raw_bytes(array)[1], _wkb_points(array, start)
    more = (heads.has_z & (form.dim < 3)) | (heads.has_m & (not form.has_m))
    refuse_any(more, start + rows, "has a z or an m, but the first rows have none")
    if form.srid:
        refuse_any(
            (heads.srid > 0) & (heads.srid != form.srid), start + rows, f"isn't in EPSG:{form.srid}, as others are"
        )

    def axis(offset: int | np.ndarray, is_present: np.ndarray | None = None) -> np.ndarray:
        found = _gather(data, heads.body + offset, "<f8", heads.swapped)
        found = found if is_present is None else np.where(is_present, found, np.nan)
        if len(rows) == len(array):
            return found
        numbers = np.full(len(array), np.nan)
        numbers[rows] = found
        return numbers

    z = [axis(16, heads.has_z)] if form.dim == 3 else []
    m = [axis(16 + 8 * heads.has_z, heads.has_m)] if form.has_m else []
    return [axis(0), axis(8), *z, *m]


def to_wkb(columns: Sequence[pa.ChunkedArray]) -> pa.Array:
    """Return x, y and perhaps z as WKB points, which are null where x is."""
    axes = [whole(column) for column in columns]
    is_present = ~null_mask(axes[0])
    records = np.empty(is_present.sum(), [("order", "u1"), ("kind", "<u4"), ("point", "<f8", len(axes))])
    records["order"], records["kind"] = 1, _POINT + 1000 * (len(axes) == 3)
    for position, axis in enumerate(axes):
        records["point"][:, position] = raw_values(axis)[is_present if axes[0].null_count else slice(None)]
    offsets = np.append(0, is_present.cumsum() * records.itemsize).astype(np.int32)
    buffers = [np.packbits(is_present, bitorder="little"), offsets, records.view(np.uint8)]
    return pa.Array.from_buffers(pa.binary(), len(is_present), list(map(pa.py_buffer, buffers)))
