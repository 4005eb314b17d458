"""The two tree classes. As in SciPy, they differ only in a default and in the type of a single row number."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, Self

import numpy as np

import kdstore
from kdstore.common import options
from kdstore.errors import InputError
from kdstore.index import Index, Path
from kdstore.results import Pairs
from kdstore.scipy import arguments, containers, counting


def _read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.setflags(write=False)
    return view


class cKDTree:
    """`scipy.spatial.cKDTree`, on an index in memory. `open` wraps a stored one.

    `leafsize`, `compact_nodes` and `balanced_tree` have no effect. `workers` is the number of threads for the
    build, and for the methods that have no such argument.
    """

    _LEAFSIZE: ClassVar[int] = 16
    _scalar_id: ClassVar[Callable[[Any], Any]] = int

    def __init__(
        self,
        data: Any,
        leafsize: int = _LEAFSIZE,
        compact_nodes: bool = True,
        copy_data: bool = False,
        balanced_tree: bool = True,
        boxsize: Any = None,
        *,
        workers: int = 1,
    ) -> None:
        points, workers = arguments.floats("data", data), arguments.threads(workers)
        if points.ndim != 2:
            raise InputError(f"data must have the shape (n, m), for n points in m dimensions, not {points.shape}")
        leafsize = int(options.number("leafsize", leafsize, 1))
        self.data = _read_only(np.array(points, order="C", copy=True if copy_data else None))
        lengths = None if boxsize is None else arguments.box(boxsize, self.data)
        try:
            index = kdstore.build(None, points, space="flat", period=arguments.period(lengths), workers=workers)
        except InputError:
            arguments.require_finite("data", points)
            raise
        self._hold(index, leafsize, lengths, workers)

    def _hold(self, index: Index, leafsize: int, boxsize: np.ndarray | None, workers: int) -> None:
        self._index, self._workers = index, workers
        self._n, self._m, self._leafsize = index.next_id, index.dim, leafsize
        self.boxsize = None if boxsize is None else _read_only(boxsize)

    @classmethod
    def open(cls, path: Path, *, workers: int = 1) -> Self:
        """Wrap a stored flat index as it is now, without reading its points.

        Row numbers are its ids, so `n` counts deleted points too. No search finds those, and their `data` is NaN.
        """
        index = kdstore.open(path)
        if (space := index.layout.space) != "flat":
            raise InputError(
                f"a {cls.__name__} needs flat space, but {index.path} is in the {space} space; use kdstore.open"
            )
        period = index.info()["period"]
        boxsize = None if period is None else np.array([length or 0.0 for length in period])
        tree = cls.__new__(cls)
        tree._hold(index, cls._LEAFSIZE, boxsize, arguments.threads(workers))
        return tree

    def save(self, path: Path, *, overwrite: bool = False) -> None:
        """Write the tree as an index, for `open` or `kdstore.open`."""
        self._index.save(path, overwrite=overwrite)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what can be read again from a file."""
        is_stored = self._index.path is not None
        return {name: value for name, value in vars(self).items() if not (is_stored and name in ("data", "indices"))}

    @property
    def n(self) -> int:
        return self._n

    @property
    def m(self) -> int:
        return self._m

    @property
    def leafsize(self) -> int:
        return self._leafsize

    @functools.cached_property
    def data(self) -> np.ndarray:
        """The points, by row number. A stored tree reads them at the first use."""
        points = np.full((self.n, self.m), np.nan)
        for rows in self._index.iter_records():
            points[rows.ids] = rows.points
        return _read_only(points)

    @functools.cached_property
    def mins(self) -> np.ndarray:
        return _read_only(np.nan_to_num(self._index.bounds[0]))

    @functools.cached_property
    def maxes(self) -> np.ndarray:
        return _read_only(np.nan_to_num(self._index.bounds[1]))

    @functools.cached_property
    def indices(self) -> np.ndarray:
        """The row numbers, leaf by leaf."""
        leaves = (node.ids for node in self._index.nodes() if node.ids is not None)
        return _read_only(np.concatenate([np.empty(0, np.intp), *leaves]))

    @property
    def size(self) -> int:
        """The number of nodes."""
        return self._size

    @functools.cached_property
    def _size(self) -> int:
        return sum(1 for _ in self._index.nodes())

    @property
    def tree(self) -> NoReturn:
        raise AttributeError("kdstore's trees don't have SciPy's nodes; walk an Index with its nodes()")

    def query(
        self,
        x: Any,
        k: Any = 1,
        eps: float = 0.0,
        p: float = 2.0,
        distance_upper_bound: float = math.inf,
        workers: int = 1,
    ) -> tuple[Any, Any]:
        """Return the distances and row numbers of the `k` nearest points, or of those whose ranks `k` lists.

        `k=1` drops the last axis. Neighbours must be nearer than the bound; a missing one is `inf` and `n`.
        """
        (count, columns), (points, shape) = arguments.ranks(k), arguments.queries(x, self.m)
        bound, workers = arguments.below(distance_upper_bound), arguments.threads(workers)
        # Ranks past the last point are all missing, so one column can stand for them.
        searched = count if columns is None else min(count, self.n + 1)
        try:
            distances, ids = self._index.nearest(
                points, searched, p=p, max_distance=bound, eps=eps or 0, workers=workers
            )
        except InputError:
            arguments.require_finite("x", points)
            raise
        if distance_upper_bound == 0:
            distances[...], ids[...] = math.inf, self.n
        elif distance_upper_bound != math.inf or count > len(self._index):
            np.minimum(ids, self.n, out=ids)
        if columns is not None:
            distances, ids = (own.take(columns, axis=-1, mode="clip") for own in (distances, ids))
            shape = (*shape, len(columns))
        elif count > 1:
            shape = (*shape, count)
        elif not shape:
            return distances.item(), type(self)._scalar_id(ids[0])
        return distances.reshape(shape), ids.reshape(shape)

    def query_ball_point(
        self,
        x: Any,
        r: Any,
        p: float = 2.0,
        eps: float = 0.0,
        workers: int = 1,
        return_sorted: bool | None = None,
        return_length: bool = False,
    ) -> Any:
        """Return a list of the rows within `r` of one point, or an array of such lists, or only their lengths.

        `r` is broadcast to the points. By default the lists are sorted only if there are several.
        """
        points, shape = arguments.queries(x, self.m)
        radius = arguments.radii(r, eps, shape)
        search: Any = self._index.count_within if return_length else self._index.within
        try:
            found = search(points, radius, p=p, workers=arguments.threads(workers))
        except InputError:
            arguments.require_finite("x", points)
            raise
        if return_length:
            return found.reshape(shape) if shape else found
        if not shape:
            return (np.sort(found.ids) if return_sorted else found.ids).tolist()
        return containers.id_lists(found.counts, found.ids, return_sorted is None or return_sorted).reshape(shape)

    def query_ball_tree(self, other: Any, r: float, p: float = 2.0, eps: float = 0.0) -> list[list[int]]:
        """Return, for each of our points, a sorted list of the other tree's rows within `r`."""
        pairs = self._pairs(self._index_of(other), r, p, eps)
        ids = containers.sorted_by_row(pairs.left, pairs.right, other.n)
        return containers.id_lists(np.bincount(pairs.left, minlength=self.n), ids).tolist()

    def query_pairs(self, r: float, p: float = 2.0, eps: float = 0.0, output_type: str = "set") -> Any:
        """Return each pair `(i, j)` within `r`, with `i < j`, in a "set" or as the rows of an "ndarray"."""
        options.choice("output_type", output_type, ("set", "ndarray"))
        pairs = self._pairs(None, r, p, eps)
        return set(containers.tuples(pairs)) if output_type == "set" else np.column_stack([pairs.left, pairs.right])

    def count_neighbors(self, other: Any, r: Any, p: float = 2.0, weights: Any = None, cumulative: bool = True) -> Any:
        """Count the pairs of one of our points and one of the other tree's within each `r`, or sum their weights.

        `weights` is a tuple with an array or None for each tree, or one array if they are the same tree. A pair
        weighs the product. Unless `cumulative`, each count leaves out the pairs within the radius before.
        """
        theirs = self._index_of(other)
        both = arguments.pair_weights(weights, (self.n, other.n), other is self)
        return counting.count_neighbors(self._index, theirs, r, p, both, cumulative, self._workers)

    def sparse_distance_matrix(
        self, other: Any, max_distance: float, p: float = 2.0, output_type: str = "dok_matrix"
    ) -> Any:
        """Return the distances up to `max_distance`, with a row for each of our points and a column for the other's.

        `output_type` is "dok_matrix", "coo_matrix", "dok_array", "coo_array", "dict" or "ndarray".
        """
        options.choice("output_type", output_type, containers.MATRIX_TYPES)
        pairs = self._pairs(self._index_of(other), max_distance, p, 0)
        return containers.distance_matrix(pairs, (self.n, other.n), output_type)

    def _pairs(self, other: Index | None, r: Any, p: float, eps: float) -> Pairs:
        return self._index.pairs(arguments.reach(r, eps), other, p=p, workers=self._workers)

    def _index_of(self, other: Any) -> Index:
        """Return an index of another tree, ours or SciPy's. As in SciPy, our box is the one that counts."""
        if not all(hasattr(other, name) for name in ("n", "m", "boxsize")):
            raise TypeError(f"other must be a KDTree, not {type(other).__name__}")
        if other.m != self.m:
            raise InputError(f"both trees must have the same dimension, but one has {self.m} and the other {other.m}")
        period = arguments.period(self.boxsize)
        if isinstance(other, cKDTree) and (other._index.path or arguments.period(other.boxsize) == period):
            return other._index
        points = other._index if isinstance(other, cKDTree) else other.data
        return kdstore.build(None, points, space="flat", period=period or math.inf, workers=self._workers)


class KDTree(cKDTree):
    """`scipy.spatial.KDTree`, on an index in memory. `open` wraps a stored one. See `cKDTree` for the arguments."""

    _LEAFSIZE: ClassVar[int] = 10
    _scalar_id = np.intp

    def __init__(
        self,
        data: Any,
        leafsize: int = _LEAFSIZE,
        compact_nodes: bool = True,
        copy_data: bool = False,
        balanced_tree: bool = True,
        boxsize: Any = None,
        *,
        workers: int = 1,
    ) -> None:
        super().__init__(data, leafsize, compact_nodes, copy_data, balanced_tree, boxsize, workers=workers)
