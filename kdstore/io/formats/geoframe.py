"""GeoDataFrames and GeoSeries."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import shapely

from kdstore.common.arrow import from_numpy
from kdstore.common.labels import is_pandas
from kdstore.io import tables
from kdstore.io.formats.arrow import Batch, Columns, arrow_part
from kdstore.io.formats.geo_metadata import geometry_field
from kdstore.io.formats.geometry import OTHER_SHAPE, refuse_any
from kdstore.io.model import ReadRequest, TablePart, spans

_POINT_BYTES = 64  # while its coordinates are taken out


def part_of(item: Any, request: ReadRequest) -> TablePart:
    columns = {"geometry": item} if is_pandas(item, "Series") else tables.columns_by_name(item)
    shapes = {name: np.asarray(column.array) for name, column in columns.items() if column.dtype.name == "geometry"}
    axes = {name: _axes(geometries) for name, geometries in shapes.items()}
    active = str(getattr(item, "active_geometry_name", ""))

    def field(name: str) -> pa.Field:
        if name not in shapes:
            return pa.field(name, pa.null())  # its batches are pandas's own, and are typed as any frame's are
        crs = columns[name].array.crs
        if other := _other_shape(shapes[name]):
            return geometry_field(name, pa.null(), other, None)
        return geometry_field(name, pa.struct([(axis, pa.float64()) for axis in axes[name]]), "point", crs and crs.srs)

    def batches(names: Sequence[str], chunk_bytes: int) -> Iterator[Batch]:
        row_bytes = _POINT_BYTES + tables.row_bytes([columns[name] for name in names])
        for start, stop in spans(len(item), row_bytes, chunk_bytes):
            yield {
                name: _points(shapes[name][start:stop], axes[name], start)
                if name in shapes
                else tables.rows_of(columns[name], start, stop)
                for name in names
            }

    schema = pa.schema(map(field, sorted(columns, key=lambda name: name != active)))
    return arrow_part(Columns(schema, batches, "GeoPandas", len(item)), request)


def _axes(geometries: np.ndarray) -> str:
    if shapely.get_coordinate_dimension(geometries).max(initial=0) <= 2:
        return "xy"
    has_m = shapely.geos_version >= (3, 12) and shapely.has_m(geometries).any()
    return "xy" + "z" * bool(shapely.has_z(geometries).any()) + "m" * bool(has_m)


def _other_shape(geometries: np.ndarray) -> str | None:
    """Return the kind of the first geometry, unless it is a point."""
    first = next((shape for shape in geometries if shape is not None and not shape.is_empty), None)
    return None if first is None or shapely.get_num_coordinates(first) == 1 else first.geom_type


def _points(geometries: np.ndarray, axes: str, start: int) -> pa.Array:
    """Return shapely's points as GeoArrow's. Going by way of WKB would take several times as long."""
    counts = shapely.get_num_coordinates(geometries)
    refuse_any(counts > 1, start, OTHER_SHAPE)
    points = found = shapely.get_coordinates(geometries, **{f"include_{axis}": True for axis in axes[2:]})
    if len(found) < len(geometries):
        points = np.full((len(geometries), len(axes)), np.nan)
        points[counts == 1] = found
    return pa.StructArray.from_arrays([from_numpy(axis) for axis in points.T], list(axes))
