"""Arithmetic that far atoms, huge points and the order of the atoms cannot spoil in silence."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32


def positive(x: Array) -> Array:
    """x, with 1 in place of 0, to divide by."""
    return jnp.where(x == 0, 1, x)


def power_of_two(size: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The next one above `size`, if its inverse is a float. Division by it is exact."""
    size = jax.lax.stop_gradient(size)
    _, exponent = jnp.frexp(positive(size))
    return jnp.ldexp(jnp.ones_like(size), jnp.minimum(exponent, -jnp.finfo(size.dtype).minexp))


def coarse_part(terms: Float[Array, "n *shape"]) -> Float[Array, "n *shape"]:
    """The terms, rounded to a grid on which all their sums along the first axis are exact.

    What is left of each term is so small that its sums round a million times less.
    """
    floats = jnp.finfo(terms.dtype)
    terms = jax.lax.stop_gradient(terms)
    grid = jnp.maximum(2 * floats.eps * power_of_two(jnp.abs(terms).sum(0)), floats.tiny)
    return jnp.round(terms / grid) * grid


def accurate_sum(terms: Float[Array, "n *shape"]) -> Float[Array, "*shape"]:
    """The sum along the first axis, in which large terms that cancel leave the small ones whole."""
    coarse = coarse_part(terms)
    return coarse.sum(0) + (terms - coarse).sum(0)


def nearest_in_range(
    point: Float[Array, " d"] | float, points: Float[Array, "n d"], weights: Float[Array, " n"]
) -> Float[Array, " d"]:
    """A point, clipped to the box of the live atoms, as a constant."""
    live = (weights != 0)[:, None]
    low = jnp.where(live, points, jnp.inf).min(0)
    high = jnp.where(live, points, -jnp.inf).max(0)
    return jax.lax.stop_gradient(jnp.clip(point, low, high))


def canonical_order(points: Float[Array, "n d"], weights: Float[Array, " n"]) -> Int[Array, " n"]:
    """An order that is the same however the atoms are listed. The dead ones come last."""
    points, weights = jax.lax.stop_gradient((points, weights))
    first_coordinate = jnp.where(weights == 0, jnp.inf, points[:, 0])
    return jnp.lexsort((_hashed(jnp.c_[points, weights]), first_coordinate))


def _hashed(rows: Float[Array, "n k"]) -> UInt32[Array, " n"]:
    """A number for each row, which settles ties without a sort by every column."""
    bits = jax.lax.bitcast_convert_type(rows, jnp.uint32).reshape(len(rows), -1)
    odd = 2 * jnp.arange(bits.shape[1], dtype=jnp.uint32) + 1
    mixed = (bits ^ (bits >> 15)) * (odd * jnp.uint32(0x9E3779B1))
    return (mixed ^ (mixed >> 13)).sum(1, dtype=jnp.uint32)


def nan_if_infinite(x: Array) -> Array:
    """For a divisor that may have overflowed, and would then give zeros in silence."""
    return jnp.where(jnp.isinf(x), jnp.nan, x)
