"""Tests against a box: of plain coordinates, or of latitude and longitude.

The tree holds unit vectors, so a box in degrees is the box around those, and *walls*: two heights, and the planes of
two meridians. They decide all but the points within MARGIN of a wall. Those count as hits, but raise a doubt, and then
the stored degrees must decide.
"""

import numpy as np

from kdstore.kernels.access import ALL_CHILDREN, ALL_SLOTS
from kdstore.kernels.arguments import FANOUT, LEAF_SIZE, WALL_FIELDS, Array
from kdstore.kernels.metric import Span
from kdstore.kernels.rows import sine_and_cosine
from kdstore.kernels.toolchain.compiler import kernel
from kdstore.kernels.toolchain.memory import at
from kdstore.kernels.toolchain.simd import Lanes, bits, load, maximum, minimum

MARGIN = 1e-14  # more than the rounding error of a unit vector, and of its depth behind a wall
WEST_SINE, WEST_COSINE, EAST_SINE, EAST_COSINE, FLOOR, CEILING, IS_WIDE, IS_WHOLE = range(WALL_FIELDS)


@kernel
def within_sides(span: Span, axis: int, low: Lanes, high: Lanes) -> int:
    """Return the lanes that are at or above the box's low side, by `low`, and at or below its high side."""
    above, below = bits(low >= span.low[axis]), bits(high <= span.high[axis])
    return above & below if span.low[axis] <= span.high[axis] else above | below  # it wraps around


@kernel
def box_children(dim: int, span: Span, wholly: bool) -> int:
    """Return the children of a node that touch a box, or that lie `wholly` inside it."""
    children = ALL_CHILDREN
    for axis in range(dim):
        low, high = load(span.target, 2 * axis * FANOUT, FANOUT), load(span.target, (2 * axis + 1) * FANOUT, FANOUT)
        children &= within_sides(span, axis, low if wholly else high, high if wholly else low)
    return children


@kernel
def box_slots(dim: int, span: Span) -> int:
    slots = ALL_SLOTS
    for axis in range(dim):
        values = load(span.target, axis * LEAF_SIZE, LEAF_SIZE)
        slots &= within_sides(span, axis, values, values)
    return slots


@kernel
def depths(walls: Array, low: tuple[Lanes, ...], high: tuple[Lanes, ...]) -> Lanes:
    """Return how far inside the walls all of each box is, at least. For a point outside them it is negative."""
    sine, cosine = walls[WEST_SINE], walls[WEST_COSINE]
    past_west = minimum(low[1] * cosine, high[1] * cosine) - maximum(low[0] * sine, high[0] * sine)
    sine, cosine = walls[EAST_SINE], walls[EAST_COSINE]
    before_east = minimum(low[0] * sine, high[0] * sine) - maximum(low[1] * cosine, high[1] * cosine)
    around = maximum(past_west, before_east) if walls[IS_WIDE] else minimum(past_west, before_east)
    return minimum(around + 2 * walls[IS_WHOLE], minimum(low[2] - walls[FLOOR], walls[CEILING] - high[2]))


@kernel
def children_within_walls(walls: Array, boxes: Array) -> int:
    low = load(boxes, 0, FANOUT), load(boxes, 2 * FANOUT, FANOUT), load(boxes, 4 * FANOUT, FANOUT)
    high = load(boxes, FANOUT, FANOUT), load(boxes, 3 * FANOUT, FANOUT), load(boxes, 5 * FANOUT, FANOUT)
    return bits(depths(walls, low, high) > MARGIN)


@kernel
def slots_within_walls(walls: Array, points: Array, slots: int) -> tuple[int, bool]:
    """Return those of `slots` that may be inside, and whether any of them is in doubt."""
    sure = possible = 0
    for start in range(0, LEAF_SIZE, FANOUT):  # in the width of boxes, so that `depths` is compiled once
        own = at(points, start)
        point = load(own, 0, FANOUT), load(own, LEAF_SIZE, FANOUT), load(own, 2 * LEAF_SIZE, FANOUT)
        depth = depths(walls, point, point)
        sure, possible = sure | bits(depth > MARGIN) << start, possible | bits(depth >= -MARGIN) << start
    return slots & possible, slots & possible & ~sure != 0


@kernel
def is_between(west: float, longitude: float, east: float) -> bool:
    return west <= longitude <= east if west <= east else longitude >= west or longitude <= east


@kernel
def enclose_degrees(start: int, stop: int, sides: Array, low: Array, high: Array, walls: Array) -> int:
    """For each row (south, north, west, east), write its walls, and by interval arithmetic, its box."""
    for row in range(start, stop):
        south, north, west, east = sides[4 * row], sides[4 * row + 1], sides[4 * row + 2], sides[4 * row + 3]
        own, is_whole = at(walls, row * WALL_FIELDS), west == -np.inf
        floor, south_ring = sine_and_cosine(min(max(south, -90.0), 90.0))
        ceiling, north_ring = sine_and_cosine(min(max(north, -90.0), 90.0))
        own[WEST_SINE], own[WEST_COSINE] = sine_and_cosine(0.0 if is_whole else west)
        own[EAST_SINE], own[EAST_COSINE] = sine_and_cosine(0.0 if is_whole else east)
        own[FLOOR], own[CEILING] = (floor if south > -90 else -2.0), (ceiling if north < 90 else 2.0)
        own[IS_WIDE], own[IS_WHOLE] = east - west + 360 * (west > east) > 180, is_whole
        narrowest, widest = min(south_ring, north_ring), 1.0 if south <= 0 <= north else max(south_ring, north_ring)
        for axis in range(2):
            at_west, at_east = own[WEST_COSINE - axis], own[EAST_COSINE - axis]
            least = -1.0 if is_between(west, 90.0 * axis - 180, east) else min(at_west, at_east)
            greatest = 1.0 if is_between(west, 90.0 * axis, east) else max(at_west, at_east)
            low[3 * row + axis] = min(narrowest * least, widest * least) - MARGIN
            high[3 * row + axis] = max(narrowest * greatest, widest * greatest) + MARGIN
        low[3 * row + 2], high[3 * row + 2] = floor - MARGIN, ceiling + MARGIN
    return 0
