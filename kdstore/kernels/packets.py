"""The k-nearest-neighbour search for dense batches, in two or three dimensions, flat or on the sphere.

Where queries are about as dense as the points, neighbouring ones want the same leaves. So they are sorted into packets,
`rough` finds each one's candidates, and those are measured again exactly here. The answers are those of the general
search, bit for bit. Whatever a packet can't settle cheaply is left to that.
"""

from typing import NamedTuple

import numpy as np

from kdstore.kernels.access import entry_or_own, lane_of, leaf_of
from kdstore.kernels.arguments import (
    DAMAGED,
    KEPT_STRIDE,
    LEAF_SIZE,
    MAX_PACKET_K,
    MISSING,
    SPHERE,
    Array,
    Batch,
    Metric,
    PacketRoom,
    Packing,
    Wanted,
)
from kdstore.kernels.construct import Bucket, arrange, gather
from kdstore.kernels.metric import FAR_SIDE, Span, distance_of, key_limit, keys_of, measure, reach_of, scaled
from kdstore.kernels.rough import (
    AXES,
    BLOCK_ROOM,
    FAR,
    FLOOR,
    NO_CANDIDATE,
    OFF_CENTRE,
    OVERRUN,
    PLACE,
    RECENT,
    WIDTH,
    Packet,
    Tally,
    absorb_rest,
    roughened,
    walk,
    widened,
)
from kdstore.kernels.sorting import precedes
from kdstore.kernels.toolchain.compiler import kernel
from kdstore.kernels.toolchain.memory import CACHE_LINE, address, at, local, prefetch
from kdstore.kernels.toolchain.networks import ROWS
from kdstore.kernels.toolchain.simd import (
    Lanes,
    absolute,
    bits,
    largest,
    load,
    load_narrow,
    maximum,
    minimum,
    multiply_add,
    pick,
    reinterpret,
    repeat,
    smallest,
    store,
    where,
)

QUERY_ROOM, LIST_ROOM = AXES * WIDTH, (MAX_PACKET_K + 1) * WIDTH
LONGEST_REST = 16  # blocks that are passed over after one that cost too much
GRACE = 3  # packets' worth of budget that a block starts with
ALL_LANES = 2**WIDTH - 1


class Standings(NamedTuple):
    """Each lane's exact neighbours, in order, as rows."""

    queries: Array  # (dim, WIDTH)
    keys: Array  # (k + 1, WIDTH)
    ids: Array
    limit: float  # the largest key that counts


@kernel
def kept_offset(metric: Metric, span: Span, axis: int) -> Lanes:
    """For `measure`: from each lane's query in `span.low`, to the kept point whose place is in `span.high`."""
    points = pick(at(span.target, axis * KEPT_STRIDE), load_narrow(span.high, 0, WIDTH))
    return scaled(metric, axis, absolute(points - load(span.low, axis * WIDTH, WIDTH)))


@kernel
def offer(metric: Metric, packet: Packet, answers: Standings, candidates: Lanes, counts: Lanes, rank: int) -> None:
    """Measure the candidates that count, and insert them among the first `rank` answers."""
    places = local(np.int32, WIDTH)
    store(places, 0, candidates & PLACE)
    keys = keys_of(metric, measure(metric, Span(answers.queries, places, packet.kept_points), kept_offset))
    counts = counts & (keys <= answers.limit)
    keys, ids = where(counts, keys, np.inf), where(counts, pick(packet.kept_ids, candidates & PLACE), MISSING)
    while rank:
        lower_keys, lower_ids = (
            load(answers.keys, (rank - 1) * WIDTH, WIDTH),
            load(answers.ids, (rank - 1) * WIDTH, WIDTH),
        )
        rises = precedes(keys, ids, lower_keys, lower_ids)
        if not bits(rises):
            break
        store(answers.keys, rank * WIDTH, where(rises, lower_keys, keys))
        store(answers.ids, rank * WIDTH, where(rises, lower_ids, ids))
        keys, ids, rank = where(rises, keys, lower_keys), where(rises, ids, lower_ids), rank - 1
    store(answers.keys, rank * WIDTH, keys)
    store(answers.ids, rank * WIDTH, ids)


