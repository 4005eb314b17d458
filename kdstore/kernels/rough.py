"""The first half of a search in packets: finding each lane's candidates, by rough distances in float32.

A *packet* is a few nearby queries, one to a vector lane, that share one walk. They measure each point of a leaf all at
once. A *candidate* is one int32: the high bits of a rough squared distance, and then the point's *place* among those
that the packet has kept. Positive floats order as their bits do, so a lane's best are found by min and max alone.

How rough? Let e = 2**-24. Coordinates are taken from the packet's middle in float64, zoomed, and rounded once, so along
an axis a query at b and a point at a = b + d are each off by e|b| and e|a| at most. Subtracting adds e|d|. So the
offset is off by at most 2e|b| + 2e|d|, and by the triangle inequality the distance D is off by 2eB + 2eD, where B is
the query's distance from the middle. Squaring and summing up to three axes adds 1.5eD. With room for second-order
terms, the rough distance R obeys |R - D| <= 4eD + 2.1eB. The same holds for the gap to a box, which is the distance
to its nearest point.

So if k candidates have R*R <= T, the k-th true distance is at most (sqrt(T) + 2.1eB) / (1 - 4e). Whatever is that near,
or ties with it, has R <= sqrt(T)(1 + 9e) + 5eB. Since (x + y)**2 <= x*x(1 + c) + y*y(1 + 1/c) for any c, and taking
c = 2**-13, it has R*R <= T * WIDER + B*B * OFF_CENTRE. That is a lane's *reach*, and both constants leave room for
rounding it. FLOOR covers squares that underflow. Nothing past FAR is trusted, so overflow can't matter.
"""

from typing import NamedTuple

import numpy as np

from kdstore.kernels.access import child_of, leaf_ids, leaf_points, link, node_boxes, open_children, open_slots
from kdstore.kernels.arguments import (
    DAMAGED,
    FANOUT,
    FIRST_CHILD,
    KEPT_STRIDE,
    LEAF_SIZE,
    LEAF_START,
    MAX_DEPTH,
    MOST_LANES,
    PLACES,
    TWIG,
    Array,
    Tree,
)
from kdstore.kernels.toolchain.compiler import kernel
from kdstore.kernels.toolchain.memory import CACHE_LINE, address, at, first_bit, local, prefetch, present
from kdstore.kernels.toolchain.networks import ROWS, merge_rows, sort_rows
from kdstore.kernels.toolchain.simd import (
    Lanes,
    bits,
    keep,
    load,
    load_narrow,
    maximum,
    minimum,
    multiply_add,
    narrow,
    reinterpret,
    repeat,
    smallest,
    store,
    where,
)
from kdstore.kernels.toolchain.target import has_wide_vectors
from kdstore.kernels.trust import note_leaf, note_node

WIDTH = MOST_LANES if has_wide_vectors() else MOST_LANES // 2  # lanes: one register of float32
WIDER, OFF_CENTRE, FLOOR = 1 + 2.0**-12, 2.0**-29, 2.0**-100
FAR = 1e24
NOWHERE = 1e18  # where closed slots are put. A lane that is anywhere near has a reach past FAR, by its B alone
PLACE = PLACES - 1  # the bits of a candidate that hold its place
NO_CANDIDATE = 0x7F000000
OVERRUN = -2  # a walk's result if it gives up

RECENT = 64
AXES = 3  # at most
LEAF_ROOM, BOX_ROOM, BLOCK_ROOM = AXES * LEAF_SIZE, 2 * AXES * FANOUT, ROWS * WIDTH
TRAIL_GAPS, TRAIL_RANKS = MAX_DEPTH * FANOUT * WIDTH, MAX_DEPTH * FANOUT


class Packet(NamedTuple):
    dim: int
    k: int
    size: int  # rows of `best` that are kept in order: k, rounded up to whole blocks
    middle: Array
    zooms: Array  # for each axis
    lanes: Array  # (dim, WIDTH): the queries' rough coordinates
    margins: Array
    reaches: Array
    best: Array  # (size + 1, WIDTH). The last row is the least of all that didn't fit
    log: Array  # every row of candidates that was within some lane's reach
    kept_points: Array  # by place
    kept_ids: Array
    own_slots: Array  # in `own_leaf`, the slot that each lane may not find
    recent_twigs: Array  # by the low bits of their numbers: those whose leaves are probably in the cache


class Tally(NamedTuple):
    places: int
    logged: int  # rows
    merged: int  # of those
    steps: int  # nodes and leaves visited; or DAMAGED or OVERRUN


@kernel
def widened(packet: Packet, squares: Lanes) -> Lanes:
    return squares * WIDER + load_narrow(packet.margins, 0, WIDTH)


