"""The pre-norm block that the transformer and its baselines are made of."""

from typing import final

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from mtt.maps import MLP, InContextMap
from mtt.maps._base import Conditioned, Function, Points, Times, admit, function
from mtt.maps._rows import affine, normalise
from mtt.measure import Measure


def layer_norm(width: int, rngs: nnx.Rngs) -> nnx.LayerNorm:
    """Layer norm with the two-pass variance, which survives a large common offset."""
    return nnx.LayerNorm(width, use_fast_variance=False, rngs=rngs)


@final
class Block(InContextMap):
    """x ← x + mixer(norm(x)), then x ← x + mlp(norm(x)). Only the mixer reads the context."""

    def __init__(self, mixer: InContextMap | None, width: int, hidden: int, rngs: nnx.Rngs) -> None:
        self.mixer_norm = None if mixer is None else layer_norm(width, rngs)
        self.mixer = mixer
        self.mlp_norm = layer_norm(width, rngs)
        self.mlp = MLP(width, width, hidden, rngs=rngs)

    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        mu = admit(mu)
        mix, y = None, mu.points
        if self.mixer is not None and self.mixer_norm is not None:
            mix, mixed = self.mixer.condition(mu.with_points(normalise(self.mixer_norm, y)), key)
            y = y + mixed.points
        return function(Block._answer, mu.dim, self, mix), mu.with_points(self._feed_forward(y))

    def _answer(self, mix: Function | None, x: Points, times: Times) -> Points:
        if mix is not None and self.mixer_norm is not None:
            x = x + mix(normalise(self.mixer_norm, x), times)
        return self._feed_forward(x)

    def _feed_forward(self, x: Points) -> Points:
        return x + self.mlp._answer(normalise(self.mlp_norm, x))


@final
class Pool(InContextMap):
    """The mixer of Deep Sets: A ∫ φ dμ, which is the same for every query."""

    def __init__(self, width: int, hidden: int, rngs: nnx.Rngs) -> None:
        self.features = nnx.Linear(width, hidden, rngs=rngs)
        self.output = nnx.Linear(hidden, width, rngs=rngs)

    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        mu = admit(mu)
        summary = self.output(mu.with_points(jax.nn.gelu(affine(self.features, mu.points))).mean())
        f = function(_constant, mu.dim, summary)
        return f, mu.with_points(f(mu.points))


def _constant(value: Array, x: Points, times: Times) -> Points:
    return jnp.broadcast_to(value, x.shape)
