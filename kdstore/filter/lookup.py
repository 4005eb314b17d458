"""What a name in a filter means: a stored column, a coordinate, or the ids."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from kdstore.common.messages import show
from kdstore.common.names import unclashed
from kdstore.errors import InputError, UnknownKeyError
from kdstore.tree.segment import Segment
from kdstore.view import View

if TYPE_CHECKING:
    import pyarrow as pa

    from kdstore.filter.expressions import Column

ID = "\0id"  # the index's own ids, under a name that no column has


def lookup_in(view: View) -> Callable[[str], "Column"]:
    import pyarrow as pa

    from kdstore.filter.expressions import Column

    names = [*view.space.axes, *view.columns]

    def lookup(name: str) -> Column:
        if name == "id" and name in names:
            raise InputError(
                f"{show(name)} is ambiguous, since the index has a column of that name; "
                f"write {unclashed(name, names)} for the column, or index_id for the ids that kdstore gave"
            )
        if name in ("id", "index_id") and name not in names:
            return Column(ID, pa.int64())
        try:
            found = view.resolve(name)
        except UnknownKeyError as error:
            raise UnknownKeyError(f"{error}. If it is text, put quotes around it") from None
        return Column(found, view.type_of(found))

    return lookup


def values_at(view: View, segment: Segment, name: str, slots: np.ndarray | slice) -> "pa.Array":
    """Return what `view.values` does, for any name that a lookup gives."""
    from kdstore.common.arrow import from_numpy

    return from_numpy(segment.ids_at(slots)) if name == ID else view.values(segment, name, slots)
