"""What FITS has no keyword for, kept as JSON under the keyword KDSTORE so that an export reads back as it was.

It goes by the columns' names, not their numbers, and so stays true when another program adds or removes some.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from kdstore.common.messages import show
from kdstore.common.units import factor
from kdstore.errors import InputError
from kdstore.io.columns.adapters import to_arrow
from kdstore.io.formats.damage import damage_reported
from kdstore.io.model import MARKS, Layout, OutputFile, RawChunk, TablePart, marks_among
from kdstore.io.systems import system_of

KEYWORD = "KDSTORE"


def written(
    output: OutputFile, disguised: Sequence[pa.Field], complete: Sequence[str], units: Mapping[str, str]
) -> str:
    """Return the notes.

    `disguised` columns are written as another type, `complete` ones only seem to have gaps, and `units` are respelt.
    """
    types = {field.name: str(field.type) for field in disguised if not pa.types.is_timestamp(field.type)}
    times = {field.name: [field.type.unit, field.type.tz] for field in disguised if field.name not in types}
    notes: dict[str, Any] = {"types": types, "times": times, "complete": complete, "units": units}
    if output.about and output.has_points:
        layout, meaning = output.about.layout, output.about.meaning
        notes |= {"space": layout.space, "coords": layout.names, "crs": meaning.crs and meaning.crs.wkt}
        notes |= {"period": list(meaning.period or ()), "scale": list(meaning.scale or ())}
        notes["marks"] = marks_among(output.schema.names, meaning.header)
    text = json.dumps({key: value for key, value in notes.items() if value}, separators=(",", ":"))
    return text.replace("'", "\\u0027")  # FITS doubles an apostrophe, and a card might end between the two


def complete_columns(meta: Mapping[str, Any]) -> set[str]:
    """Return the columns in which NaN and empty text are values."""
    with damage_reported("valid FITS"):
        return set(json.loads(meta.get(KEYWORD, "{}")).get("complete", ()))


def applied(part: TablePart, meta: Mapping[str, Any]) -> TablePart:
    """Give a part the coordinates, space and types that any notes among its keywords tell of."""
    if KEYWORD not in meta:
        return part
    with damage_reported("valid FITS"):
        notes = json.loads(meta[KEYWORD])
        types = {name: pa.type_for_alias(kind) for name, kind in notes.get("types", {}).items()}
        types |= {name: pa.timestamp(*kind) for name, kind in notes.get("times", {}).items()}
        ours = {
            name: unit for name, unit in notes.get("units", {}).items() if factor(part.units.get(name, ""), unit) == 1
        }
        part = part._replace(units={**part.units, **ours})
        coords = tuple(notes.get("coords", ()))
        if coords and set(coords) <= set(part.names) and notes["space"] in ("flat", "earth", "sky"):
            crs = system_of(notes["crs"]) if "crs" in notes else None
            layout = Layout(notes["space"], len(coords), coords)
            part = part._replace(declared=layout, crs=crs, period=notes.get("period"), scale=notes.get("scale"))
        if marks := [name for name in MARKS if name in notes.get("marks", ()) and name in part.names]:
            part = part._replace(marks=marks, header={**part.header, "fits": {"marks": marks}})

    def batches(coordinates: Sequence[str], others: Sequence[str]) -> Iterator[RawChunk]:
        for columns, *_ in part.batches(coordinates, others):
            restored = {name: _restored(name, columns[name], types[name]) for name in others if name in types}
            yield RawChunk({**columns, **restored})

    return part._replace(batches=batches)


def _restored(name: str, column: Any, kind: pa.DataType) -> pa.Array:
    values: pa.Array = to_arrow(name, column)
    try:
        return (values.cast(pa.timestamp(kind.unit)) if pa.types.is_timestamp(kind) else values).cast(kind)
    except pa.ArrowException:
        raise InputError(
            f"column {show(name)} was exported as {kind}, but has other values now; remove the keyword {KEYWORD}"
        ) from None
