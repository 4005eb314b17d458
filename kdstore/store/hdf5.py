"""Everything that needs the HDF5 library. It reads the disk, but only ever writes to memory.

HDF5 updates its metadata in place, so a kill or a full disk in the middle of a write can ruin a file.
A commit therefore lets it build a whole new root group in an `Overlay`, and takes only the new bytes.

Signals wait while the library runs: Ctrl-C would break it inside a callback, and get lost inside a finaliser.
Another thread would be no refuge, since the caller may be holding h5py's lock.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np
import xxhash
from h5py import h5a, h5d, h5g, h5o, h5p, h5s, h5t

from kdstore.common.aligned import CACHE_LINE
from kdstore.errors import CorruptIndexError, FormatError, KDStoreError, StorageError
from kdstore.kernels.arguments import PAGE
from kdstore.store import manifest, superblock
from kdstore.store.drafts import Draft
from kdstore.store.groups import Snapshot
from kdstore.store.manifest import MANIFEST, Entry, Shape, State
from kdstore.store.superblock import Superblock, Trailer
from kdstore.system import host, signals

# Format 1.8 has the 48-byte superblock and checksummed metadata.
_WRITING = {"libver": ("v108", "v108"), "alignment_threshold": 1}
PAGED_ARRAY_BYTES = 512 << 10  # from this mean size up, starting each array on a page wastes under a hundredth
_CHECKSUM = "checksum"
_LIBRARY_ERRORS = (OSError, KeyError, ValueError, RuntimeError, TypeError, OverflowError, AttributeError)


class Overlay:
    """A file object that reads the disk up to `base`, under writes that stay in memory.

    No method raises: an exception inside HDF5's callbacks leaves the library in a broken state.
    """

    def __init__(self, descriptor: int, base: int, writes: Iterable[tuple[int, bytes]] = ()) -> None:
        self._descriptor, self._base, self._position = descriptor, base, 0
        self.writes = list(writes)
        self.size = max([base, *(offset + len(data) for offset, data in self.writes)])
        self.error: OSError | None = None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def flush(self) -> None:
        """Do nothing: there is no disk to flush to."""

    def truncate(self, size: int) -> None:
        self.size = size

    def read(self, count: int) -> bytes:
        start, stop = self._position, self._position + count
        result = bytearray(count)
        try:
            stored = host.pread(self._descriptor, min(stop, self._base) - start, start) if start < self._base else b""
            result[: len(stored)] = stored
        except OSError as error:
            self.error = error
        for offset, data in self.writes:
            if offset < stop and start < offset + len(data):
                low, high = max(offset, start), min(offset + len(data), stop)
                result[low - start : high - start] = data[low - offset : high - offset]
        self._position = stop
        return bytes(result)

    def write(self, buffer: Any) -> int:
        data = bytes(buffer)
        self.writes.append((self._position, data))
        self._position += len(data)
        self.size = max(self.size, self._position)
        return len(data)


@contextlib.contextmanager
def _opened(overlay: Overlay, mode: str, path: str, alignment: int = CACHE_LINE) -> Iterator[h5py.File]:
    options = {} if mode == "r" else _WRITING | {"alignment_interval": alignment}
    try:
        with _blamed("/", path), h5py.File(overlay, mode, **options) as file:
            yield file
    finally:
        if overlay.error:  # the cause of whatever else went wrong
            raise overlay.error


@contextlib.contextmanager
def _blamed(part: str, path: str) -> Iterator[None]:
    """Report the library's errors as damage to `part`."""
    try:
        yield
    except KDStoreError:
        raise
    except _LIBRARY_ERRORS as error:
        raise CorruptIndexError(f"{path} is damaged in the HDF5 metadata of {part}: {error}") from error


def _offset_of(dataset: Any, dtype: str, shape: list[int], path: str) -> int:
    if (dataset.dtype, list(dataset.shape)) != (np.dtype(dtype), list(shape)):
        raise CorruptIndexError(f"{path} is damaged: {dataset.name} has the wrong type or shape")
    offset = dataset.id.get_offset()
    if offset is None and dataset.size:
        raise FormatError(
            f"{path} has chunked or compressed datasets, which can't be mapped; "
            f"mend it with: h5repack -f NONE -l CONTI {path} mended.h5"
        )
    return offset or 0


