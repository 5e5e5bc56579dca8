"""Sends values to the host from inside any of JAX's transformations."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, PyTree

T = TypeVar("T")


def send_to_host(receive: Callable[[T], None], values: T) -> None:
    """Like `jax.debug.callback`, but under `vmap` it makes one call, with the batch in front."""

    @custom_vmap
    def send(values: T) -> None:
        jax.debug.callback(receive, values)

    @send.def_vmap
    def _(size: int, are_mapped: list[PyTree], values: T) -> tuple[None, None]:
        def for_each_example(x: Array, is_mapped: bool) -> Array:
            return x if is_mapped else jnp.broadcast_to(x, (size, *x.shape))

        send(jax.tree.map(for_each_example, values, *are_mapped))
        return None, None

    send(jax.lax.stop_gradient(values))
