"""Where each row goes, chosen from a sample: to a shard by its place, then to one of the shard's runs by its id.

A run is a range of a shard's ids, about as large as an input partition. Runs, and not whole shards, are what
Dask shuffles, since it hands over each output partition in one piece.
"""

from typing import NamedTuple

import numpy as np

from kdstore.kernels.arguments import Splits
from kdstore.tree.build.splits import group_by_bucket
from kdstore.tree.rows import Rows


class Plan(NamedTuple):
    splits: Splits
    buckets: list[int]  # for each shard, its bucket in `splits`. The others stay empty
    first_ids: list[np.ndarray]  # for each shard, the id at which each of its runs starts

    @property
    def first_runs(self) -> list[int]:
        """Shard `i` owns the runs `first_runs[i]:first_runs[i + 1]`."""
        return np.cumsum([0, *map(len, self.first_ids)]).tolist()

    def divide(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Return (order, starts): run `i` owns the rows `order[starts[i]:starts[i + 1]]`, which ascend."""
        order, edges = group_by_bucket(self.splits, rows, workers=1)
        ids = rows.id_array()[order]
        starts = [
            edges[bucket] + ids[edges[bucket] : edges[bucket + 1]].searchsorted(first_ids)
            for bucket, first_ids in zip(self.buckets, self.first_ids, strict=True)
        ]
        return order, np.concatenate([*starts, [rows.size]])


def middle(start: int, stop: int) -> int:
    """Return where a range of shards divides. Builds and searches see the same binary tree through this."""
    return (start + stop) // 2


def choose_plan(points: np.ndarray, ids: np.ndarray, shards: int, runs_each: int) -> Plan:
    """Cut a sample by rank along its widest axis, again and again, into any number of equal shards."""
    levels = (shards - 1).bit_length()
    # A node that is one shard already keeps its infinite split, which sends every row left.
    # With no weights, rows that lie on a split go by id alone.
    zeros, weights = np.zeros(1 << levels), np.zeros(points.shape[1])
    splits = Splits(levels, zeros.astype(int), zeros + np.inf, weights, zeros, zeros.astype(int))
    plan = Plan(splits, [], [])

    def cut(node: int, members: np.ndarray, start: int, stop: int) -> None:
        if stop - start == 1:
            plan.buckets.append((node << levels + 1 - node.bit_length()) - (1 << levels))
            later = np.sort(ids[members])[np.arange(1, runs_each) * len(members) // runs_each]
            plan.first_ids.append(np.unique([0, *later]))
            return
        axis, half = np.ptp(points[members], axis=0).argmax(), middle(start, stop)
        members = members[np.lexsort((ids[members], points[members, axis]))]  # ids divide a heap of duplicates
        rank = len(members) * (half - start) // (stop - start)
        splits.axes[node], splits.values[node] = axis, points[members[rank], axis]
        splits.tie_ids[node] = ids[members[rank]]
        cut(2 * node, members[:rank], start, half)
        cut(2 * node + 1, members[rank:], half, stop)

    cut(1, np.arange(len(ids)), 0, shards)
    return plan
