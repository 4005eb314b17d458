"""The commands that write an index."""

import os
from contextlib import suppress
from typing import Any

import click

import kdstore
from kdstore import io
from kdstore.changes.new_values import read_file
from kdstore.cli import arguments, guidance
from kdstore.cli.arguments import stated_options
from kdstore.cli.console import progress_bars, report
from kdstore.common.messages import counted, show
from kdstore.common.names import find
from kdstore.io.model import Cells
from kdstore.remote.address import refuse_url


def _holds_points(path: str, coords: str | None, text: io.TextOptions) -> bool:
    """Return whether a file is no index, not even a damaged one, and could be read as points."""
    try:
        kdstore.open(path).close()
    except kdstore.CorruptIndexError, OSError:
        pass
    except kdstore.FormatError:
        with suppress(kdstore.KDStoreError):
            io.read(path, coords=coords, text=text, keep=())
            return True
    return False


@guidance.command("site.h5 tile1.laz tile2.laz --source-column source", "places.h5 towns.csv --keep name,population")
@arguments.index
@arguments.files
@arguments.coords
@arguments.keep
@arguments.types
@arguments.text_options
@click.option("--space", type=click.Choice(["flat", "earth", "sky"]), help="By default, the coordinates' names decide.")
@click.option("--period", type=arguments.NUMBERS, help="Wrap flat space: one length, or one per axis (inf is open).")
@click.option("--scale", type=arguments.SCALE, help="Stretch flat space: a factor for each axis, or standard.")
@arguments.crs
@arguments.skip_invalid
@click.option("--dtype", type=click.Choice(["float64", "float32"]), default="float64", help="How to store coordinates.")
@click.option("--source-column", metavar="NAME", help="Store each row's file name in this column.")
@click.option("--overwrite", is_flag=True, help="Replace INDEX if it exists.")
@arguments.memory
@arguments.workers
@arguments.quiet
def build(path: str, files: tuple[str, ...], period: list[float] | None, scale: Any, **options: Any) -> None:
    """Index the points in files.

    INDEX is the file to write. A FILE is CSV or other text, LAS, LAZ, PLY, Parquet, a GIS file, FITS, a spreadsheet and
    more, or - for standard input. Its other columns are stored with the points.
    """
    from kdstore.io.files import format_by_name

    refuse_url(path)
    # With INDEX left out, --overwrite would destroy the first FILE.
    if path == "-" or format_by_name(path) not in (None, "HDF5"):
        raise click.UsageError(f"{path} is named like a file of points; name the index first, as in index.h5")
    if os.path.isfile(path) and _holds_points(path, options["coords"], arguments.take_text_options(dict(options))):
        raise click.UsageError(f"{path} is a file of points, not an index; name the index first, as in index.h5")
    lengths, factors = (numbers[0] if numbers and len(numbers) == 1 else numbers for numbers in (period, scale))
    with progress_bars() as draw:
        index = kdstore.build(path, list(files), period=lengths, scale=factors, progress=draw, **options)
    report(f"built {path}: {counted(len(index))}, {index.dim}-D {index.layout.space}")


@guidance.command("site.h5 tile3.laz", "site.h5 tile3.laz --replace \"source == 'tile3.laz'\"")
@arguments.index
@arguments.files
@arguments.coords
@arguments.keep
@click.option("--replace", metavar="EXPR", help="Delete the points that pass this filter, in the same commit.")
@arguments.crs
@arguments.skip_invalid
@arguments.text_options
@arguments.no_rebalance
@arguments.timeout
@arguments.memory
@arguments.workers
@arguments.quiet
def append(
    path: str,
    files: tuple[str, ...],
    coords: str,
    keep: list[str],
    replace: str | None,
    crs: str | None,
    skip_invalid: bool,
    no_rebalance: bool,
    **options: Any,
) -> None:
    """Add the points in files, in one atomic commit."""
    text = arguments.take_text_options(options)
    index = kdstore.open(path, "r+", auto_rebalance=not no_rebalance, **options)
    with progress_bars() as draw:
        ids = index.append(
            list(files),
            coords=coords,
            keep=keep,
            replace=replace,
            crs=crs,
            skip_invalid=skip_invalid,
            progress=draw,
            **text._asdict(),
        )
    which = f" (ids {ids[0]} to {ids[-1]})" if len(ids) > 1 else f" (id {ids[0]})" if ids else ""
    report(f"appended {counted(len(ids))}{which}; {path} has {len(index):,}")


