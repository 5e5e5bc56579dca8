"""`wasserstein`: chooses between sorting, POT and Sinkhorn, also under `jit`, `vmap` and `grad`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal, NoReturn, overload

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from mtt._jax import call_either, highest_precision
from mtt._util import check_counts, is_eager, is_traced, placed_like
from mtt.measure import Geometry, Measure, Period, unchecked
from mtt.transport._convergence import FOR_HIGHER_DERIVATIVES, warn_if_pairs_are_slow, warn_or_nan
from mtt.transport._costs import Columns, Flag, Points, Rows, Scalar, jit_solver
from mtt.transport._exact import check_pot, is_affordable, is_plain_call
from mtt.transport._exact._distance import (
    HostMeasure,
    checked_on_host,
    exact_distance,
    exact_distance_and_gradient,
)
from mtt.transport._geodesic import places_in
from mtt.transport._geodesic_distance import geodesic_distance
from mtt.transport._line import line_distance
from mtt.transport._pair import Pair, check_order
from mtt.transport._sinkhorn._distance import (
    MOST_PAIRS_FOR_A_GRADIENT,
    sinkhorn_distance,
    sinkhorn_distance_and_gradient,
)


@overload
def wasserstein(
    mu: Measure,
    nu: Measure,
    p: float = ...,
    *,
    exact: bool | None = ...,
    space: int | None = ...,
    period: Period = ...,
    sphere: bool = ...,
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
    space: int | None = ...,
    period: Period = ...,
    sphere: bool = ...,
    max_iterations: int = ...,
    return_converged: Literal[True],
) -> tuple[Scalar, Flag]: ...
def wasserstein(
    mu: Measure,
    nu: Measure,
    p: float = 2,
    *,
    exact: bool | None = None,
    space: int | None = None,
    period: Period = None,
    sphere: bool = False,
    max_iterations: int = 30_000,
    return_converged: bool = False,
) -> Scalar | tuple[Scalar, Flag]:
    """Compute the Wasserstein distance between two measures.

        W_p(μ, ν) = (min ∫ |x − y|^p dP(x, y))^(1/p),        over the plans P from μ to ν

    It is the least mean distance over which mass must move to turn μ into ν. Use it to judge how
    close two measures are. As a training loss, `energy_distance` and `sinkhorn_divergence` are
    usually better. See Peyré and Cuturi, "Computational Optimal Transport" (2019).

    On a line it is exact, by sorting. In more dimensions POT solves the linear program, on a CPU
    also under `jit`, `vmap` and `grad`. Programs for accelerators, exports and measures of more
    than 32,768 atoms in all use ott-jax's Sinkhorn, which lowers ε until the duality gap puts the
    value within 2%. If it never does, the call gives a `ConvergenceWarning`, or NaN under your own
    `jit`.

    The gradient in the points and the weights is that of an optimal plan. Where no solver can give
    that to within 2%, it raises an error. Above one dimension there are no second derivatives.

    On a torus or on the sphere, |x − y| is the length of the shortest path. All n × m costs are
    then held, and the solver is that of `optimal_transport`: exact in a plain call, and Sinkhorn
    under a transformation. The gradient is that of its plan.

    Args:
        mu: A measure.
        nu: A measure on the same space.
        p: The order, at least 1.
        exact: `True` always uses POT, and outside a transformation returns a float64. `False`
            always uses Sinkhorn above one dimension, and never calls the host. `None` chooses.
        space: How many leading coordinates are a point's place. Any others are ignored.
        period: The period of the places, if they lie on a torus. See `mtt.Geometry`.
        sphere: Whether the places are directions, on the unit sphere.
        max_iterations: The largest number of Sinkhorn iterations.
        return_converged: Whether to return a flag of convergence, in place of a warning or NaN.

    Returns:
        W_p, in the units of the points, or `(value, converged)` with `return_converged=True`.

    >>> import mtt
    >>> print(f"{mtt.wasserstein(mtt.Measure([[0, 0]]), mtt.Measure([[3, 4]])):.4f}")
    5.0000
    """
    geometry = Geometry(space, period, sphere)
    mu, nu = places_in(geometry, mu, nu)
    check_order(p)
    check_counts(max_iterations=max_iterations)
    if mu.dim > 1 and not geometry.is_curved:
        warn_if_pairs_are_slow("wasserstein", mu, nu)
    if exact:
        check_pot()
    if geometry.is_curved:
        value, converged = geodesic_distance(geometry, mu, nu, float(p), exact, max_iterations)
    else:
        value, converged = _solve(_Solver(float(p), exact, max_iterations), mu, nu)
    if return_converged:
        return value, jnp.asarray(converged)
    if converged is True:
        return value
    return warn_or_nan(
        value,
        jnp.asarray(converged),
        f"wasserstein did not converge in {max_iterations} iterations, or within the precision of "
        "its floats, so it or its gradient may be more than 2% off. Raise max_iterations, pass "
        "exact=True, or train on sinkhorn_divergence.",
    )


def _solve(solver: "_Solver", mu: Measure, nu: Measure) -> tuple[Scalar, Flag | bool]:
    """Return W_p from the solver that suits the call, and whether it converged."""
    if solver.exact and not is_traced(mu, nu):
        value = exact_distance(checked_on_host(mu, "mu"), checked_on_host(nu, "nu"), solver.p)
        return value, True  # pyright: ignore[reportReturnType]
    is_plain = is_plain_call(mu, nu)
    if is_plain and solver.prefers_simplex(mu.size, nu.size):
        return _by_pot(mu, nu, solver.p), True
    if mu.dim == 1:
        return _on_a_line(mu, nu, solver.p), True
    if not is_plain:
        value, converged = _distance(solver, mu.points, mu.weights, nu.points, nu.weights)
        return value, converged > 0
    return sinkhorn_distance(mu, nu, solver.p, solver.max_iterations)


def _by_pot(mu: Measure, nu: Measure, p: float) -> Scalar:
    """Return the exact value, in the dtype and on the device that the other solvers would use."""
    source, target = (HostMeasure.of(rho.points, rho.weights) for rho in (mu, nu))
    dtype = jnp.result_type(mu.points, nu.points, jnp.float32)
    value = np.asarray(exact_distance(source, target, p), dtype)
    return placed_like(mu.points, value) if is_eager(mu) else jnp.asarray(value)


@jit_solver
@highest_precision
def _on_a_line(mu: Measure, nu: Measure, p: float) -> Scalar:
    x, a, y, b, unit, _ = Pair.of(mu, nu).in_safe_units()
    return unit * line_distance(x, a, y, b, p)


@dataclasses.dataclass(frozen=True)
class _Solver:
    """The two ways to compute W_p inside a JAX program, as `call_either` takes them.

    Whether a program may call the host is known only when it is lowered, so the choice is made
    then. Both ways take x, a, y and b. They return W_p and whether it converged, followed by the
    gradient in those four arrays if `with_gradient` is set.
    """

    p: float
    exact: bool | None
    max_iterations: int
    with_gradient: bool = False

    def prefers_host(self, *shapes: tuple[int, ...]) -> bool:
        (n, _), _, (m, _), _ = shapes
        return self.prefers_simplex(n, m)

    def prefers_simplex(self, n: int, m: int) -> bool:
        """Return whether to use POT for n and m atoms, where the host may be called."""
        if self.exact is not None:
            return self.exact
        return is_affordable(n, m, self.with_gradient)

    def shapes(self, *arrays: Array) -> Sequence[Array]:
        x, _, y, _ = arrays
        dtype = jnp.result_type(x, y, jnp.float32)
        value = x.sum(dtype=dtype)
        gradient = [array.astype(dtype) for array in arrays if self.with_gradient]
        return value, value > 0, *gradient

    def on_host(self, *arrays: np.ndarray) -> Sequence[ArrayLike]:
        x, a, y, b = arrays
        mu, nu = HostMeasure.of(x, a), HostMeasure.of(y, b)
        if not self.with_gradient:
            return exact_distance(mu, nu, self.p), True
        value, gradient = exact_distance_and_gradient(mu, nu, self.p)
        return value, True, *gradient

    def in_jax(self, *arrays: Array) -> Sequence[Array]:
        if self.exact:
            raise ValueError(
                "exact=True runs on the host, which this program cannot call: it is exported, "
                "split between devices, or for an accelerator. Leave exact out there, or call "
                "wasserstein outside jit, vmap and grad."
            )
        x, a, y, b = arrays
        dtype = jnp.result_type(x, y, jnp.float32)
        mu = unchecked(x.astype(dtype), a.astype(dtype), None)
        nu = unchecked(y.astype(dtype), b.astype(dtype), None)
        if not self.with_gradient:
            return sinkhorn_distance(mu, nu, self.p, self.max_iterations)
        if mu.size * nu.size > MOST_PAIRS_FOR_A_GRADIENT:
            raise ValueError(
                f"No solver gives the gradient of wasserstein between {mu.size:,} and {nu.size:,} "
                "atoms to within 2% here. Train on mtt.sinkhorn_divergence instead. The exact "
                "solver takes up to 32,768 × 32,768, on one CPU and outside an export. Elsewhere, "
                "or with exact=False, Sinkhorn takes up to 256 × 256."
            )
        value, converged, (in_mu, in_nu) = sinkhorn_distance_and_gradient(
            mu, nu, self.p, self.max_iterations
        )
        return value, converged, in_mu.points, in_mu.weights, in_nu.points, in_nu.weights

    def refuse_derivative(self) -> NoReturn:
        raise ValueError(
            f"Above one dimension, wasserstein has first derivatives only. {FOR_HIGHER_DERIVATIVES}"
        )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _distance(solver: _Solver, x: Points, a: Rows, y: Points, b: Columns) -> tuple[Scalar, Scalar]:
    """Return W_p and a flag of convergence, as a float so that `shard_map` accepts its tangent."""
    value, converged = call_either(solver, x, a, y, b)
    return value, converged.astype(value.dtype)


@_distance.defjvp
def _distance_jvp(
    solver: _Solver, arrays: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[tuple[Scalar, Scalar], tuple[Scalar, Scalar]]:
    solver = dataclasses.replace(solver, with_gradient=True)
    value, converged, *gradient = call_either(solver, *arrays)
    _, a, _, b = arrays
    change = _directional_derivative(gradient, tangents, a, b)
    return (value, converged.astype(value.dtype)), (change, jnp.zeros_like(value))


@jax.jit
def _directional_derivative(
    gradient: Sequence[Array], tangents: Sequence[Array], a: Rows, b: Columns
) -> Scalar:
    """Return ⟨gradient, tangents⟩, in which a dead point's tangent is ignored, even a NaN."""
    dx, da, dy, db = tangents
    dx = jnp.where(a[:, None] == 0, 0, dx)
    dy = jnp.where(b[:, None] == 0, 0, dy)
    terms = [(g * t).sum() for g, t in zip(gradient, (dx, da, dy, db), strict=True)]
    return jnp.sum(jnp.stack(terms)).astype(gradient[0].dtype)
