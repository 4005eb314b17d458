"""Remembers answers, up to a bound."""

MOST_REMEMBERED = 64


def remember[Key, Value](memo: dict[Key, Value], key: Key, value: Value) -> Value:
    """Store `value` and return it. A full memo starts afresh, so that a look-up has no order to keep."""
    if len(memo) >= MOST_REMEMBERED:
        memo.clear()
    memo[key] = value
    return value
