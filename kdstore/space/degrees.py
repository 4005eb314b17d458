"""Boxes of latitude and longitude. The tree can only search a box around their unit vectors; degrees then decide."""

from typing import NamedTuple

import numpy as np

MARGIN = 1e-14  # more than the rounding error of a unit vector


class DegreeBoxes(NamedTuple):
    """Longitudes run from -180 up to 180. `west > east` wraps, and infinite ones take in everything."""

    south: np.ndarray
    north: np.ndarray
    west: np.ndarray
    east: np.ndarray
    latitude_axis: int

    def contain(self, boxes: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return whether each point is in its own one of `boxes`."""
        south, north, west, east = (side[boxes] for side in (self.south, self.north, self.west, self.east))
        latitudes, longitudes = points[:, self.latitude_axis], points[:, 1 - self.latitude_axis]
        return (south <= latitudes) & (latitudes <= north) & _between(west, normal_longitudes(longitudes), east)


def _between(west: np.ndarray, longitudes: np.ndarray | float, east: np.ndarray) -> np.ndarray:
    after, before = west <= longitudes, longitudes <= east
    return np.where(west <= east, after & before, after | before)


def normal_longitudes(longitudes: np.ndarray) -> np.ndarray:
    """Reduce modulo 360 in steps that are all exact."""
    if np.abs(longitudes).max(initial=0) < 180:
        return longitudes
    rest = np.fmod(longitudes, 360)
    return rest - 360 * (rest >= 180) + 360 * (rest < -180)


def enclose(boxes: DegreeBoxes) -> tuple[np.ndarray, np.ndarray]:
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
