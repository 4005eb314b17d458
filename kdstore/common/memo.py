"""Remembers answers, up to a bound."""

from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

MOST_REMEMBERED = 64


def remember(memo: dict[Key, Value], key: Key, value: Value) -> Value:
    """Store `value` and return it. A full memo starts afresh, so that a look-up has no order to keep."""
    if len(memo) >= MOST_REMEMBERED:
        memo.clear()
    memo[key] = value
    return value
