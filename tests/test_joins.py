"""Searches in which each query has a filter or a limit of its own, compared with brute force."""

import operator as operators
import pickle

import brute
import numpy as np
import pandas as pd
import pytest
import worlds

import kdstore
from kdstore import InputError
from kdstore.filter import ranks
from kdstore.query import chains, matching, partners

SPACES = {
    "flat": (["x", "y"], {}, {}),
    "periodic": (["x", "y"], {"period": 40}, {"period": [40, 40]}),
    "earth": (["lat", "lon"], {}, {"sphere": brute.EARTH_RADIUS}),
    "sky": (["dec", "ra"], {}, {"sphere": brute.SKY_RADIUS}),
}
# Each with its meaning for a table of points and a table of queries, whose columns broadcast against each other.
FILTERS = {
    "kind == @kind": lambda p, q: p["kind"] == q["kind"],
    "kind != @kind": lambda p, q: p["kind"] != q["kind"],
    "@kind > kind": lambda p, q: p["kind"] < q["kind"],
    "@start <= time <= @stop": lambda p, q: (q["start"] <= p["time"]) & (p["time"] <= q["stop"]),
    "size > @size and kind == @kind and time > 100": lambda p, q: (
        (p["size"] > q["size"]) & (p["kind"] == q["kind"]) & (p["time"] > 100)
    ),
    "size != @size and @start < 500": lambda p, q: (abs(p["size"] - q["size"]) > 0) & (q["start"] < 500),
    "kind == @kind or time < @start": lambda p, q: (p["kind"] == q["kind"]) | (p["time"] < q["start"]),
    "time >= @stop and not size <= @size": lambda p, q: (p["time"] >= q["stop"]) & (p["size"] > q["size"]),
    "not kind != @kind": lambda p, q: p["kind"] == q["kind"],
}


class Join:
    """An index after appends, deletes and an update, and some queries for it."""

    def __init__(self, rng, space="flat", count=5000, asked=120, churn=True):
        names, options, self.metric = SPACES[space]
        points, self.places = rng.uniform(0, 60, (count, 2)), rng.uniform(0, 60, (asked, 2))
        self.stored = dict(zip(names, points.T, strict=True)) | self._columns(rng, count)
        self.stored["time"] = rng.integers(1000, size=count)
        self.queries = dict(zip(names, self.places.T, strict=True)) | self._columns(rng, asked)
        self.queries["kind"][:3] = "none"
        self.queries["start"] = rng.integers(2000, size=asked) / 2
        self.queries["stop"] = self.queries["start"] + rng.choice([-5, 0, 3, 600, 900], asked)
        table = lambda rows: {name: values[rows] for name, values in self.stored.items()}  # noqa: E731
        self.world = worlds.grow(rng, points, churn=churn, table=table, **options)
        self.index, self.unit = self.world.index, (self.metric.get("sphere") or brute.SKY_RADIUS) / brute.SKY_RADIUS
        if churn:
            self.index.update({"kind": "oak"}, ids=self.world.ids[:50])
            self.stored["kind"][self.world.ids[:50]] = "oak"

    @staticmethod
    def _columns(rng, count):
        size = np.where(rng.random(count) < 0.1, np.nan, rng.integers(20, size=count))
        return {"kind": rng.choice(["ash", "elm", "oak", "yew"], count, p=[0.6, 0.3, 0.09, 0.01]), "size": size}

    def oracle(self, where, queries=None):
        points = {name: values[self.world.ids] for name, values in self.stored.items()}
        allowed = FILTERS[where](points, {name: own[:, None] for name, own in (queries or self.queries).items()})
        return {"allowed": allowed, **self.metric}


@pytest.fixture(params=["ranked", "tested", "scanned"])
def plan(request, monkeypatch):
    if request.param != "ranked":
        monkeypatch.setattr(ranks, "is_worth_ranking", lambda *_: False)
    if request.param == "scanned":
        monkeypatch.setattr(partners, "SCANNED_ROWS_PER_NEIGHBOUR", 10**6)


