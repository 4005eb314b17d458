"""How many cores and how much memory this process may use."""

import os

from kdstore.errors import ResultTooLargeError


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def require_room(nbytes: float, what: str, instead: str) -> None:
    """Refuse a result before memory runs out for it."""
    if nbytes > 64 << 20 and nbytes > 0.9 * (free := _free_memory()):
        raise ResultTooLargeError(
            f"{what} need {nbytes / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB of memory is free; use {instead}"
        )


def _free_memory() -> int:
    """Return the least of what the machine, the process's limits and its container have left."""
    import resource

    import psutil

    usage, free = psutil.Process().memory_info(), psutil.virtual_memory().available
    for kind, used in [(resource.RLIMIT_AS, usage.vms), (resource.RLIMIT_DATA, getattr(usage, "data", 0))]:
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            free = min(free, limit - used)
    try:
        with open("/sys/fs/cgroup/memory.max") as container:
            return min(free, int(container.read()) - usage.rss + getattr(usage, "shared", 0))
    except (OSError, ValueError):  # no container, or no limit
        return free
