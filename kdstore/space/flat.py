"""Flat space: 1 to 64 open axes, under any Minkowski norm."""

import math
import struct
from typing import ClassVar

import numpy as np

from kdstore.errors import InputError
from kdstore.io import Chunk
from kdstore.io.layout import axis_of
from kdstore.kernels.arguments import (
    BOX,
    CHEBYSHEV,
    EUCLIDEAN,
    GENERAL,
    HAS_TINY,
    HAS_WIDE,
    LARGEST_COORDINATE,
    MANHATTAN,
    SMALLEST_ORDINARY,
    TINY,
    Fixed,
    Metric,
)
from kdstore.kernels.calls import fixed_dim
from kdstore.space.base import OPEN, Boxes, Placed, Space, check_finite, refuse
from kdstore.space.meaning import distance_unit
from kdstore.store.manifest import Schema
from kdstore.tree.search.probes import Placer

SMALL_SCALE = 2.0**-20  # below this, the scaled offset between two ordinary coordinates may underflow when squared
_NORMS = {None: BOX, 1.0: MANHATTAN, 2.0: EUCLIDEAN, math.inf: CHEBYSHEV}


class Flat(Space):
    takes_points_as_given: ClassVar[bool] = True
    _float32_rule = "must fit float32 exactly"

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self.unit = distance_unit(schema)

    def is_valid(self, points: np.ndarray) -> np.ndarray:
        return np.abs(points) <= LARGEST_COORDINATE / (np.maximum(self.scale, 1) if len(self.scale) else 1)

    def place(self, chunk: Chunk, workers: int = 1, storing: bool = False) -> Placed:
        return self._placed(chunk, chunk.points, check_finite(chunk, workers), storing)

    def _placed(self, chunk: Chunk, points: np.ndarray, found: int, storing: bool) -> Placed:
        """Return a chunk's `points`, in which `inspect` has `found` those bits."""
        if len(self.scale) and self.scale.max() > 1 and not (is_valid := self.is_valid(chunk.points)).all():
            refuse(chunk, ~is_valid, "must be at most 1e150 in size once they are scaled")
        if storing and self.dtype == "float32" and found & HAS_WIDE:
            with np.errstate(over="ignore"):
                is_wide = points.astype(np.float32) != points
            refuse(chunk, is_wide, self._float32_rule, 'use dtype="float64" (--dtype float64)')
        return Placed(points, bool(found & HAS_TINY))

    def point_placer(self, target: np.ndarray) -> Placer:
        largest = float(LARGEST_COORDINATE / self.scale.max(initial=1))
        write, memory = struct.Struct(f"{self.dim}d").pack_into, target.data

        def place(point: list[float]) -> bool:
            for value in point:
                if not SMALLEST_ORDINARY <= abs(value) <= largest and value != 0:
                    return False
            write(memory, 0, *point)
            return True

        return place

    def box_placer(self, target: np.ndarray) -> Placer:
        dim, write, memory = self.dim, struct.Struct(f"{2 * self.dim}d").pack_into, target.data
        wraps = (self.period < math.inf).tolist() or [False] * dim

        def place(corners: list[float]) -> bool:
            for axis in range(dim):
                if not -OPEN < corners[axis] <= corners[dim + axis] < OPEN:
                    low, high = corners[axis], corners[dim + axis]
                    if not (low <= high or (wraps[axis] and OPEN > low > high > -OPEN)):
                        return False
                    corners[axis], corners[dim + axis] = min(max(low, -OPEN), OPEN), min(max(high, -OPEN), OPEN)
            write(memory, 0, *corners)
            return True

        return place

    def wrap(self, points: np.ndarray) -> np.ndarray:
        """Return points as they would be stored."""
        return points

    def boxes(self, low: Chunk, high: Chunk) -> Boxes:
        return self._corners(low, high, wraps=False)

    def require_same(self, other: Space) -> None:
        super().require_same(other)
        our_axes, their_axes = (list(map(axis_of, space.axes)) for space in (self, other))
        if our_axes != their_axes and sorted(our_axes) == sorted(their_axes):
            raise InputError(f"the two indexes order their coordinates differently: {self.axes} and {other.axes}")

    def metric(self, p: float | None, tiny: bool = False) -> Metric:
        tiny = tiny or (len(self.scale) > 0 and self.scale.min() < SMALL_SCALE)
        norm = TINY if tiny and p == 2 else _NORMS.get(p, GENERAL)
        is_periodic, is_scaled = (Fixed(len(values) > 0 and norm != BOX) for values in (self.period, self.scale))
        return Metric(
            fixed_dim(self.dim), Fixed(norm), is_periodic, self.period, is_scaled, self.scale, p or 0.0, radius=0.0
        )
