"""Sorts and selects (key, id) pairs, by key and then by id. No two pairs are equal.

The arrays need SMALL elements of slack past the last pair, because whole vectors are read and written.
"""

import numpy as np

from kdstore.kernels.arguments import Array, Pile
from kdstore.kernels.toolchain.compiler import kernel
from kdstore.kernels.toolchain.memory import count_bits, local, present
from kdstore.kernels.toolchain.shuffles import store_packed
from kdstore.kernels.toolchain.simd import Lanes, bits, keep, load, store

SMALL = 32  # ranges up to this long are sorted by counting ranks


@kernel
def precedes(keys: Lanes, ids: Lanes, other_keys: Lanes, other_ids: Lanes) -> Lanes:
    """The tie rule. Either side may be vectors or scalars."""
    return (keys < other_keys) | ((keys == other_keys) & (ids < other_ids))


@kernel
def sort_small(pile: Pile, start: int, stop: int) -> None:
    own_keys, own_ids = local(np.float64, SMALL), local(np.int64, SMALL)
    keys, ids = load(pile.keys, start, SMALL), load(pile.ids, start, SMALL)
    store(own_keys, 0, keys)
    store(own_ids, 0, ids)
    valid = (1 << (stop - start)) - 1
    keys = keep(keys, valid, np.nan)
    taken = 0
    for lane in range(stop - start):
        rank = count_bits(bits(keys < own_keys[lane]))
        taken |= 1 << rank
        pile.keys[start + rank], pile.ids[start + rank] = own_keys[lane], own_ids[lane]
    if taken != valid:  # some keys are equal, so rank again with the ids
        for lane in range(stop - start):
            rank = count_bits(bits(precedes(keys, ids, own_keys[lane], own_ids[lane])))
            pile.keys[start + rank], pile.ids[start + rank] = own_keys[lane], own_ids[lane]


@kernel
def choose_pivot(pile: Pile, start: int, stop: int, rank: int) -> tuple[float, int]:
    """Return the pair of an even sample that is likeliest to have this `rank`, but never the first."""
    keys, ids = local(np.float64, 8), local(np.int64, 8)
    for lane in range(8):
        position = start + ((2 * lane + 1) * (stop - start) >> 4)
        keys[lane], ids[lane] = pile.keys[position], pile.ids[position]
    wanted, chosen = min(max((rank - start) * 9 // (stop - start), 1), 7), 0
    for lane in range(8):
        before = count_bits(bits(precedes(load(keys, 0, 8), load(ids, 0, 8), keys[lane], ids[lane])))
        chosen = lane if before == wanted else chosen
    return keys[chosen], ids[chosen]


@kernel
def partition(pile: Pile, start: int, stop: int, pivot_key: float, pivot_id: int) -> int:
    """Move the pairs that precede the pivot to the front of the range, and return where they end."""
    after_keys, after_ids = load(pile.keys, stop, 8), load(pile.ids, stop, 8)
    middle, spared = start, 0
    for position in range(start, stop, 8):
        keys, ids = load(pile.keys, position, 8), load(pile.ids, position, 8)
        valid = (1 << min(stop - position, 8)) - 1
        left = bits(precedes(keys, ids, pivot_key, pivot_id)) & valid
        store_packed(pile.keys, middle, keys, left)
        store_packed(pile.ids, middle, ids, left)
        store_packed(pile.spare_keys, spared, keys, valid ^ left)
        store_packed(pile.spare_ids, spared, ids, valid ^ left)
        middle += count_bits(left)
        spared += count_bits(valid ^ left)
    for position in range(0, spared, 8):
        store(pile.keys, middle + position, load(pile.spare_keys, position, 8))
        store(pile.ids, middle + position, load(pile.spare_ids, position, 8))
    store(pile.keys, stop, after_keys)
    store(pile.ids, stop, after_ids)
    return middle


@kernel
def cut(pile: Pile, count: int, k: int) -> tuple[int, float, int]:
    """Bring the first `k` of `count` pairs to the front, with perhaps a few more.

    Returns how many to keep, and a pair that none of the first `k` comes after.
    """
    start, stop = 0, count
    while stop - start > SMALL:
        key, pivot_id = choose_pivot(pile, start, stop, k)
        middle = partition(pile, start, stop, key, pivot_id)
        if k <= middle <= k + (k >> 3) or middle == start:  # the second only if damage made pairs equal
            return max(middle, k), key, pivot_id
        start, stop = (middle, stop) if middle < k else (start, middle)
    sort_small(pile, start, stop)
    return k, pile.keys[k - 1], pile.ids[k - 1]


@kernel
def sort_front(pile: Pile, count: int, k: int) -> None:
    """Put the first `k` of `count` pairs in order."""
    pending = local(np.int64, 128)
    pending[0], pending[1], top = 0, count, 2
    while top:
        top -= 2
        start, stop = pending[top], pending[top + 1]
        while stop - start > SMALL and start < k:
            key, pivot_id = choose_pivot(pile, start, stop, (start + stop) >> 1)
            middle = partition(pile, start, stop, key, pivot_id)
            if middle == start:
                break
            # Going on with the shorter side keeps the stack logarithmic.
            if middle - start < stop - middle:
                pending[top], pending[top + 1], stop = middle, stop, middle
            else:
                pending[top], pending[top + 1], start = start, middle, middle
            top += 2
        if stop - start <= SMALL and start < k:
            sort_small(pile, start, stop)


@kernel
def sort_matches(start: int, stop: int, offsets: Array, distances: Array, ids: Array, pile: Pile) -> int:
    """Sort each query's hits. `pile` is long enough for any."""
    for query in range(start, stop):
        first, count = offsets[query], offsets[query + 1] - offsets[query]
        for hit in range(count):
            pile.keys[hit] = distances[first + hit] if present(distances) else 0.0
            pile.ids[hit] = ids[first + hit]
        sort_front(pile, count, count)
        for hit in range(count):
            ids[first + hit] = pile.ids[hit]
            if present(distances):
                distances[first + hit] = pile.keys[hit]
    return 0
