"""Sinkhorn's iteration at a fixed ε, for the cost C between the weights a and b:

    gⱼ ← −ε log Σᵢ aᵢ exp((fᵢ − Cᵢⱼ) / ε)
    fᵢ ← −ε log Σⱼ bⱼ exp((gⱼ − Cᵢⱼ) / ε)

In this log-domain form it is stable at any ε, but each update takes n × m exponentials. Once the
potentials are absorbed, the Gibbs kernel K = exp(−reduced / ε) is in range, and the same iteration
is the matrix scaling v ← b / Kᵀu, u ← a / Kv. ott-jax runs most iterations in that quicker form.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt.transport._costs import Columns, Count, Flag, Rows, Scalar
from mtt.transport._sinkhorn._cost_matrix import StoredCosts, StreamedCosts, softmin
from mtt.transport._sinkhorn._duality import Solution, column_sums, marginal_error
from mtt.transport._sinkhorn._sketch import run_on_sketch

_OVER_RELAXATION = 1.8
_NEGLIGIBLE_WEIGHT = 1e-15
_MOST_AVERAGED_STEPS = 30


def log_domain_step(solution: Solution, a: Rows, b: Columns) -> Solution:
    """Update g and then f. This also gives dead atoms their potentials."""
    dg = softmin(solution.costs.T, a, solution.epsilon)
    solution = solution.absorb(jnp.zeros_like(a), dg)
    df = softmin(solution.costs, b, solution.epsilon)
    return solution.absorb(df, jnp.zeros_like(b))


def sinkhorn_round(
    solution: Solution, a: Rows, b: Columns, over_relax: Flag, iterations: Count
) -> tuple[Solution, Flag, Count]:
    """Run many iterations of matrix scaling, between two log-domain steps.

    Returns:
        The new solution, whether the next round may over-relax, and the new count of iterations.
        Over-relaxation can overflow far from the optimum, and a round without it then follows.
    """
    from mtt.transport._ott import RUN_LENGTH, run_sinkhorn

    solution = log_domain_step(solution, a, b)
    costs, epsilon = solution.costs, solution.epsilon
    weights = _without_negligible(a), _without_negligible(b)
    if isinstance(costs, StreamedCosts):
        df, dg, runs = run_on_sketch(costs, *weights, epsilon, seed=iterations)
    else:
        kernel = _gibbs_kernel(costs, *weights, epsilon)
        relaxation = jnp.where(over_relax, _OVER_RELAXATION, 1)
        # The scalings u = a and v = b stand for the present plan.
        df, dg, over_relax = run_sinkhorn(kernel, weights, weights, relaxation)
        runs = 1
    solution = log_domain_step(solution.absorb(epsilon * df, epsilon * dg), a, b)
    return solution, over_relax, iterations + runs * RUN_LENGTH


def solve_symmetric(
    costs: StoredCosts | StreamedCosts, a: Rows, epsilon: Scalar, tolerance: float
) -> Solution:
    """Solve from a measure to itself, until the plan misplaces at most `tolerance` of the mass.

    The averaged update f ← ½ (f + softmin(C − f)) halves the error at any ε. So it needs neither
    annealing nor a sketch.
    """
    from mtt.transport._ott import run_sinkhorn

    costs, a, epsilon = jax.lax.stop_gradient((costs, a, epsilon))
    solution = Solution.zero(costs, a, a, epsilon)
    if isinstance(costs, StreamedCosts):
        solution = _averaged_steps(solution, a, tolerance)
    else:
        weights = _without_negligible(a), _without_negligible(a)
        kernel = _gibbs_kernel(costs, *weights, epsilon)
        df, dg, _ = run_sinkhorn(kernel, weights, weights, relaxation=0.5, parallel=True)
        solution = solution.absorb(epsilon * df, epsilon * dg)
    solution = log_domain_step(solution, a, a)
    error = marginal_error(column_sums(solution, a, a).mass, a)
    return solution._replace(converged=error <= tolerance)


class _Averaging(NamedTuple):
    solution: Solution
    error: Scalar
    steps: Count | int


def _averaged_steps(solution: Solution, a: Rows, tolerance: float) -> Solution:
    """Repeat the averaged update in the log domain, until the marginal is within `tolerance`."""

    def unfinished(state: _Averaging) -> Flag:
        return (state.error > tolerance) & (state.steps < _MOST_AVERAGED_STEPS)

    def step(state: _Averaging) -> _Averaging:
        solution = state.solution
        df = softmin(solution.costs, a, solution.epsilon)
        row_sums = jnp.exp(jnp.log(a) - df / solution.epsilon)
        error = marginal_error(row_sums, a)
        return _Averaging(solution.absorb(df / 2, df / 2), error, state.steps + 1)

    start = _Averaging(solution, error=jnp.array(jnp.inf, a.dtype), steps=0)
    return jax.lax.while_loop(unfinished, step, start).solution


def _without_negligible(weights: Rows) -> Rows:
    """Zero the weights that would underflow in ott. Only the log-domain steps see those atoms."""
    return jnp.where(weights < _NEGLIGIBLE_WEIGHT, 0, weights)


def _gibbs_kernel(costs: StoredCosts, a: Rows, b: Columns, epsilon: Scalar) -> Float[Array, "n m"]:
    """Return K = exp(−reduced / ε) between live atoms, and 0 elsewhere."""
    live = (a[:, None] > 0) & (b > 0)
    return jnp.where(live, jnp.exp(-costs.reduced / epsilon), 0)
