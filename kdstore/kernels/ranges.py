"""The range search behind radius, box, count and pair queries.

It runs twice: once to count each query's hits, and once to write them straight to their place.
For a single query the second run will do alone, since it stops with DAMAGED where its room ends.
A group of queries shares one walk down the tree; for pairs, the group is a leaf of stored points.
"""

from typing import NamedTuple

import numpy as np

from kdstore.kernels.access import (
    ALL_CHILDREN,
    ALL_SLOTS,
    child_of,
    entry_or_own,
    lane_of,
    leaf_ids,
    leaf_of,
    leaf_points,
    link,
    node_boxes,
    open_children,
    open_slots,
)
from kdstore.kernels.arguments import (
    BOX,
    COUNT,
    DAMAGED,
    FANOUT,
    FIRST_CHILD,
    LEAF_SIZE,
    LEAF_START,
    LEAF_STOP,
    LINKS,
    MAX_DEPTH,
    MAX_DIM,
    RUN,
    SPHERE,
    TWIG,
    Array,
    Hits,
    Metric,
    Regions,
    Tree,
)
from kdstore.kernels.metric import Span, child_extents, child_gaps, distance_of, keys_of, leaf_measures, measure_limit
from kdstore.kernels.toolchain.compiler import kernel
from kdstore.kernels.toolchain.memory import at, count_bits, first_bit, local, prefetch, present, to_int
from kdstore.kernels.toolchain.shuffles import store_packed
from kdstore.kernels.toolchain.simd import Lanes, bits, load, store_some
from kdstore.kernels.trust import note_node, note_row

STACK = MAX_DEPTH * FANOUT
STAGE = (FANOUT + 1) * LEAF_SIZE


class Region(NamedTuple):
    """A box, or everything within a measure of `limit` from one."""

    low: Array
    high: Array
    limit: float


class Classes(NamedTuple):
    """A bit for each child of a node that touches a region, and for each known to be wholly inside it."""

    touching: int
    inside: int


@kernel
def within_sides(region: Region, axis: int, low: Lanes, high: Lanes) -> int:
    """Return the lanes that are at or above the box's low side, by `low`, and at or below its high side."""
    above, below = bits(low >= region.low[axis]), bits(high <= region.high[axis])
    return above & below if region.low[axis] <= region.high[axis] else above | below  # it wraps around


@kernel
def classify(metric: Metric, tree: Tree, node: int, region: Region, counting: bool) -> Classes:
    boxes = node_boxes(tree.boxes, metric.dim, node)
    touching, inside = open_children(tree, node), ALL_CHILDREN
    if metric.norm == BOX:
        for axis in range(metric.dim):
            low, high = load(boxes, 2 * axis * FANOUT, FANOUT), load(boxes, (2 * axis + 1) * FANOUT, FANOUT)
            touching &= within_sides(region, axis, high, low)
            inside &= within_sides(region, axis, low, high)
        return Classes(touching, inside)
    span = Span(region.low, region.high, boxes)
    touching &= bits(child_gaps(metric, span) <= region.limit)
    # Hits that are written need their distances anyway, and a ball that touches few children seldom holds one.
    if counting and count_bits(touching) > 3:
        return Classes(touching, bits(child_extents(metric, span) <= region.limit))
    return Classes(touching, 0)


@kernel
def count_subtree(tree: Tree, node: int) -> int:
    if not present(tree.leaf_masks):
        return link(tree.links, node, COUNT)
    stop = min(link(tree.links, node, LEAF_STOP), tree.leaves)
    start = min(link(tree.links, node, LEAF_START), stop)
    return to_int(tree.open_before[stop]) - to_int(tree.open_before[start])


@kernel
def write_hits(metric: Metric, ids: Array, measures: Array, count: int, hits: Hits, cursor: int) -> None:
    for done in range(0, count, 8):
        lanes = (1 << min(count - done, 8)) - 1
        store_some(hits.ids, cursor + done, load(ids, done, 8), lanes)
        if metric.norm != BOX:
            store_some(hits.distances, cursor + done, keys_of(metric, load(measures, done, 8)), lanes)
    if metric.norm == SPHERE:
        for hit in range(cursor, cursor + count):
            hits.distances[hit] = distance_of(metric, hits.distances[hit])


