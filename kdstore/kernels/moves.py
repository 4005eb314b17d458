"""The moves of a nearest-neighbour search, which a squad of queries makes in step.

Alone, a query spends its time waiting: for the cache, for its own last result, and after branches that
can't be predicted. So each member of a squad waits in a queue for its next move, and a whole queue moves
at once, with the processor overlapping the members' waits. There are three moves:

- *open* a node: measure the gaps to its children, leave them on the member's trail, and go to the nearest;
- *scan* a leaf;
- *retreat* to the deepest node on the trail that has a child in reach, and go to that child.
"""

from typing import NamedTuple

import numpy as np

from kdstore.kernels.access import ALL_CHILDREN, child_of, leaf_points, node_boxes, open_children
from kdstore.kernels.arguments import (
    DAMAGED,
    FANOUT,
    LEAF_SIZE,
    MAX_DEPTH,
    MAX_SQUAD,
    MISSING,
    Array,
    Batch,
    Metric,
    Pile,
    Pools,
    Tree,
    Wanted,
)
from kdstore.kernels.best import Bound, admit, screen
from kdstore.kernels.metric import SLACK, Span, child_gaps, is_squared, keys_of
from kdstore.kernels.sorting import precedes
from kdstore.kernels.toolchain.compiler import kernel
from kdstore.kernels.toolchain.memory import CACHE_LINE, address, at, first_bit, local, prefetch, present
from kdstore.kernels.toolchain.simd import Lanes, bits, keep, load, minimum, smallest, store, where
from kdstore.kernels.trust import note_leaf, note_node

MEASURED = MAX_SQUAD * LEAF_SIZE


class Squad(NamedTuple):
    """The state of the queries that are searched together. Each array has an entry for each member."""

    size: int
    rows: Array  # in the batch
    bounds: Array
    reaches: Array  # the largest gap at which a box is worth opening
    targets: Array  # the node to open or the leaf to scan
    levels: Array  # the depth of the last node on the trail
    nodes: Array  # the trail: for each level and member, the node that the query is in,
    gaps: Array  # and the gaps to those of its children that it has yet to visit


class Queues(NamedTuple):
    """A bit for each member that waits for each move."""

    opening: int
    scanning: int
    retreating: int
    damaged: int  # or that met a link that can't be right


@kernel
def pile_of(pools: Pools, member: int) -> Pile:
    own, spare = member * pools.capacity, pools.squad * pools.capacity
    return Pile(at(pools.keys, own), at(pools.ids, own), at(pools.keys, spare), at(pools.ids, spare))


@kernel
def set_bound(metric: Metric, wanted: Wanted, squad: Squad, member: int, bound: Bound) -> None:
    shrink = wanted.shrink * wanted.shrink if is_squared(metric) else wanted.shrink
    # eps may swap a neighbour for another, but never lose one, so it waits until there are k.
    squad.bounds[member], squad.reaches[member] = bound, bound.reach * (shrink if bound.id != MISSING else 1.0)


@kernel
def gaps_to_children(metric: Metric, tree: Tree, node: int, batch: Batch, squad: Squad, member: int) -> Lanes:
    query = at(batch.queries, squad.rows[member] * metric.dim)
    gaps = child_gaps(metric, Span(query, query, node_boxes(tree.boxes, metric.dim, node)))
    if metric.periodic:  # a damaged box can then give NaN, which would hide the nearest child from `advance` forever
        gaps = minimum(gaps, np.inf)
    return keep(gaps, open_children(tree, node), np.inf) if present(tree.node_masks) else gaps


@kernel
def without_lost_ties(metric: Metric, tree: Tree, node: int, gaps: Lanes, bound: Bound) -> Lanes:
    """Close the children that can at best tie with the bound, and hold only higher ids.

    Without this, a million copies of one point would all be visited.
    """
    lowest = load(tree.lowest, node * FANOUT, FANOUT) + tree.id_base
    return where(precedes(keys_of(metric, gaps), lowest, bound.key, bound.id), gaps, np.inf)


@kernel
def advance(metric: Metric, tree: Tree, squad: Squad, member: int, level: int, gaps: Lanes, queues: Queues) -> Queues:
    """Queue a member for the nearest child of the node at `level`, or to retreat if none is in reach."""
    step, reach = level * MAX_SQUAD + member, squad.reaches[member]
    node, gap = squad.nodes[step], smallest(gaps)
    if (gap <= reach) & (gap >= reach * (1 - 4 * SLACK)):
        gaps = without_lost_ties(metric, tree, node, gaps, squad.bounds[member])
        gap = smallest(gaps)
    lane = first_bit(bits(gaps == gap) | 1 << (FANOUT - 1))
    store(squad.gaps, step * FANOUT, gaps)
    squad.gaps[step * FANOUT + lane] = np.inf
    child, is_leaf = child_of(tree, node, lane)
    squad.targets[member], squad.levels[member] = child, level
    leaf, boxes = address(leaf_points(tree, metric.dim, child)), address(node_boxes(tree.boxes, metric.dim, child))
    for line in range(6):
        prefetch((leaf if is_leaf else boxes) + line * CACHE_LINE)
    bit = 1 << member
    going = bit * (gap <= reach)
    scanning = going * is_leaf
    return Queues(
        queues.opening | going ^ scanning,
        queues.scanning | scanning,
        queues.retreating | bit ^ going,
        queues.damaged | going * ((child == DAMAGED) | (level == MAX_DEPTH - 1)),
    )


