"""The words of a `where` expression. Each means what was typed, and one that can be read two ways is refused.

No pattern here backtracks, so the time is linear in the length of the text.
"""

import math
import re
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Literal, NamedTuple

from kdstore.common.messages import show
from kdstore.errors import InputError

MAX_LENGTH = 1_000_000
_MAX_NUMBER_LENGTH = 600  # `int` takes quadratic time, and Python may be set to refuse more than 640 digits

Number = int | float | Fraction

_TOKEN = re.compile(
    r"""\s*+(?:
        (?P<number>\.?[0-9](?:[eE][-+]|[\w.])*+)
      | (?P<symbol>[=!<>]=|[-+<>()\[\]{},&|~])
      | (?P<string>r?(?:'(?:[^']++|'')*+'|"(?:[^"]++|"")*+"))
      | (?P<backticked>`(?:[^`]++|``)*+`)
      | (?P<own>@(?:`(?:[^`]++|``)*+`|(?:\w|[^\s\x00-\x7f])++))
      | (?P<word>(?:\w|[^\s\x00-\x7f])++)
      | (?P<end>\Z)
      | (?P<stray>.)
    )""",
    re.VERBOSE,
)
_NUMBER = re.compile(r"(?:0|[1-9][0-9]{0,2}(?:_[0-9]{3})++|[1-9][0-9]*+|(?=\.))(\.[0-9]*+)?([eE][-+]?[0-9]++)?")
# What `repr` and `json.dumps` write. In a path, the same characters stand for themselves.
_ESCAPE = re.compile(r"""\\(?:[\\'"bfnrt]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})""")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_CURLY_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"
_KEYWORDS = ("and", "or", "not", "in")
_SYNONYMS = {"&": "and", "|": "or", "~": "not"}
_NAMED_NUMBERS: dict[str, Number] = {"True": True, "False": False, "inf": math.inf}


class Token(NamedTuple):
    """`value` is what `text[start:stop]` means. Keywords count as symbols, and "own" is a name after @."""

    kind: Literal["name", "own", "constant", "symbol", "end"]
    value: str | Number
    start: int
    stop: int


def refusal(text: str, problem: str) -> InputError:
    return InputError(f"can't use where={show(text)}: {problem}")


def tokenize(text: str) -> Iterator[Token]:
    """Yield the tokens of an expression. The last is of the kind "end"."""
    if len(text) > MAX_LENGTH:
        raise refusal(text, f"it is over {MAX_LENGTH:,} characters long; pass a bool array instead")
    for match in _TOKEN.finditer(text):
        group = str(match.lastgroup)
        try:
            token = _token(group, match[group], *match.span(group))
        except InputError as error:
            raise refusal(text, str(error)) from None
        yield token
        if token.kind == "end":
            return


def own_names(text: str) -> list[str]:
    """Return the columns of the queries that an expression names with @."""
    return list(dict.fromkeys(str(token.value) for token in tokenize(text) if token.kind == "own"))


def renamed(text: str, mapping: Mapping[str, str]) -> str:
    """Return an expression with the names in `mapping` replaced, and everything else as it was typed."""
    pieces, done = [], 0
    for kind, value, start, stop in tokenize(text):
        if kind == "name" and value in mapping:
            name = mapping[str(value)].replace("`", "``")
            pieces += [text[done:start], f" `{name}` "]
            done = stop
    return "".join([*pieces, text[done:]])


def _token(group: str, typed: str, start: int, stop: int) -> Token:
    if group == "symbol" or typed in _KEYWORDS:
        return Token("symbol", _SYNONYMS.get(typed, typed), start, stop)
    if group == "number":
        return Token("constant", _number(typed), start, stop)
    if group == "string":
        return Token("constant", _string(typed), start, stop)
    if typed in _NAMED_NUMBERS:
        return Token("constant", _NAMED_NUMBERS[typed], start, stop)
    if group == "backticked":
        return Token("name", _unquoted(typed), start, stop)
    if group == "own":
        return Token("own", _unquoted(typed[1:]) if typed[1] == "`" else _bare_name(typed[1:]), start, stop)
    if group == "word":
        return Token("name", _bare_name(typed), start, stop)
    if group == "end":
        return Token("end", "", start, stop)
    raise _stray(typed)


def _number(typed: str) -> Number:
    match = _NUMBER.fullmatch(typed)
    if not match or len(typed) > _MAX_NUMBER_LENGTH:
        raise InputError(
            f"{show(typed)} is not a number like 10, 10_000 or 2.5e6, with no leading zero; "
            "put text in 'quotes', and odd names in `backticks`"
        )
    if not match[1] and not match[2]:
        return int(typed)
    value = float(typed)
    is_zero = not typed.lower().partition("e")[0].strip("0.")
    if math.isinf(value) or (value == 0 and not is_zero):
        raise InputError(f"{show(typed)} is beyond the range of float64; write inf or 0")
    # From here up, float64 skips integers, and rounding would pick out another row of an integer column.
    return Fraction(typed) if value >= 2**53 else value


def _string(typed: str) -> str:
    quoted = typed.removeprefix("r")
    if quoted == typed and (escape := _ESCAPE.search(quoted)):
        raise InputError(
            f"{escape[0]} in a string may be an escape or may be meant as typed; put r before the string to keep its "
            r"backslashes, as in r'C:\temp', double a quote, as in 'it''s', and give any other character as itself"
        )
    triple = quoted[0] * 3
    if len(quoted) >= 6 and quoted.startswith(triple) and quoted.endswith(triple):
        raise InputError(
            "triple quotes can be read two ways; use one pair, and if the text is itself in quotes, the other kind"
        )
    if _SURROGATE.search(quoted):
        raise InputError(f"{show(quoted[1:-1])} is not valid Unicode; check the encoding that it was read with")
    return _unquoted(quoted)


def _unquoted(quoted: str) -> str:
    quote = quoted[0]
    return quoted[1:-1].replace(quote * 2, quote)


def _bare_name(typed: str) -> str:
    for character in typed:
        if not (character.isalnum() or f"_{character}".isidentifier()):  # the second lets accents through
            raise _stray(character)
    return typed


def _stray(character: str) -> InputError:
    if character in "'\"`":
        return InputError(f"a {character} is never closed; to have one inside quotes, double it, as in 'it''s'")
    if character in _CURLY_QUOTES:
        return InputError(f"{character} is a curly quote; put text in straight ones, ' or \"")
    if character == "@":
        return InputError("@ must be followed by a column of the queries, as in @country or @`start time`")
    if character == "=":
        return InputError("= is not a comparison; use ==, <= or >=")
    return InputError(
        f"{show(character)} has no meaning here; put text in 'quotes' and odd names in `backticks`, "
        "and for arithmetic or calls pass a bool array"
    )


def equality(name: str, text: str) -> str:
    """Return an expression that holds where the column `name` has `text`."""
    column = name if name.isidentifier() else "`" + name.replace("`", "``") + "`"
    prefix = "r" if "\\" in text else ""
    return f"{column} == {prefix}'" + text.replace("'", "''") + "'"
