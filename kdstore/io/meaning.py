"""What an input declares about its numbers, and how the declarations of several inputs become one."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from kdstore.common.messages import show
from kdstore.common.units import factor
from kdstore.errors import InputError
from kdstore.io.systems import System, common_system
from kdstore.system.access import Access

NOTHING: Mapping[str, Any] = MappingProxyType({})


class Meaning(NamedTuple):
    """Whatever is None or absent was not declared, and matches anything."""

    crs: System | None = None
    units: Sequence[str | None] = ()  # of each coordinate, in flat space. Earth and sky are always in degrees
    column_units: Mapping[str, str] = NOTHING
    header: Mapping[str, Any] = NOTHING  # by format, what its writer needs to make the same kind of file, as JSON
    period: Sequence[float] | None = None  # this and the rest are declared only by an index
    scale: Sequence[float] | None = None
    access: Sequence[Access] = ()  # the most that a file made from it may allow

    def unit(self, axis: int) -> str | None:
        return self.units[axis] if self.units else None

    def named_units(self, space: str, coordinates: Sequence[str]) -> dict[str, str]:
        """Return the unit of each coordinate and column that has one."""
        units = zip(coordinates, self.units if space == "flat" else ["deg", "deg"], strict=False)
        return {**self.column_units, **{name: unit for name, unit in units if unit}}

    def joined(self, new: Meaning) -> Meaning:
        """Return the meaning of these points and some `new` ones, once those are in our units."""
        crs, units = common_system(self.crs, new.crs), [self.unit(axis) or own for axis, own in enumerate(new.units)]
        for name in self.column_units.keys() & new.column_units.keys():
            if factor(new.column_units[name], self.column_units[name]) != 1:
                raise InputError(
                    f"column {show(name)} is in {show(new.column_units[name])}, but was in "
                    f"{show(self.column_units[name])} before; convert it"
                )
        for what, ours, theirs in [("period", self.period, new.period), ("scale", self.scale, new.scale)]:
            if ours:
                require_alike(what, theirs, ours, "earlier ones have")
        return self._replace(
            crs=crs,
            units=units or self.units,
            column_units={**new.column_units, **self.column_units},
            header=_joined_headers(self.header, new.header),
            period=self.period or new.period,
            scale=self.scale or new.scale,
            access=(*self.access, *new.access),
        )


def require_alike(what: str, declared: Sequence[float] | None, ours: Sequence[float], whose: str) -> None:
    """Refuse points that declare another period or scale than `ours`, which is empty for none."""
    if declared and not (ours and all(math.isclose(*pair, rel_tol=1e-12) for pair in zip(declared, ours, strict=True))):
        raise InputError(
            f"the points come from an index with the {what} {list(declared)}, but {whose} {list(ours) or 'none'}; "
            f"to take them anyway, pass them as a plain table"
        )


def evening_scale(units: Sequence[str | None], across: int) -> list[float] | None:
    """Return the scale that measures every axis in the unit of the axis `across`, if they need one."""
    wanted = units[across] if units else None
    factors = [(factor(unit, wanted) if unit and wanted else None) or 1.0 for unit in units]
    return factors if set(factors) - {1} else None


def _joined_headers(known: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """The first header of each format stands, except that those of LAS tiles are merged."""
    headers = {**new, **known}
    if "las" in known and "las" in new:
        from kdstore.io.las_facts import joined

        headers["las"] = joined(known["las"], new["las"])
    return headers


UNDECLARED = Meaning()
