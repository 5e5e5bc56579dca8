"""Flax's initial parameters, without a program to compile for each shape.

A key's stream of numbers does not depend on the shape that is asked for. So a long draw, cut on
the host, holds the same ones.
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

from mtt._jax.compiling import quick_jit
from mtt._util.checks import is_key
from mtt._util.padding import first_rows, is_eager, placed_like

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
    return _scaled(math.sqrt(0.25 / shape[0]), False, key, shape, dtype)


def _lecun(key: PRNGKeyArray, shape: Shape, dtype: DTypeLike) -> Array:
    return _scaled(math.sqrt(1 / shape[0]) / _TRUNCATED_DEVIATION, True, key, shape, dtype)


def _scaled(
    factor: float, truncated: bool, key: PRNGKeyArray, shape: Shape, dtype: DTypeLike = jnp.float32
) -> Array:
    size = math.prod(shape)
    if size > max(_LENGTHS) or not (is_eager(key) and _is_one_stream(key)):
        return factor * _draw(key, shape, dtype, truncated)
    length = min(length for length in _LENGTHS if length >= size)
    numbers = first_rows(_draw(key, (length,), dtype, truncated), size)
    return placed_like(numbers, factor * np.asarray(numbers).reshape(shape))


def _is_one_stream(key: PRNGKeyArray) -> bool:
    is_threefry = is_key(key) and jax.random.key_impl(key) == "threefry2x32"
    return is_threefry and jax.config.jax_threefry_partitionable  # pyright: ignore[reportAttributeAccessIssue]


@functools.partial(quick_jit, static_argnums=(1, 2, 3))
def _draw(key: PRNGKeyArray, shape: Shape, dtype: DTypeLike, truncated: bool) -> Array:
    if truncated:
        return jax.random.truncated_normal(key, -2, 2, shape, dtype)
    return jax.random.normal(key, shape, dtype)
