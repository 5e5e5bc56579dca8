"""What a kernel needs to know before it skips work, under any of JAX's transformations."""

import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Bool

from mtt.kernels._kernel import Weights


def anywhere(condition: Bool[Array, "..."]) -> Bool[Array, ""]:
    """Whether any entry is true, in any example of an enclosing `vmap`.

    Given a condition that differs between examples, `lax.cond` would run both of its branches.
    """
    return _anywhere.bind(condition.any())


_anywhere = Primitive("mtt_anywhere")
_anywhere.def_impl(lambda condition: condition)
_anywhere.def_abstract_eval(lambda condition: condition)
mlir.register_lowering(_anywhere, lambda context, condition: [condition])
batching.primitive_batchers[_anywhere] = lambda conditions, axes: (anywhere(*conditions), None)


def needed(w: Weights) -> Bool[Array, "*batch n"]:
    """The keys that cannot be skipped: the live ones, and all if the derivative in w is wanted."""
    return (w != 0) | (_differentiated.bind(w) > 0)


def _zero(_: Array) -> Array:
    return jnp.float32(0)


# It is 0, until differentiation in its argument replaces it by 1.
_differentiated = Primitive("mtt_differentiated")
_differentiated.def_impl(_zero)
_differentiated.def_abstract_eval(lambda w: ShapedArray((), jnp.float32))
mlir.register_lowering(_differentiated, mlir.lower_fun(_zero, multiple_results=False))
ad.primitive_jvps[_differentiated] = lambda ws, tangents: (jnp.float32(1), jnp.float32(0))
batching.primitive_batchers[_differentiated] = lambda ws, axes: (_differentiated.bind(*ws), None)
