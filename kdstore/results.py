"""What queries return. Coordinates and columns are read from the snapshot only when they are asked for."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from kdstore.errors import IndexStateError, import_extra
from kdstore.kernels.arguments import MISSING
from kdstore.system.limits import require_room, usable_cores
from kdstore.view import Held, View

if TYPE_CHECKING:
    import pyarrow as pa

_SMALLER = "fewer columns, or the query's iter_ form"


class _Result:
    def to_arrow(self) -> "pa.Table":
        raise NotImplementedError

    def to_pandas(self, *args: Any, **kwargs: Any) -> Any:
        """Return `to_arrow` as a DataFrame. Integers and bools with missing values get pandas's nullable types."""
        pandas = import_extra("pandas", "pandas")
        import pyarrow as pa

        def convert(column: pa.ChunkedArray) -> Any:
            if not column.null_count or not (pa.types.is_integer(column.type) or column.type == pa.bool_()):
                return column.to_pandas()
            name = "boolean" if column.type == pa.bool_() else str(column.type).replace("u", "U").replace("i", "I")
            return column.to_pandas(types_mapper=lambda _: pandas.api.types.pandas_dtype(name))

        table = self.to_arrow(*args, **kwargs)
        return pandas.DataFrame({name: convert(table[name]) for name in table.column_names})


def _sparse(values: np.ndarray, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> Any:
    return import_extra("scipy.sparse", "sparse").csr_array((values, (rows, columns)), shape=shape)


class Records(_Result):
    """Stored rows, by id: `.ids`, `.points`, and `records["column"]`, each in the shape of `.ids`."""

    _view: View | None
    _workers: int | None = None

    def __init__(self, view: View, ids: np.ndarray) -> None:
        self._view, self.ids = view, ids

    def _read_with(self, workers: int | None) -> Self:
        """Keep later reads of coordinates and columns to the threads that the search was allowed."""
        self._workers = workers
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_held"} | {"_view": None}

    @property
    def _snapshot(self) -> View:
        if self._view is None:
            raise IndexStateError("a pickled result keeps only its ids and distances; use index.get(ids) for the rest")
        return self._view

    def __len__(self) -> int:
        return len(np.atleast_1d(self.ids))

    def __repr__(self) -> str:
        fields = (f"{name}={value!r}" for name, value in vars(self).items() if name in ("ids", "distances", "offsets"))
        return f"{type(self).__name__}({', '.join(fields)})"

    @functools.cached_property
    def _held(self) -> list[Held]:
        return self._snapshot.locate(self.ids.reshape(-1), self._workers or usable_cores())

    def arrow_column(self, name: str) -> "pa.Array":
        """Return a column or a coordinate as a flat Arrow array, with an entry for each id."""
        return self._snapshot.gather(self._snapshot.resolve(name), self._held, self.ids.size)

    def __getitem__(self, name: str) -> Any:
        """Return a column or a coordinate. If a value or a neighbour is missing, the array is masked there."""
        from kdstore.common.arrow import to_numpy

        return np.require(to_numpy(self.arrow_column(name)), requirements="W").reshape(self.ids.shape)

    @property
    def points(self) -> np.ndarray:
        """The coordinates, NaN for a missing neighbour. On earth and sky, a structured array of degrees."""
        view = self._snapshot
        require_room(2 * 8 * view.space.dim * self.ids.size, f"{self.ids.size:,} points", _SMALLER)
        return view.space.presented(view.points(self._held, self.ids.size).reshape(*self.ids.shape, view.space.dim))

    def _leading_columns(self) -> dict[str, np.ndarray]:
        return {"id": self.ids.reshape(-1)}

    def to_arrow(self, columns: Sequence[str] | None = None) -> "pa.Table":
        """Return a row for each id, ending in the coordinates and stored columns, or just `columns` of them."""
        import pyarrow as pa

        from kdstore.common.arrow import from_numpy

        view, leading = self._snapshot, self._leading_columns()
        rows = self if len(leading["id"]) == self.ids.size else Records(view, leading["id"])._read_with(self._workers)
        arrays = {
            name: from_numpy(values, values == MISSING if name == "id" else None) for name, values in leading.items()
        }
        if columns is None:
            columns = [*view.space.axes, *view.columns]
        elif isinstance(columns, str) or not isinstance(columns, Iterable):
            columns = [columns]
        names = list(dict.fromkeys(map(view.resolve, columns)))
        for name in names:
            label = name
            while label in arrays or (label != name and label in names):
                label = f"stored_{label}"
            arrays[label] = rows.arrow_column(name)
        return pa.Table.from_arrays(list(arrays.values()), names=list(arrays))


class Neighbors(Records):
    """The k nearest points to each query, nearest first. Unpacks as `distances, ids`.

    Both have the shape (m, k), or (k,) for one point. A missing neighbour has the distance `inf` and the id
    `MISSING`. In a table each neighbour found is a row, and a query that found none has one empty row.
    """

    def __init__(
        self, view: View, distances: np.ndarray, ids: np.ndarray, own_ids: np.ndarray | None = None, first: int = 0
    ) -> None:
        """The queries are the stored points `own_ids`, or else the caller's rows from `first` on."""
        self._view, self.distances, self.ids, self._own_ids, self._first = view, distances, ids, own_ids, first

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.distances, self.ids))

    def __getitem__(self, name: str | int) -> Any:
        return (self.distances, self.ids)[name] if isinstance(name, int) else super().__getitem__(name)

    @property
    def found(self) -> np.ndarray:
        return self.ids != MISSING

    @property
    def query_ids(self) -> np.ndarray:
        """Whose neighbours each row holds: the query's row number, or its id for `self_nearest`."""
        return np.arange(len(np.atleast_2d(self.ids))) + self._first if self._own_ids is None else self._own_ids

    def _leading_columns(self) -> dict[str, np.ndarray]:
        k = self.ids.shape[-1]
        columns = {
            "query": np.repeat(self.query_ids, k),
            "id": self.ids.reshape(-1),
            "distance": self.distances.reshape(-1),
        }
        kept = self.found.reshape(-1)
        kept[::k] = True
        return columns if kept.all() else {name: values[kept] for name, values in columns.items()}

    def to_sparse(self) -> Any:
        """Return distances as a SciPy CSR array, with a row for each query id and a column for each id."""
        found, rows = self.found.reshape(-1), np.repeat(self.query_ids, self.ids.shape[-1])
        width = self._snapshot.state.next_id
        shape = (self._first + len(self.query_ids) if self._own_ids is None else width, width)
        return _sparse(self.distances.reshape(-1)[found], rows[found], self.ids.reshape(-1)[found], shape)


