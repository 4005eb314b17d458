"""A chunk of points with their ids and columns: the unit that flows through a build."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kdstore.kernels.arguments import Ids

if TYPE_CHECKING:
    import pyarrow as pa


class Rows(NamedTuple):
    points: np.ndarray  # (n, dim) float64, as the tree holds them: wrapped, or unit vectors
    ids: np.ndarray | range
    columns: "pa.Table | None"

    @property
    def size(self) -> int:
        return len(self.points)

    @property
    def nbytes(self) -> int:
        listed = 0 if isinstance(self.ids, range) else self.ids.nbytes
        return self.points.nbytes + listed + (0 if self.columns is None else self.columns.nbytes)

    def id_array(self) -> np.ndarray:
        return np.arange(self.ids.start, self.ids.stop) if isinstance(self.ids, range) else self.ids

    def kernel_ids(self) -> Ids:
        return Ids(np.empty(0, np.int64), self.ids.start) if isinstance(self.ids, range) else Ids(self.ids, 0)

    def between(self, start: int, stop: int) -> "Rows":
        return Rows(
            self.points[start:stop], self.ids[start:stop], None if self.columns is None else self.columns[start:stop]
        )

    def take(self, rows: np.ndarray) -> "Rows":
        rows = rows.astype(np.int64, copy=False)
        ids = rows + self.ids.start if isinstance(self.ids, range) else self.ids[rows]
        if self.columns is None:
            return Rows(self.points.take(rows, axis=0), ids, None)
        from kdstore.common.arrow import from_numpy

        return Rows(self.points.take(rows, axis=0), ids, self.columns.take(from_numpy(rows)))


def join(chunks: list[Rows]) -> Rows:
    """Return one chunk, with each column in one piece. A single chunk isn't copied."""
    columns = chunks[0].columns
    if columns is not None:
        import pyarrow as pa

        columns = pa.concat_tables([chunk.columns for chunk in chunks]).combine_chunks()
    if len(chunks) == 1:
        return chunks[0]._replace(columns=columns)
    points = np.concatenate([chunk.points for chunk in chunks])
    runs = [chunk.ids for chunk in chunks if isinstance(chunk.ids, range)]
    if len(runs) == len(chunks) and runs[-1].stop - runs[0].start == len(points):
        return Rows(points, range(runs[0].start, runs[-1].stop), columns)
    return Rows(points, np.concatenate([chunk.id_array() for chunk in chunks]), columns)


def cut(rows: Rows, nbytes: float) -> Iterator[Rows]:
    """Yield `rows` in slices of about `nbytes` at most."""
    step = max(int(rows.size * min(nbytes / max(rows.nbytes, 1), 1)), 1)
    for start in range(0, rows.size, step):
        yield rows.between(start, start + step)
