"""Algebra on many small covariance matrices, and Gaussians as linear functions of monomials."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mtt._jax import highest_precision

Vectors = Float[Array, "*k d"]
Matrices = Float[Array, "*k d d"]
Packed = Float[Array, "*k _"]  # the d (d + 1) / 2 entries on and above the diagonal

_LEAST_PIVOT = 1e-7  # as a share of the diagonal entry. Only rounding errors fall below it.


def outer(v: Vectors) -> Matrices:
    """Return v vᵀ."""
    return v[..., :, None] * v[..., None, :]


def times(A: Matrices, v: Vectors) -> Vectors:
    """Return A v."""
    return (A * v[..., None, :]).sum(-1)


def trace(A: Matrices) -> Float[Array, "*k"]:
    """Return the sum of the diagonal."""
    return jnp.trace(A, axis1=-2, axis2=-1)


def packed(A: Matrices) -> Packed:
    """Return the entries of symmetric matrices, each once."""
    d = A.shape[-1]
    rows, columns = np.triu_indices(d)
    return jax.lax.collapse(A, -2)[..., rows * d + columns]


def unpacked(entries: Packed, d: int) -> Matrices:
    """Undo `packed`."""
    index = np.zeros((d, d), int)
    index[np.triu_indices(d)] = np.arange(entries.shape[-1])
    return entries[..., np.maximum(index, index.T)]


def monomials(y: Vectors) -> Float[Array, "*k _"]:
    """Return (y yᵀ, y, 1), of which every quadratic function of y is a linear function."""
    return jnp.concatenate([packed(outer(y)), y, jnp.ones_like(y[..., :1])], axis=-1)


def exponent(means: Float[Array, "k H d"], precision: Float[Array, "k d d"]) -> Array:
    """Return the coefficients of `monomials` in −(y − m)ᵀP(y − m) / 2, for H means m each."""
    d = means.shape[-1]
    quadratic = -packed(precision * (1 - np.eye(d, dtype=precision.dtype) / 2))
    quadratic = quadratic[:, None].repeat(means.shape[1], axis=1)
    linear = times(precision[:, None], means)
    constant = -(linear * means).sum(-1, keepdims=True) / 2
    return jnp.concatenate([quadratic, linear, constant], axis=-1)


@jax.custom_jvp
def inverse_root(S: Matrices) -> Matrices:
    """Return the lower triangular W with W S Wᵀ = I, which is the inverse of Cholesky's factor.

    Gaussian elimination takes d operations on the whole batch. LAPACK would be called for each
    matrix, and returns NaN where rounding has cost positivity.
    """
    d = S.shape[-1]
    index = jnp.arange(d)
    # With the batch as the last axis, each operation runs on whole vector registers.
    matrices = jnp.moveaxis(S.reshape(-1, d, d), 0, -1)
    identity = jnp.broadcast_to(jnp.eye(d, dtype=S.dtype)[..., None], matrices.shape)

    def eliminate(k: Array, rows: Array) -> Array:
        scale = jax.lax.rsqrt(jnp.maximum(rows[k, k], _LEAST_PIVOT * jnp.abs(matrices[k, k])))
        row = scale * rows[k]
        factors = jnp.where((index > k)[:, None], scale * rows[:, k], 0)
        return jnp.where((index == k)[:, None, None], row, rows - factors[:, None] * row)

    rows = jax.lax.fori_loop(0, d, eliminate, jnp.concatenate([matrices, identity], axis=1))
    return jnp.moveaxis(rows[:, d:], -1, 0).reshape(S.shape)


@inverse_root.defjvp
@highest_precision
def _inverse_root_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    W = inverse_root(*primals)
    d = W.shape[-1]
    lower_half = jnp.tri(d, dtype=W.dtype) - jnp.eye(d, dtype=W.dtype) / 2
    (dS,) = tangents
    return W, -(lower_half * (W @ ((dS + dS.mT) / 2) @ W.mT)) @ W


def log_determinant(W: Matrices) -> Float[Array, "*k"]:
    """Return that of triangular matrices with a positive diagonal."""
    return jnp.log(jnp.diagonal(W, axis1=-2, axis2=-1)).sum(-1)


@jax.custom_jvp
@highest_precision
def inverse_and_log_determinant(S: Matrices) -> tuple[Matrices, Float[Array, "*k"]]:
    """Return S⁻¹ and log det S, for positive definite matrices."""
    W = inverse_root(S)
    return W.mT @ W, -2 * log_determinant(W)


@inverse_and_log_determinant.defjvp
@highest_precision
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple, tuple]:
    P, log_det = inverse_and_log_determinant(*primals)
    (dS,) = tangents
    return (P, log_det), (-P @ dS @ P, (P * dS).sum((-2, -1)))
