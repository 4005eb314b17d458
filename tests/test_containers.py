"""A container's limits are respected. Each test lays out the files that Linux would show."""

import os

import numpy as np
import pytest

import kdstore
from kdstore.system import cgroups
from kdstore.system.limits import usable_cores

MB = 10**6


@pytest.fixture
def container(tmp_path, monkeypatch):
    def enter(version, files, own="/pod/job", root="/"):
        mount = str(tmp_path / "the groups").replace(" ", r"\040")
        kind = "cgroup2 cgroup2 rw" if version == 2 else "cgroup cgroup rw,cpu,cpuacct,memory"
        (tmp_path / "cgroup").write_text(f"0::{own}\n" if version == 2 else f"3:cpu,cpuacct,memory:{own}\n0::/\n")
        (tmp_path / "mountinfo").write_text(
            f"1 0 8:1 / / rw - ext4 a rw\n2 1 0:9 {root} {mount} rw shared:4 - {kind}\n"
        )
        for name, content in files.items():
            (file := tmp_path / "the groups" / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{content}\n")

    monkeypatch.setattr(cgroups, "PROC", str(tmp_path))
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    cgroups.cpu_quota.cache_clear()
    yield enter
    cgroups.cpu_quota.cache_clear()


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("version", "files", "place", "cores"),
    [
        (2, {"pod/job/cpu.max": "250000 100000"}, {}, 3),
        (2, {"pod/cpu.max": "200000 100000", "pod/job/cpu.max": "800000 100000"}, {}, 2),
        (2, {"cpu.max": "1000 100000"}, {"own": "/"}, 1),
        (2, {"pod/job/cpu.max": "max 100000", "pod/other/cpu.max": "1000 100000"}, {}, 64),
        (2, {"pod/job/cpu.max": "9900000 100000"}, {}, 64),
        (2, {"cpu.max": "1000 100000"}, {"own": "/../elsewhere"}, 64),
        (2, {}, {}, 64),
        (1, v1_quota("pod", 400_000) | v1_quota("pod/job", -1), {}, 4),
        (1, v1_quota(".", 400_000), {"root": "/pod/job"}, 4),
        (1, v1_quota(".", 400_000), {"root": "/pod/jo"}, 64),
    ],
)
def test_threads_keep_to_the_tightest_cpu_quota(container, version, files, place, cores):
    container(version, files, **place)
    assert usable_cores() == cores


def test_the_quota_is_read_once(container):
    container(2, {"pod/cpu.max": "200000 100000"})
    assert usable_cores() == 2
    container(2, {"pod/cpu.max": "max 100000"})
    assert usable_cores() == 2


V2 = {
    "pod/memory.max": 1000 * MB,
    "pod/memory.current": 990 * MB,
    "pod/memory.stat": f"file {500 * MB}\nshmem {310 * MB}\nactive_file {100 * MB}\ninactive_file {90 * MB}",
    "pod/job/memory.max": "max",
}
V1 = {
    "pod/memory.limit_in_bytes": 1000 * MB,
    "pod/memory.usage_in_bytes": 990 * MB,
    "pod/memory.stat": f"active_file 0\ntotal_active_file {100 * MB}\ntotal_inactive_file {90 * MB}",
    "pod/job/memory.limit_in_bytes": 900 * MB,
    "pod/job/memory.usage_in_bytes": 10 * MB,
}
V1_HIDDEN_PARENT = {
    "memory.limit_in_bytes": 2**63 - 4096,
    "memory.usage_in_bytes": 100 * MB,
    "memory.stat": f"hierarchical_memory_limit {300 * MB}",
}


@pytest.mark.parametrize(("version", "files", "root"), [(2, V2, "/"), (1, V1, "/"), (1, V1_HIDDEN_PARENT, "/pod/job")])
def test_a_result_must_fit_in_what_the_tightest_group_has_left(container, version, files, root):
    container(version, files, root=root)
    index = kdstore.build(None, np.zeros((1, 2)))

    assert index.nearest(np.zeros((1000, 2)), k=5000).ids.shape == (1000, 5000)  # 80 MB, for which the cache gives way
    with pytest.raises(kdstore.ResultTooLargeError, match="0.2 GB of memory is free"):
        index.nearest(np.zeros((1000, 2)), k=20_000)
