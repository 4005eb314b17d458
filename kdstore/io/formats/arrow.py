"""Columns with an Arrow schema as a part. Their coordinates are plain columns, or one column of points.

Parquet, Feather, GIS files, GeoPandas and Arrow's own objects all come through `arrow_part`.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from kdstore.common.messages import show
from kdstore.common.names import find, unclashed
from kdstore.errors import InputError
from kdstore.io.columns.types import parse_type
from kdstore.io.formats import geometry
from kdstore.io.formats.damage import damage_reported
from kdstore.io.formats.geo_metadata import GeometryColumn, OwnFacts, geometry_columns, map_system, own_facts
from kdstore.io.layout import conventional_sets, plane_axes
from kdstore.io.model import Layout, RawChunk, ReadRequest, TablePart, marks_among
from kdstore.io.sizes import bounded_spans
from kdstore.io.systems import System, common_system, system_of
from kdstore.io.tables import check_names

_ROW_LABELS = ("__index_level_", "__null_dask_index__")  # what pandas and Dask call an index that has no name
_SAMPLE_BYTES = 1 << 20

Batch = Mapping[str, Any]


class Columns(NamedTuple):
    """`read(names, chunk_bytes)` yields those columns, in any number of batches of about that size."""

    schema: pa.Schema
    read: Callable[[Sequence[str], int], Iterator[Batch]]
    kind: str  # the format's name
    rows: int | None = None
    is_stream: bool = False  # so only its first batch can be read twice


class _Points(NamedTuple):
    """A column of points, and the names of the columns that it is unpacked into."""

    column: str
    form: geometry.Form
    names: list[str]


def part_of(item: Any, request: ReadRequest) -> TablePart:
    """Return an Arrow table, or anything that gives an Arrow stream, as a part."""
    if not isinstance(item, pa.Table | pa.RecordBatch):
        try:
            reader = pa.RecordBatchReader.from_stream(item)
        except pa.ArrowInvalid as error:
            raise InputError(f"points must be a table, but this {type(item).__name__} isn't one ({error})") from error
        return arrow_part(streamed(reader.schema, reader, "Arrow", copy=True), request)
    columns = Columns(item.schema, lambda names, size: pieces([item], names, size), "Arrow", len(item))
    return arrow_part(columns, request)


def pieces(batches: Iterable[pa.RecordBatch | pa.Table], names: Sequence[str], chunk_bytes: int) -> Iterator[Batch]:
    """Yield some columns of `batches`, cut to size."""
    for batch in batches:
        columns = {name: batch[name] for name in names}
        for start, stop in bounded_spans(columns.values(), len(batch), 0, chunk_bytes):
            yield {name: column[start:stop] for name, column in columns.items()}


def streamed(schema: pa.Schema, batches: Iterable[pa.RecordBatch], kind: str, copy: bool = False) -> Columns:
    """Return batches that come only once. `copy` them if whoever makes them may use their memory again."""
    rest, first = filter(len, batches), list[pa.RecordBatch]()

    def read(names: Sequence[str], chunk_bytes: int) -> Iterator[Batch]:
        first.extend(itertools.islice(rest, 0 if first else 1))
        for piece in pieces(itertools.chain(first, rest), names, chunk_bytes):
            yield {name: pa.concat_arrays([column]) for name, column in piece.items()} if copy else piece

    return Columns(schema, read, kind, is_stream=True)


def arrow_part(columns: Columns, request: ReadRequest) -> TablePart:
    schema = columns.schema
    check_names(schema.names)
    with damage_reported(columns.kind):
        described, own = geometry_columns(schema), own_facts(schema)
    skipped = {*described, *(box for facts in described.values() for box in facts.boxes)}
    named, main = _named_points(schema, described, request), next(iter(described), None)
    names = [name for name in schema.names if name not in (*skipped, named) and not name.startswith(_ROW_LABELS)]
    note = columns.kind if columns.rows is None else f"{columns.kind}, {columns.rows:,} rows"
    part = TablePart(names, _batches(columns, None, own, request), columns.rows, note, geometry=named or main)
    if own:
        part = part._replace(units={name: unit for name, unit in own.units.items() if name not in own.coords})
    if own and named in (None, main) and _are_in(own, names, request):
        return _as_exported(part, own)

    column = named or main or _implied_points(schema, request)
    if column is None:
        return part
    names, facts = [name for name in names if name != column], described.get(column, GeometryColumn())
    try:
        form = _form(columns, column, facts)
    except InputError:
        if named or not (conventional_sets(names) or request.coords is not None):
            raise
        return part._replace(names=names)  # other shapes, beside plain columns that may serve
    crs = facts.crs or (f"EPSG:{form.srid}" if form.srid else None)
    system = request.crs or (system_of(crs) if crs else None)
    in_degrees = system is not None and system.is_geographic and form.dim in (2, 3)

    exported = own and _exported_axes(own, form, system, names, request)
    axes = exported or _axis_names(column, form.dim, in_degrees, names, request)
    points = _Points(column, form, [*axes, unclashed("m", names, f"{column}_")] if form.has_m else axes)
    part = part._replace(
        names=[*points.names, *names],
        batches=_batches(columns, points, own, request),
        note=f"{note}, points in {show(column)}",
        declared=Layout("earth", 2, (axes[1], axes[0])) if in_degrees else Layout("flat", form.dim, tuple(axes)),
        geometry=column,
        crs=system,
    )
    if system and system.height_unit and in_degrees and form.dim == 3:  # so z is a column, which has its own unit
        part = part._replace(units={**part.units, axes[2]: system.height_unit})
    return _as_exported(part, own) if own and exported else part


def _are_in(own: OwnFacts, names: Sequence[str], request: ReadRequest) -> bool:
    """Tell whether the coordinates that we wrote are among `names`, and in a space that suits the caller's system."""
    suits = request.crs is None or request.crs.is_geographic == (own.space == "earth")
    return suits and bool(own.coords) and set(own.coords) <= set(names)


