"""One column of a batch, in whatever form it came, as Arrow or as coordinates."""

from typing import Any

import numpy as np
import pyarrow as pa

from kdstore.common.arrow import from_numpy, is_text, null_mask, raw_values
from kdstore.common.messages import show
from kdstore.errors import InputError
from kdstore.io.arrays import inexact, to_float64
from kdstore.io.columns.types import normalise, pack, unsupported
from kdstore.io.model import AngleAxis, Cells, RowNamer


def to_arrow(name: str, column: Any, own: bool = False) -> pa.Array | Cells:
    """Return a column in a stored type. With `own`, it shares no memory with the caller's."""
    if isinstance(column, Cells):
        return column
    try:
        array = _any_arrow(name, column)
    except InputError, MemoryError:
        raise
    except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
        raise unsupported(name, f"has mixed or unusual values ({show(str(error.args[0]))})") from error
    result = normalise(name, array)
    return pa.concat_arrays([result]) if own and not isinstance(result, Cells) else result


def to_table(columns: dict[str, Any], own: bool = False) -> pa.Table:
    return pack({name: to_arrow(name, column, own) for name, column in columns.items()})


def _any_arrow(name: str, column: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if isinstance(column, list | tuple | range):
        try:
            return pa.array(column, from_pandas=True)
        except OverflowError:
            return pa.array(column, pa.uint64(), from_pandas=True)
    if type(column).__module__.startswith("pandas"):
        return pa.array(column, from_pandas=True)
    array = np.asanyarray(column)
    if array.ndim != 1:
        raise unsupported(name, f"has the shape {array.shape[1:]} in each row")
    if array.dtype.kind in "cmV":
        raise unsupported(name, f"has the type {array.dtype}")
    if array.dtype.kind == "f" and array.itemsize > 8:
        if inexact(array, array.astype(np.float64)) is not None:
            raise unsupported(name, "holds numbers that float64 would round")
        array = array.astype(np.float64)
    return from_numpy(array)


def to_coordinates(
    name: str, column: Any, name_row: RowNamer, skip_invalid: bool = False, angle: AngleAxis | None = None
) -> np.ndarray:
    """Return an Arrow, pandas or text column as float64, exactly. A missing value is NaN."""
    array = to_arrow(name, column)
    if not isinstance(array, Cells) and is_text(array.type):
        array = Cells(array, ".")
    if isinstance(array, Cells):
        from kdstore.io.columns.cells import parse_coordinates

        array = parse_coordinates(name, array, name_row, skip_invalid, angle)
    if array.null_count == len(array):
        return np.full(len(array), np.nan)
    numbers = raw_values(array)
    return to_float64(np.ma.MaskedArray(numbers, null_mask(array)) if array.null_count else numbers, name_row)
