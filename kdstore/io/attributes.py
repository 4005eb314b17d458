"""What the attributes of an HDF5 dataset say of its numbers, by the conventions of NetCDF."""

from typing import Any

import numpy as np

from kdstore.common.messages import listing, show
from kdstore.errors import InputError

_NUMERIC = ("scale_factor", "add_offset", "_FillValue", "missing_value", "valid_min", "valid_max", "valid_range")


class _Decoded:
    """A dataset whose slices are masked, and then scaled."""

    def __init__(self, dataset: Any, facts: dict[str, np.ndarray], is_unsigned: bool) -> None:
        self._dataset, self.shape, self.ndim = dataset, dataset.shape, dataset.ndim
        self._scale, self._offset = facts.pop("scale_factor", None), facts.pop("add_offset", None)
        self._stored = np.dtype(dataset.dtype.str.replace("i", "u")) if is_unsigned else dataset.dtype
        self.dtype = self._stored if self._scale is None and self._offset is None else np.dtype(np.float64)
        if is_unsigned or dataset.dtype.kind == "f":  # a fill value of float64 must match data of float32
            with np.errstate(over="ignore"):
                facts = {name: values.astype(self._stored) for name, values in facts.items()}
        self._fills = [fill for name in ("_FillValue", "missing_value") for fill in facts.get(name, ())]
        self._lows = [*facts.get("valid_min", ()), *facts.get("valid_range", ())[:1]]
        self._highs = [*facts.get("valid_max", ()), *facts.get("valid_range", ())[1:]]

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, rows: slice) -> np.ndarray:
        values = self._dataset[rows].view(self._stored)
        missing = np.zeros(values.shape, bool)
        for fill in self._fills:
            missing |= np.isnan(values) if np.isnan(fill) else values == fill
        for low in self._lows:
            missing |= values < low
        for high in self._highs:
            missing |= values > high
        values = values.astype(self.dtype, copy=False)
        if self._scale is not None:
            values *= self._scale
        if self._offset is not None:
            values += self._offset
        return np.ma.MaskedArray(values, missing) if missing.any() else values


def decoded(dataset: Any) -> tuple[Any, list[str]]:
    """Return a dataset as its attributes say to read it, and its units: none, one, or one for each column."""
    attributes, fields = dataset.attrs, dataset.dtype.names
    facts = {name: np.ravel(attributes[name]) for name in _NUMERIC if name in attributes}
    units = _texts(attributes.get("units", attributes.get("unit", [])))
    is_unsigned = dataset.dtype.kind == "i" and _texts(attributes.get("_Unsigned", [])) in (["true"], ["True"])
    width = len(fields) if fields else dataset.shape[1] if dataset.ndim == 2 else 1

    unclear = [
        name
        for name, values in facts.items()
        if not {values.dtype.kind, dataset.dtype.kind} <= set("iuf")
        or (name in ("scale_factor", "add_offset") and len(values) not in (1, width))
        or (name.startswith("valid") and len(values) != (2 if name == "valid_range" else 1))
    ]
    if any(units) and len(units) not in (width if fields else 1, width):
        unclear.append("units")
    if unclear:
        raise InputError(
            f"can't tell how the attributes {listing(unclear)} apply to the dataset {show(dataset.name)}; "
            "read it with h5py, apply them, and pass the array"
        )
    return _Decoded(dataset, facts, is_unsigned) if facts or is_unsigned else dataset, units if any(units) else []


def _texts(attribute: Any) -> list[str]:
    if type(attribute).__name__ == "Empty":  # how NetCDF writes ""
        return []
    items = np.ravel(attribute).tolist()
    return [(item.decode(errors="replace") if isinstance(item, bytes) else str(item)).strip() for item in items]
