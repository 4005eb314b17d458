"""Distances from a query to a leaf's points and to a node's boxes, for every norm.

A distance has three forms, each rising with the next:

- a *measure* is the cheapest to compute: the square, for the Euclidean norm and on the sphere;
- a *key* orders neighbours. Two keys are equal exactly when their distances are;
- the *distance* is what the caller gets. It is the key itself, except on the sphere.

On the sphere the key is the chord, cut to 48 bits so that the arcsine can't merge two of them.
"""

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from kdstore.kernels.arguments import (
    CHEBYSHEV,
    EUCLIDEAN,
    FANOUT,
    GENERAL,
    LEAF_SIZE,
    MANHATTAN,
    SPHERE,
    TINY,
    Array,
    Metric,
)
from kdstore.kernels.power import polynomial, power
from kdstore.kernels.toolchain.compiler import kernel
from kdstore.kernels.toolchain.memory import first_bit, local, to_int
from kdstore.kernels.toolchain.simd import (
    Lanes,
    absolute,
    bits,
    load,
    load_like,
    maximum,
    minimum,
    reinterpret,
    repeat,
    square_root,
    store,
    where,
)

FINITE = sys.float_info.max  # every bound is at most this, so an infinite gap is always out of reach
SLACK = 2.0**-45  # measures with one key differ by less than this fraction
POWER_ERROR = 1e-13  # more than the relative error of a GENERAL distance
UNDERFLOW, LIFT = 1e-270, 2.0**600  # smaller sums of squares are taken again, scaled up exactly
CHORD_STEP = 16  # a key on the sphere is a multiple of this many units in the last place

# Near the antipode the chord hardly changes with the angle. Past this squared chord the key is instead
# HALF_TURN less the chord to the antipode, which carries on from it and stays precise.
FAR_SIDE = 3.99
UNIT_ERROR = 1e-14  # more than the rounding error of a squared chord
HALF_TURN = math.sqrt(FAR_SIDE) + math.sqrt(4 - FAR_SIDE)

SHORT_CHORD = 0.25  # up to here, ARC_SERIES in its square gives 2 * asin(chord / 2) / chord - 1, to the last place
ARC_SERIES = tuple(math.comb(2 * n, n) / 16**n / (2 * n + 1) for n in range(8, 0, -1))


class Span(NamedTuple):
    """A query's extent, and the leaf or node to measure it against. For a point, `low` is `high`."""

    low: Array
    high: Array
    target: Array


@kernel
def scaled(metric: Metric, axis: int, offset: Any) -> Any:
    """Rounding keeps the order of offsets, so a box's bounds still hold for its points once both are scaled."""
    return offset * metric.scale[axis] if metric.scaled else offset


@kernel
def point_offset(metric: Metric, span: Span, axis: int) -> Lanes:
    offset = absolute(load(span.target, axis * LEAF_SIZE, LEAF_SIZE) - span.low[axis])
    return scaled(metric, axis, minimum(offset, metric.period[axis] - offset) if metric.periodic else offset)


@kernel
def box_offsets(metric: Metric, span: Span, axis: int) -> tuple[Lanes, Lanes]:
    """Return the least and the greatest offset along `axis` of anything in each child's box."""
    low = load(span.target, axis * 2 * FANOUT, FANOUT)
    high = load(span.target, (axis * 2 + 1) * FANOUT, FANOUT)
    near = maximum(maximum(low - span.high[axis], span.low[axis] - high), 0.0)
    far = maximum(high - span.low[axis], span.high[axis] - low)
    if metric.periodic:
        near, far = minimum(near, metric.period[axis] - far), minimum(far, metric.period[axis] - near)
    return scaled(metric, axis, near), scaled(metric, axis, far)


@kernel
def near_offset(metric: Metric, span: Span, axis: int) -> Lanes:
    return box_offsets(metric, span, axis)[0]


@kernel
def far_offset(metric: Metric, span: Span, axis: int) -> Lanes:
    return box_offsets(metric, span, axis)[1]


