"""Lets a function know whether its derivative in an argument is being taken."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Bool

from mtt._jax._batching import Axes


def is_differentiated(x: Array) -> Bool[Array, ""]:
    """Tell whether an enclosing `jvp` or `grad` differentiates in x, even from outside a `jit`."""
    return _flag.bind(x) > 0


def _zero(_: Array) -> Array:
    return jnp.float32(0)


def _jvp(arrays: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    return jnp.float32(1), jnp.float32(0)


def _batch(arrays: Sequence[Array], axes: Axes) -> tuple[Array, None]:
    return _flag.bind(*arrays), None


# It is 0, until differentiation in its argument replaces it by 1.
_flag = Primitive("mtt_differentiated")
_flag.def_impl(_zero)
_flag.def_abstract_eval(lambda x: ShapedArray((), jnp.float32))
mlir.register_lowering(_flag, mlir.lower_fun(_zero, multiple_results=False))
ad.primitive_jvps[_flag] = _jvp
batching.primitive_batchers[_flag] = _batch
