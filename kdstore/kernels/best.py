"""The best k neighbours that a query has found so far.

For small k they are a sorted list in vector registers, filled at first with (limit, MISSING). For larger
k they are an unordered pool, which is cut back now and then and sorted once at the end.

A leaf gets in by two steps: `screen` measures its points, and `admit` takes those that passed.
"""

from typing import NamedTuple

import numpy as np

from kdstore.kernels.access import lane_of, leaf_ids, leaf_of, leaf_points, open_slots, slot_id
from kdstore.kernels.arguments import LEAF_SIZE, MISSING, Array, Metric, Pile, Tree, Wanted
from kdstore.kernels.metric import SLACK, distance_of, key_of, keys_of, leaf_measures, reach_of
from kdstore.kernels.sorting import cut, precedes, sort_front
from kdstore.kernels.toolchain.compiler import kernel
from kdstore.kernels.toolchain.memory import count_bits, first_bit, present
from kdstore.kernels.toolchain.shuffles import store_packed, upper_bound_of_rank
from kdstore.kernels.toolchain.simd import Lanes, bits, keep, load, maximum, minimum, shift_in, smallest, store, where


class Bound(NamedTuple):
    """What a candidate has to beat."""

    key: float
    id: int
    reach: float  # no measure above this can beat it
    pooled: int  # candidates in the pool
    cut_at: int  # the pool is cut back when it has this many


@kernel
def begin(metric: Metric, wanted: Wanted, pile: Pile, limit: float) -> Bound:
    """Empty the list. Only keys up to `limit` will enter it."""
    for lane in range(wanted.lanes):
        pile.keys[lane], pile.ids[lane] = limit, MISSING
    return Bound(limit, MISSING, reach_of(metric, limit), 0, wanted.k + (wanted.k >> 1))


@kernel
def screen(
    metric: Metric, wanted: Wanted, tree: Tree, leaf: int, query: Array, own_slot: int, bound: Bound, measured: Array
) -> int:
    """Write a leaf's measures to `measured`, and return a bit for each slot that may be among the best."""
    measures = minimum(leaf_measures(metric, query, leaf_points(tree, metric.dim, leaf)), np.inf)
    if present(tree.leaf_masks):
        measures = keep(measures, open_slots(tree, leaf), np.inf)
    if own_slot >= 0:
        measures = keep(measures, ~((leaf_of(own_slot) == leaf) << lane_of(own_slot)), np.inf)
    store(measured, 0, measures)
    reach = bound.reach
    if wanted.lanes == 1:
        reach = min(reach, smallest(measures) * (1 + SLACK))
    elif wanted.lanes and bound.id == MISSING:  # cheaper to find the leaf's own best k than to insert all
        reach = min(reach, upper_bound_of_rank(measures, wanted.k - 1) * (1 + SLACK))
    return bits(measures <= reach)


@kernel
def break_ties(metric: Metric, k: int, tree: Tree, leaf: int, measured: Array, mask: int, bound: Bound) -> int:
    """Thin out a leaf's candidates by id, where most of them tie, as duplicates do."""
    keys, ids = keys_of(metric, load(measured, 0, LEAF_SIZE)), leaf_ids(tree, leaf)
    mask &= bits(precedes(keys, ids, bound.key, bound.id))
    least = smallest(keep(keys, mask, np.inf))
    tied = mask & bits(keys == least)
    if count_bits(tied) < k:
        return mask
    mask = 0
    for _ in range(k):
        lowest = tied & bits(ids == smallest(keep(ids, tied, MISSING)))
        mask, tied = mask | lowest, tied ^ lowest
    return mask


@kernel
def insert_all(
    metric: Metric, tree: Tree, leaf: int, measured: Array, mask: int, pile: Pile, keys: Lanes, ids: Lanes
) -> None:
    """Insert the slots in `mask` into the sorted list `keys`, `ids`, with no branch on their values."""
    while mask:
        lane = first_bit(mask)
        mask &= mask - 1
        key, new_id = key_of(metric, measured[lane]), slot_id(tree, leaf * LEAF_SIZE + lane)
        lower_keys, lower_ids = shift_in(-1.0, keys), shift_in(0, ids)
        moved = where(precedes(key, new_id, lower_keys, lower_ids), lower_ids, new_id)
        ids = where(precedes(key, new_id, keys, ids), moved, ids)
        keys = minimum(keys, maximum(lower_keys, key))
    store(pile.keys, 0, keys)
    store(pile.ids, 0, ids)


@kernel
def admit_to_pool(metric: Metric, k: int, tree: Tree, leaf: int, measured: Array, pile: Pile, bound: Bound) -> Bound:
    keys, ids = keys_of(metric, load(measured, 0, LEAF_SIZE)), leaf_ids(tree, leaf)
    mask = bits(precedes(keys, ids, bound.key, bound.id))
    store_packed(pile.keys, bound.pooled, keys, mask)
    store_packed(pile.ids, bound.pooled, ids, mask)
    pooled = bound.pooled + count_bits(mask)
    if pooled < bound.cut_at:
        return Bound(bound.key, bound.id, bound.reach, pooled, bound.cut_at)
    pooled, key, worst_id = cut(pile, pooled, k)
    return Bound(key, worst_id, reach_of(metric, key), pooled, 2 * k)


@kernel
def admit(
    metric: Metric, wanted: Wanted, tree: Tree, leaf: int, measured: Array, mask: int, pile: Pile, bound: Bound
) -> Bound:
    """Take in what `screen` passed, which is at least one slot, and return the new bound."""
    if wanted.lanes == 0:
        return admit_to_pool(metric, wanted.k, tree, leaf, measured, pile, bound)
    k = 1 if wanted.lanes == 1 else wanted.k
    if count_bits(mask) > k + 8:
        mask = break_ties(metric, k, tree, leaf, measured, mask, bound)
    if wanted.lanes == 1:
        insert_all(metric, tree, leaf, measured, mask, pile, load(pile.keys, 0, 1), load(pile.ids, 0, 1))
    elif wanted.lanes == 8:
        insert_all(metric, tree, leaf, measured, mask, pile, load(pile.keys, 0, 8), load(pile.ids, 0, 8))
    else:
        insert_all(metric, tree, leaf, measured, mask, pile, load(pile.keys, 0, 16), load(pile.ids, 0, 16))
    return Bound(pile.keys[k - 1], pile.ids[k - 1], reach_of(metric, pile.keys[k - 1]), 0, 0)


@kernel
def finish(metric: Metric, wanted: Wanted, pile: Pile, bound: Bound, distances: Array, ids: Array) -> None:
    """Write the best k in order, and pad them with missing neighbours."""
    k = 1 if wanted.lanes == 1 else wanted.k
    held = k
    if not wanted.lanes:
        sort_front(pile, bound.pooled, k)
        held = min(bound.pooled, k)
    for rank in range(held):
        ids[rank] = pile.ids[rank]
        distances[rank] = distance_of(metric, pile.keys[rank]) if pile.ids[rank] != MISSING else np.inf
    for rank in range(held, k):
        distances[rank], ids[rank] = np.inf, MISSING