@kernel
def measure(metric: Metric, span: Span, offset: Any) -> Lanes:
    """Combine the offsets along each axis.

    Points and boxes go through this one function, with the same roundings in the same order. Otherwise
    a box could measure farther than a point inside it, and a true neighbour would be pruned.
    """
    total = offset(metric, span, 0)
    if metric.norm == MANHATTAN:
        for axis in range(1, metric.dim):
            total = total + offset(metric, span, axis)
        return total

    if metric.norm == CHEBYSHEV or metric.norm == GENERAL:
        for axis in range(1, metric.dim):
            total = maximum(total, offset(metric, span, axis))
        if metric.norm == CHEBYSHEV:
            return total
        # Scaled by the largest offset, no power overflows, however large p is.
        powers = total - total
        for axis in range(metric.dim):
            powers = powers + power(offset(metric, span, axis) / total, metric.p)
        return where((total > 0.0) & (total <= FINITE), total * power(powers, 1 / metric.p), total)

    total = total * total
    for axis in range(1, metric.dim):
        step = offset(metric, span, axis)
        total = total + step * step
    if metric.norm != TINY:
        return total
    lifted = total - total
    for axis in range(metric.dim):
        step = offset(metric, span, axis) * LIFT
        lifted = lifted + step * step
    return where(total < UNDERFLOW, square_root(lifted) / LIFT, square_root(total))


@kernel
def leaf_measures(metric: Metric, query: Array, leaf: Array) -> Lanes:
    """Return the measure from `query` to each slot of a leaf: NaN for an unused slot."""
    total = measure(metric, Span(query, query, leaf), point_offset)
    if metric.norm == SPHERE and bits(total > FAR_SIDE):
        opposite = total - total
        for axis in range(3):
            step = load(leaf, axis * LEAF_SIZE, LEAF_SIZE) + query[axis]
            opposite = opposite + step * step
        key = HALF_TURN - square_root(opposite)
        # Never less than the plain measure, so the gaps to boxes remain lower bounds.
        return where(total > FAR_SIDE, maximum(key * key, total), total)
    return total


@kernel
def far_side_gaps(span: Span, gaps: Lanes) -> Lanes:
    """Tighten gaps on the far side of the sphere, by how far from the antipode each box reaches.

    There the chord changes slowly along the surface, while a box's corners dip below it, so plain gaps prune little.
    """
    opposite = repeat(0.0, FANOUT)
    for axis in range(3):  # rounded as in `leaf_measures`
        low, high = load(span.target, axis * 2 * FANOUT, FANOUT), load(span.target, (axis * 2 + 1) * FANOUT, FANOUT)
        step = maximum(absolute(low + span.low[axis]), absolute(high + span.high[axis]))
        opposite = opposite + step * step
    # For unit vectors, the squared chords to a point and to its antipode add up to 4.
    gaps, key = maximum(4 - UNIT_ERROR - opposite, gaps), HALF_TURN - square_root(opposite)
    return where(gaps > FAR_SIDE, maximum(key * key, gaps), gaps)


@kernel
def child_gaps(metric: Metric, span: Span) -> Lanes:
    """Return a lower bound on the measures in each child's box: infinite for an absent child."""
    gaps = measure(metric, span, near_offset)
    if metric.norm == SPHERE and not bits(gaps <= 2.0):
        return far_side_gaps(span, gaps)
    if metric.norm == GENERAL:
        # `power` isn't strictly monotonic, so back off. A box that is one point needs no margin,
        # and must have none for ties to be pruned among duplicates.
        widest = gaps - gaps
        for axis in range(metric.dim):
            near, far = box_offsets(metric, span, axis)
            widest = maximum(far - near, widest)
        return where(widest == 0.0, gaps, gaps * (1 - POWER_ERROR))
    return gaps


@kernel
def child_extents(metric: Metric, span: Span) -> Lanes:
    """Return an upper bound on the measures in each child's box."""
    extents = measure(metric, span, far_offset)
    if metric.norm == SPHERE:
        return where(extents > FAR_SIDE, HALF_TURN * HALF_TURN, extents)
    return extents * (1 + POWER_ERROR) if metric.norm == GENERAL else extents


