"""The parts of a geometric block, whose points are a place x followed by a token h."""

from typing import final

import jax.numpy as jnp
from flax import nnx
from jaxtyping import PRNGKeyArray

from mtt._util import initial
from mtt.maps import (
    Conditioned,
    Function,
    InContextMap,
    OnTokens,
    Points,
    RowFunction,
    Times,
    as_context,
    deferred,
    gated,
    query_function,
)
from mtt.measure import Measure, jit
from mtt.models._residual import Key, Norm, Residual


@final
class SpatialResidual(Residual):
    """The rule h ← h + f(x, norm(h)), which hands each sublayer the places and never moves them.

    The points are split just once, and joined again for the sublayer. XLA can then drop the
    gradient in the places.
    """

    def __init__(self, space: int) -> None:
        super().__init__()
        self.space = space

    def around(self, layer: InContextMap, norm: Norm, mu: Measure, key: Key) -> Conditioned:
        places, tokens = self._split(mu.points)
        seen = mu.with_points(jnp.hstack([places, tokens]))
        f, update = layer.condition_after(OnTokens(self.space, norm), seen, key)
        points = self._moved(places, tokens, update.points)
        return query_function(SpatialResidual._query, mu.dim, self, f), mu.with_points(points)

    def _query(self, layer: Function, points: Points, times: Times) -> Points:
        places, tokens = self._split(points)
        update = layer(jnp.hstack([places, tokens]), times)
        return self._moved(places, tokens, update)

    def _moved(self, places: Points, tokens: Points, update: Points) -> Points:
        _, step = self._split(update)
        return jnp.hstack([places, tokens + step])

    def _split(self, points: Points) -> list[Points]:
        return jnp.split(points, [self.space], axis=1)


@final
class GatedMLP(InContextMap):
    """The MLP of a geometric block, which maps (x, h) to (0, down(up(h) × silu(gate(h)))).

    This is the SwiGLU of Shazeer, GLU Variants Improve Transformer, 2020.
    """

    def __init__(self, space: int, width: int, hidden: int, *, rngs: nnx.Rngs) -> None:
        self.space = space
        self.width = width
        self.hidden = hidden
        self.up = initial.linear(width, hidden, rngs)
        self.gate = initial.linear(width, hidden, rngs)
        self.down = initial.linear(hidden, width, rngs, gain=0.5)

    @jit
    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        return self.condition_after(None, as_context(mu, self, self.space + self.width))

    def condition_after(
        self, norm: RowFunction, mu: Measure, key: PRNGKeyArray | None = None
    ) -> Conditioned:
        f = query_function(GatedMLP._answer, mu.dim, self, norm)
        return f, mu.with_points(self._answer(norm, mu.points))

    def _answer(self, norm: RowFunction, x: Points, times: Times = None) -> Points:
        x, before = deferred(norm, x, self.space)
        places, tokens = jnp.split(x, [self.space], axis=1)
        update = gated(self.up, self.gate, self.down, tokens, before)
        return jnp.hstack([jnp.zeros_like(places), update])
