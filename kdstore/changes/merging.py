"""Merges segments. A rebalance is a merge of them all."""

import contextlib
from collections.abc import Iterable, Iterator

from kdstore.store.drafts import Draft
from kdstore.store.groups import Snapshot
from kdstore.store.manifest import State
from kdstore.store.stores import Store
from kdstore.tree.build.budget import Budget, Progress
from kdstore.tree.build.pipeline import draft_segment
from kdstore.tree.build.spool import Spool
from kdstore.tree.rows import Rows
from kdstore.tree.segment import Segment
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
    state = state or view.state.next_commit()
    with _as_one(view, view.segments[kept:], state, budget, new_rows, tiny) as drafts:
        if not kept:
            return store.rewrite(view.snapshot, state, drafts)
        keep = [group.name for segment in view.segments[:kept] for group in segment.groups]
        return store.commit(view.snapshot, state, keep, drafts)


def clean_copy(view: View, budget: Budget) -> contextlib.AbstractContextManager[list[Draft]]:
    """Give the groups for a copy of the index, with no trace of a deleted row or of a value that was replaced."""
    if any(len(segment.groups) > 1 for segment in view.segments):
        return _as_one(view, view.segments, view.state, budget)
    return contextlib.nullcontext([group.copy(without=dead) for group, dead in view.live_parts(view.segments)])


@contextlib.contextmanager
def _as_one(
    view: View, segments: list[Segment], state: State, budget: Budget, new_rows: Iterable[Rows] = (), tiny: bool = False
) -> Iterator[list[Draft]]:
    """Yield the live rows of some segments, and any new ones, as one segment, or as none if there are no rows."""
    view.check(segments)  # or damage would get checksums of its own
    with Spool(budget) as spool:
        total = sum(segment.live for segment in segments)
        for segment in segments:
            for rows in segment.rows(segment.live_masks, view.keys, budget.chunk_bytes):
                spool.add(rows)
                budget.progress(Progress("reading", spool.size, total))
        for rows in new_rows:
            spool.add(rows)
        tiny, numbers = tiny or any(segment.tiny for segment in segments), list(view.numbers.values())
        yield [draft_segment(f"segment_{state.commit}", spool, view.schema.dtype, tiny, numbers)] if spool.size else []
