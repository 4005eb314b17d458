"""A table of a FITS file. Astropy maps it, and its stored values are converted here, a chunk at a time.

Astropy's own conversion takes whole columns, and overlooks the nulls of scaled, logical and ASCII ones.
"""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from kdstore.common.units import is_astropy
from kdstore.errors import import_extra
from kdstore.io.columns.types import unsupported
from kdstore.io.formats import catalogue, fits_notes
from kdstore.io.formats.fits_writer import write
from kdstore.io.formats.frames import Frame, frame_in, frame_of
from kdstore.io.mixins import elements
from kdstore.io.model import OpenFile, Part, ReadRequest, TablePart, spans

__all__ = ["read", "write"]

_FRAME_KEYWORDS = ("RADESYS", "RADECSYS", "EQUINOX")
_TIME_SCALES = ("UTC", "TAI", "TT", "TDB", "TCG", "TCB", "UT1", "LOCAL")


def read(opened: OpenFile) -> Part:
    fits = import_extra("astropy.io.fits", "astro")
    with catalogue.parsing("valid FITS"):
        hdus = opened.stack.enter_context(fits.open(opened.file, memmap=True, character_as_bytes=True))
    return hdus_part(hdus, opened.dataset, opened.request)


def hdus_part(hdus: Any, choice: str | None, request: ReadRequest) -> TablePart:
    with catalogue.parsing("valid FITS"):
        names = {place: hdu.name for place, hdu in enumerate(hdus) if is_astropy(hdu, "BinTableHDU", "TableHDU")}
        number = catalogue.chosen_table(names, choice)
        table, header = _MappedTable(hdus[number]), hdus[number].header
        framed = header if any(key in header for key in _FRAME_KEYWORDS) else hdus[0].header
        meta = {key: framed[key] for key in _FRAME_KEYWORDS if key in framed}
        meta["EPOCH"] = header.get("EPOCH", framed.get("EPOCH"))
        meta |= {fits_notes.KEYWORD: header[fits_notes.KEYWORD]} if fits_notes.KEYWORD in header else {}
        head = table.columns(0, 0)
        frames = _frames(hdus[number], head, frame_in(meta))

    def pieces(wanted: Collection[str]) -> Iterator[catalogue.Columns]:
        for start, stop in spans(table.rows, table.row_bytes + 8 * len(wanted), request.chunk_bytes):
            with catalogue.parsing("valid FITS"):
                piece = table.columns(start, stop, wanted)
            yield piece

    part = catalogue.streamed_part(head, pieces, f"FITS table in HDU {number}, {table.rows:,} rows")
    return catalogue.described(part._replace(rows=table.rows, units={**table.units, **part.units}), head, meta, frames)


def _frames(hdu: Any, columns: Collection[str], usual: Frame | None) -> dict[str, Frame]:
    """Return the frame of each column that isn't in ICRS. A column's own keywords replace those of the table."""
    frames: dict[str, Frame | None] = dict.fromkeys(columns, usual)
    for number, name in enumerate(hdu.columns.names, 1):
        if any(own := (hdu.header.get(f"RADE{number}"), hdu.header.get(f"EQUI{number}"))):
            frames[name] = frame_of(*own)
    return {name: frame for name, frame in frames.items() if frame}


class _MappedTable:
    def __init__(self, hdu: Any) -> None:
        self._stored, self._is_ascii = hdu.data.view(np.ndarray), is_astropy(hdu, "TableHDU")
        self.rows, self.row_bytes = len(self._stored), self._stored.itemsize
        self._complete = fits_notes.complete_columns(hdu.header)
        self._has_julian_days = hdu.header.get("JDREF") == 0
        self._mixins = _mixins(hdu)
        self._fields = {field.name: field for field in hdu.columns if field.name.split(".")[0] not in self._mixins}
        self._plain = {name: list(self._plain_columns(name, 0, 0)) for name in self._fields}
        self.units = {
            plain: field.unit
            for name, field in self._fields.items()
            for plain in self._plain[name]
            if field.unit and not self._is_time(field)
        }

    def columns(self, start: int, stop: int, wanted: Collection[str] | None = None) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        for name, plain in self._plain.items():
            if wanted is None or any(some in wanted for some in plain):
                if wanted is not None and _is_ragged(self._fields[name]):
                    raise unsupported(name, "has arrays of varying length")
                columns |= self._plain_columns(name, start, stop)
            else:
                columns |= dict.fromkeys(plain)  # so that a position's parts get the same names as they did in the head
        return columns | {name: column[start:stop] for name, column in self._mixins.items()}

    def _is_time(self, field: Any) -> bool:
        """Tell whether a column has astropy's form of times: two numbers that add up to a Julian day."""
        return self._has_julian_days and field.format == "2D" and field.coord_type in _TIME_SCALES

    def _plain_columns(self, name: str, start: int, stop: int) -> dict[str, Any]:
        field, stored = self._fields[name], self._stored[name][start:stop]
        if _is_ragged(field):
            return {name: None}
        if self._is_time(field):
            return {name: _times(stored, field.coord_type)}
        values, missing = _from_ascii(stored, field) if self._is_ascii else _from_binary(stored, field)
        if name not in self._complete and missing.any():
            values = np.ma.MaskedArray(values, missing)
        return {plain: _as_text(some) for plain, some in elements(name, values, self._fields).items()}


