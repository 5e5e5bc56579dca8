"""The estimators, inside scikit-learn's own tools."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import compilations
from oracles import assert_close
from scipy.special import expit
from sklearn import config_context
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import get_tags

import mtt
from mtt.sklearn import MeasureClassifier, MeasureRegressor, MeasureTransport
from mtt.sklearn._maps._blend import Blend

SMALL = {"steps": 60, "width": 8, "depth": 1, "heads": 2, "folds": 2}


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
    loaded = pickle.loads(pickle.dumps(classifier))
    np.testing.assert_array_equal(loaded.predict_proba(X), classifier.predict_proba(X))
    mtt.save(classifier.model_, tmp_path / "model")
    logits = mtt.load(tmp_path / "model")(mtt.Measure(X[1]))
    assert_close(np.diff(logits), classifier.decision_function(X[1:2]), 1e-4)


def test_a_saved_estimator_comes_back_whole(classifier, tmp_path):
    mtt.save(classifier, tmp_path / "estimator")
    loaded = mtt.load(tmp_path / "estimator")
    assert loaded.get_params() == classifier.get_params()
    assert loaded.comparison_ == classifier.comparison_
    assert loaded.predict(X).tolist() == Y.tolist()
    for method in classifier.comparison_.figures:
        both = (each.predict_proba(X, method=method) for each in (loaded, classifier))
        np.testing.assert_array_equal(*both)
    with pytest.raises(NotFittedError):
        mtt.save(clone(classifier), tmp_path / "unfitted")


def test_the_account_has_each_method_alone_and_the_blend(classifier):
    scores = classifier.comparison_
    assert list(scores.figures) == [*scores.shares, "blend"]
    assert list(scores.shares)[:2] == ["transformer", "pooling network"]
    assert sum(scores.shares.values()) == pytest.approx(1)
    assert scores.figures["blend"]["log loss"] < 0.2 < scores.figures["commonest class"]["log loss"]
    assert_close(classifier.predict_proba(X, method="commonest class"), np.full((36, 2), 0.5), 1e-3)


def test_frames_are_read_by_the_names_of_their_columns():
    frames = [pd.DataFrame(bag * [1, -1], columns=["CD4", "CD8"]) for bag in X]
    frames[1] = frames[1][["CD8", "CD4"]]
    classifier = MeasureClassifier(**SMALL).fit(frames, Y)
    assert classifier.feature_names_in_.tolist() == ["CD4", "CD8"]
    swapped = [pl.DataFrame({name: x[name].to_numpy() for name in ("CD8", "CD4")}) for x in frames]
    assert classifier.score(swapped, Y) == 1
    with pytest.raises(ValueError, match="X has 'CD4', 'CD3', but MeasureClassifier was fitted"):
        classifier.predict([frames[0].rename(columns={"CD8": "CD3"})])


def test_labels_follow_the_keys_of_a_dict():
    x = {f"bag {i}": bag for i, bag in enumerate(X)}
    y = pd.Series(Y, list(x))[::-1]
    classifier = MeasureClassifier(**SMALL).fit(x, y)
    assert classifier.predict(X).tolist() == Y.tolist()
    assert classifier.score(x, y) == 1
    with pytest.raises(ValueError, match="has a missing value"):
        classifier.fit(X, Y, given=pd.Series(["a", None] * 18, dtype="string"))


def test_a_table_goes_through_cross_validation():
    owners = np.repeat(np.arange(36), [len(bag) for bag in X])
    table = pl.DataFrame(np.vstack(X), ["a", "b"]).with_columns(g=owners)
    groups = mtt.read_table(table, group="g", points=["a", "b"])
    assert (
        cross_val_score(MeasureClassifier(**SMALL), groups, Y, cv=2, error_score="raise").min()
        > 0.9
    )


def test_weights_of_samples_and_of_classes_move_the_prior():
    x, y = [X[0], X[2], X[4], X[6]] * 9, np.arange(36) // 4 % 3 == 0  # a third, whatever the bag
    options = [({}, None), ({"class_weight": "balanced"}, None), ({}, np.where(y, 6, 1))]
    for (settings, weights), expected in zip(options, [1 / 3, 1 / 2, 3 / 4], strict=True):
        with pytest.warns(UserWarning, match="learnt nothing"):
            classifier = MeasureClassifier(**SMALL | settings).fit(x, y, sample_weight=weights)
        assert classifier.predict_proba(x[:1])[0, 1] == pytest.approx(expected, abs=0.02)


@pytest.mark.slow
def test_groups_and_conditions_are_routed_through_cross_validation():
    donors, drugs = np.arange(36) // 4, np.array(["a", "b", "c"] * 12)
    y = np.array([bag.mean() for bag in X]) + 100 * (drugs == "b")
    with config_context(enable_metadata_routing=True):
        regressor = MeasureRegressor(**SMALL).set_fit_request(groups=True, given=True)
        regressor.set_score_request(given=True)
        routed = {"groups": donors, "given": drugs}
        scores = cross_val_score(
            regressor, X, y, cv=GroupKFold(2), params=routed, error_score="raise"
        )
    assert scores.min() > 0.999
    regressor.fit(X, y, given={"drug": drugs})
    assert regressor.predict(X[:1], given="b") == pytest.approx(y[0] + 100, abs=0.01)
    in_jax = jax.jit(lambda gamma: gamma.given(jnp.eye(3)[1])(mtt.Measure(X[0])))
    for method, member in zip(
        regressor.comparison_.shares, regressor._predictor.blend.members, strict=True
    ):
        alone = mtt.Readout(regressor._predictor._replace(blend=member).in_users_units())
        assert_close(in_jax(alone), regressor.predict(X[:1], "b", method), 1e-4)
    with pytest.raises(ValueError, match="never saw the class 'd', only 'a', 'b', 'c'"):
        regressor.predict(X[:1], given="d")
    with pytest.raises(ValueError, match=r"fitted with the conditions \['drug'\]"):
        regressor.predict(X)


@pytest.mark.slow
def test_a_target_for_each_atom():
    centred = [bag[:, 0] - bag[:, 0].mean() for bag in X]
    regressor = MeasureRegressor(**SMALL).fit(X, centred)
    assert_close(regressor.predict(X[:2])[1], centred[1], 1e-4)
    assert regressor.score(X, centred) == pytest.approx(1)
    sides = [np.where(each > 0, "high", "low") for each in centred]
    classifier = MeasureClassifier(**SMALL).fit(X, sides)
    assert [each.shape for each in classifier.predict_proba(X)] == [(len(x), 2) for x in X]
    assert classifier.score(X, sides) > 0.9
    with pytest.raises(ValueError, match=r"y\[0\] must have the shape"):
        MeasureRegressor().fit(X, [centred[0][1:], *centred[1:]])


@pytest.mark.slow
def test_a_transport_is_scored_saved_and_keeps_equal_inputs_together(tmp_path):
    x = np.random.default_rng(0).normal(size=(4, 30, 1)).repeat(2, 0)
    doses = np.arange(8) % 2 * 3.0
    targets = x + doses[:, None, None] + 1
    backwards = dict(reversed(list(enumerate(targets))))
    transport = MeasureTransport(**SMALL).fit(dict(enumerate(x)), backwards, given=doses)
    mtt.save(transport, tmp_path / "transport")
    loaded = mtt.load(tmp_path / "transport")
    assert_close([nu.points for nu in loaded.predict(x, doses)], targets, 1e-4)
    assert_close(loaded.model_.given([3])(mtt.Measure(x[1])).points, targets[1], 1e-4)
    assert loaded.score(x, targets, given=doses) > 1 + loaded.score(x, targets + 2, given=doses)
    with pytest.raises(ValueError, match="There are 4 groups"):
        MeasureTransport(folds=5).fit(x, targets, given=doses)


def test_too_few_groups_get_the_safest_method_and_modest_probabilities():
    with pytest.warns(UserWarning, match="too few groups.*ridge regression predicts"):
        classifier = MeasureClassifier(**SMALL).fit(X[:3], Y[:3])
    assert classifier.comparison_.figures == {}
    assert classifier.predict(X[:3]).tolist() == Y[:3].tolist()
    odds = 2.5 / 1.5 * np.exp(2 / 3)  # of the counts and a half, and of an exact fit's scores
    assert classifier.predict_proba(X[:3]).max() == pytest.approx(odds / (1 + odds), abs=0.01)


@pytest.mark.parametrize("kind", [MeasureClassifier, MeasureRegressor, MeasureTransport])
def test_the_tags_are_true(kind):
    tags = get_tags(kind())
    assert (tags.input_tags.two_d_array, tags.target_tags.required) == (False, True)
    assert tags.target_tags.multi_output == (kind is MeasureRegressor)


def test_influence_is_the_slope_towards_each_atom_and_finds_the_witness(classifier):
    influences = classifier.influence(X)
    assert [int(each.argmax()) for each in influences[1::2]] == [0] * 18
    n = len(X[1])
    up, down = (
        classifier.decision_function([mtt.Measure(X[1], (1 - h) / n + h * e) for e in np.eye(n)])
        for h in (0.003, -0.003)
    )
    np.testing.assert_allclose(influences[1], (up - down) / 0.006, atol=0.01)


def test_a_forest_that_predicts_alone_still_has_its_witnesses_named(classifier):
    forest, predictor = copy.copy(classifier), classifier._predictor
    weights = np.equal(predictor.methods, "random forest")[:, None] * 1.0
    blend = Blend.of(list(predictor.blend.members), weights)
    forest._predictor = predictor._replace(blend=blend)
    assert min(each[0] for each in forest.influence(X[1::2])) > 0


@pytest.mark.slow
def test_folds_share_one_compilation_in_a_pipeline():
    x, y = bags(dim=10)  # which has noise, of another size in each fold, and several members
    pipeline = make_pipeline(
        FunctionTransformer(lambda bags: [np.log(bag) for bag in bags]),
        MeasureClassifier(**SMALL | {"members": 2}),
    )
    with compilations() as names:
        scores = cross_val_score(pipeline, x, y, cv=3, scoring="roc_auc", error_score="raise")
    assert scores.mean() > 0.95
    assert sum("_step" in name for name in names) == 2  # one for each kind of network


def test_a_grid_search_over_regressors_of_weighted_measures():
    rng = np.random.default_rng(0)
    x = [mtt.Measure([[0], [1], [np.nan]], [1 - p, p, 0]) for p in rng.random(30)]
    y = np.array([[500 + 100 * mu.weights[1], -mu.weights[1]] for mu in x])
    search = GridSearchCV(MeasureRegressor(**SMALL), {"noise": [0]}, cv=2, error_score="raise")
    search.fit(x, y)
    assert search.best_score_ > 0.99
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
