import importlib
import pickle
import sys

import brute
import joblib
import numpy as np
import pandas as pd
import pytest
from joblib.externals.loky import get_reusable_executor
from sklearn import neighbors as theirs
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

import kdstore
from kdstore.sklearn import KNeighborsClassifier, KNeighborsRegressor, KNeighborsTransformer

SETTINGS = [
    {},
    {"weights": "distance", "p": 1},
    {"weights": lambda distances: np.exp(-distances), "metric": "chebyshev"},
    {"n_neighbors": 4, "p": 3, "n_jobs": -1},
]


@pytest.fixture
def data(rng):
    """Training points, their text labels, and queries, with no equal distances."""
    points = rng.normal(size=(300, 3))
    return points, np.array(["a", "bb", "c"])[(points[:, :2] > 0).sum(axis=1)], rng.normal(size=(60, 3))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("name", kdstore.sklearn.__all__)
def test_estimators_pass_scikit_learns_checks(name):
    kind = getattr(kdstore.sklearn, name)
    check_estimator(kind())
    check_dataframe_column_names_consistency(kind.__name__, kind())


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("outputs", [1, 2])
def test_classes_and_probabilities_equal_scikit_learns(data, settings, outputs):
    points, labels, queries = data
    labels = labels if outputs == 1 else np.column_stack([labels, labels[::-1]])
    ours, reference = (m(**settings).fit(points, labels) for m in (KNeighborsClassifier, theirs.KNeighborsClassifier))

    for rows in (queries, None):
        assert ours.predict(rows).tolist() == reference.predict(rows).tolist()
        np.testing.assert_allclose(ours.predict_proba(rows), reference.predict_proba(rows))


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("shape", [(300,), (300, 1), (300, 2)])
def test_means_equal_scikit_learns(rng, data, settings, shape):
    (points, _, queries), values = data, rng.normal(size=shape)
    ours, reference = (m(**settings).fit(points, values) for m in (KNeighborsRegressor, theirs.KNeighborsRegressor))

    np.testing.assert_allclose(ours.predict(queries), reference.predict(queries), strict=True)


@pytest.mark.parametrize("mode", ["distance", "connectivity"])
def test_graphs_equal_scikit_learns_with_explicit_zeros(data, mode):
    ours, reference = (
        kind(mode=mode).fit_transform(data[0]) for kind in (KNeighborsTransformer, theirs.KNeighborsTransformer)
    )

    assert (type(ours), ours.shape) == (type(reference), reference.shape)
    assert ours.indices.tolist() == reference.indices.tolist()
    np.testing.assert_allclose(ours.data, reference.data)


@pytest.mark.parametrize("k", [10, 15])
def test_iris_is_classified_as_by_the_oracle(k):
    points, labels = load_iris(return_X_y=True)
    train, test, known, truth = train_test_split(points, labels, test_size=0.3, stratify=labels, random_state=0)
    model = KNeighborsClassifier(k).fit(train, known)

    assert model.predict(test).tolist() == brute.classify(train, known, test, k)
    assert model.score(test, truth) > 0.95


@pytest.mark.parametrize("stored", [False, True])
def test_partial_fit_equals_one_fit_and_takes_new_classes(data, path, stored):
    points, labels, queries = data
    order = np.argsort(labels)[::-1]  # so each new class sorts before the known ones
    points, labels = points[order], labels[order]
    model = KNeighborsClassifier(path=path if stored else None)
    for start in range(0, 300, 50):
        model.partial_fit(points[start : start + 50], labels[start : start + 50].tolist())

    assert model.classes_.tolist() == ["a", "bb", "c"]
    assert model.predict(queries).tolist() == brute.classify(points, labels, queries, 5)
    with pytest.raises(ValueError, match="string and number"):
        model.partial_fit(points[:1], [7])
    assert len(model.index_) == 300


def test_partial_fit_takes_targets_wider_than_the_first():
    classifier = KNeighborsClassifier(1).partial_fit([[0]], np.int8([1])).partial_fit([[9]], [1000])
    regressor = KNeighborsRegressor(1).partial_fit([[0]], [1]).partial_fit([[9]], [0.1])
    transformer = KNeighborsTransformer(n_neighbors=1).partial_fit([[0]]).partial_fit([[9]])

    assert classifier.predict([[1], [8]]).tolist() == [1, 1000]
    assert regressor.predict([[1], [8]]).tolist() == [1, 0.1]
    assert transformer.transform([[1]]).toarray().tolist() == [[1, 8]]


