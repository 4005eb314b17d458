"""Nameless files for rows that don't fit in memory. They vanish by themselves, even after a kill."""

import bisect
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from kdstore.system import disk
from kdstore.system.mapping import DONT_NEED, FileMap
from kdstore.tree.rows import Rows, join

Ticket = Callable[[], Any]  # gives back what was put, as a view of the file


class Shelf:
    def __init__(self, folder: str | None) -> None:
        self._doing = f"spill rows to {folder}"
        with disk.explained(self._doing):
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self.size = 0
        self._mapping: FileMap | None = None

    def put(self, value: Any) -> Ticket:
        """Store an array or an Arrow table. A range or None takes no room, and is simply kept."""
        if value is None or isinstance(value, range):
            return lambda: value
        if isinstance(value, np.ndarray):
            return self._put_array(value)
        import pyarrow as pa

        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, value.schema) as writer:
            writer.write_table(value)
        encoded = self._put_array(np.frombuffer(stream.getvalue(), np.uint8))
        return lambda: pa.ipc.open_stream(pa.py_buffer(encoded())).read_all()

    def put_rows(self, rows: Rows) -> Callable[[], Rows]:
        tickets = [self.put(field) for field in rows]
        return lambda: Rows(*(ticket() for ticket in tickets))

    def _put_array(self, array: np.ndarray) -> Ticket:
        shape, dtype, offset = array.shape, array.dtype, self.size + -self.size % 64
        with disk.explained(self._doing):
            disk.write(self._file.fileno(), array.reshape(-1).view(np.uint8), offset)
        self.size = offset + array.nbytes
        return lambda: self._mapped().view(offset, shape, dtype)

    def _mapped(self) -> FileMap:
        if self._mapping is None or self._mapping.size < self.size:
            with disk.explained(self._doing):
                self._mapping = FileMap(self._file.fileno(), 0, self.size)
        return self._mapping

    def forget(self) -> None:
        """Drop the pages read so far from this process. They come back if they are read again."""
        if self._mapping is not None:
            self._mapping.advise(DONT_NEED)

    def shrink(self, size: int) -> None:
        """Give up all that was put since the shelf had this size. No view of it may be used again."""
        with disk.explained(self._doing):
            disk.truncate(self._file.fileno(), size)
        self.size = size

    def close(self) -> None:
        self._file.close()
        self._mapping = None


class SortedRuns:
    """Chunks on a shelf, each sorted by a small key, so that a range of keys can be collected from them all."""

    def __init__(self, folder: str | None) -> None:
        self.shelf = Shelf(folder)
        self._runs: list[tuple[int, Ticket, Callable[[], Rows]]] = []

    def add(self, starts: np.ndarray, rows: Rows) -> None:
        """Key `i` owns the rows `starts[i]:starts[i + 1]`."""
        ids = rows.id_array()
        base = int(ids.min())
        offsets = (ids - base).astype(np.uint32 if ids.max() - base < 2**32 else np.int64)
        run = (base, self.shelf.put(starts), self.shelf.put_rows(rows._replace(ids=offsets)))
        bisect.insort(self._runs, run, key=lambda run: run[0])  # so that equal points stay in id order

    def collect(self, low: int, high: int) -> tuple[np.ndarray, Rows]:
        """Return the rows with keys from `low` up to `high`, and how many each chunk had of each key."""
        sizes, chunks = [], []
        for base, starts, rows in self._runs:
            edges = starts()[low : high + 1]
            sizes.append(np.diff(edges))
            chunks.append((base, rows().between(edges[0], edges[-1])))
        joined = join([chunk for _, chunk in chunks])
        ids = joined.id_array().astype(np.int64)
        for (base, chunk), stop in zip(chunks, np.cumsum(np.sum(sizes, axis=1)), strict=True):
            ids[stop - chunk.size : stop] += base
        self.shelf.forget()
        return np.array(sizes), joined._replace(ids=ids)
