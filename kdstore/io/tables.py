"""Tables in memory: telling them, taking their columns, and dicts, structured arrays and pandas as parts."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kdstore.common.labels import Labels, aligned, is_pandas, labels_of
from kdstore.common.messages import listing, show
from kdstore.common.units import is_astropy, split_unit
from kdstore.errors import InputError
from kdstore.io.model import MAX_COLUMNS, Cells, RawChunk, TablePart, spans


def is_arrow(value: object) -> bool:
    """Tell whether `value` is best read as an Arrow stream, as the tables of pyarrow, polars and DuckDB are."""
    is_other = isinstance(value, Mapping) or is_pandas(value, "DataFrame", "Series")
    return hasattr(type(value), "__arrow_c_stream__") and not is_other


def _is_structured(value: object) -> bool:
    return getattr(getattr(value, "dtype", None), "names", None) is not None


def is_table(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.names is not None
    if is_pandas(value, "Series"):
        return value.index.inferred_type == "string"  # a row of a DataFrame
    return (
        isinstance(value, Mapping)
        or _is_structured(value)
        or (is_arrow(value) and not hasattr(type(value), "chunks"))
        or is_pandas(value, "DataFrame")
    )


def check_names(names: Sequence[str]) -> None:
    if len(names) > MAX_COLUMNS:
        raise InputError(f"there are {len(names):,} columns, but at most {MAX_COLUMNS:,} are supported")
    if len(set(names)) < len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise InputError(f"more than one column is named {listing(repeated)}; rename them")


def table_part(table: Any, chunk_bytes: int) -> TablePart:
    """Return anything that `is_table`, and not `is_arrow`, as a part."""
    if _is_structured(table):
        return structured_part(table, chunk_bytes)
    given = columns_by_name(table)
    columns, units = without_units(given)
    single = bool(columns) and all(map(is_scalar, columns.values()))
    if single:
        columns = {name: one_row(value) for name, value in columns.items()}
    rows = common_length(columns)

    def batches(coordinates: Sequence[str], others: Sequence[str]) -> Iterator[RawChunk]:
        labels = row_labels(table, coordinates)
        wanted = {name: aligned(columns[name], labels, f"column {show(name)}") for name in (*coordinates, *others)}
        for start, stop in spans(
            rows, 8 * len(coordinates) + row_bytes([wanted[name] for name in others]), chunk_bytes
        ):
            yield RawChunk({name: rows_of(column, start, stop) for name, column in wanted.items()})

    return TablePart(list(columns), batches, rows, single=single, units=units, frames=turned_frames(given, columns))


def row_labels(points: Any, coordinates: Collection[str]) -> Labels | None:
    """Return the labels of a DataFrame or GeoSeries, or of the first coordinate in a dict of Series."""
    if not isinstance(points, Mapping):
        is_geometry = is_pandas(points, "Series") and points.dtype.name == "geometry"
        return points.index if is_geometry or is_pandas(points, "DataFrame") else None
    labels = [labels_of(points[name]) for name in points if str(name) in coordinates]
    return labels[0] if labels and all(own is not None for own in labels) else None


def columns_by_name(table: Any) -> dict[str, Any]:
    """Return what a table in memory has under each name: a column or a scalar."""
    if is_arrow(table):
        pairs = _arrow_columns(table)
    elif is_astropy(table, "Row"):  # whose values have no units
        pairs = list(table.table[table.index : table.index + 1 or None].items())
    elif _is_structured(table):
        pairs = [(name, table[name]) for name in table.dtype.names]
    else:
        pairs = [(str(name), column) for name, column in table.items()]
    check_names([name for name, _ in pairs])
    return {name: _as_arrow(column) if is_arrow(column) else column for name, column in pairs}


def _as_arrow(stream: Any) -> Any:
    """Return a column as pyarrow's. By way of numpy, integers beside a null would be rounded."""
    import pyarrow as pa

    return stream if isinstance(stream, pa.ChunkedArray) else pa.chunked_array(stream)


def _arrow_columns(stream: Any) -> list[tuple[str, Any]]:
    """Return the columns of a table, or a polars Series under its own name."""
    import pyarrow as pa

    rows = _as_arrow(stream)
    if pa.types.is_struct(rows.type):
        return list(zip((field.name for field in rows.type), rows.flatten(), strict=True))
    if not getattr(stream, "name", None):
        raise InputError('a column needs a name; pass it as in {"label": y}')
    return [(stream.name, rows)]


def without_units(columns: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return columns as plain ones of bare numbers, and the unit of each that had one."""
    if any(type(column).__module__.startswith("astropy.") for column in columns.values()):
        from kdstore.io.mixins import plain_columns

        columns = plain_columns(columns)
    pairs = {name: _split_column(column) for name, column in columns.items()}
    return {name: bare for name, (bare, _) in pairs.items()}, {name: unit for name, (_, unit) in pairs.items() if unit}


def turned_frames(given: Mapping[str, Any], plain: Collection[str]) -> dict[str, str]:
    """Return the frame that each `plain` right ascension was in, if it came from a position that wasn't in ICRS."""
    return {
        f"{name}_ra" if f"{name}_ra" in plain and f"{name}_ra" not in given else "ra": frame
        for name, column in given.items()
        if is_astropy(column, "SkyCoord", "BaseCoordinateFrame") and (frame := column.name) != "icrs"
    }


def _split_column(column: Any) -> tuple[Any, str | None]:
    if not (type(column).__name__ == "Dataset" and type(column).__module__.startswith("h5py.")):
        return split_unit(column)
    from kdstore.io.attributes import decoded

    values, units = decoded(column)
    return values, units[0] if units else None


def is_scalar(value: Any) -> bool:
    return isinstance(value, str | bytes) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0


def one_row(scalar: Any) -> Any:
    """Return a scalar as a column, of the same type."""
    return scalar.reshape(1) if hasattr(scalar, "reshape") else [scalar]


def common_length(columns: Mapping[str, Any]) -> int:
    """Return the one length of some columns, having checked that they are columns."""
    lengths = {name: None if is_scalar(column) else len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        first, expected = next(iter(lengths.items()))
        odd, found = next(item for item in lengths.items() if item[1] != expected)
        sizes = ["a scalar" if length is None else f"{length:,} values" for length in (found, expected)]
        raise InputError(
            f"columns must have one length, but {show(odd)} has {sizes[0]} and {show(first)} has {sizes[1]}"
        )
    for column in columns.values():
        if isinstance(column, Mapping) or not hasattr(column, "__getitem__"):
            raise InputError(f"a column must be an array or a list, not a {type(column).__name__}")
    return next(iter(lengths.values()), None) or 0


def row_bytes(columns: Collection[Any]) -> int:
    """Return the least that a row of some columns takes. Text is measured later, a range of rows at a time."""
    if not columns:
        return 0
    from kdstore.io.sizes import item_bytes

    return sum(map(item_bytes, columns))


def rows_of(column: Any, start: int, stop: int) -> Any:
    """Return rows of a column by position. One that has labels must have been aligned."""
    if isinstance(column, Cells):
        return column._replace(strings=column.strings[start:stop])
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


def rows_of_each(columns: dict[str, Any], start: int, stop: int) -> dict[str, Any]:
    return {name: rows_of(column, start, stop) for name, column in columns.items()}
