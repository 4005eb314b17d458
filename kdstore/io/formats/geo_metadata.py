"""What an Arrow schema says of its points: in GeoParquet's metadata, in GeoArrow's, and in our own."""

import json
from typing import Any, NamedTuple

import pyarrow as pa

from kdstore.common.messages import listing
from kdstore.errors import InputError
from kdstore.io.columns.types import parse_type, type_name
from kdstore.io.layout import AXES, plane_axes
from kdstore.io.model import About, Layout, OutputFile
from kdstore.io.systems import System, system_of

OWN_KEY = "kdstore"
DEFAULT_CRS = "OGC:CRS84"  # of GeoParquet, and of Parquet's own types
_NAME, _METADATA = b"ARROW:extension:name", b"ARROW:extension:metadata"


class GeometryColumn(NamedTuple):
    encoding: str = ""  # GeoArrow's name for it, as "wkb" or "point"
    crs: Any = None  # as yet unparsed
    has_z: bool = False  # whether some point is said to
    boxes: tuple[str, ...] = ()  # columns that only repeat the geometry, as bounding boxes


def geometry_field(name: str, kind: pa.DataType, encoding: str, crs: Any, has_z: bool = False) -> pa.Field:
    """Return a field that `geometry_columns` will recognise."""
    return pa.field(
        name, kind, metadata={_NAME: f"geoarrow.{encoding}", _METADATA: json.dumps({"crs": crs, "z": has_z})}
    )


def geometry_columns(schema: pa.Schema) -> dict[str, GeometryColumn]:
    """Return the columns that are declared to hold geometries, the main one first."""
    found = {}
    for field in schema:
        name, facts = (field.metadata or {}).get(_NAME, b"").decode(), (field.metadata or {}).get(_METADATA)
        if isinstance(field.type, pa.ExtensionType):  # as it is once some library has registered the type
            name, facts = field.type.extension_name, field.type.__arrow_ext_serialize__()
        if name.startswith("geoarrow.") or name == "ogc.wkb":
            said = json.loads(facts or "{}")
            found[field.name] = GeometryColumn(name.partition(".")[2], _spelt(said.get("crs")), bool(said.get("z")))
    geo = json.loads((schema.metadata or {}).get(b"geo", b"{}"))
    for name, said in geo.get("columns", {}).items():
        if name in schema.names:
            has_z = any(kind.endswith((" Z", " ZM")) for kind in said.get("geometry_types", ()))
            boxes = tuple(path[0] for path in said.get("covering", {}).get("bbox", {}).values())
            crs = said.get("crs", found.get(name, GeometryColumn()).crs or DEFAULT_CRS)  # null means unknown
            found[name] = GeometryColumn(said.get("encoding", "WKB").lower(), crs, has_z, boxes)
    return dict(sorted(found.items(), key=lambda item: item[0] != geo.get("primary_column")))


def _spelt(crs: Any) -> Any:
    """Return a system as pyproj knows it. A bare number is taken for EPSG's, and 0 is no system."""
    code = crs.removeprefix("srid:") if isinstance(crs, str) else ""
    return (f"EPSG:{code}" if int(code) else None) if code.isdecimal() else crs or None


class OwnFacts(NamedTuple):
    """What a file of ours says of the index that it came from. It is stored as JSON."""

    space: str
    coords: list[str]  # none if the rows have no coordinates
    crs: str | None
    units: dict[str, str]
    types: dict[str, str]  # of the integers and times, which a format may widen
    header: dict[str, Any]
    period: list[float] | None
    scale: list[float] | None

    @property
    def layout(self) -> Layout:
        return Layout(self.space, len(self.coords), tuple(self.coords))


def own_metadata(output: OutputFile) -> dict[str, str]:
    if output.about is None:
        return {}
    layout, meaning, schema = output.about.layout, output.about.meaning, output.schema
    units = {**meaning.column_units, **dict(zip(layout.names or (), meaning.units, strict=False))}
    facts = OwnFacts(
        layout.space,
        list(layout.names or ()) if output.has_points else [],
        meaning.crs.wkt if meaning.crs else None,
        {name: unit for name, unit in units.items() if unit and name in schema.names},
        {field.name: type_name(field.type) for field in schema if _may_widen(field.type)},
        dict(meaning.header),
        list(meaning.period or ()) or None,
        list(meaning.scale or ()) or None,
    )
    return {OWN_KEY: json.dumps(facts._asdict())}


def _may_widen(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_timestamp(kind))


def own_facts(schema: pa.Schema) -> OwnFacts | None:
    if not (text := (schema.metadata or {}).get(OWN_KEY.encode())):
        return None
    said = json.loads(text)
    facts = OwnFacts(*(said[name] for name in OwnFacts._fields))
    texts = [*facts.coords, *facts.units.values(), *facts.header.keys()]
    has_axes = facts.space == "flat" or (facts.space in AXES and len(facts.coords) in (0, 2))
    if not (has_axes and all(isinstance(text, str) for text in texts) and all(map(parse_type, facts.types.values()))):
        raise ValueError("its kdstore metadata is wrong")
    return facts


def map_system(space: str, crs: System | str | None) -> System | None:
    """Return the system that a GIS is told. Points on earth that declare none are taken to be in WGS 84."""
    return system_of(crs or "EPSG:4326") if crs or space == "earth" else None


def geometry_axes(about: About) -> list[str]:
    """Return the coordinates that make up a point geometry: x, y and perhaps z."""
    names = about.layout.names or ()
    if len(names) < 2:
        raise InputError(f"a point geometry needs two coordinates, but the index has only {listing(names)}")
    return [names[axis] for axis in plane_axes(about.layout)]


def geoparquet_metadata(column: str, about: About) -> dict[str, str]:
    system = map_system(about.layout.space, about.meaning.crs)
    facts = {
        "encoding": "WKB",
        "geometry_types": ["Point Z" if len(geometry_axes(about)) == 3 else "Point"],
        "crs": system.to_pyproj().to_json_dict() if system else None,
    }
    return {"geo": json.dumps({"version": "1.0.0", "primary_column": column, "columns": {column: facts}})}
