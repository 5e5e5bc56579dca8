"""Entropy and mutual information against closed forms."""

import numpy as np
import pytest
from scipy import integrate, stats

import mtt

N = 250


def correlated(correlation, seed=0):
    x, noise = np.random.default_rng(seed).normal(size=(2, N))
    return x, correlation * x + np.sqrt(1 - correlation**2) * noise


@pytest.mark.parametrize("law", [stats.norm(0, 1e3), stats.gamma(2), stats.t(3)])
def test_the_entropy_is_that_of_the_sample_under_the_true_law(law):
    x = law.rvs(N, random_state=0)
    assert mtt.density(x).entropy() == pytest.approx(-law.logpdf(x).mean(), abs=0.04)


def test_the_entropy_respects_bounds_and_counts():
    x = np.random.default_rng(0).random(N)
    assert mtt.density(x, bounds=(0, 1)).entropy() == pytest.approx(0, abs=0.03)
    counts, edges = np.histogram(stats.norm.rvs(size=50_000, random_state=0), 150)
    p = mtt.density(mtt.Measure.from_histogram(counts, edges), draws=50_000)
    assert p.entropy() == pytest.approx(stats.norm.entropy(), abs=0.015)


def test_the_entropy_is_cross_fitted_and_copies_stay_in_one_fold():
    x = np.random.default_rng(0).normal(size=(60, 2))
    for sample in (x.repeat(4, axis=0), np.c_[correlated(0)]):
        p = mtt.density(sample)
        assert p.entropy() > -p.log_prob(sample).mean() + 0.01


@pytest.mark.parametrize("correlation", [0, 0.6, 0.95])
def test_the_information_of_gaussians(correlation):
    x, y = correlated(correlation)
    truth = -np.log1p(-(np.corrcoef(x, y)[0, 1] ** 2)) / 2
    assert mtt.mutual_information(x, y) == pytest.approx(truth, abs=0.07)


def test_no_increasing_map_or_order_of_the_rows_changes_it():
    x, y = correlated(0.6)
    warped = mtt.mutual_information(np.exp(5 * x)[::-1], (1e9 + y**3)[::-1])
    assert warped == pytest.approx(mtt.mutual_information(x, y), abs=1e-4)


def test_a_column_may_be_discrete():
    rng = np.random.default_rng(0)
    label = np.arange(N) % 2
    t = np.linspace(-8, 11, 2000)
    marginal = (stats.norm.pdf(t) + stats.norm.pdf(t, 3)) / 2
    truth = -integrate.trapezoid(marginal * np.log(marginal), t) - stats.norm.entropy()
    assert mtt.mutual_information(label, 3 * label + rng.normal(size=N)) == pytest.approx(
        truth, abs=0.08
    )
    assert mtt.mutual_information(label, rng.integers(3, size=N)) < 0.03


def test_labels_have_the_information_of_their_table():
    k = np.arange(1000) % 5
    assert mtt.mutual_information(np.eye(5)[k], k**2) == pytest.approx(np.log(5), abs=0.005)
    bit, is_flipped = np.arange(1000) < 500, np.arange(1000) % 10 == 0
    truth = np.log(2) - stats.entropy([0.1, 0.9])
    assert mtt.mutual_information(bit, bit ^ is_flipped) == pytest.approx(truth, abs=0.005)


@pytest.mark.parametrize(("rows", "most"), [(200, 0.03), (30, 0.1)])
def test_copies_of_rows_do_not_look_like_dependence(rows, most):
    x, y = (column[:rows].repeat(5) for column in correlated(0))
    assert mtt.mutual_information(x, y) < most


def test_uneven_weights_do_not_look_like_dependence():
    weights = np.random.default_rng(1).lognormal(0, 2, N)
    assert mtt.mutual_information(*correlated(0), weights=weights) < 0.1


def test_a_point_mass_is_not_taken_for_copies():
    x, y = np.exp(correlated(0)) * (np.arange(N) % 2)
    assert np.log(2) / 2 < mtt.mutual_information(x, y) < np.log(2)  # its sharp edges cost some


def test_a_rare_value_leaves_the_entropy_finite_though_a_fold_lacks_it():
    x, is_rare = correlated(0)[0], np.arange(N) == 7
    # A rounded column is blurred to a standard deviation of half its step.
    blur = stats.norm(0, 0.5).logpdf(0)
    assert mtt.density(is_rare).entropy() == pytest.approx(-blur, abs=0.15)
    both = mtt.density(np.c_[x, is_rare]).entropy()
    assert both == pytest.approx(-blur - stats.norm.logpdf(x).mean(), abs=0.15)
