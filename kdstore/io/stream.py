"""`read`: anything that counts as points, as one stream of checked chunks."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from kdstore.common.labels import Labels
from kdstore.common.messages import listing, show
from kdstore.common.names import find, fold
from kdstore.errors import InputError
from kdstore.io import tables
from kdstore.io.arrays import array_layout, is_ready, to_float64
from kdstore.io.coordinates import points_of
from kdstore.io.declarations import (
    as_stored,
    declared_units,
    factors,
    meaning_of,
    measure_of,
    system_for,
    with_stated_system,
)
from kdstore.io.inputs import is_many, is_path, open_part, refuse_overwriting
from kdstore.io.layout import AXES, choose, column_named
from kdstore.io.meaning import UNDECLARED, Meaning
from kdstore.io.model import (
    FROM_ZERO,
    ArrayPart,
    Chunk,
    Coords,
    Layout,
    Part,
    ReadRequest,
    RowNamer,
    TablePart,
    row_namer,
    spans,
)
from kdstore.io.source import Source
from kdstore.io.systems import common_system, system_of
from kdstore.io.text_options import UNSTATED, TextOptions
from kdstore.io.values import Values


def read(
    points: Any,
    *,
    coords: Coords = None,
    keep: str | Sequence[str] | None = None,
    values: Any = None,
    space: str | None = None,
    like: Layout | None = None,
    ignore: Iterable[str] = (),
    marks: Sequence[str] = (),
    chunk_bytes: int = 32 << 20,
    text: TextOptions = UNSTATED,
    target: str | None = None,
    notify: Callable[[str], None] | None = None,
    keep_option: str = "keep",
    first_row: int = 0,
    known: Meaning = UNDECLARED,
    crs: Any = None,
    skip_invalid: bool = False,
    are_corners: bool = False,
    open_index: Callable[[str, ReadRequest], TablePart] | None = None,
) -> Source:
    """Open `points`: an array, a table, one point, a path, or a list or iterator of those.

    `like` is the layout of the index that they are for. `keep` names the columns to read (None for all),
    `ignore` those to skip if present, and `values` adds more. `notify` gets a line about each file.
    `marks` are those of `MARKS` that the index stores.
    `keep_option` is what errors call `keep`, and `first_row` is the number that they give the first row.
    `target` is a file that will be replaced or added to, and so is refused as input.
    `known` is what the index's points mean: the input must agree, and is converted to its units. `crs` overrules files.
    If the points `are_corners` of boxes, they are refused in any frame of the sky but ICRS.
    A missing coordinate is NaN. That, infinity and ranges are for the caller to check. A `Source` is returned as it is.
    """
    if type(points) is Source:
        return points
    if space is not None and (not isinstance(space, str) or space not in AXES):
        raise InputError(f"space must be one of {listing(list(AXES))}, not {show(space)}")
    if like is not None and space not in (None, like.space):
        raise InputError(f"space is {show(space)}, but the index is in the {like.space} space")
    if keep is not None:
        if not isinstance(keep, Iterable):
            raise InputError(f"keep must be a list of column names, not {show(keep)}")
        keep = [name.strip() for name in keep.split(",") if name] if isinstance(keep, str) else list(keep)
    if coords is None and values is None and crs is None and not (keep or marks) and is_ready(points) and points.size:
        if target is not None:
            refuse_overwriting(target, points)
        layout, single = array_layout(points.shape, space, like), points.ndim == 1
        chunk = Chunk(points[None] if single else points, None, row_namer(first_row) if first_row else FROM_ZERO)
        return Source(layout, (chunk,), len(chunk.points), single)

    if not (coords is None or isinstance(coords, str | Mapping)):
        if isinstance(coords, set) or not isinstance(coords, Iterable):
            raise InputError(f"coords must be a list of column names, not {show(coords)}")
        coords = [str(name) for name in coords]
    system = None if crs is None else system_of(crs)
    if system and system.is_geographic and like is None:
        space = space or "earth"
    request = ReadRequest(
        coords,
        space,
        like,
        chunk_bytes,
        text,
        notify,
        keep_option,
        first_row,
        system,
        skip_invalid,
        are_corners,
        open_index,
    )
    return _Reader(points, request, keep, ignore, marks, target, known).source(values)


class _Opened(NamedTuple):
    """A part whose coordinates have been chosen, and whose rows are as yet unread."""

    part: Part
    layout: Layout
    file: str  # as messages call it
    path: str  # empty unless it is read from a named file
    rows: int | None
    single: bool
    labels: Labels | None


class _Reader:
    """The state of one pass over the input."""

    _values: Values

    def __init__(
        self,
        points: Any,
        request: ReadRequest,
        keep: Sequence[str] | None,
        ignore: Iterable[str],
        marks: Sequence[str],
        target: str | None,
        known: Meaning,
    ) -> None:
        self._request, self._keep, self._ignore, self._target = request, keep, list(ignore), target
        self._meaning, self._is_many = known, is_many(points)
        self._marks = marks
        self._items = points if self._is_many else [points]
        self._is_iterator = not isinstance(self._items, list | tuple)  # which may use its arrays again
        self._dropped: dict[str, None] = {}
        self._row = 0  # of the next chunk
        self._part_numbers = itertools.count()

    def source(self, values: Any) -> Source:
        """Open the first part, which settles the layout. The others are opened as they are reached."""
        self._check_early(values)
        items = iter(self._items)
        with ExitStack() as stack:
            try:
                item = next(items)
            except StopIteration:
                first = self._nothing()
            else:
                first = self._open(item, stack)
            like = self._request.like
            self._request = self._request._replace(like=like or first.layout)
            if like is None and isinstance(first.part, TablePart):
                self._marks = first.part.marks
            is_all = not self._is_iterator and len(self._items) <= 1
            rows, labels = (first.rows, first.labels) if is_all else (None, self._joined_labels(first.layout))
            self._values = Values(values, labels, rows)
            chunks = self._every_chunk(self._chunks(first), stack.pop_all(), items)
        layout = first.layout if like else as_stored(first.part, first.layout, self._meaning)
        return Source(
            layout, chunks, rows, first.single and not self._is_many, labels, self._dropped, lambda: self._meaning
        )

    def _check_early(self, values: Any) -> None:
        """Refuse now what would otherwise fail only after the parts before it were read."""
        listed = () if self._is_iterator else self._items
        refuse_overwriting(self._target, *listed, None if is_path(values) else values)
        if self._is_many and any(map(is_path, listed)):
            from kdstore.io.files import check_exist

            check_exist(filter(is_path, listed))

    def _joined_labels(self, layout: Layout) -> Labels | None:
        """Return the labels of all the parts, if each has some and they can be seen beforehand."""
        if self._is_iterator:
            return None
        labels: list[Any] = [tables.row_labels(item, layout.names or ()) for item in self._items]
        return None if any(own is None for own in labels) else labels[0].append(labels[1:])

    def _every_chunk(self, first: Iterator[Chunk], first_file: ExitStack, items: Iterator[Any]) -> Iterator[Chunk]:
        with first_file:
            yield from first
        for item in items:
            with ExitStack() as stack:
                yield from self._chunks(self._open(item, stack))
        self._values.check_count(self._row)

    def _nothing(self) -> _Opened:
        like = self._request.like
        if like is None:
            raise InputError("there are no points to tell the dimension from; pass an array of shape (0, d)")
        return _Opened(ArrayPart(np.empty((0, like.dim))), like, "", "", 0, False, None)

    def _open(self, item: Any, stack: ExitStack) -> _Opened:
        request, file = self._request, os.fspath(item) if is_path(item) else ""
        file = "standard input" if file == "-" else file
        if self._is_iterator:
            refuse_overwriting(self._target, item)
        part = stack.enter_context(open_part(item, request, self._is_many))
        if isinstance(part, ArrayPart) and request.coords is not None:
            unit, part = part.unit, tables.columns_part(part.array, request.chunk_bytes, part.note)
            part = part._replace(units=dict.fromkeys(part.names, unit)) if unit else part
        if isinstance(part, TablePart):
            part = with_stated_system(part, request)
            layout, rows, single = self._choose(part), part.rows, part.single
            if request.are_corners and layout.space == "sky" and (frame := part.frames.get((layout.names or ("",))[0])):
                raise InputError(f"a box runs along the axes of ICRS, but its corners are in the {frame} frame")
        else:
            array = part.array
            if array.shape == (0,) and request.like is not None:
                array = np.empty((0, request.like.dim))
            layout, single = array_layout(tuple(array.shape), request.space, request.like), len(array.shape) == 1
            part = part._replace(array=np.asanyarray(array)[None] if single else array)
            rows = part.array.shape[0]
        if file and request.notify:
            names = listing(layout.names) if layout.names else f"{layout.dim} columns"
            request.notify(f"{file}: {part.note}; coordinates {names} ({layout.space})")
        path = os.fspath(item) if is_path(item) and item != "-" else ""
        return _Opened(part, layout, file, path, rows, single, tables.row_labels(item, layout.names or ()))

    def _choose(self, part: TablePart) -> Layout:
        try:
            return choose(part, self._request)
        except InputError:
            if self._request.coords is None:  # then a different system is why no columns match
                common_system(self._meaning.crs, self._request.crs or part.crs)
            raise

    def _chunks(self, opened: _Opened) -> Iterator[Chunk]:
        """Check a part's columns now, and return its chunks, as yet unread."""
        part, layout = opened.part, opened.layout
        self._values.check_labels(opened.labels, self._row)
        others = self._kept(part, layout)
        system = system_for(part, layout, self._request)
        own = meaning_of(part, layout, system, others)
        self._meaning = self._meaning.joined(own._replace(column_units={**own.column_units, **self._values.units}))
        units = declared_units(part, layout, system)
        to_ours = factors(units, layout, self._meaning)
        if measure := measure_of(part, layout, units, to_ours):
            self._meaning = self._meaning.joined(measure)
        if isinstance(part, TablePart):
            chunks = self._table_chunks(part, layout, units, others, opened.file)
        else:
            chunks = self._array_chunks(part.array, opened.file)
        if set(to_ours) != {1}:
            chunks = (chunk._replace(points=chunk.points * to_ours) for chunk in chunks)
        if self._marks:
            chunks = (_unmarked(chunk, self._marks) for chunk in chunks)
        if layout.space == "sky" and isinstance(part, TablePart) and (to_icrs := part.to_icrs):
            chunks = (chunk._replace(points=to_icrs(layout.names or (), chunk.points)) for chunk in chunks)
        number = next(self._part_numbers)
        return (chunk._replace(file=opened.path, part=number) for chunk in chunks)

    def _kept(self, part: Part, layout: Layout) -> list[str]:
        """Return the columns to read beside the coordinates."""
        names, relatives = (part.names, part.relatives) if isinstance(part, TablePart) else ((), ())
        others, added = [name for name in names if name not in (layout.names or ())], self._values.names
        if self._ignore:
            ignored = {find(name, names) for name in self._ignore}
            others = [name for name in others if name not in ignored]
        if self._keep is not None:
            kept = {column_named(name, [*names, *added], self._request.keep_option) for name in self._keep}
            kept |= set(self._marks) - set(added)
            absent = [name for name in relatives if find(name, [*names, *added]) is None]
            self._dropped.update(dict.fromkeys(name for name in [*others, *absent] if name not in kept))
            others = [name for name in others if name in kept]
        taken = {fold(name) for name in layout.names or ()} if added else ()
        if clashes := [name for name in added if name in others or fold(name) in taken]:
            raise InputError(f"values has {listing(clashes)}, which the points have too; rename one of them")
        return others

    def _array_chunks(self, array: Any, file: str) -> Iterator[Chunk]:
        rows, dim = array.shape
        if is_ready(array) and not self._is_iterator and self._values.are_ready:
            # Nothing is copied, so the chunk takes no memory of its own.
            name_row = row_namer(self._request.first_row + self._row, file)
            yield self._chunk(array, self._next_values(rows), name_row)
            return
        for start, stop in spans(rows, 8 * dim, self._request.chunk_bytes):
            name_row = row_namer(self._request.first_row + self._row, file)
            piece = np.asanyarray(array[start:stop])
            points = to_float64(piece, name_row)
            if self._is_iterator and np.may_share_memory(points, piece):
                points = points.copy()
            yield from self._with_values(points, {}, name_row)

    def _table_chunks(
        self, part: TablePart, layout: Layout, units: Sequence[str | None], others: Sequence[str], file: str
    ) -> Iterator[Chunk]:
        for columns, line, member in part.batches(layout.names or (), others):
            name_row = row_namer(self._request.first_row + self._row, file, line)
            points = points_of(columns, layout, units, name_row, self._request.skip_invalid)
            chunks = self._with_values(points, {name: columns[name] for name in others}, name_row)
            yield from (chunk._replace(member=member) for chunk in chunks) if member else chunks

    def _next_values(self, rows: int) -> dict[str, Any]:
        """Move on by some rows, and return their `values`."""
        self._row += rows
        columns = self._values.between(self._row - rows, self._row)
        return {name: column for name, column in columns.items() if name not in self._ignore}

    def _with_values(self, points: np.ndarray, columns: dict[str, Any], name_row: RowNamer) -> Iterator[Chunk]:
        if not self._values.names:
            self._row += len(points)
            yield from self._bounded(points, columns, name_row)
            return
        for start, stop in self._values.spans(len(points), self._request.chunk_bytes):
            joined = tables.rows_of_each(columns, start, stop) | self._next_values(stop - start)
            yield from self._bounded(points[start:stop], joined, shifted(name_row, start))

    def _bounded(self, points: np.ndarray, columns: dict[str, Any], name_row: RowNamer) -> Iterator[Chunk]:
        """Cut rows into chunks before their columns are converted, which is when text takes its room."""
        if not columns:
            yield Chunk(points, None, name_row)
            return
        from kdstore.io.sizes import bounded_spans

        point_bytes = points.itemsize * points.shape[1]
        for start, stop in bounded_spans(columns.values(), len(points), point_bytes, self._request.chunk_bytes):
            yield self._chunk(points[start:stop], tables.rows_of_each(columns, start, stop), shifted(name_row, start))

    def _chunk(self, points: np.ndarray, columns: dict[str, Any], name_row: RowNamer) -> Chunk:
        if not columns:
            return Chunk(points, None, name_row)
        from kdstore.io.columns.adapters import to_table

        return Chunk(points, to_table(columns, own=self._is_iterator), name_row)


def _unmarked(chunk: Chunk, marks: Sequence[str]) -> Chunk:
    """Return a chunk with False for each of the marks that it lacks."""
    import pyarrow as pa

    from kdstore.common.arrow import from_numpy

    names, arrays = ([], []) if chunk.columns is None else (chunk.columns.column_names, chunk.columns.columns)
    if not (absent := [name for name in marks if find(name, names) is None]):
        return chunk
    arrays += [from_numpy(np.zeros(len(chunk.points), bool))] * len(absent)
    return chunk._replace(columns=pa.Table.from_arrays(arrays, names=[*names, *absent]))


def shifted(name_row: RowNamer, start: int) -> RowNamer:
    return lambda row: name_row(start + row)
