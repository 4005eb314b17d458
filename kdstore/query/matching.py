"""`unique`: pairs off queries and points, nearest pair first.

Both sides rank a pair alike, by distance, query and id. So just one matching is stable, and it is the one that taking
the pairs in that order would give. Deferred acceptance finds it without listing them: a query looks past its nearest
point only if that prefers another. That is slow where many compete for the same points, which is what `chains` is for.
"""

import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from kdstore.kernels import join_calls
from kdstore.kernels.arguments import MISSING
from kdstore.query.nearest import PIECE
from kdstore.query.partners import Nearest, Partners
from kdstore.view import View

if TYPE_CHECKING:
    from kdstore.query.chains import Chains

WIDTHS = 4 ** np.arange(31)  # the neighbours that a query is shown, as it uses them up
# Rough costs, in neighbours shown: of the chains, beside one for each point, and of starting a round of proposals.
SHOWN_PER_QUERY, SHOWN_AT_LEAST, SHOWN_PER_ROUND = 8, 100_000, 1000


def one_to_one(batches: list[Partners], view: View, chains: Callable[[], "Chains"]) -> Nearest:
    """`chains` take over, where they can, once the proposals have cost about what they would."""
    starts = [0, *itertools.accumulate(batch.count for batch in batches)]
    count = starts[-1]
    holders = np.zeros(view.state.next_id, np.int64)  # only the pages that are written take memory
    state = join_calls.Courtship(holders, np.full(count, np.inf), np.full(count, MISSING), np.zeros(count, np.int64))

    def propose(batch: Partners, first: int, queries: np.ndarray, width: int) -> np.ndarray:
        distances, ids = batch.nearest(queries - first, width)
        free = np.empty(len(queries), np.int64)
        join_calls.propose(queries, state, distances=distances, ids=ids, free=free)(0, len(queries))
        return free[free >= 0]

    looking, patience = np.arange(count), view.live + SHOWN_PER_QUERY * count + SHOWN_AT_LEAST
    get_chains = functools.cache(chains)
    while len(looking):
        patience -= int(_widths(state.tried[looking]).sum()) + SHOWN_PER_ROUND
        if patience < 0 and not len(looking := get_chains().settle(looking, state.distances, state.ids)):
            break
        freed, owners, widths = [], np.searchsorted(starts, looking, "right") - 1, _widths(state.tried[looking])
        for owner in np.unique(owners).tolist():
            for width in np.unique(widths[owners == owner]).tolist():
                queries, step = looking[(owners == owner) & (widths == width)], max(PIECE // width, 1)
                for start in range(0, len(queries), step):
                    freed.append(propose(batches[owner], starts[owner], queries[start : start + step], width))
        looking = np.sort(np.concatenate(freed))
    return state.distances[:, None], state.ids[:, None]


def _widths(tried: np.ndarray) -> np.ndarray:
    return WIDTHS[WIDTHS.searchsorted(tried, "right")]
