"""One commit as the API sees it. It never changes, so results and iterators hold on to theirs."""

import functools
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kdstore import io
from kdstore.common.messages import listing, show
from kdstore.common.names import find
from kdstore.errors import UnknownKeyError
from kdstore.io.layout import axis_of
from kdstore.space import Space, space_of
from kdstore.store.groups import Snapshot
from kdstore.tree.search.nearest import PROBE_QUERIES, Probe
from kdstore.tree.search.scope import Scope
from kdstore.tree.segment import Segment, segments_of

if TYPE_CHECKING:
    import pyarrow as pa

notify = logging.getLogger("kdstore.files").info  # hears what was detected in each input file


class Held(NamedTuple):
    """The ones among some ids that a segment stores."""

    segment: Segment
    positions: np.ndarray | slice  # among the ids
    slots: np.ndarray


class View:
    def __init__(self, snapshot: Snapshot, previous: "View | None" = None) -> None:
        self.snapshot, self.state, self.schema = snapshot, snapshot.state, snapshot.state.schema
        self.space: Space = previous.space if previous else space_of(self.schema)
        self.segments: list[Segment] = segments_of(snapshot.groups, previous.segments if previous else ())
        self.live = sum(segment.live for segment in self.segments)
        self.columns = [name for name in self.schema.columns if name not in self.space.coordinate_columns]
        self.cache: dict[Any, Any] = {}  # for what other modules derive from this commit
        self.probes: dict[Any, list[Probe]] = {}  # idle one-point searches, by their arguments

    @functools.cached_property
    def probe_shapes(self) -> set[tuple[int, ...]]:
        """The shapes of query that a `Probe` takes: few enough points that threads and Ctrl-C don't matter."""
        space = self.space
        if not self.live or not space.takes_points_as_given:
            return set()
        most = PROBE_QUERIES if space.dim <= 4 else 1
        return {(space.dim,), *((count, space.dim) for count in range(1, most + 1))}

    @functools.cached_property
    def scope(self) -> Scope:
        return Scope.live(self.segments)

    @functools.cached_property
    def stored_schema(self) -> "pa.Schema | None":
        """The stored columns. On earth and sky, the first two hold the coordinates."""
        if not self.schema.columns:
            return None
        import pyarrow as pa

        return pa.schema([(name, io.parse_type(kind)) for name, kind in self.schema.columns.items()])

    def read_queries(self, points: Any, coords: Any) -> io.Source:
        return io.read(points, coords=coords, keep=(), like=self.space.layout, notify=notify, chunk_bytes=8 << 20)

    def resolve(self, name: Any) -> str:
        """Return the column or coordinate that `name` means. Case and spacing matter only if they must.

        "lat" also means a coordinate "Latitude".
        """
        names = [*self.space.axes, *self.columns]
        if isinstance(name, str):
            if name in names:
                return name
            for axis in self.space.axes:
                if axis_of(axis) == axis_of(name):
                    return axis
            if (found := find(name, names)) is not None:
                return found
        raise UnknownKeyError(f"there is no column {show(name)}; the index has {listing(names)}")

    def type_of(self, name: str) -> "pa.DataType":
        return io.parse_type(self.schema.columns.get(name, "float64"))

    def values(self, segment: Segment, name: str, slots: np.ndarray | slice) -> "pa.Array":
        """Return a column or a coordinate in some slots of a segment."""
        if name in self.schema.columns:
            return segment.column_at(list(self.schema.columns).index(name), self.type_of(name), slots)
        from kdstore.common.arrow import from_numpy

        return from_numpy(segment.axis_at(self.space.axes.index(name), slots))

    def locate(self, ids: np.ndarray, workers: int) -> list[Held]:
        """Find where each of the 1-D `ids` is stored, deleted or not."""
        held = []
        for segment in self.segments:
            slots = segment.find(ids, workers)
            positions = slice(None) if slots.min(initial=0) >= 0 else np.flatnonzero(slots >= 0)
            held.append(Held(segment, positions, slots[positions]))
        return [part for part in held if len(part.slots)]

    def gather(self, name: str, held: list[Held], count: int) -> "pa.Array":
        """Return a column or a coordinate for `count` located ids: missing for those that weren't found."""
        import pyarrow as pa

        from kdstore.common.arrow import from_numpy

        parts = [self.values(segment, name, slots) for segment, _, slots in held]
        if not held or len(held[0].slots) == count:
            return parts[0] if held else pa.nulls(count, self.type_of(name))
        rows, done = np.full(count, -1), 0
        for _, positions, slots in held:
            rows[positions] = np.arange(done, done + len(slots))
            done += len(slots)
        return pa.concat_arrays(parts).take(from_numpy(rows, rows < 0))

    def coordinates(self, segment: Segment, slots: np.ndarray) -> np.ndarray:
        """Return the points in some slots of a segment, as the user gave them."""
        if not self.space.coordinate_columns:
            return segment.points_at(slots)
        from kdstore.common.arrow import raw_values

        return np.column_stack([raw_values(self.values(segment, name, slots)) for name in self.space.axes])

    def points(self, held: list[Held], count: int) -> np.ndarray:
        """Return the user's coordinates for `count` located ids: NaN for those that weren't found."""
        points = np.full((count, self.space.dim), np.nan)
        for segment, positions, slots in held:
            points[positions] = self.coordinates(segment, slots)
        return points

    def live_slabs(self, nbytes: float) -> Iterator[tuple[Segment, np.ndarray]]:
        """Yield every live slot in leaf order, about `nbytes` of rows at a time."""
        for segment in self.segments:
            for slab in segment.slabs(nbytes):
                yield segment, segment.open_slots(segment.live_masks, slab)
