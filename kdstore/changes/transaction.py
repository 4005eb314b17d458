"""Appends and deletes, gathered into one commit."""

import contextlib
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np

from kdstore import io
from kdstore.changes import merging, policy
from kdstore.changes.intake import Intake
from kdstore.errors import CorruptIndexError, UnknownKeyError
from kdstore.filter.selection import Selection
from kdstore.io import Chunk, Source
from kdstore.store.groups import Draft, Shape, Snapshot
from kdstore.store.manifest import State
from kdstore.store.stores import Store
from kdstore.tree.build.budget import Progress
from kdstore.tree.build.pipeline import draft_segment
from kdstore.tree.build.spool import Spool
from kdstore.tree.rows import Rows
from kdstore.tree.segment import Segment
from kdstore.view import View

SHARED_COMMIT_BYTES = 32 << 20  # a larger merge gains nothing by it, and would hold up the commit


class Transaction:
    """Appends and deletes on top of `view`, held back until `commit`."""

    def __init__(self, view: View, spool: Spool) -> None:
        self.view, self.failed = view, False
        self.intake = Intake(view.space, spool, view.state.next_id, view.live)
        self._deleted: dict[Segment, np.ndarray] = {}  # sorted slots
        self._withdrawn = np.empty(0, np.int64)  # sorted ids that this transaction both added and deleted

    def append(self, source: Source, copy: bool, progress: Callable[[Progress], object]) -> range:
        """With `copy`, the caller is free to change its arrays before the commit."""
        stored = self.view.stored_schema

        def conform(rows: Rows, chunk: Chunk) -> Rows:
            if rows.size and (stored or rows.columns is not None):
                rows = rows._replace(columns=io.conform(rows.columns, stored or io.Survey().schema(), chunk.name_row))
            fits = rows.nbytes <= self.intake.spool.budget.memory  # or else it goes to disk at once
            is_kept = fits or self.intake.spool.budget.folder is None
            return rows.take(np.arange(rows.size))._replace(ids=rows.ids) if copy and is_kept else rows

        return self.intake.read(source, conform, progress)

    def delete_ids(self, ids: np.ndarray) -> int:
        for unknown in ids[(ids < 0) | (ids >= self.intake.next_id)][:1]:
            raise UnknownKeyError(f"id {unknown} was never issued: the ids so far are below {self.intake.next_id}")
        count = self._withdraw(ids[ids >= self.view.state.next_id])
        for segment, _, slots in self.view.locate(ids, self.intake.spool.budget.workers):
            count += self._delete_slots(segment, slots[~segment.is_deleted(slots)].astype(np.uint32))
        return count

    def delete_where(self, where: Any) -> int:
        from kdstore.common.arrow import from_numpy, whole

        view, budget, count = self.view, self.intake.spool.budget, 0
        if isinstance(where, np.ndarray) and where.dtype == bool and where.shape == (view.state.next_id,):
            where = np.ma.append(where, np.zeros(self.intake.spool.size, bool))  # it predates the provisional ids
        selection = Selection(view, where, budget.workers, self.intake.next_id)
        for segment, masks in zip(view.segments, selection.masks(), strict=True):
            slots = [segment.open_slots(masks, slab).astype(np.uint32) for slab in segment.slabs(budget.chunk_bytes)]
            count += self._delete_slots(segment, np.concatenate(slots))
        for rows in self.intake.spool.chunks():

            def column(name: str, rows: Any = rows) -> Any:
                is_stored = name in view.schema.columns
                return (
                    whole(rows.columns[name]) if is_stored else from_numpy(rows.points[:, view.space.axes.index(name)])
                )

            count += self._withdraw(rows.id_array()[selection.test(rows.id_array, column)])
        return count

    def _delete_slots(self, segment: Segment, slots: np.ndarray) -> int:
        before = self._deleted.get(segment, slots[:0])
        if len(slots):
            self._deleted[segment] = _union([before, slots])
        return len(self._deleted.get(segment, before)) - len(before)

    def _withdraw(self, ids: np.ndarray) -> int:
        before, self._withdrawn = self._withdrawn, _union([self._withdrawn, ids])
        return len(self._withdrawn) - len(before)

    def commit(self, store: Store, may_merge: bool) -> Snapshot:
        view, spool = self.view, self.intake.spool
        if not spool.size and not self._deleted:
            return view.snapshot
        state = view.state._replace(
            commit=view.state.commit + 1, revision=uuid.uuid4().hex, next_id=self.intake.next_id
        )
        if may_merge and (kept_segments := self._cheap_merge(store)) is not None:
            # If this fails, a plain commit may yet succeed, and the merge gets its own try afterwards.
            with contextlib.suppress(OSError, MemoryError, CorruptIndexError):
                return merging.merge(store, view, kept_segments, spool.budget, state, self.intake)
        keep, drafts = [], []
        for segment in view.segments:
            slots = self._deleted.get(segment)
            if slots is None:
                keep += segment.groups
            elif len(slots) < segment.live:
                kept = policy.runs_to_keep(segment, len(slots))
                keep += segment.groups[: 1 + kept]
                drafts.append(_draft_deletes(segment, kept, slots, state))
            else:  # it is dropped whole, on the strength of counts that damage could have changed
                for group in segment.groups:
                    group.check()
        if len(self._withdrawn):
            spool = self._without_withdrawn(spool)
        if spool.size:
            drafts.append(draft_segment(state.segment_name, spool, view.schema.dtype, self.intake.tiny))
        return store.commit(view.snapshot, state, [group.name for group in keep], drafts)

    def _cheap_merge(self, store: Store) -> int | None:
        """Return the segments to keep, if a merge that these appends call for can share their commit."""
        view, spool = self.view, self.intake.spool
        if self._deleted or len(self._withdrawn):
            return None
        kept = policy.segments_to_keep(view.snapshot, view.segments, store.can_reclaim, spool.size)
        if kept is None or (kept == 0 and not view.segments):
            return None
        nbytes = spool.nbytes + sum(segment.group.nbytes for segment in view.segments[kept:])
        return kept if nbytes < min(spool.budget.memory / 8, SHARED_COMMIT_BYTES) else None

    def _without_withdrawn(self, spool: Spool) -> Spool:
        rest = spool.cleanup.enter_context(Spool(spool.budget._replace(memory=spool.budget.memory / 2)))
        for rows in spool.chunks():
            rest.add(rows.take(np.flatnonzero(~np.isin(rows.id_array(), self._withdrawn))))
        spool.release()
        return rest


def _union(runs: list[np.ndarray]) -> np.ndarray:
    values = np.concatenate(runs)
    values.sort()
    return values[np.append(True, values[1:] != values[:-1])[: len(values)]]


def _draft_deletes(segment: Segment, kept: int, slots: np.ndarray, state: State) -> Draft:
    """Return a run of `slots` and of all the segment's earlier runs but the first `kept`."""
    for run in segment.deletes[kept:]:
        run.check()
    slots = _union([slots, *(run.arrays["slots"] for run in segment.deletes[kept:])])
    name, facts = f"{segment.group.name}_deleted_{state.commit}", {"kind": "deleted", "segment": segment.group.name}
    return Draft(name, facts, {"slots": Shape("<u4", slots.shape)}, [("slots", slots)])
