"""The INDEX of a search, which may also be a file of points."""

import os
from typing import Any

import click

import kdstore
from kdstore.cli.arguments import take_text_options
from kdstore.cli.console import progress_bars
from kdstore.io import TextOptions

_ABOUT_FILE = {"coords": None, "crs": None, "skip_invalid": False, "types": None} | dict.fromkeys(TextOptions._fields)


def searched(path: str, options: dict[str, Any] | None = None) -> kdstore.Index:
    """Open an index, or index a file of points in memory.

    `options` are those of a command that has --from. With no --from, those about a file are for this one, and are
    taken out. With it, the two files share --skip-invalid, and --coords if this one has those columns.
    """
    if (index := _as_index(path)) is not None:
        return index
    if options is None:
        return _built(path)
    if options["file"] is None:
        stated = {name: options[name] for name in _ABOUT_FILE}
        options.update(_ABOUT_FILE)
        return _built(path, workers=options["workers"], **take_text_options(stated)._asdict(), **stated)
    if path == "-" == options["file"]:
        raise click.UsageError("standard input can't be both INDEX and --from")
    shared = {"skip_invalid": options["skip_invalid"], "workers": options["workers"]}
    try:
        return _built(path, coords=options["coords"], **shared)
    except kdstore.UnknownKeyError:
        if options["coords"] is None or path == "-":
            raise
        return _built(path, **shared)


def _built(path: str, **options: Any) -> kdstore.Index:
    with progress_bars() as draw:
        return kdstore.build(None, path, progress=draw, **options)


def _as_index(path: str) -> kdstore.Index | None:
    """Return None for a file of points. What is neither that nor an index gets the error from `open`."""
    if path == "-":
        return None
    try:
        return kdstore.open(path)
    except (kdstore.FormatError, OSError) as error:
        if isinstance(error, kdstore.CorruptIndexError) or not _could_be_points(path):
            raise
    return None


def _could_be_points(path: str) -> bool:
    from kdstore import io
    from kdstore.io.files import format_by_name, split_dataset

    file, part = split_dataset(path)
    if not os.path.exists(file):
        return False
    if part or format_by_name(file) not in (None, "HDF5"):
        return True
    if not (os.path.isfile(file) or os.path.isdir(file)):  # a look at a pipe would use it up
        return False
    try:
        io.read(path, keep=())
    except kdstore.KDStoreError:
        return False
    return True
