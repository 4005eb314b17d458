"""One commit as the API sees it. It never changes, so results and iterators hold on to theirs."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kdstore import io
from kdstore.common.messages import listing, show
from kdstore.common.names import find, unclashed
from kdstore.common.recent import Recent
from kdstore.errors import IndexStateError, UnknownKeyError
from kdstore.io.layout import axis_of
from kdstore.space import Space, space_of
from kdstore.space.meaning import meaning_in
from kdstore.store.groups import Group, Snapshot
from kdstore.tree.search.probes import PROBE_DIM, PROBE_QUERIES
from kdstore.tree.search.scope import Scope
from kdstore.tree.segment import SHORT_TEXT, Segment, segments_of

if TYPE_CHECKING:
    import pyarrow as pa

    from kdstore.tree.columns import ColumnKey

LEADING_COLUMNS = ("query", "id", "distance")  # of a table of results


class Held(NamedTuple):
    """The ones among some ids that a segment stores."""

    segment: Segment
    positions: np.ndarray | slice  # among the ids
    slots: np.ndarray


class View:
    def __init__(self, snapshot: Snapshot, previous: "View | None" = None) -> None:
        self.snapshot, self.state, self.schema = snapshot, snapshot.state, snapshot.state.schema
        self.space: Space = space_of(self.schema)
        self.segments: list[Segment] = segments_of(snapshot.groups, previous.segments if previous else ())
        self.live = sum(segment.live for segment in self.segments)
        self.columns = [name for name in self.schema.columns if name not in self.space.coordinate_columns]
        self.cache: dict[Any, Any] = {}  # for what other modules derive from this commit
        self.probes: dict[Any, list[Any]] = {}  # idle probes, by their arguments
        self.column_orders: dict[Any, list[str]] = {}  # by a plain table's names, its coordinates in the axes' order
        self.distances: dict[str, float] = {}  # by how they were written

    @functools.cached_property
    def probe_shapes(self) -> set[tuple[int, ...]]:
        """The shapes of array that a `Probe` takes unplaced."""
        space = self.space
        if not self.live or not space.takes_points_as_given:
            return set()
        counts = range(1, PROBE_QUERIES + 1) if space.dim <= PROBE_DIM else [1]
        return {(space.dim,), *((count, space.dim) for count in counts)}

    @functools.cached_property
    def scope(self) -> Scope:
        return Scope.live(self.segments)

    @functools.cached_property
    def keys(self) -> dict[str, "ColumnKey"]:
        """The stored columns. On earth and sky, the first two hold the coordinates."""
        if not self.schema.columns:
            return {}
        from kdstore.tree.columns import ColumnKey

        return {name: ColumnKey(self.numbers[name], io.parse_type(kind)) for name, kind in self.schema.columns.items()}

    @functools.cached_property
    def numbers(self) -> dict[str, int]:
        return self.schema.numbers

    @property
    def slots(self) -> int:
        return sum(segment.slots for segment in self.segments)

    @functools.cached_property
    def units(self) -> Mapping[str, str]:
        """The units that columns and coordinates declare, by name."""
        return meaning_in(self.schema).named_units(self.space.name, self.space.axes)

    def recent(self, kind: str, most: int) -> Recent[Any, Any]:
        """Return the last few things of some kind that were derived from this commit."""
        return self.cache.get(kind) or self.cache.setdefault(kind, Recent(most))

    def live_parts(self, segments: Iterable[Segment]) -> Iterator[tuple[Group, list[str]]]:
        """Yield each group of some segments, with the arrays in it that no longer count."""
        for segment in segments:
            yield segment.group, segment.superseded(self.schema.retired)
            yield from ((group, []) for group in segment.groups[1:])

    def live_bytes(self, segments: Iterable[Segment]) -> int:
        parts = self.live_parts(segments)
        return sum(group.nbytes - sum(group.arrays[name].nbytes for name in dead) for group, dead in parts)

    def check(self, segments: Iterable[Segment]) -> None:
        """Compare all that counts of some segments with its checksums, afresh."""
        for group, dead in self.live_parts(segments):
            group.check(without=dead)

    @property
    def dead_bytes(self) -> int:
        """The bytes that a rebalance would free, deleted rows apart."""
        return self.snapshot.taken_bytes - self.live_bytes(self.segments)

    @property
    def about(self) -> io.About:
        """What a writer needs to know of these points."""
        layout = self.space.layout._replace(names=tuple(self.space.axes))
        meaning = meaning_in(self.schema)._replace(period=self.space.period.tolist() or None, scale=self.schema.scale)
        return io.About(layout, meaning, self.schema.source_column)

    def resolve(self, name: Any, clashing: Iterable[str] = LEADING_COLUMNS) -> str:
        """Return the column or coordinate that `name` means. Case and spacing matter only if they must.

        "lat" also means a coordinate "Latitude". One with a `clashing` name also answers to what tables of results
        call it, as "id" does to "stored_id".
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
            for own in clashing:
                if name == unclashed(own, {own, *names}) and (found := find(own, names)):
                    return found
        raise UnknownKeyError(f"there is no column {show(name)}; the index has {listing(names)}")

    def type_of(self, name: str) -> "pa.DataType":
        return io.parse_type(self.schema.columns.get(name, "float64"))

    def keys_of(self, names: Iterable[str]) -> list["ColumnKey"]:
        """Return the keys of those of `names` that are stored columns."""
        return [self.keys[name] for name in names if name in self.schema.columns]

    def values(self, segment: Segment, name: str, slots: np.ndarray | slice) -> "pa.Array":
        """Return a column or a coordinate in some slots of a segment."""
        if name in self.schema.columns:
            return segment.column(self.keys[name]).read(slots)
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

    def require_live(self, ids: np.ndarray, held: list[Held]) -> None:
        is_live = np.zeros(len(ids), bool)
        for segment, positions, slots in held:
            is_live[positions] = ~segment.is_deleted(slots)
        if not is_live.all():
            absent = ids[is_live.argmin()]
            reason = "deleted or skipped" if 0 <= absent < self.state.next_id else "never issued"
            raise UnknownKeyError(f"id {absent} is not in the index: it was {reason}")

    def gather(self, name: str, held: list[Held], count: int) -> "pa.Array":
        """Return a column or a coordinate for `count` located ids: missing for those that weren't found."""
        import pyarrow as pa

        from kdstore.common.arrow import scattered

        parts = [(positions, self.values(segment, name, slots)) for segment, positions, slots in held]
        if not held or len(held[0].slots) == count:
            return parts[0][1] if held else pa.nulls(count, self.type_of(name))
        return scattered(count, parts)

    def longest(self, name: str) -> int:
        """Return a number of bytes that no value of a column or a coordinate exceeds: 0 unless it is text."""
        if self.schema.columns.get(name) != "text":
            return 0
        if ("longest", name) not in self.cache:
            self.cache["longest", name] = max((own.longest(self.numbers[name]) for own in self.segments), default=0)
        return self.cache["longest", name]

    def widest_row(self, names: Collection[str]) -> int:
        """Return a number of bytes that no row exceeds in these columns and coordinates."""
        return 8 * len(names) + sum(map(self.longest, names))

    def row_bytes(self, names: Collection[str], locate: Callable[[], list[Held]], count: int) -> np.ndarray:
        """Return the bytes that each of `count` rows takes at most. They are located only if there is long text."""
        long_texts = [name for name in names if self.longest(name) > SHORT_TEXT]
        sizes = np.full(count, self.widest_row(names) - self.widest_row(long_texts) + 8 * len(long_texts))
        for name in long_texts:
            for segment, positions, slots in locate():
                sizes[positions] += segment.column(self.keys[name]).text_bytes(slots)
        return sizes

    def coordinates(self, segment: Segment, slots: np.ndarray) -> np.ndarray:
        """Return the points in some slots of a segment, as the user gave them."""
        if not self.space.coordinate_columns:
            return segment.points_at(slots)
        return self.stored_coordinates(segment, slots)

    def stored_coordinates(self, segment: Segment, slots: np.ndarray | slice) -> np.ndarray:
        """Return the same, in a space that has `coordinate_columns`."""
        from kdstore.common.arrow import raw_values

        return np.column_stack([raw_values(self.values(segment, name, slots)) for name in self.space.axes])

    def points(self, held: list[Held], count: int) -> np.ndarray:
        """Return the user's coordinates for `count` located ids: NaN for those that weren't found."""
        points = np.full((count, self.space.dim), np.nan)
        for segment, positions, slots in held:
            points[positions] = self.coordinates(segment, slots)
        return points

    def by_id(self, step: int, masks: Iterable[np.ndarray] | None = None) -> Iterator[Held]:
        """Yield the live rows in id order, or those in each segment's `masks`, from 1 to `step` at a time."""
        all_masks = (segment.live_masks for segment in self.segments) if masks is None else masks
        for segment, own in zip(self.segments, all_masks, strict=True):
            for start in range(0, segment.stored if own.any() else 0, step):
                if len(slots := segment.by_id(own, slice(start, start + step))):
                    yield Held(segment, slice(None), slots)

    def live_slabs(self, nbytes: float, names: Iterable[str]) -> Iterator[tuple[Segment, np.ndarray]]:
        """Yield every live slot in leaf order, about `nbytes` of those columns at a time."""
        for segment in self.segments:
            for slab in segment.slabs(nbytes, self.keys_of(names)):
                yield segment, segment.open_slots(segment.live_masks, slab)


class Handle:
    """An open index's hold on its current commit."""

    _current: View | None

    @property
    def _view(self) -> View:
        view = self._current
        if view is None:
            raise IndexStateError("the index is closed; open it again")
        return view
