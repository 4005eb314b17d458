"""Angles written as text: 06:45:08.9, 6h45m08.9s, 48°51'24"N, 28.0N."""

import re

import numpy as np
import pyarrow as pa

from kdstore.common.arrow import from_strings, null_mask, raw_values, text_lengths
from kdstore.common.messages import show
from kdstore.common.units import factor
from kdstore.io.model import AngleAxis, RowError, RowNamer

_FRACTION = "(?:[.,][0-9]*)?"
_ANGLE = (
    f"^(?P<before>[NSEW]?) *(?P<sign>[-+\N{MINUS SIGN}]?) *(?P<whole>[0-9]{{1,3}}{_FRACTION})"
    f"(?: *(?P<mark>[°º˚dh: ]) *(?:(?P<minutes>[0-9][0-9]?{_FRACTION})"
    f"(?: *['\N{PRIME}\N{RIGHT SINGLE QUOTATION MARK}m: ] *(?:(?P<seconds>[0-9][0-9]?{_FRACTION})"
    " *(?:[\"\N{DOUBLE PRIME}\N{RIGHT DOUBLE QUOTATION MARK}]|''|(?P<s>s))?)?)?)?)? *(?P<after>[NSEW]?)$"
)
# What sets an angle apart from a name such as E1, and from numbers with spaces between them.
_TELLING = re.compile(r"\d([.,]\d*)? ?[°º˚:NSEW]|\d[hd] ?\d|^[NSEW] ?\d+[., ]\d|^\d\d \d\d \d\d\.|^[-+]\d\d \d\d")
_HEMISPHERES = {"lat": "NS", "lon": "EW", "dec": "NS", "ra": ""}


def is_angle(cell: str) -> bool:
    """Tell whether a cell is plainly an angle, with nothing known of its column."""
    return len(cell) < 50 and bool(_TELLING.search(cell) and re.match(_ANGLE, cell))


def parse_angles(
    name: str, strings: pa.Array, axis: AngleAxis, name_row: RowNamer, skip_invalid: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return which of some trimmed cells are angles and not plain numbers, and their values in the axis's unit."""
    import pyarrow.compute as pc

    found = pc.extract_regex(strings, _ANGLE)
    parts = dict(zip(found.type.names, found.flatten(), strict=True))
    has = {part: text_lengths(text) > 0 for part, text in parts.items()}

    def among(part: str, characters: str) -> np.ndarray:
        return raw_values(pc.is_in(parts[part], from_strings(characters).cast(strings.type)))

    def number(part: str) -> np.ndarray:
        digits = pc.binary_replace_slice(pc.replace_substring(parts[part], ",", "."), 0, 0, "0")  # so "" is 0
        return np.where(has[part], raw_values(digits.cast(pa.float64())), 0)

    def letter(letters: str) -> np.ndarray:
        return among("before", letters) | among("after", letters)

    whole, minutes, seconds = number("whole"), number("minutes"), number("seconds")
    values = np.where(has["minutes"], (whole * 3600 + minutes * 60 + seconds) / 3600, whole)
    in_hours = among("mark", "h")
    if axis.name == "ra" and axis.unit != "deg":
        in_hours |= among("mark", ": ")
    signs = has["before"].astype(int) + has["after"] + has["sign"]
    faults = {
        "minutes and seconds must be below 60": (minutes >= 60) | (seconds >= 60),
        "only its last part may have a fraction": (has["minutes"] & (whole % 1 > 0))
        | (has["seconds"] & (minutes % 1 > 0)),
        f"that hemisphere isn't one of {axis.name}": letter("NSEW") & ~letter(_HEMISPHERES[axis.name]),
        "it may have one sign or one hemisphere": signs > 1,
        "its s may be seconds or south": has["s"] & ~among("mark", "dh"),
        "only a right ascension is in hours": in_hours & (axis.name != "ra"),
        "that is over 24 hours; if it is in degrees, give the column the unit deg": in_hours & (values > 24),
    }
    is_faulty = np.logical_or.reduce(list(faults.values()))
    if is_faulty.any() and not skip_invalid:
        row = int(is_faulty.argmax())
        fault = next(fault for fault, rows in faults.items() if rows[row])
        raise RowError(
            f"{name_row(row)} has {show(strings[row].as_py())} for the coordinate {show(name)}, but {fault}; "
            "skip_invalid=True (--skip-invalid) skips such rows"
        )
    unit = axis.unit or "deg"
    values *= np.where(in_hours, factor("hourangle", unit) or np.nan, factor("deg", unit) or np.nan)
    values[among("sign", "-\N{MINUS SIGN}") | letter("SW")] *= -1
    values[is_faulty] = np.nan
    return ~null_mask(found) & (has["mark"] | has["before"] | has["after"]), values
