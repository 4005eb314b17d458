"""The one oracle: every distance, computed the obvious way.

Results use the ids in `ids`, by default 0, 1, 2, ... `metric` is `p=`, `period=` and `scale=`, or `sphere=`, the
radius of a sphere, whose points are (latitude, longitude) in degrees.
"""

import numpy as np

MISSING = 2**63 - 1
EARTH_RADIUS = 6_371_008.8
SKY_RADIUS = 180 / np.pi


def distances(points, queries, p=2, period=None, scale=None, sphere=None, allowed=None):
    """Return the (m, n) distance from each query to each point: infinite where that pair isn't `allowed`."""
    if allowed is not None:
        return np.where(allowed, distances(points, queries, p, period, scale, sphere), np.inf)
    points, queries = np.asarray(points, float), np.atleast_2d(np.asarray(queries, float))
    if sphere:
        return sphere * _angles(points, queries)
    if period is not None:
        points, queries = wrap(points, period), wrap(queries, period)
    offsets = np.abs(queries.T[:, :, None] - points.T[:, None, :])
    if period is not None:
        offsets = np.minimum(offsets, np.reshape(period, (-1, 1, 1)) - offsets)
    if scale is not None:
        offsets = offsets * np.reshape(scale, (-1, 1, 1))
    largest = offsets.max(axis=0)
    if p == 1:
        return sum(offsets)
    if p == 2:
        return np.sqrt(sum(offsets * offsets))
    if p == np.inf:
        return largest
    return largest * sum((offsets / np.where(largest > 0, largest, 1)) ** p) ** (1 / p)


def wrap(points, period):
    wrapped = np.where(np.isfinite(period), points % np.asarray(period, float), points)
    return np.where(wrapped == period, 0, wrapped)


def _angles(points, queries):
    """Vincenty's formula for a sphere, which is accurate at every distance."""
    here, there = np.radians(queries[:, :1]), np.radians(points[:, 0])
    turn = np.radians(points[:, 1] - queries[:, 1:])
    east = np.cos(there) * np.sin(turn)
    north = np.cos(here) * np.sin(there) - np.sin(here) * np.cos(there) * np.cos(turn)
    return np.arctan2(np.hypot(east, north), np.sin(here) * np.sin(there) + np.cos(here) * np.cos(there) * np.cos(turn))


def _ids(points, ids):
    return np.arange(len(points)) if ids is None else np.asarray(ids, np.int64)


def nearest(points, queries, k, *, ids=None, max_distance=np.inf, exclude=None, **metric):
    """Return (distances, ids), each (m, k). Query `i` may not find the id `exclude[i]`."""
    table, ids = distances(points, queries, **metric), _ids(points, ids)
    table[table > np.reshape(max_distance, (-1, 1))] = np.inf
    if exclude is not None:
        table[np.asarray(exclude)[:, None] == ids] = np.inf
    table = np.hstack([table, np.full((len(table), k), np.inf)])
    ids = np.broadcast_to(np.append(ids, [MISSING] * k), table.shape)
    order = np.lexsort((ids, table))[:, :k]
    found = np.take_along_axis(table, order, 1)
    return found, np.where(found == np.inf, MISSING, np.take_along_axis(ids, order, 1))


def within(points, queries, radius, *, ids=None, **metric):
    """Return (offsets, ids, distances), each query's hits by distance and then id."""
    table, ids = distances(points, queries, **metric), _ids(points, ids)
    rows, columns = np.nonzero(table <= np.reshape(radius, (-1, 1)))
    order = np.lexsort((ids[columns], table[rows, columns], rows))
    return np.searchsorted(rows, np.arange(len(table) + 1)), ids[columns][order], table[rows, columns][order]


def one_to_one(points, queries, max_distance, **options):
    """Return each query's id, or MISSING. Pairs are taken by distance, query and id, unless either end is taken."""
    offsets, ids, found = within(points, queries, max_distance, **options)
    rows, partners = np.repeat(np.arange(len(queries)), np.diff(offsets)), [MISSING] * len(queries)
    for _, row, point in sorted(zip(found.tolist(), rows.tolist(), ids.tolist(), strict=True)):
        if partners[row] == MISSING and point not in partners:
            partners[row] = point
    return partners


def in_box(points, low, high, *, ids=None, period=None):
    """Return the ids in one box, ascending."""
    points, low, high = (np.asarray(values, float) for values in (points, low, high))
    inside = (low <= points) & (points <= high)
    if period is not None:
        period = np.broadcast_to(np.asarray(period, float), low.shape)
        with np.errstate(invalid="ignore"):
            x, start, end = (wrap(values, period) for values in (points, low, high))
        around = np.where(start <= end, (start <= x) & (x <= end), (start <= x) | (x <= end))
        inside = np.where(np.isfinite(period), around | (high - low >= period), inside)
    return np.sort(_ids(points, ids)[inside.all(axis=1)])


def pairs(points, radius, others=None, *, ids=None, **metric):
    """Return (left, right, distances), by left and then right. `ids` must ascend."""
    table, ids = distances(points if others is None else others, points, **metric), _ids(points, ids)
    left, right = np.nonzero(np.triu(table <= radius, 1) if others is None else table <= radius)
    return ids[left], ids[right] if others is None else right, table[left, right]


def _ballots(points, labels, queries, k, weights, **options):
    """Yield each query's (label, weight) votes, nearest first. A label of None doesn't vote."""
    for found, ids in zip(*nearest(points, queries, k, **options), strict=True):
        voters = [(labels[i], d) for d, i in zip(found, ids, strict=True) if i != MISSING and labels[i] is not None]
        if weights == "uniform":
            yield [(label, 1.0) for label, _ in voters]
        else:
            yield [(label, 1.0) for label, d in voters if d == 0] or [(label, 1 / d) for label, d in voters]


def classify(points, labels, queries, k, weights="uniform", ties="smallest", **options):
    """Return each query's label, or None. `labels` is indexed by id."""
    winners = []
    for votes in _ballots(points, labels, queries, k, weights, **options):
        totals = {}
        for label, weight in votes:
            totals[label] = totals.get(label, 0) + weight
        tied = [label for label, total in totals.items() if total == max(totals.values())]
        winners.append(None if not tied else tied[0] if ties == "nearest" else min(tied))
    return winners


def regress(points, values, queries, k, weights="uniform", **options):
    """Return each query's mean, or NaN."""
    ballots = _ballots(points, values, queries, k, weights, **options)
    return [np.average([v for v, _ in votes], weights=[w for _, w in votes]) if votes else np.nan for votes in ballots]