@kernel
def gather_ties(packet: Packet, edges: Lanes, row: int, logged: int, ties: Array) -> int:
    """Fill ROWS rows of `ties` with candidates that are in reach, but not among the best. Returns the next row to read.

    A row of the log has few lanes that tie, and measuring it costs the same however many do.
    """
    last = load_narrow(packet.best, (packet.size - 1) * WIDTH, WIDTH)
    for rank in range(ROWS):
        store(ties, rank * WIDTH, repeat(np.int32(NO_CANDIDATE), WIDTH))
    while row < logged and not bits(load_narrow(ties, (ROWS - 1) * WIDTH, WIDTH) <= edges):
        candidates = load_narrow(packet.log, row * WIDTH, WIDTH)
        candidates, row = where(candidates > last, candidates, NO_CANDIDATE), row + 1
        for rank in range(ROWS):
            held = load_narrow(ties, rank * WIDTH, WIDTH)
            store(ties, rank * WIDTH, minimum(held, candidates))
            candidates = maximum(held, candidates)
    return row


@kernel
def settle(metric: Metric, packet: Packet, answers: Standings, logged: int) -> None:
    """Offer every candidate within its lane's reach. The best rows hold them all, unless many tie at the edge."""
    edges, ties = reinterpret(load_narrow(packet.reaches, 0, WIDTH), np.int32) | PLACE, local(np.int32, BLOCK_ROOM)
    has_more = bits(load_narrow(packet.best, packet.size * WIDTH, WIDTH) <= edges) != 0
    rows, size, offered, read = packet.best, packet.size, 0, 0 if has_more else logged
    while True:
        for row in range(size):
            candidates = load_narrow(rows, row * WIDTH, WIDTH)
            if offered >= packet.k and not bits(candidates <= edges):
                break
            offer(metric, packet, answers, candidates, candidates <= edges, min(offered, packet.k))
            offered += 1
        if read == logged:
            return
        rows, size, read = ties, ROWS, gather_ties(packet, edges, read, logged, ties)


@kernel
def begin(metric: Metric, packet: Packet, answers: Standings, zoom: float) -> None:
    """Centre a packet on its queries, and empty it."""
    offsets = repeat(np.float32(0), WIDTH)
    for axis in range(metric.dim):
        values = load(answers.queries, axis * WIDTH, WIDTH)
        packet.middle[axis] = (smallest(values) + largest(values)) / 2
        own = roughened(packet, axis, values)
        store(packet.lanes, axis * WIDTH, own)
        offsets = multiply_add(own, own, offsets)
    store(packet.margins, 0, offsets * OFF_CENTRE + FLOOR)
    limit = repeat(np.float32(min(reach_of(metric, answers.limit) * zoom * zoom, FAR)), WIDTH)
    store(packet.reaches, 0, minimum(widened(packet, limit), FAR))
    for row in range(packet.size + 1):
        store(packet.best, row * WIDTH, repeat(np.int32(NO_CANDIDATE), WIDTH))


@kernel
def write_lane(metric: Metric, k: int, answers: Standings, lane: int, distances: Array, ids: Array) -> None:
    for rank in range(k):
        key = answers.keys[rank * WIDTH + lane]
        distances[rank] = distance_of(metric, key) if metric.norm != SPHERE or key < np.inf else key
        ids[rank] = answers.ids[rank * WIDTH + lane]


