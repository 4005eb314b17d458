"""GeoPackage, shapefile, FlatGeobuf and GeoJSON, through pyogrio.

GDAL picks a driver by a file's contents, and some of its drivers fetch what a file names. So it is given only a
local file that starts as one of these formats does, or else is told which driver to use.
"""

import json
import mmap
import os
import re
import struct
import warnings
import zipfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import pyarrow as pa

from kdstore.common.messages import listing, show
from kdstore.errors import InputError, import_extra
from kdstore.io.columns.types import TEXT
from kdstore.io.formats.arrow import Batch, Columns, arrow_part, streamed
from kdstore.io.formats.damage import damage_reported
from kdstore.io.formats.geo_metadata import OWN_KEY, geometry_field
from kdstore.io.formats.geojson import count_features
from kdstore.io.model import Cells, OpenFile, TablePart, rows_per_chunk
from kdstore.io.systems import system_of

_STARTS = {
    "GeoPackage": re.compile(rb"SQLite format 3\0.{52}GP(KG|1[01])", re.DOTALL),
    "shapefile": re.compile(rb"\0\0\x27\x0a"),
    "FlatGeobuf": re.compile(rb"fgb\x03fgb.{4}\0", re.DOTALL),
}
_START_BYTES = 72
_ROW_BYTES = 512  # a guess, as GDAL counts its batches in rows
_CRS_MEMBER = re.compile(  # in any of the spellings that GDAL's parser takes
    rb"""["'](?:c|\\u00[46]3)(?:r|\\u00[57]2)(?:s|\\u00[57]3)(?:\\u0000[^"']*)?["']\s*(?::\s*(?=[{/])|(?=/))""", re.I
)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:|$)")
_CRS_BYTES = 1 << 14
_UNDEFINED = re.compile(r'\w+\["Undefined (geographic |Cartesian )?SRS"', re.IGNORECASE)  # GeoPackage's "none"
_NO_SYSTEM = re.compile(r"(\{[-0-9A-F]{36}\})?", re.IGNORECASE)  # in a .prj: nothing, or ArcGIS's code for "unknown"


def read(opened: OpenFile) -> TablePart:
    pyogrio, request = import_extra("pyogrio", "geo"), opened.request
    kind, source = _source(opened, pyogrio)
    options: dict[str, Any] = {"batch_size": rows_per_chunk(_ROW_BYTES, request.chunk_bytes), "use_pyarrow": True}
    metadata, widened = {}, set[str]()
    with damage_reported(kind), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Measured")  # of the layer's type: the stream keeps M
        if kind == "GeoPackage":
            layers = dict(pyogrio.list_layers(source).tolist())
            layer = _chosen([name for name in layers if layers[name]] or list(layers), list(layers), opened)
            info = pyogrio.read_info(source, layer=layer)
            metadata = {key: text for key, text in (info["layer_metadata"] or {}).items() if key == OWN_KEY}
            # A key with a name of its own is one of the user's columns.
            options |= {"layer": layer, "return_fids": not re.fullmatch(r"(?i)(\w+_)?fid|", info["fid_column"])}
        elif kind == "shapefile":
            _check_whole(Path(source))
            widened = _retyped_for_long_integers(pyogrio, source, request.text.encoding)
            options |= {"encoding": request.text.encoding, "ADJUST_TYPE": bool(widened)}
        elif kind == "GeoJSON":
            options["DATE_AS_STRING"] = True
        # GDAL's own times may gain a zone, lose one, or lose digits. Ours come back whole, by their metadata.
        options["datetime_as_string"] = not metadata
        facts, reader = opened.stack.enter_context(pyogrio.open_arrow(source, **options))
        fields = [field.with_type(pa.int64()) if field.name in widened else field for field in reader.schema]
    if facts["geometry_type"]:
        crs = None if _UNDEFINED.match(facts["crs"] or "") else facts["crs"]
        if kind == "shapefile" and not facts["crs"]:
            crs = _unread_system(opened, source)
        column = fields.pop()
        fields.append(
            geometry_field(_geometry_name(column, fields), column.type, "wkb", crs, " Z" in facts["geometry_type"])
        )
    schema = pa.schema(fields, metadata)
    batches = _checked(reader, schema.names, kind)
    if widened:
        batches = (batch.cast(schema) for batch in batches)
    if kind == "GeoJSON":
        batches = _all_features(batches, count_features(opened.file))
    columns = streamed(schema, batches, kind)
    texts = [field.name for field in fields if field.type == pa.string()]
    if kind == "GeoJSON":
        times = _starting_with_dates(next(columns.read(texts, request.chunk_bytes), {}))
    else:
        times = [
            name for name, type_ in zip(facts["fields"], facts["ogr_types"], strict=True) if type_ == "OFTDateTime"
        ]
    return arrow_part(_with_cells(columns, set(times) & set(texts)), request)