@kernel
def scan_twig(
    metric: Metric, tree: Tree, twig: int, region: Region, leaves: Classes, own_slot: int, hits: Hits, query: int
) -> int:
    """Count or write one query's hits among a twig's leaves, taking only slots after `own_slot`."""
    counting = not present(hits.ids)
    staged_ids, staged_measures, found = local(np.int64, STAGE), local(np.float64, STAGE), 0
    # Unless the twig is full, only a test can tell which slots are unused.
    touching, inside = leaves.touching, leaves.inside * (link(tree.links, twig, COUNT) == FANOUT * LEAF_SIZE)
    while touching:
        lane = first_bit(touching)
        touching &= touching - 1
        leaf, _ = child_of(tree, twig, lane)
        if leaf == DAMAGED:
            return DAMAGED
        points, mask = leaf_points(tree, metric.dim, leaf), open_slots(tree, leaf)
        mask &= ALL_SLOTS << (lane_of(own_slot) + 1) * (leaf_of(own_slot) == leaf)
        if inside >> lane & 1:
            pass
        elif metric.norm == BOX:
            for axis in range(metric.dim):
                values = load(points, axis * LEAF_SIZE, LEAF_SIZE)
                mask &= within_sides(region, axis, values, values)
        else:
            measures = leaf_measures(metric, region.low, points)
            mask &= bits(measures <= region.limit)
            if not counting:
                store_packed(staged_measures, found, measures, mask)
        if not counting:
            store_packed(staged_ids, found, leaf_ids(tree, leaf), mask)
        found += count_bits(mask)

    cursor = hits.cursors[query]
    hits.cursors[query] = cursor + found
    if not counting:
        if cursor + found > hits.stops[query]:
            return DAMAGED
        write_hits(metric, staged_ids, staged_measures, found, hits, cursor)
    return 0


@kernel
def region_of(metric: Metric, regions: Regions, query: int, limit: float) -> Region:
    return Region(at(regions.low, query * metric.dim), at(regions.high, query * metric.dim), limit)


@kernel
def visit_twig(
    metric: Metric, tree: Tree, twig: int, regions: Regions, group: int, limit: float, own_leaf: int, hits: Hits
) -> int:
    """Take each query of a group through a twig. First find those that touch it, which needs no branch."""
    all_leaves, waiting, first = local(Classes(0, 0), LEAF_SIZE), 0, group * regions.group
    later_leaves = -1 << max(min(own_leaf - link(tree.links, twig, LEAF_START), FANOUT), 0)
    for member in range(regions.group):
        region = region_of(metric, regions, first + member, limit)
        touching, inside = classify(metric, tree, twig, region, not present(hits.ids) and regions.group == 1)
        all_leaves[member] = Classes(touching & later_leaves, inside)
        waiting |= ((touching & later_leaves != 0) & ~np.isnan(region.low[0])) << member
    while waiting:
        member = first_bit(waiting)
        waiting &= waiting - 1
        region, own_slot = region_of(metric, regions, first + member, limit), own_leaf * LEAF_SIZE + member
        if scan_twig(metric, tree, twig, region, all_leaves[member], own_slot, hits, first + member) == DAMAGED:
            return DAMAGED
    return 0


@kernel
def walk(metric: Metric, tree: Tree, top: int, regions: Regions, group: int, around: Region, hits: Hits) -> int:
    """Search below the node `top` for a group of queries, all of which lie within `around`."""
    counting = not present(hits.ids)
    # Among a tree's own points, each pair is found from the earlier of its two slots.
    own_leaf = regions.own_leaf + group if regions.group > 1 and tree.id_base == regions.own_base else -1
    pending = local(np.int64, STACK)
    pending[0], waiting = top, 1
    while waiting:
        waiting -= 1
        node = pending[waiting]
        note_node(tree, node)
        if link(tree.links, node, LEAF_STOP) <= own_leaf:
            continue
        if link(tree.links, node, FIRST_CHILD) == TWIG:
            if visit_twig(metric, tree, node, regions, group, around.limit, own_leaf, hits) == DAMAGED:
                return DAMAGED
            continue
        touching, inside = classify(metric, tree, node, around, counting)
        while touching:
            lane = first_bit(touching)
            touching &= touching - 1
            child, _ = child_of(tree, node, lane)
            if child == DAMAGED or waiting == STACK:
                return DAMAGED
            if counting and inside >> lane & 1 and link(tree.links, child, LEAF_START) > own_leaf:
                note_row(tree, LINKS, child)
                count = count_subtree(tree, child)
                for query in range(group * regions.group, (group + 1) * regions.group):
                    hits.cursors[query] += 0 if np.isnan(regions.low[query * metric.dim]) else count
            else:
                pending[waiting] = child
                waiting += 1
    return 0


