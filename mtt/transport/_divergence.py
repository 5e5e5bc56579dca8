"""The Sinkhorn divergence."""

from typing import Literal, NamedTuple, NoReturn, overload

import jax
import jax.numpy as jnp

from mtt._jax import highest_precision, with_derivative_of
from mtt._util import check_counts, check_positive, float_array
from mtt.measure import Geometry, Measure, Period, positive
from mtt.transport._convergence import FOR_HIGHER_DERIVATIVES, warn_if_pairs_are_slow, warn_or_nan
from mtt.transport._costs import (
    Columns,
    Flag,
    Point,
    Points,
    Rows,
    Scalar,
    distances_from,
    jit_solver,
)
from mtt.transport._geodesic import flat_places_in
from mtt.transport._pair import Pair
from mtt.transport._sinkhorn._annealing import solve_at_epsilon
from mtt.transport._sinkhorn._cost_matrix import CostMatrix, cost_matrix
from mtt.transport._sinkhorn._duality import Solution, envelope, transport_cost
from mtt.transport._sinkhorn._iteration import solve_symmetric

_MASS_TOLERANCE = 1e-3  # the share of the mass that the plans may misplace
_LEAST_RESOLVED = 100  # times the rounding of the three terms, which leaves an error of 2% at most
_SHORT_MOVE = 0.02  # times √ε
_SHARP = 1e-6  # a plan from μ to μ that moves less mass than this leaves each atom to itself


@overload
def sinkhorn_divergence(
    mu: Measure,
    nu: Measure,
    *,
    relative_epsilon: float = ...,
    space: int | None = ...,
    period: Period = ...,
    sphere: bool = ...,
    max_iterations: int = ...,
    return_converged: Literal[False] = ...,
) -> Scalar: ...
@overload
def sinkhorn_divergence(
    mu: Measure,
    nu: Measure,
    *,
    relative_epsilon: float = ...,
    space: int | None = ...,
    period: Period = ...,
    sphere: bool = ...,
    max_iterations: int = ...,
    return_converged: Literal[True],
) -> tuple[Scalar, Flag]: ...
def sinkhorn_divergence(
    mu: Measure,
    nu: Measure,
    *,
    relative_epsilon: float = 0.01,
    space: int | None = None,
    period: Period = None,
    sphere: bool = False,
    max_iterations: int = 10_000,
    return_converged: bool = False,
) -> Scalar | tuple[Scalar, Flag]:
    """Compute the Sinkhorn divergence, a smooth approximation of W₂² for use as a loss.

        S(μ, ν) = OT_ε(μ, ν) − ½ OT_ε(μ, μ) − ½ OT_ε(ν, ν)

    OT_ε is the entropic transport cost for |x − y|². The two last terms remove its bias, so S is 0
    for equal measures. It tends to be below W₂². See Feydy et al., "Interpolating between Optimal
    Transport and MMD using Sinkhorn Divergences" (2019).

    It runs on any device under `jit` and `vmap`, and takes linear memory for large measures. It has
    first derivatives in the points and the weights, but no second ones. If it does not converge, it
    gives a `ConvergenceWarning`, or NaN under your own `jit`.

    On a torus or on the sphere, |x − y| is the length of the chord, as in `Geometry.embedded`.
    That keeps S positive, and is near the length of the shortest path for a short move.

    Args:
        mu: A measure.
        nu: A measure on the same space.
        relative_epsilon: ε, as a share of the sum of the two measures' total variances. A smaller
            one comes closer to W₂², and takes more iterations.
        space: How many leading coordinates are a point's place. Any others are ignored.
        period: The period of the places, if they lie on a torus. See `mtt.Geometry`.
        sphere: Whether the places are directions, on the unit sphere.
        max_iterations: The largest number of Sinkhorn iterations.
        return_converged: Whether to return a flag of convergence, in place of a warning or NaN.

    Returns:
        S, in the squared units of the points, or `(value, converged)` with `return_converged=True`.

    >>> import mtt
    >>> mu = mtt.Measure([[0, 0], [1, 1]])
    >>> print(f"{mtt.sinkhorn_divergence(mu, mu.push(lambda y: y + 2)):.4f}")
    8.0000
    """
    mu, nu = flat_places_in(Geometry(space, period, sphere), mu, nu)
    check_positive(relative_epsilon=relative_epsilon)
    check_counts(max_iterations=max_iterations)
    warn_if_pairs_are_slow("sinkhorn_divergence", mu, nu)
    epsilon = float_array(relative_epsilon, "relative_epsilon")  # traced, to share one program
    value, converged = _divergence(mu, nu, epsilon, max_iterations)
    if return_converged:
        return value, converged
    return warn_or_nan(
        value,
        converged,
        f"sinkhorn_divergence did not converge in {max_iterations} iterations, or within the "
        "precision of its floats. Raise max_iterations or relative_epsilon, or remove any far "
        "atoms, such as codes for a missing value.",
    )


