"""Opens one commit of a file. A reader takes no lock and writes nothing: its mapping is its snapshot."""

import os

import xxhash

from kdstore.errors import CorruptIndexError, FormatError
from kdstore.store import manifest, superblock
from kdstore.store.groups import Group, Snapshot  # which pickles of format 1 look for in this module
from kdstore.store.superblock import Superblock, Trailer
from kdstore.system import host

READS = 3  # of a superblock: a read can overlap a writer's flip, and see half of it


def inode_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _trailer_before(descriptor: int, end: int) -> Trailer | None:
    start = end - superblock.TRAILER_SIZE
    return Trailer.unpack(host.pread(descriptor, superblock.TRAILER_SIZE, start)) if start > 0 else None


def _find_trailer(descriptor: int, path: str) -> Trailer | None:
    """Return the newest commit's trailer, or None if it isn't where kdstore would have left it."""
    for _ in range(READS):
        head = host.pread(descriptor, superblock.SIZE, 0)
        if found := Superblock.unpack(head):
            size = os.fstat(descriptor).st_size
            if size < found.end:
                raise CorruptIndexError(f"{path} is cut short: it has {size:,} of its {found.end:,} bytes")
            trailer = _trailer_before(descriptor, found.end)
            return trailer if trailer and trailer.superblock == head else None
    # A power cut tore the superblock. The commit was synced before that, so its spare is good.
    if trailer := _trailer_before(descriptor, os.fstat(descriptor).st_size):
        return trailer
    if not head.startswith(superblock.SIGNATURE):
        raise FormatError(f"{path} is not a kdstore index: it is {'not an HDF5 file' if head else 'empty'}")
    return None


def damaged_end(descriptor: int, snapshot: Snapshot) -> str | None:
    """Name the superblock or the trailer, if it is damaged and the file could be opened only by the other."""
    for _ in range(READS):
        head = host.pread(descriptor, superblock.SIZE, 0)
        if found := Superblock.unpack(head):
            start = found.end - superblock.TRAILER_SIZE
            tail = host.pread(descriptor, superblock.TRAILER_SIZE, max(start, 0))
            is_damaged = (tail.startswith(superblock.TRAILER_MARK) or head in tail) and not Trailer.unpack(tail)
            return f"its trailer, at bytes {start} to {found.end}" if is_damaged else None
    return f"its superblock, at bytes 0 to {superblock.SIZE}" if snapshot.superblock else None


def check_manifest(text: bytes, trailer: Trailer, path: str) -> None:
    if xxhash.xxh3_64_intdigest(text) != trailer.manifest_checksum:
        raise CorruptIndexError(
            f"{path} is damaged: its manifest, at byte {trailer.manifest_offset}, fails its checksum"
        )


def read_snapshot(descriptor: int, path: str, known: Snapshot | None = None) -> Snapshot:
    """Map the file's newest commit. Groups that `known` has mapped already are shared with it."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
    trailer = _find_trailer(descriptor, path)
    if trailer:
        text = host.pread(descriptor, trailer.manifest_size, trailer.manifest_offset)
        check_manifest(text, trailer, path)
        state, entries = manifest.decode(text, path)
    else:
        from kdstore.store.hdf5 import read_manifest

        state, entries = read_manifest(descriptor, path)

    status = os.fstat(descriptor)
    inode = inode_of(status)
    mapped = known.groups if known and known.inode == inode and known.state.uuid == state.uuid else {}
    groups = {}
    for name, entry in entries.items():
        is_known = name in mapped and mapped[name].entry == entry
        groups[name] = mapped[name] if is_known else Group.mapped(descriptor, status, name, entry, path)
    return Snapshot(state, groups, status.st_size, inode, trailer.superblock if trailer else None)
