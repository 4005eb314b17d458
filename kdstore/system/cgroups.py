"""The limits that Linux's control groups, v1 or v2, put on this process. Containers and batch jobs set them.

A group is a folder of small files. Its limit binds all the groups below it, so every ancestor counts.
"""

import functools
import math
import os
import re
from collections.abc import Iterator

PROC = "/proc/self"


@functools.cache
def cpu_quota() -> float:
    """Return how many cores' worth of time the process may use, or `inf`. It is read once, since every query asks."""
    quotas = [math.inf]
    for group in _groups("cpu"):
        v1 = f"{_read(group, 'cpu.cfs_quota_us')} {_read(group, 'cpu.cfs_period_us')}"
        # Where there is no limit, the quota is "max" in v2 and -1 in v1.
        if match := re.fullmatch(r"([1-9]\d*) ([1-9]\d*)", _read(group, "cpu.max") or v1):
            quotas.append(int(match[1]) / int(match[2]))
    return min(quotas)


def memory_left() -> float:
    """Return the bytes that the tightest group has left, or `inf`."""
    return min(map(_memory_left_in, _groups("memory")), default=math.inf)


def _memory_left_in(group: str) -> float:
    stats = {name: int(value) for name, value in re.findall(r"(\w+) (\d+)", _read(group, "memory.stat"))}
    limit, used, prefix = _read(group, "memory.max"), _read(group, "memory.current"), ""
    if not limit:
        limit, used, prefix = _read(group, "memory.limit_in_bytes"), _read(group, "memory.usage_in_bytes"), "total_"
    if not limit.isdecimal():
        return math.inf
    # The kernel drops cached files, a mapped index among them, before it refuses memory.
    cached = stats.get(f"{prefix}active_file", 0) + stats.get(f"{prefix}inactive_file", 0)
    in_use = max(int(used or 0) - cached, 0)
    inherited = stats.get("hierarchical_memory_limit", math.inf)  # v1 tells of ancestors that no mount shows
    return max(min(int(limit), inherited) - in_use, 0)


def _groups(controller: str) -> Iterator[str]:
    """Yield the folders of the process's group for a controller, and of the ancestors that are mounted."""
    paths = {}  # by controller; v2 has one group for all of them, under ""
    for controllers, path in re.findall(r"^\d+:([^:\n]*):(.*)$", _read(PROC, "cgroup"), re.MULTILINE):
        paths.update(dict.fromkeys(controllers.split(","), path))
    is_v1 = controller in paths
    own = _steps(paths.get(controller if is_v1 else "", "/"))
    mounts = re.findall(r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$", _read(PROC, "mountinfo"), re.MULTILINE)
    for root, mount_point, kind, options in mounts:
        has_controller = controller in options.split(",") if is_v1 else kind == "cgroup2"
        top = _steps(_unescaped(root))  # a container's mount starts at its own group
        if has_controller and own[: len(top)] == top and ".." not in own[len(top) :]:
            for depth in range(len(top), len(own) + 1):
                yield os.path.join(_unescaped(mount_point), *own[len(top) : depth])


def _steps(path: str) -> list[str]:
    return [step for step in path.split("/") if step]


def _unescaped(path: str) -> str:
    """Return a path of the mount table, where spaces and backslashes are in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _read(folder: str, name: str) -> str:
    """Return a file's text, or "" if this system or this group has no such file."""
    try:
        with open(os.path.join(folder, name), "rb") as file:
            return os.fsdecode(file.read()).strip()
    except OSError:
        return ""
