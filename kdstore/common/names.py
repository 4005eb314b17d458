"""How the names of columns are compared, and kept apart."""

from collections.abc import Container, Sequence


def fold(name: str) -> str:
    """Return a column's name without the differences of case and spacing that don't matter."""
    return "_".join(name.casefold().split())


def find(name: str, names: Sequence[str]) -> str | None:
    """Return the one of `names` that `name` means: itself, or its only respelling."""
    if name in names:
        return name
    key = fold(name)
    matches = [other for other in names if fold(other) == key]
    return matches[0] if len(matches) == 1 else None


def unclashed(name: str, taken: Container[str], prefix: str = "stored_") -> str:
    """Return `name`, with `prefix` put before it as often as it takes to differ from every name in `taken`."""
    while name in taken:
        name = prefix + name
    return name