@kernel
def open_nodes(metric: Metric, tree: Tree, batch: Batch, squad: Squad, children: int, queues: Queues) -> Queues:
    waiting, queues = queues.opening, Queues(0, queues.scanning, queues.retreating, queues.damaged)
    while waiting:
        member = first_bit(waiting)
        waiting &= waiting - 1
        node, level = squad.targets[member], squad.levels[member] + 1
        squad.nodes[level * MAX_SQUAD + member] = node
        note_node(tree, node)
        gaps = gaps_to_children(metric, tree, node, batch, squad, member)
        if children != ALL_CHILDREN:
            gaps = keep(gaps, children, np.inf)
        queues = advance(metric, tree, squad, member, level, gaps, queues)
    return queues


@kernel
def retreat(metric: Metric, tree: Tree, squad: Squad, queues: Queues) -> Queues:
    """Members with nothing left in reach leave the queues."""
    waiting, unfinished, height = queues.retreating, 0, 0
    for member in range(squad.size):  # one length for every loop below, so that its end is predicted
        height = max(height, squad.levels[member] + 1)
    while waiting:
        member = first_bit(waiting)
        waiting &= waiting - 1
        deepest = -1
        for level in range(height):
            in_reach = bits(load(squad.gaps, (level * MAX_SQUAD + member) * FANOUT, FANOUT) <= squad.reaches[member])
            deepest = level if (in_reach != 0) & (level <= squad.levels[member]) else deepest
        squad.levels[member] = deepest
        unfinished |= (deepest >= 0) << member
    queues = Queues(queues.opening, queues.scanning, 0, queues.damaged)
    while unfinished:
        member = first_bit(unfinished)
        unfinished &= unfinished - 1
        level = squad.levels[member]
        gaps = load(squad.gaps, (level * MAX_SQUAD + member) * FANOUT, FANOUT)
        queues = advance(metric, tree, squad, member, level, gaps, queues)
    return queues


@kernel
def scan_leaves(
    metric: Metric, wanted: Wanted, tree: Tree, own_leaf: int, batch: Batch, squad: Squad, waiting: int, pools: Pools
) -> None:
    """Offer each waiting member its target. `own_leaf` is where the queries start, if this tree holds them."""
    measured, masks, passed = local(np.float64, MEASURED), local(np.int64, MAX_SQUAD), 0
    unnoted = waiting if present(tree.trust.leaves) else 0
    while unnoted:  # apart, to keep the next loop lean
        note_leaf(tree, squad.targets[first_bit(unnoted)])
        unnoted &= unnoted - 1
    while waiting:
        member = first_bit(waiting)
        waiting &= waiting - 1
        later = waiting & (waiting - 1)
        ahead = leaf_points(tree, metric.dim, squad.targets[first_bit(later & (later - 1) | 1 << MAX_SQUAD - 1)])
        for line in range(6, 12):  # `advance` asked for the first six
            prefetch(address(ahead) + line * CACHE_LINE)
        row, leaf, bound = squad.rows[member], squad.targets[member], squad.bounds[member]
        query, own_slot = at(batch.queries, row * metric.dim), own_leaf * LEAF_SIZE + row if own_leaf >= 0 else -1
        if squad.size == 1:  # with no other member's work to hide it, this wait would follow the leaf's
            prefetch(at(tree.ids, leaf * LEAF_SIZE))
            prefetch(at(tree.ids, (leaf + 1) * LEAF_SIZE - 1))
        masks[member] = screen(metric, wanted, tree, leaf, query, own_slot, bound, at(measured, member * LEAF_SIZE))
        passed |= (masks[member] != 0) << member
        prefetch(at(tree.ids, leaf * LEAF_SIZE + first_bit(masks[member] | 1 << LEAF_SIZE)))
    while passed:
        member = first_bit(passed)
        passed &= passed - 1
        leaf, own, pile = squad.targets[member], at(measured, member * LEAF_SIZE), pile_of(pools, member)
        bound = admit(metric, wanted, tree, leaf, own, masks[member], pile, squad.bounds[member])
        set_bound(metric, wanted, squad, member, bound)
