"""`MeasureDynamics`: what it learns, its simple methods, its choice, and its messages."""

import pickle

import jax
import numpy as np
import ot
import pandas as pd
import pytest
from oracles import assert_close
from scipy.spatial.distance import cdist, pdist
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import mtt
from mtt.sklearn import Atoms, MeasureDynamics
from mtt.sklearn._dynamics._choice import Choice, Losses
from mtt.sklearn._dynamics._courses import courses_of
from mtt.sklearn._dynamics._folds import folds_of
from mtt.sklearn._dynamics._following import followed, remembered
from mtt.sklearn._dynamics._methods import METHODS

RNG = np.random.default_rng(0)
HOURS = 1e6 + np.array([0, 10, 20, 40])
ORIGIN, UNITS = np.array([5e4, 0, 7]), np.array([1e3, 1e-3, 0])


def mass(hour):
    return (1 + np.exp((hour - HOURS[0]) / 40)) / 2


def sample(hour, size=300):
    """One cluster rests. The other moves on a line and grows. The third column is constant."""
    moves = RNG.random(size) > 1 / (2 * mass(hour))
    centres = np.where(moves[:, None], [(hour - HOURS[0]) / 10, 3, 0], 0)
    x = centres + 0.3 * RNG.normal(size=(size, 3))
    x[:, 1] = x[:, 1].clip(0)
    return pd.DataFrame(ORIGIN + UNITS * x, columns=["a", "b", "c"])


def plain(points):
    return (np.asarray(points, float) - ORIGIN)[:, :2] / UNITS[:2]


SERIES = list(map(sample, HOURS))


@pytest.fixture(autouse=True)
def the_same_draws_in_any_order_of_tests():
    RNG.bit_generator.state = np.random.default_rng(1).bit_generator.state


@pytest.fixture(scope="module")
def dynamics(optimised):
    return MeasureDynamics(steps=150, width=16, heads=2).fit(SERIES, HOURS, mass(HOURS))


def test_it_predicts_an_unseen_time_in_the_users_units(dynamics):
    x, hour = sample(HOURS[0], 3000), HOURS[0] + 30
    at_start, mu = dynamics.predict(x, [HOURS[0], hour])
    np.testing.assert_allclose(at_start.points, x, rtol=1e-6)
    points, weights = plain(mu.points), np.asarray(mu.weights, float)
    moved = points[:, 1] > 1.5
    assert weights[moved].sum() == pytest.approx(1 - 1 / (2 * mass(hour)), abs=0.06)
    assert np.average(points[moved, 0], weights=weights[moved]) == pytest.approx(3, abs=0.25)
    assert np.mean(moved == (plain(x)[:, 1] > 1.5)) > 0.9
    assert dynamics.predict_mass(x, [hour]).item() == pytest.approx(mass(hour), rel=0.05)
    assert (mu.points[:, 2] == 7).all()
    assert (mu.points[:, 1] >= 0).all()


def test_the_comparison_has_every_method_on_the_inner_times(dynamics):
    figures = dynamics.comparison_.figures
    assert list(figures) == [*METHODS, "blend"]
    assert list(dynamics.comparison_.by_group) == ["time 1000010", "time 1000020"]
    assert figures["blend"]["energy"] < 0.2 * figures["no change"]["energy"]
    errors = 1 - 1 / mass(HOURS[1:3])
    assert figures["no change"]["mass error"] == pytest.approx(errors.mean())
    assert sum(dynamics.comparison_.shares.values()) == pytest.approx(1)
    assert dynamics.score(SERIES, HOURS) > dynamics.score(SERIES, HOURS[[0, 3, 2, 1]])


def test_a_prediction_does_not_depend_on_the_other_times_or_the_order_of_columns(dynamics):
    hour = HOURS[0] + 13
    for method in ("transformer", "neighbours pooled", None):
        (alone,) = dynamics.predict(SERIES[0], hour, method=method)
        x, hours = SERIES[0][["c", "a", "b"]], [hour + 20, hour, hour - 1]
        _, among, _ = dynamics.predict(x, hours, method=method)
        jax.tree.map(np.testing.assert_array_equal, alone, among)


def test_beyond_the_last_time_it_warns_and_goes_on_moving(dynamics):
    with pytest.warns(UserWarning, match="1000046 is beyond the last time of training, 1000040"):
        (mu,) = dynamics.predict(SERIES[-1], [HOURS[-1] + 6], start=HOURS[-1])
    before, after = plain(SERIES[-1]), plain(mu.points)
    assert (after - before)[before[:, 1] > 1.5, 0].mean() == pytest.approx(0.6, abs=0.3)


