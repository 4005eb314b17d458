"""When to merge segments, runs of deletes and patches, and when to rewrite the file."""

from collections.abc import Sequence

from kdstore.store.groups import Group, Snapshot
from kdstore.tree.segment import Segment
from kdstore.view import View

# Each segment is kept this many times larger than the next. More makes queries faster and appends slower.
SEGMENT_RATIO = 4
RUN_RATIO = 4  # likewise for runs of deletes, and for patches
SMALL_RUN, SMALL_PATCH_BYTES = 1024, 16 << 10  # cheaper to write again than to keep apart
PATCHED_SHARE = 1 / 8  # of a column. With more patched, writing it whole takes less room and makes it faster to read
DELETED_SHARE = 1 / 5  # of the rows. With more deleted, searches slow down by about as much
DEAD_FLOOR = 256 << 10  # bytes that aren't worth a new file
MANY_GROUPS = 32  # from here on, listing them takes more room than a small commit does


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


def patches_to_keep(segment: Segment, patches: list[Group], rows: int) -> int | None:
    """Return how many of a column's patches stay beside one of `rows`, or None if it is to be replaced whole."""
    sizes = [len(patch.arrays["slots"]) for patch in patches]
    if sum(sizes) + rows > PATCHED_SHARE * segment.stored:
        return None
    is_heavy = bool(patches) and patches[-1].nbytes > SMALL_PATCH_BYTES
    return _first_to_merge([*sizes, rows], RUN_RATIO, 0 if is_heavy else SMALL_RUN)


def needs_repacking(snapshot: Snapshot) -> bool:
    """Return whether a file that gets no merges should have its groups copied, as they are, to a new one.

    Each commit lists every group anew, so the old lists would otherwise grow as the square of the commits.
    """
    return len(snapshot.groups) >= MANY_GROUPS and is_mostly_dead(snapshot)


def is_mostly_dead(snapshot: Snapshot) -> bool:
    dead = snapshot.taken_bytes - sum(group.nbytes for group in snapshot.groups.values())
    return dead > max(snapshot.file_bytes - dead, DEAD_FLOOR)


def segments_to_keep(view: View, can_reclaim: bool, incoming: int = 0) -> int | None:
    """Return how many segments stay as they are while the rest merge, or None if nothing is due.

    `incoming` rows are about to be added, and join the merge. A result of 0 calls for a new file.
    """
    segments = view.segments
    if sum(segment.deleted for segment in segments) > DELETED_SHARE * sum(segment.stored for segment in segments):
        return 0
    sizes = [segment.live for segment in segments] + ([incoming] if incoming else [])
    # Appends without rebalancing can leave a fault anywhere in the sequence, so try every prefix.
    due = [
        first for stop in range(2, len(sizes) + 1) if (first := _first_to_merge(sizes[:stop], SEGMENT_RATIO)) < stop - 1
    ]
    kept = _first_to_merge([*sizes[: min(due)], sum(sizes[min(due) :])], SEGMENT_RATIO) if due else len(segments)
    dying = view.live_bytes(segments[kept:])
    if can_reclaim and view.dead_bytes + dying > max(view.live_bytes(segments), DEAD_FLOOR):
        return 0
    return kept if due else None
