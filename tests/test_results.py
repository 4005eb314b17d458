import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from worlds import INF, grid, grow, hits, scatter

import kdstore
from kdstore import MISSING

BIG = 2**60 + 1


@pytest.fixture
def index():
    """Four points along x in two commits, of which id 1 is deleted."""
    rows = pa.table(
        {
            "x": [0.0, 1, 2, 3],
            "y": [0.0] * 4,
            "big": [BIG, BIG + 1, BIG + 2, BIG + 3],
            "name": ["a", "b", None, "d"],
            "flag": [True, False, False, True],
            "when": np.arange(4).astype("M8[s]"),
            "distance": np.arange(4, dtype=np.uint8),
        }
    )
    index = kdstore.build(None, rows[:3])
    index.append(rows[3:])
    index.delete([1])
    return index


def test_columns_have_the_shape_of_the_ids_and_misses_are_masked(index):
    found = index.nearest([[2.9, 0], [50, 0]], 2, max_distance=1)

    assert found["big"].dtype == np.int64
    assert found["big"].tolist() == [[BIG + 3, BIG + 2], [None, None]]
    assert found["name"].tolist() == [["d", None], [None, None]]
    assert found["flag"].tolist() == [[True, False], [None, None]]
    assert found["when"][0, 0] == np.datetime64(3, "s")
    assert found["x"].tolist() == [[3, 2], [None, None]]
    np.testing.assert_array_equal(found.points, [[[3, 0], [2, 0]], np.full((2, 2), np.nan)])
    with pytest.raises(IndexError):
        np.arange(4)[found.ids]


def test_k_of_one_is_not_squeezed_but_one_point_drops_the_leading_axis(index):
    assert index.nearest([[0, 0]]).ids.shape == (1, 1)
    assert index.nearest([0, 0]).ids.shape == index.nearest({"x": 0, "y": 0})["name"].shape == (1,)
    assert index.count_within([0, 0], 1).shape == index.count_in_box([0, 0], [1, 1]).shape == ()
    assert index.within([0, 0], 2).offsets.tolist() == [0, 2]


def test_to_pandas_keeps_big_integers_beside_unmatched_queries(index):
    frame = index.nearest([[3, 0], [50, 0], [0, 0]], 2, max_distance=1).to_pandas()

    assert list(frame) == ["query", "id", "distance", "x", "y", "big", "name", "flag", "when", "stored_distance"]
    assert frame["query"].tolist() == [0, 0, 1, 2]
    assert frame["id"].tolist() == [3, 2, pd.NA, 0]
    assert frame["distance"].tolist() == [0, 1, INF, 0]
    assert frame["big"].tolist() == [BIG + 3, BIG + 2, pd.NA, BIG]
    assert [str(frame[name].dtype) for name in ("big", "flag", "stored_distance")] == ["Int64", "boolean", "UInt8"]


def test_tables_hold_a_row_for_each_hit(index):
    assert index.within([[9, 9], [3, 0]], 1, sort=True).to_arrow(["name"]).to_pydict() == {
        "query": [1, 1],
        "id": [3, 2],
        "distance": [0, 1],
        "name": ["d", None],
    }
    assert index.in_box([0, 0], [1, 1]).to_pandas("name").to_dict("list") == {"query": [0], "id": [0], "name": ["a"]}
    assert index.self_nearest().to_pandas([]).values.tolist() == [[0, 2, 2], [2, 3, 1], [3, 2, 1]]
    assert index.pairs(1).to_pandas().to_dict("list") == {"left": [2], "right": [3], "distance": [1]}


def test_a_column_called_y_does_not_hide_a_bare_array_s_coordinate():
    index = kdstore.build(None, [[1, 2], [3, 4]], values={"y": [7, 8]})

    assert index.get([1]).to_pandas().to_dict("list") == {"id": [1], "x": [3], "coord_y": [4], "y": [8]}
    assert index.within([0, 0], 9, where="y == 7 and coord_y == 2").ids.tolist() == [0]


def test_sparse_arrays_have_a_row_for_each_query_and_keep_zero_distances(index):
    queries = [[0, 0], [2.5, 0], [50, 0]]
    expected = [[0, 0, 0, 0], [0, 0, 0.5, 0.5], [0, 0, 0, 0]]

    for found in (index.nearest(queries, 2, max_distance=1), index.within(queries, 1)):
        assert (found.to_sparse().toarray().tolist(), found.to_sparse().nnz) == (expected, 3)
    assert index.nearest([0, 0]).to_sparse().shape == (1, 4)
    assert index.in_box([2, 0], [3, 0]).to_sparse().toarray().tolist() == [[0, 0, 1, 1]]
    assert index.self_nearest().to_sparse().toarray().tolist() == [[0, 0, 2, 0], [0] * 4, [0, 0, 0, 1], [0, 0, 1, 0]]
    assert index.pairs(1).to_sparse().todok().items().mapping == {(2, 3): 1, (3, 2): 1}
    assert index.pairs(1, kdstore.build(None, grid(3))).to_sparse().shape == (4, 9)


