"""What queries return. Coordinates and columns are read from the snapshot only when they are asked for."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from kdstore.carry import QueryRows, carried_names, carried_table, extended
from kdstore.common.messages import listing
from kdstore.common.names import unclashed
from kdstore.common.pieces import PIECE_BYTES, cuts
from kdstore.errors import IndexStateError, InputError, ResultTooLargeError, import_extra
from kdstore.io.model import ReadRequest, TablePart
from kdstore.io.tables import is_table
from kdstore.kernels.arguments import MISSING
from kdstore.reading import stored_part
from kdstore.system.limits import require_room, usable_cores
from kdstore.view import Held, View

if TYPE_CHECKING:
    import geopandas
    import pandas as pd
    import pyarrow as pa
    from scipy.sparse import csr_array

LEADING_BYTES = 24  # a table's query, id and distance
STRING_OVERHEAD = 64  # bytes of a Python string beside its text
GEOMETRY_BYTES = 240  # a shapely point, with its coordinates on their way there
MERGED_HIT_BYTES = 48  # joined, ordered, and in that order
SPARSE_ENTRY_BYTES = 32  # as coordinates, and again once compressed
_SMALLER = "fewer columns, the result's pieces(), or the query's iter_ form"


def _frame(table: "pa.Table") -> "pd.DataFrame":
    pandas = import_extra("pandas", "pandas")
    import pyarrow as pa

    def convert(column: pa.ChunkedArray) -> Any:
        if not column.null_count or not (pa.types.is_integer(column.type) or column.type == pa.bool_()):
            return column.to_pandas()
        name = "boolean" if column.type == pa.bool_() else str(column.type).replace("u", "U").replace("i", "I")
        return column.to_pandas(types_mapper=lambda _: pandas.api.types.pandas_dtype(name))

    return pandas.DataFrame({name: convert(table[name]) for name in table.column_names})


def _sparse(values: np.ndarray, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> "csr_array":
    # Parts of scikit-learn take only 32-bit indices.
    kind = np.int32 if max(*shape, len(values)) <= np.iinfo(np.int32).max else np.int64
    sparse = import_extra("scipy.sparse", "sparse")
    with _room_for(SPARSE_ENTRY_BYTES * len(values) + 8 * shape[0], f"{len(values):,} sparse entries"):
        return sparse.csr_array((values, (rows.astype(kind), columns.astype(kind))), shape=shape)


@contextlib.contextmanager
def _room_for(nbytes: float, what: str) -> Iterator[None]:
    """Refuse beforehand what can't fit, and say the same if memory runs out after all."""
    require_room(nbytes, what, _SMALLER)
    try:
        yield
    except MemoryError as error:
        raise ResultTooLargeError(f"memory ran out for {what}", _SMALLER) from error


