"""The sink behind aggregates and densities: it folds a weighted value from each neighbour.

Neighbours that are known already, such as the nearest k, go through the same arithmetic by `fold_lists`.
"""

import math
from typing import NamedTuple

import numpy as np

from kdstore.kernels.access import child_of, first_numbered_child, numbered_slot, open_slots
from kdstore.kernels.arguments import (
    ADD,
    COSINE,
    DAMAGED,
    DISTANCES,
    EPANECHNIKOV,
    EUCLIDEAN,
    EXPONENTIAL,
    FANOUT,
    GAUSSIAN,
    GREATEST,
    INVERSE,
    LEAF_SIZE,
    STORED,
    TEAM,
    UNIFORM,
    Array,
    Metric,
    Regions,
    Terms,
    Totals,
    Tree,
)
from kdstore.kernels.metric import distances_of
from kdstore.kernels.power import ROUNDER, polynomial, power, power_of_two
from kdstore.kernels.teams import PATIENT, Team, held_whole, screen_none, search
from kdstore.kernels.toolchain.compiler import kernel
from kdstore.kernels.toolchain.memory import at, count_bits, local, present
from kdstore.kernels.toolchain.simd import (
    Lanes,
    bits,
    eight_sums,
    keep,
    lane_numbers,
    load,
    minimum,
    pick,
    repeat,
    smallest,
    store,
    total,
)

# A query's tally is four vectors of eight. The last two are for neighbours whose weight is as good as infinite.
WEIGHT, VALUE, EXACT_WEIGHT, EXACT_VALUE, TALLY = range(0, 40, 8)
TALLIES = TEAM * TALLY
HEAVIEST = 1e280  # a weight from here up is as good as infinite. There is room to add up the others
LOG2_E = 1 / math.log(2)
SINE_SERIES = tuple((-1) ** n * (math.pi / 2) ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(10, -1, -1))


class Folder(NamedTuple):
    terms: Terms
    tallies: Array
    closest: float  # the ratio from which an INVERSE weight is HEAVIEST


@kernel
def add_to(tally: Array, field: int, lanes: Lanes) -> None:
    store(tally, field, load(tally, field, 8) + eight_sums(lanes))


@kernel
def fold_into(fold: int, tally: Array, values: Lanes, chosen: int) -> None:
    if fold == ADD:
        add_to(tally, VALUE, keep(values, chosen, 0.0))
    else:
        tally[VALUE] = min(tally[VALUE], smallest(keep(values * (-1.0 if fold == GREATEST else 1.0), chosen, np.inf)))


@kernel
def clear(fold: int, tally: Array) -> None:
    store(tally, 0, repeat(0.0, TALLY))
    tally[VALUE] = 0.0 if fold == ADD else np.inf


@kernel
def outcome(fold: int, tally: Array) -> tuple[float, float]:
    """Return the weight and the folded value, and clear the tally."""
    exact = tally[EXACT_WEIGHT] > 0
    weight = total(load(tally, EXACT_WEIGHT if exact else WEIGHT, 8))
    value = total(load(tally, EXACT_VALUE if exact else VALUE, 8))
    clear(fold, tally)
    return weight, -value if fold == GREATEST else value


@kernel
def profile(terms: Terms, distances: Lanes, squares: Lanes) -> Lanes:
    """Return a density kernel's height, which is 1 at the middle. Past its end, the caller leaves it out."""
    ratios = distances / terms.parameter
    if terms.weighting == GAUSSIAN:
        return power_of_two(squares * (-LOG2_E / 2 / terms.parameter / terms.parameter))
    if terms.weighting == EXPONENTIAL:
        return power_of_two(ratios * -LOG2_E)
    if terms.weighting == EPANECHNIKOV:
        return (1.0 - ratios) * (1.0 + ratios)
    rest = 1.0 - ratios
    return rest * polynomial(rest * rest, SINE_SERIES) if terms.weighting == COSINE else rest


@kernel
def absorb(
    folder: Folder, tally: Array, row: int, chosen: int, values: Lanes, distances: Lanes, squares: Lanes
) -> None:
    """Fold the `chosen` lanes that have a value."""
    terms = folder.terms
    chosen &= bits(values == values)
    if present(terms.centres):
        values = values - terms.centres[row]
        if terms.period:
            values = values - (values / terms.period + ROUNDER - ROUNDER) * terms.period
        if terms.squares:
            values = values * values
    if terms.weighting == UNIFORM:
        tally[WEIGHT] += count_bits(chosen)
        fold_into(terms.fold, tally, values, chosen)
        return
    if terms.weighting == INVERSE:
        nearness = minimum(terms.length / distances, folder.closest)
        exact = chosen & bits(nearness == folder.closest)
        tally[EXACT_WEIGHT] += count_bits(exact)
        add_to(tally, EXACT_VALUE, keep(values, exact, 0.0))
        weights = power(nearness, terms.parameter)
    else:
        weights = profile(terms, distances, squares)
    add_to(tally, WEIGHT, keep(weights, chosen, 0.0))
    add_to(tally, VALUE, keep(weights * values, chosen, 0.0))


