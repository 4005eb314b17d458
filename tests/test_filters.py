import gc
import weakref

import brute
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from worlds import INF, assert_matches, assert_neighbors, assert_pairs, grid, grow, hits, joined, scatter

import kdstore
from kdstore.filter.selection import Selection

BIG = 2**53
TIMES = ["2024-01-01", "2024-03-01T12:30", None, "2024-07-01T00:00:00.000000001", "1969-12-31T23:59:59.5"]
STAMPS = pa.array(np.array(TIMES, "M8[ns]"))
COLUMNS = {
    "x": [0.0, 1, 2, 3, 4],
    "y": [0.0] * 5,
    "n": pa.array([1, 2, None, -4, 5], pa.int8()),
    "big": pa.array([BIG, BIG + 1, BIG + 2, None, 2**63 - 1]),
    "rounded": np.array([BIG, BIG, BIG + 2, 0, 2**63], float),
    "huge": np.array([0, 2**64 - 1, 2**63, 5, 1], np.uint64),
    "f": [0.1, np.nan, -0.0, 1.5e308, INF],
    "f32": np.array([0.1, 0.2, 2**24, np.nan, INF], np.float32),
    "flag": pa.array([True, False, None, True, False]),
    "name": pa.array(["NA", "", None, "a `b` & c", "Zürich"]),
    "odd name (m)": [5, 4, 3, 2, 1],
    "class": [0, 1, 0, 1, 0],
    "when": STAMPS,
    "paris": STAMPS.cast(pa.timestamp("ns", "Europe/Paris")),
    "day": np.array(TIMES, "M8[ns]").astype("M8[D]"),
}


@pytest.fixture(scope="module")
def table():
    return kdstore.build(None, COLUMNS)


@pytest.mark.parametrize(
    ("where", "ids"),
    [
        ("n > 1", [1, 4]),
        ("n != 2", [0, 3, 4]),
        ("not n == 2", [0, 3, 4]),
        ("not (n > 1 and x < 9)", [0, 3]),
        ("n > 1 or x == 2", [1, 2, 4]),
        ("n > 1 & x < 2 | ~(id > 0)", [0, 1]),
        ("-4 <= n < +2", [0, 3]),
        ("n < 1.5", [0, 3]),
        ("n >= 1.5", [1, 4]),
        ("n == 1.5", []),
        ("n != 1.5", [0, 1, 3, 4]),
        ("n < 1000 and n > -inf", [0, 1, 3, 4]),
        ("n in [1, 5.0, 2.5, 258]", [0, 4]),
        ("n not in (1, 5)", [1, 3]),
        ("n == [1, 2]", [0, 1]),
        ("n in []", []),
        ("n not in []", [0, 1, 3, 4]),
        ("n > x", [0, 1, 4]),
        (f"big == {BIG + 1}", [1]),
        (f"big > {BIG}", [1, 2, 4]),
        (f"big in [{BIG + 1}, {2**63}]", [1]),
        (f"big >= {2**63}", []),
        ("big > n", [0, 1, 4]),
        ("big == rounded", [0, 2]),
        ("big > rounded", [1]),
        ("rounded > big", [4]),
        ("huge > big", [1, 2]),
        ("huge > n", [1, 3]),
        ("f32 > f", [0, 2]),
        (f"huge > {2**63}", [1]),
        ("huge > -1", [0, 1, 2, 3, 4]),
        ("f != 0.1", [2, 3, 4]),
        ("f in [0]", [2]),
        ("f == 1.5e308", [3]),
        ("f > 1.2e308", [3, 4]),
        ("f < inf", [0, 2, 3]),
        (f"f > {10**400}", [4]),
        ("f32 == 0.1", [0]),
        ("f32 in [0.2]", [1]),
        (f"f32 >= {2**24 + 1}", [4]),
        ("f32 > 1e39", [4]),
        ("f32 == 1e39", []),
        ("flag", [0, 3]),
        ("not flag", [1, 4]),
        ("flag == False", [1, 4]),
        ("flag in [True]", [0, 3]),
        ("name == 'NA'", [0]),
        ("name == ''", [1]),
        ("name != 'NA'", [1, 3, 4]),
        ('name in ["a `b` & c", "Zürich"]', [3, 4]),
        ("name > 'Z'", [3, 4]),
        ("`odd name (m)` < 3 and `class` == 1", [3]),
        ("  id in [1, 3]\n and x > 1", [3]),
        ("when >= '2024-03-01'", [1, 3]),
        ("when == '2024-03-01 12:30'", [1]),
        ("when > '2024-07-01T00:00:00'", [3]),
        ("when in ['2024-07-01T00:00:00.000000001', '1969-12-31T23:59:59.5']", [3, 4]),
        ("when < '9999-01-01'", [0, 1, 3, 4]),
        ("paris == '2024-03-01T13:30'", [1]),
        ("paris == '2024-03-01T12:30Z'", [1]),
        ("day < '2024-03-01T00:00:00.5'", [0, 1, 4]),
        ("day < when", [1, 3, 4]),
    ],
    ids=lambda value: str(value)[:40],
)
def test_expressions_are_exact_and_missing_values_never_match(table, where, ids):
    assert table.within([0, 0], INF, where=where, sort=True).ids.tolist() == ids


