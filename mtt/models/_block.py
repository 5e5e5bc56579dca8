"""The pre-norm block that the transformer and its baselines are made of."""

from typing import final

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from mtt.maps import MLP, Attention, InContextMap
from mtt.maps._base import Conditioned, Function, Points, Times, as_context, query_function
from mtt.maps._rows import affine
from mtt.measure import Measure
from mtt.measure._measure import known_sanitised
from mtt.models._layers import layer_norm


@final
class Block(InContextMap):
    """x ← x + mixer(norm(x)), then x ← x + mlp(norm(x)). Only the mixer reads the context."""

    def __init__(self, mixer: InContextMap | None, width: int, hidden: int, rngs: nnx.Rngs) -> None:
        self.mixer_norm = None if mixer is None else layer_norm(width, rngs)
        self.mixer = mixer
        self.mlp_norm = layer_norm(width, rngs)
        self.mlp = MLP(width, width, hidden, rngs=rngs)

    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        mu = as_context(mu)
        mix, y = None, mu.points
        if self.mixer is not None and self.mixer_norm is not None:
            mix, mixed = _after_norm(self.mixer, self.mixer_norm, mu, key)
            y = y + mixed.points
        nu = mu.with_points(self._feed_forward(y))
        # Behind a layer norm, attention and the MLP move every atom by a bounded amount.
        bounded = isinstance(self.mixer, Attention | Pool | None)
        return query_function(Block._answer, mu.dim, self, mix), known_sanitised(
            nu
        ) if bounded else nu

    def _answer(self, mix: Function | None, x: Points, times: Times) -> Points:
        return self._feed_forward(x if mix is None else x + mix(x, times))

    def _feed_forward(self, x: Points) -> Points:
        return x + self.mlp._after(self.mlp_norm, x)


def _after_norm(
    mixer: InContextMap, norm: nnx.LayerNorm, mu: Measure, key: PRNGKeyArray | None
) -> Conditioned:
    """Condition mixer ⋄ norm."""
    if isinstance(mixer, Attention) and not mixer.skip:
        return mixer._condition(mu, norm)  # which never stores the normalised points
    mix, mixed = mixer.condition(mu.with_points(norm(mu.points)), key)
    return query_function(_mix_normalised, mu.dim, mix, norm), mixed


def _mix_normalised(mix: Function, norm: nnx.LayerNorm, x: Points, times: Times) -> Points:
    return mix(norm(x), times)


@final
class Pool(InContextMap):
    """The mixer of Deep Sets: A ∫ φ dμ, which is the same for every query."""

    def __init__(self, width: int, hidden: int, rngs: nnx.Rngs) -> None:
        self.features = nnx.Linear(width, hidden, rngs=rngs)
        self.output = nnx.Linear(hidden, width, rngs=rngs)

    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        mu = as_context(mu)
        summary = self.output(mu.with_points(jax.nn.gelu(affine(self.features, mu.points))).mean())
        f = query_function(_constant, mu.dim, summary)
        return f, mu.with_points(f(mu.points))


def _constant(value: Array, x: Points, times: Times) -> Points:
    return jnp.broadcast_to(value, x.shape)
