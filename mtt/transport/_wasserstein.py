"""W_p above one dimension, by Sinkhorn.

Floats cannot resolve costs far below the largest. If those turn out to decide the answer, another
pass solves with every distance capped at a *reach*, just above the longest move so far. A cap can
only lower the least cost. So a plan that is optimal under it, and stays within it, is optimal.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from mtt._jax.compiling import quick_if_small
from mtt._jax.precision import unrounded
from mtt.measure import Measure
from mtt.measure._rounding import positive
from mtt.transport._costs import power
from mtt.transport._matrix import (
    Count,
    Flag,
    Matrix,
    Scalar,
    Stored,
    block_size,
    cost_matrix,
    largest_cost,
)
from mtt.transport._pair import Pair
from mtt.transport._plan import Solution, envelope, longest_move, transport_cost, unsolved
from mtt.transport._sinkhorn import certified, is_resolved, sharpened

_ACCURACY = 0.019  # the relative error that is certified
_MOST_PASSES = 12
_WIDEST = 2.0**120  # units: no coordinate may be larger, or its differences would overflow
_MOST_SHARPENED = 2**16  # entries of the plan


class _Problem(NamedTuple):
    """The costs of one pass, as shares of `top`."""

    pair: Pair
    costs: Matrix
    top: Scalar

    @property
    def offset(self) -> Scalar:
        return self.pair.gap / self.top


class _Pass(NamedTuple):
    reach: Scalar  # infinite in the first pass
    solution: Solution
    next_reach: Scalar
    again: Flag
    number: Count


@functools.partial(quick_if_small, static_argnums=(2, 3))
@unrounded
def by_sinkhorn(mu: Measure, nu: Measure, p: float, max_iterations: int) -> tuple[Scalar, Flag]:
    """W_p = (min ⟨P, C⟩)^(1/p) for C = |x − y|^p, and whether it is certified."""
    pair = Pair.of(mu, nu).ordered()
    last = _passes(jax.lax.stop_gradient(pair), p, max_iterations)
    value = _value(p, pair, last)
    return value, last.solution.converged | ~jnp.isfinite(value)


def _problem(pair: Pair, reach: Scalar, p: float) -> _Problem:
    first = jnp.isinf(reach)
    length = jnp.where(first, pair.radius, jnp.maximum(reach, pair.radius / _WIDEST))
    pair = pair.in_units_of(length)
    if p == 2:
        pair = pair.centred(only_if=first)
    x, a, y, b, unit, _ = pair
    block = block_size(len(x), len(y))
    top = jnp.where(first, largest_cost(cost_matrix(x, y, block), a, b), (reach / unit) ** 2)
    top = positive(top)
    cap = jnp.where(first, jnp.inf, 1)
    return _Problem(pair, cost_matrix(x, y, block, top, p / 2, cap), top)


def _passes(pair: Pair, p: float, max_iterations: int) -> _Pass:
    tolerance = 1 - (1 + _ACCURACY) ** -p
    a, b = pair.a, pair.b

    def solve(last: _Pass) -> _Pass:
        reach = last.next_reach
        problem = _problem(pair, reach, p)
        solution = certified(problem.costs, a, b, problem.offset, tolerance, max_iterations)
        total = problem.offset + transport_cost(solution, problem.costs, a, b)
        resolved = is_resolved(total, tolerance)

        def longest_distance() -> Scalar:
            centring = problem.pair.unit * jnp.sqrt(problem.pair.gap)
            return longest_move(solution, pair) + centring

        settled = resolved & jnp.isinf(reach)
        longest = jax.lax.cond(settled, lambda: jnp.ones_like(reach), longest_distance)
        right = settled | (longest == 0) | (resolved & (longest < reach))
        next_reach = 2 ** (1 / p) * longest
        narrows = next_reach < 0.99 * reach
        again = solution.converged & ~right & narrows & (last.number < _MOST_PASSES)
        solution = solution._replace(converged=solution.converged & right)
        return _Pass(reach, solution, next_reach, again, last.number + 1)

    unbounded = jnp.full_like(pair.unit, jnp.inf)
    blank = unsolved(_problem(pair, unbounded, p).costs, a, b, unbounded)
    start = _Pass(unbounded, blank, unbounded, again=jnp.array(True), number=jnp.array(1))
    return jax.lax.while_loop(lambda last: last.again, solve, start)


def _distance(p: float, pair: Pair, last: _Pass) -> Scalar:
    """The distance that the last plan gives, with the gradient of an optimum."""
    pair, costs, top = _problem(pair, last.reach, p)
    spent = transport_cost(last.solution, costs, pair.a, pair.b)
    total = envelope(spent, last.solution, spent, pair.a, pair.b)
    total *= (last.next_reach != 0) | jnp.isnan(total)  # if no atom moves, the rest is blur
    if p == 2:
        return pair.unit * power(pair.gap + top * total, 0.5)
    return pair.unit * (jnp.sqrt(top) * power(total, 1 / p))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _value(p: float, pair: Pair, last: _Pass) -> Scalar:
    return _distance(p, pair, last)


@_value.defjvp
@unrounded
def _value_jvp(
    p: float, primals: tuple[Pair, _Pass], tangents: tuple[Pair, _Pass]
) -> tuple[Scalar, Scalar]:
    """A plan whose cost is within 2% can still blend unlike matchings, so sharpen a small one."""
    pair, last = primals
    value = _value(p, pair, last)
    costs = last.solution.costs
    if isinstance(costs, Stored) and costs.cost.size <= _MOST_SHARPENED:
        last = last._replace(solution=sharpened(last.solution, pair.a, pair.b))
    _, change = jax.jvp(lambda pair: _distance(p, pair, last), (pair,), (tangents[0],))
    return value, change