@pytest.mark.parametrize("where", FILTERS)
def test_each_query_finds_what_its_own_filter_allows(rng, plan, where):
    join = Join(rng)
    for k in (1, 5, 40):
        found = join.index.nearest(join.queries, k, where=where)
        worlds.assert_neighbors(found, join.world, join.places, k, **join.oracle(where))
    found = join.index.within(join.queries, 9, where=where, sort=True)
    worlds.assert_matches(found, join.world, join.places, 9, **join.oracle(where))
    assert join.index.count_within(join.queries, 9, where=where).tolist() == found.counts.tolist()


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("where", ["@start <= time <= @stop", "kind == @kind or time < @start"])
def test_joins_stream_and_skip_in_every_space(rng, space, where):
    join = Join(rng, space)
    limits = join.queries["far"] = rng.uniform(0, 15, 120) * join.unit
    oracle, axis = join.oracle(where), SPACES[space][0][0]
    oracle["allowed"][7] = False
    frame = pd.DataFrame(join.queries)
    frame.loc[7, [axis, "far"]] = np.nan
    chunks, options = [frame[:50], frame[50:]], {"where": where, "skip_invalid": True}

    with pytest.warns(kdstore.SkippedRowsWarning):
        whole = join.index.nearest(chunks, max_distance="@far", **options)
        pieces = worlds.joined(join.index.iter_nearest(iter(chunks), max_distance=limits, **options))
        unique = join.index.nearest(chunks, max_distance="@far", unique=True, **options)
        balls = join.index.within(chunks, "@far", sort=True, **options)
        streamed = worlds.hits(*join.index.iter_within(iter(chunks), "@far", **options))

    for found in (whole, pieces):
        worlds.assert_neighbors(found, join.world, join.places, 1, max_distance=limits, **oracle)
    expected = brute.one_to_one(join.world.points, join.places, limits, ids=join.world.ids, **oracle)
    assert unique.ids[:, 0].tolist() == expected
    worlds.assert_matches(balls, join.world, join.places, limits, **oracle)
    assert streamed == worlds.hits(balls)


@pytest.mark.parametrize("width", [2, 400])
def test_a_large_batch_is_put_in_order_and_back(rng, width):
    join, where = Join(rng, count=40_000, asked=5000, churn=False), "@start <= time <= @stop"
    join.queries["stop"] = join.queries["start"] + width
    found = join.index.nearest(join.queries, where=where)

    some = {name: values[::50] for name, values in join.queries.items()}
    worlds.assert_neighbors([own[::50] for own in found], join.world, join.places[::50], 1, **join.oracle(where, some))


@pytest.mark.parametrize("space", ["flat", "earth"])
def test_stored_points_and_boxes_have_columns_of_their_own_too(rng, space):
    join = Join(rng, space, count=600)
    world, names = join.world, SPACES[space][0]
    own = {name: values[world.ids] for name, values in join.stored.items()}
    for where in ("kind != @kind", "kind == @kind"):
        found = join.index.self_nearest(3, where=where)
        worlds.assert_neighbors(found, world, world.points, 3, exclude=world.ids, **join.oracle(where, own))
    assert found.to_pandas(["kind"], carry="kind").dropna().eval("kind == query_kind").all()

    frame = pd.DataFrame(join.queries)
    high = frame[names] + 9
    boxes = join.index.in_box([frame[:50], frame[50:]], high, where=where, sort=True)
    expected = [
        brute.in_box(world.points[row], low, low + 9, ids=world.ids[row]).tolist()
        for row, low in zip(join.oracle(where)["allowed"], join.places, strict=True)
    ]
    assert [own.tolist() for own in np.split(boxes.ids, boxes.offsets[1:-1])] == expected
    assert join.index.count_in_box(frame, high, where=where).tolist() == list(map(len, expected))


