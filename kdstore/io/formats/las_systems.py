"""The reference system in a LAS file's records: WKT, or GeoTIFF keys.

laspy reads only the two keys that hold a horizontal EPSG code. It would lose units and heights, and take a
user-defined projection for its datum.
"""

import base64
import contextlib
import functools
import hashlib
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from kdstore.common.messages import show
from kdstore.errors import InputError
from kdstore.io.systems import System, system_of

Record = tuple[str, int, str]  # user id, record id, and data in base64
Keys = dict[int, float]

PROJECTION, WKT = "LASF_Projection", 2112
_LIBLAS = "liblas"  # repeats the keys as WKT
_KEYS, _DOUBLES = 34735, 34736
_MODEL, _GEODETIC, _DATUM, _ANGLE_UNIT, _SEMI_MAJOR, _FLATTENING = 1024, 2048, 2050, 2054, 2057, 2059
_PROJECTED, _UNIT, _UNIT_SIZE, _VERTICAL, _VERTICAL_DATUM, _VERTICAL_UNIT = 3072, 3076, 3077, 4096, 4098, 4099
_PROJECTED_MODEL, _GEOGRAPHIC_MODEL, _USER_DEFINED = 1, 2, 32767
_METRE = {"type": "LinearUnit", "name": "metre", "conversion_factor": 1.0}


class Declaration(NamedTuple):
    system: System | None = None
    in_degrees: bool | None = None  # None if the records don't say
    height_unit: str | None = None
    remark: str = ""  # why a label gave no system


def records_of(header: Any) -> list[Record]:
    """Return a header's records about its reference system, as an index stores them."""
    return [
        (record.user_id, record.record_id, base64.b64encode(data).decode())
        for record in [*header.vlrs, *(header.evlrs or [])]
        if record.user_id == PROJECTION or (record.user_id, record.record_id) == (_LIBLAS, WKT)
        if len(data := _data_of(record)) < 1 << 16
    ]


def _data_of(record: Any) -> bytes:
    """laspy counts the padding after GeoTIFF keys as keys, for which other readers would reject them all."""
    data = bytes(record.record_data_bytes())
    if record.record_id != _KEYS:
        return data
    keys = [data[start : start + 8] for start in range(8, len(data) - 7, 8) if any(data[start : start + 2])]
    return data[:6] + struct.pack("<H", len(keys)) + b"".join(keys)


def declaration_in(records: Sequence[Sequence[Any]], may_be_degrees: bool) -> Declaration:
    """Return what the records declare, of coordinates that may be too large for degrees."""
    return _declaration(tuple(map(tuple, records)), may_be_degrees) if records else Declaration()


@functools.lru_cache
def _declaration(records: tuple[Record, ...], may_be_degrees: bool) -> Declaration:
    import pyproj

    data = {(user, number): base64.b64decode(text) for user, number, text in records}
    wkt, spare_wkt = (
        data.get((user, WKT), b"").decode(errors="replace").strip("\0'\" \r\n") for user in (PROJECTION, _LIBLAS)
    )
    keys = _keys(data.get((PROJECTION, _KEYS), b""), data.get((PROJECTION, _DOUBLES), b""))
    is_projected = keys.get(_MODEL) == _PROJECTED_MODEL or (_MODEL not in keys and _PROJECTED in keys)
    is_angular = may_be_degrees and not is_projected and keys.get(_MODEL, _GEOGRAPHIC_MODEL) == _GEOGRAPHIC_MODEL
    crs = _from_wkt(wkt) or _from_codes(keys, is_angular) or _from_wkt(spare_wkt) or _user_defined(keys, is_angular)
    vertical, remark = _vertical(keys), ""
    if crs is not None and crs.is_geographic and not may_be_degrees:
        remark, crs = f"labelled {show(crs.name)} but not in degrees, so its system is unknown", None
    elif crs is None and _GEODETIC in keys and not is_angular:
        remark = "labelled with its datum alone, so its system is unknown"
    if crs is None:
        height_unit = system_of(_local("", _METRE, vertical)).height_unit if vertical else None
        if wkt and not remark:
            raise InputError(f"the reference system {show(wkt)} can't be read; declare the right one with crs (--crs)")
        return Declaration(None, is_angular if remark or _MODEL in keys else None, height_unit, remark)
    if vertical and len(crs.axis_info) == 2:
        crs = pyproj.crs.CompoundCRS(f"{crs.name} + {vertical['name']}", [crs, vertical])
    system = system_of(crs)
    return Declaration(system, system.is_geographic, system.height_unit)