@kernel
def fold_leaf(
    metric: Metric, tree: Tree, leaf: int, team: Team, member: int, slots: int, measures: Lanes, folder: Folder
) -> None:
    terms, distances = folder.terms, measures
    if terms.weighting != UNIFORM or terms.source == DISTANCES:
        if not slots:
            return
        measures = keep(measures, slots, 0.0)
        distances = distances_of(metric, measures)
    values = distances if terms.source == DISTANCES else repeat(1.0, LEAF_SIZE)
    if terms.source == STORED:
        values = load(terms.values, numbered_slot(tree, leaf), LEAF_SIZE)
    squares = measures if metric.norm == EUCLIDEAN else distances * distances
    absorb(folder, at(folder.tallies, member * TALLY), team.rows[member], slots, values, distances, squares)


@kernel
def fold_whole(metric: Metric, tree: Tree, node: int, team: Team, member: int, children: int, folder: Folder) -> int:
    totals = folder.terms.totals
    taken = held_whole(metric, tree, node, team, member, children) if present(totals.counts) else 0
    if taken:
        tally, first = at(folder.tallies, member * TALLY), first_numbered_child(tree, node)
        add_to(tally, WEIGHT, keep(load(totals.counts, first, FANOUT), taken, 0.0))
        fold_into(folder.terms.fold, tally, load(totals.values, first, FANOUT), taken)
    return taken


@kernel
def write_folds(metric: Metric, team: Team, folder: Folder) -> int:
    terms = folder.terms
    for member in range(team.size):
        row = team.rows[member]
        terms.weights[row], terms.folded[row] = outcome(terms.fold, at(folder.tallies, member * TALLY))
    return 0


@kernel
def folder_of(terms: Terms, tallies: Array) -> Folder:
    for member in range(TEAM):
        clear(terms.fold, at(tallies, member * TALLY))
    return Folder(terms, tallies, HEAVIEST ** (1 / max(terms.parameter, 1.0)))


@kernel
def fold_ranges(
    start: int, stop: int, metric: Metric, forest: Array, trees: int, regions: Regions, terms: Terms
) -> int:
    folder = folder_of(terms, local(np.float64, TALLIES))
    return search(
        start, stop, metric, forest, trees, regions, PATIENT, screen_none, fold_whole, fold_leaf, write_folds, folder
    )


@kernel
def fold_lists(start: int, stop: int, offsets: Array, distances: Array, terms: Terms) -> int:
    """Query `i` owns `offsets[i]:offsets[i + 1]` of `distances`, and of the values. An infinite distance is no one."""
    folder = folder_of(terms, local(np.float64, TALLIES))
    for row in range(start, stop):
        for first in range(offsets[row], offsets[row + 1], 8):
            places = lane_numbers(8) + first
            chosen, places = bits(places < offsets[row + 1]), minimum(places, offsets[row + 1] - 1)
            own = pick(distances, places)
            values = pick(terms.values, places) if terms.source == STORED else own
            absorb(folder, folder.tallies, row, chosen & bits(own < np.inf), values, own, own * own)
        terms.weights[row], terms.folded[row] = outcome(terms.fold, folder.tallies)
    return 0


@kernel
def total_up(start: int, stop: int, tree: Tree, dim: int, fold: int, values: Array, totals: Totals) -> int:
    """Fold the open slots below each node and leaf; as ones, with no `values`. Children come first in the file."""
    below, own = local(np.float64, TALLY), local(np.float64, TALLY)
    clear(fold, below)
    clear(fold, own)
    for node in range(start, stop):
        children = bits(load(tree.boxes, node * dim * 2 * FANOUT, FANOUT) < np.inf)
        first = first_numbered_child(tree, node)
        for lane in range(FANOUT):
            child, is_leaf = child_of(tree, node, lane)
            if child == DAMAGED and (children >> lane & 1 or lane == 0):
                return DAMAGED
            if is_leaf and children >> lane & 1:
                held = (
                    load(values, numbered_slot(tree, child), LEAF_SIZE) if present(values) else repeat(1.0, LEAF_SIZE)
                )
                chosen = open_slots(tree, child) & bits(held == held)
                fold_into(fold, below, held, chosen)
                totals.counts[first + lane], totals.values[first + lane] = count_bits(chosen), outcome(fold, below)[1]
        add_to(own, WEIGHT, keep(load(totals.counts, first, FANOUT), children, 0.0))
        fold_into(fold, own, load(totals.values, first, FANOUT), children)
        totals.counts[tree.node_base + node], totals.values[tree.node_base + node] = outcome(fold, own)
    return 0
