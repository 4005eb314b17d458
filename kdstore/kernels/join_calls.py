"""The typed functions for the kernels of joins, as in `calls`, and the tuples that only those kernels take."""

from typing import NamedTuple

import numpy as np

from kdstore.kernels.arguments import Array, Fixed, Metric, Pile, Tree, Wanted
from kdstore.kernels.calls import Call, Forest, fixed_dim
from kdstore.kernels.toolchain.native import bind
from kdstore.kernels.toolchain.words import Structs

NO_RANK = 2**32 - 1  # of a slot that is empty, deleted or has no value
SHORT_RUN = 2048  # ranks that are scanned without trying the tree first


class Ranks(NamedTuple):
    """One segment's slots in the order of a column."""

    of_slot: Array  # uint32, like the next three
    slots: Array  # the slot of each rank
    least: Array  # (nodes, FANOUT): the lowest rank under each child
    most: Array  # and the highest
    points: Array  # a copy of the tree's leaves, with ranks in place of slots
    ids: Array
    ranked: int  # slots that have a rank


class Rankings(Structs[Ranks]):
    """For each tree, the ranks of each column."""


class Windows(NamedTuple):
    """Queries that each want only some ranks of some columns."""

    queries: Array  # (m, dim)
    order: Array  # the queries in the order to search them; empty for 0, 1, 2, ...
    limits: Array  # a distance for each; negative to find nothing
    ends: Array  # (m, trees, columns, 2): a start and a stop. If the start is higher, the window wraps around
    columns: int


class Catch(NamedTuple):
    """Where a search in windows puts what it finds."""

    distances: Array  # (m, k), or flat for all hits in reach, or empty to count them
    ids: Array
    offsets: Array  # for hits: where each query's start, or their count to be written


class Courtship(NamedTuple):
    """A one-to-one matching in progress."""

    holders: Array  # for each id, one more than the query that holds it, or 0
    distances: Array  # for each query, to the point that it holds
    ids: Array
    tried: Array  # for each query, how many of its neighbours it has proposed to


class Party(NamedTuple):
    """The queries or the points of a matching, beside their tree."""

    points: Array  # (n, dim), by id
    slots: Array  # by id
    parents: Array  # as `note_parents` leaves them


class Parties(Structs[Party]):
    """The queries, and then the points."""


class Chain(NamedTuple):
    """The room for a chain of nearest neighbours, and what it settles for each query."""

    members: Array  # a query, a point, a query, ...
    longest: int
    limits: Array
    distances: Array
    partners: Array


def bound_ranks(tree: Tree, ranks: Ranks) -> Call:
    return bind("windows.bound_ranks", tree, tree.points.shape[1], ranks)


def copy_ranked(tree: Tree, ranks: Ranks) -> Call:
    return bind("windows.copy_ranked", tree, fixed_dim(tree.points.shape[1]), ranks)


def count_below(levels: np.ndarray, values: np.ndarray, or_equal: bool, *, below: np.ndarray) -> Call:
    return bind("windows.count_below", levels, len(levels), values, Fixed(or_equal), below)


def search_windows(
    metric: Metric, wanted: Wanted, forest: Forest, rankings: Rankings, windows: Windows, pile: Pile, catch: Catch
) -> Call:
    return bind("windows.search_windows", metric, wanted, forest, len(forest.items), rankings, windows, pile, catch)


def propose(queries: np.ndarray, state: Courtship, *, distances: np.ndarray, ids: np.ndarray, free: np.ndarray) -> Call:
    return bind("matching.propose", queries, ids.shape[1], distances, ids, len(state.holders), state, free)


def note_parents(tree: Tree, *, parents: np.ndarray) -> Call:
    return bind("matching.note_parents", tree, parents)


def follow_chains(metric: Metric, wanted: Wanted, forest: Forest, parties: Parties, pile: Pile, chain: Chain) -> Call:
    narrow, wide = np.empty(0, np.uint32), np.empty(0)
    no_ranks = Rankings([Ranks(narrow, narrow, narrow, narrow, wide, narrow, 0)])  # a walk needs only their type
    return bind("matching.follow_chains", metric, wanted, forest, parties, no_ranks, pile, chain)
