"""A new index's space, from the layout of its points and the arguments of its build."""

from typing import Any

import numpy as np

from kdstore.common import options
from kdstore.common.messages import show
from kdstore.common.units import split_unit
from kdstore.errors import ArgumentError, InputError
from kdstore.io import Layout
from kdstore.kernels.arguments import LARGEST_COORDINATE
from kdstore.store.manifest import Schema

STANDARD = "standard"
SCALES = (1e-100, 1e100)  # the least and the greatest factor


def new_schema(layout: Layout, period: Any, dtype: Any, scale: Any = None) -> Schema:
    """Check a build's arguments, and return its schema but for the columns, their meaning and a standard scale."""
    try:
        dtype = np.dtype(dtype).name
    except TypeError, ValueError, SyntaxError:
        dtype = str(dtype)
    options.choice("dtype", dtype, ("float64", "float32"))
    if layout.space != "flat" and (period is not None or scale is not None or dtype != "float64"):
        raise InputError(
            f"period, scale and float32 are for flat space, but these points are in the {layout.space} space"
        )
    lengths = factors = None
    if period is not None:
        given = _for_each_axis("period", period, layout.dim)
        checked = [options.number("period", length, 1e-100) for length in given]
        lengths = [length if length <= 4 * LARGEST_COORDINATE else None for length in checked]
    if isinstance(scale, str):
        options.choice("scale", scale, (STANDARD,))
    elif scale is not None:
        factors = [options.number("scale", own, SCALES[0]) for own in _for_each_axis("scale", scale, layout.dim)]
        if max(factors) > SCALES[1]:
            raise ArgumentError("scale", f"must be at most {SCALES[1]:g}, not {max(factors):g}")
    names = None if layout.names is None else list(layout.names)
    return Schema(
        layout.space, layout.dim, names, lengths if lengths and any(lengths) else None, dtype, {}, [], scale=factors
    )


def _for_each_axis(name: str, value: Any, dim: int) -> list[Any]:
    if split_unit(value)[1]:
        raise ArgumentError(name, "must be plain numbers, which go with the coordinates as they are given")
    given = list(value) if isinstance(value, list | tuple) or np.ndim(value) else [value] * dim
    if len(given) != dim:
        raise ArgumentError(name, f"must be one number, or one for each of {dim} axes, not {show(value)}")
    return given
