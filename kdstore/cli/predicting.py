"""The predict command."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import click
import numpy as np

import kdstore
from kdstore import io
from kdstore.carry import extended
from kdstore.cli import arguments, guidance
from kdstore.cli.arguments import Point
from kdstore.cli.console import note, progress_bars, say
from kdstore.cli.opening import searched
from kdstore.cli.output import added_units, at_least_one, table_of, write
from kdstore.cli.queries import Queries, QueryFile, typed_points
from kdstore.common.messages import counted, show
from kdstore.common.names import unclashed
from kdstore.common.options import whole_number
from kdstore.common.pieces import PIECE_BYTES
from kdstore.filter.projection import along, measured_axes
from kdstore.io.inputs import refuse_overwriting
from kdstore.io.model import RowNamer, row_namer, spans
from kdstore.io.stream import shifted
from kdstore.space.spread import Spread

if TYPE_CHECKING:
    import pyarrow as pa

UNEVEN = 100  # the ratio of two axes' standard deviations that is worth a remark
SPREAD_SAMPLE = 2000
FEWEST_ROWS = 256  # that are predicted at a time, or the calls would cost more than the searches


@guidance.command("site.h5 --from tile4.laz --column classification --score", note=guidance.SEARCHED)
@arguments.index
@arguments.points
@arguments.query_file
@click.option("--self", "own", is_flag=True, help="Predict each stored point from the others: leave one out.")
@click.option("--column", required=True, metavar="NAME", help="The stored column to predict.")
@click.option("-k", type=arguments.COUNTS, default="5", metavar="K", help="How many neighbours; 1,5,9 tries each.")
@click.option("--weights", type=click.Choice(["uniform", "distance"]), default="uniform", help="Equal, or 1/distance.")
@click.option("--ties", type=click.Choice(["smallest", "nearest"]), default="smallest", help="Who wins a tied vote.")
@click.option("--regress", is_flag=True, help="Take the neighbours' mean instead of their vote.")
@click.option("--probabilities", is_flag=True, help="Add each class's share of the vote.")
@click.option("--score", is_flag=True, help="Print accuracy or R^2 against the queries' own column, not the rows.")
@arguments.norm
@arguments.limits
@arguments.where_for_each
@arguments.axes
@arguments.output
@arguments.workers
@arguments.quiet
def predict(
    path: str, points: list[Point], own: bool, column: str, score: bool, output: str | None, **options: Any
) -> None:
    """Predict a stored column from each query's neighbours."""
    arguments.exactly_one({"--point": points, "--from": options["file"], "--self": own})
    arguments.only_with("--from or --self", not points, {"--score": score})
    arguments.only_with(
        "a vote, not with --regress", not options["regress"], {"--probabilities": options["probabilities"]}
    )
    arguments.only_with("one value of -k", len(options["k"]) == 1, {"--probabilities": options["probabilities"]})
    refuse_overwriting(output, path, options["file"])
    index = searched(path, options)
    origin, method = QueryFile.take(options), _Method(*map(options.pop, _Method._fields))
    options = {name: value for name, value in options.items() if value is not None} | {"k": max(method.k)}
    forecast = _Forecast(index, column, method)
    _advise_scaling(index, options.get("axes"))

    if own:
        tables, progress = forecast.of_own(index.iter_self_nearest(**options), score), forecast.progress
        units = added_units(index)
    else:
        queries = Queries(index, points, origin, options, extra=column if score else None)

        def answer(chunk: io.Chunk) -> Iterator[pa.Table]:
            pieces = index.iter_nearest(queries.source(chunk), **options)
            return forecast.of_chunk(pieces, queries.own_columns(chunk, [column]) if score else None, chunk.name_row)

        tables, progress, units = queries.answered(answer), queries.progress, queries.units()
    if output is not None or not score:
        write(tables, output, [index], None if points else progress, units)
    else:
        with progress_bars() as draw:
            for _ in tables:
                draw(progress(0))
    if score:
        for k, tally in forecast.tallies.items():
            (note if output == "-" else say)(
                f"{f'k={k} ' * (len(forecast.tallies) > 1)}{tally.name} {tally.value():.6f}"
            )
        note(f"scored {forecast.tallies[max(method.k)].rows:,} of {counted(forecast.done, 'row')}")


class _Method(NamedTuple):
    k: list[int]
    regress: bool
    weights: str
    ties: str
    probabilities: bool


