"""`values`: the columns that a caller adds to the points, matched with their rows."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from kdstore.common.labels import Labels, aligned, are_positions, is_pandas, labels_of
from kdstore.common.messages import listing, show
from kdstore.errors import InputError
from kdstore.io import tables
from kdstore.io.model import Cells, spans

if TYPE_CHECKING:
    import pyarrow as pa


class Values:
    """Columns with a row for each point, and scalars that are repeated for every point.

    `labels` and `rows` are those of the points, where they are known.
    """

    def __init__(self, values: Any, labels: "Labels | None", rows: int | None) -> None:
        given = {} if values is None else tables.columns_by_name(_as_table(values, labels, rows))
        given, self.units = tables.without_units(given)
        self.names = list(given)
        self._scalars = {name: _once(name, value) for name, value in given.items() if tables.is_scalar(value)}
        columns = {name: column for name, column in given.items() if name not in self._scalars}
        self._rows = tables.common_length(columns) if columns else None
        self._columns = {name: aligned(column, labels, f"values[{show(name)}]") for name, column in columns.items()}
        # Such columns are taken to count the points from 0, so labels that turn up later have to agree.
        self._counting = [name for name in columns if labels is None and labels_of(columns[name]) is not None]
        self.check_count(rows)

    def check_count(self, points: int | None) -> None:
        if None not in (points, self._rows) and points != self._rows:
            raise InputError(
                f"values has {self._rows:,} rows for {listing(list(self._columns))}, "
                f"but there are {points:,} points; give one value for each, or a scalar"
            )

    def check_labels(self, labels: "Labels | None", start: int) -> None:
        """Check the labels of a part of the points, whose first row is row `start` of them all."""
        if self._counting and labels is not None and not are_positions(labels, start):
            raise InputError(
                f"values has pandas labels for {listing(self._counting)}, which differ from those of the chunk at "
                f"row {start:,}; put the columns in the chunks, or pass their .to_numpy() to match them by position"
            )

    @property
    def are_ready(self) -> bool:
        """Whether every column can be stored from the caller's memory, with no copy."""
        arrays = (column.values if is_pandas(column, "Series") else column for column in self._columns.values())
        return not self._scalars and all(
            type(array) is np.ndarray and array.dtype.kind in "biuf" and array.dtype.isnative and array.flags.contiguous
            for array in arrays
        )

    @property
    def are_scalars(self) -> bool:
        return not self._columns

    def spans(self, rows: int, chunk_bytes: int, more_bytes: int = 0) -> Iterator[tuple[int, int]]:
        """Cut some rows into ranges that `between` can afford, even if it reads a column from a file."""
        repeated = sum((once.strings if isinstance(once, Cells) else once).nbytes for once in self._scalars.values())
        return spans(rows, tables.row_bytes(self._columns.values()) + repeated + more_bytes, chunk_bytes)

    def tables(self, start: int, stop: int, more_bytes: int, chunk_bytes: int) -> Iterator[tuple[slice, "pa.Table"]]:
        """Yield a range of rows as one or more tables of bounded size, each with its rows, counted from `start`."""
        from kdstore.io.columns.adapters import to_table
        from kdstore.io.sizes import bounded_spans

        for first, last in self.spans(stop - start, chunk_bytes, more_bytes):
            columns = self.between(start + first, start + last)
            for low, high in bounded_spans(columns.values(), last - first, more_bytes, chunk_bytes):
                yield slice(first + low, first + high), to_table(tables.rows_of_each(columns, low, high))

    def between(self, start: int, stop: int) -> dict[str, Any]:
        """Return a range of the rows of each column."""
        if self._rows is not None and stop > self._rows:
            raise InputError(f"values has {self._rows:,} rows, but there are at least {stop:,} points")
        return {
            name: _repeated(self._scalars[name], stop - start)
            if name in self._scalars
            else tables.rows_of(self._columns[name], start, stop)
            for name in self.names
        }


def _as_table(values: Any, labels: "Labels | None", rows: int | None) -> Any:
    """Return `values` as a table. A Series is one column, unless it is a row of a DataFrame, for one point."""
    if is_pandas(values, "Series"):
        if rows == 1 and tables.is_table(values) and (labels is None or not values.index.equals(labels)):
            return values
        if isinstance(values.name, str):
            return {values.name: values}
    elif tables.is_table(values):
        return values
    raise InputError(f'values must map names to columns, as in {{"label": y}}, not {show(type(values))}')


def _once(name: str, scalar: Any) -> "pa.Array | Cells":
    import pyarrow as pa

    from kdstore.io.columns.adapters import to_arrow

    if scalar is np.ma.masked:
        return pa.nulls(1)
    return to_arrow(name, pa.repeat(scalar, 1) if isinstance(scalar, pa.Scalar) else tables.one_row(scalar))


def _repeated(once: "pa.Array | Cells", rows: int) -> "pa.Array | Cells":
    import pyarrow as pa

    if isinstance(once, Cells):
        return once._replace(strings=pa.repeat(once.strings[0], rows))
    return pa.repeat(once[0], rows)
