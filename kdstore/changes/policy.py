"""When to merge segments and runs of deletes, and when to rewrite the file."""

from collections.abc import Sequence

from kdstore.store.groups import Snapshot, dead_bytes
from kdstore.tree.segment import Segment

# Each segment is kept this many times larger than the next. More makes queries faster and appends slower.
SEGMENT_RATIO = 4
RUN_RATIO = 4
SMALL_RUN = 1024  # cheaper to write again than to keep apart
DELETED_SHARE = 1 / 5
DEAD_FLOOR = 256 << 10


def _first_to_merge(sizes: Sequence[int], ratio: int, floor: int = 0) -> int:
    """Return where the tail starts that must become one, for each size to be `ratio` times the next."""
    first, total = len(sizes) - 1, sizes[-1]
    while first and sizes[first - 1] < max(ratio * total, floor):
        first -= 1
        total += sizes[first]
    return first


def runs_to_keep(segment: Segment, newly_deleted: int) -> int:
    """Return how many of a segment's runs of deletes stay as they are. The rest join the new run."""
    sizes = [len(run.arrays["slots"]) for run in segment.deletes]
    return _first_to_merge([*sizes, newly_deleted], RUN_RATIO, SMALL_RUN)


def segments_to_keep(snapshot: Snapshot, segments: list[Segment], can_reclaim: bool, incoming: int = 0) -> int | None:
    """Return how many segments stay as they are while the rest merge, or None if nothing is due.

    `incoming` rows are about to be added, and join the merge. A result of 0 calls for a new file.
    """
    if sum(segment.deleted for segment in segments) > DELETED_SHARE * sum(segment.stored for segment in segments):
        return 0
    sizes = [segment.live for segment in segments] + [incoming] * (incoming > 0)
    # Appends without rebalancing can leave a fault anywhere in the sequence, so try every prefix.
    due = [
        first for stop in range(2, len(sizes) + 1) if (first := _first_to_merge(sizes[:stop], SEGMENT_RATIO)) < stop - 1
    ]
    kept = _first_to_merge([*sizes[: min(due)], sum(sizes[min(due) :])], SEGMENT_RATIO) if due else len(segments)
    dying = sum(segment.group.nbytes for segment in segments[kept:])
    if can_reclaim and dead_bytes(snapshot) + dying > max(
        sum(segment.group.nbytes for segment in segments), DEAD_FLOOR
    ):
        return 0
    return kept if due else None
