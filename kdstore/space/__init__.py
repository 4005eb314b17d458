"""From the user's coordinates and distances to the tree's: checked, wrapped, or put on the unit sphere."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from kdstore.common import options
from kdstore.common.messages import show
from kdstore.errors import InputError
from kdstore.io import Chunk, Layout
from kdstore.io.layout import axis_of
from kdstore.kernels import arguments as kinds
from kdstore.kernels.arguments import HAS_INVALID, HAS_TINY, HAS_WIDE, LARGEST_COORDINATE, Fixed, Metric
from kdstore.kernels.toolchain.native import bind
from kdstore.store.manifest import Schema
from kdstore.system.threads import share_out
from kdstore.tree.grouping import fixed_dim

EARTH_RADIUS = 6_371_008.8  # metres
_DEGREES = {"deg": 1.0, "°": 1.0, "arcmin": 1 / 60, "arcsec": 1 / 3600, "mas": 1 / 3.6e6, "rad": math.degrees(1)}
_METRES = {"m": 1.0, "km": 1000.0, "cm": 0.01, "ft": 0.3048, "mi": 1609.344, "nmi": 1852.0}
_UNITS = {
    "flat": {"": 1.0},
    "sky": {"": 1.0, **_DEGREES},
    "earth": {"": 1.0, **_METRES, **{unit: math.radians(size) * EARTH_RADIUS for unit, size in _DEGREES.items()}},
}
_NORMS = {1.0: kinds.MANHATTAN, 2.0: kinds.EUCLIDEAN, math.inf: kinds.CHEBYSHEV}


def new_schema(layout: Layout, period: Any, dtype: Any) -> Schema:
    """Check a build's arguments, and return its schema but for the columns."""
    try:
        dtype = np.dtype(dtype).name
    except (TypeError, ValueError, SyntaxError):
        dtype = str(dtype)
    options.choice("dtype", dtype, ("float64", "float32"))
    if layout.space != "flat" and (period is not None or dtype != "float64"):
        raise InputError(f"period and float32 are for flat space, but these points are in the {layout.space} space")
    lengths = None
    if period is not None:
        given = list(period) if isinstance(period, list | tuple) or np.ndim(period) else [period] * layout.dim
        if len(given) != layout.dim:
            raise InputError(f"period must be one length, or one for each of {layout.dim} axes, not {show(period)}")
        checked = [options.number("period", length, 1e-100) for length in given]
        lengths = [length if length <= 4 * LARGEST_COORDINATE else None for length in checked]
    names = None if layout.names is None else list(layout.names)
    return Schema(layout.space, layout.dim, names, lengths if lengths and any(lengths) else None, dtype, {}, [])


