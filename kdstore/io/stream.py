"""`read`: anything that counts as points, as one stream of checked chunks."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kdstore.common.messages import listing, show
from kdstore.common.names import find, fold
from kdstore.errors import InputError
from kdstore.io import tables
from kdstore.io.arrays import array_layout, as_array, is_ready, to_float64
from kdstore.io.inputs import is_many, is_path, open_part, refuse_overwriting
from kdstore.io.layout import AXES, choose, column_named
from kdstore.io.model import ArrayPart, Chunk, Coords, Layout, Part, ReadRequest, RowNamer, TablePart, row_namer, spans
from kdstore.io.text.options import UNSTATED, TextOptions

_FROM_ZERO = row_namer()


class Source:
    """Points that can be iterated once, as at least one `Chunk`.

    `single` says that the input was one point, `rows` is the total if that is known beforehand, and
    `dropped` names the columns that `keep` left out. It grows if later files have more of them.
    """

    layout: Layout
    single: bool = False
    rows: int | None = None
    dropped: tuple[str, ...] = ()
    _chunks: Iterator[Chunk]

    def __iter__(self) -> Iterator[Chunk]:
        return self._chunks

    @classmethod
    def of(cls, layout: Layout, chunk: Chunk) -> "Source":
        """Wrap a chunk that was read for `layout`. Errors about its rows still name their file and line."""
        source = cls()
        source.layout, source.rows, source._chunks = layout, len(chunk.points), iter((chunk,))
        return source


def read(
    points: Any,
    *,
    coords: Coords = None,
    keep: str | Sequence[str] | None = None,
    values: Any = None,
    space: str | None = None,
    like: Layout | None = None,
    ignore: Iterable[str] = (),
    chunk_bytes: int = 32 << 20,
    text: TextOptions = UNSTATED,
    target: str | None = None,
    notify: Callable[[str], None] | None = None,
    keep_option: str = "keep",
    first_row: int = 0,
) -> Source:
    """Open `points`: an array, a table, one point, a path, or a list or iterator of those.

    `like` is the layout of the index that they are for. `keep` names the columns to read (None for all),
    `ignore` those to skip if present, and `values` adds more. `notify` gets a line about each file.
    `keep_option` is what errors call `keep`, and `first_row` is the number that they give the first row.
    `target` is a file that will be replaced or added to, and so is refused as input.
    NaN, infinity and the range of coordinates are for the caller to check. A `Source` is returned as it is.
    """
    if type(points) is Source:
        return points
    refuse_overwriting(target, *(points if isinstance(points, list | tuple) and is_many(points) else [points]))
    if space is not None and (not isinstance(space, str) or space not in AXES):
        raise InputError(f"space must be one of {listing(list(AXES))}, not {show(space)}")
    if like is not None and space not in (None, like.space):
        raise InputError(f"space is {show(space)}, but the index is in the {like.space} space")
    if keep is not None:
        if not isinstance(keep, Iterable):
            raise InputError(f"keep must be a list of column names, not {show(keep)}")
        keep = [name.strip() for name in keep.split(",") if name] if isinstance(keep, str) else list(keep)
    source = Source()
    if coords is None and values is None and not keep and is_ready(points) and points.size:
        source.layout = array_layout(points.shape, space, like)
        source.single = points.ndim == 1
        points = points[None] if source.single else points
        source.rows = len(points)
        source._chunks = iter((Chunk(points, None, row_namer(first_row) if first_row else _FROM_ZERO),))
        return source

    if not (coords is None or isinstance(coords, str | Mapping)):
        if isinstance(coords, set) or not isinstance(coords, Iterable):
            raise InputError(f"coords must be a list of column names, not {show(coords)}")
        coords = [str(name) for name in coords]
    request = ReadRequest(coords, space, like, chunk_bytes, text, notify, keep_option, first_row)
    chunks = _Reader(source, request, keep, ignore, values).run(points)
    next(chunks)  # opens the first part, which settles the layout
    source._chunks = chunks
    return source


class _Reader:
    """The state of one pass over the input."""

    def __init__(
        self, source: Source, request: ReadRequest, keep: Sequence[str] | None, ignore: Iterable[str], values: Any
    ) -> None:
        self.source, self.request = source, request
        self.keep, self.ignore = keep, list(ignore)
        if values is not None and not tables.is_table(values):
            raise InputError(f'values must map names to columns, as in {{"label": y}}, not {show(type(values))}')
        self.values, self.value_rows, _ = ({}, 0, False) if values is None else tables.named_columns(values)
        self.row = 0  # of the next chunk
        self.own = False  # whether chunks must be copies

    def run(self, points: Any) -> Generator[Any, None, None]:
        """Yield None once the source is described, then the chunks."""
        many = is_many(points)
        listed = isinstance(points, list | tuple)
        self.own = many and not listed
        if many and listed and any(map(is_path, points)):
            from kdstore.io.files import check_exist

            check_exist(filter(is_path, points))
        opened = False
        for item in points if many else [points]:
            with open_part(item, self.request, many) as part:
                layout, rows, single, chunks = self._plan(part, os.fspath(item) if is_path(item) else "")
                if not opened:
                    opened = True
                    self.source.layout, self.source.single = layout, single and not many
                    self.source.rows = rows if not many or (listed and len(points) == 1) else None
                    self.request = self.request._replace(like=self.request.like or layout)
                    self._check_values(self.source.rows)
                    yield None
                yield from chunks
        if not opened:
            yield from self._nothing()
        self._check_values(self.row)

    def _nothing(self) -> Iterator[Chunk | None]:
        like = self.request.like
        if like is None:
            raise InputError("there are no points to tell the dimension from; pass an array of shape (0, d)")
        self.source.layout, self.source.rows = like, 0
        yield None
        yield from self._finish(np.empty((0, like.dim)), {}, _FROM_ZERO)

    def _plan(self, part: Part, file: str) -> tuple[Layout, int | None, bool, Iterator[Chunk]]:
        """Return a part's layout, its length, whether it is one point, and its chunks, as yet unread."""
        request = self.request
        file = "standard input" if file == "-" else file
        if isinstance(part, ArrayPart) and request.coords is not None:
            part = tables.columns_part(part.array, request.chunk_bytes, part.note)
        if isinstance(part, TablePart):
            layout = choose(part, request)
            rows, single = part.rows, part.single
            chunks = self._table_chunks(part, layout.names or (), self._kept(part.names, layout), file)
        else:
            array = part.array
            if array.shape == (0,) and request.like is not None:
                array = np.empty((0, request.like.dim))
            layout = array_layout(tuple(array.shape), request.space, request.like)
            self._kept((), layout)
            single = len(array.shape) == 1
            array = np.asanyarray(array)[None] if single else array
            rows, chunks = array.shape[0], self._array_chunks(array, file)
        if file and request.notify:
            names = listing(layout.names) if layout.names else f"{layout.dim} columns"
            request.notify(f"{file}: {part.note}; coordinates {names} ({layout.space})")
        return layout, rows, single, chunks

    def _kept(self, names: Sequence[str], layout: Layout) -> list[str]:
        """Return the columns to read beside the coordinates."""
        others = [name for name in names if name not in (layout.names or ())]
        if self.ignore:
            ignored = {find(name, names) for name in self.ignore}
            others = [name for name in others if name not in ignored]
        if self.keep is not None:
            kept = {column_named(name, [*names, *self.values], self.request.keep_option) for name in self.keep}
            dropped = [name for name in others if name not in kept]
            self.source.dropped = tuple(dict.fromkeys([*self.source.dropped, *dropped]))
            others = [name for name in others if name in kept]
        taken = {fold(name) for name in layout.names or ()} if self.values else ()
        if clashes := [name for name in self.values if name in others or fold(name) in taken]:
            raise InputError(f"values has {listing(clashes)}, which the points have too; rename one of them")
        return others

    def _check_values(self, rows: int | None) -> None:
        if self.values and rows not in (None, self.value_rows):
            raise InputError(
                f"values has {self.value_rows:,} rows for {listing(list(self.values))}, "
                f"but there are {rows:,} points; give one value for each point"
            )

    def _array_chunks(self, array: Any, file: str) -> Iterator[Chunk]:
        rows, dim = array.shape
        whole = is_ready(array) and not self.own
        for start, stop in [(0, rows)] if whole else spans(rows, 8 * dim, self.request.chunk_bytes):
            name_row = row_namer(self.request.first_row + self.row, file)
            piece = np.asanyarray(array[start:stop])
            points = to_float64(piece, name_row)
            if self.own and np.may_share_memory(points, piece):
                points = points.copy()
            yield from self._finish(points, {}, name_row, cut=not whole)

    def _table_chunks(
        self, part: TablePart, coordinates: Sequence[str], others: Sequence[str], file: str
    ) -> Iterator[Chunk]:
        for columns, line in part.batches(coordinates, others):
            name_row = row_namer(self.request.first_row + self.row, file, line)
            axes = [_axis(name, columns[name], name_row) for name in coordinates]
            points = np.empty((len(axes[0]), len(axes)))
            for axis, numbers in enumerate(axes):
                points[:, axis] = numbers
            yield from self._finish(points, {name: columns[name] for name in others}, name_row)

    def _finish(
        self, points: np.ndarray, columns: dict[str, Any], name_row: RowNamer, cut: bool = True
    ) -> Iterator[Chunk]:
        """Add `values`, turn the columns into a table, and cut the chunk if that made it too big."""
        start, rows = self.row, len(points)
        self.row += rows
        if self.values and self.row > self.value_rows:
            raise InputError(f"values has {self.value_rows:,} rows, but there are at least {self.row:,} points")
        for name, column in self.values.items():
            if name not in self.ignore:
                columns[name] = tables.rows_of(column, start, self.row)
        if not columns:
            yield Chunk(points, None, name_row)
            return

        from kdstore.io.columns.adapters import to_arrow
        from kdstore.io.columns.types import pack

        table = pack({name: to_arrow(name, column, self.own) for name, column in columns.items()})
        size = points.nbytes + table.nbytes
        if not cut or size <= 1.25 * self.request.chunk_bytes or rows < 2:
            yield Chunk(points, table, name_row)
            return
        for start, stop in spans(rows, size / rows, self.request.chunk_bytes):
            yield Chunk(points[start:stop], table[start:stop], _shifted(name_row, start))


def _shifted(name_row: RowNamer, start: int) -> RowNamer:
    return lambda row: name_row(start + row)


def _axis(name: str, column: Any, name_row: RowNamer) -> np.ndarray:
    """Return one coordinate column as float64."""
    if type(column) in (list, tuple, range) or isinstance(getattr(column, "dtype", None), np.dtype):
        array = as_array(column)
        if array.ndim != 1:
            raise InputError(f"column {show(name)} has the shape {array.shape}, but must be 1-D")
        if array.dtype.kind not in "UST":
            return to_float64(array, name_row)
    from kdstore.io.columns.adapters import to_coordinates

    return to_coordinates(name, column, name_row)