@pytest.mark.parametrize("names", [["lat", "lon", "id"], ["a", "A", "a b"], ["target", "x", "y"]])
def test_a_stored_model_reopens_with_its_feature_names(data, path, names):
    points, labels, queries = data
    KNeighborsClassifier(path=path).fit(pd.DataFrame(points, columns=names), labels)
    table, expected = pd.DataFrame(queries, columns=names), brute.classify(points, labels, queries, 3)

    assert KNeighborsClassifier(3, path=path).predict(table).tolist() == expected
    reopened = KNeighborsClassifier.open(path, n_neighbors=3)
    assert (reopened.classes_.tolist(), reopened.feature_names_in_.tolist()) == (["a", "bb", "c"], names)


def test_several_outputs_reopen(rng, data, path):
    model = KNeighborsRegressor(path=path).fit(data[0], rng.normal(size=(300, 2)))

    assert KNeighborsRegressor.open(path).predict(data[2]).tolist() == model.predict(data[2]).tolist()


def test_any_flat_index_is_a_model_and_its_changes_are_followed(path):
    index = kdstore.build(path, {"x": [0, 5, 9], "y": [0, 0, 0], "kind": ["gone", "b", "c"]})
    index.delete([0])
    with pytest.raises(kdstore.UnknownKeyError, match="column= to one of 'kind'"):
        KNeighborsClassifier.open(path)
    model = KNeighborsClassifier.open(path, column="kind", n_neighbors=1)
    assert model.classes_.tolist() == ["b", "c"]

    index.append({"x": 20, "y": 0, "kind": "other writer"})
    model.partial_fit(pd.DataFrame({"x": [30], "y": [0]}), ["ours"])
    assert model.predict(pd.DataFrame({"x": [0, 20, 30], "y": 0})).tolist() == ["b", "other writer", "ours"]


def test_fit_replaces_only_its_own_file_unless_told_to(data, path):
    points, labels, _ = data
    model = KNeighborsClassifier(path=path).fit(points, labels).partial_fit(points, labels).fit(points[:9], labels[:9])
    assert len(kdstore.open(path)) == 9

    for other in (KNeighborsClassifier(path=path), KNeighborsClassifier.open(path), pickle.loads(pickle.dumps(model))):
        with pytest.raises(kdstore.IndexExistsError, match="overwrite=True"):
            other.fit(points, labels)
    kdstore.open(path, "r+").append(points[:1], values={"target": ["z"]})
    with pytest.raises(kdstore.IndexExistsError):
        model.fit(points, labels)
    assert len(kdstore.open(path)) == 10

    KNeighborsClassifier(path=path, overwrite=True).fit(points, labels)
    assert len(kdstore.open(path)) == 300


def test_a_parallel_grid_search_leaves_the_file_alone(data, path):
    points, labels, _ = data
    model = KNeighborsClassifier(path=path, overwrite=True).fit(points[:9], labels[:9])
    before, grid = path.read_bytes(), {"kneighborsclassifier__n_neighbors": [1, 5, 25]}
    ours, reference = (
        GridSearchCV(make_pipeline(StandardScaler(), step), grid, n_jobs=jobs, error_score="raise").fit(points, labels)
        for step, jobs in [(model, 2), (theirs.KNeighborsClassifier(), 1)]
    )
    get_reusable_executor().shutdown()

    assert ours.cv_results_["mean_test_score"].tolist() == reference.cv_results_["mean_test_score"].tolist()
    assert clone(model).path is None
    assert path.read_bytes() == before


@pytest.mark.parametrize("stored", [False, True])
def test_a_pickled_model_predicts_and_keeps_learning(data, path, stored):
    points, labels, queries = data
    model = KNeighborsClassifier(path=path if stored else None).fit(points[:200], labels[:200])
    copy = pickle.loads(pickle.dumps(model)).partial_fit(points[200:], labels[200:])

    assert copy.predict(queries).tolist() == brute.classify(points, labels, queries, 5)
    assert model.predict(queries).tolist() == brute.classify(points[:200], labels, queries, 5)


def test_an_unfitted_estimator_whose_file_exists_can_be_scored(data, path):
    points, labels, _ = data
    fitted = KNeighborsClassifier(path=path).fit(points, labels)

    assert get_scorer("accuracy")(KNeighborsClassifier(path=path), points, labels) == fitted.score(points, labels)


@pytest.mark.parametrize("kind", [KNeighborsClassifier, KNeighborsRegressor, KNeighborsTransformer])
def test_fitted_attributes_come_from_the_file_until_it_is_refitted(path, kind):
    assert not hasattr(kind(path=path), "n_features_in_")
    path.write_text("no index")
    assert not hasattr(kind(path=path), "n_features_in_")
    kind(path=path, overwrite=True).fit(pd.DataFrame({"target": [0, 1], "b": [0, 1]}), [0, 1])

    assert kind(path=path).n_features_in_ == kind(path=path).n_samples_fit_ == len(kind(path=path).index_) == 2
    assert kind(path=path).feature_names_in_.tolist() == ["target", "b"]
    refitted = kind(path=path, overwrite=True).fit([[0], [1], [2]], [0, 1, 1])
    assert (refitted.n_features_in_, hasattr(refitted, "feature_names_in_")) == (1, False)


