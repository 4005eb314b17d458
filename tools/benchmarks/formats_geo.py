"""GIS and Arrow formats, in and out, against their own libraries."""

import functools

import geopandas
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pyogrio
import shapely

import kdstore

CRS = "EPSG:32610"
SIZES = {"fast": (2_000, 500_000), "slow": (2_000, 30_000)}  # GDAL takes some microseconds for a row


@functools.cache
def _frame(count):
    rng = np.random.default_rng(0)
    columns = {"height": rng.random(count), "kind": rng.integers(20, size=count), "name": np.arange(count).astype(str)}
    return geopandas.GeoDataFrame(columns, geometry=shapely.points(rng.random((count, 2)) * 1e5), crs=CRS)


def _table(count):
    frame = _frame(count)
    plain = frame.drop(columns="geometry").assign(x=frame.geometry.x, y=frame.geometry.y)
    return pa.Table.from_pandas(plain, preserve_index=False)


def _from_table(table):
    return kdstore.build(None, np.column_stack([table["x"], table["y"]]), values=table.drop_columns(["x", "y"]))


def _from_frame(frame):
    return kdstore.build(None, shapely.get_coordinates(frame.geometry.array), values=frame.drop(columns="geometry"))


def _from_gdal(path):
    table = pyogrio.read_arrow(path)[1]
    points = shapely.get_coordinates(shapely.from_wkb(table.columns[-1]))
    return kdstore.build(None, points, values=table.drop_columns(table.column_names[-1]))


def _same_points(ours, _, theirs):
    np.testing.assert_array_equal(ours.bounds, theirs.bounds)
    assert (len(ours), ours.columns) == (len(theirs), theirs.columns)


def _save_frame(count, path):
    _frame(count).to_file(path, use_arrow=True)


_READERS = {  # by file name: which sizes, how to save it, and the library's way to an index
    "plain.parquet": ("fast", lambda n, path: pq.write_table(_table(n), path), lambda p: _from_table(pq.read_table(p))),
    "folder": (
        "fast",
        lambda n, path: pq.write_to_dataset(_table(n), path, max_rows_per_file=n // 4, row_group_size=n // 4),
        lambda path: _from_table(pq.read_table(path)),
    ),
    "a.feather": (
        "fast",
        lambda n, path: pyarrow.feather.write_feather(_table(n), path),
        lambda path: _from_table(pyarrow.feather.read_table(path)),
    ),
    "a.geoparquet": ("fast", lambda n, p: _frame(n).to_parquet(p), lambda p: _from_frame(geopandas.read_parquet(p))),
    **{f"a.{kind}": ("slow", _save_frame, _from_gdal) for kind in ("gpkg", "shp", "fgb", "geojson")},
}


def reading(bench):
    def race(case, points, peer):
        ours, theirs = functools.partial(kdstore.build, None, points), functools.partial(peer, points)
        bench.race("reading formats", case, 1, ours, {"its library, then build": theirs}, _same_points)

    for name, (sizes, save, peer) in _READERS.items():
        for count in map(bench.size, SIZES[sizes]):
            if bench.wants(case := f"{name.removeprefix('a.')}, {count:,} rows"):
                save(count, path := bench.folder / f"{count}-{name}")
                race(case, path, peer)
    for count in map(bench.size, SIZES["fast"]):
        if bench.wants(case := f"GeoDataFrame, {count:,} rows"):
            race(case, _frame(count), _from_frame)


def writing(bench):
    """The peer fetches the same rows from the index."""

    def by_geopandas(index, path):
        index.get(np.arange(len(index))).to_geopandas().to_parquet(path)

    def by_pyogrio(index, path):
        table = index.get(np.arange(len(index))).to_arrow()
        points = pa.array(shapely.to_wkb(shapely.points(table["x"], table["y"])))
        path.unlink(missing_ok=True)
        table = table.drop_columns(["x", "y"]).append_column("geom", points)
        pyogrio.write_arrow(table, path, geometry_name="geom", geometry_type="Point", crs=CRS)

    for kind, sizes, library, peer, read in [
        ("geoparquet", "fast", "GeoPandas", by_geopandas, geopandas.read_parquet),
        ("gpkg", "slow", "pyogrio", by_pyogrio, geopandas.read_file),
    ]:
        ours, theirs = bench.folder / f"ours.{kind}", bench.folder / f"theirs.{kind}"

        def check(*_, read=read, ours=ours, theirs=theirs):
            assert read(ours).geometry.geom_equals_exact(read(theirs).geometry, 0).all()

        for count in map(bench.size, SIZES[sizes]):
            if bench.wants(case := f"{kind}, {count:,} rows"):
                with bench.stored(_frame(count)) as index:
                    jobs = {library: functools.partial(peer, index, theirs)}
                    bench.race("writing formats", case, 1, functools.partial(index.export, ours), jobs, check)


def heap(bench):
    count = bench.size(SIZES["fast"][1])
    for kind in ("geoparquet", "gpkg"):
        if not bench.wants(f"heap, {kind}"):
            continue
        path, what = bench.folder / f"heap.{kind}", f"{kind}, {count:,} rows"
        bench.stored(_frame(count)).close()
        bench.heap_of_conversion(what, bench.folder / "index.h5", path)
        bench.heap_of_conversion(what, path, bench.folder / "heap.h5")


SUITES = {"formats": [reading, writing, heap]}
