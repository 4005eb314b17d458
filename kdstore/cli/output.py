"""Results on their way out: as tables, and in order if asked."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from kdstore import Index, InputError, Progress, Records, io
from kdstore.cli.arguments import EVERY
from kdstore.cli.console import progress_bars

if TYPE_CHECKING:
    import pyarrow as pa


def write(tables: Iterable[pa.Table], target: str | None, progress: Callable[[int], Progress] | None = None) -> None:
    """Write tables as they come. `progress` tells how far the work is, given the rows written."""
    to_stdout = target in (None, "-")
    if to_stdout and sys.stdout is None:
        raise InputError("standard output is closed; name a file with -o")
    fills_terminal = to_stdout and sys.stdout.isatty()
    with progress_bars(wanted=progress is not None and not fills_terminal) as draw:

        def watched() -> Iterator[pa.Table]:
            rows = 0
            for table in tables:
                yield table
                rows += len(table)
                if progress:
                    draw(progress(rows))

        io.write(watched(), target)


def at_least_one(pieces: Iterable[Any], empty: Callable[[], Any]) -> Iterator[Any]:
    """Yield the pieces, or an empty one if there are none, so that the output has its header."""
    piece = None
    for piece in pieces:
        yield piece
    if piece is None:
        yield empty()


def table_of(columns: Mapping[str, Any]) -> pa.Table:
    """Return numpy or Arrow arrays as a table. `pyarrow.table` would import pandas."""
    import pyarrow as pa

    from kdstore.common.arrow import from_numpy

    arrays = [from_numpy(values) if isinstance(values, np.ndarray) else values for values in columns.values()]
    return pa.Table.from_arrays(arrays, names=list(columns))


def stored_table(index: Index, records: Records, names: list[str]) -> pa.Table:
    """Return coordinates and columns of some rows, under their own names and with no ids."""
    names = [*index.info()["coords"], *index.columns] if names == EVERY else names
    return table_of({name: records.arrow_column(name) for name in names})


def extended(table: pa.Table, more: pa.Table, prefix: str) -> pa.Table:
    """Add the columns of `more`, each with `prefix`, which is repeated where a name would clash."""
    for name, column in zip(more.column_names, more.columns, strict=True):
        label = prefix + name
        while label in table.column_names:
            label = prefix + label
        table = table.append_column(label, column)
    return table


def query_numbers(table: pa.Table) -> np.ndarray:
    from kdstore.common.arrow import raw_values, whole

    return raw_values(whole(table["query"]))


def sorted_across(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Given sorted pieces in query order, merge the hits of each query that spans several."""
    import pyarrow as pa

    held: list[pa.Table] = []  # the hits so far of the last query seen

    def merged() -> pa.Table:
        keys = [(name, "ascending") for name in ("distance", "id") if name in held[0].column_names]
        return pa.concat_tables(held).sort_by(keys) if len(held) > 1 else held[0]

    for table in tables:
        if held and (stop := int(query_numbers(table).searchsorted(query_numbers(held[0])[0], "right"))):
            held.append(table[:stop])
            table = table[stop:]
        if not len(table):
            yield table
            continue
        if held:
            yield merged()
        numbers = query_numbers(table)
        start = int(numbers.searchsorted(numbers[-1]))
        yield table[:start]
        held = [table[start:]]
    if held:
        yield merged()
