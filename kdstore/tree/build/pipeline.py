"""The one pipeline behind build, append, merge and rebalance: spooled rows in, one segment out.

1. Splits chosen from the spool's sample send each row to a bucket. That fixes the size of every array.
2. If the rows spilled, each chunk is sorted by bucket and spilled again, so that a *load*, as many
   buckets as fit in memory, can be collected from them. Otherwise all rows are one load.
3. Each bucket becomes a subtree, and is handed to the store in order.
4. Last come the top levels, and the slots in id order.
"""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from kdstore.errors import InputError
from kdstore.store.groups import Draft
from kdstore.system.threads import in_order
from kdstore.tree.build.buckets import Load, TreeBuilder
from kdstore.tree.build.budget import Progress
from kdstore.tree.build.spill import SortedRuns
from kdstore.tree.build.splits import choose_splits, group_by_bucket
from kdstore.tree.build.spool import ROW_OVERHEAD, Spool
from kdstore.tree.grouping import Grouping, group_by_key
from kdstore.tree.rows import Rows, join

MAX_POINTS = 4_000_000_000  # slots are numbered in 32 bits


def check_capacity(points: int) -> None:
    if points > MAX_POINTS:
        raise InputError(f"an index holds at most {MAX_POINTS:,} points; shard more with kdstore.dask")


def draft_segment(
    name: str, spool: Spool, dtype: str, tiny: bool, prepare: Callable[[Rows], Rows] = lambda rows: rows
) -> Draft:
    """Return the spool's rows as a segment. `prepare` gives each chunk's columns their final types."""
    plan = _Plan(spool, prepare)
    builder = TreeBuilder(plan.sizes, plan.dim, dtype, plan.ids)
    shapes = builder.shapes() | (plan.columns.shapes(builder.slots) if plan.columns else {})
    facts = {"kind": "segment", "id_start": plan.ids.start, "id_stop": plan.ids.stop, "tiny": tiny}
    return Draft(name, facts, shapes, spool.cleanup.enter_context(contextlib.closing(_pieces(spool, plan, builder))))


def _sorted_runs(spool: Spool) -> SortedRuns:
    runs = SortedRuns(spool.budget.folder)
    spool.cleanup.callback(runs.shelf.close)
    return runs


class _Plan:
    """Routes every row, and learns the sizes that the store needs before it can take the first byte."""

    def __init__(self, spool: Spool, prepare: Callable[[Rows], Rows]) -> None:
        self._budget, splits = spool.budget, choose_splits(spool)
        self.sizes, self._bytes = np.zeros(1 << splits.levels, np.int64), np.zeros(1 << splits.levels)
        self.ids = range(0)
        self.columns: Any = None
        if spool.spilled:
            self._runs, done = _sorted_runs(spool), 0

            def sort(bundle: list[Rows]) -> tuple[Rows, Grouping]:
                rows = join([prepare(chunk) for chunk in bundle])
                grouping = group_by_bucket(splits, rows, workers=1)
                return rows.take(grouping.order), grouping._replace(order=np.arange(rows.size, dtype=np.uint32))

            for rows, grouping in spool.drain(sort):
                self._count(rows, grouping)
                self._runs.add(grouping.starts, rows)
                done += rows.size
                self._budget.progress(Progress("sorting", done, spool.size))
            spool.release()
            self.loads = self._spilled_loads()
        else:
            rows = join([prepare(chunk) for chunk in spool.chunks()])
            spool.release()
            load = Load(0, rows, group_by_bucket(splits, rows, self._budget.workers))
            self._count(rows, load.grouping)
            self.loads = iter([load])

    def _count(self, rows: Rows, grouping: Grouping) -> None:
        self.dim, sizes = rows.points.shape[1], np.diff(grouping.starts)
        self.sizes += sizes
        ids = rows.ids if isinstance(rows.ids, range) else range(rows.ids.min(), rows.ids.max() + 1)
        self.ids = range(min(self.ids.start, ids.start), max(self.ids.stop, ids.stop)) if self.ids else ids
        fixed_bytes = rows.nbytes
        if rows.columns is not None:
            from kdstore.store.columns import ColumnWriter, text_lengths

            self.columns = self.columns or ColumnWriter(rows.columns.schema)
            for number, column in enumerate(rows.columns.columns):
                self.columns.has_missing[number] |= column.null_count > 0
            for number, lengths in text_lengths(rows.columns):
                before = np.concatenate([[0], np.cumsum(lengths[grouping.order])])
                self._bytes += np.diff(before[grouping.starts])
                self.columns.text_bytes[number] += int(before[-1])
                fixed_bytes -= before[-1]
        self._bytes += sizes * (fixed_bytes / rows.size + 2 * ROW_OVERHEAD)

    def _spilled_loads(self) -> Iterator[Load]:
        ends, start = np.cumsum(self._bytes), 0
        # However small the budget, loads are few enough that collecting them stays cheap.
        room = max(min(self._budget.memory / 3, 256 << 20), min(ends[-1] / 64, 32 << 20))
        while start < len(ends):
            stop = max(int(ends.searchsorted(ends[start] - self._bytes[start] + room)), start + 1)
            yield self._collect(start, stop)
            start = stop
        self._runs.shelf.close()

    def _collect(self, start: int, stop: int) -> Load:
        sizes, rows = self._runs.collect(start, stop)
        keys = np.repeat(np.tile(np.arange(stop - start, dtype=np.uint32), len(sizes)), sizes.reshape(-1))
        return Load(start, rows, group_by_key(keys, stop - start, self._budget.workers))


