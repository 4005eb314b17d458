"""Plain tables: those in memory that declare nothing but the names of their columns.

What the reader does with one depends only on those names. So it can be asked once, and its answer used again.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kdstore.errors import InputError
from kdstore.io.source import Source


def plain_shape(table: Any) -> tuple[tuple[Any, ...], int] | None:
    """Return the names and the number of rows of a dict of arrays, a structured array or a DataFrame.

    A subclass may declare more, and so isn't plain.
    """
    kind = type(table)
    if kind is dict:
        shapes: set[tuple[int, ...]] = {column.shape if type(column) is np.ndarray else () for column in table.values()}
        return (tuple(table), shape[0]) if len(shapes) == 1 and len(shape := shapes.pop()) == 1 else None
    if kind is np.ndarray or kind is np.recarray:
        return (names, len(table)) if (names := table.dtype.names) and table.ndim == 1 else None
    if kind is getattr(sys.modules.get("pandas"), "DataFrame", None):
        return tuple(table.columns.tolist()), len(table.index)
    return None


def coordinate_order(names: Sequence[Any], read: Callable[[Any], Source]) -> list[str]:
    """Return the columns that `read` takes as the coordinates, or none if it does more than copy them.

    It is shown a table whose first row tells of any conversion, and whose second tells where each column has gone.
    """
    if any(type(name) is not str for name in names) or len(set(names)) < len(names):
        return []
    try:
        source = read({name: np.array([1.0, position]) for position, name in enumerate(names)})
        factors, positions = np.concatenate([chunk.points for chunk in source])
    except InputError:
        return []
    return [names[int(position)] for position in positions] if (factors == 1).all() else []


def stacked(table: Any, order: Sequence[str], rows: int) -> np.ndarray | None:
    """Return some columns of a plain table as points, if they are all floats."""
    points = np.empty((rows, len(order)))
    for axis, name in enumerate(order):
        column = table[name]
        if type(column) is not np.ndarray:
            column = getattr(column, "values", None)
        if type(column) is not np.ndarray or column.dtype.char not in "df" or column.ndim != 1:
            return None
        points[:, axis] = column
    return points
