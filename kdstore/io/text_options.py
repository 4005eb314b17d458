"""What the caller says about a text file. What is given is never guessed."""

import numbers
import string
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from kdstore.common.messages import show
from kdstore.common.options import choice, flag, whole_number
from kdstore.errors import InputError

# What stands for no value beside numbers, unless `missing` is given. "nan" is how the float NaN is written.
PLACEHOLDERS = ("NA", "N/A", "n/a", "#N/A", "NaN", "null", "NULL", "None", "\\N", "?")
NO_QUOTE = "\0"  # no text has this character, so no field is enclosed by it

_DELIMITER_WORDS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_QUOTE_WORDS = {"none": NO_QUOTE, "": NO_QUOTE}
_IN_VALUES = string.ascii_letters + string.digits + ".+-\r\n"  # so these can't part or enclose fields


class TextOptions(NamedTuple):
    """None leaves a choice to the reader."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    quote: str | None = None  # one character, or "none"
    header: bool | None = None
    skip_rows: int | None = None
    missing: str | Sequence[str | float] | None = None  # spellings of a missing value

    def checked(self) -> TextOptions:
        """Return the options with characters for words such as "tab", and `missing` as a tuple of text."""
        if not isinstance(self.encoding, str | None):
            raise InputError(f'encoding must be a name such as "cp1252", not {show(self.encoding)}')
        delimiter = _character("delimiter", self.delimiter, _DELIMITER_WORDS, '"tab" or "space"')
        quote = _character("quote", self.quote, _QUOTE_WORDS, 'or "none"')
        if (quote or '"') in (delimiter, " ", "\t", ","):
            raise InputError(f"quote can't be {show(quote or delimiter)}, which parts fields; choose another quote")
        return self._replace(
            delimiter=delimiter,
            decimal=None if self.decimal is None else choice("decimal", self.decimal, (".", ",")),
            quote=quote,
            header=None if self.header is None else flag("header", self.header),
            skip_rows=None if self.skip_rows is None else whole_number("skip_rows", self.skip_rows, 0),
            missing=None if self.missing is None else _spellings(self.missing),
        )


UNSTATED = TextOptions()


def spelt(option: str, value: str) -> str:
    """Return an option for a message, as Python and the command line spell it."""
    if value == '"':
        return f"{option}='\"' (--{option} '\"')"
    return f'{option}="{value}" (--{option} {value})'


def _character(option: str, value: Any, words: dict[str, str], others: str) -> str | None:
    if value is None:
        return None
    if isinstance(value, str) and value.lower() in words:
        return words[value.lower()]
    if not (isinstance(value, str) and len(value) == 1 and "\0" < value < "\x7f") or value in _IN_VALUES:
        raise InputError(
            f"{option} must be one ASCII character that is no letter or part of a number, {others}, not {show(value)}"
        )
    return value


def _spellings(missing: Any) -> tuple[str, ...]:
    if isinstance(missing, str):
        missing = missing.split(",")
    items = list(missing) if isinstance(missing, Iterable) and not isinstance(missing, bytes) else [missing]
    if not all(isinstance(item, str | numbers.Real) for item in items):
        raise InputError(f'missing must list text or numbers, as in [-9999, "n/a"], not {show(missing)}')
    return tuple(spelling for item in items if (spelling := str(item).strip()))
