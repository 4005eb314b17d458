"""What an index asks of the system: no descriptors to keep, and no reading ahead for a few queries."""

import os
from pathlib import Path

import numpy as np
import pytest
from storage_checks import finish, labelled, start

import kdstore


@pytest.mark.parametrize(
    ("limit", "count", "step"),
    [(1024, 2000, "index = kdstore.open(path)"), (64, 100, "index.append(labelled([100 + number]))")],
    ids=["open", "commit"],
)
def test_more_results_can_be_kept_than_files_can_be_open(path, limit, count, step):
    kdstore.build(path, labelled(range(100)))
    script = f"""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, ({limit}, {limit}))
        index, kept = kdstore.open(path, "r+"), []
        for number in range({count}):
            {step}
            kept.append(index.get([number % 100]))
        print(sum(result["number"][0] == number % 100 for number, result in enumerate(kept)))
    """
    assert finish(start(script, path)) == f"{count}\n"


def maps_of(path):
    """Return the size of each map of a file, and whether the system has been told not to read ahead in it."""
    maps, is_ours = [], False
    with open("/proc/self/smaps") as lines:
        for name, *fields in map(str.split, lines):
            if not name.endswith(":"):
                is_ours = fields[-1] == str(path)
            elif name == "Size:":
                size = int(fields[0]) << 10
            elif name == "VmFlags:" and is_ours:
                maps.append((size, "rr" in fields))
    return maps


needs_smaps = pytest.mark.skipif(not os.path.exists("/proc/self/smaps"), reason="needs Linux's list of maps")


@needs_smaps
@pytest.mark.parametrize("appended", [1, 20_000])
@pytest.mark.parametrize(
    "search",
    [
        lambda index, queries: index.nearest(queries, 3),
        lambda index, queries: index.nearest(queries).points,
        lambda index, queries: index.within(queries, 1e-3),
    ],
    ids=["nearest", "points", "within"],
)
def test_a_small_segment_does_not_make_a_few_queries_read_ahead_in_a_large_one(path, rng, appended, search):
    with kdstore.build(path, rng.random((1_000_000, 2))) as writer:
        writer.append(rng.random((appended, 2)))
    index = kdstore.open(path)
    search(index, rng.random((100, 2)))
    assert sum(size for size, is_random in maps_of(path) if not is_random) < 1 << 20

    index.nearest(rng.random((50_000, 2)))
    assert not max(maps_of(path))[1]


@needs_smaps
def test_a_file_is_unmapped_with_the_last_result_that_uses_it(path):
    kdstore.build(path, labelled(range(100)))
    with kdstore.open(path) as index:
        result = index.nearest(np.zeros((1, 2)))
    assert result["number"].tolist() == [[0]] and maps_of(path)

    del result
    assert not maps_of(path)


@needs_smaps
def test_running_out_of_room_for_maps_says_what_to_do(path, rng):
    kdstore.build(path, rng.random((100_000, 2)))
    script = """
        import psutil, resource
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (1 << 20), -1))
        try:
            kdstore.open(path)
        except kdstore.StorageError as error:
            print(error)
    """
    assert "keep fewer open indexes" in finish(start(script, path))


def test_opening_a_file_again_takes_no_more_maps(path):
    kdstore.build(path, [[0, 0]] * 100).append([[1, 1]])
    kept = [kdstore.open(path).get([0]) for _ in range(50)]

    assert Path("/proc/self/maps").read_text().count(str(path)) <= 2 and kept[0].points.tolist() == [[0, 0]]


def test_threads_that_open_and_drop_one_file_never_get_a_dying_map(path):
    kdstore.build(path, [[0, 0]] * 100).nearest([0, 0])
    script = """
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-6)
        with ThreadPoolExecutor(2) as pool:
            print(sum(pool.map(lambda _: kdstore.open(path).info()["depth"], range(8000))))
    """
    assert finish(start(script, path)) == "8000\n"
