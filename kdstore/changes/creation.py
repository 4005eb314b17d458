"""Builds a new index."""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kdstore import io
from kdstore.changes.intake import Intake
from kdstore.changes.origins import Origins
from kdstore.space import space_of
from kdstore.space.meaning import with_meaning
from kdstore.space.spread import Spread
from kdstore.store.groups import Snapshot
from kdstore.store.manifest import Schema, State
from kdstore.store.stores import Store
from kdstore.tree.build.budget import Budget
from kdstore.tree.build.pipeline import draft_segment
from kdstore.tree.build.spool import Spool
from kdstore.tree.rows import Rows, cut

if TYPE_CHECKING:
    import pyarrow as pa


class Recipe(NamedTuple):
    """What a build makes of its input, beyond what the schema says."""

    types: Any = None
    skip_invalid: bool = False
    standard_scale: bool = False


def create(
    store: Store, source: io.Source, schema: Schema, recipe: Recipe, budget: Budget, overwrite: bool, timeout: float
) -> Snapshot:
    intake = Intake(space_of(schema), next_id=0, live=0)
    with Spool(budget) as spool:
        # The columns' types are settled only once every row has been seen, so they are spooled as they came.
        stored = _read(source, intake, spool, schema.source_column, recipe)
        columns = {field.name: io.type_name(field.type) for field in stored or ()}
        scale = _standard_scale(spool, schema.dim) if recipe.standard_scale else schema.scale
        schema = with_meaning(
            schema._replace(columns=columns, dropped=list(source.dropped), scale=scale), source.meaning
        )
        drafts = []
        if spool.size:
            typed = functools.partial(_typed, stored)
            drafts.append(draft_segment("segment_0", spool, schema.dtype, intake.tiny, range(len(columns)), typed))
        return store.create(
            State.first(intake.next_id, schema), drafts, overwrite, timeout, source.meaning.access, may_reuse=True
        )


def _read(
    source: io.Source, intake: Intake, spool: Spool, source_column: str | None, recipe: Recipe
) -> "pa.Schema | None":
    """Spool every row, and return the types that suit their columns, if they have any."""
    origins = None if source_column is None else Origins(source_column, view=None)
    survey = None if recipe.types is None else io.Survey(recipe.types)  # only if need be, since it brings in pyarrow
    for rows, chunk in intake.rows(source, spool.budget, recipe.skip_invalid):
        rows = origins.named(rows, chunk) if origins else rows
        if survey is None and rows.columns is not None:
            survey = io.Survey()
            if spool.size:
                survey.see(None)  # the earlier rows had no columns
        if survey is not None:
            survey.see(rows.columns, chunk.name_row if rows.size else None)
        spool.add(rows)
    return survey and survey.schema()


def _standard_scale(spool: Spool, dim: int) -> list[float]:
    pieces = (piece for rows in spool.chunks() for piece in cut(rows, spool.budget.chunk_bytes))
    spreads = (Spread.of(piece.points) for piece in pieces)
    return functools.reduce(Spread.joined, spreads, Spread.of(np.empty((0, dim)))).standard_scale()


def _typed(stored: "pa.Schema | None", rows: Rows) -> Rows:
    if not stored:
        return rows
    return rows._replace(columns=io.conform(rows.columns, stored, lambda row: f"row {rows.ids[row]}"))
