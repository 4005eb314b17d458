"""Reads LAS and LAZ point clouds, and laspy's objects."""

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kdstore.errors import InputError
from kdstore.io.formats import las_counts, las_systems
from kdstore.io.formats.damage import damage_reported
from kdstore.io.formats.las_library import load_laspy
from kdstore.io.formats.las_systems import Declaration
from kdstore.io.las_facts import Facts
from kdstore.io.model import MARKS, Layout, OpenFile, RawChunk, ReadRequest, TablePart, spans

_FLAGS = ("synthetic", "key_point", "withheld", "overlap")  # stored as bools, so that each is a filter by itself
_SYNTHETIC_RETURNS = 8  # the one bit of the global encoding that neither a column nor a record implies

# Given a range of rows and the fields that are needed, returns laspy's records. The ranges come in order.
Fetch = Callable[[int, int, set[str]], Any]


def read(opened: OpenFile) -> TablePart:
    laspy, backend = load_laspy()
    with damage_reported("LAS or LAZ"):
        las_counts.check_record_counts(opened.file)
        reader = laspy.open(opened.file, closefd=False, laz_backend=backend)
        header = reader.header
        header.point_count = las_counts.point_count(opened.file, header, has_threads=backend is None)

    def fetch(start: int, stop: int, fields: set[str]) -> Any:
        if fields <= {"x", "y", "z", "withheld"}:
            reader.decompression_selection = laspy.DecompressionSelection.base().decompress_z().decompress_flags()
        return _next_records(reader, stop - start)

    extents = list(zip(header.mins, header.maxs, strict=True))
    part = _part(header, header.point_count, extents, fetch, opened.request, opened.path)
    return part._replace(note=f"{'LAZ' if header.are_points_compressed else 'LAS'} {header.version}, {part.note}")


def _next_records(reader: Any, count: int) -> Any:
    before = reader.points_read
    with damage_reported("LAS or LAZ"):
        records = reader.read_points(count)
    if len(records) < count:
        raise las_counts.miscounted(reader.header.point_count, f"{before + len(records):,}")
    return records


def part_of(item: Any, request: ReadRequest) -> TablePart:
    """Return what `laspy.read` or `laspy.open` gave, or some point records, as a part."""
    laspy, _ = load_laspy()
    if isinstance(item, laspy.LasReader):
        _read_extended_records(item, request)
        header, rows = item.header, max(item.header.point_count - item.points_read, 0)
        extents = list(zip(header.mins, header.maxs, strict=True))
        return _part(header, rows, extents, lambda start, stop, _: _next_records(item, stop - start), request)
    given = item.points if isinstance(item, laspy.LasData) else item
    if not isinstance(given, laspy.ScaleAwarePointRecord):
        raise InputError("these LAS records are raw integers, with no scales or offsets; pass what laspy.read returns")
    records = laspy.ScaleAwarePointRecord(given.array.reshape(-1), given.point_format, given.scales, given.offsets)
    header = laspy.LasHeader(point_format=records.point_format) if given is item else item.header.copy()
    header.scales, header.offsets = records.scales, records.offsets
    extents = [(records[axis].min(), records[axis].max()) if len(records) else (0, 0) for axis in "xyz"]
    part = _part(header, len(records), extents, lambda start, stop, _: records[start:stop], request)
    if given is item:  # bare records don't say which clock they follow
        part.header["las"]["by_column"].pop("gps_time", None)
    return part


def _read_extended_records(reader: Any, request: ReadRequest) -> None:
    """The reference system may follow the points, where laspy was told not to look, or in a stream can't."""
    header = reader.header
    if header.number_of_evlrs and header.evlrs is None:
        with damage_reported("LAS or LAZ"):
            reader.read_evlrs()
        if header.evlrs is None and not (request.crs or las_systems.records_of(header)):
            raise InputError(
                "this stream may have its reference system after its points; pass its .read(), or declare one with crs"
            )


def _part(
    header: Any, rows: int, extents: Sequence[Sequence[float]], fetch: Fetch, request: ReadRequest, path: str = ""
) -> TablePart:
    facts, label = _facts(header, extents if rows else [(math.nan,)] * 3, request), f"{path}: " if path else ""
    found = _declaration(facts, request)
    x, y = ("lon", "lat") if found.in_degrees and not _wants_x_and_y(request) else ("x", "y")
    fields = {x: "x", y: "y", "z": "z"} | {name: name for name in _standard_names(header.point_format)}
    extras = {name: own for name, own in facts["by_column"].items() if "field" in own and name not in fields}

    def batches(coordinates: Sequence[str], others: Sequence[str]) -> Iterator[RawChunk]:
        names, withheld = [*coordinates, *others], 0
        for start, stop in spans(rows, header.point_format.size + 8 * len(coordinates), request.chunk_bytes):
            records = fetch(start, stop, {fields.get(name, name) for name in names})
            columns = {
                name: _extra(records, extras[name]) if name in extras else _standard(records, fields[name])
                for name in names
            }
            withheld += int(np.count_nonzero(columns["withheld"] if "withheld" in columns else records["withheld"]))
            yield RawChunk(columns)
        if withheld and request.notify:
            way = 'the filter "not withheld" leaves them out' if "withheld" in names else "the flag isn't kept"
            request.notify(f"{label}{withheld:,} of the points are flagged as withheld; {way}")

    return TablePart(
        [*fields, *extras],
        batches,
        rows,
        f"{rows:,} points{' in degrees' if found.in_degrees else ''}{', ' if found.remark else ''}{found.remark}",
        declared=Layout("earth", 2, (y, x)) if found.in_degrees else Layout("flat", 3, ("x", "y", "z")),
        crs=found.system,
        units={"z": found.height_unit} if found.height_unit else {},
        header={"las": facts},
        marks=MARKS,
        relatives=_every_standard_name(),
    )


