"""Initial parameters that compile no program for each new shape, so that models build quickly."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, PRNGKeyArray

from mtt._util._checks import numpy_for

Initializer = Callable[..., Array]  # (key, shape, dtype), as in flax

_LENGTHS = 2**16, 2**20  # of the draws from which smaller arrays are cut


def linear(
    in_dim: int,
    out_dim: int,
    rngs: nnx.Rngs,
    *,
    gain: float = 1,
    bias: Initializer | None = nnx.initializers.zeros,
) -> nnx.Linear:
    """Return an `nnx.Linear` whose matrix multiplies the size of its input by about `gain`."""
    return nnx.Linear(
        in_dim,
        out_dim,
        kernel_init=normal(gain / math.sqrt(in_dim)),
        use_bias=bias is not None,
        bias_init=bias or nnx.initializers.zeros,
        rngs=rngs,
    )


def normal(deviation: float) -> Initializer:
    """Return an initialiser of independent normal entries with this standard deviation.

    It draws a long vector, of one of few lengths, and cuts it on the host unless it is traced.
    So a key gives the same parameters inside `jit` and `vmap` as outside.
    """

    def draw(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> Array:
        size = math.prod(shape)
        length = next((length for length in _LENGTHS if length >= size), size)
        # An array that memory could not hold raises here, and would abort the process in NumPy.
        numbers = jax.block_until_ready(jax.random.normal(key, (length,), dtype))
        entries = numpy_for(numbers).asarray(numbers)[:size]
        return jax.device_put(deviation * entries.reshape(shape))

    return draw
