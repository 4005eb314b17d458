"""Estimators by radius, and the cosine and haversine metrics."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import neighbors as theirs
from sklearn.cluster import DBSCAN
from sklearn.manifold import Isomap
from sklearn.metrics.pairwise import cosine_distances
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import kdstore
from kdstore import sklearn as ours

RADII = {"euclidean": 0.5, "manhattan": 0.6, "cosine": 0.01, "haversine": 0.4}


@pytest.fixture
def data(rng):
    """Training points and queries that suit every metric, and labels."""
    points, queries = (rng.uniform([-1.5, -3], [1.5, 3], (count, 2)) for count in (400, 50))
    return points, queries, np.array(["a", "bb", "c"])[rng.integers(3, size=400)]


def fitted(name, *data, **settings):
    return [getattr(module, name)(**settings).fit(*data) for module in (ours, theirs)]


def assert_same_graph(found, expected):
    assert (type(found), found.shape) == (type(expected), expected.shape)
    assert (found.indptr.tolist(), found.indices.tolist()) == (expected.indptr.tolist(), expected.indices.tolist())
    np.testing.assert_allclose(found.data, expected.data, atol=1e-12)


@pytest.mark.parametrize("metric", RADII)
def test_neighbours_equal_scikit_learns(data, metric):
    models = fitted("NearestNeighbors", data[0], metric=metric, radius=RADII[metric])

    for rows in (data[1], None):
        assert_same_graph(*(model.kneighbors_graph(rows, mode="distance") for model in models))
        assert_same_graph(*(model.radius_neighbors_graph(rows, None, "distance", True) for model in models))
        found, expected = (model.radius_neighbors(rows, return_distance=False) for model in models)
        assert (found.dtype, list(map(sorted, found))) == (object, list(map(sorted, expected)))
    assert models[0].effective_metric_ == models[1].effective_metric_


@pytest.mark.parametrize("metric", RADII)
def test_a_returned_distance_is_just_enough_of_a_radius(data, metric):
    model = ours.NearestNeighbors(metric=metric).fit(data[0])
    radii = model.kneighbors(data[1], 3)[0][:, -1]

    assert model.radius_neighbors(data[1], radii)[1].shape == (50,)
    assert set(map(len, model.radius_neighbors(data[1], radii)[1])) == {3}
    assert set(map(len, model.radius_neighbors(data[1], np.nextafter(radii, 0))[1])) == {2}


@pytest.mark.parametrize("metric", RADII)
@pytest.mark.parametrize("weights", ["uniform", "distance", lambda distances: 1 / (1 + distances)])
@pytest.mark.parametrize("family", ["KNeighbors", "RadiusNeighbors"])
def test_predictions_equal_scikit_learns(rng, data, family, weights, metric):
    (points, queries, labels), values = data, rng.normal(size=(400, 2))
    settings = {"metric": metric, "weights": weights} | ({} if family == "KNeighbors" else {"radius": RADII[metric]})
    queries = queries if metric == "cosine" else np.vstack([queries, points[:5]])  # some at distance 0
    found, expected = fitted(f"{family}Classifier", points, labels, **settings)

    assert found.predict(queries).tolist() == expected.predict(queries).tolist()
    np.testing.assert_allclose(found.predict_proba(queries), expected.predict_proba(queries), atol=1e-7)
    found, expected = fitted(f"{family}Regressor", points, values, **settings)
    np.testing.assert_allclose(found.predict(queries), expected.predict(queries), atol=1e-7, strict=True)


@pytest.mark.filterwarnings("ignore:Outlier label")
@pytest.mark.parametrize("label", ["most_frequent", "bb", "?", ["c", "?"]], ids=str)
def test_rows_with_no_neighbours_get_the_outlier_label(data, label):
    points, queries, labels = data
    outputs = np.column_stack([labels, labels[::-1]])
    found, expected = fitted("RadiusNeighborsClassifier", points, outputs, radius=0.1, outlier_label=label)

    assert found.outlier_label_ == expected.outlier_label_
    assert found.predict(queries).tolist() == expected.predict(queries).tolist()
    np.testing.assert_allclose(found.predict_proba(queries), expected.predict_proba(queries))


def test_rows_with_no_neighbours_are_never_passed_over_in_silence():
    points, far = [[0], [1]], [[0], [9]]
    with pytest.raises(kdstore.InputError, match="the first being row 1"):
        ours.RadiusNeighborsClassifier().fit(points, [0, 1]).predict(far)
    with pytest.raises(TypeError, match="outlier_label"):
        ours.RadiusNeighborsClassifier(outlier_label="none").fit(points, [0, 1])
    model = ours.RadiusNeighborsClassifier(outlier_label="unknown").fit(points, ["a", "a"])
    assert model.predict(far).tolist() == ["a", "unknown"]
    with pytest.warns(UserWarning, match="not in training classes"):
        assert model.predict_proba(far).tolist() == [[1], [0]]
    with pytest.warns(UserWarning, match="predicting NaN"):
        np.testing.assert_equal(ours.RadiusNeighborsRegressor().fit(points, [0, 1]).predict(far), [0.5, np.nan])
    with pytest.warns(UserWarning, match="predicting NaN"):
        assert np.isnan(ours.RadiusNeighborsRegressor().fit(points, [0, 1]).predict([[9]])).all()


@pytest.mark.parametrize("metric", RADII)
def test_dbscan_isomap_and_outlier_factors_are_the_same_through_the_transformers(data, metric):
    points, eps = data[0], RADII[metric] / (40 if metric == "cosine" else 2)
    by_radius = ours.RadiusNeighborsTransformer(radius=eps, metric=metric)
    by_count = ours.KNeighborsTransformer(n_neighbors=30, metric=metric)

    labels = make_pipeline(by_radius, DBSCAN(eps, metric="precomputed")).fit_predict(points)
    assert labels.tolist() == DBSCAN(eps, metric=metric).fit_predict(points).tolist() and labels.max() > 0

    found = make_pipeline(by_count, theirs.LocalOutlierFactor(30, metric="precomputed")).fit(points)[-1]
    expected = theirs.LocalOutlierFactor(30, metric=metric).fit(points)
    np.testing.assert_allclose(found.negative_outlier_factor_, expected.negative_outlier_factor_)

    settings = {"n_neighbors": 30, "eigen_solver": "dense"}
    found = make_pipeline(by_count, Isomap(metric="precomputed", **settings)).fit_transform(points)
    np.testing.assert_allclose(found, Isomap(metric=metric, **settings).fit_transform(points), atol=1e-8)


@pytest.mark.parametrize("metric", ["cosine", "haversine"])
@pytest.mark.parametrize("names", [None, ["a", "b"], ["lon", "lat"], ["x", "y"]], ids=str)
@pytest.mark.filterwarnings("error")
def test_a_stored_model_reopens_and_grows_in_its_own_metric_only(data, path, metric, names):
    points, queries = (rows if names is None else pd.DataFrame(rows, columns=names) for rows in data[:2])
    settings, labels = {"metric": metric, "radius": RADII[metric]}, data[2]
    ours.RadiusNeighborsClassifier(path=path, **settings).fit(points[:300], labels[:300])
    model = ours.RadiusNeighborsClassifier.open(path, **settings).partial_fit(points[300:], labels[300:])
    model, expected = (
        pickle.loads(pickle.dumps(model)),
        theirs.RadiusNeighborsClassifier(**settings).fit(points, labels),
    )

    assert model.predict(queries).tolist() == expected.predict(queries).tolist()
    assert (model.radius_neighbors_graph() != expected.radius_neighbors_graph()).nnz == 0
    for use in (lambda: ours.NearestNeighbors.open(path), lambda: model.set_params(metric="l1").predict(queries)):
        with pytest.raises(kdstore.InputError, match=f"for metric='{metric}'"):
            use()


def test_an_index_on_earth_is_a_haversine_model_without_its_deleted_rows(path):
    index = kdstore.build(path, {"lon": [0, 0, 179, -179, 90], "lat": [0] * 5, "target": [1, 1, 2, 2, 1]})
    index.delete([0, 1])
    model = ours.RadiusNeighborsClassifier.open(path, metric="haversine", radius=0.1, outlier_label="most_frequent")

    assert list(map(list, model.radius_neighbors()[1])) == [[3], [2], []]
    assert model.predict(pd.DataFrame({"lat": [0, 0], "lon": np.radians([0, 90])})).tolist() == [2, 1]


def test_cosine_is_exact_at_right_angles_and_takes_any_length():
    model = ours.NearestNeighbors(metric="cosine").fit([[1e-200, 0, 0], [0, 1e200, 1e200], [-3, 0, 0]])
    distances, ids = model.radius_neighbors([[5, 0, 0]], 1, sort_results=True)

    assert (distances[0].tolist(), ids[0].tolist()) == ([0, 1], [0, 1])
    assert model.kneighbors([[5, 0, 0]], 3)[0].tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("zeros", [0, 1, 12])
@pytest.mark.parametrize("is_own", [False, True])
def test_a_row_of_zeros_is_at_cosine_distance_1_from_every_row(rng, zeros, is_own):
    points, queries = rng.normal(size=(2, 20, 3))
    points[3 : 3 + zeros] = queries[:2] = 0
    model, rows = ours.NearestNeighbors(metric="cosine").fit(points), None if is_own else queries
    expected = cosine_distances(points if is_own else queries, points) + np.diag([np.inf if is_own else 0] * 20)

    for k in (1, 5, 14, 20 - is_own):
        distances, ids = model.kneighbors(rows, k)
        np.testing.assert_allclose(distances, np.sort(expected)[:, :k], atol=1e-14)
        np.testing.assert_allclose(distances, np.take_along_axis(expected, ids, 1), atol=1e-14)
        assert {len(set(row)) for row in ids} == {k}
    for radius in (0.9, 1, 1.5):
        found = model.radius_neighbors(rows, radius, sort_results=True)[1]
        assert list(map(list, found)) == [list(row.argsort(kind="stable")[: sum(row <= radius)]) for row in expected]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("name", ["NearestNeighbors", "KNeighborsClassifier", "RadiusNeighborsTransformer"])
def test_cosine_estimators_pass_scikit_learns_checks(name):
    check_estimator(getattr(ours, name)(metric="cosine"))


def test_haversine_takes_a_float32_pole_and_any_longitude():
    model = ours.NearestNeighbors(metric="haversine").fit(np.float32([[np.pi / 2, 0], [0, 0]]))

    np.testing.assert_allclose(model.kneighbors([[0, 20 * np.pi]], 2)[0], [[0, np.pi / 2]], atol=1e-12)


@pytest.mark.parametrize(
    ("settings", "rows", "message"),
    [
        ({"metric": "haversine"}, [[0, 0, 0], [0, 0, 0]], "2 features"),
        ({"metric": "haversine"}, [[0, 0], [48.85, 2.35]], "row 1 .* in radians"),
        ({"radius": -1}, [[0], [1]], "radius must be"),
        ({"weights": lambda distances: -distances}, [[0], [1]], "nothing negative"),
        ({"weights": lambda distances: [1, 1]}, [[0], [1]], "an array for each row"),
    ],
)
def test_bad_input_is_named(settings, rows, message):
    with pytest.raises(kdstore.InputError, match=message):
        ours.RadiusNeighborsRegressor(**settings).fit(rows, [0, 1]).predict(rows)
