"""The machine to compile for."""

import functools
import os
from typing import NamedTuple


class Target(NamedTuple):
    triple: str  # the architecture and the system, which a processor's name such as "generic" doesn't tell
    cpu: str
    features: str


def has_wide_vectors() -> bool:
    return "+avx512f" in target().features


@functools.cache
def target() -> Target:
    """Return this machine, with another processor if numba's variables name one."""
    from llvmlite import binding

    cpu = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
    own = "" if cpu == "generic" else binding.get_host_cpu_features().flatten()
    features = os.environ.get("NUMBA_CPU_FEATURES", own)
    if cpu == "haswell" and not features:  # `shuffles` goes by the listed features
        features = "+avx2"
    return Target(binding.get_process_triple(), cpu, features)
