"""Spellings of a date that can mean only one day, rewritten as ISO 8601."""

import pyarrow as pa
import pyarrow.compute as pc

_MONTHS = ["jan(?:uary)?", "feb(?:ruary)?", "mar(?:ch)?", "apr(?:il)?", "may", "june?"]
_MONTHS += ["july?", "aug(?:ust)?", "sep(?:t|tember)?", "oct(?:ober)?", "nov(?:ember)?", "dec(?:ember)?"]
_MONTH = f"(?i:{'|'.join(_MONTHS)})"
_SPELLINGS = {
    r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)": r"\1-\2-\3",
    r"(\d\d?)\.(\d\d?)\.(\d{4})": r"\3-\2-\1",  # with dots, the day comes first everywhere
    rf"(\d\d?)[- ]({_MONTH})[- ](\d{{4}})": r"\3-\2-\1",
    rf"({_MONTH}) (\d\d?),? (\d{{4}})": r"\3-\1-\2",
}
KNOWN_DATE = f"(?:{'|'.join(_SPELLINGS)})"
UNCLEAR_DATE = r"\d\d?[-/]\d\d?[-/](\d\d){1,2}( .*)?"  # the day or the month may come first


def as_iso(strings: pa.Array) -> pa.Array:
    """Respell the date that each cell starts with. Any time after it stays, and other cells do too."""
    if pc.all(pc.match_substring_regex(strings, r"^\d{4}-\d\d-\d\d($|[T ]\d\d)"), min_count=0).as_py():
        return strings
    steps = [(f"^{spelling}", iso) for spelling, iso in _SPELLINGS.items()]
    steps += [(f"-(?i:{name})-", f"-{number}-") for number, name in enumerate(_MONTHS, 1)]
    steps += [(r"^(\d{4})-(\d)-", r"\1-0\2-"), (r"^(.{8})(\d)($|[T ])", r"\10\2\3"), (r"^(.{11})(\d:)", r"\10\2")]
    for pattern, replacement in steps:
        strings = pc.replace_substring_regex(strings, pattern, replacement)
    return strings
