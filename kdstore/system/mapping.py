"""Maps parts of files into memory.

Python's own `mmap` keeps a descriptor open for each map, and every result holds on to its maps. A program that
kept a thousand results would run out of descriptors, so this asks the system itself, whose maps need none.
"""

import mmap
import os
import weakref

import numpy as np

from kdstore.system import host

RANDOM, NORMAL, WILL_NEED, DONT_NEED = host.RANDOM, host.NORMAL, host.WILL_NEED, host.DONT_NEED

_shared: weakref.WeakValueDictionary[tuple[int, ...], FileMap] = weakref.WeakValueDictionary()


def shared_map(descriptor: int, status: os.stat_result, start: int, stop: int) -> FileMap:
    """Return the process's one map of that range, for scattered reads at first. It may have only so many maps."""
    if not host.HAS_LASTING_INODES:  # so the map might be another file's
        return FileMap(descriptor, start, stop)
    key = status.st_dev, status.st_ino, start, stop
    if (found := _shared.get(key)) is None:
        found = _shared[key] = FileMap(descriptor, start, stop)
        found.advise(RANDOM)
    return found


class FileMap:
    """The bytes of a file from `start` up to `stop`, read-only. It lasts as long as any array that views it."""

    _is_bulk = False

    def __init__(self, descriptor: int, start: int, stop: int) -> None:
        self.start = start - start % mmap.ALLOCATIONGRANULARITY
        self.size = max(stop - self.start, 1)
        # It is not unmapped in `__del__`, which runs while `shared_map` can still hand this object to another thread.
        self._address = address = host.map_file(self, descriptor, self.start, self.size)
        self.__array_interface__ = {"data": (address, True), "shape": (self.size,), "typestr": "|u1", "version": 3}

    def view(self, offset: int, shape: tuple[int, ...], dtype: np.dtype | str) -> np.ndarray:
        """Return the array that lies at `offset` in the file. An empty one lies nowhere."""
        return np.ndarray(shape, dtype, np.asarray(self), 0 if 0 in shape else offset - self.start)

    def expect(self, bulk: bool) -> None:
        """Have the system read ahead, or not."""
        if bulk != self._is_bulk:
            self._is_bulk = bulk
            self.advise(NORMAL if bulk else RANDOM)

    def advise(self, advice: int, offset: int | None = None, size: int | None = None) -> None:
        """Tell the system how the map will be read, or the `size` bytes of it that lie at `offset` in the file."""
        first = 0 if offset is None else offset - self.start
        before = first % mmap.PAGESIZE
        host.advise(self._address + first - before, before + (self.size if size is None else size), advice)
