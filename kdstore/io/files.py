"""Opening a path with the reader for its format. Every error from within names the file.

To add a binary format, write its reader in `formats/` and give it a row in `_FORMATS`.
"""

import importlib
import io
import os
import re
import sys
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, NamedTuple

from kdstore.common.urls import without_secrets
from kdstore.errors import InputError, KDStoreError, from_os_error
from kdstore.io.formats import compressed
from kdstore.io.model import LineError, OpenFile, Part, ReadRequest, RowError
from kdstore.system import host


class FileFormat(NamedTuple):
    name: str
    extensions: tuple[str, ...]
    signatures: tuple[bytes, ...]  # what such a file starts with, which outranks its extension
    reader: str  # the module of `formats/` with its `read(opened)`. Its library may be slow, so it is imported late
    may_be_packed: bool = False  # compressed or piped. It is then copied to a temporary file, which has no path
    has_parts: bool = False  # of which "FILE:part" chooses one


_HDF5 = FileFormat("HDF5", (".h5", ".hdf5", ".hdf", ".he5"), (b"\x89HDF",), "hdf5", has_parts=True)
_SHAPEFILE = FileFormat("shapefile", (".shp",), (), "gis", has_parts=True)  # in a zip file
_EXCEL = FileFormat("Excel", (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), (), "excel", has_parts=True)
_FORMATS = (
    _HDF5,
    FileFormat("NumPy", (".npy",), (b"\x93NUMPY",), "npy"),
    FileFormat("LAS", (".las", ".laz"), (b"LASF",), "las"),
    FileFormat("PLY", (".ply",), (b"ply\n", b"ply\r"), "ply"),
    FileFormat("Parquet", (".parquet", ".geoparquet", ".pq"), (b"PAR1\x15",), "parquet"),
    FileFormat("Feather", (".feather", ".arrow", ".arrows", ".ipc"), (b"ARROW1\0\0",), "feather"),
    FileFormat("GeoPackage", (".gpkg",), (), "gis", has_parts=True),
    _SHAPEFILE,
    FileFormat("GeoJSON", (".geojson",), (), "gis"),
    FileFormat("FlatGeobuf", (".fgb",), (b"fgb\x03fgb",), "gis"),
    _EXCEL,
    FileFormat("FITS", (".fits", ".fit", ".fts"), (b"SIMPLE  =",), "fits", may_be_packed=True, has_parts=True),
    FileFormat("VOTable", (".vot", ".votable", ".xml"), (b"<VOTABLE",), "votable", may_be_packed=True, has_parts=True),
    FileFormat("ECSV", (".ecsv",), (b"# %ECSV",), "headed_text", may_be_packed=True),
    FileFormat("IPAC", (".tbl", ".ipac"), (), "headed_text", may_be_packed=True),
)
_SIGNATURE_BYTES = 8
_TEXT_EXTENSIONS = (".csv", ".tsv", ".txt", ".xyz", ".pts")
# Other binary files are known by their zero bytes. These are named, since some are text or zip files inside.
_UNSUPPORTED = re.compile(r"\.((nd)?json|jsonl|npz|km[lz]|gpx|pkl|e57|pcd|nc)")
_SCHEME = re.compile(r"\w\w://")  # one letter would be a drive
_CUT_SCHEME = re.compile(r"((?:^|::)\w\w+):/(?!/)")  # what a Path makes of one
_TABLE_IN_FILE = re.compile(r"(.+\.(?:fits?|fts|vot|votable|xml)(?:\.\w+)?)(?:\[(.+)\]|:(.+))", re.IGNORECASE)


def split_dataset(path: str) -> tuple[str, str | None]:
    """Split "scan.h5:/dataset", "book.xlsx:Sheet" or "cat.fits[2]" into the file and a part of it."""
    if not os.path.exists(path):
        if match := _TABLE_IN_FILE.fullmatch(path):
            return os.path.expanduser(match[1]), match[2] or match[3]
        extensions = "|".join(re.escape(extension) for some in _FORMATS for extension in some.extensions)
        match = re.fullmatch(rf"(.+(?:{extensions}|\.zip)):(.+)|(.+):(/.+)", path, re.IGNORECASE)
        is_drive = match and match[3] == os.path.splitdrive(path)[0][:-1]  # as in C:/towns.csv
        if match and "://" not in path and not is_drive:
            return os.path.expanduser(match[1] or match[3]), match[2] or match[4]
        return os.path.expanduser(path), None
    return path, None


def format_by_name(path: str) -> str | None:
    """Return the format that a path's extension stands for, if any."""
    if found := _by_extension(path):
        return found.name
    return "text" if _extension(path) in _TEXT_EXTENSIONS or path.lower().endswith(".zip") else None


