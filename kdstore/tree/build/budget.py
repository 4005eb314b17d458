"""What a build may use, and how it reports its progress."""

from collections.abc import Callable
from typing import NamedTuple

BUCKET_ROWS = 48 << 10  # the most to aim for, memory permitting
BUCKET_BYTES = 4 << 20  # a bucket is built in the cache
FEWEST_BUCKET_ROWS = 512  # two twigs
BUCKET_COPIES = 32  # a worker's share of the budget over a bucket: building one takes 8 times its size, and some wait
CHUNK_COPIES = 8  # of a chunk, that a worker may hold as it parses, types and sorts
SMALLEST_CHUNK, LARGEST_CHUNK = 16 << 10, 64 << 20  # bytes. Past the largest, nothing gets faster


class Progress(NamedTuple):
    """How far a build has come: `done` of `total` rows through `stage`. `total` is None if unknown."""

    stage: str  # "reading", "sorting" (only if the input spilled) or "building"
    done: int
    total: int | None


class Budget(NamedTuple):
    """What a build may use."""

    memory: float
    workers: int
    folder: str | None  # where to spill; None for an index in memory, which never does
    progress: Callable[[Progress], object] = lambda _: None

    @property
    def chunk_bytes(self) -> int:
        """The size of a chunk in flight. The reader and the writer count as two more workers."""
        return int(min(max(self.memory / (CHUNK_COPIES * (self.workers + 2)), SMALLEST_CHUNK), LARGEST_CHUNK))

    def bucket_rows(self, row_bytes: float) -> int:
        """The most rows to aim for in a bucket."""
        nbytes = min(self.memory / (BUCKET_COPIES * self.workers), BUCKET_BYTES)
        return int(max(min(nbytes / row_bytes, BUCKET_ROWS), FEWEST_BUCKET_ROWS))
