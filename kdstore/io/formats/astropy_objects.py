"""A Table or one of its rows, a SkyCoord or a frame, an EarthLocation, or a FITS table in memory."""

import io
from typing import Any

from kdstore.common.units import is_astropy
from kdstore.io import tables
from kdstore.io.formats import catalogue
from kdstore.io.formats.fits import hdus_part
from kdstore.io.model import ReadRequest, TablePart


def part_of(item: Any, request: ReadRequest) -> TablePart:
    if is_astropy(item, "Table", "Row"):
        return catalogue.table_part(item, request)._replace(single=is_astropy(item, "Row"))
    if is_astropy(item, "FITS_rec", "BinTableHDU", "TableHDU"):
        return hdus_part(_as_stored(item), None, request)
    part = tables.table_part({"position": item}, request.chunk_bytes)
    return part._replace(declared=catalogue.position_in(part.names, ()))


def _as_stored(table: Any) -> Any:
    """Write a FITS table to memory, and open that. Until it is written, its stored values may be out of date."""
    from astropy.io import fits

    file = io.BytesIO()
    hdu = fits.BinTableHDU(table) if isinstance(table, fits.FITS_rec) else table
    hdu.writeto(file, output_verify="ignore")
    return fits.HDUList.fromstring(file.getvalue())
