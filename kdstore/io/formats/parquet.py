"""Parquet files, whose coordinates are plain columns or one column of points."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from kdstore.common.arrow import whole
from kdstore.common.messages import show
from kdstore.common.names import find
from kdstore.errors import InputError
from kdstore.io.formats import geometry
from kdstore.io.formats.damage import damage_reported
from kdstore.io.layout import conventional_sets
from kdstore.io.model import Layout, OpenFile, OutputFile, RawChunk, ReadRequest, TablePart, rows_per_chunk
from kdstore.io.tables import check_names

_BUFFER_BYTES = 1 << 20
_ROW_GROUP_BYTES = 32 << 20


def read(opened: OpenFile) -> TablePart:
    request = opened.request
    with damage_reported("Parquet"):
        source = opened.stack.enter_context(pa.OSFile(opened.path))
        file = pq.ParquetFile(source, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True)
        schema, rows = file.schema_arrow, file.metadata.num_rows
        check_names(schema.names)
        described, primary = _geo_columns(schema)
        skipped = [*described, *_bounding_boxes(described), *_pandas_row_labels(schema)]
        column = _named_points(schema, request) or primary or _implied_points(schema, request)
        in_degrees = column in described and geometry.is_geographic(described[column].get("crs"))
    names = [name for name in schema.names if name != column and name not in skipped]
    if column is None:
        return TablePart(
            names, lambda *wanted: _batches(file, request, None, [], *wanted), rows, f"Parquet, {rows:,} rows"
        )

    first = next(_record_batches(file, [column], 1))[column]
    try:
        width = geometry.width(first)
    except InputError:
        if not conventional_sets(names) and request.coords is None:
            raise
        width = 0  # other shapes, beside plain columns that may serve
    axes = _axis_names(column, width, in_degrees, names)
    declared = Layout("earth", 2, (axes[1], axes[0])) if in_degrees and width else Layout("flat", width, tuple(axes))
    return TablePart(
        [*axes, *names],
        lambda *wanted: _batches(file, request, column, axes, *wanted),
        rows,
        f"Parquet, {rows:,} rows, points in {show(column)}" if width else f"Parquet, {rows:,} rows",
        declared=declared if width else None,
        geometry=column,
    )


def _geo_columns(schema: pa.Schema) -> tuple[dict[str, dict[str, Any]], str | None]:
    """Return what GeoParquet or GeoArrow metadata says of each geometry column, and which is the main one."""
    described = {}
    for field in schema:
        metadata = field.metadata or {}
        if metadata.get(b"ARROW:extension:name", b"").startswith(b"geoarrow."):
            described[field.name] = json.loads(metadata.get(b"ARROW:extension:metadata") or "{}")
    geo = json.loads((schema.metadata or {}).get(b"geo", b"{}"))
    for name, facts in geo.get("columns", {}).items():
        if name in schema.names:
            described[name] = {"crs": "OGC:CRS84", **facts}  # GeoParquet's default; null means unknown
    primary = geo.get("primary_column")
    return described, primary if primary in described else next(iter(described), None)


def _bounding_boxes(described: dict[str, dict[str, Any]]) -> list[str]:
    boxes = [facts.get("covering", {}).get("bbox", {}) for facts in described.values()]
    return [path[0] for box in boxes for path in box.values()]


def _pandas_row_labels(schema: pa.Schema) -> list[str]:
    return [name for name in schema.names if name.startswith("__index_level_")]


def _named_points(schema: pa.Schema, request: ReadRequest) -> str | None:
    """Return the column of points that `coords` names, if it names one."""
    coords = [request.coords] if isinstance(request.coords, str) else request.coords
    name = find(str(coords[0]), schema.names) if isinstance(coords, list | tuple) and len(coords) == 1 else None
    return name if name is not None and geometry.holds_points(schema.field(name).type) else None


def _implied_points(schema: pa.Schema, request: ReadRequest) -> str | None:
    """Return the column of points in a file with no metadata on it, if its name tells."""
    stored = request.like.names if request.like and request.like.names else [""]
    usual = [] if conventional_sets(schema.names) else ["geometry", "geom", "wkb", "xyz", "xy"]
    names = [find(name, schema.names) for name in [stored[0].rpartition("_")[0], *usual] if name]
    return next((name for name in names if name and geometry.holds_points(schema.field(name).type)), None)


def _axis_names(column: str, width: int, in_degrees: bool, taken: Sequence[str]) -> list[str]:
    if width > 3:
        return [f"{column}_{axis}" for axis in range(width)]
    axes = (["lon", "lat", "z"] if in_degrees else ["x", "y", "z"])[:width]
    if conventional_sets(taken) or any(find(axis, taken) for axis in axes):
        return [f"{column}_{axis}" for axis in axes]
    return axes


def _record_batches(file: pq.ParquetFile, columns: list[str], rows: int) -> Iterator[pa.Table | pa.RecordBatch]:
    with damage_reported("Parquet"):
        if file.metadata.num_rows == 0:
            yield file.read(columns)
        else:
            yield from file.iter_batches(rows, columns=columns)


def _batches(
    file: pq.ParquetFile,
    request: ReadRequest,
    column: str | None,
    axes: Sequence[str],
    coordinates: Sequence[str],
    others: Sequence[str],
) -> Iterator[RawChunk]:
    wanted = [*coordinates, *others]
    plain = [name for name in wanted if name not in axes]
    stored = [*plain, column] if column is not None and len(plain) < len(wanted) else plain
    # Sizes on disk say little, as a dictionary may stand for long strings. So measure some rows.
    probe = next(_record_batches(file, stored, 256))
    row_bytes = probe.nbytes / max(len(probe), 1) + 8 * len(coordinates)
    start = 0
    for batch in _record_batches(file, stored, rows_per_chunk(row_bytes, request.chunk_bytes)):
        columns = {name: batch[name] for name in plain}
        if stored is not plain:
            points = geometry.unpack(whole(batch[column]), len(axes), start)
            columns.update(zip(axes, points.T, strict=True))
        start += len(batch)
        yield RawChunk(columns)


def write(tables: Iterator[pa.Table], output: OutputFile) -> None:
    first = next(tables)
    # Measured floats rarely repeat, and trying a dictionary on them is most of the time to write them.
    repeating = [field.name for field in first.schema if not pa.types.is_floating(field.type)]
    with pq.ParquetWriter(output.file, first.schema, use_dictionary=repeating) as writer:
        group, size = [], 0
        for table in itertools.chain([first], tables):
            group.append(table)
            size += table.nbytes
            if size >= _ROW_GROUP_BYTES:
                writer.write_table(pa.concat_tables(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.concat_tables(group))