class Space:
    def __init__(self, schema: Schema) -> None:
        self.name, self.dim, self.dtype = schema.space, schema.dim, schema.dtype
        self.is_sphere = self.name != "flat"
        self.layout = Layout(self.name, self.dim, None if schema.coords is None else tuple(schema.coords))
        self.axes = list(schema.coords or _unnamed_axes(schema))
        self.period = np.array([length or math.inf for length in schema.period or []], float)
        self.latitude_axis = int(self.name == "sky")  # (lat, lon), but (ra, dec)

    def place(self, chunk: Chunk, workers: int = 1, storing: bool = False) -> tuple[np.ndarray, bool]:
        """Return a chunk's points as the tree holds them, and whether any is too tiny to square."""
        points, found = chunk.points, _inspect(chunk.points, workers)
        if found & HAS_INVALID:
            _refuse(chunk, ~(np.abs(points) <= LARGEST_COORDINATE), "must be finite, and at most 1e150 in size")
        if self.is_sphere:
            if np.abs(points[:, self.latitude_axis]).max(initial=0) > 90:
                is_past = (np.abs(points) > 90) & (np.arange(2) == self.latitude_axis)
                _refuse(chunk, is_past, f"in {show(self.axes[self.latitude_axis])} must be from -90 to 90 degrees")
            return self.unit_vectors(points, workers), False
        if len(self.period):
            points = self.wrap(points)
            found = _inspect(points, workers)
        if storing and self.dtype == "float32" and found & HAS_WIDE:
            wrapped = " once wrapped" if len(self.period) else ""
            rule = f'must fit float32 exactly{wrapped}; use dtype="float64" (--dtype float64)'
            with np.errstate(over="ignore"):
                _refuse(chunk, points.astype(np.float32) != points, rule)
        return points, bool(found & HAS_TINY)

    def place_all(self, chunks: Iterable[Chunk], workers: int) -> tuple[np.ndarray, bool]:
        parts, tiny = zip(*(self.place(chunk, workers) for chunk in chunks), strict=True)
        return parts[0] if len(parts) == 1 else np.concatenate(parts), any(tiny)

    def require_same(self, other: "Space") -> None:
        """Refuse to compare points of two spaces that differ."""
        ours, theirs = (
            f"{space.dim}-D {space.name}, period {space.period.tolist() or None}" for space in (self, other)
        )
        if ours != theirs:
            raise InputError(f"both indexes must be in the same space, but one is {ours} and the other {theirs}")
        our_axes, their_axes = (list(map(axis_of, space.axes)) for space in (self, other))
        if our_axes != their_axes and sorted(our_axes) == sorted(their_axes) and not self.is_sphere:
            raise InputError(f"the two indexes order their coordinates differently: {self.axes} and {other.axes}")

    def unit_vectors(self, degrees: np.ndarray, workers: int = 1) -> np.ndarray:
        vectors = np.empty((len(degrees), 3))
        call = bind("rows.unit_vectors", degrees, self.latitude_axis, vectors)
        share_out(lambda: call, len(degrees), workers, grain=1024)
        return vectors

    def wrap(self, points: np.ndarray) -> np.ndarray:
        """Return points with each periodic coordinate from 0 up to, but not including, its period."""
        wrapped = points.copy()
        for column, length in zip(wrapped.T, self.period, strict=True):
            if length < math.inf and len(outside := np.flatnonzero((column < 0) | (column >= length))):
                inside = column[outside] % length
                column[outside] = np.where(inside == length, 0, inside)  # a tiny negative rounds up to the period
        return wrapped

    def exponent(self, p: Any) -> float:
        p = options.number("p", p, 1)
        if self.is_sphere and p != 2:
            raise InputError(f"p must be 2, not {p:g}, since distances in the {self.name} space are great circles")
        return p

    def metric(self, p: float | None, tiny: bool = False) -> Metric:
        """Return the metric for the exponent `p`, or for boxes if it is None."""
        norm = kinds.BOX if p is None else kinds.SPHERE if self.is_sphere else _NORMS.get(p, kinds.GENERAL)
        if tiny and norm == kinds.EUCLIDEAN:
            norm = kinds.TINY
        is_periodic = len(self.period) > 0 and p is not None
        radius = EARTH_RADIUS if self.name == "earth" else math.degrees(1)
        dim = fixed_dim(3 if self.is_sphere else self.dim)
        return Metric(dim, Fixed(norm), Fixed(is_periodic), self.period, p or 0.0, radius)

    def distance(self, name: str, value: Any) -> float:
        if isinstance(value, str):
            value = options.quantity(name, value, _UNITS[self.name])
        return options.number(name, value, 0) + 0.0  # never -0.0

    def radii(self, radius: Any, first_row: int = 0) -> np.ndarray:
        """Return one radius as a 0-D array, or one for each query as a 1-D array."""
        try:
            given = np.asarray(radius)
        except ValueError:
            given = np.empty((0, 0))  # ragged
        if given.ndim > 1 or (hasattr(radius, "mask") and np.ma.is_masked(radius)):
            raise InputError(f"radius must be one distance or one for each query, not {show(radius)}")
        if given.ndim == 0:
            return np.array(self.distance("radius", given.item()))
        if given.dtype.kind not in "iuf":
            return np.array([self.distance("radius", value) for value in radius], float)
        for row in np.flatnonzero(~(given >= 0))[:1]:
            self.distance(f"the radius of row {first_row + row}", given[row].item())
        return given.astype(np.float64) + 0.0


def _unnamed_axes(schema: Schema) -> list[str]:
    """Return names for a bare array's coordinates that no stored column has: labels are often called y."""
    names = list("xyz"[: schema.dim]) if schema.dim <= 3 else [f"c{axis}" for axis in range(schema.dim)]
    while not schema.columns.keys().isdisjoint(names):
        names = [f"coord_{name}" if name in schema.columns else name for name in names]
    return names


def _inspect(points: np.ndarray, workers: int) -> int:
    call = bind("rows.inspect", points)
    return share_out(lambda: call, points.size, workers, grain=1 << 15)


def _refuse(chunk: Chunk, is_bad: np.ndarray, rule: str) -> None:
    row, axis = np.argwhere(is_bad)[0].tolist()
    raise InputError(
        f"{chunk.name_row(row)} has the coordinate {float(chunk.points[row, axis])!r}, but coordinates {rule}"
    )
