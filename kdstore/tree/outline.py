"""A segment seen as the binary k-d tree that it was built as. A stored node holds three levels of it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from kdstore.kernels.arguments import COUNT, FIRST_CHILD, LEAF_SIZE, LEAF_START, LEAF_STOP, TWIG
from kdstore.tree.masks import count_open
from kdstore.tree.segment import Segment


class Node(NamedTuple):
    """One node of the binary tree. On earth and sky, its axes are those of the unit vectors."""

    segment: int
    depth: int  # 0 for a segment's root
    count: int  # type: ignore[assignment]  # live points below it
    low: np.ndarray  # the corners of a tight box around the stored points below it
    high: np.ndarray
    axis: int | None  # the split between its two children; None for a leaf
    split: float | None  # midway between their boxes, which may overlap by a rounding error
    ids: np.ndarray | None  # a leaf's live points


def outline(
    segment: Segment, number: int, max_depth: float, enters: Callable[[Node], bool] = lambda _: True
) -> Iterator[Node]:
    """Yield nodes down to `max_depth`, each before its children, reading only those that it yields.

    The children of a node that `enters` turns down are skipped.
    """
    pending = [(0, segment.root, segment.children(segment.root))]
    while pending:
        depth, node, children = pending.pop()
        all_boxes, links = segment.node(node)
        has_leaves = links[FIRST_CHILD] == TWIG
        if len(children) == 1 and not has_leaves:
            pending.append((depth, children[0], segment.children(children[0])))
            continue
        first = children.start - segment.children(node).start
        boxes = all_boxes[:, :, first : first + len(children)]
        low, high, half = boxes[:, 0].min(axis=1), boxes[:, 1].max(axis=1), len(children) // 2
        leaves = children
        if not has_leaves:
            _, below = segment.nodes(slice(children.start, children.stop))
            leaves = range(below[0, LEAF_START], below[-1, LEAF_STOP])
        if has_leaves or segment.deleted:
            count = count_open(segment.live_masks[leaves.start : leaves.stop])
        else:
            count = int(below[:, COUNT].sum())
        if not half:
            slots = segment.open_slots(segment.live_masks, slice(leaves.start * LEAF_SIZE, leaves.stop * LEAF_SIZE))
            yield Node(number, depth, count, low, high, None, None, np.sort(segment.ids_at(slots)))
            continue
        # The file keeps boxes, not splits. The split is the widest axis that parts the two halves.
        left, right = boxes[:, 1, :half].max(axis=1), boxes[:, 0, half:].min(axis=1)
        parts = right - left >= min((right - left).max(), 0)
        axis = int(np.where(parts, high - low, -1).argmax())
        parent = Node(number, depth, count, low, high, axis, (float(left[axis]) + float(right[axis])) / 2, None)
        yield parent
        if depth < max_depth and enters(parent):
            pending += [(depth + 1, node, children[half:]), (depth + 1, node, children[:half])]
