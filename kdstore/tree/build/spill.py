"""Nameless files for rows that don't fit in memory. They vanish by themselves, even after a kill."""

import bisect
import os
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from kdstore.common.aligned import CACHE_LINE
from kdstore.store.drafts import Draft
from kdstore.store.groups import Group
from kdstore.store.manifest import Entry
from kdstore.system import disk, host
from kdstore.system.mapping import DONT_NEED, FileMap
from kdstore.tree.rows import Rows, join

Ticket = Callable[[], Any]  # gives back what was put, as a view of the file


class Shelf:
    """Keeps things in memory while they fit in `room` bytes, and in a file in `folder` after, if there is a folder."""

    def __init__(self, folder: str | None, room: float = 0) -> None:
        self._folder, self._room, self._doing = folder, room, f"spill rows to {folder}"
        self._file: IO[bytes] | None = None
        self.size = 0
        self._mapping: FileMap | None = None

    def _fits(self, nbytes: int) -> bool:
        if nbytes > self._room and self._folder is not None:
            return False
        self._room -= nbytes
        return True

    def _reserve(self, nbytes: int) -> int:
        offset = self.size + -self.size % CACHE_LINE
        self.size = offset + nbytes
        return offset

    @property
    def _descriptor(self) -> int:
        if self._file is None:
            self._file = host.temporary_file(self._folder, buffering=0)
        return self._file.fileno()

    def put(self, value: Any) -> Ticket:
        """Store an array or an Arrow table. A range or None takes no room, and is simply kept."""
        if self._fits(getattr(value, "nbytes", 0)):
            return lambda: value
        if isinstance(value, np.ndarray):
            return self._put_array(value)
        import pyarrow as pa

        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, value.schema) as writer:
            writer.write_table(value)
        encoded = self._put_array(np.frombuffer(stream.getvalue(), np.uint8))
        return lambda: pa.ipc.open_stream(pa.py_buffer(encoded())).read_all()

    def put_group(self, draft: Draft) -> Group:
        if self._fits(draft.nbytes):
            return Group.in_memory(draft)
        shapes = draft.shapes_with_checksums()
        entry = Entry(draft.facts, {name: shape.place(self._reserve(shape.nbytes)) for name, shape in shapes.items()})
        with disk.explained(self._doing):
            draft.write(lambda name, offset, data: disk.write(self._descriptor, data, entry.offset(name) + offset))
            return Group.mapped(
                self._descriptor, os.fstat(self._descriptor), draft.name, entry, f"a temporary file in {self._folder}"
            )

    def put_rows(self, rows: Rows) -> Callable[[], Rows]:
        tickets = [self.put(field) for field in rows]
        return lambda: Rows(*(ticket() for ticket in tickets))

    def _put_array(self, array: np.ndarray) -> Ticket:
        shape, dtype, offset = array.shape, array.dtype, self._reserve(array.nbytes)
        with disk.explained(self._doing):
            disk.write(self._descriptor, array.reshape(-1).view(np.uint8), offset)
        return lambda: self._mapped().view(offset, shape, dtype)

    def _mapped(self) -> FileMap:
        if self._mapping is None or self._mapping.size < self.size:
            with disk.explained(self._doing):
                self._mapping = FileMap(self._descriptor, 0, self.size)
        return self._mapping

    def forget(self) -> None:
        """Drop the pages read so far from this process. They come back if they are read again."""
        if self._mapping is not None:
            self._mapping.advise(DONT_NEED)

    def shrink(self, size: int) -> None:
        """Give up all that was put since the shelf had this size. No view of it may be used again."""
        if host.PINS_MAPPED_FILES:  # so the space comes back only when the shelf is closed
            return
        with disk.explained(self._doing):
            disk.truncate(self._descriptor, size)
        self.size = size

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._mapping = None


class SortedRuns:
    """Chunks on a shelf, each sorted by a small key, so that a range of keys can be collected from them all."""

    def __init__(self, shelf: Shelf) -> None:
        self.shelf = shelf
        self._runs: list[tuple[int, Ticket, Callable[[], Rows]]] = []

    def add(self, starts: np.ndarray, rows: Rows) -> None:
        """Key `i` owns the rows `starts[i]:starts[i + 1]`."""
        ids = rows.id_array()
        base = int(ids.min())
        offsets = (ids - base).astype(np.uint32 if ids.max() - base < 2**32 else np.int64)
        run = (base, self.shelf.put(starts), self.shelf.put_rows(rows._replace(ids=offsets)))
        bisect.insort(self._runs, run, key=lambda run: run[0])  # so that equal points stay in id order

    def collect(
        self, low: int, high: int, prepare: Callable[[Rows], Rows] = lambda rows: rows
    ) -> tuple[np.ndarray, Rows]:
        """Return the rows with keys from `low` up to `high`, and how many each chunk had of each key.

        `prepare` gives the chunks' columns the same types, if they may differ.
        """
        sizes: list[np.ndarray] = []
        chunks: list[Rows] = []
        for base, starts, rows in self._runs:
            edges = starts()[low : high + 1]
            sizes.append(np.diff(edges))
            if chunks and edges[0] == edges[-1]:  # as most are, if the rows came in order
                continue
            chunk = rows().between(edges[0], edges[-1])
            chunks.append(prepare(chunk._replace(ids=np.add(chunk.ids, base, dtype=np.int64))))
        joined = join(chunks)
        self.shelf.forget()
        return np.array(sizes), joined
