"""Where an index lives: a file, or memory. Both take a commit as groups to keep and drafts to write."""

import contextlib
import errno
import gc
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from kdstore.errors import CorruptIndexError, FormatError, MissingFileError, StaleIndexError, StorageError
from kdstore.store import superblock
from kdstore.store.drafts import Draft
from kdstore.store.groups import Group, Snapshot
from kdstore.store.manifest import Entry, State
from kdstore.store.snapshot import damaged_end, inode_of, read_snapshot
from kdstore.system import disk, host
from kdstore.system.access import PRIVATE, Access, access_of
from kdstore.system.files import NewFile, Place
from kdstore.system.lock import replacer_lock, writer_lock

if TYPE_CHECKING:
    from kdstore.store.hdf5 import Staged

WRITEBACK_STEP = 1 << 20
HUGE = 4 << 30  # bytes of a group that would push its own spill files out of the page cache
DROP_LAG = 64 << 20

_log = logging.getLogger("kdstore.files")


class MemoryStore:
    path: str | None = None
    folder: str | None = None  # for spill files
    can_reclaim = True
    access: Sequence[Access] = ()

    def newest(self, known: Snapshot) -> Snapshot:
        return known

    @contextlib.contextmanager
    def writing(self, known: Snapshot, timeout: float) -> Iterator[Snapshot]:
        yield known

    def create(
        self,
        state: State,
        drafts: list[Draft],
        overwrite: bool,
        timeout: float,
        sources: Sequence[Access] = (),
        may_reuse: bool = False,
    ) -> Snapshot:
        return Snapshot(state, {draft.name: Group.in_memory(draft) for draft in drafts})

    def commit(self, old: Snapshot, state: State, keep: list[str], drafts: list[Draft]) -> Snapshot:
        groups = {name: old.groups[name] for name in keep}
        return Snapshot(state, groups | {draft.name: Group.in_memory(draft) for draft in drafts})

    def rewrite(self, old: Snapshot, state: State, drafts: list[Draft]) -> Snapshot:
        return self.commit(old, state, [], drafts)

    def check(self, snapshot: Snapshot) -> None:
        """Do nothing: no metadata leads to arrays in memory."""


