"""Votes and means over a stored column, for pieces of neighbours as they are found."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kdstore.common import options
from kdstore.common.arrow import from_numpy, null_mask, raw_values, to_numpy
from kdstore.common.pieces import PIECE_BYTES
from kdstore.filter.expressions import without_nan
from kdstore.kernels.arguments import INVERSE, STORED, UNIFORM
from kdstore.query import voting
from kdstore.query.numbers import floats_of, masked, number_column
from kdstore.results import Neighbors
from kdstore.system.limits import require_room
from kdstore.tree.search.folds import Folded, Folding, fold_nearest
from kdstore.view import View


class Prediction(NamedTuple):
    labels: np.ndarray
    classes: np.ndarray  # every label of the live points, ascending
    probabilities: np.ndarray  # a column for each class; a row with no votes is masked


def _distinct(labels: pa.Array) -> pa.Array:
    distinct = without_nan(labels.unique()).drop_null()
    return distinct.take(pc.array_sort_indices(distinct))


def _all_classes(view: View, name: str) -> pa.Array:
    if ("classes", name) not in view.cache:
        parts = [view.values(segment, name, slots).unique() for segment, slots in view.live_slabs(PIECE_BYTES, [name])]
        view.cache["classes", name] = _distinct(pa.concat_arrays([pa.nulls(0, view.type_of(name)), *parts]))
    return view.cache["classes", name]


def classify(
    view: View, pieces: Iterable[Neighbors], single: bool, column: str, weights: str, ties: str, probabilities: bool
) -> np.ndarray | Prediction:
    name = view.resolve(column)
    weights, ties = options.choice("weights", weights, voting.WEIGHTS), options.choice("ties", ties, voting.TIES)
    every_class = _all_classes(view, name) if probabilities else None
    elected, shares = [pa.nulls(0, view.type_of(name))], [np.empty((0, len(every_class or ())))]
    for near in (piece for whole in pieces for piece in whole.pieces([name])):
        labels = near.arrow_column(name)
        classes = _distinct(labels) if every_class is None else every_class
        numbers = pc.index_in(labels, value_set=classes)
        can_vote = ~null_mask(numbers).reshape(near.ids.shape)
        votes = raw_values(numbers).reshape(near.ids.shape) * can_vote
        weighted = voting.weigh(near.distances, can_vote, weights)
        winners = voting.elect(votes, weighted, len(classes), ties)
        elected.append(classes.take(from_numpy(winners, winners < 0)))
        if probabilities:
            rows = sum(map(len, elected))
            require_room(16 * rows * len(classes), f"probabilities of {len(classes):,} classes", "fewer queries")
            shares.append(voting.shares(votes, weighted, len(classes)))

    winning = np.require(to_numpy(pa.concat_arrays(elected)), requirements="W")
    if not probabilities:
        return winning[0] if single else winning
    table = np.concatenate(shares)
    if np.ma.is_masked(winning):
        table = np.ma.MaskedArray(table, np.repeat(np.ma.getmaskarray(winning), table.shape[1]))
    return Prediction(winning[0] if single else winning, to_numpy(every_class), table[0] if single else table)


def regress(view: View, pieces: Iterable[Neighbors], single: bool, column: str, weights: str) -> np.ndarray:
    name = number_column(view, column, "regress", instead="; use classify (leave out --regress)")
    weighting = INVERSE if options.choice("weights", weights, voting.WEIGHTS) == "distance" else UNIFORM
    parts = [Folded(np.empty(0), np.empty(0))]
    for near in pieces:
        folding = Folding(weighting, source=STORED, values=floats_of(near.arrow_column(name)))
        parts.append(fold_nearest(np.ascontiguousarray(near.distances), folding, near._workers or 1))
    means = masked(Folded(*map(np.concatenate, zip(*parts, strict=True))).means())
    return means[0] if single else means
