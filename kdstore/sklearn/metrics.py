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


class Form:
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

    def reach(self, radius: np.ndarray) -> np.ndarray:
        """Return a radius for the index that takes in all that is within `radius`, and hardly more."""
        return radius

    def distances(self, measured: np.ndarray) -> np.ndarray:
        return measured


class Directions(Form):
    """Rows of length 1, between which the cosine distance is half the squared Euclidean one."""

    description = "directions, for metric='cosine'"

    def rows(self, X: np.ndarray, names: Sequence[str] | None) -> tuple[dict[str, Any], Columns]:
        X = X.astype(np.float64)
        largest = np.abs(X).max(axis=1)
        if not largest.all():
            raise InputError(f"row {largest.argmin()} is all zeros, so it has no direction for metric='cosine'")
        X /= largest[:, None]  # so that no square overflows or underflows
        lengths = np.sqrt(np.einsum("ij,ij->i", X, X))
        X /= lengths[:, None]
        return super().rows(X, names)[0], {LENGTH: lengths * largest}

    def reach(self, radius: np.ndarray) -> np.ndarray:
        return np.sqrt(2 * radius) * MARGIN

    def distances(self, measured: np.ndarray) -> np.ndarray:
        distances = np.minimum(measured * measured / 2, 2)
        distances[np.abs(distances - 1) < 2e-15] = 1  # rows with no feature in common are exactly 1 apart
        return distances


class Angles(Form):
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


PLAIN = Form()
FORMS = {"cosine": Directions(), "haversine": Angles()}


def form_for(metric: Any) -> Form:
    return FORMS.get(metric, PLAIN) if isinstance(metric, str) else PLAIN


def checked_form(metric: Any, index: Index) -> Form:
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
