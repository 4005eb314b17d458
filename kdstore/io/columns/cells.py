"""The cells of a text file: which type suits them, and their values in a given type.

A cell is taken for a number only if nothing about it would be lost, so `007` is text. Forms that are
codes as often as numbers (`1E2`, `+44`, `nan`) count as numbers only beside a real decimal.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kdstore.common.arrow import from_numpy, from_strings, null_mask, raw_bytes, raw_values
from kdstore.common.messages import show
from kdstore.common.numbers import DECIMAL, GROUPED, INTEGER, NUMBER, ZERO_PADDED
from kdstore.io.arrays import EXACT_LIMIT, holds_integer, inexact, inexact_coordinate
from kdstore.io.columns.angles import parse_angles
from kdstore.io.columns.dates import KNOWN_DATE, UNCLEAR_DATE, as_iso
from kdstore.io.columns.types import TEXT
from kdstore.io.model import AngleAxis, Cells, RowError, RowNamer
from kdstore.io.text_options import PLACEHOLDERS, spelt

_BOOL = r"(?i:true|false)"
_TIME = r"[T ]\d\d?:\d\d(:\d\d(\.\d{1,9})?)?"
_ZONE = r"(Z|[+-]\d\d(:?\d\d)?)"
_PROBE = 32  # cells to try before a whole column; most wrong guesses fail here


class Finding(NamedTuple):
    """What one chunk of a column needs from the column's type."""

    type: pa.DataType
    from_cells: bool = False  # so text would suit it too
    empty: bool = False  # so anything would
    negative: bool = False
    beyond_int64: bool = False
    beyond_float64: bool = False
    doubtful: bool = False  # floats only if another chunk has real ones
    unclear: str = ""  # what this text looks like, and how to have it read so


ONLY_TEXT = Finding(TEXT, from_cells=True)  # which no later cell can change


def examine_values(array: pa.Array) -> Finding:
    """Return the needs of typed values."""
    if array.null_count == len(array):
        return Finding(array.type, empty=True)
    if not pa.types.is_integer(array.type):
        return Finding(array.type)
    numbers = raw_values(array.drop_null() if array.null_count else array)
    low, high = int(numbers.min()), int(numbers.max())
    rounds = max(-low, high) > EXACT_LIMIT and inexact(numbers, numbers.astype(np.float64)) is not None
    return Finding(array.type, negative=low < 0, beyond_int64=high >= 2**63, beyond_float64=rounds)


def examine_cells(cells: Cells) -> Finding:
    """Return the narrowest type that loses nothing of `cells`."""
    if len(cells.strings) > _PROBE and examine_cells(cells._replace(strings=cells.strings[:_PROBE])) == ONLY_TEXT:
        return ONLY_TEXT
    strings = _values(cells, cells.placeholders and not cells.quoted).drop_null()
    if len(strings) == 0:
        return Finding(TEXT, from_cells=True, empty=True)
    try:
        finding = _examine(strings, cells.mark)
    except pa.ArrowInvalid:  # the 31st of February, or an integer beyond 64 bits
        finding = Finding(TEXT)
    if cells.quoted and not pa.types.is_timestamp(finding.type):  # many writers quote their dates
        finding = Finding(TEXT, unclear=finding.unclear)
    return finding._replace(from_cells=True)


def _examine(strings: pa.Array, mark: str | None) -> Finding:
    if _all(_with_points(strings[:_PROBE], mark), f"{NUMBER}|{GROUPED}"):
        numbers = _with_points(strings, mark)
        if finding := _examine_numbers(numbers):
            return finding
        if _all(numbers, f"{INTEGER}|{DECIMAL}|{GROUPED}") and _matches(numbers, GROUPED).any():
            return Finding(TEXT, unclear="numbers with what may be thousands separators; set its type with types")
    if mark is None and _all(strings, f"{INTEGER}(,[0-9]+)?") and _matches(strings, ".*,.*").any():
        return Finding(TEXT, unclear=f"commas that may be decimal marks; if they are, pass {spelt('decimal', ',')}")
    if _all(strings, _BOOL):
        return Finding(pa.bool_())
    for zone, pattern in ((None, f"{KNOWN_DATE}({_TIME})?"), ("UTC", KNOWN_DATE + _TIME + _ZONE)):
        if _all(strings, pattern):
            unit = "ns" if _matches(strings, r".*\.\d{7}.*").any() else "us"
            return Finding(as_iso(strings).cast(pa.timestamp(unit, zone)).type)
    if _all(strings, UNCLEAR_DATE):
        return Finding(TEXT, unclear="dates whose day or month may come first; write them as 2024-02-29")
    return Finding(TEXT)