def _retyped_for_long_integers(pyogrio: ModuleType, source: str, encoding: str | None) -> set[str]:
    """Return the columns of a shapefile that ADJUST_TYPE changes, or none if it isn't needed.

    GDAL rounds integers of 19 digits to floats, unless it is told to choose each type by the values.
    """
    usual = pyogrio.read_info(source, encoding=encoding)
    if "float64" not in usual["dtypes"]:
        return set()
    adjusted = pyogrio.read_info(source, encoding=encoding, ADJUST_TYPE=True)
    types = dict(zip(usual["fields"], zip(usual["dtypes"], adjusted["dtypes"], strict=True), strict=True))
    is_needed = ("float64", "int64") in types.values()
    return {name for name, (before, after) in types.items() if is_needed and before != after}


def _unread_system(opened: OpenFile, source: str) -> str | None:
    """Return the text of a shapefile's .prj. GDAL passes over one that isn't in the first version of WKT."""
    with damage_reported("shapefile"):
        is_zipped = source.startswith("/vsizip/")
        shapes: Any = zipfile.Path(opened.file, source.rpartition("}/")[2]) if is_zipped else Path(source)
        paths = (shapes.parent / (shapes.stem + extension) for extension in (".prj", ".PRJ"))
        text = next((path.read_bytes() for path in paths if path.is_file()), b"")
    return None if _NO_SYSTEM.fullmatch(system := text.decode("utf-8-sig", "replace").strip("\0 \r\n")) else system


def _starting_with_dates(texts: Batch) -> list[str]:
    firsts = {name: column.drop_null()[:1].to_pylist() for name, column in texts.items()}
    return [name for name, first in firsts.items() if any(map(_ISO_DATE.match, first))]


def _with_cells(columns: Columns, times: Collection[str]) -> Columns:
    """Have the text of `times` typed as quoted cells are: as times if one type holds them all, or else as text."""

    def batches(names: Sequence[str], chunk_bytes: int) -> Iterator[Batch]:
        for batch in columns.read(names, chunk_bytes):
            yield {
                name: Cells(own.cast(TEXT), ".", quoted=True) if name in times else own for name, own in batch.items()
            }

    return columns._replace(read=batches)


def _geometry_name(column: pa.Field, others: list[pa.Field]) -> str:
    """Return the name that GeoPandas gives the geometry, unless an attribute has it."""
    return column.name if any(field.name == "geometry" for field in others) else "geometry"


def _checked(reader: pa.RecordBatchReader, names: list[str], kind: str) -> Iterator[pa.RecordBatch]:
    with damage_reported(kind):
        for batch in reader:
            for name, column in zip(names, batch.columns, strict=True):
                try:
                    column.validate(full=True)
                except pa.ArrowInvalid:
                    fix = (
                        'name the encoding, as in encoding="cp1252" (--encoding)' if kind == "shapefile" else "mend it"
                    )
                    raise InputError(f"column {show(name)} holds text that isn't UTF-8; {fix}") from None
            yield batch.rename_columns(names)