def test_a_streamed_sparse_array_ends_at_its_last_query(index):
    chunks = [np.array([[0.5, 0]]), np.array([[2.25, 0], [50, 0]])]

    for pieces in (index.iter_nearest(iter(chunks), max_distance=0.5), index.iter_within(iter(chunks), 0.5)):
        first, second = (piece.to_sparse() for piece in pieces)
        assert (first.shape, second.shape, second[1, 2]) == ((1, 4), (3, 4), 0.25)
    assert {piece.to_sparse().shape for piece in index.iter_self_nearest()} == {(4, 4)}


@pytest.mark.parametrize("is_emptied", [False, True])
def test_empty_results_keep_their_shapes_and_types(index, is_emptied):
    if is_emptied:
        index.delete(where="id >= 0")
        assert index.self_nearest(2).ids.shape == (0, 2)
        assert index.nearest([0, 0], 2, where="flag")["big"].tolist() == [None, None]
    nowhere = np.empty((0, 2))

    assert index.nearest(nowhere, 3).ids.shape == index.nearest([], 3, where="flag")["big"].shape == (0, 3)
    assert index.count_within(nowhere, []).shape == index.count_in_box(nowhere, nowhere).shape == (0,)
    assert list(index.iter_nearest(nowhere)) == list(index.iter_within(nowhere, 1)) == list(index.iter_pairs(0)) == []
    assert index.pairs(0, sort=True).to_pandas().shape == (0, 3)
    for found in (index.within(nowhere, 1, sort=True), index.within([9, 9], 1), index.in_box(nowhere, nowhere)):
        assert (found.points.shape, found["big"].dtype, found.to_sparse().nnz) == ((0, 2), np.int64, 0)
        assert found.to_pandas()["name"].tolist() == []
    assert index.get([]).to_pandas().shape == index.nearest(nowhere).to_pandas().iloc[:, 2:].shape == (0, 8)


def test_results_and_iterators_outlive_changes_and_closing(path):
    index = kdstore.build(path, grid(3), values={"n": np.arange(9) * 10})
    found, pieces, pairs = index.nearest([0, 0]), index.iter_within([0, 0], 0, where="n < 5"), index.iter_pairs(1)

    index.delete([0])
    index.append([[0, 0]], values={"n": [1]})
    index.rebalance()
    index.close()
    assert (found["n"].tolist(), hits(*pieces), sum(map(len, pairs))) == ([0], [(0, 0, 0)], 12)
    with pytest.raises(kdstore.IndexStateError, match="closed"):
        index.nearest([0, 0])


def test_a_pickled_result_keeps_its_arrays_and_says_what_it_lost(index):
    results = index.self_nearest(), index.within([3, 0], 1), index.pairs(1)
    results[0]["name"]
    near, matches, pairs = pickle.loads(pickle.dumps(results))

    assert (near.ids.tolist(), near.query_ids.tolist()) == ([[2], [3], [2]], [0, 2, 3])
    assert hits(matches) == [(0, 2, 1), (0, 3, 0)]
    assert pairs.to_sparse()[2, 3] == 1
    with pytest.raises(kdstore.IndexStateError, match="index.get"):
        near["name"]


def test_get_returns_rows_in_the_order_and_shape_asked_for(rng):
    points = scatter(rng, 3000, 5)
    world = grow(rng, points)
    ids = rng.choice(world.ids, (40, 3))

    for given in (ids, ids.T, ids.astype(np.uint16), ids.astype(object), ids[0].tolist(), int(ids[0, 0])):
        assert np.array_equal(world.index.get(given).points, points[np.array(given, int)])
    assert np.array_equal(world.index.get(ids)["c4"], points[ids, 4])


@pytest.mark.parametrize("absent", [1, 4, -1, MISSING, 2**63, 2**70, -(2**70)])
def test_get_raises_a_key_error_for_an_id_that_is_not_live(index, absent):
    for ids in (absent, [absent]):
        with pytest.raises(KeyError, match=f"id {absent} .*{'deleted' if absent == 1 else 'never issued'}"):
            index.get(ids)


def test_get_refuses_a_range_that_no_index_could_hold(index):
    with pytest.raises(KeyError, match="never issued"):
        index.get(range(2**70, 2**70 + 2))
    with pytest.raises(kdstore.ResultTooLargeError):
        index.get(range(10**15))


def test_an_unknown_column_is_a_key_error_that_lists_the_known_ones(index):
    with pytest.raises(KeyError, match="'nome'.*'name'"):
        index.nearest([0, 0])["nome"]


def test_sparse_arrays_have_32_bit_indices(index):
    for result in [index.pairs(9), index.self_nearest(), index.within([0, 0], 9), index.in_box([0, 0], [9, 9])]:
        graph = result.to_sparse()
        assert graph.indices.dtype == graph.indptr.dtype == np.int32


def test_iterating_over_rows_is_a_type_error_that_says_what_to_use(index):
    for result in [index.within([0, 0], 9), index.in_box([0, 0], [9, 9]), index.get([0])]:
        with pytest.raises(TypeError, match="to_pandas"):
            list(result)
