"""The one pipeline behind build, append, merge and rebalance: spooled rows in, one segment out.

`draft_segment` does the first two steps, which fix the size of every array, so that the store can make room:

1. Splits chosen from the spool's sample send each row to a bucket, and each column sees its values.
2. If the rows spilled, each chunk is sorted by bucket and spilled again, so that a *load*, as many
   buckets as fit in memory, can be collected from them. Otherwise all rows are one load.

The draft's `fill` does the rest, straight into that room:

3. Each bucket becomes a subtree, and is written in order.
4. Last come the top levels, and the slots in id order.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from kdstore.common.pieces import cuts
from kdstore.errors import InputError
from kdstore.store.drafts import Draft, Put
from kdstore.system.threads import in_order
from kdstore.tree.build.buckets import Load, TreeBuilder
from kdstore.tree.build.budget import Progress
from kdstore.tree.build.id_order import IdOrder
from kdstore.tree.build.spill import SortedRuns
from kdstore.tree.build.splits import choose_splits, group_by_bucket
from kdstore.tree.build.spool import ROW_OVERHEAD, Spool
from kdstore.tree.grouping import Grouping, group_by_key
from kdstore.tree.rows import Rows, join

if TYPE_CHECKING:
    from kdstore.store.columns.writer import ColumnWriter

MAX_POINTS = 4_000_000_000  # slots are numbered in 32 bits
LOAD_SHARE, LARGEST_LOAD = 1 / 3, 256 << 20  # a share of the budget, since joining a load copies it
# Each load reads from every sorted chunk. So however small the budget, loads grow, up to a size, to be this few.
FEW_LOADS, GROWN_LOAD = 64, 32 << 20


def check_capacity(points: int) -> None:
    if points > MAX_POINTS:
        raise InputError(f"an index holds at most {MAX_POINTS:,} points; shard more with kdstore.dask")


def draft_segment(
    name: str,
    spool: Spool,
    dtype: str,
    tiny: bool,
    numbers: Sequence[int] = (),
    prepare: Callable[[Rows], Rows] = lambda rows: rows,
) -> Draft:
    """Return the spool's rows as a segment. Its columns have `numbers`, and `prepare` gives them their types."""
    routed = _RoutedRows(spool, numbers, prepare)
    builder = TreeBuilder(routed.sizes, routed.dim, dtype, routed.ids)
    shapes = builder.shapes()
    facts = {"kind": "segment", "id_start": routed.ids.start, "id_stop": routed.ids.stop, "tiny": tiny}
    if routed.columns:
        from kdstore.store.columns.writer import column_facts

        facts |= column_facts(routed.columns)
    for column in routed.columns:
        shapes |= column.shapes(builder.slots)
    return Draft(name, facts, shapes, functools.partial(_fill, spool, routed, builder))


class _RoutedRows:
    """A spool's rows, each with its bucket."""

    def __init__(self, spool: Spool, numbers: Sequence[int], prepare: Callable[[Rows], Rows]) -> None:
        self._budget, self._total, self._numbers, splits = spool.budget, spool.size, numbers, choose_splits(spool)
        self.sizes, self._bytes = np.zeros(1 << splits.levels, np.int64), np.zeros(1 << splits.levels, np.int64)
        self.ids = range(0)
        self.columns: list[ColumnWriter] = []
        self._held: list[Load] = []
        self._runs = SortedRuns(spool.new_shelf())
        if spool.spilled:

            def sort(bundle: list[Rows]) -> tuple[Rows, Grouping]:
                rows = join([prepare(chunk) for chunk in bundle])
                grouping = group_by_bucket(splits, rows, workers=1)
                return rows.take(grouping.order), grouping

            for rows, grouping in spool.drain(sort):
                self._count(rows, grouping)
                self._weigh(rows, grouping.starts)
                self._runs.add(grouping.starts, rows)
                self._budget.progress(Progress("sorting", int(self.sizes.sum()), spool.size))
            spool.release()
        else:
            rows = join([prepare(chunk) for chunk in spool.chunks()])
            spool.release()
            self._held.append(Load(0, rows, group_by_bucket(splits, rows, self._budget.workers)))
            self._count(rows, self._held[0].grouping)

    def _count(self, rows: Rows, grouping: Grouping) -> None:
        self.dim = rows.points.shape[1]
        self.sizes += np.diff(grouping.starts)
        ids = rows.ids if isinstance(rows.ids, range) else range(rows.ids.min(), rows.ids.max() + 1)
        self.ids = range(min(self.ids.start, ids.start), max(self.ids.stop, ids.stop)) if self.ids else ids
        if rows.columns is None:
            return
        from kdstore.common.arrow import whole
        from kdstore.store.columns.writer import ColumnWriter

        if not self.columns:
            kinds = zip(self._numbers, rows.columns.schema.types, strict=True)
            self.columns = [ColumnWriter(number, kind, self._total) for number, kind in kinds]
        for column, values in zip(self.columns, rows.columns.columns, strict=True):
            column.see(whole(values))

    def _weigh(self, rows: Rows, starts: np.ndarray) -> None:
        """Add to each bucket the bytes of its rows, which are sorted by bucket."""
        self._bytes += np.diff(starts) * (8 * self.dim + 2 * ROW_OVERHEAD)
        if rows.columns is not None:
            from kdstore.common.arrow import bytes_between

            self._bytes += bytes_between(rows.columns, starts)

    def loads(self) -> Iterator[Load]:
        if self._held:
            yield self._held.pop()
            return
        room = max(min(self._budget.memory * LOAD_SHARE, LARGEST_LOAD), min(self._bytes.sum() / FEW_LOADS, GROWN_LOAD))
        for buckets in cuts(self._bytes, room):
            yield self._collect(buckets.start, buckets.stop)
        self._runs.shelf.close()

    def _collect(self, start: int, stop: int) -> Load:
        sizes, rows = self._runs.collect(start, stop)
        keys = np.repeat(np.tile(np.arange(stop - start, dtype=np.uint32), len(sizes)), sizes.reshape(-1))
        return Load(start, rows, group_by_key(keys, stop - start, self._budget.workers))


def _fill(spool: Spool, routed: _RoutedRows, builder: TreeBuilder, put: Put) -> None:
    budget, id_order, done = spool.budget, IdOrder(spool, routed.ids), 0
    for column in routed.columns:
        column.begin(put)
    for load in routed.loads():
        row_slots, sizes = np.empty(load.rows.size, np.uint32), np.diff(load.grouping.starts).tolist()
        build = functools.partial(builder.build, load, row_slots=row_slots)
        with contextlib.closing(in_order(build, range(len(sizes)), budget.workers)) as subtrees:
            for size, subtree in zip(sizes, subtrees, strict=True):
                for name, piece in subtree.arrays.items():
                    put(name, piece)
                for column, values in zip(routed.columns, subtree.columns, strict=True):
                    column.write(values, put)
                done += size
                budget.progress(Progress("building", done, spool.size))
        id_order.add(Rows(row_slots, load.rows.ids, None))
        del load, build  # before the next load is collected
    for column in routed.columns:
        column.finish(put)
    for name, piece in builder.top_pieces():
        put(name, piece)
    for slots in id_order.slots():
        put("by_id", slots)