def test_the_model_is_a_flow_in_the_users_units(dynamics):
    flow, x = dynamics.model_, mtt.Measure(SERIES[1].to_numpy())
    moving = plain(x.points)[:, 1] > 1.5
    assert flow.duration == 40
    assert float(flow.velocity(x)[moving, 0].mean()) == pytest.approx(100, rel=0.25)
    assert float(flow.growth_rate(x)[moving].mean()) == pytest.approx(1 / 40, rel=0.4)
    assert 0 < flow.noise_level()[0] < 100


def test_it_is_saved_and_pickled_whole(dynamics, tmp_path):
    mtt.save(dynamics, tmp_path / "dynamics")
    for loaded in (mtt.load(tmp_path / "dynamics"), pickle.loads(pickle.dumps(dynamics))):
        assert loaded.get_params() == clone(dynamics).get_params()
        assert loaded.comparison_ == dynamics.comparison_
        for method in (*METHODS, None):
            ours, theirs = (
                x.predict(SERIES[0], HOURS[1] + 3, method=method) for x in (dynamics, loaded)
            )
            jax.tree.map(assert_close, ours, theirs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"times": [HOURS[0] - 1]}, "only followed forwards"),
        ({"times": [60 * HOURS[1]]}, "same unit"),
        ({"times": [np.nan]}, "times must be finite"),
        ({"times": []}, "times must be finite"),
        ({"method": "best"}, "method is one of"),
        ({"x": np.ones((5, 2))}, "x has 2 features"),
        ({"x": np.ones(5)}, r"x must be finite numbers.*shape \(5,\)"),
        ({"x": np.full((5, 3), np.nan)}, "Row 0 of it holds NaN"),
    ],
)
def test_bad_questions_are_named(dynamics, options, message):
    with pytest.raises(ValueError, match=message):
        dynamics.predict(**{"x": SERIES[0], "times": HOURS} | options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((SERIES[:1], [0]), "single time"),
        ((SERIES, HOURS, [1, 2, -3, 4]), "mass must be positive"),
        (([SERIES[0], SERIES[1][["a", "b"]]], [0, 1]), "sample of time 1 has.*It lacks 'c'"),
        (([np.eye(3), mtt.Measure(np.eye(3), [1, 1e-9, 1e-9])], [0, 1]), "collapsed onto one atom"),
        (([np.ones((2, 500))] * 2, [0, 1]), "principal components"),
        (([SERIES] * 2, HOURS, None, [1]), "2 populations, but groups="),
    ],
)
def test_bad_data_is_refused_before_training(arguments, message):
    with pytest.raises(ValueError, match=message):
        MeasureDynamics(steps=10**9).fit(*arguments)


def test_an_unfitted_estimator_says_so():
    with pytest.raises(NotFittedError):
        MeasureDynamics().predict(SERIES[0], [1])


def test_without_masses_the_sizes_of_the_samples_teach_no_growth():
    series = [RNG.normal(t, 1, (size, 1)) for t, size in enumerate([20, 200])]
    dynamics = MeasureDynamics(steps=2, width=4, heads=1).fit(series, [0, 1])
    assert dynamics.predict_mass(series[0], [0.5, 1]).tolist() == [1, 1]
    assert np.ptp(dynamics.predict(series[0], [1])[0].weights) < 1e-7
    assert dynamics.model_.growth is None
    assert not dynamics.comparison_.figures


def uniform(points):
    return Atoms(points, np.full(len(points), 1 / len(points)))


def test_the_simple_methods_are_those_of_pot():
    x, y, z = RNG.normal(np.array([0, 3, 4])[:, None, None], 1, (3, 40, 2))
    far = [[x + 50, y, z], [x, y, z]]
    courses = remembered(courses_of(far, [0, 4, 5], [[1, 1, 1], [1, 16, 1]], None).each, RNG)
    outlooks = followed(courses, uniform(x), 0, np.array([1.0, 4.75]), RNG)
    second = y[ot.emd([], [], ot.dist(x, y)).argmax(1)]
    third = z[ot.emd([], [], ot.dist(second, z)).argmax(1)]
    line = outlooks["transport interpolation"]
    assert_close(line.points, np.stack([0.75 * x + 0.25 * second, 0.25 * second + 0.75 * third]))
    assert_close(np.exp(line.log_masses), [2, 2])
    assert_close(outlooks["nearest snapshot"].points, np.stack([x, third]))
    pooled = outlooks["neighbours pooled"].points[0]
    has_jumped = np.isclose(pooled, second, atol=1e-5).all(1)
    assert_close(pooled[~has_jumped], x[~has_jumped])
    assert 3 <= has_jumped.sum() <= 18


def test_a_part_of_a_population_follows_its_own_paths_and_copies_spread_over_them():
    before, after = np.array([[0.0], [10]]), np.array([[1.0], [2], [11], [12]])
    courses = remembered(courses_of([before, after], [0, 1], None, None).each, RNG)
    outlooks = followed(courses, uniform(np.full((6, 1), 10.0)), 0, np.array([1.0]), RNG)
    assert sorted(outlooks["transport interpolation"].points.ravel()) == [11] * 3 + [12] * 3