def _read_manifest(file: h5py.File, path: str) -> tuple[State, dict[str, Entry]]:
    with _blamed(f"/{MANIFEST}", path):
        dataset = file[MANIFEST] if file.id.links.exists(MANIFEST.encode()) else None
        if not isinstance(dataset, h5py.Dataset) or _CHECKSUM not in dataset.attrs:
            raise FormatError(f"{path} is an HDF5 file, but not a kdstore index: it has no readable /{MANIFEST}")
        is_sane = dataset.nbytes <= file.id.get_filesize() * 1024  # even if it has been compressed
        text = dataset[()].tobytes() if is_sane else b""
        if xxhash.xxh3_64_intdigest(text) != dataset.attrs[_CHECKSUM]:
            raise CorruptIndexError(f"{path} is damaged: its manifest fails its checksum")
        state, entries = manifest.decode(text, path)
    for name, entry in entries.items():
        for array, place in entry.arrays.items():
            with _blamed(f"/{name}/{array}", path):
                place[2] = _offset_of(file[name][array], place[0], place[1], path)
    return state, entries


@signals.deferred()
def read_manifest(descriptor: int, path: str, snapshot: Snapshot | None = None) -> tuple[State, dict[str, Entry]]:
    """Read the manifest, and every array's offset, as any HDF5 reader would. Slower than by the trailer."""
    head = [(0, snapshot.superblock)] if snapshot and snapshot.superblock else []
    with _opened(Overlay(descriptor, os.fstat(descriptor).st_size, head), "r", path) as file:
        return _read_manifest(file, path)


def _refuse_additions(file: h5py.File, snapshot: Snapshot, inside: Iterable[str], path: str) -> None:
    """Raise if anyone has added to the root or to the groups `inside`, which a commit would drop."""
    expected = {"/": {MANIFEST, *snapshot.groups}} | {f"/{name}/": set(snapshot.groups[name].arrays) for name in inside}
    for folder, names in expected.items():
        group = h5g.open(file.id, folder.encode())
        added = [
            f"{folder}{name.decode(errors='replace')}" for name in group if name.decode(errors="replace") not in names
        ]
        for name in [".", *(names if folder != "/" else [MANIFEST])]:
            if h5o.get_info(group, name.encode()).num_attrs > (name == MANIFEST):
                added.append(f"attributes of {folder}{name}".removesuffix("."))
        if added:
            raise FormatError(
                f"{path} holds {added[0]!r}, which kdstore didn't write and a change would drop; "
                "move it to another file with h5py, then try again"
            )


@signals.deferred()
def refuse_additions(descriptor: int, snapshot: Snapshot, path: str) -> None:
    with _opened(Overlay(descriptor, os.fstat(descriptor).st_size), "r", path) as file:
        _refuse_additions(file, snapshot, snapshot.groups, path)


class Staged(NamedTuple):
    """A commit, but for the contents of its new groups."""

    entries: dict[str, Entry]
    writes: list[tuple[int, bytes]]  # all past the old end of the file, with the trailer last
    superblock: bytes
    end: int


def _reserve(group: Any, name: str, shape: Shape) -> Any:
    """Create a contiguous dataset that has its place in the file, and no contents yet."""
    options = h5p.create(h5p.DATASET_CREATE)
    options.set_alloc_time(h5d.ALLOC_TIME_EARLY)
    options.set_fill_time(h5d.FILL_TIME_NEVER)
    options.set_obj_track_times(False)
    kind, space = h5t.py_create(np.dtype(shape.dtype)), h5s.create_simple(tuple(shape.shape))
    return h5d.create(group, name.encode(), kind, space, dcpl=options)


def _new_group(parent: Any, name: str | None) -> Any:
    options = h5p.create(h5p.GROUP_CREATE)
    options.set_obj_track_times(False)
    return h5g.create(parent, name and name.encode(), gcpl=options)


