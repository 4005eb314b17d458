"""Reads some rows of a column from one group. Only their pages are touched."""

import numpy as np
import pyarrow as pa

from kdstore.common.arrow import from_numpy, is_text
from kdstore.store.groups import Group

Positions = np.ndarray | slice  # a slice has a start and a stop


def count_of(rows: Positions) -> int:
    return rows.stop - rows.start if isinstance(rows, slice) else len(rows)


class ColumnReader:
    def __init__(self, group: Group, number: int, kind: pa.DataType) -> None:
        self.group, self._kind, self._name = group, kind, f"column_{number}"
        self._is_stored = self._name in group.arrays
        self._is_constant = number in group.facts.get("constant", ())
        self._is_coded = f"{self._name}_codes" in group.arrays

    def read(self, rows: Positions) -> pa.Array:
        if not self._is_stored or not count_of(rows):
            return pa.nulls(count_of(rows), self._kind)
        missing = ~self._bits(f"{self._name}_valid", rows) if f"{self._name}_valid" in self.group.arrays else None
        entries = self._entries(rows)
        if is_text(self._kind):
            return self._text(entries, missing)
        if self._kind == pa.bool_():
            return from_numpy(self._bits(self._name, entries), missing)
        return from_numpy(self.group.gate.take(self._name, entries), missing).view(self._kind)

    def text_bytes(self, rows: Positions) -> np.ndarray:
        """Return the length of each row of a text column."""
        if not self._is_stored:
            return np.zeros(count_of(rows), np.int64)
        starts, stops = self._spans(self._entries(rows))
        return stops - starts

    def may_hold(self, text: str) -> bool:
        """Return False if a text column's few distinct values tell that `text` isn't among them."""
        if not (self._is_constant or self._is_coded):
            return self._is_stored
        return text in self._text(slice(0, len(self.group.arrays[f"{self._name}_offsets"]) - 1), None).to_pylist()

    def _entries(self, rows: Positions) -> Positions:
        """Return the stored entry that each row has."""
        if self._is_constant:
            return np.zeros(count_of(rows), np.int64)
        return self.group.gate.take(f"{self._name}_codes", rows).astype(np.int64) if self._is_coded else rows

    def _bits(self, name: str, rows: Positions) -> np.ndarray:
        if not isinstance(rows, slice):
            return self.group.gate.take(name, rows >> 3) >> (rows & 7).astype(np.uint8) & 1 == 1
        packed = self.group.gate.take(name, slice(rows.start // 8, -(-rows.stop // 8)))
        return np.unpackbits(packed, bitorder="little")[rows.start % 8 :][: count_of(rows)].view(bool)

    def _spans(self, entries: Positions) -> tuple[np.ndarray, np.ndarray]:
        following = slice(entries.start + 1, entries.stop + 1) if isinstance(entries, slice) else entries + 1
        starts, stops = (self.group.gate.take(f"{self._name}_offsets", rows) for rows in (entries, following))
        # Arrow trusts offsets, and a checksum shows only that these are what some program wrote.
        if ((starts < 0) | (stops < starts) | (stops > len(self.group.arrays[self._name]))).any():
            raise self.group.damaged(f"'{self._name}_offsets' is out of order")
        return starts, stops

    def _text(self, entries: Positions, missing: np.ndarray | None) -> pa.Array:
        gate, (starts, stops) = self.group.gate, self._spans(entries)
        offsets, data = self.group.arrays[f"{self._name}_offsets"], pa.py_buffer(self.group.arrays[self._name])
        if isinstance(entries, slice):
            gate.admit_bytes(self._name, int(starts[0]), int(stops[-1]))
            valid = None if missing is None else pa.py_buffer(np.packbits(~missing, bitorder="little"))
            return pa.Array.from_buffers(self._kind, len(starts), [valid, pa.py_buffer(offsets[entries.start :]), data])
        gate.admit_spans(self._name, starts, stops)
        self._spans(np.array([0, len(offsets) - 2]))  # Arrow looks at the two ends as well
        whole = pa.Array.from_buffers(self._kind, len(offsets) - 1, [None, pa.py_buffer(offsets), data])
        return whole.take(from_numpy(entries, missing))
