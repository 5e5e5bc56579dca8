"""The potential of an entropic coupling whose ε is small enough for a cost within 2%.

The 2% are of what the plan decides. A part of the cost that every plan pays, such as the squared
distance between the means, would otherwise excuse a blurred plan.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from mtt.measure import Measure, largest, nearest_in_range
from mtt.transport._ground import Custom, Ground, Point, Squared
from mtt.transport._matrix import Columns, Flag, Rows, Scalar, Stored
from mtt.transport._pair import Pair, are_apart
from mtt.transport._passes import CappedDistances, CappedTable, last_pass
from mtt.transport._sinkhorn import ACCURACY, Tolerance

_TOLERANCE = Tolerance(cost=1 - 1 / (1 + ACCURACY), mass=2e-4)


class SharpPotential(NamedTuple):
    """g and ε, for the core of `ground`."""

    ground: Ground
    g: Columns
    epsilon: Scalar
    converged: Flag


def sharp_potential(
    ground: Ground, mu: Measure, nu: Measure, max_iterations: int
) -> SharpPotential:
    """Lower ε until the cost is certified. The result is a constant to any derivative."""
    mu, nu = jax.lax.stop_gradient((mu, nu))
    if isinstance(ground, Custom):
        costs = jax.lax.stop_gradient(ground.matrix(mu, nu))
        return SharpPotential(ground, *_for_table(costs, mu.weights, nu.weights, max_iterations))
    return _for_squared_distance(mu, nu, max_iterations)


@jax.jit(static_argnames="max_iterations")
def _for_squared_distance(mu: Measure, nu: Measure, max_iterations: int) -> SharpPotential:
    mu_anchor, nu_anchor = _anchors(mu, nu)
    one = jnp.ones((), mu.points.dtype)
    x, y = mu.points - mu_anchor, nu.points - nu_anchor
    pair = Pair(x, mu.weights, y, nu.weights, unit=one, gap=0 * one)
    within = functools.partial(CappedDistances.within, given=pair, p=2, centre=False)
    last = last_pass(within, pair.a, pair.b, 2, _TOLERANCE, max_iterations)

    problem, solution = within(last.reach), last.solution
    ground = Squared(mu_anchor, nu_anchor, problem.pair.unit)
    g, epsilon = problem.top * solution.g, problem.top * solution.epsilon
    return SharpPotential(ground, g, epsilon, solution.converged)


def _anchors(mu: Measure, nu: Measure) -> tuple[Point, Point]:
    """The two means if they are apart, and otherwise one point that makes no coordinate grow."""
    mu_mean, nu_mean = mu.mean(), nu.mean()
    radius = jnp.maximum(
        largest(mu.points - mu_mean, mu.weights), largest(nu.points - nu_mean, nu.weights)
    )
    apart = are_apart(mu_mean - nu_mean, radius.squeeze())
    common = nearest_in_range(0.0, jnp.r_[mu.points, nu.points], jnp.r_[mu.weights, nu.weights])
    return jnp.where(apart, mu_mean, common), jnp.where(apart, nu_mean, common)


@jax.jit(static_argnames="max_iterations")
def _for_table(
    costs: Stored, a: Rows, b: Columns, max_iterations: int
) -> tuple[Columns, Scalar, Flag]:
    # Dead atoms lie on live ones here, so they change no least cost.
    reduced = costs.cost - costs.cost.min(1, keepdims=True)
    column_least = reduced.min(0)
    reduced -= column_least
    within = functools.partial(CappedTable.within, given=Stored(reduced, reduced), a=a, b=b)
    last = last_pass(within, a, b, 1, _TOLERANCE, max_iterations)

    top, solution = within(last.reach).top, last.solution
    return top * solution.g + column_least, top * solution.epsilon, solution.converged
