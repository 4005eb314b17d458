"""Opening a path with the reader for its format. Every error from within names the file."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from kdstore.common.messages import listing, show
from kdstore.errors import InputError, KDStoreError, from_os_error
from kdstore.io.formats.damage import damage_reported
from kdstore.io.model import ArrayPart, Part, ReadRequest
from kdstore.io.tables import structured_part
from kdstore.store.manifest import MANIFEST

_EXTENSIONS = {
    **dict.fromkeys([".csv", ".tsv", ".txt", ".xyz", ".pts"], "text"),
    **dict.fromkeys([".h5", ".hdf5", ".hdf", ".he5"], "HDF5"),
    **dict.fromkeys([".parquet", ".geoparquet", ".pq"], "Parquet"),
    **dict.fromkeys([".las", ".laz"], "LAS"),
    ".npy": "NumPy",
    ".ply": "PLY",
}
_SIGNATURES = {
    b"\x89HDF": "HDF5",
    b"PAR1\x15": "Parquet",
    b"LASF": "LAS",
    b"\x93NUMPY": "NumPy",
    b"ply\n": "PLY",
    b"ply\r": "PLY",
}
_SEGMENT = re.compile(r"segment_\d+")
_UNREADABLE = (".json", ".jsonl", ".ndjson", ".geojson", ".npz", ".xls", ".xlsx", ".zip", ".shp", ".gpkg", ".pkl")


def split_dataset(path: str) -> tuple[str, str | None]:
    """Split "file.h5:/dataset" into the file and the dataset."""
    if not os.path.exists(path):
        match = re.fullmatch(r"(.+\.(?:h5|hdf5?|he5)):(.+)|(.+):(/.+)", path, re.IGNORECASE)
        if match and "://" not in path:
            return os.path.expanduser(match[1] or match[3]), match[2] or match[4]
        return os.path.expanduser(path), None
    return path, None


def format_by_name(path: str) -> str | None:
    """Return the format that a path's extension stands for, if any."""
    return _EXTENSIONS.get(_extension(path))


def _extension(path: str) -> str:
    return os.path.splitext(path.lower().removesuffix(".gz"))[1]


def check_exist(paths: Iterable[str | os.PathLike[str]]) -> None:
    """Fail now for a file that is missing, not after reading those before it."""
    for path in [os.fspath(path) for path in paths]:
        try:
            if path != "-":
                os.stat(split_dataset(path)[0])
        except OSError as error:
            raise from_os_error(error, f"read {path}") from error


@contextmanager
def open_file(path: str, request: ReadRequest) -> Iterator[Part]:
    """Open `path`, or standard input for "-". Read the part inside the `with` block."""
    label = "standard input" if path == "-" else path
    try:
        with ExitStack() as stack:
            yield _open(path, request, stack)
    except KDStoreError as error:
        if isinstance(error, ValueError) and f"({label}" not in str(error):
            joint = ", " if str(error).startswith("line ") else ": "
            error.args = (f"{label}{joint}{error}",)
        raise
    except OSError as error:
        raise from_os_error(error, f"read {label}") from error


def _open(path: str, request: ReadRequest, stack: ExitStack) -> Part:
    if path == "-" and sys.stdin is None:
        raise InputError("it is closed")
    path, dataset = split_dataset(path) if path != "-" else (path, None)
    file: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))  # noqa: SIM115
    extension = _extension(path)
    if extension in _UNREADABLE:
        raise InputError(f"{extension} files can't be read; convert to CSV, Parquet, .npy, HDF5, LAS or PLY")
    is_regular = path != "-" and os.path.isfile(path)
    start = os.pread(file.fileno(), 8, 0) if is_regular else b""
    kind = next((kind for signature, kind in _SIGNATURES.items() if start.startswith(signature)), None)
    kind = kind or ("HDF5" if dataset else _EXTENSIONS.get(extension, "text"))
    if kind == "text":
        from kdstore.io.text.reader import open_text

        return open_text(file, extension, request)
    if start.startswith(b"\x1f\x8b") or not is_regular:
        raise InputError(f"{kind} can't be read through gzip or a pipe; save it as a plain file first")
    if not start:
        raise InputError("the file is empty")
    if kind == "Parquet":
        from kdstore.io.formats.parquet import open_parquet

        return open_parquet(path, request, stack)
    if kind == "LAS":
        from kdstore.io.formats.las import open_las

        return open_las(file, request)
    if kind == "PLY":
        from kdstore.io.formats.ply import open_ply

        return open_ply(file, request)
    if kind == "HDF5":
        return _open_hdf5(path, dataset, request, stack)
    with damage_reported("pickle-free .npy"):
        array = np.lib.format.open_memmap(path, mode="r")  # which refuses pickled objects
    return _array_part(array, "NumPy array", request)


def _array_part(array: Any, kind: str, request: ReadRequest) -> Part:
    note = f"{kind} of shape {array.shape}"
    if array.dtype.names is not None:
        return structured_part(array, request.chunk_bytes, note)
    return ArrayPart(array, note)


def _open_hdf5(path: str, name: str | None, request: ReadRequest, stack: ExitStack) -> Part:
    import h5py

    suitable: list[str] = []

    def visit(inner: str, item: object) -> None:
        if isinstance(item, h5py.Dataset):
            is_matrix = item.ndim == 2 and item.dtype.kind in "biuf"
            if is_matrix or (item.ndim == 1 and item.dtype.names):
                suitable.append(f"/{inner}")

    with damage_reported("valid HDF5"):
        file = stack.enter_context(h5py.File(path, "r"))
        if not name and isinstance(file.get(MANIFEST), h5py.Dataset) and any(map(_SEGMENT.fullmatch, file)):
            raise InputError("it is an index, not a file of points; kdstore export --no-ids writes its points")
        dataset = file.get(name) if name else None
        if not isinstance(dataset, h5py.Dataset):
            file.visititems(visit)
            if name or len(suitable) != 1:
                problem = f"there is no dataset {show(name)}" if name else "can't tell which dataset has the points"
                raise InputError(
                    f"{problem}; the 2-D and compound datasets are {listing(suitable)}; name one as FILE:/dataset"
                )
            dataset = file[suitable[0]]
        if dataset.shape is None:
            raise InputError(f"the dataset {show(dataset.name)} is empty and has no shape")
    return _array_part(dataset, f"HDF5 dataset {show(dataset.name)}", request)
