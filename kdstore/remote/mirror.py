"""A sparse local copy of a remote commit, and the gate that fills it.

Groups map the copy as they would a file. A page is fetched, written and checked in one go, so here a trusted page is
the same as one that is present. The others read as zeros.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator, Sequence

import numpy as np
from xxhash import xxh3_128_digest

from kdstore.common.pieces import cuts
from kdstore.errors import CorruptIndexError
from kdstore.kernels.arguments import PAGE
from kdstore.remote.address import Caching
from kdstore.remote.cache import Cache
from kdstore.remote.commit import Commit
from kdstore.remote.protocols import ByteRange
from kdstore.store.drafts import CHECKED_BYTES, CHECKSUMS, PAGE_CHECKSUMS
from kdstore.store.gate import Gate
from kdstore.store.groups import Group
from kdstore.store.manifest import Entry
from kdstore.system import disk, host

REQUEST_BYTES, ROUND_BYTES = 1 << 20, 64 << 20  # at most
SUMS_PER_PIECE = PAGE // 8


class Mirror:
    def __init__(self, commit: Commit, name: str, caching: Caching | None) -> None:
        self._commit, self._name = commit, name
        self._cache = caching and Cache(caching, xxh3_128_digest(commit.manifest))
        self._locks: dict[int, threading.Lock] = {}  # by process: a fork may copy one that is held
        with self._explained():
            self._file = host.temporary_file(caching.folder if caching else None)
            weakref.finalize(self, self._file.close)
            host.grow_sparsely(self._file.fileno(), commit.end)

    def _explained(self) -> contextlib.AbstractContextManager[None]:
        return disk.explained(f"keep a temporary copy of parts of {self._name}")

    def group(self, name: str, entry: Entry) -> Group:
        with self._explained():
            group = Group.mapped(self._file.fileno(), os.fstat(self._file.fileno()), name, entry, self._name)
        group.gate = FetchingGate(group, self)
        return group

    @property
    def turn(self) -> threading.Lock:
        """Held while fetching, so that threads which lack the same page don't both ask for it."""
        return self._locks.setdefault(os.getpid(), threading.Lock())

    @contextlib.contextmanager
    def filled(self, pieces: Sequence[ByteRange]) -> Iterator[None]:
        """Copy some pieces of the file, for the block to check. If it raises nothing, the cache gets them."""
        held = self._cache.get(piece.start for piece in pieces) if self._cache and pieces else {}
        runs = _runs(sorted(piece for piece in pieces if piece.start not in held))
        replies = self._commit.read([ByteRange(run[0].start, run[-1].stop) for run in runs]) if runs else []
        fetched = {
            start: memoryview(data)[start - run[0].start : stop - run[0].start]
            for run, data in zip(runs, replies, strict=True)
            for start, stop in run
        }
        with self._explained():
            for start, data in [*held.items(), *fetched.items()]:
                disk.write(self._file.fileno(), data, start)
        try:
            yield
        except CorruptIndexError:
            if self._cache:  # the damage may be in checksums that it holds, and would outlast a sound upload
                self._cache.forget()
            raise
        if self._cache and fetched:
            self._cache.put(fetched)


def _runs(pieces: list[ByteRange]) -> list[list[ByteRange]]:
    """Group ascending pieces, so that neighbours share a request."""
    runs: list[list[ByteRange]] = []
    for piece in pieces:
        if runs and piece.start - runs[-1][-1].stop < PAGE and piece.stop - runs[-1][0].start <= REQUEST_BYTES:
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return runs


class FetchingGate(Gate):
    """Fetches what it is asked to check, in *units*: pages, or blocks if only those have checksums."""

    is_remote = True

    def __init__(self, group: Group, mirror: Mirror) -> None:
        super().__init__(group.entry, group.arrays, group.place)
        self._mirror = mirror
        self._table = PAGE_CHECKSUMS if PAGE_CHECKSUMS in group.arrays else CHECKSUMS
        self._unit = CHECKED_BYTES[self._table]
        self._held_sums: set[ByteRange] = set()

    def admit(self, numbers: np.ndarray) -> None:
        self.admit_together([(self, numbers)])

    def _admit(self, name: str, pages: np.ndarray) -> None:
        self.admit(pages + self.pages[name].start)

    def admit_together(self, wants: Sequence[tuple[Gate, np.ndarray]]) -> None:
        if all(gate.trusted[numbers].all() for gate, numbers in wants):
            return
        with self._mirror.turn:
            lacking = [
                (gate, name, unit)
                for gate, numbers in wants
                if isinstance(gate, FetchingGate)
                for name, pages in gate._by_array(numbers[gate.trusted[numbers] == 0])
                for unit in np.unique(pages * PAGE // gate._unit).tolist()
            ]
            pieces = [gate._piece(name, unit, gate._unit) for gate, name, unit in lacking]
            for part in cuts(np.array([stop - start for start, stop in pieces]), ROUND_BYTES) if pieces else ():
                self._fetch(lacking[part], pieces[part])

    def _fetch(self, lacking: list[tuple[FetchingGate, str, int]], pieces: list[ByteRange]) -> None:
        """Get some units and their checksums in one round, and trust them."""
        units: dict[tuple[FetchingGate, str], list[int]] = {}
        for gate, name, unit in lacking:
            units.setdefault((gate, name), []).append(unit)
        sums = {piece: gate for (gate, name), numbers in units.items() for piece in gate._sums_for(name, numbers)}
        with self._mirror.filled([*pieces, *sums]):
            for (gate, name), numbers in units.items():
                gate._compare(name, gate._table, numbers)
                gate.arrivals += 1
        for piece, gate in sums.items():
            gate._held_sums.add(piece)

    def _piece(self, name: str, number: int, size: int) -> ByteRange:
        offset = self._entry.offset(name)
        return ByteRange(offset + number * size, offset + min((number + 1) * size, self._arrays[name].nbytes))

    def _sums_for(self, name: str, units: list[int]) -> set[ByteRange]:
        """Return the pieces of the table that some units need, and that haven't been fetched."""
        first = self._entries[self._table][name].start
        numbers = {(first + unit) // SUMS_PER_PIECE for unit in units}
        return {self._piece(self._table, number, PAGE) for number in numbers} - self._held_sums

    def _check_by(self, name: str, table: str) -> None:
        self.read(name)
        pieces = {self._piece(table, number, PAGE) for number in range(-(-self._arrays[table].nbytes // PAGE))}
        with self._mirror.turn, self._mirror.filled(list(pieces - self._held_sums)):
            super()._check_by(name, table)
            self._held_sums |= pieces