@guidance.command('site.h5 --where "classification == 7"')
@arguments.index
@click.option("--ids", type=arguments.IDS, help="The ids to delete: 3,7.")
@arguments.where
@arguments.no_rebalance
@arguments.timeout
@arguments.memory
@arguments.workers
@arguments.quiet
def delete(path: str, ids: list[int] | None, where: str | None, no_rebalance: bool, **options: Any) -> None:
    """Delete points by id or by a filter, in one atomic commit."""
    arguments.exactly_one({"--ids": ids, "--where": where})
    index = kdstore.open(path, "r+", auto_rebalance=not no_rebalance, **options)
    deleted = index.delete(ids, where=where)
    report(f"deleted {counted(deleted)}; {path} has {len(index):,}")


@guidance.command('site.h5 --set classification=7 --where "z > 50"', "site.h5 --drop user_data")
@arguments.index
@click.option("--set", "settings", metavar="NAME=VALUE", multiple=True, help="A column's new value. May be repeated.")
@click.option("--ids", type=arguments.IDS, help="The ids to update: 3,7.")
@arguments.where
@click.option("--from", "file", metavar="FILE", help="A table of new values, with a column id; - is standard input.")
@click.option("--drop", type=arguments.NAMES, help="Remove these columns.")
@click.option("--keep", type=arguments.NAMES, help="Set only these columns of --from.")
@arguments.types
@arguments.text_options
@arguments.no_rebalance
@arguments.timeout
@arguments.memory
@arguments.workers
@arguments.quiet
def update(
    path: str,
    settings: tuple[str, ...],
    ids: list[int] | None,
    where: str | None,
    file: str | None,
    drop: list[str] | None,
    keep: list[str] | None,
    types: dict[str, str] | None,
    no_rebalance: bool,
    **options: Any,
) -> None:
    """Set, add or drop columns, in one atomic commit."""
    text = arguments.take_text_options(options)
    arguments.exactly_one({"--set": settings, "--from": file, "--drop": drop})
    arguments.only_with("--set", settings, {"--ids": ids, "--where": where})
    arguments.only_with("--set or --from", not drop, {"--types": types})
    arguments.only_with("--from", file, {"--keep": keep, **stated_options(text)})
    if settings:
        arguments.exactly_one({"--ids": ids, "--where": where})
    index = kdstore.open(path, "r+", auto_rebalance=not no_rebalance, **options)
    if drop:
        index.drop_columns(drop)
        report(f"dropped {counted(len(drop), 'column')}; {path} has {len(index.columns):,}")
        return
    values = (
        read_file(file, index._budget.chunk_bytes, keep=keep, text=text) if file else _typed(settings, index, types)
    )
    with progress_bars() as draw:
        count = index.update(values, ids, where=where, types=types, progress=draw)
    report(f"updated {counted(count)} of {path}")


def _typed(settings: tuple[str, ...], index: kdstore.Index, types: dict[str, str] | None) -> dict[str, Any]:
    """Return the value of each NAME=VALUE, read as a cell of a text file would be. An empty one is missing."""
    import pyarrow as pa

    from kdstore.common.arrow import from_strings
    from kdstore.io.columns.types import pack

    values = {}
    for setting in settings:
        name, equals, text = setting.partition("=")
        if not equals or not (name := name.strip()) or name in values:
            raise click.UsageError(f"--set takes NAME=VALUE, once for each name, not {show(setting)}")
        cell = pack({name: Cells(from_strings([text]) if text else pa.nulls(1, pa.large_string()), ".")})
        if (stored := find(name, index.columns)) is not None:
            schema = pa.schema([(name, index._view.type_of(stored))])
        else:
            survey = io.Survey({key: kind for key, kind in (types or {}).items() if find(key, [name])})
            survey.see(cell)
            schema = survey.schema()
        values[name] = io.conform(cell, schema, lambda _: "--set")[name][0]
    return values


@guidance.command("site.h5")
@arguments.index
@arguments.timeout
@arguments.memory
@arguments.workers
@arguments.quiet
def rebalance(path: str, **options: Any) -> None:
    """Rewrite the index as one tree, with no dead space."""
    index = kdstore.open(path, "r+", **options)
    before = index.info()["file_bytes"]
    with progress_bars() as draw:
        index.rebalance(progress=draw)
    report(f"rebalanced {path}: {counted(len(index))}, from {before:,} to {index.info()['file_bytes']:,} bytes")
