"""What travels through this package.

An input is a sequence of parts: arrays, tables or files. A part that has named columns yields
batches, and each batch becomes one or more chunks once its coordinates are picked and checked.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kdstore.errors import InputError
from kdstore.io.meaning import NOTHING, Meaning
from kdstore.io.systems import System
from kdstore.io.text_options import TextOptions
from kdstore.system.access import Access

if TYPE_CHECKING:
    import pyarrow as pa

MAX_COLUMNS = 4096
MARKS = ("withheld",)  # bool columns by which a format disowns points. `keep` can't drop one; rows with none get False

RowNamer = Callable[[int], str]
Coords = str | Sequence[str] | Mapping[str, str] | None


class LineError(InputError):
    """The message starts with a line of a file, whose name `open_file` puts before it."""


class RowError(InputError):
    """The message has a row from a `RowNamer`, and so names its file already."""


class Layout(NamedTuple):
    """What the coordinates mean. On earth `names` is (lat, lon), on the sky (ra, dec)."""

    space: str
    dim: int
    names: tuple[str, ...] | None


class Chunk(NamedTuple):
    """Some rows: C-ordered float64 `points`, their other columns, and `name_row(i)` to describe row i."""

    points: np.ndarray
    columns: "pa.Table | None"
    name_row: RowNamer
    file: str = ""  # the path that they came from, if they did
    part: int = 0  # which array, table or file of the input that was
    invalid: np.ndarray | None = None  # which rows to skip, if any
    member: str = ""  # if `file` is a folder, the path from there to their own file


class ReadRequest(NamedTuple):
    """The caller's arguments that a reader may need."""

    coords: Coords
    space: str | None
    like: Layout | None
    chunk_bytes: int
    text: TextOptions
    notify: Callable[[str], None] | None
    keep_option: str = "keep"
    first_row: int = 0
    crs: System | None = None  # what the caller says that the system is, over whatever a file does
    skip_invalid: bool = False
    are_corners: bool = False  # of boxes, which would be other regions once turned into ICRS
    open_index: Callable[[str, ReadRequest], TablePart] | None = None  # reads the path of an index as points


class OpenFile(NamedTuple):
    """What the reader of a binary format is given."""

    path: str
    file: IO[bytes]  # at its start
    dataset: str | None  # from "scan.h5:/dataset"
    request: ReadRequest
    stack: ExitStack  # closes what the reader opens, once the rows are read


class Cells(NamedTuple):
    """A column of a text file, not yet typed, and what its file tells about it."""

    strings: "pa.Array"
    mark: str | None  # the decimal mark; None if nothing tells, and then a point is taken
    quoted: bool = False  # as text, by a writer that leaves numbers bare
    placeholders: bool = True  # whether NA and the like may stand for no value


class AngleAxis(NamedTuple):
    """A coordinate on earth or the sky, as far as reading it from text depends on that."""

    name: str  # "lat", "lon", "ra" or "dec"
    unit: str | None  # that its column is declared to be in


class RawChunk(NamedTuple):
    """Rows of a table. A column is a list, a numpy, pandas or Arrow array, or `Cells`. It may have missing values."""

    columns: Mapping[str, Any]
    line: Callable[[int], int] | None = None
    member: str = ""  # as in `Chunk`


class ArrayPart(NamedTuple):
    """Bare coordinates: anything with a shape and a dtype that can be sliced by rows."""

    array: Any
    note: str = ""
    unit: str | None = None


class TablePart(NamedTuple):
    """Named columns. `batches(coordinates, others)` yields those columns, in at least one batch."""

    names: Sequence[str]
    batches: Callable[[Sequence[str], Sequence[str]], Iterator[RawChunk]]
    rows: int | None = None
    note: str = ""
    single: bool = False
    declared: Layout | None = None  # the coordinates, if the file's format says which they are
    geometry: str | None = None  # the file's own column that `declared` was unpacked from
    headerless: bool = False
    crs: System | None = None  # of the `declared` coordinates
    units: Mapping[str, str] = NOTHING  # of any columns, coordinates included
    header: Mapping[str, Any] = NOTHING  # this and the next three are as in `Meaning`
    period: Sequence[float] | None = None
    scale: Sequence[float] | None = None
    access: Sequence[Access] = ()
    marks: Sequence[str] = ()  # those of `MARKS` that it has
    relatives: Sequence[str] = ()  # columns of its format's other variants, which `keep` leaves out of appends too
    frames: Mapping[str, str] = NOTHING  # of each right ascension that is turned into ICRS, the frame that it was in
    to_icrs: Callable[[Sequence[str], np.ndarray], np.ndarray] | None = None  # given sky coordinates' names and degrees


Part = ArrayPart | TablePart


class About(NamedTuple):
    """What a writer is told of the points in its tables. Their coordinates are the columns `layout.names`."""

    layout: Layout
    meaning: Meaning
    source_column: str | None = None
    added_units: Mapping[str, str | None] = NOTHING  # of columns that a search adds to the index's own

    def output_units(self, names: Sequence[str]) -> dict[str, str]:
        """Return the unit of each of those output columns that has one."""
        own = self.meaning.named_units(self.layout.space, self.layout.names or ())
        units = {**{f"stored_{name}": unit for name, unit in own.items()}, **own, **self.added_units}
        return {name: unit for name in names if (unit := units.get(name))}


class OutputFile(NamedTuple):
    """What the writer of a binary format is given, beside one or more tables."""

    path: Path  # the name that the file will get, once it is whole
    file: IO[bytes]  # empty, and seekable
    schema: "pa.Schema"
    about: About | None  # of the index that the rows are from
    has_points: bool  # whether the tables have every coordinate. They are null in the row of a query that found nothing


def marks_among(names: Collection[str], header: Mapping[str, Any] | None) -> list[str]:
    """Return the marks that came with some points. A plain table has no `header`, and its columns are all alike."""
    return [name for name in MARKS if header and name in names]


def row_namer(start: int = 0, file: str = "", line: Callable[[int], int] | None = None) -> RowNamer:
    """Return the `name_row` of a chunk whose first row is row `start` of the whole input."""

    def name_row(row: int) -> str:
        if line is not None:
            return f"row {start + row} ({file}, line {line(row)})"
        return f"row {start + row} ({file})" if file else f"row {start + row}"

    return name_row


FROM_ZERO = row_namer()


def spans(rows: int, row_bytes: float, chunk_bytes: int) -> Iterator[tuple[int, int]]:
    """Cut `rows` rows into (start, stop) ranges of about `chunk_bytes`. No rows make one empty range."""
    step = rows_per_chunk(row_bytes, chunk_bytes)
    for start in range(0, max(rows, 1), step):
        yield start, min(start + step, rows)


def rows_per_chunk(row_bytes: float, chunk_bytes: int) -> int:
    return max(1, int(chunk_bytes / max(row_bytes, 1)))
