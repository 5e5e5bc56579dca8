"""Attention whose logits ⟨q, k⟩/√k − |x − y|² have a distance in them.

The places x and y are the first `space` coordinates of the queries and of the keys. The fused
kernels subtract them directly. Every other kernel gets the square expanded into an inner product.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt.kernels._derivatives import Gradients, Softmax
from mtt.kernels._softmax import clean
from mtt.kernels._tiled import InTiles
from mtt.kernels._types import Attended, Inputs, Keys, Queries

MOST_DIRECT = 3  # coordinates of a place; with more, the inner product is much the faster


def expanded(inputs: Inputs, space: int) -> Inputs:
    """Return inputs with the same logits, through −|x − y|² = ⟨(2x, −1, −|x|²), (y, |y|², 1)⟩."""
    if not space:
        return inputs
    x, q = jnp.split(inputs.q, [space], axis=-1)
    cleaned, _ = clean(inputs.k, inputs.v, inputs.w, None)  # as squares would spread a NaN
    y, k = jnp.split(cleaned, [space], axis=-1)
    one = jnp.ones_like(x[..., :1])
    queries = jnp.concatenate([q / math.sqrt(q.shape[-1]), 2 * x, -one, -squared_norm(x)], axis=-1)
    keys = jnp.concatenate([k, y, squared_norm(y), jnp.ones_like(y[..., :1])], axis=-1)
    return inputs._replace(q=math.sqrt(keys.shape[-1]) * queries, k=keys)  # a kernel divides by it


def squared_norm(x: Float[Array, "*rows d"]) -> Float[Array, "*rows 1"]:
    """Return |x|², as a column."""
    return (x * x).sum(-1, keepdims=True)


class Expanding(NamedTuple):
    """The tiled passes, which know no places, made to take them."""

    passes: InTiles
    space: int

    def forward(self, inputs: Inputs) -> Softmax:
        return self.passes.forward(expanded(inputs, self.space))

    def backward(self, inputs: Inputs, known: Softmax, g: Attended, wants_dw: bool) -> Gradients:
        def expand(q: Queries, k: Keys) -> tuple[Queries, Keys]:
            q, k, *_ = expanded(inputs._replace(q=q, k=k), self.space)
            return q, k

        (q, k), pullback = jax.vjp(expand, inputs.q, inputs.k)
        dq, dk, dv, dw = self.passes.backward(inputs._replace(q=q, k=k), known, g, wants_dw)
        dq, dk = pullback((dq, dk))
        return Gradients(dq, dk, dv, dw)
