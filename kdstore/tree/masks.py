"""Sets of slots: as *leaf masks*, with a bit for each slot of each leaf, or as the ascending list that a group has."""

import numpy as np

from kdstore.kernels.arguments import LEAF_BITS, LEAF_SIZE
from kdstore.store.groups import Group


def unpack_masks(masks: np.ndarray) -> np.ndarray:
    """Return leaf masks as a bool for each slot."""
    return np.unpackbits(masks.view(np.uint8), bitorder="little").view(bool)


def pack_masks(flags: np.ndarray) -> np.ndarray:
    return np.packbits(flags, bitorder="little").view("<u4")


def is_open(masks: np.ndarray, slots: np.ndarray) -> np.ndarray:
    return masks[slots >> LEAF_BITS] >> (slots & LEAF_SIZE - 1) & 1 == 1


def count_open(masks: np.ndarray) -> int:
    return int(np.bitwise_count(masks).sum(dtype=np.int64))


def open_before(masks: np.ndarray) -> np.ndarray:
    """Return how many slots are open before each leaf, and then in all. With no masks, it is empty too."""
    if not len(masks):
        return masks
    counts = np.zeros(len(masks) + 1, np.uint32)
    np.bitwise_count(masks).cumsum(dtype=np.uint32, out=counts[1:])
    return counts


def leaves_of(slab: slice) -> slice:
    """Return the leaves that a range of slots covers whole."""
    return slice(slab.start // LEAF_SIZE, slab.stop // LEAF_SIZE)


def listed_slots(group: Group) -> np.ndarray:
    """Return the slots of a run of deletes or of a patch. A search among them may look anywhere, so all are read."""
    if not group.gate.is_trusted("slots"):
        group.expect(bulk=True)
    return group.gate.read("slots")


def union(runs: list[np.ndarray]) -> np.ndarray:
    """Return the distinct values of some arrays, ascending. `np.unique` hashes them first, which is slower."""
    values = np.concatenate(runs)
    values.sort()
    return values[np.append(True, values[1:] != values[:-1])[: len(values)]]
