"""One-to-one matching: a step of deferred acceptance, and chains of nearest neighbours in two shrinking trees."""

import numpy as np

from kdstore.kernels.access import child_of, lane_of, leaf_of, open_children, open_slots, slot_id
from kdstore.kernels.arguments import DAMAGED, FANOUT, LEAF_SIZE, MISSING, Array, Metric, Pile, Tree, Wanted
from kdstore.kernels.best import begin, finish
from kdstore.kernels.join_calls import Chain, Courtship, Party
from kdstore.kernels.metric import key_limit
from kdstore.kernels.toolchain.compiler import kernel
from kdstore.kernels.toolchain.memory import at, first_bit, local, to_int
from kdstore.kernels.windows import Seeker, walk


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


@kernel
def note_parents(start: int, stop: int, tree: Tree, parents: Array) -> int:
    """Write each open child's place among all nodes' lanes. `parents` has the leaves, and then the nodes."""
    for node in range(start, stop):
        for lane in range(FANOUT):
            if open_children(tree, node) >> lane & 1:
                child, is_leaf = child_of(tree, node, lane)
                parents[child if is_leaf else tree.leaves + child] = node * FANOUT + lane
    return 0


@kernel
def withdraw(tree: Tree, party: Party, member: int) -> None:
    """Close a member's slot, and any subtree that this empties. Lowest ids are kept true, so that ties still prune."""
    slot = to_int(party.slots[member])
    child = leaf_of(slot)
    rest = open_slots(tree, child) & ~(1 << lane_of(slot))
    tree.leaf_masks[child], lowest = rest, MISSING
    while rest:
        lowest = min(lowest, slot_id(tree, child * LEAF_SIZE + first_bit(rest)))
        rest &= rest - 1
    while child != tree.leaves + tree.root:
        place = party.parents[child]
        node = place // FANOUT
        if lowest == MISSING:
            tree.node_masks[node] = open_children(tree, node) & ~(1 << place % FANOUT)
        elif lowest == to_int(tree.lowest[place]):
            break
        else:
            tree.lowest[place] = lowest
        child, rest, lowest = tree.leaves + node, open_children(tree, node), MISSING
        while rest:
            lowest = min(lowest, to_int(tree.lowest[node * FANOUT + first_bit(rest)]))
            rest &= rest - 1


@kernel
def follow_chains(
    start: int,
    stop: int,
    metric: Metric,
    wanted: Wanted,
    forest: Array,
    parties: Array,
    no_ranks: Array,
    pile: Pile,
    chain: Chain,
) -> int:
    """Settle the queries in these slots. Party 0 is the queries and party 1 the points, each numbered from 0.

    A chain goes from a query to its nearest point, to that one's nearest query, and so on. Each link is a better pair
    than the last, so it ends in two that are each other's nearest, and no better pair can take either of those.
    """
    measured, distance, found = local(np.float64, LEAF_SIZE), local(np.float64, 1), local(np.int64, 1)
    for slot in range(start, stop):
        chain.members[0] = slot_id(forest[0], slot)
        depth = 0 if open_slots(forest[0], leaf_of(slot)) >> lane_of(slot) & 1 else -1
        while depth >= 0:
            side, member = depth & 1, chain.members[depth]
            # A point needs no limit. If it is beyond that of its nearest query, so is every other, and that one leaves.
            bound = begin(metric, wanted, pile, key_limit(metric, np.inf if side else chain.limits[member]))
            seeker = Seeker(at(parties[side].points, member * metric.dim), no_ranks, found, 0, pile, measured)
            bound, _ = walk(metric, wanted, forest[1 - side], seeker, bound, MISSING)
            finish(metric, wanted, pile, bound, distance, found)
            partner = found[0]
            if partner == MISSING:
                withdraw(forest[side], parties[side], member)
                depth -= 1
            elif depth and partner == chain.members[depth - 1]:
                query = partner if side else member
                chain.distances[query], chain.partners[query] = distance[0], member if side else partner
                withdraw(forest[side], parties[side], member)
                withdraw(forest[1 - side], parties[1 - side], partner)
                depth -= 2
            elif depth + 1 < chain.longest:
                depth += 1
                chain.members[depth] = partner
            else:
                return DAMAGED
    return 0
