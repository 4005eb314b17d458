"""Finds the slots of ids, and keeps the masks that close slots to a search."""

import numpy as np

from kdstore.kernels.access import child_of, lane_of, leaf_of, leaf_points, slot_id
from kdstore.kernels.arguments import BY_ID, DAMAGED, FANOUT, IDS, LEAF_SIZE, POINTS, Array, Tree
from kdstore.kernels.toolchain.compiler import kernel
from kdstore.kernels.toolchain.memory import at, prefetch, to_int
from kdstore.kernels.trust import note_row


@kernel
def find_slots(
    start: int, stop: int, forest: Array, by_id: Array, count: int, span: int, ids: Array, slots: Array
) -> int:
    """Write the slot of each id that the tree holds. `by_id` lists its `count` slots in id order."""
    tree = forest[0]
    for position in range(start, stop):
        offset = ids[position] - tree.id_base
        if not 0 <= offset < span:
            continue
        # Ids are distinct, so only the absent ones can move an id from its own rank.
        low, high = max(offset - (span - count), 0), min(offset, count - 1)
        rank, turn = to_int(offset / span * count), 0
        while low <= high:
            rank = min(max(rank, low), high)
            note_row(tree, BY_ID, rank)
            slot = to_int(by_id[rank])
            if slot >= tree.leaves * LEAF_SIZE:
                return DAMAGED
            note_row(tree, IDS, leaf_of(slot))
            miss = ids[position] - slot_id(tree, slot)
            if miss == 0:
                slots[position] = slot
                break
            low, high = (rank + 1, high) if miss > 0 else (low, rank - 1)
            turn += 1
            rank = rank + to_int(miss / span * count) if turn < 6 else (low + high) >> 1
    return 0


@kernel
def close_slots(start: int, stop: int, slots: Array, leaf_masks: Array, leaves: int) -> int:
    """Clear the bit of each slot."""
    for position in range(start, stop):
        slot = to_int(slots[position])
        if leaf_of(slot) >= leaves:
            return DAMAGED
        leaf_masks[leaf_of(slot)] &= ~(1 << lane_of(slot))
    return 0


@kernel
def mark_open_children(start: int, stop: int, tree: Tree, dim: int) -> int:
    """Fill `tree.node_masks` from `tree.leaf_masks`. Children come first, so one pass in order does it."""
    for node in range(start, stop):
        below = 0
        for lane in range(FANOUT):
            if tree.boxes[node * dim * 2 * FANOUT + lane] < np.inf:
                child, is_leaf = child_of(tree, node, lane)
                if child == DAMAGED:
                    return DAMAGED
                below |= ((tree.leaf_masks[child] if is_leaf else tree.node_masks[child]) != 0) << lane
        tree.node_masks[node] = below
    return 0


@kernel
def copy_points(start: int, stop: int, forest: Array, dim: int, slots: Array, points: Array) -> int:
    """Write the point in each slot as a row."""
    tree = forest[0]
    for row in range(start, stop):
        note_row(tree, POINTS, leaf_of(slots[row]))
        point = at(leaf_points(tree, dim, leaf_of(slots[row])), lane_of(slots[row]))
        prefetch(leaf_points(tree, dim, leaf_of(slots[min(row + 16, stop - 1)])))
        for axis in range(dim):
            points[row * dim + axis] = point[axis * LEAF_SIZE]
    return 0
