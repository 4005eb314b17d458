"""How arguments reach a kernel: as a C struct of 8-byte words, with a *signature* that describes their types."""

import ctypes
import functools
import struct
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import numpy as np

from kdstore.kernels.arguments import Fixed

ENTRY = "kdstore_entry"  # the one symbol of a kernel's object file: `int64 (words, start, stop)`
CONSTANTS = "kdstore_constants"  # a table in its IR, with a row (is fixed, value) for each of `constants`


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
    if type(value) is int:
        words.append(value)
        return int
    if isinstance(value, np.ndarray):
        assert value.flags.c_contiguous
        words.append(_address(value) if value.size else 0)
        return _type_name(value.dtype)
    if isinstance(value, tuple):
        return (type(value), *[flatten(field, words) for field in value])
    if isinstance(value, Structs):
        words.append(_address(value.words))
        return (Structs, value.signature)
    if isinstance(value, float):
        words += struct.unpack("q", struct.pack("d", value))
        return float
    words.append(value)
    return int(value) if isinstance(value, Fixed) else int


def _address(array: np.ndarray) -> int:
    """Return `array.ctypes.data` in a tenth of the time. NumPy's C interface puts it first after the object's head."""
    return ctypes.c_ssize_t.from_address(id(array) + object.__basicsize__).value


@functools.cache
def _type_name(dtype: np.dtype) -> str:
    return dtype.str


def constants(signature: Any) -> list[int | None]:
    """Return the value of each int in order, or None if it isn't `Fixed`. Those inside `Structs` don't count."""
    if isinstance(signature, tuple) and signature[0] is not Structs:
        return [value for field in signature[1:] for value in constants(field)]
    if isinstance(signature, int):
        return [signature]
    return [None] if signature is int else []


def unfixed(signature: Any) -> Any:
    """Return just the types: the signature as it would be with no `Fixed` value."""
    if isinstance(signature, tuple):
        return (signature[0], *map(unfixed, signature[1:]))
    return int if isinstance(signature, int) else signature
