"""Writes the stored rows to a file."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from kdstore import io
from kdstore.errors import InputError
from kdstore.io.output import columns_for, output_format
from kdstore.query.inspection import scan
from kdstore.results import Records
from kdstore.system.access import Access
from kdstore.tree.build.budget import Progress
from kdstore.view import View


def export(
    view: View,
    target: str,
    access: Sequence[Access],
    where: Any,
    columns: Any,
    with_ids: bool,
    progress: Callable[[Progress], object],
) -> int:
    nothing, pieces, done = Records(view, np.empty(0, np.int64)), scan(view, where), 0
    names = columns_for(target, nothing._names(columns), view.space.axes, view.columns)
    with_ids = with_ids and output_format(target).has_ids
    if not (names or with_ids):
        raise InputError("with no ids and no columns there is nothing to write")

    def table(rows: Records) -> pa.Table:
        if with_ids:
            return rows.to_arrow(names)
        return pa.Table.from_arrays([rows.arrow_column(name) for name in names], names=names)

    def tables() -> Iterator[pa.Table]:
        nonlocal done
        for rows in (piece for records in pieces for piece in records.pieces(names)):
            yield table(rows)
            done += len(rows)
            progress(Progress("writing", done, view.live if where is None else None))
        if not done:
            yield table(nothing)

    io.write(tables(), target, access, view.about)
    return done