@pytest.mark.parametrize("dim", [2, 20])
@pytest.mark.parametrize("start", [0, 1])
def test_a_shifted_sample_keeps_its_offset_and_its_spread(dim, start):
    def at(time, size=400):
        return RNG.normal(0, 0.3, (size, dim)) + time * np.eye(dim)[0]

    courses = remembered(courses_of([at(0), at(4)], [0, 4], None, None).each, RNG)
    x = at(start, 300) + np.eye(dim)[1]
    outlook = followed(courses, uniform(x), start, np.array([4.0]), RNG)["transport interpolation"]
    np.testing.assert_allclose(outlook.points[0].mean(0)[:2], [4, 1], atol=0.1)
    np.testing.assert_allclose(outlook.points[0].std(0)[:2], 0.3, rtol=0.25)


def test_after_its_own_last_snapshot_a_sample_follows_a_population_that_was_seen_later():
    clocks = [np.array([0, 1, 2]), np.array([0, 2, 4, 6])]
    series = [[RNG.normal([t, i], 0.1, (100, 2)) for t in own] for i, own in enumerate(clocks)]
    masses = [2.0**own for own in clocks]
    courses = remembered(courses_of(series, clocks, masses, None).each, RNG)
    outlooks = followed(courses, uniform(series[0][0]), 0, np.array([5.0, 1, 7]), RNG)
    line = outlooks["transport interpolation"]
    np.testing.assert_allclose(line.points.mean(1), [[5, 0], [1, 0], [6, 0]], atol=0.06)
    assert_close(np.exp(line.log_masses), [32, 2, 64])


@pytest.mark.parametrize(
    ("has_masses", "miss", "chosen"),
    [(True, 0.1, "transformer"), (False, 0.1, "neighbours pooled"), (True, 1, "neighbours pooled")],
)
def test_with_masses_a_simple_method_is_chosen_only_if_the_flows_clearly_lose(
    has_masses, miss, chosen
):
    x = RNG.normal(size=(300, 1))
    predicted = dict.fromkeys(METHODS, uniform(x + 5))
    predicted |= {"transformer": uniform(x + miss), "neighbours pooled": uniform(x)}
    losses = Losses.of(predicted, uniform(x), dict.fromkeys(METHODS, 0))
    assert Choice.of([losses], has_masses).within == (chosen, chosen)


def test_one_method_is_chosen_even_if_a_mixture_is_nearer_and_a_broken_one_never():
    centres = dict(zip(METHODS, [np.nan, -4, 9, 3, 0, 30], strict=True))
    predicted = {name: uniform(RNG.normal(x, 1, (300, 1))) for name, x in centres.items()}
    true = uniform(RNG.normal(size=(400, 1)))
    errors = dict(zip(METHODS, [0, 0.3, 0.1, 1, 0, -0.2], strict=True))
    losses = Losses.of(predicted, true, errors)
    assert Choice.of([losses], has_masses=False) == (
        ("neighbours pooled", "transport interpolation"),
        ("context-free field", "no change"),
        "context-free field",
    )
    x, y = predicted["no change"].points, true.points
    expected = 2 * cdist(x, y).mean() - pdist(x).mean() - pdist(y).mean()
    assert losses.energy["no change"] == pytest.approx(expected)


def test_every_atom_follows_the_method_that_has_the_share(dynamics):
    shares, hour = dynamics.comparison_.shares, HOURS[0] + 15
    (chosen,) = [name for name, share in shares.items() if share]
    ours, theirs = (dynamics.predict(SERIES[0], hour, method=m)[0] for m in (None, chosen))
    np.testing.assert_array_equal(ours.points, theirs.points)
    np.testing.assert_array_equal(ours.weights, theirs.weights)


@pytest.mark.parametrize(("groups", "times"), [([0], 6), ([0, 1], 2), ([0, 0, 1, 2, 2, 3], 5)])
def test_no_fold_trains_on_what_it_scores_or_on_its_relatives(groups, times):
    series = [[np.full((2, 1), 100.0 * i + t) for t in range(times)] for i in range(len(groups))]
    courses = courses_of(series, range(times), None, groups)
    all_scored = []
    for fold in folds_of(courses, None, 0):
        seen = {int(x.points[0, 0]) for one in fold.training(courses.each) for x in one.samples}
        scored = [100 * i + t for i, own in fold.scored(courses.each).items() for t in own]
        assert seen.isdisjoint(scored)
        if len(groups) > 1:
            assert {groups[x // 100] for x in seen}.isdisjoint(groups[x // 100] for x in scored)
        all_scored += scored
    wanted = range(1, times - (len(groups) == 1))
    assert sorted(all_scored) == [100 * i + t for i in range(len(groups)) for t in wanted]
