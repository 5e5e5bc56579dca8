"""Expands the distance in the logit ⟨q, k⟩/√k − |x − y|², for a kernel that knows no places.

The places x and y are the first `space` coordinates of the queries and of the keys.
"""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt.kernels._softmax import clean
from mtt.kernels._types import Inputs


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
