"""Groups that are about to be written, and the checksums that they get on the way."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import xxhash

from kdstore.store.manifest import Shape

CHECKSUMS = "checksums"
Put = Callable[[str, np.ndarray], None]  # takes the name of an array, and the next stretch of it
Sink = Callable[[str, int, np.ndarray], None]  # takes the name of an array, an offset in it, and bytes


class Draft(NamedTuple):
    """A group whose sizes are known, so that it can be given its room before any of its contents exist."""

    name: str
    facts: dict[str, Any]
    shapes: dict[str, Shape]
    fill: Callable[[Put], None]  # makes the contents, once

    @property
    def nbytes(self) -> int:
        return sum(shape.nbytes for shape in self.shapes.values())

    def shapes_with_checksums(self) -> dict[str, Shape]:
        return {**self.shapes, CHECKSUMS: Shape("<u8", (sum(shape.blocks for shape in self.shapes.values()),))}

    def write(self, sink: Sink) -> None:
        """Make the contents, and pass them and then their checksums to `sink`."""
        sums = {name: _BlockSums(shape) for name, shape in self.shapes.items()}

        def put(name: str, piece: np.ndarray) -> None:
            data, offset = as_bytes(piece), sums[name].size
            assert piece.dtype == self.shapes[name].dtype and offset + len(data) <= self.shapes[name].nbytes
            if len(data):
                sums[name].update(data.data)
                sink(name, offset, data)

        self.fill(put)
        assert all(sums[name].size == shape.nbytes for name, shape in self.shapes.items())
        if tables := [array.finish() for array in sums.values()]:
            sink(CHECKSUMS, 0, as_bytes(np.concatenate(tables)))


class _BlockSums:
    def __init__(self, shape: Shape) -> None:
        self.size, self._block = 0, shape.block
        self._digests = np.empty(shape.blocks, "<u8")
        self._begun = b""  # the start of a block that the next piece will go on with

    def update(self, data: memoryview) -> None:
        block, digest, done = self._block, xxhash.xxh3_64_intdigest, self.size // self._block
        self.size += len(data)
        head = -len(self._begun) % block
        self._begun += data[:head]
        if len(self._begun) == block:
            self._digests[done], self._begun, done = digest(self._begun), b"", done + 1
        starts = range(head, len(data) - block + 1, block)
        self._digests[done : done + len(starts)] = [digest(data[start : start + block]) for start in starts]
        self._begun += data[head + len(starts) * block :]

    def finish(self) -> np.ndarray:
        if self._begun:
            self._digests[-1] = xxhash.xxh3_64_intdigest(self._begun)
        return self._digests


def as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