class FileStore:
    def __init__(self, path: str) -> None:
        folder, name = os.path.split(path)
        # After a symbolic link, ".." can't be worked out from the text.
        self.path = os.path.abspath(os.path.join(os.path.realpath(folder), name) if ".." in folder else path)
        self._durable: State | None = None  # the last commit that this object saw safely onto the disk

    @property
    def folder(self) -> str:
        """The folder for spill files: beside the index, since /tmp is often RAM."""
        return os.path.dirname(os.path.realpath(self.path))

    @property
    def access(self) -> Sequence[Access]:
        """What a file that is made from this one may allow at most."""
        with disk.explained(f"read {self.path}"):
            return [access_of(self.path) or PRIVATE]

    @property
    def can_reclaim(self) -> bool:
        """Whether a commit may be a new file in this one's place. Its own writer has it mapped: see `move`."""
        return not host.PINS_MAPPED_FILES and not self.has_other_names

    @property
    def has_other_names(self) -> bool:
        """Whether it has hard links, which a new file would leave behind."""
        with disk.explained(f"read {self.path}"):
            return host.status(None, self.path).st_nlink > 1

    @contextlib.contextmanager
    def _opened(self, flags: int) -> Iterator[int]:
        with disk.explained(f"{'read' if flags == os.O_RDONLY else 'write to'} {self.path}"):
            descriptor = host.open_file(self.path, flags)
            try:
                yield descriptor
            finally:
                os.close(descriptor)

    def newest(self, known: Snapshot | None = None, flags: int = os.O_RDONLY) -> Snapshot:
        with self._opened(flags) as descriptor:
            snapshot = read_snapshot(descriptor, self.path, known)
        if known and snapshot.state.uuid != known.state.uuid:
            raise StaleIndexError(f"{self.path} now holds another index; open it again")
        return snapshot

    @contextlib.contextmanager
    def writing(self, known: Snapshot, timeout: float) -> Iterator[Snapshot]:
        """Hold the writer lock, and yield the newest commit."""
        with writer_lock(self.path, timeout):
            snapshot = self.newest(known, os.O_RDWR)
            if snapshot.state != self._durable:
                with disk.explained(f"write to {self.path}"), Place(os.path.realpath(self.path)) as place:
                    place.clear_leftovers()
            yield snapshot

    @contextlib.contextmanager
    def _unchanged(self, old: Snapshot) -> Iterator[int]:
        """Open the file for writing, if it is still at `old`. The lock doesn't stop `mv` or `cp`."""
        with self._opened(os.O_RDWR) as descriptor:
            is_same = inode_of(os.fstat(descriptor)) == old.inode
            if is_same and host.pread(descriptor, superblock.SIZE, 0) != old.superblock:  # it may only be torn
                found = read_snapshot(descriptor, self.path, old)
                is_same = (found.state, found.superblock) == (old.state, old.superblock)
            if not is_same:
                raise StaleIndexError(
                    f"{self.path} was replaced or edited during this change, which was not made; open it again"
                )
            _mend(descriptor, old)
            yield descriptor

    def create(
        self,
        state: State,
        drafts: list[Draft],
        overwrite: bool,
        timeout: float,
        sources: Sequence[Access] = (),
        may_reuse: bool = False,
    ) -> Snapshot:
        """Write a whole new file, and put it in place at once.

        If the old one is pinned by its readers, `may_reuse` allows a commit inside that, which leaves its bytes there.
        """
        with self._new_file(state, drafts, sources) as (file, snapshot):
            if not (overwrite and host.exists(None, self.path)):
                file.publish(overwrite=False)
                return snapshot
            try:
                with replacer_lock(self.path, timeout) as let_go:  # or a rebalance could put the old index back
                    _publish_over(file, let_go)
            except OSError as error:
                if not (may_reuse and _is_pinned(error)) or self.has_other_names:
                    raise
                if sources and access_of(file.descriptor) != access_of(self.path):  # its readers may not see these rows
                    raise
                return self._commit_over(snapshot, timeout, error)
        return snapshot

    def _commit_over(self, new: Snapshot, timeout: float, refusal: OSError) -> Snapshot:
        """Make another index the next commit of a file that can't be replaced. Its readers keep theirs."""
        with writer_lock(self.path, timeout):
            try:
                old = self.newest(flags=os.O_RDWR)
            except FormatError, CorruptIndexError:
                raise refusal from None
            if old.superblock is None:
                raise refusal
            snapshot = self.commit(old, new.state, [], [group.copy() for group in new.groups.values()])
        _log.warning(f"{self.path} is in use, so its old contents stay in it, as dead space")
        return snapshot

    def move(self, known: Callable[[], Snapshot], adopt: Callable[[Snapshot], None], timeout: float) -> bool:
        """Copy the newest commit to a new file in this one's place, and return False if that was work in vain.

        This reclaims space where a mapped file can't be replaced. `adopt` is given the copy first, and must drop
        its maps of the old file. If something else still has one, it is given the old file back.
        """
        from kdstore.store import hdf5

        with replacer_lock(self.path, timeout) as let_go:
            old = self.newest(known(), os.O_RDWR)
            with self._unchanged(old) as descriptor:
                if self.has_other_names or host.has_other_readers(self.path):
                    return True
                hdf5.refuse_additions(descriptor, old, self.path)
            drafts = [group.copy() for group in old.groups.values()]
            with self._new_file(old.state, drafts, ()) as (file, snapshot):
                with self._unchanged(old):
                    drafts.clear()
                del old
                try:
                    adopt(snapshot)
                    _publish_over(file, let_go)
                except BaseException as error:
                    adopt(self.newest(snapshot))
                    if not _is_pinned(error):
                        raise
                    return False
        return True

    def rewrite(self, old: Snapshot, state: State, drafts: list[Draft]) -> Snapshot:
        """Commit `drafts` alone, in a new file if that is allowed. This is how space is reclaimed."""
        return self._replace(old, state, drafts) if self.can_reclaim else self.commit(old, state, [], drafts)

    def _replace(self, old: Snapshot, state: State, drafts: list[Draft]) -> Snapshot:
        """Put a new file in the place of `old`, which its readers keep. The writer lock stays with the old one."""
        from kdstore.store import hdf5

        if not self.can_reclaim:
            if not self.has_other_names:
                raise StorageError(
                    f"{self.path} was laid out by other software, so a change needs a new file, "
                    "which can't take its place while it is open; close its other readers and drop their results"
                )
            raise StorageError(
                f"{self.path} was laid out by other software, so a change needs a new file, "
                "which its other hard links wouldn't share; remove those, or change a copy"
            )
        with self._unchanged(old) as descriptor:
            hdf5.refuse_additions(descriptor, old, self.path)
        with self._new_file(state, drafts, ()) as (file, snapshot), self._unchanged(old):
            file.publish(overwrite=True)
        return snapshot

    @contextlib.contextmanager
    def _new_file(
        self, state: State, drafts: list[Draft], sources: Sequence[Access]
    ) -> Iterator[tuple[NewFile, Snapshot]]:
        """Yield a complete file, for the block to publish."""
        from kdstore.store import hdf5

        self._durable = None
        with disk.explained(f"write {self.path}"), NewFile(os.path.realpath(self.path), sources) as file:
            staged = hdf5.stage(file.descriptor, self.path, None, state, [], drafts)
            _fill(file.descriptor, staged, drafts)
            disk.write(file.descriptor, staged.superblock, 0)
            snapshot = _read_back(file.descriptor, self.path, None, drafts)
            file.seal()
            yield file, snapshot
        self._durable = snapshot.state

    def commit(self, old: Snapshot, state: State, keep: list[str], drafts: list[Draft]) -> Snapshot:
        """Add `drafts` after the end of the file, then flip the superblock to a root that includes them."""
        from kdstore.store import hdf5

        if old.superblock is None:  # laid out by h5repack, say, so there may be no superblock to flip
            return self._replace(old, state, [old.groups[name].copy() for name in keep] + drafts)
        with self._unchanged(old) as descriptor:
            size = os.fstat(descriptor).st_size
            staged = hdf5.stage(descriptor, self.path, old, state, keep, drafts)
            if old.state != self._durable:
                # Its writer may have been killed just after a rename, which a power cut would undo.
                with Place(os.path.realpath(self.path)) as place:
                    place.sync()
            try:
                _fill(descriptor, staged, drafts)
                disk.sync(descriptor)
            except BaseException:
                with contextlib.suppress(OSError):
                    _take_back(descriptor, staged, size)
                raise
            try:
                disk.write(descriptor, staged.superblock, 0)
                disk.sync(descriptor)
                snapshot = _read_back(descriptor, self.path, old, drafts)
            except BaseException:  # the caller will hear that it failed, so it must not stand
                with contextlib.suppress(OSError):
                    _mend(descriptor, old)
                    _take_back(descriptor, staged, staged.end - superblock.TRAILER_SIZE)  # a reader may use the rest
                raise
        self._durable = snapshot.state
        return snapshot

    def check(self, snapshot: Snapshot) -> None:
        """Check all that leads to the snapshot's arrays, if the path still names its file."""
        from kdstore.store import hdf5

        with contextlib.suppress(MissingFileError), self._opened(os.O_RDONLY) as descriptor:
            if inode_of(os.fstat(descriptor)) != snapshot.inode:
                return
            current = read_snapshot(descriptor, self.path, snapshot)
            if part := damaged_end(descriptor, current):
                raise CorruptIndexError(f"{self.path} is damaged in {part}; a rebalance mends it")
            _, entries = hdf5.read_manifest(descriptor, self.path, current)
            if entries != {name: group.entry for name, group in current.groups.items()}:
                raise CorruptIndexError(f"{self.path} is damaged: its HDF5 metadata disagrees with its manifest")


