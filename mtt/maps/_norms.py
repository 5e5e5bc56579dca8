"""The norms of geometric blocks, whose points are a place followed by a token."""

import dataclasses
from collections.abc import Callable
from typing import final

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from mtt.measure import nan_if_infinite

RowFunction = Callable[[Array], Array] | None  # a norm or an activation; `None` is the identity

LARGEST_TOKEN = 2.0  # the root-mean-square size that no token exceeds after `soft_norm`


def applied(before: RowFunction, x: Float[Array, "m a"]) -> Float[Array, "m a"]:
    """Return before(x), with NaN in each row that is too large for a layer norm."""
    if before is None:
        return x
    if isinstance(before, nnx.LayerNorm):  # which returns its bias if the variance overflows
        precise = jax.lax.stop_gradient(x).astype(jnp.promote_types(x.dtype, jnp.float32))
        return jnp.where(jnp.isinf(precise.var(-1, keepdims=True)), jnp.nan, before(x))
    return before(x)


def soft_norm(h: Float[Array, "*m d"]) -> Float[Array, "*m d"]:
    """Return h / √(1 + mean(h²)/4), which is bounded like a layer norm but keeps small tokens."""
    mean_square = nan_if_infinite((h * h).mean(-1, keepdims=True))
    return h * jax.lax.rsqrt(1 + mean_square / LARGEST_TOKEN**2)


@final
class SoftNorm(nnx.Module):
    """The norm of a geometric block, which bounds large tokens and keeps the size of small ones."""

    def __call__(self, tokens: Float[Array, "m d"]) -> Float[Array, "m d"]:
        return soft_norm(tokens)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OnTokens:
    """A norm that leaves the first `space` coordinates as they are."""

    space: int = dataclasses.field(metadata={"static": True})
    norm: RowFunction

    def __call__(self, points: Float[Array, "m d"]) -> Float[Array, "m d"]:
        places, tokens = jnp.split(points, [self.space], axis=1)
        return jnp.hstack([places, applied(self.norm, tokens)])


def deferred(
    norm: RowFunction, points: Float[Array, "m d"], space: int | None
) -> tuple[Float[Array, "m d"], RowFunction]:
    """Apply a norm, or else return what is left to do to the tokens, for a linear layer to fuse."""
    if isinstance(norm, OnTokens) and norm.space == space:
        return points, norm.norm
    return applied(norm, points), None
