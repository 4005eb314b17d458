"""Flat space in which some axes wrap around. The tree holds each such coordinate from 0 up to its period."""

import math
from typing import ClassVar

import numpy as np

from kdstore.io import Chunk
from kdstore.space.base import OPEN, Boxes, Placed, check_finite, inspect, spans_period
from kdstore.space.flat import Flat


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
        for column, length in zip(wrapped.T, self.period, strict=True):
            if length < math.inf and len(outside := np.flatnonzero((column < 0) | (column >= length))):
                inside = column[outside] % length
                column[outside] = np.where(inside == length, 0, inside)  # a tiny negative rounds up to the period
        return wrapped

    def boxes(self, low: Chunk, high: Chunk) -> Boxes:
        lows, highs, _ = self._corners(low, high, wraps=self.period < math.inf)
        is_whole = spans_period(lows, highs, self.period)
        return Boxes(np.where(is_whole, -OPEN, self.wrap(lows)), np.where(is_whole, OPEN, self.wrap(highs)))
