"""`build`, `open` and `Index`. Most of its methods are in `query.calls`, `changes.calls` and `answers.calls`."""

import math
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from kdstore import io
from kdstore.answers.calls import Answers
from kdstore.changes import merging, origins
from kdstore.changes.calls import Callback, with_progress
from kdstore.changes.creation import Recipe, create
from kdstore.common import options
from kdstore.errors import IndexExistsError, InputError, MissingFileError, StaleIndexError
from kdstore.filter.selection import Where
from kdstore.io.inputs import refuse_overwriting
from kdstore.io.model import ReadRequest, TablePart
from kdstore.query import inspection
from kdstore.reading import index_part, read_points
from kdstore.remote.address import CACHE_SIZE, Address, address_of, refuse_url
from kdstore.results import Records
from kdstore.space import new_schema
from kdstore.store.groups import Snapshot
from kdstore.store.stores import FileStore, MemoryStore, Store
from kdstore.tree.build.budget import Budget
from kdstore.tree.checks import check_segment
from kdstore.tree.outline import Node, outline

if TYPE_CHECKING:
    import pyproj

Path = str | os.PathLike[str]
TIMEOUT = 60.0


def build(
    path: Path | None,
    points: Any,
    *,
    coords: Any = None,
    keep: Any = None,
    values: Any = None,
    types: Any = None,
    space: str | None = None,
    period: Any = None,
    scale: Any = None,
    crs: Any = None,
    skip_invalid: bool = False,
    dtype: Any = "float64",
    source_column: str | None = None,
    memory: str | int = "1GB",
    workers: int | None = None,
    overwrite: bool = False,
    progress: Callback = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    quote: str | None = None,
    header: bool | None = None,
    skip_rows: int | None = None,
    missing: str | Sequence[str] | None = None,
) -> "Index":
    """Index `points` in a new file, or in memory if `path` is None, and return it open for writing.

    The file appears only when it is complete. Input larger than `memory` spills beside it.
    A table's other columns are stored too: `keep` narrows them, `values` adds more, `types` overrides their types.
    `source_column` names a column that is to hold each row's file name.
    `crs` declares the reference system, over whatever the input says. `skip_invalid` passes over impossible points.
    `period` wraps flat space, and `scale` stretches it. `dtype="float32"` refuses values that it can't hold exactly.
    `progress` is called with a `Progress` now and then. `encoding` and the arguments after it describe text files.
    """
    store = MemoryStore() if path is None else _new_file(path, overwrite)
    budget = _budget(store, memory, workers)
    reporting = with_progress(budget, progress)
    source = read_points(
        points,
        coords=coords,
        keep=keep,
        values=values,
        space=space,
        chunk_bytes=budget.chunk_bytes,
        text=io.TextOptions(encoding, delimiter, decimal, quote, header, skip_rows, missing),
        target=store.path,
        crs=crs,
        skip_invalid=options.flag("skip_invalid", skip_invalid),
    )
    declared = source.meaning  # an index passes on its period and its scale
    scale = declared.scale if scale is None else scale
    schema = new_schema(source.layout, declared.period if period is None else period, dtype, scale)
    if source_column is not None:
        schema = schema._replace(source_column=origins.check_name(source_column, source.layout))
    recipe = Recipe(types, skip_invalid, standard_scale=isinstance(scale, str))
    snapshot = create(store, source, schema, recipe, reporting, overwrite, TIMEOUT)
    return Index(store, snapshot, budget, writable=True, auto_rebalance=True, timeout=TIMEOUT)


def open(
    path: Path,
    mode: str = "r",
    *,
    memory: str | int = "1GB",
    auto_rebalance: bool = True,
    timeout: float | None = TIMEOUT,
    workers: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache: Path | None = None,
    cache_size: str | int = CACHE_SIZE,
) -> "Index":
    """Map an existing index, to read ("r") or also to write ("r+"). Nothing is loaded until a query needs it.

    Writes keep within `memory`, use `workers` threads, and wait up to `timeout` seconds for another writer.

    `path` may be a URL, which is read through fsspec with `storage_options`; `timeout` then limits each request.
    The folder `cache` keeps up to `cache_size` of what was fetched, for other processes.
    """
    writable = options.choice("mode", mode, ("r", "r+")) == "r+"
    seconds = math.inf if timeout is None else options.number("timeout", timeout, 0)
    if not writable and (address := address_of(path, storage_options, cache, cache_size)):
        return open_address(address, memory, workers, seconds or TIMEOUT)
    store = _file_store(path)
    snapshot = store.newest(flags=os.O_RDWR if writable else os.O_RDONLY)
    return Index(store, snapshot, _budget(store, memory, workers), writable, auto_rebalance, seconds)


def open_address(address: Address, memory: Any = "1GB", workers: Any = None, timeout: float = TIMEOUT) -> "Index":
    from kdstore.remote.store import RemoteStore

    store = RemoteStore(address, timeout)
    snapshot, budget = store.newest(), _budget(store, memory, workers)
    index = Index(store, snapshot, budget, writable=False, auto_rebalance=False, timeout=timeout)
    index._address = address
    return index


