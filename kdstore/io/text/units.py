"""The row of units that may stand between a header and the data."""

import re
from collections.abc import Collection, Sequence

from kdstore.io.spellings import DATUM, HOURS, plain_unit

_NO_UNIT = re.compile(rf"count|units?|people|persons|float\d*|double|int(eger)?\d*|number|{DATUM}", re.IGNORECASE)
_UNIT = re.compile(
    r"[(\[].*[)\]]|([kcm]?m|mi|ft(us)?|feet|met(er|re)s?|°[a-z]?|(decimal[ _])?deg(rees?)?([ _]\w+)?|rad(ians?)?|mas"
    rf"|mag|arc(sec|min)|[km]?pc|s|yr|kg|%|dd|dms|d+:m+:s+|{'|'.join(HOURS)}|{_NO_UNIT.pattern})([/.*^].+)?",
    re.IGNORECASE,
)


def are_units(cells: Sequence[str], numeric: Collection[int]) -> bool:
    """Tell units from a point whose numbers are missing. `numeric` are the columns of numbers, if those are known."""
    filled = {column: cell for column, cell in enumerate(cells) if cell.strip("-=")}
    telling = [filled[column] for column in numeric if column in filled]
    is_labelled = any(not _NO_UNIT.fullmatch(cell) for column, cell in filled.items() if column not in numeric)
    if is_labelled and 2 * len(telling) < len(numeric):
        return False
    telling = telling or list(filled.values())
    return 2 * sum(_UNIT.fullmatch(cell) is not None for cell in telling) >= max(len(telling), 1)


def units_by_name(names: Sequence[str], rows: Sequence[Sequence[str]]) -> dict[str, str]:
    """Return the units in the `rows` between the header and the data. Some rows may be rules, or give types."""
    cells = [(name, plain_unit(cell)) for row in reversed(rows) for name, cell in zip(names, row, strict=False)]
    return {name: unit for name, unit in cells if unit.strip("-=+") and not _NO_UNIT.fullmatch(unit)}
