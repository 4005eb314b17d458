"""The estimators: their parameters, and what each makes of a row's neighbours."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from kdstore.common import options
from kdstore.errors import InputError
from kdstore.index import Path
from kdstore.query import voting
from kdstore.sklearn import ballots
from kdstore.sklearn.metrics import live_ids
from kdstore.sklearn.neighbors import MODES, ByCount, ByRadius, Graph, Unsupervised
from kdstore.sklearn.targets import Classifier, Predictor, Regressor, Weights


class NearestNeighbors(ByCount, ByRadius, Unsupervised):
    """Finds neighbours by count or by radius. `path` and `overwrite` are as in `KNeighborsClassifier`."""

    def __init__(
        self,
        *,
        n_neighbors: int = 5,
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: str = "minkowski",
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        path: Path | None = None,
        overwrite: bool = False,
    ) -> None:
        self.n_neighbors, self.radius, self.algorithm, self.leaf_size = n_neighbors, radius, algorithm, leaf_size
        self.p, self.metric, self.metric_params, self.n_jobs = p, metric, metric_params, n_jobs
        self.path, self.overwrite = path, overwrite


class _CountPredictor(ByCount, Predictor):
    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: Weights = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float = 2,
        metric: str = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        path: Path | None = None,
        overwrite: bool = False,
        column: str = "target",
    ) -> None:
        self.n_neighbors, self.weights, self.algorithm, self.leaf_size = n_neighbors, weights, algorithm, leaf_size
        self.p, self.metric, self.metric_params, self.n_jobs = p, metric, metric_params, n_jobs
        self.path, self.overwrite, self.column = path, overwrite, column

    def _voters(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids of each row's neighbours, and their weights."""
        (distances, ids), weighting = self.kneighbors(X), self._weighting()
        if not callable(weighting):
            return ids, voting.weigh(distances, np.ones(ids.shape, bool), weighting)
        weights = np.asarray(weighting(distances), float)
        if weights.shape != ids.shape or not (weights >= 0).all() or not weights.any(axis=1).all():
            raise InputError(
                f"the weights function must return an array of the distances' shape, {ids.shape}, "
                "with nothing negative or NaN, and some weight in each row"
            )
        return ids, voting.settle(weights)


class KNeighborsClassifier(_CountPredictor, Classifier):
    """Predicts by a vote of the nearest training points, with the parameters of scikit-learn's class.

    `algorithm` and `leaf_size` have no effect. With `path`, the index is kept in that file, with the labels in
    `column`, and an estimator given the same `path` predicts without being fitted. Clones are always in memory.
    """

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's label. A tied vote goes to the smallest. With None, predict each training point."""
        ids, weights = self._voters(X)
        labels = [
            classes[voting.elect(votes.take(ids), weights, len(classes))]
            for classes, votes in zip(self._classes, self._votes, strict=True)
        ]
        return np.column_stack(labels) if self.outputs_2d_ else labels[0]

    def predict_proba(self, X: Any) -> np.ndarray | list[np.ndarray]:
        """Return each class's share of the vote, in the order of `classes_`; for several outputs, a list of those."""
        ids, weights = self._voters(X)
        shares = [
            voting.shares(votes.take(ids), weights, len(classes))
            for classes, votes in zip(self._classes, self._votes, strict=True)
        ]
        return shares if self.outputs_2d_ else shares[0]


class KNeighborsRegressor(_CountPredictor, Regressor):
    """Predicts the mean target of the nearest training points. The parameters are `KNeighborsClassifier`'s."""

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's mean. With None, predict each training point from the others."""
        ids, weights = self._voters(X)
        means = [voting.average(values.take(ids), weights) for values in self._values]
        return means[0] if self._is_flat else np.column_stack(means)


