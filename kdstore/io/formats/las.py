"""LAS and LAZ point clouds, through laspy."""

import os
import re
import struct
import sys
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from kdstore.errors import InputError, import_extra
from kdstore.io.formats.damage import damage_reported
from kdstore.io.model import Layout, OpenFile, RawChunk, TablePart, rows_per_chunk
from kdstore.system.limits import is_forked

_MODEL_TYPE_KEY, _GEOGRAPHIC_KEY, _PROJECTED_KEY = 1024, 2048, 3072  # GeoTIFF's
_GEOGRAPHIC_MODEL = 2
_VLR_BYTES, _EVLR_BYTES = 54, 60

_lazrs_loaded_in: int | None = None  # the process, if it was this module that loaded it


def read(opened: OpenFile) -> TablePart:
    file, request = opened.file, opened.request
    has_threads = _has_own_threads()
    laspy = import_extra("laspy", "las")
    size = os.fstat(file.fileno()).st_size
    with damage_reported("LAS or LAZ"):
        _check_record_counts(file, size)
        reader = laspy.open(file, closefd=False, laz_backend=None if has_threads else laspy.LazBackend.Lazrs)
    header = reader.header
    rows, record_bytes = header.point_count, header.point_format.size
    if header.are_points_compressed:
        import_extra("lazrs", "las")
    else:
        present = max(size - header.offset_to_point_data, 0) // record_bytes
        if present < rows or (present and not rows and not header.evlrs):
            raise _cut_short(rows, present)
    fields = _fields(header.point_format)

    def batches(coordinates: Sequence[str], others: Sequence[str]) -> Iterator[RawChunk]:
        wanted = {name: fields[name] for name in (*coordinates, *others)}
        step = rows_per_chunk(record_bytes + 8 * len(coordinates), request.chunk_bytes)
        if header.are_points_compressed and not others and set(coordinates) <= {"x", "y", "z"}:
            reader.decompression_selection = laspy.DecompressionSelection.base().decompress_z()
        for start in range(0, max(rows, 1), step):
            with damage_reported("LAS or LAZ"):
                records = reader.read_points(step)
                columns = {name: np.asarray(records[field]).T[item] for name, (field, item) in wanted.items()}
            if len(records) < min(step, rows - start):
                raise _cut_short(rows, start + len(records))
            yield RawChunk(columns)

    note = f"{'LAZ' if header.are_points_compressed else 'LAS'} {header.version}, {rows:,} points"
    if _in_degrees(header):
        return TablePart(list(fields), batches, rows, f"{note} in degrees", declared=Layout("earth", 2, ("y", "x")))
    return TablePart(list(fields), batches, rows, note, declared=Layout("flat", 3, ("x", "y", "z")))


def _has_own_threads() -> bool:
    """Tell whether lazrs can decompress in parallel. Ask before importing laspy, which loads it.

    It starts one pool of threads for good. A fork copies the pool without the threads, and work for it waits for ever.
    Any code in the parent may have started it, so a forked process trusts only a lazrs that it loaded itself.
    """
    global _lazrs_loaded_in
    if "lazrs" not in sys.modules:
        _lazrs_loaded_in = os.getpid()
    return _lazrs_loaded_in == os.getpid() or not is_forked()


def _check_record_counts(file: IO[bytes], size: int) -> None:
    """Refuse counts of metadata records that can't fit in the file: laspy would try them all, for hours."""
    start = os.pread(file.fileno(), 247, 0)
    if not start.startswith(b"LASF"):
        raise ValueError("it doesn't start with LASF")
    [records] = struct.unpack_from("<I", start, 100)
    offset, extended = struct.unpack_from("<QI", start, 235) if start[25] >= 4 else (0, 0)
    if records * _VLR_BYTES > size or (extended and offset + extended * _EVLR_BYTES > size):
        raise ValueError("the header lists records beyond its end")


def _cut_short(promised: int, present: int) -> InputError:
    return InputError(
        f"the header promises {promised:,} points, but the file has {present:,}; "
        "it is cut short or unfinished, so get a fresh copy"
    )


def _fields(point_format: Any) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Map each column to its field, and to its position there if the field holds several numbers."""
    fields: dict[str, tuple[str, tuple[int, ...]]] = {}
    for dimension in point_format.dimensions:
        name = dimension.name
        if name in ("X", "Y", "Z"):  # the integers on disk; in lower case laspy scales them
            fields[name.lower()] = name.lower(), ()
        elif dimension.num_elements == 1:
            fields.setdefault(name, (name, ()))
        else:
            fields.update({f"{name}_{item}": (name, (item,)) for item in range(dimension.num_elements)})
    return fields


def _in_degrees(header: Any) -> bool:
    """Tell whether x and y are longitude and latitude."""
    extent = np.maximum(np.abs(header.mins), np.abs(header.maxs))
    if extent[0] > 360 or extent[1] > 90:  # projected files are often labelled with their datum alone
        return False
    records = [*header.vlrs, *(header.evlrs or [])]
    for record in records:
        if type(record).__name__ == "WktCoordinateSystemVlr" and record.string.strip():
            kind = re.search(r"\b(PROJCS|PROJCRS|GEOGCS|GEOGCRS|GEODCRS|GEOCCS|LOCAL_CS|ENGCRS)\b", record.string)
            if kind:
                return kind[1] in ("GEOGCS", "GEOGCRS", "GEODCRS")
    keys = {key.id: key.value_offset for record in records for key in getattr(record, "geo_keys", [])}
    if _MODEL_TYPE_KEY in keys:
        return bool(keys[_MODEL_TYPE_KEY] == _GEOGRAPHIC_MODEL)
    if _GEOGRAPHIC_KEY in keys or _PROJECTED_KEY in keys:
        return _PROJECTED_KEY not in keys
    # No reference system. Only degrees need steps so much finer across than up.
    across, up = max(header.scales[:2]), header.scales[2]
    return bool(across <= 1.01e-6 and up >= 99 * across)
