"""Checks a segment's invariants, a block at a time. Checksums show what was written; these, that it was right."""

import numpy as np

from kdstore.kernels.arguments import COUNT, FANOUT, FIRST_CHILD, LEAF_SIZE, LEAF_START, LEAF_STOP, NO_ID, TWIG
from kdstore.tree.masks import count_open, is_open, unpack_masks
from kdstore.tree.segment import Segment

BLOCK = 1 << 20  # values


def check_segment(segment: Segment) -> None:
    """Its checksums must have been checked, since this reads the arrays directly."""

    def require(condition: object, failure: str) -> None:
        if not condition:
            raise segment.group.damaged(failure)

    arrays = segment.group.arrays
    links, used = arrays["links"], Segment(segment.group, []).live_masks
    require(count_open(used) == segment.stored, "'unused' doesn't list the unused slots")
    require(count_open(segment.live_masks) == segment.live, "a slot is deleted twice, or an unused one is")
    require(links[-1, LEAF_START:].tolist() == [0, segment.leaves, segment.stored], "the root misses some leaves")

    step = max(BLOCK // (FANOUT * LEAF_SIZE * segment.dim), 1)
    for start in range(0, len(links), step):
        nodes = np.arange(start, min(start + step, len(links)))
        row, lane = np.nonzero(arrays["boxes"][start : start + step, 0, 0] < np.inf)
        parents, where = nodes[row], f"a node from {start} to {nodes[-1]}"
        is_leaf = links[parents, FIRST_CHILD] == TWIG
        children = np.where(is_leaf, links[parents, LEAF_START], links[parents, FIRST_CHILD]) + lane
        require((children < np.where(is_leaf, segment.leaves, parents)).all(), f"{where} has a child out of range")
        require(np.array_equal(parents[lane == 0], nodes), f"{where} has no children")

        boxes, numbers = np.empty((len(children), segment.dim, 2)), np.empty((len(children), 4), np.int64)
        boxes[is_leaf], numbers[is_leaf] = _summarise_leaves(segment, used, children[is_leaf])
        boxes[~is_leaf], numbers[~is_leaf] = _summarise_nodes(segment, children[~is_leaf])
        require(np.array_equal(boxes, arrays["boxes"][parents, :, :, lane]), f"a box of {where} doesn't fit its child")
        require(np.array_equal(numbers[:, 0], arrays["lowest"][parents, lane]), f"a lowest id of {where} is wrong")
        is_first, is_last = lane == 0, np.append(lane[1:] == 0, True)
        starts = np.where(is_first, links[parents, LEAF_START], np.roll(numbers[:, LEAF_STOP], 1))
        require(
            np.array_equal(numbers[:, LEAF_START], starts)
            and np.array_equal(numbers[is_last, LEAF_STOP], links[nodes, LEAF_STOP])
            and np.array_equal(np.add.reduceat(numbers[:, COUNT], np.flatnonzero(is_first)), links[nodes, COUNT]),
            f"the children of {where} don't add up to it",
        )

    for start in range(0, segment.stored, BLOCK):
        slots = arrays["by_id"][max(start - 1, 0) : start + BLOCK].astype(np.int64)
        is_used = slots.max() < segment.slots and is_open(used, slots).all()
        require(is_used, "'by_id' lists a slot that holds no point")
        ids = segment.ids_at(slots)
        require((ids[1:] > ids[:-1]).all() and ids[-1] < segment.ids.stop, "'by_id' isn't in id order")


def _summarise_leaves(segment: Segment, used: np.ndarray, leaves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each leaf's box, and its lowest id followed by the numbers that a node's links hold."""
    points, is_used = segment.group.arrays["points"][leaves], unpack_masks(used[leaves]).reshape(-1, LEAF_SIZE)
    if (np.isnan(points) == is_used[:, None]).any():
        raise segment.group.damaged("'points' is NaN in other slots than the unused ones")
    boxes = np.stack([np.fmin.reduce(points, axis=2), np.fmax.reduce(points, axis=2)], axis=-1)
    lowest = segment.group.arrays["ids"][leaves].min(axis=1, where=is_used, initial=NO_ID)
    return boxes, np.column_stack([lowest, leaves, leaves + 1, np.bitwise_count(used[leaves])])


def _summarise_nodes(segment: Segment, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    inner, numbers = segment.group.arrays["boxes"][nodes], segment.group.arrays["links"][nodes].astype(np.int64)
    numbers[:, 0] = segment.group.arrays["lowest"][nodes].min(axis=1)
    return np.stack([inner[:, :, 0].min(axis=2), inner[:, :, 1].max(axis=2)], axis=-1), numbers
