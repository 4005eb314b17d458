"""The changes to an `Index`, and how it moves from one commit to the next."""

import contextlib
import logging
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

from kdstore import io
from kdstore.changes import merging, new_values, policy
from kdstore.changes.transaction import Transaction
from kdstore.changes.writer import Writer
from kdstore.common import options
from kdstore.errors import (
    IndexLockedError,
    IndexStateError,
    InputError,
    RebalanceWarning,
)
from kdstore.filter.selection import Where
from kdstore.io.inputs import is_path
from kdstore.reading import read_points
from kdstore.space.meaning import marks_in, meaning_in
from kdstore.store.groups import Snapshot
from kdstore.store.stores import FileStore, Store
from kdstore.system import host
from kdstore.tree.build.budget import Budget, Progress
from kdstore.view import Handle, View

Callback = Callable[[Progress], object] | None
_log = logging.getLogger("kdstore.files")


def with_progress(budget: Budget, progress: Callback) -> Budget:
    if progress is not None and not callable(progress):
        raise InputError(f"progress must be a function that takes a Progress, not {type(progress).__name__}")
    return budget if progress is None else budget._replace(progress=progress)


class Changes(Handle):
    def __init__(
        self, store: Store, snapshot: Snapshot, budget: Budget, writable: bool, auto_rebalance: bool, timeout: float
    ) -> None:
        self._store, self._budget, self._writable = store, budget, writable
        self._auto_rebalance, self._timeout = auto_rebalance, timeout
        self._current = View(snapshot)
        self._writer = Writer()
        self._moved_in_vain = 0  # the file's size when it last was

    @property
    def path(self) -> str | None:
        """The absolute path, or None for an index in memory."""
        return self._store.path

    def refresh(self) -> None:
        """Move to the newest commit."""
        view = self._view
        newest = _moved(view, self._store.newest(view.snapshot))
        if self._current is view:  # or another thread has moved on meanwhile
            self._current = newest

    def _adopt(self, view: View, snapshot: Snapshot) -> View:
        """Move on from `view`, as the writer. An index that has been closed meanwhile stays closed."""
        if snapshot.state.version > view.state.version and self.path is not None:
            _log.warning(f"{self.path} is now in format {snapshot.state.version}, which kdstore 0.1 can't open")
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
                marks=marks_in(transaction.schema),
                chunk_bytes=self._budget.chunk_bytes,
                text=io.TextOptions(encoding, delimiter, decimal, quote, header, skip_rows, missing),
                target=self.path,
                known=meaning_in(transaction.schema),
                crs=crs,
                skip_invalid=options.flag("skip_invalid", skip_invalid),
            )
            return transaction.append(source, is_nested, with_progress(self._budget, progress), skip_invalid)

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
            budget = with_progress(self._budget, progress)
            is_file = is_path(values) or isinstance(values, io.Source)
            if is_file + (ids is not None) + (where is not None) > 1:
                raise InputError("update takes one of ids, where and a file with a column id, and not several")

            def new_in(view: View) -> Any:  # neither may outlive the commit: see `_move`
                if is_file:
                    return new_values.from_file(view, new_values.read_file(values, budget.chunk_bytes), budget)
                if ids is not None:
                    return new_values.for_ids(view, values, ids, budget)
                return new_values.for_filter(view, values, transaction.selection(where), budget)

            return transaction.update(new_in(transaction.seeing_all()), types, budget)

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
            self._move_if_foreign()
            inode = self._merge_all(with_progress(self._budget, progress))
            self._move(self._timeout)
            if isinstance(self._store, FileStore) and self._current and self._current.snapshot.inode == inode:
                cause = "has other hard links" if self._store.has_other_names else "is in use"
                _log.warning(f"{self.path} {cause}, so its old contents stay in it, as dead space")

    def _merge_all(self, budget: Budget) -> tuple[int, int] | None:
        """Return the inode of the file that was read."""
        with self._locked(self._view, self._timeout) as view:
            self._adopt(view, merging.merge(self._store, view, 0, budget))
            return view.snapshot.inode

    def _move(self, timeout: float) -> None:
        """Reclaim dead space, where no commit can. No caller may be holding a view, which would pin the file."""

        def adopt(snapshot: Snapshot) -> None:
            if self._current is not None:
                self._current = View(snapshot)

        if host.PINS_MAPPED_FILES and isinstance(self._store, FileStore) and self._current:
            size = self._current.snapshot.file_bytes
            self._moved_in_vain = 0 if self._store.move(lambda: self._view.snapshot, adopt, timeout) else size

    def _move_if_foreign(self) -> None:
        """Give a file that other software laid out a superblock to flip, if no commit could."""
        if self._view.snapshot.superblock is None:
            self._move(self._timeout)

    def _move_if_due(self) -> None:
        """Reclaim what commits had to leave. After a copy in vain, wait until the file has doubled."""
        is_due = policy.is_mostly_dead if self._auto_rebalance else policy.needs_repacking
        if is_due(self._view.snapshot) and self._view.snapshot.file_bytes > 2 * self._moved_in_vain:
            with contextlib.suppress(IndexLockedError):  # whoever has the lock will do it
                self._move(timeout=0)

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
            budget = with_progress(self._budget, progress)
            self._move_if_foreign()
            with self._locked(self._view, self._timeout) as before, Transaction(before, budget) as transaction:
                try:
                    writer.transaction = transaction
                    yield weakref.proxy(transaction), False  # so that the caller keeps no view alive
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
            if view is before:
                return
            with _after_commit():
                if self._auto_rebalance:
                    self._tidy(view, budget)
                del before, view, transaction
                if host.PINS_MAPPED_FILES and self._current:
                    self._move_if_due()

    def _segments_to_keep(self, view: View) -> int | None:
        return policy.segments_to_keep(view, self._store.can_reclaim)

    def _tidy(self, view: View, budget: Budget) -> None:
        """Merge if it is due."""
        if self._segments_to_keep(view) is None:
            return
        # The commit may have put a new file in place, so the lock is taken anew. Whoever has it will tidy.
        with contextlib.suppress(IndexLockedError), self._locked(view, timeout=0) as view:
            if (kept := self._segments_to_keep(view)) is not None:
                self._adopt(view, merging.merge(self._store, view, kept, budget))


@contextlib.contextmanager
def _after_commit() -> Iterator[None]:
    """Whatever happens in the block, the caller must not think that the commit failed."""
    try:
        yield
    except Exception as error:
        message = f"the change is committed, but the automatic rebalance after it failed: {error}"
        warnings.warn(message, RebalanceWarning, stacklevel=6)
    except KeyboardInterrupt as interrupt:
        interrupt.add_note("the change is committed; only the automatic rebalance after it was interrupted")
        raise


def _moved(view: View, snapshot: Snapshot) -> View:
    return view if snapshot == view.snapshot else View(snapshot, view)
