"""How arguments reach a kernel: as a C struct of 8-byte words, with a *signature* that describes their types."""

import functools
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np

from kdstore.common.aligned import first_byte
from kdstore.kernels.arguments import Fixed

ENTRY = "kdstore_entry"  # the one symbol of a kernel's object file: `int64 (words, start, stop)`
CONSTANTS = "kdstore_constants"  # a table in its IR, with a row (is fixed, value) for each of `constants`
_WORD, _FLOAT = struct.Struct("q"), struct.Struct("d")


class Structs[Item: tuple[Any, ...]]:
    """Tuples of one type, which a kernel indexes like an array. There must be at least one."""

    def __init__(self, items: Iterable[Item]) -> None:
        self.items = list(items)  # keeps their arrays alive
        words: list[int] = []
        self.signature = [flatten(item, words) for item in self.items][-1]
        self.words = np.array(words, np.int64)


def flatten(fields: tuple[Any, ...], words: list[int]) -> tuple[Any, ...]:
    """Append a tuple to `words` as a C struct of 8-byte fields, and return a description of its type.

    A small job spends much of its time here, so only a tuple within costs another call.
    """
    signature: list[Any] = [type(fields)]
    for value in fields:
        kind = type(value)
        description: Any
        if kind is int:
            word, description = value, int
        elif kind is Fixed:
            word, description = value, int(value)
        elif isinstance(value, np.ndarray):
            assert value.flags.c_contiguous
            word, description = first_byte(value) if value.size else 0, _type_name(value.dtype)
        elif isinstance(value, tuple):
            signature.append(flatten(value, words))
            continue
        elif isinstance(value, float):
            word, description = _WORD.unpack(_FLOAT.pack(value))[0], float
        elif isinstance(value, Structs):
            word, description = first_byte(value.words), (Structs, value.signature)
        else:
            word, description = value, int
        words.append(word)
        signature.append(description)
    return tuple(signature)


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
