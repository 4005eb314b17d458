"""Small sets of places, and what an index holds of them."""

import geopandas
import shapely

import kdstore

NAMES, LONS, LATS = ["Zürich", "Lima", "Suva"], [8.5, -77.0, 178.25], [47.25, -12.0, -18.0]


def places(crs=4326, geometry=None):
    geometry = shapely.points(LONS, LATS) if geometry is None else geometry
    return geopandas.GeoDataFrame({"name": NAMES[: len(geometry)]}, geometry=geometry, crs=crs)


def built(points, **options):
    return kdstore.build(None, points, **options)


def contents(index):
    """Return the rows by column, without their ids."""
    return index.get(range(len(index))).to_arrow().drop_columns("id").to_pydict()
