"""How many cores and how much memory this process may use."""

import math
import os
import sys

from kdstore.errors import ResultTooLargeError
from kdstore.system import cgroups, host

_IMPORTED_IN = os.getpid()
_WORTH_ASKING = 64 << 20  # bytes. For less, finding out what is free would be much of the work
_USABLE_SHARE = 0.9  # of the free memory, which is only an estimate
_FORKED_WITHOUT_EXEC = 0x40  # among the flags that Linux keeps for a process


def usable_cores() -> int:
    """Return the cores that the process may run on, or fewer if its container has a quota."""
    cores = os.process_cpu_count() or 1
    quota = cgroups.cpu_quota()
    return cores if cores <= quota else math.ceil(quota)


def is_forked() -> bool:
    """Tell whether this process is a copy of another, and so can't use the thread pools that it inherited."""
    if os.getpid() != _IMPORTED_IN:
        return True
    if sys.platform != "linux":
        return False
    try:  # the fork may have come before the import
        with open("/proc/self/stat", "rb") as file:
            flags = int(file.read().rpartition(b")")[2].split()[6])
    except OSError:
        return False
    return bool(flags & _FORKED_WITHOUT_EXEC)


def require_room(nbytes: float, what: str, instead: str) -> None:
    """Refuse a result before memory runs out for it."""
    if nbytes > _WORTH_ASKING and nbytes > _USABLE_SHARE * (free := _free_memory()):
        raise ResultTooLargeError(
            f"{what} need {nbytes / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB of memory is free", instead
        )


def _free_memory() -> float:
    """Return the least of what the machine, the process's limits and its container have left."""
    import psutil

    usage, free = psutil.Process().memory_info(), psutil.virtual_memory().available
    for field, limit in host.memory_limits():
        free = min(free, limit - getattr(usage, field, 0))
    return min(free, cgroups.memory_left())
