"""What the name of a column says, beyond the plain `x`, `lat` and `ra`: its axis, and its unit.

These are for choosing the coordinates of a table. In an index, `elevation` or `stop_lat` means only itself.
"""

import functools
import re
from typing import NamedTuple

from kdstore.common.units import DEGREES, METRES

HOURS = ("h", "hr", "hrs", "hour", "hours", "hms", "h:m:s", "hh:mm:ss", "hourangle")
DATUM = "wgs ?84|j2000|icrs"  # which people write where a unit would stand
_DEGREES = re.compile(r"(decimal[ _]?)?(°|deg(rees?)?)([ _]?(n|e|north|east))?|dd|dms|d:m:s|dd:mm:ss", re.IGNORECASE)
_UNITS = {*METRES, *DEGREES, *HOURS, "metres", "meters", "feet", "ftus", "radian", "radians", "pc", "kpc", "Mpc"}
_UNIT_IN_NAME = re.compile(r"(.+?)[ _]*[(\[]([^()\[\]]+)[)\]]|(.+)[ _]([^ _]+)|(.+)((?i:deg|rad))")

# Over a name in lower case, less its unit and punctuation. What may stand around an axis is listed, since most
# words there make it something else: e_RAJ2000, pmRA, RAB1950, ecl_lat, max_lon.
_AXIS_PATTERNS = (
    r"(?P<before>|decimal|stop|shapept|station|site|location|point|centroid|geo|gps|wgs84)"
    r"(?:(?P<lat>lat|latitude)|(?P<lon>lon|lng|long|longitude))(?P<after>|decimal|wgs84)",
    r"(?P<before>|coord|target|obj)(?:(?P<ra>ra|rightascension|alpha(?=j2))|(?P<dec>dec?|decl|declination|delta(?=j2)))"
    r"(?P<after>|j?2000|icrs|mean)",
    r"(?P<before>|utm|point|coord|pos)(?:(?P<x>x|eastings?)|(?P<y>y|northings?)|(?P<z>z))"
    r"(?P<after>|utm|coord|coordinate)",
    r"(?P<before>|utm)(?P<z>elev|elevation)(?P<after>)",
)


class Spelling(NamedTuple):
    axis: str
    family: str  # what stands around the axis, which is the same throughout a set of coordinates
    stem: str  # the name without its unit
    unit: str | None


def plain_unit(text: str) -> str:
    """Return a unit as people write it, such as "(Decimal degrees)", in the spelling that `common.units` knows."""
    unit = text.strip("()[] ")
    if _DEGREES.fullmatch(unit):
        return "deg"
    return unit.lower() if unit.lower() in _UNITS and unit != "Mm" else unit


@functools.lru_cache
def spelling_of(name: str) -> Spelling | None:
    """Return what `name` says, if it is a usual one for a coordinate."""
    stem, unit = name.strip(), None
    if match := _UNIT_IN_NAME.fullmatch(stem[:100]):
        start, end = filter(None, match.groups())
        if plain_unit(end) in _UNITS:
            stem, unit = start, plain_unit(end)
    for pattern in _AXIS_PATTERNS:
        if match := re.fullmatch(pattern, re.sub(r"[\s_.()\[\]-]", "", stem.casefold())):
            [axis] = (group for group, text in match.groupdict().items() if text and group not in ("before", "after"))
            return Spelling(axis, match["before"] + match["after"], stem, unit)
    return None
