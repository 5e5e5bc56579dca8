"""The plan that two dual potentials define, and what can be read from it without storing it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt._jax import with_derivative_of
from mtt.measure import positive
from mtt.transport._costs import Columns, Flag, Rows, Scalar
from mtt.transport._sinkhorn._cost_matrix import CostMatrix

WEIGHT_ROUNDING = 10  # times the dtype's eps: a share of the mass this small may be rounding


class Solution(NamedTuple):
    """The state of Sinkhorn's algorithm, which defines Pᵢⱼ = aᵢ bⱼ exp((fᵢ + gⱼ − Cᵢⱼ) / ε).

    `costs` has absorbed f and g. The last update is always of f, so the rows of P sum to a, and
    only its columns can be wrong.
    """

    f: Rows
    g: Columns
    costs: CostMatrix
    epsilon: Scalar
    converged: Flag

    @staticmethod
    def zero(costs: CostMatrix, a: Rows, b: Columns, epsilon: Scalar) -> "Solution":
        """Return the state with f = 0 and g = 0."""
        return Solution(jnp.zeros_like(a), jnp.zeros_like(b), costs, epsilon, jnp.array(False))

    def plan(self, reduced: Columns, mass: Scalar, b: Columns) -> Columns:
        """Return one row of P, from that row's reduced costs and its atom's mass."""
        return jnp.exp(jnp.log(mass) + jnp.log(b) - reduced / self.epsilon)

    def absorb(self, df: Rows, dg: Columns) -> "Solution":
        """Add df and dg to the potentials, and subtract them from the reduced costs."""
        return self._replace(f=self.f + df, g=self.g + dg, costs=self.costs.absorb(df, dg))


class ColumnSums(NamedTuple):
    """The sums over each column of P, of P ⊙ C, and of P ⊙ the reduced costs."""

    mass: Columns
    cost: Columns
    reduced: Columns


def column_sums(solution: Solution, a: Rows, b: Columns) -> ColumnSums:
    """Compute the three sums in one pass over the costs."""

    def column(cost: Rows, reduced: Rows, mass: Scalar) -> ColumnSums:
        plan = solution.plan(reduced, mass, a)
        return ColumnSums(plan.sum(), (plan * cost).sum(), (plan * reduced).sum())

    return solution.costs.T.rows(column, b)


def marginal_error(marginal: Columns, b: Columns) -> Scalar:
    """Return ‖marginal − b‖₁, the mass that a plan misplaces."""
    return jnp.abs(marginal - b).sum()


def misplaced_cost(solution: Solution, a: Rows, b: Columns) -> Scalar:
    """Price the mass that each column misplaces at the typical cost of that column's moves."""

    def column(cost: Rows, reduced: Rows, mass: Scalar) -> Scalar:
        plan = solution.plan(reduced, mass, a)
        spent = plan * cost
        price = (spent / positive(spent.sum())) @ cost  # mass that stays in place does not count
        return jnp.abs(plan.sum() - mass) * price

    return solution.costs.T.rows(column, b).sum()


def repair_cost(solution: Solution, a: Rows, b: Columns, sums: ColumnSums) -> Scalar:
    """Return what it costs to make P feasible, by spreading the columns' excess over the rest."""
    excess = jnp.maximum(1 - b / positive(sums.mass), 0)  # as a share of the column
    missing = jnp.maximum(b - sums.mass, 0)
    missing /= positive(missing.sum())

    def spread(cost: Columns, reduced: Columns, mass: Scalar) -> Scalar:
        moved = solution.plan(reduced, mass, b) @ excess
        return moved * (cost @ missing)

    added = solution.costs.rows(spread, a).sum()
    saved = excess @ sums.cost
    # If every column is right up to rounding, it is mere chance whether the far ones lack mass.
    balanced = (jnp.abs(sums.mass - b) <= 2 * WEIGHT_ROUNDING * jnp.finfo(b.dtype).eps * b).all()
    return jnp.where(balanced, 0, jnp.maximum(added - saved, 0))


class DualityGap(NamedTuple):
    """The duality gap of the unregularised problem, in two parts."""

    entropic: Scalar  # from the blur of the plan, which a lower ε shrinks
    infeasible: Scalar  # from the error in the columns' marginal, which more iterations shrink


def duality_gap(solution: Solution, a: Rows, b: Columns, sums: ColumnSums) -> DualityGap:
    """Bound how far ⟨P, C⟩ can be from the least cost.

    The repaired plan bounds the least cost from above. The c-transforms of the potentials are
    feasible for the dual problem, and so bound it from below.
    """
    df = _c_transform(solution.costs, a, b, jnp.zeros_like(b))
    dg = _c_transform(solution.costs.T, b, a, df)
    reduced_cost = sums.reduced.sum()
    entropic = reduced_cost - df @ a - dg @ sums.mass
    # These terms nearly cancel, and a gap that merely rounds to 0 would certify any plan.
    entropic = jnp.maximum(entropic, jnp.finfo(a.dtype).eps * jnp.abs(reduced_cost))

    below = (solution.g + dg) @ (sums.mass - b)
    above = repair_cost(solution, a, b, sums)
    return DualityGap(entropic, infeasible=above + jnp.maximum(below, 0))


def _c_transform(costs: CostMatrix, a: Rows, b: Columns, dg: Columns) -> Rows:
    """Return minⱼ (reducedᵢⱼ − dgⱼ), the largest feasible change of f after g changes by dg."""
    df = costs.rows(lambda _, reduced: jnp.where(b > 0, reduced - dg, jnp.inf).min())
    return jnp.where(a > 0, df, 0)


def transport_cost(solution: Solution, costs: CostMatrix, a: Rows, b: Columns) -> Scalar:
    """Return ⟨P, C⟩. Its gradient flows into `costs` alone, with P held fixed."""
    a, b = jax.lax.stop_gradient((a, b))

    def row(cost: Columns, reduced: Columns, mass: Scalar) -> Scalar:
        plan = solution.plan(jax.lax.stop_gradient(reduced), mass, b)
        return (plan * cost).sum()

    return costs.with_potentials_of(solution.costs).rows(row, a).sum()


def envelope(value: Scalar, solution: Solution, plan_cost: Scalar, a: Rows, b: Columns) -> Scalar:
    """Give an optimal value the gradient of the envelope theorem: P in C, f in a, and g in b."""
    return with_derivative_of(value, plan_cost + solution.f @ a + solution.g @ b)


def longest_move(
    solution: Solution,
    a: Rows,
    b: Columns,
    sources: Float[Array, "n k"],
    lengths_from: Callable[[Float[Array, " k"]], Columns],
) -> Scalar:
    """Return the greatest length over which P carries more mass than rounding explains.

    `lengths_from(sources[i])` gives the lengths of the moves from atom i.
    """
    log_rounding = jnp.log(WEIGHT_ROUNDING * jnp.finfo(a.dtype).eps)

    def row(cost: Columns, reduced: Columns, source: Float[Array, " k"], mass: Scalar) -> Scalar:
        # Pᵢⱼ, as a share of the lighter of its two atoms.
        log_share = jnp.log(jnp.maximum(mass, b)) - reduced / solution.epsilon
        counts = (mass > 0) & (b > 0) & (log_share > log_rounding)
        return jnp.where(counts, lengths_from(source), 0).max()

    return solution.costs.rows(row, sources, a).max()
