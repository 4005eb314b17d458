"""Rows with a missing or impossible coordinate are refused, or on request counted and passed over."""

from pathlib import Path

import numpy as np
import pytest
from storage_checks import SMALL_MEMORY, assert_exact, plain_contents, stored
from test_cli import attempt, folder, table  # noqa: F401

import kdstore
from kdstore import MISSING, SkippedRowsWarning

STOPS = "name,lat,lon\nA,,\nB,1,2\nC,3,-999\nD,NA,unknown\nE,91,0\nF,5,3.4e38\nG,5,6\n"


@pytest.mark.parametrize("longitude", [-999, -9999, 3.4e38, 720.5, None, np.nan])
def test_the_error_names_the_row_and_the_option(longitude):
    with pytest.raises(kdstore.InputError, match="row 1 .*--skip-invalid"):
        kdstore.build(None, {"lat": [0, 0], "lon": [720, longitude]})


def test_skipped_rows_use_up_their_ids(path):
    Path("stops.csv").write_text(STOPS)
    with pytest.warns(SkippedRowsWarning, match=r"5 rows .* row 0 \(stops.csv, line 2\)") as heard:
        index = kdstore.build(path, "stops.csv", skip_invalid=True)
        assert index.append("stops.csv", skip_invalid=True) == range(7, 14)

    assert [warning.message.count for warning in heard] == [5, 5]
    assert stored(path) == plain_contents(path) == {1: (1, 2, "B"), 6: (5, 6, "G"), 8: (1, 2, "B"), 13: (5, 6, "G")}
    with pytest.raises(KeyError, match="skipped"):
        index.get(0)


@pytest.mark.filterwarnings("ignore::kdstore.SkippedRowsWarning")
@pytest.mark.parametrize("memory", [SMALL_MEMORY, "1GB"])
def test_what_remains_is_exact(path, rng, memory):
    points = rng.random((9000, 2))
    points[rng.random(9000) < 0.3, 0], points[:1500], points[-3:] = np.nan, np.inf, 1e200
    index = kdstore.build(path, points[:6000], skip_invalid=True, memory=memory)
    index.append(points[6000:], skip_invalid=True)
    ids = np.flatnonzero(points[:, 0] < 1)

    assert index.next_id == 9000
    assert_exact(index, points[ids], ids)


@pytest.mark.filterwarnings("ignore::kdstore.SkippedRowsWarning")
def test_ids_are_used_up_even_if_no_row_is_left(path):
    index = kdstore.build(path, [[np.nan, 0]], values={"a": [1]}, skip_invalid=True)
    index.append([[np.nan, 0]], values={"a": [1]}, skip_invalid=True)
    with index.transaction():
        index.append([[np.nan, 0]], values={"a": [1]}, skip_invalid=True)
        assert index.delete([2]) == 0
        index.append([[1, 1]], values={"a": [7]})

    assert stored(path) == {3: (1, 1, 7)}


@pytest.mark.filterwarnings("ignore::kdstore.SkippedRowsWarning")
@pytest.mark.parametrize("axes", [("x", "y"), ("lat", "lon")])
@pytest.mark.parametrize("where", [None, "kind > 0"])
def test_a_skipped_query_finds_nothing(axes, where):
    def named(points):
        return dict(zip(axes, np.transpose(points), strict=True))

    index = kdstore.build(None, named([[0, 0], [1, 1]]), values={"kind": [1, 2]})
    queries, options = named([[np.nan, 0], [1, 1], [0, 1e200]]), {"skip_invalid": True, "where": where}

    assert index.nearest(queries, **options).ids.tolist() == [[MISSING], [1], [MISSING]]
    assert next(index.iter_nearest(queries, **options)).distances.tolist() == [[np.inf], [0], [np.inf]]
    assert index.within(queries, np.inf, **options).counts.tolist() == [0, 2, 0]
    assert index.count_within(queries, [0, 0, 0], **options).tolist() == [0, 1, 0]
    assert index.count_within(named([np.nan, 0]), np.inf, **options) == 0
    assert index.classify(queries, "kind", 1, **options).tolist() == [None, 2, None]
    assert index.count_in_box(named([[-1, -np.inf]] * 3), queries, **options).tolist() == [0, 2, 0]


def test_the_commands_count_what_they_skip():
    Path("stops.csv").write_text(STOPS)
    assert "--skip-invalid" in attempt("build i.h5 stops.csv").stderr
    assert "skipped 5 rows" in attempt("build i.h5 stops.csv --skip-invalid -q").stderr

    command = "nearest i.h5 --from stops.csv --skip-invalid --carry name --columns ''"
    assert table(command)["id"] == ["", "1", "", "", "", "", "6"] and attempt(command).stderr.count("skipped 5") == 1
    assert table("within i.h5 --from stops.csv --skip-invalid --radius 1km --count")["count"] == list("0100001")
    assert table("predict i.h5 --from stops.csv --skip-invalid --column name -k 1")["name"] == ["", "B", *[""] * 4, "G"]
