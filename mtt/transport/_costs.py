"""Puts two measures in units where their costs are accurate, and computes those costs."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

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
    mu, nu = (sanitised(rho.with_points(rho.points.astype(dtype))) for rho in (mu, nu))
    a, b = (rho.weights.astype(dtype) for rho in (mu, nu))
    if centre_each:
        (x, mu_anchor, mu_correction), (y, nu_anchor, nu_correction) = centred(mu), centred(nu)
        shift = (mu_anchor - nu_anchor) + (mu_correction - nu_correction)
    else:
        anchor = jax.lax.stop_gradient(heaviest(mu.points, a)[0])
        x, y, shift = mu.points - anchor, nu.points - anchor, jnp.zeros_like(anchor)
    spread = jnp.maximum(largest(x, a), largest(y, b)).squeeze()
    unit = power_of_two(jnp.maximum(spread, jax.lax.stop_gradient(jnp.abs(shift).max())))
    unit = unit.astype(dtype)
    a, b = (finite_gradient(w / w.sum(), w == 0) for w in (a, b))
    x, y, shift = (z.astype(dtype) / unit for z in (x, y, shift))
    return Pair(sanitise_points(x, a), a, sanitise_points(y, b), b, unit, (shift**2).sum())


def power_of_two(size: Float[Array, ""]) -> Float[Array, ""]:
    """The next one above `size`. It makes a unit by which division is exact."""
    return jnp.ldexp(jnp.ones_like(size), jnp.frexp(positive(size))[1])


def power(x: Array, exponent: float) -> Array:
    """x^exponent for x ≥ 0. At 0, and at the rounding errors below it, the gradient is 0."""
    return jnp.where(x <= 0, 0, jnp.where(x <= 0, 1, x) ** exponent)


def cost(x: Float[Array, "... d"], y: Float[Array, "... d"]) -> Float[Array, "..."]:
    """|x − y|², from differences: x² + y² − 2xy would cancel."""
    return ((x - y) ** 2).sum(-1)


def costs_from(x: Float[Array, " d"], coordinates: Float[Array, "d m"]) -> Float[Array, " m"]:
    """`cost` to many points, a coordinate at a time. XLA is ten times slower over a short axis."""

    @functools.partial(jax.checkpoint, prevent_cse=False)  # or a gradient would keep d × m terms
    def add(total: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        return total + (pair[0] - pair[1]) ** 2, None

    return jax.lax.scan(add, jnp.zeros_like(coordinates[0]), (x, coordinates), unroll=16)[0]


def relative_power(x: Array, exponent: float, counts: Array) -> tuple[Array, Float[Array, ""]]:
    """(x / top)^exponent and top, the largest x that `counts`. No power then leaves the range."""
    top = positive(jnp.where(counts, jax.lax.stop_gradient(x), 0).max())
    return capped_power(x / top, exponent), top


def capped_power(ratio: Array, exponent: float) -> Array:
    """ratio^exponent, with a ceiling that only far dead atoms reach."""
    ratio = jnp.minimum(ratio, float(jnp.finfo(ratio.dtype).max) ** (0.5 / max(exponent, 1)))
    return ratio if exponent == 1 else power(ratio, exponent)
