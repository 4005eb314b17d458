"""The INDEX of a command that only reads: a path or a URL, and for a search also a file of points."""

import json
import os
from typing import Any

import click

import kdstore
from kdstore.cli.arguments import take_text_options
from kdstore.cli.console import progress_bars
from kdstore.common.urls import is_url
from kdstore.io import TextOptions
from kdstore.remote.address import CACHE_SIZE

_ABOUT_FILE = {"coords": None, "crs": None, "skip_invalid": False, "types": None} | dict.fromkeys(TextOptions._fields)


def url_options(program: Any) -> Any:
    """Add the options that come before any command, and say how to read a URL."""
    options = [
        click.option("--cache", metavar="FOLDER", envvar="KDSTORE_CACHE", help="Keep what is fetched from URLs here."),
        click.option(
            "--cache-size",
            metavar="SIZE",
            envvar="KDSTORE_CACHE_SIZE",
            default=CACHE_SIZE,
            help="The most to keep there.",
        ),
        click.option(
            "--storage-option",
            "storage_options",
            metavar="NAME=VALUE",
            multiple=True,
            callback=_storage_options,
            help="How to reach a URL, such as anon=true for a public bucket. May be repeated.",
        ),
    ]
    for option in reversed(options):
        program = option(program)
    return program


def _storage_options(context: click.Context, parameter: click.Parameter, items: tuple[str, ...]) -> dict[str, Any]:
    """A value is text, unless it is JSON's true, false, null or an object. A key that is all digits stays text."""
    found = {}
    for name, equals, value in (item.partition("=") for item in items):
        if not equals:
            raise click.BadParameter("it must be NAME=VALUE")
        try:
            is_word = value.lower() in ("true", "false", "null")
            found[name] = json.loads(value.lower()) if is_word else json.loads(value) if value[:1] == "{" else value
        except ValueError:
            raise click.BadParameter(f"the value of {name} starts with a brace, but isn't JSON") from None
    return found


def opened(path: str) -> kdstore.Index:
    """Open an index, for a command that takes no file of points in its place."""
    if (index := _as_index(path)) is None:
        raise kdstore.InputError(f"{path} is not a kdstore index; if it holds points, run kdstore build on it first")
    return index


def _open(path: str) -> kdstore.Index:
    return kdstore.open(path, **(click.get_current_context().find_root().params if is_url(path) else {}))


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
        return _open(path)
    except (kdstore.FormatError, OSError) as error:
        if isinstance(error, kdstore.CorruptIndexError) or is_url(path) or not _could_be_points(path):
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
