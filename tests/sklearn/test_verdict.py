"""The figures and the verdict, on predictions that are known in advance."""

from dataclasses import replace

import numpy as np
import pytest
from estimator_problems import examples_of
from oracles import assert_close
from scipy import stats
from scipy.spatial.distance import cdist, pdist

from mtt.measure import Ragged
from mtt.sklearn import compare
from mtt.sklearn._scores._verdict import judged, mean_interval


def test_a_prediction_with_too_little_spread_is_not_called_a_win():
    rng = np.random.default_rng(0)
    data = examples_of(rng.normal(0, 1, (8, 64, 24)), rng.normal(1, 1, (8, 64, 24)))
    inputs, targets = data.inputs.ragged(), data.y.ragged()
    x = inputs.points
    narrow, right, far = (replace(inputs, points=z) for z in (1 + 0.65 * x, 1 + x, x))

    scores = compare(data, "energy", {"transformer": narrow, "mean shift": right}, [])
    ours, theirs = scores.figures.values()
    assert ours["W2"] < theirs["W2"]  # which is why W₂ must not decide
    assert scores.verdict == "loss"
    assert ours["spread"] == pytest.approx(0.65, abs=0.02)
    pairs = zip(narrow.split(narrow.points), targets.split(targets.points), strict=True)
    energies = [2 * cdist(x, y).mean() - pdist(x).mean() - pdist(y).mean() for x, y in pairs]
    assert ours["energy"] == pytest.approx(np.mean(energies), abs=1e-5)
    assert abs(scores.floor["energy"]) < 0.05 < ours["energy"]
    assert "two true samples" in repr(scores)

    # It is no win even where all the baselines are worse, though the right spread then is.
    scores = compare(data, "energy", {"transformer": narrow, "no change": far}, [])
    assert scores.verdict == "no clear difference"
    assert "0.65 of the true spread" in repr(scores)
    assert compare(data, "energy", {"transformer": right, "no change": far}, []).verdict == "win"


def test_the_interval_is_students_and_repeats_within_a_family_do_not_narrow_it():
    differences = np.random.default_rng(0).normal(0.3, 1, 9)
    expected = stats.ttest_1samp(differences, 0).confidence_interval()
    assert_close(mean_interval(differences, np.arange(9))[1:], expected, 1e-9)
    assert_close(mean_interval(differences.repeat(5), np.arange(45) // 5)[1:], expected, 1e-9)


@pytest.mark.parametrize(
    ("leads", "families", "verdict"),
    [
        ([1, 1.1, 0.9], [0, 1, 2], "win"),
        ([-1, -1.1, -0.9], [0, 1, 2], "loss"),
        ([3, 0.1, -0.1], [0, 1, 2], "no clear difference"),
        ([1, 1, 1], [0, 1, 2], "no clear difference"),
        ([0, 0, 0], [0, 1, 2], "no clear difference"),
        ([1, 1.1, 0.9], [4, 4, 4], "no clear difference"),
    ],
)
def test_a_win_needs_an_interval_against_every_baseline(leads, families, verdict):
    errors = {"transformer": np.zeros(3), "weak": np.array([9, 9.1, 8.9]), "close": np.array(leads)}
    assert judged({k: {"W1": v} for k, v in errors.items()}, np.array(families), None)[0] == verdict


@pytest.mark.parametrize(("count", "verdict"), [(5, "no clear difference"), (6, "win")])
def test_rights_and_wrongs_must_pass_the_sign_test(count, verdict):
    errors = {"transformer": np.zeros(20), "other": 1.0 * (np.arange(20) < count)}
    assert (
        judged({k: {"accuracy": v} for k, v in errors.items()}, np.arange(20), None)[0] == verdict
    )


def test_the_blend_takes_no_part_in_the_verdict():
    errors = {"transformer": [1, 1.1, 1], "other": [2, 2, 2.1], "blend": [0, 0, 0.1]}
    errors = {name: {"W1": np.array(each)} for name, each in errors.items()}
    assert judged(errors, np.arange(3), None)[0] == "win"


def test_a_law_on_a_grid_gets_no_correction_for_samples():
    rng = np.random.default_rng(0)
    data = examples_of(*rng.integers(3, size=(2, 10, 60, 2)))
    x, a = np.indices((3, 3)).reshape(2, 9).T * 1.0, rng.dirichlet(np.full(9, 50))
    law = Ragged(9 * np.arange(11), np.tile(x, (10, 1)), np.tile(a, 10))
    expected = [
        2 * a @ cdist(x, y).mean(1) - a @ cdist(x, x) @ a - pdist(y).mean() for y, _ in data.y
    ]
    found = compare(
        data, "energy", {"transformer": law, "no change": data.inputs.ragged()}, []
    ).figures
    assert found["transformer"]["energy"] == pytest.approx(np.mean(expected), abs=1e-5)


def test_a_small_column_with_the_wrong_spread_is_named():
    x = np.random.default_rng(0).normal(size=(4, 50, 2)) * [1e4, 1]
    data = examples_of(x, x)
    wide = replace(data.y.ragged(), points=x.reshape(-1, 2) * [1, 40])
    scores = compare(data, "energy", {"transformer": wide, "no change": data.y.ragged()}, [])
    assert "In the column 1, the predictions have 40 times the true spread" in repr(scores)


def test_the_figures_of_classes_weigh_the_groups_and_rank_within_folds():
    rng = np.random.default_rng(0)
    y, weights, logits = np.arange(20) % 2, rng.uniform(1, 3, 20), rng.normal(size=20)
    data = examples_of(np.zeros((20, 1, 1)), y)._replace(weights=weights)
    folds = np.arange(20) // 10
    predicted = {"transformer": np.c_[np.zeros(20), logits], "prior": np.c_[np.zeros(20), folds]}
    figures = compare(data, "cross-entropy", predicted, [], folds=folds).figures

    def auc(z, w):
        pairs = np.outer(w[1::2], w[::2])
        return np.average(z[1::2, None] > z[::2], weights=pairs)

    assert figures["transformer"] == pytest.approx(
        {
            "accuracy": np.average((logits > 0) == y, weights=weights),
            "AUC": np.mean(list(map(auc, logits.reshape(2, 10), weights.reshape(2, 10)))),
            "log loss": np.average(np.log1p(np.exp((1 - 2 * y) * logits)), weights=weights),
        }
    )
    assert figures["prior"]["AUC"] == pytest.approx(0.5)
