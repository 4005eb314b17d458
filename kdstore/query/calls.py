"""The queries of an `Index`.

They share these arguments:

- `points`: an array, a table, a file, chunks of those, or one point. `coords` names a table's coordinates.
- `skip_invalid`: a query with a missing or impossible coordinate finds nothing, instead of being refused.
- `p`: the Minkowski exponent, from 1 to `inf`.
- `where`: an expression on columns, coordinates and `id`, or a bool for each id. Only points that pass are found.
- `workers`: threads to use; by default, every core that the process may use.
"""

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, SupportsFloat, TypeVar

import numpy as np

from kdstore.common import options
from kdstore.errors import InputError
from kdstore.filter.selection import Where
from kdstore.query.inspection import scan
from kdstore.query.nearest import NearestRequest
from kdstore.query.pairs import PairsRequest
from kdstore.query.prepared import PLAIN, answer_ball, answer_box, answer_nearest, is_plain
from kdstore.query.ranges import RangeRequest
from kdstore.reading import read_queries
from kdstore.results import Matches, Neighbors, Pairs, Records
from kdstore.view import Handle, View

if TYPE_CHECKING:
    from kdstore.query.predictions import Prediction

Distance = float | str | SupportsFloat  # a string such as "25km", or a quantity, if the index has a unit
Result = TypeVar("Result", bound=Records)


