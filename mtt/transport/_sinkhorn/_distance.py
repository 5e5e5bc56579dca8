"""W_p and its gradient by Sinkhorn's algorithm, to within 2%, with no call to the host."""

import functools

import jax
import jax.numpy as jnp

from mtt._jax import highest_precision
from mtt.measure import Measure
from mtt.transport._costs import Flag, Scalar, jit_solver, power
from mtt.transport._pair import Pair
from mtt.transport._sinkhorn._annealing import ACCURACY, Tolerance, solve_for_gradient
from mtt.transport._sinkhorn._duality import envelope, transport_cost
from mtt.transport._sinkhorn._truncation import (
    TruncatedDistances,
    TruncatedSolution,
    solve_truncated,
)

MOST_PAIRS_FOR_A_GRADIENT = 2**16  # a larger plan takes Sinkhorn too long to sharpen


@jit_solver
@highest_precision
def sinkhorn_distance(
    mu: Measure, nu: Measure, p: float, max_iterations: int
) -> tuple[Scalar, Flag]:
    """Return W_p, and whether it is certified. A NaN that the input causes counts as converged."""
    pair = Pair.of(mu, nu).ordered()
    solved = _solve(pair, p, max_iterations)
    value = _distance(pair, solved, p)
    return value, solved.solution.converged | ~jnp.isfinite(value)


@highest_precision
def sinkhorn_distance_and_gradient(
    mu: Measure, nu: Measure, p: float, max_iterations: int
) -> tuple[Scalar, Flag, tuple[Measure, Measure]]:
    """Return W_p, whether it and its gradient are certified, and its gradient in both measures."""
    pair, to_measures = jax.vjp(lambda mu, nu: Pair.of(mu, nu).ordered(), mu, nu)
    solved = _solve(pair, p, max_iterations)
    value = _distance(pair, solved, p)
    sharp = solve_for_gradient(solved.solution, pair.a, pair.b, max_iterations)
    gradient = jax.grad(_distance)(pair, solved._replace(solution=sharp), p)
    converged = solved.solution.converged & (sharp.converged | (value == 0))
    return value, converged | ~jnp.isfinite(value), to_measures(gradient)


def _solve(pair: Pair, p: float, max_iterations: int) -> TruncatedSolution:
    """Find a plan whose cost, to the power 1/p, is within `ACCURACY` of W_p."""
    tolerance = Tolerance(cost=1 - (1 + ACCURACY) ** -p)
    problem_at = functools.partial(TruncatedDistances.at, original=pair, p=p, centre=p == 2)
    return solve_truncated(problem_at, pair.a, pair.b, p, tolerance, max_iterations)


def _distance(pair: Pair, solved: TruncatedSolution, p: float) -> Scalar:
    """Return the distance that a plan gives, with the gradient that it has if it is optimal."""
    _, pair, costs, top = TruncatedDistances.at(solved.cap, pair, p, centre=p == 2)
    plan_cost = transport_cost(solved.solution, costs, pair.a, pair.b)
    total = envelope(plan_cost, solved.solution, plan_cost, pair.a, pair.b)
    total *= (solved.next_cap != 0) | jnp.isnan(total)  # if no atom moves, the rest is blur
    if p == 2:
        return pair.unit * power(pair.mean_gap + top * total, 0.5)
    return pair.unit * (jnp.sqrt(top) * power(total, 1 / p))
