"""The gate that every stored byte passes on its way to an answer.

Each array is cut into *pages*, which are numbered through the whole group. A page is *trusted* once a checksum that
covers it has held, and stays so while the group is open. So each is hashed once, and only if it is used.

Every group has a checksum for each *block* of 64 pages, and a large one also for each page. Scattered pages are checked
by their own, and crowded ones by their block's.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import xxhash

from kdstore.errors import CorruptIndexError
from kdstore.kernels.arguments import PAGE, PAGE_BITS
from kdstore.store.drafts import BLOCK, CHECKED_BYTES, CHECKSUMS, PAGE_CHECKSUMS, as_bytes
from kdstore.store.manifest import Entry

BLOCK_PAGES = BLOCK // PAGE
CROWDED = 24  # pages of one block. Hashing this many one by one takes as long as hashing all of it


def damaged(place: str, what: str) -> CorruptIndexError:
    return CorruptIndexError(f"{place}: {what}; restore it or build it again")


class Gate:
    """`place` starts the message of an error. Any number of threads may use a gate: a flag is only ever set."""

    is_remote = False  # if it is, a page that isn't trusted hasn't been fetched either, and reads as zeros
    arrivals = 0  # goes up after pages have been fetched

    def __init__(self, entry: Entry, arrays: dict[str, np.ndarray], place: str) -> None:
        self._entry, self._arrays, self._place = entry, arrays, place
        self._names = [name for name in arrays if name not in CHECKED_BYTES]
        self._entries = {table: self._numbered(size) for table, size in CHECKED_BYTES.items()}
        for table in CHECKED_BYTES.keys() & arrays.keys():
            if sum(map(len, self._entries[table].values())) != len(arrays[table]):
                raise damaged(place, f"'{table}' has the wrong length")
        self.pages = self._entries[PAGE_CHECKSUMS]
        self._stops = [pages.stop for pages in self.pages.values()]
        self._flags = bytearray(max(self._stops, default=0))
        self.trusted = np.frombuffer(self._flags, np.uint8)  # 1 for each page that is
        self._whole: set[str] = set()

    def _numbered(self, size: int) -> dict[str, range]:
        """Return each array's entries in a table that has one for every `size` bytes."""
        ends = itertools.accumulate((-(-self._arrays[name].nbytes // size) for name in self._names), initial=0)
        return dict(zip(self._names, itertools.starmap(range, itertools.pairwise(ends)), strict=True))

    def is_trusted(self, name: str) -> bool:
        """Return whether all of an array is."""
        if name not in self._whole:
            if self._flags.find(0, self.pages[name].start, self.pages[name].stop) >= 0:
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
        if isinstance(positions, slice):
            self.admit_bytes(name, positions.start * array.itemsize, positions.stop * array.itemsize)
            return array[positions]
        if not self.is_trusted(name):
            self._admit_among(name, positions * array.itemsize >> PAGE_BITS)  # no element lies across two pages
        return array.take(positions)

    def admit_bytes(self, name: str, start: int, stop: int) -> None:
        first = start >> PAGE_BITS
        pages = self.pages[name][first : -(-stop >> PAGE_BITS)]
        if self._flags.find(0, pages.start, pages.stop) >= 0:
            self._admit(name, np.flatnonzero(self.trusted[pages.start : pages.stop] == 0) + first)

    def admit_spans(self, name: str, starts: np.ndarray, stops: np.ndarray) -> None:
        """Have many ranges of an array's bytes trusted."""
        if self.is_trusted(name):
            return
        is_filled = stops > starts
        firsts, lasts = starts[is_filled] >> PAGE_BITS, stops[is_filled] - 1 >> PAGE_BITS
        self._admit_among(name, np.concatenate([firsts, lasts]))
        is_long = lasts > firsts + 1
        for first, last in set(zip(firsts[is_long].tolist(), lasts[is_long].tolist(), strict=True)):
            self.admit_bytes(name, first << PAGE_BITS, last << PAGE_BITS)

    def admit(self, numbers: np.ndarray) -> None:
        """Have some pages of the group trusted, given in ascending order."""
        for name, pages in self._by_array(numbers):
            self._admit(name, pages)

    def admit_together(self, wants: Sequence[tuple[Gate, np.ndarray]]) -> None:
        """Do as `admit` does for several groups of this commit. From a URL, that takes one round of requests."""
        for gate, numbers in wants:
            gate.admit(numbers)

    def _by_array(self, numbers: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the arrays that some ascending pages of the group are in, and their numbers there."""
        start = 0
        while start < len(numbers):
            name = self._names[bisect.bisect_right(self._stops, int(numbers[start]))]
            stop = int(numbers.searchsorted(self.pages[name].stop))
            yield name, numbers[start:stop] - self.pages[name].start
            start = stop

    def check(self, name: str) -> None:
        """Compare all of an array with its checksums, even what is trusted."""
        self._check_by(name, CHECKSUMS)

    def check_pages(self, name: str) -> None:
        """Do as `check` does with the pages' own checksums, if there are any. That also finds damage to those."""
        if PAGE_CHECKSUMS in self._arrays:
            self._check_by(name, PAGE_CHECKSUMS)

    def _check_by(self, name: str, table: str) -> None:
        self._compare(name, table, range(len(self._entries[table][name])))

    # From here on, pages and blocks are counted from the start of their array.

    def _admit_among(self, name: str, pages: np.ndarray) -> None:
        """Have some pages trusted, given in any order and with repeats."""
        flags = self.trusted[self.pages[name].start : self.pages[name].stop]
        is_trusted = flags.take(pages).view(bool)
        if not is_trusted.all():
            is_wanted = np.zeros(len(flags), bool)
            is_wanted[pages[~is_trusted]] = True
            self._admit(name, np.flatnonzero(is_wanted))

    def _admit(self, name: str, pages: np.ndarray) -> None:
        """Have some distinct pages trusted, given in ascending order."""
        crowded = CROWDED if PAGE_CHECKSUMS in self._arrays else 1
        if len(pages) >= crowded:
            blocks = pages // BLOCK_PAGES
            is_crowded = np.bincount(blocks) >= crowded
            self._compare(name, CHECKSUMS, np.flatnonzero(is_crowded).tolist())
            pages = pages[~is_crowded[blocks]]
        if len(pages):
            self._compare(name, PAGE_CHECKSUMS, pages.tolist())

    def _compare(self, name: str, table: str, numbers: Iterable[int]) -> None:
        """Compare some pages or blocks with their checksums in `table`, and trust them."""
        data, expected = as_bytes(self._arrays[name]).data, as_bytes(self._arrays[table]).data.cast("Q")
        size, first, digest = CHECKED_BYTES[table], self._entries[table][name].start, xxhash.xxh3_64_intdigest
        flags, step = self.trusted[self.pages[name].start : self.pages[name].stop], size // PAGE
        for number in numbers:
            start = number * size
            if digest(data[start : start + size]) != expected[first + number]:
                offset = self._entry.offset(name)
                raise damaged(
                    self._place,
                    f"'{name}', at bytes {offset + start} to {offset + min(start + size, len(data))} of the file, "
                    f"doesn't match entry {first + number} of '{table}'",
                )
            flags[number * step : (number + 1) * step] = 1
