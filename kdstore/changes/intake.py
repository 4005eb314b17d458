"""The way in for new rows, for builds and appends alike."""

from collections.abc import Callable

from kdstore.io import Chunk, Source
from kdstore.space import Space
from kdstore.tree.build.budget import Progress
from kdstore.tree.build.pipeline import check_capacity
from kdstore.tree.build.spool import Spool
from kdstore.tree.rows import Rows, cut


class Intake:
    """Checks incoming rows, gives them ids, and spools them."""

    def __init__(self, space: Space, spool: Spool, next_id: int, live: int) -> None:
        self._space, self.spool, self.next_id, self._live = space, spool, next_id, live
        self.tiny = False

    def read(
        self, source: Source, finish: Callable[[Rows, Chunk], Rows], progress: Callable[[Progress], object]
    ) -> range:
        """Take in a source, passing each chunk's rows through `finish`. Returns their ids."""
        budget, first = self.spool.budget, self.next_id
        check_capacity(self._live + self.spool.size + (source.rows or 0))
        for chunk in source:
            for piece in self._pieces(chunk):
                points, tiny = self._space.place(piece, budget.workers, storing=True)
                ids = range(self.next_id, self.next_id + len(points))
                check_capacity(self._live + self.spool.size + len(ids))
                self.spool.add(finish(Rows(points, ids, self._space.stored_columns(piece)), piece))
                self.next_id, self.tiny = ids.stop, self.tiny or tiny
                progress(Progress("reading", self.next_id - first, source.rows))
        return range(first, self.next_id)

    def _pieces(self, chunk: Chunk) -> list[Chunk]:
        """Cut up a large array if it has to be wrapped, since that copies it."""
        if not len(self._space.period) or not len(chunk.points):
            return [chunk]

        def piece(rows: Rows) -> Chunk:
            return Chunk(rows.points, rows.columns, lambda row: chunk.name_row(rows.ids[row]))

        whole = Rows(chunk.points, range(len(chunk.points)), chunk.columns)
        return list(map(piece, cut(whole, self.spool.budget.chunk_bytes)))
