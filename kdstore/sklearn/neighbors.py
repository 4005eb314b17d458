"""scikit-learn's neighbour queries and their parameters, answered by the index."""

import itertools
import math
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.utils.validation import validate_data

from kdstore.common import options
from kdstore.common.messages import show
from kdstore.errors import InputError
from kdstore.sklearn import metrics
from kdstore.sklearn.stored import StoredEstimator

_EXPONENTS = {"euclidean": 2, "l2": 2, "manhattan": 1, "cityblock": 1, "l1": 1, "chebyshev": math.inf}
_EXPONENTS |= dict.fromkeys(metrics.FORMS, 2)
MODES = ("connectivity", "distance")
type Graph = sparse.csr_matrix | sparse.csr_array


class NeighborsEstimator(StoredEstimator):
    algorithm: str
    leaf_size: int
    metric_params: dict[str, Any] | None
    p: float

    def _exponent(self) -> float:
        metric, given = options.choice("metric", self.metric, ("minkowski", *_EXPONENTS)), self.metric_params or {}
        if not isinstance(given, dict) or set(given) - {"p"}:
            raise InputError(f"metric_params may hold only p, not {show(given)}; to weigh features, scale them")
        return options.number("p", _EXPONENTS.get(metric, given.get("p", self.p)), 1)

    @property
    def effective_metric_(self) -> str:
        """The `metric`, or the usual name of a Minkowski metric whose `p` has one."""
        self._fitted()
        names = {1: "manhattan", 2: "euclidean", math.inf: "chebyshev"} if self.metric == "minkowski" else {}
        return names.get(self._exponent(), self.metric)

    @property
    def effective_metric_params_(self) -> dict[str, Any]:
        return {"p": self._exponent()} if self.effective_metric_ == "minkowski" else {}

    def _check_params(self) -> None:
        options.choice("algorithm", self.algorithm, ("auto", "kd_tree", "ball_tree", "brute"))
        options.whole_number("leaf_size", self.leaf_size, 1)
        self._exponent()

    def _queries(self, X: Any) -> dict[str, Any]:
        """Return the arguments that give rows to a search."""
        form = self._form()
        rows, _ = form.bare_rows(validate_data(self, X, reset=False), self.index_)
        return rows | {"points": form.as_queries(rows["points"])}

    def _graph(self, offsets: np.ndarray, ids: np.ndarray, distances: np.ndarray, mode: str) -> Graph:
        values = distances if mode == "distance" else np.ones(len(ids))
        kind = sparse.csr_array if get_config().get("sparse_interface") == "sparray" else sparse.csr_matrix
        return kind((values, ids, offsets), shape=(len(offsets) - 1, self.n_samples_fit_))


