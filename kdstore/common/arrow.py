"""Between numpy and Arrow, by way of buffers: pyarrow's own converters import pandas, which is slow."""

import sys
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from kdstore.errors import InputError


def _bits(flags: np.ndarray) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _flags(bits: pa.Buffer, array: pa.Array) -> np.ndarray:
    first, skip = divmod(array.offset, 8)
    packed = np.frombuffer(bits, np.uint8)[first:]
    return np.unpackbits(packed, count=skip + len(array), bitorder="little")[skip:].view(bool)


def from_numpy(array: np.ndarray, missing: np.ndarray | None = None) -> pa.Array:
    """Return a 1-D array as Arrow, sharing its numbers. `missing`, masked and NaT entries become null."""
    mask = getattr(array, "mask", None)
    array = np.asarray(array)
    kind = array.dtype.kind
    for more in (mask, np.isnat(array) if kind == "M" else None):
        if more is not None and more.any():
            missing = np.broadcast_to(more, array.shape) if missing is None else missing | more
    if kind not in "biufM":
        objects = array.astype(object)
        if missing is not None:
            objects[missing] = None
        result = whole(pa.array(objects, from_pandas=True))
        return result.cast(pa.large_string()) if kind in "UT" or result.type == pa.string() else result

    if kind == "M":
        array = _in_arrow_unit(array)
    array = np.require(array, array.dtype.newbyteorder("="), ["C", "A"])
    valid = _bits(~missing) if missing is not None and missing.any() else None
    data = _bits(array) if kind == "b" else pa.py_buffer(array.view(np.uint8))
    return pa.Array.from_buffers(pa.from_numpy_dtype(array.dtype), len(array), [valid, data])


def _in_arrow_unit(times: np.ndarray) -> np.ndarray:
    unit = np.datetime_data(times.dtype)[0]
    if unit in ("ps", "fs", "as"):
        raise InputError(f"{times.dtype} is finer than the nanoseconds that can be stored")
    return times.astype(f"M8[{unit if unit in ('ms', 'us', 'ns') else 's'}]", copy=False)


def from_strings(strings: Sequence[str]) -> pa.Array:
    """Return a few Python strings as a large_string array."""
    encoded = [string.encode() for string in strings]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.large_string(), len(encoded), buffers)


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return a column as one array, copying only if it is in several."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    if column.num_chunks == 0:
        return pa.nulls(0, column.type)
    return column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def numpy_dtype(kind: pa.DataType) -> np.dtype:
    """Return the dtype of a bool, number or timestamp type."""
    if pa.types.is_timestamp(kind):
        return np.dtype(f"M8[{kind.unit}]")
    if pa.types.is_floating(kind):
        return np.dtype(f"f{kind.bit_width // 8}")
    return np.dtype(str(kind))


def null_mask(array: pa.Array) -> np.ndarray:
    """Return a bool array that is true where `array` is null."""
    if array.null_count in (0, len(array)):
        return np.full(len(array), array.null_count > 0)
    return ~_flags(array.buffers()[0], array)


def raw_values(array: pa.Array) -> np.ndarray:
    """Return the values of a bool, number or timestamp array. Those under nulls are arbitrary."""
    dtype = numpy_dtype(array.type)
    if len(array) == 0:
        return np.empty(0, dtype)
    if dtype.kind == "b":
        return _flags(array.buffers()[1], array)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def raw_bytes(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return (offsets, data) of a text or binary array: row i is `data[offsets[i]:offsets[i + 1]]`."""
    if len(array) == 0:
        return np.zeros(1, np.int64), np.empty(0, np.uint8)
    _, offsets, data = array.buffers()
    dtype = np.dtype(np.int32 if array.type in (pa.string(), pa.binary()) else np.int64)
    starts = np.frombuffer(offsets, dtype, len(array) + 1, array.offset * dtype.itemsize)
    return starts, np.frombuffer(data or b"", np.uint8)


def to_numpy(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return a column of a stored type as numpy, masked if it has nulls. Numbers may share its memory.

    Text is an object array of str, and times with a zone are in UTC. Under the mask lie None, NaN, NaT or 0.
    """
    array = whole(column)
    if not (is_text(array.type) or pa.types.is_null(array.type)):
        values = raw_values(array)
    elif "pandas" in sys.modules:
        values = array.to_numpy(zero_copy_only=False)
    else:
        values = np.array(array.to_pylist(), dtype=object)
    if array.null_count == 0:
        return values
    mask = null_mask(array)
    values = values.copy()
    values[mask] = {"O": None, "f": np.nan, "M": "NaT"}.get(values.dtype.kind, 0)
    return np.ma.MaskedArray(values, mask)


def text_lengths(text: pa.Array) -> np.ndarray:
    """Return the bytes in each row of a text array: none where it is null."""
    lengths = np.diff(raw_bytes(text)[0]) if len(text) else np.empty(0, np.int64)
    return lengths * ~null_mask(text) if text.null_count else lengths


def row_bytes(table: pa.Table) -> np.ndarray:
    """Return about how many bytes each row of a table takes."""
    sizes = np.full(len(table), 8 * table.num_columns)
    for column in table.columns:
        if is_text(getattr(column.type, "storage_type", column.type)):
            array = whole(column)
            sizes += text_lengths(getattr(array, "storage", array))
    return sizes


def scattered(count: int, parts: Sequence[tuple[np.ndarray | slice, pa.Array]]) -> pa.Array:
    """Return `count` values, given some positions and their values at a time. Later ones win, and gaps are null."""
    rows, done = np.full(count, -1), 0
    for positions, values in parts:
        rows[positions] = np.arange(done, done + len(values))
        done += len(values)
    joined = parts[0][1] if len(parts) == 1 else pa.concat_arrays([values for _, values in parts])
    return joined.take(from_numpy(rows, rows < 0))


def bytes_between(table: pa.Table, starts: np.ndarray) -> np.ndarray:
    """Return about how many bytes a table's rows take from each of `starts` up to the next."""
    if not any(is_text(getattr(kind, "storage_type", kind)) for kind in table.schema.types):
        return 8 * table.num_columns * np.diff(starts)
    return np.diff(np.append(0, np.cumsum(row_bytes(table)))[starts])
