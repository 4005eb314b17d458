"""Applies what a part of the input declares to the coordinates that were chosen from it."""

from collections.abc import Sequence
from typing import Any

from kdstore.common.messages import listing, show
from kdstore.common.names import unclashed
from kdstore.common.units import factor
from kdstore.errors import InputError
from kdstore.io.layout import AXES, axis_of, conventional_sets, plane_axes
from kdstore.io.meaning import Meaning, evening_scale
from kdstore.io.model import Layout, Part, ReadRequest, TablePart
from kdstore.io.spellings import HOURS, plain_unit, spelling_of
from kdstore.io.systems import System, require_earthly


class SomeAxes(Layout):
    """The layout of queries that have only some of an index's axes. Even one may be in a reference system."""


def with_stated_system(part: TablePart, request: ReadRequest) -> TablePart:
    """Apply the caller's system. If it says that a plain table is in degrees, x and y are longitude and latitude."""
    if request.crs and part.crs and part.declared:
        return _overruled(part, part.declared, request.crs)
    if not (request.crs and request.crs.is_geographic) or part.declared:
        return part
    sets = conventional_sets(part.names)
    if "earth" in sets or "flat" not in sets:
        return part
    return part._replace(declared=Layout("earth", 2, (sets["flat"][1], sets["flat"][0])))


def _overruled(part: TablePart, layout: Layout, system: System) -> TablePart:
    """Take away the units that a part's own system gave it, and the scale that went with them. No number changes."""
    units = zip(layout.names or (), _units_in(part.crs, part, layout), _units_in(system, part, layout), strict=False)
    if not (stale := {name for name, own, stated in units if own and own != stated}):
        return part
    return part._replace(units={name: unit for name, unit in part.units.items() if name not in stale}, scale=None)


def declared_units(part: Part, layout: Layout, system: System | None) -> list[str | None]:
    """Return the unit that each coordinate arrives in."""
    units = (
        [part.units.get(name) or _unit_in_name(name) for name in layout.names or ()]
        if isinstance(part, TablePart)
        else [part.unit] * layout.dim
    )
    if layout.space != "flat":
        # Of an angle, "d" and "h" are no times.
        units = [unit and plain_unit(unit.strip('"')) for unit in units]
        units = ["deg" if unit == "d" else unit for unit in units]
    if layout.space == "sky" and units[0] in HOURS:
        units[0] = "hourangle"
    return [own or usual for own, usual in zip(units, _units_in(system, part, layout), strict=True)]


def _unit_in_name(name: str) -> str | None:
    spelling = spelling_of(name)
    return spelling.unit if spelling else None


def as_stored(part: Part, layout: Layout, meaning: Meaning) -> Layout:
    """Return `layout` without the units in its names that conversion makes untrue: `ra (rad)` becomes `ra`."""
    if not isinstance(part, TablePart):
        return layout
    names = list(layout.names or ())
    for axis, spelling in enumerate(map(spelling_of, names)):
        unit = meaning.unit(axis) if layout.space == "flat" else "deg"
        if spelling and spelling.unit and unit and factor(spelling.unit, unit) != 1:
            names[axis] = unclashed(spelling.stem, part.names)
    return layout._replace(names=tuple(names))


def system_for(part: Part, layout: Layout, request: ReadRequest) -> System | None:
    """Return the system of the chosen coordinates. A file's own holds only for the columns that it declares."""
    system = request.crs
    if system is None and isinstance(part, TablePart):
        horizontal = part.declared.names[:2] if part.declared and part.declared.names else ()
        # Columns that were taken only for having an index's names may be stale copies of the geometry.
        is_alike = request.like and request.coords is None and part.declared and part.declared.space == layout.space
        system = part.crs if is_alike or set(horizontal) <= set(layout.names or ()) else None
    if system is None:
        return None
    is_too_few = layout.dim < 2 and not isinstance(request.like, SomeAxes)
    if is_too_few or layout.space == "sky" or (layout.space == "earth" and not system.is_geographic):
        raise InputError(
            f"the reference system {show(system.name)} doesn't suit {layout.dim}-D points in the {layout.space} space"
            + (f", with the coordinates {listing(layout.names)}" if layout.names else "")
        )
    if layout.space == "earth":
        require_earthly(system)
    return system