@kernel
def roughened(packet: Packet, axis: int, values: Lanes) -> Lanes:
    return narrow((values - packet.middle[axis]) * packet.zooms[axis])


@kernel
def absorb(packet: Packet, start: int, stop: int) -> None:
    """Merge some whole blocks of the log into the best, and draw in the reaches."""
    best, spare, block = packet.best, packet.size * WIDTH, local(np.int32, BLOCK_ROOM)
    for row in range(start, stop, ROWS):
        sort_rows(at(packet.log, row * WIDTH), block, WIDTH)
        for rank in range(0, packet.size - ROWS, ROWS):
            merge_rows(at(best, rank * WIDTH), block, WIDTH)
        merge_rows(at(best, spare - BLOCK_ROOM), block, WIDTH)  # apart, since only one row of its rest is needed
        store(best, spare, minimum(load_narrow(best, spare, WIDTH), load_narrow(block, 0, WIDTH)))
    kth = reinterpret(load_narrow(best, (packet.k - 1) * WIDTH, WIDTH) | PLACE, np.float32)
    store(packet.reaches, 0, minimum(widened(packet, kth), load_narrow(packet.reaches, 0, WIDTH)))


@kernel
def absorb_rest(packet: Packet, tally: Tally) -> None:
    if tally.merged < tally.logged:
        for row in range(ROWS):
            store(packet.log, (tally.logged + row) * WIDTH, repeat(np.int32(NO_CANDIDATE), WIDTH))
        absorb(packet, tally.merged, tally.merged + ROWS)


@kernel
def scan(packet: Packet, tree: Tree, leaf: int, is_own: bool, tally: Tally) -> Tally:
    """Log the points of a leaf that some lane can reach, and keep the leaf if there are any."""
    note_leaf(tree, leaf)
    points, near = leaf_points(tree, packet.dim, leaf), local(np.float32, LEAF_ROOM)
    for axis in range(packet.dim):
        values = minimum(roughened(packet, axis, load(points, axis * LEAF_SIZE, LEAF_SIZE)), NOWHERE)  # NaN too
        is_masked = axis == 0 and present(tree.leaf_masks)
        store(near, axis * LEAF_SIZE, keep(values, open_slots(tree, leaf), NOWHERE) if is_masked else values)
    reaches, cursor = load_narrow(packet.reaches, 0, WIDTH), tally.logged * WIDTH
    x, y = load_narrow(packet.lanes, 0, WIDTH), load_narrow(packet.lanes, WIDTH, WIDTH)
    z, places = load_narrow(packet.lanes, 2 * WIDTH, WIDTH), repeat(np.int32(tally.places), WIDTH)
    for slot in range(LEAF_SIZE):
        across, along = x - near[slot], y - near[LEAF_SIZE + slot]
        squares = multiply_add(along, along, across * across)
        if packet.dim == 3:
            up = z - near[2 * LEAF_SIZE + slot]
            squares = multiply_add(up, up, squares)
        store(packet.log, cursor, reinterpret(squares, np.int32) & ~PLACE | places)
        cursor += WIDTH * (bits(squares <= reaches) != 0)
        places = places + 1
    logged = cursor // WIDTH
    if logged == tally.logged:
        return tally

    for axis in range(packet.dim):
        store(packet.kept_points, axis * KEPT_STRIDE + tally.places, load(points, axis * LEAF_SIZE, LEAF_SIZE))
    store(packet.kept_ids, tally.places, leaf_ids(tree, leaf))
    if is_own:
        own = load_narrow(packet.own_slots, 0, WIDTH) + tally.places
        for row in range(tally.logged, logged):
            candidates = load_narrow(packet.log, row * WIDTH, WIDTH)
            store(packet.log, row * WIDTH, where(candidates & PLACE == own, NO_CANDIDATE, candidates))
    merged = logged & -ROWS
    absorb(packet, tally.merged, merged)
    return Tally(tally.places + LEAF_SIZE, logged, merged, tally.steps)