def _file_name(path: Any) -> str:
    refuse_url(path)
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise InputError(f"the first argument must be the file's path, not {type(path).__name__}")
    return os.fsdecode(path)


def _file_store(path: Any) -> FileStore:
    return FileStore(_file_name(path))


def _new_file(path: Path, overwrite: bool) -> FileStore:
    """Refuse now, rather than after a long build, a path that can't be used."""
    store = _file_store(path)
    if os.path.isdir(store.path):
        raise IndexExistsError(f"{path} is a folder; give the name of a file")
    if os.path.exists(store.path) and not options.flag("overwrite", overwrite):
        raise IndexExistsError(f"{path} already exists; pass overwrite=True (--overwrite) to replace it")
    if not os.path.isdir(store.folder):
        raise MissingFileError(f"can't write {path}: the folder {store.folder} doesn't exist")
    return store


def _budget(store: Store, memory: Any, workers: Any) -> Budget:
    return Budget(options.memory_bytes(memory), options.worker_count(workers), store.folder)


class Index(Answers):
    """A spatial index, made by `build` or `open`. Any number of threads may query it."""

    _address: Address | None = None  # if it is at a URL

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Let go of the file. Results and iterators keep their own snapshot."""
        self._current = None

    def __repr__(self) -> str:
        view, place = self._current, "in memory" if self.path is None else repr(self.path)
        state = f"{view.live:,} points, {view.space.dim}-D {view.space.name}" if view else "closed"
        return f"<kdstore.Index {place}: {state}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self.path is None:
            return _revive, (self._view.snapshot, self._budget.memory, self._budget.workers)
        return _reopen, (self._address or self.path, self._view.state.revision)

    def _as_part(self, request: ReadRequest) -> TablePart:
        """Return every live row, as points to index or to query with."""
        return index_part(self._view, self._store.access, request)

    def __len__(self) -> int:
        return self._view.live

    @property
    def next_id(self) -> int:
        """The id that the next appended point will get."""
        return self._view.state.next_id

    @property
    def dim(self) -> int:
        return self._view.space.dim

    @property
    def layout(self) -> io.Layout:
        """The `space`, `dim` and stored coordinate `names` that queries and appends are matched to."""
        return self._view.space.layout

    @property
    def crs(self) -> "pyproj.CRS | None":
        """The reference system, or None if the input declared none."""
        system = self._view.space.meaning.crs
        return system.to_pyproj() if system else None

    @property
    def columns(self) -> list[str]:
        """The names of the stored columns."""
        return list(self._view.columns)

    @property
    def bounds(self) -> np.ndarray:
        """The low and high corners of the live points, NaN if there are none. Named, on earth and sky."""
        view = self._view
        if "bounds" not in view.cache:
            view.cache["bounds"] = inspection.bounds(view)
        return view.space.presented(view.cache["bounds"].copy())

    def info(self) -> dict[str, Any]:
        """Describe the index and its file, in plain values."""
        return inspection.describe(self._view)

    def nodes(self, depth: int | None = None) -> Iterator[Node]:
        """Walk each segment's binary tree down to `depth`, parents first and low sides first."""
        limit, segments = (math.inf if depth is None else options.whole_number("depth", depth, 0), self._view.segments)
        return (node for number, segment in enumerate(segments) for node in outline(segment, number, limit))

    def sample(self, count: int) -> Records:
        """Return about `count` live rows, spread evenly over the tree, or all if there are few."""
        return inspection.sample(self._view, options.whole_number("count", count, 1))

    def verify(self) -> None:
        """Check every checksum and the tree's invariants. Raises `CorruptIndexError`, which says where."""
        view = self._view
        for group, dead in view.live_parts(view.segments):
            group.check(without=dead)
            group.check_pages(without=dead)
        self._store.check(view.snapshot)
        for segment in view.segments:
            check_segment(segment)

    def save(self, path: Path, *, overwrite: bool = False) -> None:
        """Write this commit to a new file, as an index of its own with the same ids."""
        view, store = self._view, _new_file(path, overwrite)
        with merging.clean_copy(view, self._budget._replace(folder=store.folder)) as drafts:
            store.create(
                view.state._replace(uuid=uuid.uuid4().hex), drafts, overwrite, self._timeout, self._store.access
            )

    def export(
        self,
        path: Path,
        *,
        where: Where = None,
        columns: Sequence[str] | None = None,
        ids: bool = True,
        progress: Callback = None,
    ) -> int:
        """Write the live rows in id order, in the format of the path's extension, and return how many there were."""
        from kdstore.query.export import export

        refuse_overwriting(target := _file_name(path), self.path)
        tell = with_progress(self._budget, progress).progress
        return export(self._view, target, self._store.access, where, columns, options.flag("ids", ids), tell)


def _revive(snapshot: Snapshot, memory: float, workers: int) -> Index:
    return Index(
        MemoryStore(), snapshot, Budget(memory, workers, None), writable=True, auto_rebalance=True, timeout=TIMEOUT
    )


def _reopen(path: str | Address, revision: str) -> Index:
    index = open_address(path) if isinstance(path, Address) else open(path)
    if index._view.state.revision != revision:
        raise StaleIndexError(f"{index.path} has changed since this Index was pickled; open it again")
    return index
