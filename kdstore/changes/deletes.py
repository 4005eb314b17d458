"""Deletes: a run of slots beside each segment that loses some."""

from collections.abc import Iterator

import numpy as np

from kdstore.changes import policy
from kdstore.changes.steps import Step
from kdstore.filter.selection import Selection
from kdstore.store.drafts import Draft
from kdstore.store.groups import Group
from kdstore.store.manifest import Shape
from kdstore.tree.build.budget import Budget
from kdstore.tree.masks import listed_slots, union
from kdstore.tree.segment import Segment
from kdstore.view import View

Doomed = Iterator[tuple[Segment, np.ndarray]]  # live slots, distinct and ascending


def by_ids(view: View, ids: np.ndarray, budget: Budget) -> Doomed:
    for segment, _, slots in view.locate(ids, budget.workers):
        yield segment, union([slots[~segment.is_deleted(slots)].astype(np.uint32)])


def by_filter(view: View, selection: Selection, budget: Budget) -> Doomed:
    for segment, masks in zip(view.segments, selection.masks(), strict=True):
        slabs = segment.slabs(budget.chunk_bytes)
        yield segment, np.concatenate([segment.open_slots(masks, slab).astype(np.uint32) for slab in slabs])


def delete(view: View, doomed: Doomed, stamp: str) -> Step:
    removed: list[Group] = []
    drafts, count = [], 0
    for segment, slots in doomed:
        count += len(slots)
        if len(slots) == segment.live:
            removed += segment.groups
        elif len(slots):
            joining = segment.deletes[policy.runs_to_keep(segment, len(slots)) :]
            removed += joining
            drafts.append(_draft_run(segment, slots, joining, stamp))
    return Step(view.schema, removed, drafts, count)


def _draft_run(segment: Segment, slots: np.ndarray, joining: list[Group], stamp: str) -> Draft:
    for run in joining:
        run.check()
    slots = union([slots, *map(listed_slots, joining)]) if joining else slots
    name, facts = f"{segment.group.name}_deleted_{stamp}", {"kind": "deleted", "segment": segment.group.name}
    return Draft(name, facts, {"slots": Shape("<u4", slots.shape)}, lambda put: put("slots", slots))
