"""`axes`: a commit as it looks to searches that measure along only some axes.

The other axes get the factor 0, and queries get a 0 in their place.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from kdstore.common.messages import listing, show
from kdstore.errors import ArgumentError
from kdstore.io import Chunk
from kdstore.io.declarations import SomeAxes
from kdstore.io.layout import axis_of
from kdstore.kernels.arguments import Fixed, Metric
from kdstore.kernels.calls import fixed_dim
from kdstore.space import Space
from kdstore.space.base import Targets
from kdstore.tree.masks import count_open
from kdstore.tree.search.scope import Scope
from kdstore.tree.segment import Segment
from kdstore.view import View

KEPT_PROJECTIONS = 2  # for each commit, with the trees and filters of each


class _ProjectedSpace:
    """Reads queries that have just the `chosen` axes. In all else it is the `whole` space."""

    def __init__(self, whole: Space, chosen: list[int]) -> None:
        self.whole, self.chosen = whole, chosen
        is_unnamed = whole.layout.names is None and chosen == list(range(len(chosen)))
        self.layout = SomeAxes(whole.name, len(chosen), None if is_unnamed else tuple(whole.axes[n] for n in chosen))
        self.meaning = whole.meaning._replace(units=whole.meaning.units and [whole.meaning.units[n] for n in chosen])

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)

    def padded(self, points: np.ndarray, filler: float = 0.0) -> np.ndarray:
        full = np.full((len(points), self.whole.dim), filler)
        for column, axis in zip(points.T, self.chosen, strict=True):
            full[:, axis] = column
        return full

    def is_valid(self, points: np.ndarray) -> np.ndarray:
        return self.whole.is_valid(self.padded(points))[:, self.chosen]

    def place_queries(self, chunks: Iterable[Chunk], workers: int = 1) -> Targets:
        return self.whole.place_queries((own._replace(points=self.padded(own.points)) for own in chunks), workers)

    def boxes(self, low: Chunk, high: Chunk) -> Any:
        sides = [(low, -np.inf), (high, np.inf)]
        return self.whole.boxes(*(side._replace(points=self.padded(side.points, end)) for side, end in sides))

    def metric(self, p: float | None, tiny: bool = False) -> Metric:
        metric = self.whole.metric(p, tiny)
        if p is None:
            return metric
        scale = np.zeros(self.whole.dim)
        scale[self.chosen] = metric.scale[self.chosen] if metric.scaled else 1
        return metric._replace(scaled=Fixed(True), scale=scale)

    def narrowed(self, metric: Metric) -> Metric:
        """Return the same metric for points that lack the ignored axes."""
        kept = sorted(self.chosen)
        period, scale = metric.period[kept] if metric.periodic else metric.period, metric.scale[kept]
        return metric._replace(
            dim=fixed_dim(len(kept)), period=period, scaled=Fixed(bool((scale != 1).any())), scale=scale
        )

    def require_same(self, other: _ProjectedSpace) -> None:
        self.whole.require_same(other.whole)


class Projection(View):
    def __init__(self, whole: View, chosen: list[int]) -> None:
        vars(self).update(vars(whole))
        vars(self).pop("scope", None)
        space: Any = _ProjectedSpace(whole.space, chosen)
        self.whole, self.space, self.chosen = whole, space, chosen
        self.probes, self.column_orders = {}, {}
        self.ignored = [axis for axis in range(whole.space.dim) if axis not in chosen]
        self.cache = whole.recent("projections", KEPT_PROJECTIONS).get(tuple(self.ignored), dict)

    @functools.cached_property
    def scope(self) -> Scope:
        if "scope" not in self.cache:
            self.cache["scope"] = flattened(self, self.whole.scope)
        return self.cache["scope"]


def along(view: View, axes: Any) -> View:
    """Return the view that measures along `axes`, which are names or numbers, or all if that is None."""
    if axes is None:
        return view
    if view.space.name != "flat":
        raise ArgumentError("axes", f"works only in flat space, but the index is in the {view.space.name} space")
    listed = axes.split(",") if isinstance(axes, str) else list(axes) if isinstance(axes, Iterable) else [axes]
    chosen = [_axis_number(view.space.axes, axis) for axis in listed]
    if not chosen or len(set(chosen)) < len(chosen) or isinstance(axes, set | frozenset):
        raise ArgumentError("axes", f"must list one or more different coordinates in order, not {show(axes)}")
    return view if chosen == list(range(view.space.dim)) else Projection(view, chosen)


def _axis_number(names: list[str], axis: Any) -> int:
    if isinstance(axis, str):
        alike = [name for name in names if axis_of(name) == axis_of(axis)]
        if axis in names or len(alike) == 1:
            return names.index(axis if axis in names else alike[0])
    if str(axis) in map(str, range(len(names))):
        return int(axis)
    raise ArgumentError("axes", f"names {show(axis)}, but the coordinates are {listing(names)}")


def unprojected(view: View) -> View:
    return view.whole if isinstance(view, Projection) else view


def ignored_axes(view: View) -> list[int]:
    return view.ignored if isinstance(view, Projection) else []


def measured_axes(view: View) -> list[int]:
    """Return the axes that queries have, in their order."""
    return view.chosen if isinstance(view, Projection) else list(range(view.space.dim))


def narrowed(view: View, metric: Metric, queries: np.ndarray) -> tuple[Metric, np.ndarray]:
    """Return a metric and placed queries without the ignored axes."""
    if not isinstance(view, Projection):
        return metric, queries
    space: Any = view.space
    return space.narrowed(metric), without_ignored(view, queries)


def without_ignored(view: View, points: np.ndarray) -> np.ndarray:
    if not ignored_axes(view):
        return points
    kept = sorted(measured_axes(view))
    narrow = np.empty((len(points), len(kept)))
    for column, axis in enumerate(kept):  # quicker than indexing by the list
        narrow[:, column] = points[:, axis]
    return narrow


def masked_scope(view: View, masks: Sequence[np.ndarray]) -> Scope:
    """Return the view's trees with just the slots in each segment's `masks`."""
    trees = list(map(Segment.masked_tree, view.segments, masks, strict=True))
    return flattened(view, Scope(view.segments, trees, sum(map(count_open, masks))))


def flattened(view: View, scope: Scope) -> Scope:
    """Return the trees with no extent along the ignored axes.

    An absent child has infinite bounds, and the factor 0 would turn those into NaN.
    """
    if not (ignored := ignored_axes(view)):
        return scope
    trees = []
    for segment, tree in zip(scope.segments, scope.trees, strict=True):
        boxes = segment.nodes(slice(None))[0].copy()
        boxes[:, ignored] = 0
        trees.append(tree._replace(boxes=boxes))
    return Scope(scope.segments, trees, scope.points)
