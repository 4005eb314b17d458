"""Reads nodes and leaves of a tree. Links come from the file, so each is checked before it is followed."""

import numpy as np

from kdstore.kernels.arguments import (
    DAMAGED,
    FANOUT,
    FIRST_CHILD,
    LEAF_BITS,
    LEAF_SIZE,
    LEAF_START,
    LINK_FIELDS,
    TWIG,
    Array,
    Ids,
    Tree,
)
from kdstore.kernels.toolchain.compiler import kernel
from kdstore.kernels.toolchain.memory import at, local, present, to_int
from kdstore.kernels.toolchain.simd import Lanes, load

ALL_SLOTS = 2**LEAF_SIZE - 1
ALL_CHILDREN = 2**FANOUT - 1


@kernel
def leaf_of(slot: int) -> int:
    return slot >> LEAF_BITS


@kernel
def lane_of(slot: int) -> int:
    """Return a slot's position in its leaf."""
    return slot & (LEAF_SIZE - 1)


@kernel
def link(links: Array, node: int, field: int) -> int:
    return to_int(links[node * LINK_FIELDS + field])


@kernel
def child_of(tree: Tree, node: int, lane: int) -> tuple[int, bool]:
    """Return a child's number, or DAMAGED, and whether it is a leaf.

    Children come before their parents in the file, so no chain of accepted links can loop.
    """
    first = link(tree.links, node, FIRST_CHILD)
    is_leaf = first == TWIG
    child = (link(tree.links, node, LEAF_START) if is_leaf else first) + lane
    return (child if child < (tree.leaves if is_leaf else node) else DAMAGED), is_leaf


@kernel
def first_numbered_child(tree: Tree, node: int) -> int:
    """Return the number of a node's first child, among all the leaves and nodes of numbered trees."""
    child, is_leaf = child_of(tree, node, 0)
    return child + (tree.leaf_base if is_leaf else tree.node_base)


@kernel
def numbered_slot(tree: Tree, leaf: int) -> int:
    """Return the number of a leaf's first slot, among all those of numbered trees."""
    return (tree.leaf_base + leaf) * LEAF_SIZE


@kernel
def node_boxes(boxes: Array, dim: int, node: int) -> Array:
    return at(boxes, node * dim * 2 * FANOUT)


@kernel
def leaf_points(tree: Tree, dim: int, leaf: int) -> Array:
    return at(tree.points, leaf * dim * LEAF_SIZE)


@kernel
def open_slots(tree: Tree, leaf: int) -> int:
    """Return a bit for each slot that neither a delete nor a filter rules out."""
    return to_int(tree.leaf_masks[leaf]) if present(tree.leaf_masks) else ALL_SLOTS


@kernel
def open_children(tree: Tree, node: int) -> int:
    return to_int(tree.node_masks[node]) if present(tree.node_masks) else ALL_CHILDREN


@kernel
def slot_id(tree: Tree, slot: int) -> int:
    if tree.wide_ids:
        return tree.id_base + to_int(tree.ids[2 * slot]) + (to_int(tree.ids[2 * slot + 1]) << 32)
    return tree.id_base + to_int(tree.ids[slot])


@kernel
def leaf_ids(tree: Tree, leaf: int) -> Lanes:
    """Return the id in each slot of a leaf."""
    if not tree.wide_ids:
        return load(tree.ids, leaf * LEAF_SIZE, LEAF_SIZE) + tree.id_base
    spare = local(np.int64, LEAF_SIZE)
    for lane in range(LEAF_SIZE):
        spare[lane] = slot_id(tree, leaf * LEAF_SIZE + lane)
    return load(spare, 0, LEAF_SIZE)


@kernel
def row_id(ids: Ids, row: int) -> int:
    return ids.listed[row] if present(ids.listed) else ids.first + row


@kernel
def entry_or_own(table: Array, position: int) -> int:
    """Return `table[position]`, or `position` itself if there is no table."""
    return to_int(table[position]) if present(table) else position
