"""Changes to columns: new values for some rows, and dropping columns."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from kdstore import io
from kdstore.changes.new_values import NewValues, changed_column, written_column
from kdstore.changes.patching import Rewrite, SegmentUpdate
from kdstore.changes.steps import Step
from kdstore.common.messages import listing
from kdstore.common.names import find
from kdstore.errors import InputError
from kdstore.io.las_facts import without_extras
from kdstore.io.model import MAX_COLUMNS
from kdstore.space.meaning import with_meaning
from kdstore.store.manifest import Schema
from kdstore.system.threads import in_order
from kdstore.tree.build.budget import Budget, Progress
from kdstore.tree.build.spill import Shelf, SortedRuns
from kdstore.tree.columns import ColumnKey
from kdstore.tree.rows import Rows
from kdstore.view import Held, View

SORTED_SHARE = 1 / 4  # of the budget, for sorted pieces that wait in memory


def drop_columns(view: View, names: Iterable[Any]) -> Step:
    dropped = list(dict.fromkeys(changed_column(view, name) for name in names))
    removed = [group for own in view.segments for name in dropped for group in own.updates(view.numbers[name])]
    schema = view.schema.without_columns(dropped)
    if schema.header and "las" in schema.header:
        schema = schema._replace(header={**schema.header, "las": without_extras(schema.header["las"], dropped)})
    return Step(schema, removed)


def update(view: View, new: NewValues, types: Any, budget: Budget, shelf: Shelf, stamp: str) -> Step:
    """`shelf` keeps the new groups' contents until they are written."""
    columns, done = _Columns(view, types), 0
    with contextlib.closing(Shelf(budget.folder, budget.memory * SORTED_SHARE)) as sorting:
        segments = {segment: SegmentUpdate(segment, SortedRuns(sorting)) for segment in view.segments}

        def sort(piece: tuple[list[Held], pa.Table]) -> list[tuple[SegmentUpdate, np.ndarray, Rows]]:
            return [(segments[part.segment], *segments[part.segment].sort(part, piece[1])) for part in piece[0]]

        for runs in in_order(sort, ((held, columns.see(table)) for held, table in new.pieces), budget.workers):
            for segment, starts, rows in runs:
                segment.add(starts, rows)
                done += rows.size
            budget.progress(Progress("sorting", done, new.rows))

        schema, stored = columns.settle(new.units)
        keys, step = [ColumnKey(schema.numbers[field.name], field.type) for field in stored], Step(schema)
        for segment in segments.values():
            if segment.rows:
                rewrites = [Rewrite(segment.segment, key, segment.rows, new.is_uniform) for key in keys]
                count = segment.write(rewrites, stored, shelf, budget)
                removed = [group for rewrite in rewrites for group in rewrite.replaced]
                drafts = [rewrite.draft(stamp) for rewrite in rewrites]
                step = Step(schema, [*step.removed, *removed], [*step.drafts, *drafts], step.rows + count)
                budget.progress(Progress("updating", step.rows, done))
        return step


class _Columns:
    """Matches the names in an update to the index's columns, and finds types for those that are new."""

    def __init__(self, view: View, types: Any) -> None:
        self._view, self._survey, self._types = view, io.Survey(types), types
        self._names: list[str] = []

    def see(self, table: pa.Table) -> pa.Table:
        """Return a piece under the index's names."""
        if not self._names:
            self._names = [written_column(self._view, name) for name in table.column_names]
            self._check()
        table = table.rename_columns(self._names)
        self._survey.see(table.select([name for name in self._names if name not in self._view.columns]))
        return table

    def _check(self) -> None:
        names, columns = self._names, self._view.columns
        if not names or len(set(names)) < len(names):
            raise InputError(f"an update must set one or more different columns, but sets {listing(names)}")
        if len({*names, *columns}) > MAX_COLUMNS:
            raise InputError(f"an index holds at most {MAX_COLUMNS:,} columns; drop some first")
        if fixed := [name for name in self._types or () if find(str(name), columns)]:
            raise InputError(f"types is for new columns, and the index has {listing(fixed)} already; drop it first")

    def settle(self, units: Mapping[str, str]) -> tuple[Schema, pa.Schema]:
        """Return the index's new schema, and the types of the update's columns."""
        view, added = self._view, self._survey.schema()
        schema = view.schema.with_columns({field.name: io.type_name(field.type) for field in added})
        fields = [added.field(name) if name in added.names else (name, view.type_of(name)) for name in self._names]
        declared = io.Meaning(column_units={written_column(view, name): unit for name, unit in units.items()})
        return with_meaning(schema if added else view.schema, declared), pa.schema(fields)
