"""Keeps squared distances accurate: |x|² − 2⟨x, y⟩ + |y|² cancels badly far from the origin."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt.measure import Measure, heaviest


def live_centre(mu: Measure, causal: bool) -> Float[Array, "1 d"]:
    """Return the point of a live atom to measure distances from, with no gradient."""
    points, weights = jax.lax.stop_gradient((mu.points, mu.weights))
    if causal and mu.times is not None:  # the earliest, so that the future changes no rounding
        rank = mu.times[:, None]
    else:  # the nearest to the mean, which is no outlier
        mean = (weights[:, None] * points).sum(0)
        rank = jnp.square(points - mean).sum(-1, keepdims=True)
    live = (weights != 0)[:, None]
    rank = jnp.where(live, rank, heaviest(rank, weights))
    is_first = live & (rank == rank.min())
    return heaviest(points, is_first[:, 0].astype(weights.dtype))


def precise(x: Array, like: Array) -> Array:
    """Cast x to the wider type of the two, and at least to float32, which squares need."""
    return x.astype(jnp.result_type(x, like, jnp.float32))
