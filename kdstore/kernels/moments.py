"""The sink behind `local_shape`: the count, and the sums of offsets and of their products, in two or three dimensions.

Offsets are taken from a neighbourhood's first point, since the squares of map coordinates would cancel. On the sphere
they are projected onto the plane that touches it at the query.
"""

import math
from typing import NamedTuple

import numpy as np

from kdstore.kernels.access import leaf_points
from kdstore.kernels.arguments import LEAF_SIZE, MOMENT_FIELDS, SPHERE, TEAM, Array, Metric, Moments, Regions, Tree
from kdstore.kernels.metric import scaled
from kdstore.kernels.sums import add_to
from kdstore.kernels.teams import PATIENT, Team, screen_none, search, take_none
from kdstore.kernels.toolchain.compiler import kernel
from kdstore.kernels.toolchain.memory import at, count_bits, local
from kdstore.kernels.toolchain.simd import (
    Lanes,
    bits,
    keep,
    lane_numbers,
    load,
    minimum,
    pick,
    repeat,
    smallest,
    store,
    total,
    where,
)

CENTRE = 8 * MOMENT_FIELDS  # a query's tally is a vector of eight for each field, and then its first point
TALLY = CENTRE + 8
TALLIES = TEAM * TALLY


class Gatherer(NamedTuple):
    moments: Moments
    tallies: Array


@kernel
def offsets_along(metric: Metric, axis: int, values: Lanes, query: Array, tally: Array, chosen: int) -> Lanes:
    if metric.periodic:  # take the copy that is nearest the query
        period, offset = metric.period[axis], values - query[axis]
        values = where(offset > period / 2, values - period, where(offset < -period / 2, values + period, values))
    if not tally[0]:
        tally[CENTRE + axis] = smallest(keep(values, chosen & -chosen, np.inf))
    return scaled(metric, axis, values - tally[CENTRE + axis])


@kernel
def add_moments(
    metric: Metric, moments: Moments, tally: Array, query: Array, chosen: int, points: tuple[Lanes, ...]
) -> None:
    """In two dimensions the last of `points` isn't used."""
    x = offsets_along(metric, 0, points[0], query, tally, chosen)
    y = offsets_along(metric, 1, points[1], query, tally, chosen)
    z = offsets_along(metric, 2, points[2], query, tally, chosen) if metric.dim == 3 else y
    if metric.norm == SPHERE:
        ring = math.sqrt(query[0] * query[0] + query[1] * query[1])
        cosine, sine = (query[0] / ring, query[1] / ring) if ring else (1.0, 0.0)
        east = (y * cosine - x * sine) * metric.radius
        north = (z * ring - (x * cosine + y * sine) * query[2]) * metric.radius
        x, y = (east, north) if moments.latitude_axis else (north, east)
    x, y, z = keep(x, chosen, 0.0), keep(y, chosen, 0.0), keep(z, chosen, 0.0)
    tally[0] += count_bits(chosen)
    add_to(tally, 8, x)
    add_to(tally, 16, y)
    add_to(tally, 32, x * x)
    add_to(tally, 40, x * y)
    add_to(tally, 48, y * y)
    if metric.dim == 3 and metric.norm != SPHERE:
        add_to(tally, 24, z)
        add_to(tally, 56, x * z)
        add_to(tally, 64, y * z)
        add_to(tally, 72, z * z)


@kernel
def write_row(moments: Moments, row: int, tally: Array) -> None:
    for field in range(MOMENT_FIELDS):
        moments.sums[row * MOMENT_FIELDS + field] = total(load(tally, 8 * field, 8))
        store(tally, 8 * field, repeat(0.0, 8))


@kernel
def gather_leaf(
    metric: Metric, tree: Tree, leaf: int, team: Team, member: int, slots: int, measures: Lanes, gatherer: Gatherer
) -> None:
    if slots:
        own, query = leaf_points(tree, metric.dim, leaf), at(team.regions.low, team.rows[member] * metric.dim)
        points = (
            load(own, 0, LEAF_SIZE),
            load(own, LEAF_SIZE, LEAF_SIZE),
            load(own, (metric.dim - 1) * LEAF_SIZE, LEAF_SIZE),
        )
        add_moments(metric, gatherer.moments, at(gatherer.tallies, member * TALLY), query, slots, points)


@kernel
def write_team(metric: Metric, team: Team, gatherer: Gatherer) -> int:
    for member in range(team.size):
        write_row(gatherer.moments, team.rows[member], at(gatherer.tallies, member * TALLY))
    return 0


@kernel
def moments_of_ranges(
    start: int, stop: int, metric: Metric, forest: Array, trees: int, regions: Regions, moments: Moments
) -> int:
    gatherer = Gatherer(moments, local(np.float64, TALLIES))
    for place in range(TALLIES):
        gatherer.tallies[place] = 0.0
    return search(
        start, stop, metric, forest, trees, regions, PATIENT, screen_none, take_none, gather_leaf, write_team, gatherer
    )


@kernel
def moments_of_lists(
    start: int, stop: int, metric: Metric, queries: Array, k: int, points: Array, moments: Moments
) -> int:
    """Each query has `k` of `points`, nearest first. Those that are missing are NaN."""
    tally = local(np.float64, TALLY)
    store(tally, 0, repeat(0.0, CENTRE))
    for row in range(start, stop):
        query, own = at(queries, row * metric.dim), at(points, row * k * metric.dim)
        for first in range(0, k, 8):
            ranks = lane_numbers(8) + first
            places = minimum(ranks, k - 1) * metric.dim
            x, y, z = pick(own, places), pick(own, places + 1), pick(own, places + (metric.dim - 1))
            add_moments(metric, moments, tally, query, bits(ranks < k) & bits(x == x), (x, y, z))
        write_row(moments, row, tally)
    return 0
