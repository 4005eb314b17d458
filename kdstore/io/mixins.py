"""Astropy's special columns as plain ones: positions, times and short vectors. Numbers keep their units."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from kdstore.common.messages import show
from kdstore.common.names import fold, unclashed
from kdstore.common.units import is_astropy
from kdstore.errors import InputError

LONGEST_VECTOR = 64  # that becomes a column for each element. Longer ones are spectra or images, and are refused
# Frames that stand still against ICRS. The others depend on an observer, or on tables of the earth's rotation.
_FIXED_FRAMES = ("icrs", "fk5", "fk4", "fk4noeterms", "galactic", "supergalactic", "galactocentric")
_FIXED_ECLIPTICS = ("barycentricmeanecliptic", "barycentrictrueecliptic")
_FIRST_YEAR, _LAST_YEAR = 1678, 2261  # of times in nanoseconds


@contextlib.contextmanager
def offline() -> Iterator[None]:
    """Keep astropy to the tables that it came with. It would fetch leap seconds and the earth's rotation."""
    from astropy.utils import data, iers

    with iers.conf.set_temp("auto_download", False), data.conf.set_temp("allow_internet", False):
        yield


def plain_columns(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Return columns with each special one replaced. A position's parts get its name as a prefix if it has a rival."""
    plain: dict[str, Any] = {}
    positions = {name: parts for name, column in columns.items() if (parts := _position_parts(column))}
    for name, column in columns.items():
        if is_astropy(column, "Time"):
            plain[name] = _timestamps(name, column)
        elif is_astropy(column, "TimeDelta"):
            plain[name] = column.to("s")
        elif name in positions:
            parts = positions[name]
            taken = {fold(other) for other in (*columns, *plain) if other != name}
            prefix = f"{name}_" if len(positions) > 1 or taken & set(list(parts)[:2]) else ""
            plain |= {unclashed(prefix + part, taken, f"{name}_"): values for part, values in parts.items()}
        else:
            plain |= elements(name, column, columns) if is_astropy(column, "BaseColumn", "Quantity") else {name: column}
    return plain


def elements(name: str, column: Any, taken: Mapping[str, Any]) -> dict[str, Any]:
    """Return a column of short vectors as name_0, name_1, ..., and any other as it is."""
    if column.ndim != 2 or not 0 < column.shape[1] <= LONGEST_VECTOR:
        return {name: column}
    return {unclashed(f"{name}_{place}", taken): column[:, place] for place in range(column.shape[1])}


def _position_parts(column: Any) -> dict[str, Any]:
    if is_astropy(column, "EarthLocation"):
        lon, lat, height = column.to_geodetic("WGS84")
        return {"lat": lat, "lon": lon, "height": height}
    return _sky_parts(column) if is_astropy(column, "SkyCoord", "BaseCoordinateFrame") else {}


def _sky_parts(position: Any) -> dict[str, Any]:
    """Return ICRS positions, with whatever distances and motions they have."""
    from astropy.coordinates import ICRS

    frame = getattr(position, "frame", position)
    if not frame.has_data:
        raise InputError(f"the {frame.name} frame holds no positions")
    if frame.name not in (*_FIXED_FRAMES, *_FIXED_ECLIPTICS):
        raise InputError(f"positions in the {frame.name} frame aren't fixed on the sky; pass SkyCoord(...).icrs")
    icrs = frame
    if frame.name != "icrs":
        with offline():
            icrs = frame.transform_to(ICRS())
    # Angles are taken as they were given where they can be, since a way through x, y, z would round them.
    angles = icrs.data if hasattr(icrs.data, "lat") else icrs.spherical
    parts = {"ra": angles.lon, "dec": angles.lat}
    if hasattr(angles, "distance") and angles.distance.unit != "":
        parts["distance"] = angles.distance
    if (motion := frame.data.differentials.get("s")) is not None:
        icrs = icrs.replicate(representation_type="spherical", differential_type="sphericalcoslat")
        names = [] if is_astropy(motion, "RadialDifferential") else ["pm_ra_cosdec", "pm_dec"]
        is_across = is_astropy(motion, "UnitSphericalDifferential", "UnitSphericalCosLatDifferential")
        names += [] if is_across else ["radial_velocity"]
        parts |= {name: getattr(icrs, name) for name in names}
    return parts


def _timestamps(name: str, times: Any) -> Any:
    """Return times as Arrow's, in UTC. Those on a local scale have no zone."""
    import pyarrow as pa

    from kdstore.common.arrow import from_numpy

    if times.ndim > 1:
        raise InputError(f"column {show(name)} has several times in each row; make a column of each")
    kind = pa.timestamp("ns", None if times.scale == "local" else "UTC")
    missing = np.atleast_1d(times.mask)
    stamps = np.full(len(missing), "NaT", "M8[ns]")
    if not missing.all():
        known = times.reshape(-1)[~missing].unmasked
        with offline():
            parts = (known.utc if kind.tz else known).ymdhms
        if ((parts["year"] < _FIRST_YEAR) | (parts["year"] > _LAST_YEAR) | (parts["second"] >= 60)).any():
            raise InputError(
                f"column {show(name)} has a leap second or a time outside the years {_FIRST_YEAR} to {_LAST_YEAR}, "
                "which a datetime can't hold; store its .mjd instead"
            )
        months = ((parts["year"] - 1970) * 12 + parts["month"] - 1).astype("M8[M]")
        minutes = (((parts["day"] - 1) * 24 + parts["hour"]) * 60 + parts["minute"]).astype("m8[m]")
        stamps[~missing] = months + minutes + np.rint(parts["second"] * 1e9).astype("m8[ns]")
    array = from_numpy(stamps).cast(kind)
    return array[0] if times.isscalar else array