class Matches(Records):
    """Each query's hits, in flat arrays: query `i` owns `offsets[i]:offsets[i + 1]`. Boxes have no distances."""

    def __init__(
        self, view: View, offsets: np.ndarray, ids: np.ndarray, distances: np.ndarray | None, first: int = 0
    ) -> None:
        self._view, self.offsets, self.ids, self.distances, self._first = view, offsets, ids, distances, first

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def query_ids(self) -> np.ndarray:
        """The row number of the query that each of `counts` belongs to."""
        return np.arange(self._first, self._first + len(self.offsets) - 1)

    def _leading_columns(self) -> dict[str, np.ndarray]:
        columns = {"query": np.repeat(self.query_ids, self.counts), "id": self.ids}
        return columns if self.distances is None else {**columns, "distance": self.distances}

    def to_sparse(self) -> Any:
        """Return distances, or ones for boxes, as a SciPy CSR array: a row per query and a column per id."""
        values = np.ones(len(self.ids)) if self.distances is None else self.distances
        shape = (self._first + len(self.offsets) - 1, self._snapshot.state.next_id)
        return _sparse(values, np.repeat(self.query_ids, self.counts), self.ids, shape)


class Pairs(_Result):
    """Pairs of points within a radius: the ids `left` and `right`, and their `distances`."""

    def __init__(self, left: np.ndarray, right: np.ndarray, distances: np.ndarray, shape: tuple[int, int]) -> None:
        self.left, self.right, self.distances, self._shape = left, right, distances, shape

    def __len__(self) -> int:
        return len(self.left)

    def __repr__(self) -> str:
        return f"Pairs(left={self.left!r}, right={self.right!r}, distances={self.distances!r})"

    @property
    def query_ids(self) -> np.ndarray:
        return self.left

    def to_arrow(self) -> "pa.Table":
        """Return the columns left, right and distance."""
        import pyarrow as pa

        from kdstore.common.arrow import from_numpy

        arrays = list(map(from_numpy, [self.left, self.right, self.distances]))
        return pa.Table.from_arrays(arrays, names=["left", "right", "distance"])

    def to_sparse(self) -> Any:
        """Return distances as a SciPy CSR array at (left, right). Within one index, that is the upper triangle."""
        return _sparse(self.distances, self.left, self.right, self._shape)
