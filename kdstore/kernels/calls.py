"""A typed function for each kernel, and the only way to call one.

Each returns a `Call`, which runs the kernel over a range of its work. A kernel takes its arguments by position and
checks none of them, so the order is written just twice: here, and in the kernel of the same name.
"""

from collections.abc import Callable

import numpy as np

from kdstore.kernels.arguments import (
    Batch,
    Bins,
    BucketPlace,
    BucketRoom,
    BucketRows,
    Fixed,
    Grid,
    Histogram,
    Hits,
    Ids,
    Leaves,
    Metric,
    Moments,
    Nodes,
    PacketRoom,
    Packing,
    Pile,
    Pools,
    Regions,
    Sets,
    Splits,
    Terms,
    Totals,
    Tree,
    Wanted,
)
from kdstore.kernels.toolchain.native import bind
from kdstore.kernels.toolchain.words import Structs

Call = Callable[[int, int], int]  # takes `start` and `stop`


def fixed_dim(dim: int) -> int:
    """Return `dim` for a kernel. The commonest get unrolled code of their own; the rest share one version."""
    return Fixed(dim) if dim in (2, 3) else dim


class Forest(Structs[Tree]):
    """The trees that one search covers. There must be at least one."""


# Rows of points


def inspect(values: np.ndarray) -> Call:
    return bind("rows.inspect", values)


def unit_vectors(degrees: np.ndarray, latitude_axis: int, *, vectors: np.ndarray) -> Call:
    return bind("rows.unit_vectors", degrees, latitude_axis, vectors)


def enclose_degrees(sides: np.ndarray, *, low: np.ndarray, high: np.ndarray, walls: np.ndarray) -> Call:
    return bind("boxes.enclose_degrees", sides, low, high, walls)


def route(points: np.ndarray, ids: Ids, splits: Splits, *, buckets: np.ndarray) -> Call:
    return bind("rows.route", fixed_dim(points.shape[1]), points, ids, splits, buckets)


def grid_cells(points: np.ndarray, grid: Grid, *, cells: np.ndarray) -> Call:
    return bind("rows.grid_cells", fixed_dim(points.shape[1]), points, grid, cells)


def count_keys(keys: np.ndarray, *, counts: np.ndarray) -> Call:
    return bind("rows.count_keys", keys, counts)


def place_rows(keys: np.ndarray, *, cursors: np.ndarray, order: np.ndarray) -> Call:
    return bind("rows.place_rows", keys, cursors, order)


def box_gaps(metric: Metric, points: np.ndarray, *, boxes: np.ndarray, gaps: np.ndarray) -> Call:
    return bind("rows.box_gaps", metric, points, boxes, gaps)


# Building


def build_bucket(rows: BucketRows, place: BucketPlace, room: BucketRoom, leaves: Leaves, nodes: Nodes) -> Call:
    return bind("construct.build_bucket", fixed_dim(rows.points.shape[1]), rows, place, room, leaves, nodes)


def grow_levels(nodes: Nodes) -> Call:
    return bind("construct.grow_levels", nodes.boxes.shape[1], nodes)


# Slots. A `Forest` here is of one tree.


def find_slots(tree: Forest, id_span: int, *, by_id: np.ndarray, ids: np.ndarray, slots: np.ndarray) -> Call:
    return bind("slots.find_slots", tree, by_id, len(by_id), id_span, ids, slots)


def close_slots(slots: np.ndarray, *, leaf_masks: np.ndarray) -> Call:
    return bind("slots.close_slots", slots, leaf_masks, len(leaf_masks))


def mark_open_children(tree: Tree) -> Call:
    return bind("slots.mark_open_children", tree, tree.points.shape[1])


def copy_points(tree: Forest, slots: np.ndarray, *, points: np.ndarray) -> Call:
    return bind("slots.copy_points", tree, fixed_dim(points.shape[1]), slots, points)


# Searching


def search_nearest(metric: Metric, wanted: Wanted, forest: Forest, batch: Batch, pools: Pools) -> Call:
    return bind("nearest.search_nearest", metric, wanted, forest, len(forest.items), batch, pools)


def search_packets(
    metric: Metric, wanted: Wanted, forest: Forest, batch: Batch, packing: Packing, room: PacketRoom
) -> Call:
    return bind("packets.search_packets", metric, wanted, forest, len(forest.items), batch, packing, room)


def search_ranges(metric: Metric, forest: Forest, regions: Regions, hits: Hits) -> Call:
    return bind("ranges.search_ranges", metric, forest, len(forest.items), regions, hits)


def name_pairs(
    offsets: np.ndarray, is_own: bool, *, query_ids: np.ndarray, left: np.ndarray, right: np.ndarray
) -> Call:
    return bind("ranges.name_pairs", offsets, query_ids, int(is_own), left, right)


def sort_matches(offsets: np.ndarray, pile: Pile, *, distances: np.ndarray, ids: np.ndarray) -> Call:
    return bind("sorting.sort_matches", offsets, distances, ids, pile)


def elect(
    classes: np.ndarray, by_nearest: bool, *, weights: np.ndarray, totals: np.ndarray, winners: np.ndarray
) -> Call:
    return bind("votes.elect", classes.shape[1], classes, weights, int(by_nearest), totals, winners)


# Answers about neighbourhoods


def fold_ranges(metric: Metric, forest: Forest, regions: Regions, terms: Terms) -> Call:
    return bind("sums.fold_ranges", metric, forest, len(forest.items), regions, terms)


def fold_lists(terms: Terms, *, offsets: np.ndarray, distances: np.ndarray) -> Call:
    return bind("sums.fold_lists", offsets, distances, terms)


def total_up(tree: Tree, fold: int, values: np.ndarray, totals: Totals) -> Call:
    return bind("sums.total_up", tree, tree.points.shape[1], fold, values, totals)


def moments_of_ranges(metric: Metric, forest: Forest, regions: Regions, moments: Moments) -> Call:
    return bind("moments.moments_of_ranges", metric, forest, len(forest.items), regions, moments)


def moments_of_lists(metric: Metric, k: int, moments: Moments, *, queries: np.ndarray, points: np.ndarray) -> Call:
    return bind("moments.moments_of_lists", metric, queries, k, points, moments)


def decompose(sums: np.ndarray, *, eigenvalues: np.ndarray, normals: np.ndarray) -> Call:
    return bind("eigen.decompose", Fixed(normals.shape[1]), sums, eigenvalues, normals)


def measure_limits(metric: Metric, distances: np.ndarray, *, limits: np.ndarray) -> Call:
    return bind("bins.measure_limits", metric, distances, limits)


def bin_ranges(metric: Metric, forest: Forest, regions: Regions, bins: Bins, histogram: Histogram) -> Call:
    return bind("bins.bin_ranges", metric, forest, len(forest.items), regions, bins, histogram)


def join_ranges(metric: Metric, forest: Forest, regions: Regions, sets: Sets) -> Call:
    return bind("unions.join_ranges", metric, forest, len(forest.items), regions, sets)


def flatten_sets(parents: np.ndarray) -> Call:
    return bind("unions.flatten_sets", parents)


def number_sets(
    parents: np.ndarray, *, numbered: np.ndarray, count: np.ndarray, slots: np.ndarray, labels: np.ndarray
) -> Call:
    return bind("unions.number_sets", parents, numbered, count, slots, labels)


def thin_slots(metric: Metric, forest: Forest, ball: Regions, slots: np.ndarray) -> Call:
    return bind("thinning.thin_slots", metric, forest, len(forest.items), ball, slots)
