"""The nearest-neighbour search for queries that the tree fails to prune for, as happens in many dimensions.

Queries that go their own ways then only wait for the cache, so each leaf is fetched once for a whole squad.
Euclidean distances are first taken roughly, in float32, and only leaves that may matter are scanned exactly.
"""

import math
from typing import NamedTuple

import numpy as np

from kdstore.kernels.access import child_of, leaf_points, link, node_boxes
from kdstore.kernels.arguments import (
    DAMAGED,
    EUCLIDEAN,
    FANOUT,
    FIRST_CHILD,
    LEAF_SIZE,
    LEAF_START,
    LEAF_STOP,
    MAX_DIM,
    MAX_SQUAD,
    TWIG,
    Array,
    Batch,
    Metric,
    Pools,
    Tree,
    Wanted,
)
from kdstore.kernels.metric import scaled
from kdstore.kernels.moves import Squad, gaps_to_children, scan_leaves
from kdstore.kernels.toolchain.compiler import kernel
from kdstore.kernels.toolchain.memory import at, count_bits, first_bit, local, prefetch
from kdstore.kernels.toolchain.simd import (
    Lanes,
    bits,
    largest,
    load,
    load_narrow,
    multiply_add,
    narrow,
    smallest,
    store,
)
from kdstore.kernels.toolchain.target import has_wide_vectors
from kdstore.kernels.trust import note_leaf, note_node

ROUGH_QUERIES = MAX_SQUAD * MAX_DIM
ROUGH_LEAF = LEAF_SIZE * MAX_DIM
STRIP = LEAF_SIZE if has_wide_vectors() else LEAF_SIZE // 2  # slots: few enough for four sums to stay in registers
# In the unit cube, with up to 64 axes, a rough distance exceeds the true one by less than these.
RELATIVE_ERROR, ABSOLUTE_ERROR = 1e-5, 2.0**-19


class Rough(NamedTuple):
    """float32 coordinates, moved and scaled so that the tree fits the unit cube."""

    origin: Array
    scale: float
    queries: Array  # (members, dim)
    leaf: Array  # (dim, LEAF_SIZE)


@kernel
def roughen(metric: Metric, tree: Tree, batch: Batch, squad: Squad, room: Rough) -> Rough:
    dim = metric.dim
    boxes, extent = node_boxes(tree.boxes, dim, tree.root), 1e-100
    for axis in range(dim):
        room.origin[axis] = smallest(load(boxes, 2 * axis * FANOUT, FANOUT))
        width = largest(load(boxes, (2 * axis + 1) * FANOUT, FANOUT)) - room.origin[axis]
        extent = max(extent, scaled(metric, axis, width))
    for member in range(squad.size):
        for axis in range(dim):
            value = batch.queries[squad.rows[member] * dim + axis]
            room.queries[member * dim + axis] = scaled(metric, axis, value - room.origin[axis]) / extent
    return Rough(room.origin, 1 / extent, room.queries, room.leaf)


@kernel
def add_square(total: Lanes, offsets: Lanes) -> Lanes:
    return multiply_add(offsets, offsets, total)


@kernel
def bit_if_reached(squares: Lanes, member: int, squad: Squad, rough: Rough) -> int:
    limit = math.sqrt(squad.reaches[member]) * rough.scale * (1 + RELATIVE_ERROR) + ABSOLUTE_ERROR
    return (bits(squares <= limit * limit) != 0) << member


@kernel
def next_member(waiting: int, otherwise: int) -> tuple[int, int]:
    return (first_bit(waiting) if waiting else otherwise), waiting & (waiting - 1)


@kernel
def may_reach(metric: Metric, points: Array, squad: Squad, waiting: int, rough: Rough) -> int:
    """Return the waiting members that may have a point of the leaf in reach."""
    dim = metric.dim
    for axis in range(dim):
        values = load(points, axis * LEAF_SIZE, LEAF_SIZE)
        store(rough.leaf, axis * LEAF_SIZE, narrow(scaled(metric, axis, values - rough.origin[axis]) * rough.scale))
    reached, first = 0, load_narrow(rough.leaf, 0, STRIP)
    while waiting:  # four at a time, since each sum has to wait for its last step
        a, waiting = next_member(waiting, 0)
        b, waiting = next_member(waiting, a)
        c, waiting = next_member(waiting, a)
        d, waiting = next_member(waiting, a)
        for slot in range(0, LEAF_SIZE, STRIP):
            to_a = to_b = to_c = to_d = first - first
            for axis in range(dim):
                column, queries = load_narrow(rough.leaf, axis * LEAF_SIZE + slot, STRIP), at(rough.queries, axis)
                to_a, to_b = add_square(to_a, column - queries[a * dim]), add_square(to_b, column - queries[b * dim])
                to_c, to_d = add_square(to_c, column - queries[c * dim]), add_square(to_d, column - queries[d * dim])
                prefetch(at(points, (dim + axis) * LEAF_SIZE + (count_bits(waiting) & 12) * 2))  # the next leaf
            reached |= bit_if_reached(to_a, a, squad, rough) | bit_if_reached(to_b, b, squad, rough)
            reached |= bit_if_reached(to_c, c, squad, rough) | bit_if_reached(to_d, d, squad, rough)
    return reached


@kernel
def sweep(
    metric: Metric, wanted: Wanted, tree: Tree, own_leaf: int, batch: Batch, squad: Squad, members: int, pools: Pools
) -> int:
    """Pass all leaves by the `members` whose bit is set. Returns 0, or DAMAGED."""
    rough = Rough(local(np.float64, MAX_DIM), 0.0, local(np.float32, ROUGH_QUERIES), local(np.float32, ROUGH_LEAF))
    is_rough = metric.norm == EUCLIDEAN and not metric.periodic
    if is_rough:
        rough = roughen(metric, tree, batch, squad, rough)
    for node in range(tree.root + 1):
        note_node(tree, node)
        if link(tree.links, node, FIRST_CHILD) != TWIG:
            continue
        for member in range(squad.size):
            if members >> member & 1:
                store(squad.gaps, member * FANOUT, gaps_to_children(metric, tree, node, batch, squad, member))
        for lane in range(min(link(tree.links, node, LEAF_STOP) - link(tree.links, node, LEAF_START), FANOUT)):
            leaf, waiting = child_of(tree, node, lane)[0], 0
            if leaf == DAMAGED:
                return DAMAGED
            for member in range(squad.size):
                squad.targets[member] = leaf
                waiting |= (squad.gaps[member * FANOUT + lane] <= squad.reaches[member]) << member
            waiting &= members
            if is_rough and count_bits(waiting) > 2:
                note_leaf(tree, leaf)
                waiting = may_reach(metric, leaf_points(tree, metric.dim, leaf), squad, waiting, rough)
            scan_leaves(metric, wanted, tree, own_leaf, batch, squad, waiting, pools)
    return 0
