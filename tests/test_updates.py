"""Stored columns can be set, added and dropped, while ids and coordinates stay."""

import pickle

import brute
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from storage_checks import SMALL_MEMORY, beside, contents, every_type, expected, labelled, plain_contents, stored

import kdstore


@pytest.fixture
def index(path):
    """Ids 0 to 999 but for 7, in two segments."""
    index = kdstore.build(path, labelled(range(900)))
    index.append(labelled(range(900, 1000)))
    index.delete([7])
    return index


LIVE = [i for i in range(1000) if i != 7]


def column(index, name):
    """Return {id: value}, as the file has it."""
    position = index.dim + index.columns.index(name)
    rows = stored(index.path)
    assert rows == plain_contents(index.path) == contents(index)
    return {i: row[position] for i, row in rows.items()}


def test_values_follow_the_order_of_the_ids(index):
    assert index.update({"number": [-1, -2, -3], "name": "x"}, [950, 3, 40]) == 3

    assert column(index, "number") == {i: i for i in LIVE} | {950: -1, 3: -2, 40: -3}
    assert index.get([3, 4, 950])["name"].tolist() == ["x", "né 4", "x"]


def test_values_for_a_filter_or_for_every_row_are_in_id_order(index):
    chosen = [i for i in LIVE if i * 37 % 101 / 4 < 3]
    assert index.update({"number": -np.arange(len(chosen))}, where="x < 3") == len(chosen)
    assert column(index, "number") == {i: i for i in LIVE} | {i: -n for n, i in enumerate(chosen)}

    assert index.update({"rank": np.arange(999)}) == 999
    assert column(index, "rank") == {i: n for n, i in enumerate(LIVE)}


def test_a_new_column_is_missing_in_other_rows_and_in_appends_that_lack_it(index):
    index.update({"checked": True}, [1, 901])
    index.append(labelled([1000]))
    index.append(labelled([1001]) | {"checked": [False]})
    wanted = dict.fromkeys([*LIVE, 1000]) | {1: True, 901: True, 1001: False}

    assert column(index, "checked") == wanted
    index.rebalance()
    assert column(index, "checked") == wanted
    with pytest.raises(kdstore.InputError, match="number"):
        index.append({"x": [1], "y": [1], "name": ["a"]})


@pytest.mark.parametrize("count", [1, 5, 200])  # a patch of one value, a patch, and whole columns
@pytest.mark.parametrize("memory", [SMALL_MEMORY, "1GB"])
def test_every_type_can_be_updated_again_and_again(path, rng, count, memory):
    kdstore.build(path, every_type(range(500)))
    index, rows = kdstore.open(path, "r+", memory=memory), expected(range(500), every_type)
    for _ in range(3):
        ids, donors = rng.choice(500, count, replace=False), rng.choice(10_000, count, replace=False)
        assert index.update(every_type(donors).drop_columns(["x", "y"]), ids) == count
        new = expected(donors, every_type).values()
        rows |= {i: rows[i][:2] + row[2:] for i, row in zip(ids.tolist(), new, strict=True)}
        assert stored(path) == plain_contents(path) == rows
    index.rebalance()
    assert stored(path) == plain_contents(path) == rows and beside(path) == []


def test_an_update_larger_than_memory_gives_the_same(path, rng):
    kdstore.build(path, rng.random((150_000, 2)))
    index, ids = kdstore.open(path, "r+", memory=SMALL_MEMORY), rng.permutation(150_000)
    index.update({"twice": 2 * ids, "text": ids.astype(str)}, ids)

    found = index.get(np.arange(150_000))
    assert np.array_equal(found["twice"], 2 * found.ids) and found["text"].tolist() == list(map(str, found.ids))
    index.verify()
    assert beside(path) == []


@pytest.mark.parametrize("ids", [[5, 500, 950], LIVE[::2]])
def test_searches_see_the_new_values_though_the_filter_was_used_before(index, ids):
    points, where = np.column_stack([labelled(ids)[axis] for axis in "xy"]), "number < 0 and name == 'new'"
    assert index.count_within([5, 5], 100, where=where) == 0
    index.update({"number": -1, "name": "new"}, ids)

    found = index.nearest([[5, 5], [20, 1]], 3, where=where)
    assert found.ids.tolist() == brute.nearest(points, [[5, 5], [20, 1]], 3, ids=ids)[1].tolist()
    assert index.classify(points[0], "name", k=1) == "new"
    assert index.count_within([5, 5], 100, where=f"number == {ids[1]}") == 0


def test_readers_and_results_keep_their_snapshot(index, path):
    reader, result = kdstore.open(path), index.get([1])
    index.update({"number": 0})
    index.drop_columns("name")
    index.rebalance()

    assert contents(reader) == expected(LIVE) and (result["number"], result["name"]) == (1, "né 1")
    reader.refresh()
    assert reader.columns == ["number"] and reader.get([1])["number"] == 0


