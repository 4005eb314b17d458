"""The one step that guesses: from the head of a file, its delimiter, its header and its first row."""

import itertools
import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kdstore.common.numbers import is_number
from kdstore.errors import InputError
from kdstore.io.columns.angles import is_angle
from kdstore.io.layout import names_coordinates
from kdstore.io.meaning import NOTHING
from kdstore.io.model import ReadRequest
from kdstore.io.tables import check_names
from kdstore.io.text.exported import exported_names
from kdstore.io.text.syntax import COMMENT, COUNT, DELIMITERS, Syntax
from kdstore.io.text.units import are_units, units_by_name
from kdstore.io.text_options import PLACEHOLDERS

_SAMPLE_ROWS = 200
_SAMPLE_CELLS = 10_000  # a few wide rows tell as much as many narrow ones
_SAMPLE_BYTES = 1 << 19  # well short of the end of the head, which may cut a quoted field
_SAMPLE_COMMENTS = 2000  # catalogues open with pages of them
_BLANKS = ("", "-", *PLACEHOLDERS)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 and 1.234 may be either


class Dialect(NamedTuple):
    syntax: Syntax
    names: list[str]  # one for each field of a row
    skip: int  # lines before the first row
    header_line: int | None = None
    mark: str | None = None  # the decimal mark, once something tells
    units: Mapping[str, str] = NOTHING  # by column, from a row under the header
    promised: int | None = None  # the number of points, if the file gives it
    unused: tuple[str, ...] = ()  # columns with no name and no values, as a trailing delimiter makes
    padded: bool = False  # fields have spaces around them
    exported: bool = False  # the file is in the style that kdstore writes
    may_be_unquoted: bool = False  # a misplaced quote would show that quotes are ordinary characters


class _Row(NamedTuple):
    line: int  # how many lines come before it
    record: bytes
    fields: list[str]  # as they are written
    cells: list[str]  # without quotes and padding
    numbers: set[int]  # the columns that hold one
    comment: bool


class _Sample:
    """The first rows of a file as one delimiter would split them."""

    def __init__(self, head: bytes, syntax: Syntax, request: ReadRequest) -> None:
        self.syntax, self.rows = syntax, _rows(head, syntax, request.text.skip_rows or 0)
        self.plain = [row for row in self.rows if not row.comment] or self.rows
        counted = [row for row in self.plain if row.numbers] or self.plain
        self.width = Counter(len(row.cells) for row in reversed(counted)).most_common(1)[0][0]
        self.body = [row for row in counted if row.numbers and len(row.cells) == self.width]
        votes = Counter(column for row in self.body for column in row.numbers)
        self.numeric = {column for column in votes if 2 * votes[column] > len(self.body)}  # mostly numbers
        # The header is no later than the first row of data, and given `skip_rows` no title comes before it.
        last = next(filter(self.is_data, self.rows), self.rows[-1]) if request.text.skip_rows is None else self.plain[0]
        self.top = [row for row in self.rows if row.line <= last.line]
        named = [row for row in self.top if names_coordinates(self.names(row), request)]
        named = [row for row in reversed(named) if self.fits(row) or not row.comment]
        self.named = max(named, key=lambda row: (self.fits(row), not row.comment), default=None)
        share = sum(len(row.numbers) / _filled(row) for row in self.body) / len(self.plain)
        fits = self.named is not None and self.fits(self.named)
        is_wide = self.width > 1 or names_coordinates(["c0"], request) or bool(request.like and request.like.dim == 1)
        # The best delimiter gives a header that names the coordinates, or else room for them and the most numbers.
        self.score = (
            fits,
            is_wide,
            round(share, 6),
            syntax.delimiter != request.text.decimal,
            self.width > 1,
            bool(named),
        )

    def is_data(self, row: _Row) -> bool:
        if row.comment and (0 in self.numeric or not row.cells[0].strip("#/%")):
            return False
        return len(row.cells) == self.width and 2 * len(row.numbers & self.numeric) > len(self.numeric)

    def names(self, row: _Row) -> list[str]:
        """Return a row's cells as names: without the mark, if it is a comment."""
        if not row.comment:
            return row.cells
        if first := row.cells[0].lstrip("#/%").strip():
            return [first, *row.cells[1:]]
        return row.cells[1:] if self.syntax.delimiter == " " and len(row.cells) != self.width else row.cells

    def fits(self, row: _Row) -> bool:
        """Tell whether `row` has a name for each field, give or take trailing delimiters."""
        names = self.names(row)
        if len(names) == self.width or not self.body:
            return True
        return _used(names) <= self.width and all(_used(other.cells) <= _used(names) for other in self.body)

    def is_words(self, row: _Row) -> bool:
        """Tell whether `row` has a word above each column of numbers. A point that lacks its numbers doesn't."""
        blank = {column for column, cell in enumerate(row.cells) if cell in _BLANKS}
        is_named = not (blank & self.numeric) - {0} and 2 * len(row.numbers) < len(row.cells) - len(blank)
        return is_named and not row.comment and self.fits(row) and not self.is_data(row)

    def is_units(self, row: _Row) -> bool:
        numeric = self.numeric if len(row.cells) == self.width else ()
        return not row.numbers and (_is_rule(row) or are_units(row.cells, numeric))

    def is_title(self, row: _Row) -> bool:
        """With no header to go by, a title is words where every row starts with a number."""
        is_word = 0 not in row.numbers and row.cells[0] not in _BLANKS
        return is_word and 0 in self.numeric and 2 * len(row.numbers) <= _filled(row)

    def header(self, is_stated: bool) -> _Row | None:
        """Return the header: it names the coordinates, or is the fullest row of words that isn't their units."""
        words = [row for row in self.top if self.is_words(row)]
        words = words[:1] + [row for row in words[1:] if self.body and not self.is_units(row)]
        first, *others = self.plain
        if self.named or words or is_stated:
            return self.named or max(reversed(words), key=_filled, default=first)
        start = 0 if first.cells[0] else 1  # pandas numbers the columns of an array, after its index
        if others and first.cells[start:] == [str(column) for column in range(max(self.width - start, 2))]:
            if all("." in cell or not cell for row in others for cell in row.cells[start:]):
                return first  # no point in this file has whole numbers written so
            option = "header=True (--header)"
            warnings.warn(f"line {first.line + 1} is read as a point; if it is a header, pass {option}", stacklevel=2)
        return None


