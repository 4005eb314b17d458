"""Reference systems. pyproj is imported only to read a new one, or to compare two that are spelt differently."""

import functools
import json
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from kdstore.common.messages import show
from kdstore.common.units import size_of
from kdstore.common.urls import is_url, without_secrets
from kdstore.errors import InputError

if TYPE_CHECKING:
    import pyproj

EARTHLY_RADII = (6.3e6, 6.4e6)  # metres. Every ellipsoid for the earth lies between, and no other planet's does


class System(NamedTuple):
    """What kdstore needs to know of a reference system. An index stores these fields."""

    wkt: str
    name: str
    is_geographic: bool  # x is a longitude and y a latitude
    unit: str  # of x and y
    height_unit: str | None

    def to_pyproj(self) -> "pyproj.CRS":
        return _parsed(self.wkt)


@functools.lru_cache
def _parsed(text: str) -> "pyproj.CRS":
    import pyproj

    try:
        return pyproj.CRS.from_user_input(text)
    except pyproj.exceptions.CRSError:
        shown = show(without_secrets(text) if is_url(text) else text)
        raise InputError(
            f'{shown} is no known reference system; name the right one, as in crs="EPSG:32610" (--crs)'
        ) from None


def system_of(crs: Any) -> System:
    """Return the system for a code, WKT, PROJJSON, or an object of pyproj's."""
    if isinstance(crs, System):
        return crs
    text = crs.to_wkt() if hasattr(crs, "to_wkt") else json.dumps(dict(crs)) if isinstance(crs, Mapping) else str(crs)
    return _described(text)


@functools.lru_cache
def _described(text: str) -> System:
    crs = _parsed(text)
    axes = crs.axis_info
    if len(axes) < 2:
        raise InputError(f"the reference system {show(crs.name)} has no horizontal axes")
    name = text if crs.name == "unknown" and text.startswith("+") else crs.name  # a PROJ string has no name
    height = _unit_of(axes[2], is_angle=False) if len(axes) > 2 else None
    # Angles from a body's centre, as on maps of the planets, aren't "geographic" to PROJ.
    in_angles = crs.is_geographic or getattr(crs.coordinate_system, "name", "") == "spherical"
    return System(crs.to_wkt(), name, in_angles, _unit_of(axes[0], in_angles), height)


def _unit_of(axis: Any, is_angle: bool) -> str:
    name, size = axis.unit_name, axis.unit_conversion_factor
    if is_angle:
        return "degree" if math.isclose(size, math.radians(1), rel_tol=1e-6) else name
    usual = ("metre", "foot", "US survey foot", "km")
    return next((known for known in usual if math.isclose(size, size_of(known)[1], rel_tol=1e-9)), f"{size!r} m")


def require_earthly(system: System) -> None:
    """Refuse angles that distances on our sphere would be wrong for."""
    low, high = EARTHLY_RADII
    ellipsoid = system.to_pyproj().ellipsoid
    if system.unit != "degree" or ellipsoid is None or not low < ellipsoid.semi_major_metre < high:
        raise InputError(f"the reference system {show(system.name)} isn't in degrees on the earth; project the points")


def common_system(known: System | None, new: System | None) -> System | None:
    """Return the system of two sets of points together. Whatever one of them leaves unsaid is taken to match."""
    if known is None or new is None or known.wkt == new.wkt:
        return known or new
    if not _match(known.wkt, new.wkt):
        twins = " (they differ in their parameters)" if known.name == new.name else ""
        raise InputError(
            f"the reference system {show(new.name)} differs from {show(known.name)}{twins}; nothing is reprojected, "
            "so convert the points, or if they are mislabelled, declare their system with crs (--crs)"
        )
    return new if new.height_unit and not known.height_unit else known


@functools.lru_cache
def _match(first: str, second: str) -> bool:
    # Without `strict`, a vertical part is compared only if both have one.
    pairs = zip(_parts(_parsed(first)), _parts(_parsed(second)), strict=False)
    return all(_are_equal(*pair) for pair in pairs)


def _parts(crs: "pyproj.CRS") -> list["pyproj.CRS"]:
    """Return the horizontal part, and any vertical one, without their hints for reprojecting."""
    if crs.is_bound and crs.source_crs:
        return _parts(crs.source_crs)
    if crs.is_compound:
        return [part for inner in crs.sub_crs_list for part in _parts(inner)]
    return (
        [crs.to_2d(), crs.to_3d().geodetic_crs or crs] if len(crs.axis_info) == 3 and not crs.is_geocentric else [crs]
    )


def _are_equal(first: "pyproj.CRS", second: "pyproj.CRS") -> bool:
    if _east_first(first).equals(_east_first(second), ignore_axis_order=True):
        return True
    # Older and vendors' dialects of WKT lose details, but PROJ can still tell which code they stand for.
    code = first.to_authority()
    return code is not None and code == second.to_authority()


def _east_first(crs: "pyproj.CRS") -> "pyproj.CRS":
    """Return a projected system with its axes as files have them. PROJ ignores the order of angles alone."""
    if not crs.is_projected or [axis.direction for axis in crs.axis_info] != ["north", "east"]:
        return crs
    definition = crs.to_json_dict()
    definition["coordinate_system"]["axis"].reverse()
    return _parsed(json.dumps(definition))
