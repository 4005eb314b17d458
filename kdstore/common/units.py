"""Units, as inputs spell them. The common lengths and angles are known here, and astropy is asked about the rest."""

import contextlib
import functools
import math
from typing import Any

import numpy as np

METRES = {"m": 1.0, "km": 1000.0, "cm": 0.01, "mm": 0.001, "ft": 0.3048, "mi": 1609.344, "nmi": 1852.0}
DEGREES = {"deg": 1.0, "°": 1.0, "arcmin": 1 / 60, "arcsec": 1 / 3600, "mas": 1 / 3.6e6, "rad": math.degrees(1)}
_SIZES = {
    **{name: ("m", size) for name, size in METRES.items()},
    **{name: ("deg", size) for name, size in DEGREES.items()},
    **dict.fromkeys(["metre", "metres", "meter", "meters"], ("m", 1.0)),
    **dict.fromkeys(["kilometre", "kilometres", "kilometer", "kilometers"], ("m", METRES["km"])),
    # Astropy knows none of these unless a program switches them on. They are spelt as it, pint, NetCDF and GIS do.
    **dict.fromkeys(["foot", "feet"], ("m", METRES["ft"])),
    **dict.fromkeys(
        ["us survey foot", "us_survey_foot", "survey_foot", "foot_us", "ftus", "us-ft"], ("m", 1200 / 3937)
    ),
    **dict.fromkeys(["inch", "inches"], ("m", 0.0254)),
    **dict.fromkeys(["yd", "yard", "yards"], ("m", 0.9144)),
    **dict.fromkeys(["mile", "miles"], ("m", METRES["mi"])),
    "nautical_mile": ("m", METRES["nmi"]),
    **dict.fromkeys(["degree", "degrees", "degrees_north", "degrees_east"], ("deg", 1.0)),
    **dict.fromkeys(["radian", "radians"], ("deg", DEGREES["rad"])),
    "hourangle": ("deg", 15.0),
}


@functools.lru_cache
def size_of(unit: str) -> tuple[str, float]:
    """Return a base unit, and how many of it `unit` is. One that nobody knows is its own base."""
    # Case tells short symbols apart, as mm from Mm.
    if known := _SIZES.get(unit.lower() if len(unit) > 2 else unit):
        return known
    with contextlib.suppress(ValueError):
        if unit.endswith(" m"):
            return "m", float(unit.removesuffix(" m"))
    with contextlib.suppress(ImportError, ValueError, AttributeError):
        import astropy.units

        base = astropy.units.Unit(unit).decompose()
        name = str(astropy.units.CompositeUnit(1, base.bases, base.powers))
        return ("deg", math.degrees(base.scale)) if name == "rad" else (name, float(base.scale))
    return unit, 1.0


def factor(unit: str, to: str) -> float | None:
    """Return what turns a number of `unit` into one of `to`, or None if they measure different things."""
    if unit == to:
        return 1.0
    (base, size), (other_base, other_size) = size_of(unit), size_of(to)
    if base != other_base:
        return None
    return 1.0 if math.isclose(size, other_size, rel_tol=1e-12) else size / other_size


def is_astropy(value: object, *classes: str) -> bool:
    """Tell whether `value` is of one of astropy's classes, without importing it."""
    return any(kind.__name__ in classes and kind.__module__.startswith("astropy.") for kind in type(value).__mro__)


def split_unit(value: Any) -> tuple[Any, str | None]:
    """Return a quantity of astropy, pint or unyt as its bare numbers, with any mask, and its unit."""
    library = type(value).__module__.partition(".")[0]
    if library in ("pint", "unyt") and hasattr(value, "units"):
        return getattr(value, "magnitude" if library == "pint" else "value"), str(value.units)
    if library != "astropy" or not isinstance(value, np.ndarray):
        return value, None
    numbers, unit = np.asarray(getattr(value, "unmasked", value)), getattr(value, "unit", None)
    if np.any(mask := getattr(value, "mask", False)):
        numbers = np.ma.MaskedArray(numbers, np.asarray(mask))
    return numbers, None if unit is None else str(unit) or None
