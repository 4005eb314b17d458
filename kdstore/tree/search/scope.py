"""The trees that one search covers."""

import functools
from collections.abc import Sequence

import numpy as np

from kdstore.errors import CorruptIndexError
from kdstore.kernels.arguments import LEAF_SIZE, Tree
from kdstore.tree.segment import LEAVES_PER_SEEK, Segment
from kdstore.tree.trust import GatedTrees

# With fewer queries the sort costs more than it saves, and a tree of fewer points stays in the cache anyway.
QUERIES_WORTH_ORDER, POINTS_WORTH_ORDER = 4096, 1 << 15


class Scope:
    """Segments, each with its tree as this search sees it, and how many points those let through."""

    def __init__(self, segments: Sequence[Segment], trees: Sequence[Tree], points: int) -> None:
        self.segments, self.trees, self.points = segments, trees, points
        self.tiny = any(segment.tiny for segment in segments)

    @functools.cached_property
    def gated(self) -> GatedTrees:
        return GatedTrees([segment.search_gate for segment in self.segments], self.trees)

    @functools.cached_property
    def extent(self) -> float:
        """The longest side of a box around any one segment."""
        return max(float(np.ptp(segment.bounds, axis=0).max()) for segment in self.segments)

    @functools.cached_property
    def children(self) -> int:
        """How many leaves and nodes the trees have."""
        return sum(segment.leaves + segment.root + 1 for segment in self.segments)

    @functools.cached_property
    def numbered(self) -> Scope:
        """The same trees, with their slots, leaves and nodes counted through, so that one array can serve them all."""
        trees, leaves, nodes = [], 0, sum(segment.leaves for segment in self.segments)
        for segment, tree in zip(self.segments, self.trees, strict=True):
            trees.append(tree._replace(leaf_base=leaves, node_base=nodes))
            leaves, nodes = leaves + segment.leaves, nodes + segment.root + 1
        return Scope(self.segments, trees, self.points)

    @functools.cached_property
    def first_slots(self) -> dict[Segment, int]:
        """Where each segment starts among the numbered slots."""
        return {own: tree.leaf_base * LEAF_SIZE for own, tree in zip(self.segments, self.numbered.trees, strict=True)}

    @classmethod
    def live(cls, segments: Sequence[Segment]) -> Scope:
        return cls(segments, [segment.live_tree for segment in segments], sum(segment.live for segment in segments))

    def only(self, numbers: Sequence[int]) -> Scope:
        if list(numbers) == list(range(len(self.trees))):
            return self
        return Scope([self.segments[n] for n in numbers], [self.trees[n] for n in numbers], self.points)

    def expect(self, queries: int, hits: int) -> None:
        """Have the system read ahead only if the search will touch much of a segment."""
        for segment in self.segments:
            segment.group.expect(bulk=queries + hits // LEAF_SIZE > max(segment.leaves // LEAVES_PER_SEEK, 1))

    def gains_from_order(self, queries: int) -> bool:
        """Return whether sorting this many queries by place would save more than it costs."""
        return queries >= QUERIES_WORTH_ORDER and self.points >= POINTS_WORTH_ORDER

    def damaged(self) -> CorruptIndexError:
        path = self.segments[0].group.path
        return CorruptIndexError(f"{path} is damaged: a search met a broken node; verify tells where")
