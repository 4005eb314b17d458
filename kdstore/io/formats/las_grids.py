"""LAS stores a number as a count of steps from an offset. This counts them, and chooses steps for points with none."""

import math
from collections.abc import Sequence

import numpy as np

from kdstore.io.las_facts import MAX_STEPS

_MAX_DECIMALS = 15


def steps_of(values: np.ndarray, grid: Sequence[float]) -> np.ndarray:
    """Return the nearest whole number of steps to each value, as floats."""
    steps = np.subtract(values, grid[1], dtype=np.float64)
    steps /= grid[0]
    return np.rint(steps, out=steps)


def is_off_grid(values: np.ndarray, steps: np.ndarray, grid: Sequence[float]) -> np.ndarray:
    """Return which values differ from their steps by more than float64's own rounding."""
    restored = steps * grid[0] + grid[1]
    if not (differs := restored != values).any():
        return differs
    # Another tile's offset, which may be far larger than the value, had a part in that rounding too.
    slack = np.maximum(4 * np.spacing(np.abs(restored) + abs(grid[1])), 1e-6 * abs(grid[0]))
    return ~(np.abs(restored - values) <= slack)


class GridSurvey:
    """Watches some axes' values go by, and finds one decimal step for them, with `decimals` at least if that fits."""

    def __init__(self, axes: int, decimals: int) -> None:
        self._lows, self._highs, self._decimals = [math.inf] * axes, [-math.inf] * axes, decimals

    def see(self, axis: int, values: np.ndarray) -> None:
        if not len(values := values[np.isfinite(values)]):
            return
        self._lows[axis] = min(self._lows[axis], float(values.min()))
        self._highs[axis] = max(self._highs[axis], float(values.max()))
        while self._decimals <= min(self._room(), _MAX_DECIMALS):
            grid = 10.0**-self._decimals, 0.0
            if not len(values := values[is_off_grid(values, steps_of(values, grid), grid)]):
                return
            self._decimals += 1

    def _offsets(self) -> list[float]:
        return [float(round(low / 2 + high / 2)) if low <= high else 0.0 for low, high in self._extents()]

    def _extents(self) -> list[tuple[float, float]]:
        return list(zip(self._lows, self._highs, strict=True))

    def _room(self) -> int:
        """Return the most decimals with which every value is within reach of its offset."""
        pairs = zip(self._extents(), self._offsets(), strict=True)
        reach = max(1e-300, *(max(high - offset, offset - low) for (low, high), offset in pairs))
        return min(math.floor(math.log10(MAX_STEPS - 1) - math.log10(reach)), _MAX_DECIMALS)

    def grids(self) -> list[list[float]]:
        """Return each axis's [scale, offset]. If no step that fits holds every value, it is the finest that fits."""
        return [[float(f"1e{-min(self._decimals, self._room())}"), offset] for offset in self._offsets()]
