"""Answers about neighbourhoods, against the specialists. Both sides start from an array, so our build is included.

pgeof, dbscan and Open3D choose their own threads, so those cases run on all the cores.
"""

import functools
import importlib.util
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import scipy.spatial
import sklearn.metrics
import sklearn.neighbors

import kdstore
from benchmarks import inputs
from benchmarks.harness import KDSTORE, run_process, run_script, timed
from kdstore.space.sphere import EARTH_RADIUS
from kdstore.system.limits import usable_cores


def _scans(bench):
    for name, pattern in [("scan", "lone-star.laz"), ("tiles", "tiles/*.laz")]:
        if (points := inputs.scan(bench, pattern)) is not None:
            yield name, points[: bench.size(len(points))]


def _towns():
    found = inputs.towns()
    return {"lat": found["latitude"], "lon": found["longitude"]}, found["population"]


def _vectors(places):
    return inputs.unit_vectors(np.column_stack(list(places.values())))


def _chord(metres):
    return 2 * np.sin(metres / EARTH_RADIUS / 2)


def _ours(points, threads, method, *arguments, building=None, **options):
    def job():
        index = kdstore.build(None, points, workers=threads, **building or {})
        return getattr(index, method)(*arguments, workers=threads, **options)

    return job


def _has(module):
    if not (found := importlib.util.find_spec(module)):
        print(f"{module} isn't installed, so its cases are left out")
    return found


def normals(bench):
    """pgeof's nearest neighbours are in float32, so it gets the points about their mean."""
    import pgeof

    def by_knn(points):
        near = (points - points.mean(axis=0)).astype(np.float32)
        ids = pgeof.knn_search(near, near, 16)[0]
        return pgeof.compute_features(near, ids.reshape(-1), np.arange(0, ids.size + 1, 16, dtype=np.uint32))[:, 4:7]

    def check(ours, peer, theirs):
        is_clear = (ours.counts > 5) & (ours.planarity > 0.2)
        assert np.mean(np.abs((ours.normals * theirs).sum(axis=1))[is_clear] > 0.999) > 0.98, peer

    threads, ids = usable_cores(), [getattr(pgeof.EFeatureID, f"Normal_{axis}") for axis in "xyz"]
    for name, points in _scans(bench):
        if bench.wants(case := f"normals, {name}, k=16"):
            ours = _ours(points, threads, "local_shape", k=16)
            bench.race("normals", case, threads, ours, {"pgeof": functools.partial(by_knn, points)}, check)
        if bench.wants(case := f"normals, {name}, r=1 m"):
            points = points[:: 4 if name == "scan" else 1].copy()  # which is so dense that the peers take minutes
            peers = {"pgeof": functools.partial(pgeof.compute_features_selected, points, 1.0, 50_000, ids)}
            if _has("jakteristics"):
                from jakteristics import compute_features

                peers["jakteristics"] = functools.partial(
                    compute_features, points, 1.0, num_threads=threads, feature_names=["nx", "ny", "nz"]
                )
            bench.race("normals", case, threads, _ours(points, threads, "local_shape", radius=1), peers, check)


def outliers(bench):
    """The points whose mean distance to their 20 nearest, themselves included, is within two deviations."""
    if not bench.wants("outliers") or not _has("open3d"):
        return
    import open3d

    threads = usable_cores()
    for name, points in _scans(bench):
        cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(points))

        def ours(points=points):
            means = _ours(points, threads, "aggregate", None, "distance", "mean", k=20)()
            return np.flatnonzero(means < means.mean() + 2 * means.std(ddof=1))

        peers = {"Open3D": functools.partial(cloud.remove_statistical_outlier, 20, 2.0)}
        bench.race(
            "outliers", name, threads, ours, peers, lambda kept, _, theirs: np.testing.assert_equal(kept, theirs[1])
        )


def clusters(bench):
    """On earth the peer gets unit vectors, which NumPy makes for it."""
    import dbscan

    def check(ours, _, theirs):
        """It isn't quite exact: at 10 km it misses 30 core points that scikit-learn and kdstore both find."""
        labels, is_core = theirs
        assert np.mean((ours < 0) == (labels < 0)) > 0.999
        assert sklearn.metrics.adjusted_rand_score(ours[is_core], labels[is_core]) > 0.99

    threads, (places, _) = usable_cores(), _towns()
    for km in (10, 50):
        if bench.wants(case := f"cluster, towns at {km} km"):
            peers = {"dbscan": lambda km=km: dbscan.DBSCAN(_vectors(places), _chord(km * 1000), 5)}
            bench.race("cluster", case, threads, _ours(places, threads, "cluster", km * 1000, 5), peers, check)
    for name, points in _scans(bench):
        for radius in {"scan": (0.0501, 0.5001), "tiles": (0.5001, 2.0001)}[name]:
            if bench.wants(case := f"cluster, {name} at {radius:.2g} m"):
                peers = {"dbscan": functools.partial(dbscan.DBSCAN, points, radius, 10)}
                bench.race("cluster", case, threads, _ours(points, threads, "cluster", radius, 10), peers, check)


