"""Where answers go: into arrays in the order of the queries or of the ids, or into an update."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from kdstore.answers.neighbourhoods import Columns
from kdstore.changes.new_values import ROW_BYTES, NewValues, piece_bytes, written_column
from kdstore.common.messages import show
from kdstore.common.units import factor
from kdstore.errors import InputError
from kdstore.system.limits import require_room
from kdstore.tree.build.budget import Budget, Progress
from kdstore.view import Held, View

if TYPE_CHECKING:
    import pyarrow as pa

Tell = Callable[[Progress], object]
Pieces = Iterable[tuple[Held, Columns]]


def table_of(columns: Columns) -> "pa.Table":
    import pyarrow as pa

    from kdstore.common.arrow import from_numpy

    return pa.Table.from_arrays(list(map(from_numpy, columns.values())), names=list(columns))


def told(pieces: Pieces, view: View, tell: Tell) -> Iterator[tuple[Held, Columns]]:
    done = 0
    for held, columns in pieces:
        yield held, columns
        done += len(held.slots)
        tell(Progress("measuring", done, view.live))


def joined(rounds: Iterable[Columns], total: int | None, tell: Tell) -> Columns:
    """Join the answers of one round or more."""
    parts, done = [], 0
    for columns in rounds:
        parts.append(columns)
        done += len(next(iter(columns.values())))
        tell(Progress("measuring", done, total))
    return _concatenated(parts)


def in_id_order(view: View, pieces: Pieces, empty: Columns) -> Columns:
    """Return a row for each live point, given pieces in any order, and the `empty` answer to no queries."""
    row_bytes = sum(values.itemsize * int(np.prod(values.shape[1:])) for values in empty.values())
    require_room(view.live * (row_bytes + 4), f"the answers for {view.live:,} points", "store")
    results = {name: np.empty((view.live, *values.shape[1:]), values.dtype) for name, values in empty.items()}
    rows, done = {}, 0
    for segment in view.segments:
        rows[segment] = np.empty(segment.slots, np.uint32)
        rows[segment][segment.live_by_id()] = np.arange(done, done + segment.live, dtype=np.uint32)
        done += segment.live
    for held, columns in pieces:
        own = rows[held.segment][held.slots].astype(np.intp)
        for name, values in columns.items():
            _whole_rows(results[name])[own] = _whole_rows(values)
    return results


def _whole_rows(values: np.ndarray) -> np.ndarray:
    """View each row as one element, which NumPy moves several times faster."""
    return values if values.ndim == 1 else values.view(f"V{values.itemsize * values.shape[1]}")[:, 0]


def as_new_values(view: View, pieces: Pieces, empty: Columns, budget: Budget, unit: str | None = None) -> NewValues:
    """`empty` has the columns to store, with no rows."""
    for name in empty:
        _require_suitable(view, written_column(view, name), unit)

    rows = piece_bytes(budget) // (ROW_BYTES + 8 * len(empty))

    def tables() -> Iterator[tuple[list[Held], "pa.Table"]]:
        yield [], table_of(empty)  # so that a bad name is refused before any work
        yield from (([held], table_of(columns)) for held, columns in _bundled(pieces, rows))

    return NewValues(tables(), view.live, units=dict.fromkeys(empty, unit) if unit else {})


def _bundled(pieces: Pieces, rows: int) -> Iterator[tuple[Held, Columns]]:
    """Join each segment's pieces up to about so many rows. An update goes through all its pieces many times."""
    for segment, own in itertools.groupby(pieces, key=lambda piece: piece[0].segment):
        while True:
            parts, size = [], 0
            while size < rows and (part := next(own, None)):
                parts.append(part)
                size += len(part[0].slots)
            if not size:
                break
            slots = np.concatenate([held.slots for held, _ in parts])
            yield Held(segment, slice(None), slots), _concatenated([columns for _, columns in parts])


def _concatenated(parts: list[Columns]) -> Columns:
    return parts[0] if len(parts) == 1 else {name: _joined([part[name] for part in parts]) for name in parts[0]}


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return np.ma.concatenate(arrays) if any(hasattr(own, "mask") for own in arrays) else np.concatenate(arrays)


def _require_suitable(view: View, column: str, unit: str | None) -> None:
    """Refuse to write over a column that would round the answers, or give them another meaning."""
    if column not in view.columns:
        return
    kind, declared = view.schema.columns[column], (view.schema.column_units or {}).get(column)
    if kind != "float64" and "int" not in kind:  # integers take whole answers, and the update refuses others
        fault = f"holds {kind}"
    elif declared and not (unit and factor(declared, unit) == 1):
        fault = f"is in {show(declared)}"
    else:
        return
    raise InputError(f"the column {show(column)} {fault}, unlike these answers; choose another name, or drop it first")