def _examine_numbers(strings: pa.Array) -> Finding | None:
    if _plain_integers(strings):
        try:
            return examine_values(strings.cast(pa.int64()))
        except pa.ArrowInvalid:
            return examine_values(strings.cast(pa.uint64()))
    rest = strings.filter(from_numpy(~_matches(strings, DECIMAL)))
    if not _all(rest, NUMBER) or _has_padded_integer(rest) or _first_rounded(rest, rest.cast(pa.float64())) is not None:
        return None
    return Finding(pa.float64(), doubtful=len(rest) == len(strings))


def _matches(strings: pa.Array, pattern: str) -> np.ndarray:
    """Return which cells are `pattern` from end to end. Nulls pass."""
    return raw_values(pc.match_substring_regex(strings, f"^(?:{pattern})$")) | null_mask(strings)


def _all(strings: pa.Array, pattern: str) -> bool:
    return bool(_matches(strings[:_PROBE], pattern).all() and _matches(strings[_PROBE:], pattern).all())


def _plain_integers(strings: pa.Array) -> bool:
    """Tell whether all cells match `INTEGER`. On the bytes, this is many times faster than the pattern."""
    offsets, data = raw_bytes(strings)
    starts, stops = offsets[:-1], offsets[1:]
    if strings.null_count:
        present = ~null_mask(strings)
        starts, stops = starts[present], stops[present]
    if (starts == stops).any():
        return False
    signed = data[starts] == ord("-")
    others = np.count_nonzero(data[offsets[0] : offsets[-1]] - np.uint8(ord("0")) > 9)
    digits = stops - starts - signed
    if others != np.count_nonzero(signed) or (digits == 0).any():
        return False
    return not ((data[starts + signed] == ord("0")) & (digits > 1)).any()


def _values(cells: Cells, placeholders: bool) -> pa.Array:
    """Return cells without the spaces around them. Blank ones become null, and with `placeholders` so does NA."""
    strings = cells.strings
    offsets, data = raw_bytes(strings)
    data = data[offsets[0] : offsets[-1]]
    if (data.view(np.int8) <= ord(" ")).any():  # signed, to take in the spaces beyond ASCII
        strings = pc.utf8_trim_whitespace(strings)
    if placeholders and (data > ord("9")).any():  # as some character of each placeholder is
        return _nulled(strings, raw_values(pc.is_in(strings, from_strings(["", *PLACEHOLDERS]).cast(strings.type))))
    offsets = raw_bytes(strings)[0]
    return _nulled(strings, offsets[1:] == offsets[:-1])


def _nulled(strings: pa.Array, rows: np.ndarray) -> pa.Array:
    is_new = (rows & ~null_mask(strings)).any()
    return strings.take(from_numpy(np.arange(len(strings)), rows)) if is_new else strings


def trim(strings: pa.Array) -> pa.Array:
    return _values(Cells(strings, None), placeholders=False)


def unpadded(cells: Cells) -> Cells:
    """Return cells with 7 for 007, for a column that is known to hold numbers and not codes."""
    return cells._replace(strings=pc.replace_substring_regex(cells.strings, r"^(\s*[-+]?)0+(\d)", r"\1\2"))


def without(strings: pa.Array, spellings: Sequence[str]) -> pa.Array:
    """Return `strings` with nulls for these spellings. Padding doesn't matter, nor do the zeros of -9999.00."""
    patterns = []
    for spelling in spellings:
        if number := re.fullmatch(rf"({INTEGER})(?:[.,]([0-9]*?)0*)?", spelling):
            patterns.append(f"{number[1]}[.,]{number[2]}0*" if number[2] else f"{number[1]}([.,]0*)?")
        else:
            patterns.append(re.escape(spelling))
    return _nulled(strings, _matches(strings, rf"\s*({'|'.join(patterns)})\s*"))


def _with_points(strings: pa.Array, mark: str | None) -> pa.Array:
    """Swap commas and points if the mark is a comma, so that `1.234` there is no number."""
    if mark != "," or len(strings) == 0:
        return strings
    swap = np.arange(256, dtype=np.uint8)
    swap[[ord(","), ord(".")]] = ord("."), ord(",")
    buffers = [*strings.buffers()[:2], pa.py_buffer(swap[raw_bytes(strings)[1]])]
    return pa.Array.from_buffers(strings.type, len(strings), buffers, offset=strings.offset)


def _first_rounded(strings: pa.Array, floats: pa.Array) -> int | None:
    """Return the first row written as an integer that changed in becoming a float."""
    large = np.flatnonzero((np.abs(raw_values(floats)) >= EXACT_LIMIT) & ~null_mask(floats))
    if len(large) == 0:
        return None
    rows = large[_matches(strings.take(from_numpy(large)), r"[+-]?\d+")]
    texts = strings.take(from_numpy(rows)).to_pylist()
    pairs = zip(rows, texts, strict=True)
    return next((int(row) for row, text in pairs if len(text) > 310 or not holds_integer(int(text))), None)


