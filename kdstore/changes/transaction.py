"""Appends, deletes and updates, gathered into one commit.

Each call but an append makes a `Step`. The next call has to see what that did, so the step's groups are first
written to a shelf, and make a *provisional* view. Appended rows wait in a spool, and get a provisional segment only
if a later call could touch them. So a change that is alone in its transaction is written just once, into the file.
"""

import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from kdstore import io
from kdstore.changes import deletes, merging, policy
from kdstore.changes.intake import Intake
from kdstore.changes.new_values import NewValues
from kdstore.changes.origins import Origins
from kdstore.changes.steps import Step
from kdstore.common.names import find
from kdstore.errors import CorruptIndexError, FormatError, UnknownKeyError
from kdstore.filter.selection import Selection
from kdstore.io.meaning import UNDECLARED
from kdstore.space.meaning import meaning_in, with_meaning
from kdstore.store.drafts import Draft
from kdstore.store.groups import Group, Snapshot
from kdstore.store.manifest import Schema
from kdstore.store.stores import Store
from kdstore.tree.build.budget import Budget
from kdstore.tree.build.pipeline import draft_segment
from kdstore.tree.build.spill import Shelf
from kdstore.tree.build.spool import Spool
from kdstore.tree.rows import Rows
from kdstore.view import View

SHELF_SHARE = 1 / 4  # of the budget, for provisional groups and updated values that wait in memory
# An append can share its commit with a merge of this share of the budget, and these bytes, at most. A larger merge
# gains nothing by it, and would hold up the commit.
SHARED_COMMIT_SHARE, SHARED_COMMIT_BYTES = 1 / 8, 32 << 20


