"""Fetches what a batch will read of remote trees, a level at a time, so that rounds follow the depth.

A scout only saves rounds. The search still notes each page that it lacks, and is run again once that has come. So these
bounds needn't round as the kernels' do.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from kdstore.kernels.arguments import (
    BOX,
    CHEBYSHEV,
    COUNT,
    FANOUT,
    FIRST_CHILD,
    GENERAL,
    LEAF_SIZE,
    LEAF_START,
    LEAF_STOP,
    MANHATTAN,
    MAX_DEPTH,
    PAGE_BITS,
    SPHERE,
    TWIG,
    Metric,
    Regions,
    Tree,
)
from kdstore.store.gate import Gate
from kdstore.tree.search.scope import Scope
from kdstore.tree.segment import Segment

TOP_BYTES = 256 << 10  # of boxes, fetched with the root: the top levels lie just before it
BUCKET_NODES = 160  # fetched with any other node, if few are wanted: the nodes of a bucket lie together too
FEW_TWIGS = 16  # up to this many are fetched whole
FRONTIER = 1 << 18  # visits that go down together
MEASURED = 1 << 15  # coordinates of queries that are measured at a time
MARGIN = 1e-9
FEW_CHILDREN = 3  # a count visits this many children even if it holds them whole
_LANES = np.arange(FANOUT)

Steps = Iterator[tuple[Gate, np.ndarray]]  # a walk, which yields the pages that it needs before it can go on
# Given some queries and a node's boxes for each, returns which children to visit, and which only to count.
Chooser = Callable[[np.ndarray, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray | None]]


class Visits(NamedTuple):
    queries: np.ndarray
    nodes: np.ndarray


class _Walker:
    def __init__(self, segment: Segment, tree: Tree) -> None:
        self._gate, self._arrays, self._tree = segment.group.gate, segment.group.arrays, tree
        self._put_off: list[np.ndarray] = []  # pages that no step waits for

    def from_root(self, count: int) -> Visits:
        return Visits(np.arange(count), np.full(count, self._tree.root))

    def _pages(self, name: str, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Return the pages of some ranges of an array's rows."""
        size = self._arrays[name].strides[0]
        firsts = starts * size >> PAGE_BITS
        counts = np.where(stops > starts, (stops * size - 1 >> PAGE_BITS) + 1 - firsts, 0)
        return (
            np.repeat(firsts + counts - counts.cumsum(), counts)
            + np.arange(counts.sum())
            + self._gate.pages[name].start
        )

    def _has(self, name: str, nodes: np.ndarray) -> np.ndarray:
        size, flags = self._arrays[name].strides[0], self._gate.trusted[self._gate.pages[name].start :]
        return (flags[nodes * size >> PAGE_BITS] & flags[(nodes + 1) * size - 1 >> PAGE_BITS]).view(bool)

    def _needs(self, nodes: np.ndarray, whole_twigs: bool = False) -> np.ndarray:
        """Return the pages that visits to some distinct nodes read, some that the next ones may, and those put off.

        Fetching `whole_twigs` saves the round that would wait to learn which of their leaves are in reach.
        """
        tree, has_links = self._tree, self._has("links", nodes)
        is_twig = has_links & (tree.links[nodes, FIRST_CHILD] == TWIG)
        ahead = TOP_BYTES // tree.boxes.strides[0] // max(len(nodes), 1)
        is_top = len(nodes) == 1 and nodes[0] == len(tree.links) - 1
        is_new = ~is_twig & ~(has_links & self._has("boxes", nodes))
        starts = np.maximum(nodes - is_new * (ahead if is_top else min(ahead, BUCKET_NODES)), 0)
        pages = [self._pages(name, starts, nodes + 1) for name in ("boxes", "lowest", "links")]
        if whole_twigs or len(nodes) <= FEW_TWIGS:
            leaves = np.minimum(tree.links[nodes[is_twig], LEAF_START].astype(np.int64), tree.leaves)
            pages += [self._pages(name, leaves, np.minimum(leaves + FANOUT, tree.leaves)) for name in ("points", "ids")]
        put_off, self._put_off = self._put_off, []
        return np.unique(np.concatenate(pages + put_off))

    def _put_off_rows(self, rows: np.ndarray, *names: str) -> None:
        rows = np.unique(rows)
        self._put_off += [self._pages(name, rows, rows + 1) for name in names]

    def walk(
        self, start: Visits, choose: Chooser, whole_twigs: bool = False, seen: Callable[[Visits], None] = lambda _: None
    ) -> Steps:
        """Go down from some nodes. `seen` hears of each level once its nodes have come."""
        pending = [(start, 0)]
        while pending:
            (queries, nodes), depth = pending.pop()
            if len(nodes) > FRONTIER:
                halves = zip(np.array_split(queries, 2), np.array_split(nodes, 2), strict=True)
                pending += [(Visits(*half), depth) for half in halves]
            elif len(nodes) and depth < MAX_DEPTH:
                yield self._gate, self._needs(np.unique(nodes), whole_twigs)
                seen(Visits(queries, nodes))
                pending.append((self._below(queries, nodes, choose), depth + 1))

    def finish(self) -> Steps:
        """Fetch what the walks have put off."""
        yield self._gate, self._needs(np.empty(0, np.int64))

    def _below(self, queries: np.ndarray, nodes: np.ndarray, choose: Chooser) -> Visits:
        """Return the visits to the nodes' children. Leaves, and nodes that are only counted, go with the next round."""
        tree, parts = self._tree, [Visits(queries[:0], nodes[:0])]
        step = MEASURED // tree.boxes.shape[1]
        for start in range(0, len(nodes), step):
            asking, parents = queries[start : start + step], nodes[start : start + step]
            boxes, links = tree.boxes[parents], tree.links[parents, :, None]
            is_twig = links[:, FIRST_CHILD] == TWIG
            children = np.where(is_twig, links[:, LEAF_START], links[:, FIRST_CHILD]) + _LANES
            is_open = (boxes[:, :, 0] < np.inf).all(axis=1) & (
                children < np.where(is_twig, tree.leaves, parents[:, None])
            )
            if len(tree.node_masks):
                is_open &= tree.node_masks[parents, None] >> _LANES & 1 == 1
            with np.errstate(all="ignore"):  # absent children are infinite
                visited, whole = choose(asking, boxes, is_open)
            if whole is not None:
                self._put_off_rows(children[whole & ~is_twig], "links")
                if not len(tree.leaf_masks):  # only a test can tell which slots of a short twig are unused
                    visited = visited | whole & is_twig & (links[:, COUNT] < FANOUT * LEAF_SIZE)
            self._put_off_rows(children[visited & is_twig], "points", "ids")
            visited = visited & ~is_twig
            parts.append(Visits(asking[visited.nonzero()[0]], children[visited]))
        return Visits(*map(np.concatenate, zip(*parts, strict=True)))

    def open_points(self, nodes: np.ndarray) -> np.ndarray:
        links, before = self._tree.links[nodes], self._tree.open_before
        if not len(before):
            return links[:, COUNT]
        return before.take(links[:, LEAF_STOP], mode="clip") - before.take(links[:, LEAF_START], mode="clip")


