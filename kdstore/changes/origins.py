"""The source column: it holds the name of the file that each row came from, and no live name comes twice."""

import os
from typing import Any

import numpy as np

from kdstore.common.messages import show
from kdstore.common.names import find
from kdstore.common.pieces import PIECE_BYTES
from kdstore.errors import InputError
from kdstore.io import Chunk, Layout
from kdstore.io.layout import axis_of
from kdstore.tree.rows import Rows
from kdstore.view import View


def check_name(column: Any, layout: Layout) -> str:
    if not isinstance(column, str) or not column.strip():
        raise InputError(f"source_column must be the name for a column, not {show(column)}")
    if axis_of(column) in map(axis_of, layout.names or ()):
        raise InputError(f"source_column is {show(column)}, which is a coordinate; choose another name")
    return column


class Origins:
    """Fills `column` in the rows of one build or append. `view` has the rows that are there already."""

    def __init__(self, column: str, view: View | None) -> None:
        self._column, self._view = column, view
        self._parts: dict[str, int] = {}  # each name so far, and the part of the input that had it

    def named(self, rows: Rows, chunk: Chunk) -> Rows:
        """Rows from memory or a pipe have no file. Their name is missing, unless they bring the column themselves."""
        import pyarrow as pa

        from kdstore.common.arrow import from_numpy, from_strings

        has_column = rows.columns is not None and find(self._column, rows.columns.column_names) is not None
        if has_column and chunk.file:
            raise InputError(
                f"the column {show(self._column)} of {chunk.file} has the name of the source column; "
                "leave it out with keep, or build with another source_column"
            )
        if has_column:
            return rows
        names = pa.nulls(rows.size, pa.large_string())
        if chunk.file:
            # Partitions often share one name, so a file in a folder goes by its path from there.
            name = os.fsencode(chunk.member or os.path.basename(chunk.file)).decode(errors="backslashreplace")
            self._claim(name, chunk)
            names = from_strings([name]).take(from_numpy(np.zeros(rows.size, np.int64)))
        if rows.columns is None:
            return rows._replace(columns=pa.Table.from_arrays([names], names=[self._column]))
        return rows._replace(columns=rows.columns.append_column(self._column, names))

    def _claim(self, name: str, chunk: Chunk) -> None:
        if self._parts.get(name, chunk.part) != chunk.part:
            raise InputError(
                f"two of the files are named {show(name)}, so {show(self._column)} couldn't tell them apart"
            )
        if name not in self._parts and self._view is not None and self._is_live(self._view, name):
            from kdstore.filter.tokens import equality

            rule = equality(self._column, name)
            raise InputError(
                f"the index has points from {show(name)} already; to put the new ones in their place, "
                f'pass replace="{rule}" (--replace "{rule}")'
            )
        self._parts[name] = chunk.part

    def _is_live(self, view: View, name: str) -> bool:
        import pyarrow.compute as pc

        from kdstore.common.arrow import from_strings

        key, wanted = view.keys[self._column], from_strings([name])[0]
        for segment in view.segments:
            column = segment.column(key)
            for slab in segment.slabs(PIECE_BYTES, [key]) if column.may_hold(name) else ():
                if pc.equal(column.read(segment.open_slots(segment.live_masks, slab)), wanted).true_count:
                    return True
        return False
