"""Answers one plain query, or a few, through a probe that the commit keeps for the next call.

Each answer is None if the call needs the general path, which is also what reports a bad query.
Probes are looked up by the values of their arguments, and True equals 1, so only exact types may come here.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from kdstore.errors import InputError
from kdstore.filter.selection import Selection
from kdstore.query.nearest import NearestRequest
from kdstore.reading import read_queries
from kdstore.results import Matches, Neighbors
from kdstore.tree.search.probes import RangeProbe
from kdstore.tree.search.scope import Scope
from kdstore.view import View

MAX_PROBES = 64  # kinds of prepared search that one commit keeps
MAX_PROBE_K = 256  # past this, preparing a search is a small part of it
MAX_KEY_ORDERS = 64
PLAIN = (float, int)
_FLOAT64 = np.dtype(float)
_FLOATS = frozenset([float, np.float64])


def is_plain(coords: Any, skip_invalid: Any, where: Any, workers: Any) -> bool:
    """Return whether the arguments that all queries share are valid, and of kinds that a probe takes."""
    return (
        (where is None or type(where) is str)
        and coords is None
        and type(skip_invalid) is bool
        and (workers is None or (type(workers) is int and workers > 0))
    )


def answer_nearest(view: View, points: Any, k: int, p: float, max_distance: Any, where: Any) -> Neighbors | None:
    is_placed = type(points) is np.ndarray and points.shape in view.probe_shapes and _holds_floats(points)
    if k > MAX_PROBE_K or not (is_placed or (points := _one_point(view, points))):
        return None
    idle, probe = _borrow(view, (_nearest_probe, where, k, p, max_distance))
    if probe is None:
        return None
    found = probe.search_placed(points) if is_placed else probe.search(points)
    idle.append(probe)
    return found and Neighbors(view, found[0], found[1])


def answer_ball(view: View, point: Any, radius: Any, p: Any, where: Any, counts: bool, sort: Any = False) -> Any:
    """Return a count if it `counts`, or else `Matches`."""
    if type(p) in PLAIN and _is_float(radius) and radius >= 0 and (centre := _one_point(view, point)):
        return _answer_range(view, centre, radius + 0.0, p, where, counts, sort)  # never -0.0
    return None


def answer_box(view: View, low: Any, high: Any, where: Any, counts: bool, sort: Any = False) -> Any:
    """Return a count if it `counts`, or else `Matches`."""
    if view.space.has_exact_boxes and (first := _one_point(view, low)) and (second := _one_point(view, high)):
        return _answer_range(view, first + second, 0.0, None, where, counts, sort)
    return None


def _answer_range(
    view: View, query: list[float], radius: float, p: float | None, where: Any, counts: bool, sort: Any
) -> Any:
    if type(sort) is not bool:
        return None
    idle, probe = _borrow(view, (_range_probe, where, p, counts, sort))
    if probe is None:
        return None
    found = probe.count(query, radius) if counts else probe.collect(query, radius)
    idle.append(probe)
    return found if counts or found is None else Matches(view, *found)


def _borrow(view: View, recipe: tuple[Any, ...]) -> tuple[list[Any], Any]:
    """Return a list to put a probe back in, and the probe, or None if its filter isn't worth one yet.

    `recipe` is a function that makes one, the filter, and the function's other arguments.
    """
    idle = view.probes.get(recipe)
    if idle is None:
        if len(view.probes) >= MAX_PROBES:
            view.probes.clear()
        idle = view.probes[recipe] = []
    try:
        return idle, idle.pop()
    except IndexError:  # there is none yet, or other threads are using them all
        make: Callable[..., Any] = recipe[0]
        scope = Selection(view, recipe[1], workers=1).lasting_scope()
        return idle, make(view, scope, *recipe[2:]) if scope and scope.points else None


def _nearest_probe(view: View, scope: Scope, k: int, p: float, max_distance: float) -> Any:
    return NearestRequest(view, k, p, max_distance, 0, None, 1).probe(scope)


def _range_probe(view: View, scope: Scope, p: float | None, counts: bool, sort: bool) -> RangeProbe:
    space = view.space
    if p is None:
        return RangeProbe(scope, space.metric(None), space.box_placer, counts, sort)
    return RangeProbe(scope, space.metric(space.exponent(p), scope.tiny), space.point_placer, counts, sort)


def _one_point(view: View, point: Any) -> list[float] | None:
    """Return the coordinates of a point that is given as plain numbers, if there is anything to search."""
    kind, space = type(point), view.space
    if not view.live:
        return None
    if kind is dict:
        if len(point) != space.dim or not _are_floats(point.values()):
            return None
        keys = _key_order(view, tuple(point))
        return [point[key] for key in keys] if keys else None
    if not space.takes_bare_points:
        return None
    if kind is np.ndarray:
        return point.tolist() if point.shape == (space.dim,) and _holds_floats(point) else None
    return list(point) if kind in (list, tuple) and len(point) == space.dim and _are_floats(point) else None


def _key_order(view: View, keys: tuple[Any, ...]) -> list[str]:
    """Return a dict's keys in the order of the axes, or none if there is more to reading it than that.

    The reader alone knows what names mean, so it is shown a dict whose values tell where each has gone.
    """
    order = view.key_orders.get(keys)
    if order is None:
        if any(type(key) is not str for key in keys):
            return []
        key_of = {float(number): key for number, key in enumerate(keys, 1)}
        try:
            source = read_queries(view, {key: value for value, key in key_of.items()}, None)
            values = [value for chunk in source for value in chunk.points.reshape(-1).tolist()]
            order = [key_of[value] for value in values] if source.single and sorted(values) == list(key_of) else []
        except InputError:
            order = []
        if len(view.key_orders) >= MAX_KEY_ORDERS:
            view.key_orders.clear()
        view.key_orders[keys] = order
    return order


def _holds_floats(points: np.ndarray) -> bool:
    return points.dtype is _FLOAT64 or points.dtype.char in "df"


def _are_floats(values: Any) -> bool:
    return _FLOATS.issuperset(map(type, values)) or all(map(_is_float, values))


def _is_float(value: Any) -> bool:
    return type(value) in _FLOATS or (type(value) is int and abs(value) <= 2**53)
