"""Finds ids among the leaves of a remote segment that have been fetched.

The hits of a search are there already, whereas their entries in `by_id` lie all over that array, a page for each.
"""

import threading

import numpy as np

from kdstore.kernels.arguments import PAGE
from kdstore.store.groups import Group

PAGE_IDS = PAGE // 4
MOST_PAGES = 1 << 15  # past this, the table would take over 256 MB


class FetchedIds:
    def __init__(self, group: Group) -> None:
        self._gate, self._ids = group.gate, group.arrays["ids"].reshape(-1)
        self._flags = self._gate.trusted[self._gate.pages["ids"].start : self._gate.pages["ids"].stop]
        self._listed = np.zeros_like(self._flags)  # 1 for each page that is in the table
        self._table = np.empty(0, np.uint64)  # ascending: an id in the high half, and its slot in the low
        self._lock = threading.Lock()

    def _catch_up(self) -> None:
        if not len(pages := np.flatnonzero(self._flags > self._listed)):
            return
        slots = (pages[:, None] * PAGE_IDS + np.arange(PAGE_IDS)).reshape(-1)
        slots = slots[(slots < len(self._ids)) & ~np.isin(slots, self._gate.read("unused"))]
        entries = np.sort(self._ids[slots].astype(np.uint64) << 32 | slots.astype(np.uint64))
        is_full = len(self._table) + len(entries) > MOST_PAGES * PAGE_IDS
        self._table = entries if is_full else np.sort(np.concatenate([self._table, entries]), kind="stable")
        self._listed[pages] = 1

    def find(self, offsets: np.ndarray) -> np.ndarray:
        """Return the slot of each id, given less the segment's first and within its range, or -1 if it isn't known."""
        slots = np.full(len(offsets), -1)
        # With all of `ids` fetched, `by_id` costs no more than that did.
        if self._ids.itemsize > 4 or not len(offsets) or self._gate.is_trusted("ids"):
            return slots
        with self._lock:
            self._catch_up()
        if len(table := self._table):
            order = offsets.argsort()
            wanted = offsets[order].astype(np.uint64)
            entries = table.take(table.searchsorted(wanted << 32), mode="clip")
            slots[order] = np.where(entries >> 32 == wanted, entries.astype(np.uint32).astype(np.int64), -1)
        return slots
