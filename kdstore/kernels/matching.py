"""One step of a one-to-one matching by deferred acceptance."""

import numpy as np

from kdstore.kernels.arguments import MISSING, Array
from kdstore.kernels.join_calls import Courtship
from kdstore.kernels.toolchain.compiler import kernel


@kernel
def propose(
    start: int,
    stop: int,
    queries: Array,
    k: int,
    distances: Array,
    ids: Array,
    next_id: int,
    state: Courtship,
    free: Array,
) -> int:
    """Have each query go down its `k` neighbours until one takes it. A point prefers the nearer, then the lower query.

    `free` gets the query that each row leaves looking: itself, the one that it displaced, or -1.
    """
    for row in range(start, stop):
        query = queries[row]
        free[row] = query
        while free[row] == query and state.tried[query] < k:
            point, distance = ids[row * k + state.tried[query]], distances[row * k + state.tried[query]]
            state.tried[query] += 1
            if not 0 <= point < next_id:  # there are no more in reach
                free[row] = -1
                break
            rival = state.holders[point] - 1
            if rival >= 0:
                if state.distances[rival] < distance or (state.distances[rival] == distance and rival < query):
                    continue
                state.distances[rival], state.ids[rival] = np.inf, MISSING
            state.holders[point], free[row] = query + 1, rival
            state.distances[query], state.ids[query] = distance, point
    return 0
