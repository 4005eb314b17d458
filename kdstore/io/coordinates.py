"""The coordinate columns of a batch, in whatever form they came, as points."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from kdstore.common.messages import show
from kdstore.errors import InputError
from kdstore.io.arrays import as_array, to_float64
from kdstore.io.layout import AXES
from kdstore.io.model import AngleAxis, Layout, RowNamer


def points_of(
    columns: Mapping[str, Any], layout: Layout, units: Sequence[str | None], name_row: RowNamer, skip_invalid: bool
) -> np.ndarray:
    """Return the columns that `layout` names as float64, still in their declared `units`."""
    axes = []
    for position, name in enumerate(layout.names or ()):
        angle = None if layout.space == "flat" else AngleAxis(AXES[layout.space][position], units[position])
        axes.append(_numbers(name, columns[name], angle, name_row, skip_invalid))
    points = np.empty((len(axes[0]), len(axes)))
    for position, numbers in enumerate(axes):
        points[:, position] = numbers
    return points


def _numbers(name: str, column: Any, angle: AngleAxis | None, name_row: RowNamer, skip_invalid: bool) -> np.ndarray:
    if type(column) in (list, tuple, range) or isinstance(getattr(column, "dtype", None), np.dtype):
        array = as_array(column)
        if array.ndim != 1:
            raise InputError(f"column {show(name)} has the shape {array.shape}, but must be 1-D")
        if array.dtype.kind == "O" and angle and any(isinstance(value, str) for value in array):
            column = [str(value) if isinstance(value, Real) else value for value in array.tolist()]
        elif array.dtype.kind not in "UST":
            return to_float64(array, name_row)
        elif isinstance(column, list | tuple):
            column = array  # in which any numbers among the text are text too
    from kdstore.io.columns.adapters import to_coordinates

    return to_coordinates(name, column, name_row, skip_invalid, angle)
