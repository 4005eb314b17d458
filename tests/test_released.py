"""What users stored with a released version opens, whole, and goes on working."""

import pickle
import shutil
from pathlib import Path

import brute
import joblib
import numpy as np
import pytest
import samples
from storage_checks import contents, expected, labelled, plain_contents, stored
from worlds import links

import kdstore

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
METRICS = {"flat": {}, "earth": {"sphere": brute.EARTH_RADIUS}, "periodic": {"period": samples.PERIOD}}
QUERY = [15.3, 4.56]
in_each_format = pytest.mark.parametrize("version", [1, 2])


@pytest.fixture(autouse=True)
def copies(tmp_path, monkeypatch):
    """Work in a copy of tests/data. The pickles that name a file name it relative to that folder."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "data", tmp_path / "data"))


def live(commits):
    return [i for i in range(commits[-1].stop) if i not in samples.DELETES]


def assert_nearest(found, rows, **metric):
    distances, ids = brute.nearest([row[:2] for row in rows.values()], QUERY, 5, ids=list(rows), **metric)
    assert found.ids.tolist() == ids[0].tolist() and found.distances == pytest.approx(distances[0], rel=1e-9)


@in_each_format
@pytest.mark.parametrize("name", samples.INDEXES)
def test_an_index_opens_whole_and_can_be_changed(version, name):
    path, (make, commits, options) = f"format{version}_{name}.h5", samples.INDEXES[name]
    rows, index = expected(live(commits), make), kdstore.open(path, "r+")
    assert stored(path) == plain_contents(path) == rows
    info = index.info()
    assert (info["segments"], info["deleted"], info["dtype"]) == (len(commits), 3, options.get("dtype", "float64"))
    assert_nearest(index.nearest(dict(zip(info["coords"], QUERY, strict=True)), k=5), rows, **METRICS[name])

    rows |= expected(index.append(make([index.next_id])), make)
    assert stored(path) == plain_contents(path) == rows
    index.rebalance()
    assert stored(path) == plain_contents(path) == rows


def test_updated_columns_and_a_reference_system_open_whole():
    path, rows = "format2_updated.h5", expected(live(samples.SURVEY_IDS), samples.updated_survey)
    index = kdstore.open(path, "r+")
    assert stored(path) == plain_contents(path) == rows
    assert (index.crs.to_string(), index.info()["unit"]) == (samples.SURVEY_SYSTEM, "metre")
    assert index.nearest([5e5, 5e6], 3, where="tile == 'patched'").found.sum() == 2
    index.rebalance()
    assert stored(path) == plain_contents(path) == rows


@in_each_format
def test_a_pickled_index_and_its_results_load(version):
    index, records, near, matches, pairs = pickle.loads(Path(f"format{version}_index.pickle").read_bytes())
    rows = expected(live(samples.PICKLED_IDS))
    index.verify()
    assert contents(index) == rows
    assert_nearest(index.nearest(QUERY, k=5), rows)
    assert records.ids.tolist() == [1, 2] and near.ids.tolist() == index.nearest([5, 5], 3).ids.tolist()
    assert matches.ids.tolist() == index.within([5, 5], 2, sort=True).ids.tolist()
    assert links(pairs) == links(index.pairs(0.6)) and pairs.to_sparse().shape == (330, 330)

    rows |= expected(index.append(labelled([330])))
    index.save("saved.h5")
    assert stored("saved.h5") == plain_contents("saved.h5") == rows


@pytest.mark.parametrize("name", ["format1_estimator.joblib", "format1_model.joblib", "format2_estimator.joblib"])
def test_a_dumped_estimator_predicts_and_learns(name):
    model, (points, labels) = joblib.load(name), samples.training_set()
    assert model.kneighbors(points + 0.1)[1].tolist() == brute.nearest(points, points + 0.1, 3)[1].tolist()
    assert model.set_params(n_neighbors=1).predict(points).tolist() == labels.tolist()
    assert model.partial_fit([[99, 99]], ["yew"]).predict([[98, 98]]).tolist() == ["yew"]


@pytest.mark.parametrize(("version", "is_pickled"), [(1, False), (1, True), (2, False)])
def test_a_dask_set_opens_whole(version, is_pickled):
    sharded = kdstore.dask.open(f"format{version}_shards")
    if is_pickled:
        sharded = pickle.loads(Path("format1_shards.pickle").read_bytes())
    rows, query = expected(samples.SHARDED_IDS, samples.on_earth), {"lat": QUERY[0], "lon": QUERY[1]}
    sharded.verify()
    assert_nearest(sharded.nearest(query, k=5).compute(), rows, **METRICS["earth"])

    everything = sharded.within(query, np.inf).to_dataframe().compute()
    found = everything.astype(object).where(everything.notna(), None).itertuples(index=False)
    assert {row[1]: tuple(row[3:]) for row in found} == rows


@pytest.mark.parametrize("change", ["append", "update"])
def test_a_file_says_when_it_becomes_format_2_and_not_before(caplog, change):
    before, index = Path("format1_earth.h5").read_bytes(), kdstore.open("format1_earth.h5", "r+")
    caplog.set_level("INFO", "kdstore")
    rows = contents(index)
    index.delete([])
    assert index.info()["format_version"] == 1 and Path(index.path).read_bytes() == before and not caplog.text

    if change == "append":
        rows |= expected(index.append(samples.on_earth([661])), samples.on_earth)
    else:
        index.update({"name": "new"}, [1])
        rows[1] = (*rows[1][:3], "new")
    assert index.info()["format_version"] == 2 and caplog.text.count("now in format 2") == 1
    assert stored(index.path) == plain_contents(index.path) == rows
