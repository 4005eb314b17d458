"""Pictures of an index: its points, its partition, and a query with its neighbours. Needs matplotlib."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kdstore.common.messages import show
from kdstore.errors import InputError, import_extra
from kdstore.index import Index
from kdstore.plot.drawing import draw
from kdstore.plot.scene import compose
from kdstore.remote.address import refuse_url
from kdstore.system import files

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["plot", "save"]

FORMATS = ("png", "svg", "pdf", "eps", "jpg", "jpeg", "tif", "tiff", "webp")
_FIGURE = {"figsize": (7, 5.6), "layout": "constrained"}


def plot(
    index: Index,
    point: Any = None,
    k: int = 1,
    p: float = 2,
    axes: Any = None,
    depth: int | None = None,
    ax: "Axes | None" = None,
    *,
    color: str | None = None,
    categorical: bool | None = None,
) -> "Axes":
    """Draw the points and the tree's splits on `ax`, or on a new figure, and return the Axes.

    With a `point`, also draw its `k` nearest neighbours and the `p`-norm ball that holds them, zooming in if
    the ball would be too small to see. `axes` is the two coordinates to show, by name or number. `depth` is
    that of the deepest nodes whose splits are drawn. A large index is drawn from a sample and its upper nodes.

    `color` names a column or a coordinate to colour the points by. Splits are then drawn only with a `depth`.
    Text, bools, cluster labels and a few whole numbers get a legend, and the rest a colour bar, unless
    `categorical` says which. Missing values, and the category -1, are grey.
    """
    import_extra("matplotlib", "plot")
    scene = compose(index, point, k, p, axes, depth, color, categorical)
    if ax is None:
        ax = import_extra("matplotlib.pyplot", "plot").figure(**_FIGURE).add_subplot()
    draw(scene, ax)
    return ax


def save(index: Index, path: str | os.PathLike[str], **options: Any) -> None:
    """Write the picture that `plot` draws with these options, in the format of the extension. Needs no display."""
    refuse_url(path)
    if not isinstance(path, str | os.PathLike) or (kind := Path(path).suffix[1:].lower()) not in FORMATS:
        name = os.fspath(path) if isinstance(path, os.PathLike) else path
        raise InputError(f"can't tell which picture format to write from {show(name)}; end it in .png, .svg or .pdf")
    import_extra("matplotlib", "plot")
    from matplotlib.figure import Figure

    ax = options.pop("ax", None) or Figure(**_FIGURE).add_subplot()  # type: ignore[arg-type]
    figure: Any = plot(index, ax=ax, **options).figure
    with files.writing(path, index._store.access) as file:
        figure.savefig(file, format=kind, dpi=120, bbox_inches="tight")
