"""What every space does: it checks the user's coordinates and distances, and turns them into the tree's."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np

from kdstore.common import options
from kdstore.common.messages import show
from kdstore.common.names import unclashed
from kdstore.common.units import DEGREES, METRES, factor, split_unit
from kdstore.errors import ArgumentError, InputError
from kdstore.io import Chunk, Layout, Meaning
from kdstore.io.meaning import require_alike
from kdstore.io.systems import common_system
from kdstore.kernels import calls
from kdstore.kernels.arguments import FANOUT, HAS_INVALID, LARGEST_COORDINATE, Metric
from kdstore.space.meaning import meaning_in
from kdstore.store.manifest import Schema
from kdstore.system.threads import share_out
from kdstore.tree.search.nearest import NO_ROWS
from kdstore.tree.search.probes import Placer
from kdstore.tree.search.ranges import NO_FLOATS

if TYPE_CHECKING:
    import pyarrow as pa

OPEN = 1e300  # past every coordinate, but short of the infinite bounds that mark a node's absent children


class Placed(NamedTuple):
    """Points as the tree holds them."""

    points: np.ndarray
    tiny: bool  # some coordinate is too small to square


class Targets(NamedTuple):
    """Queries as the tree sees them."""

    points: np.ndarray
    tiny: bool
    skipped: np.ndarray  # the rows, ascending, that are to find nothing


class BoxTest(Protocol):
    def contain(self, boxes: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return whether each point, in the user's coordinates, is in its own one of `boxes`."""


class Boxes(NamedTuple):
    """Boxes in the tree's coordinates. Along an axis where `low > high`, a box wraps around."""

    low: np.ndarray
    high: np.ndarray
    walls: np.ndarray = NO_FLOATS  # on the sphere, where they merely enclose the user's boxes
    exact: BoxTest | None = None  # for when those leave a doubt


class Circle(NamedTuple):
    """An axis that wraps around."""

    start: float
    period: float
    place_of: Callable[[np.ndarray], np.ndarray]  # returns how far along it some placed points are

    def wrap(self, values: np.ndarray) -> np.ndarray:
        """Return values from the start up to, but not including, a period later."""
        is_inside = (self.start <= values) & (values < self.start + self.period)
        # The second step is for a tiny negative, which rounds up to the period.
        return np.where(is_inside, values, (values - self.start) % self.period % self.period + self.start)


