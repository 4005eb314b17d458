"""How arguments reach a kernel: as a C struct of 8-byte words, with a *signature* that describes their types."""

import struct
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import numpy as np

from kdstore.kernels.arguments import Fixed

ENTRY = "kdstore_entry"  # the one symbol of a kernel's object file: `int64 (words, start, stop)`


Item = TypeVar("Item", bound=tuple[Any, ...])


class Structs(Generic[Item]):
    """Tuples of one type, which a kernel indexes like an array. There must be at least one."""

    def __init__(self, items: Iterable[Item]) -> None:
        self.items = list(items)  # keeps their arrays alive
        words: list[int] = []
        self.signature = [flatten(item, words) for item in self.items][-1]
        self.words = np.array(words, np.int64)


def flatten(value: Any, words: list[int]) -> Any:
    """Append `value` to `words` as a C struct of 8-byte fields, and return a description of its type."""
    if isinstance(value, np.ndarray):
        assert value.flags.c_contiguous
        words.append(value.ctypes.data if value.size else 0)
        return value.dtype.str
    if isinstance(value, tuple):
        return (type(value), *[flatten(field, words) for field in value])
    if isinstance(value, Structs):
        words.append(value.words.ctypes.data)
        return (Structs, value.signature)
    if isinstance(value, float):
        words += struct.unpack("q", struct.pack("d", value))
        return float
    words.append(value)
    return int(value) if isinstance(value, Fixed) else int
