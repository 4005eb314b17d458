"""Records and fields in a block of text. Arrow parses the rows; this finds where a block may be cut, and reads
the few records that need a closer look.

A record is one line, or several if a quoted field spans them. The delimiter " " stands for any run of spaces
and tabs. Whatever rewrites a block keeps its line ends, so that line numbers hold.
"""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kdstore.io.text.decoding import LINE_END
from kdstore.io.text_options import NO_QUOTE

DELIMITERS = {"\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars", " ": "spaces"}  # ties go to the first
COMMENT = re.compile(r"//|%|#(?!N/A$|[A-Z/0]+[!?]$)")  # but not a spreadsheet's #N/A or #DIV/0!
COUNT = re.compile("[0-9]{1,18}")  # of points, on a line of its own


class Syntax(NamedTuple):
    delimiter: str
    quote: str = '"'

    def describe(self) -> str:
        return f"separated by {DELIMITERS.get(self.delimiter, repr(self.delimiter))}"

    def has_quotes(self, block: bytes) -> bool:
        return self.quote != NO_QUOTE and self.quote.encode() in block

    def records(self, block: bytes) -> Iterator[tuple[int, bytes]]:
        """Yield each record that isn't an empty line, with the number of lines before it."""
        line = 0
        for match in pattern(self, "(?:{quoted}|{bare})(?:[{d}](?:{quoted}|{bare}))*+{end}").finditer(block):
            if match[0].strip(b"\r\n"):
                yield line, match[0]
            line += len(match[0].splitlines())

    def fields(self, record: bytes) -> list[str]:
        """Return the fields of a record as they are written, with any quotes and padding."""
        found = pattern(self, "({quoted}|{bare})(?:[{d}]|{end})").findall(record)
        return [field.decode() for field in found if field or self.delimiter != " "]

    def unquoted(self, field: str) -> str:
        field = field.strip()
        is_quoted = len(field) > 1 and field[0] == field[-1] == self.quote
        return field[1:-1].replace(2 * self.quote, self.quote) if is_quoted else field

    def cells(self, record: bytes) -> list[str]:
        return [self.unquoted(field).strip() for field in self.fields(record)]

    def whole_records(self, block: bytes) -> tuple[bytes, bytes]:
        """Return the records before any with an unclosed or misplaced quote, ready for Arrow, and then the rest."""
        if not self.has_quotes(block) or self._has_plain_quotes(block):
            return self.tidy(block), b""
        field = "(?:{quoted}|(?!{pad}{q}){bare})"
        match = pattern(self, "(?:" + field + "(?:[{d}]" + field + ")*+{end})*+").match(block)
        records, rest = (match[0], block[match.end() :]) if match else (b"", block)
        if pattern(self, "{q}(?:(?<= {q})| ++[{d}\r\n])").search(records):  # Arrow takes padding for content
            records = pattern(self, "(?<![^{d}\r\n]){quoted}").sub(lambda quoted: quoted[0].strip(b" "), records)
        return self.tidy(records), rest

    def _has_plain_quotes(self, block: bytes) -> bool:
        """Tell, much faster than a pattern could, whether every quote is where RFC 4180 would put it."""
        data = np.frombuffer(block, np.uint8)
        quotes = np.flatnonzero(data == ord(self.quote))
        outside = np.concatenate([data[quotes[0::2] - 1], data[quotes[1::2] + 1]]).tobytes()
        return len(quotes) % 2 == 0 and not outside.translate(None, f"{self.quote}{self.delimiter}\r\n".encode())

    def tidy(self, block: bytes) -> bytes:
        """If spaces part the fields, leave one between each two, as Arrow needs."""
        if self.delimiter != " ":
            return block
        data = np.frombuffer(block, np.uint8)
        blank, ends = (data == ord(" ")) | (data == ord("\t")), (data == ord("\n")) | (data == ord("\r"))
        if self.has_quotes(block):
            edges = np.zeros(len(data), bool)
            for match in pattern(self, "(?<![^{d}\r\n]){quoted}").finditer(block):
                edges[match.start()] = edges[match.end()] = True
            blank &= ~np.logical_xor.accumulate(edges)
        if b"\t" in block:
            data = np.where(blank, np.uint8(ord(" ")), data)
        if (extra := blank & np.roll(blank | ends, -1)).any():
            data, blank, ends = data[~extra], blank[~extra], ends[~extra]
        leading = blank & np.roll(ends, 1)  # the block ends in a line end, so this covers its first line
        return (data[~leading] if leading.any() else data).tobytes()


@functools.lru_cache
def pattern(syntax: Syntax, template: str) -> re.Pattern[bytes]:
    """Compile `template`. In it {d} is the delimiter, {q} the quote, and {quoted} and {bare} are whole fields."""
    d, pad = (" \t", "") if syntax.delimiter == " " else (re.escape(syntax.delimiter), " *+")
    q = re.escape(syntax.quote)
    quoted = f"{pad}{q}(?:[^{q}]++|{q}{q})*+{q}{pad}(?=[{d}\r\n])"
    return re.compile(template.format(d=d, q=q, pad=pad, quoted=quoted, bare=f"[^{d}\r\n]*+", end=LINE_END).encode())
