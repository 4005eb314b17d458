"""The commands that answer about neighbourhoods: aggregate, density, shape, count-pairs, cluster and thin."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from kdstore.answers.aggregates import FOLDS, unit_of
from kdstore.answers.density import KERNELS
from kdstore.answers.pair_counts import MAX_BINS, edges_of
from kdstore.answers.shapes import FEATURES, feature_names
from kdstore.cli import arguments, guidance
from kdstore.cli.arguments import EVERY
from kdstore.cli.console import note, progress_bars
from kdstore.cli.delivering import Asking, advising, searched_alone
from kdstore.cli.opening import searched
from kdstore.cli.output import fills_terminal, table_of, write
from kdstore.common.messages import counted
from kdstore.errors import ArgumentError
from kdstore.io.inputs import refuse_overwriting

if TYPE_CHECKING:
    import pyarrow as pa


def _distance(text: str) -> float | str:
    """Return a number, or else the text, which may have a unit."""
    try:
        return float(text)
    except ValueError:
        return text


_DISTANCES = arguments.Parsed("distances", lambda text: list(map(_distance, text.split(","))), "distances")

_queries = arguments.together(
    arguments.points,
    arguments.query_file,
    click.option("--self", "own", is_flag=True, help="Answer for every stored point, in id order."),
)
_stored_points = arguments.together(
    click.option("--self", "own", is_flag=True, help="Changes nothing: this command is about the stored points."),
    arguments.coords,
    arguments.crs,
    arguments.skip_invalid,
    arguments.text_options,
    arguments.types,
)
_neighbourhood = arguments.together(
    click.option("-k", type=int, metavar="K", help="Take the K nearest points."),
    click.option("--radius", metavar="R", help="Take the points within R. It may have a unit: 25km."),
    click.option("--exclude-self", "--no-include-self", is_flag=True, help="Leave a point out of its neighbourhood."),
)
_store = click.option("--store", metavar="NAME", help="Write each stored point's answer to this column of INDEX.")
_delivery = arguments.together(
    click.option("--columns", type=arguments.NAMES, help="Also output these coordinates and columns; '*' for all."),
    arguments.no_rebalance,
    arguments.timeout,
    arguments.memory,
)
_common = arguments.together(
    arguments.norm,
    arguments.where,
    arguments.output,
    arguments.workers,
    arguments.quiet,
)


def _require_neighbourhood(options: dict[str, Any]) -> None:
    if options["k"] is None and options["radius"] is None:
        raise click.UsageError("give -k, --radius or both")


@guidance.command(
    "towns.h5 population sum --from airports.csv --radius 50km",
    "site.h5 distance mean -k 8 --exclude-self --store spacing",
    note=guidance.SEARCHED,
)
@arguments.index
@click.argument("words", metavar="[COLUMN] HOW", nargs=-1)
@click.option("--column", metavar="NAME", help="COLUMN, as an option.")
@click.option("--how", type=click.Choice(list(FOLDS)), help="HOW, as an option.")
@_queries
@_neighbourhood
@click.option("--weights", type=click.Choice(["uniform", "distance"]), default="uniform", help="Equal, or 1/distance.")
@click.option("--power", default=1.0, metavar="E", help="Weigh by 1/distance^E, with --weights distance.")
@arguments.axes
@_store
@_delivery
@_common
def aggregate(path: str, words: tuple[str, ...], column: str | None, how: str | None, **options: Any) -> None:
    """Summarise a column in each neighbourhood.

    COLUMN is a stored column, a coordinate or distance. HOW is count, sum, mean, min, max or std.
    """
    rest = list(words)
    how = rest.pop() if how is None and rest else how
    column = rest.pop() if column is None and rest else column
    if rest or how not in FOLDS or (column is None and how != "count"):
        raise click.UsageError(f"give a COLUMN and then one of {', '.join(FOLDS)}; only count needs no COLUMN")
    _require_neighbourhood(options)
    asking, name = Asking(path, options), how if column is None else f"{how}_{column}"
    units = {name: unit_of(asking.index._view, column, how, options["weights"] == "distance" and options["power"] > 0)}
    asking.deliver(functools.partial(asking.index.aggregate, column=column, how=how), lambda own: {name: own}, units)


@guidance.command("towns.h5 --from airports.csv --bandwidth 25km", note=guidance.SEARCHED)
@arguments.index
@_queries
@click.option("--bandwidth", required=True, metavar="H", help="The kernel's width. It may have a unit: 25km.")
@click.option("--kernel", type=click.Choice(list(KERNELS)), default="gaussian", help="The kernel's shape.")
@click.option("--weights", metavar="NAME", help="The stored column that weighs each point.")
@click.option("--rtol", default=1e-6, metavar="T", help="The largest relative error, for speed.")
@arguments.axes
@_store
@_delivery
@_common
def density(path: str, **options: Any) -> None:
    """Estimate the density of the points at each query."""
    asking = Asking(path, options)
    asking.deliver(asking.index.density, lambda own: {"density": own})


@guidance.command(
    "tile1.laz -k 16 --self -o normals.laz", "site.h5 -k 16 --store normals,planarity", note=guidance.SEARCHED
)
@arguments.index
@_queries
@_neighbourhood
@click.option("--features", type=arguments.NAMES, help=f"Output only these of {', '.join(FEATURES)}.")
@click.option("--store", type=arguments.NAMES, help="Write these features of the stored points to the index.")
@_delivery
@_common
def shape(path: str, features: list[str] | None, **options: Any) -> None:
    """Find each neighbourhood's normal and shape."""
    _require_neighbourhood(options)
    arguments.only_with("a table, not with --store", options["store"] is None, {"--features": features})
    names = feature_names(FEATURES if features is None else features, "features")
    asking = Asking(path, options)
    asking.deliver(asking.index.local_shape, lambda own: own.columns(names))


