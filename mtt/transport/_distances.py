"""The distances that users call."""

import functools
from typing import Literal, overload

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from mtt._util.checks import as_key, check_counts, check_positive, is_traced
from mtt.measure import Measure
from mtt.measure._frame import positive
from mtt.measure._measure import check_measure
from mtt.transport._costs import power, relative_power, rescaled
from mtt.transport._exact import exact_wasserstein
from mtt.transport._line import line_distance
from mtt.transport._matrix import (
    Columns,
    Flag,
    Matrix,
    Rows,
    Scalar,
    block_size,
    cost_matrix,
    largest_cost,
)
from mtt.transport._plan import Solution, envelope, transport_cost
from mtt.transport._sinkhorn import certified, entropic, symmetric
from mtt.transport._warning import warn_unless

Flagged = tuple[Scalar, Flag]
_ACCURACY = 0.019  # the relative error that `wasserstein` certifies
_MISPLACED = 1e-3  # the share of the mass that the divergence's plans may misplace


def _check(mu: Measure, nu: Measure, p: float) -> None:
    check_measure(mu)
    check_measure(nu, "nu")
    if mu.dim != nu.dim:
        raise ValueError(f"mu and nu must lie in the same space, got {mu} and {nu}.")
    check_order(p)


def check_order(p: float) -> None:
    """Refuse a p for which W_p is not defined here."""
    if is_traced(p):
        raise ValueError("p must be a Python number. Under jit, pass static_argnames='p'.")
    check_positive(p=p)
    if p < 1:
        raise ValueError(f"W_p is a distance for p ≥ 1, got p = {p}.")


@overload
def wasserstein(
    mu: Measure,
    nu: Measure,
    p: float = ...,
    *,
    exact: bool = ...,
    max_iterations: int = ...,
    return_converged: Literal[False] = ...,
) -> Scalar: ...
@overload
def wasserstein(
    mu: Measure,
    nu: Measure,
    p: float = ...,
    *,
    exact: bool = ...,
    max_iterations: int = ...,
    return_converged: Literal[True],
) -> Flagged: ...
def wasserstein(
    mu: Measure,
    nu: Measure,
    p: float = 2,
    *,
    exact: bool = False,
    max_iterations: int = 30_000,
    return_converged: bool = False,
) -> Scalar | Flagged:
    """The Wasserstein distance W_p, not its power.

    In one dimension it is exact, by sorting. Otherwise ott-jax's Sinkhorn lowers ε until bounds
    from both sides put the value within 2%, and a `ConvergenceWarning` tells if they never do.
    It works under `jit` and `vmap`, and has first derivatives in points and weights. Sinkhorn's
    second derivatives hold the plan fixed, and so are not the true ones. For large measures, its
    memory is linear in their sizes.

    Args:
        mu: A measure.
        nu: A measure on the same space.
        p: The order, at least 1.
        exact: Whether to solve the linear program instead, with POT, on the host, in float64.
        max_iterations: The most Sinkhorn iterations.
        return_converged: Whether to return (value, converged) and never warn.

    >>> print(f"{mtt.wasserstein(mtt.Measure([[0, 0]]), mtt.Measure([[3, 4]])):.4f}")
    5.0000
    """
    _check(mu, nu, p)
    check_counts(max_iterations=max_iterations)
    if exact:
        value: Scalar = exact_wasserstein(mu, nu, p)  # pyright: ignore[reportAssignmentType]
        if return_converged:
            return value, jnp.array(True)
        return value
    value, converged = _wasserstein(mu, nu, float(p), max_iterations)
    if return_converged:
        return value, converged
    if mu.dim > 1:
        warn_unless(
            converged,
            f"wasserstein did not converge in {max_iterations} iterations, or within the "
            "precision of its floats, so it may be more than 2% off. Raise max_iterations, or "
            "pass exact=True.",
        )
    return value


@functools.partial(jax.jit, static_argnums=(2, 3))
def _wasserstein(mu: Measure, nu: Measure, p: float, max_iterations: int) -> Flagged:
    """W_p = (min ⟨P, C⟩)^(1/p), for C = |x − y|^p."""
    x, a, y, b, unit, gap = rescaled(mu, nu, centre_each=p == 2 and mu.dim > 1)
    if mu.dim == 1:
        return unit * line_distance(x[:, 0], a, y[:, 0], b, p), jnp.array(True)

    block = block_size(mu.size, nu.size)
    top = positive(largest_cost(cost_matrix(x, y, block), a, b))
    costs = cost_matrix(x, y, block, scale=top, exponent=p / 2)
    solution = certified(
        costs,
        a,
        b,
        offset=gap / top,
        tolerance=1 - (1 + _ACCURACY) ** -p,
        resolution=(10 * float(jnp.finfo(x.dtype).eps)) ** p,  # the cost of a rounding error
        max_iterations=max_iterations,
    )
    spent = transport_cost(solution, costs, a, b)
    total = envelope(spent, solution, spent, a, b)
    converged = solution.converged | ~jnp.isfinite(total)
    if p == 2:
        return unit * power(gap + top * total, 0.5), converged
    return unit * (jnp.sqrt(top) * power(total, 1 / p)), converged


