"""W_p under `jit`, `vmap` and `grad`: by POT where the host may be called, or else by Sinkhorn."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mtt._jax import call_either
from mtt.measure import Measure, unchecked
from mtt.transport._by_sinkhorn import (
    MOST_SHARPENED,
    sinkhorn_distance,
    sinkhorn_distance_and_gradient,
)
from mtt.transport._exact import (
    Cloud,
    exact_distance,
    exact_distance_and_gradient,
    is_affordable,
)
from mtt.transport._matrix import Columns, Flag, Rows, Scalar
from mtt.transport._warning import FOR_HIGHER_DERIVATIVES

Points = Float[Array, "atoms d"]


@dataclasses.dataclass(frozen=True)
class Solver:
    """Its results are W_p, whether that converged, and perhaps its gradient in x, a, y and b."""

    p: float
    exact: bool | None
    max_iterations: int
    with_gradient: bool = False

    def prefers_host(self, *shapes: tuple[int, ...]) -> bool:
        (n, _), _, (m, _), _ = shapes
        return self.prefers_simplex(n, m)

    def prefers_simplex(self, n: int, m: int) -> bool:
        """Where the host may be called, between measures of n and m atoms."""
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
        mu, nu = Cloud.of(x, a), Cloud.of(y, b)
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
        if mu.size * nu.size > MOST_SHARPENED:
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


def traced_distance(solver: Solver, mu: Measure, nu: Measure) -> tuple[Scalar, Flag]:
    """W_p, and whether it converged."""
    value, converged = _distance(solver, mu.points, mu.weights, nu.points, nu.weights)
    return value, converged > 0


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _distance(solver: Solver, x: Points, a: Rows, y: Points, b: Columns) -> tuple[Scalar, Scalar]:
    """The flag is a float here, so that its tangent has a type that `shard_map` accepts."""
    value, converged = call_either(solver, x, a, y, b)
    return value, converged.astype(value.dtype)


@_distance.defjvp
def _distance_jvp(
    solver: Solver, arrays: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[tuple[Scalar, Scalar], tuple[Scalar, Scalar]]:
    solver = dataclasses.replace(solver, with_gradient=True)
    value, converged, *gradient = call_either(solver, *arrays)
    _, a, _, b = arrays
    change = _change(gradient, tangents, a, b)
    return (value, converged.astype(value.dtype)), (change, jnp.zeros_like(value))


@jax.jit
def _change(gradient: Sequence[Array], tangents: Sequence[Array], a: Rows, b: Columns) -> Scalar:
    """⟨gradient, tangents⟩, in which a dead point's tangent, even a NaN, counts for nothing."""
    dx, da, dy, db = tangents
    dx = jnp.where(a[:, None] == 0, 0, dx)
    dy = jnp.where(b[:, None] == 0, 0, dy)
    terms = [(g * t).sum() for g, t in zip(gradient, (dx, da, dy, db), strict=True)]
    return jnp.sum(jnp.stack(terms)).astype(gradient[0].dtype)
