"""Cuts a sequence into pieces by what its items weigh, so that memory is bounded in bytes and not in rows."""

from collections.abc import Iterator

import numpy as np

PIECE_BYTES = 32 << 20  # of a result's rows or a table on its way out: enough to repay the calls that make it


def cuts(sizes: np.ndarray, limit: float) -> Iterator[slice]:
    """Yield consecutive ranges whose `sizes` add up to `limit` at most. An item above it is a range by itself."""
    ends, start = np.cumsum(sizes), 0
    while start < len(ends):
        before = ends[start - 1] if start else 0
        stop = max(int(ends.searchsorted(ends.dtype.type(min(before + limit, ends[-1])), "right")), start + 1)
        yield slice(start, stop)
        start = stop
