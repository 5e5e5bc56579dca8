"""Entropic transport: rounds of iterations, inside a schedule for ε and a rule for stopping."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mtt.measure import Measure
from mtt.measure._frame import positive
from mtt.measure._measure import unchecked
from mtt.transport._compress import Compression, quantise
from mtt.transport._costs import power
from mtt.transport._matrix import (
    Columns,
    Matrix,
    Rows,
    Scalar,
    Stored,
    Streamed,
    cost_matrix,
    largest_cost,
)
from mtt.transport._rounds import Solution, average, balance, iterate, softmin

_FIRST_EPSILON = 0.01  # as a share of the largest cost
_ANNEALING = 0.4
_MOST_COARSE = 512  # atoms
_COARSE_STEPS = 3
_GRAIN = 0.2  # below this share of what compression costs, ε would resolve the cells


def _unsolved(costs: Matrix, a: Rows, b: Columns, epsilon: Scalar) -> Solution:
    return Solution(jnp.zeros_like(a), jnp.zeros_like(b), costs, epsilon, jnp.array(False))


def _start(
    costs: Matrix, a: Rows, b: Columns, solve: Callable[[Matrix, Rows, Columns, Scalar], Solution]
) -> Solution:
    """Where annealing begins. For streamed costs, that is where it ends on compressed measures.

    `solve` takes the compressed problem, and the least ε to solve it at.
    """
    if isinstance(costs, Stored):
        # Start from the largest cost, so that outliers find their partners while moves are cheap.
        return _unsolved(costs, a, b, _FIRST_EPSILON * positive(largest_cost(costs, a, b)))

    def between(x: Array, y: Array, block: int | None = costs.block) -> Matrix:
        return cost_matrix(x, y, block, costs.scale, costs.exponent)

    def compressed(x: Array, a: Array) -> Compression:
        size = min(_MOST_COARSE, -(-len(x) // 4))
        return quantise(unchecked(x, a, None), jax.random.key(0), size, _COARSE_STEPS)

    (mu, mu_cost), (nu, nu_cost) = compressed(costs.x, a), compressed(costs.y, b)
    grain = power((mu_cost**2 + nu_cost**2) / costs.scale, costs.exponent or 1)
    rough = solve(between(mu.points, nu.points, None), mu.weights, nu.weights, _GRAIN * grain)

    def extended(x: Array, rho: Measure, potential: Array) -> Array:
        to_rho = between(x, rho.points).absorb(jnp.zeros_like(x[:, 0]), potential)
        return softmin(to_rho, rho.weights, rough.epsilon)

    f, g = extended(costs.x, nu, rough.g), extended(costs.y, mu, rough.f)
    return _unsolved(costs, a, b, rough.epsilon).absorb(f, g)


def _anneal(
    start: Solution,
    a: Rows,
    b: Columns,
    least: Any,
    judge: Callable[[Solution], tuple[Array, Array]],
    max_iterations: int,
) -> Solution:
    """Run rounds, with ε ≥ `least`. After each, `judge` says (converged, ready for a lower ε)."""

    def unfinished(carry: tuple[Solution, Array, Array, Array]) -> Array:
        state, *_, iterations = carry
        return ~state.converged & (iterations < max_iterations) & jnp.isfinite(state.f @ a)

    def one_round(carry: tuple[Solution, Array, Array, Array]) -> Any:
        state, ready, in_range, iterations = carry
        epsilon = jnp.maximum(least, jnp.where(ready, _ANNEALING, 1) * state.epsilon)
        state = balance(state._replace(epsilon=epsilon), a, b)
        state, in_range, iterations = iterate(state, a, b, in_range, iterations)
        state = balance(state, a, b)
        converged, ready = judge(state)
        return state._replace(converged=converged), ready, in_range, iterations

    no = jnp.array(False)
    return jax.lax.while_loop(unfinished, one_round, (start, no, ~no, jnp.array(0)))[0]


class _Arrivals(NamedTuple):
    """The sums over each column of the plan, of the plan × cost, and of the plan × reduced cost."""

    mass: Columns
    cost: Columns
    reduced: Columns


def _arrivals(state: Solution, a: Rows, b: Columns) -> _Arrivals:
    def column(cost: Rows, reduced: Rows, mass: Scalar) -> _Arrivals:
        plan = state.plan(reduced, mass, a)
        return _Arrivals(plan.sum(), (plan * cost).sum(), (plan * reduced).sum())

    return state.costs.T.rows(column, b)


def _repair(state: Solution, a: Rows, b: Columns, arrived: _Arrivals) -> Scalar:
    """The cost of making the plan feasible, by spreading each column's excess over the rest."""
    excess = jnp.maximum(1 - b / positive(arrived.mass), 0)  # as a share of the column
    missing = jnp.maximum(b - arrived.mass, 0)
    missing /= positive(missing.sum())

    def spread(cost: Columns, reduced: Columns, mass: Scalar) -> Scalar:
        return (state.plan(reduced, mass, b) @ excess) * (cost @ missing)

    return jnp.maximum(state.costs.rows(spread, a).sum() - excess @ arrived.cost, 0)


