"""Reads points for an index: as `io.read` does, but knowing indexes too, and able to skip impossible rows."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from kdstore import io
from kdstore.common import options
from kdstore.common.labels import labels_of
from kdstore.common.memo import remember
from kdstore.io import plain
from kdstore.io.model import FROM_ZERO, RawChunk, ReadRequest, TablePart
from kdstore.space.meaning import marks_in
from kdstore.space.screening import screened
from kdstore.store.stores import FileStore
from kdstore.system.access import Access
from kdstore.view import Held, View

notify = logging.getLogger("kdstore.files").info  # hears what was detected in each input file
QUERY_CHUNK_BYTES = 8 << 20
_PLAIN_COORDS = (type(None), str, list, tuple, dict)


def read_points(points: Any, **arguments: Any) -> io.Source:
    return io.read(points, **{"notify": notify, **arguments}, open_index=_open_index)


def read_queries(view: View, points: Any, coords: Any, skip_invalid: Any = False, **arguments: Any) -> io.Source:
    """With `skip_invalid`, each chunk marks its impossible rows, and a warning counts them."""
    source = read_unscreened(view, points, coords, skip_invalid, **arguments)
    return source.mapped(lambda chunks: screened(chunks, view.space.is_valid)) if skip_invalid else source


def read_unscreened(view: View, points: Any, coords: Any, skip_invalid: Any, **arguments: Any) -> io.Source:
    """Open queries whose rows to skip are found elsewhere, or have been already."""
    space, skips = view.space, skip_invalid is not False and options.flag("skip_invalid", skip_invalid)
    most = QUERY_CHUNK_BYTES // (8 * space.dim)
    if arguments.keys() <= {"are_corners"} and (rows := plain_points(view, points, most, coords)) is not None:
        return io.Source(space.layout, [io.Chunk(rows, None, FROM_ZERO)], len(rows), labels=labels_of(points))
    return _read_for(view, points, coords=coords, skip_invalid=skips, **arguments)


def _read_for(view: View, points: Any, **arguments: Any) -> io.Source:
    arguments = {"keep": (), "chunk_bytes": QUERY_CHUNK_BYTES, **arguments}
    return read_points(points, like=view.space.layout, known=view.space.meaning, **arguments)


def plain_points(view: View, table: Any, most: int, coords: Any = None) -> np.ndarray | None:
    """Return the queries in a plain table of 1 to `most` rows, if reading them is no more than copying them."""
    if type(coords) not in _PLAIN_COORDS or not (shape := plain.plain_shape(table)) or not 0 < shape[1] <= most:
        return None
    order = column_order(view, shape[0], coords)
    return plain.stacked(table, order, shape[1]) if order else None


def column_order(view: View, names: tuple[Any, ...], coords: Any = None) -> list[str]:
    """Return `coordinate_order` for queries with these columns. The commit remembers it."""
    key = names if coords is None else (names, repr(coords))
    if (order := view.column_orders.get(key)) is None:
        order = plain.coordinate_order(names, lambda table: _read_for(view, table, coords=coords))
        remember(view.column_orders, key, order)
    return order


def _open_index(path: str, request: ReadRequest) -> TablePart:
    store = FileStore(path)
    return index_part(View(store.newest()), store.access, request)


def index_part(view: View, access: Sequence[Access], request: ReadRequest) -> TablePart:
    """Return every live row, in id order."""

    def pieces(names: Sequence[str]) -> Iterator[tuple[list[Held], int]]:
        step = max(request.chunk_bytes // view.widest_row(names), 1)
        return (([held], len(held.slots)) for held in view.by_id(step))

    return stored_part(view, pieces, view.live)._replace(access=access)


def stored_part(
    view: View, pieces: Callable[[Sequence[str]], Iterator[tuple[list[Held], int]]], rows: int, single: bool = False
) -> TablePart:
    """Return stored rows as input. Given the columns, `pieces` yields where some rows are, and how many."""
    space, (layout, meaning, *_) = view.space, view.about

    def batches(coordinates: Sequence[str], others: Sequence[str]) -> Iterator[RawChunk]:
        names = [*coordinates, *others]
        if not rows:
            yield RawChunk({name: view.gather(name, [], 0) for name in names})
        for held, count in pieces(names):
            yield RawChunk({name: view.gather(name, held, count) for name in names})

    return TablePart(
        [*space.axes, *view.columns],
        batches,
        rows,
        f"kdstore index, {rows:,} points",
        single,
        declared=layout,
        crs=meaning.crs,
        units=meaning.named_units(layout.space, space.axes),
        header=meaning.header,
        period=meaning.period,
        scale=meaning.scale,
        marks=marks_in(view.schema),
    )