def is_coordinate(cell: str) -> bool:
    return is_number(cell) or is_angle(cell)


def _rows(head: bytes, syntax: Syntax, skipped: int) -> list[_Row]:
    rows: list[_Row] = []
    count = size = length = 0
    for line, record in syntax.records(head):
        fields = syntax.fields(record)
        cells = [syntax.unquoted(field).strip() for field in fields]
        if any(cells):
            comment = COMMENT.match(cells[0]) is not None and not record.startswith(syntax.quote.encode())
            numbers = {column for column, cell in enumerate(cells) if is_coordinate(cell)}
            rows.append(_Row(skipped + line, record, fields, cells, numbers, comment))
            if not comment:
                count, size, length = count + 1, size + len(cells), length + len(record)
        is_enough = count >= _SAMPLE_ROWS or (size > _SAMPLE_CELLS and count > 5)
        if is_enough or length > _SAMPLE_BYTES or len(rows) > _SAMPLE_COMMENTS:
            break
    return rows or [_Row(skipped, b"", [""], [""], set(), False)]


def _used(cells: list[str]) -> int:
    """Return the number of cells up to the last that isn't empty."""
    return next((count for count in range(len(cells), 0, -1) if cells[count - 1]), 0)


def _filled(row: _Row) -> int:
    return sum(map(bool, row.cells))


def _is_rule(row: _Row) -> bool:
    return not "".join(row.cells).strip("-=+ ")