class RadiusNeighborsClassifier(ByRadius, Classifier):
    """Predicts by a vote of the training points within `radius`. The other parameters are `KNeighborsClassifier`'s.

    A row with no neighbours gets `outlier_label`: a label, one for each output, or "most_frequent". With None,
    such a row is refused.
    """

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: Weights = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float = 2,
        metric: str = "minkowski",
        outlier_label: Any = None,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        path: Path | None = None,
        overwrite: bool = False,
        column: str = "target",
    ) -> None:
        self.radius, self.weights, self.algorithm, self.leaf_size = radius, weights, algorithm, leaf_size
        self.p, self.metric, self.metric_params, self.n_jobs = p, metric, metric_params, n_jobs
        self.path, self.overwrite, self.column = path, overwrite, column
        self.outlier_label = outlier_label

    def fit(self, X: Any, y: Any) -> Self:
        """Build the index. A file at `path` is replaced only if this estimator made it, or with `overwrite`."""
        super().fit(X, y)
        self._outlier_labels()
        return self

    @property
    def outlier_label_(self) -> list[Any] | None:
        """Each output's label for a row with no neighbours."""
        self._fitted()
        return self._outlier_labels()

    def _outlier_labels(self) -> list[Any] | None:
        if self.outlier_label is None:
            return None
        if not isinstance(self.outlier_label, str) or self.outlier_label != "most_frequent":
            return ballots.outlier_labels(self.outlier_label, self._classes)
        live = live_ids(self.index_)
        return [
            classes[np.bincount(votes[live]).argmax()]
            for classes, votes in zip(self._classes, self._votes, strict=True)
        ]

    def _shares(self, X: Any) -> list[tuple[np.ndarray, np.ndarray, Any]]:
        """Return, for each output, the classes' shares, the rows in which nobody votes, and the label for those."""
        hits = self._hits(X)
        weights = ballots.weigh(hits, self._weighting())
        outliers = np.flatnonzero(hits.sums(weights) == 0)
        labels = self._outlier_labels() if len(outliers) else [None] * len(self._classes)
        if labels is None:
            raise InputError(
                f"No neighbors found for {len(outliers):,} of the rows, the first being row {outliers[0]}; "
                "use a larger radius, or set outlier_label"
            )
        return [
            (ballots.shares(hits, votes.take(hits.ids), weights, len(classes)), outliers, label)
            for classes, votes, label in zip(self._classes, self._votes, labels, strict=True)
        ]

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's label. A tied vote goes to the smallest. With None, predict each training point."""
        outputs = []
        for (shares, outliers, label), classes in zip(self._shares(X), self._classes, strict=True):
            outputs.append(classes[shares.argmax(axis=1)])
            if len(outliers):
                outputs[-1] = outputs[-1].astype(np.append(classes, label).dtype)  # its text may be longer
                outputs[-1][outliers] = label
        return np.column_stack(outputs) if self.outputs_2d_ else outputs[0]

    def predict_proba(self, X: Any) -> np.ndarray | list[np.ndarray]:
        """Return each class's share of the vote, in the order of `classes_`; for several outputs, a list of those."""
        outputs = []
        for (shares, outliers, label), classes in zip(self._shares(X), self._classes, strict=True):
            if len(outliers):
                shares[outliers] = is_label = classes == label
                if not is_label.any():
                    warnings.warn(f"Outlier label {label} is not in training classes, so it has no share", stacklevel=2)
            outputs.append(shares)
        return outputs if self.outputs_2d_ else outputs[0]


class RadiusNeighborsRegressor(ByRadius, Regressor):
    """Predicts the mean target of the training points within `radius`. See `KNeighborsClassifier` for the rest."""

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: Weights = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float = 2,
        metric: str = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        path: Path | None = None,
        overwrite: bool = False,
        column: str = "target",
    ) -> None:
        self.radius, self.weights, self.algorithm, self.leaf_size = radius, weights, algorithm, leaf_size
        self.p, self.metric, self.metric_params, self.n_jobs = p, metric, metric_params, n_jobs
        self.path, self.overwrite, self.column = path, overwrite, column

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's mean, or NaN if it has no neighbours. With None, predict each training point."""
        hits = self._hits(X)
        weights = ballots.weigh(hits, self._weighting())
        if not (totals := hits.sums(weights)).all():
            warnings.warn(
                "One or more samples have no neighbors within specified radius; predicting NaN.", stacklevel=2
            )
            totals[totals == 0] = np.nan
        means = [hits.sums(values.take(hits.ids) * weights) / totals for values in self._values]
        return means[0] if self._is_flat else np.column_stack(means)


class _Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Unsupervised):
    mode: str

    @property
    def _n_features_out(self) -> int:
        return self._fitted().next_id

    def _check_params(self) -> None:
        super()._check_params()
        options.choice("mode", self.mode, MODES)


class KNeighborsTransformer(ByCount, _Transformer):
    """Turns rows into a sparse graph of their neighbours, for estimators that take `metric="precomputed"`.

    `path` and `overwrite` are as in `KNeighborsClassifier`.
    """

    def __init__(
        self,
        *,
        mode: str = "distance",
        n_neighbors: int = 5,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: str = "minkowski",
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        path: Path | None = None,
        overwrite: bool = False,
    ) -> None:
        self.mode, self.n_neighbors, self.algorithm, self.leaf_size = mode, n_neighbors, algorithm, leaf_size
        self.p, self.metric, self.metric_params, self.n_jobs = p, metric, metric_params, n_jobs
        self.path, self.overwrite = path, overwrite

    def transform(self, X: Any) -> Graph:
        """Return the graph. Distances come with one more neighbour, since a training point is its own nearest."""
        count = self.n_neighbors + 1 if self.mode == "distance" else self.n_neighbors
        return self.kneighbors_graph(X, count, self.mode)


class RadiusNeighborsTransformer(ByRadius, _Transformer):
    """Like `KNeighborsTransformer`, but the graph holds the neighbours within `radius`."""

    def __init__(
        self,
        *,
        mode: str = "distance",
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: str = "minkowski",
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        path: Path | None = None,
        overwrite: bool = False,
    ) -> None:
        self.mode, self.radius, self.algorithm, self.leaf_size = mode, radius, algorithm, leaf_size
        self.p, self.metric, self.metric_params, self.n_jobs = p, metric, metric_params, n_jobs
        self.path, self.overwrite = path, overwrite

    def transform(self, X: Any) -> Graph:
        """Return the graph, with each row's neighbours nearest first."""
        return self.radius_neighbors_graph(X, mode=self.mode, sort_results=True)
