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


def neighbourhoods(points, queries, k=None, radius=None, *, ids=None, own=None, include_self=True, **metric):
    """Yield each query's (rows of `points`, distances). `own` is the queries' ids, if they are stored points."""
    ids = _ids(points, ids)
    for query, found in enumerate(distances(points, queries, **metric) if len(queries) else ()):
        is_self = ids == own[query] if own is not None else np.zeros(len(ids), bool)
        found = np.where(is_self, 0, found)
        rows = np.lexsort((ids, ~is_self, found))
        rows = rows[(found[rows] <= (np.inf if radius is None else radius)) & (include_self | ~is_self[rows])][:k]
        yield rows, found[rows]


def aggregate(values, found, how, power=0):
    """Return one neighbourhood's answer, or NaN."""
    values, found = values[~np.isnan(values)], found[~np.isnan(values)]
    if how == "count" or not len(values):
        return len(values) if how == "count" else np.nan
    weights = 1.0 * (found == 0) if power and (found == 0).any() else found ** -float(power)
    mean = np.average(values, weights=weights)
    spread = np.sqrt(np.average((values - mean) ** 2, weights=weights))
    return {"sum": values @ weights, "mean": mean, "min": values.min(), "max": values.max(), "std": spread}[how]


def offsets(points, query, p=2, period=None, scale=None, sphere=None):
    """Return each point less the query: the short way round, scaled, or on a sphere, as (north, east)."""
    if sphere:
        here, there, turn = np.radians(query[0]), np.radians(points[:, 0]), np.radians(points[:, 1] - query[1])
        north = np.cos(here) * np.sin(there) - np.sin(here) * np.cos(there) * np.cos(turn)
        return sphere * np.column_stack([north, np.cos(there) * np.sin(turn)])
    steps = points - query
    if period is not None:
        lengths = np.where(np.isfinite(period), period, 1e300)
        steps = wrap(points, period) - wrap(query, period)
        steps -= lengths * np.round(steps / lengths)
    return steps * (1 if scale is None else scale)


def cluster(points, radius, min_points, **metric):
    table = distances(points, points, **metric) if len(points) else np.empty((0, 0))
    is_near = table <= radius
    is_core, sets = is_near.sum(axis=1) >= min_points, np.full(len(points), -1)
    for seed in np.flatnonzero(is_core):
        reached = [seed] if sets[seed] < 0 else []
        while len(reached):
            sets[reached] = seed
            reached = np.flatnonzero(is_near[reached].any(axis=0) & is_core & (sets < 0))
    for row in np.flatnonzero(~is_core & (is_near & is_core).any(axis=1)):
        sets[row] = sets[np.where(is_core, table[row], np.inf).argmin()]
    numbers = {-1: -1}
    return np.array([numbers.setdefault(own, len(numbers) - 1) for own in sets.tolist()], int)


def thin(points, radius, **metric):
    """Return the rows that are kept."""
    kept = []
    for row, point in enumerate(points):
        if not kept or distances(points[kept], point, **metric).min() > radius:
            kept.append(row)
    return np.array(kept, int)
