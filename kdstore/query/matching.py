"""`unique`: pairs off queries and points, nearest pair first.

Both sides rank a pair alike, by distance, query and id. So just one matching is stable, and it is the one that taking
the pairs in that order would give. Deferred acceptance finds it without listing them: a query looks past its nearest
point only if that prefers another.
"""

import itertools

import numpy as np

from kdstore.kernels import join_calls
from kdstore.kernels.arguments import MISSING
from kdstore.query.nearest import PIECE
from kdstore.query.partners import Nearest, Partners

WIDTHS = 4 ** np.arange(31)  # the neighbours that a query is shown, as it uses them up


def one_to_one(batches: list[Partners], next_id: int) -> Nearest:
    starts = [0, *itertools.accumulate(batch.count for batch in batches)]
    count = starts[-1]
    holders = np.zeros(next_id, np.int64)  # only the pages that are written take memory
    state = join_calls.Courtship(holders, np.full(count, np.inf), np.full(count, MISSING), np.zeros(count, np.int64))

    def propose(batch: Partners, first: int, queries: np.ndarray, width: int) -> np.ndarray:
        distances, ids = batch.nearest(queries - first, width)
        free = np.empty(len(queries), np.int64)
        join_calls.propose(queries, state, distances=distances, ids=ids, free=free)(0, len(queries))
        return free[free >= 0]

    looking = np.arange(count)
    while len(looking):
        freed, owners = [], np.searchsorted(starts, looking, "right") - 1
        widths = WIDTHS[WIDTHS.searchsorted(state.tried[looking], "right")]
        for owner in np.unique(owners).tolist():
            for width in np.unique(widths[owners == owner]).tolist():
                queries, step = looking[(owners == owner) & (widths == width)], max(PIECE // width, 1)
                for start in range(0, len(queries), step):
                    freed.append(propose(batches[owner], starts[owner], queries[start : start + step], width))
        looking = np.sort(np.concatenate(freed))
    return state.distances[:, None], state.ids[:, None]
