"""Working out from its first lines how a text file is laid out: delimiter, header, and first row."""

import itertools
import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from kdstore.common.names import fold
from kdstore.errors import InputError
from kdstore.io.layout import conventional_sets
from kdstore.io.model import ReadRequest
from kdstore.io.tables import check_names
from kdstore.io.text.syntax import Syntax, is_number, starts_comment

DELIMITERS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars", " ": "spaces"}  # ties go to the first
CLOUD_EXTENSIONS = (".xyz", ".pts")  # whose first three columns are the coordinates
_SAMPLE_BYTES = 1 << 17
_SAMPLE_ROWS = 200
_SAMPLE_CELLS = 10_000
_UNIT = re.compile(
    r"[(\[].*[)\]]|={3,}|[kcm]?m|ft|feet|met(er|re)s?|°[a-z]?|(decimal[ _])?deg(rees?)?([ _]\w+)?|rad|mas"
    r"|arc(sec|min)|mag|s|kg|%|count|units?|people|persons|float\d*|double|int(eger)?\d*|number",
    re.IGNORECASE,
)


class Dialect(NamedTuple):
    syntax: Syntax
    names: list[str]  # one for each field of a row
    skip: int  # lines before the first row
    mark: str | None = "."  # None until a decimal is seen
    header_line: int | None = None
    has_units: bool = False
    padded: bool = False  # fields have spaces around them
    unused: tuple[str, ...] = ()  # columns with no name and no values, as a trailing delimiter makes
    promised: int | None = None  # the number of points, if the file gives it


class _Row(NamedTuple):
    line: int
    record: bytes
    cells: list[str]
    numbers: list[bool]
    comment: bool


class _Sample:
    """The first rows of a file as one delimiter would split them."""

    def __init__(self, block: bytes, delimiter: str, wanted: list[set[str]]) -> None:
        self.syntax = Syntax(delimiter)
        self.rows = _rows(self.syntax, block)
        plain = [row for row in self.rows if not row.comment] or self.rows
        body = [row for row in plain if any(row.numbers)]
        widths = Counter(len(row.cells) for row in reversed(body or plain))
        self.width = widths.most_common(1)[0][0] if widths else 0
        self.body = [row for row in body if len(row.cells) == self.width]
        self.numeric = [
            column for column in range(self.width) if 2 * sum(row.numbers[column] for row in self.body) > len(self.body)
        ]
        self.first = next((i for i, row in enumerate(self.rows) if self._is_data(row)), len(self.rows))
        self.named = self._named_header(wanted)
        shares = sum(sum(row.numbers) / sum(map(bool, row.cells)) for row in self.body)
        fits = self.named is not None and self.fits(self.rows[self.named])
        self.score = (fits, round(shares / max(len(plain), 1), 6), self.width > 1, self.named is not None)

    def _is_data(self, row: _Row) -> bool:
        if len(row.cells) != self.width or (row.comment and not self.body):
            return False
        if row.comment and (0 in self.numeric or row.cells[0].strip("#/%") == ""):
            return False
        return 2 * sum(row.numbers[column] for column in self.numeric) > len(self.numeric)

    def fits(self, row: _Row) -> bool:
        """Tell whether `row` has a name for each field, give or take trailing delimiters."""
        if not self.body:
            return True
        used = max(_used(other.cells) for other in self.body)
        names = self.names(row)
        return len(names) == self.width or used <= _used(names) <= self.width

    def names(self, row: _Row) -> list[str]:
        """Return a row's cells as names: without the mark, if it is a comment."""
        if not row.comment:
            return row.cells
        first = row.cells[0].lstrip("#/%").strip()
        if first or (self.syntax.delimiter == " " and len(row.cells) != self.width):
            return [first, *row.cells[1:]] if first else row.cells[1:]
        return row.cells

    def _named_header(self, wanted: list[set[str]]) -> int | None:
        """Find the row that names the coordinates."""
        found = []
        for position, row in enumerate(self.rows[: self.first + 1]):
            names = self.names(row)
            by_number = names == [str(column) for column in range(len(names))]  # as pandas writes an array
            keys = {fold(name) for name in names if by_number or not is_number(name)}
            has_coordinates = any(keys >= some for some in wanted) or conventional_sets(names)
            if has_coordinates and (self.fits(row) or not row.comment):
                found.append((self.fits(row), not row.comment, position))
        return max(found)[2] if found else None

    def header(self) -> int | None:
        """Return the position of the header: it names the coordinates, or is the fullest row of words."""
        if self.named is not None:
            return self.named
        found: list[tuple[int, int, int]] = []
        for position, row in enumerate(self.rows[: self.first]):
            filled = sum(map(bool, row.cells))
            is_words = 2 * sum(row.numbers) < filled and not (found and self.is_units(row))
            if is_words and not row.comment and self.fits(row) and 2 * filled > len(row.cells):
                found.append((filled, position if self.body else -position, position))
        return max(found)[2] if found else None

    def is_units(self, row: _Row) -> bool:
        """Tell a row of units from a point whose numbers are missing, which must be reported."""
        if any(row.numbers):
            return False
        if not any(cell.strip("-") for cell in row.cells):
            return True
        aligned = len(row.cells) == self.width and self.body
        cells = [row.cells[column] for column in self.numeric] if aligned else row.cells
        if set(cells) - {""} == {"-"}:  # the numbers have no units, but other columns may
            cells = row.cells
        units = [_UNIT.fullmatch(cell) is not None for cell in cells if cell.strip("-")]
        return any(units) and 2 * sum(units) >= len(units) + (cells is row.cells)


