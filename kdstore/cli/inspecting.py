"""The commands that show an index: info, verify, export, tree and plot."""

import json
from typing import Any

import click

from kdstore.cli import arguments, guidance
from kdstore.cli.arguments import EVERY, Point
from kdstore.cli.console import progress_bars, report, say
from kdstore.cli.opening import opened
from kdstore.cli.output import fills_terminal
from kdstore.cli.queries import typed_points
from kdstore.common.messages import counted
from kdstore.common.urls import is_url
from kdstore.io.inputs import refuse_overwriting


@guidance.command("site.h5")
@arguments.index
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")
def info(path: str, as_json: bool) -> None:
    """Describe an index and its health."""
    facts = opened(path).info()
    if as_json:
        for line in json.dumps(facts, indent=2).splitlines():
            say(line)
        return
    sizes = ", ".join(f"{points:,}" for points in facts["segment_points"])
    kinds = facts["columns"] | {
        name: f"{facts['columns'][name]}, {unit}" for name, unit in facts["column_units"].items()
    }
    lines = {
        "points": f"{facts['points']:,}",
        "space": f"{facts['dim']}-D {facts['space']}",
        "coordinates": f"{', '.join(facts['coords'])} ({facts['dtype']})",
        "period": ", ".join(str(length or "inf") for length in facts["period"] or ()),
        "system": facts["crs"],
        "unit": facts["unit"] if facts["crs"] or facts["space"] == "flat" else None,
        "scale": ", ".join(f"{factor:g}" for factor in facts["scale"] or ()),
        "columns": ", ".join(f"{name} ({kind})" for name, kind in kinds.items()) or "none",
        "source": facts["source_column"],
        "next id": str(facts["next_id"]),
        "segments": f"{facts['segments']}" + (f" (of {sizes} points)" if facts["segments"] > 1 else ""),
        "depth": str(facts["depth"]),
        "leaf fill": f"{facts['leaf_fill']:.0%}",
        "deleted": counted(facts["deleted"], "row"),
        "file size": counted(facts["file_bytes"], "byte"),
        "dead space": counted(facts["dead_bytes"], "byte"),
        "format": str(facts["format_version"]),
        "rebalance": "would help" if facts["rebalance_would_help"] else "not needed",
    }
    for label, value in lines.items():
        if value:
            say(f"{label:<13}{value}")


@guidance.command("site.h5")
@arguments.index
@arguments.quiet
def verify(path: str) -> None:
    """Check every checksum, and the tree's invariants."""
    index = opened(path)
    index.verify()
    report(f"{index.path if is_url(path) else path} is ok: {counted(len(index))}")


@guidance.command('site.h5 --where "classification == 2" -o ground.laz')
@arguments.index
@arguments.where
@arguments.columns
@click.option("--no-ids", is_flag=True, help="Leave out the ids, to build or append from the output.")
@arguments.output
@arguments.quiet
def export(path: str, where: str | None, columns: list[str] | None, no_ids: bool, output: str | None) -> None:
    """Write the stored points and their columns, in id order."""
    if no_ids and columns == []:
        raise click.UsageError("with --no-ids and no --columns there is nothing to write")
    names = None if columns == EVERY else columns
    with progress_bars(wanted=not fills_terminal(output)) as draw:
        opened(path).export(output or "-", where=where, columns=names, ids=not no_ids, progress=draw)


@guidance.command("site.h5 --depth 2")
@arguments.index
@click.option("--depth", default=3, metavar="N", help="Levels to show below the root.")
def tree(path: str, depth: int) -> None:
    """Print the tree, with its splits, boxes and counts."""
    index = opened(path)
    nodes, facts = index.nodes(depth), index.info()
    axes = facts["coords"] if facts["space"] == "flat" else "xyz"
    if facts["space"] != "flat":
        say("x, y and z are those of points on the unit sphere")
    if not facts["segments"]:
        say(counted(0))
    for node in nodes:
        if node.depth == 0 and facts["segments"] > 1:
            say(f"segment {node.segment}")
        box = " x ".join(f"[{low:.10g}, {high:.10g}]" for low, high in zip(node.low, node.high, strict=True))
        what = "leaf" if node.axis is None else f"split {axes[node.axis]} at {node.split:.10g}"
        say(f"{'  ' * node.depth}{what}: {counted(node.count)} in {box}")


@guidance.command("site.h5 --color classification -o site.png")
@arguments.index
@click.option("-o", "--output", required=True, metavar="PICTURE", help="A .png, .svg or .pdf file to write.")
@click.option("--point", type=arguments.POINT, help="A query to show with its neighbours.")
@arguments.k(1)
@arguments.norm
@click.option("--axes", type=arguments.NAMES, help="The two coordinates to draw, by name or by number from 0.")
@click.option("--depth", type=int, metavar="N", help="Levels of the partition to draw.")
@click.option("--color", "--colour", metavar="COLUMN", help="Colour the points by this column or coordinate.")
@click.option("--categorical/--continuous", default=None, help="A legend or a colour bar.  [default: by the column]")
@arguments.quiet
def plot(path: str, output: str, point: Point | None, axes: list[str] | None, **options: Any) -> None:
    """Draw the points, the tree's partition and a query."""
    from kdstore.plot import save

    is_stated = options["categorical"] is not None
    arguments.only_with("--color", options["color"], {"--categorical or --continuous": is_stated})
    refuse_overwriting(output, path)
    index = opened(path)
    if point is not None:
        typed_points(index, [point])  # for its errors, which speak of --point
    names = index.info()["coords"]
    chosen = [int(axis) if axis.isdecimal() and axis not in names else axis for axis in axes or ()]
    save(index, output, point=point, axes=chosen or None, **options)
    report(f"wrote {output}")
