"""The neighbourhoods that a call asks about, a bounded *round* at a time.

Those within a radius are a search that is yet to run, into the sink of whichever answer is wanted.
The nearest k are lists.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from kdstore.common import options
from kdstore.errors import InputError
from kdstore.filter.selection import Selection
from kdstore.io import Source
from kdstore.kernels.arguments import MISSING, Metric, Regions
from kdstore.query.asking import NO_REACH
from kdstore.query.nearest import POOL_BYTES
from kdstore.system.limits import require_room
from kdstore.system.threads import in_order
from kdstore.tree.masks import is_open
from kdstore.tree.search import nearest
from kdstore.tree.search.ranges import leaf_regions, regions_of
from kdstore.tree.segment import Segment
from kdstore.view import Held, View

Columns = dict[str, np.ndarray]  # each with a row for each query
ROUND_QUERIES, ROUND_NEIGHBOURS = 1 << 17, 1 << 20
CACHED_NEIGHBOURS = 1 << 17  # a round that one thread takes alone, through several kernels


class Balls(NamedTuple):
    metric: Metric
    regions: Regions
    workers: int

    @property
    def queries(self) -> np.ndarray:
        return self.regions.low


class Lists(NamedTuple):
    metric: Metric
    queries: np.ndarray
    distances: np.ndarray  # (m, k), as `nearest` gives them
    ids: np.ndarray
    workers: int


Answer = Callable[[Balls | Lists], Columns]


def split_threads(metric: Metric, rounds: float, workers: int) -> tuple[int, int]:
    """Return how many threads take rounds of their own, and how many share each round.

    In a few dimensions a small round is soon done, and much of its work lies between the kernels.
    """
    return (workers, 1) if metric.dim <= 3 and rounds > 2 * workers else (1, workers)


class Neighbourhoods:
    def __init__(
        self, view: View, k: Any, radius: Any, p: Any, where: Any, workers: Any, include_self: Any = True
    ) -> None:
        if k is None and radius is None:
            raise InputError("a neighbourhood needs k, a radius, or both")
        self.view, self._p, self.workers = view, view.space.exponent(p), options.worker_count(workers)
        self.k = None if k is None else options.whole_number("k", k, 1)
        self.radius = math.inf if radius is None else view.space.distance("radius", radius)
        self.include_self = options.flag("include_self", include_self)
        self.selection = Selection(view, where, self.workers)
        if self.k is not None:
            self.k = min(self.k, max(view.live, 1))
            require_room(POOL_BYTES * self.k, f"{self.k:,} neighbours", "a smaller k, or a radius")

    def around(self, source: Source, answer: Answer) -> Iterator[Columns]:
        """Yield the answers for some queries, in order, in one round at least."""
        if not self.include_self:
            raise InputError("include_self=False is for the stored points, which points=None asks about")
        space, step = self.view.space, max(ROUND_NEIGHBOURS // self.k, 1) if self.k else ROUND_QUERIES
        for chunk in source:
            placed, tiny, skipped = space.place_queries([chunk], self.workers)
            metric = space.metric(self._p, tiny or self.view.scope.tiny)
            for start in range(0, max(len(placed), 1), step):
                own_skipped = skipped[(start <= skipped) & (skipped < start + step)] - start
                yield answer(self._given(metric, placed[start : start + step], own_skipped))

    def nowhere(self, answer: Answer) -> Columns:
        """Return the answers for no queries."""
        space = self.view.space
        return answer(self._given(space.metric(self._p), np.empty((0, space.tree_dim)), np.empty(0, int)))

    def _given(self, metric: Metric, queries: np.ndarray, skipped: np.ndarray) -> Balls | Lists:
        if self.k is None:
            radii = np.full(len(queries) if len(skipped) else 1, self.radius)
            radii[skipped] = NO_REACH
            return Balls(metric, regions_of(queries, queries, radii), self.workers)
        scope = self.selection.scope(len(queries) * math.isqrt(self.k))
        wanted = nearest.wanted_for(self.view.space.dim, self.k, self.radius, 0)
        distances, ids = nearest.search(scope, metric, wanted, queries, self.workers)
        distances[skipped], ids[skipped] = math.inf, MISSING
        return Lists(metric, queries, distances, ids, self.workers)

    def of_stored(self, answer: Answer) -> Iterator[tuple[Held, Columns]]:
        """Yield the answers for the live points, in the order of their slots."""
        view, scope = self.view, self.selection.scope()
        metric = view.space.metric(self._p, scope.tiny)
        outer, inner, size = 1, self.workers, ROUND_QUERIES
        if self.k is not None:
            outer, inner = split_threads(metric, view.live * self.k / CACHED_NEIGHBOURS, self.workers)
            size = min((CACHED_NEIGHBOURS if inner == 1 else ROUND_NEIGHBOURS) // self.k, size)

        def work(part: tuple[Segment, np.ndarray, slice]) -> tuple[Held, Columns]:
            segment, passing, slab = part
            slots = segment.open_slots(segment.live_masks, slab)
            if self.k is None:
                regions = leaf_regions(
                    segment, segment.live_masks, slab, self.radius, "all" if self.include_self else "others"
                )
                columns = answer(Balls(metric, regions, inner))
                columns = {name: values.take(slots - slab.start, axis=0) for name, values in columns.items()}
            else:
                columns = answer(self._own_lists(metric, segment, slab, slots, is_open(passing, slots), inner))
            return Held(segment, slice(None), slots), columns

        parts = (
            (segment, passing, slab)
            for segment, passing in zip(view.segments, self.selection.masks(), strict=True)
            for slab in segment.slabs_of(size)
        )
        return in_order(work, parts, outer)

    def _own_lists(
        self, metric: Metric, segment: Segment, slab: slice, slots: np.ndarray, passes: np.ndarray, workers: int
    ) -> Lists:
        """A point that is in its own neighbourhood comes first there, even among copies with lower ids."""
        assert self.k is not None
        scope, is_member = self.selection.scope(), passes & self.include_self
        others = max(self.k - bool(is_member.all()), 1)
        wanted = nearest.wanted_for(self.view.space.dim, others, self.radius, 0)
        distances, ids = nearest.search_slots(scope, metric, wanted, segment, slab, slots, workers)
        if is_member.any():
            distances = _led_by(0.0, distances, is_member, self.k)
            ids = _led_by(segment.ids_at(slots), ids, is_member, self.k)
        return Lists(metric, segment.points_at(slots, workers), distances, ids, workers)


def _led_by(firsts: np.ndarray | float, rest: np.ndarray, is_led: np.ndarray, k: int) -> np.ndarray:
    lists = np.empty((len(rest), k), rest.dtype)
    lists[:, 0], lists[:, 1:] = firsts, rest[:, : k - 1]
    if not is_led.all():
        lists[~is_led] = rest[~is_led]
    return lists
