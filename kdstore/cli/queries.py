"""The queries of a command, from --point or --from: read a chunk at a time, and joined to their answers."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kdstore import Index, InputError, Progress, io
from kdstore.cli import output
from kdstore.cli.arguments import EVERY, Point, only_with, stated_options, take_text_options
from kdstore.cli.console import note
from kdstore.common.messages import counted, listing
from kdstore.common.names import find
from kdstore.common.pieces import PIECE_BYTES, cuts
from kdstore.io import Chunk, Source
from kdstore.io.layout import AXES, column_named
from kdstore.io.model import Cells, RowError
from kdstore.reading import read_queries

if TYPE_CHECKING:
    import pyarrow as pa

CHUNK_BYTES = 16 << 20


class QueryFile(NamedTuple):
    """The options that describe --from."""

    file: str | None
    coords: str | None
    text: io.TextOptions
    carry: list[str] | None
    types: dict[str, str] | None
    crs: str | None
    skip_invalid: bool

    @classmethod
    def take(cls, options: dict[str, Any]) -> QueryFile:
        """Remove these options from a command's keyword arguments."""
        text = take_text_options(options)
        self = cls(text=text, **{name: options.pop(name) for name in cls._fields if name != "text"})
        stated = {
            "--coords": self.coords,
            "--carry": self.carry,
            "--crs": self.crs,
            "--skip-invalid": self.skip_invalid,
        }
        only_with("--from", self.file, stated | stated_options(text))
        only_with("--carry", self.carry, {"--types": self.types})
        return self


def typed_points(index: Index, points: Sequence[Point], option: str = "--point") -> Source:
    """Return points from the command line as queries for `index`."""
    layout, rows = index.layout, [np.empty((0, index.dim))]
    for point in points:
        if layout.space != "flat" and not isinstance(point, dict):
            example = ",".join(f"{axis}=..." for axis in AXES[layout.space])
            raise InputError(f"in the {layout.space} space a point is named, as in {option} {example}")
        if len(point) != index.dim:
            raise InputError(f"{option} has {counted(len(point), 'coordinate')}, but the index has {index.dim}")
        try:
            rows += [chunk.points for chunk in io.read(point, like=layout)]
        except RowError as error:
            raise InputError(f"{option}: {error}") from None
        except InputError:  # whose advice is for files
            axes = listing(index.info()["coords"])
            raise InputError(f"{option} has {listing(list(map(str, point)))}, but the index has {axes}") from None
    return Source.of(layout, Chunk(np.concatenate(rows), None, lambda _: option))


class Queries:
    """`extra` names a column of the file to read beside those that are carried."""

    def __init__(self, index: Index, points: Sequence[Point], origin: QueryFile, extra: str | None = None) -> None:
        self._index, self._layout, self._origin, self.done = index, index.layout, origin, 0
        self._schema: pa.Schema | None = None
        if origin.file is None:
            self._source = typed_points(index, points)
        else:
            keep = None if origin.carry == EVERY else [*(origin.carry or ()), *([extra] if extra else ())]
            self._source = self._read(keep, note, screens=True)

    def _read(self, keep: Sequence[str] | None, notify: Callable[[str], None] | None, screens: bool) -> Source:
        origin = self._origin
        return read_queries(
            self._index._view,
            origin.file,
            origin.coords,
            origin.skip_invalid,
            screens,
            keep=keep,
            crs=origin.crs,
            text=origin.text,
            chunk_bytes=CHUNK_BYTES,
            notify=notify,
            keep_option="--carry" if origin.carry else "--column",
        )

    def source(self, chunk: Chunk) -> Source:
        """Return a chunk in a form that `Index` takes."""
        return Source.of(self._layout, chunk)

    def own_columns(self, chunk: Chunk, names: Sequence[str]) -> pa.Table:
        """Return columns or coordinates of the file. Those of a text file are still untyped cells."""
        from kdstore.common.arrow import from_numpy

        axes = dict(zip(self._source.layout.names or (), chunk.points.T, strict=False))
        table = output.table_of({"": np.zeros(len(chunk.points), bool)}).select([])
        stored = [] if chunk.columns is None else chunk.columns.column_names
        available = [*axes, *stored]
        for name in (
            available if names == EVERY else dict.fromkeys(column_named(n, available, "--carry") for n in names)
        ):
            if name in axes:
                table = table.append_column(name, from_numpy(axes[name]))
            elif chunk.columns is not None:
                table = table.append_column(chunk.columns.field(name), chunk.columns[name])
        return table

    def _carried(self, chunk: Chunk) -> pa.Table | None:
        if not self._origin.carry:
            return None
        columns = self.own_columns(chunk, self._origin.carry)
        if self._schema is None:
            self._schema = self._settle_types(columns)
        return io.conform(columns, self._schema, chunk.name_row)

    def _settle_types(self, first: pa.Table) -> pa.Schema:
        """Type cells by a pass over the whole file. A pipe can be read only once, so its cells stay text."""
        from kdstore.io.columns.types import unpack

        names, types = first.column_names, dict(self._origin.types or {})
        given = {find(name, names) for name in types}
        untyped = [name for name in names if name not in given and isinstance(unpack(first, name), Cells)]
        tables: Iterable[pa.Table] = [first]
        if untyped and self._origin.file != "-" and os.path.isfile(self._origin.file or ""):
            tables = (self.own_columns(chunk, names) for chunk in self._read(names, None, screens=False))
        else:
            types |= dict.fromkeys(untyped, "text")
        survey = io.Survey(types)
        for table in tables:
            survey.see(table)
        return survey.schema()

    def answered(self, answer: Callable[[Chunk], Iterable[pa.Table]]) -> Iterator[pa.Table]:
        """Yield each chunk's answers, with `query` counted from the start of the file and the carried columns."""
        from kdstore.common.arrow import from_numpy

        for chunk in self._source:
            tables = answer(chunk)
            if (carried := self._carried(chunk)) is not None:
                tables = _carrying(tables, carried)
            for table in tables:
                if self.done:
                    table = table.set_column(0, "query", from_numpy(output.numbers_in(table, "query") + self.done))
                yield table
            self.done += len(chunk.points)

    def write(self, answer: Callable[[Chunk], Iterable[pa.Table]], target: str | None) -> None:
        progress = None if self._origin.file is None else self.progress
        units = output.added_units(self._index, query=(self._source.layout, self._source.meaning))
        output.write(self.answered(answer), target, [self._index], progress, units)

    def progress(self, _: int = 0) -> Progress:
        return Progress("searching", self.done, self._source.rows)


def _carrying(tables: Iterable[pa.Table], carried: pa.Table) -> Iterator[pa.Table]:
    """Add each row's query's columns. They are repeated for every hit, so that can call for smaller tables."""
    from kdstore.common.arrow import from_numpy, row_bytes

    sizes = row_bytes(carried)
    for table in tables:
        queries = output.numbers_in(table, "query")
        for rows in cuts(sizes[queries], PIECE_BYTES) if len(table) else [slice(0, 0)]:
            yield output.extended(table[rows], carried.take(from_numpy(queries[rows])), "query_")
