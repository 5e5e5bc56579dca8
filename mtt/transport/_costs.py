"""Distances between points, their powers, and the types that this package shares."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mtt.measure import jit, positive

Scalar = Float[Array, ""]
Flag = Bool[Array, ""]
Count = Int[Array, ""]
Point = Float[Array, " d"]
Points = Float[Array, "_ d"]
Rows = Float[Array, " n"]  # a number for each atom of μ, which is a row of the plan
Columns = Float[Array, " m"]  # a number for each atom of ν
CostFunction = Callable[[Point, Point], ArrayLike]

# A solver spends its time in its own loops, so on large measures it repays a full optimisation.
jit_solver = functools.partial(jit, optimize_above=4096)


def squared_distance(x: Float[Array, "... d"], y: Float[Array, "... d"]) -> Float[Array, "..."]:
    """Return |x − y|². It subtracts first, as x² + y² − 2xy cancels far from the origin."""
    return ((x - y) ** 2).sum(-1)


def squared_distances_from(x: Point, coordinates: Float[Array, "d m"]) -> Columns:
    """Return |x − y|² for m points y, which are given as the columns of `coordinates`.

    It adds one coordinate at a time, because XLA is ten times slower at a sum over a short axis.
    """

    @functools.partial(jax.checkpoint, prevent_cse=False)  # or a gradient would keep d × m terms
    def add(total: Columns, axis: tuple[Scalar, Columns]) -> tuple[Columns, None]:
        x_k, y_k = axis
        return total + (x_k - y_k) ** 2, None

    total, _ = jax.lax.scan(add, jnp.zeros_like(coordinates[0]), (x, coordinates), unroll=16)
    return total


def distances_from(x: Point, coordinates: Float[Array, "d m"]) -> Columns:
    """Return |x − y| for m points y, without forming squares that could overflow or underflow."""

    def add(k: int, distances: Columns) -> Columns:
        return jnp.hypot(distances, x[k] - coordinates[k])

    return jax.lax.fori_loop(0, len(x), add, jnp.zeros_like(coordinates[0]))


def power(x: Float[Array, "*shape"], exponent: float) -> Float[Array, "*shape"]:
    """Return x^exponent, with the value and the gradient 0 wherever x ≤ 0."""
    base = jnp.where(x <= 0, 1, x)
    return jnp.where(x <= 0, 0, base**exponent)


def capped_power(ratio: Float[Array, "*shape"], exponent: float) -> Float[Array, "*shape"]:
    """Return ratio^exponent, capped so that it stays finite. Only far dead atoms reach the cap."""
    ceiling = float(jnp.finfo(ratio.dtype).max) ** (0.5 / max(exponent, 1))
    ratio = jnp.minimum(ratio, ceiling)
    if exponent == 1:
        return ratio
    return power(ratio, exponent)


def relative_power(
    x: Float[Array, "*shape"], exponent: float, where: Bool[Array, "..."]
) -> tuple[Float[Array, "*shape"], Scalar]:
    """Return (x / top)^exponent and top, which is the largest x at which `where` is true."""
    top = positive(jnp.where(where, jax.lax.stop_gradient(x), 0).max())
    return capped_power(x / top, exponent), top
