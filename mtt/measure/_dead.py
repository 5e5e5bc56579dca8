"""Atoms of weight zero are *dead*. These helpers keep them out of values and gradients.

Multiplying by a weight of zero is not enough, because 0 × NaN and 0 × inf are NaN.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Shaped

from mtt._jax.sharding import on_automatic_axes

# A dead point is ordinary within this factor of the live points, or of 1 if that is larger.
_ORDINARY = 2.0**20


def saturation(dtype: DTypeLike) -> float:
    """Where the derivative in a zero weight stops growing. It leaves room to add many of them."""
    return float(jnp.finfo(dtype).max) ** 0.9


def heaviest(points: Shaped[Array, "*batch n d"], weights: Float[Array, "*batch n"]) -> Array:
    """The point of the heaviest atom, which is live, with shape (*batch, 1, d)."""
    index = jnp.argmax(weights, axis=-1)[..., None, None]
    take = functools.partial(jnp.take_along_axis, axis=-2)
    return on_automatic_axes(take, points, index, kept=weights.ndim - 1)


def largest(points: Float[Array, "*batch n d"], weights: Float[Array, "*batch n"]) -> Array:
    """The largest finite live coordinate in absolute value, as a constant (*batch, 1, 1)."""
    sizes = jnp.abs(jax.lax.stop_gradient(points))
    return jnp.where((weights != 0)[..., None] & (sizes < jnp.inf), sizes, 0).max(
        axis=(-2, -1), keepdims=True
    )


@jax.jit
def sanitise_points(
    points: Float[Array, "*batch n d"], weights: Float[Array, "*batch n"]
) -> Float[Array, "*batch n d"]:
    """Move each dead atom that is non-finite or far away onto a live one.

    An ordinary dead atom stays, because the derivative in its weight depends on where it is.
    """
    bound = jnp.maximum(largest(points, weights), 1)
    ordinary = (jnp.abs(points) / _ORDINARY <= bound).all(axis=-1)
    refuge = heaviest(jax.lax.stop_gradient(points), weights)
    return jnp.where((ordinary | (weights != 0))[..., None], points, refuge)


def map_atoms(
    f: Callable[[Array, Any], Array],
    points: Float[Array, "n d"],
    weights: Array,
    times: Array | None,
) -> Array:
    """f(point, time) at each atom, where f may be singular at a dead one, as the norm is at 0."""
    dead = weights == 0
    points = finite_gradient(points, dead[:, None])
    g, parameters = jax.closure_convert(f, points[0], None if times is None else times[0])

    def images(points: Array, parameters: list[Array]) -> Array:
        return jax.vmap(lambda y, time: g(y, time, *parameters))(points, times)

    if not parameters:
        return images(points, [])
    # The gradient in what f closes over is a sum over atoms, so the dead ones must stay out of it.
    live = images(jnp.where(dead[:, None], heaviest(points, weights), points), parameters)
    frozen = images(points, jax.lax.stop_gradient(parameters))
    return jnp.where(dead.reshape(-1, *[1] * (live.ndim - 1)), frozen, live)


def finite_gradient(x: Float[Array, "*shape"], dead: Bool[Array, "..."]) -> Float[Array, "*shape"]:
    """The identity. Where `dead`, its reverse-mode gradient saturates and is never NaN."""
    return _guard.bind(x, jnp.broadcast_to(dead, x.shape))


def _transpose(cotangent: Array | ad.Zero, _: object, dead: Array) -> list[Array | None]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    bound = saturation(cotangent.dtype)
    finite = jnp.clip(jnp.where(jnp.isnan(cotangent), 0, cotangent), -bound, bound)
    return [jnp.where(dead, finite, cotangent), None]


def batch_in_front(arrays: tuple[Array, ...], axes: tuple[int | None, ...]) -> list[Array]:
    """The arguments of a batching rule, each with the mapped axis first."""
    pairs = list(zip(arrays, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    return [
        jnp.broadcast_to(array, (size, *array.shape))
        if axis is None
        else jnp.moveaxis(array, axis, 0)
        for array, axis in pairs
    ]


# A primitive, because `custom_vjp` would rule out `jvp` and Hessians.
_guard = Primitive("mtt_finite_gradient")
_guard.def_impl(lambda x, dead: x)
_guard.def_abstract_eval(lambda x, dead: x)
mlir.register_lowering(_guard, lambda context, x, dead: [x])
ad.defjvp(_guard, lambda tangent, x, dead: _guard.bind(tangent, dead), None)
ad.primitive_transposes[_guard] = _transpose
batching.primitive_batchers[_guard] = lambda xs, axes: (_guard.bind(*batch_in_front(xs, axes)), 0)