class Transaction(contextlib.AbstractContextManager["Transaction"]):
    """Changes on top of the committed view `base`, held back until `commit`."""

    def __init__(self, base: View, budget: Budget) -> None:
        self.base = self._view = base
        self.failed, self._budget = False, budget
        self._step, self._settled = Step(base.schema), 0
        self._shelf = Shelf(budget.folder, budget.memory * SHELF_SHARE)
        self._spool, self._intake = Spool(budget), Intake(base.space, base.state.next_id, base.live)

    def __exit__(self, *_: object) -> None:
        self._spool.close()
        self._shelf.close()

    @property
    def schema(self) -> Schema:
        return self._step.schema

    # The calls

    def append(self, source: io.Source, copy: bool, budget: Budget, skip_invalid: bool) -> range:
        """With `copy`, the caller is free to change its arrays before the commit."""
        self.base.space.require_measure(source.meaning)
        column = self.schema.source_column
        origins = None if column is None else Origins(column, self.seeing_all())
        first = self._intake.next_id
        for rows, chunk in self._intake.rows(source, budget, skip_invalid):
            rows = _conformed(origins.named(rows, chunk) if origins else rows, chunk, self.schema)
            is_kept = rows.nbytes <= budget.memory or budget.folder is None  # or else it goes to disk at once
            self._spool.add(rows.take(np.arange(rows.size))._replace(ids=rows.ids) if copy and is_kept else rows)
        if (meaning := source.meaning) != UNDECLARED and meaning != meaning_in(self.schema):
            self._step = self._step._replace(schema=with_meaning(self.schema, meaning))
        return range(first, self._intake.next_id)

    def delete_ids(self, ids: np.ndarray) -> int:
        if (is_unknown := (ids < 0) | (ids >= self._intake.next_id)).any():
            unknown, issued = ids[is_unknown.argmax()], self._intake.next_id
            raise UnknownKeyError(f"id {unknown} was never issued: the ids so far are below {issued}")
        view = self.seeing_all() if (ids >= self._view.state.next_id).any() else self._seeing_steps()
        return self._take(deletes.delete(view, deletes.by_ids(view, ids, self._budget), self._stamp))

    def delete_where(self, where: Any) -> int:
        view = self.seeing_all()
        return self._take(
            deletes.delete(view, deletes.by_filter(view, self.selection(where), self._budget), self._stamp)
        )

    def update(self, new: NewValues, types: Any, budget: Budget) -> int:
        """`new` must have been made on the view from `seeing_all`."""
        from kdstore.changes.updates import update

        view = self.seeing_all()
        return self._take(update(view, new, types, budget, self._shelf, self._stamp))

    def drop_columns(self, names: Iterable[Any]) -> None:
        from kdstore.changes.updates import drop_columns

        view = self.seeing_all()
        self._take(drop_columns(view, names))

    def selection(self, where: Any) -> Selection:
        view, known = self.seeing_all(), self.base.state.next_id
        if isinstance(where, np.ndarray) and where.dtype == bool and where.shape == (known,):
            where = np.ma.append(where, np.zeros(view.state.next_id - known, bool))  # it predates the provisional ids
        return Selection(view, where, self._budget.workers)

    # Provisional views

    @property
    def _stamp(self) -> str:
        """What ends the name of a group that is drafted now."""
        commit = self.base.state.commit + 1
        return f"{commit}_{self._settled}" if self._settled else str(commit)

    def _take(self, step: Step) -> int:
        self._step = step
        return step.rows

    @property
    def _has_step(self) -> bool:
        return bool(self._step.removed or self._step.drafts or self.schema != self._view.schema)

    def _seeing_steps(self) -> View:
        """Return a view that has every change so far, but for the rows in the spool."""
        if self._has_step:
            self._settle(list(self._step.drafts), self._view.state.next_id)
        return self._view

    def seeing_all(self) -> View:
        """Return a view that has every change so far."""
        if self._intake.next_id == self._view.state.next_id:
            return self._seeing_steps()
        self._settle([*self._step.drafts, *self._appended()], self._intake.next_id)
        self._spool.close()
        self._spool = Spool(self._budget)
        return self._view

    def _settle(self, drafts: list[Draft], next_id: int) -> None:
        groups = {group.name: group for group in self._kept()}
        groups |= {draft.name: self._shelf.put_group(draft) for draft in drafts}
        self._view = View(Snapshot(self._view.state._replace(next_id=next_id, schema=self.schema), groups), self._view)
        self._step, self._settled = Step(self.schema), self._settled + 1

    def _kept(self) -> list[Group]:
        removed = set(self._step.removed)
        return [group for group in self._view.snapshot.groups.values() if group not in removed]

    def _appended(self) -> list[Draft]:
        """Return the rows in the spool as a segment, if there are any."""
        if not self._spool.size:
            return []
        numbers = list(self.schema.numbers.values())
        return [draft_segment(f"segment_{self._stamp}", self._spool, self.schema.dtype, self._intake.tiny, numbers)]

    # The commit

    def commit(self, store: Store, may_merge: bool) -> Snapshot:
        base, spool = self.base, self._spool
        only_appends = self._view is base and not self._has_step
        if only_appends and self._intake.next_id == base.state.next_id:
            return base.snapshot
        state = base.state.next_revision()._replace(next_id=self._intake.next_id, schema=self.schema)
        if may_merge and only_appends and spool.size and (kept := self._cheap_merge(store)) is not None:
            # If this fails, a plain commit may yet succeed, and the merge gets its own try afterwards.
            with contextlib.suppress(OSError, MemoryError, CorruptIndexError):
                return merging.merge(store, base, kept, self._budget, state, spool.chunks(), self._intake.tiny)
        if not may_merge and policy.needs_repacking(base.snapshot) and store.can_reclaim:
            # The new groups are shelved first, so that a plain commit can still have them if this fails.
            groups = self.seeing_all().snapshot.groups.values()
            with contextlib.suppress(OSError, MemoryError, FormatError):
                return store.rewrite(base.snapshot, state, [group.copy() for group in groups])
        keep = [group.name for group in self._kept() if group.name in base.snapshot.groups]
        provisional = [group.copy() for group in self._kept() if group.name not in base.snapshot.groups]
        drafts = [*provisional, *self._step.drafts, *self._appended()]
        return store.commit(base.snapshot, state, keep, drafts)

    def _cheap_merge(self, store: Store) -> int | None:
        """Return the segments to keep, if a merge that these appends call for can share their commit."""
        view, spool = self.base, self._spool
        kept = policy.segments_to_keep(view, store.can_reclaim, spool.size)
        if kept is None or (kept == 0 and not view.segments):
            return None
        nbytes = spool.nbytes + view.live_bytes(view.segments[kept:])
        return kept if nbytes < min(self._budget.memory * SHARED_COMMIT_SHARE, SHARED_COMMIT_BYTES) else None


def _conformed(rows: Rows, chunk: io.Chunk, schema: Schema) -> Rows:
    """Return rows whose columns are the index's. Those that updates added may be absent, and are then missing."""
    if not rows.size or (not schema.columns and rows.columns is None):
        return rows
    import pyarrow as pa

    present = [] if rows.columns is None else rows.columns.column_names
    arrays = [] if rows.columns is None else rows.columns.columns
    spare = [name for name in present if name not in schema.columns]
    absent = [name for name in schema.optional if name not in present and find(name, spare) is None]
    table = pa.Table.from_arrays([*arrays, *[pa.nulls(rows.size)] * len(absent)], names=[*present, *absent])
    stored = pa.schema([(name, io.parse_type(kind)) for name, kind in schema.columns.items()])
    return rows._replace(columns=io.conform(table if table.num_columns else None, stored, chunk.name_row))
