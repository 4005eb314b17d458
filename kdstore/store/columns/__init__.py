"""How a column lies in a group: as the buffers of an Arrow array. docs/format.md has the details.

Column `n` is `column_n`: values, bits for bool, or UTF-8 bytes for text, which also has `column_n_offsets`.
A column with missing values has a bitmap, `column_n_valid`. Three kinds of column take less room:

- one with no values at all has no arrays;
- a *constant* one has a single entry;
- text with few distinct values has an entry for each of those, and `column_n_codes` picks one for each row.
"""

from kdstore.store.groups import Group

_SUFFIXES = ("", "_offsets", "_valid", "_codes")


def arrays_of(group: Group, number: int) -> list[str]:
    """Return the names of a column's arrays in a group."""
    return [name for suffix in _SUFFIXES if (name := f"column_{number}{suffix}") in group.arrays]


def longest(group: Group, number: int) -> int:
    """Return a number of bytes that no value of a column in the group exceeds: 0 unless it is text."""
    if f"column_{number}_offsets" not in group.arrays:
        return 0
    return group.facts.get("longest", {}).get(str(number), len(group.arrays[f"column_{number}"]))