@kernel
def is_squared(metric: Metric) -> bool:
    return metric.norm == EUCLIDEAN or metric.norm == SPHERE


@kernel
def step_float(value: float, steps: int) -> float:
    """Return the float that is `steps` units in the last place above a non-negative `value`."""
    return to_int(np.float64(value).view(np.int64) + steps).view(np.float64)


@kernel
def key_of(metric: Metric, measured: float) -> float:
    key = math.sqrt(measured) if is_squared(metric) else measured
    if metric.norm == SPHERE:
        return to_int(np.float64(key).view(np.int64) & -CHORD_STEP).view(np.float64)
    return key


@kernel
def keys_of(metric: Metric, measures: Lanes) -> Lanes:
    keys = square_root(measures) if is_squared(metric) else measures
    if metric.norm == SPHERE:
        return reinterpret(reinterpret(keys, np.int64) & -CHORD_STEP, np.float64)
    return keys


@kernel
def short_arc(metric: Metric, chord: Any) -> Any:
    """Return the arc over a chord up to SHORT_CHORD, for one or for lanes. The C library takes far longer."""
    square = chord * chord
    return (chord + chord * (square * polynomial(square, ARC_SERIES))) * metric.radius


@kernel
def distance_of(metric: Metric, key: float) -> float:
    if metric.norm != SPHERE:
        return key
    if key <= SHORT_CHORD:
        return short_arc(metric, key)
    if key * key <= FAR_SIDE:
        return 2 * math.asin(key / 2) * metric.radius
    return (math.pi - 2 * math.asin((HALF_TURN - key) / 2)) * metric.radius


@kernel
def distances_of(metric: Metric, measures: Lanes) -> Lanes:
    """Return `distance_of` the key of each lane, of which there are LEAF_SIZE at most."""
    keys = keys_of(metric, measures)
    if metric.norm != SPHERE:
        return keys
    long = bits(keys > SHORT_CHORD)
    if not long:
        return short_arc(metric, keys)
    chords, arcs = local(np.float64, LEAF_SIZE), local(np.float64, LEAF_SIZE)
    store(chords, 0, keys)
    store(arcs, 0, short_arc(metric, keys))
    while long:
        arcs[first_bit(long)] = distance_of(metric, chords[first_bit(long)])
        long &= long - 1
    return load_like(arcs, 0, keys)


@kernel
def reach_of(metric: Metric, key: float) -> float:
    """Return a measure that nothing with this key, or a smaller one, exceeds."""
    return min(key * key * (1 + SLACK), FINITE) if is_squared(metric) else key


@kernel
def key_limit(metric: Metric, distance: float) -> float:
    """Return the largest key whose distance is at most `distance`."""
    if metric.norm != SPHERE:
        return min(distance, FINITE)
    angle = min(distance / metric.radius, math.pi)
    chord = 2 * math.sin(angle / 2)
    if chord * chord > FAR_SIDE:
        chord = HALF_TURN - 2 * math.cos(angle / 2)
    # That is right to within a step, so start above it and come down.
    key = step_float(key_of(metric, chord * chord), 2 * CHORD_STEP)
    while key > 0 and distance_of(metric, key) > distance:
        key = step_float(key, -CHORD_STEP)
    return key


@kernel
def measure_limit(metric: Metric, distance: float) -> float:
    """Return the largest measure whose distance is at most `distance`.

    Squaring the radius isn't enough: it misses a quarter of all points at their own returned distance.
    """
    if distance < 0:  # a query that is skipped
        return distance
    key = key_limit(metric, distance)
    if not is_squared(metric):
        return key
    if metric.norm == SPHERE:
        key = step_float(key, CHORD_STEP - 1)
    if key > 1e153:  # more than any distance between valid points
        return FINITE
    limit = step_float(key * key, 4)
    while math.sqrt(limit) > key:
        limit = step_float(limit, -1)
    return limit
