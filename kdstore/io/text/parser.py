"""Parses the rows of delimited text, a block at a time.

Arrow does the parsing. Only a block that it can't take as it stands is searched for empty rows and comments,
and only an error makes Python walk through the rows, to find the line.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.csv

from kdstore.common.arrow import null_mask, raw_values, whole
from kdstore.common.messages import counted, show
from kdstore.common.numbers import is_number
from kdstore.errors import InputError
from kdstore.io.arrays import EXACT_LIMIT
from kdstore.io.model import Cells, LineError, RawChunk, ReadRequest, spans
from kdstore.io.text.decoding import MAX_RECORD_BYTES, count_lines, too_long
from kdstore.io.text.dialect import Dialect, is_coordinate, with_mark
from kdstore.io.text.exported import are_quoted, unescaped
from kdstore.io.text.syntax import COMMENT, COUNT, pattern
from kdstore.io.text_options import NO_QUOTE, spelt

_TOTAL = re.compile(rb"\W*(grand )?(total|sum)", re.IGNORECASE)
_TOTAL_ERROR = 1e-4  # a spreadsheet shows its sums rounded
_COMMENT_LINE = "[ \t]*+(?:{q}(?=(?:[^{q}\r\n]|{q}{q})*+{q}))?(?:#|//|%)[^\r\n]*+"  # a spreadsheet may have quoted it
# A line that may be an empty row, a comment or a count, as group 1; or else a quoted field, to be stepped over.
_ODD = "(?<![^\r\n])((?:[{d} \t\x1a]|{q}{q})++|" + _COMMENT_LINE + "|[0-9]++[{d} ]*+)(?=[\r\n])"
_ODD_OR_QUOTED = _ODD + "|(?<![^{d}\r\n]){quoted}"
_SKIP = "skip_rows=N (--skip-rows N)"
_UNLESS_PLAIN = f"if quotes are ordinary characters, pass {spelt('quote', 'none')}"


def text_batches(
    blocks: Iterator[bytes], dialect: Dialect, request: ReadRequest, coordinates: Sequence[str], others: Sequence[str]
) -> Iterator[RawChunk]:
    """Parse `blocks`, the lines that follow the `dialect.skip` first."""
    parser = _BlockParser(dialect, request, coordinates, others)
    for block in parser.record_blocks(blocks):
        yield from parser.parse(block)
    rows = parser.rows
    if parser.promised is not None and parser.promised != rows:
        mismatch = f"the file says that it has {parser.promised:,} points, but it has {rows:,}"
        if rows < parser.promised:
            raise InputError(f"{mismatch}; if it isn't cut short, correct the count or skip it with {_SKIP}")
        if request.notify:
            request.notify(f"{mismatch}; all of them were read")
    if rows == 0:
        yield RawChunk({name: Cells(pa.nulls(0, pa.string()), ".") for name in (*coordinates, *others)})


class _BlockParser:
    def __init__(
        self, dialect: Dialect, request: ReadRequest, coordinates: Sequence[str], others: Sequence[str]
    ) -> None:
        self.dialect, self.syntax, self.options = dialect, dialect.syntax, request.text
        self.coordinates, self.others = coordinates, others
        self.missing = [str(spelling) for spelling in request.text.missing or ()]
        self.line, self.promised = dialect.skip + 1, dialect.promised  # `line` is the first of the block in hand
        self.chunk_bytes, self.rows = request.chunk_bytes, 0
        self.positions = {name: position for position, name in enumerate(dialect.names)}
        self.quoted: dict[int, bool] = {}  # by position, for the columns that have had a value
        self.sums = np.zeros(len(coordinates))

    def record_blocks(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        """Cut `blocks` again, so that no quoted field spans two. Parse each before asking for the next.

        Tab-separated files often have no quoting. That is `undecided` until some field starts with a quote.
        """
        held, undecided = b"", self.dialect.may_be_unquoted
        for more in itertools.chain(blocks, [b""]):
            waited, block = bool(held), held + more
            records, held = self.syntax.whole_records(block)
            is_stuck = len(held) > len(more)  # a whole further block hasn't closed the quote
            if is_stuck and not undecided:
                raise LineError(
                    f"line {self.line + count_lines(records)} has a field that starts with a quote "
                    f"but doesn't end with one; close the quote and double any inside it, or {_UNLESS_PLAIN}"
                )
            if is_stuck:
                self.syntax, records, held = self.syntax._replace(quote=NO_QUOTE), block, b""
            elif held and undecided and not waited:  # the quotes before that one may be ordinary too
                records, held = b"", block
            if undecided and b'"' in records:
                undecided = not re.search(rb'"(?<![^\t\r\n ]")', records)
            if records:
                yield records

    def parse(self, block: bytes) -> Iterator[RawChunk]:
        self.dialect = with_mark(self.dialect._replace(syntax=self.syntax), block, self.coordinates)
        syntax, first, lines = self.syntax, self.line, count_lines(block)
        table = self._read_numbers(block)
        if table is None:
            odd = pattern(syntax, _ODD_OR_QUOTED if syntax.has_quotes(block) else _ODD)
            block = odd.sub(self._unless_skipped, block)
            table = self._read_numbers(block)
        if table is None:
            table = self._read(block, pa.string(), syntax.quote)  # `parse_coordinates` will say what is wrong
        if table is None:
            raise self._ragged(block)
        rows = len(table)

        def line_of(start: int, row: int) -> int:
            offsets = (offset for offset, _ in syntax.records(block))
            return first + (start + row if rows == lines else next(itertools.islice(offsets, start + row, None), 0))

        if rows < lines and syntax.has_quotes(block) and not self.options.quote:
            self._check_swallowed(block, rows)
        self._check_rows(block, table, functools.partial(line_of, 0))
        if self.dialect.exported:
            unseen = [name for name in self.others if self.positions[name] not in self.quoted]
            self.quoted |= are_quoted(syntax, block, {self.positions[name]: whole(table[name]) for name in unseen})
        self.line, self.rows = first + lines, self.rows + rows
        for start, stop in spans(rows, table.nbytes / rows, self.chunk_bytes) if rows else ():
            columns = {name: self._column(name, table[name][start:stop]) for name in (*self.coordinates, *self.others)}
            yield RawChunk(columns, functools.partial(line_of, start))

    def _column(self, name: str, column: pa.ChunkedArray) -> np.ndarray | Cells:
        array, quoted = whole(column), self.quoted.get(self.positions[name], False)
        if array.type == pa.float64():
            return raw_values(array)
        array = unescaped(array) if quoted else array
        if self.dialect.padded or self.missing:
            from kdstore.io.columns.cells import trim, without

            array = trim(array) if self.dialect.padded else array
            array = without(array, self.missing) if self.missing else array
        return Cells(array, self.dialect.mark, quoted, placeholders=self.options.missing is None)

    def _read(self, block: bytes, coordinate_type: pa.DataType, quote: str) -> pa.Table | None:
        # Arrow's threads may drop their input after the call returns. Were it a Python object, and the
        # interpreter exiting by then, the process would abort. So they get a copy of their own.
        copy = pa.allocate_buffer(len(block))
        memoryview(copy).cast("B")[:] = block
        size = MAX_RECORD_BYTES
        while b"\r" in block[size - 1 :: size]:  # Arrow drops the LF of a CR LF that it cuts, even inside quotes
            size += 1
        types = dict.fromkeys([*self.others, *self.dialect.unused], pa.string())
        types.update(dict.fromkeys(self.coordinates, coordinate_type))
        has_quotes = quote != NO_QUOTE and quote.encode() in block
        try:
            return pyarrow.csv.read_csv(
                pa.BufferReader(copy),
                pyarrow.csv.ReadOptions(column_names=self.dialect.names, block_size=size),
                pyarrow.csv.ParseOptions(
                    delimiter=self.syntax.delimiter, quote_char=has_quotes and quote, newlines_in_values=has_quotes
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=types,
                    include_columns=list(types),
                    null_values=[""],
                    strings_can_be_null=True,
                    quoted_strings_can_be_null=not self.dialect.exported,
                    decimal_point=self.dialect.mark or ".",
                    check_utf8=False,
                ),
            )
        except pa.ArrowInvalid:
            return None

    def _read_numbers(self, block: bytes) -> pa.Table | None:
        """Parse the coordinates straight to floats, if they are all there and none can have been rounded."""
        table = self._read(block, pa.float64(), self.syntax.quote)
        if table is None:
            return None
        absent = [float(text.replace(",", ".")) for text in self.missing if text.isascii() and is_number(text)]
        for piece in (piece for name in self.coordinates for piece in table[name].chunks):
            values = raw_values(piece)
            if piece.null_count or (np.abs(values) >= EXACT_LIMIT).any() or (absent and np.isin(values, absent).any()):
                return None
        return table

    def _unless_skipped(self, match: re.Match[bytes]) -> bytes:
        """Return nothing for an empty row, a comment or a count of points, and anything else as it is."""
        if match[1] is None:
            return match[0]
        cells = self.syntax.cells(match[1].replace(b"\x1a", b"") + b"\n")
        if self.promised is not None and cells and COUNT.fullmatch(cells[0]):
            self.promised += int(cells[0])  # a .pts file may hold several scans, each after its count
            return b""
        return match[0] if any(cells) and not self._is_comment(cells) else b""

    def _is_comment(self, cells: list[str]) -> bool:
        positions = [self.positions[name] for name in self.coordinates]
        if not COMMENT.match(cells[0]):
            return False
        if 0 in positions:
            return True
        # "#ff0000" or "#1 Well" may be a value: it is, if the rest looks like a row.
        if len(cells) == len(self.dialect.names) and cells[0].strip("#/%"):
            return not any(map(is_coordinate, cells))
        return not all(position < len(cells) and is_coordinate(cells[position]) for position in positions)

    def _ragged(self, block: bytes) -> InputError:
        width = len(self.dialect.names)
        for offset, record in self.syntax.records(block):
            if len(record) > MAX_RECORD_BYTES:
                return too_long(self.line + offset)
            if (found := len(self.syntax.fields(record))) != width:
                owner = "the header has" if self.dialect.header_line else "the other rows have"
                fix = "quote any value that holds the delimiter" if found > width else "add the missing fields"
                if self.syntax.has_quotes(record):
                    fix += f", or {_UNLESS_PLAIN}"
                elif self.line + offset == self.dialect.skip + 1:
                    fix += f", or if it is no row, pass {_SKIP} to start further down"
                return LineError(
                    f"line {self.line + offset} has {counted(found, 'field')}, but {owner} {width}, "
                    f"{self.syntax.describe()}: {show(record.decode().rstrip())}; {fix}"
                )
        return too_long(self.line)

    def _check_swallowed(self, block: bytes, rows: int) -> None:
        """Refuse a quoted field whose lines would be points if its quotes were ordinary characters."""
        plain = self._read(block, pa.float64(), NO_QUOTE)
        if plain is not None and len(plain) > rows:
            offset = next(offset for offset, record in self.syntax.records(block) if len(record.splitlines()) > 1)
            raise LineError(
                f'line {self.line + offset} opens a quote (") that takes in lines which look like rows; '
                f"""{_UNLESS_PLAIN}, and otherwise {spelt("quote", '"')}"""
            )

    def _check_rows(self, block: bytes, table: pa.Table, line_of: Callable[[int], int]) -> None:
        for name in self.dialect.unused:
            if table[name].null_count < len(table):
                from kdstore.io.columns.cells import trim

                if len(filled := np.flatnonzero(~null_mask(trim(whole(table[name]))))):
                    raise LineError(
                        f"line {line_of(int(filled[0]))} has {show(table[name][filled[0]].as_py())} in a field "
                        "that has no name and is empty in the first rows; name it in a header, or remove the value"
                    )
        if len(table) and table[self.coordinates[0]].type == pa.float64():
            # A spreadsheet's row of totals. The label alone won't do: there are places called Total.
            last = np.array([table[name][-1].as_py() for name in self.coordinates])
            with np.errstate(all="ignore"):
                self.sums += [sum(raw_values(piece).sum() for piece in table[name].chunks) for name in self.coordinates]
                is_sum = last.any() and np.allclose(self.sums - last, last, rtol=_TOTAL_ERROR)
            if is_sum and _TOTAL.match(block.rstrip().splitlines()[-1]):
                raise LineError(f"line {line_of(len(table) - 1)} is a row of totals, not a point; remove it")
