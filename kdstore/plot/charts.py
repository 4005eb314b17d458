"""How a space lies on the page.

A *point* has the user's coordinates, and a *spot* is (across, up) on the page. A *curve* is an (n, 2) array of
spots, with a row of NaN wherever it breaks. A *cell* is the low and high corners of a box in the tree's coordinates.
"""

import itertools
import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from kdstore.common.messages import harmless, listing, show
from kdstore.errors import ArgumentError
from kdstore.io.model import Chunk, row_namer
from kdstore.space import Flat, Space, Sphere
from kdstore.tree.outline import Node
from kdstore.view import View

_TURN = np.linspace(0, 2 * np.pi, 361)


def chart_for(view: View, axes: Any) -> Chart:
    space = view.space
    shown = None if axes is None else _shown(view, axes)
    if isinstance(space, Sphere):
        return Globe(space, shown or [1 - space.latitude_axis, space.latitude_axis])
    assert isinstance(space, Flat)
    return Plane(space, shown or [0, 1][: space.dim])


def _shown(view: View, axes: Any) -> list[int]:
    space, given = view.space, list(axes) if isinstance(axes, list | tuple | np.ndarray) else [axes]
    shown = [_axis_number(view, axis) for axis in given]
    if len(shown) != min(space.dim, 2) or len(set(shown)) < len(shown):
        needed = "two different coordinates" if space.dim > 1 else "the one coordinate"
        raise ArgumentError("axes", f"must be {needed} of {listing(space.axes)}, not {show(axes)}")
    return shown


def _axis_number(view: View, axis: Any) -> int:
    names = view.space.axes
    if isinstance(axis, int | np.integer) and not isinstance(axis, bool) and 0 <= axis < len(names):
        return int(axis)
    if isinstance(axis, str) and (name := view.resolve(axis)) in names:
        return names.index(name)
    raise ArgumentError(
        "axes",
        f"must be among the coordinates {listing(names)}, or numbers from 0 to {len(names) - 1}, not {show(axis)}",
    )


class Chart(ABC):
    space: Space
    covering_norm: float  # the `p` of a ball that covers a square of the page
    has_filled_balls: bool  # whether the inside of a ball's curve is always the inside of the ball

    def __init__(self, space: Space, shown: list[int]) -> None:
        self.space, self.shown = space, shown
        self.labels = [harmless(space.axes[axis]) for axis in shown]
        self.periods = [space.period[axis] if len(space.period) else math.inf for axis in shown]

    def face(self, points: np.ndarray) -> None:  # noqa: B027
        """Turn so that these points aren't parted by an edge of the page, if the chart can."""

    def shifts(self) -> np.ndarray:
        """Return the offsets at which the page repeats itself, none first."""
        steps = [[0.0] if length == math.inf else [0.0, -length, length] for length in [*self.periods, math.inf][:2]]
        return np.array(list(itertools.product(*steps)))

    @abstractmethod
    def spots(self, points: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def outer_spots(self, root: Node) -> np.ndarray:
        """Return spots that a picture must hold to show all of a tree, as far as its root tells."""

    @abstractmethod
    def aspect(self, limits: np.ndarray) -> float:
        """Return the height on the page of a unit up, over the width of a unit across."""

    @abstractmethod
    def ball(self, point: np.ndarray, radius: float, p: float) -> np.ndarray:
        """Return a ball's rim."""

    @abstractmethod
    def around(self, point: np.ndarray, radius: float) -> np.ndarray:
        """Return spots whose bounding box holds everything within `radius` of `point`."""

    @abstractmethod
    def root_cell(self, root: Node, limits: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def cut(self, cell: np.ndarray, axis: int, value: float, depth: int) -> np.ndarray | None:
        """Return the curve along which a split parts its cell, or None if it can't be seen."""

    def is_near(self, node: Node, point: np.ndarray, radius: float) -> bool:
        """Return whether a node reaches into a square of the page around `point`."""
        placed = self.space.place(Chunk(np.array([point]), None, row_namer())).points
        to_corners = radius if self.covering_norm == math.inf else radius * 1.5
        return bool(self.space.gaps(placed, node.low, node.high, self.covering_norm)[0] <= to_corners)


class Plane(Chart):
    """Flat space, projected onto two axes. With one dimension, the points lie along the line `up = 0`."""

    space: Flat
    covering_norm, has_filled_balls = math.inf, True

    def spots(self, points: np.ndarray) -> np.ndarray:
        spots = np.zeros((len(points), 2))
        spots[:, : len(self.shown)] = self.space.wrap(points)[:, self.shown]
        return spots

    def outer_spots(self, root: Node) -> np.ndarray:
        return self.spots(np.array([root.low, root.high], float))

    @property
    def _scales(self) -> np.ndarray:
        """The distance that a unit across, and a unit up, each count for."""
        return np.resize(self.space.scale[list(self.shown)], 2) if len(self.space.scale) else np.ones(2)

    def aspect(self, limits: np.ndarray) -> float:
        return float(self._scales[1] / self._scales[0])

    def ball(self, point: np.ndarray, radius: float, p: float) -> np.ndarray:
        """A p-norm ball projects to the p-norm ball of the same radius."""
        rim = np.column_stack([np.cos(_TURN), np.sin(_TURN)])
        rim /= np.abs(rim).max(axis=1, keepdims=True)  # a square, so that no power overflows
        rim /= np.linalg.norm(rim, p, axis=1, keepdims=True)
        if len(self.shown) == 1:
            square = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1], [-1, -1]])
            return self.spots(point[None]) + square * [radius / self._scales[0], 0.06]
        return self.spots(point[None]) + radius * rim / self._scales

    def around(self, point: np.ndarray, radius: float) -> np.ndarray:
        return self.ball(point, radius, math.inf)

    def root_cell(self, root: Node, limits: np.ndarray) -> np.ndarray:
        cell = np.array([root.low, root.high], float)
        for side, (axis, length) in enumerate(zip(self.shown, self.periods, strict=True)):
            outer = min(limits[0, side], cell[0, axis]), max(limits[1, side], cell[1, axis])
            cell[:, axis] = outer if length == math.inf else (0, length)
        return cell

    def cut(self, cell: np.ndarray, axis: int, value: float, depth: int) -> np.ndarray | None:
        if axis not in self.shown:
            return None
        if len(self.shown) == 1:
            return np.array([[value, -0.1], [value, 0.15 + 0.8 * 0.7**depth]])
        ends = cell[:, self.shown]
        ends[:, self.shown.index(axis)] = value
        return ends


