"""Looks over a whole index: its rows, its bounds and its health."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kdstore.common.pieces import PIECE_BYTES
from kdstore.filter.selection import Selection
from kdstore.kernels.arguments import FIRST_CHILD, TWIG
from kdstore.results import LEADING_BYTES, Records
from kdstore.tree.masks import is_open
from kdstore.tree.segment import SHORT_TEXT, Segment
from kdstore.view import View

WORTHWHILE_SHARE, WORTHWHILE_BYTES = 1 / 20, 4096  # of dead space, for `describe` to advise a rebalance


def scan(view: View, where: Any) -> Iterator[Records]:
    selection = Selection(view, where, workers=1)

    usual_bytes = sum(8 + min(view.longest(name), SHORT_TEXT) for name in view.columns)

    def pieces() -> Iterator[Records]:
        step = max(PIECE_BYTES // (LEADING_BYTES + 8 * view.space.dim + usual_bytes), 1)
        for held in view.by_id(step, selection.masks()):
            records = Records(view, held.segment.ids_at(held.slots))
            records._held = [held]
            yield records

    return pieces()


def sample(view: View, count: int) -> Records:
    """Return about `count` live rows, spread evenly over the leaves."""
    ids = [np.empty(0, np.int64)]
    for segment in view.segments:
        slots = np.arange(0, segment.slots, max(view.live // count, 1))
        slots = slots[is_open(segment.live_masks, slots)]
        ids.append(segment.ids_at(slots))
    return Records(view, np.sort(np.concatenate(ids)))


def bounds(view: View) -> np.ndarray:
    """Return the low and high corners of the live points. Deletes and the sphere make this read them all."""
    space, corners = view.space, [np.full((2, view.space.dim), np.nan)]
    for segment in view.segments:
        if not space.coordinate_columns and not segment.deleted:
            corners.append(segment.bounds)
            continue
        for slab in segment.slabs(PIECE_BYTES):
            if len(slots := segment.open_slots(segment.live_masks, slab)):
                points = view.coordinates(segment, slots)
                corners.append(np.array([points.min(axis=0), points.max(axis=0)]))
    return np.array([np.fmin.reduce(corners)[0], np.fmax.reduce(corners)[1]])


def _depth(segment: Segment) -> int:
    """Return the levels of stored nodes above the first leaf. Other leaves differ by one at most."""
    node, depth = segment.root, 1
    while segment.node(node)[1][FIRST_CHILD] != TWIG:
        node, depth = segment.children(node)[0], depth + 1
    return depth


def describe(view: View) -> dict[str, Any]:
    segments, schema, dead = view.segments, view.schema, view.dead_bytes
    stored, slots = sum(segment.stored for segment in segments), view.slots
    worth_reclaiming = max(view.snapshot.file_bytes * WORTHWHILE_SHARE, WORTHWHILE_BYTES)
    return {
        "points": view.live,
        "dim": schema.dim,
        "space": schema.space,
        "coords": view.space.axes,
        "period": schema.period,
        "scale": schema.scale,
        "crs": schema.crs["name"] if schema.crs else None,
        "unit": view.space.unit,
        "dtype": schema.dtype,
        "columns": {name: schema.columns[name] for name in view.columns},
        "column_units": dict(schema.column_units or {}),
        "source_column": schema.source_column,
        "next_id": view.state.next_id,
        "segments": len(segments),
        "segment_points": [segment.live for segment in segments],
        "depth": max(map(_depth, segments), default=0),
        "leaf_fill": stored / slots if slots else 0.0,
        "deleted": stored - view.live,
        "file_bytes": view.snapshot.file_bytes,
        "dead_bytes": dead,
        "rebalance_would_help": len(segments) > 1 or stored > view.live or dead > worth_reclaiming,
        "commit": view.state.commit,
        "format_version": view.state.version,
    }