@pytest.mark.parametrize("missing", [None, np.ma.masked])
def test_a_value_can_be_made_missing(index, missing):
    index.update({"number": missing, "name": missing}, [1])

    assert stored(index.path)[1][2:] == (None, None)


def test_names_match_in_any_case_and_types_apply_to_new_columns(index):
    index.update({"NUMBER": 5, "class": 2}, [1], types={"class": "uint8"})

    assert index.columns == ["number", "name", "class"] and index.info()["columns"]["class"] == "uint8"
    assert stored(index.path)[1][2:] == (5, "né 1", 2)


def test_pandas_values_go_by_their_labels(index):
    frame = index.get([1, 2, 3]).to_pandas().set_index("id", drop=False)
    index.update({"number": (10 * frame["number"]).sort_values(ascending=False)}, frame["id"])

    assert index.get([1, 2, 3])["number"].tolist() == [10, 20, 30]
    index.update({"number": pd.Series([-5, -9, -2], index=[5, 9, 2])}, [2, 5, 9])
    assert index.get([2, 5, 9])["number"].tolist() == [-2, -5, -9]
    for labels, choice in [([1, 0], {"where": "id < 2"}), ([0, 1], {"ids": [1, 0]})]:
        with pytest.raises(kdstore.InputError, match="label"):
            index.update({"number": pd.Series([1, 2], index=labels)}, **choice)


def test_a_file_with_ids_updates_those_rows(index, tmp_path):
    (tmp_path / "new.csv").write_text("Number;ID;name\n-1;901;007\n;2;b\n")

    assert index.update(tmp_path / "new.csv") == 2
    assert [stored(index.path)[i][2:] for i in (901, 2)] == [(-1, "007"), (None, "b")]


@pytest.mark.parametrize(
    ("values", "choice", "message"),
    [
        ({"x": 1}, {}, "coordinate"),
        ({"Y": 1}, {}, "coordinate"),
        ({"id": 1}, {}, "ids never change"),
        ({}, {}, "one or more"),
        ({"number": 1, "NUMBER": 2}, {}, "different"),
        ({"number": [1, 2]}, {}, "2 rows"),
        ({"number": [1, 2]}, {"ids": [1, 2, 3]}, "2 rows"),
        ({"number": [1, 2]}, {"ids": [1, 1]}, "more than once"),
        ({"number": 1}, {"ids": [7]}, "7"),
        ({"number": 1}, {"ids": [1000]}, "1000"),
        ({"number": 1}, {"ids": [1], "where": "x > 1"}, "not several"),
        ({"number": 1.5}, {"ids": [1]}, "1.5"),
        ({"number": [1, "a"]}, {"ids": [1, 2]}, "number"),
        ({"number": "oak"}, {}, "number"),
        ({"number": 1}, {"types": {"number": "int8"}}, "new columns"),
        ([1, 2], {"ids": [1, 2]}, "map names"),
    ],
)
def test_a_bad_update_names_the_cause_and_changes_nothing(index, path, values, choice, message):
    before = path.read_bytes()
    with pytest.raises(kdstore.KDStoreError, match=message):
        index.update(values, **choice)

    assert path.read_bytes() == before and beside(path) == []


def test_an_update_of_no_rows_still_adds_its_column(index):
    assert index.update({"number": 1}, []) == index.update({"new": 1.5}, where="x < 0") == 0
    assert column(index, "new") == dict.fromkeys(LIVE)


def test_a_dropped_column_is_gone_and_its_name_is_free(index, path):
    index.update({"number": -1}, [1])
    index.drop_columns(["number"])
    index.append(labelled([1000]))
    assert index.columns == ["name"]
    assert stored(path) == plain_contents(path) == {i: (*r[:2], r[3]) for i, r in expected([*LIVE, 1000]).items()}

    index.update({"number": "two"}, [2])
    assert column(index, "number") == dict.fromkeys([*LIVE, 1000]) | {2: "two"}


@pytest.mark.parametrize("change", ["rebalance", "save"])
def test_dropped_deleted_and_replaced_text_is_not_carried_into_a_new_file(path, change):
    index = kdstore.build(path, labelled(range(100)), values={"secret": [f"hush {i}" for i in range(100)]})
    index.append(labelled([100, 101]), values={"secret": ["hush", "hush"]})
    index.update({"name": "anon"}, range(3, 101))
    index.update({"name": "anon"}, [0, 1, 2])
    index.delete([101])
    index.drop_columns("secret")
    index.rebalance() if change == "rebalance" else index.save(path, overwrite=True)

    assert b"hush" not in path.read_bytes() and "né".encode() not in path.read_bytes()


