"""Reading from a URL when the object changes or the server fails; secrets, the cache and S3."""

import copy
import logging
import os
import pickle
import shutil
import subprocess
import sys
import traceback
import zipfile
from pathlib import Path

import numpy as np
import pytest
from servers import serving
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_html_repr

import kdstore
from kdstore import plot
from kdstore.common.urls import without_secrets
from kdstore.remote import transport
from kdstore.remote.cache import FILE_NAME
from kdstore.scipy import KDTree
from kdstore.sklearn import NearestNeighbors

POINTS = np.random.default_rng(0).random((60_000, 2))
HERE, THERE = [0.1, 0.1], [0.9, 0.9]
SECRET = "s3cr3t"


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(transport, "FIRST_PAUSE", 0)


@pytest.fixture
def local(path):
    return kdstore.build(path, POINTS)


@pytest.fixture
def server(tmp_path, local):
    with serving(tmp_path) as server:
        yield server


@pytest.fixture
def in_memory(local):
    """Stands in for `local`, which is closed, so that even Windows lets its file be removed or written over."""
    local.close()
    return kdstore.build(None, POINTS)


def ask(index, point=THERE):
    return index.nearest(point, 3).ids.tolist()


# A changing object


@pytest.mark.parametrize("has_etags", [True, False])
def test_a_reader_keeps_its_commit_through_appends_until_it_refreshes(server, local, has_etags):
    server.has_etags = has_etags
    remote, before = kdstore.open(server.url()), ask(local)
    local.append(THERE)

    assert ask(remote) == before
    remote.refresh()
    assert ask(remote) == ask(local) != before


@pytest.mark.parametrize("has_etags", [True, False])
def test_a_twin_that_takes_over_at_any_request_is_never_mixed_in(server, local, tmp_path, has_etags):
    # It has the same layout, and checksums that suit it.
    (tmp_path / "twin").mkdir()
    twin = kdstore.build(tmp_path / "twin" / "index.h5", POINTS[::-1])
    server.has_etags, outcomes = has_etags, set()

    def serve(folder):
        server.folder = folder

    ask(kdstore.open(server.url()))
    for moment in range(3, len(server.requests) + 2):  # once the two requests that open it are over
        serve(tmp_path)
        server.requests.clear()
        server.before_reply = lambda _, moment=moment: len(server.requests) == moment and serve(tmp_path / "twin")
        try:
            outcomes.add(ask(kdstore.open(server.url())) == ask(local) != ask(twin))
        except kdstore.StaleIndexError:
            outcomes.add("stale")
    assert outcomes == {True, "stale"}


def test_what_was_fetched_still_answers_once_the_object_is_gone(server, in_memory, path):
    remote = kdstore.open(server.url())
    ask(remote, HERE)
    path.unlink()

    assert ask(remote, HERE) == ask(in_memory, HERE)
    with pytest.raises(kdstore.StaleIndexError, match="removed"):
        ask(remote)
    kdstore.build(path, POINTS)
    with pytest.raises(kdstore.StaleIndexError, match="another index"):
        remote.refresh()


def test_damage_is_named_and_not_cached(server, local, path, tmp_path):
    sound, cache = path.read_bytes(), tmp_path / "cache"
    answer = ask(local)
    place = sound.index(POINTS[answer[0], 0].tobytes(), local._view.segments[0].group.entry.offset("points"))
    local.close()
    path.write_bytes(sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :])

    with pytest.raises(kdstore.CorruptIndexError, match="'points', at bytes"):
        ask(kdstore.open(server.url(), cache=cache))
    path.write_bytes(sound)
    assert ask(kdstore.open(server.url(), cache=cache)) == answer


def test_damaged_checksums_leave_the_cache_once_they_are_found(server, local, path, tmp_path):
    sound, cache = path.read_bytes(), tmp_path / "cache"
    group = local._view.segments[0].group
    place = group.entry.offset("page_checksums") + 8 * group.gate.pages["by_id"].start
    del group
    local.close()
    path.write_bytes(sound[:place] + bytes([sound[place] ^ 1]) + sound[place + 1 :])

    with pytest.raises(kdstore.CorruptIndexError):
        kdstore.open(server.url(), cache=cache).verify()
    path.write_bytes(sound)
    assert kdstore.open(server.url(), cache=cache).get(0).points.tolist() == POINTS[0].tolist()


