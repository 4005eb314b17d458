"""Merges segments. A rebalance is a merge of them all."""

from kdstore.changes.intake import Intake
from kdstore.store.groups import Snapshot
from kdstore.store.manifest import State
from kdstore.store.stores import Store
from kdstore.tree.build.budget import Budget, Progress
from kdstore.tree.build.pipeline import draft_segment
from kdstore.tree.build.spool import Spool
from kdstore.view import View


def merge(
    store: Store, view: View, kept: int, budget: Budget, state: State | None = None, intake: Intake | None = None
) -> Snapshot:
    """Make one segment of all but the first `kept`, without their deleted rows. If none is kept, in a new file.

    The new rows of `intake` can join them, given the `state` that results.
    """
    state, merged = state or view.state._replace(commit=view.state.commit + 1), view.segments[kept:]
    with Spool(budget) as spool:
        total = sum(segment.live for segment in merged)
        for segment in merged:
            segment.group.check()
            for rows in segment.rows(segment.live_masks, view.stored_schema, budget.chunk_bytes):
                spool.add(rows)
                budget.progress(Progress("reading", spool.size, total))
        for rows in intake.spool.chunks() if intake else ():
            spool.add(rows)
        tiny = any(segment.tiny for segment in merged) or (intake is not None and intake.tiny)
        drafts = [draft_segment(state.segment_name, spool, view.schema.dtype, tiny)] if spool.size else []
        if not kept:
            return store.rewrite(view.snapshot, state, drafts)
        keep = [group.name for segment in view.segments[:kept] for group in segment.groups]
        return store.commit(view.snapshot, state, keep, drafts)
