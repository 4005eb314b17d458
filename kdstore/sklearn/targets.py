"""Estimators that learn targets. Those are stored in the index, and held in memory by id, for quick predictions."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import (
    ClassifierMixin,
    MultiOutputMixin,
    RegressorMixin,
)
from sklearn.utils import Tags, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import validate_data

from kdstore.common import options
from kdstore.common.messages import listing, show
from kdstore.common.names import unclashed
from kdstore.errors import InputError, UnknownKeyError
from kdstore.index import Index
from kdstore.query import voting
from kdstore.sklearn.metrics import Columns
from kdstore.sklearn.neighbors import NeighborsEstimator

Weights = str | Callable[[np.ndarray], np.ndarray] | None


class Predictor(MultiOutputMixin, NeighborsEstimator):
    weights: Weights
    column: str

    def _check_targets(self, y: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _learn(self, outputs: list[np.ndarray], adding: bool) -> None:
        """Hold each output's targets, after the known ones if `adding`."""
        raise NotImplementedError

    def fit(self, X: Any, y: Any) -> Self:
        """Build the index. A file at `path` is replaced only if this estimator made it, or with `overwrite`."""
        self._check_params()
        self._weighting()
        with self._fitting() as overwrite:
            X, y = validate_data(self, X, y, multi_output=True)
            columns = self._columns(y := self._check_targets(y))
            self._build(X, _widened(columns), overwrite)
        self._names, self._is_flat = list(columns), y.ndim == 1
        self._learn(list(columns.values()), adding=False)
        return self

    def partial_fit(self, X: Any, y: Any) -> Self:
        """Append rows to the index, or build it if there is none."""
        if not self.__sklearn_is_fitted__():
            return self.fit(X, y)
        self._fitted()
        X, y = validate_data(self, X, y, multi_output=True, reset=False)
        outputs = list(self._columns(self._check_targets(y)).values())
        if len(outputs) != len(self._names):
            raise InputError(f"y has {len(outputs)} outputs, but the estimator was fitted with {len(self._names)}")
        self._check_addition(outputs)
        if self._append(X, _widened(dict(zip(self._names, outputs, strict=True)))):
            self._learn(outputs, adding=True)
        return self

    def _check_addition(self, outputs: list[np.ndarray]) -> None:
        """Refuse, before they are stored, targets that can't join the known ones."""

    def _stem(self, features: Sequence[str]) -> str:
        """Return the targets' name in the index: `column`, prefixed if a feature has taken that."""
        stems = [re.sub(r"_\d+\Z", "", feature) for feature in features]  # several outputs are numbered
        return unclashed(self.column, {*features, *stems})

    def _columns(self, y: np.ndarray) -> Columns:
        stem = self._stem(getattr(self, "feature_names_in_", ()))
        return {stem: y} if y.ndim == 1 else {f"{stem}_{i}": output for i, output in enumerate(y.T)}

    def _read_targets(self, index: Index) -> None:
        stem = self.column if self.column in index.columns else self._stem(index.layout.names or ())
        numbered = itertools.takewhile(index.columns.__contains__, (f"{stem}_{i}" for i in itertools.count()))
        names = [stem] if stem in index.columns else list(numbered)
        if not names:
            raise UnknownKeyError(
                f"the index has no column {show(self.column)}; set column= to one of {listing(index.columns)}"
            )
        outputs: Columns = {}
        for rows in index.iter_records():
            for name in names:
                if np.ma.is_masked(values := rows[name]) or (values != values).any():
                    raise InputError(f"{show(name)} has missing values; Index.classify and Index.regress allow those")
                if name not in outputs:  # deleted ids are never looked up, so any real value will do for them
                    outputs[name] = np.full(index.next_id, values[0], values.dtype)
                outputs[name][rows.ids] = values
        self._learn([outputs.get(name, np.zeros(index.next_id)) for name in names], adding=False)
        self._names, self._is_flat = names, names == [stem]

    def _weighting(self) -> str | Callable[[np.ndarray], np.ndarray]:
        weights = "uniform" if self.weights is None else self.weights
        return weights if callable(weights) else options.choice("weights", weights, voting.WEIGHTS)


