"""Columns that wait in a temporary file, for a format whose header tells how many rows follow and how wide."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from kdstore.common.arrow import is_text, whole
from kdstore.common.messages import show
from kdstore.errors import InputError
from kdstore.io.model import spans
from kdstore.system import host

_PIECE_BYTES = 16 << 20
# Every cell of text is padded to the longest. Names and remarks grow about tenfold by that, and small files may grow
# as they like.
_MAX_GROWTH = 32
_HARMLESS_BYTES = 32 << 20


class WaitingColumn:
    """One column in the temporary file: where its pieces are, and what a header needs to know."""

    def __init__(self, field: pa.Field, file: IO[bytes]) -> None:
        self.name, self.type, self._schema, self._file = field.name, field.type, pa.schema([field]), file
        self._places: list[tuple[int, int]] = []  # the start and the size of each piece
        self.is_text = is_text(field.type)
        self.rows = self.missing = self.characters = self.longest = 0

    def add(self, values: pa.Array) -> None:
        self.rows += len(values)
        self.missing += values.null_count
        if self.is_text:
            lengths = pc.utf8_length(values)
            self.characters += pc.sum(lengths).as_py() or 0
            self.longest = max(self.longest, pc.max(lengths).as_py() or 0)
        piece = pa.RecordBatch.from_arrays([values], schema=self._schema).serialize()
        self._places.append((self._file.tell(), piece.size))
        self._file.write(piece)

    def pieces(self, row_bytes: int) -> Iterator[pa.Array]:
        """Yield the column in pieces that are of bounded size if each row takes `row_bytes`."""
        for place, size in self._places:
            self._file.seek(place)
            values = pa.ipc.read_record_batch(pa.py_buffer(self._file.read(size)), self._schema).column(0)
            for start, stop in spans(len(values), row_bytes, _PIECE_BYTES):
                yield values[start:stop]


@contextlib.contextmanager
def waiting(tables: Iterable[pa.Table], schema: pa.Schema, beside: Path) -> Iterator[list[WaitingColumn]]:
    with host.temporary_file(beside.parent) as file:
        columns = [WaitingColumn(field, file) for field in schema]
        for table in tables:
            for column, values in zip(columns, table.columns, strict=True):
                column.add(whole(values))
        yield columns


def check_padding(columns: Sequence[WaitingColumn], kind: str, character_bytes: int) -> None:
    """Refuse text that would be mostly padding."""
    bloated = {
        column: column.rows * column.longest * character_bytes
        for column in columns
        if column.rows * column.longest > _MAX_GROWTH * (column.characters + column.rows)
    }
    if (nbytes := sum(bloated.values())) > _HARMLESS_BYTES:
        worst = max(bloated, key=bloated.__getitem__)
        raise InputError(
            f"{kind} pads text to its longest cell, which in {show(worst.name)} has {worst.longest:,} characters, so "
            f"the text would take {nbytes / 1e6:,.0f} MB; write Parquet (.parquet) instead, or leave the column out"
        )
