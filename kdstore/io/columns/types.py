"""The types that a stored column may have, their names, and how other types become them."""

import json
import re
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from kdstore.common.arrow import from_numpy, is_text, null_mask, numpy_dtype, text_lengths, whole
from kdstore.common.messages import show
from kdstore.errors import InputError
from kdstore.io.model import Cells

TEXT = pa.large_string()
_FLOAT_DIGITS = 15  # that always survive float64
_UUID_DASHES = [8, 12, 16, 20]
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
        except TypeError, ValueError, SyntaxError, pa.ArrowException:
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
        strings = whole(column.cast(TEXT))
        may_round = column.type.scale > 0 and column.type.precision > _FLOAT_DIGITS
        return Cells(strings, ".", quoted=may_round and not _survive_float64(strings))
    extension = getattr(column.type, "extension_name", None)
    if extension == "arrow.uuid":
        return _uuid_text(whole(column).storage)
    if extension == "arrow.json" or pa.types.is_time(column.type):
        return (whole(column).storage if extension else whole(column)).cast(TEXT)
    kind = stored_type(column.type)
    if kind is None:
        raise unsupported(name, f"has the type {show(str(column.type))}")
    if pa.types.is_dictionary(column.type) and column.type.value_type == pa.string_view():
        column = column.cast(pa.dictionary(column.type.index_type, TEXT))
    try:
        return whole(column if column.type == kind else column.cast(kind))
    except pa.ArrowInvalid:
        raise unsupported(name, "holds bytes that aren't UTF-8 text") from None


def _survive_float64(decimals: pa.Array) -> bool:
    """Tell whether each decimal is the shortest spelling of some float, so that no two become one."""
    import pyarrow.compute as pc

    long = decimals.filter(from_numpy(text_lengths(pc.ascii_trim(decimals, "-0.")) > _FLOAT_DIGITS))
    return all(Decimal(repr(float(text))) == Decimal(text) for text in map(pa.LargeStringScalar.as_py, long))


def _uuid_text(uuids: pa.Array) -> pa.Array:
    data = memoryview(uuids.buffers()[1] or b"")[16 * uuids.offset : 16 * (uuids.offset + len(uuids))]
    digits = np.frombuffer(data.hex().encode(), np.uint8).reshape(-1, 32)
    text = np.ascontiguousarray(np.insert(digits, _UUID_DASHES, ord("-"), axis=1))
    buffers = [np.packbits(~null_mask(uuids), bitorder="little"), np.arange(len(uuids) + 1) * 36, text.reshape(-1)]
    return pa.Array.from_buffers(TEXT, len(uuids), list(map(pa.py_buffer, buffers)))


def unsupported(name: str, problem: str) -> InputError:
    return InputError(
        f"column {show(name)} {problem}, but a column must be bool, integer, float, datetime or text; "
        "convert it, or leave it out with keep"
    )


class CellsType(pa.ExtensionType):
    """The Arrow type of `Cells`. As a type, it survives slicing and spilling, and can't be mistaken for text."""

    def __init__(self, storage: pa.DataType, facts: tuple[Any, ...]) -> None:
        self.facts = facts  # the fields of `Cells` after its strings
        super().__init__(storage, "kdstore.cells")

    def __arrow_ext_serialize__(self) -> bytes:
        return json.dumps(self.facts).encode()

    @classmethod
    def __arrow_ext_deserialize__(cls, storage: pa.DataType, serialized: bytes) -> CellsType:
        return cls(storage, tuple(json.loads(serialized)))


pa.register_extension_type(CellsType(TEXT, ()))


def pack(columns: dict[str, pa.Array | Cells]) -> pa.Table:
    """Return columns as a table, in which cells have a `CellsType`. `unpack` undoes it."""
    arrays = [
        CellsType(column.strings.type, column[1:]).wrap_array(column.strings) if isinstance(column, Cells) else column
        for column in columns.values()
    ]
    return pa.Table.from_arrays(arrays, names=list(columns))


def unpack(table: pa.Table, name: str) -> pa.Array | Cells:
    column = table[name]
    if isinstance(column.type, CellsType):
        return Cells(whole(column).storage, *column.type.facts)
    return normalise(name, column)