@pytest.mark.parametrize(
    ("size", "error", "message"),
    [
        (0, kdstore.FormatError, "empty"),
        (5, kdstore.FormatError, "not an HDF5"),
        (9000, kdstore.CorruptIndexError, "cut short"),
    ],
)
def test_part_of_a_file_is_refused(server, path, tmp_path, size, error, message):
    (tmp_path / "part.h5").write_bytes(path.read_bytes()[:size])

    with pytest.raises(error, match=message):
        kdstore.open(server.url("part.h5"))


# A failing server


@pytest.mark.parametrize("fault", [500, 503, 429, "short", "hang"])
def test_a_passing_fault_is_ridden_out(server, local, fault):
    remote = kdstore.open(server.url(), timeout=2 if fault == "hang" else 60)
    server.faults = [fault] * 3

    assert ask(remote) == ask(local) and not server.faults


FAULTS = [
    (503, kdstore.StorageError, "4 attempts.*status 503", 4),
    ("short", kdstore.StorageError, "4 attempts.*cut short", 4),
    ("hang", kdstore.StorageError, "4 attempts.*timed out", None),
    ("whole", kdstore.StorageError, "ignores Range", 1),
    (403, kdstore.AccessError, "refused.*403", 1),
    (404, kdstore.MissingFileError, "no such object", 1),
]


@pytest.mark.parametrize(("fault", "error", "message", "requests"), FAULTS)
def test_a_lasting_fault_is_named_without_secrets(server, caplog, fault, error, message, requests):
    caplog.set_level(logging.DEBUG)
    url, server.fault = server.url().replace("//", f"//me:{SECRET}@") + f"?sig={SECRET}", fault

    with pytest.raises(error, match=message) as caught:
        kdstore.open(url, timeout=0.05 if fault == "hang" else 60)

    assert requests in (None, len(server.requests))
    assert caught.value.__context__ is None and caught.value.__cause__ is None
    assert SECRET not in "".join(traceback.format_exception(caught.value)) + caplog.text


def test_an_index_works_again_after_a_failure(server, local):
    remote, server.fault = kdstore.open(server.url()), 500
    with pytest.raises(kdstore.StorageError):
        remote.count_within(THERE, 0.1)
    server.fault = None

    assert remote.count_within(THERE, 0.1) == local.count_within(THERE, 0.1)


# Secrets and arguments


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:pw@host:81/a.h5?sig=1#x", "https://host:81/a.h5"),
        ("https://host:81/a@b.h5", "https://host:81/a@b.h5"),
        ("https://[::1]:81/a.h5?id=me@host&sig=1", "https://[::1]:81/a.h5"),
        ("https://host:81?id=me@host&sig=1", "https://host:81"),
        ("https://host?at=12:00&id=me@host&sig=1", "https://host"),
        ("ftp://me:p/w@host/a.h5", "ftp://host/a.h5"),
        ("zip://a.h5::https://token@host/b.zip?sig=1", "zip://a.h5::https://host/b.zip"),
        ("abfs://box@account/a.h5?sig=1", "abfs://box@account/a.h5"),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, shown):
    assert without_secrets(url) == shown


