"""Choosing, in one pass, column types that suit the whole input."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from kdstore.common.arrow import numpy_dtype
from kdstore.common.messages import show
from kdstore.errors import InputError
from kdstore.io.columns.cells import ONLY_TEXT, Finding, examine_cells, examine_values
from kdstore.io.columns.conversion import forced_field, match_columns
from kdstore.io.columns.types import TEXT, parse_type, type_name, unpack
from kdstore.io.layout import column_named
from kdstore.io.model import Cells, RowNamer

_UNITS = ["s", "ms", "us", "ns"]


class Survey:
    """Watches each chunk's columns go by. `types` maps names to the types that they must have."""

    def __init__(self, types: Mapping[str, Any] | None = None) -> None:
        if types is not None and not isinstance(types, Mapping):
            raise InputError(f'types must map names to types, as in {{"zip": "text"}}, not {show(types)}')
        self._asked = dict(types or {})
        self._forced = {name: parse_type(kind) for name, kind in self._asked.items()}
        self._findings: dict[str, set[Finding]] | None = None

    def see(self, columns: pa.Table | None, name_row: RowNamer | None = None) -> None:
        """`name_row` names the chunk's rows, if it has any."""
        present = [] if columns is None else columns.column_names
        if self._findings is None:
            self._findings = {name: set() for name in present}
            for name in self._asked:
                column_named(name, present, "types")
        for name, spelling in match_columns(present, list(self._findings), "earlier rows", name_row).items():
            findings = self._findings[name]
            column = unpack(columns, spelling)
            if not isinstance(column, Cells):
                findings.add(examine_values(column))
            elif ONLY_TEXT not in findings:
                findings.add(examine_cells(column))

    def merge(self, other: Survey) -> None:
        """Take in what a survey of other rows, with the same columns, has seen."""
        ours, theirs = self._findings or {}, other._findings or {}
        self._findings = {name: ours.get(name, set()) | theirs.get(name, set()) for name in ours | theirs}

    def schema(self) -> pa.Schema:
        """Return the types for all that was seen. Pass it to `conform` as it is: it marks `types`."""
        findings = self._findings or {}
        asked = {column_named(name, list(findings), "types"): name for name in self._asked}
        fields = []
        for name, found in findings.items():
            if name not in asked:
                fields.append(pa.field(name, _resolve(name, found)))
                continue
            kind = self._forced[asked[name]]
            if str(self._asked[asked[name]]) == "datetime":  # which leaves the unit and the zone open
                kind = _common([f for f in found if pa.types.is_timestamp(f.type)]) or kind
            fields.append(forced_field(name, kind))
        return pa.schema(fields)


def _resolve(name: str, all_findings: set[Finding]) -> pa.DataType:
    findings = [finding for finding in all_findings if not finding.empty]
    if not findings:
        return _common([finding for finding in all_findings if finding.type != pa.null()]) or TEXT
    if ONLY_TEXT not in findings and (unclear := max(finding.unclear for finding in findings)):
        warnings.warn(f"column {show(name)} is kept as text, since it holds {unclear}", stacklevel=2)
    if (kind := _common(findings)) is not None:
        return kind
    if all(finding.from_cells or finding.type == TEXT for finding in findings):
        return TEXT
    kinds = " and ".join(sorted({type_name(finding.type) for finding in findings}))
    raise InputError(
        f"column {show(name)} comes as {kinds}, and no one type holds all its values exactly; "
        "choose one with types, or leave it out with keep"
    )


def _common(findings: list[Finding]) -> pa.DataType | None:
    """Return the narrowest type that holds all the values, if there is one."""
    kinds = {finding.type for finding in findings}
    floats = [finding for finding in findings if pa.types.is_floating(finding.type)]
    if not kinds or (floats and all(finding.doubtful for finding in floats)):
        return None
    if len(kinds) == 1:
        return kinds.pop()
    if all(map(pa.types.is_timestamp, kinds)):
        zones = {kind.tz for kind in kinds}
        unit = max((kind.unit for kind in kinds), key=_UNITS.index)
        if len(zones) == 1:
            return pa.timestamp(unit, zones.pop())
        return None if None in zones else pa.timestamp(unit, "UTC")
    if not all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in kinds):
        return None
    if floats:
        return None if any(finding.beyond_float64 for finding in findings) else pa.float64()
    dtype = np.result_type(*map(numpy_dtype, kinds))
    if dtype.kind != "f":
        return pa.from_numpy_dtype(dtype)
    # uint64 beside a signed type: the values decide.
    if not any(finding.beyond_int64 for finding in findings):
        return pa.int64()
    return None if any(finding.negative for finding in findings) else pa.uint64()
