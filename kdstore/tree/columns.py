"""A column of one segment: as it was built, or last replaced whole, under the patches of later updates."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kdstore.common.arrow import scattered
from kdstore.store.columns.reader import ColumnReader, Positions, count_of
from kdstore.store.groups import Group
from kdstore.tree.masks import listed_slots


class ColumnKey(NamedTuple):
    number: int
    type: pa.DataType


class SegmentColumn:
    """`layers` is the group that has a value for every slot, and then the patches, oldest first."""

    def __init__(self, layers: list[Group], key: ColumnKey) -> None:
        self._base, *self._patches = (ColumnReader(group, *key) for group in layers)

    def read(self, slots: Positions) -> pa.Array:
        values = self._base.read(slots)
        patched = [(positions, patch.read(rows)) for positions, patch, rows in self._patched(slots)]
        return scattered(len(values), [(slice(None), values), *patched]) if patched else values

    def text_bytes(self, slots: Positions) -> np.ndarray:
        sizes = self._base.text_bytes(slots)
        for positions, patch, rows in self._patched(slots):
            sizes[positions] = patch.text_bytes(rows)
        return sizes

    def may_hold(self, text: str) -> bool:
        return any(layer.may_hold(text) for layer in [self._base, *self._patches])

    def _patched(self, slots: Positions) -> Iterator[tuple[np.ndarray, ColumnReader, Positions]]:
        """Yield, for each patch that has some of `slots`, their positions among those and their rows in it."""
        for patch in self._patches:
            listed = listed_slots(patch.group)
            rows: Positions
            if isinstance(slots, slice):
                rows = between(listed, slots)
                positions = listed[rows] - np.uint32(slots.start)
            else:
                places = listed.searchsorted(wanted := slots.astype(np.uint32))
                positions = np.flatnonzero(listed.take(places, mode="clip") == wanted)
                rows = places[positions]
            if count_of(rows):
                yield positions, patch, rows


def between(listed: np.ndarray, slots: slice) -> slice:
    """Return where a range of slots lies among some ascending ones."""
    return slice(*listed.searchsorted(np.array([slots.start, slots.stop], np.uint32)).tolist())
