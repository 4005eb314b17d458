"""`carry`: reads columns of a search's queries again, once its result asks for them."""

import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kdstore import io
from kdstore.common.labels import is_pandas, labels_of
from kdstore.errors import InputError
from kdstore.io import Chunk, Source
from kdstore.io.inputs import is_path
from kdstore.io.layout import column_named
from kdstore.reading import read_unscreened
from kdstore.view import Handle, View

if TYPE_CHECKING:
    import pyarrow as pa


def columns_of(source: Source, chunk: Chunk, names: Sequence[str] | None, option: str) -> "pa.Table":
    """Return columns or coordinates of a chunk, or all of them. Those of a text file are still untyped cells."""
    import pyarrow as pa

    from kdstore.common.arrow import from_numpy

    axes = dict(zip(source.layout.names or (), chunk.points.T, strict=False))
    table = pa.Table.from_arrays([pa.nulls(len(chunk.points))], names=[""]).select([])
    available = [*axes, *([] if chunk.columns is None else chunk.columns.column_names)]
    for name in available if names is None else dict.fromkeys(column_named(own, available, option) for own in names):
        if name in axes:
            table = table.append_column(name, from_numpy(axes[name]))
        elif chunk.columns is not None:
            table = table.append_column(chunk.columns.field(name), chunk.columns[name])
    return table


class QueryTable:
    """The input of a search, which all the pieces of its result share."""

    def __init__(self, view: View, points: Any, coords: Any, source: Source) -> None:
        self._view, self._coords, self.labels = view, coords, source.labels
        is_bare = isinstance(points, np.ndarray) and not points.dtype.names
        is_spent = (
            isinstance(points, Iterator | Source)
            or hasattr(points, "read_next_batch")
            or (is_path(points) and points == "-")
        )
        self._points = None if is_bare or is_spent else _as_it_is(points)
        self._states = _states(self._points)
        self._last: tuple[Sequence[str] | None, pa.Table] | None = None

    def read(self, names: Sequence[str] | None) -> "pa.Table":
        """Return some columns of every query, or all of them."""
        import pyarrow as pa

        if (last := self._last) and last[0] == names:
            return last[1]
        if self._points is None:
            raise InputError(
                "carry names columns of the queries, but those were an array, or can be read only once; "
                "give carry a table with a row for each query"
            )
        if _states(self._points) != self._states:
            raise InputError(
                "the queries have changed since the search, so their columns can't be carried; search again"
            )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the search has given them
            source = read_unscreened(
                self._view, self._points, self._coords, skip_invalid=True, keep=names, keep_option="carry", notify=None
            )
        parts, survey = [(columns_of(source, chunk, names, "carry"), chunk.name_row) for chunk in source], io.Survey()
        for table, name_row in parts:
            survey.see(table, name_row)
        schema = survey.schema()
        table = pa.concat_tables([io.conform(table, schema, name_row) for table, name_row in parts])
        self._last = names, table
        return table


class PlainQueries(QueryTable):
    """A plain table in memory that a probe has answered. Every such call makes one, so it does the least it can."""

    _coords, _last = None, None
    _states: list[object] = []  # noqa: RUF012

    def __init__(self, view: View, table: Any) -> None:
        self._view = view
        if type(table) is dict:
            self._points, self.labels = table.copy(), None
        else:
            self._points, self.labels = _as_it_is(table), labels_of(table)


def _as_it_is(points: Any) -> Any:
    """Return the input in a form that later sorting, or setting of columns, leaves alone."""
    if is_pandas(points, "DataFrame"):
        # From version 3, pandas copies shared values only once they are written to. Before, `*=` wrote through.
        return points.copy(deep=sys.modules["pandas"].__version__.startswith("2."))
    if isinstance(points, list | tuple) and points and (is_path(points[0]) or hasattr(points[0], "keys")):
        return list(map(_as_it_is, points))
    return dict(points) if type(points) is dict else points


def _states(points: Any) -> list[object]:
    """Return what would tell that the files or the index behind some input have changed."""
    if isinstance(points, Handle):
        return [points._current and points._current.state.revision]
    if isinstance(points, list) and points and is_path(points[0]):
        return list(map(_states, points))
    if is_path(points) and os.path.exists(points):
        facts = os.stat(points)
        return [facts.st_ino, facts.st_size, facts.st_mtime_ns]
    return []