def _keys(directory: bytes, doubles: bytes) -> Keys:
    """Return the keys that hold a number. Zero as a code means "undefined"."""
    keys: Keys = {}
    for key, place, _, value in struct.iter_unpack("<4H", directory[8 : len(directory) // 8 * 8]):
        if place == _DOUBLES and 8 * value + 8 <= len(doubles):
            [keys[key]] = struct.unpack_from("<d", doubles, 8 * value)
        elif place == 0 and value:
            keys[key] = value
    return keys


def _from_wkt(text: str) -> Any:
    import pyproj

    with contextlib.suppress(pyproj.exceptions.CRSError):
        if text and len((crs := pyproj.CRS.from_wkt(text)).axis_info) >= 2:
            return crs
    return None


def _by_code(kind: Any, code: float | None) -> Any:
    """Return pyproj's object of that `kind` for an EPSG code, if it is one."""
    import pyproj

    with contextlib.suppress(pyproj.exceptions.CRSError):
        if code and code < _USER_DEFINED:
            return kind.from_epsg(int(code))
    return None


def _unit(code: float | None, category: str = "linear") -> dict[str, Any] | None:
    import pyproj

    units = pyproj.get_units_map("EPSG", category, allow_deprecated=True).values() if code else ()
    found = next((unit for unit in units if int(unit.code) == code and unit.conv_factor), None)
    return found and {"type": f"{category.title()}Unit", "name": found.name, "conversion_factor": found.conv_factor}


def _horizontal_unit(keys: Keys) -> dict[str, Any] | None:
    if keys.get(_UNIT) == _USER_DEFINED and keys.get(_UNIT_SIZE, 0) > 0:
        return {**_METRE, "name": "unknown", "conversion_factor": keys[_UNIT_SIZE]}
    return _unit(keys.get(_UNIT))


def _in_unit(crs: Any, unit: dict[str, Any] | None) -> dict[str, Any]:
    """Return a system as PROJJSON. A unit's key outranks its code: surveys in feet often cite the one for metres."""
    definition = crs.to_json_dict()
    if unit is None or abs(crs.axis_info[0].unit_conversion_factor / unit["conversion_factor"] - 1) < 1e-9:
        return definition
    axes = definition["coordinate_system"]
    return {
        **{key: value for key, value in definition.items() if key != "id"},
        "name": f"{crs.name} ({unit['name']})",
        "coordinate_system": {"subtype": axes["subtype"], "axis": [{**axis, "unit": unit} for axis in axes["axis"]]},
    }


def _from_codes(keys: Keys, is_angular: bool) -> Any:
    import pyproj

    projected = None if is_angular else _by_code(pyproj.CRS, keys.get(_PROJECTED))
    if projected and projected.is_projected:
        return projected if projected.is_compound else pyproj.CRS(_in_unit(projected, _horizontal_unit(keys)))
    geodetic = _by_code(pyproj.CRS, keys.get(_GEODETIC))
    if geodetic and (geodetic.is_geographic if is_angular else geodetic.is_geocentric):
        return geodetic
    return None


def _user_defined(keys: Keys, is_angular: bool) -> Any:
    """Return a stand-in that has the keys' units, and equals only that of the same keys."""
    import pyproj

    defining = sorted((key, f"{value + 0.0:.10g}") for key, value in keys.items() if _GEODETIC <= key < _VERTICAL)
    name = f"user-defined {hashlib.sha256(repr(defining).encode()).hexdigest()[:8]}"
    if not is_angular:
        says_more = any(_PROJECTED <= key < _VERTICAL and value != _USER_DEFINED for key, value in keys.items())
        return _local(name, _horizontal_unit(keys) or _METRE) if says_more else None
    if all(value == f"{_USER_DEFINED}" for _, value in defining):
        return None
    if datum := _by_code(pyproj.crs.Datum, keys.get(_DATUM)):
        with contextlib.suppress(pyproj.exceptions.CRSError):
            return pyproj.CRS(pyproj.crs.GeographicCRS(name, datum))
    size = (_unit(keys.get(_ANGLE_UNIT), "angular") or {}).get("conversion_factor", 0.0174532925199433)
    shape = f'SPHEROID["unknown",{keys.get(_SEMI_MAJOR, 6378137)},{keys.get(_FLATTENING, 298.257223563)}]'
    return _from_wkt(f'GEOGCS["{name}",DATUM["{name}",{shape}],PRIMEM["Greenwich",0],UNIT["unknown",{size}]]')


def _local(name: str, unit: dict[str, Any], vertical: dict[str, Any] | None = None) -> Any:
    import pyproj

    length = f'UNIT["{unit["name"]}",{unit["conversion_factor"]!r}]'
    crs = pyproj.CRS(f'LOCAL_CS["{name}",LOCAL_DATUM["{name}",32767],{length},AXIS["X",EAST],AXIS["Y",NORTH]]')
    return pyproj.crs.CompoundCRS(name, [crs, vertical]) if vertical else crs


def _vertical(keys: Keys) -> dict[str, Any] | None:
    """Return the system of the heights as PROJJSON, if the keys give it or its unit."""
    import pyproj

    code, unit = keys.get(_VERTICAL), _unit(keys.get(_VERTICAL_UNIT))
    if (crs := _by_code(pyproj.CRS, code)) and len(crs.axis_info) == 1:
        return _in_unit(crs, unit)
    if unit is None:
        return None
    # GeoTIFF 1.0 listed the codes of datums as those of systems.
    datums = (_by_code(pyproj.crs.Datum, some) for some in (keys.get(_VERTICAL_DATUM), code))
    name = next((datum.name for datum in datums if datum and "Vertical" in datum.type_name), "unknown")
    axis = {"name": "Gravity-related height", "abbreviation": "H", "direction": "up", "unit": unit}
    return {
        "type": "VerticalCRS",
        "name": f"{name} height ({unit['name']})",
        "datum": {"type": "VerticalReferenceFrame", "name": name},
        "coordinate_system": {"subtype": "vertical", "axis": [axis]},
    }


def fits_degrees(extents: Sequence[Sequence[float] | None]) -> bool:
    return all(max(map(abs, extent or [0])) <= limit for extent, limit in zip(extents, (360, 90), strict=False))


def has_steps_of_degrees(scales: Sequence[float]) -> bool:
    """Only degrees need steps so much finer across than up."""
    across = max(scales[:2])
    return bool(across <= 1.01e-6 and scales[2] >= 99 * across)
