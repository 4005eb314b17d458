"""Tables as a .npz file: one plain array for each column.

A zip file takes one member at a time and an array's header needs its length, so the tables wait in a
temporary file. A column with missing values gets a second, bool array, `<name>_missing`.
"""

import zipfile
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from kdstore.common.arrow import null_mask, numpy_dtype, to_numpy
from kdstore.common.names import unclashed
from kdstore.io.formats.waiting import WaitingColumn, check_padding, waiting
from kdstore.io.model import OutputFile

# With a slash, unzipping a member could leave its folder. A zip file ends a name at a NUL.
_SAFE_IN_ZIP = str.maketrans("/\\\0", "___")


def write(tables: Iterator[pa.Table], output: OutputFile) -> None:
    with waiting(tables, output.schema, output.path) as columns:
        check_padding(columns, ".npz", np.dtype("U1").itemsize)
        with zipfile.ZipFile(output.file, "w") as archive:
            _write_columns(columns, archive)


def _write_columns(columns: Sequence[WaitingColumn], archive: zipfile.ZipFile) -> None:
    taken: set[str] = set()

    def claim(wanted: str, prefix: str) -> str:
        name = unclashed(wanted.translate(_SAFE_IN_ZIP), taken, prefix)
        taken.update([name, f"{name}.npy", name.removesuffix(".npy")])  # np.load finds "a" as "a.npy" too
        return name

    # A name that needs no change has the first claim to itself, and masks have the last.
    by_claim = sorted(columns, key=lambda column: column.name != column.name.translate(_SAFE_IN_ZIP))
    names = {column: claim(column.name, "stored_") for column in by_claim}
    for column in columns:
        name = names[column]
        dtype = np.dtype(f"U{max(column.longest, 1)}") if column.is_text else numpy_dtype(column.type)
        pieces = (_filled(piece, dtype) for piece in column.pieces(dtype.itemsize))
        _write_array(archive, name, dtype, column.rows, pieces)
        if column.missing:
            masks = map(null_mask, column.pieces(dtype.itemsize))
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
