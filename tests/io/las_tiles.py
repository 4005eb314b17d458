"""Small LAS files, made with laspy."""

import struct

import laspy
import numpy as np
import pyproj

POINTS = [[0.5, 1, 2], [3, 4, 5.25], [6, 7, 8]]
FAR = np.add(POINTS, [500_000, 4_000_000, 0])


def cloud(points=FAR, point_format=6, *, crs=None, wkt=None, keys=None, scales=0.01, offsets=0, extra=(), **fields):
    """`keys` are GeoTIFF's, by number."""
    data = laspy.create(point_format=point_format)
    data.header.scales, data.header.offsets = np.full(3, scales, float), np.full(3, offsets, float)
    data.add_extra_dims(list(extra))
    if crs or wkt:
        data.header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(wkt or pyproj.CRS(crs).to_wkt("WKT1_GDAL")))
    if keys:
        doubles = [value for value in keys.values() if isinstance(value, float)]
        entries = [
            (key, 34736, 1, doubles.index(v)) if isinstance(v, float) else (key, 0, 1, v) for key, v in keys.items()
        ]
        directory = np.array([(1, 1, 0, len(keys)), *entries], "<u2")
        data.header.vlrs.append(laspy.VLR("LASF_Projection", 34735, "", directory.tobytes()))
        data.header.vlrs.append(laspy.VLR("LASF_Projection", 34736, "", np.array(doubles, "<f8").tobytes()))
    data.x, data.y, data.z = np.transpose(points)
    for name, values in fields.items():
        data[name] = np.array(values)
    return data


def tile(path, *arguments, **options):
    cloud(*arguments, **options).write(path)
    return path


def patch(path, position, form, value):
    content = bytearray(path.read_bytes())
    struct.pack_into(form, content, position, value)
    path.write_bytes(content)
