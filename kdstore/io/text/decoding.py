"""A text file's bytes as blocks of whole lines, in UTF-8, with every line ending in a line feed."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import webencodings

from kdstore.common.messages import show
from kdstore.errors import InputError

MAX_LINE_BYTES = 1 << 20


def count_lines(block: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))  # faster than bytes.count


def _encoding(label: str | None) -> Any:
    label = label or "utf-8"
    try:
        "".encode(label if webencodings.lookup(label) is None else "utf-8")  # refuses codecs that aren't text
    except LookupError:
        raise InputError(f"the encoding {show(label)} is unknown; try one such as cp1252 or utf-16le") from None
    return webencodings.lookup(label) or webencodings.Encoding(label, codecs.lookup(label))


def _pieces(file: Any) -> Iterator[bytes]:
    """Yield the bytes of a binary file, unzipped if need be. The last piece is empty."""
    if not hasattr(file, "peek"):
        file = io.BufferedReader(file)
    if file.peek(2).startswith(b"\x1f\x8b"):
        file = gzip.GzipFile(fileobj=file)
    try:
        yield from iter(lambda: file.read(MAX_LINE_BYTES // 2), b"")
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"the gzip data is damaged or cut short ({error}); get a fresh copy") from error
    yield b""


def _with_line_feeds(block: bytes, final: bool) -> bytes:
    """End every line in a line feed. A return at the very end waits, as a line feed may follow it."""
    waiting = b"\r" * (block.endswith(b"\r") and not final)
    data = np.frombuffer(block, np.uint8, len(block) - len(waiting))
    paired = np.append((data[:-1] == ord("\r")) & (data[1:] == ord("\n")), False)[: len(data)]
    return data[~paired].tobytes().replace(b"\r", b"\n") + waiting


def line_blocks(file: Any, encoding: str | None, line: int = 1) -> Iterator[bytes]:
    """Yield blocks of whole lines. A byte-order mark outranks `encoding`. `line` numbers the first."""
    decoder = webencodings.IncrementalDecoder(_encoding(encoding), errors="strict")
    rest = b""
    for piece in _pieces(file):
        try:
            block = rest + decoder.decode(piece, final=not piece).encode()
        except UnicodeError as error:
            before = getattr(error, "object", b"")[: getattr(error, "start", 0)]
            line += len((before + b".").splitlines()) - 1 if isinstance(before, bytes) else 0
            raise InputError(
                f"line {line} isn't {getattr(error, 'encoding', encoding)} text; if this is a text file, "
                'name its encoding, as in encoding="cp1252" (--encoding cp1252)'
            ) from None
        if b"\r" in block:
            block = _with_line_feeds(block, final=not piece)
        if (nul := block.find(b"\0")) >= 0:
            raise InputError(
                f"line {line + count_lines(block[:nul])} has a zero byte, so the file is binary or damaged; "
                'if it is UTF-16 text, pass encoding="utf-16le" (--encoding utf-16le)'
            )
        if len(block) > MAX_LINE_BYTES and block.find(b"\n", 0, MAX_LINE_BYTES + 1) < 0:
            raise InputError(f"line {line} is longer than the limit of 1 MiB; put each point on its own line")
        if not piece and block and not block.endswith(b"\n"):
            block += b"\n"
        stop = block.rfind(b"\n") + 1
        block, rest = block[:stop], block[stop:]
        if block:
            yield block
            line += count_lines(block)
