"""The sink behind radius, box, count and pair queries.

It runs twice: once to count each query's hits, and once to write them straight to their place.
For a single query the second run will do alone, since it stops with DAMAGED where its room ends.
"""

from typing import NamedTuple

import numpy as np

from kdstore.kernels.access import child_of, leaf_ids, link, open_slots
from kdstore.kernels.arguments import (
    BOX,
    COUNT,
    DAMAGED,
    FANOUT,
    LEAF_SIZE,
    LEAF_START,
    LEAF_STOP,
    LINKS,
    TEAM,
    Array,
    Hits,
    Metric,
    Regions,
    Tree,
)
from kdstore.kernels.metric import distances_of
from kdstore.kernels.teams import EAGER, PATIENT, Team, held_whole, search
from kdstore.kernels.toolchain.compiler import kernel
from kdstore.kernels.toolchain.memory import at, count_bits, first_bit, local, prefetch, present, to_int
from kdstore.kernels.toolchain.shuffles import store_packed
from kdstore.kernels.toolchain.simd import Lanes, bits, keep, load, repeat, store, store_some
from kdstore.kernels.trust import note_row

STAGED = 2 * LEAF_SIZE + 8  # for each member. The odd line keeps them from competing for sets of the cache
STAGE = TEAM * STAGED


class Stage(NamedTuple):
    """Each member's latest hits. Packing them overwrites a whole vector, so it can't be done in the result."""

    hits: Hits
    counts: Array
    ids: Array
    measures: Array
    is_full: Array  # its one entry is set once some hits had no room


@kernel
def unsatisfied(tree: Tree, node: int, members: int, stage: Stage) -> int:
    if stage.hits.enough:
        return members & bits(load(stage.counts, 0, TEAM) < stage.hits.enough)
    return 0 if stage.is_full[0] else members


@kernel
def count_subtree(tree: Tree, node: int) -> int:
    note_row(tree, LINKS, node)
    if not present(tree.leaf_masks):
        return link(tree.links, node, COUNT)
    stop = min(link(tree.links, node, LEAF_STOP), tree.leaves)
    start = min(link(tree.links, node, LEAF_START), stop)
    return to_int(tree.open_before[stop]) - to_int(tree.open_before[start])


@kernel
def count_whole(metric: Metric, tree: Tree, node: int, team: Team, member: int, children: int, stage: Stage) -> int:
    if present(stage.hits.ids):  # hits that are written need their distances anyway
        return 0
    taken = waiting = held_whole(metric, tree, node, team, member, children)
    first, is_twig = child_of(tree, node, 0)
    if is_twig and not present(tree.leaf_masks):
        # Unless the twig is full, only a test can tell which slots are unused.
        taken, waiting = taken * (link(tree.links, node, COUNT) == FANOUT * LEAF_SIZE), 0
        stage.counts[member] += count_bits(taken) * LEAF_SIZE
    while waiting:
        child = first + first_bit(waiting)
        waiting &= waiting - 1
        stage.counts[member] += count_bits(open_slots(tree, child)) if is_twig else count_subtree(tree, child)
    return taken


@kernel
def drain(metric: Metric, team: Team, member: int, stage: Stage) -> None:
    """Move a member's cursor past its latest hits, and write them unless this is a count."""
    hits, row, count = stage.hits, team.rows[member], stage.counts[member]
    cursor = hits.cursors[row]
    hits.cursors[row], stage.counts[member] = cursor + count, 0
    if not present(hits.ids):
        return
    if cursor + count > hits.stops[row]:
        stage.is_full[0] = 1
        return
    for done in range(0, count, 8):
        lanes = (1 << min(count - done, 8)) - 1
        store_some(hits.ids, cursor + done, load(stage.ids, member * STAGED + done, 8), lanes)
        if metric.norm != BOX:
            measures = keep(load(stage.measures, member * STAGED + done, 8), lanes, 0.0)
            store_some(hits.distances, cursor + done, distances_of(metric, measures), lanes)


@kernel
def take_hits(
    metric: Metric, tree: Tree, leaf: int, team: Team, member: int, slots: int, measures: Lanes, stage: Stage
) -> None:
    count = stage.counts[member]
    stage.counts[member] = count + count_bits(slots)
    if present(stage.hits.ids):
        store_packed(stage.ids, member * STAGED + count, leaf_ids(tree, leaf), slots)
        if metric.norm != BOX:
            store_packed(stage.measures, member * STAGED + count, measures, slots)
        if stage.counts[member] > STAGED - LEAF_SIZE:
            drain(metric, team, member, stage)


@kernel
def drain_all(metric: Metric, team: Team, stage: Stage) -> int:
    for member in range(team.size if present(team.regions.order) and present(stage.hits.ids) else 0):
        prefetch(at(stage.hits.ids, stage.hits.cursors[team.rows[member]]))
        prefetch(at(stage.hits.distances, stage.hits.cursors[team.rows[member]]))
    for member in range(team.size):
        drain(metric, team, member, stage)
    return DAMAGED if stage.is_full[0] else 0


@kernel
def search_ranges(
    start: int, stop: int, metric: Metric, forest: Array, trees: int, regions: Regions, hits: Hits
) -> int:
    stage = Stage(hits, local(np.int64, TEAM), local(np.int64, STAGE), local(np.float64, STAGE), local(np.int64, 1))
    store(stage.counts, 0, repeat(0, TEAM))
    stage.is_full[0], patience = 0, EAGER if hits.enough else PATIENT
    return search(
        start, stop, metric, forest, trees, regions, patience, unsatisfied, count_whole, take_hits, drain_all, stage
    )


@kernel
def name_pairs(start: int, stop: int, offsets: Array, query_ids: Array, is_own: int, left: Array, right: Array) -> int:
    """Put each query's id in `left`, beside its hits in `right`. Within one index, the lower id goes left."""
    for query in range(start, stop):
        own = query_ids[query]
        for hit in range(offsets[query], offsets[query + 1]):
            partner = right[hit]
            left[hit], right[hit] = (partner, own) if is_own and partner < own else (own, partner)
    return 0