def _build_root(file: h5py.File, state: State, kept: dict[str, Entry], drafts: list[Draft]) -> Any:
    """Make the next root group. Returns its address, its entries, and the manifest's offset and text."""
    root, entries = _new_group(file.id, None), dict(kept)
    # HDF5 deletes a group that nothing links to. A link from the old root could free some of the old
    # root's bytes for reuse, so the link comes from a group that holds on to itself.
    holder = _new_group(file.id, None)
    h5o.link(holder, holder, b"self")
    h5o.link(root, holder, b"root")
    for name in kept:
        root.links.create_hard(name.encode(), file.id, name.encode())
    for draft in drafts:
        group = _new_group(root, draft.name)
        arrays = {
            name: shape.place(_reserve(group, name, shape).get_offset() or 0)
            for name, shape in draft.shapes_with_checksums().items()
        }
        entries[draft.name] = Entry(draft.facts, arrays)
    text = manifest.encode(state, entries)
    dataset = _reserve(root, MANIFEST, Shape("u1", (len(text),)))
    checksum = h5a.create(dataset, _CHECKSUM.encode(), h5t.STD_U64LE, h5s.create(h5s.SCALAR))
    checksum.write(np.array(xxhash.xxh3_64_intdigest(text), "<u8"))
    return h5o.get_info(root).addr, entries, dataset.get_offset(), text


@signals.deferred()
def stage(
    descriptor: int, path: str, old: Snapshot | None, state: State, keep: list[str], drafts: list[Draft]
) -> Staged:
    """Plan a commit that holds the groups `keep` of `old`, and `drafts`. With no `old`, plan a new file."""
    # Start past everything, even what a killed or failed commit left: a reader may have mapped that.
    base = os.fstat(descriptor).st_size
    previous = Superblock.unpack(old.superblock or b"") if old else None
    overlay = Overlay(descriptor, base, [(0, Superblock(base, previous.root).pack())] if previous else [])
    # So that checking a page of an array reads just one page of the file.
    is_large = sum(draft.nbytes for draft in drafts) > PAGED_ARRAY_BYTES * sum(len(draft.shapes) for draft in drafts)
    with _opened(overlay, "r+" if old else "w", path, PAGE if is_large else CACHE_LINE) as file:
        if old:
            _refuse_additions(file, old, old.groups.keys() - keep, path)
        kept = {name: old.groups[name].entry for name in keep} if old else {}
        root, entries, offset, text = _build_root(file, state, kept, drafts)

    end = overlay.size + superblock.TRAILER_SIZE
    head = Superblock(end, root).pack()
    trailer = Trailer(head, offset, len(text), xxhash.xxh3_64_intdigest(text))
    # The writes to existing bytes are dropped. They only count the new links to kept groups.
    writes = [write for write in overlay.writes if write[0] >= max(base, superblock.SIZE)]
    staged = Staged(entries, [*writes, (offset, text), (overlay.size, trailer.pack())], head, end)
    _rehearse(Overlay(descriptor, base, [*staged.writes, (0, head)]), staged, drafts, base, path)
    return staged


def _rehearse(overlay: Overlay, staged: Staged, drafts: list[Draft], base: int, path: str) -> None:
    """Check that the file would be whole. The commit relies on HDF5's format, not on a supported API."""
    with _opened(overlay, "r", path) as file:
        is_whole = {name.decode() for name in h5g.open(file.id, b"/")} == {MANIFEST, *staged.entries}
        for draft in drafts:
            for array, (_, shape, offset) in staged.entries[draft.name].arrays.items():
                found = h5d.open(file.id, f"{draft.name}/{array}".encode()).get_offset()
                is_whole &= 0 in shape or (found == offset and offset >= base)
        h5d.open(file.id, MANIFEST.encode())
    if not is_whole:
        raise StorageError(
            f"HDF5 {h5py.version.hdf5_version} laid out a commit to {path} unexpectedly; nothing changed"
        )
