"""Solves entropic transport by ε-scaling: Sinkhorn starts at a large ε, which falls in stages.

    OT_ε(a, b) = min ⟨P, C⟩ + ε KL(P | a ⊗ b), over the plans P with marginals a and b

The three solvers here share one loop, and differ only in their rule for stopping. None of them
passes a gradient. Their callers add one, by the envelope or the implicit function theorem.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp

from mtt._util import ceil_div
from mtt.measure import positive, unchecked
from mtt.transport._compress import Compression, kmeans
from mtt.transport._costs import Columns, Count, Flag, Points, Rows, Scalar, power
from mtt.transport._sinkhorn._cost_matrix import (
    CostMatrix,
    StoredCosts,
    StreamedCosts,
    cost_matrix,
    largest_cost,
    softmin,
)
from mtt.transport._sinkhorn._duality import (
    WEIGHT_ROUNDING,
    Solution,
    column_sums,
    duality_gap,
    marginal_error,
    misplaced_cost,
    repair_cost,
)
from mtt.transport._sinkhorn._iteration import sinkhorn_round

ACCURACY = 0.019  # the relative error that is certified, for a promise of 2%
_FIRST_EPSILON = 0.01  # times the largest cost
_DECAY = 0.4  # of ε, from one stage to the next
_MOST_REPAIR = 0.1  # times a plan's cost: the most that its misplaced mass may be worth
_SHARP_EPSILON = 1e-6  # times a plan's cost

_COARSE_ATOMS = 512
_COARSE_KMEANS_STEPS = 3
_COARSE_EPSILON = 0.2  # times the cost of compression. A lower ε would resolve single cells.


class Tolerance(NamedTuple):
    """How far a plan's cost may be from the least, as a share, and the mass it may misplace."""

    cost: float
    mass: float = math.inf


_SHARP_TOLERANCE = Tolerance(cost=5e-4, mass=2e-4)  # the gradient then errs by about 1% at most


class _Decision(NamedTuple):
    """What a stopping rule decides after a round."""

    converged: Flag
    lower_epsilon: Flag


def solve_at_epsilon(
    costs: CostMatrix,
    a: Rows,
    b: Columns,
    epsilon: Scalar,
    tolerance: float,
    max_iterations: int,
    offset: Scalar | float = 0.0,
) -> Solution:
    """Solve at a given ε, until the plan misplaces at most `tolerance` of the mass.

    That little mass may have far to go, so it must also be worth little beside offset + ⟨P, C⟩.
    """
    costs, a, b, epsilon, offset = jax.lax.stop_gradient((costs, a, b, epsilon, offset))
    rounding = _cost_of_rounding(costs, a, b)

    def stopping_rule(solution: Solution) -> _Decision:
        sums = column_sums(solution, a, b)
        repair = repair_cost(solution, a, b, sums)
        cheap = repair - rounding <= _MOST_REPAIR * (offset + sums.cost.sum())
        feasible = cheap & (marginal_error(sums.mass, b) <= tolerance)
        return _Decision(
            converged=feasible & (solution.epsilon <= epsilon),
            lower_epsilon=feasible | (repair <= 0.1 * solution.epsilon),
        )

    def solve_coarse(costs: CostMatrix, a: Rows, b: Columns, least_epsilon: Scalar) -> Solution:
        coarse_epsilon = jnp.maximum(epsilon, least_epsilon)
        return solve_at_epsilon(costs, a, b, coarse_epsilon, tolerance, max_iterations, offset)

    start = _initial_solution(costs, a, b, solve_coarse)
    return _anneal(start, a, b, epsilon, stopping_rule, max_iterations)


def solve_to_tolerance(
    costs: CostMatrix,
    a: Rows,
    b: Columns,
    offset: Scalar | float,
    tolerance: Tolerance,
    max_iterations: int,
    least_epsilon: Scalar | float = 0.0,
) -> Solution:
    """Lower ε until the duality gap proves offset + ⟨P, C⟩ within `tolerance` of its minimum.

    ε falls whenever the entropic part of the gap is the larger one. No live cost may exceed 1. The
    solve also ends once the total is provably too small for `is_resolved`, or at `least_epsilon`.
    """
    costs, a, b, offset = jax.lax.stop_gradient((costs, a, b, offset))
    rounding = _cost_of_rounding(costs, a, b)

    def stopping_rule(solution: Solution) -> _Decision:
        sums = column_sums(solution, a, b)
        total = offset + sums.cost.sum()
        entropic, infeasible = duality_gap(solution, a, b, sums)
        infeasible = jnp.maximum(infeasible - rounding, 0)
        accurate = entropic + infeasible <= tolerance.cost * total
        feasible = marginal_error(sums.mass, b) <= tolerance.mass
        too_small = ~is_resolved(total + infeasible, tolerance.cost)

        if isinstance(costs, StreamedCosts):
            # Rounds are slow here, so leave a large ε early, and stay at one that is small enough.
            too_large = entropic > 0.9 * tolerance.cost * total
            lower_epsilon = feasible & too_large & (infeasible <= 10 * entropic)
        else:
            lower_epsilon = feasible & (infeasible <= entropic)
        at_least_epsilon = lower_epsilon & (solution.epsilon <= least_epsilon)
        return _Decision((accurate & feasible) | too_small | at_least_epsilon, lower_epsilon)

    def solve_coarse(costs: CostMatrix, a: Rows, b: Columns, least_epsilon: Scalar) -> Solution:
        return solve_to_tolerance(costs, a, b, offset, tolerance, max_iterations, least_epsilon)

    start = _initial_solution(costs, a, b, solve_coarse)
    floor = jnp.maximum(least_epsilon, _smallest_epsilon(a))
    return _anneal(start, a, b, floor, stopping_rule, max_iterations)


