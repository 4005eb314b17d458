"""The sink behind `cluster`: it joins the sets of each pair that it meets, in a forest of numbered slots.

A set's *root* is its lowest slot. Threads share the forest without locks. Only a root gets a new parent, by a
compare-and-swap, and any other write just shortens a path, so whatever parent is read is in the same set.

Dense data have far more pairs than points. But stored leaves look for earlier slots, most of which are one set by then,
and a leaf or a node that is known to be one set is passed over by the members that are in it.
"""

from typing import NamedTuple

import numpy as np

from kdstore.kernels.access import first_numbered_child, numbered_slot, open_children
from kdstore.kernels.arguments import FANOUT, LEAF_SIZE, NO_SLOT, TEAM, Array, Metric, Regions, Sets, Tree
from kdstore.kernels.teams import EAGER, Team, search
from kdstore.kernels.toolchain.compiler import kernel
from kdstore.kernels.toolchain.memory import first_bit, local, swap_if, to_int
from kdstore.kernels.toolchain.simd import Lanes, bits, lane_numbers, load, repeat, store, where


class Joiner(NamedTuple):
    sets: Sets
    roots: Array  # for each member, a slot in its set: the root, unless another thread has just changed that
    child_roots: Array  # the same for each child of the node at hand, or NO_SLOT if it isn't known to be one set


@kernel
def root_of(parents: Array, slot: int) -> int:
    parent = to_int(parents[slot])
    while parent != slot:
        grandparent = to_int(parents[parent])
        if grandparent != parent:
            parents[slot] = grandparent
        slot, parent = parent, grandparent
    return slot


@kernel
def unjoined(tree: Tree, node: int, members: int, joiner: Joiner) -> int:
    parents, joined, _ = joiner.sets
    if joined[tree.node_base + node] != NO_SLOT:
        root = root_of(parents, to_int(joined[tree.node_base + node]))
        store(joiner.child_roots, 0, repeat(root, FANOUT))
        return members & ~bits(load(joiner.roots, 0, TEAM) == root)
    first, children, root = first_numbered_child(tree, node), open_children(tree, node), NO_SLOT
    store(joiner.child_roots, 0, load(joined, first, FANOUT))
    known = children & ~bits(load(joiner.child_roots, 0, FANOUT) == NO_SLOT)
    while known:
        lane = first_bit(known)
        known &= known - 1
        joiner.child_roots[lane] = root = root_of(parents, joiner.child_roots[lane])
    if root != NO_SLOT and not children & ~bits(load(joiner.child_roots, 0, FANOUT) == root):
        joined[tree.node_base + node] = root
    return members


@kernel
def already_joined(
    metric: Metric, tree: Tree, node: int, team: Team, member: int, children: int, joiner: Joiner
) -> int:
    return children & bits(load(joiner.child_roots, 0, FANOUT) == joiner.roots[member])


@kernel
def join_leaf(
    metric: Metric, tree: Tree, leaf: int, team: Team, member: int, slots: int, measures: Lanes, joiner: Joiner
) -> None:
    parents, first = joiner.sets.parents, numbered_slot(tree, leaf)
    seen = load(parents, first, LEAF_SIZE)
    slots &= ~bits(seen == joiner.roots[member])
    while slots:
        slot = first + first_bit(slots)
        slots &= (slots - 1) & ~bits(seen == to_int(parents[slot]))
        before = ours = joiner.roots[member]
        while True:
            ours, slot = root_of(parents, ours), root_of(parents, slot)
            if ours == slot or swap_if(parents, max(ours, slot), max(ours, slot), min(ours, slot)):
                break
        roots = load(joiner.roots, 0, TEAM)
        store(joiner.roots, 0, where((roots == before) | (roots == slot), min(ours, slot), roots))


@kernel
def note_if_one_set(metric: Metric, team: Team, joiner: Joiner) -> int:
    parents, joined, _ = joiner.sets
    leaf, waiting, common = joiner.sets.leaf_base + team.own_leaf, team.members, -1
    while waiting:
        slot = leaf * LEAF_SIZE + first_bit(waiting)
        waiting &= waiting - 1
        root = root_of(parents, slot)
        if root != slot:
            parents[slot] = root
        common = root if common < 0 or common == root else NO_SLOT
    joined[leaf] = NO_SLOT if common < 0 else common
    store(joiner.roots, 0, lane_numbers(TEAM) + (leaf + 1) * LEAF_SIZE)
    return 0


@kernel
def join_ranges(start: int, stop: int, metric: Metric, forest: Array, trees: int, regions: Regions, sets: Sets) -> int:
    """The queries are whole stored leaves, with every slot that is open in the trees."""
    joiner = Joiner(sets, local(np.int64, TEAM), local(np.int64, FANOUT))
    store(joiner.roots, 0, lane_numbers(TEAM) + ((sets.leaf_base + regions.own_leaf) * LEAF_SIZE + start))
    return search(
        start, stop, metric, forest, trees, regions, EAGER, unjoined, already_joined, join_leaf, note_if_one_set, joiner
    )


@kernel
def flatten_sets(start: int, stop: int, parents: Array) -> int:
    for slot in range(start, stop):
        if parents[slot] != NO_SLOT:
            parents[slot] = root_of(parents, slot)
    return 0


@kernel
def number_sets(
    start: int, stop: int, parents: Array, numbered: Array, count: Array, slots: Array, labels: Array
) -> int:
    """Label slots by their flattened sets, in the order that those are met.

    A root's number takes the place of its parent, and a bit in the leaf masks `numbered` says so.
    """
    for row in range(start, stop):
        slot = slots[row]
        root = slot if numbered[slot // LEAF_SIZE] >> slot % LEAF_SIZE & 1 else to_int(parents[slot])
        if root != NO_SLOT and not numbered[root // LEAF_SIZE] >> root % LEAF_SIZE & 1:
            numbered[root // LEAF_SIZE] |= 1 << root % LEAF_SIZE
            parents[root], count[0] = count[0], count[0] + 1
        labels[row] = -1 if root == NO_SLOT else to_int(parents[root])
    return 0
