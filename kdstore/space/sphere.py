"""The earth and the sky. The tree holds unit vectors, and the original degrees are the first two columns."""

import math
import struct
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from kdstore.common.messages import show
from kdstore.common.units import factor
from kdstore.errors import ArgumentError, InputError
from kdstore.io import Chunk
from kdstore.io.layout import AXES
from kdstore.kernels import calls
from kdstore.kernels.arguments import BOX, SPHERE, WALL_FIELDS, Fixed, Metric
from kdstore.space.base import Boxes, Circle, Placed, Space, check_finite, refuse, spans_period
from kdstore.space.degrees import DegreeBoxes, normal_longitude, normal_longitudes
from kdstore.store.manifest import Schema
from kdstore.system.threads import share_out
from kdstore.tree.search.probes import ONE, ZERO, Placer

if TYPE_CHECKING:
    import pyarrow as pa

EARTH_RADIUS = 6_371_008.8  # metres
LONGITUDES = (-360, 720)  # beyond these, a number is a stand-in for a missing value, such as -999


class Sphere(Space):
    radius: ClassVar[float]  # the distance that one radian covers
    latitude_axis: ClassVar[int]
    west: ClassVar[float]  # the longitude at which a map starts
    takes_bare_points: ClassVar[bool] = False
    has_walls: ClassVar[bool] = True

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self.tree_dim, self.coordinate_columns = 3, self.axes
        self._limits = [(-90, 90) if axis == self.latitude_axis else LONGITUDES for axis in range(2)]

    def is_valid(self, points: np.ndarray) -> np.ndarray:
        low, high = np.transpose(self._limits)
        return (low <= points) & (points <= high)

    def place(self, chunk: Chunk, workers: int = 1, storing: bool = False) -> Placed:
        for axis, (low, high) in enumerate(self._limits):
            angles = chunk.points[:, axis]
            if len(angles) and not low <= angles[angles.argmin()] <= angles[angles.argmax()] <= high:  # as with a NaN
                check_finite(chunk, workers)
                is_past = ~self.is_valid(chunk.points) & (np.arange(2) == axis)
                refuse(chunk, is_past, f"in {show(self.axes[axis])} must be from {low} to {high} degrees")
        return Placed(self.unit_vectors(chunk.points, workers), tiny=False)

    def point_placer(self, target: np.ndarray) -> Placer:
        degrees, ((least, most), (other_least, other_most)) = np.empty(2), np.array(self._limits, float).tolist()
        angles: Any = degrees.data
        call: Any = calls.unit_vectors(degrees, self.latitude_axis, vectors=target)

        def place(point: list[float]) -> bool:
            first, second = point
            if not (least <= first <= most and other_least <= second <= other_most):
                return False
            angles[0], angles[1] = first, second
            call(ZERO, ONE)
            return True

        return place

    def unit_vectors(self, degrees: np.ndarray, workers: int = 1) -> np.ndarray:
        vectors = np.empty((len(degrees), 3))
        call = calls.unit_vectors(degrees, self.latitude_axis, vectors=vectors)
        share_out(lambda: call, len(degrees), workers, grain=1024)
        return vectors

    def stored_columns(self, chunk: Chunk) -> "pa.Table":
        import pyarrow as pa

        from kdstore.common.arrow import from_numpy

        first, second = (from_numpy(values) for values in chunk.points.T)
        if chunk.columns is None:
            return pa.Table.from_arrays([first, second], names=self.axes)
        return chunk.columns.add_column(0, self.axes[0], first).add_column(1, self.axes[1], second)

    def presented(self, points: np.ndarray) -> np.ndarray:
        """Name the two angles, whose order would otherwise be a guess."""
        return np.ascontiguousarray(points).view([(axis, float) for axis in self.axes])[..., 0]

    def circle(self, axis: int) -> Circle | None:
        if axis == self.latitude_axis:
            return None
        return Circle(self.west, 360.0, lambda vectors: np.degrees(np.arctan2(vectors[:, 1], vectors[:, 0])))

    @property
    def coords(self) -> dict[str, str]:
        return dict(zip(AXES[self.name], self.axes, strict=True))

    def boxes(self, low: Chunk, high: Chunk) -> Boxes:
        up, around = self.latitude_axis, 1 - self.latitude_axis
        lows, highs, *_ = self._corners(low, high, wraps=np.arange(2) == around)
        for corners in (low, high):
            sizes = np.abs(corners.points[:, up])
            if (is_past := (sizes > 90) & (sizes < np.inf)).any():
                row = int(is_past.argmax())
                raise InputError(
                    f"the box in {corners.name_row(row)} reaches {corners.points[row, up]} in {self.axes[up]!r}, "
                    "which must be from -90 to 90 degrees, or infinite"
                )
        is_whole = spans_period(lows[:, around], highs[:, around], 360)
        west = np.where(is_whole, -np.inf, normal_longitudes(lows[:, around]))
        east = np.where(is_whole, np.inf, normal_longitudes(highs[:, around]))
        degrees = DegreeBoxes(lows[:, up], highs[:, up], west, east, up)
        sides, (low_corners, high_corners) = np.column_stack(degrees[:4]), np.empty((2, len(west), 3))
        walls = np.empty((len(west), WALL_FIELDS))
        enclose = calls.enclose_degrees(sides, low=low_corners, high=high_corners, walls=walls)
        share_out(lambda: enclose, len(sides), workers=1, grain=4096)
        return Boxes(low_corners, high_corners, walls, exact=degrees)

    def box_placer(self, target: np.ndarray) -> Placer:
        up, around, sides = self.latitude_axis, 1 - self.latitude_axis, np.empty(4)
        write, memory = struct.Struct("4d").pack_into, sides.data
        enclose: Any = calls.enclose_degrees(sides, low=target[:3], high=target[3:6], walls=target[6:])

        def place(corners: list[float]) -> bool:
            south, north, west, east = corners[up], corners[2 + up], corners[around], corners[2 + around]
            if not (-90 <= south <= north <= 90 and -360 < east - west < 360):
                return False
            if not (-180 <= west < 180 and -180 <= east < 180):
                west, east = normal_longitude(west), normal_longitude(east)
            write(memory, 0, south, north, west, east)
            enclose(ZERO, ONE)
            return True

        return place

    def exponent(self, p: Any) -> float:
        if (p := super().exponent(p)) != 2:
            raise ArgumentError(
                "p", f"must be 2, not {p:g}, since distances in the {self.name} space are great circles"
            )
        return p

    def metric(self, p: float | None, tiny: bool = False) -> Metric:
        return Metric(
            Fixed(3),
            Fixed(BOX if p is None else SPHERE),
            Fixed(False),
            self.period,
            Fixed(False),
            self.scale,
            p or 0.0,
            self.radius,
        )


class Earth(Sphere):
    """Latitude, then longitude. Distances are in metres."""

    radius, latitude_axis, west = EARTH_RADIUS, 0, -180.0
    unit = "m"

    def size_of(self, unit: str) -> float | None:
        degrees = factor(unit, "deg")
        return super().size_of(unit) if degrees is None else math.radians(degrees) * EARTH_RADIUS


class Sky(Sphere):
    """Right ascension, then declination. Distances are in degrees."""

    radius, latitude_axis, west = math.degrees(1), 1, 0.0
    unit = "deg"
