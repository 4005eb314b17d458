"""The gate that every stored byte passes on its way to an answer.

Each array is cut into *blocks*, which are numbered through the whole group as its checksums are. A block is *trusted*
once its checksum has held, and stays so while the group is open. So each is hashed once, and only if it is used.
"""

import bisect
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import xxhash

from kdstore.errors import CorruptIndexError
from kdstore.store.drafts import CHECKSUMS, as_bytes
from kdstore.store.manifest import Entry


class Blocks(NamedTuple):
    """The blocks of one array."""

    name: str
    numbers: range
    shift: int  # a block has 2**shift bytes


def damaged(place: str, what: str) -> CorruptIndexError:
    return CorruptIndexError(f"{place}: {what}; restore it or build it again")


class Gate:
    """`place` starts the message of an error. Any number of threads may use a gate: a flag is only ever set."""

    def __init__(self, entry: Entry, arrays: dict[str, np.ndarray], place: str) -> None:
        self._entry, self._arrays, self._place = entry, arrays, place
        self.blocks: dict[str, Blocks] = {}
        count = 0
        for name in arrays:
            if name != CHECKSUMS:
                shape = entry.shape(name)
                self.blocks[name] = Blocks(name, range(count, count + shape.blocks), shape.block.bit_length() - 1)
                count += shape.blocks
        if count != len(arrays[CHECKSUMS]):
            raise damaged(place, f"'{CHECKSUMS}' has the wrong length")
        self._in_order = list(self.blocks.values())
        self._stops = [blocks.numbers.stop for blocks in self._in_order]
        self._flags = bytearray(count)
        self.trusted = np.frombuffer(self._flags, np.uint8)  # 1 for each block that is
        self._whole: set[str] = set()

    def is_trusted(self, name: str) -> bool:
        """Return whether all of an array is."""
        if name not in self._whole:
            numbers = self.blocks[name].numbers
            if self._flags.find(0, numbers.start, numbers.stop) >= 0:
                return False
            self._whole.add(name)
        return True

    def trust_all(self) -> None:
        """Trust a group that this process has just written."""
        self.trusted[:] = 1

    def read(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        """Return a range of an array's rows."""
        array = self._arrays[name]
        if not self.is_trusted(name):
            start, stop, _ = rows.indices(len(array))
            self.admit_bytes(name, start * array.strides[0], stop * array.strides[0])
        return array[rows]

    def take(self, name: str, positions: np.ndarray | slice) -> np.ndarray:
        """Return some elements of an array, counted as if it were flat."""
        array = self._arrays[name].reshape(-1)
        if not self.is_trusted(name):
            if isinstance(positions, slice):
                self.admit_bytes(name, positions.start * array.itemsize, positions.stop * array.itemsize)
            else:  # no element lies across two blocks
                self._admit_among(self.blocks[name], positions * array.itemsize >> self.blocks[name].shift)
        return array[positions] if isinstance(positions, slice) else array.take(positions)

    def admit_bytes(self, name: str, start: int, stop: int) -> None:
        blocks = self.blocks[name]
        needed = blocks.numbers[start >> blocks.shift : -(-stop >> blocks.shift)]
        if self._flags.find(0, needed.start, needed.stop) >= 0:
            self._check(blocks, [number for number in needed if not self._flags[number]])

    def admit_spans(self, name: str, starts: np.ndarray, stops: np.ndarray) -> None:
        """Have many ranges of an array's bytes trusted."""
        if self.is_trusted(name):
            return
        blocks, is_filled = self.blocks[name], stops > starts
        firsts, lasts = starts[is_filled] >> blocks.shift, stops[is_filled] - 1 >> blocks.shift
        self._admit_among(blocks, np.concatenate([firsts, lasts]))
        is_long = lasts > firsts + 1
        for first, last in set(zip(firsts[is_long].tolist(), lasts[is_long].tolist(), strict=True)):
            self.admit_bytes(name, first << blocks.shift, last << blocks.shift)

    def _admit_among(self, blocks: Blocks, needed: np.ndarray) -> None:
        """Have some blocks trusted, which are numbered from the array's first, in any order and with repeats."""
        flags = self.trusted[blocks.numbers.start : blocks.numbers.stop]
        is_trusted = flags.take(needed).view(bool)
        if not is_trusted.all():
            is_wanted = np.zeros(len(flags), bool)
            is_wanted[needed[~is_trusted]] = True
            self._check(blocks, (np.flatnonzero(is_wanted) + blocks.numbers.start).tolist())

    def admit(self, numbers: list[int]) -> None:
        """Have some blocks of the group trusted, given in ascending order."""
        start = 0
        while start < len(numbers):
            blocks = self._in_order[bisect.bisect_right(self._stops, numbers[start])]
            stop = bisect.bisect_left(numbers, blocks.numbers.stop, start)
            self._check(blocks, [number for number in numbers[start:stop] if not self._flags[number]])
            start = stop

    def check(self, name: str) -> None:
        """Compare all of an array with its checksums, even the blocks that are trusted."""
        self._check(self.blocks[name], self.blocks[name].numbers)

    def _check(self, blocks: Blocks, numbers: Iterable[int]) -> None:
        data, size, first = as_bytes(self._arrays[blocks.name]).data, 1 << blocks.shift, blocks.numbers.start
        expected, digest, flags = (
            as_bytes(self._arrays[CHECKSUMS]).data.cast("Q"),
            xxhash.xxh3_64_intdigest,
            self._flags,
        )
        for number in numbers:
            start = (number - first) * size
            if digest(data[start : start + size]) != expected[number]:
                offset = self._entry.offset(blocks.name)
                raise damaged(
                    self._place,
                    f"'{blocks.name}', at bytes {offset + start} to {offset + min(start + size, len(data))} of the "
                    f"file, doesn't match entry {number} of '{CHECKSUMS}'",
                )
            flags[number] = 1
