"""Answers one plain query, or a small batch, through a probe that the commit keeps for the next call.

Each answer is None if the call needs the general path, which is also what reports a bad query.
Probes are looked up by the values of their arguments, and True equals 1, so only exact types may come here.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kdstore.common.labels import labels_of
from kdstore.common.memo import remember
from kdstore.errors import InputError
from kdstore.filter.selection import Selection
from kdstore.io.model import FROM_ZERO, Chunk
from kdstore.query.carrying import PlainQueries
from kdstore.query.nearest import NearestRequest
from kdstore.reading import column_order, plain_points
from kdstore.results import Matches, Neighbors
from kdstore.tree.search.probes import PROBE_DIM, PROBE_QUERIES, RangeProbe, RangesProbe
from kdstore.tree.search.scope import Scope
from kdstore.view import View

MAX_PROBE_K = 256  # past this, preparing a search is a small part of it
_BARE = (list, tuple)
_FLOAT64 = np.dtype(float)
_INTS = frozenset([int, np.int64, np.int32, np.int16, np.int8, np.uint64, np.uint32, np.uint16, np.uint8])
PLAIN = _INTS | {float, np.float64, np.float32, np.float16}


def is_plain(coords: Any, skip_invalid: Any, where: Any, workers: Any) -> bool:
    """Return whether the arguments that all queries share are valid, and of kinds that a probe takes."""
    return (
        (where is None or (type(where) is str and "@" not in where))
        and coords is None
        and type(skip_invalid) is bool
        and (workers is None or (type(workers) is int and (workers > 0 or workers == -1)))
    )


def answer_nearest(view: View, points: Any, k: Any, p: Any, max_distance: Any, where: Any) -> Neighbors | None:
    if type(k) not in _INTS or k > MAX_PROBE_K or type(p) not in PLAIN:
        return None
    if type(max_distance) is not float and (max_distance := _distance(view, max_distance)) is None:
        return None
    if type(points) is np.ndarray and points.shape in view.probe_shapes and _holds_floats(points):
        placed = points
    elif point := _one_point(view, points):
        placed = None
    elif (placed := _placed(view, points)) is None:
        return None
    recipe = (_nearest_probe, where, k, p, max_distance)
    try:
        probe = (idle := view.probes[recipe]).pop()
    except LookupError:
        idle, probe = _new_probe(view, recipe)
        if probe is None:
            return None
    found = probe.search(point) if placed is None else probe.search_placed(placed)
    idle.append(probe)
    if not found:
        return None
    result = Neighbors(view, found[0], found[1])
    if placed is not points and type(points) not in _BARE:
        result._queries = _table_of(view, points)
    return result


def answer_ball(view: View, point: Any, radius: Any, p: Any, where: Any, counts: bool, sort: Any = False) -> Any:
    """Return a count if it `counts`, or else `Matches`."""
    if not (type(radius) is float and radius > 0) and (radius := _distance(view, radius)) is None:
        return None
    if type(p) not in PLAIN or type(sort) is not bool:
        return None
    if centre := _one_point(view, point):
        return _answer_range(view, point, centre, radius, (_range_probe, where, p, counts, sort))
    if (centres := _placed(view, point)) is not None:
        return _answer_range(view, point, [centres], radius, (_ranges_probe, where, p, counts, sort))
    return None


def answer_box(view: View, low: Any, high: Any, where: Any, counts: bool, sort: Any = False) -> Any:
    """Return a count if it `counts`, or else `Matches`."""
    if type(sort) is not bool:
        return None
    if (first := _one_point(view, low)) and (second := _one_point(view, high)):
        return _answer_range(view, low, first + second, 0.0, (_range_probe, where, None, counts, sort))
    if corners := _placed_boxes(view, low, high):
        return _answer_range(view, low, corners, 0.0, (_ranges_probe, where, None, counts, sort))
    return None


def _answer_range(view: View, given: Any, query: Sequence[Any], radius: float, recipe: tuple[Any, ...]) -> Any:
    try:
        probe = (idle := view.probes[recipe]).pop()
    except LookupError:
        idle, probe = _new_probe(view, recipe)
        if probe is None:
            return None
    found = probe.search(query, radius)
    idle.append(probe)
    if type(found) is not tuple:
        return found
    result = Matches(view, found[0], found[1], found[2])
    if type(given) not in _BARE:
        result._queries = _table_of(view, given)
    return result


def _table_of(view: View, points: Any) -> PlainQueries | None:
    """Return what `carry` would read, if the queries have columns."""
    return None if type(points) is np.ndarray and points.dtype.names is None else PlainQueries(view, points)


def _new_probe(view: View, recipe: tuple[Any, ...]) -> tuple[list[Any], Any]:
    """Return a list to put a probe back in, and the probe, or None if its filter isn't worth one yet.

    It is for when there is none yet, or other threads are using them all.
    `recipe` is a function that makes one, the filter, and the function's other arguments.
    """
    if (idle := view.probes.get(recipe)) is None:
        idle = remember(view.probes, recipe, [])
    make: Callable[..., Any] = recipe[0]
    scope = Selection(view, recipe[1], workers=1).lasting_scope()
    return idle, make(view, scope, *recipe[2:]) if scope and scope.points else None


def _nearest_probe(view: View, scope: Scope, k: int, p: float, max_distance: float) -> Any:
    return NearestRequest(view, k, p, max_distance, 0, None, 1).probe(scope)


def _range_probe(view: View, scope: Scope, p: float | None, counts: bool, sort: bool) -> RangeProbe:
    space = view.space
    if p is None:
        return RangeProbe(scope, space.metric(None), space.box_placer, space.has_walls, counts, sort)
    return RangeProbe(scope, space.metric(space.exponent(p), scope.tiny), space.point_placer, False, counts, sort)


def _ranges_probe(view: View, scope: Scope, p: float | None, counts: bool, sort: bool) -> RangesProbe:
    space = view.space
    metric = space.metric(None if p is None else space.exponent(p), scope.tiny)
    return RangesProbe(scope, metric, p is None and space.has_walls, counts, sort)


def _distance(view: View, value: Any) -> float | None:
    """Return a number, or a text such as "25km", as a distance, if it is a valid one."""
    if type(value) is not str:
        return number + 0.0 if (number := _exact(value)) is not None and number >= 0 else None  # never -0.0
    if (distance := view.distances.get(value)) is not None:
        return distance
    try:
        return remember(view.distances, value, view.space.distance("distance", value))
    except InputError:
        return None


def _one_point(view: View, point: Any) -> list[float] | None:
    """Return the coordinates of a point that is given as plain numbers, if there is anything to search."""
    kind, space = type(point), view.space
    if not view.live:
        return None
    if kind is dict or (kind is np.void and point.dtype.names):
        names = tuple(point) if kind is dict else point.dtype.names
        if len(names) != space.dim or not (order := view.column_orders.get(names) or column_order(view, names)):
            return None
        values = [point[order[0]], point[order[1]]] if len(order) == 2 else [point[name] for name in order]
    elif not space.takes_bare_points:
        return None
    elif kind is np.ndarray and point.shape == (space.dim,) and point.dtype.char in "dfil":
        values = point.tolist()
        if point.dtype is _FLOAT64:
            return values
    elif kind in (list, tuple) and len(point) == space.dim:
        values = list(point)
    else:
        return None
    for value in values:
        if type(value) is not float:
            exact: list[Any] = list(map(_exact, values))
            return None if None in exact else exact
    return values


def _few_points(view: View, points: Any) -> Chunk | None:
    """Return a small batch of plain queries, if there is anything to search."""
    space = view.space
    if not view.live or space.dim > PROBE_DIM:
        return None
    if type(points) is np.ndarray and points.ndim == 2:
        fits = space.takes_bare_points and 0 < len(points) <= PROBE_QUERIES and points.shape[1] == space.dim
        rows = np.require(points, _FLOAT64, ["C", "A"]) if fits and _holds_floats(points) else None
    else:
        rows = plain_points(view, points, PROBE_QUERIES)
    return None if rows is None else Chunk(rows, None, FROM_ZERO)


def _placed(view: View, points: Any) -> np.ndarray | None:
    if (chunk := _few_points(view, points)) is None:
        return None
    try:
        placed, tiny = view.space.place(chunk)
    except InputError:
        return None
    return None if tiny else placed


def _placed_boxes(view: View, low: Any, high: Any) -> list[np.ndarray] | None:
    """Corners with pandas labels would have to be matched by those."""
    if not ((first := _few_points(view, low)) and (second := _few_points(view, high))) or labels_of(high) is not None:
        return None
    try:
        boxes = view.space.boxes(first, second)
    except InputError:
        return None
    return [boxes.low, boxes.high, boxes.walls] if boxes.exact else [boxes.low, boxes.high]


def _holds_floats(points: np.ndarray) -> bool:
    return points.dtype is _FLOAT64 or points.dtype.char in "df"


def _exact(value: Any) -> float | None:
    """Return a plain number as a float, if that is sure to hold it."""
    kind = type(value)
    return float(value) if kind in PLAIN and (kind not in _INTS or abs(int(value)) <= 2**53) else None