@pytest.mark.parametrize(
    "where",
    [
        *["", " ", "n", "True", "1 < 2", "n = 1", "n >", "(n > 1", "`n > 1", "n > 1; n", "n > 1 # all", "n\0 > 1"],
        *["n + 1 > 2", "n is None", "n == None", "n > 1j", "n in n", "n < [1]", "n in [[1]]", "n in [x]", "n == b'1'"],
        *["n == 'a'", "name > 1", "name == n", "when > 5", "when > 'soon'", "when > '2024-01-01T00:00Z'"],
        *["when < paris", "nothing > 1", "@n > 1", "name.str.len() > 1", "name == '\\ud800'", "name == '\ud800'"],
        *["(" * 5000 + "flag" + ")" * 5000, "not " * 5000 + "flag", "n > " + "1+" * 50_000 + "1"],
        *["n > " + "9" * 5000, "name == 0x" + "f" * 5000, "flag or " * 200_000 + "flag", "n > 9**9**9**9"],
    ],
    ids=lambda where: ascii(where[:30]),
)
def test_bad_expressions_are_refused_in_one_short_line(table, where):
    with pytest.raises(kdstore.KDStoreError) as caught:
        table.iter_nearest([0, 0], where=where)

    assert isinstance(caught.value, ValueError)
    assert len(str(caught.value).splitlines()) == 1
    assert len(str(caught.value)) < 400


@pytest.mark.parametrize(
    "template",
    ["{}", "n > {}", "n in [{}]", "(lambda: {})()", "[{} for _ in (1,)]", 'name == f"{{{}}}"', "(a := {})", "`{}`"],
)
def test_an_expression_is_never_run(table, tmp_path, monkeypatch, template):
    monkeypatch.chdir(tmp_path)

    with pytest.raises(kdstore.KDStoreError):
        table.nearest([0, 0], where=template.format("__import__('pathlib').Path('ran').touch()"))
    assert not list(tmp_path.iterdir())


@pytest.fixture(params=["afterwards", "masks", "own tree"])
def strategy(request, monkeypatch):
    """Steer `Selection` to one way of filtering, whatever it would cost."""
    scope = Selection.scope

    def is_cheaper_afterwards(self, count):
        return request.param == "afterwards" and not self.is_everything and count < 10**6

    def steered_scope(self, queries=0, narrow=False):
        return scope(self, queries * 10**6 if request.param == "own tree" else 0, narrow)

    monkeypatch.setattr(Selection, "is_cheaper_afterwards", is_cheaper_afterwards)
    monkeypatch.setattr(Selection, "scope", steered_scope)


def labelled(rng, count, texture="lattice"):
    """Return a world, and for each id a rank below 1000, a tenth of them missing."""
    points, ranks = (
        scatter(rng, count, 2, texture),
        np.ma.array(rng.integers(1000, size=count), mask=rng.random(count) < 0.1),
    )
    ranks[0] = np.ma.masked
    columns = {"x": points[:, 0], "y": points[:, 1], "big": ranks + BIG, "name": ranks.filled(-1).astype(str)}
    return grow(rng, points, table=lambda rows: {name: values[rows] for name, values in columns.items()}), ranks


@pytest.mark.parametrize("limit", [0, 2, 200])
@pytest.mark.parametrize("form", ["expression", "array"])
@pytest.mark.parametrize("texture", ["smooth", "lattice"])
def test_every_search_finds_just_the_points_that_pass(rng, strategy, limit, form, texture):
    world, ranks = labelled(rng, 1500, texture)
    where = f"big < {BIG + limit} and name != '7'" if form == "expression" else (ranks < limit) & (ranks != 7)
    passing, index = world.only(((ranks < limit) & (ranks != 7)).filled(False)), world.index
    queries = scatter(rng, 9, 2, texture)

    assert_neighbors(index.nearest(queries, 5, where=where), passing, queries, 5)
    found = joined(index.iter_nearest(queries, 5, where=where, max_distance=0.25))
    assert_neighbors(found, passing, queries, 5, max_distance=0.25)
    matches = index.within(queries, 0.5, where=where, sort=True)
    assert_matches(matches, passing, queries, 0.5)
    assert index.count_within(queries, 0.5, where=where).tolist() == matches.counts.tolist()
    assert hits(*index.iter_within(queries, 0.5, where=where)) == hits(matches)
    inside = brute.in_box(passing.points, [0, 0], [1, 0.5], ids=passing.ids).tolist()
    assert index.in_box([0, 0], [1, 0.5], where=where, sort=True).ids.tolist() == inside
    assert index.count_in_box([0, 0], [1, 0.5], where=where) == len(inside)
    assert_neighbors(index.self_nearest(3, where=where), passing, world.points, 3, exclude=world.ids)
    assert np.array_equal(joined(index.iter_self_nearest(3, where=where))[1], index.self_nearest(3, where=where).ids)
    assert_pairs(index.pairs(0.25, where=where, sort=True), brute.pairs(passing.points, 0.25, ids=passing.ids))


