"""The pre-norm block that the transformer and its baselines are made of."""

import abc
from typing import final

from flax import nnx
from jaxtyping import PRNGKeyArray, PyTree

from mtt.maps import (
    MLP,
    Attention,
    Conditioned,
    Function,
    InContextMap,
    Points,
    Times,
    applied,
    as_context,
    condition,
    fused_condition,
    given_if_taken,
    query_function,
)
from mtt.measure import Measure, known_sanitised
from mtt.mixers import Pool
from mtt.models._layers import layer_norm, residual


class MixingBlock(InContextMap):
    """A block that reads the context through its mixer alone, and passes any condition to it."""

    mixer: InContextMap | None

    @abc.abstractmethod
    def _condition(
        self, mixer: InContextMap | None, mu: Measure, key: PRNGKeyArray | None
    ) -> Conditioned:
        """`condition`, with this mixer in the place of the block's own."""

    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        return self._condition(self.mixer, mu, key)

    def given(self, c: PyTree) -> InContextMap:
        if self.mixer is None or not self.takes_condition():
            return super().given(c)
        return _GivenBlock(self, given_if_taken(self.mixer, c))

    def takes_condition(self) -> bool:
        return self.mixer is not None and self.mixer.takes_condition()


@final
class _GivenBlock(InContextMap):
    """A block, and its mixer under a condition."""

    def __init__(self, block: MixingBlock, mixer: InContextMap) -> None:
        self.block = block
        self.mixer = mixer

    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        return self.block._condition(self.mixer, mu, key)


@final
class Block(MixingBlock):
    """x ← x + mixer(norm(x)), then x ← x + mlp(norm(x)). Only the mixer reads the context."""

    def __init__(self, mixer: InContextMap | None, width: int, hidden: int, rngs: nnx.Rngs) -> None:
        self.mixer_norm = None if mixer is None else layer_norm(width, rngs)
        self.mixer = mixer
        self.mlp_norm = layer_norm(width, rngs)
        self.mlp = MLP(width, width, hidden, rngs=rngs)

    def _condition(
        self, mixer: InContextMap | None, mu: Measure, key: PRNGKeyArray | None
    ) -> Conditioned:
        mu = as_context(mu)
        mix = None
        y = mu.points
        if mixer is not None and self.mixer_norm is not None:
            mix, mixed = _condition_after(self.mixer_norm, mixer, mu, key)
            y = y + mixed.points
        nu = mu.with_points(self._feed_forward(y))
        if isinstance(mixer, Attention | Pool | None):
            nu = known_sanitised(nu)  # behind a layer norm, these move no atom far
        return query_function(Block._answer, mu.dim, self, mix), nu

    def _answer(self, mix: Function | None, x: Points, times: Times) -> Points:
        if mix is not None:
            x = x + mix(x, times)
        return self._feed_forward(x)

    def _feed_forward(self, x: Points) -> Points:
        return residual(self.mlp._after, self.mlp_norm, x)


def _condition_after(
    norm: nnx.LayerNorm, mixer: InContextMap, mu: Measure, key: PRNGKeyArray | None
) -> Conditioned:
    """Condition mixer ⋄ norm."""
    if isinstance(mixer, Attention) and not mixer.skip:
        return fused_condition(mixer, mu, norm)
    mix, mixed = condition(mixer, mu.with_points(applied(norm, mu.points)), key)
    if mixed.dim != mu.dim:
        raise ValueError(
            f"A block adds its mixer's output to tokens of width {mu.dim}, but this "
            f"{type(mixer).__name__} returns dimension {mixed.dim}. Make it keep the dimension."
        )
    return query_function(_mix_normalised, mu.dim, mix, norm), mixed


def _mix_normalised(mix: Function, norm: nnx.LayerNorm, x: Points, times: Times) -> Points:
    return mix(applied(norm, x), times)
