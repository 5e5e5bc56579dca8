"""The plan that two potentials stand for, and what can be read from it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt.measure import positive
from mtt.transport._matrix import Columns, Flag, Matrix, Rows, Scalar

SLIVER = 10  # in last digits: a share of the mass that may be the weights' rounding


class Solution(NamedTuple):
    """The plan P = a ⊗ b · exp(−reduced / ε), where reduced = cost − f ⊕ g. Its rows sum to a."""

    f: Rows
    g: Columns
    costs: Matrix
    epsilon: Scalar
    converged: Flag

    def plan(self, reduced: Columns, mass: Scalar, b: Columns) -> Columns:
        """The row of the plan for an atom of this mass."""
        return jnp.exp(jnp.log(mass) + jnp.log(b) - reduced / self.epsilon)

    def absorb(self, f: Rows, g: Columns) -> "Solution":
        """Add to the potentials, and take as much out of the reduced cost."""
        return self._replace(f=self.f + f, g=self.g + g, costs=self.costs.absorb(f, g))


def unsolved(costs: Matrix, a: Rows, b: Columns, epsilon: Scalar) -> Solution:
    """f = 0 and g = 0."""
    return Solution(jnp.zeros_like(a), jnp.zeros_like(b), costs, epsilon, jnp.array(False))


class ColumnSums(NamedTuple):
    """The sums over each column of the plan, of the plan × cost, and of the plan × reduced cost."""

    mass: Columns
    cost: Columns
    reduced: Columns


def column_sums(state: Solution, a: Rows, b: Columns) -> ColumnSums:
    """All three sums, in one pass over the costs."""

    def column(cost: Rows, reduced: Rows, mass: Scalar) -> ColumnSums:
        plan = state.plan(reduced, mass, a)
        return ColumnSums(
            mass=plan.sum(),
            cost=(plan * cost).sum(),
            reduced=(plan * reduced).sum(),
        )

    return state.costs.T.rows(column, b)


def marginal_error(marginal: Columns, b: Columns) -> Scalar:
    """‖marginal − b‖₁, the mass that a plan misplaces."""
    return jnp.abs(marginal - b).sum()


def misplaced_cost(state: Solution, a: Rows, b: Columns) -> Scalar:
    """What the mass that each column misplaces would cost, at the price of that column's moves."""

    def column(cost: Rows, reduced: Rows, mass: Scalar) -> Scalar:
        plan = state.plan(reduced, mass, a)
        spent = plan * cost
        price = (spent / positive(spent.sum())) @ cost  # mass that stays in place has no say
        return jnp.abs(plan.sum() - mass) * price

    return state.costs.T.rows(column, b).sum()


def repair_cost(state: Solution, a: Rows, b: Columns, sums: ColumnSums) -> Scalar:
    """The cost of making the plan feasible, by spreading each column's excess over the rest."""
    excess = jnp.maximum(1 - b / positive(sums.mass), 0)  # as a share of the column
    missing = jnp.maximum(b - sums.mass, 0)
    missing /= positive(missing.sum())

    def spread(cost: Columns, reduced: Columns, mass: Scalar) -> Scalar:
        moved = state.plan(reduced, mass, b) @ excess
        return moved * (cost @ missing)

    added = state.costs.rows(spread, a).sum()
    saved = excess @ sums.cost
    # If every column is right to its last digits, the far ones may lack mass by mere chance.
    balanced = (jnp.abs(sums.mass - b) <= 2 * SLIVER * jnp.finfo(b.dtype).eps * b).all()
    return jnp.where(balanced, 0, jnp.maximum(added - saved, 0))


class DualityGap(NamedTuple):
    """The cost of a feasible plan less the value of feasible potentials, in two parts."""

    blur: Scalar  # which a lower ε shrinks
    unmet: Scalar  # from the columns' marginal, which more iterations shrink


def duality_gap(state: Solution, a: Rows, b: Columns, sums: ColumnSums) -> DualityGap:
    """Feasible potentials bound the least cost from below, and a feasible plan from above."""
    f_rise = _c_transform(state.costs, a, b, jnp.zeros_like(b))
    g_rise = _c_transform(state.costs.T, b, a, f_rise)
    reduced_cost = sums.reduced.sum()
    blur = reduced_cost - f_rise @ a - g_rise @ sums.mass
    # These terms nearly cancel, and a blur that only rounds to 0 would certify any plan.
    blur = jnp.maximum(blur, jnp.finfo(a.dtype).eps * jnp.abs(reduced_cost))

    below = (state.g + g_rise) @ (sums.mass - b)
    above = repair_cost(state, a, b, sums)
    return DualityGap(blur, unmet=above + jnp.maximum(below, 0))


def _c_transform(costs: Matrix, a: Rows, b: Columns, g: Columns) -> Rows:
    """minⱼ (reducedᵢⱼ − gⱼ): how far f can rise and stay feasible, once the other has by g."""

    def least(cost: Columns, reduced: Columns) -> Scalar:
        return jnp.where(b > 0, reduced - g, jnp.inf).min()

    rise = costs.rows(least)
    return jnp.where(a > 0, rise, 0)


def transport_cost(solution: Solution, costs: Matrix, a: Rows, b: Columns) -> Scalar:
    """⟨plan, cost⟩, with a gradient in the cost alone."""
    a, b = jax.lax.stop_gradient((a, b))

    def row(cost: Columns, reduced: Columns, mass: Scalar) -> Scalar:
        plan = solution.plan(jax.lax.stop_gradient(reduced), mass, b)
        return (plan * cost).sum()

    return costs.reduced_like(solution.costs).rows(row, a).sum()


def longest_move(
    solution: Solution,
    a: Rows,
    b: Columns,
    sources: Float[Array, "n k"],
    lengths_from: Callable[[Float[Array, " k"]], Columns],
) -> Scalar:
    """The greatest length over which the plan carries more than a sliver of an atom."""
    log_sliver = jnp.log(SLIVER * jnp.finfo(a.dtype).eps)

    def row(cost: Columns, reduced: Columns, source: Float[Array, " k"], mass: Scalar) -> Scalar:
        log_share = jnp.log(jnp.maximum(mass, b)) - reduced / solution.epsilon  # of the lighter
        counts = (mass > 0) & (b > 0) & (log_share > log_sliver)
        return jnp.where(counts, lengths_from(source), 0).max()

    return solution.costs.rows(row, sources, a).max()


def envelope(value: Scalar, solution: Solution, spent: Scalar, a: Rows, b: Columns) -> Scalar:
    """`value`, with the gradient of an optimum: that of ⟨plan, cost⟩, and f and g in a and b."""
    linear = spent + solution.f @ a + solution.g @ b
    return jax.lax.stop_gradient(value) + (linear - jax.lax.stop_gradient(linear))