def _units_in(system: System | None, part: Part, layout: Layout) -> list[str | None]:
    """Return each coordinate's unit by its system, which has nothing to say of a fourth or of an attribute."""
    units: list[str | None] = [None] * layout.dim
    if system is None or layout.space != "flat":
        return units
    declared = part.declared if isinstance(part, TablePart) else None
    whole = declared.names if declared and declared.names else ()
    if layout.names and (layout.dim == 1 or set(layout.names) < set(whole)):  # their places say nothing
        axes = list(map(axis_of, layout.names))
        if set(axes) <= set(AXES["flat"]):
            return [system.height_unit if axis == "z" else system.unit for axis in axes]
    for axis, unit in zip(plane_axes(layout), [system.unit, system.unit, system.height_unit], strict=False):
        is_attribute = declared and layout.names and layout.names[axis] not in (*(declared.names or ()), "z")
        units[axis] = None if is_attribute else unit
    return units


def meaning_of(part: Part, layout: Layout, system: System | None, columns: Sequence[str]) -> Meaning:
    """Return what a part declares of its coordinates and of those `columns`."""
    units = zip(_units_in(system, part, layout), declared_units(part, layout, system), strict=True)
    stored_units = [usual or own for usual, own in units] if layout.space == "flat" else []
    meaning = Meaning(system, stored_units if any(stored_units) else ())
    if not isinstance(part, TablePart):
        return meaning
    column_units = {name: part.units[name] for name in columns if name in part.units}
    header = {kind: _narrowed(facts, {*columns, *(layout.names or ())}) for kind, facts in part.header.items()}
    return meaning._replace(column_units=column_units, header=header, access=part.access)


def measure_of(part: Part, layout: Layout, units: Sequence[str | None], to_ours: Sequence[float]) -> Meaning | None:
    """Return the period and the scale that a part declares for its coordinates, in whichever order they are taken.

    A scale that only evens out their `units` is left out, since whatever holds them does that for itself.
    """
    if not (isinstance(part, TablePart) and (part.period or part.scale) and part.declared):
        return None
    names, declared = layout.names or (), part.declared.names or ()
    if layout.space != part.declared.space or sorted(names) != sorted(declared):
        return None
    period, scale = ([own[declared.index(name)] for name in names] if own else [] for own in (part.period, part.scale))
    if scale == (evening_scale(units, plane_axes(layout)[0]) or [1] * layout.dim):
        scale = []
    period = [length * size for length, size in zip(period, to_ours, strict=False)]
    return Meaning(period=period or None, scale=scale or None)


def require_unit_of_system(layout: Layout, meaning: Meaning) -> None:
    """Refuse to store points under a system that came late, when their unit was settled as another than its own."""
    unit = meaning.crs and meaning.unit(plane_axes(layout)[0])
    if meaning.crs and unit and factor(unit, meaning.crs.unit) not in (None, 1):
        raise InputError(
            f"the earlier points are in {show(unit)}, but the reference system {show(meaning.crs.name)} is in "
            f"{show(meaning.crs.unit)}; convert them, and build again"
        )


def _narrowed(facts: Any, names: set[str]) -> Any:
    """Return a format's facts without what their "by_column" says of columns that aren't read."""
    if "by_column" not in facts:
        return facts
    return {**facts, "by_column": {name: own for name, own in facts["by_column"].items() if name in names}}


def factors(units: Sequence[str | None], layout: Layout, meaning: Meaning) -> list[float]:
    """Return what turns each coordinate from its own unit into that of `meaning`."""
    result = []
    for axis, unit in enumerate(units):
        wanted = meaning.unit(axis) if layout.space == "flat" else "deg"
        found = factor(unit, wanted) if unit and wanted else 1.0
        if found is None:
            name = layout.names[axis] if layout.names else AXES["flat"][axis] if layout.dim <= 3 else f"c{axis}"
            raise InputError(
                f"the coordinate {show(name)} is in {show(unit)}, which can't be converted to {show(wanted)}"
            )
        result.append(found)
    return result
