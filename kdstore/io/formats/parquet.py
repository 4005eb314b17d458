"""Parquet and GeoParquet files."""

import base64
import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kdstore.common.arrow import from_strings, raw_values, whole
from kdstore.common.messages import show
from kdstore.common.names import unclashed
from kdstore.errors import InputError
from kdstore.io.formats import geo_metadata
from kdstore.io.formats.arrow import Batch, Columns, arrow_part
from kdstore.io.formats.damage import damage_reported
from kdstore.io.formats.geometry import to_wkb
from kdstore.io.meaning import NOTHING
from kdstore.io.model import About, Cells, OpenFile, OutputFile, ReadRequest, TablePart, rows_per_chunk

_BUFFER_BYTES = 1 << 20
_ROW_GROUP_BYTES = 32 << 20
_PROBE_ROWS = 256


def read(opened: OpenFile) -> TablePart:
    return file_part(opened.path, opened.request)


def file_part(path: str, request: ReadRequest, keys: Mapping[str, str | None] = NOTHING) -> TablePart:
    """Return a file as a part, with a further column for each of `keys`. It is open only while it is read."""
    with _opened(path, "us") as file:
        schema, rows, unit = _schema(file), file.metadata.num_rows, _int96_unit(path, file)
    keys = {name: value for name, value in keys.items() if name not in schema.names}
    for name in keys:
        schema = schema.append(pa.field(name, pa.null()))

    def batches(names: Sequence[str], chunk_bytes: int) -> Iterator[Batch]:
        stored = [name for name in names if name not in keys]
        with _opened(path, unit) as file:
            for batch in file.iter_batches(_batch_rows(file, stored, chunk_bytes), columns=stored):
                yield {name: _repeated(keys[name], len(batch)) if name in keys else batch[name] for name in names}

    return arrow_part(Columns(schema, batches, "Parquet", rows), request)


@contextlib.contextmanager
def _opened(path: str, int96_unit: str) -> Iterator[pq.ParquetFile]:
    with damage_reported("Parquet"), pa.OSFile(path) as source:
        yield pq.ParquetFile(
            source,
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit=int96_unit,
        )


def _batch_rows(file: pq.ParquetFile, names: list[str], chunk_bytes: int) -> int:
    # Sizes on disk say little, as a dictionary may stand for long strings. So measure some rows.
    probe = next(file.iter_batches(_PROBE_ROWS, columns=names, use_threads=False), None)
    return rows_per_chunk(probe.nbytes / len(probe) + 8 * min(len(names), 3), chunk_bytes) if probe else 1


def _repeated(value: str | None, rows: int) -> pa.Array | Cells:
    """Return a partition's key as cells, which are typed by the values of all the partitions."""
    return (
        pa.nulls(rows) if value is None else Cells(pa.repeat(from_strings([value])[0], rows), ".", placeholders=False)
    )


def _schema(file: pq.ParquetFile) -> pa.Schema:
    """Return the file's schema, with what pyarrow leaves out of it put back as GeoArrow has it."""
    schema, metadata = file.schema_arrow, file.metadata.metadata or {}
    fields = {field.name: field for field in schema}
    if len(fields) < len(schema):
        return schema  # which will be refused
    for column in file.schema:
        if column.path in fields and str(column.logical_type).startswith(("Geometry", "Geography")):
            crs = json.loads(column.logical_type.to_json()).get("crs") or geo_metadata.DEFAULT_CRS
            if isinstance(crs, str) and crs.startswith("projjson:"):
                crs = metadata[crs.removeprefix("projjson:").encode()].decode()
            fields[column.path] = geo_metadata.geometry_field(column.path, pa.binary(), "wkb", crs)
    if b"ARROW:schema" in metadata and any(map(pa.types.is_fixed_size_list, schema.types)):
        # Only the name of a list's items tells xym from xyz, and Parquet has its own name for them.
        for field in pa.ipc.read_schema(pa.py_buffer(base64.b64decode(metadata[b"ARROW:schema"]))):
            if field.name in fields and pa.types.is_fixed_size_list(field.type):
                fields[field.name] = fields[field.name].with_type(field.type)
    return pa.schema(fields.values(), schema.metadata)


def _int96_unit(path: str, file: pq.ParquetFile) -> str:
    """Return the unit that holds the INT96 times of a file. In nanoseconds, pyarrow wraps far dates around."""
    names = [column.path for column in file.schema if column.physical_type == "INT96" and column.path == column.name]
    if not names:
        return "us"
    fine = far = None
    with _opened(path, "ns") as other:
        for coarse, exact in zip(file.iter_batches(columns=names), other.iter_batches(columns=names), strict=True):
            for name in names:
                micro, nano = (raw_values(whole(some[name]).drop_null()).view(np.int64) for some in (coarse, exact))
                fine = name if (micro * 1000 != nano).any() else fine
                far = name if (np.abs(micro) >= np.iinfo(np.int64).max // 1000).any() else far
    if fine and far:
        raise InputError(
            f"column {show(fine)} has times in nanoseconds, and {show(far)} has some outside the years 1678 to 2261, "
            "which nanoseconds can't reach; round the times to microseconds"
        )
    return "ns" if fine else "us"


def write(tables: Iterator[pa.Table], output: OutputFile) -> None:
    schema, metadata, axes = output.schema, geo_metadata.own_metadata(output), []
    # Measured floats rarely repeat, and trying a dictionary on them is most of the time to write them.
    repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
    statistics, column = schema.names, unclashed("geometry", schema.names, "point_")
    if output.about and output.has_points and (output.path.suffix.lower() == ".geoparquet" or _is_mapped(output.about)):
        axes, schema = geo_metadata.geometry_axes(output.about), schema.append(pa.field(column, pa.binary()))
        metadata |= geo_metadata.geoparquet_metadata(column, output.about)
    schema = schema.with_metadata(metadata) if metadata else schema
    with pq.ParquetWriter(output.file, schema, use_dictionary=repeating, write_statistics=statistics) as writer:
        group, size = [], 0
        for table in tables:
            group.append(table.append_column(column, to_wkb([table[axis] for axis in axes])) if axes else table)
            size += group[-1].nbytes
            if size >= _ROW_GROUP_BYTES:
                writer.write_table(pa.concat_tables(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.concat_tables(group))


def _is_mapped(about: About) -> bool:
    return about.layout.space == "earth" or about.meaning.crs is not None