def _in_step(walks: Iterable[Steps]) -> None:
    """Run the walks of several trees, with one round for each step of them all."""
    for wants in itertools.zip_longest(*walks):
        asked = [want for want in wants if want is not None]
        asked[0][0].admit_together(asked)


def _gaps(metric: Metric, points: np.ndarray, boxes: np.ndarray, farthest: bool = False) -> np.ndarray:
    """Return the least distance, or the greatest, from each point to each child's box. On the sphere it is a chord."""
    below, above = boxes[:, :, 0] - points[:, :, None], points[:, :, None] - boxes[:, :, 1]
    near, far = np.maximum(np.maximum(below, above), 0), -np.minimum(below, above)
    if metric.periodic:
        near, far = np.minimum(near, metric.period[:, None] - far), np.minimum(far, metric.period[:, None] - near)
    offsets = (far if farthest else near) * (metric.scale[:, None] if metric.scaled else 1)
    largest = offsets.max(axis=1)
    if metric.norm == CHEBYSHEV:
        return largest
    p = 1 if metric.norm == MANHATTAN else metric.p if metric.norm == GENERAL else 2
    return np.where(largest > 0, largest * ((offsets / largest[:, None]) ** p).sum(axis=1) ** (1 / p), 0)


def _split(touched: np.ndarray, inside: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the children that a count visits, and those that it takes whole."""
    whole = touched & inside & (touched.sum(axis=1, keepdims=True) > FEW_CHILDREN)
    return touched & ~whole, whole


def _balls(metric: Metric, centres: np.ndarray, radii: np.ndarray, only_counts: bool) -> Chooser:
    if metric.norm == SPHERE:
        radii = 2 * np.sin(np.clip(radii / metric.radius, -1, np.pi) / 2)
    reach = np.broadcast_to(radii, len(centres))[:, None]

    def choose(queries: np.ndarray, boxes: np.ndarray, is_open: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        points = centres[queries]
        is_asked = ~np.isnan(points[:, :1])
        touched = is_open & is_asked & (_gaps(metric, points, boxes) <= reach[queries] * (1 + MARGIN))
        if not only_counts:
            return touched, None
        return _split(touched, _gaps(metric, points, boxes, farthest=True) < reach[queries] * (1 - MARGIN))

    return choose


def _boxes(regions: Regions, only_counts: bool) -> Chooser:
    def choose(queries: np.ndarray, boxes: np.ndarray, is_open: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        low, high = regions.low[queries, :, None], regions.high[queries, :, None]

        def on_all_axes(from_low: np.ndarray, to_high: np.ndarray) -> np.ndarray:
            return np.where(low > high, from_low | to_high, from_low & to_high).all(axis=1)  # a box may wrap around

        touched = is_open & on_all_axes(boxes[:, :, 1] >= low, boxes[:, :, 0] <= high)
        if not only_counts or len(regions.walls):
            return touched, None
        return _split(touched, on_all_axes(boxes[:, :, 0] >= low, boxes[:, :, 1] <= high))

    return choose


def scout_regions(scope: Scope, metric: Metric, regions: Regions, only_counts: bool) -> None:
    is_box = metric.norm == BOX
    choose = _boxes(regions, only_counts) if is_box else _balls(metric, regions.low, regions.radii, only_counts)
    walkers = list(map(_Walker, scope.segments, scope.trees, strict=True))
    _in_step(walker.walk(walker.from_root(len(regions.low)), choose) for walker in walkers)
    _in_step(map(_Walker.finish, walkers))


def scout_nearest(
    scope: Scope,
    metric: Metric,
    queries: np.ndarray,
    k: int,
    limit: float,
    kth: Callable[[Scope, np.ndarray], np.ndarray],
) -> None:
    """`kth` returns the distance from some queries to their `k`-th neighbours in a subtree, which has been fetched.

    A search dives to the nearest twig, and finishes the lowest node on its way that has `k` points, its *home*, before
    it looks elsewhere. From then on it keeps within the distance that it found there.
    """
    walkers = list(map(_Walker, scope.segments, scope.trees, strict=True))
    homes = [np.full(len(queries), tree.root) for tree in scope.trees]

    def nearest(asking: np.ndarray, boxes: np.ndarray, is_open: np.ndarray) -> tuple[np.ndarray, None]:
        gaps = np.where(is_open, _gaps(metric, queries[asking], boxes), np.inf)
        return in_limit(asking, boxes, is_open)[0] & (gaps.argmin(axis=1, keepdims=True) == _LANES), None

    def dive(walker: _Walker, home: np.ndarray) -> Steps:
        def seen(visits: Visits) -> None:
            has_enough = walker.open_points(visits.nodes) >= k
            home[visits.queries[has_enough]] = visits.nodes[has_enough]

        return walker.walk(walker.from_root(len(queries)), nearest, whole_twigs=True, seen=seen)

    in_limit = _balls(metric, queries, np.array([limit]), only_counts=False)
    _in_step(map(dive, walkers, homes, strict=True))
    _in_step(
        walker.walk(Visits(np.arange(len(queries)), home), in_limit, whole_twigs=True)
        for walker, home in zip(walkers, homes, strict=True)
    )
    _in_step(map(_Walker.finish, walkers))

    reach, walks = np.full(len(queries), limit), []
    for segment, tree, walker, home in zip(scope.segments, scope.trees, walkers, homes, strict=True):
        reach, order = reach.copy(), home.argsort()  # later trees are searched with what the earlier ones gave
        roots, starts = np.unique(home[order], return_index=True)
        for root, rows in zip(roots.tolist(), np.split(order, starts[1:]), strict=True):
            subtree = Scope([segment], [tree._replace(root=root)], scope.points)
            reach[rows] = np.minimum(reach[rows], kth(subtree, queries[rows]))
        walks.append(walker.walk(walker.from_root(len(queries)), _balls(metric, queries, reach, only_counts=False)))
    _in_step(walks)
    _in_step(map(_Walker.finish, walkers))
