"""Builds a new index."""

import uuid
from typing import Any

from kdstore import io
from kdstore.changes.intake import Intake
from kdstore.io import Chunk, Source
from kdstore.space import space_of
from kdstore.store.groups import Snapshot
from kdstore.store.manifest import Schema, State
from kdstore.store.stores import Store
from kdstore.tree.build.budget import Budget
from kdstore.tree.build.pipeline import draft_segment
from kdstore.tree.build.spool import Spool
from kdstore.tree.rows import Rows


def create(
    store: Store, source: Source, schema: Schema, types: Any, budget: Budget, overwrite: bool, timeout: float
) -> Snapshot:
    """Build an index. Column types are settled only once every row has been seen."""
    survey = io.Survey(types) if types is not None else None

    def watch(rows: Rows, chunk: Chunk) -> Rows:
        nonlocal survey
        if survey is None and rows.columns is not None:
            survey = io.Survey()
            if intake.spool.size:
                survey.see(None)
        if survey is not None:
            survey.see(rows.columns, chunk.name_row if rows.size else None)
        return rows

    def settle(rows: Rows) -> Rows:
        if not stored:
            return rows
        return rows._replace(columns=io.conform(rows.columns, stored, lambda row: f"row {rows.ids[row]}"))

    with Spool(budget) as spool:
        intake = Intake(space_of(schema), spool, next_id=0, live=0)
        intake.read(source, watch, budget.progress)
        stored = survey.schema() if survey else []
        columns = {field.name: io.type_name(field.type) for field in stored}
        schema = schema._replace(columns=columns, dropped=list(source.dropped))
        state = State(uuid.uuid4().hex, 0, uuid.uuid4().hex, intake.next_id, schema)
        drafts = [draft_segment(state.segment_name, spool, schema.dtype, intake.tiny, settle)] if spool.size else []
        return store.create(state, drafts, overwrite, timeout)
