"""LAS and LAZ, in and out, beside laspy."""

import functools

import laspy
import numpy as np

import kdstore

FLAGS = ("synthetic", "key_point", "withheld", "overlap")


def _scan(count):
    """Return lines of a scanner over rolling ground."""
    rng, data = np.random.default_rng(0), laspy.create(point_format=6)
    line, step = np.divmod(np.arange(count), 2000)
    data.x, data.y = 770_000 + 0.3 * step + rng.normal(0, 0.05, count), 6_277_000 + 0.3 * line
    data.z = 20 + np.sin(step / 100) + rng.exponential(0.3, count)
    data.intensity, data.classification = rng.integers(2000, size=count), rng.integers(2, 6, count)
    data.gps_time = np.arange(count) * 1e-5
    return data


def _built_from_laspy(path):
    data = laspy.read(path)
    names = list(data.point_format.dimension_names)[3:]
    values = {name: np.asarray(data[name], bool if name in FLAGS else None) for name in names}
    return kdstore.build(None, data.xyz, values=values)


def _written_by_laspy(index, path):
    """The glue that a user would write: take the columns from the index, and fill laspy's fields."""
    rows, data = index.get(np.arange(len(index))), laspy.create(point_format=6)
    for name in ("x", "y", "z", *index.columns):
        values = rows[name]
        setattr(data, name, values.view(np.uint8) if values.dtype == bool else values)
    data.write(path)


def las(bench):
    for count, extension in [(count, end) for count in (50_000, bench.size(1_000_000)) for end in ("las", "laz")]:
        if not bench.wants(case := f"{extension.upper()}, {count:,} points"):
            continue
        source, ours, theirs = (bench.folder / f"{name}.{extension}" for name in ("scan", "ours", "theirs"))
        _scan(count).write(source)

        def same_points(index, _, other):
            np.testing.assert_array_equal(index.get([0, len(other) - 1]).points, other.get([0, len(index) - 1]).points)

        def same_records(*_, ours=ours, theirs=theirs):
            np.testing.assert_array_equal(laspy.read(ours).points.array, laspy.read(theirs).points.array)

        threads, index = max(bench.threads), bench.stored(source)
        peers = {"laspy, then build": functools.partial(_built_from_laspy, source)}
        bench.race("reading formats", case, threads, functools.partial(kdstore.build, None, source), peers, same_points)
        peers = {"get, then laspy": functools.partial(_written_by_laspy, index, theirs)}
        bench.race("writing formats", case, threads, functools.partial(index.export, ours), peers, same_records)
        index.close()


def las_heap(bench):
    if bench.wants("LAZ heap"):
        count, (scan, path, out) = bench.size(4_000_000), (bench.folder / name for name in ("a.laz", "a.h5", "b.laz"))
        _scan(count).write(scan)
        for files in [(scan, path), (path, out)]:
            bench.heap_of_conversion(f"LAZ, {count:,} points", *files)


SUITES = {"formats": [las, las_heap]}
