"""Stored columns and coordinates as floats, for arithmetic over neighbours."""

from typing import TYPE_CHECKING, Any

import numpy as np

from kdstore.common.messages import show
from kdstore.errors import InputError
from kdstore.view import View

if TYPE_CHECKING:
    import pyarrow as pa


def number_column(view: View, column: Any, purpose: str, instead: str = "") -> str:
    """Return the name of a column or a coordinate, which must hold numbers or bools."""
    from kdstore.filter.expressions import Column

    name = view.resolve(column)
    if Column(name, view.type_of(name)).kind != "number":
        raise InputError(f"{purpose} needs numbers, but {show(name)} holds {view.schema.columns[name]}{instead}")
    return name


def floats_of(values: "pa.Array") -> np.ndarray:
    """Return NaN for each that is missing."""
    from kdstore.common.arrow import null_mask, raw_values

    floats = raw_values(values).astype(np.float64, copy=False)
    return np.where(null_mask(values), np.nan, floats) if values.null_count else floats


def floats_by_id(view: View, name: str, ids: np.ndarray, workers: int) -> np.ndarray:
    return floats_of(view.gather(name, view.locate(ids, workers), len(ids)))


def masked(values: np.ndarray) -> np.ndarray:
    """Return `values`, masked where they are NaN if any is."""
    is_missing = np.isnan(values)
    return np.ma.MaskedArray(values, is_missing) if is_missing.any() else values
