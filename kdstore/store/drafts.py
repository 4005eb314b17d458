"""Groups that are about to be written, and the checksums that they get on the way."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import xxhash

from kdstore.kernels.arguments import PAGE
from kdstore.store.manifest import Shape

CHECKSUMS, PAGE_CHECKSUMS = "checksums", "page_checksums"
BLOCK = 256 << 10
# The bytes under one checksum of each table. A page is quick to read from a cold file, and blocks are quicker to hash.
CHECKED_BYTES = {CHECKSUMS: BLOCK, PAGE_CHECKSUMS: PAGE}
Put = Callable[[str, np.ndarray], None]  # takes the name of an array, and the next stretch of it
Sink = Callable[[str, int, np.ndarray], None]  # takes the name of an array, an offset in it, and bytes


class Draft(NamedTuple):
    """A group whose sizes are known, so that it can be given its room before any of its contents exist."""

    name: str
    facts: dict[str, Any]
    shapes: dict[str, Shape]
    fill: Callable[[Put], None]  # makes the contents, once
    is_for_file: bool = True

    @property
    def nbytes(self) -> int:
        return sum(shape.nbytes for shape in self.shapes.values())

    @property
    def _tables(self) -> dict[str, int]:
        """Only a large group in a file needs a checksum for each page."""
        return CHECKED_BYTES if self.is_for_file and self.nbytes > BLOCK else {CHECKSUMS: BLOCK}

    def shapes_with_checksums(self) -> dict[str, Shape]:
        counts = {
            table: sum(shape.blocks(size) for shape in self.shapes.values()) for table, size in self._tables.items()
        }
        return self.shapes | {table: Shape("<u8", (count,)) for table, count in counts.items()}

    def write(self, sink: Sink) -> None:
        """Make the contents, and pass them and then their checksums to `sink`."""
        tables, written = self._tables, dict.fromkeys(self.shapes, 0)
        sums = {
            name: {table: _Sums(shape, size) for table, size in tables.items()} for name, shape in self.shapes.items()
        }

        def put(name: str, piece: np.ndarray) -> None:
            data, offset = as_bytes(piece), written[name]
            written[name] += len(data)
            assert piece.dtype == self.shapes[name].dtype and written[name] <= self.shapes[name].nbytes
            if len(data):
                for own in sums[name].values():
                    own.update(data.data, offset)
                sink(name, offset, data)

        self.fill(put)
        assert all(written[name] == shape.nbytes for name, shape in self.shapes.items())
        for table in tables if self.nbytes else ():
            sink(table, 0, as_bytes(np.concatenate([own[table].digests for own in sums.values()])))


class _Sums:
    """The checksum of each `size` bytes of one array, which comes in pieces of any length."""

    def __init__(self, shape: Shape, size: int) -> None:
        self.digests, self._size, self._end = np.empty(shape.blocks(size), "<u8"), size, shape.nbytes
        self._begun = xxhash.xxh3_64()  # of the bytes since the last whole stretch

    def update(self, data: memoryview, offset: int) -> None:
        size, digest = self._size, xxhash.xxh3_64_intdigest
        head = -offset % size
        self._begun.update(data[:head])
        if head > len(data) and offset + len(data) < self._end:
            return
        if head:
            self.digests[offset // size] = self._begun.intdigest()
            self._begun.reset()
        stop = len(data) if offset + len(data) == self._end else len(data) - size + 1
        starts, first = range(head, stop, size), (offset + head) // size
        self.digests[first : first + len(starts)] = [digest(data[start : start + size]) for start in starts]
        self._begun.update(data[head + len(starts) * size :])


def as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
