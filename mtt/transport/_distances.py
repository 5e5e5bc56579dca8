"""The distances that users call."""

import functools
from typing import Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from mtt._jax import quick_if_small, unrounded
from mtt._util import as_key, check_counts, check_positive, is_eager, is_traced, placed_like
from mtt.measure import Measure
from mtt.transport._by_sinkhorn import sinkhorn_distance
from mtt.transport._costs import power, relative_power
from mtt.transport._divergence import divergence
from mtt.transport._exact import Cloud, check_pot, checked_cloud, exact_distance, is_plain_call
from mtt.transport._line import line_distance, projected
from mtt.transport._matrix import Flag, Scalar
from mtt.transport._pair import Pair, check_pair, padded_pair
from mtt.transport._warning import trusted, warn_if_pairs_are_slow
from mtt.transport._wasserstein import Solver, traced_distance

Flagged = tuple[Scalar, Flag]

_PASSES = 30  # over all pairs of atoms, which an easy problem takes


def _check(mu: Measure, nu: Measure, p: float) -> None:
    check_pair(mu, nu)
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
    exact: bool | None = ...,
    max_iterations: int = ...,
    return_converged: Literal[False] = ...,
) -> Scalar: ...
@overload
def wasserstein(
    mu: Measure,
    nu: Measure,
    p: float = ...,
    *,
    exact: bool | None = ...,
    max_iterations: int = ...,
    return_converged: Literal[True],
) -> Flagged: ...
def wasserstein(
    mu: Measure,
    nu: Measure,
    p: float = 2,
    *,
    exact: bool | None = None,
    max_iterations: int = 30_000,
    return_converged: bool = False,
) -> Scalar | Flagged:
    """The Wasserstein distance W_p = (min ∫ |x − y|^p dP)^(1/p), over the plans P from μ to ν.

    On a line it is exact, by sorting. In more dimensions, a CPU solves the linear program with POT,
    also under `jit`, `vmap` and `grad`. Accelerators, exports and measures of more than 32,768
    atoms in all use ott-jax's Sinkhorn, which lowers ε until bounds from both sides put the value
    within 2%. If they never do, it gives a `ConvergenceWarning`, or NaN under your own `jit`.

    Its gradient in points and weights is that of the optimal plan. Where no solver can give that
    to within 2%, it is refused, and `sinkhorn_divergence` is the loss to use. Above one dimension
    it has no second derivatives.

    Args:
        mu: A measure.
        nu: A measure on the same space.
        p: The order, at least 1.
        exact: `True` always uses POT, and outside a transformation returns a float64. `False`
            always uses Sinkhorn above one dimension, and never calls the host. `None` chooses.
        max_iterations: The most Sinkhorn iterations.
        return_converged: Whether to return (value, converged) and never warn.

    >>> import mtt
    >>> print(f"{mtt.wasserstein(mtt.Measure([[0, 0]]), mtt.Measure([[3, 4]])):.4f}")
    5.0000
    """
    _check(mu, nu, p)
    check_counts(max_iterations=max_iterations)
    if mu.dim > 1:
        warn_if_pairs_are_slow("wasserstein", mu, nu, _PASSES)
    if exact:
        check_pot()
    value, converged = _solve(Solver(float(p), exact, max_iterations), mu, nu)
    if return_converged:
        return value, jnp.asarray(converged)
    if converged is True:
        return value
    return trusted(
        value,
        jnp.asarray(converged),
        f"wasserstein did not converge in {max_iterations} iterations, or within the precision of "
        "its floats, so it or its gradient may be more than 2% off. Raise max_iterations, pass "
        "exact=True, or train on sinkhorn_divergence.",
    )


