"""Compressed files, which may hold text."""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import IO, Any

from kdstore.common.messages import listing
from kdstore.errors import InputError
from kdstore.io.formats.damage import damage_reported

SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")


def _open_zstd(file: IO[bytes]) -> Any:
    import pyarrow as pa

    return pa.CompressedInputStream(file, "zstd")


def _open_zip(file: IO[bytes]) -> IO[bytes]:
    if not file.seekable():
        raise InputError("a zip file can't be read through a pipe; pass its path")
    archive = zipfile.ZipFile(file)
    # macOS adds a folder of attributes to every archive that it makes.
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if len(names) != 1:
        raise InputError(
            f"a zip file must hold one file, but this holds {listing(names)}; unzip the one with the points"
        )
    return archive.open(names[0])


_OPENERS: dict[tuple[bytes, ...], tuple[str, Callable[[IO[bytes]], Any]]] = {
    (b"\x1f\x8b",): ("gzip", gzip.open),
    tuple(b"BZh%d" % level for level in range(1, 10)): ("bzip2", bz2.open),
    (b"\xfd7zXZ",): ("xz", lzma.open),
    (b"\x28\xb5\x2f\xfd",): ("zstd", _open_zstd),
    (b"PK\x03\x04", b"PK\x05\x06"): ("zip", _open_zip),
}


class _Unpacked(io.RawIOBase):
    """A decompressor, whose errors are reported as damage."""

    def __init__(self, stream: Any, kind: str) -> None:
        self._stream, self._kind = stream, kind

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with damage_reported(self._kind):
            return self._stream.readinto(buffer)


def decompressed(file: IO[bytes], start: bytes, stack: ExitStack) -> tuple[Any, str | None] | None:
    """If a file that begins with `start` is compressed, return its contents and any name that an archive gives them."""
    for signatures, (kind, opener) in _OPENERS.items():
        if start.startswith(signatures):
            with damage_reported(kind):
                stream = stack.enter_context(opener(file))
            return io.BufferedReader(_Unpacked(stream, kind)), stream.name if kind == "zip" else None
    return None
