"""Sinkhorn's solution to within a share of the least cost, however small that cost is.

Floats cannot resolve costs far below the largest. If those turn out to decide the answer, another
pass solves with every move capped at a *reach*, just above the longest move so far. A cap can
only lower the least cost. So a plan that is optimal under it, and stays within it, is optimal.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from mtt.measure import positive
from mtt.transport._costs import distances_from
from mtt.transport._matrix import (
    Columns,
    Count,
    Flag,
    Matrix,
    Rows,
    Scalar,
    Stored,
    block_size,
    cost_matrix,
    largest_cost,
)
from mtt.transport._pair import Pair
from mtt.transport._plan import Solution, longest_move, transport_cost, unsolved
from mtt.transport._sinkhorn import Tolerance, certified, is_resolved

_MOST_PASSES = 12
_WIDEST = 2.0**120  # units: no coordinate may be larger, or its differences would overflow


class Problem(Protocol):
    """One pass. It minimises offset + ⟨plan, costs⟩, where no live cost is above 1."""

    @property
    def costs(self) -> Matrix: ...

    @property
    def offset(self) -> Scalar | float: ...

    def longest_move(self, solution: Solution) -> Scalar:
        """In the units of a reach."""
        ...


class CappedDistances(NamedTuple):
    """The costs |x − y|^p, as shares of top^(p / 2). `pair` is the `given` one in other units."""

    given: Pair
    pair: Pair
    costs: Matrix
    top: Scalar

    @staticmethod
    def within(reach: Scalar, given: Pair, p: float, centre: bool) -> "CappedDistances":
        first = jnp.isinf(reach)
        length = jnp.where(first, given.radius, jnp.maximum(reach, given.radius / _WIDEST))
        pair = given.in_units_of(length)
        if centre:
            pair = pair.centred(only_if=first)
        x, a, y, b, unit, _ = pair
        block = block_size(len(x), len(y))
        top = jnp.where(first, largest_cost(cost_matrix(x, y, block), a, b), (reach / unit) ** 2)
        top = positive(top)
        cap = jnp.where(first, jnp.inf, 1)
        return CappedDistances(given, pair, cost_matrix(x, y, block, top, p / 2, cap), top)

    @property
    def offset(self) -> Scalar:
        return self.pair.gap / self.top

    def longest_move(self, solution: Solution) -> Scalar:
        x, a, y, b, _, _ = self.given
        centring = self.pair.unit * jnp.sqrt(self.pair.gap)
        return longest_move(solution, a, b, x, lambda x: distances_from(x, y.T)) + centring


class CappedTable(NamedTuple):
    """Any `given` costs that are not negative, as shares of `top`. A move's length is its cost."""

    given: Stored
    a: Rows
    b: Columns
    top: Scalar

    @staticmethod
    def within(reach: Scalar, given: Stored, a: Rows, b: Columns) -> "CappedTable":
        top = jnp.minimum(reach, largest_cost(given, a, b))
        return CappedTable(given, a, b, positive(top))

    @property
    def costs(self) -> Stored:
        shares = jnp.minimum(self.given.cost / self.top, 1)
        return Stored(shares, shares)

    @property
    def offset(self) -> float:
        return 0.0

    def longest_move(self, solution: Solution) -> Scalar:
        return longest_move(solution, self.a, self.b, self.given.cost, lambda costs: costs)


class Pass(NamedTuple):
    """A solution of the problem within `reach`."""

    reach: Scalar  # infinite in the first pass
    solution: Solution
    next_reach: Scalar
    again: Flag
    number: Count


def last_pass(
    within: Callable[[Scalar], Problem],
    a: Rows,
    b: Columns,
    p: float,
    tolerance: Tolerance,
    max_iterations: int,
) -> Pass:
    """Narrow the reach until a solution is certified. A move costs its length to the power p."""

    def solve(last: Pass) -> Pass:
        reach = last.next_reach
        problem = within(reach)
        solution = certified(problem.costs, a, b, problem.offset, tolerance, max_iterations)
        total = problem.offset + transport_cost(solution, problem.costs, a, b)
        resolved = is_resolved(total, tolerance.cost)

        settled = resolved & jnp.isinf(reach)
        longest = jax.lax.cond(
            settled, lambda: jnp.ones_like(reach), lambda: problem.longest_move(solution)
        )
        right = settled | (longest == 0) | (resolved & (longest < reach))
        next_reach = 2 ** (1 / p) * longest
        narrows = next_reach < 0.99 * reach
        again = solution.converged & ~right & narrows & (last.number < _MOST_PASSES)
        solution = solution._replace(converged=solution.converged & right)
        return Pass(reach, solution, next_reach, again, last.number + 1)

    unbounded = jnp.full((), jnp.inf, a.dtype)
    blank = unsolved(within(unbounded).costs, a, b, unbounded)
    start = Pass(unbounded, blank, unbounded, again=jnp.array(True), number=jnp.array(1))
    return jax.lax.while_loop(lambda last: last.again, solve, start)
