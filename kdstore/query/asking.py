"""What each query brings beside its place: the columns that `@name` means, and a distance of its own."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kdstore.common.labels import aligned, is_pandas
from kdstore.common.messages import listing, show
from kdstore.common.names import find
from kdstore.errors import ArgumentError, InputError, UnknownKeyError
from kdstore.filter.projection import ignored_axes, measured_axes
from kdstore.io import Chunk, Source
from kdstore.io.arrays import as_array
from kdstore.io.inputs import is_many
from kdstore.io.model import Cells
from kdstore.reading import read_queries, read_unscreened
from kdstore.view import View

if TYPE_CHECKING:
    from kdstore.filter.conditions import Conditions, JoinFilter, QueryColumn

NO_REACH = -1.0  # the distance of a query that is to find nothing


def names_in_filter(where: Any) -> list[str]:
    """Return the columns of the queries that a filter names."""
    if not isinstance(where, str) or "@" not in where:
        return []
    from kdstore.filter.tokens import own_names

    return own_names(where)


def name_in_distance(distance: Any) -> list[str]:
    """Return the column of the queries that a distance names, if it does."""
    if not isinstance(distance, str) or not (text := distance.strip()).startswith("@"):
        return []
    return names_in_filter(text)[:1] if text.startswith("@`") else [text[1:]]


def join_filter(view: View, where: Any) -> "JoinFilter | None":
    if not names_in_filter(where):
        return None
    from kdstore.filter.conditions import JoinFilter

    return JoinFilter(view, where)


def open_queries(
    view: View, points: Any, coords: Any, skip_invalid: Any, names: Sequence[str] = (), are_corners: bool = False
) -> Source:
    """Open queries with the columns `names`. With `axes`, a bare array may have those or all."""
    if names or ignored_axes(view):
        is_bare = isinstance(points, np.ndarray) and not points.dtype.names
        if is_bare or (isinstance(points, list | tuple) and not is_many(points)):
            for name in names:
                _found_among(name, _axis_names(view))
            names = ()
            if ignored_axes(view) and (array := as_array(points)).shape[-1:] == (view.space.dim,):
                points = array[..., measured_axes(view)]
    columns = {"keep": names, "keep_option": "an @"} if names else {}
    if are_corners:  # those are screened a box at a time
        return read_unscreened(view, points, coords, skip_invalid, are_corners=True, **columns)
    return read_queries(view, points, coords, skip_invalid, **columns)


def _axis_names(view: View) -> list[str]:
    return [view.space.axes[axis] for axis in measured_axes(view)]


def _found_among(name: str, names: list[str]) -> str:
    if (found := find(name, names)) is None:
        raise UnknownKeyError(f"an @ names {show(name)}, but the queries have only {listing(names)}; give a table")
    return found


def query_column(view: View, source: Source, chunk: Chunk, name: str) -> "QueryColumn":
    """Return a column or a coordinate of a chunk of queries."""
    from kdstore.common.arrow import from_numpy
    from kdstore.filter.conditions import QueryColumn
    from kdstore.io.columns.types import unpack

    axes = source.layout.names or _axis_names(view)
    names = [*axes, *([] if chunk.columns is None else chunk.columns.column_names)]
    found = _found_among(name, names)
    unit = source.meaning.named_units(source.layout.space, axes).get(found)
    values = from_numpy(chunk.points[:, axes.index(found)]) if found in axes else unpack(chunk.columns, found)
    return QueryColumn(values, unit)


def conditions_of(join: "JoinFilter | None", source: Source, chunk: Chunk) -> "Conditions | None":
    if join is None:
        return None
    return join.on(lambda name: query_column(join.view, source, chunk, name), chunk.name_row)


class Reach:
    """A distance that is the `argument` of a call: one for all queries, an entry for each, or "@name"."""

    def __init__(self, view: View, argument: str, given: Any) -> None:
        self._view, self._argument, self._given = view, argument, given
        self.names = name_in_distance(given)
        self._entries, self._done = np.empty(0), 0

    @property
    def varies(self) -> bool:
        given = self._given
        return (
            bool(self.names)
            or isinstance(given, list | tuple | range)
            or bool(getattr(given, "shape", hasattr(given, "to_pylist")))
        )

    def refuse_unseen_labels(self, points: Any) -> None:
        if isinstance(points, Iterator) and is_pandas(self._given, "Series"):
            raise InputError(
                f"{self._argument} has pandas labels, but those of an iterator's queries can't be seen beforehand; "
                f"pass the queries as a list, or {self._argument}.to_numpy() if its rows are in their order"
            )

    def start(self, labels: Any, rows: int | None) -> None:
        """Check what can be checked before the queries are read."""
        if not self.names:
            self._entries = self._checked(aligned(self._given, labels, self._argument, "the queries"))
            self._check_count(rows)

    def _checked(self, distances: Any) -> np.ndarray:
        try:
            return self._view.space.radii(distances)
        except InputError as error:
            if self._argument == "radius":
                raise
            raise InputError(str(error).replace("radius", self._argument, 1)) from None

    def _check_count(self, queries: int | None) -> None:
        if self._entries.ndim and queries not in (None, len(self._entries)):
            noun = "radii" if self._argument == "radius" else f"entries in {self._argument}"
            raise InputError(
                f"there are {len(self._entries):,} {noun}; give one, or one for each of the {queries:,} queries"
            )

    def next(self, source: Source, chunks: Sequence[Chunk], is_all: bool = False) -> np.ndarray:
        """Return the distances of the next queries: a single one if they share it."""
        if self.names:
            columns = ((query_column(self._view, source, chunk, self.names[0]), chunk) for chunk in chunks)
            return np.concatenate([self.of_column(*pair) for pair in columns])
        if not self._entries.ndim:
            return self._entries[None]
        start, self._done = self._done, self._done + sum(len(chunk.points) for chunk in chunks)
        if is_all or self._done > len(self._entries):
            self._check_count(self._done)
        return self._entries[start : self._done]

    def finish(self) -> None:
        if not self.names:
            self._check_count(self._done)

    def of_column(self, column: "QueryColumn", chunk: Chunk) -> np.ndarray:
        """Return a column as distances in the index's unit. A skipped query needs none."""
        import pyarrow as pa

        from kdstore.common.arrow import null_mask, raw_values
        from kdstore.io.columns.cells import parse

        (values, unit), space, name = column, self._view.space, f"{self._argument} {self._given}"
        if isinstance(values, Cells):
            try:
                values = parse(values, pa.float64(), True)
            except pa.ArrowInvalid:
                values = values.strings
        is_needed = np.ones(len(values), bool) if chunk.invalid is None else ~chunk.invalid
        distances = np.full(len(values), np.nan)
        if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
            if (size := space.size_of(unit) if unit else 1.0) is None:
                raise ArgumentError(name, f"is in {show(unit)}, which the index's distances can't be converted to")
            distances = np.where(null_mask(values), np.nan, raw_values(values).astype(float) * size + 0.0)
        for row in np.flatnonzero(is_needed & ~(distances >= 0)).tolist():  # text such as "25km", or a mistake
            distances[row] = space.distance(f"the {name} of {chunk.name_row(row)}", values[row].as_py())
        return np.where(is_needed, distances, NO_REACH)
