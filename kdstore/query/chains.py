"""`unique` among many rivals: both sides get a tree in memory, from which each pair leaves as it is settled.

It takes at most three searches for each query and point, however they lie.
"""

import numpy as np

from kdstore.errors import ResultTooLargeError
from kdstore.filter.projection import narrowed
from kdstore.filter.selection import Selection, loose_segment
from kdstore.kernels import join_calls
from kdstore.kernels.arguments import LEAF_SIZE, MISSING, Metric, Pile, Tree
from kdstore.kernels.calls import Forest
from kdstore.kernels.join_calls import Chain, Parties, Party
from kdstore.query.partners import Nearest
from kdstore.system.limits import require_room
from kdstore.system.threads import share_out
from kdstore.tree.masks import count_open
from kdstore.tree.rows import Rows, join
from kdstore.tree.search.nearest import wanted_for
from kdstore.view import View

COPIES = 8  # of each point and its id, at most, while its tree is built


def by_chains(
    view: View, selection: Selection, metric: Metric, queries: np.ndarray, limits: np.ndarray, workers: int
) -> Nearest | None:
    """Return each placed query's partner, or None if there are no pairs to try or the trees wouldn't fit."""
    asking, count = np.flatnonzero(limits >= 0), sum(map(count_open, selection.masks()))
    if not count or not len(asking):
        return None
    memory = COPIES * 8 * (queries.shape[1] + 1) * (count + len(asking))
    try:
        require_room(memory, "trees", "")
    except ResultTooLargeError:
        return None
    (metric, places), rows = narrowed(view, metric, queries[asking]), join(list(selection.rows(narrow=True)))
    order = np.argsort(rows.ids)  # so that ties fall to the same points
    trees, parties = zip(*(_party(own, memory, workers) for own in (places, rows.points[order])), strict=True)

    longest, pile = (
        2 * min(count, len(asking)) + 1,
        Pile(*(np.empty(5 * LEAF_SIZE, kind) for kind in (np.float64, np.int64) * 2)),
    )
    found = np.full(len(asking), np.inf), np.full(len(asking), MISSING)
    chain = Chain(np.empty(longest, np.int64), longest, limits[asking], *found)
    call = join_calls.follow_chains(metric, wanted_for(0, 1, 0.0, 0.0), Forest(trees), Parties(parties), pile, chain)
    if share_out(lambda: call, trees[0].leaves * LEAF_SIZE, workers=1, grain=LEAF_SIZE):
        return None

    distances, ids = np.full((len(queries), 1), np.inf), np.full((len(queries), 1), MISSING)
    is_matched = chain.partners != MISSING
    distances[asking, 0] = chain.distances
    ids[asking[is_matched], 0] = np.asarray(rows.ids)[order[chain.partners[is_matched]]]
    return distances, ids


def _party(points: np.ndarray, memory: int, workers: int) -> tuple[Tree, Party]:
    """Return a tree, with row numbers for ids, whose masks and lowest ids may be changed."""
    segment = loose_segment([Rows(points, range(len(points)), None)], "float64", False, memory + (64 << 20), workers)
    tree = segment.masked_tree(segment.live_masks.copy())
    parents = np.zeros(segment.leaves + segment.root + 1, np.int64)
    join_calls.note_parents(tree, parents=parents)(0, segment.root + 1)
    return tree._replace(lowest=tree.lowest.copy()), Party(points, segment.group.gate.read("by_id"), parents)
