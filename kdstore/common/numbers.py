"""How a number is written. The patterns mean the same to Python's `re` and to Arrow, and capture nothing."""

import re

_WHOLE = "(?:0|[1-9][0-9]*)"
_EXPONENT = "(?:[eE][-+]?[0-9]+)"

INFINITY = "(?i:inf(?:inity)?)"
UNSIGNED = rf"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+){_EXPONENT}?"
FINITE = f"[-+]?{UNSIGNED}"
NUMBER = f"[-+]?(?:{UNSIGNED}|{INFINITY}|(?i:nan))"

# Narrower forms, for telling a quantity from a code such as 007, +44 or 1E2.
INTEGER = f"-?{_WHOLE}"
DECIMAL = rf"[-+]?(?:(?:{_WHOLE}\.[0-9]*|\.[0-9]+){_EXPONENT}?|{_WHOLE}[eE][-+][0-9]+)"
ZERO_PADDED = "[-+]?0[0-9]+"
GROUPED = "-?[1-9][0-9]{0,2}(?:[,' \xa0\u202f][0-9]{3})+(?:\\.[0-9]+)?"  # with thousands separators

_NUMBER = re.compile(NUMBER)


def is_number(text: str) -> bool:
    """Tell whether `text` is a number, with either decimal mark and either minus sign."""
    return _NUMBER.fullmatch(text.replace(",", ".").replace("\N{MINUS SIGN}", "-")) is not None
