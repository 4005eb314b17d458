"""Thresholds as windows of ranks: each segment's rows are put in the order of a column, once for each commit."""

import functools
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kdstore.common.arrow import from_numpy, null_mask, raw_values
from kdstore.errors import ResultTooLargeError
from kdstore.filter.conditions import Conditions, Threshold
from kdstore.filter.expressions import Column
from kdstore.filter.lookup import values_at
from kdstore.filter.parser import Comparison
from kdstore.filter.projection import unprojected
from kdstore.filter.selection import SCANNED_ROWS_PER_HIT, SETUP_HITS
from kdstore.io.arrays import EXACT_LIMIT
from kdstore.kernels import join_calls
from kdstore.kernels.arguments import FANOUT, LEAF_SIZE
from kdstore.kernels.join_calls import NO_RANK, Rankings, Ranks
from kdstore.system.limits import require_room
from kdstore.system.threads import share_out
from kdstore.tree.grouping import group_by_key
from kdstore.tree.masks import unpack_masks
from kdstore.tree.segment import Segment
from kdstore.tree.trust import SEARCHED_ARRAYS
from kdstore.view import View

KEPT_COLUMNS = 4  # whose order a commit keeps
SORTING_BYTES = 64  # for each row, beside its text and its point
NO_STARTS = np.empty(0, np.int64)


class Ranking(NamedTuple):
    """One segment's live rows in the order of a column."""

    ranks: Ranks
    levels: pa.Array  # distinct values, ascending. Some text may be that of no live row
    starts: np.ndarray  # the first rank of each, and then the number of ranks. Empty if each has one rank


class RankWindows(NamedTuple):
    """What the thresholds of some queries let through."""

    rankings: Rankings
    ends: np.ndarray  # as in `Windows`


def is_worth_ranking(conditions: Conditions, hits: int) -> bool:
    """Return whether sorting the thresholds' columns beats testing this many hits. Earlier calls count too."""
    join = conditions.join
    view, names = unprojected(join.view), {join.lookup(own.stored.name).name for own in join.thresholds}
    if not names or not view.live:
        return False
    if not (unsorted := names - view.recent("rankings", KEPT_COLUMNS).kept.keys()):
        return True
    tested = view.cache["unranked hits"] = view.cache.get("unranked hits", 0) + hits + SETUP_HITS
    if tested * SCANNED_ROWS_PER_HIT < view.live * 8:  # a sort costs several scans
        return False
    row_bytes = SORTING_BYTES + 8 * view.space.tree_dim
    try:
        require_room(view.live * sum(row_bytes + min(view.longest(name), 64) for name in unsorted), "ranks", "")
    except ResultTooLargeError:
        return False
    return True


def windows_of(conditions: Conditions, workers: int) -> RankWindows:
    join = conditions.join
    view, groups = unprojected(join.view), dict[object, list[Threshold]]()
    for number, threshold in enumerate(join.thresholds):  # a window that wraps can't be joined with another
        key = number if threshold.operator == "!=" else join.lookup(threshold.stored.name)
        groups.setdefault(key, []).append(threshold)
    count = len(next(iter(conditions.values.values())))
    ends, ranks = np.empty((count, len(view.segments), len(groups), 2), np.int64), []
    for place, thresholds in enumerate(groups.values()):
        rankings = _rankings(view, join.lookup(thresholds[0].stored.name), workers)
        ranks.append([ranking.ranks for ranking in rankings])
        sides = [_Values(conditions, threshold) for threshold in thresholds]
        for number, ranking in enumerate(rankings):
            starts, stops = zip(*(side.window(ranking) for side in sides), strict=True)
            start, stop = functools.reduce(np.maximum, starts), functools.reduce(np.minimum, stops)
            ends[:, number, place, 0] = start
            ends[:, number, place, 1] = stop if thresholds[0].operator == "!=" else np.maximum(start, stop)
    return RankWindows(Rankings(own for of_tree in zip(*ranks, strict=True) for own in of_tree), ends)


class _Values:
    """The queries' side of a threshold. Its distinct values are looked up once each, and in order if they can be."""

    def __init__(self, conditions: Conditions, threshold: Threshold) -> None:
        self._conditions, self._threshold = conditions, threshold
        values = conditions.values[threshold.own.name]
        values = Column("", values.type).read({"": values})
        self._distinct, self._codes = _encoded(values)

    def window(self, ranking: Ranking) -> tuple[Any, Any]:
        """Return the start and the stop of each query's window: an empty one if its value is missing."""
        operator, ranked = self._threshold.operator, ranking.ranks.ranked

        def rank(operator: str, missing: int) -> np.ndarray:
            """Return how many rows are "<" or "<=" each query's value, or `missing` where it has none."""
            levels = self._levels_passing(ranking.levels, operator)
            return np.append(ranking.starts[levels] if len(ranking.starts) else levels, missing)[self._codes]

        if operator in ("<", "<="):
            return 0, rank(operator, 0)
        if operator in (">", ">="):
            return rank("<=" if operator == ">" else "<", ranked), ranked
        if operator == "==":
            return rank("<", 0), rank("<=", 0)
        stop, start = rank("<", 0), rank("<=", ranked)  # the window wraps around the equal rows, if there are any
        return np.where(start > stop, start, 0), np.where(start > stop, stop, ranked)

    def _levels_passing(self, levels: pa.Array, operator: str) -> np.ndarray:
        """Return, for each distinct value, how many levels are "<" or "<=" it."""
        if alike := _in_one_type(levels, self._distinct):
            below = np.empty(len(self._distinct), np.int64)
            join_calls.count_below(*alike, operator == "<=", below=below)(0, len(below))
            return below
        # Text, and numbers with no exact common type, are bisected with the filter's own comparison.
        stored, _, own = self._threshold
        test = self._conditions.expression([Comparison(stored, operator, own)])
        [stored_name] = self._conditions.stored_names(test)
        [own_name] = test.names - {stored_name}
        passing = np.zeros(len(self._distinct), np.int64)
        for bit in reversed(range(len(levels).bit_length())):
            more = np.minimum(passing + (1 << bit), len(levels))
            passes = test.matches({stored_name: levels.take(from_numpy(more - 1)), own_name: self._distinct})
            passing = np.where(passes, more, passing)
        return passing