class Searches(Handle):
    def nearest(
        self,
        points: Any,
        k: int = 1,
        *,
        p: float = 2,
        max_distance: Distance = math.inf,
        eps: float = 0,
        coords: Any = None,
        skip_invalid: bool = False,
        where: Where = None,
        workers: int | None = None,
    ) -> Neighbors:
        """Find the `k` nearest points to each query. Each distance is at most `1 + eps` times the true one."""
        view = self._view
        if (
            is_plain(coords, skip_invalid, where, workers)
            and type(k) is int
            and type(p) in PLAIN
            and type(max_distance) in PLAIN
            and type(eps) in PLAIN
            and not eps
            and (found := answer_nearest(view, points, k, p, max_distance, where)) is not None
        ):
            return found
        return NearestRequest(view, k, p, max_distance, eps, where, workers).answer(
            read_queries(view, points, coords, skip_invalid)
        )

    def iter_nearest(
        self,
        points: Any,
        k: int = 1,
        *,
        p: float = 2,
        max_distance: Distance = math.inf,
        eps: float = 0,
        coords: Any = None,
        skip_invalid: bool = False,
        where: Where = None,
        workers: int | None = None,
    ) -> Iterator[Neighbors]:
        """Like `nearest`, in pieces of bounded size, reading the queries as it goes."""
        view = self._view
        request = NearestRequest(view, k, p, max_distance, eps, where, workers)
        return _in_pieces(request.stream(read_queries(view, points, coords, skip_invalid)))

    def self_nearest(
        self,
        k: int = 1,
        *,
        p: float = 2,
        max_distance: Distance = math.inf,
        eps: float = 0,
        where: Where = None,
        workers: int | None = None,
    ) -> Neighbors:
        """Find the `k` nearest other points to each live point, in id order. `where` limits only the neighbours."""
        return NearestRequest(self._view, k, p, max_distance, eps, where, workers).answer_own()

    def iter_self_nearest(
        self,
        k: int = 1,
        *,
        p: float = 2,
        max_distance: Distance = math.inf,
        eps: float = 0,
        where: Where = None,
        workers: int | None = None,
    ) -> Iterator[Neighbors]:
        """Like `self_nearest`, in pieces of bounded size, in any order."""
        return _in_pieces(NearestRequest(self._view, k, p, max_distance, eps, where, workers).stream_own())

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
        workers: int | None = None,
    ) -> Matches:
        """Find the points within `radius`, one value or one per query. `sort` orders by distance, then id."""
        if is_plain(coords, skip_invalid, where, workers):
            found = answer_ball(self._view, points, radius, p, where, counts=False, sort=sort)
            if found is not None:
                return found._read_with(workers)
        request = RangeRequest(self._view, where, workers, sort)
        [balls] = request.balls(request.centres(points, coords, radius, skip_invalid), radius, p, whole=True)
        return request.collect(balls, "iter_within or count_within")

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
        workers: int | None = None,
    ) -> Iterator[Matches]:
        """Like `within`, in pieces of bounded size. A query's hits may span pieces, each sorted by itself."""
        request = RangeRequest(self._view, where, workers, sort)
        return _in_pieces(
            request.stream(request.balls(request.centres(points, coords, radius, skip_invalid), radius, p, whole=False))
        )

    def count_within(
        self,
        points: Any,
        radius: Any,
        *,
        p: float = 2,
        coords: Any = None,
        skip_invalid: bool = False,
        where: Where = None,
        workers: int | None = None,
    ) -> np.ndarray:
        """Count the points within `radius` of each query."""
        if is_plain(coords, skip_invalid, where, workers):
            found = answer_ball(self._view, points, radius, p, where, counts=True)
            if found is not None:
                return found
        request = RangeRequest(self._view, where, workers)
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
        workers: int | None = None,
    ) -> Matches:
        """Find the points in one box or many. `inf` leaves a side open, and `sort` orders by id."""
        if is_plain(coords, skip_invalid, where, workers):
            found = answer_box(self._view, low, high, where, counts=False, sort=sort)
            if found is not None:
                return found._read_with(workers)
        request = RangeRequest(self._view, where, workers, sort)
        boxes = request.boxes(request.corners(low, coords, skip_invalid), high, coords, skip_invalid)
        return request.collect(boxes, "iter_in_box or count_in_box")

    def iter_in_box(
        self,
        low: Any,
        high: Any,
        *,
        sort: bool = False,
        coords: Any = None,
        skip_invalid: bool = False,
        where: Where = None,
        workers: int | None = None,
    ) -> Iterator[Matches]:
        """Like `in_box`, in pieces of bounded size. A box's hits may span pieces, each sorted by itself."""
        request = RangeRequest(self._view, where, workers, sort)
        boxes = request.boxes(request.corners(low, coords, skip_invalid), high, coords, skip_invalid)
        return _in_pieces(request.stream([boxes]))

    def count_in_box(
        self,
        low: Any,
        high: Any,
        *,
        coords: Any = None,
        skip_invalid: bool = False,
        where: Where = None,
        workers: int | None = None,
    ) -> np.ndarray:
        """Count the points in each box."""
        if is_plain(coords, skip_invalid, where, workers):
            found = answer_box(self._view, low, high, where, counts=True)
            if found is not None:
                return found
        request = RangeRequest(self._view, where, workers)
        lows = request.corners(low, coords, skip_invalid)
        counts = request.count([request.boxes(lows, high, coords, skip_invalid)])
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
        workers: int | None = None,
    ) -> Pairs:
        """Find each pair within `radius` once, with `left < right`, or each pair of one of ours and one of `other`'s.

        `where` filters our points, and `other_where` the other's. `sort` orders by `left`, then `right`.
        """
        return PairsRequest(self._view, _view_of(other), radius, p, where, other_where, workers, sort).collect()

    def iter_pairs(
        self,
        radius: Distance,
        other: "Searches | None" = None,
        *,
        p: float = 2,
        sort: bool = False,
        where: Where = None,
        other_where: Where = None,
        workers: int | None = None,
    ) -> Iterator[Pairs]:
        """Like `pairs`, in pieces of bounded size, each sorted by itself."""
        return PairsRequest(self._view, _view_of(other), radius, p, where, other_where, workers, sort).stream()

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
        max_distance: Distance = math.inf,
        eps: float = 0,
        coords: Any = None,
        skip_invalid: bool = False,
        where: Where = None,
        workers: int | None = None,
    ) -> "np.ndarray | Prediction":
        """Predict `column` by a vote of the `k` nearest points. The result is masked where nobody votes.

        `weights` is "uniform" or "distance". A tied vote goes to the "smallest" label or to the "nearest".
        With `probabilities`, the result is the named tuple `(labels, classes, probabilities)`.
        """
        from kdstore.query.predictions import classify

        view = self._view
        request, source = (
            NearestRequest(view, k, p, max_distance, eps, where, workers),
            read_queries(view, points, coords, skip_invalid),
        )
        return classify(view, request.stream(source), source.single, column, weights, ties, probabilities)

    def regress(
        self,
        points: Any,
        column: str,
        k: int = 5,
        *,
        weights: str = "uniform",
        p: float = 2,
        max_distance: Distance = math.inf,
        eps: float = 0,
        coords: Any = None,
        skip_invalid: bool = False,
        where: Where = None,
        workers: int | None = None,
    ) -> np.ndarray:
        """Predict `column` as the mean over the `k` nearest points. The result is masked where none has a value."""
        from kdstore.query.predictions import regress

        view = self._view
        request, source = (
            NearestRequest(view, k, p, max_distance, eps, where, workers),
            read_queries(view, points, coords, skip_invalid),
        )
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


def _in_pieces(results: Iterable[Result]) -> Iterator[Result]:
    """Cut results that are bounded in hits into pieces that are bounded in bytes, whichever columns are read."""
    return (piece for result in results for piece in result.pieces())


def _view_of(other: Searches | None) -> View | None:
    if other is not None and not isinstance(other, Searches):
        raise InputError(f"other must be an Index, not {type(other).__name__}; build(None, points) makes one")
    return None if other is None else other._view
