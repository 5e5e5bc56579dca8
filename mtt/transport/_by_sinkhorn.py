"""W_p and its gradient above one dimension, by Sinkhorn, with no call to the host."""

import functools

import jax
import jax.numpy as jnp

from mtt._jax import quick_if_small, unrounded
from mtt.measure import Measure
from mtt.transport._costs import power
from mtt.transport._matrix import Flag, Scalar
from mtt.transport._pair import Pair
from mtt.transport._passes import CappedDistances, Pass, last_pass
from mtt.transport._plan import envelope, transport_cost
from mtt.transport._sinkhorn import ACCURACY, Tolerance, sharpened

MOST_SHARPENED = 2**16  # entries of a plan that Sinkhorn can bring close to the optimal one


@functools.partial(quick_if_small, static_argnums=(2, 3))
@unrounded
def sinkhorn_distance(
    mu: Measure, nu: Measure, p: float, max_iterations: int
) -> tuple[Scalar, Flag]:
    """W_p = (min ⟨P, C⟩)^(1/p) for C = |x − y|^p, and whether it is certified."""
    pair = Pair.of(mu, nu).ordered()
    last = _solve(pair, p, max_iterations)
    value = _distance(pair, last, p)
    return value, last.solution.converged | ~jnp.isfinite(value)


@unrounded
def sinkhorn_distance_and_gradient(
    mu: Measure, nu: Measure, p: float, max_iterations: int
) -> tuple[Scalar, Flag, tuple[Measure, Measure]]:
    """A plan whose cost is within 2% can still blend unlike matchings, so this sharpens it."""
    pair, to_measures = jax.vjp(lambda mu, nu: Pair.of(mu, nu).ordered(), mu, nu)
    last = _solve(pair, p, max_iterations)
    value = _distance(pair, last, p)
    sharp = sharpened(last.solution, pair.a, pair.b, max_iterations)
    gradient = jax.grad(_distance)(pair, last._replace(solution=sharp), p)
    converged = last.solution.converged & (sharp.converged | (value == 0))
    return value, converged | ~jnp.isfinite(value), to_measures(gradient)


def _problem(pair: Pair, reach: Scalar, p: float) -> CappedDistances:
    return CappedDistances.within(reach, pair, p, centre=p == 2)


def _solve(pair: Pair, p: float, max_iterations: int) -> Pass:
    tolerance = Tolerance(cost=1 - (1 + ACCURACY) ** -p)
    within = functools.partial(_problem, pair, p=p)
    return last_pass(within, pair.a, pair.b, p, tolerance, max_iterations)


def _distance(pair: Pair, last: Pass, p: float) -> Scalar:
    """The distance that the last plan gives, with the gradient of an optimum."""
    _, pair, costs, top = _problem(pair, last.reach, p)
    spent = transport_cost(last.solution, costs, pair.a, pair.b)
    total = envelope(spent, last.solution, spent, pair.a, pair.b)
    total *= (last.next_reach != 0) | jnp.isnan(total)  # if no atom moves, the rest is blur
    if p == 2:
        return pair.unit * power(pair.gap + top * total, 0.5)
    return pair.unit * (jnp.sqrt(top) * power(total, 1 / p))
