"""Solves to within a share of the least cost, even if that is far below the largest cost.

Floats cannot resolve costs far below the largest, as beside far atoms or at a high order p. If
those small costs turn out to decide the answer, the problem is solved again with every move's
length truncated at a *cap*, just above the longest move so far. Truncation can only lower the least
cost. So a plan that is optimal under the cap, and does not reach it, is optimal without it.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt.measure import positive
from mtt.transport._costs import Columns, Count, Flag, Rows, Scalar, distances_from
from mtt.transport._pair import Pair
from mtt.transport._sinkhorn._annealing import Tolerance, is_resolved, solve_to_tolerance
from mtt.transport._sinkhorn._cost_matrix import CostMatrix, StoredCosts, cost_matrix, largest_cost
from mtt.transport._sinkhorn._duality import Solution, longest_move, transport_cost

_MOST_SOLVES = 12
_LARGEST_COORDINATE = 2.0**120  # the difference of two larger ones could overflow


class TruncatedDistances(NamedTuple):
    """The problem for the cost min(|x − y|, cap)^p.

    Attributes:
        original: The measures as they were given.
        pair: The same measures, in units that suit the cap.
        costs: The costs between those, divided by top^(p / 2), so that no live one exceeds 1.
        top: The largest squared distance after truncation.
    """

    original: Pair
    pair: Pair
    costs: CostMatrix
    top: Scalar

    @staticmethod
    def at(cap: Scalar, original: Pair, p: float, centre: bool) -> "TruncatedDistances":
        """Build the problem. With `centre`, the measures are centred while the cap is infinite."""
        uncapped = jnp.isinf(cap)
        radius = original.radius
        length = jnp.where(uncapped, radius, jnp.maximum(cap, radius / _LARGEST_COORDINATE))
        pair = original.in_units_of(length)
        if centre:
            pair = pair.centred(only_if=uncapped)
        x, a, y, b, unit, _ = pair
        top = jnp.where(uncapped, largest_cost(cost_matrix(x, y), a, b), (cap / unit) ** 2)
        top = positive(top)
        costs = cost_matrix(x, y, top, p / 2, cap=jnp.where(uncapped, jnp.inf, 1))
        return TruncatedDistances(original, pair, costs, top)

    @property
    def offset(self) -> Scalar:
        """The part of the cost that centring took out, in the units of `costs`."""
        return self.pair.mean_gap / self.top

    def longest_move(self, solution: Solution) -> Scalar:
        """Bound the longest distance that the plan covers, in the original units."""
        x, a, y, b, _, _ = self.original
        centring = self.pair.unit * jnp.sqrt(self.pair.mean_gap)
        return longest_move(solution, a, b, x, lambda x: distances_from(x, y.T)) + centring


class TruncatedMatrix(NamedTuple):
    """The problem for the cost min(original, cap) / top, for any nonnegative matrix."""

    original: Float[Array, "n m"]
    a: Rows
    b: Columns
    costs: StoredCosts
    top: Scalar
    offset: float = 0.0

    @staticmethod
    def at(cap: Scalar, original: Float[Array, "n m"], a: Rows, b: Columns) -> "TruncatedMatrix":
        """Build the problem."""
        top = positive(jnp.minimum(cap, largest_cost(StoredCosts.of(original), a, b)))
        return TruncatedMatrix(original, a, b, StoredCosts.of(jnp.minimum(original / top, 1)), top)

    def longest_move(self, solution: Solution) -> Scalar:
        """Return the largest original cost that the plan pays."""
        return longest_move(solution, self.a, self.b, self.original, lambda costs: costs)


class TruncatedSolution(NamedTuple):
    """The solution of the problem at `cap`, and the state of the loop that found it."""

    cap: Scalar  # infinite in the first solve
    solution: Solution
    next_cap: Scalar  # 0 if no atom moves
    unfinished: Flag
    solves: Count


def solve_truncated(
    problem_at: Callable[[Scalar], TruncatedDistances | TruncatedMatrix],
    a: Rows,
    b: Columns,
    p: float,
    tolerance: Tolerance,
    max_iterations: int,
) -> TruncatedSolution:
    """Lower the cap until a solution is certified. A move costs its length to the power p."""

    def solve(last: TruncatedSolution) -> TruncatedSolution:
        cap = last.next_cap
        problem = problem_at(cap)
        costs, offset = problem.costs, problem.offset
        solution = solve_to_tolerance(costs, a, b, offset, tolerance, max_iterations)
        resolved = is_resolved(offset + transport_cost(solution, costs, a, b), tolerance.cost)

        needs_no_cap = resolved & jnp.isinf(cap)
        longest = jax.lax.cond(
            needs_no_cap, lambda: jnp.ones_like(cap), lambda: problem.longest_move(solution)
        )
        optimal = needs_no_cap | (longest == 0) | (resolved & (longest < cap))
        next_cap = 2 ** (1 / p) * longest
        can_improve = (next_cap < 0.99 * cap) & (last.solves + 1 < _MOST_SOLVES)
        unfinished = solution.converged & ~optimal & can_improve
        solution = solution._replace(converged=solution.converged & optimal)
        return TruncatedSolution(cap, solution, next_cap, unfinished, last.solves + 1)

    no_cap = jnp.full((), jnp.inf, a.dtype)
    unsolved = Solution.zero(problem_at(no_cap).costs, a, b, no_cap)
    start = TruncatedSolution(no_cap, unsolved, no_cap, jnp.array(True), solves=jnp.array(0))
    return jax.lax.while_loop(lambda last: last.unfinished, solve, start)
