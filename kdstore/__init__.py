"""A persistent, exact k-d tree: built in chunks, stored in one HDF5 file, queried from a memory map."""

import importlib
from typing import Any

from kdstore.answers.shapes import LocalShape
from kdstore.errors import (
    AccessError,
    CorruptIndexError,
    FormatError,
    IndexExistsError,
    IndexLockedError,
    IndexStateError,
    InputError,
    KDStoreError,
    MissingExtraError,
    MissingFileError,
    RebalanceWarning,
    ResultTooLargeError,
    SkippedRowsWarning,
    StaleIndexError,
    StorageError,
    UnknownKeyError,
)
from kdstore.index import Index, build, open
from kdstore.kernels.arguments import MISSING
from kdstore.precompile import compile
from kdstore.results import Matches, Neighbors, Pairs, Records
from kdstore.tree.build.budget import Progress
from kdstore.tree.outline import Node

__version__ = "0.2.0"

__all__ = [
    "MISSING",
    "AccessError",
    "CorruptIndexError",
    "FormatError",
    "Index",
    "IndexExistsError",
    "IndexLockedError",
    "IndexStateError",
    "InputError",
    "KDStoreError",
    "LocalShape",
    "Matches",
    "MissingExtraError",
    "MissingFileError",
    "Neighbors",
    "Node",
    "Pairs",
    "Progress",
    "RebalanceWarning",
    "Records",
    "ResultTooLargeError",
    "SkippedRowsWarning",
    "StaleIndexError",
    "StorageError",
    "UnknownKeyError",
    "build",
    "compile",
    "open",
]


def __getattr__(name: str) -> Any:
    """Import an extra when it is first used, so that `import kdstore` is enough."""
    if name not in ("dask", "plot", "scipy", "sklearn"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
