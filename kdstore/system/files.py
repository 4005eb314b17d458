"""The one way to make a file: it takes its name only once it is complete and synced.

Where the system allows, it has no name at all until then, so not even a kill leaves anything behind. Elsewhere it
is a hidden *draft* beside its place. A draft is locked while it is in use, so the next writer can tell one that was
abandoned, and removes it.
"""

import contextlib
import errno
import os
from collections.abc import Iterator, Sequence
from typing import IO

from kdstore.errors import IndexLockedError, KDStoreError
from kdstore.system import disk, host, lock, signals
from kdstore.system.access import Access, access_of, create, pass_on

MAX_DRAFTS = 8  # of one file at a time. They are numbered, so that finding them needs no listing of the folder
_LONGEST_STEM = 230  # bytes of a name that leave room for a suffix


class Place(contextlib.AbstractContextManager["Place"]):
    """The name at the real path `path`, in its open folder."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._folder, self.name = os.path.split(path)
        self.descriptor = host.open_folder(self._folder)
        stem = os.fsencode(self.name)[:_LONGEST_STEM].decode(errors="ignore")
        self.drafts = [f".{stem}.kdstore-new{number or ''}" for number in range(MAX_DRAFTS)]
        self.outgoing = f".{stem}.kdstore-old"  # the way back, for the moment in which the file is replaced

    def __exit__(self, *_: object) -> None:
        os.close(self.descriptor)

    def beside(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def names(self, name: str, file: str | int) -> bool:
        """Return whether `name` is a name of `file`, which is a path or a descriptor."""
        try:
            other = os.stat(file) if isinstance(file, int) else host.status(None, file)
            return os.path.samestat(host.status(self.descriptor, name), other)
        except OSError:
            return False

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            host.remove(self.descriptor, name)

    @signals.deferred()
    def clear_leftovers(self) -> None:
        """Remove what killed writers of this file have left."""
        self.remove(self.outgoing)
        for name in self.drafts:
            if not host.exists(self.descriptor, name):
                continue
            with contextlib.suppress(KDStoreError), lock.attempt(self.beside(name), alone=True) as is_abandoned:
                if is_abandoned or self.names(name, self.path):
                    self.remove(name)

    def sync(self) -> None:
        if host.RENAMES_DURABLY:
            return
        try:
            disk.sync(self.descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems can't sync a folder
                raise


class NewFile(contextlib.AbstractContextManager["NewFile"]):
    """A file for the real path `path`. Write to its `descriptor`, then `seal` and `publish` it.

    It allows nobody more than `sources` do, or the file that it replaces. It holds its own writer lock, so that
    nobody changes it under its new name while that could still be taken back.
    """

    def __init__(self, path: str, sources: Sequence[Access] = ()) -> None:
        self._sources, self._cleanup = sources, contextlib.ExitStack()
        self._draft: str | None = None
        try:
            with signals.deferred():
                self._place = self._cleanup.enter_context(Place(path))
                self._place.clear_leftovers()
                if not self._open_nameless():
                    self._open_draft()
            self._usual_mode = os.fstat(self.descriptor).st_mode & 0o777
            self._restrict()
        except BaseException:
            self._cleanup.close()
            raise

    def __exit__(self, *_: object) -> None:
        with signals.deferred():
            self._drop_draft_name()
            self._cleanup.close()

    def _open_nameless(self) -> bool:
        if not (hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd")):
            return False
        try:
            self.descriptor = os.open(".", os.O_TMPFILE | os.O_RDWR, 0o666, dir_fd=self._place.descriptor)
        except OSError:
            return False
        return self._hold(f"/proc/self/fd/{self.descriptor}")

    def _open_draft(self) -> None:
        replaced = access_of(self._place.path)
        for name in self._place.drafts:
            with contextlib.suppress(FileExistsError):
                self.descriptor = create(self._place.descriptor, name, replaced, self._sources)
                # Until it is locked, another writer may take it for abandoned.
                if self._hold(self._place.beside(name)) and self._place.names(name, self.descriptor):
                    self._draft = name
                    return
        raise self._crowded()

    def _hold(self, path: str) -> bool:
        self._cleanup.callback(os.close, self.descriptor)
        try:
            return self._cleanup.enter_context(lock.attempt(path))
        except OSError:  # on a file system without locks, nobody can take it for abandoned either
            return True

    def _name_draft(self) -> None:
        for name in self._place.drafts:
            with contextlib.suppress(FileExistsError), signals.deferred():
                os.link(f"/proc/self/fd/{self.descriptor}", name, dst_dir_fd=self._place.descriptor)
                self._draft = name
                return
        raise self._crowded()

    def _drop_draft_name(self) -> None:
        if self._draft and self._place.names(self._draft, self.descriptor):
            self._place.remove(self._draft)

    def _crowded(self) -> IndexLockedError:
        return IndexLockedError(
            f"{MAX_DRAFTS} other programs are writing {self._place.path}; if none is, remove {self._place.drafts[0]}*"
        )

    def _restrict(self) -> None:
        pass_on(self.descriptor, self._usual_mode, access_of(self._place.path), self._sources)

    def seal(self) -> None:
        """Make the contents durable."""
        self._restrict()  # again, since writing can take long enough for someone to change a mode
        disk.sync(self.descriptor)

    def publish(self, overwrite: bool) -> None:
        """Give the sealed file its name, durably. If that fails, the name means what it did before."""
        place, at = self._place, self._place.descriptor
        replaces = overwrite and host.exists(at, place.name)
        if not self._draft:
            self._name_draft()
        assert self._draft is not None
        try:
            if replaces:
                with contextlib.suppress(OSError):  # a file system with no links offers no way back
                    host.link(at, place.name, place.outgoing)
            disk.rename(at, self._draft, place.name, overwrite)
            place.sync()
        except BaseException:
            with contextlib.suppress(OSError):
                self._withdraw(replaces)
            raise
        finally:
            place.remove(place.outgoing)

    def _withdraw(self, replaced: bool) -> None:
        place = self._place
        if place.names(place.name, self.descriptor):
            if replaced:
                disk.rename(place.descriptor, place.outgoing, place.name, overwrite=True)
            else:
                place.remove(place.name)
            place.sync()


@contextlib.contextmanager
def writing(path: str | os.PathLike[str], sources: Sequence[Access] = ()) -> Iterator[IO[bytes]]:
    """Yield a binary file that replaces `path` if the block succeeds. A pipe or a device is simply written to."""
    with disk.explained(f"write {os.fspath(path)}"):
        if os.path.exists(path) and not os.path.isfile(path):  # a folder fails here, before any work
            with open(path, "wb") as file:
                yield file
            return
        with NewFile(os.path.realpath(path), sources) as new:
            with open(new.descriptor, "wb", closefd=False) as file:
                yield file
            new.seal()
            new.publish(overwrite=True)


@contextlib.contextmanager
def sole_use(marker: str, busy: str) -> Iterator[None]:
    """Hold a lock that stands for a whole job, on the empty file `marker`. If another has it, raise with `busy`."""
    with disk.explained(f"make {marker}"), contextlib.suppress(FileExistsError), NewFile(marker) as new:
        if host.HAS_MODES:
            os.fchmod(new.descriptor, 0o666)  # so that one left by a killed job is in no other user's way
        new.publish(overwrite=False)
    with lock.attempt(marker) as is_held:
        if not is_held:
            raise IndexLockedError(busy)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                os.unlink(marker)