@pytest.mark.parametrize(
    "stored, asked",
    [
        (2**60 + np.arange(3), np.array([2.0**60, 2.0**60 + 256, 0.5])),
        (np.array([0, 2**63, 2**64 - 1], np.uint64), np.array([-1, 0, 2**63 - 1])),
        (np.array([0.1, -0.0, np.inf], np.float32), np.array([0.1, 0.0, np.inf])),
        (np.array([2**62 + 1, 2**62, -(2**63)]), np.array([2**62, 2**62 + 1, -(2**63)])),
        (np.array([np.nextafter(1, 2), 1, -1e300]), np.array([1, -2e300, np.nextafter(1, 2)])),
        (np.array([-1, -3, -2], np.int8), np.array([-2.5, -2, 300])),
        (np.array([False, True, True]), np.array([True, False, True])),
        (np.array([0, 1, 2], "M8[s]"), np.array([1000, 1500, -1], "M8[ms]")),
        (np.array([1000, 1500, 2000], "M8[ms]"), np.array([1, 2, 3], "M8[s]")),
        (np.array(["", "Z", "é"]), np.array(["é", "a", ""])),
    ],
)
def test_values_of_different_types_compare_exactly(plan, stored, asked):
    index = kdstore.build(None, {"x": [0, 1, 2], "y": [0, 0, 0], "v": stored})
    for operator, name in {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}.items():
        found = index.nearest({"x": [0] * 3, "y": [0] * 3, "v": asked}, 3, where=f"v {operator} @v")
        compare = getattr(operators, name)
        expected = [[n for n, value in enumerate(stored.tolist()) if compare(value, own)] for own in asked.tolist()]
        assert [row[row < 3].tolist() for row in found.ids] == expected, operator


def test_a_date_may_lie_beyond_what_the_stored_unit_holds(plan):
    times = np.array(["2024-01-01", "2024-01-01T00:00:00.000000001", "NaT"], "M8[ns]")
    index = kdstore.build(None, {"x": [0, 1, 2], "y": [0, 0, 0], "time": times})
    queries = {"x": [0] * 4, "y": [0] * 4, "stop": np.array(["9999", "2024", "1000", "NaT"], "M8[s]")}

    assert index.nearest(queries, 3, where="time <= @stop").found.sum(axis=1).tolist() == [2, 1, 0, 0]
    with pytest.raises(InputError, match="without a zone and times with a zone"):
        index.nearest({"x": [0], "y": [0], "t": pd.to_datetime(["2024-01-01T00:00Z"])}, where="time < @t")


def test_the_text_of_a_deleted_row_shifts_no_window(plan):
    names = ["a", "b", "b", *(f"c{n:02}" for n in range(61))]  # without "a", as many rows as there were names
    index = kdstore.build(None, {"x": range(64), "y": [0] * 64, "name": names})
    index.delete([0])

    found = index.nearest({"x": [0, 0], "y": [0, 0], "name": ["a", "b"]}, 2, where="name == @name")
    assert found.ids.tolist() == [[brute.MISSING] * 2, [1, 2]]


def test_cells_of_a_text_file_are_read_as_the_column_that_they_meet(tmp_path, plan):
    days = np.array(["2024-01-01", "2024-02-01", "2024-03-01"], "M8[s]")
    index = kdstore.build(None, {"x": [0, 1, 2], "y": [0, 0, 0], "code": ["7", "007", "NA"], "day": days})
    path = tmp_path / "queries.csv"
    path.write_text("x,y,code,first day,far\n0,0,007,2024-02-15,5\n0,0,NA,2024-01-15,0.5\n0,0,,,9\n")

    assert index.nearest(path, where="code == @code").ids[:, 0].tolist() == [1, 2, brute.MISSING]
    assert index.nearest(path, where="day >= @`first day`").ids[:, 0].tolist() == [2, 1, brute.MISSING]
    assert index.count_within(path, "@far").tolist() == [3, 1, 3]
    with pytest.raises(InputError, match=r"line 2.*'code'"):
        index.nearest(path, where="day > @code")


@pytest.mark.parametrize(("other", "count"), [("2.5", 1), ("300", 3), ("-1", 0)])
def test_padded_cells_are_numbers_beside_stored_integers(tmp_path, other, count):
    index = kdstore.build(None, {"x": [0, 1, 2], "y": [0, 0, 0], "floor": np.array([2, 7, 9], np.uint8)})
    (path := tmp_path / "queries.csv").write_text(f"x,y,floor\n0,0,007\n0,0,{other}\n")

    assert index.count_within(path, 9, where="floor <= @floor").tolist() == [2, count]


