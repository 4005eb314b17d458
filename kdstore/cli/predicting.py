"""The predict command."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click
import numpy as np

import kdstore
from kdstore import io
from kdstore.cli import arguments
from kdstore.cli.arguments import Point
from kdstore.cli.console import note, progress_bars, say
from kdstore.cli.output import extended, table_of
from kdstore.cli.queries import Queries, QueryFile, typed_points
from kdstore.common.messages import counted
from kdstore.common.names import unclashed
from kdstore.common.pieces import PIECE_BYTES
from kdstore.io.inputs import refuse_overwriting
from kdstore.io.model import spans
from kdstore.io.stream import shifted

if TYPE_CHECKING:
    import pyarrow as pa

FEWEST_ROWS = 256  # that are predicted at a time, or the calls would cost more than the searches


@click.command()
@arguments.index
@arguments.points
@arguments.query_file
@click.option("--column", required=True, metavar="NAME", help="The stored column to predict.")
@arguments.k(5)
@click.option("--weights", type=click.Choice(["uniform", "distance"]), default="uniform", help="Equal, or 1/distance.")
@click.option("--ties", type=click.Choice(["smallest", "nearest"]), default="smallest", help="Who wins a tied vote.")
@click.option("--regress", is_flag=True, help="Take the neighbours' mean instead of their vote.")
@click.option("--probabilities", is_flag=True, help="Add each class's share of the vote.")
@click.option("--score", is_flag=True, help="Print accuracy or R^2 against the file's own column, not the rows.")
@arguments.norm
@arguments.limits
@arguments.where
@arguments.output
@arguments.workers
@arguments.quiet
def predict(
    path: str, points: list[Point], column: str, regress: bool, score: bool, output: str | None, **options: Any
) -> None:
    """Predict a stored column from each query's neighbours."""
    from kdstore.cli.scores import Accuracy, RSquared

    origin = QueryFile.take(options)
    arguments.exactly_one({"--point": points, "--from": origin.file})
    arguments.only_with("--from", origin.file, {"--score": score})
    arguments.only_with("a vote, not with --regress", not regress, {"--probabilities": options["probabilities"]})
    refuse_overwriting(output, path, origin.file)
    options = {name: value for name, value in options.items() if value is not None}
    index = kdstore.open(path)
    stored = index.get([]).arrow_column(column).type
    queries = Queries(index, points, origin, extra=column if score else None)
    tally = RSquared() if regress else Accuracy(stored)

    label, classes = unclashed(column, ["query"]), 0
    if options["probabilities"]:
        classes = len(_votes(index, typed_points(index, []), column, stored, options)[1])
    row_bytes = 8 * classes + index._view.widest_row([index._view.resolve(column)])

    def answer(chunk: io.Chunk) -> Iterator[pa.Table]:
        truth = queries.own_columns(chunk, [column]) if score else None
        for start, stop in spans(len(chunk.points), min(row_bytes, PIECE_BYTES // FEWEST_ROWS), PIECE_BYTES):
            invalid = None if chunk.invalid is None else chunk.invalid[start:stop]
            piece = io.Chunk(chunk.points[start:stop], None, shifted(chunk.name_row, start), invalid=invalid)
            predicted, shares = (_means if regress else _votes)(index, queries.source(piece), column, stored, options)
            if truth is not None:
                tally.add(predicted, truth[start:stop], piece.name_row)
            table = table_of({"query": np.arange(start, stop), label: predicted})
            yield extended(table, table_of(shares), "probability_")

    if output is not None or not score:
        queries.write(answer, output)
    else:
        with progress_bars() as draw:
            for _ in queries.answered(answer):
                draw(queries.progress())
    if score:
        (note if output == "-" else say)(f"{tally.name} {tally.value():.6f}")
        note(f"scored {tally.rows:,} of {counted(queries.done, 'row')}")


def _means(
    index: kdstore.Index, points: io.Source, column: str, _: pa.DataType, options: dict[str, Any]
) -> tuple[pa.Array, dict[str, np.ndarray]]:
    from kdstore.common.arrow import from_numpy

    options = {name: value for name, value in options.items() if name not in ("ties", "probabilities")}
    return from_numpy(index.regress(points, column, **options)), {}


def _votes(
    index: kdstore.Index, points: io.Source, column: str, stored: pa.DataType, options: dict[str, Any]
) -> tuple[pa.Array, dict[str, np.ndarray]]:
    """Return the labels, and each class's probabilities if they are asked for."""
    from kdstore.common.arrow import from_numpy

    result: Any = index.classify(points, column, **options)
    if not options["probabilities"]:
        return from_numpy(result).cast(stored), {}
    shares = dict(zip(map(str, result.classes), result.probabilities.T, strict=True))
    return from_numpy(result.labels).cast(stored), shares
