"""Keeps the last few of some large things. For many small ones, see `memo`."""

from collections.abc import Callable


class Recent[Key, Value]:
    """Threads may share one without a lock. At worst, two of them make the same value."""

    def __init__(self, most: int) -> None:
        self._most = most
        self.kept: dict[Key, Value] = {}  # oldest first, and only ever replaced whole

    def get(self, key: Key, make: Callable[[], Value]) -> Value:
        """Return the value for `key`, having made it if need be. It is now the newest."""
        kept = self.kept
        value = kept[key] if key in kept else make()
        others = [item for item in self.kept.items() if item[0] != key]
        self.kept = dict([*others, (key, value)][-self._most :])
        return value
