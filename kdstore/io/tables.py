"""Tables in memory as parts: dicts, structured arrays, pandas and Arrow. Only Arrow's need pyarrow."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kdstore.common.messages import listing, show
from kdstore.errors import InputError
from kdstore.io.model import MAX_COLUMNS, RawChunk, TablePart, spans

_OBJECT_BYTES = 64  # a guess at a text cell; chunks that turn out too big are cut again later


def _is_pandas(value: object, kind: str) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, getattr(pandas, kind, ()))


def _is_arrow_table(value: object) -> bool:
    arrow = sys.modules.get("pyarrow")
    return arrow is not None and isinstance(value, arrow.Table | arrow.RecordBatch)


def _is_structured(value: object) -> bool:
    return getattr(getattr(value, "dtype", None), "names", None) is not None


def is_table(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.names is not None
    if _is_pandas(value, "Series"):
        return value.index.inferred_type == "string"  # a row of a DataFrame
    return (
        isinstance(value, Mapping)
        or _is_structured(value)
        or (hasattr(value, "__arrow_c_stream__") and not hasattr(value, "chunks"))
        or _is_pandas(value, "DataFrame")
    )


def check_names(names: Sequence[str]) -> None:
    if len(names) > MAX_COLUMNS:
        raise InputError(f"there are {len(names):,} columns, but at most {MAX_COLUMNS:,} are supported")
    if len(set(names)) < len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise InputError(f"more than one column is named {listing(repeated)}; rename them")


def table_part(table: Any, chunk_bytes: int) -> TablePart:
    """Return anything that `is_table` as a part."""
    if _is_structured(table):
        return structured_part(table, chunk_bytes)
    if not (isinstance(table, Mapping) or hasattr(table, "iloc") or _is_arrow_table(table)):
        return _arrow_stream_part(table)
    columns, rows, single = named_columns(table)

    def batches(coordinates: Sequence[str], others: Sequence[str]) -> Iterator[RawChunk]:
        wanted = [*coordinates, *others]
        row_bytes = 8 * len(coordinates) + sum(_item_bytes(columns[name]) for name in others)
        for start, stop in spans(rows, row_bytes, chunk_bytes):
            yield RawChunk({name: rows_of(columns[name], start, stop) for name in wanted})

    return TablePart(list(columns), batches, rows, single=single)


def named_columns(table: Any) -> tuple[dict[str, Any], int, bool]:
    """Return a table's columns, their one length, and whether they were the scalars of one point."""
    if _is_arrow_table(table):
        pairs = list(zip(table.schema.names, table.columns, strict=True))
    elif _is_structured(table):
        pairs = [(name, table[name]) for name in table.dtype.names]
    else:
        pairs = [(str(name), column) for name, column in table.items()]
    check_names([name for name, _ in pairs])
    lengths = {name: _length(column) for name, column in pairs}
    if len(set(lengths.values())) > 1:
        first, expected = next(iter(lengths.items()))
        odd, found = next(item for item in lengths.items() if item[1] != expected)
        sizes = ["a scalar" if length is None else f"{length:,} values" for length in (found, expected)]
        raise InputError(
            f"columns must have one length, but {show(odd)} has {sizes[0]} and {show(first)} has {sizes[1]}"
        )
    rows = next(iter(lengths.values()), 0)
    if rows is None:
        return ({name: value.reshape(1) if hasattr(value, "reshape") else [value] for name, value in pairs}, 1, True)
    return {name: _sliceable(column) for name, column in pairs}, rows, False


def _length(column: Any) -> int | None:
    if isinstance(column, str | bytes) or not hasattr(column, "__len__") or getattr(column, "ndim", 1) == 0:
        return None
    return len(column)


def _sliceable(column: Any) -> Any:
    if isinstance(column, Mapping) or not hasattr(column, "__getitem__"):
        raise InputError(f"a column must be an array or a list, not a {type(column).__name__}")
    return column


def _item_bytes(column: Any) -> int:
    dtype = getattr(column, "dtype", None)
    return dtype.itemsize if isinstance(dtype, np.dtype) and dtype.kind != "O" else _OBJECT_BYTES


def rows_of(column: Any, start: int, stop: int) -> Any:
    """Return rows of a column by position, whatever labels pandas gives them."""
    return getattr(column, "iloc", column)[start:stop]


def structured_part(array: Any, chunk_bytes: int, note: str = "") -> TablePart:
    """Return a structured array, in memory or on disk, as a part."""
    shape = getattr(array, "shape", None)
    single = shape == ()
    if shape is None or len(shape) != 1:
        array = np.asanyarray(array).reshape(-1)
    names = array.dtype.names
    check_names(names)

    def batches(coordinates: Sequence[str], others: Sequence[str]) -> Iterator[RawChunk]:
        for start, stop in spans(len(array), array.dtype.itemsize + 8 * len(coordinates), chunk_bytes):
            records = array[start:stop]
            yield RawChunk({name: records[name] for name in (*coordinates, *others)})

    return TablePart(names, batches, len(array), note, single)


def columns_part(array: Any, chunk_bytes: int, note: str = "") -> TablePart:
    """Return a bare array as a table of the columns c0, c1, ..., for `coords` to pick from."""
    if len(array.shape) != 2 or array.shape[1] > MAX_COLUMNS:
        raise InputError(f"coords picks columns of a table, but the points are an array of shape {array.shape}")
    rows, width = array.shape
    positions = {f"c{position}": position for position in range(width)}

    def batches(coordinates: Sequence[str], others: Sequence[str]) -> Iterator[RawChunk]:
        for start, stop in spans(rows, 8 * width, chunk_bytes):
            piece = np.asanyarray(array[start:stop])
            yield RawChunk({name: piece[:, positions[name]] for name in (*coordinates, *others)})

    return TablePart(list(positions), batches, rows, note, headerless=True)


def _arrow_stream_part(stream: Any) -> TablePart:
    import pyarrow as pa

    reader = pa.RecordBatchReader.from_stream(stream)
    check_names(reader.schema.names)

    def batches(coordinates: Sequence[str], others: Sequence[str]) -> Iterator[RawChunk]:
        wanted = [*coordinates, *others]
        yield RawChunk({name: pa.nulls(0, reader.schema.field(name).type) for name in wanted})
        for batch in reader:
            yield RawChunk({name: pa.concat_arrays([batch[name]]) for name in wanted})

    return TablePart(reader.schema.names, batches)
