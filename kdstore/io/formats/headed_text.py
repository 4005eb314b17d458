"""ECSV and IPAC tables: text under a header that gives each column's type and unit.

Astropy holds many times the size of what it parses, so it is given the header and some rows at a time.
"""

import io
import itertools
from collections.abc import Iterator
from typing import Any

from kdstore.errors import InputError, import_extra
from kdstore.io.formats import catalogue
from kdstore.io.model import OpenFile, Part

_GROWTH = 8  # of text, as it becomes Python's strings


def read(opened: OpenFile) -> Part:
    parse = import_extra("astropy.io.ascii", "astro").read
    text = opened.stack.enter_context(io.TextIOWrapper(opened.file, opened.request.text.encoding or "utf-8-sig"))
    with catalogue.parsing("valid ECSV or IPAC"):
        header, rows = _header(text)
    kind = "ECSV" if header[0].startswith("#") else "IPAC"

    def parsed() -> Iterator[Any]:
        with catalogue.parsing(f"valid {kind}"):
            options = _ecsv_options(header) if kind == "ECSV" else {}
            lines = rows + more_rows()
        while True:
            with catalogue.parsing(f"valid {kind}"):
                table = parse(
                    [line.rstrip("\n") for line in header + lines], format=kind.lower(), guess=False, **options
                )
                lines = more_rows()
            yield table
            if not lines:
                return

    def more_rows() -> list[str]:
        return _whole_rows(text, opened.request.chunk_bytes // _GROWTH + 1, quotes=kind == "ECSV")

    tables = parsed()
    head = next(tables)
    pieces = (table.columns for table in itertools.chain([head], tables))
    part = catalogue.streamed_part(head[:0].columns, lambda _: pieces, f"{kind} table")
    return catalogue.described(part, head.columns, head.meta)


def _ecsv_options(header: list[str]) -> dict[str, Any]:
    """Take "null" for a missing number, as the Gaia archive writes it."""
    from astropy.table.meta import get_header_from_yaml

    comments = [line[1:].rstrip() for line in header if line.startswith("#") and not line.startswith("##")]
    columns = get_header_from_yaml(comments)["datatype"]
    numbers = [column["name"] for column in columns if column["datatype"] != "string"]
    return {"fill_values": [("", "0"), ("null", "0", *numbers)]} if numbers else {}


def _header(text: io.TextIOBase) -> tuple[list[str], list[str]]:
    """Return the lines of the header, and any row that was read to find its end."""
    lines = (line for line in iter(text.readline, "") if line.strip())
    header = list(itertools.islice(lines, 1))
    if not (header and header[0].startswith(("# %ECSV", "\\", "|"))):
        raise InputError("it starts with neither an ECSV nor an IPAC header; if it is plain text, name it .txt")
    is_ecsv = header[0].startswith("#")
    for line in lines:
        if not line.startswith("#" if is_ecsv else ("\\", "|")):
            return ([*header, line], []) if is_ecsv else (header, [line])  # ECSV's names come after its comments
        header.append(line)
    return header, []


def _whole_rows(text: io.TextIOBase, size: int, quotes: bool) -> list[str]:
    """Read about `size` characters of lines, and on to the end of a quoted cell."""
    lines = text.readlines(size)
    is_open = quotes and sum(line.count('"') for line in lines) % 2
    while is_open and (line := text.readline()):
        lines.append(line)
        is_open ^= line.count('"') % 2
    return lines
