"""Counts the features of a GeoJSON file, to tell whether GDAL gave them all.

GDAL passes over any whose "type" isn't exactly "Feature", and says nothing.
"""

import re
from collections.abc import Iterator
from typing import IO

import numpy as np

_BLOCK_BYTES = 1 << 20
_KEY_BYTES = 256  # before a bracket, in which to look for its key
_FEATURES_KEY = re.compile(rb'"features"\s*:\s*\Z')


def count_features(file: IO[bytes]) -> int:
    """Return how many objects the outermost object has in its array "features"."""
    count, depth, quotes, before, in_features = 0, 0, 0, b"", False
    for block in _unescaped(file):
        data = np.frombuffer(block, np.uint8)
        folded, quoted = data | 0x20, np.flatnonzero(data == ord('"'))  # square brackets fold into curly ones
        places = np.flatnonzero((folded == ord("{")) | (folded == ord("}")))
        places = places[(quotes + quoted.searchsorted(places)) % 2 == 0]
        opens = folded[places] == ord("{")
        steps = np.where(opens, 1, -1)
        depths = depth + steps.cumsum()

        members, text = places[opens & (depths == 2)], before + block
        keys = (text[max(end - _KEY_BYTES, 0) : end] for end in members + len(before))
        are_features = np.array([in_features, *(bool(_FEATURES_KEY.search(key)) for key in keys)])
        objects = places[(data[places] == ord("{")) & (depths == 3)]
        count += int(are_features[members.searchsorted(objects)].sum())

        depth, quotes = depth + int(steps.sum()), quotes + len(quoted)
        before, in_features = text[-_KEY_BYTES:], bool(are_features[-1])
    return count


def _unescaped(file: IO[bytes]) -> Iterator[bytes]:
    """Yield a file in blocks, without the quotes and backslashes that are escaped."""
    file.seek(0)
    rest = b""
    while block := file.read(_BLOCK_BYTES):
        block = (rest + block).replace(b"\\\\", b"").replace(b'\\"', b"")
        rest = b"\\" if block.endswith(b"\\") else b""
        yield block.removesuffix(rest)
