"""Builds the subtree of one bucket: a few tens of thousands of points, few enough to stay in the cache.

Splits are chosen on 30-bit integer copies of the coordinates, sixteen to a vector. That is safe because
boxes are taken from the real coordinates afterwards, so no split has to be exact to be correct.

A *block* holds one range's integer columns, one per axis, and then a column of its local row numbers.
Splitting a block writes two more after it. Ranges are padded to whole leaves with copies of real points,
so no loop has a ragged end; the copies become unused slots.
"""

from typing import NamedTuple

import numpy as np

from kdstore.kernels.access import entry_or_own, link, node_boxes, row_id
from kdstore.kernels.arguments import (
    COUNT,
    FANOUT,
    FANOUT_BITS,
    FIRST_CHILD,
    LEAF_SIZE,
    LEAF_START,
    LEAF_STOP,
    LINK_FIELDS,
    MAX_DIM,
    NO_ID,
    TWIG,
    Array,
    BucketPlace,
    BucketRoom,
    BucketRows,
    Leaves,
    Nodes,
)
from kdstore.kernels.toolchain.compiler import kernel
from kdstore.kernels.toolchain.memory import at, count_bits, local, prefetch, to_int
from kdstore.kernels.toolchain.shuffles import store_packed
from kdstore.kernels.toolchain.simd import bits, largest, load, maximum, minimum, repeat, smallest, store, where

LANES = 16
RESOLUTION = 2**30
MANY_TIES = 16
WORTH_NARROWING = 256
COARSE = 2**16  # a range that spans fewer integers than this is scaled afresh


class Bucket(NamedTuple):
    """A bucket's points, copied out of their chunk."""

    dim: int
    size: int  # slots, padding included
    coordinates: Array  # (dim, size)
    rows: Array  # each one's row in the chunk, or -1 for padding


@kernel
def gather(points: Array, rows: Array, first: int, count: int, copies: int, bucket: Bucket) -> None:
    shift = count_bits(copies - 1)
    for position in range(bucket.size):
        prefetch(at(points, entry_or_own(rows, first + min(position + 24, count - 1)) * bucket.dim))
        row = entry_or_own(rows, first + min(position >> shift, count - 1))
        for axis in range(bucket.dim):
            bucket.coordinates[axis * bucket.size + position] = points[row * bucket.dim + axis]
        is_real = position & (copies - 1) == 0 and position >> shift < count
        bucket.rows[position] = row if is_real else -1


@kernel
def extremes(column: Array, size: int) -> tuple[float, float]:
    low = high = load(column, 0, LANES)
    for position in range(LANES, size, LANES):
        low, high = minimum(low, load(column, position, LANES)), maximum(high, load(column, position, LANES))
    return smallest(low), largest(high)


@kernel
def quantise(bucket: Bucket, block: Array, size: int, spare: Array) -> bool:
    """Fill a block's integer columns, on one scale for all axes. Returns False if the points are all equal."""
    stride, lows = size + LANES, local(np.float64, MAX_DIM)
    members, widest = at(block, bucket.dim * stride), 0.0
    values = bucket.coordinates if size == bucket.size else spare
    for axis in range(bucket.dim):
        column = at(values, axis * size)
        if size < bucket.size:
            for position in range(size):
                column[position] = bucket.coordinates[axis * bucket.size + members[position]]
        lows[axis], high = extremes(column, size)
        widest = max(widest, high - lows[axis])
    scale = RESOLUTION / max(widest, 1e-290)
    for axis in range(bucket.dim):
        for position in range(size):
            block[axis * stride + position] = np.int32((values[axis * size + position] - lows[axis]) * scale)
    return widest * scale >= COARSE


@kernel
def widest_axis(dim: int, block: Array, size: int) -> tuple[int, int, int]:
    """Return the axis along which a block is widest, and its least and greatest value there."""
    chosen, least, greatest = 0, 0, -1
    for axis in range(dim):
        low, high = extremes(at(block, axis * (size + LANES)), size)
        first, last = to_int(low), to_int(high)
        chosen, least, greatest = (axis, first, last) if last - first > greatest - least else (chosen, least, greatest)
    return chosen, least, greatest


