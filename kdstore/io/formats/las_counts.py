"""Holds the counts in a LAS header to what the file has room for. laspy believes them."""

import os
import struct
from typing import IO, Any

from kdstore.errors import InputError, import_extra
from kdstore.system import host

_VLR_BYTES, _EVLR_BYTES = 54, 60
_MAX_PADDING = 1 << 16
_POINTWISE, _LAYERED = 2, 3  # LAZ's two ways of compressing in chunks


def _number(file: IO[bytes], form: str, position: int) -> int:
    return struct.unpack(form, host.pread(file.fileno(), struct.calcsize(form), position))[0]


def check_record_counts(file: IO[bytes]) -> None:
    """Refuse counts of metadata records that can't fit in the file: laspy would try them all, for hours."""
    start, size = host.pread(file.fileno(), 247, 0), os.fstat(file.fileno()).st_size
    if not start.startswith(b"LASF"):
        raise ValueError("it doesn't start with LASF")
    [records] = struct.unpack_from("<I", start, 100)
    offset, extended = struct.unpack_from("<QI", start, 235) if start[25] >= 4 else (0, 0)
    if records * _VLR_BYTES > size or (extended and offset + extended * _EVLR_BYTES > size):
        raise ValueError("the header lists records beyond its end")


def point_count(file: IO[bytes], header: Any, has_threads: bool) -> int:
    """Return the number of points, or refuse a file whose header and contents disagree on it."""
    promised = header.point_count or _number(file, "<I", 107)  # some writers of 1.4 fill in only the legacy count
    start, size = header.offset_to_point_data, os.fstat(file.fileno()).st_size
    after = header.start_of_first_evlr if header.number_of_evlrs else 0, header.start_of_waveform_data_packet_record
    stop = min([size, *(position for position in after if position >= start)])
    if header.are_points_compressed:
        _check_compressed(file, header, promised, stop, has_threads)
        return promised
    present = max(stop - start, 0) // header.point_format.size
    end = start + promised * header.point_format.size
    is_padded = promised and 0 < stop - end < _MAX_PADDING and not any(host.pread(file.fileno(), stop - end, end))
    if present != promised and not is_padded:
        raise miscounted(promised, f"{present:,}")
    return promised


def miscounted(promised: int, present: str) -> InputError:
    return InputError(
        f"the header promises {promised:,} points, but the file has {present}; "
        "it is cut short or unfinished, so get a fresh copy"
    )


def _check_compressed(file: IO[bytes], header: Any, promised: int, stop: int, has_threads: bool) -> None:
    """A LAZ has the position of its table of chunks, the chunks, and the table. A chunk starts with a plain record."""
    lazrs, record_bytes = import_extra("lazrs", "las"), header.point_format.size
    start = header.offset_to_point_data + 8
    table = _number(file, "<q", start - 8) if start <= stop else 0
    has_table = start <= table <= stop - 8 and _number(file, "<I", table + 4) <= stop
    settings = header.vlrs.get("LasZipVlr")[0].record_data
    if not has_table or settings[0] not in (_POINTWISE, _LAYERED):
        if not promised and stop - start >= record_bytes:
            raise miscounted(promised, "more")
        return
    laz = lazrs.LazVlr(settings)
    file.seek(start - 8)
    chunks = lazrs.read_chunk_table(file, laz)
    file.seek(start - 8)
    if laz.uses_variable_size_chunks():
        present = sum(points for points, _ in chunks)
    else:
        sizes = [size for _, size in chunks if size >= record_bytes] or [0]
        before, last = (len(sizes) - 1) * laz.chunk_size(), start + sum(sizes[:-1])
        if not sizes[-1]:
            present = 0
        elif settings[0] == _LAYERED:
            present = before + _number(file, "<I", last + record_bytes)
        elif not before < promised <= before + laz.chunk_size():
            raise miscounted(promised, "more" if promised <= before else "fewer")
        else:
            # Such a chunk doesn't say how full it is. Finding out takes time, so there must be grounds for doubt.
            is_doubtful = has_threads and sum(header.number_of_points_by_return) != promised
            if is_doubtful and _decodes(host.pread(file.fileno(), sizes[-1] - 1, last), promised - before, settings):
                raise miscounted(promised, "more")
            present = promised
    if present != promised:
        raise miscounted(promised, f"{present:,}")


def _decodes(data: bytes, points: int, settings: bytes) -> bool:
    """Tell whether `data` is enough for so many points. All the points of a chunk need its very last byte."""
    lazrs = import_extra("lazrs", "las")
    records = bytearray(points * lazrs.LazVlr(settings).item_size())
    try:
        lazrs.decompress_points_with_chunk_table(data, settings, records, [(points, len(data))])
    except lazrs.LazrsError:
        return False
    return True