def solve_for_gradient(solved: Solution, a: Rows, b: Columns, max_iterations: int) -> Solution:
    """Solve a stored problem again, until the plan itself is near an optimal one.

    A plan whose cost is within 2% can still give atoms other partners, which spoils its gradient.
    """
    plan_cost = column_sums(solved, a, b).cost.sum()
    epsilon = jnp.clip(_SHARP_EPSILON * plan_cost, _smallest_epsilon(a), solved.epsilon)

    def stopping_rule(solution: Solution) -> _Decision:
        misplaced = marginal_error(column_sums(solution, a, b).mass, b)
        cheap = misplaced_cost(solution, a, b) <= _SHARP_TOLERANCE.cost * plan_cost
        feasible = cheap & (misplaced <= _SHARP_TOLERANCE.mass)
        return _Decision(converged=feasible & (solution.epsilon <= epsilon), lower_epsilon=feasible)

    # Mass that is still misplaced at a small ε hardly moves, so this starts again from a large one.
    costs = StoredCosts.of(cast(StoredCosts, solved.costs).cost)
    start = Solution.zero(costs, a, b, jnp.full_like(epsilon, _FIRST_EPSILON))
    return _anneal(start, a, b, epsilon, stopping_rule, max_iterations)


def is_resolved(total: Scalar, tolerance: float) -> Flag:
    """Return whether floats can give a cost this small to within `tolerance`.

    The first potentials are about as large as the first ε, and their rounding stays in the costs.
    """
    return tolerance * total >= _FIRST_EPSILON * float(jnp.finfo(total.dtype).eps)


class _Annealing(NamedTuple):
    solution: Solution
    lower_epsilon: Flag
    over_relax: Flag
    iterations: Count


def _anneal(
    start: Solution,
    a: Rows,
    b: Columns,
    least_epsilon: Scalar,
    stopping_rule: Callable[[Solution], _Decision],
    max_iterations: int,
) -> Solution:
    """Run Sinkhorn's rounds until the rule is met, and lower ε whenever the rule says so."""

    def unfinished(state: _Annealing) -> Flag:
        in_time = state.iterations < max_iterations
        return ~state.solution.converged & in_time & jnp.isfinite(state.solution.f @ a)

    def step(state: _Annealing) -> _Annealing:
        solution, lower_epsilon, over_relax, iterations = state
        epsilon = solution.epsilon * jnp.where(lower_epsilon, _DECAY, 1)
        solution = solution._replace(epsilon=jnp.maximum(least_epsilon, epsilon))
        solution, over_relax, iterations = sinkhorn_round(solution, a, b, over_relax, iterations)
        converged, lower_epsilon = stopping_rule(solution)
        solution = solution._replace(converged=converged)
        return _Annealing(solution, lower_epsilon, over_relax, iterations)

    first = _Annealing(start, jnp.array(False), over_relax=jnp.array(True), iterations=jnp.array(0))
    return jax.lax.while_loop(unfinished, step, first).solution


def _initial_solution(
    costs: CostMatrix,
    a: Rows,
    b: Columns,
    solve_coarse: Callable[[CostMatrix, Rows, Columns, Scalar], Solution],
) -> Solution:
    """Return the potentials and the ε from which annealing starts.

    Streamed costs get a multiscale start: `solve_coarse` anneals between compressed measures, down
    to the ε that it is given, and a softmin extends its potentials to all the atoms. Without that,
    large measures take over twice the passes, and do not converge if they have far clusters.
    """
    if isinstance(costs, StoredCosts):
        # Start from the largest cost, so that outliers find their partners while moves are cheap.
        return Solution.zero(costs, a, b, _FIRST_EPSILON * positive(largest_cost(costs, a, b)))

    mu, mu_error = _compressed(costs.x, a)
    nu, nu_error = _compressed(costs.y, b)
    squared_error = jnp.minimum((mu_error**2 + nu_error**2) / costs.scale, costs.cap)
    least_epsilon = _COARSE_EPSILON * power(squared_error, costs.exponent or 1)
    coarse_costs = cost_matrix(mu.points, nu.points, costs.scale, costs.exponent, costs.cap)
    coarse = solve_coarse(coarse_costs, mu.weights, nu.weights, least_epsilon)

    f = softmin(costs.towards(nu.points, coarse.g), nu.weights, coarse.epsilon)
    g = softmin(costs.T.towards(mu.points, coarse.f), mu.weights, coarse.epsilon)
    return Solution.zero(costs, a, b, coarse.epsilon).absorb(f, g)


def _compressed(x: Points, a: Rows) -> Compression:
    """Compress a measure for the multiscale start."""
    size = min(_COARSE_ATOMS, ceil_div(len(x), 4))
    return kmeans(unchecked(x, a, None), jax.random.key(0), size, _COARSE_KMEANS_STEPS)


def _cost_of_rounding(costs: CostMatrix, a: Rows, b: Columns) -> Scalar:
    """Return what it would cost to move the mass by which the weights are rounded."""
    mean_cost = a @ costs.rows(lambda cost, _: cost @ b)
    return WEIGHT_ROUNDING * jnp.finfo(a.dtype).eps * mean_cost


def _smallest_epsilon(a: Rows) -> float:
    """Return an ε below which cost / ε could overflow in this dtype."""
    return float(jnp.finfo(a.dtype).tiny) ** 0.75