def _solve(solver: Solver, mu: Measure, nu: Measure) -> tuple[Scalar, Flag | bool]:
    """W_p by the solver that suits the call, and whether it converged."""
    if solver.exact and not is_traced(mu, nu):
        value = exact_distance(checked_cloud(mu, "mu"), checked_cloud(nu, "nu"), solver.p)
        return value, True  # pyright: ignore[reportReturnType]
    is_plain = is_plain_call(mu, nu)
    may_use_pot = is_plain and solver.prefers_simplex(mu.size, nu.size)
    if may_use_pot and jax.default_backend() == "cpu":
        return _by_pot(mu, nu, solver.p), True
    if mu.dim == 1:
        return _on_a_line(*padded_pair(mu, nu), solver.p), True
    if not is_plain:
        return traced_distance(solver, mu, nu)
    value, converged = sinkhorn_distance(*padded_pair(mu, nu), solver.p, solver.max_iterations)
    if may_use_pot and not converged:
        return _by_pot(mu, nu, solver.p), True
    return value, converged


def _by_pot(mu: Measure, nu: Measure, p: float) -> Scalar:
    """The exact value, as an array like those that the other solvers return."""
    source, target = Cloud.of(mu.points, mu.weights), Cloud.of(nu.points, nu.weights)
    dtype = jnp.result_type(mu.points, nu.points, jnp.float32)
    value = np.asarray(exact_distance(source, target, p), dtype)
    return placed_like(mu.points, value) if is_eager(mu) else jnp.asarray(value)


@functools.partial(quick_if_small, static_argnums=2)
@unrounded
def _on_a_line(mu: Measure, nu: Measure, p: float) -> Scalar:
    x, a, y, b, unit, _ = Pair.of(mu, nu).with_headroom()
    return unit * line_distance(x, a, y, b, p)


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
    `vmap`, and has first derivatives in points and weights, but no second ones. For large measures,
    memory is linear in their sizes. If it does not converge, it gives a `ConvergenceWarning`, or
    NaN under your own `jit`.

    Args:
        mu: A measure.
        nu: A measure on the same space.
        relative_epsilon: ε, as a share of the sum of the two measures' total variances.
        max_iterations: The most Sinkhorn iterations.
        return_converged: Whether to return (value, converged) and never warn.

    >>> import mtt
    >>> mu = mtt.Measure([[0, 0], [1, 1]])
    >>> print(f"{mtt.sinkhorn_divergence(mu, mu.push(lambda y: y + 2)):.4f}")
    8.0000
    """
    _check(mu, nu, 2)
    check_positive(relative_epsilon=relative_epsilon)
    check_counts(max_iterations=max_iterations)
    warn_if_pairs_are_slow("sinkhorn_divergence", mu, nu, _PASSES)
    value, converged = divergence(*padded_pair(mu, nu), relative_epsilon, max_iterations)
    if return_converged:
        return value, converged
    return trusted(
        value,
        converged,
        f"sinkhorn_divergence did not converge in {max_iterations} iterations, or within the "
        "precision of its floats. Raise max_iterations or relative_epsilon, or remove any far "
        "atoms, such as codes for a missing value.",
    )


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

    >>> import mtt
    >>> print(f"{mtt.sliced_wasserstein(mtt.Measure([[1]]), mtt.Measure([[3]])):.4f}")
    2.0000
    """
    _check(mu, nu, p)
    check_counts(directions=directions)
    key = as_key(0 if key is None else key, "key")
    lines = jax.random.normal(key, (directions, mu.dim))
    return _sliced(*padded_pair(mu, nu), lines, float(p))


@functools.partial(quick_if_small, static_argnums=3)
@unrounded
def _sliced(mu: Measure, nu: Measure, lines: Float[Array, "directions d"], p: float) -> Scalar:
    x, a, y, b, unit, _ = Pair.of(mu, nu).with_headroom()
    lines = (lines / jnp.linalg.norm(lines, axis=-1, keepdims=True)).astype(x.dtype)

    def along(line: Float[Array, " d"]) -> Scalar:
        places = projected(jnp.r_[x, y], line)  # together, so that equal points round alike
        return line_distance(places[: len(x)], a, places[len(x) :], b, p)

    distances = jax.vmap(along)(lines)
    costs, top = relative_power(distances, p, jnp.array(True))
    return unit * top * power(costs.mean(), 1 / p)
