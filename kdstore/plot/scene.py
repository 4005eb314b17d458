"""Chooses what a picture shows. However large the index, it reads a bounded number of points and nodes."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from kdstore.common import options
from kdstore.common.messages import counted
from kdstore.errors import InputError
from kdstore.index import Index
from kdstore.plot.charts import Chart, chart_for
from kdstore.plot.coloring import Coloring, coloring_of
from kdstore.reading import read_queries
from kdstore.results import Records
from kdstore.tree.outline import Node, outline

SAMPLE = 20_000  # points drawn
COLORED_SAMPLE = 100_000  # and with `color`, when they are the subject
USUAL_NODES, MOST_NODES = 1000, 50_000  # nodes read, without `depth` and with it
SMALLEST_BALL = 0.02  # of the picture's size; a smaller radius is zoomed in on
FEW = 100  # points that are always shown whole


class Query(NamedTuple):
    point: np.ndarray
    neighbors: np.ndarray  # points
    radius: float
    p: float


class Cut(NamedTuple):
    segment: int
    depth: int
    curve: np.ndarray


class Scene(NamedTuple):
    chart: Chart
    limits: np.ndarray  # the low and high corners, as spots
    points: np.ndarray
    ids: np.ndarray
    cuts: list[Cut]
    query: Query | None
    title: str
    coloring: Coloring | None


def compose(
    index: Index, point: Any, k: int, p: float, axes: Any, depth: int | None, color: Any, categorical: Any
) -> Scene:
    if not isinstance(index, Index):
        raise InputError(f"the first argument must be an Index, not {type(index).__name__}; kdstore.open gives one")
    depth = None if depth is None else options.whole_number("depth", depth, 0)
    if color is None and categorical is not None:
        raise InputError("categorical describes the column that color names; give color too")
    chart, rows = chart_for(index._view, axes), index.sample(SAMPLE if color is None else COLORED_SAMPLE)
    query, points = None if point is None else _ask(index, point, k, p), _points(rows)
    chart.face(points if query is None else np.vstack([points, query.point]))
    limits = _whole_limits(index, chart, points, query)
    note = f", a sample of {len(rows):,} shown" if len(rows) < len(index) else ""

    if query is None or len(index) <= FEW or not _is_too_small(chart, query, limits):
        nodes = _nodes(index, depth, 6 if index.dim <= 2 else 4, lambda _: True)
    else:
        rows, reach = _surroundings(index, point, query, chart)
        points, note = _points(rows), ", zoomed in on the query"
        chart.face(points)
        limits = _limits(chart, chart.around(query.point, reach), 0)
        nodes = _nodes(index, depth, 40, lambda node: chart.is_near(node, query.point, reach))

    segments = len(index._view.segments)
    title = counted(len(index))
    if index.dim > 2:
        title += f" in {index.dim}-D"
    if segments > 1:
        title += f", {segments} segments"
    coloring = None if color is None else coloring_of(index, rows, color, categorical)
    cuts = _cuts(chart, nodes, limits) if color is None or depth is not None else []
    return Scene(chart, limits, points, rows.ids, cuts, query, title + note, coloring)


def _points(rows: Records) -> np.ndarray:
    points = rows.points
    return np.column_stack([points[name] for name in points.dtype.names]) if points.dtype.names else points


def _ask(index: Index, point: Any, k: int, p: float) -> Query:
    given = [row for chunk in read_queries(index._view, point, None) for row in chunk.points[:2]]
    if len(given) != 1:
        raise InputError(f"point must be one point, not {'several' if given else 'none'}")
    near = index.nearest(point, min(options.whole_number("k", k, 1), max(len(index), 1)), p=p)
    radius = float(near.distances[near.found].max(initial=0))
    return Query(given[0], _points(index.get(near.ids[near.found])), radius, float(p))


def _limits(chart: Chart, spots: np.ndarray, margin: float) -> np.ndarray:
    corners = np.array([np.nanmin(spots, axis=0), np.nanmax(spots, axis=0)]) if len(spots) else np.zeros((2, 2))
    sizes = corners[1] - corners[0]
    pad = np.where(sizes > 0, margin * sizes, sizes[: len(chart.shown)].max() / 4 or 1)
    pad = np.maximum(pad, 1e-12 * np.abs(corners).max(axis=0))  # or rounding would leave an axis no length
    limits = corners + np.array([-pad, pad])
    if len(chart.shown) == 1:
        limits[:, 1] = -0.25, 1
    return limits


def _whole_limits(index: Index, chart: Chart, points: np.ndarray, query: Query | None) -> np.ndarray:
    spots = [chart.spots(points)]
    if len(points) < len(index):  # a sample misses outliers
        spots += [chart.outer_spots(root) for root in index.nodes(0)]
    if query is not None:
        spots.append(chart.around(query.point, query.radius))
    limits = _limits(chart, np.vstack(spots), 0.1 if len(index) <= FEW else 0.03)  # room for labels
    for side, length in enumerate(chart.periods):
        if length < math.inf:
            limits[:, side] = 0, length
    return limits


def _is_too_small(chart: Chart, query: Query, limits: np.ndarray) -> bool:
    rim, sides = chart.ball(query.point, query.radius, query.p), len(chart.shown)
    shares = ((np.nanmax(rim, axis=0) - np.nanmin(rim, axis=0)) / 2 / (limits[1] - limits[0]))[:sides]
    return bool(shares.min() < SMALLEST_BALL)


def _surroundings(index: Index, point: Any, query: Query, chart: Chart) -> tuple[Records, float]:
    """Return the rows around a query, and how far from it to show: a few leaves, if the ball stays visible."""
    near = index.nearest(point, min(SAMPLE, len(index)), p=chart.covering_norm)
    distances = near.distances.reshape(-1)
    reach = distances[min(2 * FEW, len(distances) - 1)] or distances[-1] or 1.0
    if query.radius:
        reach = np.clip(reach, 1.5 * query.radius, 10 * query.radius)
    return index.get(near.ids.reshape(-1)[distances <= 1.5 * reach]), float(reach)


def _nodes(index: Index, depth: int | None, usual_depth: int, enters: Callable[[Node], bool]) -> list[Node]:
    def walk(limit: int, most: int) -> list[Node]:
        walks = (outline(segment, number, limit, enters) for number, segment in enumerate(index._view.segments))
        return list(itertools.islice(itertools.chain.from_iterable(walks), most + 1))

    if depth is not None:
        if len(nodes := walk(depth, MOST_NODES)) > MOST_NODES:
            raise InputError(f"depth {depth} has over {MOST_NODES:,} nodes, too many to draw; give a smaller depth")
        return nodes
    while len(nodes := walk(usual_depth, USUAL_NODES)) > USUAL_NODES and usual_depth:
        usual_depth = max(max(node.depth for node in nodes) - 2, 0)
    return nodes


def _cuts(chart: Chart, nodes: list[Node], limits: np.ndarray) -> list[Cut]:
    """Return each split as a curve across its cell. `nodes` come parents first and low sides first."""
    cuts: list[Cut] = []
    waiting: dict[int, list[np.ndarray]] = {}  # by depth, the cells of the last parent's children
    for node in nodes:
        cell = waiting[node.depth].pop() if node.depth else chart.root_cell(node, limits)
        if node.axis is None or node.split is None:
            continue
        if (curve := chart.cut(cell, node.axis, node.split, node.depth)) is not None:
            cuts.append(Cut(node.segment, node.depth, curve))
        low_side, high_side = cell.copy(), cell.copy()
        low_side[1, node.axis] = high_side[0, node.axis] = node.split
        waiting[node.depth + 1] = [high_side, low_side]
    return cuts
