"""What an index remembers of its LAS headers, as `header["las"]`, and how those of several tiles become one.

version, point_format, global_encoding
grids       for x, y and z: [scale, offset], or null once tiles have no grid in common
extents     for x, y and z: [low, high], or null without points
records     the reference system's records, each as [user id, record id, data in base64]
identity    the header's identifiers, by laspy's names, while all tiles agree on them
by_column   for gps_time its "clock", and for extra bytes their definition, which is empty once tiles disagree
"""

import math
from collections.abc import Collection, Mapping
from fractions import Fraction
from typing import Any

from kdstore.errors import InputError

Facts = Mapping[str, Any]

MAX_STEPS = 2**31 - 1  # from the offset, since a coordinate is an int32
_MAX_REFINEMENT = 1000  # a common grid that is finer than the tiles' own by more than this is a coincidence
_TIME, _COLOUR, _WAVE, _WIDE, _INFRARED = 1, 2, 4, 8, 16
# What each point format has beyond the first.
_TRAITS = (
    *(0, _TIME, _COLOUR, _TIME | _COLOUR, _TIME | _WAVE, _TIME | _COLOUR | _WAVE),
    *(_WIDE | _TIME | more for more in (0, _COLOUR, _COLOUR | _INFRARED, _WAVE, _COLOUR | _INFRARED | _WAVE)),
)


def joined(known: Facts, new: Facts) -> Facts:
    """Return the facts of a file that holds the points of both."""
    traits = _TRAITS[known["point_format"]] | _TRAITS[new["point_format"]]
    extents = [
        [min(ours[0], theirs[0]), max(ours[1], theirs[1])] if ours and theirs else ours or theirs
        for ours, theirs in zip(known["extents"], new["extents"], strict=True)
    ]
    return {
        "version": max(known["version"], new["version"]),
        "point_format": next(number for number, has in enumerate(_TRAITS) if has & traits == traits),
        "global_encoding": known["global_encoding"] | new["global_encoding"],
        "grids": [_common_grid(*axis) for axis in zip(known["grids"], new["grids"], extents, strict=True)],
        "extents": extents,
        "records": known["records"] or new["records"],
        "identity": {name: value for name, value in known["identity"].items() if new["identity"].get(name) == value},
        "by_column": _common_columns(known["by_column"], new["by_column"]),
    }


def _common_columns(known: Facts, new: Facts) -> Facts:
    ours, theirs = (some.get("gps_time", {}).get("clock") for some in (known, new))
    if ours and theirs and ours != theirs:
        raise InputError(
            f"gps_time is {theirs['name']} in these points, but {ours['name']} in those before them; "
            "convert the times, or leave gps_time out of the index with keep (--keep)"
        )
    return {name: own if new.get(name, own) == own else {} for name, own in {**new, **known}.items()}


def _common_grid(known: list[float] | None, new: list[float] | None, extent: list[float] | None) -> list[float] | None:
    """Return the coarsest grid that has the places of both, if int32 can span the points on it."""
    if known is None or new is None:
        return None
    # As decimals, which is how they were meant: 0.01 is no multiple of 0.001 in binary.
    scale, offset, other_scale, other_offset = (Fraction(f"{number:.15g}") for number in (*known, *new))
    lengths = scale, other_scale, other_offset - offset
    unit = math.lcm(*(length.denominator for length in lengths))
    step = Fraction(math.gcd(*(int(length * unit) for length in lengths)), unit)
    finest = min(abs(scale), abs(other_scale))
    low, high = extent or (known[1], known[1])
    if not step or (step < finest and (step * _MAX_REFINEMENT < finest or high - low > 2 * MAX_STEPS * step)):
        return None
    is_in_reach = max(high - known[1], known[1] - low) < MAX_STEPS * step
    moved = offset + round((Fraction((low + high) / 2) - offset) / step) * step
    return [known[0] if step == scale else float(step), known[1] if is_in_reach else float(moved)]


def without_extras(facts: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Return facts that no longer define those columns as extra bytes."""
    kept = {name: own for name, own in facts["by_column"].items() if name not in names or "clock" in own}
    return {**facts, "by_column": kept}
