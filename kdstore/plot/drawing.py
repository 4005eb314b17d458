"""Puts a scene on matplotlib Axes.

Each kind of artist has a `gid`: points, splits, ball, neighbors or query, and with a coloring, grey and categories.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from kdstore.plot.coloring import PLAIN, draw_colored
from kdstore.plot.scene import Query, Scene

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_LABELS = {1: 12, 2: 32}  # points that are labelled with their ids, on a line and in a plane
MOST_STRETCH = 6  # a picture longer than this for its width is not drawn to scale
_SEGMENT_COLORS = ("#1f6fb2", "#2a9d5c", "#8a55b5", "#8c6d31", "#17a2b0")
_QUERY_COLOR = "#d9480f"


def draw(scene: Scene, ax: "Axes") -> None:
    _draw_points(scene, ax)
    _draw_cuts(scene, ax)
    if scene.query is not None:
        _draw_query(scene, scene.query, ax)
    _draw_frame(scene, ax)


def _in_view(scene: Scene, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the spots at which points appear, and the row of each. A periodic point may appear again."""
    spots = scene.chart.spots(points)[:, None] + scene.chart.shifts()
    is_shown = ((scene.limits[0] <= spots) & (spots <= scene.limits[1])).all(axis=2)
    return spots[is_shown], np.nonzero(is_shown)[0]


def _draw_points(scene: Scene, ax: "Axes") -> None:
    spots, rows = _in_view(scene, scene.points)
    size = float(np.clip(4000 / max(len(spots), 1), 1.2, 24))
    is_dense = len(spots) > 2000
    style: dict[str, Any] = {"linewidths": 0, "rasterized": is_dense}
    if scene.coloring is None:
        ax.scatter(spots[:, 0], spots[:, 1], size, color="0.6" if is_dense else "0.3", gid="points", **style)
    else:
        draw_colored(scene.coloring, spots, rows, ax, s=min(3 * size, 36), **style)
    if len(scene.points) <= MOST_LABELS[len(scene.chart.shown)]:
        for spot, number in zip(spots, scene.ids[rows], strict=True):
            ax.annotate(str(number), spot, xytext=(5, 5), textcoords="offset points", fontsize=9, color="0.3")


def _draw_cuts(scene: Scene, ax: "Axes") -> None:
    from matplotlib.collections import LineCollection

    shifts = scene.chart.shifts()
    copies = [(cut, cut.curve + shift) for cut in scene.cuts for shift in shifts]
    shown = [
        (cut, curve)
        for cut, curve in copies
        if (np.nanmin(curve, axis=0) < scene.limits[1]).all() and (np.nanmax(curve, axis=0) > scene.limits[0]).all()
    ]
    depths = sorted({cut.depth for cut, _ in shown})
    lines = LineCollection(
        [curve for _, curve in shown],
        linewidths=[max(2.2 * 0.72 ** depths.index(cut.depth), 0.5) for cut, _ in shown],
        colors=[_SEGMENT_COLORS[cut.segment % len(_SEGMENT_COLORS)] for cut, _ in shown],
        gid="splits",
    )
    ax.add_collection(lines, autolim=False)


def _draw_query(scene: Scene, query: Query, ax: "Axes") -> None:
    chart, style = scene.chart, dict[str, Any](color=_QUERY_COLOR, zorder=3)
    across, up = _in_view(scene, query.point[None])[0].T
    ax.scatter(across, up, 70, marker="x", gid="query", label="query", **style)
    if len(query.neighbors):
        unit = {"flat": f" (p = {query.p:g})", "earth": " m", "sky": "°"}[chart.space.name]
        radius = f"{query.radius:,.0f}" if 1000 <= query.radius < 1e9 else f"{query.radius:.4g}"
        label = f"{len(query.neighbors):,} nearest, within {radius}{unit}"
        size = float(np.clip(1500 / len(query.neighbors), 2, 30))
        across, up = _in_view(scene, query.neighbors)[0].T
        ax.scatter(across, up, size, linewidths=0, gid="neighbors", label=label, **style)
        for rim in chart.ball(query.point, query.radius, query.p) + chart.shifts()[:, None]:
            ax.plot(*rim.T, linewidth=1.3, gid="ball", **style)
            if chart.has_filled_balls:
                ax.fill(*rim.T, alpha=0.1, linewidth=0, color=_QUERY_COLOR)
    snug: dict[str, Any] = {"borderaxespad": 0.1, "handlelength": 1, "handletextpad": 0.4, "columnspacing": 1}
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, fontsize=9, **snug)


def _draw_frame(scene: Scene, ax: "Axes") -> None:
    chart, limits = scene.chart, scene.limits
    for length, line in zip(chart.periods, (ax.axvline, ax.axhline), strict=False):
        for seam in (0, length) if length < np.inf else ():
            line(seam, color="0.5", linestyle=":", linewidth=1)
    ax.set_xlim(*limits[:, 0])
    ax.set_ylim(*limits[:, 1])
    ax.set_title(scene.title, fontsize=11, pad=6 if scene.query is None else 22)
    ax.set_xlabel(chart.labels[0], **PLAIN)
    if len(chart.labels) == 1:
        ax.set_yticks([])
        ax.set_box_aspect(0.3)
        return
    ax.set_ylabel(chart.labels[1], **PLAIN)
    if chart.space.name == "sky":  # seen from inside, so east is on the left
        (ax.yaxis if chart.shown[0] else ax.xaxis).set_inverted(True)
    (width, height), aspect = limits[1] - limits[0], chart.aspect(limits)
    if width <= MOST_STRETCH * height * aspect and height * aspect <= MOST_STRETCH * width:
        ax.set_aspect(aspect)
