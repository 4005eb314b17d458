"""Which shards can hold an answer: a walk down the boxes around them, for a whole block of queries at once."""

from collections.abc import Iterator

import numpy as np

from kdstore.dask.manifest import ShardSet
from kdstore.dask.plan import middle
from kdstore.space import space_of


class Router:
    """Routes `queries`, in the tree's coordinates, for the exponent `p`. The `skipped` rows go nowhere."""

    def __init__(self, shard_set: ShardSet, queries: np.ndarray, skipped: np.ndarray, p: float) -> None:
        self._space, self._queries, self._p = space_of(shard_set.schema), queries, p
        self._rows = np.delete(np.arange(len(queries)), skipped)
        nothing = np.repeat([[np.inf], [-np.inf]], queries.shape[1], axis=1)
        self._boxes = np.array([shard.box or nothing for shard in shard_set.shards])

    def homes(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield (shard, rows), sending each query to one shard: the nearer half, again and again."""
        pending = [(0, len(self._boxes), self._rows)]
        while pending:
            start, stop, rows = pending.pop()
            if len(rows) and stop - start == 1:
                yield start, rows
            elif len(rows):
                half = middle(start, stop)
                is_low = self.gaps(start, half, rows) <= self.gaps(half, stop, rows)
                pending += [(half, stop, rows[~is_low]), (start, half, rows[is_low])]

    def in_reach(self, reach: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield (shard, rows) for the queries within `reach` of each shard. The caller may shrink `reach` meanwhile."""
        pending = [(0, len(self._boxes), self._rows)]
        while pending:
            start, stop, rows = pending.pop()
            rows = self.reaching(start, stop, rows, reach)
            if len(rows) and stop - start == 1:
                yield start, rows
            elif len(rows):
                pending += [(middle(start, stop), stop, rows), (start, middle(start, stop), rows)]

    def reaching(self, start: int, stop: int, rows: np.ndarray, reach: np.ndarray) -> np.ndarray:
        gaps = self.gaps(start, stop, rows)
        # Inclusive: a point on the bound is in range, and one that ties with the k-th may have a lower id.
        return rows[(gaps <= reach[rows]) & (gaps < np.inf)]

    def gaps(self, start: int, stop: int, rows: np.ndarray) -> np.ndarray:
        """Return, for some queries, a distance that no point in the shards `start:stop` is nearer than."""
        low, high = self._boxes[start:stop, 0].min(axis=0), self._boxes[start:stop, 1].max(axis=0)
        if low[0] > high[0]:
            return np.full(len(rows), np.inf)
        return self._space.gaps(self._queries[rows], low, high, self._p)
