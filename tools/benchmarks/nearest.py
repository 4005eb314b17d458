"""Batch k-nearest-neighbour search."""

import functools

import numpy as np
import scipy.spatial
from threadpoolctl import threadpool_limits

from benchmarks import inputs, peers


def data_sets(bench):
    """Yield (name, a function that makes (points, queries), values of k)."""

    def drawn(make, count, dim, queries=200_000):
        return lambda: (make(bench.size(count), dim), make(bench.size(queries), dim, seed=1))

    yield "uniform 3-D, 10k", drawn(inputs.uniform, 10_000, 3, 10_000), (1, 10)
    yield "uniform 3-D, 1M", drawn(inputs.uniform, 1_000_000, 3), (1, 10, 50, 1000)
    yield "uniform 3-D, 10M", drawn(inputs.uniform, 10_000_000, 3), (1, 10)
    yield "uniform 2-D, 1M", drawn(inputs.uniform, 1_000_000, 2), (1, 5, 30)
    yield "uniform 8-D, 200k", drawn(inputs.uniform, 200_000, 8, 20_000), (1, 10)
    yield "uniform 16-D, 100k", drawn(inputs.uniform, 100_000, 16, 2000), (1, 10)
    yield "clusters 3-D, 1M", drawn(inputs.clusters, 1_000_000, 3), (1, 10, 100)
    yield "clusters 5-D, 300k", drawn(inputs.clusters, 300_000, 5, 50_000), (3, 20)
    yield "track 4-D, 500k", drawn(inputs.spiral, 500_000, 4), (1, 8)
    yield (
        "duplicates 3-D, 1M",
        lambda: (inputs.duplicates(bench.size(10**6), 3), inputs.uniform(bench.size(10**5), 3)),
        (1, 10),
    )
    for name, pattern in [("scan", "lone-star.laz"), ("tiles", "tiles/*.laz")]:
        if (points := inputs.scan(bench, pattern)) is not None:
            yield f"real {name} in file order", lambda p=points: (p, p[: bench.size(400_000)]), (1, 3, 8, 20, 40)
            yield f"real {name}, the other half", lambda p=points: (p[::2].copy(), p[1::2].copy()), (1, 8, 40)
            yield (
                f"real {name} off the surface",
                lambda p=points: (p, inputs.off_surface(p, bench.size(100_000))),
                (1, 8),
            )
    if points is not None:
        yield "real tiles, each point twice", lambda: (np.repeat(points[::2], 2, axis=0), points[::2].copy()), (1, 8)
        yield "real tiles on a 0.5 m grid", lambda: (np.round(points * 2) / 2,) * 2, (1, 8, 20)
    if letter := inputs.letter(bench):
        yield "letter 16-D, 16k", lambda: (letter[0][:16_000], letter[0][16_000:]), (5,)


