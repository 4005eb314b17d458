"""Merges segments. A rebalance is a merge of them all."""

from collections.abc import Iterable

from kdstore.store.groups import Snapshot
from kdstore.store.manifest import State
from kdstore.store.stores import Store
from kdstore.tree.build.budget import Budget, Progress
from kdstore.tree.build.pipeline import draft_segment
from kdstore.tree.build.spool import Spool
from kdstore.tree.rows import Rows
from kdstore.view import View


def merge(
    store: Store,
    view: View,
    kept: int,
    budget: Budget,
    state: State | None = None,
    new_rows: Iterable[Rows] = (),
    tiny: bool = False,
) -> Snapshot:
    """Make one segment of all but the first `kept`, as their deletes and updates left them.

    If none is kept, that is in a new file. `new_rows`, which may be `tiny`, can join them, given the resulting `state`.
    """
    state, merged = state or view.state.next_commit(), view.segments[kept:]
    view.check(merged)  # or damage would get checksums of its own
    with Spool(budget) as spool:
        total = sum(segment.live for segment in merged)
        for segment in merged:
            for rows in segment.rows(segment.live_masks, view.keys, budget.chunk_bytes):
                spool.add(rows)
                budget.progress(Progress("reading", spool.size, total))
        for rows in new_rows:
            spool.add(rows)
        drafts = []
        if spool.size:
            tiny = tiny or any(segment.tiny for segment in merged)
            numbers = list(view.numbers.values())
            drafts.append(draft_segment(f"segment_{state.commit}", spool, view.schema.dtype, tiny, numbers))
        if not kept:
            return store.rewrite(view.snapshot, state, drafts)
        keep = [group.name for segment in view.segments[:kept] for group in segment.groups]
        return store.commit(view.snapshot, state, keep, drafts)
