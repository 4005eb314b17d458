"""Reads points for an index: as `io.read` does, but knowing indexes too, and able to skip impossible rows."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kdstore import io
from kdstore.common import options
from kdstore.io.model import RawChunk, ReadRequest, TablePart
from kdstore.space.meaning import marks_in, meaning_in
from kdstore.space.screening import screened
from kdstore.store.stores import FileStore
from kdstore.system.access import Access
from kdstore.view import Held, View

notify = logging.getLogger("kdstore.files").info  # hears what was detected in each input file
QUERY_CHUNK_BYTES = 8 << 20


def read_points(points: Any, **arguments: Any) -> io.Source:
    return io.read(points, **{"notify": notify, **arguments}, open_index=_open_index)


def read_queries(
    view: View, points: Any, coords: Any, skip_invalid: Any = False, screens: bool = True, **arguments: Any
) -> io.Source:
    """Unless it `screens` them, the rows to skip are left for the caller to find."""
    space, skips = view.space, skip_invalid is not False and options.flag("skip_invalid", skip_invalid)
    arguments = {"keep": (), "chunk_bytes": QUERY_CHUNK_BYTES, **arguments}
    source = read_points(points, coords=coords, like=space.layout, known=space.meaning, skip_invalid=skips, **arguments)
    return source.mapped(lambda chunks: screened(chunks, space.is_valid)) if skips and screens else source


def _open_index(path: str, request: ReadRequest) -> TablePart:
    store = FileStore(path)
    return index_part(View(store.newest()), store.access, request)


def index_part(view: View, access: Sequence[Access], request: ReadRequest) -> TablePart:
    """Return every live row, in id order."""

    def pieces(names: Sequence[str]) -> Iterator[tuple[list[Held], int]]:
        step = max(request.chunk_bytes // view.widest_row(names), 1)
        for segment in view.segments:
            for start in range(0, segment.stored, step):
                slots = segment.by_id(segment.live_masks, slice(start, start + step))
                yield [Held(segment, slice(None), slots)], len(slots)

    return stored_part(view, pieces, view.live)._replace(access=access)


def stored_part(
    view: View, pieces: Callable[[Sequence[str]], Iterator[tuple[list[Held], int]]], rows: int, single: bool = False
) -> TablePart:
    """Return stored rows as input. Given the columns, `pieces` yields where some rows are, and how many."""
    space, meaning = view.space, meaning_in(view.schema)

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
        declared=space.layout._replace(names=tuple(space.axes)),
        crs=meaning.crs,
        units={
            **meaning.column_units,
            **{axis: unit for axis, unit in zip(space.axes, meaning.units, strict=False) if unit},
        },
        header=meaning.header,
        period=space.period.tolist() or None,
        scale=view.schema.scale,
        marks=marks_in(view.schema),
    )
