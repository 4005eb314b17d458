"""The commands that write an index."""

import os
from contextlib import suppress
from typing import Any

import click

import kdstore
from kdstore import io
from kdstore.cli import arguments
from kdstore.cli.console import progress_bars, report
from kdstore.common.messages import counted


def _holds_points(path: str, coords: str | None, text: io.TextOptions) -> bool:
    """Return whether a file is no index, not even a damaged one, and could be read as points."""
    try:
        kdstore.open(path).close()
    except (kdstore.CorruptIndexError, OSError):
        pass
    except kdstore.FormatError:
        with suppress(kdstore.KDStoreError):
            io.read(path, coords=coords, text=text, keep=())
            return True
    return False


@click.command()
@arguments.index
@arguments.files
@arguments.coords
@arguments.keep
@arguments.types
@arguments.text_options
@click.option("--space", type=click.Choice(["flat", "earth", "sky"]), help="By default, the coordinates' names decide.")
@click.option("--period", type=arguments.NUMBERS, help="Wrap flat space: one length, or one per axis (inf is open).")
@click.option("--dtype", type=click.Choice(["float64", "float32"]), default="float64", help="How to store coordinates.")
@click.option("--overwrite", is_flag=True, help="Replace INDEX if it exists.")
@arguments.memory
@arguments.workers
@arguments.quiet
def build(path: str, files: tuple[str, ...], period: list[float] | None, **options: Any) -> None:
    """Index the points in files. A FILE of - is standard input."""
    from kdstore.io.files import format_by_name

    # With INDEX left out, --overwrite would destroy the first FILE.
    if path == "-" or format_by_name(path) not in (None, "HDF5"):
        raise click.UsageError(f"{path} is named like a file of points; name the index first, as in index.h5")
    if os.path.isfile(path) and _holds_points(path, options["coords"], arguments.take_text_options(dict(options))):
        raise click.UsageError(f"{path} is a file of points, not an index; name the index first, as in index.h5")
    lengths = period[0] if period and len(period) == 1 else period
    with progress_bars() as draw:
        index = kdstore.build(path, list(files), period=lengths, progress=draw, **options)
    report(f"built {path}: {counted(len(index))}, {index.dim}-D {index.layout.space}")


@click.command()
@arguments.index
@arguments.files
@arguments.coords
@arguments.keep
@arguments.text_options
@arguments.no_rebalance
@arguments.timeout
@arguments.memory
@arguments.workers
@arguments.quiet
def append(path: str, files: tuple[str, ...], coords: str, keep: list[str], no_rebalance: bool, **options: Any) -> None:
    """Add the points in files, in one atomic commit."""
    text = arguments.take_text_options(options)
    index = kdstore.open(path, "r+", auto_rebalance=not no_rebalance, **options)
    with progress_bars() as draw:
        ids = index.append(list(files), coords=coords, keep=keep, progress=draw, **text._asdict())
    which = f" (ids {ids[0]} to {ids[-1]})" if len(ids) > 1 else f" (id {ids[0]})" if ids else ""
    report(f"appended {counted(len(ids))}{which}; {path} has {len(index):,}")


@click.command()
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


@click.command()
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
