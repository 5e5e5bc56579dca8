"""Arithmetic that stays accurate with distant atoms, huge values and any order of the atoms."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32


def positive(x: Array) -> Array:
    """Replace 0 by 1, so that the result is safe to divide by."""
    return jnp.where(x == 0, 1, x)


def square_root(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return √x, with a gradient of 0 at 0, where the plain root would give NaN."""
    return jnp.where(x == 0, 0, jnp.sqrt(positive(x)))


def safe_norm(v: Float[Array, "*rows d"]) -> Float[Array, "*rows"]:
    """Return the Euclidean norm of each row, rescaled so that no square overflows or underflows."""
    unit = positive(jax.lax.stop_gradient(jnp.abs(v).max(-1)))
    return unit * square_root(jnp.square(v / unit[..., None]).sum(-1))


def power_of_two(size: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return the next power of two above `size` whose inverse is a float. It divides exactly."""
    size = jax.lax.stop_gradient(size)
    _, exponent = jnp.frexp(positive(size))
    return jnp.ldexp(jnp.ones_like(size), jnp.minimum(exponent, -jnp.finfo(size.dtype).minexp))


def coarse_part(terms: Float[Array, "n *shape"]) -> Float[Array, "n *shape"]:
    """Round the terms to a grid on which all their sums along the first axis are exact.

    What is left of each term is so small that its sums round a million times less.
    """
    floats = jnp.finfo(terms.dtype)
    terms = jax.lax.stop_gradient(terms)
    grid = jnp.maximum(2 * floats.eps * power_of_two(jnp.abs(terms).sum(0)), floats.tiny)
    return jnp.round(terms / grid) * grid


def accurate_sum(terms: Float[Array, "n *shape"]) -> Float[Array, "*shape"]:
    """Sum along the first axis, without losing small terms beside large ones that cancel."""
    coarse = coarse_part(terms)
    return coarse.sum(0) + (terms - coarse).sum(0)


def nearest_in_range(
    point: Float[Array, " d"] | float, points: Float[Array, "n d"], weights: Float[Array, " n"]
) -> Float[Array, " d"]:
    """Clip a point to the bounding box of the live atoms. The result has no gradient."""
    live = (weights != 0)[:, None]
    low = jnp.where(live, points, jnp.inf).min(0)
    high = jnp.where(live, points, -jnp.inf).max(0)
    return jax.lax.stop_gradient(jnp.clip(point, low, high))


def canonical_order(points: Float[Array, "n d"], weights: Float[Array, " n"]) -> Int[Array, " n"]:
    """Sort the atoms into an order that does not depend on the one given, with dead ones last."""
    points, weights = jax.lax.stop_gradient((points, weights))
    first_coordinate = jnp.where(weights == 0, jnp.inf, points[:, 0])
    return jnp.lexsort((_hashed(jnp.c_[points, weights]), first_coordinate))


def _hashed(rows: Float[Array, "n k"]) -> UInt32[Array, " n"]:
    """Hash each row to one number, which settles ties without a sort by every column."""
    bits = jax.lax.bitcast_convert_type(rows, jnp.uint32).reshape(len(rows), -1)
    odd = 2 * jnp.arange(bits.shape[1], dtype=jnp.uint32) + 1
    mixed = (bits ^ (bits >> 15)) * (odd * jnp.uint32(0x9E3779B1))
    return (mixed ^ (mixed >> 13)).sum(1, dtype=jnp.uint32)


def nan_if_infinite(x: Array) -> Array:
    """Replace infinity by NaN, as a divisor that has overflowed would silently give zeros."""
    return jnp.where(jnp.isinf(x), jnp.nan, x)