@jit_solver
@highest_precision
def _divergence(
    mu: Measure, nu: Measure, relative_epsilon: Scalar, max_iterations: int
) -> tuple[Scalar, Flag]:
    """Return the divergence, and whether it both converged and stands out from rounding."""
    pair = _first_order(Pair.of(mu, nu)).ordered()
    x, a, y, b, unit, gap = pair.in_units_of(pair.radius).centred()
    # Dividing the cost by the variance, in place of scaling ε, keeps the gradient exact.
    variance = positive(_variance(x, a) + _variance(y, b))
    epsilon = jax.lax.stop_gradient(jnp.asarray(relative_epsilon, x.dtype))

    xy = cost_matrix(x, y, variance)
    xx = cost_matrix(x, x, variance)
    yy = cost_matrix(y, y, variance)
    between = solve_at_epsilon(xy, a, b, epsilon, _MASS_TOLERANCE, max_iterations, gap / variance)
    within_mu = solve_symmetric(xx, a, epsilon, _MASS_TOLERANCE)
    within_nu = solve_symmetric(yy, b, epsilon, _MASS_TOLERANCE)
    ot_xy, plan_cost = _value_and_cost(between, xy, a, b)
    ot_xx, _ = _value_and_cost(within_mu, xx, a, a)
    ot_yy, _ = _value_and_cost(within_nu, yy, b, b)
    difference = ot_xy - (ot_xx + ot_yy) / 2

    # Nearly equal measures give a difference that is mostly rounding. That hides something only if
    # far atoms have made ε so large that the others blur into one point.
    rounding = jnp.finfo(x.dtype).eps * (ot_xy + epsilon)
    equal = _are_equal(pair)
    resolved = equal | (gap / variance + difference >= _LEAST_RESOLVED * rounding)
    blur = unit * jnp.sqrt(epsilon * variance)

    def moves() -> _Moves:
        both = _moves_within(within_mu, pair.x, a, blur), _moves_within(within_nu, pair.y, b, blur)
        return jax.tree.map(jnp.add, *both)

    unexamined = _Moves(jnp.zeros_like(blur), jnp.ones_like(blur))
    short, moved = jax.lax.cond(resolved, lambda: unexamined, moves)
    hidden = short > moved / 4

    # If no atom blurs into another, the entropies cancel, and the plan's cost is all that is left.
    accurate = jnp.where(moved < _SHARP, plan_cost, jnp.maximum(difference, 0))
    accurate = jnp.where(equal, 0, accurate)
    difference = with_derivative_of(accurate, difference)
    value = unit * (unit * (gap + variance * difference))
    converged = between.converged & within_mu.converged & within_nu.converged & ~hidden
    return value, converged | ~jnp.isfinite(difference)


@jax.custom_jvp
def _first_order(pair: Pair) -> Pair:
    """Return the pair, but refuse a second derivative, which would wrongly hold the plans fixed."""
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


def _variance(x: Points, a: Rows) -> Scalar:
    return a @ ((x - a @ x) ** 2).sum(-1)


def _value_and_cost(
    solution: Solution, costs: CostMatrix, a: Rows, b: Columns
) -> tuple[Scalar, Scalar]:
    """Return OT_ε = ⟨f, a⟩ + ⟨g, b⟩ with its gradient, and the plan's cost ⟨P, C⟩."""
    value = solution.f @ a + solution.g @ b
    plan_cost = transport_cost(solution, costs, a, b)
    return envelope(value, solution, plan_cost, a, b), plan_cost


def _are_equal(ordered: Pair) -> Flag:
    """Return whether two measures whose atoms are sorted have the same live atoms."""
    x, a, y, b, _, _ = ordered
    size = min(len(a), len(b))  # the dead atoms come last
    same_points = (x[:size] == y[:size]).all(-1) | (a[:size] == 0)
    return (same_points & (a[:size] == b[:size])).all()


class _Moves(NamedTuple):
    """The mass that a plan moves at all, and the part of it that goes far less than √ε."""

    short: Scalar
    moved: Scalar


def _moves_within(within: Solution, x: Points, a: Rows, blur: Scalar) -> _Moves:
    """Measure the moves of the plan from a measure to itself, where `blur` is √ε."""
    x, a, blur = jax.lax.stop_gradient((x, a, blur))
    coordinates = x.T

    def row(cost: Rows, reduced: Rows, point: Point, mass: Scalar) -> _Moves:
        distances = distances_from(point, coordinates)
        moved = jnp.where(distances > 0, within.plan(reduced, mass, a), 0)
        return _Moves(moved @ (distances < _SHORT_MOVE * blur), moved.sum())

    return jax.tree.map(jnp.sum, within.costs.rows(row, x, a))
