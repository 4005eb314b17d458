"""What a build may use, and how it reports its progress."""

from collections.abc import Callable
from typing import NamedTuple

BUCKET_ROWS = 48 << 10  # the most to aim for, memory permitting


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
        """The size of a chunk in flight. Each worker may hold a few."""
        return int(min(max(self.memory / (8 * (self.workers + 2)), 16 << 10), 64 << 20))

    def bucket_rows(self, row_bytes: float) -> int:
        """The most rows to aim for in a bucket. Building one takes about eight times their size."""
        return int(max(min(self.memory / (32 * self.workers * row_bytes), (4 << 20) / row_bytes, BUCKET_ROWS), 512))