@guidance.command("towns.h5 --edges 1km,10km --bins 5 --log", note=guidance.SEARCHED, name="count-pairs")
@arguments.index
@click.argument("other_path", metavar="[OTHER]", required=False, type=click.Path(readable=False))
@click.option("--edges", type=_DISTANCES, required=True, help="The bins' edges, which may have units: 0,500m,2km.")
@click.option("--bins", type=click.IntRange(1, MAX_BINS), metavar="N", help="Make N even bins between two --edges.")
@click.option("--log", is_flag=True, help="Make those bins even in the logarithm.")
@click.option("--weights", metavar="NAME", help="Add the products of this column, instead of counting.")
@click.option("--other-weights", metavar="NAME", help="The weights of OTHER, if they differ from --weights.")
@click.option("--other-where", metavar="EXPR", help="Like --where, for the points of OTHER.")
@_stored_points
@arguments.axes
@_common
def count_pairs(
    path: str,
    other_path: str | None,
    edges: list[float | str],
    bins: int | None,
    log: bool,
    other_weights: str | None,
    own: bool,
    output: str | None,
    **options: Any,
) -> None:
    """Count the pairs in each bin of distance.

    They are the pairs within INDEX, or those between INDEX and OTHER.
    """
    arguments.only_with(
        "OTHER", other_path, {"--other-where": options["other_where"], "--other-weights": other_weights}
    )
    arguments.only_with("one index", not other_path, {"--self": own})
    arguments.only_with("--bins", bins, {"--log": log})
    arguments.only_with("two --edges, the lowest and the highest", len(edges) == 2, {"--bins": bins})
    refuse_overwriting(output, path, other_path)
    index, other = searched_alone(path, options), None if other_path is None else searched(other_path)
    distances = edges_of(index._view.space, edges)
    distances = distances if bins is None else _divided(distances[0], distances[1], bins, log)
    if other_weights is not None:
        options["weights"] = options["weights"], other_weights

    def tables() -> Iterator[pa.Table]:
        with progress_bars() as draw:
            totals = index.count_pairs(distances, other, progress=draw, **options)
        name = "count" if options["weights"] is None else "weight"
        yield table_of({"low": distances[:-1], "high": distances[1:], name: totals})

    indexes = [index] if other is None else [index, other]
    write(tables(), output, indexes, units=dict.fromkeys(["low", "high"], index._view.space.unit))


def _divided(low: float, high: float, bins: int, log: bool) -> np.ndarray:
    if high == np.inf or low < 0 or (log and low == 0):
        needed = "above 0 for --log" if log else "not negative for --bins"
        raise ArgumentError("edges", f"must be finite and {needed}")
    edges = np.geomspace(low, high, bins + 1) if log else np.linspace(low, high, bins + 1)
    # The edges that one would type: 0.3, not 0.30000000000000004.
    edges[1:-1] = [float(f"{edge:.15g}") for edge in edges[1:-1]]
    return edges


@guidance.command("site.h5 --radius 1m --min-points 5 --store cluster", note=guidance.SEARCHED)
@arguments.index
@arguments.radius("How near points must be to join")
@click.option("--min-points", default=1, metavar="N", help="A core point has N within the radius, itself included.")
@_stored_points
@arguments.axes
@_store
@_delivery
@_common
def cluster(path: str, **options: Any) -> None:
    """Label the clusters, as DBSCAN does. Noise is -1."""
    asking = Asking(path, options)
    asking.deliver(lambda _, **keywords: asking.index.cluster(**keywords), lambda own: {"cluster": own})


@guidance.command("site.h5 --radius 1m -o sparse.laz", note=guidance.SEARCHED)
@arguments.index
@arguments.radius("Kept points are farther apart than this")
@_stored_points
@arguments.axes
@arguments.columns
@click.option("--no-ids", is_flag=True, help="Leave out the ids, to build or append from the output.")
@_common
def thin(path: str, own: bool, columns: list[str] | None, no_ids: bool, output: str | None, **options: Any) -> None:
    """Write a subset with no two points close together.

    Points are taken in id order, and each that is near a kept one is skipped. INDEX is not changed.
    """
    from kdstore.io.output import output_format

    if no_ids and columns == []:
        raise click.UsageError("with --no-ids and no --columns there is nothing to write")
    refuse_overwriting(output, path)
    output_format(output)  # a wrong name is refused before the work
    index, names = searched_alone(path, options), None if columns == EVERY else columns
    index.get([]).to_arrow(names)  # and so is a wrong column
    is_kept = np.zeros(index.next_id, bool)
    with progress_bars() as draw, advising("give a larger --radius"):
        is_kept[index.thin(progress=draw, **options)] = True
    with progress_bars(wanted=not fills_terminal(output)) as draw:
        kept = index.export(output or "-", where=is_kept, columns=names, ids=not no_ids, progress=draw)
    note(f"kept {kept:,} of {counted(len(index))}")