def _publish_over(file: NewFile, let_go: Callable[[], None]) -> None:
    let_go()
    try:
        file.publish(overwrite=True)
    except OSError as error:
        if not (_is_pinned(error) and gc.collect()):  # the map may have been only garbage
            raise
        file.publish(overwrite=True)


def _is_pinned(error: BaseException) -> bool:
    """Tell whether a rename failed because the file that it would replace is in use."""
    return host.PINS_MAPPED_FILES and isinstance(error, OSError) and error.errno == errno.EBUSY


def _take_back(descriptor: int, staged: "Staged", size: int) -> None:
    """Cut a failed commit off at `size`, or at least spoil its trailer, which could pass for the spare superblock."""
    if not host.PINS_MAPPED_FILES:
        disk.truncate(descriptor, size)
    elif os.fstat(descriptor).st_size >= staged.end:
        disk.write(descriptor, bytes(superblock.TRAILER_SIZE), staged.end - superblock.TRAILER_SIZE)


def _mend(descriptor: int, snapshot: Snapshot) -> None:
    """Make the superblock on disk that of `snapshot`, if it is torn or has moved on."""
    if snapshot.superblock and host.pread(descriptor, superblock.SIZE, 0) != snapshot.superblock:
        disk.write(descriptor, snapshot.superblock, 0)
        disk.sync(descriptor)


def _fill(descriptor: int, staged: "Staged", drafts: list[Draft]) -> None:
    """Write all of a commit but its superblock."""
    for draft in drafts:
        draft.write(_FileSink(descriptor, staged.entries[draft.name], draft.nbytes > HUGE))
    for offset, metadata in staged.writes:
        disk.write(descriptor, metadata, offset)


class _FileSink:
    """Writes a group's arrays at their places, and has the disk begin on them at once."""

    def __init__(self, descriptor: int, entry: Entry, is_huge: bool) -> None:
        self._descriptor, self._entry, self._is_huge = descriptor, entry, is_huge
        self._queued = {name: entry.offset(name) for name in entry.arrays}

    def __call__(self, name: str, offset: int, data: np.ndarray) -> None:
        start, queued = self._entry.offset(name), self._queued[name]
        disk.write(self._descriptor, data, start + offset)
        whole = (start + offset + len(data)) // WRITEBACK_STEP * WRITEBACK_STEP
        if whole > queued:
            # Asking again for bytes that have since reached the disk drops them from the cache.
            if self._is_huge and queued - DROP_LAG >= start:
                disk.start_writeback(self._descriptor, queued - DROP_LAG, whole - queued + 2 * WRITEBACK_STEP)
            disk.start_writeback(self._descriptor, queued, whole - queued)
            self._queued[name] = whole


def _read_back(descriptor: int, path: str, old: Snapshot | None, drafts: list[Draft]) -> Snapshot:
    """Map the commit that was just written. Its new groups have come straight from memory, and need no check."""
    snapshot = read_snapshot(descriptor, path, old)
    for draft in drafts:
        snapshot.groups[draft.name].gate.trust_all()
    return snapshot


Store = MemoryStore | FileStore
