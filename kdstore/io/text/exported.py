"""The style of CSV that kdstore writes, and how it is read back unchanged.

Names are bare unless they need quotes, every text is quoted, and no other value is. Common writers differ: they
quote their names too, or leave plain text bare. So only in this style do quotes mark a value as text, and only
there is the apostrophe before a formula taken off again.
"""

import itertools
import re
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from kdstore.common.arrow import from_strings, raw_bytes
from kdstore.common.numbers import FINITE, NUMBER, is_number
from kdstore.io.text.syntax import Syntax

_OPENERS = "=+@\t\r\n\f -"  # what a formula may start with
_FORMULA = r"^([\t\r]|\s*(=|[-+@]\s*\S))"
_ESCAPED = f"^'('*[{_OPENERS}])"  # text that looks like this already gets one more apostrophe
_MAY_NEED_ESCAPE = np.isin(np.arange(256), list(f"'{_OPENERS}".encode()))
_PLAIN_NAME = re.compile(r"""(?![\s'#%]|//)[^"\r\n]+(?<!\s)""")  # which no reader trims or takes for a comment
_FIELD = re.compile(rf'|".*"|{NUMBER}|true|false|\d{{4}}-\d\d-\d\d \d\d:[-+:.\dZ]+', re.DOTALL)


def escaped(text: pa.Array) -> pa.Array:
    """Put an apostrophe before what a spreadsheet would run."""
    offsets, data = raw_bytes(text)
    if not _MAY_NEED_ESCAPE[data[offsets[:-1][offsets[:-1] < offsets[1:]]]].any():
        return text
    import pyarrow.compute as pc

    risky = pc.match_substring_regex(text, f"{_FORMULA}|{_ESCAPED}")
    risky = pc.and_not(risky, pc.match_substring_regex(text, f"^{FINITE}$"))
    return pc.if_else(risky, pc.binary_replace_slice(text, 0, 0, "'"), text)


def unescaped(text: pa.Array) -> pa.Array:
    offsets, data = raw_bytes(text)
    if not (data[offsets[:-1][offsets[:-1] < offsets[1:]]] == ord("'")).any():
        return text
    import pyarrow.compute as pc

    return pc.replace_substring_regex(text, _ESCAPED, r"\1", max_replacements=1)


def header_line(names: Sequence[str], delimiter: str) -> bytes:
    fields = [
        name if _PLAIN_NAME.fullmatch(name) and delimiter not in name else '"' + name.replace('"', '""') + '"'
        for name in names
    ]
    return f"{delimiter.join(fields)}\n".encode()


def exported_names(syntax: Syntax, header: bytes, rows: Sequence[list[str]]) -> list[str] | None:
    """Return the names in `header`, if it and the fields of the first `rows` are in our style."""
    names = [syntax.unquoted(field) for field in syntax.fields(header)]
    if syntax not in (Syntax(","), Syntax("\t")) or header != header_line(names, syntax.delimiter):
        return None
    fields = [field for row in rows for field in row]
    if not all(map(_FIELD.fullmatch, fields)) or (fields and not any(map(is_number, fields))):
        return None
    return unescaped(from_strings(names)).to_pylist()


def are_quoted(syntax: Syntax, block: bytes, columns: Mapping[int, pa.Array]) -> dict[int, bool]:
    """Tell for each of a block's `columns` that has a value, by position, whether the first is quoted."""
    filled = {position: np.diff(raw_bytes(strings)[0]) > 0 for position, strings in columns.items()}
    firsts = {position: int(rows.argmax()) for position, rows in filled.items() if rows.any()}
    records = list(itertools.islice(syntax.records(block), max(firsts.values(), default=-1) + 1))
    fields = {row: syntax.fields(records[row][1]) for row in set(firsts.values())}
    return {position: fields[row][position].startswith('"') for position, row in firsts.items()}