def _in_one_type(levels: pa.Array, values: pa.Array) -> tuple[np.ndarray, np.ndarray] | None:
    """Return two ascending arrays as numpy arrays that compare exactly, if that can be done."""
    if levels.type == pa.large_string():
        return None
    if pa.types.is_timestamp(levels.type):
        try:
            return raw_values(levels).view(np.int64), raw_values(values.cast(levels.type)).view(np.int64)
        except pa.ArrowInvalid:
            return None
    first, second = raw_values(levels), raw_values(values)
    ends = [int(end) for own in (first, second) if own.dtype.kind in "iu" and len(own) for end in own[[0, -1]]]
    kind = np.result_type(first, second).kind
    return None if kind == "f" and max(map(abs, ends), default=0) > EXACT_LIMIT else (first, second.astype(f"{kind}8"))


def _encoded(values: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct values, ascending, and the place of each value among them: past the end if it is missing."""
    if values.type == pa.large_string():
        encoded = values.dictionary_encode()
        order = raw_values(pc.array_sort_indices(encoded.dictionary)).astype(np.int64)
        places = np.full(len(order) + 1, len(order))
        places[order] = np.arange(len(order))
        codes = np.where(null_mask(values), -1, raw_values(encoded.indices))
        return encoded.dictionary.take(from_numpy(order)), places[codes]
    rows, levels, starts = _sorted_numbers(values, np.flatnonzero(~null_mask(values)))
    codes = np.full(len(values), len(levels))
    places = np.arange(len(levels))
    codes[rows] = places if len(levels) == len(rows) else np.repeat(places, np.diff(starts))
    return levels, codes


def _sorted_numbers(values: pa.Array, rows: np.ndarray) -> tuple[np.ndarray, pa.Array, np.ndarray]:
    """Return `rows` in the order of their values, the distinct ones of those, and where each starts, if any repeat."""
    every = raw_values(values)
    every = every.view(np.int64) if every.dtype.kind == "M" else every
    rows = _nearly_sorted(every, rows)
    numbers = every.take(rows)
    if not (numbers[1:] > numbers[:-1]).all():
        if (numbers[1:] < numbers[:-1]).any():
            order = numbers.argsort(kind="stable")  # which is quick on long runs
            rows, numbers = rows[order], numbers[order]
        starts = np.flatnonzero(np.append(True, numbers[1:] != numbers[:-1]))
        return rows, from_numpy(numbers[starts]).view(values.type), np.append(starts, len(rows))
    return rows, from_numpy(numbers).view(values.type), NO_STARTS


def _nearly_sorted(numbers: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Order `rows` by the leading bits of their numbers. Sorting both as one word is much quicker than `argsort`."""
    if not len(rows):
        return rows
    keys = numbers.take(rows)
    if keys.dtype.kind == "f":
        keys = keys.astype(np.float64, copy=False).view(np.int64)
        if keys.min() < 0:  # negative floats descend as their bits ascend
            keys ^= (keys >> 63) & np.iinfo(np.int64).max
    keys = keys if keys.itemsize == 8 else keys.astype(np.int64)
    keys -= keys.min()
    words, row_bits = keys.view(np.uint64), len(numbers).bit_length()
    words >>= max(int(words.max()).bit_length() + row_bits - 64, 0)
    words <<= row_bits
    words |= rows.view(np.uint64)
    words.sort()
    words &= (1 << row_bits) - 1
    return words.view(np.int64)


def _rankings(view: View, column: Column, workers: int) -> list[Ranking]:
    kept = view.recent("rankings", KEPT_COLUMNS)
    return kept.get(column.name, lambda: [_ranking(view, segment, column, workers) for segment in view.segments])


def _ranking(view: View, segment: Segment, column: Column, workers: int) -> Ranking:
    for group in segment.groups:
        group.expect(bulk=True)
    for name in SEARCHED_ARRAYS:  # a search in windows notes no pages
        segment.group.gate.read(name)
    values = column.read({column.name: values_at(view, segment, column.name, slice(0, segment.slots))})
    slots = np.flatnonzero(unpack_masks(segment.live_masks) & ~null_mask(values))
    if column.kind == "text":
        levels, codes = _encoded(values)
        order, starts = group_by_key(codes[slots].astype(np.uint32), max(len(levels), 1), workers)
        slots = slots[order]
    else:
        slots, levels, starts = _sorted_numbers(values, slots)
    of_slot = np.full(segment.slots, NO_RANK, np.uint32)
    least, most = np.empty((2, segment.root + 1, FANOUT), np.uint32)
    tree = segment.live_tree
    points, ids = np.empty_like(tree.points[: -(-len(slots) // LEAF_SIZE)]), np.empty_like(tree.ids)
    points[-1:], ids[len(slots) // LEAF_SIZE :] = 0, 0  # the last leaf may not be filled
    ranks = Ranks(of_slot, slots.astype(np.uint32), least, most, points, ids, len(slots))
    share_out(lambda: join_calls.copy_ranked(tree, ranks), len(slots), workers, grain=4096)
    if join_calls.bound_ranks(tree, ranks)(0, segment.root + 1):
        raise segment.group.damaged("a node number is out of range")
    return Ranking(ranks, levels, starts)
