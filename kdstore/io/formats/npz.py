"""Tables as a .npz file: one plain array for each column.

A zip file takes one member at a time and an array's header needs its length, so the tables wait in a
temporary file. A column with missing values gets a second, bool array, `<name>_missing`.
"""

import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kdstore.common.arrow import is_text, null_mask, numpy_dtype, to_numpy, whole
from kdstore.common.messages import show
from kdstore.common.names import unclashed
from kdstore.errors import InputError
from kdstore.io.model import OutputFile, spans

_PIECE_BYTES = 16 << 20
# NumPy pads every cell of text to the longest. Names and remarks grow about tenfold by that, and small files may grow
# as they like.
_MAX_GROWTH = 32
_HARMLESS_BYTES = 32 << 20
# With a slash, unzipping a member could leave its folder. A zip file ends a name at a NUL.
_SAFE_IN_ZIP = str.maketrans("/\\\0", "___")


class _WaitingColumn:
    """One column in the temporary file: where its pieces are, and what its array's header needs to know."""

    def __init__(self, field: pa.Field, file: IO[bytes]) -> None:
        self.name, self._schema, self._file = field.name, pa.schema([field]), file
        self._places: list[tuple[int, int]] = []  # the start and the size of each piece
        self.is_text = is_text(field.type)
        self.rows = self.missing = self.characters = self.longest = 0

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"U{max(self.longest, 1)}") if self.is_text else numpy_dtype(self._schema.types[0])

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

    def pieces(self) -> Iterator[pa.Array]:
        """Yield the column in pieces that are of bounded size even when padded."""
        for place, size in self._places:
            self._file.seek(place)
            values = pa.ipc.read_record_batch(pa.py_buffer(self._file.read(size)), self._schema).column(0)
            for start, stop in spans(len(values), self.dtype.itemsize, _PIECE_BYTES):
                yield values[start:stop]


def write(tables: Iterator[pa.Table], output: OutputFile) -> None:
    with tempfile.TemporaryFile(
        dir=output.path.parent
    ) as waiting:  # which has no name, so not even a kill leaves it behind
        columns = [_WaitingColumn(field, waiting) for field in output.schema]
        for table in tables:
            for column, values in zip(columns, table.columns, strict=True):
                column.add(whole(values))
        _check_padding(columns)
        with zipfile.ZipFile(output.file, "w") as archive:
            _write_columns(columns, archive)


def _check_padding(columns: Sequence[_WaitingColumn]) -> None:
    bloated = {
        column: column.rows * column.dtype.itemsize
        for column in columns
        if column.rows * column.longest > _MAX_GROWTH * (column.characters + column.rows)
    }
    if (nbytes := sum(bloated.values())) > _HARMLESS_BYTES:
        worst = max(bloated, key=bloated.__getitem__)
        raise InputError(
            f".npz pads text to its longest cell, which in {show(worst.name)} has {worst.longest:,} characters, so "
            f"the text would take {nbytes / 1e6:,.0f} MB; write Parquet (.parquet) instead, or leave the column out"
        )


def _write_columns(columns: Sequence[_WaitingColumn], archive: zipfile.ZipFile) -> None:
    taken: set[str] = set()

    def claim(wanted: str, prefix: str) -> str:
        name = unclashed(wanted.translate(_SAFE_IN_ZIP), taken, prefix)
        taken.update([name, f"{name}.npy", name.removesuffix(".npy")])  # np.load finds "a" as "a.npy" too
        return name

    # A name that needs no change has the first claim to itself, and masks have the last.
    by_claim = sorted(columns, key=lambda column: column.name != column.name.translate(_SAFE_IN_ZIP))
    names = {column: claim(column.name, "stored_") for column in by_claim}
    for column in columns:
        name, dtype = names[column], column.dtype
        _write_array(archive, name, dtype, column.rows, (_filled(piece, dtype) for piece in column.pieces()))
        if column.missing:
            masks = map(null_mask, column.pieces())
            _write_array(archive, claim(f"{name}_missing", "mask_"), np.dtype(bool), column.rows, masks)


def _filled(column: pa.Array, dtype: np.dtype) -> np.ndarray:
    values = to_numpy(column)
    return np.asarray(np.ma.filled(values, "") if dtype.kind == "U" else values, dtype)


def _write_array(archive: zipfile.ZipFile, name: str, dtype: np.dtype, rows: int, pieces: Iterable[np.ndarray]) -> None:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        header = {"descr": dtype.str, "fortran_order": False, "shape": (rows,)}
        np.lib.format.write_array_header_1_0(member, header)
        for piece in pieces:
            member.write(piece.view(np.uint8).data)
