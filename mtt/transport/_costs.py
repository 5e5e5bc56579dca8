"""Costs between points, and their powers."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mtt.measure import positive


def power(x: Float[Array, "*shape"], exponent: float) -> Float[Array, "*shape"]:
    """x^exponent for x ≥ 0. At 0, and at the rounding errors below it, the gradient is 0."""
    base = jnp.where(x <= 0, 1, x)
    return jnp.where(x <= 0, 0, base**exponent)


def cost(x: Float[Array, "... d"], y: Float[Array, "... d"]) -> Float[Array, "..."]:
    """|x − y|², from differences: x² + y² − 2xy would cancel."""
    return ((x - y) ** 2).sum(-1)


def costs_from(x: Float[Array, " d"], coordinates: Float[Array, "d m"]) -> Float[Array, " m"]:
    """`cost` to many points, a coordinate at a time. XLA is ten times slower over a short axis."""

    @functools.partial(jax.checkpoint, prevent_cse=False)  # or a gradient would keep d × m terms
    def add(
        total: Float[Array, " m"], axis: tuple[Float[Array, ""], Float[Array, " m"]]
    ) -> tuple[Float[Array, " m"], None]:
        x_k, y_k = axis
        return total + (x_k - y_k) ** 2, None

    total, _ = jax.lax.scan(add, jnp.zeros_like(coordinates[0]), (x, coordinates), unroll=16)
    return total


def distances_from(x: Float[Array, " d"], coordinates: Float[Array, "d m"]) -> Float[Array, " m"]:
    """|x − y| to many points, without the squares, which may leave the range of the floats."""

    def add(k: int, distances: Float[Array, " m"]) -> Float[Array, " m"]:
        return jnp.hypot(distances, x[k] - coordinates[k])

    return jax.lax.fori_loop(0, len(x), add, jnp.zeros_like(coordinates[0]))


def relative_power(
    x: Float[Array, "*shape"], exponent: float, counts: Bool[Array, "..."]
) -> tuple[Float[Array, "*shape"], Float[Array, ""]]:
    """(x / top)^exponent and top, the largest x that `counts`. No power then leaves the range."""
    top = positive(jnp.where(counts, jax.lax.stop_gradient(x), 0).max())
    return capped_power(x / top, exponent), top


def capped_power(ratio: Float[Array, "*shape"], exponent: float) -> Float[Array, "*shape"]:
    """ratio^exponent, with a ceiling that only far dead atoms reach."""
    ceiling = float(jnp.finfo(ratio.dtype).max) ** (0.5 / max(exponent, 1))
    ratio = jnp.minimum(ratio, ceiling)
    if exponent == 1:
        return ratio
    return power(ratio, exponent)
