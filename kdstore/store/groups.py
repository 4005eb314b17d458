"""Groups of arrays, as stored and as about to be written, and their checksums."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash

from kdstore.errors import CorruptIndexError
from kdstore.store.manifest import Entry, State
from kdstore.system.mapping import NORMAL, RANDOM, FileMap

CHECKSUMS = "checksums"
BLOCK = 256 << 10  # bytes under one checksum
COPY_PIECE = 8 << 20
WORTH_READING_AHEAD = 256 << 10  # bytes. In a smaller group, the system would mostly read its neighbours


class Shape(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.shape)


class Draft(NamedTuple):
    """A group to be written. Its sizes are known, but its contents are made as they are consumed."""

    name: str
    facts: dict[str, Any]
    shapes: dict[str, Shape]
    pieces: Iterable[tuple[str, np.ndarray]]  # each continues the array that it names

    def shapes_with_checksums(self) -> dict[str, Shape]:
        blocks = sum(-(-shape.nbytes // BLOCK) for shape in self.shapes.values())
        return {**self.shapes, CHECKSUMS: Shape("<u8", (blocks,))}

    def placed_bytes(self) -> Iterator[tuple[str, int, np.ndarray]]:
        """Yield (array, offset in it, bytes) for the whole group, checksums included."""
        sums = {name: _BlockSums() for name in self.shapes}
        for name, piece in self.pieces:
            data, offset = _as_bytes(piece), sums[name].size
            assert piece.dtype == self.shapes[name].dtype and offset + len(data) <= self.shapes[name].nbytes
            if len(data):
                sums[name].update(data)
                yield name, offset, data
        assert all(sums[name].size == shape.nbytes for name, shape in self.shapes.items())
        table = [digest for array in sums.values() for digest in array.finish()]
        yield CHECKSUMS, 0, _as_bytes(np.array(table, "<u8"))


class _BlockSums:
    def __init__(self) -> None:
        self.size = 0
        self._digests: list[int] = []
        self._block = xxhash.xxh3_64()

    def update(self, data: np.ndarray) -> None:
        while len(data):
            room = BLOCK - self.size % BLOCK
            head, data = data[:room], data[room:]
            self._block.update(head.data)
            self.size += len(head)
            if self.size % BLOCK == 0:
                self._digests.append(self._block.intdigest())
                self._block.reset()

    def finish(self) -> list[int]:
        return self._digests + [self._block.intdigest()] * (self.size % BLOCK > 0)


def _as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


@dataclass(eq=False)
class Group:
    """Immutable arrays: views of a mapped file, or in memory."""

    name: str
    entry: Entry
    arrays: dict[str, np.ndarray]
    path: str = "the index"
    mapping: FileMap | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "mapping": None}

    @classmethod
    def in_memory(cls, draft: Draft) -> "Group":
        shapes = draft.shapes_with_checksums()
        data = {name: _aligned_bytes(shape.nbytes) for name, shape in shapes.items()}
        for name, offset, piece in draft.placed_bytes():
            data[name][offset : offset + len(piece)] = piece
        arrays = {name: data[name].view(dtype).reshape(shape) for name, (dtype, shape) in shapes.items()}
        return cls(draft.name, Entry(draft.facts, {name: [*shapes[name], 0] for name in shapes}), arrays)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def damaged(self, what: str) -> CorruptIndexError:
        return CorruptIndexError(f"{self.path} is damaged in /{self.name}: {what}; restore it or build it again")

    def expect(self, bulk: bool) -> None:
        """Tell the system whether reads will cover much of the group, or a few scattered pages."""
        if self.mapping is not None and self.mapping.size > WORTH_READING_AHEAD:
            self.mapping.advise(NORMAL if bulk else RANDOM)

    def check(self) -> None:
        """Compare every block with its checksum. Do this before copying a group, or damage gets signed."""
        self.expect(bulk=True)
        expected = enumerate(self.arrays[CHECKSUMS].tolist())
        for name, data in self._contents():
            for start in range(0, len(data), BLOCK):
                block, (number, digest) = data[start : start + BLOCK], next(expected)
                if xxhash.xxh3_64_intdigest(block.data) != digest:
                    first = self.entry.arrays[name][2] + start
                    raise self.damaged(
                        f"'{name}', at bytes {first} to {first + len(block)} of the file, "
                        f"doesn't match entry {number} of '{CHECKSUMS}'"
                    )

    def copy(self) -> Draft:
        self.check()
        shapes = {name: Shape(*self.entry.arrays[name][:2]) for name, _ in self._contents()}
        pieces = (
            (name, data[start : start + COPY_PIECE].view(shapes[name].dtype))
            for name, data in self._contents()
            for start in range(0, len(data), COPY_PIECE)
        )
        return Draft(self.name, self.entry.facts, shapes, pieces)

    def _contents(self) -> Iterator[tuple[str, np.ndarray]]:
        return ((name, _as_bytes(array)) for name, array in self.arrays.items() if name != CHECKSUMS)


def _aligned_bytes(size: int) -> np.ndarray:
    """Return memory that starts on a cache line, as arrays in the file do."""
    room = np.empty(size + 64, np.uint8)
    return room[-room.ctypes.data % 64 :][:size]


class Snapshot(NamedTuple):
    state: State
    groups: dict[str, Group]
    file_bytes: int = 0
    inode: tuple[int, int] | None = None
    superblock: bytes | None = None  # None if other HDF5 software wrote to the file last


def dead_bytes(snapshot: Snapshot) -> int:
    """Return the bytes that no longer belong to any group, less an allowance for HDF5's own metadata."""
    groups = snapshot.groups.values()
    metadata = 2048 + len(ascii(snapshot.state.schema)) * 2 + sum(2560 + 512 * len(group.arrays) for group in groups)
    return max(snapshot.file_bytes - sum(group.nbytes for group in groups) - metadata, 0)