class _Forecast:
    """Predicts for each k from one search for the largest, and scores the predictions if it is told the truth."""

    def __init__(self, index: kdstore.Index, column: str, method: _Method) -> None:
        from kdstore.cli.scores import Accuracy, RSquared

        self._index, self._column, self._method, self.done = index, column, method, 0
        self._stored = index.get([]).arrow_column(column).type
        counts = [whole_number("k", k, 1) for k in method.k]
        self.tallies = {k: RSquared() if method.regress else Accuracy(self._stored) for k in counts}
        self._nothing = index.nearest(typed_points(index, []))
        classes = len(self._predicted(self._nothing)[1])
        self._row_bytes = 8 * classes + len(counts) * index._view.widest_row([index._view.resolve(column)])

    def progress(self, _: int) -> kdstore.Progress:
        return kdstore.Progress("searching", self.done, len(self._index))

    def of_chunk(
        self, pieces: Iterable[kdstore.Neighbors], truth: pa.Table | None, name_row: RowNamer
    ) -> Iterator[pa.Table]:
        for near in self._bounded(pieces):
            rows = slice(near._first, near._first + len(near))
            yield self._table(near, None if truth is None else truth[rows], shifted(name_row, rows.start))

    def of_own(self, pieces: Iterable[kdstore.Neighbors], scores: bool) -> Iterator[pa.Table]:
        for near in self._bounded(pieces):
            truth = (
                table_of({self._column: self._index.get(near.query_ids).arrow_column(self._column)}) if scores else None
            )
            yield self._table(near, truth, row_namer())

    def _bounded(self, pieces: Iterable[kdstore.Neighbors]) -> Iterator[kdstore.Neighbors]:
        for near in at_least_one(pieces, lambda: self._nothing):
            for start, stop in spans(len(near), min(self._row_bytes, PIECE_BYTES // FEWEST_ROWS), PIECE_BYTES):
                yield near._between(slice(start, stop))._read_with(near._workers)

    def _table(self, near: kdstore.Neighbors, truth: pa.Table | None, name_row: RowNamer) -> pa.Table:
        columns: dict[str, Any] = {"query": near.query_ids}
        for k, tally in self.tallies.items():
            distances, ids = (np.ascontiguousarray(own[:, :k]) for own in near)
            nearest = kdstore.Neighbors(self._index._view, distances, ids)
            predicted, shares = self._predicted(nearest._read_with(near._workers))
            columns[f"{self._column}_k{k}" if len(self.tallies) > 1 else unclashed(self._column, ["query"])] = predicted
            if truth is not None:
                tally.add(predicted, truth, name_row)
        self.done += len(near)
        return extended(table_of(columns), table_of(shares), "probability_")

    def _predicted(self, near: kdstore.Neighbors) -> tuple[pa.Array, dict[str, np.ndarray]]:
        """Return the labels or the means, and each class's probabilities if they are asked for."""
        from kdstore.common.arrow import from_numpy
        from kdstore.query.predictions import classify, regress

        view, method = self._index._view, self._method
        if method.regress:
            return from_numpy(regress(view, [near], False, self._column, method.weights)), {}
        result: Any = classify(view, [near], False, self._column, method.weights, method.ties, method.probabilities)
        if not method.probabilities:
            return from_numpy(result).cast(self._stored), {}
        shares = dict(zip(map(str, result.classes), result.probabilities.T, strict=True))
        return from_numpy(result.labels).cast(self._stored), shares


def _advise_scaling(index: kdstore.Index, axes: list[str] | None) -> None:
    """Say so if some axes are too narrow to count beside the others."""
    view = index._view
    if view.space.name != "flat" or view.schema.scale or not len(index):
        return
    chosen = measured_axes(along(view, axes))
    deviations = np.sqrt(Spread.of(index.sample(SPREAD_SAMPLE).points[:, chosen]).variance)
    widest, narrowest = deviations.argmax(), np.where(deviations > 0, deviations, np.inf).argmin()
    if deviations[widest] >= UNEVEN * deviations[narrowest] > 0:
        wide, narrow = (show(view.space.axes[chosen[axis]]) for axis in (widest, narrowest))
        note(
            f"{wide} spreads {deviations[widest] / deviations[narrowest]:,.0f} times as far as {narrow}, which hardly "
            'counts in distances; if they are features, build with --scale standard (scale="standard")'
        )
