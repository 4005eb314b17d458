"""The answers about neighbourhoods that an `Index` gives. They share the arguments of its queries, and these:

- `k`, `radius`: a neighbourhood is the `k` nearest points, those within `radius`, or the `k` nearest within it.
- `points=None`: every live point, in id order. `where` limits only the neighbours.
- `store`: with `points=None`, write the answers as columns in one commit, and return the number of rows.
- `progress`: is called with a `Progress` now and then.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from kdstore.answers import delivery
from kdstore.answers.aggregates import Aggregate
from kdstore.answers.clusters import Clusters, label_type
from kdstore.answers.density import Density
from kdstore.answers.neighbourhoods import Answer, Columns, Neighbourhoods
from kdstore.answers.pair_counts import count_pairs, edges_of
from kdstore.answers.shapes import LocalShape, feature_names, normal_axes, shapes_of
from kdstore.answers.thinning import thin
from kdstore.changes.calls import Callback, Changes, with_progress
from kdstore.changes.new_values import NewValues
from kdstore.common.messages import show
from kdstore.errors import ArgumentError, InputError
from kdstore.filter.projection import along
from kdstore.filter.selection import Where
from kdstore.query.asking import open_queries
from kdstore.query.calls import Axes, Distance, Searches, views_along
from kdstore.query.numbers import masked
from kdstore.query.pairs import PairsRequest
from kdstore.view import View

Plan = Callable[[View], tuple[Neighbourhoods, Answer]]
Naming = Callable[[Columns], Columns]


class Answers(Searches, Changes):
    def aggregate(
        self,
        points: Any,
        column: str | None,
        how: str,
        *,
        k: int | None = None,
        radius: Distance | None = None,
        weights: str = "uniform",
        power: float = 1,
        include_self: bool = True,
        store: str | None = None,
        p: float = 2,
        coords: Any = None,
        skip_invalid: bool = False,
        where: Where = None,
        axes: Axes = None,
        workers: int | None = None,
        progress: Callback = None,
    ) -> Any:
        """Return the count, sum, mean, min, max or std of a column, a coordinate or "distance" in each neighbourhood.

        Missing values are left out, and the result is masked where that leaves none.
        `weights="distance"` weighs by 1 / distance ** `power`, and neighbours at distance 0 then share all the weight.
        """

        def plan(view: View) -> tuple[Neighbourhoods, Answer]:
            near = Neighbourhoods(along(view, axes), k, radius, p, where, workers, include_self)
            return near, Aggregate(near, column, how, weights, power, self._budget)

        return self._one_column(plan, points, coords, skip_invalid, store, progress)

    def density(
        self,
        points: Any,
        bandwidth: Distance,
        *,
        kernel: str = "gaussian",
        weights: str | None = None,
        rtol: float = 1e-6,
        store: str | None = None,
        p: float = 2,
        coords: Any = None,
        skip_invalid: bool = False,
        where: Where = None,
        axes: Axes = None,
        workers: int | None = None,
        progress: Callback = None,
    ) -> Any:
        """Return the kernel density at each query, low by `rtol` of itself at most. `weights` names a column."""

        def plan(view: View) -> tuple[Neighbourhoods, Answer]:
            density = Density(along(view, axes), bandwidth, kernel, weights, rtol, p, where, workers, self._budget)
            return density.near, density

        return self._one_column(plan, points, coords, skip_invalid, store, progress)

    def local_shape(
        self,
        points: Any = None,
        *,
        k: int | None = None,
        radius: Distance | None = None,
        include_self: bool = True,
        store: str | Iterable[str] | None = None,
        p: float = 2,
        coords: Any = None,
        skip_invalid: bool = False,
        where: Where = None,
        workers: int | None = None,
        progress: Callback = None,
    ) -> Any:
        """Return a `LocalShape`, from each neighbourhood's covariance. `store` lists which of its features to keep."""
        axes = normal_axes(self._view)

        def plan(view: View) -> tuple[Neighbourhoods, Answer]:
            near = Neighbourhoods(view, k, radius, p, where, workers, include_self)
            return near, functools.partial(shapes_of, near)

        if store is None:
            return LocalShape(**self._answered(plan, points, coords, skip_invalid, progress), axes=axes)
        features = feature_names(store, "store")
        return self._stored(plan, points, lambda own: LocalShape(**own, axes=axes).columns(features), progress)

    def count_pairs(
        self,
        edges: Any,
        other: Searches | None = None,
        *,
        weights: Any = None,
        p: float = 2,
        where: Where = None,
        other_where: Where = None,
        axes: Axes = None,
        workers: int | None = None,
        progress: Callback = None,
    ) -> np.ndarray:
        """Count the `pairs` in each bin `edges[i] < distance <= edges[i + 1]`, or add the products of their weights.

        `weights` is a column's name or a number for each id. With `other`, it may be a pair of those, or of None.
        """
        distances = edges_of(self._view.space, edges)
        request = PairsRequest(
            *views_along(self, other, axes), float(distances[-1]), p, where, other_where, workers, sort=False
        )
        return count_pairs(request, distances, weights, self._budget, self._teller(progress))

    def cluster(
        self,
        radius: Distance,
        min_points: int = 1,
        *,
        store: str | None = None,
        p: float = 2,
        where: Where = None,
        axes: Axes = None,
        workers: int | None = None,
        progress: Callback = None,
    ) -> Any:
        """Return DBSCAN's labels in id order, numbered by each cluster's lowest id. Noise is -1.

        A point with `min_points` within `radius`, itself included, is a core point. Any other joins the nearest core
        point within `radius`. Points that fail `where` take no part, and are noise.
        """
        tell = self._teller(progress)
        if store is not None:
            name = _column_name(store)

            def work(view: View) -> NewValues:
                labels = Clusters(along(view, axes), radius, min_points, p, where, workers).labels(tell)
                pieces = ((held, {name: own}) for held, own in labels)
                return delivery.as_new_values(view, pieces, {name: np.empty(0, label_type(view))}, self._budget)

            return self._store_pieces(work, progress)
        view = self._view
        labels, done = np.empty(view.live, label_type(view)), 0
        for _, own in Clusters(along(view, axes), radius, min_points, p, where, workers).labels(tell):
            labels[done : done + len(own)] = own
            done += len(own)
        return labels

    def thin(
        self,
        radius: Distance,
        *,
        p: float = 2,
        where: Where = None,
        axes: Axes = None,
        workers: int | None = None,
        progress: Callback = None,
    ) -> np.ndarray:
        """Return the ids kept by taking points in id order, and skipping each within `radius` of one that is kept."""
        return thin(along(self._view, axes), radius, p, where, workers, self._teller(progress))

    def _teller(self, progress: Callback) -> delivery.Tell:
        return with_progress(self._budget, progress).progress

    def _one_column(
        self, plan: Plan, points: Any, coords: Any, skip_invalid: Any, store: Any, progress: Callback
    ) -> Any:
        if store is None:
            [values] = self._answered(plan, points, coords, skip_invalid, progress).values()
            return masked(np.asarray(values))[()]
        name = _column_name(store)
        return self._stored(plan, points, lambda own: {name: masked(*own.values())}, progress)

    def _answered(self, plan: Plan, points: Any, coords: Any, skip_invalid: Any, progress: Callback) -> Columns:
        view, tell = self._view, self._teller(progress)
        near, answer = plan(view)
        if points is None:
            return delivery.in_id_order(view, delivery.told(near.of_stored(answer), view, tell), near.nowhere(answer))
        source = open_queries(near.view, points, coords, skip_invalid)
        columns = delivery.joined(near.around(source, answer), source.rows, tell)
        return {name: values[0] for name, values in columns.items()} if source.single else columns

    def _stored(self, plan: Plan, points: Any, named: Naming, progress: Callback) -> int:
        if points is not None:
            raise InputError("store is for the stored points, which points=None asks about")

        def work(view: View) -> NewValues:
            near, answer = plan(view)
            pieces = delivery.told(near.of_stored(answer), view, self._teller(progress))
            unit = answer.unit if isinstance(answer, Aggregate) else None
            return delivery.as_new_values(
                view, ((held, named(own)) for held, own in pieces), named(near.nowhere(answer)), self._budget, unit
            )

        return self._store_pieces(work, progress)

    def _store_pieces(self, work: Callable[[View], NewValues], progress: Callback) -> int:
        """Work on the newest commit, under the writer's lock, so that the answers belong to the rows that get them."""
        tell = self._teller(progress)
        # An update sorts pieces as they come, and two stages can't share one progress bar.
        budget = self._budget._replace(progress=lambda step: None if step.stage == "sorting" else tell(step))
        with self._changing(progress) as (transaction, _):
            return transaction.update(work(transaction.seeing_all()), None, budget)


def _column_name(store: Any) -> str:
    if not isinstance(store, str) or not store:
        raise ArgumentError("store", f"must be the name of a column, not {show(store)}")
    return store
