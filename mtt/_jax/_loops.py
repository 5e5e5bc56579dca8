"""Derivatives of loops whose length is known only when they run."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from mtt._jax._batching import anywhere

Tree = TypeVar("Tree")

_BLOCK = 64


def bounded_loop(
    body: Callable[[Int[Array, ""], Tree], Tree], start: Tree, count: Int[Array, ""], bound: int
) -> Tree:
    """Run `fori_loop(0, count, body, start)` with a reverse derivative, for a count up to `bound`.

    A gradient stores one state for each block of rounds, and those within a single block. Under
    `vmap` every example runs to the largest count, so the body must do nothing past its own.
    """

    def rounds(f: Callable[[Array, Tree], Tree], state: Tree, indices: Array) -> Tree:
        @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
        def if_due(state: Tree, i: Array) -> tuple[Tree, None]:
            return jax.lax.cond(anywhere(i < count), f, lambda _, state: state, i, state), None

        return jax.lax.scan(if_due, state, indices)[0]

    def block(first: Array, state: Tree) -> Tree:
        return rounds(body, state, first + jnp.arange(_BLOCK))

    return rounds(block, start, jnp.arange(0, bound, _BLOCK))


@jax.custom_jvp
def with_derivative_of(value: Array, twin: Array) -> Array:
    """Return `value`, with the derivative of `twin`. If none is taken, XLA drops the twin."""
    return value


@with_derivative_of.defjvp
def _(arrays: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return with_derivative_of(*arrays), tangents[1]
