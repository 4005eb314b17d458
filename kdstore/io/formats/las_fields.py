"""Which field of a LAS record each column goes to, and the refusal of values that it can't hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from kdstore.common.arrow import null_mask, numpy_dtype, raw_values
from kdstore.common.messages import show
from kdstore.common.names import find
from kdstore.errors import InputError
from kdstore.io.formats.las_grids import is_off_grid, steps_of
from kdstore.io.las_facts import Facts

_MAX_NAME_BYTES, _MAX_EXTRA_FIELDS = 32, 341
_LEAVE_OUT = "leave it out with columns (--columns), or write .parquet"


@dataclass
class Field:
    """Where one column goes. `item` is its place in a field of `count` numbers."""

    column: str
    name: str
    dtype: np.dtype
    place: str  # as errors call it
    way_out: str = f"correct it, {_LEAVE_OUT}"
    bits: int | None = None  # if it shares a byte
    grid: Sequence[float] | None = None
    item: int = 0
    count: int = 1
    description: str = ""
    is_extra: bool = False
    no_data: Any = None  # what stands for a missing value in extra bytes
    declares_no_data: bool = False  # from the source, or from the first missing value on
    has_no_data_as_value: bool = False

    def encoded(self, column: pa.Array) -> np.ndarray:
        """Return a column as the field's own numbers."""
        values, missing = raw_values(column), null_mask(column) if column.null_count else None
        if missing is not None and not self.is_extra:
            raise self._refusal("a missing value", "which can't be missing")
        raw = self._exactly(values if missing is None else values[~missing])
        if self.is_extra:
            self.declares_no_data |= missing is not None
            self.has_no_data_as_value |= bool((raw == self.no_data).any())
            if self.declares_no_data and self.has_no_data_as_value:
                value = self.no_data * self.grid[0] + self.grid[1] if self.grid else self.no_data
                raise self._refusal(f"the value {value}", "where that marks a missing value")
        if missing is None:
            return raw
        filled = np.full(len(values), self.no_data, self.dtype)
        filled[~missing] = raw
        return filled

    def _exactly(self, values: np.ndarray) -> np.ndarray:
        is_whole = self.dtype.kind != "f"
        numbers = values.view(np.uint8) if values.dtype == bool else values
        with np.errstate(invalid="ignore", over="ignore"):
            if self.grid:
                numbers = steps_of(values, self.grid) if is_whole else (values - self.grid[1]) / self.grid[0]
            if is_whole and len(numbers) and (self.bits or numbers.dtype != self.dtype):
                self._check_range(values, numbers)
            raw = numbers.astype(self.dtype, copy=False)
            if self.grid:
                wrong = is_off_grid(values, numbers if is_whole else raw.astype(float), self.grid)
            elif raw is numbers:
                return raw
            else:
                wrong = raw.astype(numbers.dtype) != numbers
        if wrong.any() and (wrong := wrong & ~np.isnan(values)).any():
            steps = f"steps of {self.grid[0]} from {self.grid[1] + 0}" if self.grid else f"{self.dtype} values"
            raise self._refusal(f"the value {values[wrong.argmax()]}", f"which holds only {steps}")
        return raw

    def _check_range(self, values: np.ndarray, numbers: np.ndarray) -> None:
        low, high = (0, 2**self.bits - 1) if self.bits else (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
        if low <= numbers.min().item() and numbers.max().item() <= high:
            return
        value = values[numbers.argmax() if low <= numbers.min().item() else numbers.argmin()]
        ends = [end * self.grid[0] + self.grid[1] if self.grid else end for end in (low, high)]
        raise self._refusal(f"the value {value}", f"which runs from {ends[0]:.15g} to {ends[1]:.15g}")

    def _refusal(self, arrived: str, limit: str) -> InputError:
        return InputError(f"{show(self.column)} has {arrived}, but goes to {self.place}, {limit}; {self.way_out}")


def check_types(schema: pa.Schema, names: Sequence[str]) -> None:
    for name in names:
        kind = schema.field(name).type
        if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
            holds = "times" if pa.types.is_timestamp(kind) else "text"
            raise InputError(f"column {show(name)} holds {holds}, but LAS holds only numbers; {_LEAVE_OUT}")


def coordinate_field(column: str, axis: str, grid: Sequence[float], is_own_grid: bool) -> Field:
    way_out = "round the coordinates before you index them, as to millimetres, or write .parquet"
    if is_own_grid:
        way_out = "leave such points out with where (--where), or write .parquet, an index of which gets a new LAS grid"
    return Field(column, axis.upper(), np.dtype("i4"), f"LAS's {axis}", way_out, grid=grid)


def fields_for(schema: pa.Schema, names: Sequence[str], point_format: Any, definitions: Facts) -> list[Field]:
    """Return a field for each of the columns `names`: the format's own of that name, or else extra bytes."""
    standard = {}
    for dimension in list(point_format.standard_dimensions)[3:]:
        if (column := find(dimension.name, names)) is not None:
            bits = dimension.num_bits if dimension.num_bits < 8 else None
            place = f"a field of point format {point_format.id}"
            standard[column] = Field(column, dimension.name, dimension.dtype or np.dtype("u1"), place, bits=bits)
    others = [name for name in names if name not in standard]
    extras = [_extra(name, numpy_dtype(schema.field(name).type), definitions, others) for name in others]
    taken = {"x", "y", "z", *point_format.dimension_names, *point_format.dtype().names}
    for field in extras:
        if field.name in taken or not 0 < len(field.name.encode()) <= _MAX_NAME_BYTES or "\0" in field.name:
            raise InputError(
                f"LAS can't call a field {show(field.name)}: a name has 1 to {_MAX_NAME_BYTES} bytes, and isn't one "
                f"of LAS's own; store the column under another name, {_LEAVE_OUT}"
            )
    if (count := len({field.name for field in extras})) > _MAX_EXTRA_FIELDS:
        raise InputError(
            f"LAS holds {_MAX_EXTRA_FIELDS} added fields, not {count:,}; choose with columns (--columns), "
            "or write .parquet"
        )
    return [*standard.values(), *extras]


def _extra(column: str, dtype: np.dtype, definitions: Facts, present: Sequence[str]) -> Field:
    """Return extra bytes as the source defined them, or else in the column's own type."""
    own = definitions.get(column, {})
    dtype = np.dtype(own.get("type", "u1" if dtype.kind == "b" else dtype))
    fill = np.nan if dtype.kind == "f" else np.iinfo(dtype).min if dtype.kind == "i" else np.iinfo(dtype).max
    way_out = f"store it under a new name in a wider type (types), {_LEAVE_OUT}"
    field = Field(column, column, dtype, f"extra bytes of {dtype}", way_out, is_extra=True)
    field.no_data, field.declares_no_data = dtype.type(own.get("no_data") or fill), bool(own.get("no_data"))
    if "field" in own:
        field.grid, field.description = own["grid"], own["description"]
        together = sum(definitions.get(name, {}).get("field") == own["field"] for name in present)
        if together == own["count"] > 1 and own["field"] not in present:
            field.name, field.item, field.count = own["field"], own["item"], own["count"]
    return field
