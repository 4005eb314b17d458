"""Every search, with one query, 100 and 100,000, on each space, with a filter and without, fresh and after changes.

SciPy has no filters or changes, so it gets a tree of just the right points, made beforehand. On the sphere it gets
unit vectors and chords, and it takes a box as a ball of the maximum norm. Only the worst cases say much.
"""

import functools
from typing import NamedTuple

import numpy as np
from scipy.spatial import cKDTree

from benchmarks import inputs
from kdstore.space.sphere import EARTH_RADIUS

HITS, K = 12, 5
FILTERS = {"no filter": (None, 1), "half pass": ("score < 0.5", 0.5), "1% pass": ("score < 0.01", 0.01)}
BATCHES = {"one point": (1, 200), "100 points": (100, 5), "many points": (100_000, 1)}  # queries, and calls
SPHERES = {"earth": (("lat", "lon"), EARTH_RADIUS), "sky": (("dec", "ra"), np.degrees(1))}


class Places(NamedTuple):
    """Points of one space, as we take them and as SciPy does."""

    space: str
    ours: np.ndarray
    theirs: np.ndarray

    @classmethod
    def drawn(cls, space, count, seed):
        if space not in SPHERES:
            points = inputs.uniform(count, 3, seed)
            return cls(space, points, points)
        degrees = inputs.globe(count, seed)
        return cls(space, degrees, inputs.unit_vectors(degrees))

    def given(self, rows, shift=0.0):
        points = self.ours[rows] + shift
        if self.space not in SPHERES:
            return points
        points[..., 0] = points[..., 0].clip(-90, 90)
        return dict(zip(SPHERES[self.space][0], points.tolist() if points.ndim == 1 else points.T, strict=True))


def _states(bench, places, score):
    """Yield a name for each state of an index, the index, and which rows are live."""
    count, period = len(score), 1.0 if places.space == "periodic" else None
    is_live = np.ones(count, bool)
    yield "fresh", bench.stored(places.given(slice(None)), values={"score": score}, period=period), is_live

    first, *appended = np.split(np.arange(count), [count * 9 // 10, count * 99 // 100])
    index = bench.stored(places.given(first), values={"score": score[first]}, period=period)
    for rows in appended:
        index.append(places.given(rows), values={"score": score[rows]})
    index.delete(np.arange(0, count, 97))
    index.update({"score": score[1::97]}, np.arange(1, count, 97))
    yield "changed", index, np.arange(count) % 97 > 0


def _calls(index, tree, where, queries, rows):
    """Yield each call's name, the two jobs for some rows of the queries, and a check of their results."""
    theirs, ours, options = queries.theirs[rows], queries.given(rows), {"where": where, "workers": 1}
    chord = radius = float(np.median(tree.query(queries.theirs[:50], HITS)[0][:, -1])) * 1.000123
    half = chord * 0.8
    if queries.space in SPHERES:
        radius, half = 2 * np.arcsin(chord / 2) * SPHERES[queries.space][1], np.degrees(half)
    ball = functools.partial(tree.query_ball_point, theirs, chord, return_sorted=False)
    cube = functools.partial(tree.query_ball_point, theirs, chord * 0.8, np.inf, return_sorted=False)
    corners = queries.given(rows, -half), queries.given(rows, half)

    def same_total(found, listed):
        assert len(found) == (len(listed) if theirs.ndim == 1 else sum(map(len, listed)))

    def same_distances(found, result):
        arcs = 2 * np.arcsin(result[0] / 2) * SPHERES[queries.space][1] if queries.space in SPHERES else result[0]
        np.testing.assert_allclose(found.distances, arcs, rtol=1e-8)

    def in_degrees(found, _):
        """SciPy's cube is only about as large as our box, so check that against its own corners."""
        for name in corners[0]:
            low, high = (np.repeat(corner[name], found.counts) for corner in corners)
            assert ((found[name] - low) % 360 <= high - low + 1e-9).all()

    bind = functools.partial
    yield "nearest", bind(index.nearest, ours, K, **options), bind(tree.query, theirs, K), same_distances
    yield "within", bind(index.within, ours, radius, **options), ball, same_total
    counting = bind(index.count_within, ours, radius, **options)
    yield "count_within", counting, bind(ball, return_length=True), np.testing.assert_array_equal
    boxing = bind(index.in_box, *corners, **options)
    yield "in_box", boxing, cube, in_degrees if queries.space in SPHERES else same_total
    counting = bind(index.count_in_box, *corners, **options)
    yield (
        "count_in_box",
        counting,
        bind(cube, return_length=True),
        lambda counts, _: np.testing.assert_array_equal(counts, boxing().counts),
    )


def _race(bench, group, case, ours, theirs, check, calls):
    def repeated(job):
        return lambda: [job() for _ in range(calls)][-1]

    peers = {"SciPy": repeated(theirs)}
    bench.race(group, case, 1, repeated(ours), peers, lambda found, _, result: check(found, result), seconds=0.03)


def sweep(bench):
    count = bench.size(500_000)
    score = inputs.uniform(count, 1, seed=2)[:, 0]
    for space in ("flat", "periodic", *SPHERES):
        if not bench.wants(f"sweep, {space}"):
            continue
        places, queries = Places.drawn(space, count, 0), Places.drawn(space, bench.size(100_000), 1)
        for state, index, is_live in _states(bench, places, score):
            for kept, (where, share) in FILTERS.items():
                tree = cKDTree(places.theirs[is_live & (score < share)], boxsize=1 if space == "periodic" else None)
                for batch, (size, calls) in BATCHES.items():
                    for name, *jobs in _calls(index, tree, where, queries, slice(size) if size > 1 else 0):
                        _race(bench, f"sweep, {batch}", f"{name}, {space}, {state}, {kept}", *jobs, calls)


SUITES = {"sweep": [sweep]}
