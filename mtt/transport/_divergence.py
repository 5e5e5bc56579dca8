"""The Sinkhorn divergence, OT_ε(μ, ν) − ½ OT_ε(μ, μ) − ½ OT_ε(ν, ν)."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt.measure import Measure
from mtt.measure._rounding import positive
from mtt.transport._costs import distances_from
from mtt.transport._matrix import Columns, Flag, Matrix, Rows, Scalar, block_size, cost_matrix
from mtt.transport._pair import Pair
from mtt.transport._plan import Solution, envelope, transport_cost
from mtt.transport._sinkhorn import entropic, symmetric

_MISPLACED = 1e-3  # the share of the mass that the plans may misplace
_LEAST_RESOLVED = 100  # last digits of the three terms, which leaves 2% for their rounding
_SHORT = 0.02  # of √ε


@functools.partial(jax.jit, static_argnums=3)
def divergence(
    mu: Measure, nu: Measure, relative_epsilon: Scalar, max_iterations: int
) -> tuple[Scalar, Flag]:
    """Its value, and whether that can be trusted."""
    given = Pair.of(mu, nu).ordered()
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
    ot_xy = _dual_value(between, xy, a, b)
    ot_xx = _dual_value(within_mu, xx, a, a)
    ot_yy = _dual_value(within_nu, yy, b, b)
    difference = ot_xy - (ot_xx + ot_yy) / 2

    # Rounding can leave it below 0, or above for equal measures. Mend the value, keep the gradient.
    equal = _are_equal(given)
    excess = jnp.where(equal, difference, jnp.minimum(difference, 0))
    difference -= jax.lax.stop_gradient(excess)
    value = unit * (unit * (gap + variance * difference))

    # Any nearly equal measures give a value that is mostly rounding. That hides a real difference
    # only if far atoms have made ε so large that the others look like one point.
    rounding = jnp.finfo(x.dtype).eps * (ot_xy + epsilon)
    resolved = equal | (gap / variance + difference >= _LEAST_RESOLVED * rounding)
    blur = unit * jnp.sqrt(epsilon * variance)
    operands = jax.lax.stop_gradient((between, given, blur))
    hidden = jax.lax.cond(resolved, lambda *_: jnp.array(False), _moves_are_short, *operands)
    converged = between.converged & within_mu.converged & within_nu.converged & ~hidden
    return value, converged | ~jnp.isfinite(difference)


def _variance(x: Float[Array, "n d"], a: Rows) -> Scalar:
    return a @ ((x - a @ x) ** 2).sum(-1)


def _dual_value(solution: Solution, costs: Matrix, a: Rows, b: Columns) -> Scalar:
    """OT_ε = ⟨f, a⟩ + ⟨g, b⟩."""
    value = solution.f @ a + solution.g @ b
    spent = transport_cost(solution, costs, a, b)
    return envelope(value, solution, spent, a, b)


def _are_equal(ordered: Pair) -> Flag:
    x, a, y, b, _, _ = ordered
    size = min(len(a), len(b))  # the dead atoms come last
    same_points = (x[:size] == y[:size]).all(-1) | (a[:size] == 0)
    return (same_points & (a[:size] == b[:size])).all()


def _moves_are_short(solution: Solution, pair: Pair, blur: Scalar) -> Flag:
    """Whether a quarter of the mass that moves at all goes far less than the blur √ε."""
    coordinates = pair.y.T

    def row(
        cost: Columns, reduced: Columns, x: Float[Array, " d"], mass: Scalar
    ) -> tuple[Scalar, Scalar]:
        distances = distances_from(x, coordinates)
        moved = jnp.where(distances > 0, solution.plan(reduced, mass, pair.b), 0)
        return moved @ (distances < _SHORT * blur), moved.sum()

    short, moved = solution.costs.rows(row, pair.x, pair.a)
    return short.sum() > moved.sum() / 4
