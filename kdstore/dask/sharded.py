"""`open`, and the queries of a set of shards: checked at once, and answered when Dask computes them."""

import math
import os
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
from dask.delayed import delayed

from kdstore import io
from kdstore.common.labels import aligned
from kdstore.dask import answers, manifest
from kdstore.dask.blocks import Block, blocks_of, no_rows, numbered, shared, with_known_chunks
from kdstore.dask.manifest import GLOBAL_ID, ShardSet
from kdstore.dask.results import ShardedMatches, ShardedNeighbors, stack
from kdstore.errors import InputError
from kdstore.filter.tokens import renamed
from kdstore.index import Path
from kdstore.io.model import spans
from kdstore.query.asking import Reach, name_in_distance, names_in_filter
from kdstore.query.calls import Distance
from kdstore.reading import read_unscreened
from kdstore.remote.address import CACHE_SIZE, address_of, refuse_url
from kdstore.space import space_of

if TYPE_CHECKING:
    import pyproj

BLOCK_BYTES = 4 << 20  # of queries that aren't a Dask collection, in one task

# A set that was pickled with format 1 names `Layout` by this module.
sys.modules["kdstore.sources.model"] = io.model


def folder_path(folder: Any) -> str:
    refuse_url(folder)
    if not isinstance(folder, str | os.PathLike) or "\0" in os.fsdecode(folder):
        raise InputError(f"the first argument must be the folder of the shards, not {type(folder).__name__}")
    return os.path.abspath(os.fsdecode(folder))


def open(
    folder: Path,
    *,
    storage_options: Mapping[str, Any] | None = None,
    cache: Path | None = None,
    cache_size: str | int = CACHE_SIZE,
) -> "ShardedIndex":
    """Read the manifest of a set of shards. A shard itself is opened only by a task that needs it.

    `folder` may be a URL, with the other arguments of `kdstore.open`. Credentials are never sent to other processes.
    """
    return ShardedIndex(manifest.read(address_of(folder, storage_options, cache, cache_size) or folder_path(folder)))


def _refuse_unsupported(axes: Any, unique: Any = False) -> None:
    if axes is not None:
        raise InputError("on shards, axes isn't supported; build the set on just those coordinates, or use one Index")
    if unique:
        raise InputError("on shards, unique isn't supported, since tasks can't see each other's matches; use one Index")