@pytest.mark.parametrize(
    ("limit", "count", "made"),
    [(500, 1, set()), (500, 300, {"masks", "masked_trees"}), (2, 300, {"masks", "own_trees"})],
)
def test_the_way_of_filtering_suits_the_batch_and_the_share_that_passes(rng, limit, count, made):
    (world, ranks), queries = labelled(rng, 70_000, "smooth"), scatter(rng, count, 2)

    distances, ids = world.index.nearest(queries, 2, where=f"big < {BIG + limit}")
    assert_neighbors((distances[:9], ids[:9]), world.only((ranks < limit).filled(False)), queries[:9], 2)
    selected = world.index._view.cache["where"][0]
    assert {name for name in ("masks", "masked_trees", "own_trees") if getattr(selected, name)} == made


@pytest.mark.parametrize("options", [{"period": [1.0, INF]}, {"dtype": "float32"}])
def test_filters_keep_the_index_s_space(rng, strategy, options):
    world = grow(rng, scatter(rng, 2000, 2).astype(np.float32), **options)
    passing, queries = world.only(np.arange(2000) >= 1750), scatter(rng, 20, 2)

    found = world.index.nearest(queries, 5, where="id >= 1750")
    assert_neighbors(found, passing, queries, 5, period=options.get("period"))


def test_a_filter_reaches_past_any_number_of_nearer_points():
    index = kdstore.build(None, np.arange(1000)[:, None])

    distances, ids = index.nearest([149], k=2, where=np.arange(1000) % 100 == 0)
    assert (ids.tolist(), distances.tolist()) == ([100, 200], [49, 51])


def test_a_repeated_filter_sees_changes():
    index = kdstore.build(None, grid(3))
    assert index.count_within([0, 0], 9, where="x > 1") == 3

    index.append([5, 5])
    index.delete([6, 7])
    assert index.count_within([0, 0], 9, where="x > 1") == 2


def test_a_filter_does_not_keep_a_closed_index_mapped(path):
    index = kdstore.build(path, grid(3))
    gc.disable()
    try:
        assert index.count_within([0, 0], 9, where="x > y") == 3
        view = weakref.ref(index._view)
        index.close()
        assert view() is None
    finally:
        gc.enable()


def test_a_missing_entry_of_a_bool_array_never_matches(table):
    for where in [
        pd.Series([1, None, 0, 3, 0], dtype="Int64") > 0,
        np.ma.array([1, 1, 0, 1, 0], bool, mask=[0, 1, 0, 0, 0]),
    ]:
        assert table.within([0, 0], 9, where=where, sort=True).ids.tolist() == [0, 3]


def test_a_stored_column_called_id_must_be_told_from_the_index_s_ids():
    index = kdstore.build(None, {"x": [0, 1], "y": [0, 0], "id": [1, 0]})

    assert index.within([0, 0], 9, where="stored_id == 0").ids.tolist() == [1]
    assert index.within([0, 0], 9, where="index_id == 0").ids.tolist() == [0]
    with pytest.raises(kdstore.InputError, match="ambiguous"):
        index.within([0, 0], 9, where="id == 0")


def test_filters_work_on_the_globe(rng, strategy):
    points = rng.uniform([-90, -180], [90, 180], (2000, 2))
    world = grow(rng, points, table=lambda rows: {"lat": points[rows, 0], "lon": points[rows, 1]})

    found = world.index.nearest({"lat": points[:20, 0], "lon": points[:20, 1]}, 5, where="latitude > 70")
    assert_neighbors(found, world.only(points[:, 0] > 70), points[:20], 5, sphere=brute.EARTH_RADIUS)


@pytest.mark.parametrize("where", ["Classification == 2", "`Point Source` == 7", "size_µm > 2", "SIZE_µM > 2", "X > 0"])
def test_a_filter_takes_the_spellings_that_keep_does(where):
    table = {"x": [0, 1], "y": [0, 0], "classification": [1, 2], "point_source": [6, 7], "size_µm": [1, 3]}
    index = kdstore.build(None, table, keep=["Classification", "Point Source", "size_µm"])

    assert index.within([0, 0], 9, where=where).ids.tolist() == [1]


def test_a_spelling_that_fits_two_columns_is_refused():
    index = kdstore.build(None, {"x": [0, 1], "y": [0, 0], "Mag": [1, 2], "mag": [2, 1]})

    assert index.within([0, 0], 9, where="Mag == 2").ids.tolist() == [1]
    with pytest.raises(kdstore.KDStoreError, match="'MAG'"):
        index.delete(where="MAG == 2")
