"""Maps over many rows in bounded memory."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Shaped

_Result = TypeVar("_Result")  # a pytree of arrays, which gains a leading axis of rows

BLOCK = 2**20  # entries of a matrix to hold at once


def ceil_div(n: int, d: int) -> int:
    """Return ⌈n / d⌉."""
    return -(-n // d)


def is_symbolic(*sizes: int) -> bool:
    """Tell whether any of these sizes is unknown, as it may be under `jax.export`."""
    return any(map(jax.export.is_symbolic_dim, sizes))


def in_blocks(f: Callable[..., _Result], rows: int, *arrays: Shaped[Array, "n ..."]) -> _Result:
    """Like `vmap`, but over at most `rows` rows at a time, in the backward pass too."""
    n = arrays[0].shape[0]
    if is_symbolic(n, rows):
        return jax.lax.map(lambda row: jax.checkpoint(f)(*row), arrays)
    blocks = ceil_div(n, max(rows, 1))
    if blocks <= 1:
        return jax.checkpoint(jax.vmap(f))(*arrays)
    rows = ceil_div(n, blocks)
    # Repeating the last row fills the last block, where `lax.map` would compile f a second time.
    index = jnp.minimum(jnp.arange(blocks * rows), n - 1).reshape(blocks, rows)
    on_block = jax.checkpoint(lambda arrays: jax.vmap(f)(*arrays), prevent_cse=False)
    results = jax.lax.map(on_block, [array[index] for array in arrays])
    return jax.tree.map(lambda result: result.reshape(-1, *result.shape[2:])[:n], results)
