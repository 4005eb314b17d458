"""scikit-learn's neighbour queries and their parameters, answered by the index."""

import math
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.utils.validation import validate_data

from kdstore.common import options
from kdstore.common.messages import show
from kdstore.errors import InputError
from kdstore.sklearn.stored import StoredEstimator

_EXPONENTS = {"euclidean": 2, "l2": 2, "manhattan": 1, "cityblock": 1, "l1": 1, "chebyshev": math.inf}
MODES = ("connectivity", "distance")
Graph: TypeAlias = "sparse.csr_matrix | sparse.csr_array"


class NeighborsEstimator(StoredEstimator):
    n_neighbors: int
    algorithm: str
    leaf_size: int
    metric: str
    metric_params: dict[str, Any] | None
    p: float

    def _exponent(self) -> float:
        metric, given = options.choice("metric", self.metric, ("minkowski", *_EXPONENTS)), self.metric_params or {}
        if not isinstance(given, dict) or set(given) - {"p"}:
            raise InputError(f"metric_params may hold only p, not {show(given)}; to weigh features, scale them")
        return options.number("p", _EXPONENTS.get(metric, given.get("p", self.p)), 1)

    def _check_params(self) -> None:
        options.whole_number("n_neighbors", self.n_neighbors, 1)
        options.choice("algorithm", self.algorithm, ("auto", "kd_tree", "ball_tree", "brute"))
        options.whole_number("leaf_size", self.leaf_size, 1)
        self._exponent()

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> tuple[np.ndarray, np.ndarray] | np.ndarray:
        """Return (distances, ids) of each row's neighbours, or only the ids. Equal distances go to the lower id.

        Without `X`, these are the neighbours of each training point, itself excluded.
        """
        index = self._fitted()
        k = options.whole_number("n_neighbors", self.n_neighbors if n_neighbors is None else n_neighbors, 1)
        if X is not None:
            X = validate_data(self, X, reset=False)
        if k > len(index) - (X is None):
            bound = "less than" if X is None else "at most"
            raise InputError(f"n_neighbors must be {bound} the fitted n_samples = {len(index)}, not {k}")
        search: dict[str, Any] = {"k": k, "p": self._exponent(), "workers": self._workers}
        distances, ids = index.self_nearest(**search) if X is None else index.nearest(X, **search)
        return (distances, ids) if return_distance else ids

    def kneighbors_graph(self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity") -> Graph:
        """Return a CSR matrix of ones or distances, with a row for each query, nearest first, and a column per id."""
        options.choice("mode", mode, MODES)
        distances, ids = self.kneighbors(X, n_neighbors)
        values = distances.reshape(-1) if mode == "distance" else np.ones(ids.size)
        kind = sparse.csr_array if get_config().get("sparse_interface") == "sparray" else sparse.csr_matrix
        offsets = np.arange(0, ids.size + 1, ids.shape[1])
        return kind((values, ids.reshape(-1), offsets), shape=(len(ids), self.n_samples_fit_))
