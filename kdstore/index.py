"""`build`, `open`, and the life of an `Index`: changing it, inspecting it and passing it around."""

import contextlib
import math
import os
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from kdstore import io
from kdstore.changes import merging, new_values, origins, policy
from kdstore.changes.creation import Recipe, create
from kdstore.changes.transaction import Transaction
from kdstore.changes.writer import Writer
from kdstore.common import options
from kdstore.errors import (
    IndexExistsError,
    IndexLockedError,
    IndexStateError,
    InputError,
    MissingFileError,
    RebalanceWarning,
    StaleIndexError,
)
from kdstore.io.inputs import is_path, refuse_overwriting
from kdstore.query import inspection
from kdstore.query.calls import Searches, Where
from kdstore.reading import notify, read_points
from kdstore.results import Records
from kdstore.space import new_schema
from kdstore.space.meaning import meaning_in
from kdstore.store.groups import Snapshot
from kdstore.store.stores import FileStore, MemoryStore, Store
from kdstore.tree.build.budget import Budget, Progress
from kdstore.tree.checks import check_segment
from kdstore.tree.outline import Node, outline
from kdstore.view import View

if TYPE_CHECKING:
    import pyproj

Path = str | os.PathLike[str]
Callback = Callable[[Progress], object] | None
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
    budget = _with_progress(_budget(store, memory, workers), progress)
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
    snapshot = create(store, source, schema, recipe, budget, overwrite, TIMEOUT)
    return Index(store, snapshot, _budget(store, memory, workers), writable=True)


def open(
    path: Path,
    mode: str = "r",
    *,
    memory: str | int = "1GB",
    auto_rebalance: bool = True,
    timeout: float | None = TIMEOUT,
    workers: int | None = None,
) -> "Index":
    """Map an existing index, to read ("r") or also to write ("r+"). Nothing is loaded until a query needs it.

    Writes keep within `memory`, use `workers` threads, and wait up to `timeout` seconds for another writer.
    """
    store, writable = _file_store(path), options.choice("mode", mode, ("r", "r+")) == "r+"
    seconds = math.inf if timeout is None else options.number("timeout", timeout, 0)
    snapshot = store.newest(flags=os.O_RDWR if writable else os.O_RDONLY)
    return Index(store, snapshot, _budget(store, memory, workers), writable, auto_rebalance, seconds)


def _file_name(path: Any) -> str:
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


def _with_progress(budget: Budget, progress: Callback) -> Budget:
    if progress is not None and not callable(progress):
        raise InputError(f"progress must be a function that takes a Progress, not {type(progress).__name__}")
    return budget if progress is None else budget._replace(progress=progress)


