"""Counts the votes of each query's neighbours."""

from kdstore.kernels.arguments import Array
from kdstore.kernels.toolchain.compiler import kernel


@kernel
def elect(
    start: int, stop: int, k: int, classes: Array, weights: Array, by_nearest: int, totals: Array, winners: Array
) -> int:
    """Write each query's heaviest class, or -1 if nobody votes. `totals` is a zero for each class.

    A tie goes to the lowest class, or `by_nearest` to the one that comes first among the neighbours.
    """
    for query in range(start, stop):
        votes = range(query * k, (query + 1) * k)
        for vote in votes:
            totals[classes[vote]] += weights[vote]
        winner, most = -1, 0.0
        for vote in votes:
            candidate = classes[vote]
            total = totals[candidate] if weights[vote] > 0 else 0.0
            wins = (total > most) | ((total == most) & (candidate < winner) & (by_nearest == 0))
            winner, most = (candidate, total) if wins else (winner, most)
        for vote in votes:
            totals[classes[vote]] = 0.0
        winners[query] = winner
    return 0