def _pieces(spool: Spool, plan: _Plan, builder: TreeBuilder) -> Generator[tuple[str, np.ndarray], None, None]:
    budget, done = spool.budget, 0
    id_order = _IdOrder(spool, plan.ids)
    if plan.columns:
        yield from plan.columns.first_pieces()
    for load in plan.loads:
        row_slots = np.empty(load.rows.size, np.uint32)
        build = functools.partial(builder.build, load, row_slots=row_slots)
        sizes = np.diff(load.grouping.starts).tolist()
        for number, subtree in enumerate(in_order(build, range(len(sizes)), budget.workers)):
            yield from subtree.arrays.items()
            if plan.columns:
                yield from plan.columns.pieces(subtree.columns)
            done += sizes[number]
            budget.progress(Progress("building", done, spool.size))
        id_order.add(Rows(row_slots, load.rows.ids, None))
        del load, build  # before the next load is collected
    yield from builder.top_pieces()
    for slots in id_order.slots():
        yield "by_id", slots


class _IdOrder:
    """Puts slots in the order of their ids. If the rows spilled, it does so a window of ids at a time.

    The slots travel as the `points` of `Rows`, since they are sorted and spilled in just the same way.
    """

    def __init__(self, spool: Spool, ids: range) -> None:
        self._ids, self._workers = ids, spool.budget.workers
        affordable = min(int(spool.budget.memory) // 128, 1 << 22)
        # However small the budget or sparse the ids, windows are few enough that collecting them stays cheap.
        self._window = max(affordable, 4096, min(len(ids) >> 6, 1 << 20), len(ids) >> 14)
        self._runs = _sorted_runs(spool) if spool.spilled else None

    def add(self, rows: Rows) -> None:
        if self._runs is None:
            self._all = rows
            return
        windows = ((rows.id_array() - self._ids.start) // self._window).astype(np.uint32)
        grouping = group_by_key(windows, len(self._ids) // self._window + 1, self._workers)
        self._runs.add(grouping.starts, rows.take(grouping.order))

    def slots(self) -> Iterator[np.ndarray]:
        if self._runs is None:
            yield _by_id(self._all)
            return
        runs = self._runs

        def collect(window: int) -> np.ndarray:
            return _by_id(runs.collect(window, window + 1)[1])

        yield from in_order(collect, range(len(self._ids) // self._window + 1), min(self._workers, 2))


def _by_id(rows: Rows) -> np.ndarray:
    slots, ids = rows.points, rows.ids
    if isinstance(ids, range) or not len(ids):
        return slots
    first, span = ids.min(), np.ptp(ids) + 1
    if span > 2 * len(ids):
        return slots[ids.argsort()]
    absent = np.iinfo(np.uint32).max
    table = np.full(span, absent, np.uint32)
    for start in range(0, len(ids), 1 << 20):
        table[ids[start : start + (1 << 20)] - first] = slots[start : start + (1 << 20)]
    return table if span == len(ids) else table[table != absent]
