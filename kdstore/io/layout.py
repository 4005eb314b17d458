"""Which columns of a table are the coordinates, and in which space."""

import re
import warnings
from collections.abc import Mapping, Sequence

from kdstore.common.messages import listing, show
from kdstore.common.names import find, fold
from kdstore.errors import InputError, UnknownKeyError
from kdstore.io.model import Coords, Layout, ReadRequest, TablePart
from kdstore.io.spellings import spelling_of
from kdstore.kernels.arguments import MAX_DIM

AXES = {"flat": ("x", "y", "z"), "earth": ("lat", "lon"), "sky": ("ra", "dec")}
_ALIASES = {"latitude": "lat", "longitude": "lon", "lng": "lon", "long": "lon"}


def axis_of(name: str) -> str:
    """Return the conventional axis that `name` stands for, or else its folded self."""
    key = fold(name)
    return _ALIASES.get(key, key)


def usual_axis(name: str) -> str:
    spelling = spelling_of(name)
    return spelling.axis if spelling else fold(name)


def plane_axes(layout: Layout) -> list[int]:
    """Return the positions of the coordinates that a map or a GIS calls x, y and, if there is one, z."""
    if layout.space != "flat":
        return [1, 0] if layout.space == "earth" else [0, 1]
    axes = [{"lon": "x", "lat": "y"}.get(axis, axis) for axis in map(usual_axis, layout.names or ())]
    named = [axes.index(axis) for axis in AXES["flat"] if axis in axes]
    order = [*named, *(axis for axis in range(layout.dim) if axis not in named)]
    return (order if {"x", "y"} <= set(axes) else list(range(layout.dim)))[:3]


def mapping_example(space: str) -> str:
    first, second = AXES[space][:2]
    return f'coords={{"{first}": ..., "{second}": ...}} (--coords {first}=...,{second}=...)'


def choose(part: TablePart, request: ReadRequest) -> Layout:
    """Return the coordinates of `part`, spelt as it spells them."""
    like = request.like
    space = like.space if like else request.space
    coords = request.coords
    if part.geometry is not None and coords in (part.geometry, [part.geometry], (part.geometry,)):
        coords = None
    if coords is None and {"X", "Y", "Z", "bit_fields"} <= set(part.names):
        raise InputError(
            "X, Y and Z are the raw integers of LAS records, without their scales and offsets; "
            "pass the file, what laspy.read returns, or its .points, and not .points.array"
        )
    if coords is not None:
        layout = _explicit(part, coords, space, like)
    elif like is not None:
        layout = _matching(part, like)
    else:
        layout = _conventional(part, space)

    names = layout.names or ()
    if len(set(names)) < len(names) or not 1 <= len(names) <= MAX_DIM:
        raise InputError(f"coords must name 1 to {MAX_DIM} different columns, but names {listing(names)}")
    if like is not None and layout.dim != like.dim:
        raise InputError(f"the coordinates are {listing(names)}, but the index has {like.dim} dimensions")
    asked_for_flat = request.space == "flat" or (like is not None and coords is not None)
    if layout.space == "flat" and not asked_for_flat and _has_degrees(part, names, like):
        fix = "name them with coords" if like else 'pass space="flat"'
        raise InputError(
            f"the coordinates {listing(names)} include angles in degrees, where straight-line distance "
            f"is wrong; index the two angles alone, or {fix} to treat them as flat anyway"
        )
    return layout


def _has_degrees(part: TablePart, names: Sequence[str], like: Layout | None) -> bool:
    declared = part.declared
    if declared and declared.space == "earth" and set(declared.names or ()) <= set(names):
        # An index that is flat on names like these was made so on purpose.
        return like is None or _angular_space(like.names or ()) is None
    return like is None and _angular_space(names) is not None


def _angular_space(names: Sequence[str]) -> str | None:
    axes = {axis_of(name) for name in names}
    return next((space for space in ("earth", "sky") if axes.issuperset(AXES[space])), None)


def _layout(space: str, names: Sequence[str]) -> Layout:
    return Layout(space, len(names), tuple(names))


