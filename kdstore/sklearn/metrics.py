"""How each metric's rows are held in an index, and how the index's distances become the metric's."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kdstore.errors import InputError
from kdstore.index import Index
from kdstore.space.sphere import EARTH_RADIUS

Columns = dict[str, np.ndarray]
LENGTH = "cosine_length"  # the column of each row's length, which marks an index of directions
UNNAMED_ANGLES = ("haversine_lat", "haversine_lon")
MARGIN = 1 + 1e-14  # more than a distance can change by on its way to the index's terms and back
FAR = 8.0  # where, along the first axis, a row with no direction is kept


def live_ids(index: Index) -> np.ndarray:
    if len(index) == index.next_id:
        return np.arange(len(index))
    return np.concatenate([np.empty(0, np.int64), *(rows.ids for rows in index.iter_records())])


class RowForm:
    """Rows as they are given, for the Minkowski metrics."""

    space = "flat"
    description = "plain coordinates, for the Minkowski metrics"

    def rows(self, X: np.ndarray, names: Sequence[str] | None) -> tuple[dict[str, Any], Columns]:
        """Return the `points` and `coords` that give rows to the index, and the columns to store with them."""
        if names is None:
            return {"points": X}, {}
        return {"points": dict(zip(names, X.T, strict=True)), "coords": list(names)}, {}

    def bare_rows(self, X: np.ndarray, index: Index) -> tuple[dict[str, Any], Columns]:
        """Return the same for an index that exists, whose features are in the same order."""
        return self.rows(X, None)

    def as_queries(self, points: Any) -> Any:
        """Return the queries for rows that are in their stored form, which may be changed in place."""
        return points

    def nearest(
        self, index: Index, queries: dict[str, Any] | None, k: int, **search: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return (distances, ids) for the queries, or with None for each stored row, itself excluded."""
        distances, ids = index.self_nearest(k, **search) if queries is None else index.nearest(k=k, **queries, **search)
        return self.distances(distances), ids

    def keeps_order(self, radius: np.ndarray) -> bool:
        """Return whether the index's order by distance is the metric's, for all that is within `radius`."""
        return True

    def reach(self, radius: np.ndarray) -> np.ndarray:
        """Return a radius for the index that takes in all that is within `radius`, and perhaps more."""
        return radius

    def distances(self, measured: np.ndarray) -> np.ndarray:
        return measured


class Directions(RowForm):
    """Rows of length 1, between which the cosine distance is half the squared Euclidean one.

    A row of zeros is 1 away from every row, even another of zeros, and no place is. So it is stored at `FAR` and
    queried from `-FAR`, and any distance too long for the unit sphere stands for 1.
    """

    description = "directions, for metric='cosine'"

    def rows(self, X: np.ndarray, names: Sequence[str] | None) -> tuple[dict[str, Any], Columns]:
        X = X.astype(np.float64)
        largest = np.abs(X).max(axis=1)
        is_zero = largest == 0
        X /= (largest + is_zero)[:, None]  # so that no square overflows or underflows
        lengths = np.sqrt(np.einsum("ij,ij->i", X, X))
        X /= (lengths + is_zero)[:, None]
        X[is_zero, 0] = FAR
        return super().rows(X, names)[0], {LENGTH: lengths * largest}

    def as_queries(self, points: Any) -> Any:
        points[points[:, 0] == FAR, 0] = -FAR
        return points

    def nearest(
        self, index: Index, queries: dict[str, Any] | None, k: int, **search: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        at_far = index.nearest([FAR] + [0.0] * (index.dim - 1), k + 1, max_distance=0)
        if not len(zeros := at_far.ids[at_far.found]):
            return super().nearest(index, queries, k, **search)
        # The index ranks rows of zeros last, so the first few are put in again where they belong.
        own = index.get(live_ids(index)) if queries is None else None
        queries = queries if own is None else {"points": self.as_queries(own.points)}
        distances, ids = super().nearest(index, queries, k + (own is not None), **search)
        distances[np.isin(ids, zeros)] = math.inf
        distances = np.hstack([distances, np.ones((len(ids), len(zeros)))])
        ids = np.hstack([ids, np.tile(zeros, (len(ids), 1))])
        if own is not None:
            distances[ids == own.ids[:, None]] = math.inf
        best = np.lexsort((ids, distances))[:, :k]
        return np.take_along_axis(distances, best, 1), np.take_along_axis(ids, best, 1)

    def keeps_order(self, radius: np.ndarray) -> bool:
        return bool((radius < 1).all())

    def reach(self, radius: np.ndarray) -> np.ndarray:
        return np.where(radius < 1, np.sqrt(2 * radius) * MARGIN, math.inf)

    def distances(self, measured: np.ndarray) -> np.ndarray:
        distances = np.minimum(measured * measured / 2, 2)
        # Rows with no feature in common are exactly 1 apart, too.
        distances[(measured > FAR / 2) | (np.abs(distances - 1) < 2e-15)] = 1
        return distances


class Angles(RowForm):
    """Latitude and longitude in radians, held as places on earth."""

    space = "earth"
    description = "places on earth, for metric='haversine'"

    def rows(self, X: np.ndarray, names: Sequence[str] | None) -> tuple[dict[str, Any], Columns]:
        if X.shape[1] != 2:
            raise InputError(f"metric='haversine' needs 2 features, latitude and longitude, not {X.shape[1]}")
        lat, lon = np.degrees(X.T, dtype=np.float64)
        if (is_past := np.abs(lat) > math.degrees(np.float32(math.pi / 2))).any():  # float32 rounds the pole up
            row = is_past.argmax()
            raise InputError(
                f"row {row} has the latitude {X[row, 0]}, beyond pi/2; metric='haversine' takes latitude "
                "and then longitude, in radians"
            )
        first, second = names or UNNAMED_ANGLES
        points = {first: lat.clip(-90, 90), second: np.fmod(lon, 360)}
        return {"points": points, "coords": {"lat": first, "lon": second}}, {}

    def bare_rows(self, X: np.ndarray, index: Index) -> tuple[dict[str, Any], Columns]:
        return self.rows(X, index.layout.names)

    def reach(self, radius: np.ndarray) -> np.ndarray:
        return radius * (EARTH_RADIUS * MARGIN)

    def distances(self, measured: np.ndarray) -> np.ndarray:
        return measured / EARTH_RADIUS


PLAIN = RowForm()
FORMS = {"cosine": Directions(), "haversine": Angles()}


def form_for(metric: Any) -> RowForm:
    return FORMS.get(metric, PLAIN) if isinstance(metric, str) else PLAIN


def checked_form(metric: Any, index: Index) -> RowForm:
    """Return the form of an index's rows, having checked that it is the metric's."""
    space, place = index.layout.space, index.path or "the index"
    if space not in ("flat", "earth"):
        raise InputError(
            f"estimators need flat space or the earth, but {place} is in the {space} space; query the Index"
        )
    held = FORMS["haversine"] if space == "earth" else FORMS["cosine"] if LENGTH in index.columns else PLAIN
    if held is not form_for(metric):
        raise InputError(f"{place} holds {held.description}; set metric to suit, or fit again for {metric!r}")
    return held
