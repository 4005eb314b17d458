"""One dataset of an HDF5 file: a 2-D array of numbers, or records."""

import h5py

from kdstore.common.messages import listing, show
from kdstore.errors import InputError, import_extra
from kdstore.io.attributes import decoded
from kdstore.io.formats.damage import damage_reported
from kdstore.io.formats.ndarray import array_part
from kdstore.io.model import OpenFile, Part, ReadRequest, TablePart
from kdstore.store.manifest import MANIFEST


def read(opened: OpenFile) -> Part:
    name = opened.dataset
    with damage_reported("valid HDF5"):
        file = opened.stack.enter_context(h5py.File(opened.path, "r"))
        if not name and _is_index(file) and opened.request.open_index:
            return opened.request.open_index(opened.path, opened.request)
        dataset = file.get(name) if name else None
        _refuse_pandas(dataset)
        if not isinstance(dataset, h5py.Dataset):
            suitable = _suitable(file)
            if not suitable:
                file.visititems(lambda _, item: _refuse_pandas(item))
            if name or len(suitable) != 1:
                problem = f"there is no dataset {show(name)}" if name else "can't tell which dataset has the points"
                raise InputError(
                    f"{problem}; the 2-D and compound datasets are {listing(suitable)}; name one as FILE:/dataset"
                )
            dataset = file[suitable[0]]
        return part_of(dataset, opened.request)


def part_of(dataset: h5py.Dataset, request: ReadRequest) -> Part:
    kind = f"HDF5 dataset {show(dataset.name)}"
    if dataset.shape is None:
        raise InputError(f"the dataset {show(dataset.name)} is empty and has no shape")
    if f"{dataset.name}.__table_column_meta__" in dataset.file:  # where astropy keeps a table's units and masks
        from kdstore.io.formats import catalogue

        table_class = import_extra("astropy.table", "astro").Table
        with catalogue.parsing("valid HDF5"):
            table = table_class.read(dataset.file, path=dataset.name, format="hdf5")
        return catalogue.table_part(table, request, f"{kind}, from astropy")
    array, units = decoded(dataset)
    part = array_part(array[:] if dataset.ndim == 1 and not dataset.dtype.names else array, kind, request)
    if isinstance(part, TablePart):
        return part._replace(units={name: unit for name, unit in zip(part.names, units, strict=False) if unit})
    if len(set(units)) > 1:
        raise InputError(f"the columns of {show(dataset.name)} are in {listing(units)}; pass a dict of quantities")
    return part._replace(unit=units[0] if units else None)


def _is_pandas(item: h5py.HLObject) -> bool:
    return "pandas_type" in item.attrs or (item.name != "/" and _is_pandas(item.parent))


def _refuse_pandas(item: h5py.HLObject | None) -> None:
    if item is not None and _is_pandas(item):
        raise InputError(
            "pandas wrote it, in a layout of its own that has pickles in it; "
            "if you trust the file, pass pandas.read_hdf(path), or save that as Parquet"
        )


def _is_index(file: h5py.File) -> bool:
    manifest = file.get(MANIFEST)
    is_bytes = isinstance(manifest, h5py.Dataset) and manifest.ndim == 1 and manifest.dtype == "u1"
    return is_bytes and b'"kdstore"' in manifest[:64].tobytes()


def _suitable(file: h5py.File) -> list[str]:
    """Return the names of the datasets that could be points."""
    names: list[str] = []

    def visit(name: str, item: object) -> None:
        if isinstance(item, h5py.Dataset) and not _is_pandas(item):
            is_matrix = item.ndim == 2 and item.dtype.kind in "biuf"
            if is_matrix or (item.ndim == 1 and item.dtype.names):
                names.append(f"/{name}")

    file.visititems(visit)
    return names