def sniff(head: bytes, is_cloud: bool, request: ReadRequest) -> Dialect:
    """Return the dialect of a file. `head` is its first block, less the lines of `skip_rows`."""
    options, sample = request.text, _best_sample(head, request)
    syntax, first = sample.syntax, sample.plain[0]
    header = None if options.header is False else sample.header(bool(options.header))
    is_alone = _used(first.cells) == 1 if is_cloud else len(first.cells) == 1 < sample.width
    has_count = is_alone and COUNT.fullmatch(first.cells[0]) and (is_cloud or not header or header.comment)
    rows = [row for row in sample.rows if not row.comment or sample.is_data(row)]
    rows = [row for row in rows if not (has_count and row is first) and (not header or row.line > header.line)]
    below = rows
    if header:
        if len(rows) > 1 and not rows[0].numbers and _is_rule(rows[1]) and b"---" in rows[1].record:
            rows = rows[2:]  # whatever stands between the names and a rule is units
        rows = list(itertools.dropwhile(sample.is_units, rows))
    elif not (sample.body or options.header is False):
        raise InputError("the first lines have neither a header nor rows of numbers; is this a table of points?")
    elif options.header is None and options.skip_rows is None:
        rows = list(itertools.dropwhile(sample.is_title, rows))
    above = [row for row in sample.rows if not rows or row.line < rows[0].line]
    above = [row for row in above if row is header or not row.comment or not header]
    skip = above[-1].line + len(above[-1].record.splitlines()) if above else options.skip_rows or 0

    exact = exported_names(syntax, header.record, [row.fields for row in rows]) if header and not header.line else None
    names, unused = _columns(sample, header, exact, rows, is_cloud)
    padded = sum(any(field != field.strip(" ") for field in row.fields) for row in rows)
    return Dialect(
        syntax,
        names,
        skip,
        header.line + 1 if header else None,
        options.decimal,
        promised=int(first.cells[0]) if has_count else None,
        unused=unused,
        units=units_by_name(names, [row.cells for row in below[: len(below) - len(rows)] if header]),
        padded=2 * padded > len(rows),
        exported=exact is not None and options.decimal != ",",
        may_be_unquoted=syntax.delimiter == "\t" and not options.quote and not (header and b'"' in header.record),
    )


def _best_sample(head: bytes, request: ReadRequest) -> _Sample:
    options = request.text
    present = [some for some in DELIMITERS if some == " " or (some.encode() in head and some != options.quote)]
    samples = []
    for delimiter in [options.delimiter] if options.delimiter else present:
        samples.append(sample := _Sample(head, Syntax(delimiter, options.quote or '"'), request))
        if sample.named and sample.fits(sample.named) and sample.body and sample.width > 1:
            break  # a header that names the coordinates and fits the rows leaves no doubt
    best = max(samples, key=lambda some: some.score)
    if not best.rows[0].record:
        raise InputError("the file is empty" + (f" after line {options.skip_rows}" if options.skip_rows else ""))
    return best


def _columns(
    sample: _Sample, header: _Row | None, exact: list[str] | None, rows: list[_Row], is_cloud: bool
) -> tuple[list[str], tuple[str, ...]]:
    """Return a name for each field of a row, and those of the fields that have neither a name nor values."""
    if header:
        given = exact or sample.names(header)
        width = sample.width if sample.body and sample.fits(header) else len(given)
    else:  # only fields at the end go unused, as the others have their position for a name
        width = sample.width if rows else 3
        used = max((_used(row.cells) for row in rows), default=width)
        given = ["xyz"[column] if is_cloud and column < 3 else f"c{column}" for column in range(used)]
    given = (given + [""] * width)[:width]
    names = [name or f"c{column}" for column, name in enumerate(given)]
    check_names(names)
    unnamed = [column for column in range(width) if not given[column]]
    full = [row.cells for row in rows if len(row.cells) == width]
    return names, tuple(names[column] for column in unnamed if not any(cells[column] for cells in full))


def with_mark(dialect: Dialect, block: bytes, coordinates: Sequence[str]) -> Dialect:
    """Return `dialect` with the decimal mark that `block` shows, if it has none yet.

    Coordinates are surely numbers, so they decide. Elsewhere 1,10 may be a list, and counts only beside
    coordinates with commas, or between semicolons, which are used because the comma is taken.
    """
    syntax = dialect.syntax
    comma = syntax.quote.encode() if syntax.delimiter == "," else b","  # a sign of one inside a field
    if dialect.mark or not (b"." in block or comma in block):
        return dialect
    records = (record for _, record in syntax.records(block) if b"." in record or comma in record)
    count = min(_SAMPLE_ROWS, _SAMPLE_CELLS // len(dialect.names))
    rows = [dict(zip(dialect.names, syntax.cells(record), strict=False)) for record in itertools.islice(records, count)]
    own = [row.get(name, "") for row in rows for name in coordinates]
    every = [cell for row in rows for cell in row.values()]
    witnesses = [
        itertools.filterfalse(_THOUSANDS.fullmatch, own),
        itertools.filterfalse(_THOUSANDS.fullmatch, every if syntax.delimiter == ";" or "," in "".join(own) else []),
        every if syntax.delimiter == ";" else [cell for cell in own if "." in cell],
    ]
    for cells in map(list, witnesses):
        commas, points = (sum(mark in cell and is_number(cell) for cell in cells) for mark in ",.")
        if commas or points:
            return dialect._replace(mark="," if commas > points else ".")
    return dialect
