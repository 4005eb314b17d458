"""Results on their way out: as tables, and in order if asked."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kdstore import Index, InputError, Matches, Progress, Records, io
from kdstore.cli.arguments import EVERY
from kdstore.cli.console import progress_bars

if TYPE_CHECKING:
    import pyarrow as pa


def write(
    tables: Iterable[pa.Table],
    target: str | None,
    indexes: Sequence[Index],
    progress: Callable[[int], Progress] | None = None,
    units: Mapping[str, str | None] | None = None,
) -> None:
    """Write tables as they come, for nobody to read who can't read `indexes`.

    `progress` tells how far the work is, given the rows written. `units` are those of the columns that a search adds.
    """
    with progress_bars(wanted=not fills_terminal(target) and progress is not None) as draw:

        def watched() -> Iterator[pa.Table]:
            rows = 0
            for table in tables:
                yield table
                rows += len(table)
                if progress:
                    draw(progress(rows))

        about = indexes[0]._view.about._replace(added_units=units or {})
        io.write(watched(), target, [access for index in indexes for access in index._store.access], about)


def added_units(index: Index, **sides: tuple[io.Layout, io.Meaning]) -> dict[str, str | None]:
    """Return the units of a search's distances, and of the columns that it adds with each of some prefixes."""
    return {"distance": index._view.space.unit} | {
        f"{side}_{name}": unit
        for side, (layout, meaning) in sides.items()
        for name, unit in meaning.named_units(layout.space, layout.names or ()).items()
    }


def fills_terminal(target: str | None) -> bool:
    """Return whether the output goes to a terminal, where a progress bar would be in its way."""
    if target not in (None, "-"):
        return False
    if sys.stdout is None:
        raise InputError("standard output is closed; name a file with -o")
    return sys.stdout.isatty()


def chosen_columns(index: Index, columns: list[str] | None, target: str | None) -> list[str] | None:
    """Return the columns to write, or None for all."""
    from kdstore.io.output import columns_for

    return (
        None if columns in (None, EVERY) else columns_for(target, columns or (), index._view.space.axes, index.columns)
    )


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
    names = [*index._view.space.axes, *index.columns] if names == EVERY else names
    return table_of({name: records.arrow_column(name) for name in names})


def numbers_in(table: pa.Table, name: str) -> np.ndarray:
    from kdstore.common.arrow import raw_values, whole

    return raw_values(whole(table[name]))


def sorted_across(pieces: Iterable[Matches]) -> Iterator[Matches]:
    """Given sorted pieces in query order, merge those that hold one query's hits between them."""
    for (_, queries), run in itertools.groupby(pieces, lambda piece: (piece.query_ids[0], len(piece.query_ids))):
        together = list(run)
        yield from [Matches._merged(together)] if queries == 1 else together
