"""Records, fields and numbers in delimited text. Blocks are UTF-8 bytes that end in a line feed.

A record is one line, or several if a quoted field spans them. The delimiter " " stands for any run of
spaces and tabs. Whatever rewrites a block keeps its line feeds, so that line numbers hold.
"""

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_COMMENT = re.compile(r"//|%|#(?!N/A$|[A-Z/0]+[!?]$)")  # but not a spreadsheet's #N/A or #DIV/0!
_NUMBER = re.compile(r"[-+\u2212]?((\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_QUOTED = rb'"(?:[^"]++|"")*+"'


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def starts_comment(cell: str) -> bool:
    return _COMMENT.match(cell) is not None


class Syntax(NamedTuple):
    delimiter: str
    quoted: bool = True

    def _pattern(self, template: bytes) -> re.Pattern[bytes]:
        """Compile `template`, in which D is the delimiter and Q a whole quoted field."""
        quoted = rb"(?<![^D\n])" + _QUOTED + rb"(?= *[D\n])" if self.quoted else rb"(?!)"
        return re.compile(template.replace(b"Q", quoted).replace(b"D", re.escape(self.delimiter).encode()))

    def records(self, block: bytes) -> Iterator[tuple[int, bytes]]:
        """Yield each record, line feed included, with the number of lines before it."""
        line = 0
        for match in self._pattern(rb'(?:[^"\n]++|Q|")*+\n').finditer(block):
            yield line, match[0]
            line += match[0].count(b"\n")

    def fields(self, record: bytes) -> list[str]:
        """Return the fields of a record, without quotes or padding."""
        text = record.decode().removesuffix("\n")
        cells = text.split(self.delimiter)
        if self.quoted and '"' in text:
            try:
                cells = next(csv.reader([text], delimiter=self.delimiter))
            except csv.Error:  # a field beyond the csv module's limit; its content doesn't matter here
                return self.fields(self._pattern(b"Q").sub(b"text", record).replace(b'"', b""))
        return [cell.strip() for cell in cells]

    def tidy(self, block: bytes) -> bytes:
        """Remove the padding that a CSV parser would take for content."""
        if self.delimiter == " ":
            return _squeeze(block, self.quoted)
        if not self.quoted or not self._pattern(rb'[D\n] +"').search(b"\n" + block):
            return block
        return self._pattern(rb"(Q)|(?<![^D\n]) +(" + _QUOTED + rb")(?= *[D\n])").sub(rb"\1\2", block)

    def whole_records(self, block: bytes) -> tuple[bytes, bytes]:
        """Return, tidied, the records before any with an unclosed or misplaced quote, and then the rest."""
        if self.delimiter != " " and self._has_plain_quotes(block):
            return block, b""
        tidy = self.tidy(block)
        if self._has_plain_quotes(tidy):
            return tidy, b""
        match = self._pattern(rb'(?:(?:[^"\n]++|Q|(?<=[^D\n])")*+\n)*+').match(tidy)
        records = match[0] if match else b""
        # The rest stays as it came: tidying can't see that a field is quoted until it has both quotes.
        return records, block.split(b"\n", records.count(b"\n"))[-1]

    def _has_plain_quotes(self, block: bytes) -> bool:
        """Tell, much faster than a pattern could, whether every quote is where RFC 4180 would put it."""
        if not self.quoted or b'"' not in block:
            return True
        data = np.frombuffer(block, np.uint8)
        quotes = np.flatnonzero(data == ord('"'))
        outside = np.concatenate([data[quotes[0::2] - 1], data[quotes[1::2] + 1]])
        return len(quotes) % 2 == 0 and not outside.tobytes().translate(None, f'"\n{self.delimiter}'.encode())

    def odd_lines(self) -> re.Pattern[bytes]:
        """Match quoted fields and, as group 1, lines that may be empty rows, comments or counts."""
        return self._pattern(rb'(?m)^((?:[D \t\x1a]|"")++$|[ \t"]*+(?:#|//|%).*|\d+[D ]*$)|Q')

    def decimal_mark(self, block: bytes) -> str | None:
        """Return the mark that most of the block's decimals use, or None if nothing tells."""
        if self.delimiter == ",":
            commas = re.findall(rb'"([-+]?\d*,\d+)(?:[eE][-+]?\d+)?"', block)
        else:
            commas = self._pattern(rb'(?<![^D\n "])([-+]?\d*,\d+)(?:[eE][-+]?\d+)?(?![^D\n "])').findall(block)
        points = self._pattern(rb'(?<![^D\n "])([-+]?\d*\.\d+)(?:[eE][-+]?\d+)?(?![^D\n "])').findall(block)
        # 1,234 and 1.234 may be thousands, so they count only if nothing else does.
        thousands = re.compile(rb"[-+]?[1-9]\d{0,2}[.,]\d{3}")
        sure_commas, sure_points = (sum(not thousands.fullmatch(n) for n in found) for found in (commas, points))
        if sure_commas or sure_points:
            return "," if sure_commas > sure_points else "."
        if self.delimiter == ";" and len(commas) > len(points):
            return ","
        return "." if points else None


def _squeeze(block: bytes, quoted: bool) -> bytes:
    """Turn each run of spaces and tabs between fields into one space, and drop those at a line's ends."""
    data = np.frombuffer(block, np.uint8)
    blank = (data == ord(" ")) | (data == ord("\t"))
    if quoted and b'"' in block:
        blank &= ~_inside_quotes(data)
    breaks = data == ord("\n")
    if b"\t" in block:
        data = np.where(blank, np.uint8(ord(" ")), data)
    extra = blank & np.roll(blank | breaks, -1)
    if extra.any():
        data, blank, breaks = data[~extra], blank[~extra], breaks[~extra]
    leading = blank & np.roll(breaks, 1)  # the block ends in a line feed, so this covers its first line
    return (data[~leading] if leading.any() else data).tobytes()


def _inside_quotes(data: np.ndarray) -> np.ndarray:
    edges = np.zeros(len(data) + 1, bool)
    for match in re.finditer(rb"(?<![^ \t\n])" + _QUOTED + rb"(?=[ \t\n])", data.data):
        edges[match.start()] = edges[match.end()] = True
    return np.logical_xor.accumulate(edges[:-1])
