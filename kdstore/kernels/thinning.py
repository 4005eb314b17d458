"""The sink behind `thin`: each point that is kept closes the slots around it, in the trees' own leaf masks."""

from typing import Any

from kdstore.kernels.access import lane_of, leaf_of, leaf_points, open_slots
from kdstore.kernels.arguments import DAMAGED, LEAF_SIZE, POINTS, Array, Metric, Regions, Tree
from kdstore.kernels.teams import PATIENT, Team, finish_none, screen_none, search, take_none
from kdstore.kernels.toolchain.compiler import kernel
from kdstore.kernels.toolchain.simd import Lanes
from kdstore.kernels.trust import note_row


@kernel
def close_hits(
    metric: Metric, tree: Tree, leaf: int, team: Team, member: int, slots: int, measures: Lanes, _: Any
) -> None:
    tree.leaf_masks[leaf] &= ~slots


@kernel
def thin_slots(start: int, stop: int, metric: Metric, forest: Array, trees: int, ball: Regions, slots: Array) -> int:
    """Keep each of the first tree's `slots` that is still open, in turn. `ball` is room for one query."""
    tree = forest[0]
    for position in range(start, stop):
        leaf, lane = leaf_of(slots[position]), lane_of(slots[position])
        if not open_slots(tree, leaf) >> lane & 1:
            continue
        note_row(tree, POINTS, leaf)
        for axis in range(metric.dim):
            ball.low[axis] = leaf_points(tree, metric.dim, leaf)[axis * LEAF_SIZE + lane]
        if search(0, 1, metric, forest, trees, ball, PATIENT, screen_none, take_none, close_hits, finish_none, 0):
            return DAMAGED
        tree.leaf_masks[leaf] |= 1 << lane  # no later point that is kept can reach it
    return 0
