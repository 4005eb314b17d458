"""Turns flat results into the lists, sets, dicts and matrices that SciPy returns. This is most of a call's time."""

import contextlib
import gc
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from kdstore.errors import import_extra
from kdstore.results import Pairs
from kdstore.system.limits import require_room

MATRIX_TYPES = ("dok_matrix", "coo_matrix", "dict", "ndarray", "dok_array", "coo_array")
ENTRY = np.dtype([("i", np.intp), ("j", np.intp), ("v", np.float64)], align=True)
FEW_LISTS = 256  # up to this, grouping them by length costs more than it saves
LIST_BYTES, LISTED_ID_BYTES, HASHED_PAIR_BYTES = 80, 48, 200  # roughly, with the objects that they hold


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Keep the collector from searching new lists for cycles over and over.

    Tuples of ints are quicker made with it running: it sees each once, still in the cache, and then forgets it.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def sorted_by_row(rows: np.ndarray, ids: np.ndarray, id_count: int) -> np.ndarray:
    """Return `ids` in the order of their `rows`, and ascending within each. One sort of packed keys does both."""
    bits = id_count.bit_length()
    keys = rows << bits
    keys |= ids
    keys.sort()
    keys &= (1 << bits) - 1
    return keys


def id_lists(counts: np.ndarray, ids: np.ndarray, sort: bool = False) -> np.ndarray:
    """Return an array of lists: `ids`, cut into those lengths."""
    nbytes = LIST_BYTES * len(counts) + LISTED_ID_BYTES * len(ids)
    require_room(nbytes, f"{len(ids):,} hits in lists", "fewer points at a time, or Index.within")
    with _collector_paused():
        stops = counts.cumsum()
        if len(counts) <= FEW_LISTS:
            flat = ids.tolist()
            parts = (flat[start:stop] for start, stop in itertools.pairwise([0, *stops.tolist()]))
            return np.fromiter(map(sorted, parts) if sort else parts, object, len(counts))
        # The lists of one length are the rows of a table, which numpy sorts and converts with no loop in Python.
        lists = np.empty(len(counts), object)
        order = counts.astype(np.min_scalar_type(counts.max())).argsort(kind="stable")  # by radix, if they are short
        for rows in np.split(order, np.flatnonzero(np.diff(counts[order])) + 1):
            table = ids.take(stops[rows, None] + np.arange(-counts[rows[0]], 0))
            if sort:
                table.sort()
            lists[rows] = np.fromiter(table.tolist(), object, len(rows))
        return lists


def tuples(pairs: Pairs) -> Iterator[tuple[int, int]]:
    """Return the pairs as keys for a set or a dict, if that will fit."""
    require_room(HASHED_PAIR_BYTES * len(pairs), f"{len(pairs):,} pairs as tuples", 'output_type="ndarray"')
    if len(pairs) <= (count := max(pairs._shape)):
        return zip(pairs.left.data, pairs.right.data, strict=True)
    ints = np.arange(count).astype(object)  # made once each, and shared among the tuples
    return zip(ints.take(pairs.left).tolist(), ints.take(pairs.right).tolist(), strict=True)


def distance_matrix(pairs: Pairs, shape: tuple[int, int], output_type: str) -> Any:
    """Return the pairs as one of `MATRIX_TYPES`. Zero distances are stored."""
    if output_type == "ndarray":
        entries = np.empty(len(pairs), ENTRY)
        entries["i"], entries["j"], entries["v"] = pairs.left, pairs.right, pairs.distances
        return entries
    if output_type == "dict":
        return dict(zip(tuples(pairs), pairs.distances.data, strict=True))
    kind = getattr(import_extra("scipy.sparse", "sparse"), output_type)
    if output_type.startswith("coo"):
        return kind((pairs.distances, (pairs.left, pairs.right)), shape=shape)
    matrix = kind(shape)
    # The public ways to fill one sort the entries or check each in Python, which takes several times as long.
    matrix._dict.update(zip(tuples(pairs), pairs.distances, strict=True))
    return matrix
