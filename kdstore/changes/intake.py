"""The way in for new rows, for builds and appends alike."""

from collections.abc import Iterator

import numpy as np

from kdstore.io import Chunk, Meaning, Source
from kdstore.io.declarations import require_unit_of_system
from kdstore.io.stream import shifted
from kdstore.space import Space
from kdstore.space.screening import screened
from kdstore.tree.build.budget import Budget, Progress
from kdstore.tree.build.pipeline import check_capacity
from kdstore.tree.rows import Rows, cut


class Intake:
    """Checks incoming rows and gives them ids. `live` is the number of rows that the index has already."""

    def __init__(self, space: Space, next_id: int, live: int) -> None:
        self._space, self.next_id, self._live = space, next_id, live
        self.tiny = False

    def rows(self, source: Source, budget: Budget, skip_invalid: bool) -> Iterator[tuple[Rows, Chunk]]:
        """Yield a source's rows as the tree will hold them, each chunk beside the one that it came as."""
        first, early = self.next_id, source.meaning
        check_capacity(self._live + (source.rows or 0))
        pieces = (piece for chunk in source for piece in self._pieces(chunk, budget, skip_invalid))
        for piece in screened(pieces, self._space.is_valid) if skip_invalid else pieces:
            ids: np.ndarray | range = range(self.next_id, self.next_id + len(piece.points))
            self.next_id += len(ids)
            if piece.invalid is not None:
                piece, ids = valid_rows(piece, np.flatnonzero(~piece.invalid), ids)
            points, tiny = self._space.place(piece, budget.workers, storing=True)
            self.tiny, self._live = self.tiny or tiny, self._live + len(ids)
            check_capacity(self._live)
            yield Rows(points, ids, self._space.stored_columns(piece)), piece
            budget.progress(Progress("reading", self.next_id - first, source.rows))
        require_unit_of_system(self._space.layout, meaning := source.meaning)
        # A build has taken or overruled what its first part declared. It can't take what only a later one does.
        self._space.require_measure(
            Meaning(period=None if early.period else meaning.period, scale=None if early.scale else meaning.scale)
        )

    def _pieces(self, chunk: Chunk, budget: Budget, skip_invalid: bool) -> Iterator[Chunk]:
        """Cut up a large array if placing or screening it copies it."""
        if (self._space.takes_points_as_given and not skip_invalid) or not len(chunk.points):
            yield chunk
            return
        for rows in cut(Rows(chunk.points, range(len(chunk.points)), chunk.columns), budget.chunk_bytes):
            yield chunk._replace(
                points=rows.points, columns=rows.columns, name_row=shifted(chunk.name_row, rows.ids[0])
            )


def valid_rows(chunk: Chunk, kept: np.ndarray, ids: np.ndarray | range) -> tuple[Chunk, np.ndarray]:
    """Return some rows of a chunk, and their ids. The other rows' ids are never used."""
    rows = Rows(chunk.points, ids, chunk.columns).take(kept)
    valid = chunk._replace(
        points=rows.points, columns=rows.columns, name_row=lambda row: chunk.name_row(int(kept[row])), invalid=None
    )
    return valid, rows.id_array()