def _all_features(batches: Iterator[pa.RecordBatch], features: int) -> Iterator[pa.RecordBatch]:
    rows = 0
    for batch in batches:
        rows += len(batch)
        yield batch
    if rows < features:
        raise InputError(f'only {rows:,} of its {features:,} features can be read; give each one "type": "Feature"')


def _source(opened: OpenFile, pyogrio: ModuleType) -> tuple[str, str]:
    """Return the file's format, and the name by which GDAL is to open it."""
    path, start = os.path.abspath(opened.path), opened.file.read(_START_BYTES)
    if start.startswith(b"PK"):
        with damage_reported("zip"), zipfile.ZipFile(opened.file) as archive:
            members = {
                name[:-4]: name for name in archive.namelist() if re.fullmatch(r"(?i)(?!__MACOSX/).*\.shp", name)
            }
            member = members[_chosen(list(members), list(members), opened)]
            with archive.open(member) as file:
                path, start = f"/vsizip/{{{path}}}/{member}", file.read(_START_BYTES)
    elif opened.dataset and not _STARTS["GeoPackage"].match(start):
        raise InputError(f"only a GeoPackage or a zip file has layers to choose from; leave out :{opened.dataset}")
    kind = next((kind for kind, pattern in _STARTS.items() if pattern.match(start)), None)
    if kind and pyogrio.util.vsi_path(path) != path:
        raise InputError("GDAL would take the ! or ; in this path for something else; rename the file or its folder")
    if kind:
        return kind, path
    if not path.lower().endswith("json"):
        raise InputError(f"not a {', '.join(_STARTS)} or GeoJSON file, or damaged or cut short; get a fresh copy")
    _check_systems(opened)
    return "GeoJSON", f"GeoJSON:{path}"


def _chosen(likely: list[str], layers: list[str], opened: OpenFile) -> str:
    """Return the layer that the caller named, or else the only likely one."""
    if opened.dataset in layers:
        return opened.dataset
    if opened.dataset is None and len(likely) == 1:
        return likely[0]
    if not layers:
        raise InputError("it has no layers")
    problem = f"there is no layer {show(opened.dataset)}" if opened.dataset else "there are several layers"
    raise InputError(f"{problem}; choose one of {listing(likely)}, as in {opened.path}:{likely[0]}")


def _check_whole(shapefile: Path) -> None:
    """Refuse a .shp or .dbf that is shorter than its header says. GDAL would give what there is, with no error."""
    for path in filter(Path.is_file, [shapefile, shapefile.with_suffix(".dbf"), shapefile.with_suffix(".DBF")]):
        with path.open("rb") as file:
            header = file.read(32)
        rows, start, row_bytes = struct.unpack_from("<4xIHH", header.ljust(32))
        size = 2 * int.from_bytes(header[24:28], "big") if path == shapefile else start + rows * row_bytes
        if path.stat().st_size < size:
            raise InputError(f"{path.name} is damaged or cut short; get a fresh copy")


def _check_systems(opened: OpenFile) -> None:
    """Refuse the `crs` of a GeoJSON file if GDAL would fetch it, or would take it for WGS 84 for want of knowing it."""
    with (
        open(opened.path, "rb") as file,  # anew, since on Windows `mmap` moves a file's position behind its buffer
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        damage_reported("GeoJSON"),
    ):
        decoder = json.JSONDecoder(object_pairs_hook=lambda pairs: [(key.lower(), value) for key, value in pairs])
        for end in [match.end() for match in _CRS_MEMBER.finditer(data)]:
            members = decoder.raw_decode(data[end : end + _CRS_BYTES].decode(errors="replace"))[0]
            kinds = [str(value).lower() for key, value in members if key.startswith("type")]
            if any(kind.startswith(("link", "url")) for kind in kinds):
                raise InputError("its crs is a link, which isn't followed; remove it, and pass crs (--crs)")
            if kinds == ["name"] and opened.request.crs is None:
                system_of(dict(dict(members)["properties"])["name"])
