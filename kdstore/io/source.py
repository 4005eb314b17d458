"""`Source`: points that have been opened, and can be gone through once."""

from collections.abc import Callable, Collection, Iterable, Iterator

from kdstore.common.labels import Labels
from kdstore.io.meaning import Meaning
from kdstore.io.model import Chunk, Layout


class Source:
    """Points that can be iterated once, as at least one `Chunk`.

    `single` says that the input was one point, `rows` is the total if that is known beforehand, and `labels` are
    the rows' labels if they came from pandas. Whatever else has a row for each point is `aligned` to those.
    """

    def __init__(
        self,
        layout: Layout,
        chunks: Iterable[Chunk],
        rows: int | None = None,
        single: bool = False,
        labels: Labels | None = None,
        dropped: Collection[str] = (),
        meaning: Callable[[], Meaning] = Meaning,
    ) -> None:
        self.layout, self.rows, self.single, self.labels = layout, rows, single, labels
        self._chunks, self._dropped, self._meaning = iter(chunks), dropped, meaning

    def __iter__(self) -> Iterator[Chunk]:
        return self._chunks

    @property
    def dropped(self) -> tuple[str, ...]:
        """The columns that `keep` left out. There may be more once later files have been read."""
        return tuple(self._dropped)

    @property
    def meaning(self) -> Meaning:
        """What the points mean, by all that has been read so far."""
        return self._meaning()

    def mapped(self, change: Callable[[Iterator[Chunk]], Iterator[Chunk]]) -> Source:
        """Return this source with its chunks passed through `change`."""
        return Source(
            self.layout, change(self._chunks), self.rows, self.single, self.labels, self._dropped, self._meaning
        )

    @classmethod
    def of(cls, layout: Layout, chunk: Chunk) -> Source:
        """Wrap a chunk that was read for `layout`. Errors about its rows still name their file and line."""
        return cls(layout, (chunk,), len(chunk.points))
