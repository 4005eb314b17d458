"""The walk behind every search of a region: a ball or a box. What becomes of the hits is up to a *sink*.

A *team* is up to 32 consecutive queries, which go down the tree together. Each node is put to just those members that
touch it. That costs no more than separate walks where the members are far apart, and where they are close its loops are
long enough to be predicted. A sink is a tuple of state, and four functions, whose last argument is that tuple:

- `screen(tree, node, members)` returns the members that still want a node;
- `take_whole(metric, tree, node, team, member, children)` settles some children without a visit, and returns them;
- `take_leaf(metric, tree, leaf, team, member, slots, measures)` takes one member's hits in a leaf, perhaps none;
- `finish(metric, team)` writes a team's answers, and readies the sink for the next. It returns 0, or DAMAGED.

A member meets its leaves in the same order whoever else is in its team, so sums don't depend on threads.
"""

from typing import Any, NamedTuple

import numpy as np

from kdstore.kernels.access import (
    ALL_CHILDREN,
    child_of,
    entry_or_own,
    leaf_points,
    link,
    node_boxes,
    open_children,
    open_slots,
)
from kdstore.kernels.arguments import (
    BOX,
    DAMAGED,
    FANOUT,
    LEAF_BITS,
    LEAF_SIZE,
    LEAF_START,
    LEAF_STOP,
    LINK_FIELDS,
    LINKS,
    MAX_DEPTH,
    MAX_DIM,
    TEAM,
    UNUSUAL,
    WALL_FIELDS,
    Array,
    Metric,
    Regions,
    Tree,
)
from kdstore.kernels.boxes import box_children, box_slots, children_within_walls, slots_within_walls
from kdstore.kernels.metric import FINITE, Span, child_extents, child_gaps, leaf_measures, measure_limit
from kdstore.kernels.toolchain.compiler import kernel
from kdstore.kernels.toolchain.memory import CACHE_LINE, address, at, count_bits, first_bit, local, prefetch, present
from kdstore.kernels.toolchain.shuffles import store_packed
from kdstore.kernels.toolchain.simd import bits, lane_numbers, load, repeat, store
from kdstore.kernels.trust import note_leaf, note_node, note_row

STACK = MAX_DEPTH * FANOUT
# Visits to leaves wait in a list, so that one long loop makes them. A sink whose `screen` learns from them can't wait.
PATIENT, EAGER = TEAM * FANOUT, 0
VISITS = PATIENT + (TEAM + 1) * FANOUT
FEW_CHILDREN = 3  # a region that touches no more seldom holds one whole


class Team(NamedTuple):
    regions: Regions
    size: int
    members: int  # a bit for each that is to find anything
    rows: Array  # each one's query
    limits: Array  # the largest measure that is a hit
    own_leaf: int  # if they are stored points, their leaf in the tree of `regions.own_base`


@kernel
def span_of(metric: Metric, team: Team, member: int, target: Array) -> Span:
    offset = team.rows[member] * metric.dim
    low = at(team.regions.low, offset)
    return Span(low, at(team.regions.high, offset) if metric.norm == BOX else low, target)


@kernel
def touched(metric: Metric, span: Span, limit: float) -> int:
    """Return a bit for each child whose box touches a region."""
    if metric.norm == BOX:
        return box_children(metric.dim, span, False)
    return bits(child_gaps(metric, span) <= limit)


@kernel
def held_whole(metric: Metric, tree: Tree, node: int, team: Team, member: int, children: int) -> int:
    """Return those of `children` that lie wholly inside a member's region, if any are likely to."""
    if count_bits(children) <= FEW_CHILDREN:
        return 0
    span = span_of(metric, team, member, node_boxes(tree.boxes, metric.dim, node))
    if metric.norm != BOX:
        return children & bits(child_extents(metric, span) <= team.limits[member])
    if present(team.regions.walls):
        return children & children_within_walls(at(team.regions.walls, team.rows[member] * WALL_FIELDS), span.target)
    return children & box_children(metric.dim, span, True)


@kernel
def lane_towards(tree: Tree, node: int, leaf: int) -> int:
    """Return the child of a node that holds a leaf, or FANOUT if none does."""
    start = link(tree.links, node, LEAF_START)
    if not start <= leaf < link(tree.links, node, LEAF_STOP):
        return FANOUT
    for lane in range(FANOUT):
        child, is_leaf = child_of(tree, node, lane)
        if is_leaf or child == DAMAGED:
            return min(leaf - start, FANOUT)
        note_row(tree, LINKS, child)
        if leaf < link(tree.links, child, LEAF_STOP):
            return lane
    return FANOUT


