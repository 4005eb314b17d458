"""The queries of an `Index`.

They share these arguments:

- `points`: an array, a table, a file, chunks of those, or one point. `coords` names a table's coordinates.
- `skip_invalid`: a query with a missing or impossible coordinate finds nothing, instead of being refused.
- `p`: the Minkowski exponent, from 1 to `inf`.
- `where`: an expression on columns, coordinates and `id`, or a bool for each id. Only points that pass are found.
  In an expression, `@name` is the query's own column.
- `max_distance`, `radius`: one distance, an entry for each query, or "@name".
- `axes`: in flat space, the only coordinates that are measured, and that queries need.
- `workers`: threads to use; by default, every core that the process may use.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, SupportsFloat

import numpy as np

from kdstore.common import options
from kdstore.errors import InputError
from kdstore.filter.projection import along
from kdstore.filter.selection import Where
from kdstore.query.carrying import QueryTable
from kdstore.query.inspection import scan
from kdstore.query.joins import nearest_request
from kdstore.query.pairs import PairsRequest
from kdstore.query.prepared import PLAIN, answer_ball, answer_box, answer_nearest, is_plain
from kdstore.query.ranges import RangeRequest
from kdstore.results import Matches, Neighbors, Pairs, Records
from kdstore.view import Handle, View

if TYPE_CHECKING:
    from kdstore.query.predictions import Prediction

Distance = float | str | SupportsFloat  # a string such as "25km", or a quantity, if the index has a unit
Axes = Sequence[str | int] | str | None


class Searches(Handle):
    def nearest(
        self,
        points: Any,
        k: int = 1,
        *,
        p: float = 2,
        max_distance: Any = math.inf,
        eps: float = 0,
        unique: bool = False,
        coords: Any = None,
        skip_invalid: bool = False,
        where: Where = None,
        axes: Axes = None,
        workers: int | None = None,
    ) -> Neighbors:
        """Find the `k` nearest points to each query. Each distance is at most `1 + eps` times the true one.

        With `unique`, no two queries get the same point: pairs within `max_distance` are taken nearest first.
        """
        view = self._view
        if (
            axes is None
            and is_plain(coords, skip_invalid, where, workers)
            and type(eps) in PLAIN
            and not eps
            and unique is False
            and (found := answer_nearest(view, points, k, p, max_distance, where)) is not None
        ):
            return found if workers is None else found._read_with(workers)
        view = along(view, axes)
        request = nearest_request(view, k, p, max_distance, eps, where, workers, unique)
        source = request.open(points, coords, skip_invalid)
        return request.answer(source)._asked_by(QueryTable(view, points, coords, source))

    def iter_nearest(
        self,
        points: Any,
        k: int = 1,
        *,
        p: float = 2,
        max_distance: Any = math.inf,
        eps: float = 0,
        unique: bool = False,
        coords: Any = None,
        skip_invalid: bool = False,
        where: Where = None,
        axes: Axes = None,
        workers: int | None = None,
    ) -> Iterator[Neighbors]:
        """Like `nearest`, in pieces of bounded size, reading the queries as it goes."""
        view = along(self._view, axes)
        request = nearest_request(view, k, p, max_distance, eps, where, workers, unique)
        source = request.open(points, coords, skip_invalid)
        return _in_pieces(request.stream(source), QueryTable(view, points, coords, source))

    def self_nearest(
        self,
        k: int = 1,
        *,
        p: float = 2,
        max_distance: Any = math.inf,
        eps: float = 0,
        where: Where = None,
        axes: Axes = None,
        workers: int | None = None,
    ) -> Neighbors:
        """Find the `k` nearest other points to each live point, in id order. `where` limits only the neighbours."""
        return nearest_request(along(self._view, axes), k, p, max_distance, eps, where, workers).answer_own()

    def iter_self_nearest(
        self,
        k: int = 1,
        *,
        p: float = 2,
        max_distance: Any = math.inf,
        eps: float = 0,
        where: Where = None,
        axes: Axes = None,
        workers: int | None = None,
    ) -> Iterator[Neighbors]:
        """Like `self_nearest`, in pieces of bounded size, in any order."""
        return _in_pieces(
            nearest_request(along(self._view, axes), k, p, max_distance, eps, where, workers).stream_own()
        )

    def within(
        self,
        points: Any,
        radius: Any,
        *,
        p: float = 2,
        sort: bool = False,
        coords: Any = None,
        skip_invalid: bool = False,
        where: Where = None,
        axes: Axes = None,
        workers: int | None = None,
    ) -> Matches:
        """Find the points within `radius`, one value or one per query. `sort` orders by distance, then id."""
        if axes is None and is_plain(coords, skip_invalid, where, workers):
            found = answer_ball(self._view, points, radius, p, where, counts=False, sort=sort)
            if found is not None:
                return found if workers is None else found._read_with(workers)
        view = along(self._view, axes)
        request = RangeRequest(view, where, workers, sort)
        source = request.centres(points, coords, radius, skip_invalid)
        found = request.collect(request.balls(source, radius, p, whole=True), "iter_within or count_within")
        return found._asked_by(QueryTable(view, points, coords, source))

    def iter_within(
        self,
        points: Any,
        radius: Any,
        *,
        p: float = 2,
        sort: bool = False,
        coords: Any = None,
        skip_invalid: bool = False,
        where: Where = None,
        axes: Axes = None,
        workers: int | None = None,
    ) -> Iterator[Matches]:
        """Like `within`, in pieces of bounded size. A query's hits may span pieces, each sorted by itself."""
        view = along(self._view, axes)
        request = RangeRequest(view, where, workers, sort)
        source = request.centres(points, coords, radius, skip_invalid)
        pieces = request.stream(request.balls(source, radius, p, whole=False))
        return _in_pieces(pieces, QueryTable(view, points, coords, source))

    def count_within(
        self,
        points: Any,
        radius: Any,
        *,
        p: float = 2,
        coords: Any = None,
        skip_invalid: bool = False,
        where: Where = None,
        axes: Axes = None,
        workers: int | None = None,
    ) -> np.ndarray:
        """Count the points within `radius` of each query."""
        if axes is None and is_plain(coords, skip_invalid, where, workers):
            found = answer_ball(self._view, points, radius, p, where, counts=True)
            if found is not None:
                return found
        request = RangeRequest(along(self._view, axes), where, workers)
        source = request.centres(points, coords, radius, skip_invalid)
        counts = request.count(request.balls(source, radius, p, whole=False))
        return counts[0] if source.single else counts

    def in_box(
        self,
        low: Any,
        high: Any,
        *,
        sort: bool = False,
        coords: Any = None,
        skip_invalid: bool = False,
        where: Where = None,
        axes: Axes = None,
        workers: int | None = None,
    ) -> Matches:
        """Find the points in one box or many. `inf` leaves a side open, and `sort` orders by id."""
        if axes is None and is_plain(coords, skip_invalid, where, workers):
            found = answer_box(self._view, low, high, where, counts=False, sort=sort)
            if found is not None:
                return found if workers is None else found._read_with(workers)
        view = along(self._view, axes)
        request = RangeRequest(view, where, workers, sort)
        lows = request.corners(low, coords, skip_invalid)
        boxes = request.boxes(lows, high, coords, skip_invalid)
        return request.collect(boxes, "iter_in_box or count_in_box")._asked_by(QueryTable(view, low, coords, lows))

    def iter_in_box(
        self,
        low: Any,
        high: Any,
        *,
        sort: bool = False,
        coords: Any = None,
        skip_invalid: bool = False,
        where: Where = None,
        axes: Axes = None,
        workers: int | None = None,
    ) -> Iterator[Matches]:
        """Like `in_box`, in pieces of bounded size. A box's hits may span pieces, each sorted by itself."""
        view = along(self._view, axes)
        request = RangeRequest(view, where, workers, sort)
        lows = request.corners(low, coords, skip_invalid)
        boxes = request.boxes(lows, high, coords, skip_invalid)
        return _in_pieces(request.stream(boxes), QueryTable(view, low, coords, lows))

    def count_in_box(
        self,
        low: Any,
        high: Any,
        *,
        coords: Any = None,
        skip_invalid: bool = False,
        where: Where = None,
        axes: Axes = None,
        workers: int | None = None,
    ) -> np.ndarray:
        """Count the points in each box."""
        if axes is None and is_plain(coords, skip_invalid, where, workers):
            found = answer_box(self._view, low, high, where, counts=True)
            if found is not None:
                return found
        request = RangeRequest(along(self._view, axes), where, workers)
        lows = request.corners(low, coords, skip_invalid)
        counts = request.count(request.boxes(lows, high, coords, skip_invalid))
        return counts[0] if lows.single else counts

    def pairs(
        self,
        radius: Distance,
        other: "Searches | None" = None,
        *,
        p: float = 2,
        sort: bool = False,
        where: Where = None,
        other_where: Where = None,
        axes: Axes = None,
        workers: int | None = None,
    ) -> Pairs:
        """Find each pair within `radius` once, with `left < right`, or each pair of one of ours and one of `other`'s.

        `where` filters our points, and `other_where` the other's. `sort` orders by `left`, then `right`.
        """
        return PairsRequest(*views_along(self, other, axes), radius, p, where, other_where, workers, sort).collect()

    def iter_pairs(
        self,
        radius: Distance,
        other: "Searches | None" = None,
        *,
        p: float = 2,
        sort: bool = False,
        where: Where = None,
        other_where: Where = None,
        axes: Axes = None,
        workers: int | None = None,
    ) -> Iterator[Pairs]:
        """Like `pairs`, in pieces of bounded size, each sorted by itself."""
        return PairsRequest(*views_along(self, other, axes), radius, p, where, other_where, workers, sort).stream()

    def classify(
        self,
        points: Any,
        column: str,
        k: int = 5,
        *,
        weights: str = "uniform",
        ties: str = "smallest",
        probabilities: bool = False,
        p: float = 2,
        max_distance: Any = math.inf,
        eps: float = 0,
        coords: Any = None,
        skip_invalid: bool = False,
        where: Where = None,
        axes: Axes = None,
        workers: int | None = None,
    ) -> "np.ndarray | Prediction":
        """Predict `column` by a vote of the `k` nearest points. The result is masked where nobody votes.

        `weights` is "uniform" or "distance". A tied vote goes to the "smallest" label or to the "nearest".
        With `probabilities`, the result is the named tuple `(labels, classes, probabilities)`.
        """
        from kdstore.query.predictions import classify

        view = self._view
        request = nearest_request(along(view, axes), k, p, max_distance, eps, where, workers)
        source = request.open(points, coords, skip_invalid)
        return classify(view, request.stream(source), source.single, column, weights, ties, probabilities)

    def regress(
        self,
        points: Any,
        column: str,
        k: int = 5,
        *,
        weights: str = "uniform",
        p: float = 2,
        max_distance: Any = math.inf,
        eps: float = 0,
        coords: Any = None,
        skip_invalid: bool = False,
        where: Where = None,
        axes: Axes = None,
        workers: int | None = None,
    ) -> np.ndarray:
        """Predict `column` as the mean over the `k` nearest points. The result is masked where none has a value."""
        from kdstore.query.predictions import regress

        view = self._view
        request = nearest_request(along(view, axes), k, p, max_distance, eps, where, workers)
        source = request.open(points, coords, skip_invalid)
        return regress(view, request.stream(source), source.single, column, weights)

    def get(self, ids: Any) -> Records:
        """Return the rows with these ids. Raises a `KeyError` if one isn't live."""
        view = self._view
        records = Records(view, options.id_array(ids))
        view.require_live(records.ids.reshape(-1), records._held)
        return records

    def iter_records(self, *, where: Where = None) -> Iterator[Records]:
        """Yield every live row in id order, in pieces of bounded size."""
        return _in_pieces(scan(self._view, where))


def _in_pieces[Result: Records](results: Iterable[Result], queries: QueryTable | None = None) -> Iterator[Result]:
    """Cut results that are bounded in hits into pieces that are bounded in bytes, whichever columns are read."""
    return (piece for result in results for piece in result._asked_by(queries).pieces())


def views_along(index: Searches, other: Searches | None, axes: Axes) -> tuple[View, View | None]:
    if other is not None and not isinstance(other, Searches):
        raise InputError(f"other must be an Index, not {type(other).__name__}; build(None, points) makes one")
    return along(index._view, axes), None if other is None else along(other._view, axes)
