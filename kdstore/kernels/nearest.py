"""The k-nearest-neighbour search: depth first and nearest child first, for a squad of queries at a time."""

from typing import NamedTuple

import numpy as np

from kdstore.kernels.access import ALL_CHILDREN, child_of, entry_or_own, node_boxes
from kdstore.kernels.arguments import (
    DAMAGED,
    FANOUT,
    HAS_INVALID,
    HAS_TINY,
    LARGEST_COORDINATE,
    MAX_DEPTH,
    MAX_DIM,
    MAX_SQUAD,
    UNUSUAL,
    Array,
    Batch,
    Metric,
    Pools,
    Tree,
    Wanted,
)
from kdstore.kernels.best import Bound, begin, finish
from kdstore.kernels.metric import Span, child_gaps, key_limit
from kdstore.kernels.moves import Queues, Squad, open_nodes, pile_of, retreat, scan_leaves, set_bound
from kdstore.kernels.rows import inspect
from kdstore.kernels.sweep import sweep
from kdstore.kernels.toolchain.compiler import kernel
from kdstore.kernels.toolchain.memory import at, count_bits, first_bit, local, prefetch, present
from kdstore.kernels.toolchain.simd import bits, keep, load, smallest
from kdstore.kernels.trust import note_node

TRAIL_NODES = MAX_SQUAD * MAX_DEPTH
TRAIL_GAPS = TRAIL_NODES * FANOUT


class Start(NamedTuple):
    """Where some members of a squad start a search."""

    node: int
    children: int  # a bit for each that is to be searched
    members: int


@kernel
def search_below(
    metric: Metric, wanted: Wanted, tree: Tree, own_leaf: int, batch: Batch, squad: Squad, start: Start, pools: Pools
) -> int:
    """Search from one node. Returns a bit for each member that ran out of patience, or DAMAGED."""
    for member in range(squad.size):
        squad.targets[member], squad.levels[member] = start.node, -1
    queues, children, rounds = Queues(start.members, 0, 0, 0), start.children, 0
    while queues.opening | queues.scanning | queues.retreating:
        if wanted.patience and rounds > wanted.patience + (tree.leaves >> 6):
            return queues.opening | queues.scanning | queues.retreating
        while queues.opening and not queues.damaged:
            queues, children = open_nodes(metric, tree, batch, squad, children, queues), ALL_CHILDREN
        if queues.damaged:
            return DAMAGED
        scan_leaves(metric, wanted, tree, own_leaf, batch, squad, queues.scanning, pools)
        queues = retreat(metric, tree, squad, Queues(0, 0, queues.retreating | queues.scanning, 0))
        rounds += 1
    return 0


@kernel
def search_tree(
    metric: Metric, wanted: Wanted, tree: Tree, own_leaf: int, batch: Batch, squad: Squad, pools: Pools
) -> int:
    """Search one tree for a squad. Returns a bit for each member that ran out of patience, or DAMAGED.

    While the box around the whole squad touches just one child, the squad descends as one: for a squad of
    stored points, leaf against node. On the way back up, a member stops only where the others are in reach.
    """
    low, high = local(np.float64, MAX_DIM), local(np.float64, MAX_DIM)
    for axis in range(metric.dim):
        least, greatest = np.inf, -np.inf
        for member in range(squad.size):
            value = batch.queries[squad.rows[member] * metric.dim + axis]
            least, greatest = (value if value < least else least), (value if value > greatest else greatest)
        low[axis], high[axis] = least, greatest
    path, rest, clearances = local(np.int64, MAX_DEPTH), local(np.int64, MAX_DEPTH), local(np.float64, MAX_DEPTH)
    depth, path[0] = 0, tree.root
    while depth < MAX_DEPTH - 1:
        note_node(tree, path[depth])
        gaps = child_gaps(metric, Span(low, high, node_boxes(tree.boxes, metric.dim, path[depth])))
        touched = bits(gaps == 0.0)
        child, is_leaf = child_of(tree, path[depth], first_bit(touched | 1 << FANOUT))
        if count_bits(touched) != 1 or is_leaf or child == DAMAGED:
            break
        rest[depth], clearances[depth] = ~touched, smallest(keep(gaps, ~touched, np.inf))
        depth += 1
        path[depth] = child
    rest[depth], clearances[depth], exhausted = ALL_CHILDREN, 0.0, 0

    for level in range(depth, -1, -1):
        members = 0
        for lanes in range(0, MAX_SQUAD, 8):
            members |= bits(load(squad.reaches, lanes, 8) >= clearances[level]) << lanes
        start = Start(path[level], rest[level], members & ((1 << squad.size) - 1) & ~exhausted)
        outcome = search_below(metric, wanted, tree, own_leaf, batch, squad, start, pools) if start.members else 0
        if outcome == DAMAGED:
            return DAMAGED
        exhausted |= outcome
    return exhausted