@kernel
def open_node(packet: Packet, tree: Tree, node: int, gaps: Array, ranks: Array) -> None:
    """Write each child's squared gap from each lane, and a rank for it that is lower the nearer it is to the middle."""
    note_node(tree, node)
    boxes, near = node_boxes(tree.boxes, packet.dim, node), local(np.float32, BOX_ROOM)
    central = repeat(np.float32(0), FANOUT)
    for axis in range(packet.dim):
        low = roughened(packet, axis, load(boxes, 2 * axis * FANOUT, FANOUT))
        high = roughened(packet, axis, load(boxes, (2 * axis + 1) * FANOUT, FANOUT))
        store(near, 2 * axis * FANOUT, low)
        store(near, (2 * axis + 1) * FANOUT, high)
        gap = maximum(maximum(low, 0.0 - high), 0.0)
        central = multiply_add(gap, gap, central)
    numbers = local(np.int32, FANOUT)
    for child in range(FANOUT):
        numbers[child] = child
    store(ranks, 0, reinterpret(central, np.int32) & -FANOUT | load_narrow(numbers, 0, FANOUT))
    for child in range(FANOUT):
        total = repeat(np.float32(0), WIDTH)
        for axis in range(packet.dim):
            own = load_narrow(packet.lanes, axis * WIDTH, WIDTH)
            step = own - minimum(maximum(own, near[2 * axis * FANOUT + child]), near[(2 * axis + 1) * FANOUT + child])
            total = multiply_add(step, step, total)
        store(gaps, child * WIDTH, total)


@kernel
def in_reach(packet: Packet, gaps: Array) -> int:
    """Return a bit for each child that some lane can reach."""
    reaches, children = load_narrow(packet.reaches, 0, WIDTH), 0
    for child in range(FANOUT):
        children |= (bits(load_narrow(gaps, child * WIDTH, WIDTH) <= reaches) != 0) << child
    return children


@kernel
def scan_twig(packet: Packet, tree: Tree, twig: int, gaps: Array, ranks: Array, own_leaf: int, tally: Tally) -> Tally:
    """Scan the leaves in reach. Until the reaches have drawn in, the nearest goes first; then any order will do."""
    if packet.recent_twigs[twig & RECENT - 1] != twig:  # the next packets will want the other leaves
        packet.recent_twigs[twig & RECENT - 1], first = twig, link(tree.links, twig, LEAF_START)
        start, stop = (
            address(leaf_points(tree, packet.dim, first)),
            address(leaf_points(tree, packet.dim, first + FANOUT)),
        )
        for line in range(start, stop, CACHE_LINE):
            prefetch(line)
        for slot in range(first * LEAF_SIZE, (first + FANOUT) * LEAF_SIZE, CACHE_LINE // 4):
            prefetch(at(tree.ids, slot))
    waiting = open_children(tree, twig) & in_reach(packet, gaps)
    while waiting and tally.places < PLACES:
        is_early = tally.merged < 2 * packet.size + ROWS
        lane = nearest_of(ranks, waiting) if is_early else first_bit(waiting)
        waiting ^= 1 << lane
        leaf, _ = child_of(tree, twig, lane)
        if leaf == DAMAGED:
            return Tally(0, 0, 0, DAMAGED)
        tally = scan(
            packet, tree, leaf, leaf == own_leaf, Tally(tally.places, tally.logged, tally.merged, tally.steps + 1)
        )
        if is_early:
            waiting &= in_reach(packet, gaps)
    return tally


@kernel
def nearest_of(ranks: Array, children: int) -> int:
    return smallest(keep(load_narrow(ranks, 0, FANOUT), children, 0x7FFFFFFF)) & (FANOUT - 1)


@kernel
def walk(packet: Packet, tree: Tree, own_leaf: int, most_steps: int, tally: Tally) -> Tally:
    """Scan every leaf of a tree that some lane can reach: depth first, and the nearest child first."""
    all_gaps, all_ranks = local(np.float32, TRAIL_GAPS), local(np.int32, TRAIL_RANKS)
    nodes, unvisited = local(np.int64, MAX_DEPTH), local(np.int64, MAX_DEPTH)
    level, node = 0, tree.root
    while True:
        if node == DAMAGED or level == MAX_DEPTH:
            return Tally(0, 0, 0, DAMAGED)
        gaps, ranks = at(all_gaps, level * FANOUT * WIDTH), at(all_ranks, level * FANOUT)
        open_node(packet, tree, node, gaps, ranks)
        nodes[level], unvisited[level] = node, open_children(tree, node)
        tally = Tally(tally.places, tally.logged, tally.merged, tally.steps + 1)
        if link(tree.links, node, FIRST_CHILD) == TWIG:
            tally, level = scan_twig(packet, tree, node, gaps, ranks, own_leaf, tally), level - 1
        if tally.steps == DAMAGED:
            return tally
        if tally.steps >= most_steps or tally.places == PLACES:
            return Tally(0, 0, 0, OVERRUN)

        waiting = 0
        while level >= 0 and not waiting:
            waiting = unvisited[level] & in_reach(packet, at(all_gaps, level * FANOUT * WIDTH))
            level -= waiting == 0
        if level < 0:
            return tally
        lane = nearest_of(at(all_ranks, level * FANOUT), waiting)
        unvisited[level] = waiting ^ 1 << lane
        node, level = child_of(tree, nodes[level], lane)[0], level + 1
