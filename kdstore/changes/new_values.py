"""What an update is given: which rows, and their new values, a bounded piece at a time."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kdstore import io
from kdstore.common import options
from kdstore.common.labels import Labels, are_positions, is_pandas, labels_of
from kdstore.common.messages import show
from kdstore.errors import InputError, UnknownKeyError
from kdstore.filter.selection import Selection
from kdstore.io.values import Values
from kdstore.reading import read_points
from kdstore.tree.build.budget import Budget
from kdstore.tree.masks import count_open
from kdstore.view import Held, View

if TYPE_CHECKING:
    import pyarrow as pa

ROW_BYTES = 48  # of bookkeeping for each row of a piece, as it is located and sorted
SMALLEST_PIECE = 2 << 20  # bytes, whatever the budget. Every piece is read again for each stretch of the segment


class NewValues(NamedTuple):
    pieces: Iterator[tuple[list[Held], "pa.Table"]]  # at least one
    rows: int | None
    units: Mapping[str, str]  # of the columns that declare one
    is_uniform: bool = False  # every row gets the same values, so it does no harm if one is chosen twice


def changed_column(view: View, name: Any) -> str:
    """Return the column that a change to `name` would write over or drop.

    Only "id" needs its second name here, for a file's rows have ids too. So "stored_distance" is free for a new column.
    """
    if (found := view.resolve(name, clashing=["id"])) in view.space.axes:
        raise InputError(
            f"{show(found)} is a coordinate, and those can't change; leave it out, "
            "or move points by deleting and appending them"
        )
    return found


def written_column(view: View, name: str) -> str:
    """Return the same, or `name` itself if that is to be a new column."""
    with contextlib.suppress(UnknownKeyError):
        return changed_column(view, name)
    if name == "id":
        raise InputError("ids never change; to choose the rows by a table's column id, pass that as ids")
    return name


def piece_bytes(budget: Budget) -> int:
    return max(budget.chunk_bytes, SMALLEST_PIECE)


def for_ids(view: View, values: Any, ids: Any, budget: Budget) -> NewValues:
    listed = options.id_array(ids).reshape(-1)
    given = Values(values, _labels(values, ids, listed), len(listed))

    def pieces() -> Iterator[tuple[list[Held], "pa.Table"]]:
        for rows, table in given.tables(0, len(listed), ROW_BYTES, piece_bytes(budget)):
            yield _located(view, listed[rows], budget), table

    return NewValues(pieces(), len(listed), given.units, given.are_scalars)


def _labels(values: Any, ids: Any, listed: np.ndarray) -> "Labels | None":
    """Return the labels that pandas values must have: those of a Series of ids, or else the ids themselves."""
    if is_pandas(ids, "Series", "Index"):
        return ids.index if is_pandas(ids, "Series") else ids
    columns = values.values() if isinstance(values, dict) else [values]
    for own in map(labels_of, columns):
        if own is None or own.inferred_type != "integer" or not np.array_equal(np.sort(own), np.sort(listed)):
            continue
        if are_positions(own) and not np.array_equal(own, listed):
            raise InputError(
                "the pandas labels of values could be ids, or could count positions in ids; pass values.to_numpy() "
                "to go by position, or its .index as ids to go by id"
            )
        return own.take(own.argsort()[listed.argsort().argsort()])
    return None


def _located(view: View, ids: np.ndarray, budget: Budget) -> list[Held]:
    held = view.locate(ids, budget.workers)
    view.require_live(ids, held)
    return held


def for_filter(view: View, values: Any, selection: Selection, budget: Budget) -> NewValues:
    all_masks, nbytes = selection.masks(), piece_bytes(budget)
    count = sum(map(count_open, all_masks))
    given = Values(values, None, count)

    def pieces() -> Iterator[tuple[list[Held], "pa.Table"]]:
        done = 0
        for held in view.by_id(nbytes // ROW_BYTES, all_masks):
            for rows, table in given.tables(done, done + len(held.slots), 0, nbytes):
                yield [held._replace(slots=held.slots[rows])], table
            done += len(held.slots)
        if not count:
            yield from (([], table) for _, table in given.tables(0, 0, 0, nbytes))

    return NewValues(pieces(), count, given.units, given.are_scalars)


def read_file(path: Any, chunk_bytes: int, **options: Any) -> io.Source:
    """Open a table that has a column `id`, which is read as its one coordinate. A `Source` is returned as it is."""
    return read_points(path, coords=["id"], space="flat", chunk_bytes=chunk_bytes, notify=None, **options)


def from_file(view: View, source: io.Source, budget: Budget) -> NewValues:
    def pieces() -> Iterator[tuple[list[Held], "pa.Table"]]:
        for chunk in source:
            numbers = chunk.points[:, 0]
            if not (is_id := (np.abs(numbers) < 2**63) & (numbers == np.floor(numbers))).all():
                row = int(is_id.argmin())
                found = "no id" if np.isnan(numbers[row]) else f"the id {show(numbers[row])}"
                raise InputError(f"{chunk.name_row(row)} has {found}, but needs a whole number")
            if chunk.columns is None:
                raise InputError("the file has no column to set beside id")
            yield _located(view, numbers.astype(np.int64), budget), chunk.columns

    return NewValues(pieces(), source.rows, source.meaning.column_units)
