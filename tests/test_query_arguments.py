import inspect
import itertools

import h5py
import numpy as np
import pytest
from worlds import INF, grid

import kdstore
from kdstore.tree.segment import Segment

SEARCHES = ["nearest", "self_nearest", "within", "in_box", "pairs"]
SEARCHES += [f"iter_{name}" for name in SEARCHES] + ["count_within", "count_in_box"]
GOOD = {"points": [1.0, 1.0], "radius": 1, "low": [0, 0], "high": [1, 1]}
NOT_NUMBERS = [None, True, np.nan, -1, -(10**400), 1j, "far", "1km", object(), np.ma.masked]
NOT_POINTS = [None, 5, [1], [1, 2, 3], [[1, 2], [3]], [["a", "b"]], [1j, 0], np.zeros((2, 2, 2)), {"a": 1, "b": 2}]
NOT_POINTS += [[np.nan, 0], np.array([0, np.nan]), np.ma.array([1.0, 2], mask=[0, 1]), [2**53 + 1, 0], [None, 1]]
BAD = {
    "points": [*NOT_POINTS, [INF, 0], [1e151, 0], np.array([0, -INF])],
    "low": [*NOT_POINTS, [2, 0], [[0, 0], [0, 0]]],
    "high": [*NOT_POINTS, [1, -INF]],
    "k": [0, -1, 1.0, 1.5, True, "3", None, [1, 2], 2**62, np.nan],
    "p": [*NOT_NUMBERS, 0.5, "2", [2]],
    "max_distance": [*NOT_NUMBERS, False, [1, 1], [-1], [[1]], "@", "@far"],
    "unique": [None, "yes", 2, True],
    "axes": [[], "", "z", 2, -1, True, 0.5, ["x", "X"], {"x", "y"}, [None]],
    "eps": [*NOT_NUMBERS, False],
    "radius": [*NOT_NUMBERS, [np.nan], [-1], [[1]], [1, [2]], [True], np.ma.array([1.0], mask=[1])],
    "workers": [0, -2, 1.0, True, "all", np.array([1, 2])],
    "sort": [None, "yes", 2, [True], np.array([True, False])],
    "where": [5, True, [True], np.ones(9), np.ones((9, 1), bool), [[True], []], len, b"x > 1"],
    "skip_invalid": [None, "yes", 2],
    "coords": [5, ["a", "b"]],
    "other": [grid(2), "other.h5"],
    "other_where": ["x > 1"],
}


@pytest.fixture(scope="module")
def index():
    index = kdstore.build(None, grid(3))
    for options in [{}, {"p": 1}, {"max_distance": 1}, {"max_distance": 0}]:  # prepared searches must not skip checks
        index.nearest(GOOD["points"], **options)
    return index


@pytest.mark.parametrize(
    ("search", "argument"),
    [(s, name) for s in SEARCHES for name in inspect.signature(getattr(kdstore.Index, s)).parameters if name != "self"],
)
def test_a_bad_argument_is_our_error_and_a_value_error(index, search, argument):
    method = getattr(index, search)
    good = {name: value for name, value in GOOD.items() if name in inspect.signature(method).parameters}

    for value in BAD[argument]:
        with pytest.raises(kdstore.KDStoreError) as caught:
            result = method(**good | {argument: value})
            if search.startswith("iter_") and argument == "points":  # only these are read lazily
                list(result)
            pytest.fail(f"{argument}={value!r} was accepted")
        assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize("bad", [np.nan, INF, 1e151])
def test_a_bad_query_is_named_by_its_row_even_in_a_later_chunk(index, bad):
    queries = grid(10)
    queries[57, 1] = bad

    for given in (queries, [queries[:50], queries[50:]], {"x": queries[:, 0], "y": queries[:, 1]}):
        with pytest.raises(kdstore.InputError, match="row 57"):
            index.nearest(given)
        with pytest.raises(kdstore.InputError, match="row 57"):
            index.count_within(given, 1)


def test_transposed_queries_are_recognised(index):
    with pytest.raises(kdstore.InputError, match="transpose"):
        index.nearest(np.zeros((2, 10_000)))


def test_numpy_scalars_and_huge_integers_are_numbers(index):
    found = index.nearest([0, 0], np.uint8(2), p=np.float32(2), max_distance=10**400, workers=np.int64(-1))

    assert found.ids.tolist() == [0, 1]
    assert index.count_within([0, 0], 10**400) == len(index.within([0, 0], np.array(9), sort=np.True_)) == 9


@pytest.mark.parametrize("ids", [None, 1.0, [0.5], [True, False], "1", [[1], [1, 2]], np.ma.array([1], mask=[1])])
def test_ids_must_be_integers(index, ids):
    with pytest.raises(kdstore.InputError, match="integers"):
        index.get(ids)


@pytest.mark.parametrize("period", [0, -1, np.nan, "1", [1], [1, 2, 3], [1, [2]], [1, None], True])
def test_a_period_must_be_a_positive_length_for_each_axis(period):
    with pytest.raises(kdstore.InputError, match="period"):
        kdstore.build(None, grid(2), period=period)


def test_workers_also_limits_the_reading_of_columns(rng, monkeypatch):
    index = kdstore.build(None, {"lat": rng.random(30_000), "lon": rng.random(30_000), "kind": np.arange(30_000) % 3})
    point, find, used = {"lat": 0.5, "lon": 0.5}, Segment.find, []
    stored = index.get([0]).points  # on the side of a box, its degrees have to be read
    monkeypatch.setattr(Segment, "find", lambda *arguments: used.append(arguments[2]) or find(*arguments))
    calls = [
        lambda **limit: index.classify(point, "kind", **limit),
        lambda **limit: index.regress(point, "kind", **limit),
        lambda **limit: index.nearest(point, where="kind == 1", **limit).to_arrow(),
        lambda **limit: index.within(point, "1km", **limit)["kind"],
        lambda **limit: index.count_in_box(stored, stored, **limit),
    ]
    for call, workers in itertools.product(calls, [1, 3]):
        used.clear()
        call(workers=workers)
        assert set(used) == {workers}


@pytest.mark.parametrize("form", ["path", "list", "memory map", "dataset"])
def test_a_build_never_replaces_the_file_that_it_reads(tmp_path, form):
    np.save(array := tmp_path / "points.npy", np.eye(2))
    with h5py.File(scan := tmp_path / "scan.h5", "w") as file:
        file["points"] = np.eye(2)
    with h5py.File(scan) as file:
        path, points = {
            "path": (array, array),
            "list": (scan, [array, f"{scan}:/points"]),
            "memory map": (array, np.load(array, mmap_mode="r")),
            "dataset": (scan, file["points"]),
        }[form]
        before = path.read_bytes()
        with pytest.raises(kdstore.InputError, match="also read"):
            kdstore.build(path, points, overwrite=True)

    assert path.read_bytes() == before


@pytest.mark.parametrize("wrong", [{"overwrite": "no"}, {"keep": 5, "overwrite": True}])
def test_a_build_with_an_argument_of_the_wrong_type_leaves_the_old_index(tmp_path, wrong):
    kdstore.build(tmp_path / "old.h5", np.eye(3))
    with pytest.raises(kdstore.InputError, match=f"{next(iter(wrong))} must be"):
        kdstore.build(tmp_path / "old.h5", np.eye(2), **wrong)

    assert len(kdstore.open(tmp_path / "old.h5")) == 3