def race(bench, group, case, index, trees, queries, k, p=2):
    queries = queries[: max(len(queries) * 20 // max(k, 20), 100)]
    tolerance = 1e-9 if queries.dtype == np.float64 else 1e-4
    for threads in bench.threads:

        def jobs(batch, threads=threads):
            return {
                name: functools.partial(peers.nearest, name, tree, batch, k, p, threads) for name, tree in trees.items()
            }

        with threadpool_limits(threads):
            bench.race(
                group,
                case,
                threads,
                functools.partial(index.nearest, queries, k, p=p, workers=threads),
                jobs(queries),
                lambda ours, name, result: peers.check_distances(ours.distances, name, result, p, tolerance),
                jobs(queries[: max(len(queries) // 20, 500)]),
            )


def plain(bench):
    for name, make, ks in data_sets(bench):
        if cases := {k: case for k in ks if bench.wants(case := f"{name}, k={k}")}:
            points, queries = make()
            index, trees = bench.stored(points), peers.build_all(points)
            for k, case in cases.items():
                race(bench, "kNN", case, index, trees, queries, k)


def spheres(bench):
    """Degrees in and arcs out. The peers search unit vectors, and NumPy converts for them."""
    for name, read, axes, radius in inputs.real_spheres():
        if not bench.wants(f"real {name}"):
            continue
        degrees = read()
        for kind, points, queries in [
            ("in file order", degrees, degrees),
            ("the other half", degrees[::2], degrees[1::2]),
        ]:
            index, trees = (
                bench.stored(dict(zip(axes, points.T, strict=True))),
                peers.build_all(inputs.unit_vectors(points)),
            )
            given = dict(zip(axes, queries.T.copy(), strict=True))
            for k, threads in [(k, threads) for k in (1, 8, 40) for threads in bench.threads]:

                def jobs(batch, trees=trees, k=k, threads=threads, radius=radius):
                    return {
                        n: functools.partial(peers.nearest_arcs, n, tree, batch, k, threads, radius)
                        for n, tree in trees.items()
                    }

                def check(ours, peer, arcs, radius=radius):
                    np.testing.assert_allclose(
                        ours.distances, arcs.reshape(ours.ids.shape), atol=radius * 1e-12, err_msg=peer
                    )

                with threadpool_limits(threads):
                    ours = functools.partial(index.nearest, given, k, workers=threads)
                    bench.race(
                        "kNN",
                        f"real {name}, {kind}, k={k}",
                        threads,
                        ours,
                        jobs(queries),
                        check,
                        jobs(queries[:10_000]),
                    )


def variants(bench):
    """Other norms, float32, columns, and an index that has been appended to and deleted from."""
    points, queries = inputs.uniform(bench.size(500_000), 3), inputs.uniform(bench.size(100_000), 3, seed=1)
    for p in (1, np.inf, 3):
        if bench.wants(case := f"uniform 3-D, 500k, p={p}, k=10"):
            race(bench, "kNN", case, bench.stored(points), peers.build_all(points, p), queries, 10, p)
    if bench.wants(case := "uniform 3-D, 500k, float32, k=10"):
        narrow = points.astype(np.float32)
        index = bench.stored(narrow, dtype="float32")
        race(bench, "kNN", case, index, peers.build_all(narrow), queries.astype(np.float32), 10)
    if bench.wants(case := "uniform 3-D, 500k, with a column, after appends and deletes, k=10"):
        first, *rest = np.array_split(points, 47)
        index = bench.stored(first, values={"height": first[:, 2]})
        for part in rest:
            index.append(part, values={"height": part[:, 2]})
        index.delete(where="height > 0.5 and id < 50000 and x < 0.3")
        live = np.concatenate([rows.points for rows in index.iter_records()])
        race(bench, "kNN", case, index, peers.build_all(live), queries, 10)
    for k in (1, 10):
        if bench.wants(case := f"uniform 3-D, 500k, periodic, k={k}"):
            trees = {"SciPy": scipy.spatial.KDTree(points, boxsize=1)}
            race(bench, "periodic kNN", case, bench.stored(points, period=1), trees, queries, k)


def own(bench):
    """`self_nearest`, against a peer's query of its own points for one neighbour more."""
    scans = {"scan": inputs.scan(bench, "lone-star.laz"), "tiles": inputs.scan(bench, "tiles/*.laz")}
    for name, points in {**scans, "uniform 3-D, 500k": inputs.uniform(500_000, 3)}.items():
        if points is None or not bench.wants(f"self, {name}"):
            continue
        points = points[: bench.size(len(points))]
        index, trees = bench.stored(points), peers.build_all(points)
        for k, threads in [(k, threads) for k in (1, 8, 20, 40) for threads in bench.threads]:

            def jobs(batch, trees=trees, k=k, threads=threads):
                return {
                    n: functools.partial(peers.nearest, n, tree, batch, k + 1, 2, threads) for n, tree in trees.items()
                }

            def check(ours, peer, result):
                peers.check_distances(ours.distances, peer, [result[0][:, 1:]])

            with threadpool_limits(threads):
                ours = functools.partial(index.self_nearest, k, workers=threads)
                bench.race("self_nearest", f"{name}, k={k}", threads, ours, jobs(points), check, jobs(points[:20_000]))


SUITES = {"knn": [plain, spheres, variants], "self": [own]}