class Unsupervised(NeighborsEstimator):
    def fit(self, X: Any, y: Any = None) -> Self:
        """Build the index. A file at `path` is replaced only if this estimator made it, or with `overwrite`."""
        self._check_params()
        with self._fitting() as overwrite:
            self._build(validate_data(self, X), {}, overwrite)
        return self

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Append rows to the index, or build it if there is none. Each row adds a column to the graphs."""
        if not self.__sklearn_is_fitted__():
            return self.fit(X)
        self._fitted()
        self._append(validate_data(self, X, reset=False), {})
        return self


class ByCount(NeighborsEstimator):
    n_neighbors: int

    def _check_params(self) -> None:
        if self.n_neighbors is not None:  # each query may give its own
            options.whole_number("n_neighbors", self.n_neighbors, 1)
        super()._check_params()

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> tuple[np.ndarray, np.ndarray] | np.ndarray:
        """Return (distances, ids) of each row's neighbours, or only the ids. Equal distances go to the lower id.

        Without `X`, these are the neighbours of each training point, itself excluded.
        """
        index, form = self._fitted(), self._form()
        k = options.whole_number("n_neighbors", self.n_neighbors if n_neighbors is None else n_neighbors, 1)
        queries = None if X is None else self._queries(X)
        if k > len(index) - (X is None):
            bound = "less than" if X is None else "at most"
            raise InputError(f"n_neighbors must be {bound} the fitted n_samples = {len(index)}, not {k}")
        distances, ids = form.nearest(index, queries, k, p=self._exponent(), workers=self._workers)
        return (distances, ids) if return_distance else ids

    def kneighbors_graph(self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity") -> Graph:
        """Return a CSR matrix of ones or distances, with a row for each query, nearest first, and a column per id."""
        options.choice("mode", mode, MODES)
        distances, ids = self.kneighbors(X, n_neighbors)
        return self._graph(np.arange(0, ids.size + 1, ids.shape[1]), ids.reshape(-1), distances.reshape(-1), mode)


class RadiusHits(NamedTuple):
    """Row `i` owns `offsets[i]:offsets[i + 1]` of `ids` and `distances`."""

    offsets: np.ndarray
    ids: np.ndarray
    distances: np.ndarray

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.offsets)

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Return each row's value once for each of its hits."""
        return np.repeat(values, self.counts)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Return each row's sum of the values of its hits."""
        sums, has_hits = np.zeros(len(self.offsets) - 1), self.counts > 0
        sums[has_hits] = np.add.reduceat(values, self.offsets[:-1][has_hits], dtype=np.float64)
        return sums

    def split(self, values: np.ndarray) -> np.ndarray:
        """Return an array of arrays: the values of each row's hits."""
        parts = (values[start:stop] for start, stop in itertools.pairwise(self.offsets.tolist()))
        return np.fromiter(parts, object, len(self.offsets) - 1)

    def without(self, is_dropped: np.ndarray) -> RadiusHits:
        if not len(dropped := np.flatnonzero(is_dropped)):
            return self
        return RadiusHits(
            self.offsets - dropped.searchsorted(self.offsets), self.ids[~is_dropped], self.distances[~is_dropped]
        )


class ByRadius(NeighborsEstimator):
    radius: float

    def _check_params(self) -> None:
        if self.radius is not None:  # each query may give its own
            options.number("radius", self.radius, 0)
        super()._check_params()

    def _hits(self, X: Any, radius: Any = None, sort: bool = False) -> RadiusHits:
        index, form = self._fitted(), self._form()
        radius = self.radius if radius is None else radius
        radii = np.asarray(radius if np.ndim(radius) else options.number("radius", radius, 0), np.float64)
        if not (radii >= 0).all():
            raise InputError(f"each radius must be a number from 0 up, not {radii.min()}")
        if X is None:
            own = index.get(metrics.live_ids(index))
        queries = {"points": form.as_queries(own.points)} if X is None else self._queries(X)
        found = index.within(**queries, radius=form.reach(radii), p=self._exponent(), sort=sort, workers=self._workers)
        hits = RadiusHits(found.offsets, found.ids, form.distances(np.asarray(found.distances)))
        if sort and not form.keeps_order(radii):
            order = np.lexsort((hits.ids, hits.distances, hits.spread(found.query_ids)))
            hits = RadiusHits(hits.offsets, hits.ids[order], hits.distances[order])
        is_dropped = hits.distances > (hits.spread(radii) if radii.ndim else radii)
        return hits.without(is_dropped | (hits.ids == hits.spread(own.ids)) if X is None else is_dropped)

    def radius_neighbors(
        self, X: Any = None, radius: Any = None, return_distance: bool = True, sort_results: bool = False
    ) -> tuple[np.ndarray, np.ndarray] | np.ndarray:
        """Return (distances, ids) within `radius` of each row, as arrays of arrays, or only the ids.

        Without `X`, these are the neighbours of each training point, itself excluded.
        """
        hits = self._hits(X, radius, sort_results)
        return (hits.split(hits.distances), hits.split(hits.ids)) if return_distance else hits.split(hits.ids)

    def radius_neighbors_graph(
        self, X: Any = None, radius: Any = None, mode: str = "connectivity", sort_results: bool = False
    ) -> Graph:
        """Return a CSR matrix of ones or distances, with a row for each query and a column for each id."""
        options.choice("mode", mode, MODES)
        return self._graph(*self._hits(X, radius, sort_results), mode)
