"""How the methods are checked on folds, calibrated and blended."""

import numpy as np
import pytest
from estimator_problems import DRUGS, examples_of, predicted, simply, treated
from oracles import assert_close
from scipy.special import softmax
from sklearn.metrics import log_loss, r2_score

import mtt
from mtt.sklearn import Settings, set_up
from mtt.sklearn._learning import _problem
from mtt.sklearn._maps._blend import Blend, spread_out


def test_maps_that_agree_on_a_population_keep_its_spread_in_a_blend():
    x = np.random.default_rng(0).normal(size=(400, 2))
    turned = [mtt.Pointwise(lambda x: x), mtt.Pointwise(lambda x: x[..., ::-1])]
    plain, kept = (Blend.of(turned, keeps_spread=flag).push(mtt.Measure(x)) for flag in (0, 1))
    np.testing.assert_allclose(np.std(plain.points, 0), np.sqrt(0.5), rtol=0.1)
    np.testing.assert_allclose(np.std(kept.points, 0), x.std(0).mean(), rtol=0.02)
    assert np.abs(kept.points).max() <= np.abs(x).max() + 1e-6


def test_far_atoms_do_not_widen_the_others_in_a_blend():
    images = np.random.default_rng(0).normal(size=(1, 200, 1)).repeat(2, 0)
    images[0, 0] = images[1, 1] = 100
    found = spread_out(np.full(2, 0.5), images, images, np.full(200, 1 / 200))
    np.testing.assert_allclose(found[2:], images[0, 2:], atol=0.05)


def test_a_far_atom_without_weight_changes_no_choice():
    x = np.random.default_rng(0).normal(size=(8, 30, 2)) + np.arange(8)[:, None, None]
    inputs = [mtt.Measure(np.r_[own, [[1e30, 0]]], [*np.ones(30), 0]) for own in x]
    learnt = simply(examples_of(inputs, x + 3))
    assert_close(predicted(learnt, x[3:4]).points, x[3] + 3, 1e-4)


def test_a_light_class_is_still_recognised():
    rng, y = np.random.default_rng(0), np.arange(80) % 2
    x = rng.normal(size=(80, 10, 2)) + 4 * y[:, None, None]
    learnt = simply(examples_of(x[:40], y[:40])._replace(weights=1.0 + 29 * y[:40]))
    assert predicted(learnt, x[40:]).argmax(1).tolist() == y[40:].tolist()


def test_methods_that_agree_make_the_blend_no_surer_than_each_is():
    rng, y = np.random.default_rng(0), np.arange(80) % 2
    x = rng.normal(size=(80, 10, 2)) + 2 * y[:, None, None]
    learnt = simply(examples_of(x[:60], y[:60]))
    odds = [np.diff(predicted(learnt, x[60:], method=m)) for m in learnt.predictor.methods]
    assert (np.abs(np.diff(predicted(learnt, x[60:]))) <= np.abs(odds).max(0) + 1e-6).all()


def test_no_method_and_no_blend_sees_the_labels_that_it_is_scored_on():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, 5, 6)), rng.normal(size=30)
    first = simply(examples_of(x, y))
    held_out = first.folds == 0
    changed = simply(examples_of(x, np.where(held_out, y + 1000, y)))
    for name, values in changed.predicted.items():
        if name != "blend":
            assert np.abs(values[held_out]).max() < 100, name
    assert_close(changed.predicted["mean target"][held_out, 0], np.full(6, y[~held_out].mean()))


@pytest.mark.parametrize("seed", range(3))
def test_coin_flips_get_probabilities_near_one_half(seed):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(400, 8, 2)), rng.permutation(400) % 2
    learnt = simply(examples_of(x[:100], y[:100]))
    assert log_loss(y[100:], softmax(predicted(learnt, x[100:]), 1)) < 0.72


def test_related_groups_stay_together_and_so_are_not_learnt_by_heart():
    rng = np.random.default_rng(0)
    donors = np.arange(120) // 6
    x = (3 * rng.normal(size=(20, 1, 4)))[donors] + rng.normal(size=(120, 8, 4))
    y = rng.permutation(20)[donors] % 2
    apart, together = (simply(examples_of(x, y, families=f)) for f in (None, donors))
    assert (apart.predicted["blend"].argmax(1) == y).mean() > 0.95
    assert (together.predicted["blend"].argmax(1) == y).mean() < 0.75
    assert not np.ptp(together.folds.reshape(20, 6), axis=1).any()


@pytest.mark.parametrize("seed", range(3))
def test_folds_share_the_classes_evenly(seed):
    y = np.arange(40) % 2
    folds = set_up(examples_of(np.ones((40, 1, 1)), y), Settings(seed=seed)).folds
    assert np.bincount(2 * folds + y).tolist() == [4] * 10


def test_a_class_of_condition_that_one_group_has_is_left_out_of_the_figures():
    before, after = treated()
    learnt = simply(examples_of(before, after, ["rare", *DRUGS[1:]]))
    assert list(learnt.held_out.inputs.keys) == list(range(1, 14))
    assert "leave out 1 of the held-out examples" in learnt.notes[0]


def test_one_group_in_another_unit_does_not_discredit_every_method():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 1, 2)) + rng.normal(size=(100, 10, 2))
    y = x[..., 0].mean(1)
    x[0, :, 0] *= 100
    learnt = simply(examples_of(x[:60], y[:60] + 0.05 * rng.normal(size=60)))
    assert r2_score(y[60:], predicted(learnt, x[60:])) > 0.85


def test_a_class_that_one_group_has_keeps_its_small_probability():
    x, y = np.random.default_rng(0).normal(size=(200, 5, 2)), 1 * (np.arange(100) == 0)
    learnt = simply(examples_of(x[:100], y))
    assert "too few with a second class" in learnt.doubts[0]
    assert softmax(predicted(learnt, x[100:]), 1)[:, 1].max() < 0.02


def test_a_rare_class_among_many_groups_is_scored_whole(monkeypatch):
    monkeypatch.setattr(_problem, "_SCORED_LABELS", 200)
    x, y = np.random.default_rng(0).normal(size=(3000, 3, 1)), 1 * (np.arange(3000) < 6)
    x[:6] += 20
    learnt = simply(examples_of(x, y))
    assert (learnt.held_out.y.sum(), learnt.held_out.count) == (6, 107)
    assert predicted(learnt, x[:50]).argmax(1).tolist() == y[:50].tolist()
    prior = softmax(predicted(learnt, x[:1], method="commonest class"), 1)
    assert prior[0, 1] == pytest.approx(6 / 3000, rel=0.1)


def test_samples_of_whole_numbers_are_moved_or_reweighted_as_suits_them():
    rng = np.random.default_rng(0)
    counts = rng.poisson(rng.uniform(4, 8, (8, 1, 1)), (8, 100, 1))
    coins = 1 * (rng.random((2, 8, 100, 1)) < [[[[0.3]]], [[[0.7]]]])
    assert set_up(examples_of(counts, counts + 1), Settings()).plan.head == "pushforward"
    assert set_up(examples_of(*coins), Settings()).plan.head == "reweighting"
