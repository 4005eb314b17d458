"""The options that several commands share, and how their text becomes values."""

import glob
import os
import re
from collections.abc import Callable
from typing import Any

import click

from kdstore.cli.console import QUIET
from kdstore.common.messages import show
from kdstore.io import TextOptions
from kdstore.remote.address import refuse_url
from kdstore.system import host

Point = list[float] | dict[str, float | str]  # text is an angle, such as 06:45:08.9
EVERY = ["*"]  # as a list of columns


class Parsed(click.ParamType):
    """A value that `parse` reads from text, or refuses with a ValueError."""

    def __init__(self, name: str, parse: Callable[[str], Any], needed: str) -> None:
        self.name, self._parse, self._needed = name, parse, needed

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError, OverflowError:
            self.fail(f"{show(value)} must be {self._needed}", param, ctx)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _assignments(text: str) -> dict[str, str]:
    items = re.split(r",(?![^\[]*\])", text)  # but not at the comma in "datetime[s, UTC]"
    values = {name.strip(): value.strip() for name, value in (item.rsplit("=", 1) for item in items)}
    if len(values) < len(items):
        raise ValueError("a name is repeated")
    return values


def _numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",")]


def _whole_numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",")]


def _point(text: str) -> Point:
    return {name: _coordinate(value) for name, value in _assignments(text).items()} if "=" in text else _numbers(text)


def _coordinate(text: str) -> float | str:
    return text if re.search(r"\d[ :°ºdh]|\d[NSEW]$|^[NSEW] ?\d", text) else float(text)


NAMES = Parsed("a,b", _names, "column names")
NUMBERS = Parsed("numbers", _numbers, "numbers between commas")
SCALE = Parsed("numbers", lambda text: text if text == "standard" else _numbers(text), "numbers, or standard")
IDS = Parsed("ids", _whole_numbers, "whole numbers between commas")
COUNTS = Parsed("counts", _whole_numbers, "whole numbers between commas")
POINT = Parsed("point", _point, "numbers between commas, as in 1.5,-2, or named, as in lat=48.85,lon=2.35")
TYPES = Parsed("name=type,...", _assignments, "names with types, as in zip=text,floor=int")


def exactly_one(given: dict[str, object]) -> None:
    """Refuse unless one of these options has a value."""
    if sum(map(bool, given.values())) != 1:
        *others, last = given
        raise click.UsageError(f"give exactly one of {', '.join(others)} and {last}")


def only_with(needed: str, is_there: object, given: dict[str, object]) -> None:
    """Refuse options that would do nothing without the one `needed`."""
    for name, value in given.items():
        if value and not is_there:
            raise click.UsageError(f"{name} works only with {needed}")


def take_text_options(options: dict[str, Any]) -> TextOptions:
    """Remove what `text_options` gave from a command's keyword arguments."""
    return TextOptions._make(options.pop(name) for name in TextOptions._fields)


def stated_options(text: TextOptions) -> dict[str, object]:
    """Return whether each of the text options was given, for `only_with`."""
    return {f"--{name.replace('_', '-')}": value is not None for name, value in text._asdict().items()}