@kernel
def search_nearest(
    start: int, stop: int, metric: Metric, wanted: Wanted, forest: Array, trees: int, batch: Batch, pools: Pools
) -> int:
    """Answer the queries from `start` to `stop` in the batch's order. Returns 0, DAMAGED or UNUSUAL."""
    if batch.unchecked and inspect(start * metric.dim, stop * metric.dim, batch.queries) & (HAS_INVALID | HAS_TINY):
        return UNUSUAL
    if metric.scaled and batch.unchecked:
        for place in range(start * metric.dim, stop * metric.dim):
            if abs(batch.queries[place]) * metric.scale[place % metric.dim] > LARGEST_COORDINATE:
                return UNUSUAL
    rows, targets, levels = local(np.int64, MAX_SQUAD), local(np.int64, MAX_SQUAD), local(np.int64, MAX_SQUAD)
    bounds, reaches = local(Bound(0.0, 0, 0.0, 0, 0), MAX_SQUAD), local(np.float64, MAX_SQUAD)
    nodes, gaps = local(np.int64, TRAIL_NODES), local(np.float64, TRAIL_GAPS)
    limit = key_limit(metric, wanted.max_distance)
    for turn in range((stop - start + pools.squad - 1) // pools.squad):
        first = start + turn * pools.squad
        squad = Squad(min(pools.squad, stop - first), rows, bounds, reaches, targets, levels, nodes, gaps)
        for member in range(squad.size):
            rows[member] = entry_or_own(batch.order, first + member)
            set_bound(metric, wanted, squad, member, begin(metric, wanted, pile_of(pools, member), limit))
            if present(batch.order):
                prefetch(at(batch.distances, entry_or_own(batch.rows, rows[member]) * wanted.k))
                prefetch(at(batch.ids, entry_or_own(batch.rows, rows[member]) * wanted.k))
                prefetch(at(batch.queries, batch.order[min(first + member + squad.size, stop - 1)] * metric.dim))

        exhausted = 0
        for number in range(trees):
            own_leaf = batch.own_leaf if number == 0 else -1
            outcome = search_tree(metric, wanted, forest[number], own_leaf, batch, squad, pools)
            if outcome == DAMAGED:
                return DAMAGED
            exhausted |= outcome
        if wanted.patience and exhausted:
            for member in range(squad.size):
                if exhausted >> member & 1:  # start again, so that no point is met twice, but keep the bound
                    bound = begin(metric, wanted, pile_of(pools, member), bounds[member].key)
                    set_bound(metric, wanted, squad, member, bound)
            for number in range(trees):
                own_leaf = batch.own_leaf if number == 0 else -1
                if sweep(metric, wanted, forest[number], own_leaf, batch, squad, exhausted, pools) == DAMAGED:
                    return DAMAGED

        for member in range(squad.size):
            offset = entry_or_own(batch.rows, rows[member]) * wanted.k
            pile = pile_of(pools, member)
            finish(metric, wanted, pile, bounds[member], at(batch.distances, offset), at(batch.ids, offset))
    return 0
