"""Flax's initial parameters, without a program to compile for each shape.

A key's stream of numbers does not depend on the shape that is asked for. So a long draw, cut on
the host, holds the same ones. They must agree to the bit, as a checkpoint knows its call by a
digest of the initial parameters.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from mtt._util.padding import first_rows, is_eager, is_one_stream, placed_like

Shape = tuple[int, ...]
Initializer = Callable[..., Array]  # (key, shape, dtype)

_LENGTHS = 2**16, 2**20  # of the long draws
_TRUNCATED_DEVIATION = 0.87962566103423978  # of a standard normal within ±2


def linear(
    in_dim: int,
    out_dim: int,
    rngs: nnx.Rngs,
    *,
    matrix: Initializer | None = None,
    bias: Initializer | None = nnx.initializers.zeros,
) -> nnx.Linear:
    """`nnx.Linear`, whose matrix is by default LeCun's."""
    if bias is None:
        return nnx.Linear(in_dim, out_dim, kernel_init=matrix or _lecun, use_bias=False, rngs=rngs)
    return nnx.Linear(in_dim, out_dim, kernel_init=matrix or _lecun, bias_init=bias, rngs=rngs)


def normal(deviation: float) -> Initializer:
    """Independent normal entries."""
    return functools.partial(_scaled, deviation, False)


def gentle(key: PRNGKeyArray, shape: Shape, dtype: DTypeLike) -> Array:
    """A matrix that halves the size of its input."""
    return _scaled(_root(0.25 / shape[0], dtype), False, key, shape, dtype)


def _lecun(key: PRNGKeyArray, shape: Shape, dtype: DTypeLike) -> Array:
    return _scaled(_root(1 / shape[0], dtype) / _TRUNCATED_DEVIATION, True, key, shape, dtype)


def _root(variance: float, dtype: DTypeLike) -> np.floating:
    """Rounded at each step, as in flax."""
    return np.sqrt(jnp.dtype(dtype).type(variance))


def _scaled(
    factor: float | np.floating,
    truncated: bool,
    key: PRNGKeyArray,
    shape: Shape,
    dtype: DTypeLike = jnp.float32,
) -> Array:
    size = math.prod(shape)
    if size > max(_LENGTHS) or not (is_eager(key) and is_one_stream(key)):
        return factor * _draw(key, shape, dtype, truncated)
    length = min(length for length in _LENGTHS if length >= size)
    numbers = first_rows(_draw(key, (length,), dtype, truncated), size)
    return placed_like(numbers, factor * np.asarray(numbers).reshape(shape))


@jax.jit(static_argnums=(1, 2, 3))
def _draw(key: PRNGKeyArray, shape: Shape, dtype: DTypeLike, truncated: bool) -> Array:
    if truncated:
        return jax.random.truncated_normal(key, -2, 2, shape, dtype)
    return jax.random.normal(key, shape, dtype)
