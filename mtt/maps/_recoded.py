"""A map that rescales its condition before it passes it on."""

from typing import Protocol, final

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from mtt._jax import highest_precision
from mtt._util import float_array
from mtt.maps._base import Conditioned, InContextMap
from mtt.measure import Measure


class Code(Protocol):
    """A flax module that maps vectors of one length, as `nnx.Linear` does."""

    @property
    def in_features(self) -> int: ...

    def __call__(self, c: Array, /) -> ArrayLike: ...


@final
class Recoded(InContextMap):
    """A map whose `given(c)` is `body.given(code(c))`, so that c can be in the user's units."""

    def __init__(self, body: InContextMap, code: Code) -> None:
        self.body = body
        self.code = code

    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        raise ValueError(
            f"This model needs a condition. Call model.given(c), with c of {self._shape}."
        )

    def given(self, c: ArrayLike) -> InContextMap:
        vector = jnp.atleast_1d(float_array(c, "The condition"))
        if vector.shape != (self.code.in_features,):
            raise ValueError(
                f"The condition must have {self._shape}, got {vector.shape}. It holds each number "
                "as it is, and each class as a vector of zeros and a one."
            )
        return self.body.given(highest_precision(self.code.__call__)(vector))

    @property
    def _shape(self) -> str:
        return f"shape ({self.code.in_features},)"
