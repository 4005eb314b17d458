"""Decides whether a batch is searched in packets, and prepares that."""

import math

import numpy as np

from kdstore.common.aligned import aligned_empty
from kdstore.kernels import calls
from kdstore.kernels.arguments import (
    EUCLIDEAN,
    KEPT_STRIDE,
    LEAF_SIZE,
    MAX_PACKET_K,
    MOST_LANES,
    PLACES,
    SPHERE,
    ZOOMED_EXTENT,
    Batch,
    Metric,
    PacketRoom,
    Packing,
    Wanted,
)
from kdstore.tree.build.buckets import bucket_room
from kdstore.tree.search.scope import Scope

FEWEST_QUERIES = 1024  # with fewer, packets are rarely tight, and another kernel isn't worth compiling
BLOCK = 1024  # queries that are sorted into packets together. More would leave the cache, and gain little
# The nodes and leaves that a packet can visit in the time that the general search takes for its queries.
BUDGET, BUDGET_PER_NEIGHBOUR = 28, 3


def packing_for(scope: Scope, metric: Metric, wanted: Wanted, batch: Batch, count: int) -> Packing | None:
    """Return None if packets can't measure this way, or wouldn't repay their setting up."""
    is_plain = metric.norm in (EUCLIDEAN, SPHERE) and not metric.periodic and metric.dim in (2, 3)
    if not is_plain or not 1 < wanted.k <= MAX_PACKET_K or count < FEWEST_QUERIES:
        return None
    extent = scope.extent * (metric.scale.max() if metric.scaled else 1)
    zoom = 2.0 ** round(math.log2(ZOOMED_EXTENT / max(extent, 1e-100)))
    return Packing(
        LEAF_SIZE if batch.own_leaf >= 0 else BLOCK,
        zoom,
        BUDGET + BUDGET_PER_NEIGHBOUR * wanted.k,
        np.empty(count, np.uint32),
    )


def bind_packets(metric: Metric, wanted: Wanted, batch: Batch, packing: Packing, forest: calls.Forest) -> calls.Call:
    log = aligned_empty((PLACES + MOST_LANES) * MOST_LANES, np.int32)
    kept_points, kept_ids = aligned_empty(metric.dim * KEPT_STRIDE, np.float64), aligned_empty(PLACES, np.int64)
    room = PacketRoom(bucket_room(metric.dim, packing.block), log, kept_points, kept_ids, np.zeros(2, np.int64))
    # One kernel serves every k, and stored points as well as others.
    wanted, batch = wanted._replace(lanes=0, patience=0), batch._replace(own_leaf=int(batch.own_leaf))
    return calls.search_packets(metric, wanted, forest, batch, packing, room)