def _declaration(facts: Facts, request: ReadRequest) -> Declaration:
    if request.crs:
        return Declaration(request.crs, request.crs.is_geographic, request.crs.height_unit)
    fits = las_systems.fits_degrees(facts["extents"])
    found = las_systems.declaration_in(facts["records"], fits)
    if found.in_degrees is not None:
        return found
    is_for_earth = (request.like.space if request.like else request.space) == "earth"
    has_fine_steps = las_systems.has_steps_of_degrees([scale for scale, _ in facts["grids"]])
    return found._replace(in_degrees=fits and (is_for_earth or has_fine_steps))


def _wants_x_and_y(request: ReadRequest) -> bool:
    """Tell whether degrees keep LAS's names. As lon and lat, they are still known for degrees in any export."""
    coords = request.coords
    text = (
        coords
        if isinstance(coords, str)
        else ",".join(coords.values() if isinstance(coords, Mapping) else coords or ())
    )
    is_flat = (request.like.space if request.like else request.space) == "flat"
    return "x" in re.split(r"[\s,:=]", text.lower()) or (is_flat and not coords)


def _standard_names(point_format: Any) -> list[str]:
    """X, Y and Z are the integers on disk. In lower case laspy scales them."""
    return [name for name in point_format.standard_dimension_names if name not in ("X", "Y", "Z")]


@functools.cache
def _every_standard_name() -> list[str]:
    laspy, _ = load_laspy()
    return list(dict.fromkeys(name for number in (5, 10) for name in _standard_names(laspy.PointFormat(number))))


def _standard(records: Any, field: str) -> np.ndarray:
    values = np.asarray(records[field])
    return values.astype(bool) if field in _FLAGS else values


def _extra(records: Any, definition: Facts) -> np.ndarray:
    raw = records.array[definition["field"]]
    raw = raw[:, definition["item"]] if raw.ndim > 1 else raw
    values = raw if definition["grid"] is None else raw * np.float64(definition["grid"][0]) + definition["grid"][1]
    if definition["no_data"] is None:
        return values
    no_data = raw.dtype.type(definition["no_data"])
    return np.ma.MaskedArray(values, np.isnan(raw) if np.isnan(no_data) else raw == no_data)


def _facts(header: Any, extents: Sequence[Sequence[float]], request: ReadRequest) -> Facts:
    """Return what `las_facts` describes."""
    grids = [[float(scale), float(offset)] for scale, offset in zip(header.scales, header.offsets, strict=True)]
    if not all(scale and math.isfinite(scale + offset) for scale, offset in grids):
        raise InputError(f"the header's scales and offsets, {grids}, give no coordinates; get a fresh copy")
    identity = {
        "file_source_id": header.file_source_id,
        "uuid": str(header.uuid),
        "system_identifier": header.system_identifier if isinstance(header.system_identifier, str) else "OTHER",
    }
    return {
        "version": str(header.version),
        "point_format": header.point_format.id,
        "global_encoding": header.global_encoding.value & _SYNTHETIC_RETURNS,
        "grids": grids,
        "extents": [sorted(map(float, extent)) if math.isfinite(sum(extent)) else None for extent in extents],
        "records": [] if request.crs else [list(record) for record in las_systems.records_of(header)],
        "identity": identity,
        # In a point format that has no time, extra bytes may be called gps_time.
        "by_column": {"gps_time": {"clock": _clock(header)}, **_definitions(header)},
    }


def _clock(header: Any) -> Facts:
    bits = header.global_encoding.value & (65 if header.version.minor >= 5 else 1)  # the type, and "has an offset"
    offset = header.gps_time_offset if bits & 64 else 0
    name = f"GPS time less {offset}e6 s" if bits & 64 else "adjusted standard GPS time" if bits else "GPS week time"
    return {"name": name, "bits": bits, "offset": offset}


def _definitions(header: Any) -> dict[str, Facts]:
    """Return how each column of extra bytes is stored. A field that holds several numbers is as many columns."""
    # laspy leaves no_data out of the dimensions that it reads.
    described = [one for record in header.vlrs.get("ExtraBytesVlr") for one in record.extra_bytes_structs]
    fills = {one.format_name(): one.no_data for one in described if one.data_type}
    definitions: dict[str, Facts] = {}
    for dimension in header.point_format.extra_dimensions:
        name, count, no_data = dimension.name, dimension.num_elements, fills.get(dimension.name)
        for item in range(count):
            scale = 1.0 if dimension.scales is None else float(dimension.scales[item])
            offset = 0.0 if dimension.offsets is None else float(dimension.offsets[item])
            definitions[name if count == 1 else f"{name}_{item}"] = {
                "field": name,
                "item": item,
                "count": count,
                "type": dimension.dtype.base.name,
                "grid": [scale, offset] if dimension.is_scaled else None,
                "no_data": None if no_data is None else repr(no_data[item].item()),  # as text, since JSON has no NaN
                "description": dimension.description,
            }
    return definitions
