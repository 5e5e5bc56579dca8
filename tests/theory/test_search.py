import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import randomised
from oracles import assert_close, gamma

import mtt
from mtt.theory import worst_case


def zero(mu, x):
    return 0 * x[:, :1]


def variance(mu, x):
    return jnp.trace(mu.covariance())[None]


def test_it_finds_the_most_spread_measure_on_any_box():
    low, high = np.array([1000, -1e-3, 5]), np.array([1003, 4, 5])
    mu, x, error = worst_case(zero, variance, low, high, starts=4)
    assert error == pytest.approx(((high - low) ** 2).sum() / 4, rel=1e-4)
    points = np.r_[mu.points, x[None]]
    assert ((low.astype("f") <= points) & (points <= high)).all()


@pytest.mark.parametrize("height", [1e-25, 1e25])
def test_it_finds_a_peak_inside_the_box_at_a_dirac_mass_of_any_height(height):
    bump = mtt.tasks.KernelIntegral(lambda x, y: jnp.exp(-9 * (x - 0.3) ** 2 - 9 * (y + 0.4) ** 2))
    mu, x, error = worst_case(zero, lambda mu, x: height * bump(mu, x), -1, 1, starts=4)
    assert error / height == pytest.approx(1, abs=1e-3)
    assert_close([mu.mean(), x], [[-0.4], [0.3]], 0.01)


def test_it_beats_random_sampling_on_the_same_budget_and_returns_a_real_input():
    model = randomised(mtt.Attention(2, rngs=nnx.Rngs(0)))
    theta = [M[...] for M in (model.Q, model.K, model.V, model.W)]

    def error(points, weights, x):
        return np.linalg.norm(gamma(*theta, points, weights, x[None]) - x * (weights @ points))

    mu, x, found = worst_case(model, lambda mu, x: x * mu.mean(), -1, 1, starts=4, steps=40)
    assert error(*map(np.asarray, (mu.points, mu.weights, x))) == pytest.approx(found, rel=1e-5)
    rng, budget = np.random.default_rng(0), 4 * (32 + 3 * 41)
    draws = rng.uniform(-1, 1, (budget, 9, 2)), rng.dirichlet(np.full(8, 0.3), budget)
    assert found > 1.1 * max(error(y[1:], w, y[0]) for y, w in zip(*draws, strict=True))


def test_no_error_and_no_finite_value():
    assert worst_case(zero, zero, 0, 1, starts=1).error == 0
    _, x, error = worst_case(lambda mu, x: jnp.log(x), zero, -1, 1, starts=1)
    assert error == np.inf
    assert x <= 0


def test_evaluate_includes_it_or_says_why_not():
    model, sampler = mtt.Pointwise(lambda x: 0 * x[:1]), mtt.tasks.UniformBoxes(2, atoms=4)
    task = mtt.Task(sampler, lambda mu, x: variance(mu, x) + 0 * x[:, 0])
    report = mtt.evaluate(lambda mu, x: zero(mu, x), task, count=2, sizes=[], search=True)
    assert report["searched_error"] == report.worst_case.error == pytest.approx(2, rel=1e-4)
    assert "searched_error" in str(report)

    nowhere = mtt.Task(lambda key: mtt.Measure(jax.random.normal(key, (3, 1))), zero)
    report = mtt.evaluate(model, nowhere, count=2, search=True)
    assert report.worst_case is None
    assert report.omitted["searched_error"] == "the task has no domain"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((zero, lambda mu: mu.mean(), 0, 1), r"target must be called as target\(mu, x\)"),
        ((zero, zero, 0, 1e60), r"high\[0\] is inf"),
        ((zero, zero, 1, 0), "The box is empty"),
        ((zero, lambda mu, x: x, [0, 0], 1), r"shape \(1, 1\), but the target has shape \(1, 2\)"),
        ((zero, lambda mu, x: np.sin(x), 0, 1), "must use jax.numpy"),
        ((zero, lambda mu, x: jnp.log(x), -1, 1), "The target is not finite at"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        worst_case(*arguments, starts=1)
