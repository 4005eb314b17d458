"""Colours points by a column: numbers along a colour bar, and categories with a legend. What is missing is grey."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kdstore.common import options
from kdstore.common.messages import harmless, show
from kdstore.errors import ArgumentError
from kdstore.index import Index
from kdstore.results import Records

if TYPE_CHECKING:
    from matplotlib.axes import Axes

GREY = "0.75"
FEW_VALUES = 12  # a column with no more whole numbers than this holds categories
MOST_LISTED, LONGEST_LABEL = 12, 32  # in a legend
NOISE = -1
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}  # a "$" in the user's text is only a "$"


class Coloring(NamedTuple):
    name: str
    values: np.ndarray  # for each point: its number, its time, or its category's place in `categories`
    is_grey: np.ndarray
    categories: np.ndarray | None  # the commonest first
    grey_label: str


def coloring_of(index: Index, rows: Records, color: Any, categorical: Any) -> Coloring:
    name = index._view.resolve(color)
    column = rows[name]
    values, is_grey = np.ma.getdata(column), np.ma.getmaskarray(column)
    kind = values.dtype.kind
    if kind in "fM":
        is_grey = is_grey | ~np.isfinite(values)
    if categorical is None:
        categorical = kind not in "iufM" or (kind in "iu" and _are_labels(values[~is_grey], index.next_id))
    if not options.flag("categorical", categorical):
        if kind not in "biufM":
            raise ArgumentError("color", f"must hold numbers for a colour bar, but {show(name)} holds text")
        return Coloring(harmless(name), values, is_grey, None, "missing")

    is_noise = (values == NOISE) & ~is_grey if kind == "i" else np.zeros_like(is_grey)
    reasons = [reason for reason, found in [("noise (-1)", is_noise), ("missing", is_grey)] if found.any()]
    is_grey = is_grey | is_noise
    categories, codes, counts = np.unique(values[~is_grey], return_inverse=True, return_counts=True)
    order, places = np.argsort(-counts, kind="stable"), np.zeros(len(values), int)
    places[~is_grey] = np.argsort(order)[codes]
    return Coloring(harmless(name), places, is_grey, categories[order], " or ".join(reasons))


def _are_labels(numbers: np.ndarray, next_id: int) -> bool:
    """Return whether whole numbers are few, or are such as `cluster` stores."""
    if len(np.unique(numbers)) <= FEW_VALUES:
        return True
    return bool(numbers.dtype == np.int32 and numbers.min() >= NOISE and numbers.max() < next_id)


def draw_colored(coloring: Coloring, spots: np.ndarray, rows: np.ndarray, ax: "Axes", **style: Any) -> None:
    """Draw the `spots` of some `rows` of the coloring, and their key."""
    is_grey = coloring.is_grey[rows]
    ax.locator_params("x", nbins=6)  # the key narrows the picture, and map coordinates are long
    ax.scatter(*spots[is_grey].T, color=GREY, gid="grey", **style)
    draw = _draw_numbers if coloring.categories is None else _draw_categories
    draw(coloring, spots[~is_grey], coloring.values[rows][~is_grey], ax, style | {"gid": "points"})


def _draw_numbers(coloring: Coloring, spots: np.ndarray, values: np.ndarray, ax: "Axes", style: dict[str, Any]) -> None:
    from matplotlib import dates

    are_times = values.dtype.kind == "M"
    numbers = dates.date2num(values) if are_times else values.astype(float)
    dots = ax.scatter(spots[:, 0], spots[:, 1], c=numbers, cmap="viridis", **style)
    bar = ax.figure.colorbar(dots, cax=ax.inset_axes((1.03, 0, 0.035, 1)))
    bar.set_label(coloring.name, **PLAIN)
    if are_times:
        bar.locator = locator = dates.AutoDateLocator()
        bar.formatter = dates.ConciseDateFormatter(locator)


def _draw_categories(
    coloring: Coloring, spots: np.ndarray, places: np.ndarray, ax: "Axes", style: dict[str, Any]
) -> None:
    from matplotlib import colormaps
    from matplotlib.legend import Legend
    from matplotlib.lines import Line2D

    categories = coloring.categories
    assert categories is not None
    palette = colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)])
    palette = palette[np.ptp(palette[:, :3], axis=1) > 0]  # without its greys
    order = np.argsort(places, kind="stable")  # the rarest on top
    ax.scatter(*spots[order].T, color=palette[places[order] % len(palette)], **style)

    listed = np.argsort(categories[:MOST_LISTED])
    keys = [(palette[place], _label(categories[place])) for place in listed]
    keys += [(GREY, coloring.grey_label)] if coloring.is_grey.any() else []
    marks = [Line2D([], [], marker="o", linestyle="", color=color) for color, _ in keys]
    title = coloring.name + (f"\nthe {len(listed)} largest" if len(listed) < len(categories) else "")
    # Labels are set afterwards, since matplotlib leaves out any that starts with "_".
    legend = Legend(ax, marks, ["-"] * len(keys), loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
    legend.set_title(title)
    legend.get_title().set(**PLAIN)
    for text, (_, label) in zip(legend.get_texts(), keys, strict=True):
        text.set(text=label, **PLAIN)
    ax.add_artist(legend).set(clip_on=False, gid="categories")


def _label(category: Any) -> str:
    text = harmless(str(category))
    return text if len(text) <= LONGEST_LABEL else f"{text[: LONGEST_LABEL - 1]}…"
