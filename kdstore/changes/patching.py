"""Turns one segment's new values into groups.

Values arrive in the order of ids, but are stored in the order of slots. So each piece is sorted by slot and shelved,
and then the segment is gone through a *window* of slots at a time. Nothing is written in place: each column gets a new
group beside its segment, which is a *patch* that lists its slots or, if they are many, has a value for every slot.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kdstore import io
from kdstore.changes import policy
from kdstore.changes.new_values import ROW_BYTES, piece_bytes
from kdstore.common.arrow import bytes_between, from_numpy, whole
from kdstore.common.pieces import cuts
from kdstore.errors import InputError
from kdstore.kernels.arguments import LEAF_BITS
from kdstore.store.columns import arrays_of
from kdstore.store.columns.writer import ColumnWriter, column_facts
from kdstore.store.drafts import Draft, Put
from kdstore.store.manifest import Shape
from kdstore.system.threads import in_order
from kdstore.tree.build.budget import Budget
from kdstore.tree.build.spill import Shelf, SortedRuns, Ticket
from kdstore.tree.columns import ColumnKey, between
from kdstore.tree.grouping import group_by_key
from kdstore.tree.masks import leaves_of, listed_slots, union, unpack_masks
from kdstore.tree.rows import Rows
from kdstore.tree.segment import SHORT_TEXT, Segment
from kdstore.view import Held

STRETCH_BITS = 10  # a segment is sorted into this many bits' worth of stretches, of which windows are made


class Merged(NamedTuple):
    """One window of a column's next group."""

    slots: np.ndarray | None  # if the group is a patch
    values: pa.Array
    absent: int  # values that stand for no live row
    new: int  # values that the update gave


class Rewrite:
    """The next group for one column of one segment, which is to get new values in about `rows` rows."""

    def __init__(self, segment: Segment, key: ColumnKey, rows: int, allows_repeats: bool) -> None:
        self._segment, self.key, self._allows_repeats = segment, key, allows_repeats
        base, *patches = segment.layers(key.number)
        kept = policy.patches_to_keep(segment, patches, rows)
        self.is_whole = kept is None
        self.replaced = segment.updates(key.number) if kept is None else patches[kept:]
        for group in self.replaced:
            group.check()  # or damage would get checksums of its own
        if self.is_whole and base is segment.group:
            for name in arrays_of(base, key.number):
                base.gate.check(name)
        listed = rows + sum(len(patch.arrays.get("slots", ())) for patch in self.replaced)
        self._writer = ColumnWriter(key.number, key.type, segment.stored if self.is_whole else listed)
        self._windows: list[tuple[Ticket, Ticket]] = []
        self._rows = 0

    def merged(self, window: slice, slots: np.ndarray, values: pa.Array) -> Merged:
        """Put new values, in any order of `slots`, among the old ones that the group takes over in a window."""
        segment, listed = self._segment, None
        if self.is_whole:
            positions, is_live = slots - window.start, unpack_masks(segment.live_masks[leaves_of(window)])
        else:
            earlier = [own[between(own, window)] for own in map(listed_slots, self.replaced)]
            listed = union([slots.astype(np.uint32), *earlier])
            positions, is_live = listed.searchsorted(slots.astype(np.uint32)), np.ones(len(listed), bool)
        sources = np.full(len(is_live), -1)
        sources[positions] = np.arange(len(slots))
        is_new = sources >= 0
        count = int(np.count_nonzero(is_new))
        if count < len(slots) and not self._allows_repeats:
            [repeated] = segment.ids_at(slots[sources[positions] != np.arange(len(slots))][:1])
            raise InputError(f"id {repeated} comes more than once, so its new values would be a guess; give it once")
        if len(old := np.flatnonzero(is_live & ~is_new)):
            old_values = segment.column(self.key).read(
                old + window.start if listed is None else listed[old].astype(int)
            )
            sources[old], values = np.arange(len(old)) + len(slots), pa.concat_arrays([values, old_values])
        absent = len(sources) - count - len(old)
        return Merged(listed, values.take(from_numpy(sources, ~is_live if absent else None)), absent, count)

    def add(self, merged: Merged, shelf: Shelf) -> None:
        self._writer.see(merged.values, merged.absent)
        self._windows.append((shelf.put(merged.slots), shelf.put(pa.Table.from_arrays([merged.values], names=[""]))))
        self._rows += len(merged.values)

    def draft(self, stamp: str) -> Draft:
        segment, number = self._segment, self.key.number
        order = max((group.facts["order"] for group in segment.updates(number)), default=0) + 1
        facts = {"kind": "values", "segment": segment.group.name, "column": number, "order": order}
        shapes = {} if self.is_whole else {"slots": Shape("<u4", (self._rows,))}
        name = f"{segment.group.name}_column_{number}_{stamp}"
        return Draft(name, facts | column_facts([self._writer]), shapes | self._writer.shapes(self._rows), self._fill)

    def _fill(self, put: Put) -> None:
        self._writer.begin(put)
        for listed, table in self._windows:
            if not self.is_whole:
                put("slots", listed())
            self._writer.write(whole(table().column(0)), put)
        self._writer.finish(put)


