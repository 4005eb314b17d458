"""The celestial frame that a table declares for its plain columns. The sky of an index is ICRS."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kdstore.common.messages import listing, show
from kdstore.errors import InputError
from kdstore.io.mixins import offline
from kdstore.io.model import TablePart

_ASTROPY_NAMES = {"FK5": "fk5", "EQ_FK5": "fk5", "FK4": "fk4", "EQ_FK4": "fk4", "FK4-NO-E": "fk4noeterms"}
_OR = " or "  # between the frames that a column may be in, as one system
_OLD_EQUINOXES = (1855, 1875, 1900, 1925, 1950)
_FIRST_FK5_YEAR = 1984  # the FITS standard takes an earlier equinox for FK4
# Keywords speak of a whole table, but not of a column whose name says that it is ICRS, galactic or ecliptic.
_OF_ANOTHER_FRAME = re.compile(r".*icrs.*|l|lii|_?[ge]_?lon|(gal|ecl)_?l(on)?", re.IGNORECASE)


class Frame(NamedTuple):
    system: str
    equinox: str  # empty for the system's usual one

    def __str__(self) -> str:
        return f"{self.system} {self.equinox}".strip()


def frame_of(system: Any, equinox: Any) -> Frame | None:
    """Return a declared frame, or None if it is ICRS."""
    system, equinox = (str(value or "").strip("'\" ").upper() for value in (system, equinox))
    if not system and (year := _year(equinox)) not in (None, 2000):  # "J2000" alone is how many catalogues say ICRS
        system = "FK4" if (year or 0) < _FIRST_FK5_YEAR else "FK5"
    return Frame(system, equinox) if system not in ("", "ICRS") else None


def frame_in(meta: Mapping[str, Any]) -> Frame | None:
    """Return the frame that FITS keywords declare, or the same ones in an IPAC table."""
    ipac = meta.get("keywords")
    cards = (
        {name: card.get("value") for name, card in ipac.items() if isinstance(card, Mapping)}
        if isinstance(ipac, Mapping)
        else {}
    )
    cards = {str(name).upper(): value for name, value in {**meta, **cards}.items()}
    # EPOCH is the standard's old name for EQUINOX, but newer catalogues use it for the date of their positions.
    epoch = cards.get("EPOCH") if _year(str(cards.get("EPOCH")).strip("'\" ").upper()) in _OLD_EQUINOXES else None
    return frame_of(cards.get("RADESYS") or cards.get("RADECSYS"), cards.get("EQUINOX") or epoch)


def only_frame(frames: Collection[Frame | None]) -> Frame | None:
    """Return the frame of columns that may be in any of these. If that leaves doubt, it is one that is refused."""
    distinct = set(frames)
    if len(distinct) == 1:
        return distinct.pop()
    if not any(frame and frame.system in _ASTROPY_NAMES for frame in distinct):
        return None
    return Frame(_OR.join(sorted(str(frame or "ICRS") for frame in distinct)), "")


def _year(equinox: str) -> float | None:
    match = re.fullmatch(r"[BJ]?(\d{4}(\.\d*)?)", equinox)
    return float(match[1]) if match else None


def _is_named_for_another(name: str, frame: Frame) -> bool:
    """Tell whether a column's name rules out the frame. Old catalogues keep their equinox when they gain RAJ2000."""
    if frame.system not in _ASTROPY_NAMES and _OR not in frame.system:
        return False
    is_j2000 = _ASTROPY_NAMES.get(frame.system) == "fk5" and _year(frame.equinox or "2000") == 2000
    return bool(_OF_ANOTHER_FRAME.fullmatch(name)) or ("2000" in name and not is_j2000)


def with_frames(part: TablePart, frames: Mapping[str, Frame]) -> TablePart:
    """Have a part's sky positions converted, given the frame of each column that isn't in ICRS."""
    frames = {name: frame for name, frame in frames.items() if not _is_named_for_another(name, frame)}
    if not frames:
        return part

    def to_icrs(names: Sequence[str], degrees: np.ndarray) -> np.ndarray:
        frame = frames.get(names[0])
        if frame is None:
            return degrees
        if frame.system not in _ASTROPY_NAMES or (frame.equinox and not _year(frame.equinox)):
            raise InputError(
                f"the coordinates {listing(names)} are in the frame {show(str(frame))}, which can't be converted to "
                "ICRS here; make a SkyCoord of them, and pass that"
            )
        return _converted(degrees, frame)

    known = sorted({str(frame) for frame in frames.values() if frame.system in _ASTROPY_NAMES})
    note = f"{part.note}, sky positions in {' or '.join(known)} become ICRS" if known else part.note
    named = {name: str(frame) for name, frame in frames.items()}
    return part._replace(to_icrs=to_icrs, note=note, frames={**part.frames, **named})


def _converted(degrees: np.ndarray, frame: Frame) -> np.ndarray:
    from astropy.coordinates import SkyCoord

    name, year = _ASTROPY_NAMES[frame.system], _year(frame.equinox)
    equinox = {"equinox": f"{'J' if name == 'fk5' else 'B'}{year}"} if year else {}
    # Impossible positions stay as they are, for the space to refuse or skip.
    is_valid = (degrees[:, 0] >= -360) & (degrees[:, 0] <= 720) & (np.abs(degrees[:, 1]) <= 90)
    with offline():
        icrs = SkyCoord(*degrees[is_valid].T, unit="deg", frame=name, **equinox).icrs
    result = degrees.copy()
    result[is_valid] = np.column_stack([icrs.ra.deg, icrs.dec.deg])
    return result
