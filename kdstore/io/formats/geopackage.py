"""Writes a GeoPackage of one layer of points, through pyogrio."""

import contextlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import IO

import numpy as np
import pyarrow as pa

from kdstore.common.arrow import is_text, raw_bytes, raw_values, whole
from kdstore.common.messages import listing, show
from kdstore.common.names import unclashed
from kdstore.errors import InputError, StorageError, import_extra
from kdstore.io.formats.geo_metadata import geometry_axes, map_system, own_metadata
from kdstore.io.formats.geometry import to_wkb
from kdstore.io.model import OutputFile
from kdstore.system import host, signals

_MAX_COLUMNS = 1998  # SQLite's limit, less the key and the geometry
_FIRST_TIME, _LAST_TIME = np.datetime64("0001-01-01", "ms"), np.datetime64("9999-12-31T23:59:59.999")


def write(tables: Iterator[pa.Table], output: OutputFile) -> None:
    pyogrio, about = import_extra("pyogrio", "geo"), output.about
    assert about is not None
    axes, system = geometry_axes(about), map_system(about.layout.space, about.meaning.crs)
    fields = [field.with_type(_held_as(field.type)) for field in output.schema if field.name not in axes]
    taken = _folded_names([field.name for field in fields])
    key, column = unclashed("fid", taken, "gpkg_"), unclashed("geom", taken, "gpkg_")
    schema = pa.schema([*fields, pa.field(column, pa.binary())])
    failures: list[BaseException] = []

    def batches(draft: _Draft) -> Iterator[pa.RecordBatch]:
        try:
            draft.hide()
            for table in tables:
                arrays = [_converted(whole(table[field.name]), field) for field in fields]
                yield pa.record_batch([*arrays, to_wkb([table[axis] for axis in axes])], schema=schema)
        except BaseException as error:  # GDAL would hand it back as mere text
            failures.append(error)

    with _Draft(os.fspath(output.path.parent), pyogrio) as draft, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'crs' was not provided")
        try:
            pyogrio.write_arrow(
                pa.RecordBatchReader.from_batches(schema, batches(draft)),
                draft.path,
                layer=_layer_name(output.path.stem),
                driver="GPKG",
                geometry_name=column,
                geometry_type="Point Z" if len(axes) == 3 else "Point",
                crs=system.wkt if system else None,
                layer_metadata=own_metadata(output),
                layer_options={"FID": key, "GEOMETRY_NAME": column},
            )
        except RuntimeError as error:  # as all of pyogrio's are
            failures.append(StorageError(f"could not write {output.path}: {error}"))
        if failures:
            raise failures[0]
        shutil.copyfileobj(draft.file, output.file)


class _Draft(contextlib.ExitStack):
    """GDAL writes only to a path. It gets one in a private folder, which is removed as soon as it has the file open."""

    file: IO[bytes]

    def __init__(self, beside: str, pyogrio: ModuleType) -> None:
        super().__init__()
        self._named = self.enter_context(contextlib.ExitStack())
        with signals.deferred():
            is_plain = pyogrio.util.vsi_path(beside := os.path.abspath(beside)) == beside
            # On Windows it stays until the end, and a kill would leave it beside the user's files.
            folder = tempfile.TemporaryDirectory(
                prefix=".kdstore-", dir=beside if is_plain and not host.PINS_MAPPED_FILES else None
            )
            self.path = os.path.join(self._named.enter_context(folder), "draft.gpkg")
        # A journal on disk would need the folder.
        option = "OGR_SQLITE_JOURNAL"
        self._named.callback(pyogrio.set_gdal_config_options, {option: pyogrio.get_gdal_config_option(option)})
        pyogrio.set_gdal_config_options({option: "MEMORY"})

    def hide(self) -> None:
        self.file = self.enter_context(open(self.path, "rb"))  # noqa: SIM115
        if not host.PINS_MAPPED_FILES:  # or open ones, so the folder stays until the end
            self._named.close()


def _layer_name(stem: str) -> str:
    return f"points_{stem}" if stem.lower().startswith(("gpkg", "sqlite_", "rtree_")) or not stem[0].isalnum() else stem


def _folded_names(names: list[str]) -> list[str]:
    """Return the names as SQLite compares them, having checked that it can hold them all."""
    folded = [name.encode().lower().decode() for name in names]
    if len(names) > _MAX_COLUMNS:
        raise InputError(f"a GeoPackage holds {_MAX_COLUMNS:,} columns, not {len(names):,}; choose some with columns")
    if twins := [name for name, key in zip(names, folded, strict=True) if folded.count(key) > 1]:
        raise InputError(f"a GeoPackage can't tell the columns {listing(twins)} apart; choose one with columns")
    return folded


def _held_as(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_timestamp(kind):
        return pa.timestamp("ms", kind.tz and "UTC")
    return pa.int64() if kind == pa.uint64() else kind


def _converted(array: pa.Array, field: pa.Field) -> pa.Array:
    """Return a column in the type of `field`, or refuse what GDAL would change."""
    problem = None
    try:
        array = array if array.type == field.type else array.cast(field.type)
    except pa.ArrowInvalid:
        problem = "integers of 2^63 or more" if field.type == pa.int64() else "times finer than a millisecond"
    if is_text(array.type):
        offsets, data = raw_bytes(array)
        problem = None if data[offsets[0] : offsets[-1]].all() else "text with a zero byte"
    elif pa.types.is_timestamp(array.type) and not problem:
        times = raw_values(array.drop_null())
        problem = "times outside the years 1 to 9999" if ((times < _FIRST_TIME) | (times > _LAST_TIME)).any() else None
    if problem:
        raise InputError(
            f"column {show(field.name)} has {problem}, which a GeoPackage can't hold; "
            "leave it out with columns, or write .parquet"
        )
    return array
