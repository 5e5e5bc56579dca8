"""Atoms of weight zero are *dead*. These helpers keep them out of values and gradients.

Multiplying by a weight of zero is not enough, because 0 × NaN and 0 × inf are NaN.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Real, Shaped

from mtt._jax import guard_gradient, on_automatic_axes

# A dead point is ordinary within this factor of the live points, or of 1 if that is larger.
ORDINARY = 2.0**20


def saturation(dtype: DTypeLike) -> float:
    """Return the cap on the derivative in a zero weight, which leaves room to add many such."""
    return float(jnp.finfo(dtype).max) ** 0.9


def heaviest(points: Shaped[Array, "*batch n d"], weights: Float[Array, "*batch n"]) -> Array:
    """Return the point of the heaviest atom, which is live, with shape (*batch, 1, d)."""
    index = jnp.argmax(weights, axis=-1)[..., None, None]
    take = functools.partial(jnp.take_along_axis, axis=-2)
    return on_automatic_axes(take, points, index, kept=weights.ndim - 1)


def largest(points: Float[Array, "*batch n d"], weights: Float[Array, "*batch n"]) -> Array:
    """Return the largest finite |coordinate| of a live atom, (*batch, 1, 1), with no gradient."""
    sizes = jnp.abs(jax.lax.stop_gradient(points))
    counted = (weights != 0)[..., None] & (sizes < jnp.inf)
    return jnp.where(counted, sizes, 0).max(axis=(-2, -1), keepdims=True)


@jax.jit
def sanitise_points(
    points: Float[Array, "*batch n d"], weights: Float[Array, "*batch n"]
) -> Float[Array, "*batch n d"]:
    """Move each dead atom that is non-finite or far away onto a live one.

    An ordinary dead atom stays, because the derivative in its weight depends on where it is.
    """
    bound = jnp.maximum(largest(points, weights), 1)
    ordinary = (jnp.abs(points) * (1 / ORDINARY) <= bound).all(axis=-1)
    live_point = heaviest(jax.lax.stop_gradient(points), weights)
    stays = ordinary | (weights != 0)
    return jnp.where(stays[..., None], points, live_point)


def map_atoms(
    f: Callable[[Float[Array, " d"], Real[Array, ""] | None], Array],
    points: Float[Array, "n d"],
    weights: Float[Array, " n"],
    times: Real[Array, " n"] | None,
) -> Shaped[Array, "n *shape"]:
    """Apply f(point, time) to each atom. f may be singular at a dead one, as the norm is at 0."""
    dead = weights == 0
    points = finite_gradient(points, dead[:, None])
    first_point = points[0]
    first_time = None if times is None else times[0]
    g, parameters = jax.closure_convert(f, first_point, first_time)

    def images(points: Array, parameters: list[Array]) -> Array:
        return jax.vmap(lambda y, time: g(y, time, *parameters))(points, times)

    if not parameters:
        return images(points, [])
    # The gradient in what f closes over is a sum over atoms, so the dead ones must stay out of it.
    live_points = jnp.where(dead[:, None], heaviest(points, weights), points)
    live = images(live_points, parameters)
    frozen = images(points, jax.lax.stop_gradient(parameters))
    return jnp.where(dead.reshape(-1, *[1] * (live.ndim - 1)), frozen, live)


def finite_gradient(x: Float[Array, "*shape"], dead: Bool[Array, "..."]) -> Float[Array, "*shape"]:
    """Return x. Where `dead`, its reverse-mode gradient is capped, and is never NaN."""
    return guard_gradient(x, dead, _saturate)


def _saturate(gradient: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Replace NaN by 0, and clip the rest to the cap."""
    bound = saturation(gradient.dtype)
    return jnp.clip(jnp.where(jnp.isnan(gradient), 0, gradient), -bound, bound)
