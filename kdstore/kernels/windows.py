"""Searches in which each query wants only the points whose ranks, in some columns, lie in its own windows.

A query walks the trees, passing over children with no rank in its windows. That is slow if few points qualify, but then
its narrowest window is short. So once the walk has cost as much as a scan of that window would, it scans instead.

With `wanted.k` of 0 it finds every point in reach, and `Bound.pooled` counts them. The trees must have been checked.
"""

from typing import NamedTuple

import numpy as np

from kdstore.kernels.access import (
    child_of,
    entry_or_own,
    lane_of,
    leaf_of,
    leaf_points,
    node_boxes,
    open_children,
    open_slots,
    slot_id,
)
from kdstore.kernels.arguments import (
    DAMAGED,
    FANOUT,
    LEAF_SIZE,
    MAX_DEPTH,
    MISSING,
    Array,
    Metric,
    Pile,
    Tree,
    Wanted,
)
from kdstore.kernels.best import Bound, admit, begin, finish
from kdstore.kernels.join_calls import NO_RANK, SHORT_RUN, Catch, Ranks, Windows
from kdstore.kernels.metric import SLACK, Span, child_gaps, distance_of, key_limit, key_of, leaf_measures, measure_limit
from kdstore.kernels.moves import without_lost_ties
from kdstore.kernels.toolchain.compiler import kernel
from kdstore.kernels.toolchain.memory import at, first_bit, local, prefetch, present, to_int
from kdstore.kernels.toolchain.simd import Lanes, bits, keep, largest, load, minimum, smallest, store, where

RANKS_PER_VISIT = 128  # that a scan covers in the time that a walk takes for a node or a leaf
FIRST_STRIDE = 32  # of a search among sorted values
AHEAD = 16  # ranks whose points are on their way from memory
TRAIL_GAPS = MAX_DEPTH * FANOUT
SPENT, BROKEN = -1, -2  # in place of what is left of a walk's budget


class Seeker(NamedTuple):
    """One query, as one tree sees it."""

    point: Array
    ranks: Array  # for each column
    ends: Array  # two for each column
    columns: int
    pile: Pile
    measured: Array  # room for a leaf's measures


@kernel
def bound_ranks(start: int, stop: int, tree: Tree, dim: int, ranks: Ranks) -> int:
    """Fill in the lowest and highest rank under each child. Children come before their parents."""
    for node in range(start, stop):
        for lane in range(FANOUT):
            least, most = NO_RANK, 0
            if node_boxes(tree.boxes, dim, node)[lane] < np.inf:
                child, is_leaf = child_of(tree, node, lane)
                if child == DAMAGED:
                    return DAMAGED
                if is_leaf:
                    own = load(ranks.of_slot, child * LEAF_SIZE, LEAF_SIZE)
                    least, most = smallest(own), largest(where(own < NO_RANK, own, 0))
                else:
                    least = smallest(load(ranks.least, child * FANOUT, FANOUT))
                    most = largest(load(ranks.most, child * FANOUT, FANOUT))
            ranks.least[node * FANOUT + lane], ranks.most[node * FANOUT + lane] = least, most
    return 0


@kernel
def overlapping(least: Lanes, most: Lanes, start: int, stop: int) -> int:
    """Return a bit for each range of ranks that reaches into a window."""
    after, before = bits(most >= start), bits(least < stop)
    return after & before if start <= stop else (after | before) & bits(least < NO_RANK)


@kernel
def wanted_gaps(metric: Metric, tree: Tree, node: int, seeker: Seeker) -> Lanes:
    children = open_children(tree, node)
    for column in range(seeker.columns):
        ranks = seeker.ranks[column]
        least, most = load(ranks.least, node * FANOUT, FANOUT), load(ranks.most, node * FANOUT, FANOUT)
        children &= overlapping(least, most, seeker.ends[2 * column], seeker.ends[2 * column + 1])
    gaps = child_gaps(metric, Span(seeker.point, seeker.point, node_boxes(tree.boxes, metric.dim, node)))
    return keep(minimum(gaps, np.inf), children, np.inf)


@kernel
def wanted_slots(tree: Tree, leaf: int, seeker: Seeker) -> int:
    mask = open_slots(tree, leaf)
    for column in range(seeker.columns):
        own = load(seeker.ranks[column].of_slot, leaf * LEAF_SIZE, LEAF_SIZE)
        mask &= overlapping(own, own, seeker.ends[2 * column], seeker.ends[2 * column + 1])
    return mask


@kernel
def in_reach(metric: Metric, wanted: Wanted, points: Array, mask: int, seeker: Seeker, bound: Bound) -> int:
    """Measure the slots of a leaf that are in `mask`, and return those that may be among the best."""
    measures = keep(minimum(leaf_measures(metric, seeker.point, points), np.inf), mask, np.inf)
    store(seeker.measured, 0, measures)
    return bits(measures <= (min(bound.reach, smallest(measures) * (1 + SLACK)) if wanted.lanes == 1 else bound.reach))