def pair_counts(bench):
    """Corrfunc counts each pair twice."""
    if not bench.wants("count_pairs") or not _has("Corrfunc"):
        return
    from Corrfunc.theory import DD

    for name, points, edges in [
        ("uniform 1M, log bins to 0.03", inputs.uniform(bench.size(1_000_000), 3), np.geomspace(1e-4, 0.03, 21)),
        ("uniform 200k, even bins to 0.1", inputs.uniform(bench.size(200_000), 3), np.linspace(1e-3, 0.1, 21)),
        ("clusters 200k, log bins to 0.05", inputs.clusters(bench.size(200_000), 3) % 1, np.geomspace(1e-4, 0.05, 21)),
    ]:
        weights, axes = inputs.uniform(len(points), 1, seed=2)[:, 0], points.T.copy()

        def check(ours, _, theirs):
            np.testing.assert_allclose(2 * ours, theirs["npairs"] * theirs["weightavg"], rtol=1e-6)

        for threads in bench.threads:
            ours = _ours(
                points, threads, "count_pairs", edges, weights="w", building={"values": {"w": weights}, "period": 1}
            )
            job = functools.partial(
                DD, 1, threads, edges, *axes, weights1=weights, weight_type="pair_product", boxsize=1.0
            )
            bench.race("count_pairs", name, threads, ours, {"Corrfunc": job}, check)


