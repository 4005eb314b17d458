"""The vertices of a PLY file, ASCII or binary. Faces and other elements are skipped."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from kdstore.common.messages import show
from kdstore.errors import InputError
from kdstore.io.model import Cells, LineError, OpenFile, RawChunk, ReadRequest, RowNamer, TablePart
from kdstore.io.tables import check_names, structured_part

_MAX_HEADER_BYTES = 1 << 20
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_OLD_NAMES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4"}
_TYPES = {**_OLD_NAMES, "float": "f4", "double": "f8"}
_TYPES |= {np.dtype(code).name: code for code in [*_TYPES.values(), "i8", "u8"]}


class _Element(NamedTuple):
    name: str
    rows: int
    properties: list[tuple[str, str | None]]  # a list property has no type

    def dtype(self, order: str) -> np.dtype:
        check_names([name for name, _ in self.properties])
        for name, code in self.properties:
            if code is None:
                raise InputError(
                    f"the element {show(self.name)} has the list property {show(name)}; save the file "
                    "with the vertices first and only plain numbers in them"
                )
        return np.dtype([(name, f"{order}{code}") for name, code in self.properties])


def _read_header(file: IO[bytes]) -> tuple[str, list[_Element], int]:
    """Return the format, the elements and the number of lines, leaving `file` at the first element."""
    start = file.read(_MAX_HEADER_BYTES)
    opening = re.match(rb"(?:\xef\xbb\xbf)?\s*ply[ \t]*(\r\n|\r|\n)", start)
    # The header's own line end, and no more: binary data may start with a line feed.
    ending = rb"\r" if opening and opening[1] == b"\r" else rb"\r?\n"
    end = re.search(rb"(?<=[\r\n])[ \t]*end_header[ \t]*(" + ending + rb"|\Z)", start)
    if not opening or not end:
        raise InputError("not a PLY file: it must start with a header from 'ply' to 'end_header', of up to 1 MiB")
    file.seek(end.end())
    lines = start[: end.end()].splitlines()
    form = ""
    elements: list[_Element] = []
    for number, line in enumerate(lines[:-1], 1):
        match line.decode(errors="replace").lstrip("\ufeff").split():
            case [] | ["ply"] | ["comment" | "obj_info", *_]:
                pass
            case ["format", name, _] if name in _BYTE_ORDERS:
                form = name
            case ["element", name, rows] if re.fullmatch("[0-9]{1,18}", rows):
                elements.append(_Element(name, int(rows), []))
            case ["property", "list", _, _, name] if elements:
                elements[-1].properties.append((name, None))
            case ["property", kind, name] if elements and kind in _TYPES:
                elements[-1].properties.append((name, _TYPES[kind]))
            case words:
                raise LineError(f"line {number} isn't valid in a PLY header: {show(' '.join(words))}; correct it")
    if not form or not any(element.name == "vertex" and element.properties for element in elements):
        raise InputError("the PLY header needs a format line and an element 'vertex' with properties")
    return form, elements, len(lines)


def read(opened: OpenFile) -> TablePart:
    file, request = opened.file, opened.request
    form, elements, header_lines = _read_header(file)
    position = [element.name for element in elements].index("vertex")
    before, vertices = elements[:position], elements[position]
    order = _BYTE_ORDERS[form]
    dtype = vertices.dtype(order)
    note = f"{form.split('_')[0]} PLY, {vertices.rows:,} vertices"
    if form == "ascii":
        return _ascii_part(file, elements, position, header_lines, request)._replace(note=note)

    offset = file.tell() + sum(element.rows * element.dtype(order).itemsize for element in before)
    present = max(os.fstat(file.fileno()).st_size - offset, 0) // dtype.itemsize
    if present < vertices.rows or (present > vertices.rows and vertices is elements[-1]):
        raise _miscounted(vertices.rows, present)
    array = np.memmap(file, dtype, "r", offset, vertices.rows) if vertices.rows else np.empty(0, dtype)
    return structured_part(array, request.chunk_bytes, note)


def _miscounted(promised: int, present: int) -> InputError:
    found = f"is cut short after {present:,}" if present < promised else "has more"
    return InputError(f"the header promises {promised:,} vertices, but the file {found}; get a fresh copy")


def _ascii_part(
    file: IO[bytes], elements: list[_Element], position: int, header_lines: int, request: ReadRequest
) -> TablePart:
    import pyarrow as pa

    from kdstore.io.columns.conversion import conform, forced_field
    from kdstore.io.columns.types import pack
    from kdstore.io.text.decoding import line_blocks
    from kdstore.io.text.dialect import Dialect
    from kdstore.io.text.parser import text_batches
    from kdstore.io.text.syntax import NO_QUOTE, Syntax

    vertices = elements[position]
    dtype = vertices.dtype("=")
    names = [name for name, _ in vertices.properties]
    first = sum(element.rows for element in elements[:position])
    dialect = Dialect(Syntax(" ", NO_QUOTE), names, header_lines, header_line=1, mark=request.text.decimal or ".")

    def batches(coordinates: Sequence[str], others: Sequence[str]) -> Iterator[RawChunk]:
        schema = pa.schema([forced_field(name, pa.from_numpy_dtype(dtype[name])) for name in others])
        raw = line_blocks(file, request, header_lines + 1)
        blocks = (dialect.syntax.tidy(block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")) for block in raw)
        lines = _only_rows(blocks, first, vertices.rows, is_last=vertices is elements[-1])
        rows = 0
        for columns, line, _ in text_batches(lines, dialect, request, coordinates, others):
            try:
                typed = conform(pack({name: columns[name] for name in others}), schema, _line_namer(line))
            except InputError as error:
                raise LineError(*error.args) from None
            axis = columns[coordinates[0]]
            rows += len(axis.strings if isinstance(axis, Cells) else axis)
            yield RawChunk({**columns, **{name: typed[name] for name in others}}, line)
        if rows != vertices.rows:
            raise _miscounted(vertices.rows, rows)

    return TablePart(names, batches, vertices.rows)


def _line_namer(line: Callable[[int], int] | None) -> RowNamer | None:
    return line and (lambda row: f"line {line(row)}")


def _only_rows(blocks: Iterator[bytes], first: int, rows: int, is_last: bool) -> Iterator[bytes]:
    """Yield `rows` non-empty lines from the `first` on. Earlier ones come empty, to keep line numbers."""
    seen = 0
    for block in blocks:
        breaks = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))
        ends = np.concatenate([[0], breaks[np.diff(breaks, prepend=-1) > 1] + 1])
        start, stop = (ends[np.clip(row - seen, 0, len(ends) - 1)] for row in (first, first + rows))
        seen += len(ends) - 1
        if seen < first + rows:
            stop = len(block)
        elif is_last and seen > first + rows:
            raise _miscounted(rows, seen - first)
        yield b"\n" * block.count(b"\n", 0, start) + block[start:stop]
        if seen >= first + rows:
            return
