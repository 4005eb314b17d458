"""Lays out one column of a new group. It first sees every value, which settles its arrays, and then writes them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from kdstore.common.arrow import is_text, null_mask, numpy_dtype, raw_bytes, raw_values, text_lengths
from kdstore.store.drafts import Put
from kdstore.store.manifest import Shape

MAX_CODES, MAX_CODED_BYTES = 1 << 14, 1 << 20  # the distinct values are hashed again for each stretch that is written
ROWS_PER_CODE = 4  # with fewer, codes save little
SEEN_ROWS, SEEN_BYTES = 1 << 15, 4 << 20  # hashed at a time, so that text that never repeats is soon given up on


class ColumnWriter:
    """`rows` is about how many values there will be."""

    def __init__(self, number: int, kind: pa.DataType, rows: int) -> None:
        self.number, self._kind, self._name, self._is_text = number, kind, f"column_{number}", is_text(kind)
        self._most_distinct = min(max(rows // ROWS_PER_CODE, 1), MAX_CODES)
        self._distinct: pa.Array | None = pa.nulls(0, kind)  # None once there are too many to be of use
        self._has_missing = False
        self.longest = self._text_bytes = self._text_written = 0
        self._spare_bits: dict[str, np.ndarray] = {}

    def see(self, values: pa.Array, absent: int = 0) -> None:
        """Take in some values, of which `absent` are nulls that stand for no row."""
        self._has_missing |= values.null_count > absent
        if self._is_text:
            lengths = text_lengths(values)
            self._text_bytes += int(lengths.sum())
            self.longest = max(self.longest, int(lengths.max(initial=0)))
        if self._distinct is not None and values.null_count < len(values):
            self._distinct = (self._few_texts if self._is_text else self._one_value)(self._distinct, values)

    def _one_value(self, known: pa.Array, values: pa.Array) -> pa.Array | None:
        if self._has_missing:
            return None
        values = values.drop_null() if values.null_count else values
        known = known if len(known) else pa.concat_arrays([values[:1]])
        bits = f"u{numpy_dtype(self._kind).itemsize}"  # as numbers, NaN would differ from itself, and -0.0 equal 0.0
        first, others = raw_values(known).view(bits), raw_values(values).view(bits)
        return known if others[-1] == first[0] and (others == first).all() else None

    def _few_texts(self, known: pa.Array, values: pa.Array) -> pa.Array | None:
        step = min(max(SEEN_BYTES // (self.longest + 1), 1), SEEN_ROWS)
        for start in range(0, len(values), step):
            known = pa.concat_arrays([known, values[start : start + step].unique()]).unique().drop_null()
            if len(known) > self._most_distinct or (len(known) > 1 and known.nbytes > MAX_CODED_BYTES):
                return None
        return known

    @property
    def _is_empty(self) -> bool:
        return self._distinct is not None and len(self._distinct) == 0

    @property
    def is_constant(self) -> bool:
        return self._distinct is not None and len(self._distinct) == 1 and not self._has_missing

    @property
    def _listed(self) -> pa.Array | None:
        """The entries to store, unless there is to be one for each row."""
        return self._distinct if self._is_text or self.is_constant else None

    @property
    def _code_dtype(self) -> str:
        return "|u1" if len(self._distinct or ()) <= 256 else "<u2"

    def shapes(self, rows: int) -> dict[str, Shape]:
        if self._is_empty:
            return {}
        name, listed = self._name, self._listed
        entries = rows if listed is None else len(listed)
        if self._is_text:
            size = self._text_bytes if listed is None else int(text_lengths(listed).sum())
            shapes = {name: Shape("|u1", (size,)), f"{name}_offsets": Shape("<i8", (entries + 1,))}
        elif self._kind == pa.bool_():
            shapes = {name: Shape("|u1", (-(-entries // 8),))}
        else:
            shapes = {name: Shape(_stored_dtype(self._kind), (entries,))}
        if listed is not None and not self.is_constant:
            shapes[f"{name}_codes"] = Shape(self._code_dtype, (rows,))
        if self._has_missing:
            shapes[f"{name}_valid"] = Shape("|u1", (-(-rows // 8),))
        return shapes

    def begin(self, put: Put) -> None:
        if self._is_empty:
            return
        if self._is_text:
            put(f"{self._name}_offsets", np.zeros(1, "<i8"))
        if self._listed is not None:
            self._put_entries(self._listed, put)

    def write(self, values: pa.Array, put: Put) -> None:
        """Write the next rows. Their nulls must have no length, as is so after a `take`."""
        if self._is_empty or self.is_constant:
            return
        if self._listed is None:
            self._put_entries(values, put)
        else:
            import pyarrow.compute as pc

            codes = pc.index_in(values, value_set=self._listed)
            put(f"{self._name}_codes", (raw_values(codes) * ~null_mask(codes)).astype(self._code_dtype))
        if self._has_missing:
            self._put_bits(f"{self._name}_valid", ~null_mask(values), put)

    def finish(self, put: Put) -> None:
        for name, bits in self._spare_bits.items():
            put(name, np.packbits(bits, bitorder="little"))

    def _put_entries(self, values: pa.Array, put: Put) -> None:
        if self._is_text:
            offsets, data = raw_bytes(values)
            put(f"{self._name}_offsets", offsets[1:] + (self._text_written - offsets[0]))
            put(self._name, data[offsets[0] : offsets[-1]])
            self._text_written += int(offsets[-1] - offsets[0])
        elif self._kind == pa.bool_():
            self._put_bits(self._name, raw_values(values), put)
        else:
            put(self._name, raw_values(values).view(_stored_dtype(self._kind)))

    def _put_bits(self, name: str, bits: np.ndarray, put: Put) -> None:
        bits = np.concatenate([self._spare_bits.get(name, bits[:0]), bits])
        whole = len(bits) // 8 * 8
        put(name, np.packbits(bits[:whole], bitorder="little"))
        self._spare_bits[name] = bits[whole:].copy()


def _stored_dtype(kind: pa.DataType) -> str:
    return "<i8" if pa.types.is_timestamp(kind) else numpy_dtype(kind).str


def column_facts(writers: Sequence[ColumnWriter]) -> dict[str, Any]:
    """Return what a group's facts say of its columns."""
    return {
        "constant": [writer.number for writer in writers if writer.is_constant],
        "longest": {str(writer.number): writer.longest for writer in writers if writer.longest},
    }