class Records:
    """Stored rows, by id: `.ids`, `.points`, and `records["column"]`, each in the shape of `.ids`."""

    _view: View | None
    _workers: int | None = None
    _queries: QueryRows | None = None

    def __init__(self, view: View, ids: np.ndarray) -> None:
        self._view, self.ids = view, ids

    def _read_with(self, workers: int | None) -> Self:
        """Keep later reads of coordinates and columns to the threads that the search was allowed."""
        self._workers = workers
        return self

    def _asked_by(self, queries: QueryRows | None) -> Self:
        self._queries = queries
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("_held", "_queries")}
        return state | {"_view": None}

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

    def _names(self, columns: Sequence[str] | None) -> list[str]:
        view = self._snapshot
        if columns is None:
            return [*view.space.axes, *view.columns]
        listed = [columns] if isinstance(columns, str) or not isinstance(columns, Iterable) else columns
        return list(dict.fromkeys(map(view.resolve, listed)))

    def _row_bytes(self, names: list[str]) -> np.ndarray:
        return self._snapshot.row_bytes(names, lambda: self._held, self.ids.size)

    def _reading(self, names: list[str], copies: int, objects: bool = False) -> contextlib.AbstractContextManager[None]:
        """Guard the reading of columns that will be held `copies` times, and perhaps as Python `objects`."""
        view = self._snapshot
        nbytes = self.ids.size * view.widest_row(names)
        if nbytes > PIECE_BYTES and any(map(view.longest, names)):
            nbytes = int(self._row_bytes(names).sum())
        nbytes *= copies + (len(view.segments) > 1)
        if objects:
            nbytes += STRING_OVERHEAD * self.ids.size * sum(view.longest(name) > 0 for name in names)
        return _room_for(nbytes, f"{self.ids.size:,} rows of {listing(names)}")

    def arrow_column(self, name: str) -> "pa.Array":
        """Return a column or a coordinate as a flat Arrow array, with an entry for each id."""
        [name] = self._names([name])
        with self._reading([name], copies=1):
            return self._snapshot.gather(name, self._held, self.ids.size)

    def __getitem__(self, name: str) -> np.ndarray:
        """Return a column or a coordinate. If a value or a neighbour is missing, the array is masked there."""
        from kdstore.common.arrow import to_numpy

        [name] = self._names([name])
        with self._reading([name], copies=2, objects=True):
            values = to_numpy(self._snapshot.gather(name, self._held, self.ids.size))
            return np.require(values, requirements="W").reshape(self.ids.shape)

    def __iter__(self) -> Iterator[np.ndarray]:
        raise TypeError(f"{type(self).__name__} can't be iterated; use its ids, or to_pandas() for its rows")

    @property
    def points(self) -> np.ndarray:
        """The coordinates, NaN for a missing neighbour. On earth and sky, a structured array of degrees."""
        view = self._snapshot
        with self._reading(view.space.axes, copies=2):
            return view.space.presented(view.points(self._held, self.ids.size).reshape(*self.ids.shape, view.space.dim))

    def pieces(self, columns: Sequence[str] | None = None) -> Iterator[Self]:
        """Yield this result in order, in pieces whose coordinates and columns, or just `columns`, take some 32 MB."""
        names = self._names(columns)
        if self.ids.size * (LEADING_BYTES + self._snapshot.widest_row(names)) <= PIECE_BYTES or len(self) == 1:
            yield self
            return
        sizes = (self._row_bytes(names) + LEADING_BYTES).reshape(self._rows, -1).sum(axis=1)
        for rows in cuts(sizes, PIECE_BYTES):
            is_all = rows == slice(0, self._rows)
            yield self if is_all else self._between(rows)._read_with(self._workers)._asked_by(self._queries)

    @property
    def _rows(self) -> int:
        """The number of parts that the result may be cut into."""
        return len(self)

    def _between(self, rows: slice) -> Self:
        return type(self)(self._snapshot, self.ids[rows])

    def _as_part(self, _: ReadRequest) -> TablePart:
        """Return these rows as points to index or to query with."""
        rows = Records(self._snapshot, self.ids.reshape(-1))

        def pieces(names: Sequence[str]) -> Iterator[tuple[list[Held], int]]:
            return ((piece._held, len(piece)) for piece in rows.pieces(names))

        return stored_part(self._snapshot, pieces, self.ids.size, single=self.ids.ndim == 0)

    def _leading_columns(self) -> dict[str, np.ndarray]:
        return {"id": self.ids.reshape(-1)}

    def _carried(self, carry: Any, queries: np.ndarray) -> "pa.Table":
        """Return the columns that `carry` names or holds, for each of `queries`."""
        from kdstore.common.arrow import from_numpy, row_bytes

        table = carried_table(carry, self._queries, int(queries.max(initial=-1)) + 1)
        table = table[first : int(queries.max(initial=0)) + 1] if (first := int(queries[:1].sum())) else table
        with _room_for(row_bytes(table)[queries - first].sum(), f"{len(queries):,} carried rows"):
            return table.take(from_numpy(queries - first))

    def to_arrow(self, columns: Sequence[str] | None = None, *, carry: Any = None) -> "pa.Table":
        """Return a row for each id, ending in the coordinates and stored columns, or just `columns` of them.

        `carry` adds columns of the queries, with the prefix "query_": some names, "*" for all, or a table of them.
        """
        import pyarrow as pa

        from kdstore.common.arrow import from_numpy

        view, leading = self._snapshot, self._leading_columns()
        rows = self if len(leading["id"]) == self.ids.size else Records(view, leading["id"])._read_with(self._workers)
        arrays = {
            name: from_numpy(values, values == MISSING if name == "id" else None) for name, values in leading.items()
        }
        names = self._names(columns)
        with rows._reading(names, copies=1):
            for name in names:
                label = unclashed(name, {*arrays, *names}) if name in arrays else name
                arrays[label] = view.gather(name, rows._held, rows.ids.size)
        table = pa.Table.from_arrays(list(arrays.values()), names=list(arrays))
        if carry is None or (isinstance(carry, list | tuple) and not carry):
            return table
        if "query" not in leading:
            raise InputError("carry adds columns of the queries, but these rows aren't the result of a search")
        return extended(table, self._carried(carry, leading["query"]), "query_")

    def to_pandas(self, columns: Sequence[str] | None = None, *, carry: Any = None) -> "pd.DataFrame":
        """Return `to_arrow` as a DataFrame. Integers and bools with missing values get pandas's nullable types."""
        with self._reading(self._names(columns), copies=2, objects=True):
            return _frame(self.to_arrow(columns, carry=carry))

    def to_geopandas(self, columns: Sequence[str] | None = None, *, carry: Any = None) -> "geopandas.GeoDataFrame":
        """Return `to_pandas` with point geometry, in the index's system. A missing neighbour has no geometry."""
        from kdstore.io.formats.geo_metadata import geometry_axes, map_system

        library, about = import_extra("geopandas", "geo"), self._snapshot.about
        axes, system = geometry_axes(about), map_system(about.layout.space, about.meaning.crs)
        with _room_for(GEOMETRY_BYTES * self.ids.size, f"{self.ids.size:,} geometries"):
            frame = self.to_pandas(columns, carry=carry)
            located = self.to_pandas(axes).iloc[:, -len(axes) :].to_numpy(float)
            points = library.points_from_xy(*located.T, crs=system.to_pyproj() if system else None)
            points[np.isnan(located[:, 0])] = None
            name = unclashed("geometry", frame.columns, "point_")
            return library.GeoDataFrame(frame.assign(**{name: points}), geometry=name)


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

    def __getitem__(self, name: str | int) -> np.ndarray:
        return (self.distances, self.ids)[name] if isinstance(name, int) else super().__getitem__(name)

    @property
    def _rows(self) -> int:
        return len(np.atleast_2d(self.ids))

    def _between(self, rows: slice) -> Self:
        own_ids = None if self._own_ids is None else self._own_ids[rows]
        return type(self)(self._snapshot, self.distances[rows], self.ids[rows], own_ids, self._first + rows.start)

    def _carried(self, carry: Any, queries: np.ndarray) -> "pa.Table":
        import pyarrow as pa

        if self._own_ids is None or is_table(carry):
            return super()._carried(carry, queries)
        rows = Records(self._snapshot, queries)._read_with(self._workers)
        names = rows._names(carried_names(carry))
        return pa.Table.from_arrays(list(map(rows.arrow_column, names)), names=names)

    def _divisible(self) -> Records:
        """Return a result with the same table, whose `pieces` may also part the neighbours of a single query."""
        if self._rows != 1:
            return self
        queries, ids, distances = self._leading_columns().values()
        matches = Matches(self._snapshot, np.array([0, len(ids)]), ids, distances, int(queries[0]))
        return matches._read_with(self._workers)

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

    def to_sparse(self) -> "csr_array":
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

    def _between(self, rows: slice) -> Self:
        # A query with no hits goes with the hits that follow it, or with the last.
        first = int(self.offsets.searchsorted(rows.start))
        first -= int(self.offsets[first] > rows.start)
        stop = len(self.offsets) - 1 if rows.stop == len(self) else int(self.offsets.searchsorted(rows.stop))
        offsets = np.clip(self.offsets[first : stop + 1], rows.start, rows.stop) - rows.start
        distances = None if self.distances is None else self.distances[rows]
        return type(self)(self._snapshot, offsets, self.ids[rows], distances, self._first + first)

    @classmethod
    def _merged(cls, pieces: Sequence[Self]) -> Self:
        """Return sorted pieces of one query's hits as one."""
        if len(pieces) == 1:
            return pieces[0]
        first, count = pieces[0], sum(map(len, pieces))
        with _room_for(MERGED_HIT_BYTES * count, f"{count:,} sorted hits"):
            ids = np.concatenate([piece.ids for piece in pieces])
            distances = None if first.distances is None else np.concatenate([piece.distances for piece in pieces])
            order = ids.argsort() if distances is None else np.lexsort((ids, distances))
            distances = None if distances is None else distances[order]
            merged = cls(first._snapshot, np.array([0, count]), ids[order], distances, first._first)
        return merged._read_with(first._workers)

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

    def to_sparse(self) -> "csr_array":
        """Return distances, or ones for boxes, as a SciPy CSR array: a row per query and a column per id."""
        values = np.ones(len(self.ids)) if self.distances is None else self.distances
        shape = (self._first + len(self.offsets) - 1, self._snapshot.state.next_id)
        return _sparse(values, np.repeat(self.query_ids, self.counts), self.ids, shape)