def _c_transform(costs: Matrix, a: Rows, b: Columns, g: Columns) -> Rows:
    """How far f can rise and stay feasible, once the other potential has risen by g."""
    least = costs.rows(lambda _, reduced: jnp.where(b > 0, reduced - g, jnp.inf).min())
    return jnp.where(a > 0, least, 0)


def entropic(
    costs: Matrix, a: Rows, b: Columns, epsilon: Scalar, tolerance: float, max_iterations: int
) -> Solution:
    """Solve at a given ε, until the plan misplaces at most `tolerance` of the mass."""

    def judge(state: Solution) -> tuple[Array, Array]:
        arrived = _arrivals(state, a, b)
        met = jnp.abs(arrived.mass - b).sum() <= tolerance
        ready = met | (_repair(state, a, b, arrived) <= 0.1 * state.epsilon)
        return met & (state.epsilon <= epsilon), ready

    def roughly(costs: Matrix, a: Rows, b: Columns, least: Scalar) -> Solution:
        return entropic(costs, a, b, jnp.maximum(epsilon, least), tolerance, max_iterations)

    return _anneal(_start(costs, a, b, roughly), a, b, epsilon, judge, max_iterations)


def symmetric(costs: Matrix, a: Rows, epsilon: Scalar, tolerance: float) -> Solution:
    """`entropic` from a measure to itself, which needs no annealing."""
    state = balance(average(_unsolved(costs, a, a, epsilon), a, tolerance), a, a)
    return state._replace(converged=jnp.abs(_arrivals(state, a, a).mass - a).sum() <= tolerance)


def certified(
    costs: Matrix,
    a: Rows,
    b: Columns,
    offset: Scalar,
    tolerance: float,
    resolution: float,
    max_iterations: int,
    least: Scalar | float = 0.0,
) -> Solution:
    """Lower ε until offset + ⟨plan, cost⟩ is provably within a share `tolerance` of its minimum.

    Feasible potentials bound the minimum from below, and a feasible plan bounds it from above.
    The gap between the two has a part from the blur of ε and a part from the unmet marginal.
    ε falls whenever the first is the larger. The live costs are at most 1, and a value below
    `resolution` counts as 0. A solve that is only a start for another can stop at a `least` ε.
    """
    floats = jnp.finfo(a.dtype)
    # What the weights' last digits are worth.
    rounding = 10 * floats.eps * (a @ costs.rows(lambda cost, _: cost @ b))

    def judge(state: Solution) -> tuple[Array, Array]:
        arrived = _arrivals(state, a, b)
        total = offset + arrived.cost.sum()

        # The lower bound: c-transforms make the potentials feasible.
        rise = _c_transform(state.costs, a, b, jnp.zeros_like(b))
        lift = _c_transform(state.costs.T, b, a, rise)
        blur = arrived.reduced.sum() - rise @ a - lift @ arrived.mass
        below = (state.g + lift) @ (arrived.mass - b)

        unmet = jnp.maximum(_repair(state, a, b, arrived) + jnp.maximum(below, 0) - rounding, 0)
        done, ready = (blur + unmet <= tolerance * total) | (total < resolution), unmet <= blur
        if isinstance(costs, Streamed):
            # Rounds are dear. Hurry past an ε that is too large, and stay at one that will do.
            ready = (blur > 0.9 * tolerance * total) & (unmet <= 10 * blur)
        return done | (ready & (state.epsilon <= least)), ready

    def roughly(costs: Matrix, a: Rows, b: Columns, least: Scalar) -> Solution:
        return certified(costs, a, b, offset, tolerance, resolution, max_iterations, least)

    start = _start(costs, a, b, roughly)
    solution = _anneal(start, a, b, jnp.maximum(least, floats.tiny**0.75), judge, max_iterations)
    # The first potentials, of about the first ε in size, left their rounding errors in the cost.
    total = offset + transport_cost(solution, costs, a, b)
    resolved = (_FIRST_EPSILON * floats.eps <= tolerance * total) | (total < resolution)
    return solution._replace(converged=solution.converged & resolved)


def transport_cost(solution: Solution, costs: Matrix, a: Rows, b: Columns) -> Scalar:
    """⟨plan, cost⟩, with a gradient in the cost alone."""
    a, b = jax.lax.stop_gradient((a, b))

    def row(cost: Columns, reduced: Columns, mass: Scalar) -> Scalar:
        return (solution.plan(jax.lax.stop_gradient(reduced), mass, b) * cost).sum()

    return costs.reduced_like(solution.costs).rows(row, a).sum()


def envelope(value: Scalar, solution: Solution, spent: Scalar, a: Rows, b: Columns) -> Scalar:
    """`value`, with the gradient of an optimum: that of ⟨plan, cost⟩, and f and g in a and b."""
    linear = spent + solution.f @ a + solution.g @ b
    return jax.lax.stop_gradient(value) + (linear - jax.lax.stop_gradient(linear))
