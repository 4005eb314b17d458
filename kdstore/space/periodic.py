"""Flat space in which some axes wrap around. The tree holds each such coordinate from 0 up to its period."""

import math
from typing import ClassVar

import numpy as np

from kdstore.io import Chunk
from kdstore.space.base import OPEN, Boxes, Placed, check_finite, inspect, spans_period
from kdstore.space.flat import Flat
from kdstore.tree.search.probes import Placer


class Periodic(Flat):
    takes_points_as_given: ClassVar[bool] = False
    _float32_rule = "must fit float32 exactly once wrapped"

    def place(self, chunk: Chunk, workers: int = 1, storing: bool = False) -> Placed:
        check_finite(chunk, workers)
        points = self.wrap(chunk.points)
        return self._placed(chunk, points, inspect(points, workers), storing)

    def wrap(self, points: np.ndarray) -> np.ndarray:
        """Return points with each periodic coordinate from 0 up to, but not including, its period."""
        wrapped = points.copy()
        if points.size and points.min() >= 0 and points.max() < self.period.min():
            return wrapped
        for column, length in zip(wrapped.T, self.period, strict=True):
            if length < math.inf and len(outside := np.flatnonzero((column < 0) | (column >= length))):
                inside = column[outside] % length
                column[outside] = np.where(inside == length, 0, inside)  # a tiny negative rounds up to the period
        return wrapped

    def _wrapping_axes(self) -> list[tuple[int, float]]:
        return [(axis, length) for axis, length in enumerate(self.period.tolist()) if length < math.inf]

    def point_placer(self, target: np.ndarray) -> Placer:
        place_flat, axes = super().point_placer(target), self._wrapping_axes()

        def place(point: list[float]) -> bool:
            if not place_flat(point):
                return False
            for axis, length in axes:
                if not 0 <= point[axis] < length:
                    point[axis] = _wrapped(point[axis], length)
                    if not place_flat(point):
                        return False
            return True

        return place

    def box_placer(self, target: np.ndarray) -> Placer:
        place_flat, axes, dim = super().box_placer(target), self._wrapping_axes(), self.dim

        def place(corners: list[float]) -> bool:
            if not place_flat(corners):
                return False
            for axis, length in axes:
                low, high = corners[axis], corners[dim + axis]
                if high - low >= length or low == -OPEN or high == OPEN:
                    target[axis], target[dim + axis] = -OPEN, OPEN
                elif not (0 <= low < length and 0 <= high < length):
                    target[axis], target[dim + axis] = _wrapped(low, length), _wrapped(high, length)
            return True

        return place

    def boxes(self, low: Chunk, high: Chunk) -> Boxes:
        lows, highs, *_ = self._corners(low, high, wraps=self.period < math.inf)
        is_whole = spans_period(lows, highs, self.period)
        return Boxes(np.where(is_whole, -OPEN, self.wrap(lows)), np.where(is_whole, OPEN, self.wrap(highs)))


def _wrapped(value: float, length: float) -> float:
    """`Periodic.wrap` for one coordinate. The second step is for a tiny negative, which rounds up to the period."""
    return value % length % length
