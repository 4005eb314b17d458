"""Boxes of latitude and longitude. Where a unit vector is too near a side to tell, the stored degrees decide."""

import math
from typing import Any, NamedTuple

import numpy as np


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


def normal_longitude(longitude: Any) -> Any:
    """Reduce a float or an array modulo 360, in steps that are all exact."""
    rest = (math.fmod if isinstance(longitude, float) else np.fmod)(longitude, 360)
    return rest - 360 * (rest >= 180) + 360 * (rest < -180)


def normal_longitudes(longitudes: np.ndarray) -> np.ndarray:
    return longitudes if np.abs(longitudes).max(initial=0) < 180 else normal_longitude(longitudes)