class Space:
    unit: str | None = None  # of distances, if it is known
    takes_points_as_given: ClassVar[bool] = False  # whether a valid query needs no placing
    takes_bare_points: ClassVar[bool] = True  # whether coordinates may come without names
    has_walls: ClassVar[bool] = False  # whether its `Boxes` do

    def __init__(self, schema: Schema) -> None:
        self.name, self.dim, self.dtype = schema.space, schema.dim, schema.dtype
        self.layout = Layout(self.name, self.dim, None if schema.coords is None else tuple(schema.coords))
        self.axes = list(schema.coords or _unnamed_axes(schema))
        self.period = np.array([length or math.inf for length in schema.period or []], float)  # empty if none wraps
        self.scale = np.array(schema.scale if set(schema.scale or ()) - {1} else [], float)  # empty if none is scaled
        self.meaning = meaning_in(schema)._replace(header={}, column_units={})  # what queries must agree with
        self.tree_dim = self.dim
        self.coordinate_columns: list[str] = []  # the stored columns that hold the user's coordinates, if any do

    # Points

    @abstractmethod
    def place(self, chunk: Chunk, workers: int = 1, storing: bool = False) -> Placed:
        """Check a chunk's points, and return them as the tree holds them."""

    def is_valid(self, points: np.ndarray) -> np.ndarray:
        """Return which of some coordinates are possible ones."""
        return np.abs(points) <= LARGEST_COORDINATE

    def place_queries(self, chunks: Iterable[Chunk], workers: int = 1) -> Targets:
        """Place some chunks of queries as one. Those that are to be skipped stand at the origin."""
        parts, skipped, done = [], [NO_ROWS], 0
        for chunk in chunks:
            if chunk.invalid is not None:
                skipped.append(np.flatnonzero(chunk.invalid) + done)
                chunk = chunk._replace(points=np.where(chunk.invalid[:, None], 0.0, chunk.points))
            parts.append(self.place(chunk, workers))
            done += len(chunk.points)
        points = parts[0].points if len(parts) == 1 else np.concatenate([part.points for part in parts])
        return Targets(
            points, any(part.tiny for part in parts), np.concatenate(skipped) if len(skipped) > 1 else NO_ROWS
        )

    @abstractmethod
    def point_placer(self, target: np.ndarray) -> Placer:
        """Return a function that places one query in `target`, as `place` would, unless it is invalid or tiny."""

    @abstractmethod
    def box_placer(self, target: np.ndarray) -> Placer:
        """Return the same for a box, as `boxes` would place it: its low corner, its high one, and any walls."""

    def stored_columns(self, chunk: Chunk) -> "pa.Table | None":
        """Return a chunk's columns, led by `coordinate_columns`."""
        return chunk.columns

    def presented(self, points: np.ndarray) -> np.ndarray:
        """Return the user's coordinates, of shape (..., dim), in the form that results have and queries take."""
        return points

    def circle(self, axis: int) -> Circle | None:
        """Return None unless the axis wraps around."""
        if len(self.period) and self.period[axis] < math.inf:
            return Circle(0.0, float(self.period[axis]), lambda placed: placed[:, axis])
        return None

    @property
    def coords(self) -> list[str] | dict[str, str]:
        """The `coords` that picks this space's axes from a table."""
        return self.axes

    @abstractmethod
    def boxes(self, low: Chunk, high: Chunk) -> Boxes:
        """Check the corners of some boxes, and return them as the tree sees them."""

    def require_same(self, other: "Space") -> None:
        """Refuse to compare points of two spaces that differ."""
        common_system(self.meaning.crs, other.meaning.crs)
        ours, theirs = (
            f"{space.dim}-D {space.name}, period {space.period.tolist() or None}, scale {space.scale.tolist() or None}"
            for space in (self, other)
        )
        if ours != theirs:
            raise InputError(f"both indexes must be in the same space, but one is {ours} and the other {theirs}")
        for own, unit in zip(self.meaning.units, other.meaning.units, strict=False):
            if own and unit and factor(own, unit) != 1:
                raise InputError(f"both indexes must be in the same units, but one has {show(own)} for {show(unit)}")

    def require_measure(self, meaning: Meaning) -> None:
        """Refuse to store points that declare another period or scale than ours."""
        if meaning.period or meaning.scale:
            require_alike("period", meaning.period, self.period.tolist(), "this one has")
            require_alike("scale", meaning.scale, self.scale.tolist(), "this one has")

    # Distances

    def exponent(self, p: Any) -> float:
        return options.number("p", p, 1)

    @abstractmethod
    def metric(self, p: float | None, tiny: bool = False) -> Metric:
        """Return the metric for the exponent `p`, or for boxes if it is None."""

    def distance(self, name: str, value: Any) -> float:
        if type(value) not in (float, int):
            value = (
                options.quantity(name, value, self._written_units())
                if isinstance(value, str)
                else self._bare(name, value)
            )
        return options.number(name, value, 0) + 0.0  # never -0.0

    def size_of(self, unit: str) -> float | None:
        """Return the distance that one `unit` is, or None if it is no measure of distance here."""
        return factor(unit, self.unit) if self.unit else None

    def _written_units(self) -> dict[str, float]:
        return {"": 1.0} | {unit: size for unit in (*METRES, *DEGREES) if (size := self.size_of(unit))}

    def _bare(self, name: str, value: Any) -> Any:
        """Return a quantity as plain numbers in our unit, and anything else as it is."""
        numbers, unit = split_unit(value)
        if unit is None:
            return numbers
        if (size := self.size_of(unit)) is None:
            ours = f"are in {show(self.unit)}" if self.unit else "have no declared unit; pass a plain number"
            raise ArgumentError(name, f"is in {show(unit)}, but the index's distances {ours}")
        return numbers * size

    def radii(self, radius: Any, first_row: int = 0) -> np.ndarray:
        """Return one radius as a 0-D array, or one for each query as a 1-D array."""
        radius = self._bare("radius", radius)
        if isinstance(radius, list | tuple) and any(hasattr(value, "unit") for value in radius):
            radius = [self._bare("radius", value) for value in radius]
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
        if not (is_valid := given >= 0).all():
            row = int(is_valid.argmin())
            self.distance(f"the radius of row {first_row + row}", given[row].item())
        return given.astype(np.float64) + 0.0

    def gaps(self, placed: np.ndarray, low: np.ndarray, high: np.ndarray, p: float) -> np.ndarray:
        """Return, for each placed point, a distance that no search would find a point of the box to be below."""
        boxes, gaps = np.empty((self.tree_dim, 2, FANOUT)), np.empty(len(placed))
        boxes[:, 0], boxes[:, 1] = low[:, None], high[:, None]
        calls.box_gaps(self.metric(p, tiny=True), placed, boxes=boxes, gaps=gaps)(0, len(placed))
        return gaps

    def _corners(self, low: Chunk, high: Chunk, wraps: np.ndarray | bool) -> Boxes:
        """Return checked boxes, with their open sides at `OPEN`. Only along an axis that `wraps` may low pass high."""
        if len(low.points) != len(high.points):
            raise InputError(f"there are {len(low.points):,} low corners, but {len(high.points):,} high ones")
        lows, highs = np.clip(low.points, -OPEN, OPEN), np.clip(high.points, -OPEN, OPEN)
        is_valid = lows <= highs
        if not is_valid.all():
            is_valid |= wraps & (lows < OPEN) & (highs > -OPEN)
        if not is_valid.all():
            row, axis = np.argwhere(~is_valid)[0].tolist()
            raise InputError(
                f"the box in {low.name_row(row)} runs from {low.points[row, axis]} to {high.points[row, axis]} "
                f"along {self.axes[axis]!r}; corners can't be NaN, and low can't be above high"
            )
        return Boxes(lows, highs)