def _on_axes(names: Sequence[str], axes: Sequence[str]) -> list[str] | None:
    """Return the column for each of `axes`, or None unless each has exactly one."""
    found = [[name for name in names if axis_of(name) == axis] for axis in axes]
    return [matches[0] for matches in found] if all(len(matches) == 1 for matches in found) else None


def conventional_sets(names: Sequence[str]) -> dict[str, list[str]]:
    """Return the columns with conventional names, for each space that has a full set."""
    has_z = any(axis_of(name) == "z" for name in names)
    sets = {space: _on_axes(names, axes if has_z else axes[:2]) for space, axes in AXES.items()}
    return {space: found for space, found in sets.items() if found}


def _usual_on_axes(names: Sequence[str], axes: Sequence[str]) -> list[str] | None:
    """As `_on_axes`, for the usual names of each field. They must be of one family, as RAJ2000 and DEJ2000 are."""
    spelt = {name: spelling for name in names if (spelling := spelling_of(name)) and spelling.axis in axes}
    if sorted(spelling.axis for spelling in spelt.values()) != sorted(axes):
        return None
    if len({spelling.family for spelling in spelt.values() if spelling.axis != "z"}) > 1:
        return None
    minutes = {f"{fold(spelling.stem)}_{word}" for spelling in spelt.values() for word in ("m", "min", "minutes")}
    if any(fold(name) in minutes and name not in spelt for name in names):
        return None  # beside lat_min, lat_deg is only the whole degrees
    return sorted(spelt, key=lambda name: axes.index(spelt[name].axis))


def _usual_sets(names: Sequence[str]) -> dict[str, list[str] | None]:
    """Return the columns with usual names for each space that has some, or None where they make no single set."""
    present = set(map(usual_axis, names))
    sets = {space: _usual_on_axes(names, axes[:2]) for space, axes in AXES.items() if present >= set(axes[:2])}
    if (plane := sets.get("flat")) and "z" in present:
        # Like x and y, `x (m)` and `y (m)` leave an elevation as a column.
        heights = [name for name in names if "easting" in fold(plane[0]) or "elev" not in fold(name)]
        sets["flat"] = _usual_on_axes(heights, AXES["flat"]) if "z" in map(usual_axis, heights) else plane
    return sets


def names_coordinates(names: Sequence[str], request: ReadRequest) -> bool:
    """Tell whether a row of text has the names that the caller, the index or convention gives the coordinates."""
    coords = request.coords
    if isinstance(coords, str):
        coords = re.split("[,:]", re.sub("[^,]*=", "", coords))
    elif isinstance(coords, Mapping):
        coords = list(coords.values())
    present = set(map(fold, names))
    asked = [some for some in (coords, request.like and request.like.names) if some]
    return any(present >= {fold(str(name)) for name in some} for some in asked) or bool(_usual_sets(names))


def _conventional(part: TablePart, space: str | None) -> Layout:
    if part.declared and space in (None, part.declared.space):
        return part.declared
    sets = conventional_sets(part.names)
    usual = _usual_sets(part.names)
    for candidates in (sets, usual):  # plain names outrank the others
        if space and (names := candidates.get(space)):
            return _layout(space, names)
        if len(candidates) == 1:
            [(found, names)] = candidates.items()
            if names and space is None:
                return _layout(found, names)
            if names and space == "flat":
                return _layout(space, sorted(names, key=part.names.index))
    if space in ("earth", "sky"):
        raise _ask(part, f"no single pair of columns is named {' and '.join(AXES[space])}", space)
    problem = "more than one set of columns" if sets or len(usual) > 1 else "no single set of columns"
    likely = next(iter(usual)) if len(usual) == 1 and space is None else "flat"
    raise _ask(part, f"{problem} is named like coordinates (x, y[, z]; lat, lon; ra, dec)", likely)


