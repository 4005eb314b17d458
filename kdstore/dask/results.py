"""What a sharded query returns: the core's results, with lazy Dask arrays in them. One task answers each block."""

from collections.abc import Iterator, Sequence
from typing import Any

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
from dask.delayed import Delayed, delayed

from kdstore.dask.answers import Answer, tabulate
from kdstore.dask.blocks import Block, shared
from kdstore.dask.manifest import ShardSet
from kdstore.errors import InputError
from kdstore.kernels.arguments import MISSING
from kdstore.results import Matches, Neighbors
from kdstore.space import space_of

NO_SNAPSHOT: Any = None  # a computed result has only ids and distances, like a pickled one


def stack(parts: Sequence[Delayed], lengths: Sequence[float], dtype: type, *trailing: int) -> da.Array:
    shapes = [(length, *trailing) for length in lengths]
    return da.concatenate([da.from_delayed(part, shape, dtype) for part, shape in zip(parts, shapes, strict=True)])


class _ShardedResult:
    def __init__(self, shard_set: ShardSet, answers: list[Block]) -> None:
        self._shard_set, self._answers = shard_set, answers

    def _field(self, name: str, *trailing: int, is_ragged: bool = False) -> da.Array:
        parts = [getattr(block.data, name) for block in self._answers]
        lengths = [np.nan if is_ragged else block.stop - block.start for block in self._answers]
        return stack(parts, lengths, np.float64 if name == "distances" else np.int64, *trailing)

    @property
    def visits(self) -> da.Array:
        """The number of shards that each query was sent to."""
        return self._field("visits")

    def to_dataframe(self, columns: Sequence[str] | None = None) -> dd.DataFrame:
        """Return a row for each point found: query, id, distance, then coordinates and columns, or just `columns`."""
        schema, common, none = self._shard_set.schema, shared(self._shard_set), np.empty(0, np.int64)
        names = [*space_of(schema).axes, *schema.columns] if columns is None else list(columns)
        meta = tabulate(Answer(none, none, np.empty(0), none, none), 0, self._shard_set, names)
        frames = [delayed(tabulate)(block.data, block.start, common, names) for block in self._answers]
        return dd.from_delayed(frames, meta)


class ShardedNeighbors(_ShardedResult):
    """Lazy `.distances` and `.ids`, each (m, k), or (k,) for one point. Unpacks as `distances, ids`."""

    def __init__(self, shard_set: ShardSet, answers: list[Block], k: int, single: bool) -> None:
        super().__init__(shard_set, answers)
        self.distances, self.ids = (self._field(name, k)[0 if single else slice(None)] for name in ("distances", "ids"))

    def __iter__(self) -> Iterator[da.Array]:
        return iter((self.distances, self.ids))

    def __getitem__(self, position: int) -> da.Array:
        if isinstance(position, str):
            raise InputError(f"on shards, columns come as a table; use to_dataframe([{position!r}])")
        return (self.distances, self.ids)[position]

    @property
    def found(self) -> da.Array:
        return self.ids != MISSING

    def compute(self, **options: Any) -> Neighbors:
        """Search once, and return both arrays in memory."""
        return Neighbors(NO_SNAPSHOT, *dask.compute(self.distances, self.ids, **options))


class ShardedMatches(_ShardedResult):
    """Lazy `.counts`, `.offsets`, and flat `.ids` and `.distances`: query `i` owns `offsets[i]:offsets[i + 1]`."""

    def __init__(self, shard_set: ShardSet, answers: list[Block]) -> None:
        super().__init__(shard_set, answers)
        self.distances, self.ids = (self._field(name, is_ragged=True) for name in ("distances", "ids"))
        self.counts = self._field("counts")

    @property
    def offsets(self) -> da.Array:
        return da.concatenate([np.zeros(1, np.int64), self.counts]).cumsum(axis=0)

    def compute(self, **options: Any) -> Matches:
        """Search once, and return the hits in memory."""
        return Matches(NO_SNAPSHOT, *dask.compute(self.offsets, self.ids, self.distances, **options))