def test_one_point_no_points_and_bare_arrays():
    index = kdstore.build(None, {"x": [0, 1, 2], "y": [0, 0, 0], "kind": ["a", "b", "a@b"]})

    assert index.nearest({"x": 0, "y": 0, "kind": "b"}, where="kind == @kind").ids.tolist() == [1]
    assert index.nearest([0.0, 0.0], where="x > @x").ids.tolist() == [1]
    assert index.nearest([0.0, 0.0], where="kind == 'a@b'").ids.tolist() == [2]
    assert index.classify({"x": 0, "y": 0, "no": "a"}, "kind", 1, where="kind != @no") == "b"
    none = pd.DataFrame({"x": [0.0], "y": 0.0, "kind": "a"})[:0]
    assert index.nearest(none, 2, where="kind == @kind").ids.shape == (0, 2)
    assert index.nearest(none, max_distance=1, unique=True).ids.shape == (0, 1)
    assert index.within(none, 1, where="kind == @kind").offsets.tolist() == [0]
    index.delete([0, 1, 2])
    assert not index.nearest({"x": 0, "y": 0, "kind": "b"}, where="kind == @kind").found.any()


def test_declared_units_are_converted_or_refused():
    units, table = pytest.importorskip("astropy.units"), pytest.importorskip("astropy.table")
    index = kdstore.build(
        None, table.QTable({"ra": [0, 1] * units.deg, "dec": [0, 0] * units.deg, "v": [1, 2] * units.m})
    )
    queries = table.QTable({"ra": [0, 0] * units.deg, "dec": [0, 0] * units.deg, "v": [1, 2] * units.km})
    queries["error"] = [59, 61] * units.arcmin

    assert index.count_within(queries, "@error").tolist() == [1, 2]
    assert index.nearest(queries, 2, max_distance=queries["error"]).found.sum(axis=1).tolist() == [1, 2]
    with pytest.raises(InputError, match="convert it"):
        index.nearest(queries, where="v == @v")


@pytest.fixture(params=["proposals", "chains"])
def matcher(request, monkeypatch):
    monkeypatch.setattr(matching, "SHOWN_AT_LEAST", 10**15 if request.param == "proposals" else -(10**15))
    monkeypatch.setattr(chains, "FEWEST_RIVALS", 5)


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("count, asked", [(300, 120), (60, 400)])
def test_unique_keeps_to_filters_and_to_each_limit(rng, matcher, space, count, asked):
    join = Join(rng, space, count, asked)
    limits, world = rng.uniform(0, 40, asked) * join.unit, join.world
    allowed = (join.stored["time"][world.ids] > 100) & (join.queries["start"][:, None] < 900)

    found = join.index.nearest(join.queries, max_distance=limits, unique=True, where="time > 100 and @start < 900")
    expected = brute.one_to_one(world.points, join.places, limits, ids=world.ids, allowed=allowed, **join.metric)
    assert found.ids[:, 0].tolist() == expected
    assert (np.isfinite(found.distances) == found.found).all()


@pytest.mark.parametrize("where", ["kind == @kind", "kind == @kind and size == @size and time > 100", "kind != @kind"])
def test_unique_keeps_to_each_querys_own_filter(rng, matcher, where, monkeypatch):
    def both(p, q):
        return (p["kind"] == q["kind"]) & (p["size"] == q["size"]) & (p["time"] > 100)

    monkeypatch.setitem(FILTERS, "kind == @kind and size == @size and time > 100", both)
    join = Join(rng, count=400, asked=400)
    frame, world = pd.DataFrame(join.queries), join.world

    found = join.index.nearest([frame[:150], frame[150:]], max_distance=45, unique=True, where=where)
    assert found.ids[:, 0].tolist() == brute.one_to_one(
        world.points, join.places, 45, ids=world.ids, **join.oracle(where)
    )


def test_unique_pairs_off_many_rivals_along_an_axis(rng):
    heights = rng.permutation(30_000)
    index = kdstore.build(None, np.column_stack([rng.random((30_000, 2)), -heights]))

    found = index.nearest(np.arange(1.0, 30_001)[:, None], max_distance=1e9, unique=True, axes="z")
    assert found.ids[:, 0].tolist() == heights.argsort().tolist()
    assert found.distances[:, 0].tolist() == list(range(1, 60_000, 2))


