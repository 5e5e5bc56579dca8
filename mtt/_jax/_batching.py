"""Helpers for code that runs under `vmap`, and for the batching rules of primitives."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array, Bool

Axes = Sequence[int | None]  # each argument's mapped axis, if it has one


def batch_in_front(arrays: Sequence[Array], axes: Axes) -> list[Array]:
    """Move the mapped axis of each argument to the front, and broadcast those that have none."""
    pairs = list(zip(arrays, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)

    def in_front(array: Array, axis: int | None) -> Array:
        if axis is None:
            return jnp.broadcast_to(array, (size, *array.shape))
        return jnp.moveaxis(array, axis, 0)

    return [in_front(array, axis) for array, axis in pairs]


def anywhere(condition: Bool[Array, "..."]) -> Bool[Array, ""]:
    """Tell whether any entry is true, in any example of an enclosing `vmap`.

    Use it as the predicate of `lax.cond`, which runs both branches if its predicate differs between
    the examples.
    """
    return _anywhere.bind(condition.any())


def _batch(conditions: Sequence[Array], axes: Axes) -> tuple[Array, None]:
    """Reduce over the mapped axis too, so that the result is not mapped."""
    return anywhere(*conditions), None


_anywhere = Primitive("mtt_anywhere")
_anywhere.def_impl(lambda condition: condition)
_anywhere.def_abstract_eval(lambda condition: condition)
mlir.register_lowering(_anywhere, lambda context, condition: [condition])
batching.primitive_batchers[_anywhere] = _batch