@kernel
def take(metric: Metric, wanted: Wanted, tree: Tree, leaf: int, mask: int, seeker: Seeker, bound: Bound) -> Bound:
    if wanted.k:
        return admit(metric, wanted, tree, leaf, seeker.measured, mask, seeker.pile, bound)
    count = bound.pooled
    while mask:
        lane = first_bit(mask)
        mask &= mask - 1
        if count < bound.cut_at:
            seeker.pile.keys[count] = distance_of(metric, key_of(metric, seeker.measured[lane]))
            seeker.pile.ids[count] = slot_id(tree, leaf * LEAF_SIZE + lane)
        count += 1
    return Bound(bound.key, bound.id, bound.reach, count, bound.cut_at)


@kernel
def walk(metric: Metric, wanted: Wanted, tree: Tree, seeker: Seeker, bound: Bound, budget: int) -> tuple[Bound, int]:
    """Search a tree depth first, nearest child first. Returns the new bound and what is left of the budget."""
    nodes, trail, level = local(np.int64, MAX_DEPTH), local(np.float64, TRAIL_GAPS), 0
    nodes[0] = tree.root
    store(trail, 0, wanted_gaps(metric, tree, tree.root, seeker))
    while level >= 0:
        gaps = load(trail, level * FANOUT, FANOUT)
        if wanted.k and bound.reach * (1 - 4 * SLACK) <= smallest(gaps) <= bound.reach:
            gaps = without_lost_ties(metric, tree, nodes[level], gaps, bound)
        gap = smallest(gaps)
        if not gap <= bound.reach:
            level -= 1
            continue
        lane = first_bit(bits(gaps == gap))
        trail[level * FANOUT + lane] = np.inf
        child, is_leaf = child_of(tree, nodes[level], lane)
        if child == DAMAGED or level == MAX_DEPTH - 1:
            return bound, BROKEN
        budget -= 1
        if budget < 0:
            return bound, SPENT
        if not is_leaf:
            level += 1
            nodes[level] = child
            store(trail, level * FANOUT, wanted_gaps(metric, tree, child, seeker))
            continue
        mask = wanted_slots(tree, child, seeker)
        if mask:
            mask = in_reach(metric, wanted, leaf_points(tree, metric.dim, child), mask, seeker, bound)
        if mask:
            bound = take(metric, wanted, tree, child, mask, seeker, bound)
    return bound, budget


@kernel
def narrowest(seeker: Seeker) -> tuple[int, int]:
    """Return the column whose window has the fewest ranks, and how many those are."""
    best, fewest = 0, MISSING
    for column in range(seeker.columns):
        width = seeker.ends[2 * column + 1] - seeker.ends[2 * column]
        width += seeker.ranks[column].ranked if width < 0 else 0
        if width < fewest:
            best, fewest = column, width
    return best, fewest


@kernel
def scan(metric: Metric, wanted: Wanted, tree: Tree, seeker: Seeker, bound: Bound) -> Bound:
    """Go through the narrowest window, in the leaves that hold the points in that column's order."""
    column, left = narrowest(seeker)
    ranks, rank = seeker.ranks[column], seeker.ends[2 * column]
    ranked = Tree(
        tree.boxes, tree.lowest, tree.links, ranks.points, ranks.ids, tree.leaf_masks, tree.node_masks,
        tree.open_before, tree.root, tree.leaves, tree.id_base, tree.wide_ids, tree.trust,
    )  # fmt: skip
    while left:
        rank = 0 if rank == ranks.ranked else rank
        leaf, count = leaf_of(rank), min(left, LEAF_SIZE - lane_of(rank), ranks.ranked - rank)
        points, mask = leaf_points(ranked, metric.dim, leaf), (1 << count) - 1 << lane_of(rank)
        rank, left = rank + count, left - count
        mask &= bits(leaf_measures(metric, seeker.point, points) <= bound.reach)
        rest = mask if seeker.columns > 1 or present(tree.leaf_masks) else 0
        while rest:
            lane = first_bit(rest)
            rest &= rest - 1
            slot = to_int(ranks.slots[leaf * LEAF_SIZE + lane])
            mask ^= (~wanted_slots(tree, leaf_of(slot), seeker) >> lane_of(slot) & 1) << lane
        if mask:
            bound = take(
                metric, wanted, ranked, leaf, in_reach(metric, wanted, points, mask, seeker, bound), seeker, bound
            )
    return bound


