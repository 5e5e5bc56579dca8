"""Linear layers and layer norm, written so that XLA's CPU back end differentiates them quickly."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float


def matmul(x: Float[Array, "m a"], matrix: Float[Array, "a b"]) -> Float[Array, "m b"]:
    """x @ matrix. Under `vmap` over x, it stays one product of two matrices.

    With a batch axis, XLA would copy x into transposed order for the gradient in the matrix.
    """
    dtype = jnp.result_type(x, matrix)
    return _matmul.bind(x.astype(dtype), matrix.astype(dtype))


def _batch(arrays: tuple[Array, Array], axes: tuple[int | None, int | None]) -> tuple[Array, int]:
    x, matrix = arrays
    if axes[0] is None or axes[1] is not None:
        return jax.vmap(jnp.matmul, axes)(x, matrix), 0
    x = jnp.moveaxis(x, axes[0], 0)
    size, m, a = x.shape
    return matmul(x.reshape(size * m, a), matrix).reshape(size, m, matrix.shape[1]), 0


_matmul = Primitive("mtt_matmul")
_matmul.def_impl(jnp.matmul)
_matmul.def_abstract_eval(lambda x, matrix: jax.make_jaxpr(jnp.matmul)(x, matrix).out_avals[0])
mlir.register_lowering(_matmul, mlir.lower_fun(jnp.matmul, multiple_results=False))
ad.defjvp(_matmul, lambda dx, x, matrix: dx @ matrix, lambda dmatrix, x, matrix: x @ dmatrix)
batching.primitive_batchers[_matmul] = _batch


def affine(layer: nnx.Linear, x: Float[Array, "m a"]) -> Float[Array, "m b"]:
    """What `layer(x)` computes."""
    y = matmul(x, layer.kernel[...])
    return y if layer.bias is None else y + layer.bias[...]


def normalise(layer: Any, x: Float[Array, "m d"]) -> Float[Array, "m d"]:
    """What an `nnx.LayerNorm` computes."""
    return _standardise(x, layer.epsilon) * layer.scale[...] + layer.bias[...]


def _moments(x: Array, epsilon: float) -> tuple[Array, Array]:
    centred = x - x.mean(-1, keepdims=True)
    scale = jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + epsilon)
    return centred * scale, scale


_standardise = jax.custom_jvp(lambda x, epsilon: _moments(x, epsilon)[0], nondiff_argnums=(1,))


@_standardise.defjvp
def _standardise_jvp(epsilon: float, primals: tuple[Array], tangents: tuple[Array]) -> Any:
    # In this form the backward pass keeps one array of the size of x, in place of three.
    (y, scale), dx = _moments(primals[0], epsilon), tangents[0]
    return y, scale * (dx - dx.mean(-1, keepdims=True) - y * (y * dx).mean(-1, keepdims=True))
