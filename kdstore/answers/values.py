"""A column of numbers as a sink reads it: a float for each numbered slot, with NaN for none."""

import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from kdstore.common.pieces import PIECE_BYTES
from kdstore.query.numbers import floats_of, number_column
from kdstore.system import disk
from kdstore.system.mapping import FileMap
from kdstore.tree.build.budget import Budget
from kdstore.view import View

KEPT_SHARE = 1 / 4  # of the budget. A larger column goes to a nameless file


class SlotValues:
    """The values are read when they are first needed. A commit keeps the last column that was used."""

    def __init__(self, name: str, budget: Budget) -> None:
        self.name, self._budget = name, budget
        self._array: np.ndarray | None = None
        self.derived: dict[Any, Any] = {}  # for what is worked out from them
        self.looked_up = 0  # values that callers have read one by one instead

    @classmethod
    def of(cls, view: View, column: Any, purpose: str, budget: Budget) -> "SlotValues":
        name, kept = number_column(view, column, purpose), view.cache.get("values")
        if kept is None or kept.name != name:
            kept = view.cache["values"] = cls(name, budget)
        return kept

    @property
    def is_read(self) -> bool:
        return self._array is not None

    def array(self, view: View) -> np.ndarray:
        if self._array is None:
            count, budget = sum(segment.slots for segment in view.segments), self._budget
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
                file = tempfile.TemporaryFile(dir=self._budget.folder, buffering=0)  # noqa: SIM115
            except OSError:  # a reader may not be allowed to write beside the index
                file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            with file:
                for start, values in pieces:
                    disk.write(file.fileno(), np.ascontiguousarray(values), 8 * start)
                return FileMap(file.fileno(), 0, 8 * count).view(0, (count,), "f8")
