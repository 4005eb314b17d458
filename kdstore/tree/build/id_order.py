"""Makes a segment's `by_id`: its slots, in the order of their ids."""

from collections.abc import Iterator

import numpy as np

from kdstore.system.threads import in_order
from kdstore.tree.build.spill import SortedRuns
from kdstore.tree.build.spool import Spool
from kdstore.tree.grouping import group_by_key
from kdstore.tree.rows import Rows

BYTES_PER_ID = 128  # that a window takes as it is collected, with another under way
SMALLEST_WINDOW, LARGEST_WINDOW = 4096, 1 << 22  # ids. Past the largest, scattering them leaves the cache
# Each window reads from every load. Whatever the budget, windows grow up to a size to be few, and then to be bounded.
FEW_WINDOWS, GROWN_WINDOW, MOST_WINDOWS = 64, 1 << 20, 1 << 14
SCATTERED = 1 << 20  # ids at a time, which bounds the temporary arrays


class IdOrder:
    """Puts slots in the order of their ids. If the rows spilled, it does so a window of ids at a time.

    The slots travel as the `points` of `Rows`, since they are sorted and spilled in just the same way.
    """

    def __init__(self, spool: Spool, ids: range) -> None:
        self._ids, self._workers = ids, spool.budget.workers
        affordable = min(int(spool.budget.memory) // BYTES_PER_ID, LARGEST_WINDOW)
        self._window = max(
            affordable, SMALLEST_WINDOW, min(len(ids) // FEW_WINDOWS, GROWN_WINDOW), len(ids) // MOST_WINDOWS
        )
        self._runs = SortedRuns(spool.new_shelf()) if spool.spilled else None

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
    for start in range(0, len(ids), SCATTERED):
        table[ids[start : start + SCATTERED] - first] = slots[start : start + SCATTERED]
    return table if span == len(ids) else table[table != absent]
