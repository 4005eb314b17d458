"""The two ends of the file: HDF5's superblock, which a commit flips, and our trailer, which it ends with."""

import struct
from typing import NamedTuple

import xxhash

SIGNATURE = b"\x89HDF\r\n\x1a\n"
SIZE = 48
# Version 2, with 8-byte addresses and lengths, no flags, a base address of 0 and no extension.
_PREFIX = SIGNATURE + bytes([2, 8, 8, 0]) + struct.pack("<Qq", 0, -1)
_TRAILER = struct.Struct(f"<8s{SIZE}sQQQ")
TRAILER_MARK = b"kdstore\0"
TRAILER_SIZE = _TRAILER.size + 8


class Superblock(NamedTuple):
    end: int  # of the file, as far as HDF5 is concerned
    root: int  # the address of the root group

    def pack(self) -> bytes:
        fields = _PREFIX + struct.pack("<QQ", *self)
        return fields + struct.pack("<I", _lookup3(fields))

    @classmethod
    def unpack(cls, data: bytes) -> Superblock | None:
        """Return None if `data` is damaged, or is a kind of superblock that kdstore doesn't write."""
        if len(data) != SIZE:
            return None
        found = cls(*struct.unpack_from("<QQ", data, len(_PREFIX)))
        return found if found.pack() == data else None


class Trailer(NamedTuple):
    """A spare superblock, and a way to the manifest that doesn't need the HDF5 library."""

    superblock: bytes
    manifest_offset: int
    manifest_size: int
    manifest_checksum: int

    def pack(self) -> bytes:
        fields = _TRAILER.pack(TRAILER_MARK, *self)
        return fields + xxhash.xxh3_64_digest(fields)

    @classmethod
    def unpack(cls, data: bytes) -> Trailer | None:
        if len(data) != TRAILER_SIZE:
            return None
        found = cls(*_TRAILER.unpack_from(data)[1:])
        return found if found.pack() == data else None


def _lookup3(data: bytes) -> int:
    """Return Bob Jenkins's lookup3 hash, which is HDF5's checksum for metadata."""
    word = 2**32 - 1

    def rotated(value: int, count: int) -> int:
        return (value << count | value >> 32 - count) & word

    a = b = c = 0xDEADBEEF + len(data)
    blocks = list(struct.iter_unpack("<3I", data + bytes(-len(data) % 12)))
    for number, (x, y, z) in enumerate(blocks, 1):
        a, b, c = a + x & word, b + y & word, c + z & word
        if number < len(blocks):
            for count in (4, 6, 8, 16, 19, 4):  # each round renames the three, and six restore the names
                a, b, c = b, c + b & word, (a - c & word) ^ rotated(c, count)
    for count in (14, 11, 25, 16, 4, 14, 24):
        a, b, c = b, (c ^ b) - rotated(b, count) & word, a
    return b
