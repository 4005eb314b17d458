"""Whom an answer about neighbourhoods is for, and where it goes: queries or stored points, to a table or the index."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

import kdstore
from kdstore import io
from kdstore.cli import arguments
from kdstore.cli.arguments import EVERY
from kdstore.cli.console import progress_bars, report
from kdstore.cli.opening import searched
from kdstore.cli.output import chosen_columns, stored_table, table_of, write
from kdstore.cli.queries import Queries, QueryFile
from kdstore.common.messages import counted
from kdstore.common.names import unclashed
from kdstore.filter.projection import along, measured_axes
from kdstore.io.inputs import refuse_overwriting

if TYPE_CHECKING:
    import pyarrow as pa

Columns = dict[str, np.ndarray]


def searched_alone(path: str, options: dict[str, Any]) -> kdstore.Index:
    """Open the INDEX of a command that has no --from, and take out the options that describe a file of points."""
    options.update(file=None, carry=None)
    index = searched(path, options)
    _refuse_file_options(options)
    return index


def _refuse_file_options(options: dict[str, Any]) -> None:
    stated = arguments.stated_options(arguments.take_text_options(options))
    stated |= {f"--{name.replace('_', '-')}": options.pop(name) for name in ("coords", "crs", "skip_invalid", "types")}
    arguments.only_with("a file of points", False, stated)
    arguments.only_with("--from", options.pop("file", None), {"--carry": options.pop("carry", None)})


@contextmanager
def advising(way_out: str) -> Iterator[None]:
    """Say what to do about an answer that doesn't fit in memory."""
    try:
        yield
    except kdstore.ResultTooLargeError as error:
        raise kdstore.InputError(f"{error.shortfall}; {way_out}") from None


class Asking:
    """Takes the shared options out of a command's `options`. The rest are for the method of `Index`."""

    def __init__(self, path: str, options: dict[str, Any]) -> None:
        self._path, self._options, self._origin = path, options, None
        takes_queries, self._points = "points" in options, options.pop("points", ())
        own, self._store, self._columns, self._target = map(options.pop, ("own", "store", "columns", "output"))
        writing = {name: options.pop(name) for name in ("memory", "timeout")}
        writing |= {"auto_rebalance": not options.pop("no_rebalance"), "workers": options["workers"]}
        file, stores = options.get("file"), self._store is not None

        self._is_own = not (self._points or file)
        arguments.only_with("the stored points, not with --point or --from", self._is_own, {"--store": stores})
        if takes_queries:
            arguments.exactly_one({"--point": self._points, "--from": file, "--self": own or stores})
        own_only = {"--columns": self._columns, "--exclude-self": options.get("exclude_self")}
        arguments.only_with("--self", self._is_own, own_only)
        arguments.only_with("a table, not with --store", not stores, {"-o": self._target, "--columns": self._columns})
        if "exclude_self" in options:
            options["include_self"] = not options.pop("exclude_self")
        refuse_overwriting(self._target, path, file)

        if stores:
            self.index = _writable(path, writing)
            _refuse_file_options(options)
        elif takes_queries:
            self.index, self._origin = searched(path, options), QueryFile.take(options)
        else:
            self.index = searched_alone(path, options)

    def deliver(
        self, call: Callable[..., Any], named: Callable[[Any], Columns], units: Mapping[str, str | None] | None = None
    ) -> None:
        """`call` takes the points and then keywords. `named` turns what it returns into columns, which have `units`."""
        index, options = self.index, self._options
        if self._store is not None:
            with progress_bars() as draw:
                count = call(None, store=self._store, progress=draw, **options)
            names = [self._store] if isinstance(self._store, str) else self._store
            report(f"stored {', '.join(names)} for {counted(count)} of {self._path}")
        elif self._is_own:

            def work() -> Columns:
                with progress_bars() as draw, advising("use --store, and then export"):
                    return named(call(None, progress=draw, **options))

            tables = self._beside_stored(work)
            write(tables, self._target, [index], lambda rows: kdstore.Progress("writing", rows, len(index)), units)
        else:
            assert self._origin is not None
            queries = Queries(index, self._points, self._origin, options)

            def answer(chunk: io.Chunk) -> list[pa.Table]:
                answers = named(call(queries.source(chunk), **options))
                return [_followed_by(table_of(self._leading(chunk)), answers)]

            progress = queries.progress if self._origin.file else None
            write(queries.answered(answer), self._target, [index], progress, queries.units() | dict(units or {}))

    def _leading(self, chunk: io.Chunk) -> Columns:
        """Return the numbers of some queries, and their coordinates if the output is a format of points."""
        from kdstore.io.output import output_format

        columns: Columns = {"query": np.arange(len(chunk.points))}
        if output_format(self._target).needs_points:
            view = along(self.index._view, self._options.get("axes"))
            for axis, values in zip(measured_axes(view), chunk.points.T, strict=True):
                columns[view.space.axes[axis]] = np.ma.MaskedArray(
                    values, False if chunk.invalid is None else chunk.invalid
                )
        return columns

    def _beside_stored(self, work: Callable[[], Columns]) -> Iterator[pa.Table]:
        """Yield the live rows with their answers. The work waits until the output is open, and the columns known."""
        from kdstore.io.output import output_format

        index, chosen, done = self.index, output_format(self._target), 0
        asked = self._columns if self._columns is not None else EVERY if chosen.needs_points else []
        nothing = index.get([])
        names = nothing._names(chosen_columns(index, asked, self._target))

        def table(rows: kdstore.Records) -> pa.Table:
            return rows.to_arrow(names) if chosen.has_ids else stored_table(index, rows, names)

        empty, answers = table(nothing), work()
        for rows in (piece for records in index.iter_records() for piece in records.pieces(names)):
            yield _followed_by(table(rows), {name: own[done : done + len(rows)] for name, own in answers.items()})
            done += len(rows)
        if not done:
            yield _followed_by(empty, answers)


def _writable(path: str, options: dict[str, Any]) -> kdstore.Index:
    try:
        return kdstore.open(path, "r+", **options)
    except kdstore.CorruptIndexError:
        raise
    except kdstore.FormatError as error:
        raise kdstore.InputError(f"--store needs an index to write to, but {error}") from None


def _followed_by(table: pa.Table, answers: Columns) -> pa.Table:
    """Add the answers as the last columns. A stored column of the same name gives way."""
    taken = [*table.column_names, *answers]
    names = [unclashed(name, taken) if name in answers else name for name in table.column_names]
    return table_of(dict(zip(names, table.columns, strict=True)) | answers)
