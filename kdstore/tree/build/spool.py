"""Collects the rows of a new segment, in memory while they fit and on disk after, and samples them."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from kdstore.system.threads import in_order
from kdstore.tree.build.budget import Budget
from kdstore.tree.build.spill import Shelf
from kdstore.tree.masks import union
from kdstore.tree.rows import Rows, cut, join

ROW_OVERHEAD = 16  # bytes of bookkeeping for each row of a build in memory
SAMPLE_PER_BUCKET = 64
MOST_SAMPLED = 1 / 8  # of the rows, however small the buckets
SAMPLE_SHARE, SAMPLE_FLOOR = 1 / 16, 16 << 20  # the sample's room: a share of the budget, but enough for even splits
# Collecting a load reads from every bundle. So however small the budget, bundles grow, up to a size, to be this few.
BUNDLES, GROWN_BUNDLE_BYTES = 512, 8 << 20


class Spool(contextlib.AbstractContextManager["Spool"]):
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.size = self.nbytes = 0
        self._cleanup = contextlib.ExitStack()  # for every spill file of the build
        self._held: list[Rows] = []
        self._shelf: Shelf | None = None
        self._tickets: list[tuple[int, Callable[[], Rows]]] = []  # each with where it starts
        self._samples: list[Rows] = []
        self._sample_bytes = 0
        self._rate = 1.0
        self._unsampled: list[Rows] = []  # a build with one bucket never needs its sample

    @functools.cached_property
    def _random(self) -> np.random.Generator:
        return np.random.default_rng(0)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    def new_shelf(self, room: float = 0) -> Shelf:
        """Return a shelf that is closed with the spool."""
        return self._cleanup.enter_context(contextlib.closing(Shelf(self.budget.folder, room)))

    @property
    def spilled(self) -> bool:
        return self._shelf is not None

    def add(self, rows: Rows) -> None:
        if not rows.size:
            return
        self.size, self.nbytes = self.size + rows.size, self.nbytes + rows.nbytes
        self._unsampled.append(rows)
        self._held.append(rows)
        copies = 1 if len(self._held) == 1 and rows.columns is None else 2  # chunks have to be joined
        fits = copies * self.nbytes + ROW_OVERHEAD * self.size <= self.budget.memory
        if self._shelf is None and not fits and self.budget.folder is not None:
            self._shelf = self.new_shelf()
        while self._shelf is not None and self._held:
            self._catch_up()
            for piece in cut(self._held.pop(0), self.budget.chunk_bytes):
                self._tickets.append((self._shelf.size, self._shelf.put_rows(piece)))

    def _catch_up(self) -> None:
        for rows in self._unsampled:
            self._sample(rows)
        self._unsampled = []

    def _sample(self, rows: Rows) -> None:
        """Give every row so far the same chance of being in the sample."""
        if not self._samples:
            self._rate = min(2 * SAMPLE_PER_BUCKET / self.budget.bucket_rows(rows.nbytes / rows.size), MOST_SAMPLED)
        chosen = self._random.integers(rows.size, size=self._random.binomial(rows.size, self._rate))
        self._samples.append(rows._replace(columns=None).take(union([chosen])))
        self._sample_bytes += self._samples[-1].nbytes
        while self._sample_bytes > max(self.budget.memory * SAMPLE_SHARE, SAMPLE_FLOOR):
            sample = join(self._samples)
            self._samples = [sample.take(np.flatnonzero(self._random.random(sample.size) < 0.5))]
            self._rate, self._sample_bytes = self._rate / 2, self._samples[0].nbytes

    def sample(self) -> Rows:
        """Return the sample, in random order."""
        self._catch_up()
        sample = join(self._samples)
        return sample.take(self._random.permutation(sample.size))

    def chunks(self) -> Iterator[Rows]:
        yield from self._held
        for _, ticket in self._tickets:
            yield ticket()
            assert self._shelf is not None
            self._shelf.forget()

    def drain[Result](self, process: Callable[[list[Rows]], Result]) -> Iterator[Result]:
        """Pass the spilled chunks through `process`, which must copy them, in bundles, on threads.

        The last come first. They are the likeliest to be cached still, and the file can shrink as it is read.
        """
        assert self._shelf is not None
        shelf, nbytes = self._shelf, max(self.budget.chunk_bytes, min(self.nbytes // BUNDLES, GROWN_BUNDLE_BYTES))
        bundles = [list(bundle) for _, bundle in itertools.groupby(self._tickets, key=lambda item: item[0] // nbytes)]
        bundles.reverse()
        loaded = ([ticket() for _, ticket in bundle] for bundle in bundles)
        for bundle, result in zip(bundles, in_order(process, loaded, self.budget.workers), strict=True):
            shelf.shrink(bundle[0][0])
            yield result

    def release(self) -> None:
        """Free the rows, once they have been copied elsewhere."""
        self._held, self._tickets, self._samples, self._unsampled = [], [], [], []
        if self._shelf is not None:
            self._shelf.close()
