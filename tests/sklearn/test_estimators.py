"""The estimators, inside scikit-learn's own tools."""

import pickle

import numpy as np
import pytest
from helpers import compilations
from oracles import assert_close
from scipy.special import expit
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import mtt
from mtt.sklearn import MeasureClassifier, MeasureRegressor

SMALL = {"steps": 150, "width": 8, "depth": 1, "heads": 2}


def bags(count=36, dim=2):
    """The first instance of each second bag stands out."""
    rng = np.random.default_rng(0)
    x = [rng.normal(size=(size, dim)) for size in rng.integers(3, 8, count)]
    for bag in x[1::2]:
        bag[0] += 6
    return [1000 + 10 * bag for bag in x], np.array(["none", "some"])[np.arange(count) % 2]


X, Y = bags()


@pytest.fixture(scope="module")
def classifier():
    return MeasureClassifier(**SMALL).fit(X, Y)


def test_probabilities_classes_and_the_saved_model_agree(classifier, tmp_path):
    assert classifier.score(X, Y) == 1
    assert_close(classifier.predict_proba(X)[:, 1], expit(classifier.decision_function(X)))
    assert_close(classifier.predict_proba(list(map(mtt.Measure, X))), classifier.predict_proba(X))
    copy = pickle.loads(pickle.dumps(classifier))
    np.testing.assert_array_equal(copy.predict_proba(X), classifier.predict_proba(X))
    mtt.save(classifier.model_, tmp_path / "model")
    logits = mtt.load(tmp_path / "model")(mtt.Measure(X[1]))
    assert_close(np.diff(logits), classifier.decision_function(X[1:2]), 1e-4)


def test_influence_is_the_slope_towards_each_atom_and_finds_the_witness(classifier):
    influences = classifier.influence(X)
    assert [int(each.argmax()) for each in influences[1::2]] == [0] * 18
    n = len(X[1])
    up, down = (
        classifier.decision_function([mtt.Measure(X[1], (1 - h) / n + h * e) for e in np.eye(n)])
        for h in (0.003, -0.003)
    )
    np.testing.assert_allclose(influences[1], (up - down) / 0.006, atol=0.01)


@pytest.mark.slow
def test_folds_share_one_compilation_in_a_pipeline():
    x, y = bags(dim=10)  # which has noise, of another size in each fold, and several members
    pipeline = make_pipeline(
        FunctionTransformer(lambda bags: [np.log(bag) for bag in bags]),
        MeasureClassifier(**SMALL | {"members": 2}),
    )
    with compilations() as names:
        scores = cross_val_score(pipeline, x, y, cv=5, scoring="roc_auc", error_score="raise")
    assert scores.mean() > 0.95
    assert sum("_step" in name for name in names) == 1


def test_a_grid_search_over_regressors_of_weighted_measures():
    rng = np.random.default_rng(0)
    x = [mtt.Measure([[0], [1], [np.nan]], [1 - p, p, 0]) for p in rng.random(30)]
    y = np.array([[500 + 100 * mu.weights[1], -mu.weights[1]] for mu in x])
    search = GridSearchCV(MeasureRegressor(**SMALL), {"noise": [9, 0]}, cv=2, error_score="raise")
    search.fit(x, y)
    assert (search.best_params_, search.best_score_ > 0.99) == ({"noise": 0}, True)
    half = [mtt.Measure([[0], [1]])]
    (influence,) = search.best_estimator_.influence(half)
    np.testing.assert_allclose(influence, [[-50, 0.5], [50, -0.5]], rtol=0.15)
    assert clone(search.best_estimator_).fit(x, y[:, 0]).predict(half).shape == (1,)


@pytest.mark.parametrize(
    ("x", "y", "settings", "message"),
    [
        (np.ones((4, 2)), Y[:4], {}, r"X\[0\] has the shape \(2,\)"),
        ([X[0], X[1][:, :1]], Y[:2], {}, r"X\[0\] has 2 features, but X\[1\] has 1"),
        ([X[0], X[1][:0]], Y[:2], {}, r"X\[1\] has the shape \(0, 2\)"),
        ([X[0], X[1] * np.nan], Y[:2], {}, r"Row 0 of X\[1\] holds NaN"),
        (X, Y[:5], {}, "36 groups, but y has 5"),
        (X[::2], Y[::2], {}, "two classes or more"),
        (X, np.linspace(0, 1, 36), {}, "Unknown label type"),
        (X, Y, {"steps": 0}, "steps must be"),
    ],
)
def test_bad_input_is_named(x, y, settings, message):
    with pytest.raises(ValueError, match=message):
        MeasureClassifier(**settings).fit(x, y)


def test_it_must_be_fitted_on_as_many_features(classifier):
    with pytest.raises(NotFittedError):
        clone(classifier).predict(X)
    with pytest.raises(ValueError, match="fitted on 2"):
        classifier.predict([np.ones((3, 5))])


def test_a_star_import_leaves_the_name_sklearn_alone():
    names = {}
    exec("import sklearn\nfrom mtt import *", names)
    assert names["sklearn"].__name__ == "sklearn"
