"""One sheet of a workbook. It is written out as delimited text, and so reads as it would if it were saved as CSV."""

import datetime
import io
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kdstore.common.arrow import from_numpy, from_strings, raw_bytes
from kdstore.common.messages import listing, show
from kdstore.common.names import find
from kdstore.errors import InputError, import_extra
from kdstore.io.formats.damage import damage_reported
from kdstore.io.model import OpenFile, Part
from kdstore.io.text.reader import open_text

_STARTS = (b"PK", b"\xd0\xcf\x11\xe0")  # of a zip file, and of the compound file that an .xls is
_HEAD_ROWS = 16  # a batch of their own, as a header among numbers makes its columns slow
_BATCH_CELLS = 1 << 15  # as Python objects at a time
_WHOLE_LIMIT = 1e15  # a spreadsheet keeps 15 digits, so a larger number is no exact integer


def read(opened: OpenFile) -> Part:
    calamine = import_extra("python_calamine", "excel")
    if not opened.file.read(4).startswith(_STARTS):
        raise InputError("it is no workbook; if it is text, as some programs save under this name, name it .txt")
    opened.file.seek(0)
    options, text = opened.request.text, io.BytesIO()
    mark = options.decimal or "."
    with damage_reported("spreadsheet"):
        book = calamine.CalamineWorkbook.from_filelike(opened.file)
        sheet = _sheet(calamine, book, opened.dataset)
        rows = sheet.iter_rows(preserve_errors=True)
        count = _HEAD_ROWS
        while batch := list(itertools.islice(rows, count)):
            text.write(_lines([_fields(cells, mark) for cells in zip(*batch, strict=True)]))
            count = _BATCH_CELLS // sheet.width + 1
    text.seek(0)
    options = options._replace(encoding="utf-8", delimiter="\t", quote='"', decimal=mark)
    return open_text(text, "", opened.request._replace(text=options), f"sheet {show(sheet.name)}")


def _sheet(calamine: Any, book: Any, name: str | None) -> Any:
    """Return the sheet called `name`, or else the only one that is visible and has cells."""
    sheets = [some for some in book.sheets_metadata if some.typ == calamine.SheetTypeEnum.WorkSheet]
    names = [some.name for some in sheets]
    choice = f"the sheets are {listing(names)}; name one as FILE:Sheet"
    if name is None:
        wanted = [some.name for some in sheets if some.visible == calamine.SheetVisibleEnum.Visible]
    elif found := find(name, names):
        wanted = [found]
    else:
        raise InputError(f"there is no sheet {show(name)}; {choice}")
    loaded = (book.get_sheet_by_name(some, load_merged_cells=False) for some in wanted)
    filled = list(itertools.islice((sheet for sheet in loaded if sheet.height), 2))
    if not filled:
        raise InputError(f"the sheet is empty; {choice}")
    if len(filled) > 1:
        raise InputError(f"can't tell which sheet has the points; {choice}")
    return filled[0]


def _fields(cells: Sequence[Any], mark: str) -> pa.Array:
    """Return some cells of a column as text. Numbers go through Arrow, which writes them faster than Python."""
    kinds = set(map(type, cells))
    if kinds == {float}:
        return _numbers(np.fromiter(cells, float, len(cells)), mark)
    if kinds == {str} and not _needs_quotes("".join(cells)):
        return pc.split_pattern(from_strings(["\t".join(cells)]), "\t").flatten()
    is_number = [type(cell) is float for cell in cells]
    others = from_strings(["" if type(cell) is float else _field(cell) for cell in cells])
    numbers = _numbers(np.array(list(itertools.compress(cells, is_number)), float), mark)
    return pc.replace_with_mask(others, from_numpy(np.array(is_number)), numbers)


def _numbers(numbers: np.ndarray, mark: str) -> pa.Array:
    is_whole = (numbers == np.trunc(numbers)) & (np.abs(numbers) < _WHOLE_LIMIT)
    text = from_numpy(np.where(is_whole, numbers, 0).astype(np.int64)).cast(pa.large_string())
    if is_whole.all():
        return text
    text = pc.if_else(from_numpy(is_whole), text, from_numpy(numbers).cast(pa.large_string()))
    return text if mark == "." else pc.replace_substring(text, ".", mark)


def _needs_quotes(text: str) -> bool:
    return '"' in text or "\t" in text or "\n" in text or "\r" in text


def _field(cell: Any) -> str:
    if isinstance(cell, str):
        return '"' + cell.replace('"', '""') + '"' if cell and _needs_quotes(cell) else cell
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, datetime.timedelta):  # what a spreadsheet makes of 48:51:24
        hours, rest = divmod(abs(cell), datetime.timedelta(hours=1))
        return f"{'-' if cell.days < 0 else ''}{hours}:{str(rest).partition(':')[2]}"
    return str(getattr(cell, "value", cell))  # the value of an error is as it is shown: #N/A


def _lines(columns: list[pa.Array]) -> bytes:
    tab, end, nothing = from_strings(["\t", "\r\n", ""])  # with CR LF, it isn't taken for kdstore's own style
    offsets, data = raw_bytes(pc.binary_join_element_wise(pc.binary_join_element_wise(*columns, tab), nothing, end))
    return data[: offsets[-1]].tobytes()
