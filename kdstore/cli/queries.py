"""The queries of a command, from --point or --from: read a chunk at a time, and joined to their answers."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kdstore import Index, InputError, Progress, io
from kdstore.carry import extended
from kdstore.cli import output
from kdstore.cli.arguments import EVERY, Point, only_with, stated_options, take_text_options
from kdstore.cli.console import note
from kdstore.common.messages import counted, listing
from kdstore.common.names import find
from kdstore.common.pieces import PIECE_BYTES, cuts
from kdstore.filter.projection import along, measured_axes
from kdstore.io import Chunk, Source
from kdstore.io.layout import AXES
from kdstore.io.model import Cells, RowError
from kdstore.query.asking import name_in_distance, names_in_filter
from kdstore.query.carrying import columns_of
from kdstore.reading import read_queries, read_unscreened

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


def typed_points(
    index: Index, points: Sequence[Point], option: str = "--point", axes: list[str] | None = None
) -> Source:
    """Return points from the command line as queries for `index`. With `axes`, they have those or all."""
    view = along(index._view, axes)
    layout = view.space.layout
    rows = [np.empty((0, layout.dim))]
    for point in points:
        if layout.space != "flat" and not isinstance(point, dict):
            example = ",".join(f"{axis}=..." for axis in AXES[layout.space])
            raise InputError(f"in the {layout.space} space a point is named, as in {option} {example}")
        if len(point) not in (index.dim, layout.dim):
            needed = f"--axes has {layout.dim}" if axes else f"the index has {index.dim}"
            raise InputError(f"{option} has {counted(len(point), 'coordinate')}, but {needed}")
        if isinstance(point, list) and len(point) != layout.dim:
            point = [point[axis] for axis in measured_axes(view)]
        try:
            rows += [chunk.points for chunk in io.read(point, like=layout)]
        except RowError as error:
            raise InputError(f"{option}: {error}") from None
        except InputError:  # whose advice is for files
            names = listing(index.info()["coords"])
            raise InputError(f"{option} has {listing(list(map(str, point)))}, but the index has {names}") from None
    return Source.of(layout, Chunk(np.concatenate(rows), None, lambda _: option))


class Queries:
    """`options` are the search's, which may name columns of the file. `extra` names one more to read."""

    def __init__(
        self,
        index: Index,
        points: Sequence[Point],
        origin: QueryFile,
        options: Mapping[str, Any],
        extra: str | None = None,
    ) -> None:
        self._index, self._view, self._origin, self.done = index, along(index._view, options.get("axes")), origin, 0
        distance = options.get("radius") or options.get("max_distance")
        asked = [*names_in_filter(options.get("where")), *name_in_distance(distance)]
        needs = {"--carry": origin.carry, "--column": extra, "an @": asked}
        self._keep_option = " or ".join(option for option, names in needs.items() if names)
        self._schema: pa.Schema | None = None
        if origin.file is None:
            self._source = typed_points(index, points, axes=options.get("axes"))
        else:
            keep = None if origin.carry == EVERY else [*(origin.carry or ()), *([extra] if extra else ()), *asked]
            self._source = self._read(read_queries, keep, note)

    def _read(
        self, read: Callable[..., Source], keep: Sequence[str] | None, notify: Callable[[str], None] | None
    ) -> Source:
        origin = self._origin
        return read(
            self._view,
            origin.file,
            origin.coords,
            origin.skip_invalid,
            keep=keep,
            crs=origin.crs,
            text=origin.text,
            chunk_bytes=CHUNK_BYTES,
            notify=notify,
            keep_option=self._keep_option,
        )

    def source(self, *chunks: Chunk) -> Source:
        """Return some chunks in a form that `Index` takes."""
        rows = sum(len(chunk.points) for chunk in chunks)
        return Source(self._source.layout, chunks, rows, meaning=lambda: self._source.meaning)

    def all_at_once(self) -> Source:
        """Return every query, and keep them for `answered`."""
        chunks = list(self._source)
        self._source = self._source.mapped(lambda _: iter(chunks))
        return self.source(*chunks)

    def own_columns(self, chunk: Chunk, names: Sequence[str]) -> pa.Table:
        """Return columns or coordinates of the file. Those of a text file are still untyped cells."""
        return columns_of(self._source, chunk, None if names == EVERY else names, "--carry")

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
            tables = (self.own_columns(chunk, names) for chunk in self._read(read_unscreened, names, None))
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
        output.write(self.answered(answer), target, [self._index], progress, self.units())

    def units(self) -> dict[str, str | None]:
        return output.added_units(self._index, query=(self._source.layout, self._source.meaning))

    def progress(self, _: int = 0) -> Progress:
        return Progress("searching", self.done, self._source.rows)


def _carrying(tables: Iterable[pa.Table], carried: pa.Table) -> Iterator[pa.Table]:
    """Add each row's query's columns. They are repeated for every hit, so that can call for smaller tables."""
    from kdstore.common.arrow import from_numpy, row_bytes

    sizes = row_bytes(carried)
    for table in tables:
        queries = output.numbers_in(table, "query")
        for rows in cuts(sizes[queries], PIECE_BYTES) if len(table) else [slice(0, 0)]:
            yield extended(table[rows], carried.take(from_numpy(queries[rows])), "query_")