def together(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _remember_quiet(context: click.Context, _: click.Parameter, value: bool) -> None:
    context.meta[QUIET] = value


def expanded(_: click.Context, __: click.Parameter, paths: tuple[str, ...]) -> tuple[str, ...]:
    """Expand * and ? if the shell hasn't. A pattern that matches nothing stays, and is then reported as missing."""
    if host.EXPANDS_WILDCARDS:
        return paths
    found: list[str] = []
    for path in paths:
        is_pattern = "*" in path or "?" in path
        found += (is_pattern and sorted(glob.glob(os.path.expanduser(path).replace("[", "[[]")))) or [path]
    return tuple(found)


index = click.argument("path", metavar="INDEX", type=click.Path(readable=False))
files = click.argument(
    "files", metavar="FILE...", nargs=-1, required=True, type=click.Path(readable=False), callback=expanded
)
quiet = click.option(
    "-q", "--quiet", is_flag=True, expose_value=False, callback=_remember_quiet, help="No progress bars or remarks."
)
workers = click.option("--workers", type=int, metavar="N", help="Threads to use.  [default: every core]")
memory = click.option("--memory", default="1GB", metavar="SIZE", help="Memory to work in; the rest spills to disk.")
timeout = click.option("--timeout", default=60.0, metavar="SECONDS", help="How long to wait for another writer.")
no_rebalance = click.option("--no-rebalance", is_flag=True, help="Skip the automatic rebalance afterwards.")

coords = click.option("--coords", metavar="NAMES", help="The file's coordinates: a,b,c or first:last or lat=y,lon=x.")
keep = click.option("--keep", type=NAMES, help="Store only these columns; '' for none.")
types = click.option("--types", type=TYPES, help="Types for the file's columns: text, int, float, bool, datetime.")
crs = click.option(
    "--crs", metavar="SYSTEM", help="Declare the input's reference system: EPSG:32610. Nothing is reprojected."
)
skip_invalid = click.option(
    "--skip-invalid", is_flag=True, help="Pass over rows with a missing or impossible coordinate."
)
text_options = together(
    click.option("--encoding", metavar="NAME", help="The encoding, such as cp1252.  [default: UTF-8]"),
    click.option("--delimiter", metavar="CHAR", help="What separates fields: one character, tab or space."),
    click.option("--decimal", metavar="MARK", help="The decimal mark: . or ,"),
    click.option("--quote", metavar="CHAR", help="What encloses a field, or none."),
    click.option("--header/--no-header", default=None, help="Whether the first row names the columns."),
    click.option("--skip-rows", type=int, metavar="N", help="Lines to skip at the top."),
    click.option("--missing", type=NAMES, help="Cells that stand for no value: -9999,n/a; '' for none."),
)

points = click.option(
    "--point", "points", type=POINT, multiple=True, help="A query: 1.5,-2 or lat=48.85,lon=2.35. May be repeated."
)
query_file = together(
    click.option("--from", "file", metavar="FILE", help="A file of queries; - is standard input."),
    coords,
    crs,
    skip_invalid,
    text_options,
    click.option("--carry", type=NAMES, help="Copy these columns of --from to the output; '*' for all."),
    types,
)
norm = click.option("--norm", "-p", "p", default=2.0, metavar="P", help="The Minkowski exponent, from 1 to inf.")
limits = together(
    click.option(
        "--max-distance",
        metavar="D",
        help="Ignore points beyond this: a number, one with a unit (1arcsec), or a column of the queries (@error).",
    ),
    click.option("--eps", default=0.0, metavar="E", help="Allow distances up to 1 + E times the true ones, for speed."),
)
where = click.option("--where", metavar="EXPR", help="""Only stored points that pass: "kind == 'oak' and z > 2".""")
where_for_each = click.option(
    "--where",
    metavar="EXPR",
    help="""Only stored points that pass: "kind == 'oak' and z > 2". @name is the query's own column.""",
)
axes = click.option("--axes", type=NAMES, help="Measure along only these coordinates, in flat space.")
count = click.option("--count", is_flag=True, help="Count the points instead of listing them.")
columns = click.option("--columns", type=NAMES, help="Output only these coordinates and columns; '' for none.")


def _local_name(context: click.Context, parameter: click.Parameter, name: str | None) -> str | None:
    refuse_url(name)
    return name


output = click.option(
    "-o",
    "--output",
    metavar="OUT",
    callback=_local_name,
    help="A file to write: .csv, .jsonl, .parquet, .gpkg, .laz, .fits and more.  [default: CSV on standard output]",
)


def radius(meaning: str) -> Callable[[Any], Any]:
    return click.option("--radius", required=True, metavar="R", help=f"{meaning}. It may have a unit: 25km.")


def k(default: int) -> Callable[[Any], Any]:
    return click.option("-k", default=default, metavar="K", help="How many neighbours.")
