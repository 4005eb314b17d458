"""Delimited text, a block at a time.

Arrow parses each block. Only a block that it can't take as it stands is searched for empty rows and
comments, and only an error makes Python walk through the rows, to find the line.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from kdstore.common.arrow import null_mask, raw_values, whole
from kdstore.common.messages import show
from kdstore.errors import InputError
from kdstore.io.arrays import EXACT_LIMIT
from kdstore.io.layout import conventional_sets
from kdstore.io.model import Cells, Layout, RawChunk, ReadRequest, TablePart
from kdstore.io.text.decoding import MAX_LINE_BYTES, count_lines, line_blocks
from kdstore.io.text.dialect import CLOUD_EXTENSIONS, DELIMITERS, Dialect, sniff
from kdstore.io.text.syntax import Syntax, is_number, starts_comment

_TOTAL = re.compile(rb"\W*(grand )?(total|sum)", re.IGNORECASE)


def open_text(file: Any, extension: str, request: ReadRequest) -> TablePart:
    blocks = line_blocks(file, request.text.encoding)
    start = next(blocks, b"")
    dialect = sniff(start, extension, request)
    names = [name for name in dialect.names if name not in dialect.unused]
    declared = None
    if extension in CLOUD_EXTENSIONS and len(names) >= 3 and not conventional_sets(names):
        declared = Layout("flat", 3, tuple(names[:3]))
    body = itertools.chain([start.split(b"\n", dialect.skip)[-1]], blocks)
    return TablePart(
        names,
        functools.partial(text_batches, body, dialect, request),
        note=_describe(dialect),
        declared=declared,
        headerless=dialect.header_line is None,
    )


def _describe(dialect: Dialect) -> str:
    facts = [f"text separated by {DELIMITERS[dialect.syntax.delimiter]}"]
    if dialect.mark == ",":
        facts.append("decimal commas")
    if dialect.header_line:
        facts.append(f"header on line {dialect.header_line}")
    else:
        facts.append(f"no header, rows from line {dialect.skip + 1}")
    if dialect.has_units:
        facts.append(f"units on line {dialect.skip}")
    return ", ".join(facts)


def text_batches(
    blocks: Iterator[bytes], dialect: Dialect, request: ReadRequest, coordinates: Sequence[str], others: Sequence[str]
) -> Iterator[RawChunk]:
    """Parse `blocks`, the lines that follow the `dialect.skip` first."""
    parser = _Parser(dialect, coordinates, others)
    rows = 0
    # A one-digit field and its delimiter take four times the room once parsed.
    for block, line, lines in _record_blocks(blocks, dialect, max(request.chunk_bytes // 4, 1)):
        batch, count = parser.parse(block, line, lines)
        rows += count
        if count:
            yield batch
    if parser.promised not in (None, rows):
        mismatch = f"the file says that it has {parser.promised:,} points, but it has {rows:,}"
        if rows < (parser.promised or 0):
            raise InputError(f"{mismatch}; if it isn't cut short, correct or remove the count")
        if request.notify:
            request.notify(f"{mismatch}; all of them were read")
    if rows == 0:
        yield RawChunk({name: Cells(pa.nulls(0, pa.string()), ".") for name in (*coordinates, *others)})


def _resized(blocks: Iterator[bytes], size: int) -> Iterator[bytes]:
    """Join or cut blocks of lines to about `size` bytes."""
    held: list[bytes] = []
    room = size
    for block in blocks:
        start = 0
        while len(block) - start >= room:
            stop = block.index(b"\n", start + room - 1) + 1
            yield b"".join([*held, block[start:stop]])
            held, room, start = [], size, stop
        held.append(block[start:])
        room -= len(block) - start
    yield b"".join(held)


def _record_blocks(blocks: Iterator[bytes], dialect: Dialect, size: int) -> Iterator[tuple[bytes, int, int]]:
    """Yield tidy blocks of whole records, each with the number of its first line and its count of lines."""
    line, rest = dialect.skip + 1, b""
    for raw in _resized(blocks, size):
        block, rest = dialect.syntax.whole_records(rest + raw)
        lines = count_lines(block)
        if block:
            yield block, line, lines
        line += lines
        if len(rest) > MAX_LINE_BYTES:
            break
    if rest:
        raise InputError(
            f"line {line} has a field that starts with a quote (\") but doesn't end with one within 1 MiB; "
            'close the quote, and write a quote inside such a field as ""'
        )


class _Parser:
    def __init__(self, dialect: Dialect, coordinates: Sequence[str], others: Sequence[str]) -> None:
        self.dialect, self.coordinates, self.others = dialect, coordinates, others
        self.mark, self.promised = dialect.mark, dialect.promised
        self.sums = np.zeros(len(coordinates))
        self.positions = [dialect.names.index(name) for name in coordinates]

    def parse(self, block: bytes, line: int, lines: int) -> tuple[RawChunk, int]:
        """Return the batch for a block that starts at `line`, and its number of rows."""
        syntax = self.dialect.syntax
        if self.mark is None and syntax.delimiter != "," and (b"," in block or b"." in block):
            self.mark = syntax.decimal_mark(block)
        table = self._read_numbers(block)
        if table is None:
            block = syntax.odd_lines().sub(self._unless_skipped, block)
            table = self._read_numbers(block)
        if table is None:
            try:
                table = self._read(block, pa.string())  # the coordinates' own parser will say what is wrong
            except pa.ArrowInvalid as error:
                raise self._ragged(block, line) from error

        line_of = _line_finder(syntax, block, line) if len(table) < lines else line.__add__
        for name in self.dialect.unused:
            if table[name].null_count < len(table):
                self._check_unused(name, whole(table[name]), line_of)
        columns = {name: self._column(whole(table[name])) for name in (*self.coordinates, *self.others)}
        if len(table) and table[self.coordinates[0]].type == pa.float64():
            self._check_total(block, [columns[name] for name in self.coordinates], line_of)
        return RawChunk(columns, line_of), len(table)

    def _check_total(self, block: bytes, axes: list[Any], line_of: Callable[[int], int]) -> None:
        """Refuse a spreadsheet's row of totals. The label alone won't do: there are places called Total."""
        with np.errstate(all="ignore"):
            self.sums += [axis.sum() for axis in axes]
            last = np.array([axis[-1] for axis in axes])
            is_sum = last.any() and np.allclose(self.sums - last, last, rtol=1e-4)
        if is_sum and _TOTAL.match(block.rstrip().rpartition(b"\n")[2]):
            raise InputError(f"line {line_of(len(axes[0]) - 1)} is a row of totals, not a point; remove it")

    def _column(self, array: pa.Array) -> np.ndarray | Cells:
        if array.type == pa.float64():
            return raw_values(array)
        if self.dialect.padded:
            from kdstore.io.columns.cells import trim

            array = trim(array)
        return Cells(array, self.mark or ".")

    def _read(self, block: bytes, coordinate_type: pa.DataType) -> pa.Table:
        syntax = self.dialect.syntax
        # Arrow's threads may drop their input after the call returns. Were it a Python object, and the
        # interpreter exiting by then, the process would abort. So they get a copy of their own.
        copy = pa.allocate_buffer(len(block))
        memoryview(copy).cast("B")[:] = block
        types = dict.fromkeys([*self.others, *self.dialect.unused], pa.string())
        types.update(dict.fromkeys(self.coordinates, coordinate_type))
        return pyarrow.csv.read_csv(
            pa.BufferReader(copy),
            pyarrow.csv.ReadOptions(column_names=self.dialect.names, block_size=MAX_LINE_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=syntax.delimiter,
                quote_char='"' if syntax.quoted else False,
                newlines_in_values=syntax.quoted and b'"' in block,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                null_values=[""],
                strings_can_be_null=True,
                decimal_point=self.mark or ".",
                check_utf8=False,
            ),
        )

    def _read_numbers(self, block: bytes) -> pa.Table | None:
        """Parse the coordinates straight to floats, if they are all there and none can have been rounded."""
        try:
            table = self._read(block, pa.float64())
        except pa.ArrowInvalid:
            return None
        pieces = [piece for name in self.coordinates for piece in table[name].chunks]
        if any(piece.null_count or (np.abs(raw_values(piece)) >= EXACT_LIMIT).any() for piece in pieces):
            return None
        return table

    def _unless_skipped(self, match: Any) -> bytes:
        """Return nothing for an empty row, a comment or a count of points, and anything else as it is."""
        if match[1] is None:
            return match[0]
        cells = self.dialect.syntax.fields(match[1].replace(b"\x1a", b""))
        if self.promised is not None and re.fullmatch("[0-9]{1,18}", cells[0]):
            self.promised += int(cells[0])  # a .pts file may hold several scans, each after its count
            return b""
        return match[0] if any(cells) and not self._is_comment(cells) else b""

    def _is_comment(self, cells: list[str]) -> bool:
        if not starts_comment(cells[0]):
            return False
        if 0 in self.positions:
            return True
        # "#ff0000" or "#1 Well" may be a value: it is, if the rest looks like a row.
        numbers = [is_number(cell) for cell in cells]
        if len(cells) == len(self.dialect.names) and cells[0].strip("#/%"):
            return not any(numbers)
        return not all(position < len(cells) and numbers[position] for position in self.positions)

    def _ragged(self, block: bytes, line: int) -> InputError:
        syntax, width = self.dialect.syntax, len(self.dialect.names)
        for offset, record in syntax.records(block):
            if record != b"\n" and (found := len(syntax.fields(record))) != width:
                owner = "the header has" if self.dialect.header_line else "the other rows have"
                fix = "quote any value that holds the delimiter" if found > width else "add the missing fields"
                return InputError(
                    f"line {line + offset} has {found} field{'s' * (found > 1)}, but {owner} {width}, "
                    f"separated by {DELIMITERS[syntax.delimiter]}: {show(record.decode().rstrip())}; "
                    f"{fix}, or remove the line"
                )
        return InputError(f"line {line} is followed by a record longer than the limit of 1 MiB; shorten it")

    def _check_unused(self, name: str, array: pa.Array, line_of: Callable[[int], int]) -> None:
        from kdstore.io.columns.cells import trim

        filled = ~null_mask(trim(array))
        if filled.any():
            row = int(filled.argmax())
            raise InputError(
                f"line {line_of(row)} has {show(array[row].as_py())} in a field that has no name and is "
                "empty in the first rows; name the field in a header, or remove the value"
            )


def _line_finder(syntax: Syntax, block: bytes, line: int) -> Callable[[int], int]:
    """Return a function from row to line, for a block with empty lines or quoted line feeds."""

    def line_of(row: int) -> int:
        offsets = (offset for offset, record in syntax.records(block) if record != b"\n")
        return line + next(itertools.islice(offsets, row, None), 0)

    return line_of
