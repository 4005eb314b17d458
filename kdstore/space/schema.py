"""A new index's space, from the layout of its points and the arguments of its build."""

from typing import Any

import numpy as np

from kdstore.common import options
from kdstore.common.messages import show
from kdstore.errors import ArgumentError, InputError
from kdstore.io import Layout
from kdstore.kernels.arguments import LARGEST_COORDINATE
from kdstore.store.manifest import Schema


def new_schema(layout: Layout, period: Any, dtype: Any) -> Schema:
    """Check a build's arguments, and return its schema but for the columns."""
    try:
        dtype = np.dtype(dtype).name
    except (TypeError, ValueError, SyntaxError):
        dtype = str(dtype)
    options.choice("dtype", dtype, ("float64", "float32"))
    if layout.space != "flat" and (period is not None or dtype != "float64"):
        raise InputError(f"period and float32 are for flat space, but these points are in the {layout.space} space")
    lengths = None
    if period is not None:
        given = list(period) if isinstance(period, list | tuple) or np.ndim(period) else [period] * layout.dim
        if len(given) != layout.dim:
            raise ArgumentError(
                "period", f"must be one length, or one for each of {layout.dim} axes, not {show(period)}"
            )
        checked = [options.number("period", length, 1e-100) for length in given]
        lengths = [length if length <= 4 * LARGEST_COORDINATE else None for length in checked]
    names = None if layout.names is None else list(layout.names)
    return Schema(layout.space, layout.dim, names, lengths if lengths and any(lengths) else None, dtype, {}, [])
