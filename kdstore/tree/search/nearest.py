"""Runs the nearest-neighbour kernel: over a batch, or over the stored points."""

import functools
from collections.abc import Iterator

import numpy as np

from kdstore.kernels import calls
from kdstore.kernels.arguments import LEAF_SIZE, MAX_SQUAD, MISSING, Batch, Fixed, Metric, Packing, Pools, Wanted
from kdstore.system.threads import share_out
from kdstore.tree.grouping import NO_ORDER, spatial_order
from kdstore.tree.search.arrays import empty_arrays
from kdstore.tree.search.packets import bind_packets, packing_for
from kdstore.tree.search.scope import Scope
from kdstore.tree.search.scout import scout_nearest
from kdstore.tree.segment import Segment
from kdstore.tree.trust import Gated

NO_ROWS = np.empty(0, np.int64)
WAVE = 1 << 21  # queries put in order at a time
POOLED = 1 << 15  # candidates that a squad may hold, so that they stay in the cache
PATIENCE = 32  # leaves beyond k that a query visits alone, before it is taken to prune badly
OWN_SLAB_BYTES = 16 << 20
SWEEP_DIM = 10  # from here up, queries that prune badly share a sweep over the leaves


def wanted_for(dim: int, k: int, max_distance: float, eps: float) -> Wanted:
    lanes = next((width for width in (1, 8, 16) if k <= width), 0)
    return Wanted(k, Fixed(lanes), max_distance, 1 / (1 + eps), PATIENCE + k if dim >= SWEEP_DIM else Fixed(0))


def bind_nearest(metric: Metric, wanted: Wanted, batch: Batch, forest: calls.Forest) -> calls.Call:
    # A pool isn't sized by the number of points, even if k is larger: a damaged tree can yield more than it has.
    capacity = int(wanted.lanes) or 2 * wanted.k + 3 * LEAF_SIZE
    squad = max(min(MAX_SQUAD, POOLED // capacity), 1)
    size = (squad + 1) * capacity + LEAF_SIZE
    pools = Pools(np.empty(size), np.empty(size, np.int64), squad, capacity)
    return calls.search_nearest(metric, wanted, forest, batch, pools)


def _run(scope: Scope, metric: Metric, wanted: Wanted, batch: Batch, count: int, workers: int) -> None:
    def kth(subtree: Scope, queries: np.ndarray) -> np.ndarray:
        found = Batch(queries, NO_ORDER, NO_ROWS, Fixed(-1), *blank_results(subtree, len(queries), wanted.k))
        subtree.gated.run(functools.partial(_search_with, subtree, metric, wanted, found, len(queries), 1))
        return found.distances[:, -1]

    def scout() -> None:
        scout_nearest(scope, metric, batch.queries, wanted.k, wanted.max_distance, kth)

    if scope.gated.run(functools.partial(_search_with, scope, metric, wanted, batch, count, workers), scout):
        raise scope.damaged()


def _search_with(
    scope: Scope, metric: Metric, wanted: Wanted, batch: Batch, count: int, workers: int, gated: Gated
) -> int:
    grain = 1 if 2 * wanted.k > POOLED else MAX_SQUAD
    # A packet reads more than its queries need, which is cheap only if that is at hand.
    packing = None if scope.gated.is_partial else packing_for(scope, metric, wanted, batch, count)

    def general(order: np.ndarray) -> calls.Call:
        return gated(functools.partial(bind_nearest, metric, wanted, batch._replace(order=order)))

    def packets_first(packing: Packing) -> calls.Call:
        in_packets = gated(functools.partial(bind_packets, metric, wanted, batch, packing))
        for_the_rest = functools.cache(lambda: general(packing.left))  # which may never have to be compiled

        def call(start: int, stop: int) -> int:
            left = in_packets(start, stop)
            return for_the_rest()(start, start + left) if left > 0 else left

        return call

    if packing is None:
        return share_out(lambda: general(batch.order), count, workers, grain)
    return share_out(lambda: packets_first(packing), count, workers, packing.block)


def blank_results(scope: Scope, count: int, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return (distances, ids) for a search to fill. If there is nothing to find, they are complete."""
    if scope.points:
        distances, ids = empty_arrays((count, k), np.float64, np.int64)
        return distances, ids
    return np.full((count, k), np.inf), np.full((count, k), MISSING)


def search(
    scope: Scope, metric: Metric, wanted: Wanted, queries: np.ndarray, workers: int
) -> tuple[np.ndarray, np.ndarray]:
    distances, ids = blank_results(scope, len(queries), wanted.k)
    scope.expect(len(queries), ids.size)
    for start in range(0, len(queries) if scope.points else 0, WAVE):
        wave = slice(start, start + WAVE)
        order = spatial_order(queries[wave], workers) if scope.gains_from_order(len(queries[wave])) else NO_ORDER
        batch = Batch(queries[wave], order, NO_ROWS, Fixed(-1), distances[wave], ids[wave])
        _run(scope, metric, wanted, batch, len(batch.queries), workers)
    return distances, ids


def search_own(
    scope: Scope,
    metric: Metric,
    wanted: Wanted,
    segment: Segment,
    slab: slice,
    rows: np.ndarray,
    results: tuple[np.ndarray, np.ndarray],
    workers: int,
) -> None:
    """Find the neighbours of a slab of stored points, leaf by leaf. Slot `i` fills row `rows[i]`, unless -1."""
    if not scope.points:
        return
    scope.gated.fetch_all()
    own = scope.segments.index(segment)
    scope = scope.only([own, *(other for other in range(len(scope.trees)) if other != own)])
    points, order = segment.points_at(np.arange(slab.start, slab.stop), workers), _whole_leaves(rows >= 0)
    batch = Batch(points, order, rows, slab.start // LEAF_SIZE, *results)
    scope.expect(scope.points, 0)
    _run(scope, metric, wanted, batch, len(order), workers)


def search_slots(
    scope: Scope, metric: Metric, wanted: Wanted, segment: Segment, slab: slice, slots: np.ndarray, workers: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the neighbours of some stored points of one slab, in the order of their `slots`."""
    rows, results = np.full(slab.stop - slab.start, -1), blank_results(scope, len(slots), wanted.k)
    rows[slots - slab.start] = np.arange(len(slots))
    search_own(scope, metric, wanted, segment, slab, rows, results, workers)
    return results


def _whole_leaves(is_live: np.ndarray) -> np.ndarray:
    """Return the live slots, with some repeated in place of the others, so that each squad is exactly a leaf."""
    order, others = np.arange(len(is_live), dtype=np.uint32), np.flatnonzero(~is_live)
    by_leaf = is_live.reshape(-1, LEAF_SIZE)
    order[others] = others - others % LEAF_SIZE + by_leaf.argmax(axis=1)[others // LEAF_SIZE]
    return order if is_live[order[others]].all() else order[is_live[order]]


def own_slabs(segment: Segment, k: int) -> Iterator[slice]:
    """Cut a segment into slabs whose neighbours take a bounded amount of memory."""
    return segment.slabs(OWN_SLAB_BYTES / (1 + k / 2))
