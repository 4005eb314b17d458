"""Shards on Dask. Most tests use the synchronous scheduler; those that take `client` use two worker processes."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import brute
import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Client, LocalCluster, WorkerPlugin
from servers import serving

import kdstore
import kdstore.dask
from kdstore.dask import building


@pytest.fixture(autouse=True)
def synchronous():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None, "memory_limit": 0}
    with (
        dask.config.set({"temporary-directory": str(tmp_path_factory.mktemp("dask"))}),
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as cluster,
    ):
        yield cluster


@pytest.fixture
def client(cluster, synchronous):
    with Client(cluster) as client:
        client.wait_for_workers(2)
        yield client


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "shards"


def build(folder, points, shards=4, chunks=300, **options):
    return kdstore.dask.build(folder, da.from_array(points, chunks=(chunks, -1)), shards=shards, **options)


def files_in(folder):
    return {path.name for path in folder.iterdir()}


def assert_nearest(result, expected, atol=0.0):
    distances, ids = result.compute()
    np.testing.assert_array_equal(ids, expected[1])
    np.testing.assert_allclose(distances, expected[0], rtol=1e-12, atol=atol)


def assert_within(result, expected, atol=0.0):
    matches = result.compute()
    np.testing.assert_array_equal(matches.offsets, expected[0])
    np.testing.assert_array_equal(matches.ids, expected[1])
    np.testing.assert_allclose(matches.distances, expected[2], rtol=1e-12, atol=atol)


def test_a_cluster_answers_as_one_index_ties_included(client, folder, rng):
    points, queries = rng.integers(12, size=(3000, 3)).astype(float), rng.integers(24, size=(200, 3)) / 2
    build(folder, points, shards=5)
    sharded, lazy = kdstore.dask.open(folder), da.from_array(queries, chunks=(70, 2))

    distances, ids = result = sharded.nearest(lazy, k=9)

    assert isinstance(distances, da.Array) and ids.chunks == ((70, 70, 60), (9,))
    assert_nearest(result, brute.nearest(points, queries, 9))
    assert_within(sharded.within(lazy, 1.5, sort=True), expected := brute.within(points, queries, 1.5))
    assert sharded.count_within(lazy, 1.5).compute().tolist() == np.diff(expected[0]).tolist()


def test_a_plain_index_works_inside_map_blocks_and_map_partitions(client, path, rng):
    points, queries = rng.random((500, 3)), rng.random((60, 3))
    index, (_, expected) = kdstore.build(path, points), brute.nearest(points, queries, 2)
    frame = dd.from_pandas(pd.DataFrame(queries, columns=list("xyz")), npartitions=3)

    ids = da.from_array(queries, chunks=(25, 3)).map_blocks(
        lambda q: index.nearest(q, 2).ids, chunks=(25, 2), dtype=int
    )
    labelled = frame.map_partitions(lambda part: part.assign(nearest=index.nearest(part).ids[:, 0]))

    assert ids.compute().tolist() == expected.tolist()
    assert labelled.compute()["nearest"].tolist() == expected[:, 0].tolist()


@pytest.mark.parametrize("task", ["_pack_block", "_write_run", "_write_shard"])
def test_a_worker_killed_during_a_build_does_no_harm(client, folder, tmp_path, rng, task):
    marker = str(tmp_path / "killed")

    class DieOnce(WorkerPlugin):
        """Kills the first worker to finish the task, before it can tell the scheduler."""

        def transition(self, key, start, finish, **_):
            if finish == "memory" and start == "executing" and task in str(key):
                try:
                    os.mkdir(marker)
                except FileExistsError:
                    return
                psutil.Process().kill()

    client.register_plugin(DieOnce(), name=task)
    points, queries = rng.random((3000, 3)), rng.random((50, 3))
    with dask.config.set({"optimization.fuse.active": False}):
        sharded = build(folder, points)

    assert os.path.exists(marker)
    assert files_in(folder) == {"manifest.json", *map(os.path.basename, sharded.shard_paths)}
    sharded.verify()
    assert_nearest(sharded.nearest(queries, 5), brute.nearest(points, queries, 5))


def test_tasks_that_run_twice_change_nothing(folder, rng, monkeypatch):
    def twice(task):
        def run(*args):
            first = task(*args)
            assert task(*args) == first
            return first

        return run

    monkeypatch.setattr(building, "_write_run", twice(building._write_run))
    monkeypatch.setattr(building, "_write_shard", twice(building._write_shard))
    points = rng.random((900, 3))

    assert_nearest(build(folder, points).nearest(points[:40], 3), brute.nearest(points, points[:40], 3))


@pytest.mark.parametrize("p", [1, 2, 3, 200, np.inf])
def test_every_norm_matches_brute_force(folder, rng, p):
    points, queries = rng.normal(size=(900, 3)) * 1000, rng.normal(size=(80, 3)) * 1500
    sharded = build(folder, points, shards=7)

    assert_nearest(sharded.nearest(queries, 4, p=p), brute.nearest(points, queries, 4, p=p))
    limited = brute.nearest(points, queries, 4, p=p, max_distance=400)
    assert_nearest(sharded.nearest(queries, 4, p=p, max_distance=400), limited)


@pytest.mark.parametrize("options", [{}, {"period": [1, np.inf, 0.7]}], ids=["open", "periodic"])
def test_a_point_exactly_on_the_bound_is_found_in_any_shard(folder, rng, options):
    points, queries = rng.random((24, 3)), rng.normal(size=(150, 3))
    sharded = build(folder, points, shards=24, **options)  # each box is one point, so the bound is the distance
    distances, ids = kdstore.build(None, points, **options).nearest(queries, 5)

    assert_nearest(sharded.nearest(queries, 5), brute.nearest(points, queries, 5, **options))
    assert sharded.within(queries, distances[:, -1], sort=True).ids.compute().tolist() == ids.ravel().tolist()
    assert sharded.nearest(queries[0], 5, max_distance=distances[0, -1]).ids.compute().tolist() == ids[0].tolist()


def test_periodic_shards_are_searched_the_short_way_round(folder, rng):
    points, queries = rng.normal(size=(900, 3)), rng.normal(size=(100, 3))

    assert_nearest(build(folder, points, 9, period=1).nearest(queries, 6), brute.nearest(points, queries, 6, period=1))


@pytest.mark.parametrize("kind", ["sorted", "two places", "one place"])
def test_shards_are_balanced_whatever_the_input(folder, kind):
    rows = np.arange(40_000)
    x = {"sorted": rows, "two places": rows % 2, "one place": 0 * rows}[kind]
    points, queries = np.column_stack([x, 0 * x, 0 * x]), [[0.25, 0, 0], [13333.5, 0, 0]]

    sharded = build(folder, points, shards=3, chunks=5000)

    np.testing.assert_allclose(sharded.shard_sizes, 40_000 / 3, rtol=0.05)
    assert_nearest(sharded.nearest(queries, 3), brute.nearest(points, queries, 3))


def test_no_task_is_handed_much_more_than_a_partition(folder, monkeypatch):
    sizes, write_run = [], building._write_run

    def watched(parcels, *args):
        sizes.append(sum(map(len, parcels["rows"])))
        return write_run(parcels, *args)

    monkeypatch.setattr(building, "_write_run", watched)
    build(folder, np.repeat(np.arange(20_000.0)[:, None], 3, axis=1), shards=2, chunks=2000)

    assert len(sizes) == 10 and max(sizes) < 1.2 * 2000 * 32


def test_shards_are_ordinary_indexes_in_global_order(folder, rng):
    points = rng.random((1000, 3))
    sharded, seen = build(folder, points, shards=2, chunks=90), []

    for shard in map(kdstore.open, sharded.shard_paths):
        rows = shard.get(range(len(shard)))
        assert (np.diff(rows["kdstore_id"]) > 0).all()
        np.testing.assert_array_equal(rows.points, points[rows["kdstore_id"]])
        seen += rows["kdstore_id"].tolist()
    assert sorted(seen) == list(range(1000))


@pytest.mark.parametrize("count", [0, 1, 3])
def test_more_shards_and_neighbours_than_points(folder, rng, count):
    points, queries = rng.random((count, 3)), rng.random((4, 3))
    sharded = build(folder, points, shards=8)

    assert sharded.shard_sizes == ([1] * count or [0])
    assert_nearest(sharded.nearest(queries, 5), brute.nearest(points, queries, 5))
    assert sharded.count_within(queries, np.inf).compute().tolist() == [count] * 4
    assert sharded.nearest(queries[:0], 2).ids.compute().shape == (0, 2)
    assert sharded.within(queries[:0], 1).compute().offsets.tolist() == [0]


def test_unknown_sizes_chunked_columns_and_empty_partitions(folder, rng):
    everything = rng.random((600, 3))
    everything[100:300, 0] = 0
    lazy, points = da.from_array(everything, chunks=(100, 2)), everything[everything[:, 0] > 0.3]
    lazy = lazy[lazy[:, 0] > 0.3]

    sharded = kdstore.dask.build(folder, lazy)

    assert (len(sharded), len(sharded.shard_sizes)) == (len(points), 4)
    assert_nearest(sharded.nearest(lazy, 2), brute.nearest(points, points, 2))
    assert_within(sharded.within(lazy, lazy[:, 1] / 5, sort=True), brute.within(points, points, points[:, 1] / 5))
    assert np.isnan(lazy.shape[0])


@pytest.mark.parametrize("dim", [1, 7])
def test_float32_shards_of_any_dimension_from_one_partition(folder, rng, dim):
    points, queries = rng.random((300, dim), np.float32), rng.random((30, dim))
    build(folder, points, shards=3, dtype="float32")

    with kdstore.dask.open(folder) as sharded:
        assert kdstore.open(sharded.shard_paths[0]).info()["dtype"] == "float32"
        assert_nearest(sharded.nearest(queries, 120), expected := brute.nearest(points, queries, 120))
        assert (sharded.nearest(queries, 120, eps=0.5)[0].compute() <= 1.5 * expected[0]).all()


def test_a_filtered_frame_numbers_the_rows_that_are_left(folder):
    table = pd.DataFrame({"x": np.arange(90), "y": 0, "z": 0, "kind": pd.Categorical(["a", "b", "c"] * 30)})
    frame = dd.from_pandas(table, npartitions=6)
    sharded = kdstore.dask.build(folder, frame[frame["x"] >= 40], shards=2)

    found = sharded.within(frame[frame["x"] % 60 == 1], 1, sort=True).to_dataframe(["kind"]).compute()

    assert found.values.tolist() == [[1, 21, 0, "b"], [1, 20, 1, "a"], [1, 22, 1, "c"]]
    assert len(kdstore.dask.build(folder, frame[frame["x"] < 0], overwrite=True)) == 0


def test_input_that_changes_between_passes_is_refused(folder):
    lengths = iter(range(10, 20))
    part = dask.delayed(lambda: pd.DataFrame(np.zeros((next(lengths), 3)), columns=list("xyz")))()

    with pytest.raises(kdstore.InputError, match="had 10 rows, but now has 11"):
        kdstore.dask.build(folder, dd.from_delayed([part], dict.fromkeys("xyz", float)))


def test_a_second_build_in_the_same_folder_is_refused_meanwhile(folder, rng, monkeypatch):
    points, write_shard = rng.random((50, 3)), building._write_shard

    def intrude(*args):
        with pytest.raises(kdstore.IndexLockedError):
            build(folder, points[:9], overwrite=True)
        return write_shard(*args)

    monkeypatch.setattr(building, "_write_shard", intrude)

    assert len(build(folder, points)) == 50


def test_one_point_drops_the_leading_axis(folder):
    sharded = build(folder, np.array([[3.0, 4, 0], [6, 8, 0]]))

    assert sharded.nearest([0, 0, 0], 3).distances.compute().tolist() == [5, 10, np.inf]
    assert sharded.count_within(da.zeros(3), 5).compute().tolist() == 1


def test_columns_keep_their_values_and_filter_across_shards(folder):
    rows = np.arange(400)
    table = pd.DataFrame({"a": rows, "b": 0.0, "c": 0.0, "big": rows + 2**60, "distance": rows / 2, "unwanted": 1})
    table["name"] = [f"id {row}" if row >= 390 else None for row in rows]  # all missing in three shards
    table["seen"] = pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta(rows, "D")
    frame = dd.from_pandas(table, npartitions=5)
    sharded = kdstore.dask.build(
        folder, frame, shards=4, coords=["a", "b", "c"], keep=["big", "distance", "name", "seen"]
    )

    found = sharded.nearest([[0, 0, 0], [399, 0, 0]], 2, where="name == 'id 395' or id == 150").to_dataframe().compute()

    assert list(found) == ["query", "id", "distance", "a", "b", "c", "big", "stored_distance", "name", "seen"]
    assert found[["query", "id", "distance"]].values.tolist() == [
        [0, 150, 150],
        [0, 395, 395],
        [1, 395, 4],
        [1, 150, 249],
    ]
    assert found["big"].tolist() == [2**60 + row for row in (150, 395, 395, 150)]
    assert found["name"].fillna("").tolist() == ["", "id 395", "id 395", ""]
    assert found["seen"].tolist() == table["seen"][[150, 395, 395, 150]].tolist()
    counts = sharded.count_within(frame, frame["b"] + 1, where="id < 200").compute()
    assert counts.tolist() == [2, *[3] * 198, 2, 1, *[0] * 199]


@pytest.mark.parametrize(
    ("names", "radius", "text", "value"),
    [(["lat", "lon"], brute.EARTH_RADIUS, "900km", 9e5), (["dec", "ra"], brute.SKY_RADIUS, "480arcmin", 8)],
)
def test_earth_and_sky_cross_the_date_line_and_the_poles(folder, rng, names, radius, text, value):
    points = rng.uniform([-90, -180], [90, 180], (900, 2))
    queries = np.vstack([[[90, 0], [-90, 7], [0, 180], [10, -179.99]], rng.uniform([-90, 0], [90, 360], (60, 2))])
    frame, table = (
        dd.from_pandas(pd.DataFrame(points, columns=names), npartitions=3),
        pd.DataFrame(queries, columns=names),
    )
    sharded = kdstore.dask.build(folder, frame, shards=11)

    assert_nearest(sharded.nearest(table, 4), brute.nearest(points, queries, 4, sphere=radius), atol=1e-6)
    within = sharded.within(dd.from_pandas(table, npartitions=2), text, sort=True)
    assert_within(within, brute.within(points, queries, value, sphere=radius), atol=1e-6)
    farthest = kdstore.build(None, frame.compute()).nearest(table, 900).distances[:, -1]
    assert sharded.count_within(table, farthest).compute().tolist() == [900] * 64


def test_queries_go_only_to_shards_that_can_hold_an_answer(folder):
    sharded = build(folder, np.column_stack([np.arange(400.0), np.zeros((400, 2))]))
    queries = [[50, 0, 0], [99.5, 0, 0], [-1000, 0, 0]]
    for far in sharded.shard_paths[2:]:
        os.unlink(far)

    nearest = sharded.nearest(queries, 1)

    assert (nearest.ids.compute().tolist(), nearest.visits.compute().tolist()) == ([[50], [99], [0]], [1, 2, 1])
    assert sharded.nearest(queries, 1, max_distance=0.25).visits.compute().tolist() == [1, 0, 0]
    assert sharded.within(queries, 3).visits.compute().tolist() == [1, 2, 0]
    assert sharded.count_within(queries, 3).compute().tolist() == [7, 6, 0]
    with pytest.raises(kdstore.MissingFileError):
        sharded.nearest([350, 0, 0]).compute()


def test_bad_rows_are_named_by_their_global_row(folder, rng):
    points = rng.random((1000, 3))
    bad = points.copy()
    bad[757, 1] = np.nan
    table = pd.DataFrame(bad, columns=list("xyz")).astype("Float64")

    for lazy in (da.from_array(bad, chunks=300), dd.from_pandas(table, npartitions=4)):
        with pytest.raises(kdstore.InputError, match="row 757 "):
            kdstore.dask.build(folder, lazy)
    assert files_in(folder) == set()
    sharded = build(folder, points)
    with pytest.raises(kdstore.InputError, match="row 757 "):
        sharded.nearest(da.from_array(bad, chunks=300)).compute()
    with pytest.raises(kdstore.InputError, match="radius of row 757 "):
        sharded.count_within(da.from_array(points, chunks=300), da.from_array(bad[:, 1])).compute()


def test_bad_arguments_are_refused_before_anything_is_computed(folder, rng):
    sharded, queries = build(folder, rng.random((10, 3))), da.zeros((5, 3))
    for message, call in {
        "k must be": lambda: sharded.nearest(queries, 0),
        "p must be": lambda: sharded.within(queries, 1, p=0.5),
        "3 dimensions": lambda: sharded.nearest(queries[:, :2]),
        "no column 'size'": lambda: sharded.nearest(queries, where="size > 1"),
        "must be an expression": lambda: sharded.nearest(queries, where=np.ones(10, bool)),
        "each of the 5 queries": lambda: sharded.count_within(queries, [1, 2]),
        "shards must be": lambda: kdstore.dask.build(folder, queries, shards=0),
        "must be a Dask array": lambda: kdstore.dask.build(folder, np.zeros((5, 3))),
    }.items():
        with pytest.raises(kdstore.KDStoreError, match=message):
            call()


def test_the_old_set_stays_whole_until_a_new_one_replaces_it(folder, rng, monkeypatch):
    points, write_shard = rng.random((600, 3)), building._write_shard
    old = build(folder, points)
    (folder / "notes.txt").write_text("mine")
    before, expected = files_in(folder), brute.nearest(points, points[:9], 2)

    def fail_late(*args):
        write_shard(*args)
        assert_nearest(kdstore.dask.open(folder).nearest(points[:9], 2), expected)
        raise OSError("the disk is full")

    with pytest.raises(FileExistsError, match="overwrite=True"):
        build(folder, points[:100])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="the disk is full"):
        patch.setattr(building, "_write_shard", fail_late)
        build(folder, points[:100], overwrite=True)
    assert files_in(folder) == before

    new = build(folder, points[:100], shards=2, overwrite=True)

    assert len(kdstore.dask.open(folder)) == 100
    assert files_in(folder) == {"manifest.json", "notes.txt", *map(os.path.basename, new.shard_paths)}
    with pytest.raises(kdstore.StaleIndexError, match="rebuilt"):
        old.nearest(points).compute()


def test_an_unfinished_build_is_invisible_and_can_be_retried(folder, rng):
    points = rng.random((50, 3))
    orphans = build(folder, points).shard_paths
    (folder / "manifest.json").unlink()  # as if the client had died before its last step

    with pytest.raises(FileNotFoundError, match="finished build"):
        kdstore.dask.open(folder)
    assert len(build(folder, points)) == 50
    assert not any(map(os.path.exists, orphans))


def test_a_changed_shard_or_manifest_is_refused(folder, rng):
    sharded, manifest = build(folder, rng.random((50, 3))), Path(folder, "manifest.json")
    document = json.loads(manifest.read_text())
    kdstore.open(sharded.shard_paths[0], "r+").delete([0])

    with pytest.raises(kdstore.StaleIndexError, match="has changed"):
        sharded.count_within([0, 0, 0], 9).compute()
    for text in ["{", "[]", *(json.dumps(document | change) for change in ({"version": 3}, {"generation": "../x"}))]:
        manifest.write_text(text)
        with pytest.raises(kdstore.FormatError):
            kdstore.dask.open(folder)


def test_importing_without_dask_says_how_to_install_it():
    code = "import sys; sys.modules['dask'] = None; import kdstore.dask"

    assert "kdstore[dask]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


@pytest.mark.filterwarnings("ignore::kdstore.SkippedRowsWarning")
@pytest.mark.parametrize("options", [{"crs": "EPSG:26910+6360"}, {"scale": "standard"}])
def test_a_set_keeps_its_system_and_scale_and_skips_rows_as_an_index_does(folder, rng, options):
    points, queries = rng.random((300, 3)) * [1, 5, 9], rng.random((20, 3))
    points[:110], points[200], queries[3] = np.nan, np.inf, np.nan
    with pytest.warns(kdstore.SkippedRowsWarning, match="111 rows"):
        kdstore.dask.build(folder, da.from_array(points, chunks=100), skip_invalid=True, **options)
    sharded, whole = kdstore.dask.open(folder), kdstore.build(None, points, skip_invalid=True, **options)
    found, expected = (
        sharded.nearest(queries, 5, skip_invalid=True).compute(),
        whole.nearest(queries, 5, skip_invalid=True),
    )

    assert sharded.crs == whole.crs == kdstore.open(sharded.shard_paths[0]).crs
    assert found.ids.tolist() == expected.ids.tolist() and found.distances == pytest.approx(expected.distances)
    counts = sharded.count_within(da.from_array(queries), 1, skip_invalid=True).compute()
    assert counts.tolist() == whole.count_within(queries, 1, skip_invalid=True).tolist()
    if "crs" in options:
        with pytest.raises(kdstore.InputError, match="zone 11N"):
            sharded.nearest(kdstore.build(None, [[0, 0, 0]], crs=32611))


def test_the_forms_of_joins_are_refused(folder, rng):
    sharded, queries = build(folder, rng.random((50, 2))), {"x": [0, 1], "y": [0, 1]}

    for options in [{"where": "x > @x"}, {"max_distance": [1, 2]}, {"max_distance": "@x"}]:
        with pytest.raises(kdstore.InputError, match="on shards"):
            sharded.nearest(queries, **options)
    with pytest.raises(kdstore.InputError, match="on shards"):
        sharded.count_within(queries, "@x")
    for name in ("axes", "unique"):
        with pytest.raises(kdstore.InputError, match=f"on shards, {name}"):
            sharded.nearest(queries, **{name: 1})


def test_workers_read_a_set_from_a_url(client, folder, tmp_path, rng):
    points, queries = rng.random((3000, 2)), rng.random((40, 2))
    local = kdstore.dask.build(folder, da.from_array(points, chunks=(1000, 2)), shards=3)
    with serving(tmp_path) as server:
        remote = kdstore.dask.open(server.url("shards"), cache=tmp_path / "cache")

        assert remote.nearest(queries, 4).ids.compute().tolist() == brute.nearest(points, queries, 4)[1].tolist()
        frames = [own.within(queries, 0.05, sort=True).to_dataframe().compute() for own in (remote, local)]
        pd.testing.assert_frame_equal(*frames)
        remote.verify()
        kdstore.dask.build(folder, da.from_array(points), shards=2, overwrite=True)
        with pytest.raises(kdstore.StaleIndexError, match="rebuilt"):
            remote.count_within(queries, 0.1).compute()


def test_a_set_at_a_signed_url_keeps_its_secret(folder, tmp_path, rng):
    points = rng.random((300, 2))
    kdstore.dask.build(folder, da.from_array(points), shards=2)
    with serving(tmp_path) as server:
        server.query = "sig=s3cr3t"
        remote = kdstore.dask.open(server.url("shards?sig=s3cr3t"))
        ids = remote.nearest(points[:5]).ids

        assert ids.compute().ravel().tolist() == [0, 1, 2, 3, 4]
        assert b"s3cr3t" not in pickle.dumps(remote) + f"{remote} {remote.shard_paths} {dict(ids.dask)}".encode()
        with pytest.raises(kdstore.InputError, match="can only be read"):
            kdstore.dask.build(server.url("other"), da.from_array(points))


def test_shards_refuse_axes_and_unique(folder):
    sharded = kdstore.dask.build(folder, da.ones((10, 2)), shards=1)

    with pytest.raises(kdstore.InputError, match="on shards, unique"):
        sharded.nearest([0, 0], unique=True)
    for call in (sharded.nearest, sharded.within, sharded.count_within):
        with pytest.raises(kdstore.InputError, match="on shards, axes"):
            call([0], 1, axes=[0])
