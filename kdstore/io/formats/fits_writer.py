"""Tables as a FITS binary table. Its header needs the rows' count and widths, so they wait in a temporary file."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kdstore.common.arrow import is_text, null_mask, numpy_dtype, raw_bytes, raw_values, whole
from kdstore.common.messages import show
from kdstore.common.units import size_of
from kdstore.errors import InputError, import_extra
from kdstore.io.formats import fits_notes
from kdstore.io.formats.waiting import WaitingColumn, check_padding, waiting
from kdstore.io.model import OutputFile

_BLOCK_BYTES = 2880
_MAX_COLUMNS = 999
_LONGEST_VALUE = 68  # characters of text on one card
_CODES = {"u1": "B", "i2": "I", "i4": "J", "i8": "K", "f4": "E", "f8": "D"}


class _Form(NamedTuple):
    """How a column is stored."""

    code: str
    dtype: np.dtype
    null: int | None = None
    zero: int | None = None
    is_disguised: bool = False  # as a wider type than its own


def write(tables: Iterator[pa.Table], output: OutputFile) -> None:
    fits = import_extra("astropy.io.fits", "astro")
    _check_names(output.schema.names)
    times = [field for field in output.schema if pa.types.is_timestamp(field.type)]
    blank: set[str] = set()  # the columns that have NaN or empty text
    schema = _storable(output.schema.empty_table(), blank).schema
    with waiting((_storable(table, blank) for table in tables), schema, output.path) as columns:
        check_padding(columns, "FITS", 1)
        forms = list(map(_form, columns))
        row = np.dtype([(f"f{place}", form.dtype.newbyteorder(">")) for place, form in enumerate(forms)])
        disguised = [field for field, form in zip(schema, forms, strict=True) if form.is_disguised]
        complete = [column.name for column in columns if column.name in blank and not column.missing]

        header = fits.BinTableHDU().header
        header.update(NAXIS1=row.itemsize, NAXIS2=columns[0].rows, TFIELDS=len(columns))
        units = output.about.output_units(schema.names) if output.about else {}
        spelt = {name: _fits_unit(name, unit) for name, unit in units.items()}
        for number, (column, form) in enumerate(zip(columns, forms, strict=True), 1):
            unit = spelt.get(column.name)
            cards = {"TTYPE": column.name, "TFORM": form.code, "TUNIT": unit, "TNULL": form.null, "TZERO": form.zero}
            header.extend([(f"{key}{number}", value) for key, value in cards.items() if value is not None], strip=False)
        header["LONGSTRN"] = "OGIP 1.0"
        respelt = {name: unit for name, unit in units.items() if unit != spelt[name]}
        header[fits_notes.KEYWORD] = fits_notes.written(output, [*times, *disguised], complete, respelt)
        output.file.write((fits.PrimaryHDU().header.tostring() + header.tostring()).encode("ascii"))

        for pieces in zip(*(column.pieces(row.itemsize) for column in columns), strict=True):
            records = np.empty(len(pieces[0]), row)
            for place, (values, form) in enumerate(zip(pieces, forms, strict=True)):
                records[f"f{place}"] = _stored(values, form)
            output.file.write(records.view(np.uint8).data)
        output.file.write(bytes(-columns[0].rows * row.itemsize % _BLOCK_BYTES))


def _refusal(problem: str) -> InputError:
    return InputError(f"{problem}, which FITS can't hold; write Parquet (.parquet) instead, or leave the column out")


def _fits_on_a_card(text: str) -> bool:
    is_short = 0 < len(text) + text.count("'") <= _LONGEST_VALUE
    return is_short and text.isascii() and text.isprintable() and not text.endswith(" ")


def _check_names(names: list[str]) -> None:
    if len(names) > _MAX_COLUMNS:
        raise InputError(f"FITS holds {_MAX_COLUMNS} columns, not {len(names):,}; write Parquet (.parquet) instead")
    for name in names:
        if not _fits_on_a_card(name):
            raise _refusal(f"column {show(name)} has a name that isn't 1 to {_LONGEST_VALUE} ASCII characters")


def _storable(table: pa.Table, blank: set[str]) -> pa.Table:
    """Return a table with times as text, having checked its text. Columns that seem to have gaps join `blank`."""
    arrays = []
    for name, values in zip(table.column_names, map(whole, table.columns), strict=True):
        if pa.types.is_timestamp(values.type):
            values = pc.replace_substring(values.cast(pa.timestamp(values.type.unit)).cast(pa.large_string()), " ", "T")
            _refuse_any(
                name,
                values,
                pc.invert(pc.match_substring_regex(values, r"^\d{4}-")),
                "a time in no year from 0 to 9999",
            )
        elif is_text(values.type):
            _refuse_any(name, values, pc.invert(pc.ascii_is_printable(values)), "text that isn't printable ASCII")
            _refuse_any(name, values, pc.ends_with(values, " "), "text that ends in a space")
            if pc.min(pc.binary_length(values)).as_py() == 0:
                blank.add(name)
        elif pa.types.is_floating(values.type) and pc.any(pc.is_nan(values)).as_py():
            blank.add(name)
        arrays.append(values.cast(pa.large_string()) if pa.types.is_null(values.type) else values)
    return pa.Table.from_arrays(arrays, names=table.column_names)


def _refuse_any(name: str, values: pa.Array, is_wrong: pa.Array, what: str) -> None:
    if pc.any(is_wrong).as_py():
        raise _refusal(f"column {show(name)} has {what} ({show(values.filter(is_wrong)[0].as_py())})")


def _form(column: WaitingColumn) -> _Form:
    if column.is_text:
        width = max(column.longest, 1)
        return _Form(f"{width}A", np.dtype(f"S{width}"))
    dtype = numpy_dtype(column.type)
    if dtype.kind != "f" and column.missing:
        return _form_with_null(column, dtype)
    if dtype.kind == "b":
        return _Form("L", np.dtype("u1"))
    if code := _CODES.get(dtype.str[1:]):
        return _Form(code, dtype)
    if dtype.kind == "i":  # astropy reads FITS's own signed bytes as floats
        return _Form("I", np.dtype("i2"), is_disguised=True)
    return _Form(_CODES[f"i{dtype.itemsize}"], dtype, zero=1 << (8 * dtype.itemsize - 1))


def _form_with_null(column: WaitingColumn, dtype: np.dtype) -> _Form:
    """Choose a type with a value to spare. Astropy masks neither a null logical nor a null under TZERO."""
    extremes = [end.as_py() or 0 for piece in column.pieces(dtype.itemsize) for end in pc.min_max(piece).values()]
    low, high = min(extremes), max(extremes)
    for name in ("u1", "i2", "i4", "i8"):
        limits = np.iinfo(name)
        if (np.can_cast(dtype, name) or name == "i8") and high <= limits.max:
            ends = (limits.max, limits.min) if name == "u1" else (limits.min, limits.max)
            if spare := [end for end in ends if not low <= end <= high]:
                return _Form(_CODES[name], np.dtype(name), null=spare[0], is_disguised=dtype != name)
    raise _refusal(f"column {show(column.name)} has missing values among integers from {low} to {high}")


def _stored(values: pa.Array, form: _Form) -> np.ndarray:
    if form.dtype.kind == "S":
        starts, data = raw_bytes(pc.ascii_rpad(values.fill_null(""), form.dtype.itemsize, "\0"))
        return data[starts[0] : starts[-1]].view(form.dtype)
    numbers = raw_values(values)
    if form.code == "L":
        return np.where(numbers, np.uint8(ord("T")), np.uint8(ord("F")))
    if form.zero:
        return numbers ^ form.zero
    if values.null_count:
        numbers = numbers.astype(form.dtype)
        numbers[null_mask(values)] = np.nan if form.null is None else form.null
    return numbers


def _fits_unit(name: str, unit: str) -> str:
    """Return a unit as FITS spells it, or else as it was given."""
    from astropy.units import Unit

    spelling = size_of(unit)[0] if size_of(unit) in (("m", 1), ("deg", 1)) else unit
    with contextlib.suppress(ValueError, TypeError), warnings.catch_warnings(action="ignore"):
        spelling = Unit(spelling).to_string("fits") or unit
    if not _fits_on_a_card(spelling):
        raise _refusal(f"column {show(name)} has the unit {show(unit)}")
    return spelling