@kernel
def common_top(metric: Metric, tree: Tree, low: Array, high: Array, limit: float) -> int:
    """Return the lowest node that holds everything within `limit` of a box."""
    node = tree.root
    while True:
        note_node(tree, node)
        children = touched(metric, Span(low, high, node_boxes(tree.boxes, metric.dim, node)), limit)
        child, is_leaf = child_of(tree, node, first_bit(children | 1 << FANOUT))
        if count_bits(children) != 1 or is_leaf or child == DAMAGED:
            return node
        node = child


@kernel
def visit_leaves(
    metric: Metric, tree: Tree, team: Team, own_leaf: int, visits: Array, listed: int, take_leaf: Any, sink: Any
) -> int:
    """Each of `visits` is a leaf, and in its low bits, a member. Returns 0, or UNUSUAL."""
    regions, outcome = team.regions, 0
    for visit in range(listed if present(tree.trust.leaves) else 0):  # apart, to keep the next loop lean
        note_leaf(tree, visits[visit] >> LEAF_BITS)
    for visit in range(listed):
        leaf, member = visits[visit] >> LEAF_BITS, visits[visit] & TEAM - 1
        span, slots = span_of(metric, team, member, leaf_points(tree, metric.dim, leaf)), open_slots(tree, leaf)
        slots &= ~((leaf == own_leaf) * (1 if regions.finds_later else -1) << member)
        if metric.norm != BOX:
            measures = leaf_measures(metric, span.low, span.target)
            slots &= bits(measures <= team.limits[member])
        elif present(regions.walls):
            measures, row = repeat(0.0, LEAF_SIZE), team.rows[member]
            slots, is_doubtful = slots_within_walls(at(regions.walls, row * WALL_FIELDS), span.target, slots)
            outcome |= UNUSUAL * is_doubtful
        else:
            measures, slots = repeat(0.0, LEAF_SIZE), slots & box_slots(metric.dim, span)
        take_leaf(metric, tree, leaf, team, member, slots, measures, sink)
    return outcome


@kernel
def walk(
    metric: Metric,
    tree: Tree,
    top: int,
    team: Team,
    patience: int,
    screen: Any,
    take_whole: Any,
    take_leaf: Any,
    sink: Any,
) -> int:
    """Search below the node `top`, depth first and last child first. Returns 0, UNUSUAL or DAMAGED."""
    regions, own_leaf = team.regions, team.own_leaf if tree.id_base == team.regions.own_base else -1
    if not regions.finds_later and 0 <= own_leaf < link(tree.links, top, LEAF_START):
        return 0
    nodes, crews, visits = local(np.int64, STACK), local(np.int64, STACK), local(np.int64, VISITS)
    choices = local(np.uint8, TEAM)
    nodes[0], crews[0], waiting, listed, outcome = top, team.members, 1, 0, 0
    is_home_first = patience == EAGER and own_leaf >= 0
    if is_home_first:
        # Their own leaf tells the most. Then the last goes ahead alone, and the rest may need little of what it did.
        store_packed(visits, 0, lane_numbers(TEAM) | own_leaf << LEAF_BITS, team.members)
        listed = count_bits(team.members)
        scout = 1 << (visits[listed - 1] & TEAM - 1)
        nodes[1], crews[0], crews[1], waiting = top, team.members ^ scout, scout, 2
    while waiting or listed:
        if listed > patience or not waiting:
            outcome |= visit_leaves(metric, tree, team, own_leaf, visits, listed, take_leaf, sink)
            listed = 0
            continue
        waiting -= 1
        node = nodes[waiting]
        note_node(tree, node)
        first, is_twig = child_of(tree, node, 0)
        if first == DAMAGED:
            return DAMAGED
        members = screen(tree, node, crews[waiting], sink)
        if not members:
            continue
        own_lane = lane_towards(tree, node, own_leaf)
        allowed = open_children(tree, node) & (ALL_CHILDREN if regions.finds_later else (2 << own_lane) - 1)
        allowed &= ~((is_home_first & is_twig) << own_lane)
        boxes, chosen = node_boxes(tree.boxes, metric.dim, node), 0
        present_children = (1 << min((tree.leaves if is_twig else node) - first, FANOUT)) - 1
        store(choices, 0, repeat(np.uint8(0), TEAM))
        while members:
            member = first_bit(members)
            members &= members - 1
            children = touched(metric, span_of(metric, team, member, boxes), team.limits[member]) & allowed
            children ^= take_whole(
                metric, tree, node, team, member, children & present_children & ~(1 << own_lane), sink
            )
            choices[member], chosen = children, chosen | children
            if is_twig:
                store_packed(visits, listed, lane_numbers(FANOUT) + first << LEAF_BITS | member, children)
                listed += count_bits(children)
        if chosen & ~present_children or waiting + FANOUT > STACK:
            return DAMAGED

        while chosen and not is_twig:
            lane = first_bit(chosen)
            chosen &= chosen - 1
            nodes[waiting], crews[waiting] = first + lane, bits(load(choices, 0, TEAM) & 1 << lane == 1 << lane)
            waiting += 1
            for line in range(6):
                prefetch(address(node_boxes(tree.boxes, metric.dim, first + lane)) + line * CACHE_LINE)
            prefetch(at(tree.links, (first + lane) * LINK_FIELDS))
    return outcome