@pytest.mark.parametrize("texture", ["smooth", "repeats", "lattice"])
@pytest.mark.parametrize("limit", [0, 0.1, 5])
def test_unique_takes_pairs_by_distance_then_query_then_id(rng, matcher, texture, limit):
    world, queries = worlds.grow(rng, worlds.scatter(rng, 300, 2, texture)), worlds.scatter(rng, 280, 2, texture)
    expected = brute.one_to_one(world.points, queries, limit, ids=world.ids)

    assert world.index.nearest(queries, max_distance=limit, unique=True).ids[:, 0].tolist() == expected
    pieces = world.index.iter_nearest(iter([queries[:99], queries[99:]]), max_distance=limit, unique=True)
    assert worlds.joined(pieces)[1][:, 0].tolist() == expected


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda index, q: index.nearest(q, where="kind == @absent"), "absent"),
        (lambda index, q: index.nearest([0, 0], where="kind == @kind"), "give a table"),
        (lambda index, q: index.nearest(q, where="kind == @far"), "different kinds of value: text and numbers"),
        (lambda index, q: index.nearest(q, where="kind == @"), "must be followed"),
        (lambda index, q: index.nearest(q, max_distance="@far"), "max_distance @far of row 1"),
        (lambda index, q: index.nearest(q, max_distance=[1, -1]), "max_distance of row 1"),
        (lambda index, q: index.nearest(q, max_distance=[1, 2, 3]), "3 entries"),
        (lambda index, q: index.nearest(q, unique=True), "needs a max_distance"),
        (lambda index, q: index.nearest(q, 2, max_distance=1, unique=True), "k must be 1"),
        (lambda index, q: index.pairs(1, where="kind == @kind"), "this call can't use"),
        (lambda index, q: index.delete(where="kind == @kind and x > -1"), "this call can't use"),
        (lambda index, q: index.nearest(q, axes=["x", "kind"]), "coordinates are"),
        (lambda index, q: index.nearest(q, axes=["x", "x"]), "different"),
        (lambda index, q: kdstore.build(None, {"lat": [0], "lon": [0]}).self_nearest(axes="lat"), "flat space"),
        (lambda index, q: index.nearest(iter([q])).to_arrow(carry="kind"), "only once"),
        (lambda index, q: index.nearest(q).to_arrow(carry="absent"), "absent"),
        (lambda index, q: index.nearest(q).to_arrow(carry={"a": [1]}), "one for each query"),
        (lambda index, q: index.get([0]).to_arrow(carry="kind"), "result of a search"),
    ],
)
def test_what_makes_no_sense_is_refused(call, message):
    index = kdstore.build(None, {"x": [0], "y": [0], "kind": ["a"]})
    queries = {"x": [0, 1], "y": [0, 1], "kind": ["a", "b"], "far": [1, np.nan]}
    index.nearest(queries, where="kind == @kind and x > -1")

    with pytest.raises((InputError, kdstore.UnknownKeyError), match=message):
        call(index, queries)


@pytest.mark.parametrize(
    "axes, p, options",
    [("xy", 2, {}), ("zx", 2, {"scale": [2, 3, 0.5]}), ("y", 1, {}), ("yz", np.inf, {"period": [1, 1, np.inf]})],
)
@pytest.mark.parametrize("asked", [20, 1500])  # on the stored trees, and on one of its own
def test_axes_measure_as_an_index_of_just_those_would(rng, axes, p, options, asked):
    chosen, points = ["xyz".index(axis) for axis in axes], worlds.scatter(rng, 900, 3)
    points[:, [axis for axis in range(3) if axis not in chosen]] *= 1e60
    full, queries = worlds.grow(rng, points, **options), worlds.scatter(rng, asked, 3)
    index, world, places = full.index, full._replace(points=full.points[:, chosen]), queries[:, chosen]
    metric = {"p": p} | {name: np.array(values, float)[chosen] for name, values in options.items()}
    along = {"p": p, "axes": list(axes)}

    for given in (places, queries, dict(zip(axes, places.T, strict=True))):
        found = index.nearest(given, 4, **along)
        worlds.assert_neighbors(found, world, places, 4, **metric)
    assert found.points.shape == (asked, 4, 3)
    worlds.assert_matches(index.within(places, 0.05, sort=True, **along), world, places, 0.05, **metric)
    few = world.only(np.arange(900) < 500)
    worlds.assert_neighbors(index.nearest(places, 4, where="id < 500", **along), few, places, 4, **metric)
    for where in ("id < @n", "not id >= @n"):
        found = index.nearest(given | {"n": np.full(asked, 500)}, 4, where=where, **along)
        worlds.assert_neighbors(found, few, places, 4, **metric)
    worlds.assert_neighbors(index.self_nearest(4, **along), world, world.points, 4, exclude=world.ids, **metric)
    worlds.assert_pairs(index.pairs(0.01, sort=True, **along), brute.pairs(world.points, 0.01, ids=world.ids, **metric))
    boxed = index.in_box(places[0], places[0] + 0.3, axes=list(axes), sort=True).ids
    expected = brute.in_box(world.points, places[0], places[0] + 0.3, ids=world.ids, period=metric.get("period"))
    assert boxed.tolist() == expected.tolist()