def _by_signature(start: bytes) -> FileFormat | None:
    return next((some for some in _FORMATS if start.startswith(some.signatures)), None)


def _by_extension(path: str) -> FileFormat | None:
    return next((some for some in _FORMATS if _extension(path) in some.extensions), None)


def _extension(path: str) -> str:
    """Return the extension in lower case, and that of the contents if the file is named as compressed."""
    stem, extension = os.path.splitext(path.lower())
    return os.path.splitext(stem)[1] if extension in compressed.SUFFIXES else extension


def local_path(item: str | os.PathLike[str]) -> str:
    """Return the path of an input, or refuse a URL. Any other error would repeat it, with its login or signature."""
    path = os.fspath(item)
    url = path if isinstance(item, str) else _CUT_SCHEME.sub(r"\1://", path.replace(os.sep, "/"))
    # It may come after something else, as in GDAL's /vsicurl/https://...
    if _SCHEME.search(url) and not os.path.exists(split_dataset(path)[0]):
        raise InputError(
            f"can't read points from the URL {without_secrets(url)}; download the file, "
            "since only indexes are read from URLs"
        )
    return path


def check_exist(paths: Iterable[str | os.PathLike[str]]) -> None:
    """Fail now for a file that is missing, not after reading those before it."""
    for path in map(local_path, paths):
        try:
            if path != "-":
                os.stat(split_dataset(path)[0])
        except OSError as error:
            raise from_os_error(error, f"read {path}") from error


@contextmanager
def open_file(path: str, request: ReadRequest) -> Iterator[Part]:
    """Open `path`, or standard input for "-". Read the part inside the `with` block."""
    label = "standard input" if path == "-" else path
    request = request._replace(text=request.text.checked())
    try:
        with ExitStack() as stack:
            yield _open(path, request, stack)
    except KDStoreError as error:
        if isinstance(error, ValueError) and not isinstance(error, RowError):
            error.args = (f"{label}, {error}" if isinstance(error, LineError) else f"{label}: {error}",)
        raise
    except OSError as error:
        raise from_os_error(error, f"read {label}") from error


def _open(path: str, request: ReadRequest, stack: ExitStack) -> Part:
    if path == "-" and sys.stdin is None:
        raise InputError("it is closed")
    path, dataset = split_dataset(path) if path != "-" else (path, None)
    if path != "-" and os.path.isdir(path):
        from kdstore.io.formats.parquet_folder import read_folder

        _refuse_part(dataset, "a folder")
        return read_folder(path, request)
    file: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))  # noqa: SIM115
    if not hasattr(file, "peek"):
        file = io.BufferedReader(file)
    start = file.peek(_SIGNATURE_BYTES)
    found = _by_signature(start)
    is_plain = path != "-" and os.path.isfile(path)
    if is_plain and start.startswith(b"PK") and _holds_shapefile(path):
        found = _SHAPEFILE
    if not found and path.lower().endswith(_EXCEL.extensions):  # a workbook is no zip file to unpack
        found = _EXCEL
    if not found and dataset and not _by_extension(path):
        found = _HDF5
    if not found:
        _check_supported(path)
        if contents := compressed.decompressed(file, start, stack):
            file, path, is_plain = contents[0], contents[1] or path, False
            _check_supported(path)
            found = _by_signature(file.peek(_SIGNATURE_BYTES))
        found = found or _by_extension(path)
    if not (found and found.has_parts):
        _refuse_part(dataset, found.name if found else "text")
    if not found:
        from kdstore.io.text.reader import open_text

        return open_text(file, _extension(path), request)
    if not is_plain and found.may_be_packed:
        file = stack.enter_context(_plain_copy(file))
    elif not is_plain:
        raise InputError(f"{found.name} can't be read compressed or through a pipe; save it as a plain file first")
    if not start:
        raise InputError("the file is empty")
    return importlib.import_module(f"kdstore.io.formats.{found.reader}").read(
        OpenFile(path, file, dataset, request, stack)
    )


def _refuse_part(part: str | None, kind: str) -> None:
    if part:
        raise InputError(f"{kind} has no tables or layers to choose from; leave out :{part}")


def _holds_shapefile(path: str) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.lower().endswith(".shp") for name in archive.namelist())
    return False


@contextmanager
def _plain_copy(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    import shutil

    with host.temporary_file() as copy:
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        with open(copy.fileno(), "rb", closefd=False) as file:  # astropy would update a file that is open for writing
            yield file


def _check_supported(path: str) -> None:
    if _UNSUPPORTED.fullmatch(extension := _extension(path)):
        known = ", ".join(some.name for some in _FORMATS)
        raise InputError(f"the {extension} format isn't supported; convert it to one of CSV, {known}")