def _matching(part: TablePart, like: Layout) -> Layout:
    """Match by stored name, then by conventional name. Position never counts."""
    stored = like.names or ()
    found = [match for name in stored if (match := find(name, part.names)) is not None]
    if len(found) == like.dim:
        return _layout(like.space, found)
    declared = part.declared
    if declared and declared[:2] == like[:2] and (like.space != "flat" or not stored):
        return declared
    if like.names is None and like.space == "flat" and part.headerless and len(part.names) == like.dim:
        return _layout("flat", part.names)  # neither side has names: this is an array saved as text

    axes: Sequence[str] = AXES[like.space][: like.dim]
    if like.space == "flat" and any(axis_of(name) in known for name in stored for known in AXES.values()):
        axes = [axis_of(name) for name in stored]  # an index on (x, z) must not take (x, y)
    if len(axes) == like.dim and (names := _on_axes(part.names, axes)):
        return _layout(like.space, names)
    if like.space == "flat" and any(map(spelling_of, stored)):
        axes = [usual_axis(name) for name in stored]
    if len(axes) == like.dim and (names := _usual_on_axes(part.names, axes)):
        return _layout(like.space, names)
    wanted = f"coordinates {listing(stored)}" if stored else f"{like.dim} coordinates"
    raise _ask(part, f"no columns match the index's {wanted}", like.space)


def _ask(part: TablePart, problem: str, space: str) -> InputError:
    how = "coords=[names] (--coords a,b or first:last)" if space == "flat" else mapping_example(space)
    header = "there is no header, so " if part.headerless else ""
    return InputError(f"{problem}; {header}the columns are {listing(part.names)}; choose with {how}")


def column_named(name: object, names: Sequence[str], argument: str) -> str:
    """Return the column that the caller's `argument` means by `name`."""
    found = find(str(name), names)
    if found is None:
        raise UnknownKeyError(f"{argument} names {show(name)}, but the columns are {listing(names)}")
    return found


def _explicit(part: TablePart, coords: Coords, space: str | None, like: Layout | None) -> Layout:
    if isinstance(coords, str):
        coords = _parse(coords, part.names, like)
    if isinstance(coords, Mapping):
        return _mapped(part, coords, space)
    names = [column_named(name, part.names, "coords") for name in coords or ()]
    declared = part.declared
    is_declared = declared and sorted(names) == sorted(declared.names or ())
    if declared and is_declared and declared.space == "earth" and space in (None, "earth"):
        return declared
    angular = _angular_space(names) if len(names) == 2 else None
    usual = next((some for some in ("earth", "sky") if len(names) == 2 and _usual_on_axes(names, AXES[some])), None)
    if usual and not (space or angular):
        warnings.warn(
            f'{listing(names)} are taken as flat; if they are angles, pass space="{usual}" (--space {usual})',
            stacklevel=1,
        )
    space = space or angular or "flat"
    if space == "flat":
        return _layout(space, names)
    if space != usual:
        raise InputError(f"the order of {listing(names)} would be a guess; pass {mapping_example(space)}")
    return _layout(space, _usual_on_axes(names, AXES[space]) or ())


def _mapped(part: TablePart, coords: Mapping[str, str], space: str | None) -> Layout:
    by_axis = {axis_of(str(axis)): name for axis, name in coords.items()}
    for found, all_axes in AXES.items():
        axes = all_axes[: len(coords)] if found == "flat" else all_axes
        if len(axes) == len(coords) and set(axes) == set(by_axis) and space in (None, found):
            return _layout(found, [column_named(by_axis[axis], part.names, "coords") for axis in axes])
    needed = " or ".join(", ".join(axes) for found, axes in AXES.items() if space in (None, found))
    raise InputError(f"coords has the keys {listing(list(coords))}, but needs {needed}")


def _parse(text: str, names: Sequence[str], like: Layout | None) -> list[str] | dict[str, str]:
    """Read the command line's forms: "a,b,c", "first:last" and "lat=y,lon=x"."""
    if text in names:
        return [text]
    items = [item.strip() for item in text.split(",")]
    if all("=" in item and find(item, names) is None for item in items):
        return {axis.strip(): name.strip() for axis, _, name in (item.partition("=") for item in items)}
    chosen: list[str] = []
    for item in items:
        if ":" not in item or find(item, names) is not None:
            chosen.append(item)
            continue
        first, last = (names.index(column_named(end, names, "coords")) for end in item.split(":", 1))
        if first > last:
            raise InputError(f"the range {show(item)} runs backwards; the columns are {listing(names)}")
        chosen += names[first : last + 1]
    # A range follows this table's order, which need not be the index's.
    if ":" in text and like and like.names and sorted(map(fold, chosen)) == sorted(map(fold, like.names)):
        return list(like.names)
    return chosen