def parse(cells: Cells, kind: pa.DataType, forced: bool) -> pa.Array:
    """Return `cells` as `kind`, or raise ArrowInvalid. Only if `forced` may `007` become 7."""
    if kind == TEXT:
        return cells.strings.cast(TEXT)
    strings = _values(cells, cells.placeholders)
    if pa.types.is_boolean(kind) or pa.types.is_timestamp(kind):
        return (strings if pa.types.is_boolean(kind) else as_iso(strings)).cast(kind)
    strings = _with_points(strings, cells.mark)
    if forced and (grouped := _matches(strings, GROUPED)).any():
        strings = pc.if_else(from_numpy(grouped), pc.replace_substring_regex(strings, r"[^-.\d]", ""), strings)
    if pa.types.is_integer(kind):
        if not _plain_integers(strings):
            require(_all(strings, r"[+-]?\d+(\.0*)?"))
            strings = pc.replace_substring_regex(strings, r"^\+|\.0*$", "")
            require(forced or not _has_padded_integer(strings))
        return strings.cast(kind)
    floats = strings.cast(pa.float64())
    if not forced:
        require(_first_rounded(strings, floats) is None and not _has_padded_integer(strings))
    if kind == pa.float64():
        return floats
    narrow = floats.cast(kind)
    if not forced:
        # 0.1 is no float32, but it is how one is written.
        wide, written = raw_values(floats), raw_values(narrow.cast(TEXT).cast(pa.float64()))
        require(((raw_values(narrow) == wide) | (written == wide) | np.isnan(wide) | null_mask(floats)).all())
    return narrow


def _has_padded_integer(strings: pa.Array) -> bool:
    """Tell whether some cell is like 007. The pattern is slow, so it sees only those that start with 0 and a digit."""
    offsets, data = raw_bytes(strings)
    rows = np.flatnonzero(np.diff(offsets) > 1)
    starts = offsets[rows] + (data[offsets[rows]] < ord("."))  # after any sign
    rows = rows[(data[starts] == ord("0")) & (data.take(starts + 1, mode="clip") != ord("."))]
    return bool(len(rows) and _matches(strings.take(from_numpy(rows)).drop_null(), ZERO_PADDED).any())


def require(condition: object) -> None:
    """Fail as a cast does, so that `first_failure` can find the row."""
    if not condition:
        raise pa.ArrowInvalid("a value doesn't fit")


def first_failure(array: pa.Array, convert: Callable[[pa.Array], object]) -> int:
    """Return the first row that `convert` refuses, given that it refuses `array`."""
    start, stop = 0, len(array)
    while stop - start > 1:
        middle = (start + stop) // 2
        try:
            convert(array[start:middle])
            start = middle
        except pa.ArrowInvalid, pa.ArrowNotImplementedError:
            stop = middle
    return start


def parse_coordinates(
    name: str, cells: Cells, name_row: RowNamer, skip_invalid: bool, angle: AngleAxis | None
) -> pa.Array:
    """Return `cells` as float64. Empty ones are null, and with `skip_invalid`, so is whatever has no digit."""
    strings = _values(cells, cells.placeholders)
    if angle is None or _all(strings, r"[-+]?[0-9.,]+"):
        return _plain_coordinates(name, strings, cells, name_row, skip_invalid)
    is_angle, angles = parse_angles(name, strings, angle, name_row, skip_invalid)
    plain = _plain_coordinates(name, _nulled(strings, is_angle), cells, name_row, skip_invalid)
    return pc.if_else(from_numpy(is_angle), from_numpy(angles), plain)


def _plain_coordinates(name: str, strings: pa.Array, cells: Cells, name_row: RowNamer, skip_invalid: bool) -> pa.Array:
    strings = pc.replace_substring(_with_points(strings, cells.mark), "\N{MINUS SIGN}", "-")
    if skip_invalid:
        strings = pc.if_else(pc.match_substring_regex(strings, r"\d"), strings, pa.nulls(len(strings), strings.type))
    try:
        floats = strings.cast(pa.float64())
    except pa.ArrowInvalid:
        row = first_failure(strings, lambda some: some.cast(pa.float64()))
        value, (mark, other) = cells.strings[row].as_py(), (",", ".") if cells.mark == "," else (".", ",")
        option = f", or pass {spelt('decimal', other)}" if other in value and mark not in value else ""
        if not re.search("[0-9]", value):
            option = ", or pass skip_invalid=True (--skip-invalid) to skip such rows"
        raise RowError(
            f"{name_row(row)} has {show(value)} for the coordinate {show(name)}; "
            f"write a plain number such as 1234{mark}5, with no unit or thousands separator{option}"
        ) from None
    if (rounded := _first_rounded(strings, floats)) is not None:
        raise inexact_coordinate(name_row(rounded), show(strings[rounded].as_py()))
    return floats
