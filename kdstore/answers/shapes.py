"""`local_shape`: what the covariance of each neighbourhood says about it."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from kdstore.answers.delivery import table_of
from kdstore.answers.neighbourhoods import Balls, Columns, Lists, Neighbourhoods
from kdstore.common import options
from kdstore.errors import ArgumentError, InputError, import_extra
from kdstore.kernels import calls
from kdstore.kernels.arguments import MOMENT_FIELDS, SMALLEST_ORDINARY, Moments
from kdstore.system.threads import share_out
from kdstore.tree.search.ranges import RangeSearch
from kdstore.view import View

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

FEATURES = ("counts", "eigenvalues", "normals", "linearity", "planarity", "sphericity", "verticality")


@dataclass(frozen=True, eq=False)
class LocalShape:
    """Each query's `counts` of points, their covariance's `eigenvalues`, largest first, and its unit `normals`.

    All but the counts are NaN with fewer points than dimensions. In 2-D, the third eigenvalue counts as 0.
    """

    counts: np.ndarray
    eigenvalues: np.ndarray
    normals: np.ndarray
    axes: tuple[str, ...]  # of the normals

    def _share(self, first: int) -> np.ndarray:
        """Return the step down from one eigenvalue to the next, over the largest."""
        values = self.eigenvalues
        upper, lower = (values[..., rank] if rank < len(self.axes) else 0.0 for rank in (first, first + 1))
        with np.errstate(invalid="ignore"):
            return (upper - lower) / values[..., 0]

    @property
    def linearity(self) -> np.ndarray:
        return self._share(0)

    @property
    def planarity(self) -> np.ndarray:
        return self._share(1)

    @property
    def sphericity(self) -> np.ndarray:
        return self._share(2)

    @property
    def verticality(self) -> np.ndarray:
        return 1 - self.normals[..., -1]

    def columns(self, features: Iterable[str] = FEATURES) -> Columns:
        """Return some features as flat columns, under the names that `store` gives them."""
        names = {
            "eigenvalues": [f"eigenvalue_{rank + 1}" for rank in range(len(self.axes))],
            "normals": [f"normal_{axis}" for axis in self.axes],
        }
        columns: Columns = {}
        for feature in feature_names(features, "features"):
            own = names.get(feature, [feature])
            columns.update(zip(own, np.reshape(getattr(self, feature), (-1, len(own))).T, strict=True))
        return columns

    def to_arrow(self, features: Iterable[str] = FEATURES) -> "pa.Table":
        return table_of(self.columns(features))

    def to_pandas(self, features: Iterable[str] = FEATURES) -> "pd.DataFrame":
        return import_extra("pandas", "pandas").DataFrame(self.columns(features))


def feature_names(features: Any, argument: str) -> list[str]:
    listed = [features] if isinstance(features, str) or not isinstance(features, Iterable) else list(features)
    if not listed:
        raise ArgumentError(argument, f"must name one or more of {', '.join(FEATURES)}")
    return [options.choice(argument, feature, FEATURES) for feature in listed]


def normal_axes(view: View) -> tuple[str, ...]:
    """Return the names of a normal's components, if the index can have shapes."""
    space = view.space
    if view.scope.tiny and 0 < view.scope.extent < SMALLEST_ORDINARY:
        raise InputError(f"the points span only {view.scope.extent:g}, so their covariance is too small for a float")
    if space.dim not in (2, 3):
        raise InputError(f"local_shape is for 2 or 3 dimensions, but the index has {space.dim}")
    return tuple(space.axes if space.coordinate_columns else "xyz"[: space.dim])


def _tree_points(view: View, ids: np.ndarray, workers: int) -> np.ndarray:
    """Return the points with some ids as the trees hold them, or NaN."""
    held = view.locate(ids, workers)
    if held and len(held[0].slots) == len(ids):
        return held[0].segment.points_at(held[0].slots, workers)
    points = np.full((len(ids), view.space.tree_dim), np.nan)
    for segment, positions, slots in held:
        points[positions] = segment.points_at(slots, workers)
    return points


def shapes_of(neighbourhoods: Neighbourhoods, near: Balls | Lists) -> Columns:
    view, size = neighbourhoods.view, len(near.queries)
    moments = Moments(getattr(view.space, "latitude_axis", 0), np.zeros((size, MOMENT_FIELDS)))
    if isinstance(near, Lists):
        points = _tree_points(view, near.ids.reshape(-1), near.workers)
        gather = calls.moments_of_lists(near.metric, near.ids.shape[1], moments, queries=near.queries, points=points)
        share_out(lambda: gather, size, near.workers, grain=256)
    else:
        RangeSearch(neighbourhoods.selection.scope(), *near).run(
            functools.partial(calls.moments_of_ranges, moments=moments), sums=[moments.sums]
        )
    eigenvalues, normals = np.empty((2, size, view.space.dim))
    decompose = calls.decompose(moments.sums, eigenvalues=eigenvalues, normals=normals)
    share_out(lambda: decompose, size, near.workers, grain=1024)
    return {"counts": moments.sums[:, 0].astype(np.int64), "eigenvalues": eigenvalues, "normals": normals}
