"""An identity function that repairs the gradient that flows through it.

It is a primitive, because `custom_vjp` would rule out `jvp` and Hessians.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Bool, Float

from mtt._jax._batching import Axes, batch_in_front

Repair = Callable[[Array], Array]


def guard_gradient(
    x: Float[Array, "*shape"], where: Bool[Array, "..."], repair: Repair
) -> Float[Array, "*shape"]:
    """Return x. In reverse mode, pass the entries of its gradient at `where` through `repair`."""
    return _guard.bind(x, jnp.broadcast_to(where, x.shape), repair=repair)


def _jvp(tangent: Array, x: Array, where: Array, *, repair: Repair) -> Array:
    return _guard.bind(tangent, where, repair=repair)


def _transpose(
    cotangent: Array | ad.Zero, x: object, where: Array, *, repair: Repair
) -> list[Array | None]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    return [jnp.where(where, repair(cotangent), cotangent), None]


def _batch(arrays: Sequence[Array], axes: Axes, *, repair: Repair) -> tuple[Array, int]:
    return _guard.bind(*batch_in_front(arrays, axes), repair=repair), 0


_guard = Primitive("mtt_guard_gradient")
_guard.def_impl(lambda x, where, repair: x)
_guard.def_abstract_eval(lambda x, where, repair: x)
mlir.register_lowering(_guard, lambda context, x, where, repair: [x])
ad.defjvp(_guard, _jvp, None)
ad.primitive_transposes[_guard] = _transpose
batching.primitive_batchers[_guard] = _batch
