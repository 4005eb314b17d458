"""Tables as a .npz file: one plain array for each column.

A zip file takes one member at a time and an array's header needs its length, so the tables wait in a
temporary file. A column with missing values gets a second, bool array, `<name>_missing`.
"""

import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kdstore.common.arrow import is_text, null_mask, numpy_dtype, to_numpy, whole
from kdstore.io.model import spans

_PIECE_BYTES = 16 << 20


def write_npz(tables: Iterator[pa.Table], file: IO[bytes], folder: Path) -> None:
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".", suffix=".tmp") as spool:
        first = next(tables)
        with pa.ipc.new_file(spool.name, first.schema) as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)
        with pa.memory_map(spool.name) as mapped, zipfile.ZipFile(file, "w") as archive:
            _write_columns(pa.ipc.open_file(mapped).read_all(), archive)


def _write_columns(table: pa.Table, archive: zipfile.ZipFile) -> None:
    taken = set(table.column_names)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if is_text(column.type):
            longest = max((pc.max(pc.utf8_length(chunk)).as_py() or 0 for chunk in column.chunks), default=0)
            dtype = np.dtype(f"U{max(longest, 1)}")
        else:
            dtype = numpy_dtype(column.type)
        ranges = list(spans(len(column), dtype.itemsize, _PIECE_BYTES))
        values = (_filled(column[start:stop], dtype) for start, stop in ranges)
        _write_array(archive, name, dtype, len(column), values)
        if column.null_count:
            name += "_missing"
            while name in taken:
                name += "_"
            taken.add(name)
            masks = (null_mask(whole(column[start:stop])) for start, stop in ranges)
            _write_array(archive, name, np.dtype(bool), len(column), masks)


def _filled(column: pa.ChunkedArray, dtype: np.dtype) -> np.ndarray:
    values = to_numpy(column)
    return np.asarray(np.ma.filled(values, "") if dtype.kind == "U" else values, dtype)


def _write_array(archive: zipfile.ZipFile, name: str, dtype: np.dtype, rows: int, pieces: Iterable[np.ndarray]) -> None:
    member_name = name.replace("/", "_").replace("\\", "_")  # or unzipping it could leave its folder
    with archive.open(f"{member_name}.npy", "w", force_zip64=True) as member:
        header = {"descr": dtype.str, "fortran_order": False, "shape": (rows,)}
        np.lib.format.write_array_header_1_0(member, header)
        for piece in pieces:
            member.write(piece.view(np.uint8).data)
