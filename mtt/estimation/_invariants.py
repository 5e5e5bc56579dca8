"""Turns what the heads find into scalars that no rotation changes.

Everything is measured in the Gaussian's own metric, and counted in draws. So a small part of a
large sample looks like the whole of a small one, and what is learnt on either serves both.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mtt.estimation._heads import Gaussians, Moments, Windows
from mtt.estimation._matrices import trace

Scalars = Float[Array, "k _"]

_MOST_DRAWS = 8192  # counts level off here, so that a huge sample looks like those of training


def levelled(log_count: Array) -> Array:
    """Return the logarithm of a count that is kept between 0.1 and `_MOST_DRAWS`."""
    return jnp.log(0.1 + _MOST_DRAWS * jax.nn.sigmoid(log_count - np.log(_MOST_DRAWS).item()))


def of_vectors(vectors: Float[Array, "k V d"], precision: Float[Array, "k d d"]) -> Scalars:
    """Return the length of each vector and the cosine of each pair, V (V + 1) / 2 in all."""
    products = vectors @ precision @ vectors.mT / vectors.shape[-1]
    squares = jnp.abs(jnp.diagonal(products, axis1=1, axis2=2)) + 1e-3
    return jnp.hstack([jnp.log(squares).clip(max=10) / 4 + 0.5, _cosines(products, squares)])


def of_matrices(
    matrices: Float[Array, "k M d d"], precision: Float[Array, "k d d"]
) -> tuple[Float[Array, "k M"], Scalars]:
    """Return the log-size of each matrix, and M (M + 1) / 2 scalars that compare their shapes."""
    k, M, d, _ = matrices.shape
    relative = (matrices.reshape(k, M * d, d) @ precision).reshape(k, M, d, d)
    sizes = jnp.abs(trace(relative)) / d + 1e-2
    shapes = relative / sizes[..., None, None]
    products = jax.lax.collapse(shapes, 2) @ jax.lax.collapse(shapes.mT, 2).mT / d
    traces = trace(shapes) / d
    products -= traces[:, :, None] * traces[:, None]  # now those of the parts without a trace
    squares = jnp.abs(jnp.diagonal(products, axis1=1, axis2=2)) + 3e-3
    return jnp.log(sizes), jnp.hstack([jnp.log(squares) / 3 + 0.5, _cosines(products, squares)])


def of_windows(
    windows: Windows, moments: Moments, log_sizes: Float[Array, "k H"], gaussians: Gaussians
) -> Scalars:
    """Return six scalars for each window. Two are z-scores of the mixture's misfit in it."""
    d = gaussians.mean.shape[1]
    log_count = levelled(moments.log_count)
    root_count = jnp.exp(log_count / 2)
    relative_density = moments.log_density + gaussians.log_volume()[:, None] + d / 2
    return jnp.hstack(
        [
            log_count / 2 - 1.5,
            jnp.arcsinh(moments.log_copies),
            jnp.arcsinh(relative_density / 2),
            jnp.arcsinh(moments.log_excess),
            jnp.arcsinh(root_count * moments.log_excess) / 2,
            jnp.arcsinh(root_count * (log_sizes + windows.log_beta)) / 2,
        ]
    )


def _cosines(products: Float[Array, "k V V"], squares: Float[Array, "k V"]) -> Scalars:
    inverse_lengths = jax.lax.rsqrt(squares)
    cosines = products * inverse_lengths[:, :, None] * inverse_lengths[:, None]
    rows, columns = np.triu_indices(squares.shape[1], 1)
    return cosines[:, rows, columns].clip(-2, 2)