@overload
def sinkhorn_divergence(
    mu: Measure,
    nu: Measure,
    *,
    relative_epsilon: float = ...,
    max_iterations: int = ...,
    return_converged: Literal[False] = ...,
) -> Scalar: ...
@overload
def sinkhorn_divergence(
    mu: Measure,
    nu: Measure,
    *,
    relative_epsilon: float = ...,
    max_iterations: int = ...,
    return_converged: Literal[True],
) -> Flagged: ...
def sinkhorn_divergence(
    mu: Measure,
    nu: Measure,
    *,
    relative_epsilon: float = 0.01,
    max_iterations: int = 10_000,
    return_converged: bool = False,
) -> Scalar | Flagged:
    """OT_ε(μ, ν) − ½ OT_ε(μ, μ) − ½ OT_ε(ν, ν) for the cost |x − y|²: a smooth loss near W₂².

    It is zero for equal measures, and tends to underestimate W₂². It works under `jit` and
    `vmap`, and has first derivatives in points and weights. Its second derivatives hold the plans
    fixed, and so are not the true ones. For large measures, memory is linear in their sizes.

    Args:
        mu: A measure.
        nu: A measure on the same space.
        relative_epsilon: ε, as a share of the sum of the two measures' total variances.
        max_iterations: The most Sinkhorn iterations.
        return_converged: Whether to return (value, converged) and never warn.

    >>> mu = mtt.Measure([[0, 0], [1, 1]])
    >>> print(f"{mtt.sinkhorn_divergence(mu, mu.push(lambda y: y + 2)):.4f}")
    8.0000
    """
    _check(mu, nu, 2)
    check_positive(relative_epsilon=relative_epsilon)
    check_counts(max_iterations=max_iterations)
    value, converged = _divergence(mu, nu, relative_epsilon, max_iterations)
    if return_converged:
        return value, converged
    warn_unless(
        converged,
        f"sinkhorn_divergence did not converge in {max_iterations} iterations. "
        "Raise max_iterations or relative_epsilon.",
    )
    return value


@functools.partial(jax.jit, static_argnums=3)
def _divergence(mu: Measure, nu: Measure, relative_epsilon: Scalar, max_iterations: int) -> Flagged:
    x, a, y, b, unit, gap = rescaled(mu, nu, centre_each=True)
    # Dividing the cost by the variance, in place of scaling ε, keeps the gradient exact.
    variance = positive(a @ (x**2).sum(-1) + b @ (y**2).sum(-1))
    epsilon = jax.lax.stop_gradient(jnp.asarray(relative_epsilon, x.dtype))

    def between(x: Float[Array, "n d"], a: Rows, y: Float[Array, "m d"], b: Columns) -> Flagged:
        costs = cost_matrix(x, y, block_size(len(x), len(y)), variance)
        solution = entropic(costs, a, b, epsilon, _MISPLACED, max_iterations)
        return _dual_value(solution, costs, a, b), solution.converged

    def within(x: Float[Array, "n d"], a: Rows) -> Flagged:
        costs = cost_matrix(x, x, block_size(len(x), len(x)), variance)
        solution = symmetric(costs, a, epsilon, _MISPLACED)
        return _dual_value(solution, costs, a, a), solution.converged

    ot_xy, xy_converged = between(x, a, y, b)
    ot_xx, xx_converged = within(x, a)
    ot_yy, yy_converged = within(y, b)
    divergence = ot_xy - (ot_xx + ot_yy) / 2

    # Rounding can leave it just below 0. Lift the value there, and keep the gradient.
    divergence += jax.lax.stop_gradient(jnp.maximum(-divergence, 0))
    value = unit * (unit * (gap + variance * divergence))
    converged = jnp.stack([xy_converged, xx_converged, yy_converged]).all()
    return value, converged | ~jnp.isfinite(divergence)


def _dual_value(solution: Solution, costs: Matrix, a: Rows, b: Columns) -> Scalar:
    """OT_ε = ⟨f, a⟩ + ⟨g, b⟩."""
    value = solution.f @ a + solution.g @ b
    spent = transport_cost(solution, costs, a, b)
    return envelope(value, solution, spent, a, b)


def sliced_wasserstein(
    mu: Measure,
    nu: Measure,
    p: float = 2,
    *,
    directions: int = 128,
    key: PRNGKeyArray | int | None = None,
) -> Scalar:
    """The p-th root of the mean of W_p^p over projections onto random lines.

    It costs a sort for each direction, and has derivatives in points and weights.

    Args:
        mu: A measure.
        nu: A measure on the same space.
        p: The order, at least 1.
        directions: The number of lines.
        key: A key or an integer, which draws the lines. The default is 0.

    >>> print(f"{mtt.sliced_wasserstein(mtt.Measure([[1]]), mtt.Measure([[3]])):.4f}")
    2.0000
    """
    _check(mu, nu, p)
    check_counts(directions=directions)
    key = as_key(0 if key is None else key, "key")
    lines = jax.random.normal(key, (directions, mu.dim))
    return _sliced(mu, nu, lines, float(p))


@functools.partial(jax.jit, static_argnums=3)
def _sliced(mu: Measure, nu: Measure, lines: Float[Array, "directions d"], p: float) -> Scalar:
    x, a, y, b, unit, _ = rescaled(mu, nu, centre_each=False)
    lines = (lines / jnp.linalg.norm(lines, axis=-1, keepdims=True)).astype(x.dtype)
    distances = jax.vmap(lambda line: line_distance(x @ line, a, y @ line, b, p))(lines)
    costs, top = relative_power(distances, p, jnp.array(True))
    return unit * top * power(costs.mean(), 1 / p)
