"""The types that a stored column may have, their names, and how other types become them."""

import re
from typing import Any

import numpy as np
import pyarrow as pa

from kdstore.common.arrow import is_text, numpy_dtype, whole
from kdstore.common.messages import show
from kdstore.errors import InputError
from kdstore.io.model import Cells

TEXT = pa.large_string()
_DECIMAL_MARK = b"kdstore.cells"  # field metadata: the column is untyped cells with this decimal mark
_NUMBERS = ["bool", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))]
_NAMED = {
    **{name: pa.type_for_alias(name) for name in _NUMBERS},
    "text": TEXT,
    "str": TEXT,
    "int": pa.int64(),
    "float": pa.float64(),
    "datetime": pa.timestamp("us"),
}


def type_name(kind: pa.DataType) -> str:
    """Return the short, stable name of a stored type. `parse_type` reads it back."""
    if pa.types.is_timestamp(kind):
        return f"datetime[{kind.unit}, {kind.tz}]" if kind.tz else f"datetime[{kind.unit}]"
    return "text" if is_text(kind) else numpy_dtype(kind).name


def parse_type(name: Any) -> pa.DataType:
    """Return the stored type for a name from `type_name`, "int", "float", "datetime" or a numpy dtype."""
    if isinstance(name, pa.DataType):
        if (kind := stored_type(name)) is not None and kind != pa.null():
            return kind
    elif isinstance(name, str) and name in _NAMED:
        return _NAMED[name]
    elif isinstance(name, str) and (match := re.fullmatch(r"datetime\[(s|ms|us|ns)(?:, (.+))?\]", name)):
        return pa.timestamp(match[1], match[2])
    elif name is not None:
        try:
            dtype = np.dtype(name)
            return TEXT if dtype.kind in "USTO" else parse_type(pa.from_numpy_dtype(dtype))
        except (TypeError, ValueError, SyntaxError, pa.ArrowException):
            pass
    raise InputError(f"{show(name)} isn't a column type; use text, int, float, bool, datetime or a numpy dtype")


def stored_type(kind: pa.DataType) -> pa.DataType | None:
    """Return the stored type that holds every value of `kind`, if there is one. Null stays null."""
    types = pa.types
    if types.is_dictionary(kind):
        return stored_type(kind.value_type)
    if types.is_float16(kind):
        return pa.float32()
    if types.is_date(kind):
        return pa.timestamp("s")
    if types.is_primitive(kind) and not types.is_temporal(kind):
        return kind
    if types.is_timestamp(kind) or types.is_null(kind):
        return kind
    if is_text(kind) or kind in (pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view()):
        return TEXT
    return TEXT if types.is_fixed_size_binary(kind) else None


def normalise(name: str, column: pa.Array | pa.ChunkedArray) -> pa.Array | Cells:
    """Return a typed column in a stored type. Decimals become cells, to be typed by their values."""
    if pa.types.is_decimal(column.type):
        return Cells(whole(column.cast(TEXT)), ".")
    kind = stored_type(column.type)
    if kind is None:
        raise unsupported(name, f"has the type {show(str(column.type))}")
    if pa.types.is_dictionary(column.type) and column.type.value_type == pa.string_view():
        column = column.cast(pa.dictionary(column.type.index_type, TEXT))
    try:
        return whole(column if column.type == kind else column.cast(kind))
    except pa.ArrowInvalid:
        raise unsupported(name, "holds bytes that aren't UTF-8 text") from None


def unsupported(name: str, problem: str) -> InputError:
    return InputError(
        f"column {show(name)} {problem}, but a column must be bool, integer, float, datetime or text; "
        "convert it, or leave it out with keep"
    )


def pack(columns: dict[str, pa.Array | Cells]) -> pa.Table:
    """Return columns as a table, in which cells are marked as such. `unpack` undoes it."""
    fields, arrays = [], []
    for name, column in columns.items():
        array = column.strings if isinstance(column, Cells) else column
        metadata = {_DECIMAL_MARK: column.mark} if isinstance(column, Cells) else None
        fields.append(pa.field(name, array.type, metadata=metadata))
        arrays.append(array)
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields))


def unpack(table: pa.Table, name: str) -> pa.Array | Cells:
    mark = (table.field(name).metadata or {}).get(_DECIMAL_MARK)
    return Cells(whole(table[name]), mark.decode()) if mark else normalise(name, table[name])
