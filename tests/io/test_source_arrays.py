import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from source_checks import load

from kdstore.errors import InputError, UnknownKeyError
from kdstore.io import Layout, read

GRID = np.arange(20.0).reshape(10, 2)
XY = Layout("flat", 2, ("x", "y"))
EARTH = Layout("earth", 2, ("latitude", "longitude"))


def test_a_ready_array_is_one_chunk_and_no_copy():
    source = read(GRID, chunk_bytes=16)
    [chunk] = source
    assert np.shares_memory(chunk.points, GRID)
    assert (source.layout, source.rows, source.single, chunk.columns) == (("flat", 2, None), 10, False, None)


def test_queries_import_no_table_library():
    code = """if True:
        import sys, numpy
        from kdstore.io import read
        for points in numpy.zeros((3, 2), "f4"), [1, 2], {"lat": 1, "lon": 2, "name": "a"}:
            list(read(points, keep=()))
        assert not {"pyarrow", "pandas", "h5py"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "array",
    [
        np.asfortranarray(GRID),
        GRID.astype(">f8"),
        GRID.astype("u1"),
        GRID.astype(np.longdouble),
        GRID.astype(object),
        GRID[::-1].copy()[::-1],
        np.frombuffer(b"\0" + GRID.tobytes(), offset=1).reshape(10, 2),
        np.ma.MaskedArray(GRID),
        GRID.tolist(),
        list(GRID),
        [GRID[:3], GRID[3:]],
    ],
)
def test_any_layout_gives_the_same_points(array):
    chunks = [chunk.points for chunk in read(array, chunk_bytes=64)]
    assert np.concatenate(chunks).tolist() == GRID.tolist()
    assert all(points.dtype == np.float64 and points.flags.c_contiguous and points.flags.aligned for points in chunks)


@pytest.mark.parametrize(
    "point", [[1, 2], np.array([1.0, 2]), {"x": 1, "y": np.float32(2)}, pd.Series({"y": 2, "x": 1})]
)
def test_one_point_is_single(point):
    assert read(point).single
    assert load(point).points == [[1, 2]]


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (np.zeros((3, 10000)), "transpose"),
        (np.zeros(100), r"\(n, 1\)"),
        (np.zeros((2, 2, 2)), "shape"),
        (np.zeros((5, 0)), "0 coordinates"),
        ([[1, 2], [3, 4], [5]], "row 2 has 1"),
        (np.zeros((2, 2), complex), "complex"),
        ([["1", "2"]], "text"),
        ([[1, 2], [3, None]], "row 1 has a missing"),
        (np.ma.masked_equal(GRID, 15), "row 7 has a missing"),
        (np.array([[0], [2**53 + 1]]), "row 1 .* exactly"),
        (np.array([[2**64 - 1]], np.uint64), "row 0 .* exactly"),
        ([[0.5], [2**53 + 1]], "row 1 .* exactly"),
        ([GRID, np.zeros((2, 3))], "2 dimensions"),
        (iter([np.zeros(3)]), "2-D"),
        ([], r"\(0, d\)"),
        (None, "not None"),
        ({"x": [1, 2], "y": [1]}, "one length"),
        ({"x": ["1", "n/a"], "y": [1, 2]}, "row 1 has a missing"),
        (pd.DataFrame({"x": pd.array([1, None], "Int64"), "y": 1}), "row 1 has a missing"),
        ({"a": [1], "b": [2]}, "'a', 'b'; choose with coords"),
        ({"x": 1, "y": 2, "lat": 3, "lon": 4}, "more than one"),
        ({"x": [1], "y": [2], "tags": [[1, 2]]}, "'tags'.*keep"),
        ({"x": [1, 2], "y": [2, 3], "mix": [1, "a"]}, "'mix'.*keep"),
    ],
)
def test_bad_points_are_refused_with_the_cause(points, message):
    with pytest.raises(InputError, match=message):
        load(points, chunk_bytes=64)


def test_large_integers_that_float64_holds_are_taken():
    assert load(np.array([[2**60], [-(2**63)]])).points == [[2.0**60], [-(2.0**63)]]


def test_chunks_from_an_iterator_own_their_data():
    def reusing(as_table):
        buffer, label = np.zeros((1, 2)), np.zeros(1, int)
        for value in range(3):
            buffer[:], label[:] = value, value
            yield {"x": buffer[:, 0], "y": buffer[:, 1], "label": label} if as_table else buffer

    assert load(reusing(False)).points == [[0, 0], [1, 1], [2, 2]]
    assert load(reusing(True)).columns == {"label": [0, 1, 2]}


@pytest.mark.parametrize("nothing", [[], iter(()), np.empty(0), np.empty((0, 2)), {"x": [], "y": []}])
def test_no_points_make_one_empty_chunk(nothing):
    assert [chunk.points.shape for chunk in read(nothing, like=XY)] == [(0, 2)]


@pytest.mark.parametrize(
    "convert",
    [dict, pd.DataFrame, pa.table, lambda t: pa.table(t).to_reader(), lambda t: pd.DataFrame(t).to_records(False)],
)
def test_every_kind_of_table_reads_alike(convert):
    table = convert({"Lng": [2.5, 3], "name": ["é", "b"], "LAT": [48, 49], "id": [2**62 + 1, 0]})
    assert load(table, chunk_bytes=1) == (
        ("earth", 2, ("LAT", "Lng")),
        [[48, 2.5], [49, 3]],
        {"name": ["é", "b"], "id": [2**62 + 1, 0]},
        {"name": "text", "id": "int64"},
    )


TABLE = {"a": 1, "b": 2, "c": 3, "lon": 4, "lat": 5, "x": 6, "y": 7, "z": 8}


@pytest.mark.parametrize(
    ("options", "space", "point"),
    [
        ({"coords": "a:c"}, "flat", [1, 2, 3]),
        ({"coords": "C, a"}, "flat", [3, 1]),
        ({"coords": "lon=a,lat=b"}, "earth", [2, 1]),
        ({"coords": {"dec": "a", "ra": "b"}}, "sky", [2, 1]),
        ({"coords": ["lon", "lat"]}, "earth", [5, 4]),
        ({"coords": ["lon", "lat"], "space": "flat"}, "flat", [4, 5]),
        ({"space": "earth"}, "earth", [5, 4]),
        ({"like": EARTH}, "earth", [5, 4]),
        ({"like": XY}, "flat", [6, 7]),
        ({"like": Layout("flat", 2, ("B", "A"))}, "flat", [2, 1]),
        ({"like": Layout("flat", 2, ("b", "a")), "coords": "a:b"}, "flat", [2, 1]),
        ({"like": Layout("flat", 3, None)}, "flat", [6, 7, 8]),
        ({"like": Layout("flat", 2, ("east", "north"))}, "flat", [6, 7]),
    ],
)
def test_coordinates_are_chosen_by_name(options, space, point):
    loaded = load(TABLE, **options)
    assert (loaded.layout.space, loaded.points) == (space, [point])


@pytest.mark.parametrize(
    ("points", "options", "message"),
    [
        (GRID, {"like": EARTH}, "guess"),
        (GRID, {"space": "sky"}, "guess"),
        (TABLE, {"coords": ["a", "b"], "space": "earth"}, "guess"),
        (TABLE, {"coords": ["lat", "lon", "z"]}, "degrees"),
        (TABLE, {"coords": ["a", "a"]}, "different"),
        (TABLE, {"coords": "a:c", "like": XY}, "2 dimensions"),
        ({"a": 1, "b": 2}, {"like": XY}, "no columns match"),
        ({"x": 1, "y": 2}, {"like": Layout("flat", 2, ("x", "z"))}, "no columns match"),
        (GRID, {"values": {"v": [1, 2]}}, "2 rows.*10 points"),
        (iter([GRID]), {"values": {"v": range(11)}}, "11 rows.*10 points"),
        (iter([GRID]), {"values": {"v": range(9)}}, "9 rows"),
        (TABLE, {"like": XY, "values": {"a": 1}}, "rename"),
    ],
)
def test_bad_arguments_are_refused(points, options, message):
    with pytest.raises(InputError, match=message):
        load(points, **options)


def test_keep_and_ignore_narrow_the_columns():
    source = read(TABLE, like=XY, keep=["B"], ignore=["c", "absent"])
    assert source.dropped == ("a", "lon", "lat", "z")
    assert [chunk.columns.to_pydict() for chunk in source] == [{"b": [2]}]
    with pytest.raises(UnknownKeyError, match="keep names 'typo'"):
        read(TABLE, like=XY, keep=["typo"])


def test_values_run_on_across_chunks():
    labels = pd.Series(list("abcdefghij"))
    assert load(iter([GRID[:3], GRID[3:]]), values={"label": labels}).columns == {"label": list("abcdefghij")}


def test_long_text_is_cut_into_chunks_that_know_their_rows():
    chunks = list(read({"x": range(100), "y": range(100), "note": ["a" * 1000] * 100}, chunk_bytes=10_000))
    assert max(chunk.columns.nbytes for chunk in chunks) <= 10_000
    assert all(chunk.name_row(0) == f"row {chunk.points[0, 0]:.0f}" for chunk in chunks)


def wide():
    return {f"n{number}": np.zeros(1000) for number in range(500)}


def skewed():
    return ["a" * 10_000] * 100 + [""] * 900


def as_stream(columns):
    return pa.table(columns).to_reader()


LARGE_COLUMNS = {
    "500 columns": wide,
    "list": lambda: {"note": skewed()},
    "objects": lambda: {"note": pd.Series(skewed(), dtype=object)},
    "pandas text": lambda: {"note": pd.Series(skewed(), dtype="string")},
    "categories": lambda: {"note": pd.Series([*skewed()[:-1], None], dtype="category")},
    "dictionary": lambda: {"note": pa.array([*skewed()[:-1], None]).dictionary_encode()},
    "views": lambda: {"note": pa.array(["", *skewed()], pa.string_view())[1:]},
}


@pytest.mark.parametrize("form", [dict, pa.table, as_stream, "values"])
@pytest.mark.parametrize("kind", LARGE_COLUMNS)
def test_chunks_are_bounded_in_bytes_and_so_is_making_them(form, kind):
    points, columns, limit = {"x": np.arange(1000.0), "y": np.zeros(1000)}, LARGE_COLUMNS[kind](), 100_000
    table, values = (points, columns) if form == "values" else (form(points | columns), None)
    before, rows = pa.total_allocated_bytes(), 0

    for chunk in read(table, values=values, chunk_bytes=limit):
        assert chunk.points.nbytes + chunk.columns.nbytes <= 1.3 * limit
        assert pa.total_allocated_bytes() - before <= 4 * limit
        rows += len(chunk.points)
    assert rows == 1000


@pytest.mark.parametrize("note", ["a" * 1000, ["a" * 1000] * 1000], ids=["scalar", "list"])
def test_text_beside_a_ready_array_is_cut_too(note):
    sizes = [chunk.columns.nbytes for chunk in read(np.zeros((1000, 2)), values={"note": note}, chunk_bytes=100_000)]
    assert max(sizes) <= 100_000 < 1_000_000 <= sum(sizes)


def test_numbers_beside_a_ready_array_are_not_copied():
    numbers = np.arange(10)
    [chunk] = read(GRID, values={"n": numbers}, chunk_bytes=16)
    assert np.shares_memory(chunk.points, GRID) and np.shares_memory(chunk.columns["n"].to_numpy(), numbers)