def _widened(columns: Columns) -> Columns:
    """Return columns in types that later batches will fit too."""
    wide = {"i": np.int64, "u": np.int64, "f": np.float64}
    return {
        name: y.astype(wide[y.dtype.kind]) if y.dtype.kind in wide and y.itemsize < 8 else y
        for name, y in columns.items()
    }


def _union(*labels: np.ndarray) -> np.ndarray:
    """Return the distinct labels, ascending. An empty array has no say in their type."""
    return np.unique(np.concatenate([some for some in labels if len(some)] or labels[-1:]))


def _check_same_kind(classes: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
    for known, labels in zip(classes, outputs, strict=True):
        if len(known):
            unique_labels(known[:1], labels[:1])  # refuses a mix of text and numbers


def _declared(classes: Any, y: np.ndarray) -> list[np.ndarray]:
    """Return the `classes` of `partial_fit` as an array for each output, having checked that they suit `y`."""
    outputs = list(y.T) if y.ndim == 2 else [y.reshape(-1)]
    items = list(classes) if np.iterable(classes) else [classes]
    is_nested = len(items) > 0 and np.ndim(items[0]) > 0
    declared = [np.unique(labels) for labels in (items if is_nested else [items] * len(outputs))]
    if len(declared) != len(outputs):
        raise InputError(f"classes has {len(declared)} lists of labels; give one for each of {len(outputs)} outputs")
    _check_same_kind(declared, outputs)
    return declared


class Classifier(ClassifierMixin, Predictor):
    _FITTED = (*Predictor._FITTED, "classes_", "outputs_2d_")

    def _check_targets(self, y: np.ndarray) -> np.ndarray:
        y = column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y
        check_classification_targets(y)
        return y

    def _check_addition(self, outputs: list[np.ndarray]) -> None:
        _check_same_kind(self._classes, outputs)

    def _learn(self, outputs: list[np.ndarray], adding: bool) -> None:
        every_classes, every_votes = [], []
        for output, labels in enumerate(outputs):
            seen, votes = np.unique(labels, return_inverse=True)
            known = self._classes[output] if adding else seen[:0]
            declared = self.declared_classes_[output] if hasattr(self, "declared_classes_") else seen[:0]
            classes = _union(known, declared, seen)
            if len(classes) > len(seen):
                votes = classes.searchsorted(seen)[votes]
            if len(known):
                earlier = self._votes[output]
                earlier = earlier if len(classes) == len(known) else classes.searchsorted(known)[earlier]
                votes = np.concatenate([earlier, votes])
            every_classes.append(classes)
            every_votes.append(votes.astype(np.min_scalar_type(len(classes))))
        self._classes: list[np.ndarray] = every_classes
        self._votes: list[np.ndarray] = every_votes  # each id's place among the classes
        self.outputs_2d_ = len(outputs) > 1
        self.classes_ = every_classes if self.outputs_2d_ else every_classes[0]

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Append rows to the index, or build it if there is none.

        `classes` are labels to have in `classes_` even if no row has them yet: for several outputs, a list for each.
        Other labels are welcome too.
        """
        declared = None if classes is None else _declared(classes, np.asarray(y))
        super().partial_fit(X, y)
        if declared is not None:
            before = getattr(self, "declared_classes_", declared)
            self.declared_classes_: list[np.ndarray] = list(map(_union, before, declared, strict=True))
            self._learn([known[:0] for known in self._classes], adding=True)
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class Regressor(RegressorMixin, Predictor):
    def _check_targets(self, y: np.ndarray) -> np.ndarray:
        return y.astype(np.float64)

    def _learn(self, outputs: list[np.ndarray], adding: bool) -> None:
        if any(values.dtype.kind not in "biuf" for values in outputs):
            raise InputError(f"regression needs numbers, but {show(self.column)} holds none; use a classifier")
        values = np.array(outputs, np.float64)
        self._values: np.ndarray = np.hstack([self._values, values]) if adding else values
