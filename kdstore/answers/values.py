"""A column of numbers as a sink reads it: a float for each numbered slot, with NaN for none."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kdstore.common.messages import show
from kdstore.common.pieces import PIECE_BYTES
from kdstore.common.recent import Recent
from kdstore.errors import InputError
from kdstore.filter.selection import Selection
from kdstore.kernels.arguments import Totals
from kdstore.query.numbers import floats_of, number_column
from kdstore.system import disk, host
from kdstore.system.mapping import FileMap
from kdstore.tree.build.budget import Budget
from kdstore.tree.search.folds import totals_of
from kdstore.tree.search.scope import Scope
from kdstore.view import View

KEPT = 3  # columns for each commit, and sets of totals for each column
KEPT_SHARE = 1 / 8  # of the budget. A larger column goes to a nameless file


class SlotValues:
    """The values are read when they are first needed. A commit keeps the last few columns that were used."""

    def __init__(self, name: str, budget: Budget) -> None:
        self.name, self._budget = name, budget
        self._array: np.ndarray | None = None
        self._totals = Recent[tuple[Scope, int], Totals](KEPT)
        self.looked_up = 0  # values that callers have read one by one instead

    @classmethod
    def of(cls, view: View, column: Any, purpose: str, budget: Budget) -> SlotValues:
        if not isinstance(column, str):
            raise InputError(f"{purpose} needs the name of a column, not {show(column)}; update can store one")
        name = number_column(view, column, purpose)
        return view.recent("values", KEPT).get(name, lambda: cls(name, budget))

    def totals(self, view: View, scope: Scope, selection: Selection, fold: int) -> Totals:
        """`scope` is the selection's, numbered."""
        return self._totals.get((scope, fold), lambda: totals_of(scope, selection.masks(), self.array(view), fold))

    @property
    def is_read(self) -> bool:
        return self._array is not None

    def array(self, view: View) -> np.ndarray:
        if self._array is None:
            count, budget = view.slots, self._budget
            fits = 8 * count <= budget.memory * KEPT_SHARE or budget.folder is None
            self._array = (self._in_memory if fits else self._in_file)(self._pieces(view), count)
        return self._array

    def _pieces(self, view: View) -> Iterator[tuple[int, np.ndarray]]:
        done = 0
        for segment in view.segments:
            for slab in segment.slabs(min(PIECE_BYTES, self._budget.chunk_bytes), view.keys_of([self.name])):
                yield done + slab.start, floats_of(view.values(segment, self.name, slab))
            done += segment.slots

    def _in_memory(self, pieces: Iterator[tuple[int, np.ndarray]], count: int) -> np.ndarray:
        array = np.empty(count)
        for start, values in pieces:
            array[start : start + len(values)] = values
        return array

    def _in_file(self, pieces: Iterator[tuple[int, np.ndarray]], count: int) -> np.ndarray:
        with disk.explained(f"keep a copy of the column {self.name!r} in a temporary file"):
            try:
                file = host.temporary_file(self._budget.folder, buffering=0)
            except OSError:  # a reader may not be allowed to write beside the index
                file = host.temporary_file(buffering=0)
            with file:
                for start, values in pieces:
                    disk.write(file.fileno(), np.ascontiguousarray(values), 8 * start)
                return FileMap(file.fileno(), 0, 8 * count).view(0, (count,), "f8")
