"""Turns the corners of box queries into boxes of the tree.

On a periodic axis a tree box may have `low > high`, which the kernel reads as wrapping around. On the sphere,
the tree box only encloses the unit vectors of a box of degrees, and the stored degrees then decide.
"""

from typing import NamedTuple

import numpy as np

from kdstore.errors import InputError
from kdstore.io import Chunk
from kdstore.space import Space

OPEN = 1e300  # past every coordinate, but short of the infinite bounds that mark a node's absent children
MARGIN = 1e-14  # more than the rounding error of a unit vector


class DegreeBoxes(NamedTuple):
    """Longitudes run from -180 up to 180. `west > east` wraps, and infinite ones take in everything."""

    south: np.ndarray
    north: np.ndarray
    west: np.ndarray
    east: np.ndarray

    def contain(self, boxes: np.ndarray, latitudes: np.ndarray, longitudes: np.ndarray) -> np.ndarray:
        """Return whether each point is in its own one of `boxes`."""
        south, north, west, east = (side[boxes] for side in self)
        return (south <= latitudes) & (latitudes <= north) & _between(west, _normal_longitudes(longitudes), east)


def _between(west: np.ndarray, longitudes: np.ndarray | float, east: np.ndarray) -> np.ndarray:
    after, before = west <= longitudes, longitudes <= east
    return np.where(west <= east, after & before, after | before)


def _normal_longitudes(longitudes: np.ndarray) -> np.ndarray:
    """Reduce modulo 360 in steps that are all exact."""
    if np.abs(longitudes).max(initial=0) < 180:
        return longitudes
    rest = np.fmod(longitudes, 360)
    return rest - 360 * (rest >= 180) + 360 * (rest < -180)


def tree_boxes(space: Space, low: Chunk, high: Chunk) -> tuple[np.ndarray, np.ndarray, DegreeBoxes | None]:
    if len(low.points) != len(high.points):
        raise InputError(f"there are {len(low.points):,} low corners, but {len(high.points):,} high ones")
    period = space.period if len(space.period) else np.full(space.dim, np.inf)
    if space.is_sphere:
        period[1 - space.latitude_axis] = 360
    lows, highs = np.clip(low.points, -OPEN, OPEN), np.clip(high.points, -OPEN, OPEN)
    if not (is_ordered := lows <= highs).all():
        can_wrap = (period < np.inf) & (lows < OPEN) & (highs > -OPEN)
        for row, axis in np.argwhere(~(is_ordered | can_wrap))[:1].tolist():
            raise InputError(
                f"the box in {low.name_row(row)} runs from {low.points[row, axis]} to {high.points[row, axis]} "
                f"along {space.axes[axis]!r}; corners can't be NaN, and low can't be above high"
            )
    if not (period < np.inf).any():
        return lows, highs, None

    is_whole = (highs - lows >= period) | ((period < np.inf) & ((lows == -OPEN) | (highs == OPEN)))
    if not space.is_sphere:
        return np.where(is_whole, -OPEN, space.wrap(lows)), np.where(is_whole, OPEN, space.wrap(highs)), None
    up, around = space.latitude_axis, 1 - space.latitude_axis
    for corners in (low, high):
        sizes = np.abs(corners.points[:, up])
        for row in np.flatnonzero((sizes > 90) & (sizes < np.inf))[:1].tolist():
            raise InputError(
                f"the box in {corners.name_row(row)} reaches {corners.points[row, up]} in {space.axes[up]!r}, "
                "which must be from -90 to 90 degrees, or infinite"
            )
    west = np.where(is_whole[:, around], -np.inf, _normal_longitudes(lows[:, around]))
    east = np.where(is_whole[:, around], np.inf, _normal_longitudes(highs[:, around]))
    degrees = DegreeBoxes(lows[:, up], highs[:, up], west, east)
    return *_enclose(degrees), degrees


def _enclose(boxes: DegreeBoxes) -> tuple[np.ndarray, np.ndarray]:
    """Return boxes around the unit vectors, by interval arithmetic."""
    latitudes = np.radians(np.clip([boxes.south, boxes.north], -90, 90))
    longitudes = np.radians(np.clip([boxes.west, boxes.east], -180, 180))
    rings = np.cos(latitudes)
    rings = np.array([rings.min(axis=0), np.where(latitudes.prod(axis=0) <= 0, 1, rings.max(axis=0))])
    lows, highs = [], []
    for ends, trough, peak in [(np.cos(longitudes), -180, 0), (np.sin(longitudes), -90, 90)]:
        least = np.where(_between(boxes.west, trough, boxes.east), -1, ends.min(axis=0))
        greatest = np.where(_between(boxes.west, peak, boxes.east), 1, ends.max(axis=0))
        lows.append((rings * least).min(axis=0))
        highs.append((rings * greatest).max(axis=0))
    heights = np.sin(latitudes)
    return np.column_stack([*lows, heights[0]]) - MARGIN, np.column_stack([*highs, heights[1]]) + MARGIN