def _exported_axes(
    own: OwnFacts, form: geometry.Form, system: System | None, names: Sequence[str], request: ReadRequest
) -> list[str] | None:
    """Return our own names for a geometry's axes, unless someone has changed it since, as by reprojecting it."""
    axes = [own.coords[axis] for axis in plane_axes(own.layout)] if own.coords else []
    if len(axes) != form.dim or set(axes) & set(names) or not _are_in(own, [*axes, *names], request):
        return None
    if request.crs is None:
        written = map_system(own.space, own.crs)
        try:
            common_system(written, system)
        except InputError:
            return None
        if system and not written:
            return None
    return axes


def _as_exported(part: TablePart, own: OwnFacts) -> TablePart:
    return part._replace(
        declared=own.layout,
        crs=system_of(own.crs) if own.crs else None,
        units=own.units,
        header=own.header,
        marks=marks_among(part.names, own.header),
        period=own.period,
        scale=own.scale,
    )


def _named_points(schema: pa.Schema, described: Mapping[str, GeometryColumn], request: ReadRequest) -> str | None:
    """Return the column of points that `coords` names, if it names one."""
    coords = [request.coords] if isinstance(request.coords, str) else request.coords
    name = find(str(coords[0]), schema.names) if isinstance(coords, list | tuple) and len(coords) == 1 else None
    return name if name is not None and (name in described or geometry.holds_points(schema.field(name).type)) else None


def _implied_points(schema: pa.Schema, request: ReadRequest) -> str | None:
    """Return the column of points in a table with no metadata on it, if its name tells."""
    stored = request.like.names if request.like and request.like.names else [""]
    usual = [] if conventional_sets(schema.names) else ["geometry", "geom", "wkb", "xyz", "xy"]
    names = [find(name, schema.names) for name in [stored[0].rpartition("_")[0], *usual] if name]
    return next((name for name in names if name and geometry.holds_points(schema.field(name).type)), None)


def _form(columns: Columns, column: str, facts: GeometryColumn) -> geometry.Form:
    """Return what the points have, by their type or else by the first rows that hold any."""
    if form := geometry.form_of_type(columns.schema.field(column).type, facts.encoding):
        return form
    start = 0
    for batch in itertools.islice(columns.read([column], _SAMPLE_BYTES), 1 if columns.is_stream else None):
        if form := geometry.form_of_rows(batch[column], start):
            break
        start += len(batch[column])
    form = form or geometry.Form(2)
    return form._replace(dim=3) if facts.has_z and facts.encoding == "wkb" else form


def _axis_names(column: str, dim: int, in_degrees: bool, taken: Sequence[str], request: ReadRequest) -> list[str]:
    if dim > 3:
        return [f"{column}_{axis}" for axis in range(dim)]
    axes = (["lon", "lat", "z"] if in_degrees else ["x", "y", "z"])[:dim]
    stored = request.like.names or () if request.like else None
    # An index that has the long names goes on getting them. Any other needs the short ones, to match.
    avoids_rivals = stored is None or any(name.startswith(f"{column}_") for name in stored)
    if (avoids_rivals and conventional_sets(taken)) or any(find(axis, taken) for axis in axes):
        return [unclashed(f"{column}_{axis}", taken, f"{column}_") for axis in axes]
    return axes


def _batches(
    columns: Columns, points: _Points | None, own: OwnFacts | None, request: ReadRequest
) -> Callable[[Sequence[str], Sequence[str]], Iterator[RawChunk]]:
    types = own.types if own else {}

    def batches(coordinates: Sequence[str], others: Sequence[str]) -> Iterator[RawChunk]:
        wanted = [*coordinates, *others]
        plain = [name for name in wanted if not points or name not in points.names]
        used = points if len(plain) < len(wanted) else None
        stored = [*plain, used.column] if used else plain
        read = columns.read(stored, request.chunk_bytes)
        nothing = {name: pa.nulls(0, columns.schema.field(name).type) for name in stored}
        start = 0
        for batch in itertools.chain([next(read, nothing)], read):
            found = {name: _narrowed(batch[name], types.get(name)) for name in plain}
            if used:
                for name, numbers in zip(
                    used.names, geometry.unpack(batch[used.column], used.form, start), strict=True
                ):
                    found[name] = np.ma.MaskedArray(numbers, np.isnan(numbers)) if name in others else numbers
                start += len(batch[used.column])
            yield RawChunk(found)

    return batches


def _narrowed(column: Any, name: str | None) -> Any:
    """Return integers or times in the type that we wrote them from, if they still fit it."""
    if name is None or not isinstance(column, pa.Array | pa.ChunkedArray) or column.type == (kind := parse_type(name)):
        return column
    if any(is_a(kind) and is_a(column.type) for is_a in (pa.types.is_integer, pa.types.is_timestamp)):
        with contextlib.suppress(pa.ArrowInvalid):
            return column.cast(kind)
    return column
