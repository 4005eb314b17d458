"""The earth and the sky. The tree holds unit vectors, and the original degrees are the first two columns."""

import math
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from kdstore.common.messages import show
from kdstore.errors import ArgumentError, InputError
from kdstore.io import Chunk
from kdstore.io.layout import AXES
from kdstore.kernels import calls
from kdstore.kernels.arguments import BOX, SPHERE, Fixed, Metric
from kdstore.space.base import Boxes, Placed, Space, check_finite, refuse, spans_period
from kdstore.space.degrees import DegreeBoxes, enclose, normal_longitudes
from kdstore.store.manifest import Schema
from kdstore.system.threads import share_out

if TYPE_CHECKING:
    import pyarrow as pa

EARTH_RADIUS = 6_371_008.8  # metres
_DEGREES = {"deg": 1.0, "°": 1.0, "arcmin": 1 / 60, "arcsec": 1 / 3600, "mas": 1 / 3.6e6, "rad": math.degrees(1)}
_METRES = {"m": 1.0, "km": 1000.0, "cm": 0.01, "ft": 0.3048, "mi": 1609.344, "nmi": 1852.0}


class Sphere(Space):
    radius: ClassVar[float]  # the distance that one radian covers
    latitude_axis: ClassVar[int]
    west: ClassVar[float]  # the longitude at which a map starts

    def __init__(self, schema: Schema) -> None:
        super().__init__(schema)
        self.tree_dim, self.coordinate_columns = 3, self.axes

    def place(self, chunk: Chunk, workers: int = 1, storing: bool = False) -> Placed:
        check_finite(chunk, workers)
        if np.abs(chunk.points[:, self.latitude_axis]).max(initial=0) > 90:
            is_past = (np.abs(chunk.points) > 90) & (np.arange(2) == self.latitude_axis)
            refuse(chunk, is_past, f"in {show(self.axes[self.latitude_axis])} must be from -90 to 90 degrees")
        return Placed(self.unit_vectors(chunk.points, workers), tiny=False)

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

    @property
    def coords(self) -> dict[str, str]:
        return dict(zip(AXES[self.name], self.axes, strict=True))

    def boxes(self, low: Chunk, high: Chunk) -> Boxes:
        up, around = self.latitude_axis, 1 - self.latitude_axis
        lows, highs, _ = self._corners(low, high, wraps=np.arange(2) == around)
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
        return Boxes(*enclose(degrees), exact=degrees)

    def exponent(self, p: Any) -> float:
        if (p := super().exponent(p)) != 2:
            raise ArgumentError(
                "p", f"must be 2, not {p:g}, since distances in the {self.name} space are great circles"
            )
        return p

    def metric(self, p: float | None, tiny: bool = False) -> Metric:
        return Metric(Fixed(3), Fixed(BOX if p is None else SPHERE), Fixed(False), self.period, p or 0.0, self.radius)


class Earth(Sphere):
    """Latitude, then longitude. Distances are in metres."""

    radius, latitude_axis, west = EARTH_RADIUS, 0, -180.0
    units: ClassVar[dict[str, float]] = {
        "": 1.0,
        **_METRES,
        **{unit: math.radians(size) * EARTH_RADIUS for unit, size in _DEGREES.items()},
    }


class Sky(Sphere):
    """Right ascension, then declination. Distances are in degrees."""

    radius, latitude_axis, west = math.degrees(1), 1, 0.0
    units: ClassVar[dict[str, float]] = {"": 1.0, **_DEGREES}