def _is_ragged(field: Any) -> bool:
    return field.format.format in ("P", "Q")


def _mixins(hdu: Any) -> dict[str, Any]:
    """Return the columns that astropy wrote as several, as it does a SkyCoord. Only it can join them again."""
    split = {name.partition(".")[0] for name in hdu.columns.names if "." in name}
    if not split or "--BEGIN-ASTROPY-SERIALIZED-COLUMNS--" not in list(hdu.header.get("COMMENT", ())):
        return {}
    from astropy.table import Table

    return {name: column for name, column in Table.read(hdu).columns.items() if name in split}


def _from_binary(stored: np.ndarray, field: Any) -> tuple[np.ndarray, np.ndarray | np.bool]:
    """Return a column's values, and which are missing."""
    code = field.format.format
    if code == "A":
        text = np.strings.rstrip(stored)
        return text, text == b""
    if code == "L":
        return stored == ord("T"), stored == 0
    if code == "X":
        bits = np.unpackbits(stored.reshape(len(stored), *stored.shape[1:] or [1]), axis=1, count=field.format.repeat)
        return (bits[:, 0] if field.format.repeat == 1 else bits).view(bool), np.False_
    stored = stored.astype(stored.dtype.newbyteorder("="))
    values = _scaled(stored, field)
    if stored.dtype.kind in "fc":
        return values, np.isnan(stored)
    if not isinstance(field.null, int):
        return values, np.False_
    # The standard compares TNULL with what is stored, but astropy writes that of an unsigned column as a value.
    # Other writers choose an end of the range, which is negative or the largest.
    is_value = values.dtype.kind == "u" and field.null >= 0 and field.null != np.iinfo(stored.dtype).max
    return values, (values if is_value else stored) == field.null


def _from_ascii(stored: np.ndarray, field: Any) -> tuple[np.ndarray, np.ndarray]:
    text = np.strings.strip(stored)
    missing = (text == b"") | (text == str(field.null or "").strip().encode())
    if field.format.format == "A":
        return text, missing
    text = np.where(missing, b"0", text)
    if field.format.format == "I" or not len(text):
        return _scaled(text.astype(np.int64 if field.format.format == "I" else np.float64), field), missing
    numbers = np.strings.replace(text, b"D", b"E").astype(np.float64)
    numbers[np.strings.find(text, b".") < 0] /= 10.0 ** (field.format.precision or 0)  # as in Fortran, it is implied
    return _scaled(numbers, field), missing | np.isnan(numbers)


def _scaled(stored: np.ndarray, field: Any) -> np.ndarray:
    """Apply TSCAL and TZERO. Integers that are only shifted stay exact."""
    scale, zero, size = 1 if field.bscale in (None, "") else field.bscale, field.bzero or 0, stored.itemsize
    if scale == 1 and zero == 0:
        return stored
    if scale == 1 and stored.dtype.kind in "iu":
        sign_bit = 1 << (8 * size - 1)
        if zero == (sign_bit if stored.dtype.kind == "i" else -sign_bit):
            return (stored.view(f"u{size}") ^ sign_bit).view(f"{'u' if zero > 0 else 'i'}{size}")
        if zero == int(zero) and abs(zero) < 2**62:
            return stored.astype(np.int64) + int(zero)
    return stored.astype(np.float64) * scale + zero


def _as_text(values: np.ndarray) -> Any:
    """Return bytes as Arrow's, which ends each at its first zero byte as FITS does, and other columns as they are."""
    if values.dtype.kind != "S" or values.ndim != 1 or not len(values):
        return values
    return pa.array(np.ma.getdata(values), pa.binary(), mask=np.ma.getmaskarray(values))


def _times(days: np.ndarray, scale: str) -> Any:
    from astropy.time import Time

    whole, part = np.ma.masked_invalid(days.astype(np.float64)).T
    return Time(whole, part, format="jd", scale=scale.lower())