@kernel
def copy_ranked(start: int, stop: int, tree: Tree, dim: int, ranks: Ranks) -> int:
    """Copy each rank's point and id, and note its rank in its slot."""
    words = 1 + tree.wide_ids
    for rank in range(start, stop):
        slot, ahead = to_int(ranks.slots[rank]), to_int(ranks.slots[min(rank + AHEAD, stop - 1)])
        prefetch(at(tree.ids, ahead * words))
        prefetch(at(ranks.of_slot, ahead))
        ranks.of_slot[slot] = rank
        for axis in range(dim):
            prefetch(at(leaf_points(tree, dim, leaf_of(ahead)), axis * LEAF_SIZE + lane_of(ahead)))
            value = leaf_points(tree, dim, leaf_of(slot))[axis * LEAF_SIZE + lane_of(slot)]
            ranks.points[(leaf_of(rank) * dim + axis) * LEAF_SIZE + lane_of(rank)] = value
        for word in range(words):
            ranks.ids[rank * words + word] = tree.ids[slot * words + word]
    return 0


@kernel
def is_below(levels: Array, count: int, place: int, value: float, or_equal: int) -> bool:
    return place < count and (levels[place] <= value if or_equal else levels[place] < value)


@kernel
def count_below(start: int, stop: int, levels: Array, count: int, values: Array, or_equal: int, below: Array) -> int:
    """Write how many of `count` levels are below each value. Both ascend, so each search gallops on from the last."""
    done = 0
    for row in range(start, stop):
        step = FIRST_STRIDE
        while is_below(levels, count, done + step - 1, values[row], or_equal):
            done, step = done + step, 2 * step
        while step > FIRST_STRIDE:
            step >>= 1
            done += step * is_below(levels, count, done + step - 1, values[row], or_equal)
        below[row] = done
        if done + FIRST_STRIDE <= count:  # counted with no branch, and from a `done` that the next row needn't wait for
            rest = 0
            for place in range(FIRST_STRIDE):
                rest += levels[done + place] <= values[row] if or_equal else levels[done + place] < values[row]
            below[row] += rest
        else:
            while is_below(levels, count, below[row], values[row], or_equal):
                below[row] += 1
    return 0


@kernel
def seeker_in(
    metric: Metric, windows: Windows, rankings: Array, row: int, trees: int, number: int, pile: Pile, measured: Array
) -> Seeker:
    columns = windows.columns
    ends = at(windows.ends, (row * trees + number) * columns * 2)
    return Seeker(at(windows.queries, row * metric.dim), at(rankings, number * columns), ends, columns, pile, measured)


@kernel
def search_windows(
    start: int,
    stop: int,
    metric: Metric,
    wanted: Wanted,
    forest: Array,
    trees: int,
    rankings: Array,
    windows: Windows,
    room: Pile,
    catch: Catch,
) -> int:
    """Answer the queries from `start` to `stop` in their order. Returns 0 or DAMAGED."""
    measured = local(np.float64, LEAF_SIZE)
    last_limit, key, reach = -1.0, 0.0, 0.0
    for place in range(start, stop):
        row = entry_or_own(windows.order, place)
        ahead = entry_or_own(windows.order, min(place + 8, stop - 1))
        prefetch(at(windows.queries, ahead * metric.dim))
        prefetch(at(windows.ends, ahead * trees * windows.columns * 2))
        prefetch(at(windows.limits, ahead))
        prefetch(at(catch.distances, ahead * wanted.k))
        prefetch(at(catch.ids, ahead * wanted.k))
        limit = max(windows.limits[row], 0.0)
        if limit != last_limit:
            last_limit, key, reach = limit, key_limit(metric, limit), measure_limit(metric, limit)
        pile, width, searched = room, 0, trees if windows.limits[row] >= 0 else 0
        if wanted.k:
            fresh = begin(metric, wanted, pile, key)
        elif present(catch.ids):
            first = catch.offsets[row]
            pile = Pile(at(catch.distances, first), at(catch.ids, first), room.spare_keys, room.spare_ids)
            fresh = Bound(key, MISSING, reach, 0, catch.offsets[row + 1] - first)
        else:
            fresh = Bound(key, MISSING, reach, 0, 0)

        for number in range(searched):
            width += narrowest(seeker_in(metric, windows, rankings, row, trees, number, pile, measured))[1]
        bound, budget = fresh, width // RANKS_PER_VISIT if width > SHORT_RUN else SPENT
        for number in range(searched):
            if budget >= 0:
                seeker = seeker_in(metric, windows, rankings, row, trees, number, pile, measured)
                bound, budget = walk(metric, wanted, forest[number], seeker, bound, budget)
        if budget == BROKEN:
            return DAMAGED
        if budget == SPENT:  # start again, so that no point is met twice, but keep the bound
            bound = begin(metric, wanted, pile, bound.key) if wanted.k else fresh
            for number in range(searched):
                seeker = seeker_in(metric, windows, rankings, row, trees, number, pile, measured)
                bound = scan(metric, wanted, forest[number], seeker, bound)

        if wanted.k:
            finish(metric, wanted, pile, bound, at(catch.distances, row * wanted.k), at(catch.ids, row * wanted.k))
        elif not present(catch.ids):
            catch.offsets[row] = bound.pooled
    return 0
