"""What the caller says about a text file. What is given is never guessed."""

from collections.abc import Sequence
from typing import NamedTuple


class TextOptions(NamedTuple):
    """None leaves a choice to the reader."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    quote: str | None = None  # one character, or "none"
    header: bool | None = None
    skip_rows: int | None = None
    missing: str | Sequence[str] | None = None  # spellings of a missing value


UNSTATED = TextOptions()
