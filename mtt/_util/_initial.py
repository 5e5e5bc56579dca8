"""Flax's initial parameters, without a program to compile for each shape.

A key's stream of numbers does not depend on the shape that is asked for. So a long draw, cut on
the host, holds the same ones. They must agree to the bit, as a checkpoint knows its call by a
digest of the initial parameters.
"""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from mtt._util._padding import is_eager, is_one_stream, placed_like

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


def normal(deviation: float | np.floating) -> Initializer:
    """Independent normal entries."""
    return functools.partial(_cut, nnx.initializers.normal(float(deviation)))


def gentle(key: PRNGKeyArray, shape: Shape, dtype: DTypeLike) -> Array:
    """A matrix that halves the size of its input."""
    return normal(_root(0.25 / shape[0], dtype))(key, shape, dtype)


def _lecun(key: PRNGKeyArray, shape: Shape, dtype: DTypeLike) -> Array:
    deviation = _root(1 / shape[0], dtype) / _TRUNCATED_DEVIATION
    # Whole numbers, as in flax: the default bounds are floats, and can round otherwise.
    draw = nnx.initializers.truncated_normal(float(deviation), lower=-2, upper=2)
    return _cut(draw, key, shape, dtype)


def _root(variance: float, dtype: DTypeLike) -> np.floating:
    """Rounded at each step, as in flax."""
    return np.sqrt(jnp.dtype(dtype).type(variance))


def _cut(
    draw: Initializer, key: PRNGKeyArray, shape: Shape, dtype: DTypeLike = jnp.float32
) -> Array:
    size = math.prod(shape)
    if size > max(_LENGTHS) or not (is_eager(key) and is_one_stream(key)):
        return draw(key, shape, dtype)
    length = min(length for length in _LENGTHS if length >= size)
    numbers = draw(key, (length,), dtype)
    return placed_like(numbers, np.asarray(numbers)[:size].reshape(shape).copy())