def test_secrets_reach_only_the_server(server, local, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    server.query, cache = f"sig={SECRET}%2F%3D", tmp_path / "cache"
    remote = kdstore.open(f"{server.url()}?{server.query}", storage_options={"headers": {"X-Key": SECRET}}, cache=cache)

    assert ask(remote) == ask(copy.deepcopy(remote)) == ask(local)
    assert remote.path == server.url() and SECRET not in f"{remote!r} {remote.info()} {caplog.text}"
    assert SECRET.encode() not in pickle.dumps(remote) + b"".join(file.read_bytes() for file in cache.glob("[!.]*"))
    with pytest.raises(kdstore.AccessError, match="a pickle holds no credentials"):
        pickle.loads(pickle.dumps(remote))


def test_a_url_reaches_the_server_whole(server, local):
    server.query = "sig=a::b"

    assert ask(kdstore.open(f"{server.url().replace('http', 'HTTP')}?{server.query}")) == ask(local)


def test_an_estimator_at_a_url_is_printed_and_pickled_without_secrets(server, local):
    server.query = f"sig={SECRET}"
    url, expected = f"{server.url()}?{server.query}", [ask(local)]
    for model in NearestNeighbors.open(url, n_neighbors=3), NearestNeighbors(path=url, n_neighbors=3):
        assert model.kneighbors([THERE])[1].tolist() == expected
        pipeline = make_pipeline(model)
        assert SECRET not in f"{model} {pipeline} {pipeline.get_params()} {estimator_html_repr(pipeline)}"
        assert SECRET.encode() not in pickle.dumps(model)
        assert clone(model).path is None

        loaded = pickle.loads(pickle.dumps(model))
        with pytest.raises(kdstore.AccessError):
            loaded.kneighbors([THERE])
        assert loaded.set_params(path=url).kneighbors([THERE])[1].tolist() == expected


def test_an_estimator_at_a_url_keeps_its_commit_and_is_only_read(server, local):
    model = NearestNeighbors.open(server.url(), n_neighbors=3)
    pickled = pickle.dumps(model)
    for fit in model.fit, model.partial_fit:
        with pytest.raises(kdstore.InputError, match="can only be read"):
            fit(POINTS)

    assert model.n_samples_fit_ == len(POINTS)
    assert pickle.loads(pickled).kneighbors([THERE])[1].tolist() == [ask(local)]
    local.append(THERE)
    with pytest.raises(kdstore.StaleIndexError, match="changed since"):
        pickle.loads(pickled).kneighbors([THERE])


def test_other_refusals_of_a_url_hold_no_secret(server, local, tmp_path):
    kdstore.build(tmp_path / "earth.h5", {"lat": [0.0], "lon": [0.0]})
    url = f"{server.url('earth.h5')}?sig={SECRET}"
    for refused in (lambda: KDTree.open(url), lambda: plot.save(local, url)):
        with pytest.raises(kdstore.InputError, match=r"earth.h5 is "):
            refused()


def test_a_pickle_reopens_its_commit(server, local):
    pickled = pickle.dumps(kdstore.open(server.url()))

    assert ask(pickle.loads(pickled)) == ask(local)
    local.append(HERE)
    with pytest.raises(kdstore.StaleIndexError, match="changed since"):
        pickle.loads(pickled)


def test_a_url_is_only_read(server, local):
    url = f"{server.url()}?sig={SECRET}"
    for write in [lambda: kdstore.open(url, "r+"), lambda: kdstore.build(url, POINTS), lambda: local.save(url)]:
        with pytest.raises(kdstore.InputError, match=r"index.h5 is a URL, which can only be read"):
            write()
    for points in (url, [url]):
        with pytest.raises(kdstore.InputError, match=r"points from the URL \S*index.h5; download"):
            local.nearest(points)
    with pytest.raises(kdstore.IndexStateError, match="read-only"):
        kdstore.open(url).append(HERE)


def test_bad_arguments_are_named(server, path):
    for place, options, message in [
        (path, {"cache": "folder"}, "are for a URL"),
        (server.url(), {"storage_options": "anon"}, "must be a dict"),
        (server.url(), {"cache_size": "much"}, "cache_size"),
        (Path(f"{server.url()}?sig={SECRET}"), {}, "as a str: a Path has lost a slash of http://$"),
        ("nosuch://a/b.h5", {}, "no protocol 'nosuch'"),
    ]:
        with pytest.raises(kdstore.InputError, match=message):
            kdstore.open(place, **options)


def test_other_protocols_are_read(local, path, tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.write(path, "index.h5")

    assert ask(kdstore.open(f"zip://index.h5::{(tmp_path / 'all.zip').as_uri()}")) == ask(local)
    assert ask(kdstore.open(path.as_uri())) == ask(local)
    with pytest.raises(kdstore.MissingFileError):
        kdstore.open("memory://absent.h5")


def test_a_forked_child_fetches_for_itself(server, local):
    code = """
import multiprocessing, sys, kdstore
index = kdstore.open(sys.argv[1])
child = multiprocessing.get_context("fork").Process(target=lambda: print(index.nearest([0.9, 0.9], 3).ids.tolist()))
child.start()
child.join()
print(index.nearest([0.9, 0.9], 3).ids.tolist())
"""
    if not hasattr(os, "fork"):
        pytest.skip("there is no fork here")
    result = subprocess.run([sys.executable, "-c", code, server.url()], capture_output=True, text=True, timeout=120)

    assert result.stdout.splitlines() == [str(ask(local))] * 2


def test_a_local_file_needs_no_fsspec(local, path):
    code = "import sys, kdstore; kdstore.open(sys.argv[1]); assert not {'fsspec', 'sqlite3'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, path], check=True)


# The cache

READER = """
import sys, kdstore
for turn in range(int(sys.argv[3])):
    kdstore.open(sys.argv[1], cache=sys.argv[2], cache_size="1MB").verify()
    print(flush=True)
"""


def test_the_cache_serves_a_later_reader_but_not_another_index(server, local, path, tmp_path):
    cache = tmp_path / "cache"
    ask(kdstore.open(server.url(), cache=cache))
    remote = kdstore.open(server.url(), cache=cache)
    server.requests.clear()

    assert ask(remote) == ask(local) and server.requests == []
    twin = kdstore.build(path, POINTS[::-1], overwrite=True)
    assert ask(kdstore.open(server.url(), cache=cache)) == ask(twin)


def test_the_cache_keeps_its_limit_among_processes_that_are_killed(server, local, tmp_path):
    cache = tmp_path / "cache"
    command = [sys.executable, "-c", READER, server.url(), cache]
    with (
        subprocess.Popen([*command, "3"], stdout=subprocess.DEVNULL) as steady,
        subprocess.Popen([*command, "1000"], stdout=subprocess.PIPE) as doomed,
    ):
        doomed.stdout.readline()
        doomed.kill()

    assert steady.returncode == 0
    assert ask(kdstore.open(server.url(), cache=cache, cache_size="1MB")) == ask(local)
    assert 0 < (cache / FILE_NAME).stat().st_size <= 1e6 < local.info()["file_bytes"]


@pytest.mark.parametrize("step", [1, 1001])
def test_a_damaged_cache_costs_only_requests(server, local, tmp_path, step):
    cache = tmp_path / "cache"
    kdstore.open(server.url(), cache=cache).verify()
    data = np.fromfile(cache / FILE_NAME, np.uint8)
    data[(step > 1) * 100_000 :: step] ^= 0xFF
    data.tofile(cache / FILE_NAME)

    remote = kdstore.open(server.url(), cache=cache)
    remote.verify()
    assert ask(remote) == ask(local)


# S3


@pytest.fixture
def no_aws_settings(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in ["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"]:
        monkeypatch.setenv(name, str(tmp_path / "none"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture
def s3(no_aws_settings):
    """The storage options for a server of our own, which has an empty bucket."""
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    options = {"key": "dummy", "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}"}
    s3fs.S3FileSystem(**options).mkdir("bucket")
    yield options
    server.stop()


def test_an_index_in_s3(s3, local, path, monkeypatch):
    import s3fs

    def upload():
        s3fs.S3FileSystem(**s3).put_file(str(path), "bucket/index.h5")

    upload()
    remote, later, last = (kdstore.open("s3://bucket/index.h5", storage_options=s3) for _ in range(3))
    assert ask(remote) == ask(local)

    pickled = pickle.dumps(remote)
    assert SECRET.encode() not in pickled and b"dummy" not in pickled
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    assert s3["endpoint_url"].encode() in pickled
    assert ask(pickle.loads(pickled)) == ask(local)

    local.append(THERE)
    upload()
    assert ask(later) == ask(remote)
    local.close()
    kdstore.build(path, POINTS[::-1], overwrite=True)
    upload()
    with pytest.raises(kdstore.StaleIndexError, match="replaced"):
        ask(last)
    with pytest.raises(kdstore.MissingFileError):
        kdstore.open("s3://bucket/absent.h5", storage_options=s3)


@pytest.mark.parametrize(
    ("fault", "message"),
    [(503, "status 503"), ("short", "cut short"), ("hang", "timed out"), ("whole", "ignores Range"), (403, "refused")],
)
def test_faults_of_s3_are_tried_again_by_kdstore_alone(no_aws_settings, server, local, path, fault, message):
    (path.parent / "bucket").mkdir()
    shutil.copy(path, path.parent / "bucket")
    options = {"key": "dummy", "secret": SECRET, "endpoint_url": server.url("")}
    assert ask(kdstore.open("s3://bucket/index.h5", storage_options=options)) == ask(local)
    server.fault, server.requests = fault, []

    with pytest.raises(kdstore.KDStoreError, match=message) as caught:
        kdstore.open("s3://bucket/index.h5", storage_options=options, timeout=0.3 if fault == "hang" else 60)
    assert len(server.requests) == (1 if fault in ("whole", 403) else transport.ATTEMPTS)
    assert caught.value.__context__ is None