class Pairs:
    """Pairs of points within a radius: the ids `left` and `right`, and their `distances`."""

    _is_own = False  # whether both ends are in one index, so that each pair stands for its mirror image too

    def __init__(
        self, left: np.ndarray, right: np.ndarray, distances: np.ndarray, shape: tuple[int, int], is_own: bool = False
    ) -> None:
        self.left, self.right, self.distances, self._shape, self._is_own = left, right, distances, shape, is_own

    def __len__(self) -> int:
        return len(self.left)

    def __repr__(self) -> str:
        return f"Pairs(left={self.left!r}, right={self.right!r}, distances={self.distances!r})"

    @property
    def query_ids(self) -> np.ndarray:
        return self.left

    def to_pandas(self) -> "pd.DataFrame":
        return _frame(self.to_arrow())

    def to_arrow(self) -> "pa.Table":
        """Return the columns left, right and distance."""
        import pyarrow as pa

        from kdstore.common.arrow import from_numpy

        arrays = list(map(from_numpy, [self.left, self.right, self.distances]))
        return pa.Table.from_arrays(arrays, names=["left", "right", "distance"])

    def to_sparse(self) -> "csr_array":
        """Return distances as a SciPy CSR array at (left, right). Within one index, it is symmetric."""
        if not self._is_own:
            return _sparse(self.distances, self.left, self.right, self._shape)
        with _room_for(2 * (LEADING_BYTES + SPARSE_ENTRY_BYTES) * len(self), f"{2 * len(self):,} sparse entries"):
            rows, columns = np.concatenate([self.left, self.right]), np.concatenate([self.right, self.left])
            values = np.tile(self.distances, 2)
        return _sparse(values, rows, columns, self._shape)