class Index(Searches):
    """A spatial index, made by `build` or `open`. Any number of threads may query it."""

    def __init__(
        self,
        store: Store,
        snapshot: Snapshot,
        budget: Budget,
        writable: bool,
        auto_rebalance: bool = True,
        timeout: float = TIMEOUT,
    ) -> None:
        self._store, self._budget, self._writable = store, budget, writable
        self._auto_rebalance, self._timeout = auto_rebalance, timeout
        self._current = View(snapshot)
        self._writer = Writer()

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
        return _reopen, (self.path, self._view.state.revision)

    def __len__(self) -> int:
        return self._view.live

    @property
    def path(self) -> str | None:
        """The absolute path, or None for an index in memory."""
        return self._store.path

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
        drafts = [group.copy(without=dead) for group, dead in view.live_parts(view.segments)]
        store.create(view.state._replace(uuid=uuid.uuid4().hex), drafts, overwrite, self._timeout, self._store.access)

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
        tell = _with_progress(self._budget, progress).progress
        return export(self._view, target, self._store.access, where, columns, options.flag("ids", ids), tell)

    def refresh(self) -> None:
        """Move to the newest commit."""
        view = self._view
        newest = _moved(view, self._store.newest(view.snapshot))
        if self._current is view:  # or another thread has moved on meanwhile
            self._current = newest

    def _adopt(self, view: View, snapshot: Snapshot) -> View:
        """Move on from `view`, as the writer. An index that has been closed meanwhile stays closed."""
        if snapshot.state.version > view.state.version and self.path is not None:
            notify(f"{self.path} is now in format {snapshot.state.version}, which kdstore 0.1 can't open")
        view = _moved(view, snapshot)
        if self._current is not None:
            self._current = view
        return view

    def append(
        self,
        points: Any,
        *,
        coords: Any = None,
        values: Any = None,
        keep: Any = None,
        replace: Where = None,
        crs: Any = None,
        skip_invalid: bool = False,
        encoding: str | None = None,
        progress: Callback = None,
        delimiter: str | None = None,
        decimal: str | None = None,
        quote: str | None = None,
        header: bool | None = None,
        skip_rows: int | None = None,
        missing: str | Sequence[str] | None = None,
    ) -> range:
        """Add points in one atomic, durable commit, and return their ids.

        The rows that pass the filter `replace` are deleted in the same commit.
        """
        with self._changing(progress) as (transaction, is_nested):
            if replace is not None:
                transaction.delete_where(replace)
            source = read_points(
                points,
                coords=coords,
                values=values,
                keep=keep,
                like=transaction.base.space.layout,
                ignore=transaction.schema.dropped,
                chunk_bytes=self._budget.chunk_bytes,
                text=io.TextOptions(encoding, delimiter, decimal, quote, header, skip_rows, missing),
                target=self.path,
                known=meaning_in(transaction.schema),
                crs=crs,
                skip_invalid=options.flag("skip_invalid", skip_invalid),
            )
            return transaction.append(source, is_nested, _with_progress(self._budget, progress), skip_invalid)

    def delete(self, ids: Any = None, *, where: Where = None) -> int:
        """Delete points by id or by a filter, in one atomic, durable commit. Returns how many were live."""
        with self._changing() as (transaction, _):
            if (ids is None) == (where is None):
                raise InputError("delete needs either ids or where, and not both")
            return (
                transaction.delete_where(where)
                if ids is None
                else transaction.delete_ids(options.id_array(ids).reshape(-1))
            )

    def update(
        self,
        values: Any,
        ids: Any = None,
        *,
        where: Where = None,
        types: Any = None,
        progress: Callback = None,
    ) -> int:
        """Set columns in the rows with `ids`, in those that pass `where`, or in all. Returns how many rows that is.

        `values` maps names to a scalar, or to an entry for each row: in the order of `ids`, or else in id order.
        It may instead be a file with a column `id`. A new name adds a column, whose type `types` can give.
        It is one atomic, durable commit.
        """
        with self._changing(progress) as (transaction, _):
            budget = _with_progress(self._budget, progress)
            is_file = is_path(values) or isinstance(values, io.Source)
            if is_file + (ids is not None) + (where is not None) > 1:
                raise InputError("update takes one of ids, where and a file with a column id, and not several")
            view = transaction.seeing_all()
            if is_file:
                new = new_values.from_file(view, new_values.read_file(values, budget.chunk_bytes), budget)
            elif ids is not None:
                new = new_values.for_ids(view, values, ids, budget)
            else:
                new = new_values.for_filter(view, values, transaction.selection(where), budget)
            return transaction.update(new, types, budget)

    def drop_columns(self, names: str | Iterable[str]) -> None:
        """Remove stored columns, in one atomic, durable commit. Later appends ignore columns of these names."""
        with self._changing() as (transaction, _):
            transaction.drop_columns(names if isinstance(names, Iterable) and not isinstance(names, str) else [names])

    @contextlib.contextmanager
    def transaction(self) -> Iterator[Self]:
        """Make the changes in a `with` block one commit, or none if any of them fails."""
        with self._changing(), self._writer.between_calls():
            yield self

    def rebalance(self, *, progress: Callback = None) -> None:
        """Rewrite the index as one tree, with no deleted rows and no dead space."""
        with self._own_turn() as writer:
            if writer.transaction:
                raise IndexStateError("rebalance can't be part of a transaction; call it afterwards")
            with self._locked(self._view, self._timeout) as view:
                self._adopt(view, merging.merge(self._store, view, 0, _with_progress(self._budget, progress)))

    def _own_turn(self) -> contextlib.AbstractContextManager[Writer]:
        if not self._writable:
            raise IndexStateError(f'{self.path} is open read-only; open it with mode "r+" to change it')
        if self._writer.is_inherited:
            self._writer = Writer()
        return self._writer.turn(self._timeout)

    @contextlib.contextmanager
    def _locked(self, view: View, timeout: float) -> Iterator[View]:
        """Hold the writer lock, and move on from `view` to the newest commit."""
        with self._store.writing(view.snapshot, timeout) as newest:
            yield self._adopt(view, newest)

    @contextlib.contextmanager
    def _changing(self, progress: Callback = None) -> Iterator[tuple[Transaction, bool]]:
        """Yield the transaction to add to, and whether an outer block will commit it."""
        with self._own_turn() as writer:
            if outer := writer.transaction:
                try:
                    yield outer, True
                except BaseException:
                    outer.failed = True
                    raise
                return
            budget = _with_progress(self._budget, progress)
            with self._locked(self._view, self._timeout) as before, Transaction(before, budget) as transaction:
                try:
                    writer.transaction = transaction
                    yield transaction, False
                finally:
                    writer.transaction = None
                for cause, applies in [
                    ("a call in it failed", transaction.failed),
                    ("the index was closed", self._current is None),
                    ("it belongs to the process that this one was forked from", writer.is_inherited),
                ]:
                    if applies:
                        raise IndexStateError(f"the transaction was not committed, because {cause}")
                view = self._adopt(before, transaction.commit(self._store, self._auto_rebalance))
            if self._auto_rebalance and view is not before:
                self._tidy(view, budget)

    def _segments_to_keep(self, view: View) -> int | None:
        return policy.segments_to_keep(view, self._store.can_reclaim)

    def _tidy(self, view: View, budget: Budget) -> None:
        """Merge if it is due. Whatever happens, the caller must not think that the commit failed."""
        try:
            if self._segments_to_keep(view) is None:
                return
            # The commit may have put a new file in place, so the lock is taken anew. Whoever has it will tidy.
            with contextlib.suppress(IndexLockedError), self._locked(view, timeout=0) as view:
                if (kept := self._segments_to_keep(view)) is not None:
                    self._adopt(view, merging.merge(self._store, view, kept, budget))
        except Exception as error:
            message = f"the change is committed, but the automatic rebalance after it failed: {error}"
            warnings.warn(message, RebalanceWarning, stacklevel=5)
        except KeyboardInterrupt as interrupt:
            interrupt.add_note("the change is committed; only the automatic rebalance after it was interrupted")
            raise


def _moved(view: View, snapshot: Snapshot) -> View:
    return view if snapshot == view.snapshot else View(snapshot, view)


def _revive(snapshot: Snapshot, memory: float, workers: int) -> Index:
    return Index(MemoryStore(), snapshot, Budget(memory, workers, None), writable=True)


def _reopen(path: str, revision: str) -> Index:
    index = open(path)
    if index._view.state.revision != revision:
        raise StaleIndexError(f"{path} has changed since this Index was pickled; open it again")
    return index