@kernel
def find_split(column: Array, size: int, rank: int, low: int, high: int, spare: Array) -> tuple[int, int, int]:
    """Return a value, how many of its copies must join the smaller values to make `rank`, and how many there are.

    Guesses and counts. Every third guess bisects, which bounds the worst case.
    Once few values are still in question, they are copied to `spare`, and only those are counted.
    """
    below, through, turn = 0, size, 0  # values less than `low`, and values up to `high`
    passed = 0  # lesser values that weren't copied
    while low < high:
        if size > WORTH_NARROWING and 3 * (through - below) < size:
            kept = 0
            for position in range(0, size, LANES):
                values = load(column, position, LANES)
                mask = bits((values >= low) & (values <= high))
                store_packed(spare, kept, values, mask)
                kept += count_bits(mask)
            store(spare, kept, repeat(np.int32(RESOLUTION), LANES))
            column, size, passed = spare, kept, below
        share = 0.5 if turn % 3 == 2 else (rank - below) / (through - below)
        guess = low + 1 + to_int((high - low - 1) * share)
        count, turn = passed, turn + 1
        under = load(column, 0, LANES) & 0
        over = under + RESOLUTION
        for position in range(0, size, LANES):
            values = load(column, position, LANES)
            is_less = values < guess
            count += count_bits(bits(is_less))
            under, over = where(is_less, maximum(under, values), under), where(is_less, over, minimum(over, values))
        if count == rank:
            return guess, 0, 0
        below, low = (count, to_int(smallest(over))) if count < rank else (below, low)
        through, high = (through, high) if count < rank else (count, to_int(largest(under)))
    return low, rank - below, through - below


@kernel
def order_ties(dim: int, block: Array, size: int, axis: int, value: int, keys: Array) -> None:
    """Write keys that order as the axis does around `value`, and by the next two axes among its copies.

    Otherwise a split through a plane of a grid would deal its points to both sides at random, and the copies
    of each point would end up scattered over many leaves.
    """
    stride = size + LANES
    own, second, third = (
        at(block, axis * stride),
        at(block, (axis + 1) % dim * stride),
        at(block, (axis + 2) % dim * stride),
    )
    for position in range(0, size, LANES):
        values = load(own, position, LANES)
        blend = (load(second, position, LANES) >> 1) + (load(third, position, LANES) >> 11) + 1
        store(keys, position, where(values < value, 0, where(values == value, blend, RESOLUTION)))


@kernel
def split(
    dim: int, block: Array, size: int, keys: Array, value: int, ties: int, rank: int, left: Array, right: Array
) -> None:
    """Deal a block into two. The order is kept, so among equal points the lower ids go left."""
    lefts = 0
    for position in range(0, size, LANES):
        values = load(keys, position, LANES)
        mask = bits(values < value)
        if ties:
            equal = surplus = bits(values == value)
            if count_bits(equal) > ties:
                for _ in range(ties):
                    surplus &= surplus - 1
                equal ^= surplus
            mask, ties = mask | equal, ties - count_bits(equal)
        for column in range(dim + 1):
            values = load(block, column * (size + LANES) + position, LANES)
            store_packed(left, column * (rank + LANES) + lefts, values, mask)
            store_packed(right, column * (size - rank + LANES) + position - lefts, values, ~mask)
        lefts += count_bits(mask)


