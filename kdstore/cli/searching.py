"""The commands that search: nearest, within, box and pairs."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import click
import numpy as np

import kdstore
from kdstore.carry import extended
from kdstore.cli import arguments, guidance
from kdstore.cli.arguments import EVERY, Point
from kdstore.cli.console import note
from kdstore.cli.opening import searched
from kdstore.cli.output import (
    added_units,
    at_least_one,
    chosen_columns,
    numbers_in,
    sorted_across,
    stored_table,
    table_of,
    write,
)
from kdstore.cli.queries import Queries, QueryFile, typed_points
from kdstore.common.messages import counted
from kdstore.io import Chunk
from kdstore.io.inputs import refuse_overwriting

if TYPE_CHECKING:
    import pyarrow as pa

Columns = list[str] | None
_common = arguments.together(arguments.output, arguments.workers, arguments.quiet)


def _tables(pieces: Iterable[kdstore.Records], columns: Columns) -> Iterator[pa.Table]:
    return (piece.to_arrow(columns) for result in pieces for piece in result.pieces(columns))


def _counts(counts: np.ndarray) -> list[pa.Table]:
    return [table_of({"query": np.arange(len(counts)), "count": counts})]


@guidance.command(
    "towns.h5 --point lat=48.85,lon=2.35 -k 3",
    "towns.csv --from airports.csv --carry code -o nearest.gpkg",
    note=guidance.SEARCHED,
)
@arguments.index
@arguments.points
@arguments.query_file
@click.option("--self", "own", is_flag=True, help="Query with every stored point, itself excluded.")
@click.option("--sort", is_flag=True, help="Put the answers of --self in id order, which holds them in memory.")
@arguments.k(1)
@click.option("--unique", is_flag=True, help="Give no point to two queries; needs --max-distance.")
@arguments.norm
@arguments.limits
@arguments.where_for_each
@arguments.axes
@arguments.columns
@_common
def nearest(
    path: str, points: list[Point], own: bool, sort: bool, columns: Columns, output: str | None, **options: Any
) -> None:
    """Find the k nearest points to each query."""
    arguments.exactly_one({"--point": points, "--from": options["file"], "--self": own})
    arguments.only_with("--point or --from", not own, {"--unique": (unique := options.pop("unique"))})
    refuse_overwriting(output, path, options["file"])
    index, asked, matched = searched(path, options), 0, 0
    origin = QueryFile.take(options)
    can_miss = options["max_distance"] is not None or options["where"] is not None
    options = {name: value for name, value in options.items() if value is not None}
    columns = chosen_columns(index, columns, output)

    def tables(pieces: Iterable[kdstore.Neighbors]) -> Iterator[pa.Table]:
        nonlocal asked, matched
        for piece in at_least_one(pieces, lambda: index.nearest(typed_points(index, []))):
            asked += len(piece)
            matched += int(np.count_nonzero(piece.ids[:, 0] != kdstore.MISSING))
            parts = piece.pieces(None if columns == EVERY else columns)
            yield from _tables((part._divisible() for part in parts), columns)

    if own:
        pieces = [index.self_nearest(**options)] if sort else index.iter_self_nearest(**options)
        write(
            tables(pieces),
            output,
            [index],
            lambda _: kdstore.Progress("searching", asked, len(index)),
            added_units(index),
        )
    elif unique:
        queries = Queries(index, points, origin, options)
        distances, ids = index.nearest(queries.all_at_once(), unique=True, **options)

        def answer(chunk: Chunk) -> Iterator[pa.Table]:
            rows = slice(queries.done, queries.done + len(chunk.points))
            return tables(
                [kdstore.Neighbors(index._view, distances[rows], ids[rows])._read_with(options.get("workers"))]
            )

        queries.write(answer, output)
    else:
        queries = Queries(index, points, origin, options)
        queries.write(lambda chunk: tables(index.iter_nearest(queries.source(chunk), **options)), output)
    if can_miss:
        note(f"{matched:,} of {counted(asked, 'query', 'queries')} matched")


@guidance.command("towns.h5 --from airports.csv --radius 25km --count", note=guidance.SEARCHED)
@arguments.index
@arguments.points
@arguments.query_file
@arguments.radius("How far to look, or a column of the queries (@reach)")
@arguments.count
@click.option("--sort", is_flag=True, help="Order each query's points by distance, then id.")
@arguments.norm
@arguments.where_for_each
@arguments.axes
@arguments.columns
@_common
def within(
    path: str, points: list[Point], count: bool, sort: bool, columns: Columns, output: str | None, **options: Any
) -> None:
    """Find the points within a radius of each query."""
    arguments.exactly_one({"--point": points, "--from": options["file"]})
    refuse_overwriting(output, path, options["file"])
    index = searched(path, options)
    origin = QueryFile.take(options)
    columns = chosen_columns(index, columns, output)
    queries = Queries(index, points, origin, options)

    def answer(chunk: Chunk) -> Iterable[pa.Table]:
        if count:
            return _counts(index.count_within(queries.source(chunk), **options))
        pieces = index.iter_within(queries.source(chunk), sort=sort, **options)
        pieces = sorted_across(pieces) if sort else pieces
        return _tables(at_least_one(pieces, lambda: index.within(typed_points(index, []), 0)), columns)

    queries.write(answer, output)


@guidance.command("towns.h5 --low lat=48,lon=2 --high lat=49,lon=3", note=guidance.SEARCHED)
@arguments.index
@click.option("--low", type=arguments.POINT, required=True, help="The low corner; -inf leaves a side open.")
@click.option("--high", type=arguments.POINT, required=True, help="The high corner; inf leaves a side open.")
@arguments.count
@click.option("--sort", is_flag=True, help="Order the points by id, which holds them in memory.")
@arguments.where
@arguments.axes
@arguments.columns
@_common
def box(
    path: str, low: Point, high: Point, count: bool, sort: bool, columns: Columns, output: str | None, **options: Any
) -> None:
    """Find the points in a box, its faces included."""
    refuse_overwriting(output, path)
    index, axes = searched(path), options["axes"]
    columns = chosen_columns(index, columns, output)
    corners = typed_points(index, [low], "--low", axes), typed_points(index, [high], "--high", axes)
    if count:
        write(_counts(index.count_in_box(*corners, **options)), output, [index])
        return
    pieces = index.iter_in_box(*corners, sort=sort, **options)
    nowhere = typed_points(index, []), typed_points(index, [])
    pieces = sorted_across(pieces) if sort else pieces
    write(_tables(at_least_one(pieces, lambda: index.in_box(*nowhere)), columns), output, [index], _found)


def _found(rows: int) -> kdstore.Progress:
    return kdstore.Progress("searching", rows, None)


@guidance.command("towns.h5 --radius 2km --columns name", note=guidance.SEARCHED)
@arguments.index
@click.argument("other_path", metavar="[OTHER]", required=False, type=click.Path(readable=False))
@arguments.radius("The farthest apart that a pair may be")
@click.option("--sort", is_flag=True, help="Order by left, then right, which holds the pairs in memory.")
@arguments.norm
@arguments.where
@arguments.axes
@click.option("--other-where", metavar="EXPR", help="Like --where, for the points of OTHER.")
@click.option("--columns", type=arguments.NAMES, help="Add these coordinates and columns of both points; '*' for all.")
@click.option("--other-columns", type=arguments.NAMES, help="Add these of the right point instead.")
@_common
def pairs(
    path: str,
    other_path: str | None,
    sort: bool,
    columns: Columns,
    other_columns: Columns,
    output: str | None,
    **options: Any,
) -> None:
    """Find close pairs, in one index or between two."""
    arguments.only_with("OTHER", other_path, {"--other-where": options["other_where"]})
    refuse_overwriting(output, path, other_path)
    index, other = searched(path), None if other_path is None else searched(other_path)

    right = index if other is None else other
    pieces = [index.pairs(other=other, sort=True, **options)] if sort else index.iter_pairs(other=other, **options)
    none = kdstore.Pairs(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0), (0, 0))
    tables = (piece.to_arrow() for piece in at_least_one(pieces, lambda: none))
    described = _described(
        _described(tables, "left", index, columns), "right", right, columns if other_columns is None else other_columns
    )
    write(
        described,
        output,
        [index, right],
        _found,
        added_units(index, left=index._view.about[:2], right=right._view.about[:2]),
    )


def _described(tables: Iterable[pa.Table], side: str, index: kdstore.Index, names: Columns) -> Iterator[pa.Table]:
    """Add the columns of the points on one side of some pairs."""
    if not names:
        yield from tables
        return
    for table in tables:
        done = 0
        for rows in index.get(numbers_in(table, side)).pieces(None if names == EVERY else names):
            yield extended(table[done : done + len(rows)], stored_table(index, rows, names), f"{side}_")
            done += len(rows)
