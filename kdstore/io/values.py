"""`values`: the columns that a caller adds to the points, matched with their rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kdstore.common.labels import Labels, aligned, are_positions, is_pandas, labels_of
from kdstore.common.messages import listing, show
from kdstore.errors import InputError
from kdstore.io import tables
from kdstore.io.model import spans


class Values:
    """Columns with a row for each point, and scalars that are repeated for every point.

    `labels` and `rows` are those of the points, where they are known.
    """

    def __init__(self, values: Any, labels: "Labels | None", rows: int | None) -> None:
        given = {} if values is None else tables.columns_by_name(_as_table(values, labels, rows))
        self.names = list(given)
        self._scalars = {name: value for name, value in given.items() if tables.is_scalar(value)}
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
                f"but there are {points:,} points; give one value for each point"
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

    def spans(self, rows: int, chunk_bytes: int) -> Iterator[tuple[int, int]]:
        """Cut some rows into ranges that `between` can afford, even if it reads a column from a file."""
        return spans(
            rows, tables.row_bytes([*self._columns.values(), *map(tables.one_row, self._scalars.values())]), chunk_bytes
        )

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


def _repeated(scalar: Any, rows: int) -> Any:
    once = tables.one_row(scalar)
    if isinstance(once, list) and rows:
        return once * rows
    return np.asanyarray(once).repeat(rows)  # which has a type even with no rows