class Globe(Chart):
    """Longitude against latitude. The tree splits unit vectors by planes, which cut the sphere along circles."""

    space: Sphere
    covering_norm, has_filled_balls = 2, False

    def __init__(self, space: Sphere, shown: list[int]) -> None:
        super().__init__(space, shown)
        self._up = shown.index(space.latitude_axis)
        self._west, self._radius = space.west, space.radius

    def face(self, points: np.ndarray) -> None:
        longitudes = points[:, 1 - self.space.latitude_axis]
        if len(points) and np.ptp((longitudes - self._west + 180) % 360) < np.ptp((longitudes - self._west) % 360) / 2:
            self._west += 180 if self._west < 0 else -180

    def spots(self, points: np.ndarray) -> np.ndarray:
        spots = points[:, self.shown]
        spots[:, 1 - self._up] = (spots[:, 1 - self._up] - self._west) % 360 + self._west
        return spots

    def aspect(self, limits: np.ndarray) -> float:
        shrink = math.cos(math.radians(min(abs(limits[:, self._up].mean()), 80)))
        return 1 / shrink if self._up else shrink

    def _vector(self, point: np.ndarray) -> np.ndarray:
        return self.space.unit_vectors(np.array([point]))[0]

    def _curve(self, vectors: np.ndarray) -> np.ndarray:
        x, y, z = vectors.T
        degrees = np.degrees([np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)])
        spots = self.spots((degrees[::-1] if self.space.latitude_axis else degrees).T)
        return np.insert(spots, np.flatnonzero(np.abs(np.diff(spots[:, 1 - self._up])) > 180) + 1, np.nan, axis=0)

    def ball(self, point: np.ndarray, radius: float, p: float) -> np.ndarray:
        centre, angle = self._vector(point), min(radius / self._radius, math.pi)
        sideways = np.linalg.svd(centre[None])[2][1:]  # two unit vectors at right angles to the centre
        rim = np.column_stack([np.cos(_TURN), np.sin(_TURN)]) @ sideways
        return self._curve(math.cos(angle) * centre + math.sin(angle) * rim)

    def around(self, point: np.ndarray, radius: float) -> np.ndarray:
        ends = np.repeat(self.spots(point[None]), 2, axis=0)  # these reach a pole that the ball covers
        ends[:, self._up] = np.clip(ends[:, self._up] + np.degrees([-radius, radius]) / self._radius, -90, 90)
        return np.vstack([self.ball(point, radius, 2), ends])

    def outer_spots(self, root: Node) -> np.ndarray:
        return np.empty((0, 2))

    def root_cell(self, root: Node, limits: np.ndarray) -> np.ndarray:
        margin = 0.05 * (root.high - root.low).max()
        return np.array([root.low - margin, root.high + margin])

    def cut(self, cell: np.ndarray, axis: int, value: float, depth: int) -> np.ndarray | None:
        radius, (first, second) = math.sqrt(max(1 - value**2, 1e-30)), np.delete(range(3), axis)

        def circle(angles: np.ndarray) -> np.ndarray:
            vectors = np.full((len(angles), 3), value)
            vectors[:, first], vectors[:, second] = radius * np.cos(angles), radius * np.sin(angles)
            return vectors

        # The circle enters or leaves the cell only where it crosses a wall.
        walls = np.clip(cell / radius, -1, 1)
        by_cosine, by_sine = np.arccos(walls[:, first]), np.arcsin(walls[:, second])
        crossings = np.unique(np.concatenate([by_cosine, -by_cosine, by_sine, np.pi - by_sine]) % (2 * np.pi))
        starts, stops = crossings, np.append(crossings[1:], crossings[0] + 2 * np.pi)
        middles = circle((starts + stops) / 2)
        is_inside = ((cell[0] <= middles) & (middles <= cell[1])).all(axis=1)
        arcs = [
            np.vstack([self._curve(circle(np.linspace(start, stop, 64))), [np.nan, np.nan]])
            for start, stop in zip(starts[is_inside], stops[is_inside], strict=True)
        ]
        return np.vstack(arcs) if arcs else None