@kernel
def muster(metric: Metric, regions: Regions, first: int, size: int, limit: float, room: Team, around: Span) -> Team:
    """Return the team that starts at `first` in the regions' order, and put a box around it."""
    members = 0
    for member in range(size):
        room.rows[member] = row = entry_or_own(regions.order, first + member)
        room.limits[member] = measure_limit(metric, regions.radii[row]) if regions.radius_step else limit
        members |= ((room.limits[member] >= 0) & ~np.isnan(regions.low[row * metric.dim])) << member
    for axis in range(metric.dim):
        low, high = np.inf, -np.inf
        for member in range(size):  # comparisons pass over NaN
            least = greatest = regions.low[room.rows[member] * metric.dim + axis]
            if metric.norm == BOX:
                greatest = regions.high[room.rows[member] * metric.dim + axis]
                least, greatest = (-FINITE, FINITE) if least > greatest else (least, greatest)  # it wraps around
            low, high = (least if least < low else low), (greatest if greatest > high else high)
        around.low[axis], around.high[axis] = low, high
    return Team(regions, size, members, room.rows, room.limits, regions.own_leaf + (first >> LEAF_BITS))


@kernel
def search(
    start: int,
    stop: int,
    metric: Metric,
    forest: Array,
    trees: int,
    regions: Regions,
    patience: int,
    screen: Any,
    take_whole: Any,
    take_leaf: Any,
    finish: Any,
    sink: Any,
) -> int:
    """Search for the queries from `start` to `stop` in the regions' order. Returns 0, UNUSUAL or DAMAGED."""
    room = Team(regions, 0, 0, local(np.int64, TEAM), local(np.float64, TEAM), 0)
    low, high = local(np.float64, MAX_DIM), local(np.float64, MAX_DIM)
    limit, outcome = 0.0 if metric.norm == BOX else measure_limit(metric, regions.radii[0]), 0
    for first in range(start, stop, TEAM):
        team = muster(metric, regions, first, min(TEAM, stop - first), limit, room, Span(low, high, low))
        for position in range(first + TEAM, min(first + 2 * TEAM, stop) if present(regions.order) else 0):
            prefetch(at(regions.low, regions.order[position] * metric.dim))
        widest = limit
        for member in range(team.size if regions.radius_step else 0):
            widest = max(widest, team.limits[member]) if member else team.limits[0]
        for number in range(trees if team.members else 0):
            tree = forest[number]
            top = common_top(metric, tree, low, high, widest)
            outcome |= walk(metric, tree, top, team, patience, screen, take_whole, take_leaf, sink)
        if outcome == DAMAGED or finish(metric, team, sink) == DAMAGED:
            return DAMAGED
    return outcome


@kernel
def screen_none(tree: Tree, node: int, members: int, sink: Any) -> int:
    return members


@kernel
def take_none(metric: Metric, tree: Tree, node: int, team: Team, member: int, children: int, sink: Any) -> int:
    return 0


@kernel
def finish_none(metric: Metric, team: Team, sink: Any) -> int:
    return 0