@pytest.mark.parametrize("height", [1e-3, 1e3, 1e60])
def test_axes_hold_for_a_dense_batch_on_the_stored_tree(rng, height):
    points = rng.random((9000, 3)) * [1, 1, height]
    index, queries = kdstore.build(None, points), rng.random((1100, 2)) / 10
    world = worlds.World(index, points[:, :2], np.arange(9000))

    worlds.assert_neighbors(index.nearest(queries, 3, axes="x,y"), world, queries, 3)
    found = [own[:300] for own in index.self_nearest(3, axes="x,y")]
    worlds.assert_neighbors(found, world, world.points[:300], 3, exclude=np.arange(300))


def test_an_ignored_coordinate_may_be_missing_and_may_be_compared():
    index = kdstore.build(None, {"x": [0, 1], "y": [0, 0], "z": [9, 1]})
    queries = {"x": [0, 0, np.nan], "y": [0, 0, 0], "z": [5, np.nan, 0]}

    with pytest.warns(kdstore.SkippedRowsWarning, match="1 row"):
        assert index.nearest(queries, axes=["x", "y"], skip_invalid=True).ids[:2, 0].tolist() == [0, 0]
        below = index.nearest(queries, axes=["x", "y"], where="z < @z", skip_invalid=True)
    assert below.ids[:, 0].tolist() == [1, brute.MISSING, brute.MISSING]


def test_results_carry_the_columns_of_their_queries(tmp_path):
    index = kdstore.build(None, {"x": [0, 5], "y": [0, 0], "query_name": ["a", "b"]})
    frame = pd.DataFrame({"x": [5, 99, 0], "y": 0, "name": ["p", "q", "r"], "n": [1, 2, 3]}, index=[7, 3, 5])
    frame.to_csv(path := tmp_path / "queries.csv", index=False)

    for queries in (frame, path, [frame[:1], frame[1:]]):
        near = index.nearest(queries, max_distance=1).to_pandas([], carry=["name", "n"])
        assert near[["query_name", "query_n"]].to_numpy().tolist() == [["p", 1], ["q", 2], ["r", 3]]
        pieces = [piece.to_arrow(carry="*") for piece in index.iter_within(queries, 1)]
        assert pieces[0].column_names[-4:] == ["query_x", "query_y", "query_query_name", "query_n"]
        assert [n for piece in pieces for n in piece["query_n"].to_pylist()] == [1, 3]

    from_frame, from_file = index.within(frame, 1), index.within(path, 1)
    frame["n"] *= -1
    assert from_frame.to_pandas(carry="n")["query_n"].tolist() == [1, 3]
    assert from_frame.to_pandas(carry=frame[["n"]].sort_index())["query_n"].tolist() == [-1, -3]
    assert pickle.loads(pickle.dumps(from_frame)).ids.tolist() == [1, 0]
    path.write_text("x,y,n\n0,0,0\n")
    with pytest.raises(InputError, match="have changed"):
        from_file.to_arrow(carry="n")