def test_one_vs_rest_learns_from_batches_that_lack_a_class(data):
    points, labels, queries = data
    model, first = OneVsRestClassifier(KNeighborsClassifier(1)), labels == "a"

    assert set(model.partial_fit(points[first], labels[first], classes=["a", "bb", "c"]).predict(queries)) == {"a"}
    model.partial_fit(points[~first], labels[~first])
    assert model.predict(queries).tolist() == brute.classify(points, labels, queries, 1)


def test_declared_classes_last_until_the_next_fit(path):
    model = KNeighborsClassifier(1, path=path, overwrite=True).partial_fit([[0]], ["m"], classes=["z", "m", "a"])
    assert model.predict_proba([[0]]).tolist() == [[0, 1, 0]]
    with pytest.raises(ValueError, match="string and number"):
        model.partial_fit([[1]], ["m"], classes=[1, 2])

    kdstore.open(path, "r+").append([5], values={"target": "b"})
    assert model.partial_fit([[9]], ["n"]).classes_.tolist() == ["a", "b", "m", "n", "z"]
    assert model.predict([[1], [5], [9]]).tolist() == ["m", "b", "n"]
    assert model.fit([[0]], ["m"]).classes_.tolist() == ["m"]


def test_each_output_has_its_own_declared_classes():
    model = KNeighborsClassifier(1).partial_fit([[0]], [[1, 5]], classes=[[0, 1], [5, 6, 7]])

    assert [classes.tolist() for classes in model.classes_] == [[0, 1], [5, 6, 7]]
    assert model.predict([[0]]).tolist() == [[1, 5]]


def test_estimators_match_pandas_objects_by_position():
    frame = pd.DataFrame({"x": [0, 9]})
    model = KNeighborsClassifier(1).fit(frame, pd.Series(["low", "high"], index=[1, 0]))

    assert model.predict(frame).tolist() == ["low", "high"]


@pytest.mark.parametrize("is_relative", [True, False])
def test_a_dumped_pipeline_moves_with_its_index(data, tmp_path, monkeypatch, is_relative):
    (points, labels, queries), old, new = data, tmp_path / "old", tmp_path / "new"
    old.mkdir()
    monkeypatch.chdir(old)
    step = KNeighborsClassifier(path="model.h5" if is_relative else old / "model.h5")
    pipeline = make_pipeline(StandardScaler(), step).fit(points, labels)
    joblib.dump(pipeline, "pipeline.joblib")
    monkeypatch.chdir(tmp_path)
    assert joblib.load(old / "pipeline.joblib").predict(queries).tolist() == pipeline.predict(queries).tolist()

    monkeypatch.chdir(old.rename(new))
    moved = joblib.load("pipeline.joblib")
    if not is_relative:
        moved = pickle.loads(pickle.dumps(moved))
        with pytest.raises(kdstore.MissingFileError, match=r"set_params\(path="):
            moved.predict(queries)
        moved.set_params(kneighborsclassifier__path=new / "model.h5")
    assert moved.predict(queries).tolist() == pipeline.predict(queries).tolist()
    moved[-1].partial_fit(points[:1], labels[:1])
    assert len(kdstore.open(new / "model.h5")) == 301


def test_a_pickled_model_never_uses_a_changed_index(data, path):
    points, labels, queries = data
    model = KNeighborsClassifier(path=path, overwrite=True).fit(points, labels)
    dump = pickle.dumps(model)
    model.fit(points[::-1], labels)

    stale = pickle.loads(dump)
    for use in (lambda: stale.predict(queries), lambda: stale.partial_fit(points, labels)):
        with pytest.raises(kdstore.StaleIndexError, match="KNeighborsClassifier.open"):
            use()
    assert stale.fit(points, labels).predict(queries).tolist() == brute.classify(points, labels, queries, 5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metric": "jaccard"}, "metric must be"),
        ({"metric_params": {"w": [1, 2, 3]}}, "only p"),
        ({"p": 0.5}, "p must be"),
        ({"weights": "gauss"}, "weights must be"),
        ({"weights": lambda distances: 0 * distances}, "some weight in each row"),
        ({"n_neighbors": 301}, "n_samples = 300"),
    ],
)
def test_what_the_index_cannot_do_is_refused(data, settings, message):
    with pytest.raises(kdstore.InputError, match=message):
        KNeighborsClassifier(**settings).fit(*data[:2]).predict(data[2])


def test_without_scikit_learn_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    monkeypatch.delitem(sys.modules, "kdstore.sklearn")

    with pytest.raises(kdstore.MissingExtraError, match=r"kdstore\[sklearn\]"):
        importlib.import_module("kdstore.sklearn")