@kernel
def left_share(size: int) -> int:
    """Return the slots that go left: half of the node's children, of which all but the last are full."""
    child = LEAF_SIZE
    while child * FANOUT < size:
        child *= FANOUT
    return ((size + child - 1) // child >> 1) * child


@kernel
def arrange(bucket: Bucket, finest: int, blocks: Array, spare: Array, order: Array) -> None:
    """Split the bucket down to ranges of `finest`, 8 at least, and write the local row for each slot to `order`."""
    dim = bucket.dim
    for position in range(bucket.size):
        blocks[dim * (bucket.size + LANES) + position] = position
    quantise(bucket, blocks, bucket.size, spare)
    pending = local(np.int64, 256)
    pending[0], pending[1], top, placed = 0, bucket.size, 2, 0
    while top:
        top -= 2
        offset, size = pending[top], pending[top + 1]
        block, divisible = at(blocks, offset), size > finest
        axis, low, high = widest_axis(dim, block, size) if divisible else (0, 0, RESOLUTION)
        if high - low < COARSE:
            divisible = quantise(bucket, block, size, spare)
            axis, low, high = widest_axis(dim, block, size)
        if not divisible:
            for position in range(size):
                order[placed + position] = block[dim * (size + LANES) + position]
            placed += size
            continue
        rank = left_share(size) if size > LEAF_SIZE else size >> 1
        keys = at(block, axis * (size + LANES))
        right = offset + (dim + 1) * (size + LANES)
        value, ties, copies = find_split(keys, size, rank, low, high, at(blocks, right))
        if ties and copies > MANY_TIES:
            keys = at(order, placed)  # which is free until this range is done
            order_ties(dim, block, size, axis, value, keys)
            value, ties, _ = find_split(keys, size, rank, 0, RESOLUTION, at(blocks, right))
        left = right + (dim + 1) * (size - rank + LANES)
        split(dim, block, size, keys, value, ties, rank, at(blocks, left), at(blocks, right))
        pending[top], pending[top + 1], pending[top + 2], pending[top + 3] = right, size - rank, left, rank
        top += 4


@kernel
def start_node(dim: int, nodes: Nodes, node: int, first_child: int, first_leaf: int) -> None:
    boxes, links = node_boxes(nodes.boxes, dim, node), at(nodes.links, node * LINK_FIELDS)
    for lane in range(FANOUT):
        nodes.lowest[node * FANOUT + lane] = NO_ID
        for axis in range(dim):
            boxes[2 * axis * FANOUT + lane], boxes[(2 * axis + 1) * FANOUT + lane] = np.inf, -np.inf
    links[FIRST_CHILD], links[LEAF_START], links[COUNT] = first_child, first_leaf, 0


@kernel
def add_child(nodes: Nodes, node: int, lane: int, lowest: int, leaf_stop: int, count: int) -> None:
    nodes.lowest[node * FANOUT + lane] = min(lowest, NO_ID)
    nodes.links[node * LINK_FIELDS + LEAF_STOP] = leaf_stop
    nodes.links[node * LINK_FIELDS + COUNT] += count


@kernel
def parents_of(count: int) -> int:
    return (count + FANOUT - 1) >> FANOUT_BITS


@kernel
def grow_levels(start: int, stop: int, dim: int, nodes: Nodes) -> int:
    """Give the nodes from `start` to `stop` parents, level by level, up to one root. Returns the total."""
    while stop - start > 1:
        for child in range(start, stop):
            parent, lane = stop + ((child - start) >> FANOUT_BITS), (child - start) & (FANOUT - 1)
            if lane == 0:
                start_node(dim, nodes, parent, nodes.base + child, link(nodes.links, child, LEAF_START))
            inner, outer = node_boxes(nodes.boxes, dim, child), node_boxes(nodes.boxes, dim, parent)
            for low in range(0, 2 * dim * FANOUT, 2 * FANOUT):
                outer[low + lane] = smallest(load(inner, low, FANOUT))
                outer[low + FANOUT + lane] = largest(load(inner, low + FANOUT, FANOUT))
            lowest, count = smallest(load(nodes.lowest, child * FANOUT, FANOUT)), link(nodes.links, child, COUNT)
            add_child(nodes, parent, lane, lowest, link(nodes.links, child, LEAF_STOP), count)
        start, stop = stop, stop + parents_of(stop - start)
    return stop


@kernel
def build_bucket(
    start: int,
    stop: int,
    dim: int,
    rows: BucketRows,
    place: BucketPlace,
    room: BucketRoom,
    leaves: Leaves,
    nodes: Nodes,
) -> int:
    """Build a subtree over the rows `rows.order[start:stop]`, and return its number of nodes."""
    first_leaf, leaf_count, copies = place.first_leaf, place.leaves, place.copies
    coordinates, order = room.coordinates, room.order
    bucket = Bucket(dim, leaf_count * LEAF_SIZE, coordinates, room.rows)
    gather(rows.points, rows.order, start, stop - start, copies, bucket)
    arrange(bucket, LEAF_SIZE, room.blocks, room.spare, order)

    for position in range(0 if copies > 1 else stop - start, bucket.size):
        for axis in range(dim if bucket.rows[position] < 0 else 0):
            coordinates[axis * bucket.size + position] = np.nan
    for axis in range(dim):  # an axis at a time, which stays in the cache
        for leaf in range(leaf_count):
            column, target = at(coordinates, axis * bucket.size), at(leaves.points, (leaf * dim + axis) * LEAF_SIZE)
            for position in range(LEAF_SIZE):
                target[position] = column[order[leaf * LEAF_SIZE + position]]
    for slot in range(bucket.size):
        leaves.rows[slot] = bucket.rows[order[slot]]

    for leaf in range(leaf_count):
        twig, lane = leaf >> FANOUT_BITS, leaf & (FANOUT - 1)
        if lane == 0:
            start_node(dim, nodes, twig, TWIG, first_leaf + leaf)
        lowest, count = NO_ID, 0
        for slot in range(leaf * LEAF_SIZE, (leaf + 1) * LEAF_SIZE):
            prefetch(at(rows.slots, leaves.rows[min(slot + LEAF_SIZE, bucket.size - 1)]))
            row, leaves.ids[slot] = leaves.rows[slot], 0
            if row >= 0:
                leaves.ids[slot] = offset = row_id(rows.ids, row) - place.id_base
                rows.slots[row] = first_leaf * LEAF_SIZE + slot
                lowest, count = min(lowest, offset), count + 1
        add_child(nodes, twig, lane, lowest, first_leaf + leaf + 1, count)
        boxes = at(node_boxes(nodes.boxes, dim, twig), lane)
        for axis in range(dim):
            values = load(leaves.points, (leaf * dim + axis) * LEAF_SIZE, LEAF_SIZE)
            boxes[2 * axis * FANOUT] = smallest(minimum(values, np.inf))
            boxes[(2 * axis + 1) * FANOUT] = largest(maximum(values, -np.inf))
    return grow_levels(0, parents_of(leaf_count), dim, nodes)
