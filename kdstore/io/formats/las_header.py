"""The header of a LAS file that is to be written."""

import base64
import uuid
from collections.abc import Sequence
from typing import Any

from kdstore.io.formats import las_systems
from kdstore.io.formats.las_fields import Field
from kdstore.io.formats.las_library import load_laspy
from kdstore.io.las_facts import Facts
from kdstore.io.model import About
from kdstore.io.systems import System, system_of

_FIRST_WIDE_FORMAT = 6  # from which on the reference system must be WKT


def new_header(facts: Facts, about: About, grids: Sequence[Sequence[float]], fields: Sequence[Field]) -> Any:
    """Only the reference system's records are copied: others, such as COPC's, describe the file that they were in."""
    laspy, _ = load_laspy()
    records, number = _system_records(facts, about, [scale for scale, _ in grids]), facts["point_format"]
    has_wkt = _has_wkt(records)
    version = max(facts["version"], "1.1")
    is_allowed = number in laspy.point.dims.VERSION_TO_POINT_FMT.get(version, ())
    if not is_allowed or (has_wkt and records != facts["records"] and version < "1.4"):
        version = "1.4"
    header = laspy.LasHeader(version=version, point_format=number)
    header.scales[:], header.offsets[:] = zip(*grids, strict=True)
    header.generating_software = "kdstore"
    for name, value in facts["identity"].items():
        setattr(header, name, uuid.UUID(value) if name == "uuid" else value)
    clock = facts["by_column"].get("gps_time", {}).get("clock", {"bits": 0, "offset": 0})
    header.global_encoding.value, header.gps_time_offset = facts["global_encoding"] | clock["bits"], clock["offset"]
    if version >= "1.4" and (has_wkt or number >= _FIRST_WIDE_FORMAT):
        header.global_encoding.wkt = True
    header.vlrs.extend(laspy.VLR(user, record, "", base64.b64decode(data)) for user, record, data in records)
    header.add_extra_dims([_parameters(laspy, items) for items in _extra_fields(fields).values()])
    for definition in _definitions(header):
        if definition.data_type:  # laspy would fill these in from each batch's first point alone
            definition.options &= ~(definition.MIN_BIT_MASK | definition.MAX_BIT_MASK)
    return header


def declare_no_data(header: Any, fields: Sequence[Field]) -> None:
    """Call this once every point is written, when it is known which fields have missing values."""
    for definition, items in zip(_definitions(header), _extra_fields(fields).values(), strict=True):
        if definition.data_type and any(item.declares_no_data for item in items):
            definition.no_data = [item.no_data for item in items]


def _definitions(header: Any) -> list[Any]:
    return [one for record in header.vlrs.get("ExtraBytesVlr") for one in record.extra_bytes_structs]


def _extra_fields(fields: Sequence[Field]) -> dict[str, list[Field]]:
    grouped: dict[str, list[Field]] = {field.name: [] for field in fields if field.is_extra}
    for field in sorted(fields, key=lambda field: field.item):
        if field.is_extra:
            grouped[field.name].append(field)
    return grouped


def _parameters(laspy: Any, items: Sequence[Field]) -> Any:
    first = items[0]
    scales, offsets = zip(*(item.grid or (1, 0) for item in items), strict=True) if first.grid else (None, None)
    kind = first.dtype if first.count == 1 else (first.dtype, first.count)
    return laspy.ExtraBytesParams(first.name, kind, first.description, offsets=offsets, scales=scales)


def _has_wkt(records: Sequence[Sequence[Any]]) -> bool:
    return any((user, number) == (las_systems.PROJECTION, las_systems.WKT) for user, number, _ in records)


def _system_records(facts: Facts, about: About, scales: Sequence[float]) -> Sequence[Sequence[Any]]:
    """Return the source's records while they say what the index does, and otherwise WKT."""
    system, records = about.meaning.crs, facts["records"]
    found = las_systems.declaration_in(records, las_systems.fits_degrees(facts["extents"]))
    if system is None and about.layout.space == "earth":
        is_guessed = found.in_degrees is None and "las" in about.meaning.header
        is_plain = found.in_degrees or (is_guessed and las_systems.has_steps_of_degrees(scales))
        system = None if is_plain else system_of("EPSG:4326")
    is_allowed = facts["point_format"] < _FIRST_WIDE_FORMAT or _has_wkt(records)
    if system is None or (found.system == system and is_allowed):
        return records
    return [(las_systems.PROJECTION, las_systems.WKT, base64.b64encode(_wkt(system).encode() + b"\0").decode())]


def _wkt(system: System) -> str:
    """LAS 1.4 asks for the first version of WKT, which can't express every system."""
    import pyproj

    try:
        # By default, axes are left out unless they point east and north, which readers then take them to do.
        return system.to_pyproj().to_wkt("WKT1_GDAL", output_axis_rule=True)
    except pyproj.exceptions.CRSError:
        return system.wkt