@kernel
def enclose(dim: int, regions: Regions, start: int, stop: int, around: Region) -> None:
    """Fill in the corners of a box around the groups from `start` to `stop` in the regions' order."""
    for axis in range(dim):
        low, high = np.inf, -np.inf
        for position in range(start, stop):
            first = entry_or_own(regions.order, position) * regions.group
            for query in range(first, first + regions.group):  # comparisons pass over unused slots' NaN
                least, greatest = regions.low[query * dim + axis], regions.high[query * dim + axis]
                low, high = (least if least < low else low), (greatest if greatest > high else high)
        around.low[axis], around.high[axis] = low, high


@kernel
def common_top(metric: Metric, tree: Tree, around: Region) -> int:
    """Return the lowest node that holds everything that `around` touches."""
    node = tree.root
    while True:
        note_node(tree, node)
        touching = classify(metric, tree, node, around, False).touching
        child, is_leaf = child_of(tree, node, first_bit(touching | 1 << FANOUT))
        if count_bits(touching) != 1 or is_leaf or child == DAMAGED:
            return node
        node = child


@kernel
def search_ranges(
    start: int, stop: int, metric: Metric, forest: Array, trees: int, regions: Regions, hits: Hits
) -> int:
    """Search for the groups from `start` to `stop` in the regions' order. Returns 0, or DAMAGED."""
    low, high = local(np.float64, MAX_DIM), local(np.float64, MAX_DIM)
    # Consecutive balls of one size tend to be close together, and then share the top of their walks.
    shares_tops = metric.norm != BOX and regions.group == 1 and regions.radius_step == 0
    limit = 0.0 if metric.norm == BOX else measure_limit(metric, regions.radii[0])
    for first in range(start, stop, RUN):
        last = min(first + RUN, stop)
        for position in range(last, min(last + RUN, stop) if present(regions.order) else last):
            prefetch(at(regions.low, regions.order[position] * metric.dim))
            prefetch(at(hits.cursors, regions.order[position]))
            prefetch(at(hits.stops, regions.order[position]))
        if shares_tops:
            enclose(metric.dim, regions, first, last, Region(low, high, limit))
        for number in range(trees):
            tree = forest[number]
            top = common_top(metric, tree, Region(low, high, limit)) if shares_tops else tree.root
            for position in range(first, last):
                group = entry_or_own(regions.order, position)
                if present(hits.ids):
                    cursor = hits.cursors[entry_or_own(regions.order, min(position + 2, stop - 1))]
                    prefetch(at(hits.ids, cursor))
                    prefetch(at(hits.distances, cursor))
                if regions.radius_step:
                    limit = measure_limit(metric, regions.radii[group])
                around = region_of(metric, regions, group, limit)
                if regions.group > 1:
                    around = Region(low, high, limit)
                    enclose(metric.dim, regions, position, position + 1, around)
                if walk(metric, tree, top, regions, group, around, hits) == DAMAGED:
                    return DAMAGED
    return 0


@kernel
def name_pairs(start: int, stop: int, offsets: Array, query_ids: Array, is_own: int, left: Array, right: Array) -> int:
    """Put each query's id in `left`, beside its hits in `right`. Within one index, the lower id goes left."""
    for query in range(start, stop):
        own = query_ids[query]
        for hit in range(offsets[query], offsets[query + 1]):
            partner = right[hit]
            left[hit], right[hit] = (partner, own) if is_own and partner < own else (own, partner)
    return 0
