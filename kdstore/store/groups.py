"""Immutable groups of arrays, and the snapshot that one commit's groups make."""

import functools
import os
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from kdstore.common.aligned import aligned_empty
from kdstore.errors import CorruptIndexError
from kdstore.store import gate
from kdstore.store.drafts import CHECKED_BYTES, Draft, Put, as_bytes
from kdstore.store.manifest import Entry, State
from kdstore.system.mapping import FileMap, shared_map

COPY_PIECE = 8 << 20
FILE_METADATA, GROUP_METADATA, ARRAY_METADATA = 2048, 2560, 512  # the most bytes that HDF5 and the manifest take
PADDING_RATIO = 50  # starting large arrays on a page adds less than one part in this many
WORTH_READING_AHEAD = 256 << 10  # bytes. In a smaller group, the system would mostly read its neighbours


class Group:
    """Views of a mapped file, or arrays in memory. `arrays` are unchecked: read them through `gate`."""

    def __init__(
        self, name: str, entry: Entry, arrays: dict[str, np.ndarray], path: str, mapping: FileMap | None = None
    ) -> None:
        self.name, self.entry, self.facts, self.arrays, self.path = name, entry, entry.facts, arrays, path
        self._mapping = mapping

    def __getstate__(self) -> dict[str, Any]:
        return {"name": self.name, "entry": self.entry, "arrays": self.arrays, "path": self.path}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Group.__init__(self, state["name"], state["entry"], state["arrays"], state["path"])

    @classmethod
    def in_memory(cls, draft: Draft) -> Group:
        draft = draft._replace(is_for_file=False)
        shapes = draft.shapes_with_checksums()
        data = {name: aligned_empty(shape.nbytes) for name, shape in shapes.items()}

        def sink(name: str, offset: int, piece: np.ndarray) -> None:
            data[name][offset : offset + len(piece)] = piece

        draft.write(sink)
        arrays = {name: data[name].view(shape.dtype).reshape(shape.shape) for name, shape in shapes.items()}
        entry = Entry(draft.facts, {name: shape.place(0) for name, shape in shapes.items()})
        group = cls(draft.name, entry, arrays, "the index")
        group.gate.trust_all()
        return group

    @classmethod
    def mapped(cls, descriptor: int, status: os.stat_result, name: str, entry: Entry, path: str) -> Group:
        """Give a group a map of its own, so that reading ahead in one doesn't make the system do so in the others."""
        shapes = {array: entry.shape(array) for array in entry.arrays}
        spans = [(entry.offset(array), size) for array, shape in shapes.items() if (size := shape.nbytes)]
        start, stop = min(spans, default=(0, 0))[0], max(map(sum, spans), default=0)
        if stop > status.st_size or any(shape.dtype[1] not in "uif" for shape in shapes.values()):
            raise CorruptIndexError(f"{path} is damaged: /{name} reaches past the end of the file, or isn't numbers")
        mapping = shared_map(descriptor, status, start, stop)
        arrays = {array: mapping.view(entry.offset(array), shape.shape, shape.dtype) for array, shape in shapes.items()}
        return cls(name, entry, arrays, path, mapping)

    @functools.cached_property
    def gate(self) -> gate.Gate:
        return gate.Gate(self.entry, self.arrays, self.place)

    @functools.cached_property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    @property
    def place(self) -> str:
        """How a message about damage starts."""
        return f"{self.path} is damaged in /{self.name}"

    def damaged(self, what: str) -> CorruptIndexError:
        return gate.damaged(self.place, what)

    def expect(self, bulk: bool) -> None:
        """Tell the system whether reads will cover much of the group, or a few scattered pages."""
        if self._mapping is not None and self._mapping.size > WORTH_READING_AHEAD:
            self._mapping.expect(bulk)

    def check(self, without: Collection[str] = ()) -> None:
        """Compare the arrays with their checksums afresh. A disk can spoil a page long after it was trusted."""
        self.expect(bulk=True)
        for name in self._contents(without):
            self.gate.check(name)

    def check_pages(self, without: Collection[str] = ()) -> None:
        for name in self._contents(without):
            self.gate.check_pages(name)

    def copy(self, without: Collection[str] = ()) -> Draft:
        self.check(without)  # or damage would get checksums of its own
        shapes = {name: self.entry.shape(name) for name in self._contents(without)}

        def fill(put: Put) -> None:
            for name, shape in shapes.items():
                data = as_bytes(self.arrays[name])
                for start in range(0, len(data), COPY_PIECE):
                    put(name, data[start : start + COPY_PIECE].view(shape.dtype))

        return Draft(self.name, self.facts, shapes, fill)

    def _contents(self, without: Collection[str]) -> list[str]:
        return [name for name in self.arrays if name not in CHECKED_BYTES and name not in without]


class Snapshot(NamedTuple):
    state: State
    groups: dict[str, Group]
    file_bytes: int = 0
    inode: tuple[int, int] | None = None
    superblock: bytes | None = None  # None if other HDF5 software wrote to the file last

    @property
    def taken_bytes(self) -> int:
        """The bytes of the groups and of what earlier commits left, but not of this commit's metadata or padding."""
        groups = self.groups.values()
        arrays = sum(group.nbytes for group in groups)
        metadata = FILE_METADATA + 2 * len(ascii(self.state.schema)) + arrays // PADDING_RATIO
        metadata += sum(GROUP_METADATA + ARRAY_METADATA * len(group.arrays) for group in groups)
        return max(self.file_bytes - metadata, arrays)