def _rows(syntax: Syntax, block: bytes) -> list[_Row]:
    """Return the first rows that aren't empty. Comments are among them, but don't count to the limit."""
    rows: list[_Row] = []
    count = size = 0
    for line, record in syntax.records(syntax.tidy(block)):
        cells = syntax.fields(record)
        if not any(cells):
            continue
        rows.append(_Row(line, record, cells, list(map(is_number, cells)), starts_comment(cells[0])))
        count += not rows[-1].comment
        size += len(cells) * (not rows[-1].comment)
        if count >= _SAMPLE_ROWS or (size > _SAMPLE_CELLS and count > 5) or len(rows) > 10 * _SAMPLE_ROWS:
            break
    return rows


def _used(cells: list[str]) -> int:
    """Return the number of cells up to the last that isn't empty."""
    return next((count for count in range(len(cells), 0, -1) if cells[count - 1]), 0)


def _wanted(request: ReadRequest) -> list[set[str]]:
    """Return the sets of names, beside the conventional ones, that would mark a row as the header."""
    coords = request.coords
    if isinstance(coords, str):
        coords = re.split("[,:]", re.sub("[^,]*=", "", coords))
    elif isinstance(coords, Mapping):
        coords = list(coords.values())
    candidates = [coords, request.like and request.like.names]
    return [{fold(str(name)) for name in names} for names in candidates if isinstance(names, list | tuple) and names]


def sniff(block: bytes, extension: str, request: ReadRequest) -> Dialect:
    """Return the dialect of the file that starts with `block`."""
    start = block[: block.find(b"\n", _SAMPLE_BYTES) + 1 or None]
    wanted = _wanted(request)
    present = [delimiter for delimiter in DELIMITERS if delimiter.encode() in start or delimiter == " "]
    samples = []
    for delimiter in present:
        samples.append(_Sample(start, delimiter, wanted))
        if delimiter in ",;" and samples[-1].body and samples[-1].score[0] and samples[-1].width > 1:
            break  # a header that names the coordinates and fits the rows leaves no doubt
    sample = max(samples, key=lambda some: some.score)
    if not sample.rows:
        raise InputError("the file is empty")
    is_cloud = extension in CLOUD_EXTENSIONS
    top = next((row for row in sample.rows if not row.comment), sample.rows[0])
    has_count = is_cloud and _used(top.cells) == 1 and re.fullmatch("[0-9]{1,18}", top.cells[0])
    header = sample.header()
    if header is not None:
        dialect = _with_header(sample, header)
        if has_count:  # which may come after a header that is a comment
            dialect = dialect._replace(skip=max(dialect.skip, top.line + 1))
    else:
        dialect = _without_header(sample, top.line + 1 if has_count else 0, is_cloud)
    return _with_rows(dialect, sample.rows)._replace(promised=int(top.cells[0]) if has_count else None)


def _with_header(sample: _Sample, header: int) -> Dialect:
    row = sample.rows[header]
    names = sample.names(row)
    if sample.body and sample.fits(row):
        names = (names + [""] * sample.width)[: sample.width]
    below = (other for other in sample.rows[header + 1 :] if not other.comment)
    last = [row, *itertools.takewhile(sample.is_units, below)][-1]
    skip = last.line + last.record.count(b"\n")
    return Dialect(sample.syntax, names, skip, header_line=row.line + 1, has_units=last is not row)


def _without_header(sample: _Sample, skip: int, is_cloud: bool) -> Dialect:
    for position, row in enumerate(sample.rows):
        # A short or long first row of numbers is a broken row, to be reported, and not a title.
        has_numbers = row.numbers[0] or 2 * sum(row.numbers) > sum(map(bool, row.cells))
        if row.line >= skip and (position == sample.first or (has_numbers and not row.comment)):
            used = max(_used(other.cells) for other in sample.body or [row])
            axes = ["x", "y", "z"][: used if is_cloud else 0]
            names = axes + [f"c{column}" for column in range(len(axes), used)]
            return Dialect(sample.syntax, names + [""] * (sample.width - used), row.line)
    if skip:
        return Dialect(sample.syntax, ["x", "y", "z"], skip)
    raise InputError("the first lines have neither a header nor rows of numbers; is this a table of points?")


def _with_rows(dialect: Dialect, rows: list[_Row]) -> Dialect:
    """Add what the rows of data tell, and name the columns that have no name."""
    syntax, width = dialect.syntax, len(dialect.names)
    data = [row for row in rows if row.line >= dialect.skip and not row.comment and len(row.cells) == width]
    names = [name or f"c{column}" for column, name in enumerate(dialect.names)]
    check_names(names)
    unnamed = [column for column, name in enumerate(dialect.names) if not name]
    text = b"".join(row.record for row in data)
    if syntax.delimiter == "\t" and syntax.whole_records(text)[1]:
        syntax = Syntax("\t", quoted=False)  # tab-separated files often have no quoting
    return dialect._replace(
        syntax=syntax,
        names=names,
        mark=syntax.decimal_mark(text),
        padded=_is_padded(syntax, [row.record for row in data]),
        unused=tuple(names[column] for column in unnamed if not any(row.cells[column] for row in data)),
    )


def _is_padded(syntax: Syntax, records: list[bytes]) -> bool:
    """Tell whether most rows have spaces beside a delimiter or at an end, outside quotes."""
    if syntax.delimiter == " ":
        return False
    delimiter = re.escape(syntax.delimiter).encode()
    padding = re.compile(b"(?<![^%s]) | (?![^%s\n])" % (delimiter, delimiter))
    return 2 * sum(bool(padding.search(re.sub(b'"[^"]*"', b"q", record))) for record in records) > len(records)
