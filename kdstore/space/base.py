"""What every space does: it checks the user's coordinates and distances, and turns them into the tree's."""

import math
from abc import abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np

from kdstore.common import options
from kdstore.common.messages import show
from kdstore.common.names import unclashed
from kdstore.errors import InputError
from kdstore.io import Chunk, Layout
from kdstore.kernels import calls
from kdstore.kernels.arguments import FANOUT, HAS_INVALID, LARGEST_COORDINATE, Metric
from kdstore.store.manifest import Schema
from kdstore.system.threads import share_out

if TYPE_CHECKING:
    import pyarrow as pa

OPEN = 1e300  # past every coordinate, but short of the infinite bounds that mark a node's absent children


class Placed(NamedTuple):
    """Points as the tree holds them."""

    points: np.ndarray
    tiny: bool  # some coordinate is too small to square


class BoxTest(Protocol):
    def contain(self, boxes: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return whether each point, in the user's coordinates, is in its own one of `boxes`."""


class Boxes(NamedTuple):
    """Boxes in the tree's coordinates. Along an axis where `low > high`, a box wraps around."""

    low: np.ndarray
    high: np.ndarray
    exact: BoxTest | None = None  # if they merely enclose the user's boxes


class Space:
    units: ClassVar[dict[str, float]] = {"": 1.0}  # that a distance may be written in
    takes_points_as_given: ClassVar[bool] = False  # whether a valid query needs no placing

    def __init__(self, schema: Schema) -> None:
        self.name, self.dim, self.dtype = schema.space, schema.dim, schema.dtype
        self.layout = Layout(self.name, self.dim, None if schema.coords is None else tuple(schema.coords))
        self.axes = list(schema.coords or _unnamed_axes(schema))
        self.period = np.array([length or math.inf for length in schema.period or []], float)  # empty if none wraps
        self.tree_dim = self.dim
        self.coordinate_columns: list[str] = []  # the stored columns that hold the user's coordinates, if any do

    # Points

    @abstractmethod
    def place(self, chunk: Chunk, workers: int = 1, storing: bool = False) -> Placed:
        """Check a chunk's points, and return them as the tree holds them."""

    def place_all(self, chunks: Iterable[Chunk], workers: int) -> Placed:
        parts, tiny = zip(*(self.place(chunk, workers) for chunk in chunks), strict=True)
        return Placed(parts[0] if len(parts) == 1 else np.concatenate(parts), any(tiny))

    def stored_columns(self, chunk: Chunk) -> "pa.Table | None":
        """Return a chunk's columns, led by `coordinate_columns`."""
        return chunk.columns

    def presented(self, points: np.ndarray) -> np.ndarray:
        """Return the user's coordinates, of shape (..., dim), in the form that results have and queries take."""
        return points

    @property
    def coords(self) -> list[str] | dict[str, str]:
        """The `coords` that picks this space's axes from a table."""
        return self.axes

    @abstractmethod
    def boxes(self, low: Chunk, high: Chunk) -> Boxes:
        """Check the corners of some boxes, and return them as the tree sees them."""

    def require_same(self, other: "Space") -> None:
        """Refuse to compare points of two spaces that differ."""
        ours, theirs = (
            f"{space.dim}-D {space.name}, period {space.period.tolist() or None}" for space in (self, other)
        )
        if ours != theirs:
            raise InputError(f"both indexes must be in the same space, but one is {ours} and the other {theirs}")

    # Distances

    def exponent(self, p: Any) -> float:
        return options.number("p", p, 1)

    @abstractmethod
    def metric(self, p: float | None, tiny: bool = False) -> Metric:
        """Return the metric for the exponent `p`, or for boxes if it is None."""

    def distance(self, name: str, value: Any) -> float:
        if isinstance(value, str):
            value = options.quantity(name, value, self.units)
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


def refuse(chunk: Chunk, is_bad: np.ndarray, rule: str) -> None:
    row, axis = np.argwhere(is_bad)[0].tolist()
    raise InputError(
        f"{chunk.name_row(row)} has the coordinate {float(chunk.points[row, axis])!r}, but coordinates {rule}"
    )
