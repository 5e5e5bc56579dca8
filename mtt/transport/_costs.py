"""Puts two measures in units where their costs are accurate, and computes those costs."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mtt.measure import Measure
from mtt.measure._dead import finite_gradient, heaviest, largest, sanitise_points
from mtt.measure._frame import positive
from mtt.measure._measure import centred, sanitised


class Pair(NamedTuple):
    """Two measures, shifted and divided by `unit`. `gap` is what the shifts took from W₂²."""

    x: Float[Array, "n d"]
    a: Float[Array, " n"]
    y: Float[Array, "m d"]
    b: Float[Array, " m"]
    unit: Float[Array, ""]
    gap: Float[Array, ""]


def rescaled(mu: Measure, nu: Measure, *, centre_each: bool) -> Pair:
    """Bring the live points within [−1, 1]. Centring each on its own mean suits p = 2 only."""
    dtype = jnp.result_type(mu.points, nu.points, jnp.float32)
    mu = sanitised(mu.with_points(mu.points.astype(dtype)))
    nu = sanitised(nu.with_points(nu.points.astype(dtype)))
    a = mu.weights.astype(dtype)
    b = nu.weights.astype(dtype)

    if centre_each:
        x, mu_anchor, mu_correction = centred(mu)
        y, nu_anchor, nu_correction = centred(nu)
        shift = (mu_anchor - nu_anchor) + (mu_correction - nu_correction)
    else:
        anchor = jax.lax.stop_gradient(heaviest(mu.points, a)[0])
        x = mu.points - anchor
        y = nu.points - anchor
        shift = jnp.zeros_like(anchor)

    spread = jnp.maximum(largest(x, a), largest(y, b)).squeeze()
    separation = jax.lax.stop_gradient(jnp.abs(shift).max())
    unit = power_of_two(jnp.maximum(spread, separation)).astype(dtype)

    a = finite_gradient(a / a.sum(), a == 0)
    b = finite_gradient(b / b.sum(), b == 0)
    x = sanitise_points(x.astype(dtype) / unit, a)
    y = sanitise_points(y.astype(dtype) / unit, b)
    shift = shift.astype(dtype) / unit
    return Pair(x, a, y, b, unit, gap=(shift**2).sum())


def power_of_two(size: Float[Array, ""]) -> Float[Array, ""]:
    """The next one above `size`. It makes a unit by which division is exact."""
    _, exponent = jnp.frexp(positive(size))
    return jnp.ldexp(jnp.ones_like(size), exponent)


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