class SegmentUpdate:
    """One segment's new values, sorted by stretch of slots. As `Rows`, they have slots for ids, and no points."""

    def __init__(self, segment: Segment, runs: SortedRuns) -> None:
        self.segment, self._runs, self.rows = segment, runs, 0
        self._shift = max((segment.slots - 1).bit_length() - STRETCH_BITS, LEAF_BITS)
        self._bytes = np.zeros(((segment.slots - 1) >> self._shift) + 1, np.int64)  # in each stretch

    def sort(self, part: Held, table: pa.Table) -> tuple[np.ndarray, Rows]:
        order, starts = group_by_key((part.slots >> self._shift).astype(np.uint32), len(self._bytes), workers=1)
        chosen = order if isinstance(part.positions, slice) else part.positions[order]
        return starts, Rows(np.empty((len(order), 0)), part.slots.take(order), table.take(from_numpy(chosen)))

    def add(self, starts: np.ndarray, rows: Rows) -> None:
        self._bytes += bytes_between(rows.columns, starts) + ROW_BYTES * np.diff(starts)
        self._runs.add(starts, rows)
        self.rows += rows.size

    def write(self, rewrites: list[Rewrite], stored: pa.Schema, shelf: Shelf, budget: Budget) -> int:
        """Take every window through every column, and return the number of distinct rows."""
        total, merge = 0, functools.partial(self._merged, rewrites, stored)
        for window in in_order(merge, self._windows(rewrites, piece_bytes(budget)), budget.workers):
            for rewrite, merged in zip(rewrites, window, strict=True):
                rewrite.add(merged, shelf)
            total += window[0].new
        return total

    def _slots(self, stretches: slice) -> slice:
        return slice(stretches.start << self._shift, min(stretches.stop << self._shift, self.segment.slots))

    def _windows(self, rewrites: list[Rewrite], nbytes: int) -> Iterator[slice]:
        """Cut the stretches into windows, leaving room for any old values that are too many to overlook."""
        segment, sizes = self.segment, self._bytes.copy()
        for rewrite in rewrites:
            if rewrite.is_whole or sum(patch.nbytes for patch in rewrite.replaced) * len(rewrites) > nbytes:
                longest = segment.longest(rewrite.key.number)
                sizes += ROW_BYTES + min(longest, SHORT_TEXT) << self._shift
                for stretch in range(len(sizes)) if longest > SHORT_TEXT else ():
                    sizes[stretch] += (
                        segment.column(rewrite.key).text_bytes(self._slots(slice(stretch, stretch + 1))).sum()
                    )
        return cuts(sizes, nbytes)

    def _merged(self, rewrites: list[Rewrite], stored: pa.Schema, stretches: slice) -> list[Merged]:
        def typed(rows: Rows) -> Rows:
            def name_row(row: int) -> str:
                return f"the update of id {self.segment.ids_at(rows.id_array()[row : row + 1])[0]}"

            return rows._replace(columns=io.conform(rows.columns, stored, name_row))

        _, rows = self._runs.collect(stretches.start, stretches.stop, typed)
        assert rows.columns is not None
        window, columns = self._slots(stretches), map(whole, rows.columns.columns)
        return [own.merged(window, rows.id_array(), values) for own, values in zip(rewrites, columns, strict=True)]