class ShardedIndex:
    """A set of shards, made by `build` or `open`, that answers as one `Index` would, but lazily.

    `points` is a Dask array or DataFrame, or anything that an `Index` takes. `workers` is the threads in each task.
    """

    def __init__(self, shard_set: ShardSet) -> None:
        self._set, self._space = shard_set, space_of(shard_set.schema)

    def __getstate__(self) -> dict[str, Any]:
        return {"_set": self._set}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set, self._space = state["_set"], space_of(state["_set"].schema)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Nothing to close: only tasks hold files open."""

    def __repr__(self) -> str:
        size = f"{len(self):,} points in {len(self._set.shards):,} shards"
        return f"<kdstore.dask.ShardedIndex {self._set.folder!r}: {size}, {self.dim}-D {self._space.name}>"

    def __len__(self) -> int:
        return sum(self.shard_sizes)

    @property
    def dim(self) -> int:
        return self._space.dim

    @property
    def crs(self) -> "pyproj.CRS | None":
        system = self._space.meaning.crs
        return system.to_pyproj() if system else None

    @property
    def columns(self) -> list[str]:
        return list(self._set.schema.columns)

    @property
    def shard_sizes(self) -> list[int]:
        return [shard.points for shard in self._set.shards]

    @property
    def shard_paths(self) -> list[str]:
        """Each is an ordinary index, with the global ids in its column "kdstore_id"."""
        return [self._set.path(number) for number in range(len(self._set.shards))]

    def verify(self) -> None:
        """Have the workers check that every shard is there, unchanged and undamaged."""
        common = shared(self._set)
        dask.compute(*(delayed(_verify)(common, number) for number in range(len(self._set.shards))))

    def nearest(
        self,
        points: Any,
        k: int = 1,
        *,
        p: float = 2,
        max_distance: Distance = math.inf,
        eps: float = 0,
        unique: bool = False,
        coords: Any = None,
        skip_invalid: bool = False,
        where: str | None = None,
        axes: None = None,
        workers: int | None = 1,
    ) -> ShardedNeighbors:
        """Find the `k` nearest points to each query. Unpacks as the lazy arrays `distances, ids`."""
        _refuse_unsupported(axes, unique)
        options = self._options(p, where, workers, k=k, eps=eps)
        if Reach(self._set.empty_shard()._view, "max_distance", max_distance).varies:
            raise InputError("on shards, max_distance must be one distance; use within for a limit for each query")
        limit = self._space.distance("max_distance", max_distance)
        blocks, request, single = self._queries(points, coords, skip_invalid, options)
        tasks = [block._replace(data=delayed(answers.nearest)(*block, request, k, limit, eps)) for block in blocks]
        return ShardedNeighbors(self._set, tasks, int(k), single)

    def within(
        self,
        points: Any,
        radius: Any,
        *,
        p: float = 2,
        sort: bool = False,
        coords: Any = None,
        skip_invalid: bool = False,
        where: str | None = None,
        axes: None = None,
        workers: int | None = 1,
    ) -> ShardedMatches:
        """Find the points within `radius`, one value or one per query. `sort` orders by distance, then id."""
        _refuse_unsupported(axes)
        blocks, request, _ = self._queries(points, coords, skip_invalid, self._options(p, where, workers))
        tasks = [
            block._replace(data=delayed(answers.within)(*block, request, radii, sort))
            for block, radii in zip(blocks, self._radii(radius, blocks), strict=True)
        ]
        return ShardedMatches(self._set, tasks)

    def count_within(
        self,
        points: Any,
        radius: Any,
        *,
        p: float = 2,
        coords: Any = None,
        skip_invalid: bool = False,
        where: str | None = None,
        axes: None = None,
        workers: int | None = 1,
    ) -> da.Array:
        """Count the points within `radius` of each query."""
        _refuse_unsupported(axes)
        blocks, request, single = self._queries(points, coords, skip_invalid, self._options(p, where, workers))
        tasks = [
            delayed(answers.count_within)(*block, request, radii)
            for block, radii in zip(blocks, self._radii(radius, blocks), strict=True)
        ]
        counts = stack(tasks, [block.stop - block.start for block in blocks], np.int64)
        return counts[0] if single else counts

    def _options(self, p: Any, where: Any, workers: Any, **others: Any) -> dict[str, Any]:
        """Return what every search of a shard takes, once the core has accepted it and the `others`."""
        if not isinstance(where, str | None):
            raise InputError(f"on shards, where must be an expression, not {type(where).__name__}; store a column")
        if names := names_in_filter(where):
            raise InputError(f"on shards, where can't name a column of the queries, as @{names[0]} does; use one Index")
        options = {"p": self._space.exponent(p), "where": where, "workers": workers}
        nothing = self._space.presented(np.empty((0, self.dim)))
        self._set.empty_shard().nearest(nothing, **options, **others)
        if where is not None:  # a shard's own ids mean nothing to the caller
            id_names = {"id", "index_id"} - {*self._space.axes, *self.columns}
            options["where"] = renamed(where, dict.fromkeys(id_names, GLOBAL_ID))
        return options

    def _queries(
        self, points: Any, coords: Any, skip_invalid: Any, options: dict[str, Any]
    ) -> tuple[list[Block], Any, bool]:
        """Return the blocks, the request that their tasks share, and whether the input was one point."""
        if isinstance(points, da.Array) and points.shape == (self.dim,) and not points.dtype.names:
            points = points.compute()
        is_lazy = dask.is_dask_collection(points)
        source = read_unscreened(
            self._set.empty_shard()._view, no_rows(points) if is_lazy else points, coords, skip_invalid
        )
        request = shared(answers.Question(self._set, coords if is_lazy else None, bool(skip_invalid), options))
        if is_lazy:
            return blocks_of(points), request, False
        local = self._space.presented(np.concatenate([chunk.points for chunk in source]))
        parts = [local[start:stop] for start, stop in spans(len(local), 8 * self.dim, BLOCK_BYTES)]
        return numbered(list(map(shared, parts)), map(len, parts)), request, source.single

    def _radii(self, radius: Any, blocks: list[Block]) -> list[Any]:
        """Return the radius, or the radii, of each block."""
        if name_in_distance(radius):
            raise InputError(f"on shards, radius can't be {radius}; pass that column itself")
        if isinstance(radius, dd.Series):
            radius = radius.to_dask_array(lengths=True)
        radius = aligned(radius, None, "radius", "the queries")
        radii = with_known_chunks(radius) if isinstance(radius, da.Array) else self._space.radii(radius)
        if radii.ndim == 0:
            return [radii] * len(blocks)
        if radii.shape != (blocks[-1].stop,):
            raise InputError(
                f"the radii have the shape {radii.shape}; give one, or one for each of the {blocks[-1].stop:,} queries"
            )
        if isinstance(radii, da.Array):
            return list(radii.rechunk((tuple(block.stop - block.start for block in blocks),)).to_delayed())
        return [radii[block.start : block.stop] for block in blocks]


def _verify(shard_set: ShardSet, number: int) -> None:
    shard_set.open_shard(number).verify()
