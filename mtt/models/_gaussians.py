"""Anisotropic heads, for which each point carries a mean m and a covariance S.

Head h adds −βₕ (y − m)ᵀS⁻¹(y − m) to its logit. That is linear in the monomials (y yᵀ, y, 1) of the
atom, and so is the spread that the head finds. So both are further coordinates of plain attention.
"""

from typing import NamedTuple, final

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from mtt._util import initial

Places = Float[Array, "m d"]
Matrices = Float[Array, "m d d"]
Spreads = Float[Array, "m H d d"]
Share = Float[Array, "m H 1"]
PerHead = Float[Array, "m H _"]

# The least variance in any direction, in a network's units. The expanded logit is rounded by about
# 1e-7 |y|² / variance, so this bounds its error.
_FLOOR = 1e-3
_LOG_BETAS = -2.0, 0.5  # of the first and the last head


class Gaussian(NamedTuple):
    """The mean and the covariance of each point, with the inverse and the log-determinant."""

    mean: Places
    covariance: Matrices
    precision: Matrices
    log_determinant: Float[Array, " m"]


@final
class Ellipsoids(nnx.Module):
    """The parameters of a block's anisotropic heads."""

    def __init__(self, width: int, channels: int, heads: int, rngs: nnx.Rngs) -> None:
        self.log_beta = nnx.Param(jnp.linspace(*_LOG_BETAS, heads, dtype=jnp.float32))
        self.to_mean = nnx.Param(jnp.zeros(channels, jnp.float32))
        self.blend = initial.linear(width, heads + 1, rngs, gain=0.1)

    def gaussian(self, x: Places, vectors: Float[Array, "m channels d"], S: Matrices) -> Gaussian:
        """Put each mean at its point's place, plus a combination of its vectors."""
        mean = x + jnp.einsum("mcd,c->md", vectors, self.to_mean[...])
        return Gaussian(mean, S, *_inverse_and_log_determinant(S))

    def queries(self, gaussian: Gaussian) -> PerHead:
        """Return the coefficients of `monomials` in −β (y − m)ᵀS⁻¹(y − m)."""
        mean, _, precision, _ = gaussian
        linear = jnp.einsum("mij,mj->mi", precision, mean)
        constant = (mean * linear).sum(-1, keepdims=True)
        coefficients = jnp.hstack([-jax.lax.collapse(precision, 1), 2 * linear, -constant])
        return jnp.exp(self.log_beta[...])[:, None] * coefficients[:, None]

    def updated(
        self, gaussian: Gaussian, scalars: Float[Array, "m width"], share: Share, spreads: Spreads
    ) -> Matrices:
        """Return a weighted mean of the old covariance and of the spreads that the heads found."""
        gates = jnp.exp(self.blend(scalars).clip(-15, 15))
        # A head's share is often a few tenths, and the old covariance starts with less say.
        old, new = gates[:, 0] / 16, gates[:, 1:]
        total = old[:, None, None] * gaussian.covariance + jnp.einsum("mh,mhij->mij", new, spreads)
        mass = old + (new * share[..., 0]).sum(1)
        return total / mass[:, None, None] + _FLOOR * jnp.eye(total.shape[-1], dtype=total.dtype)


def squares(y: Places, heads: int) -> PerHead:
    """Return the entries of y yᵀ, for each head."""
    return jax.lax.collapse(_outer(y, y), 1)[:, None].repeat(heads, axis=1)


def monomials(y: Places, heads: int) -> PerHead:
    """Return (y yᵀ, y, 1), for each head."""
    lower = jnp.hstack([y, jnp.ones_like(y[:, :1])])[:, None].repeat(heads, axis=1)
    return jnp.concatenate([squares(y, heads), lower], axis=-1)


def about_the_mean(gaussian: Gaussian, share: Share, places: PerHead, squares: PerHead) -> Spreads:
    """Turn share × the averages of y and of y yᵀ into share × that of (y − m)(y − m)ᵀ."""
    mean = gaussian.mean[:, None]
    d = mean.shape[-1]
    crossed = _outer(places, mean) + _outer(mean, places)
    return squares.reshape(*share.shape[:2], d, d) - crossed + share[..., None] * _outer(mean, mean)


def whitened(gaussian: Gaussian, offsets: PerHead) -> PerHead:
    """Return S⁻¹ times each offset, over the trace of S⁻¹. It points across a thin structure."""
    trace = jnp.trace(gaussian.precision, axis1=1, axis2=2)
    return jnp.einsum("mij,mhj->mhi", gaussian.precision, offsets) / trace[:, None, None]


def invariants(gaussian: Gaussian, spreads: Spreads) -> Float[Array, "m 2*H+1"]:
    """Return the size of each head's spread, alone and relative to S, and the size of S."""
    d = spreads.shape[-1]
    absolute = jnp.trace(spreads, axis1=2, axis2=3)
    relative = jnp.einsum("mij,mhij->mh", gaussian.precision, spreads)
    sizes = jnp.arcsinh(jnp.hstack([absolute / _FLOOR**0.5, relative]) / d)
    return jnp.hstack([sizes, gaussian.log_determinant[:, None] / (2 * d)])


def _outer(a: Float[Array, "... d"], b: Float[Array, "... d"]) -> Float[Array, "... d d"]:
    return a[..., :, None] * b[..., None, :]


def _inverse_and_log_determinant(S: Matrices) -> tuple[Matrices, Float[Array, " m"]]:
    """Invert positive definite matrices by Gauss–Jordan elimination, which needs no pivoting.

    A batch of small matrices takes d array operations. LAPACK would be called for each matrix, can
    deadlock in jaxlib's pool of threads, and returns NaN where rounding has cost positivity.
    """
    d = S.shape[-1]
    identity = jnp.eye(d, dtype=S.dtype)
    rows = jnp.concatenate([S, jnp.broadcast_to(identity, S.shape)], axis=-1)
    log_determinant = jnp.zeros_like(S[:, 0, 0])
    for k in range(d):
        pivot = jnp.maximum(rows[:, k, k], _FLOOR / 2)  # which only rounding falls below
        row = rows[:, k] / pivot[:, None]
        rows = (rows - _outer(rows[:, :, k], row)).at[:, k].set(row)
        log_determinant += jnp.log(pivot)
    return rows[..., d:], log_determinant
