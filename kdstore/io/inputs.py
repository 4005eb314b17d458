"""Telling what the caller passed, and opening each array, table or file in it."""

import importlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np

from kdstore.common.labels import are_positions, is_pandas
from kdstore.common.messages import show
from kdstore.common.units import split_unit
from kdstore.errors import InputError
from kdstore.io.arrays import as_array
from kdstore.io.model import ArrayPart, Part, ReadRequest
from kdstore.io.tables import is_arrow, is_table, table_part

# The objects of other libraries that say more than a table or an array does: by package, the classes (subclasses
# included) and the module of `formats/` whose `part_of(item, request)` reads them. It is imported only then.
_ADAPTERS: dict[str, tuple[tuple[str, ...], str]] = {
    "laspy": (("LasData", "LasReader", "PackedPointRecord"), "las"),
    "geopandas": (("GeoDataFrame", "GeoSeries"), "geoframe"),
    "astropy": (
        ("Table", "Row", "SkyCoord", "BaseCoordinateFrame", "EarthLocation", "FITS_rec", "BinTableHDU", "TableHDU"),
        "astropy_objects",
    ),
    "h5py": (("Dataset",), "hdf5"),
}


def _adapter_for(item: Any) -> Callable[[Any, ReadRequest], Part] | None:
    for kind in type(item).__mro__:
        if "_as_part" in vars(kind):  # an index, or its records
            return vars(kind)["_as_part"]
        classes, module = _ADAPTERS.get(kind.__module__.partition(".")[0], ((), ""))
        if kind.__name__ in classes:
            return importlib.import_module(f"kdstore.io.formats.{module}").part_of
    return None


def is_path(item: object) -> bool:
    return isinstance(item, str | os.PathLike)


def _is_part(item: Any) -> bool:
    """Tell a chunk in a list from a row in a list."""
    if isinstance(item, float | int):
        return False
    if isinstance(item, list | tuple):
        return len(item) > 0 and isinstance(item[0], list | tuple | np.ndarray) and np.ndim(item[0]) == 1
    return is_path(item) or getattr(item, "ndim", 0) == 2 or is_table(item) or bool(_adapter_for(item))


def is_many(points: Any) -> bool:
    """Tell whether `points` is a list or an iterator of parts, and not one part."""
    if isinstance(points, list | tuple):
        return not points or _is_part(points[0])
    if is_path(points) or is_table(points) or isinstance(points, Sequence) or _adapter_for(points):
        return False
    if hasattr(points, "read") and hasattr(points, "seek"):
        raise InputError("points can't be an open file; pass its path instead")
    return isinstance(points, Iterable) and not hasattr(points, "shape") and not hasattr(points, "__array__")


def refuse_overwriting(target: str | None, *inputs: Any) -> None:
    """Refuse a target that is, under any name, a file behind one of the inputs."""
    if target is None or target == "-":
        return
    for path in {path for item in inputs for path in _files_behind(item)}:
        from kdstore.io.files import split_dataset

        is_same = False
        with suppress(OSError):
            read = os.fstat(0) if path == "-" else os.stat(split_dataset(path)[0])
            is_same = os.path.samestat(read, os.stat(target))
        if is_same:
            raise InputError(f"{target} is also read as input; write to another file")


def _files_behind(item: Any) -> Iterator[str]:
    """Yield the files of a path, or those that an array or the columns of a table are read from."""
    if is_path(item) and item != "-" and os.path.isdir(folder := os.path.expanduser(item)):
        from kdstore.io.formats.parquet_folder import files_in

        with suppress(InputError, OSError):  # reading the folder will report it
            yield from (os.path.join(folder, name) for name in files_in(folder))
        return
    if is_path(item):
        yield os.fspath(item)
        return
    has_columns = isinstance(item, Mapping) and not _is_h5py(item)
    for array in item.values() if has_columns else [item]:
        while isinstance(array, np.ndarray) and not getattr(array, "filename", None):
            array = array.base  # a view of a memory map needn't be a memmap itself
        if isinstance(array, np.memmap):
            yield os.fspath(array.filename or "")
        elif _is_h5py(array):
            dataset = getattr(array, "_dset", array)  # what `astype` and `fields` return wraps one
            if dataset:  # a closed one is false
                yield dataset.file.filename


def _is_h5py(item: object) -> bool:
    return type(item).__module__.startswith("h5py.")


def open_part(item: Any, request: ReadRequest, is_chunk: bool) -> AbstractContextManager[Part]:
    if is_path(item):
        from kdstore.io.files import local_path, open_file

        return open_file(local_path(item), request)
    if adapter := _adapter_for(item):
        return nullcontext(adapter(item, request))
    if is_table(item) and is_arrow(item):
        from kdstore.io.formats.arrow import part_of

        return nullcontext(part_of(item, request))
    if is_table(item):
        return nullcontext(table_part(item, request.chunk_bytes))
    if is_pandas(item, "Series") and not are_positions(item.index) and are_positions(item.index.sort_values()):
        raise InputError("the point's pandas labels are out of order; pass its .sort_index() or its .to_numpy()")
    numbers, unit = split_unit(item)
    array = as_array(numbers)
    if array.shape == ():
        raise InputError(f"points must be an array, a table, a path or chunks of those, not {show(item)}")
    if is_chunk and len(array.shape) != 2:
        raise InputError(f"a chunk has the shape {array.shape}, but each must be a 2-D array or a table")
    return nullcontext(ArrayPart(array, unit=unit))