def densities(bench):
    """scikit-learn has no threads. It is slow, so the queries are few."""
    if not bench.wants("density"):
        return
    places, _ = _towns()
    sets = [("towns as a plane", np.column_stack(list(places.values())), 0.25), *((*own, 0.3) for own in _scans(bench))]
    sets.append(("uniform 2-D, 200k, wide", inputs.uniform(bench.size(200_000), 2), 0.1))
    for name, points, bandwidth in sets:
        queries = points[:: len(points) // bench.size(1000 if "wide" in name else 10_000)] + bandwidth / 10
        for kernel, rtol in [("gaussian", 1e-6), ("gaussian", 1e-2), ("epanechnikov", 1e-6)]:
            model = sklearn.neighbors.KernelDensity(bandwidth=bandwidth, kernel=kernel, rtol=rtol)
            peers = {
                "scikit-learn": lambda model=model, points=points, queries=queries: model.fit(points).score_samples(
                    queries
                )
            }

            def check(ours, _, theirs, rtol=rtol):
                np.testing.assert_allclose(ours, np.exp(theirs), rtol=3 * rtol + 1e-5)

            ours = _ours(points, 1, "density", queries, bandwidth, kernel=kernel, rtol=rtol)
            bench.race("density", f"{name}, {kernel}, rtol={rtol:g}", 1, ours, peers, check)


def sums(bench):
    if not bench.wants("sums"):
        return
    places, population = _towns()
    sets = [("towns", places, places, population, (10_000, 50_000, 500_000))]
    sets += [(name, points, points[::4].copy(), points[:, 2], (0.2, 1)) for name, points in _scans(bench)]
    for name, points, queries, values, radii in sets:
        index = bench.stored(points, values={"value": values})
        for radius in radii:
            counting = functools.partial(index.count_within, queries, radius, workers=1)
            summing = functools.partial(index.aggregate, queries, "value", "sum", radius=radius, workers=1)
            first = index.within(index.get([0]), radius)["value"].sum()
            np.testing.assert_allclose(summing()[0], first, rtol=1e-12)
            count, total = (min(timed(job)[0] for _ in range(5)) for job in (counting, summing))
            bench.figure(f"a sum within {radius:,} m, {name}", total / count, "x the time of counting")


def thinning(bench):
    def loop(points, radius):
        tree, is_covered, kept = scipy.spatial.KDTree(points), np.zeros(len(points), bool), []
        for row, point in enumerate(points):
            if not is_covered[row]:
                kept.append(row)
                is_covered[tree.query_ball_point(point, radius)] = True
        return kept

    for name, points in _scans(bench):
        for radius in {"scan": (0.0501, 0.2001), "tiles": (0.3001, 1.0001)}[name]:
            if bench.wants(case := f"thin, {name} at {radius:.2g} m"):
                peers = {"a loop on SciPy": functools.partial(loop, points, radius)}
                bench.race(
                    "thin",
                    case,
                    1,
                    _ours(points, 1, "thin", radius),
                    peers,
                    lambda ids, _, kept: np.testing.assert_equal(ids, kept),
                )


HEAP = """
import json, sys, time, kdstore
from benchmarks.harness import HeapWatch
path, memory, method, arguments, options = *sys.argv[1:4], *map(json.loads, sys.argv[4:])
getattr(kdstore.build(None, kdstore.open(path).sample(70_000)), method)(*arguments, **options)  # imports and links
index, before, start = kdstore.open(path, "r+", memory=memory), HeapWatch.now(), time.perf_counter()
with HeapWatch() as heap:
    result = getattr(index, method)(*arguments, **options)
print(time.perf_counter() - start, max(heap.peak, heap.now()) - before)
"""


def _time_and_heap(path, memory, method, *arguments, **options):
    return map(float, run_script(HEAP, path, memory, method, json.dumps(arguments), json.dumps(options)).split())


def _terrain(bench, count):
    """Store rolling ground with ten points to a square metre, in random order."""

    def chunks():
        for seed in range(0, count, 1_000_000):
            x, y = inputs.uniform(min(count - seed, 1_000_000), 2, seed).T * (count / 10) ** 0.5
            yield {"x": x, "y": y, "z": 5 * np.sin(x / 40) * np.cos(y / 25), "value": x % 7}

    return bench.stored(chunks(), "terrain.h5")


def heap(bench):
    if not bench.wants("heap"):
        return
    index = _terrain(bench, count := bench.size(10_000_000))
    for method, *arguments in [("cluster", 0.3, 4), ("cluster", 10, 4), ("thin", 0.01), ("thin", 10)]:
        _, megabytes = _time_and_heap(index.path, "1GB", method, *arguments)
        bench.figure(
            f"heap added by {method} at {arguments[0]} m on 10M points", megabytes * 1e6 / count, "bytes a point"
        )


def storing(bench):
    for millions in (10, 100):
        index = _terrain(bench, count := bench.size(millions * 1_000_000))
        for name, method, arguments, options in [
            ("normals, k=16", "local_shape", [], {"k": 16, "store": ["normals"]}),
            ("a mean within 1 m", "aggregate", [None, "value", "mean"], {"radius": 1, "store": "mean"}),
        ]:
            seconds, megabytes = _time_and_heap(index.path, "512MB", method, *arguments, **options)
            bench.figure(f"store {name}, {millions}M points", seconds / count * 1e9, "ns a point")
            bench.figure("heap added by that, with memory=512MB", megabytes, "MB")
        index.refresh()
        some = index.sample(1000)
        np.testing.assert_allclose(some["mean"], index.aggregate(some.points, "value", "mean", radius=1), rtol=1e-12)
        np.testing.assert_allclose(some["normal_z"], index.local_shape(some.points, k=16).normals[:, 2], atol=1e-9)


def commands(bench):
    if not bench.wants("commands"):
        return
    output = bench.folder / "answers.parquet"
    for count in (1000, bench.size(1_000_000)):
        index = _terrain(bench, count)
        for command, *arguments, expected in [
            ("aggregate", "value", "mean", "--self", "-k", 8, lambda own: own.aggregate(None, "value", "mean", k=8)),
            ("density", "--self", "--bandwidth", 0.3, lambda index: index.density(None, 0.3)),
            ("shape", "--self", "-k", 16, lambda index: index.local_shape(k=16).verticality),
            ("count-pairs", "--edges", "0,0.5,1", lambda index: index.count_pairs([0, 0.5, 1])),
            ("cluster", "--radius", 0.3, lambda index: index.cluster(0.3)),
            ("thin", "--radius", 1, "--columns", "", lambda index: index.thin(1)),
        ]:
            job = functools.partial(run_process, *KDSTORE, command, index.path, *arguments, "-o", output)
            bench.figure(
                f"kdstore {command}, {count:,} points, whole process", min(timed(job)[0] for _ in range(2)), "s"
            )
            np.testing.assert_allclose(pa.parquet.read_table(output).columns[-1], expected(index), rtol=1e-9)


SUITES = {
    "answers": [normals, outliers, clusters, pair_counts, densities, sums, thinning, heap, commands],
    "answer-scale": [storing],
}