@pytest.mark.parametrize(("names", "message"), [("x", "coordinate"), (["name", "none"], "none"), ("id", "id")])
def test_only_stored_columns_can_be_dropped(index, names, message):
    with pytest.raises(kdstore.KDStoreError, match=message):
        index.drop_columns(names)

    assert kdstore.open(index.path).columns == ["number", "name"]


def test_each_call_in_a_transaction_sees_the_earlier_ones(index, path):
    with index.transaction():
        index.append(labelled([1000, 1001]))
        index.update({"late": True}, where="number >= 999")
        assert index.delete(where="late and number == 1000") == 1
        index.drop_columns("name")
        assert stored(path) == expected(LIVE)

    assert column(index, "late") == dict.fromkeys(LIVE) | {999: True, 1001: True}


def test_the_values_of_an_update_can_be_reused_before_its_transaction_ends(index):
    values = np.array([-1, -2])
    with index.transaction():
        index.update({"number": values}, [1, 2])
        values[:] = 0

    assert index.get([1, 2])["number"].tolist() == [-1, -2]


def test_an_updated_index_in_memory_can_be_pickled_and_saved(path):
    index = kdstore.build(None, [[0, 0], [1, 1], [2, 2]])
    index.update({"when": np.datetime64("2020-01-01T00:00:00")}, [1])
    pickle.loads(pickle.dumps(index)).save(path)

    assert stored(path) == plain_contents(path) == contents(index)
    assert index.get([0, 1]).to_arrow()["when"].cast(pa.int64()).to_pylist() == [None, 1577836800]


def test_places_keep_their_coordinates(path):
    index = kdstore.build(path, {"lat": [1.0, 2.0], "lon": [3.0, 4.0]})
    index.update({"people": [5, 6]})
    for call in [lambda: index.update({"lat": 0}), lambda: index.update({"Longitude": 0})]:
        with pytest.raises(kdstore.InputError, match="coordinate"):
            call()
    index.drop_columns("people")

    assert stored(path) == {0: (1, 3), 1: (2, 4)}


def test_a_small_update_writes_little_and_many_do_not_fill_the_disk(path, rng):
    index = kdstore.build(path, rng.random((20_000, 2)), values={"class": np.zeros(20_000)})
    size = path.stat().st_size
    index.update({"class": rng.random(100)}, np.arange(100))
    assert path.stat().st_size - size < 16_000

    for _ in range(40):
        index.update({"class": rng.random(20_000)})
    assert path.stat().st_size < 4 * size


@pytest.fixture
def clashing():
    """An index whose columns have the names that lead a table of results."""
    columns = {"id": np.float32([5, 6, 7]), "distance": np.float32([7, 8, 9]), "query": ["a", "b", "c"]}
    return kdstore.build(None, np.array([[0.0], [1], [3]]), values=columns)


def test_a_new_name_with_the_prefix_stored_leaves_the_column_without_it_alone(clashing):
    clashing.update({"stored_query": "z"})
    clashing.aggregate(None, "distance", "max", k=2, store="stored_distance")

    rows = clashing.get([0, 1, 2])
    assert (rows["query"].tolist(), rows["stored_query"].tolist()) == (["a", "b", "c"], ["z"] * 3)
    assert (rows["distance"].tolist(), rows["stored_distance"].tolist()) == ([7, 8, 9], [1, 1, 2])


def test_dropping_a_name_with_the_prefix_stored_leaves_the_column_without_it_alone(clashing):
    with pytest.raises(KeyError, match="no column 'stored_distance'"):
        clashing.drop_columns("stored_distance")

    assert clashing.columns == ["id", "distance", "query"]


def test_an_exported_column_called_id_can_be_updated_from_its_file(clashing, tmp_path):
    clashing.export(tmp_path / "rows.csv", columns=["id"])
    clashing.update({"stored_id": 0})
    assert clashing.get([0, 1, 2])["id"].tolist() == [0, 0, 0]

    clashing.update(tmp_path / "rows.csv")

    assert clashing.get([0, 1, 2])["id"].tolist() == [5, 6, 7]


def test_answers_are_not_stored_over_an_unsuitable_column_by_its_second_name(clashing):
    with pytest.raises(kdstore.InputError, match="'id' holds float32"):
        clashing.aggregate(None, "distance", "max", k=2, store="stored_id")


def test_each_column_of_a_table_of_results_can_be_read_by_its_name_there():
    index = kdstore.build(None, np.zeros((1, 1)), values={"id": [5], "stored_id": [6], "distance": [7]})
    near = index.nearest([[0.0]])

    table = near.to_arrow().drop_columns(["query", "id", "distance"]).to_pydict()

    assert len(table) == 4
    assert {name: near[name][0].tolist() for name in table} == table
