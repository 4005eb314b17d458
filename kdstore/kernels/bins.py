"""The sink behind `count_pairs`: a histogram of measures, weighted by the product of each pair's weights."""

from typing import NamedTuple

import numpy as np

from kdstore.kernels.access import first_numbered_child, node_boxes, numbered_slot
from kdstore.kernels.arguments import BIN_COPIES, FANOUT, LEAF_SIZE, Array, Bins, Histogram, Metric, Regions, Tree
from kdstore.kernels.metric import child_extents, child_gaps, measure_limit
from kdstore.kernels.teams import FEW_CHILDREN, PATIENT, Team, finish_none, screen_none, search, span_of
from kdstore.kernels.toolchain.compiler import kernel
from kdstore.kernels.toolchain.memory import count_bits, local, present, to_int
from kdstore.kernels.toolchain.shuffles import store_packed
from kdstore.kernels.toolchain.simd import Lanes, bits, load, maximum, minimum, reinterpret, repeat, store, where

QUEUED = 512  # hits that wait to be binned together
QUEUE = QUEUED + 2 * LEAF_SIZE
BETWEEN_CARRIES = 1 << 13  # hits: few enough that plain sums of them stay accurate


class Queue(NamedTuple):
    bins: Bins
    histogram: Histogram
    measures: Array
    weights: Array
    counts: Array  # the hits that wait, and those that were binned since the last carry


@kernel
def carry(queue: Queue) -> None:
    """Move the recent sums into the total, keeping what rounding loses, by Knuth's two-sum."""
    recent, sums, errors = queue.histogram
    for number in range(queue.bins.edges):
        part = 0.0
        for copy in range(number * BIN_COPIES, (number + 1) * BIN_COPIES):
            part, recent[copy] = part + recent[copy], 0.0
        before = sums[number]
        sums[number] = after = before + part
        errors[number] += (before - (after - (after - before))) + (part - (after - before))
    queue.counts[1] = 0


@kernel
def bin_queue(queue: Queue) -> None:
    """A table gives each hit's bin, or one just before. Hits in turn use different copies, so that none waits."""
    bins, count, cells = queue.bins, queue.counts[0], local(np.int64, QUEUE)
    for hit in range(0, count, 8):
        raw = reinterpret(load(queue.measures, hit, 8), np.int64) >> bins.shift
        store(cells, hit, minimum(maximum(raw - bins.first_cell, 0), bins.last_cell))
    for hit in range(count):
        number = to_int(bins.table[cells[hit]])
        while queue.measures[hit] > bins.limits[number]:
            number += 1
        queue.histogram.recent[number * BIN_COPIES + (hit & BIN_COPIES - 1)] += queue.weights[hit]
    queue.counts[0], queue.counts[1] = 0, queue.counts[1] + count
    if queue.counts[1] > BETWEEN_CARRIES + BIN_COPIES * bins.edges:
        carry(queue)


@kernel
def enqueue(queue: Queue, team: Team, member: int, chosen: int, measures: Lanes, weights: Lanes) -> None:
    count, own = queue.counts[0], queue.bins.query_weights
    if present(own):
        weights = weights * own[team.rows[member]]
    store_packed(queue.measures, count, measures, chosen)
    store_packed(queue.weights, count, where(weights == weights, weights, 0.0), chosen)
    queue.counts[0] = count + count_bits(chosen)
    if queue.counts[0] > QUEUED:
        bin_queue(queue)


@kernel
def bin_leaf(
    metric: Metric, tree: Tree, leaf: int, team: Team, member: int, slots: int, measures: Lanes, queue: Queue
) -> None:
    stored = queue.bins.weights
    weights = load(stored, numbered_slot(tree, leaf), LEAF_SIZE) if present(stored) else repeat(1.0, LEAF_SIZE)
    enqueue(queue, team, member, slots & bits(measures > queue.bins.limits[0]), measures, weights)


@kernel
def bin_whole(metric: Metric, tree: Tree, node: int, team: Team, member: int, children: int, queue: Queue) -> int:
    bins = queue.bins
    if count_bits(children) <= FEW_CHILDREN:
        return 0
    span = span_of(metric, team, member, node_boxes(tree.boxes, metric.dim, node))
    gaps, extents = child_gaps(metric, span), child_extents(metric, span)
    taken = bits(extents <= bins.limits[0])
    for place in range(bins.wide_count):
        number = bins.wide[place]
        taken |= bits((gaps > bins.limits[number - 1]) & (extents <= bins.limits[number]))
    if taken & children:
        totals = load(bins.totals, first_numbered_child(tree, node), FANOUT)
        enqueue(queue, team, member, taken & children, extents, totals)
    return taken & children


@kernel
def bin_ranges(
    start: int, stop: int, metric: Metric, forest: Array, trees: int, regions: Regions, bins: Bins, histogram: Histogram
) -> int:
    queue = Queue(bins, histogram, local(np.float64, QUEUE), local(np.float64, QUEUE), local(np.int64, 2))
    queue.counts[0] = queue.counts[1] = 0
    status = search(
        start, stop, metric, forest, trees, regions, PATIENT, screen_none, bin_whole, bin_leaf, finish_none, queue
    )
    bin_queue(queue)
    carry(queue)
    return status


@kernel
def measure_limits(start: int, stop: int, metric: Metric, distances: Array, limits: Array) -> int:
    for row in range(start, stop):
        limits[row] = measure_limit(metric, distances[row])
    return 0
