"""Measures places from a live atom, as scaling or squaring them far from 0 would lose digits."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Real

from mtt.maps import Times
from mtt.measure import Measure, comparable, heaviest


def live_centre(mu: Measure, causal: bool) -> Float[Array, "1 d"]:
    """Return the point of a live atom to measure distances from, with no gradient."""
    points, weights = jax.lax.stop_gradient((mu.points, mu.weights))
    if causal and mu.times is not None:  # the earliest, so that the future changes no rounding
        rank = mu.times
    else:  # the nearest to the mean, which is no outlier
        mean = (weights[:, None] * points).sum(0)
        rank = jnp.square(points - mean).sum(-1)
    is_first = (weights != 0) & (rank == _least_live(rank, weights))
    return heaviest(points, is_first.astype(weights.dtype))


def zero_if_early(
    z: Float[Array, "m *k"], times: Times, weights: Float[Array, " n"], atom_times: Times
) -> Float[Array, "m *k"]:
    """Zero the rows of z whose times precede every live atom.

    Such a query sees no mass, and the centre lies in its future. So a centre that is NaN or huge
    must not reach it.
    """
    if times is None or atom_times is None:
        return z
    times, first = comparable(times, _least_live(atom_times, weights))
    return jnp.where(times < first, 0, z.T).T


def _least_live(values: Real[Array, " n"], weights: Float[Array, " n"]) -> Real[Array, ""]:
    """Return the least of the values of the live atoms."""
    stand_in = heaviest(values[:, None], weights)[0]
    return jnp.where(weights != 0, values, stand_in).min()


def precise(x: Array, like: Array) -> Array:
    """Cast x to the wider type of the two, and at least to float32, which squares need."""
    return x.astype(jnp.result_type(x, like, jnp.float32))
