"""Checks the plain arguments of public calls."""

import math
import numbers
import operator
import re
import sys
from typing import Any

import numpy as np

from kdstore.common.messages import show
from kdstore.common.numbers import INFINITY, UNSIGNED
from kdstore.errors import ArgumentError, InputError, UnknownKeyError
from kdstore.system.limits import require_room, usable_cores

_QUANTITY = re.compile(rf"\s*([-+]?(?:{UNSIGNED}|{INFINITY}))\s*(\D*?)\s*")
_SIZES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in [("", 1000), ("b", 1000), ("ib", 1024)]
}
MAX_WORKERS = 1024
LEAST_MEMORY = 16_000


def quantity(name: str, text: str, units: dict[str, Any]) -> float:
    """Read a number with a unit, such as "25km"."""
    match = _QUANTITY.fullmatch(text.lower()) if len(text) < 100 else None
    if not match or match[2] not in units:
        known = ", ".join(unit for unit in units if unit)
        needed = f"a number, alone or with one of the units {known}" if known else "a number with no unit"
        raise ArgumentError(name, f"must be {needed}, not {show(text)}")
    return float(match[1]) * units[match[2]]


def number(name: str, value: Any, least: float, unit: str = "") -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or not float(value := clamp(value)) >= least:
        raise ArgumentError(name, f"must be a number from {least:g}{unit} up, not {show(value)}")
    return float(value)


def clamp(value: Any) -> Any:
    """Return a number as it is, or an infinity if it is an int too large for `float`."""
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        return math.inf if value > 0 else -math.inf
    return value


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise ArgumentError(name, f"must be True or False, not {show(value)}")
    return bool(value)


def whole_number(name: str, value: Any, least: int) -> int:
    if not isinstance(value, int | np.integer) or isinstance(value, bool) or not least <= value < 2**62:
        raise ArgumentError(name, f"must be a whole number from {least} up, not {show(clamp(value))}")
    return operator.index(value)


def choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(name, f"must be {' or '.join(map(repr, choices))}, not {show(value)}")
    return value


def memory_bytes(memory: Any, name: str = "memory") -> float:
    size = quantity(name, memory, _SIZES) if isinstance(memory, str) else memory
    return min(number(name, size, LEAST_MEMORY, " bytes"), 2.0**60)


def worker_count(workers: Any) -> int:
    if workers is None or (isinstance(workers, int | np.integer) and workers == -1):
        return usable_cores()
    return min(whole_number("workers", workers, 1), MAX_WORKERS)


def id_array(ids: Any) -> np.ndarray:
    """Return ids as int64, in their own shape."""
    if isinstance(ids, range):
        id_array([*ids[:1], *ids[-1:]])  # refuses ends past 64 bits
        require_room(8 * (count := (ids.stop - ids.start) // ids.step), f"{count:,} ids", "a shorter range, or where")
        return np.arange(ids.start, ids.stop, ids.step) if ids else np.empty(0, np.int64)
    try:
        array = np.asarray(sorted(ids) if isinstance(ids, set | frozenset) else ids)
    except ValueError, TypeError:
        array = np.array(None)
    if array.dtype == bool and array.size:
        raise InputError("ids must be integers, not booleans; to use a mask, pass np.flatnonzero(mask)")
    is_whole = array.dtype.kind in "iu" or all(type(value) is int for value in array.flat)
    if not is_whole or np.ma.is_masked(ids):
        raise InputError(f"ids must be integers, not {show(ids)}")
    if array.dtype.kind in "uO" and len(huge := array[abs(array) >= 2**63]):
        raise UnknownKeyError(f"id {show(clamp(huge[0]))} was never issued")
    return array.astype(np.int64, order="C", copy=False)
