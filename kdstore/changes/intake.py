"""The way in for new rows, for builds and appends alike."""

from collections.abc import Iterator

from kdstore.io import Chunk, Source
from kdstore.io.stream import shifted
from kdstore.space import Space
from kdstore.tree.build.budget import Budget, Progress
from kdstore.tree.build.pipeline import check_capacity
from kdstore.tree.rows import Rows, cut


class Intake:
    """Checks incoming rows and gives them ids. `live` is the number of rows that the index has already."""

    def __init__(self, space: Space, next_id: int, live: int) -> None:
        self._space, self.next_id, self._live = space, next_id, live
        self.tiny = False

    def rows(self, source: Source, budget: Budget) -> Iterator[tuple[Rows, Chunk]]:
        """Yield a source's rows as the tree will hold them, each chunk beside the one that it came as."""
        first = self.next_id
        check_capacity(self._live + (source.rows or 0))
        for chunk in source:
            for piece in self._pieces(chunk, budget):
                points, tiny = self._space.place(piece, budget.workers, storing=True)
                ids = range(self.next_id, self.next_id + len(points))
                self.next_id, self.tiny, self._live = ids.stop, self.tiny or tiny, self._live + len(ids)
                check_capacity(self._live)
                yield Rows(points, ids, self._space.stored_columns(piece)), piece
                budget.progress(Progress("reading", self.next_id - first, source.rows))

    def _pieces(self, chunk: Chunk, budget: Budget) -> Iterator[Chunk]:
        """Cut up a large array if placing it copies it."""
        if self._space.takes_points_as_given or not len(chunk.points):
            yield chunk
            return
        for rows in cut(Rows(chunk.points, range(len(chunk.points)), chunk.columns), budget.chunk_bytes):
            yield chunk._replace(
                points=rows.points, columns=rows.columns, name_row=shifted(chunk.name_row, rows.ids[0])
            )
