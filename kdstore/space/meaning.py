"""Moves what the points mean into and out of a schema."""

from kdstore.common.units import factor
from kdstore.io import Layout, Meaning
from kdstore.io.layout import plane_axes
from kdstore.io.meaning import evening_scale
from kdstore.io.model import marks_among
from kdstore.io.systems import System
from kdstore.store.manifest import Schema


def meaning_in(schema: Schema) -> Meaning:
    crs = System(**schema.crs) if schema.crs else None
    return Meaning(crs, schema.units or (), schema.column_units or {}, schema.header or {})


def marks_in(schema: Schema) -> list[str]:
    """Return the marks that came with the points."""
    return [name for name in marks_among(schema.columns, schema.header) if name not in schema.optional]


def with_meaning(schema: Schema, meaning: Meaning) -> Schema:
    """Return `schema` with all that is declared by now. Unless it has a scale, axes in different units call for one."""
    meaning = meaning_in(schema).joined(meaning)._replace(header={**(schema.header or {}), **meaning.header})
    return schema._replace(
        crs=meaning.crs._asdict() if meaning.crs else None,
        units=list(meaning.units) or None,
        column_units=dict(meaning.column_units) or None,
        header=dict(meaning.header) or None,
        scale=schema.scale or evening_scale(meaning.units, _across(schema)),
    )


def _across(schema: Schema) -> int:
    """Return the axis whose unit distances are in: a horizontal one, if names tell."""
    return plane_axes(Layout(schema.space, schema.dim, tuple(schema.coords or ())))[0]


def distance_unit(schema: Schema) -> str | None:
    """Return the unit of distances in flat space, if they have one."""
    across = _across(schema)
    unit = schema.units[across] if schema.units else None
    if unit is None or (schema.scale and schema.scale[across] != 1):
        return None
    return unit if all(other is None or factor(other, unit) for other in schema.units or ()) else None
