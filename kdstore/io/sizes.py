"""Where to cut columns so that each piece is bounded in bytes, told before they are converted or copied."""

import operator
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from kdstore.common.arrow import null_mask, raw_bytes, raw_values
from kdstore.common.labels import is_pandas
from kdstore.common.pieces import cuts
from kdstore.io.model import Cells, spans

SLACK = 1.25  # readers aim at the chunk size, and what is only a little over isn't worth a second piece
_REFERENCE_BYTES = 8  # an offset or a pointer
_WITH_OFFSETS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_WITH_VIEWS = (pa.string_view(), pa.binary_view())


def item_bytes(column: Any) -> int:
    """Return the bytes that each row of a column takes, apart from text of varying length."""
    if isinstance(column, pa.Array | pa.ChunkedArray) and pa.types.is_primitive(column.type):
        return max(column.type.bit_width // 8, 1)
    return getattr(getattr(column, "dtype", None), "itemsize", _REFERENCE_BYTES)


def bounded_spans(columns: Collection[Any], rows: int, more_bytes: int, chunk_bytes: int) -> Iterator[tuple[int, int]]:
    """Cut rows, each of which takes `more_bytes` beside its columns, into at least one (start, stop) range."""
    row_bytes: Any = more_bytes + sum(map(item_bytes, columns))
    for column in columns:
        if rows and (lengths := _text_lengths(column)) is not None:
            row_bytes = row_bytes + lengths
    if np.broadcast_to(row_bytes, rows).sum() <= SLACK * chunk_bytes:
        yield 0, rows
    elif np.ndim(row_bytes) == 0:
        yield from spans(rows, row_bytes, chunk_bytes)
    else:
        yield from ((rows.start, rows.stop) for rows in cuts(row_bytes, chunk_bytes))


def _text_lengths(column: Any) -> np.ndarray | None:
    """Return the length of each row's text, or None if the column's rows are all of one size.

    Arrow's text is measured in bytes, and Python's in characters.
    """
    if isinstance(column, Cells):
        column = column.strings
    if is_pandas(column, "Series", "Index"):
        column = column.array
    if is_pandas(column, "Categorical"):
        return _looked_up(_text_lengths(column.categories), column.codes)
    dtype = getattr(column, "dtype", None)
    if getattr(dtype, "storage", None) == "pyarrow":  # pandas, over an Arrow array
        column = pa.array(column)
    if isinstance(column, pa.ChunkedArray):
        parts = [part for part in map(_arrow_lengths, column.chunks) if part is not None]
        return np.concatenate(parts) if parts else None
    if isinstance(column, pa.Array):
        return _arrow_lengths(column)
    if getattr(dtype, "kind", None) in ("O", "T"):
        column = np.asarray(column)
    elif not isinstance(column, list | tuple):
        return None
    return np.fromiter(map(operator.length_hint, column), np.int64, len(column))


def _arrow_lengths(array: pa.Array) -> np.ndarray | None:
    if pa.types.is_dictionary(array.type):
        codes = np.where(null_mask(array.indices), -1, raw_values(array.indices).astype(np.int64))
        return _looked_up(_arrow_lengths(array.dictionary), codes)
    if array.type in _WITH_OFFSETS:
        return np.diff(raw_bytes(array)[0]).astype(np.int64, copy=False)
    if array.type in _WITH_VIEWS:  # a view is four int32, of which the first is the length
        lengths = np.frombuffer(array.buffers()[1] or b"", np.int32)[::4][array.offset : array.offset + len(array)]
        return np.where(null_mask(array), 0, lengths).astype(np.int64)
    return None


def _looked_up(lengths: np.ndarray | None, codes: np.ndarray) -> np.ndarray | None:
    """Return the lengths that codes stand for. The code -1 is a missing value."""
    return None if lengths is None else np.append(lengths, 0)[codes]