def spans_period(lows: np.ndarray, highs: np.ndarray, period: np.ndarray | float) -> np.ndarray:
    """Return which sides of some boxes take in a whole axis that wraps: by their length, or by being open."""
    return (highs - lows >= period) | ((period < np.inf) & ((lows == -OPEN) | (highs == OPEN)))


def _unnamed_axes(schema: Schema) -> list[str]:
    """Return names for a bare array's coordinates that no stored column has: labels are often called y."""
    names = list("xyz"[: schema.dim]) if schema.dim <= 3 else [f"c{axis}" for axis in range(schema.dim)]
    return [unclashed(name, {*schema.columns, *schema.dropped}, "coord_") for name in names]


def inspect(points: np.ndarray, workers: int) -> int:
    """Return a HAS_ bit for each unusual kind of coordinate among `points`."""
    call = calls.inspect(points)
    return share_out(lambda: call, points.size, workers, grain=1 << 15)


def check_finite(chunk: Chunk, workers: int) -> int:
    """Refuse coordinates that no space takes, and return what `inspect` does."""
    found = inspect(chunk.points, workers)
    if found & HAS_INVALID:
        refuse(chunk, ~(np.abs(chunk.points) <= LARGEST_COORDINATE), "must be finite, and at most 1e150 in size")
    return found


def refuse(chunk: Chunk, is_bad: np.ndarray, rule: str, instead: str = "") -> None:
    row, axis = np.argwhere(is_bad)[0].tolist()
    value, skip = float(chunk.points[row, axis]), "skip_invalid=True (--skip-invalid) skips such rows"
    if math.isnan(value):
        raise InputError(f"{chunk.name_row(row)} has a missing (empty, null, NaN or masked) coordinate; {skip}")
    raise InputError(f"{chunk.name_row(row)} has the coordinate {value!r}, but coordinates {rule}; {instead or skip}")
