"""The rivals of `mtt.density` are right, so that beating them means something."""

import importlib.util
import pathlib

import numpy as np
import pytest
from scipy import stats
from sklearn.feature_selection import mutual_info_regression

PATH = pathlib.Path(__file__).parents[2] / "experiments" / "classical.py"
spec = importlib.util.spec_from_file_location("classical", PATH)
classical = importlib.util.module_from_spec(spec)
spec.loader.exec_module(classical)


@pytest.mark.parametrize("name", classical.RIVALS)
def test_each_rival_integrates_to_one_and_uses_the_weights(name):
    target, proposal = stats.norm(30, 7), stats.norm(20, 15)
    x = proposal.rvs((200, 1), random_state=0)
    grid = 30 + 7 * np.sinh(np.linspace(-5, 5, 2001))
    weights = target.pdf(x[:, 0]) / proposal.pdf(x[:, 0])
    log_density = classical.rival_log_density(name, x, weights, grid[:, None])
    assert np.trapezoid(np.exp(log_density), grid) == pytest.approx(1, abs=1e-3)
    assert np.trapezoid(target.pdf(grid) * (target.logpdf(grid) - log_density), grid) < 0.07


def test_sheather_jones_nears_the_best_bandwidth_for_a_gaussian():
    x = np.random.default_rng(0).normal(0, 3, 100_000)
    assert classical.sheather_jones(x) == pytest.approx(3 * (4 / 3 / len(x)) ** 0.2, rel=0.05)


def test_kraskov_agrees_with_scikit_learn():
    x, noise = np.random.default_rng(0).normal(size=(2, 500, 1))
    (expected,) = mutual_info_regression(x, (x + noise).ravel(), random_state=0)
    assert classical.kraskov(x, x + noise) == pytest.approx(expected, abs=1e-3)
