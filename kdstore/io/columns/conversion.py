"""Putting a chunk's columns into given types, without changing a value."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from kdstore.common.arrow import from_numpy, null_mask, raw_values
from kdstore.common.messages import listing, show
from kdstore.common.names import find
from kdstore.errors import InputError
from kdstore.io.columns.cells import first_failure, parse, require
from kdstore.io.columns.types import TEXT, type_name, unpack
from kdstore.io.model import Cells, RowNamer, row_namer

FORCED = {b"kdstore.forced": b"1"}


def forced_field(name: str, kind: pa.DataType) -> pa.Field:
    """Return a field for `conform` whose type was chosen and not inferred, so that "007" may become 7."""
    return pa.field(name, kind, metadata=FORCED)


def match_columns(
    present: Sequence[str], expected: Sequence[str], owner: str, name_row: RowNamer | None
) -> dict[str, str]:
    """Return the spelling in `present` of each expected name. The two must be the same set."""
    if list(present) == list(expected):
        return {name: name for name in expected}
    spare = [name for name in present if name not in expected]
    matches = {}
    for name in expected:
        if name in present:
            matches[name] = name
        elif (found := find(name, spare)) is not None:
            matches[name] = found
            spare.remove(found)
    problems = []
    if absent := [name for name in expected if name not in matches]:
        problems.append(f"lack the columns {listing(absent)} (add them, empty if need be)")
    if spare:
        problems.append(f"have the unknown columns {listing(spare)} (leave them out with keep)")
    if problems:
        place = f" from {name_row(0)}" if name_row else ""
        raise InputError(f"the points{place} {' and '.join(problems)}; the columns of {owner} are {listing(expected)}")
    return matches


def conform(columns: pa.Table | None, schema: pa.Schema, name_row: RowNamer | None = None) -> pa.Table:
    """Return `columns` in the order and types of `schema`, or refuse what wouldn't survive."""
    present = [] if columns is None else columns.column_names
    has_rows = columns is None or len(columns) > 0
    spellings = match_columns(present, schema.names, "the index", name_row if has_rows else None)
    arrays = [_column(unpack(columns, spellings[field.name]), field, name_row or row_namer()) for field in schema]
    return pa.Table.from_arrays(arrays, schema=pa.schema([(field.name, field.type) for field in schema]))


def _column(column: pa.Array | Cells, field: pa.Field, name_row: RowNamer) -> pa.Array:
    forced = field.metadata == FORCED
    array = column.strings if isinstance(column, Cells) else column

    def convert(values: pa.Array) -> pa.Array:
        if values.null_count == len(values):
            return pa.nulls(len(values), field.type)
        if isinstance(column, Cells):
            return parse(column._replace(strings=values), field.type, forced)
        if forced and values.type == TEXT:
            return parse(Cells(values, "."), field.type, forced)
        return _cast(values, field.type, forced)

    try:
        return convert(array)
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        row = first_failure(array, convert)
    value = array[row : row + 1].cast(TEXT)[0].as_py()
    arrived = show(value) if isinstance(column, Cells) else f"the {type_name(array.type)} value {show(value)}"
    raise InputError(
        f"{name_row(row)} has {arrived} in column {show(field.name)}, which {type_name(field.type)} can't hold "
        "exactly; correct the value, or build with another type for the column (types)"
    )


def _cast(array: pa.Array, kind: pa.DataType, forced: bool) -> pa.Array:
    if array.type == kind:
        return array
    if kind == TEXT:
        require(forced)
        return array.cast(kind)
    require(array.type != TEXT and pa.types.is_timestamp(array.type) == pa.types.is_timestamp(kind))
    if pa.types.is_timestamp(kind):
        require(forced or (array.type.tz is None) == (kind.tz is None))
        return array.cast(kind)

    missing = null_mask(array)
    numbers = raw_values(array)
    if numbers.dtype.kind == "f" and not pa.types.is_floating(kind):
        missing = missing | np.isnan(numbers)  # how numpy says that an integer is missing
    result = from_numpy(numbers, missing).cast(kind, safe=False)
    if not (forced and pa.types.is_floating(kind)):
        # Equality alone misses integers rounded to float64, and the way back alone misses a wrapped sign.
        back = raw_values(result.cast(array.type, safe=False))
        same = (raw_values(result) == numbers) & (back == numbers)
        require((same | missing | (numbers != numbers)).all())
    return result