@kernel
def search_packets(
    start: int,
    stop: int,
    metric: Metric,
    wanted: Wanted,
    forest: Array,
    trees: int,
    batch: Batch,
    packing: Packing,
    room: PacketRoom,
) -> int:
    """Answer queries from `start` to `stop` in the batch's order. Returns how many are left, or DAMAGED."""
    k, dim, left = wanted.k, metric.dim, start
    packet = Packet(
        dim,
        k,
        (k + ROWS - 1) & -ROWS,
        local(np.float64, AXES),
        local(np.float64, AXES),
        local(np.float32, QUERY_ROOM),
        local(np.float32, WIDTH),
        local(np.float32, WIDTH),
        local(np.int32, LIST_ROOM),
        room.log,
        room.kept_points,
        room.kept_ids,
        local(np.int32, WIDTH),
        local(np.int64, RECENT),
    )
    store(packet.recent_twigs, 0, repeat(-1, RECENT))
    limit = key_limit(metric, wanted.max_distance)
    answers = Standings(local(np.float64, QUERY_ROOM), local(np.float64, LIST_ROOM), local(np.int64, LIST_ROOM), limit)
    rows = local(np.int64, WIDTH)
    for axis in range(dim):
        packet.zooms[axis] = scaled(metric, axis, packing.zoom)
    # Near the antipode, distances on the sphere are no longer the chords that packets measure.
    trusted = min(FAR_SIDE * 0.99 * packing.zoom * packing.zoom, FAR) if metric.norm == SPHERE else FAR

    for turn in range((stop - start + packing.block - 1) // packing.block):
        first = start + turn * packing.block
        count = min(packing.block, stop - first)
        if room.rest[0]:
            room.rest[0] -= 1
            for position in range(count):
                packing.left[left + position] = entry_or_own(batch.order, first + position)
            left += count
            continue
        bucket = Bucket(dim, (count + LEAF_SIZE - 1) & -LEAF_SIZE, room.bucket.coordinates, room.bucket.rows)
        gather(batch.queries, batch.order, first, count, 1, bucket)
        arrange(bucket, WIDTH, room.bucket.blocks, room.bucket.spare, room.bucket.order)
        own_leaf = batch.own_leaf + leaf_of(bucket.rows[0]) if batch.own_leaf >= 0 else -1
        credit = GRACE * packing.budget
        for position in range(0, bucket.size, WIDTH):
            for lane in range(WIDTH):
                member = room.bucket.order[position + lane]
                rows[lane] = row = bucket.rows[member]
                packet.own_slots[lane] = lane_of(row)
                for axis in range(dim):
                    answers.queries[axis * WIDTH + lane] = bucket.coordinates[axis * bucket.size + member]
                offset = entry_or_own(batch.rows, max(row, 0)) * k
                for line in range(0, 8 * k + CACHE_LINE - 8, CACHE_LINE):
                    prefetch(address(at(batch.distances, offset)) + line)
                    prefetch(address(at(batch.ids, offset)) + line)

            begin(metric, packet, answers, packing.zoom)
            tally, most_steps = Tally(0, 0, 0, 0), min(credit, GRACE * packing.budget)
            for number in range(trees):
                if tally.steps >= 0:
                    tally = walk(packet, forest[number], own_leaf if number == 0 else -1, most_steps, tally)
            if tally.steps == DAMAGED:
                return DAMAGED
            if credit > 0:
                credit += packing.budget - (most_steps if tally.steps == OVERRUN else tally.steps)
                credit = credit if credit > packing.budget else 0
            settled = 0
            if tally.steps >= 0:
                absorb_rest(packet, tally)
                settle(metric, packet, answers, tally.logged)
                settled = bits(load_narrow(packet.reaches, 0, WIDTH) < trusted)

            for lane in range(WIDTH):
                if rows[lane] < 0:  # padding
                    continue
                if settled >> lane & 1:
                    offset = entry_or_own(batch.rows, rows[lane]) * k
                    write_lane(metric, k, answers, lane, at(batch.distances, offset), at(batch.ids, offset))
                else:
                    packing.left[left] = rows[lane]
                    left += 1
        room.rest[1] = 0 if credit else min(2 * room.rest[1] + 1, LONGEST_REST)
        room.rest[0] = room.rest[1] >> 1
    return left - start
