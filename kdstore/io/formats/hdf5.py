"""One dataset of an HDF5 file: a 2-D array of numbers, or records."""

import h5py

from kdstore.common.messages import listing, show
from kdstore.errors import InputError
from kdstore.io.formats.damage import damage_reported
from kdstore.io.formats.ndarray import array_part
from kdstore.io.model import OpenFile, Part
from kdstore.store.manifest import MANIFEST


def read(opened: OpenFile) -> Part:
    name = opened.dataset
    with damage_reported("valid HDF5"):
        file = opened.stack.enter_context(h5py.File(opened.path, "r"))
        if not name and _is_index(file) and opened.request.open_index:
            return opened.request.open_index(opened.path, opened.request)
        dataset = file.get(name) if name else None
        if not isinstance(dataset, h5py.Dataset):
            suitable = _suitable(file)
            if name or len(suitable) != 1:
                problem = f"there is no dataset {show(name)}" if name else "can't tell which dataset has the points"
                raise InputError(
                    f"{problem}; the 2-D and compound datasets are {listing(suitable)}; name one as FILE:/dataset"
                )
            dataset = file[suitable[0]]
        if dataset.shape is None:
            raise InputError(f"the dataset {show(dataset.name)} is empty and has no shape")
    return array_part(dataset, f"HDF5 dataset {show(dataset.name)}", opened.request)


def _is_index(file: h5py.File) -> bool:
    manifest = file.get(MANIFEST)
    is_bytes = isinstance(manifest, h5py.Dataset) and manifest.ndim == 1 and manifest.dtype == "u1"
    return is_bytes and b'"kdstore"' in manifest[:64].tobytes()


def _suitable(file: h5py.File) -> list[str]:
    """Return the names of the datasets that could be points."""
    names: list[str] = []

    def visit(name: str, item: object) -> None:
        if isinstance(item, h5py.Dataset):
            is_matrix = item.ndim == 2 and item.dtype.kind in "biuf"
            if is_matrix or (item.ndim == 1 and item.dtype.names):
                names.append(f"/{name}")

    file.visititems(visit)
    return names