@pytest.mark.parametrize("dim, dtype, p", [(3, "float32", 2), (5, "float64", 1)])
def test_ties_go_to_the_lower_id_in_a_stored_file(rng, path, dim, dtype, p):
    points, queries = (worlds.scatter(rng, count, dim, "lattice") for count in (9000, 40))
    times, starts = rng.permutation(9000), rng.integers(9000, size=40)
    kdstore.build(path, points, values={"time": times}, dtype=dtype).close()
    index = kdstore.open(path)
    table = dict(zip(index.info()["coords"], queries.T, strict=True)) | {"start": starts}

    for k in (1, 12):
        found = index.nearest(table, k, p=p, coords=list(table)[:dim], where="time >= @start", workers=2)
        world = worlds.World(index, points, np.arange(9000))
        worlds.assert_neighbors(found, world, queries, k, p=p, allowed=times >= starts[:, None])


def test_a_few_queries_on_a_large_index_sort_no_column(rng):
    join, where = Join(rng, count=100_000, asked=2, churn=False), "@start <= time <= @stop"
    join.queries |= {"start": np.array([0, 500]), "stop": np.array([500, 999])}

    found = join.index.nearest(join.queries, where=where)
    worlds.assert_neighbors(found, join.world, join.places, 1, **join.oracle(where))
    assert not join.index._view.cache["rankings"].kept


def test_a_layer_carries_its_columns_to_a_layer():
    geopandas = pytest.importorskip("geopandas")
    geometry = geopandas.points_from_xy([0, 5], [0, 0], crs=4326)
    layer = geopandas.GeoDataFrame({"name": ["a", "b"]}, geometry=geometry)

    joined = kdstore.build(None, layer).nearest(layer, where="name != @name").to_geopandas(["name"], carry="name")
    assert joined[["name", "query_name"]].to_numpy().tolist() == [["b", "a"], ["a", "b"]]
    assert joined.geometry.x.tolist() == [5, 0]


def test_small_batches_and_single_points_carry_their_columns_too():
    index = kdstore.build(None, {"x": [0, 5], "y": [0, 0]})
    frame = pd.DataFrame({"x": [5.0, 0.0], "y": 0.0, "n": [1, 2]}, index=[1, 0])
    arrays = {name: frame[name].to_numpy() for name in frame}
    searches = [index.nearest, lambda queries: index.within(queries, 1), lambda low: index.in_box(low, corners)]
    corners = frame[["x", "y"]].to_numpy() + 1

    for search in searches:
        for queries in (frame, arrays, frame.to_records(index=False)):
            assert search(queries).to_pandas([], carry="n")["query_n"].tolist() == [1, 2]
    for search in searches[:2]:
        found, point = search(moved := frame.copy()), {"x": 5.0, "y": 0.0}
        moved["n"] = [8, 9]
        for carry in ("n", frame[["n"]].sort_index()):
            assert found.to_pandas([], carry=carry)["query_n"].tolist() == [1, 2]
        found = search(point)
        point["x"] = 0.0
        assert found.to_pandas([], carry="*")["query_x"].tolist() == [5]


@pytest.mark.parametrize("axes", [["z"], ["x"], ["x", "z"], ["z", "y"]])
def test_some_axes_of_a_layer_keep_its_system_and_units(rng, axes):
    geopandas = pytest.importorskip("geopandas")
    points, chosen = rng.random((50, 3)) * 100, ["xyz".index(axis) for axis in axes]
    layer = geopandas.GeoDataFrame(geometry=geopandas.points_from_xy(*points.T, crs="EPSG:2991+6360"))  # m, and feet up
    index = kdstore.build(None, layer)

    found = index.nearest(layer, axes=axes)
    assert found.ids[:, 0].tolist() == list(range(50)) and not found.distances.any()
    assert index.nearest(points[:, chosen], axes=axes).ids.tolist() == found.ids.tolist()
    with pytest.raises(InputError, match="system"):
        index.nearest(layer.set_crs(32610, allow_override=True), axes=axes)


def test_a_table_is_read_afresh_for_each_choice_of_axes():
    index, query = kdstore.build(None, np.eye(3)), {"x": np.ones(1), "y": np.zeros(1), "z": np.zeros(1)}
    for axes in (None, ["x", "y"], ["y", "x"], None):
        assert index.nearest(query, axes=axes).ids.tolist() == [[0]]
