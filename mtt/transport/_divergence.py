"""The Sinkhorn divergence, OT_ε(μ, ν) − ½ OT_ε(μ, μ) − ½ OT_ε(ν, ν)."""

import functools
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt._jax import quick_if_small, unrounded
from mtt.measure import Measure, positive
from mtt.transport._costs import distances_from
from mtt.transport._matrix import Columns, Flag, Matrix, Rows, Scalar, block_size, cost_matrix
from mtt.transport._pair import Pair
from mtt.transport._plan import Solution, envelope, transport_cost
from mtt.transport._sinkhorn import entropic, symmetric
from mtt.transport._warning import FOR_HIGHER_DERIVATIVES

_MISPLACED = 1e-3  # the share of the mass that the plans may misplace
_LEAST_RESOLVED = 100  # last digits of the three terms, which leaves 2% for their rounding
_SHORT = 0.02  # of √ε
_SHARP = 1e-6  # of the mass: a plan that moves less leaves each atom to itself


@functools.partial(quick_if_small, static_argnums=3)
@unrounded
def divergence(
    mu: Measure, nu: Measure, relative_epsilon: Scalar | float, max_iterations: int
) -> tuple[Scalar, Flag]:
    """Its value, and whether that can be trusted."""
    given = _first_order(Pair.of(mu, nu)).ordered()
    x, a, y, b, unit, gap = given.in_units_of(given.radius).centred()
    # Dividing the cost by the variance, in place of scaling ε, keeps the gradient exact.
    variance = positive(_variance(x, a) + _variance(y, b))
    epsilon = jax.lax.stop_gradient(jnp.asarray(relative_epsilon, x.dtype))

    def costs(x: Float[Array, "n d"], y: Float[Array, "m d"]) -> Matrix:
        return cost_matrix(x, y, block_size(len(x), len(y)), variance)

    xy, xx, yy = costs(x, y), costs(x, x), costs(y, y)
    between = entropic(xy, a, b, epsilon, _MISPLACED, max_iterations, offset=gap / variance)
    within_mu = symmetric(xx, a, epsilon, _MISPLACED)
    within_nu = symmetric(yy, b, epsilon, _MISPLACED)
    ot_xy, spent_xy = _value_and_cost(between, xy, a, b)
    ot_xx, _ = _value_and_cost(within_mu, xx, a, a)
    ot_yy, _ = _value_and_cost(within_nu, yy, b, b)
    difference = ot_xy - (ot_xx + ot_yy) / 2

    # Nearly equal measures give a difference that is mostly rounding. That hides something only if
    # far atoms have made ε so large that the others blur into one point.
    rounding = jnp.finfo(x.dtype).eps * (ot_xy + epsilon)
    equal = _are_equal(given)
    resolved = equal | (gap / variance + difference >= _LEAST_RESOLVED * rounding)
    blur = unit * jnp.sqrt(epsilon * variance)

    def moves() -> _Moves:
        both = _moves(within_mu, given.x, a, blur), _moves(within_nu, given.y, b, blur)
        return jax.tree.map(jnp.add, *both)

    unexamined = _Moves(jnp.zeros_like(blur), jnp.ones_like(blur))
    short, moved = jax.lax.cond(resolved, lambda: unexamined, moves)
    hidden = short > moved / 4

    # If no atom blurs into another, the entropies cancel, and the plan's cost is all that is left.
    mended = jnp.where(moved < _SHARP, spent_xy, jnp.maximum(difference, 0))
    mended = jnp.where(equal, 0, mended)
    difference = jax.lax.stop_gradient(mended) + (difference - jax.lax.stop_gradient(difference))
    value = unit * (unit * (gap + variance * difference))
    converged = between.converged & within_mu.converged & within_nu.converged & ~hidden
    return value, converged | ~jnp.isfinite(difference)


@jax.custom_jvp
def _first_order(pair: Pair) -> Pair:
    """The identity, with one derivative. A second one would hold the plans fixed, and be wrong."""
    return pair


@_first_order.defjvp
def _first_order_jvp(primals: tuple[Pair], tangents: tuple[Pair]) -> tuple[Pair, Pair]:
    return _no_derivative(*primals), tangents[0]


@jax.custom_jvp
def _no_derivative(pair: Pair) -> Pair:
    return pair


@_no_derivative.defjvp
def _refuse(primals: tuple[Pair], tangents: tuple[Pair]) -> NoReturn:
    raise ValueError(f"sinkhorn_divergence has first derivatives only. {FOR_HIGHER_DERIVATIVES}")


def _variance(x: Float[Array, "n d"], a: Rows) -> Scalar:
    return a @ ((x - a @ x) ** 2).sum(-1)


def _value_and_cost(
    solution: Solution, costs: Matrix, a: Rows, b: Columns
) -> tuple[Scalar, Scalar]:
    """OT_ε = ⟨f, a⟩ + ⟨g, b⟩, and ⟨plan, cost⟩."""
    value = solution.f @ a + solution.g @ b
    spent = transport_cost(solution, costs, a, b)
    return envelope(value, solution, spent, a, b), spent


def _are_equal(ordered: Pair) -> Flag:
    x, a, y, b, _, _ = ordered
    size = min(len(a), len(b))  # the dead atoms come last
    same_points = (x[:size] == y[:size]).all(-1) | (a[:size] == 0)
    return (same_points & (a[:size] == b[:size])).all()


class _Moves(NamedTuple):
    """The mass that goes far less than the blur √ε, among that which moves at all."""

    short: Scalar
    moved: Scalar


def _moves(within: Solution, x: Float[Array, "n d"], a: Rows, blur: Scalar) -> _Moves:
    """Those of the plan from a measure to itself."""
    x, a, blur = jax.lax.stop_gradient((x, a, blur))
    coordinates = x.T

    def row(cost: Rows, reduced: Rows, point: Float[Array, " d"], mass: Scalar) -> _Moves:
        distances = distances_from(point, coordinates)
        moved = jnp.where(distances > 0, within.plan(reduced, mass, a), 0)
        return _Moves(moved @ (distances < _SHORT * blur), moved.sum())

    return jax.tree.map(jnp.sum, within.costs.rows(row, x, a))
