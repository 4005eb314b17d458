"""An estimator whose fitted state is an index: making it, reopening it, adding to it and copying it."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import numpy as np
from joblib import effective_n_jobs
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

import kdstore
from kdstore.common.urls import is_url, without_secrets
from kdstore.errors import IndexExistsError, KDStoreError, MissingFileError, StaleIndexError
from kdstore.index import Index, Path
from kdstore.remote.address import refuse_url
from kdstore.sklearn import metrics
from kdstore.sklearn.metrics import Columns


class StoredEstimator(BaseEstimator):
    path: Path | None
    overwrite: bool
    n_jobs: int | None
    metric: str

    # What an estimator learns by opening its file.
    _FITTED: ClassVar[tuple[str, ...]] = ("index_", "n_features_in_", "n_samples_fit_", "feature_names_in_")
    _is_fitting = False
    _sought: tuple[str, str] | None = None  # the path and revision of a pickled model's index, until that is found

    @classmethod
    def open(cls, path: Path, **params: Any) -> Self:
        """Return an estimator that is fitted to the index at `path`. The file holds data, not parameters."""
        estimator = cls(path=path, **params)
        estimator._attach(kdstore.open(path))
        return estimator

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """A URL comes without its secrets, since these are what scikit-learn prints and experiment trackers record."""
        return super().get_params(deep) | {"path": _shown(self.path)}

    def __sklearn_clone__(self) -> Self:
        # Clones are fitted to other data, often at the same time, so they can't share a file.
        return super().__sklearn_clone__().set_params(path=None)

    def __sklearn_is_fitted__(self) -> bool:
        if "index_" in vars(self) or self._sought is not None:
            return True
        return self.path is not None and _may_exist(self.path)

    def __getattr__(self, name: str) -> Any:
        """Open the file for a fitted attribute. Scorers and pipelines read those before they call any method."""
        is_unopened = "path" in vars(self) and "index_" not in vars(self) and not self._is_fitting
        if name in self._FITTED and is_unopened and self.__sklearn_is_fitted__():
            try:
                self._fitted()
            except KDStoreError as error:  # `hasattr` must still answer
                raise AttributeError(f"{type(self).__name__} has no {name}: {error}") from error
        return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in super().__getstate__().items() if name != "_own_commit"}
        state["path"] = _shown(self.path)
        if "index_" in state and self.index_.path is not None:
            # An `Index` would fail to load once its file has moved, and take the whole pipeline with it.
            state["_sought"] = self.index_.path, _revision(state.pop("index_"))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._sought is not None:
            with contextlib.suppress(KDStoreError):  # using the estimator tries again, and says what to do
                self._find(*self._sought)

    @property
    def _workers(self) -> int:
        return int(effective_n_jobs(self.n_jobs))

    def _fitted(self) -> Index:
        """Return the index, having opened it or caught up with changes that were made through `index_`."""
        if self._sought is not None:
            self._find(*self._sought)
        if "index_" not in vars(self):
            check_is_fitted(self)
            self._attach(kdstore.open(os.fspath(self.path or "")))
        elif self.index_.next_id != self.n_samples_fit_:
            self._attach(self.index_)
        return self.index_

    def _find(self, pickled_path: str, revision: str) -> None:
        """Open the very commit that was pickled: at `path`, as seen from the working folder, or where it was then."""
        given = os.fspath(self.path or pickled_path)
        places = list(dict.fromkeys([given if is_url(given) else os.path.abspath(given), pickled_path]))
        advice = "say where it is with set_params(path=...), or in a pipeline with set_params(<step>__path=...)"
        failures: list[KDStoreError] = []
        for place in filter(_may_exist, places):
            try:
                index = kdstore.open(place)
            except KDStoreError as error:
                failures.append(error)
                continue
            if _revision(index) == revision:
                self.index_: Index = index
                self._sought = None
                return
            failures.append(
                StaleIndexError(
                    f"{index.path} has changed since this estimator was pickled; use it as it is now with "
                    f"{type(self).__name__}.open, or if you have the index as it was, {advice}"
                )
            )
        if failures:
            raise failures[0]
        raise MissingFileError(f"the index of this pickled estimator isn't at {' or '.join(places)}; {advice}")

    def _form(self) -> metrics.RowForm:
        """Return how the index holds its rows. That may not suit a `metric` that was set after the fit."""
        return metrics.checked_form(self.metric, self.index_)

    def _attach(self, index: Index) -> None:
        metrics.checked_form(self.metric, index)
        self._read_targets(index)
        if (names := index.layout.names) not in (None, metrics.UNNAMED_ANGLES):
            self.feature_names_in_ = np.array(names, object)
        self._hold(index)

    def _hold(self, index: Index) -> None:
        self.index_ = index
        self.n_features_in_: int = index.dim
        self.n_samples_fit_: int = index.next_id

    def _read_targets(self, index: Index) -> None:
        """Load what predictions need from the stored columns."""

    @contextlib.contextmanager
    def _fitting(self) -> Iterator[bool]:
        """Become unfitted, so that a failed fit leaves no mix of two. Yields whether `path` may be replaced."""
        refuse_url(self.path)
        may_replace = self.path is None or self.overwrite or not os.path.exists(self.path) or self._owns(self.path)
        if not may_replace:
            raise IndexExistsError(
                f"{self.path} already exists, and fit would discard what it holds; predict from it as it is, "
                "add to it with partial_fit, or pass overwrite=True"
            )
        for name in [name for name in vars(self) if name.endswith("_") and not name.startswith("_")]:
            delattr(self, name)
        self._sought = None
        self._is_fitting = True  # or asking for a fitted attribute would open the file that is being replaced
        try:
            yield self.path is not None and (bool(self.overwrite) or os.path.exists(self.path))
        finally:
            del self._is_fitting

    def _owns(self, path: Path) -> bool:
        """Return whether the file holds what this very object wrote, and nothing else."""
        if not hasattr(self, "_own_commit") or self._own_commit[0].path != os.path.abspath(path):
            return False
        index, contents = self._own_commit
        try:
            index.refresh()
        except KDStoreError:  # it is another index now, or none
            return False
        return (index.next_id, len(index)) == contents

    def _claim(self) -> None:
        self._own_commit: tuple[Index, tuple[int, int]] = self.index_, (self.index_.next_id, len(self.index_))

    def _build(self, points: np.ndarray, columns: Columns, overwrite: bool) -> None:
        names = list(getattr(self, "feature_names_in_", [])) or None
        form = metrics.form_for(self.metric)
        rows, extra = form.rows(points, names)
        index = kdstore.build(
            self.path, **rows, values=columns | extra, space=form.space, workers=self._workers, overwrite=overwrite
        )
        self._hold(index)
        self._claim()

    def _append(self, points: np.ndarray, columns: Columns) -> bool:
        """Add rows, and return whether they directly follow the known ones. Another writer may have come between."""
        index, known = self.index_, self.n_samples_fit_
        rows, extra = self._form().bare_rows(points, index)
        is_own = index.path is not None and self._owns(index.path)
        if index.path is not None:  # it may be read-only, having been opened or unpickled
            index.refresh()  # which refuses a path that now holds another index
            index = kdstore.open(index.path, "r+", workers=self._workers)
        follows = index.append(**rows, values=columns | extra).start == known
        if not follows:
            self._attach(index)
            return False
        self._hold(index)
        if is_own:
            self._claim()
        return True


def _may_exist(path: Path) -> bool:
    return is_url(path) or os.path.exists(path)


def _shown(path: Any) -> Any:
    """Return the very same object if it has no secrets, as `clone` requires."""
    return name if is_url(path) and (name := without_secrets(path)) != path else path


def _revision(index: Index) -> str:
    return index._view.state.revision
