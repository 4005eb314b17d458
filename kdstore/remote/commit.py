"""One commit of a remote file, and the proof that bytes are its own.

Checksums can't give that proof, since a new file brings its own. The commit's trailer can: it holds the manifest's
hash, and stays where it is through appends. So each round asks for the trailer too. That vouches for every reply with
the same ETag. Where there are no ETags, it is asked for again once the round is over.
"""

from collections.abc import Sequence

from kdstore.errors import CorruptIndexError, FormatError, MissingFileError, StaleIndexError
from kdstore.remote.protocols import ByteRange, Reply
from kdstore.remote.transport import ATTEMPTS, Transport
from kdstore.store import superblock
from kdstore.store.snapshot import check_manifest
from kdstore.store.superblock import TRAILER_SIZE, Superblock, Trailer

TAIL = 32 << 10  # bytes before the end, which usually hold the manifest


class Commit:
    """The newest commit of the object called `name`."""

    def __init__(self, transport: Transport, name: str) -> None:
        self._transport, self._name = transport, name
        self._versions: set[str | None] = set()  # the ETags of objects that have this commit
        self.trailer, self.end, tail = self._find()
        self._witness = ByteRange(self.end - TRAILER_SIZE, self.end)
        start, size = self.trailer.manifest_offset, self.trailer.manifest_size
        place = start - (self.end - len(tail))
        self.manifest = tail[place : place + size] if place >= 0 else self.read([ByteRange(start, start + size)])[0]
        check_manifest(self.manifest, self.trailer, name)

    def _head(self) -> bytes:
        return self._transport.fetch([ByteRange(0, superblock.SIZE)])[0].data

    def _find(self) -> tuple[Trailer, int, bytes]:
        """Return the trailer, the end of the file, and the bytes before that."""
        head = self._head()
        for _ in range(ATTEMPTS):
            if not head.startswith(superblock.SIGNATURE):
                raise FormatError(
                    f"{self._name} is not a kdstore index: it is {'not an HDF5 file' if head else 'empty'}"
                )
            is_cut_short = False
            if (found := Superblock.unpack(head)) and found.end > TRAILER_SIZE:
                start = max(found.end - TAIL, 0)
                tail = self._transport.fetch([ByteRange(start, found.end)])[0].data
                trailer, is_cut_short = Trailer.unpack(tail[-TRAILER_SIZE:]), start + len(tail) < found.end
                if trailer and trailer.superblock == head and not is_cut_short:
                    return trailer, found.end, tail
            earlier, head = head, self._head()
            if head != earlier:  # it was replaced between the two requests
                continue
            if found and is_cut_short:
                raise CorruptIndexError(f"{self._name} is cut short: it should have {found.end:,} bytes")
            raise FormatError(
                f"{self._name} doesn't end as kdstore leaves an index. If it is one, it is damaged or other software "
                "has rewritten it; run kdstore rebalance on a local copy, and upload that"
            )
        raise StaleIndexError(f"{self._name} kept changing while it was being opened; try again")

    def read(self, spans: Sequence[ByteRange]) -> list[bytes]:
        """Return some ranges of the file as this commit has them."""
        for _ in range(ATTEMPTS):
            replies = self._witnessed(spans)
            if any(reply.version is None for reply in replies):
                self._witnessed([])
            if all(reply.version is None or reply.version in self._versions for reply in replies):
                if any(len(reply.data) != stop - start for reply, (start, stop) in zip(replies, spans, strict=True)):
                    raise CorruptIndexError(f"{self._name} is cut short: it should have {self.end:,} bytes")
                return [reply.data for reply in replies]
        raise self._stale("keeps changing")

    def _witnessed(self, spans: Sequence[ByteRange]) -> list[Reply]:
        try:
            *replies, witness = self._transport.fetch([*spans, self._witness])
        except MissingFileError:
            raise self._stale("has been removed") from None
        if witness.data != self.trailer.pack():
            raise self._stale("has been replaced")
        self._versions.add(witness.version)
        return replies

    def _stale(self, what: str) -> StaleIndexError:
        return StaleIndexError(f"{self._name} {what} since it was opened; call refresh(), or open it again")
