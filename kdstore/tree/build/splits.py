"""The top of a tree: splits chosen from a sample, which route each row to a bucket."""

import math

import numpy as np

from kdstore.kernels import calls
from kdstore.kernels.arguments import FANOUT_BITS, Splits
from kdstore.tree.build.budget import BUCKET_ROWS
from kdstore.tree.build.spool import SAMPLE_PER_BUCKET, Spool
from kdstore.tree.grouping import Grouping, group_by_key
from kdstore.tree.rows import Rows

FEWEST_PER_BUCKET_BITS = 3  # a sample of under eight rows to a bucket can't be trusted to split evenly


def group_by_bucket(splits: Splits, rows: Rows, workers: int) -> Grouping:
    if not splits.levels:
        return Grouping(np.arange(rows.size, dtype=np.uint32), np.array([0, rows.size]))
    keys = np.empty(rows.size, np.uint32)
    route = calls.route(rows.points, rows.kernel_ids(), splits, buckets=keys)
    return group_by_key(keys, 1 << splits.levels, workers, route)


def choose_splits(spool: Spool) -> Splits:
    """Halve the sample by rank along its widest axis, again and again.

    Each bucket holds its share of the sample, so none is empty, and since the sample is random, no order
    of input and no heap of duplicates makes one much larger than the rest.
    """
    most = spool.budget.bucket_rows(spool.nbytes / spool.size)
    wanted = math.ceil(math.log2(spool.size / most))
    if wanted % FANOUT_BITS == 1 and most == BUCKET_ROWS:
        wanted -= 1  # a root with two children costs every query a level, and buckets twice the size add none
    sample = spool.sample() if wanted > 0 else None
    levels = max(min(wanted, sample.size.bit_length() - 1 - FEWEST_PER_BUCKET_BITS), 0) if sample else 0
    if not sample or not levels:
        return Splits(0, *[np.empty(0)] * 5)

    size, dim = min(sample.size >> levels, SAMPLE_PER_BUCKET) << levels, sample.points.shape[1]
    columns, ids = np.ascontiguousarray(sample.points[:size].T), sample.id_array()[:size]
    weights = 0.5 ** (np.arange(dim) * 24 / dim)
    blends = sum(columns * weights[:, None], np.zeros(size))  # axis by axis, to round as the kernel does
    by_tie_rule = np.lexsort((ids, blends))
    columns, ranks = columns.take(by_tie_rule, axis=1), np.arange(size)
    axes, values, tie_ranks = np.zeros(1 << levels, np.int64), np.zeros(1 << levels), np.zeros(1 << levels, np.int64)
    for level in range(levels):
        nodes, half = np.arange(1 << level), size >> level + 1
        by_node, here = columns.reshape(dim, len(nodes), -1), nodes + len(nodes)
        axes[here] = np.ptp(by_node, axis=2).argmax(axis=0)
        # numpy orders complex numbers by real part and then imaginary: here, by value and then the tie rule.
        ranked = by_node[axes[here], nodes] + 1j * ranks.reshape(len(nodes), -1)
        order = (ranked.argpartition(half, axis=1) + 2 * half * nodes[:, None]).reshape(-1)
        columns, ranks, medians = columns.take(order, axis=1), ranks[order], half * (2 * nodes + 1)
        values[here], tie_ranks[here] = columns[axes[here], medians], ranks[medians]
    return Splits(levels, axes, values, weights, blends[by_tie_rule[tie_ranks]], ids[by_tie_rule[tie_ranks]])
