"""A text file's bytes as blocks of whole lines in UTF-8. Line ends stay as they are: a quoted value may hold them."""

import codecs
import itertools
import re
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import webencodings

from kdstore.common.messages import show
from kdstore.errors import InputError
from kdstore.io.model import LineError, ReadRequest
from kdstore.io.text_options import spelt

MAX_RECORD_BYTES = 1 << 20
LINE_END = r"(?:\r\n?+|\n)"
_PIECE_BYTES = 1 << 18  # decoded at a time: few enough to stay in the processor's cache
_GROWTH = 4  # a one-digit field and its delimiter take four times the room once parsed


def count_lines(block: bytes) -> int:
    data = np.frombuffer(block, np.uint8)  # several times faster than bytes.count
    ends = data == ord("\n")
    if b"\r" in block:
        returns = data == ord("\r")
        return int(np.count_nonzero(returns) + np.count_nonzero(ends[1:] & ~returns[:-1]) + ends[0])
    return int(np.count_nonzero(ends))


def skip_lines(block: bytes, count: int) -> bytes:
    return re.split(LINE_END.encode(), block, maxsplit=min(count, len(block)))[-1] if count else block


def too_long(line: int) -> LineError:
    return LineError(f"line {line} is longer than the limit of 1 MiB for a record; put each point on its own line")


def line_blocks(file: IO[bytes], request: ReadRequest, line: int = 1) -> Iterator[bytes]:
    """Yield blocks that parse to about `chunk_bytes`, and have room for any record. `line` numbers the first line."""
    pieces = _pieces(file, request.text.encoding or "utf-8", line)
    count = max(request.chunk_bytes // _GROWTH, MAX_RECORD_BYTES) // _PIECE_BYTES
    return iter(lambda: b"".join(itertools.islice(filter(None, pieces), count)), b"")


def _pieces(file: IO[bytes], encoding: str, line: int) -> Iterator[bytes]:
    decoder, rest = webencodings.IncrementalDecoder(_encoding(encoding), errors="strict"), b""
    for data in itertools.chain(iter(lambda: file.read(_PIECE_BYTES), b""), [b""]):
        try:
            text = rest + decoder.decode(data, final=not data).encode()
        except UnicodeError as error:
            read = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
            raise _not_text(line + count_lines(rest + read), has_zeros=b"\0" in data) from None
        if b"\0" in text:
            raise _not_text(line + count_lines(text.partition(b"\0")[0]), has_zeros=True)
        if text and not data:
            text += b"\n"
        stop = text.rfind(b"\n") + 1
        stop = text.rfind(b"\r", stop, -1) + 1 or stop  # a CR at the very end waits, as an LF may follow it
        lines, rest = text[:stop], text[stop:]
        yield lines
        line += count_lines(lines)
        if len(rest) > MAX_RECORD_BYTES:
            raise too_long(line)


def _encoding(label: str) -> Any:
    try:
        "".encode(label if webencodings.lookup(label) is None else "utf-8")  # refuses codecs that aren't text
    except LookupError, ValueError:
        raise InputError(f"the encoding {show(label)} is unknown; try one such as cp1252 or utf-16le") from None
    return webencodings.lookup(label) or webencodings.Encoding(label, codecs.lookup(label))


def _not_text(line: int, has_zeros: bool) -> LineError:
    if has_zeros:
        return LineError(
            f"line {line} has a zero byte, so the file is damaged or binary, and its format isn't supported; "
            f"convert it to CSV or Parquet, or for UTF-16 text pass {spelt('encoding', 'utf-16le')}"
        )
    return LineError(f"line {line} can't be decoded; name its encoding, as in {spelt('encoding', 'cp1252')}")
