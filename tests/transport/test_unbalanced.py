"""Unbalanced transport, against POT and closed forms."""

import math

import jax
import numpy as np
import ot
import pytest

import mtt

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(12, 2)), RNG.normal(1, 1, (9, 2))
A, B = RNG.dirichlet(np.ones(12)), RNG.dirichlet(np.ones(9))
MU, NU = mtt.Measure(X, A), mtt.Measure(Y, B)


def pots_plan(a, b, cost, epsilon, rho):
    options = {"reg_type": "kl", "numItermax": 100_000, "stopThr": 1e-12}
    return ot.unbalanced.sinkhorn_unbalanced(a, b, cost, epsilon, rho, **options)


@pytest.mark.parametrize(
    ("rho", "masses"),
    [(1.0, (1, 1)), ((0.5, 4.0), (3, 0.2)), ((1.0, math.inf), (1, 5)), ((math.inf, 2.0), (7, 1))],
)
def test_the_plan_its_cost_and_its_potentials_are_pots(rho, masses):
    a, b, cost = masses[0] * A, masses[1] * B, ot.dist(X, Y)
    expected = pots_plan(a, b, cost, 0.3, rho)
    coupling = mtt.optimal_transport(MU, NU, unbalanced=rho, masses=masses, epsilon=0.3)
    f, g = map(np.asarray, coupling.potentials)
    for plan in (coupling.plan, np.outer(a, b) * np.exp((f[:, None] + g - cost) / 0.3)):
        assert np.abs(plan - expected).sum() < 2e-3 * expected.sum()
    assert float(coupling.cost) == pytest.approx((expected * cost).sum(), rel=2e-3)
    means = expected @ Y / expected.sum(1, keepdims=True)
    np.testing.assert_allclose(coupling.map(X), means, atol=5e-3)


@pytest.mark.parametrize("unit", [1e-4, 1, 1e4])
def test_two_atoms_exchange_the_mass_of_the_closed_form_in_any_units(unit):
    mu, nu = mtt.Measure([[0.0]]), mtt.Measure([[2 * unit]])
    coupling = mtt.optimal_transport(mu, nu, unbalanced=3 * unit**2, masses=(1, 4))
    epsilon = float(coupling.epsilon) / unit**2
    expected = np.exp(((3 + epsilon) * np.log(4) - 4) / (6 + epsilon))
    assert coupling.plan.item() == pytest.approx(expected, rel=1e-3)


def test_a_cluster_that_has_grown_sends_nothing_to_a_far_one():
    places = np.array([[0.0], [10.0]]).repeat(20, 0) + 0.1 * RNG.normal(size=(2, 40, 1))
    mu, nu = mtt.Measure(places[0]), mtt.Measure(places[1], np.repeat([1, 4], 20))
    plan = np.asarray(mtt.optimal_transport(mu, nu, unbalanced=(1.0, math.inf)).plan)
    assert plan[:20, 20:].sum() < 1e-6
    assert plan[20:].sum() == pytest.approx(0.8, abs=1e-3)


def test_dead_atoms_change_nothing_and_the_gradient_is_that_of_pots_cost():
    def cost(x):
        mu = mtt.Measure(jax.numpy.vstack([x, np.full(2, np.nan)]), np.r_[A, 0])
        return mtt.optimal_transport(mu, NU, unbalanced=1.0, epsilon=0.3).cost

    def pots_cost(x):
        return (pots_plan(A, B, ot.dist(x, Y), 0.3, 1.0) * ot.dist(x, Y)).sum()

    value, gradient = jax.jit(jax.value_and_grad(cost))(X)
    step = 1e-4 * RNG.normal(size=X.shape)
    assert float(value) == pytest.approx(pots_cost(X), rel=2e-3)
    change = (pots_cost(X + step) - pots_cost(X - step)) / 2
    assert float((gradient * step).sum()) == pytest.approx(change, rel=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unbalanced": 0}, "unbalanced must be a positive number"),
        ({"unbalanced": (math.inf, math.inf)}, "one may be infinite"),
        ({"unbalanced": 1, "masses": (1, 0)}, "two positive, finite numbers"),
        ({"masses": (1, 2)}, "masses are for unbalanced"),
        ({"unbalanced": 1, "exact": True}, "exact"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        mtt.optimal_transport(MU, NU, **options)


def test_too_few_iterations_are_reported():
    with pytest.warns(mtt.ConvergenceWarning):
        mtt.optimal_transport(MU, NU, unbalanced=100.0, epsilon=1e-3, max_iterations=10)
