"""Puts values and names into the one-line messages of errors and reports."""

from collections.abc import Sequence

import numpy as np


def show(value: object) -> str:
    """Return `value` fit for a one-line message: short, with control characters escaped."""
    text = repr(value.item() if isinstance(value, np.generic) else value)
    return text if len(text) <= 60 else text[:57] + "..."


def listing(names: Sequence[str]) -> str:
    """Return column names for a message."""
    more = f" and {len(names) - 30} more" if len(names) > 30 else ""
    return ", ".join(map(show, names[:30])) + more if names else "none"


def harmless(text: str) -> str:
    """Spell out what a terminal would obey, line ends included."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(number: int, one: str = "point", many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"
