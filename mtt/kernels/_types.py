"""The arrays that go into a pass of attention, and those that come out."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Real

Queries = Float[Array, "*batch m H k"]
Keys = Float[Array, "*batch n H k"]
Values = Float[Array, "*batch n H d_head"]
Weights = Float[Array, "*batch n"]
Times = tuple[Real[Array, "*batch m"], Real[Array, "*batch n"]] | None
Averages = Float[Array, "*batch m H d_head"]
LogMasses = Float[Array, "*batch m H"]
PerHead = Float[Array, "*batch m H 1"]  # a number for each query and head


class Inputs(NamedTuple):
    """The arguments of `Kernel.average`."""

    q: Queries
    k: Keys
    v: Values
    w: Weights
    times: Times

    @property
    def qkvw(self) -> tuple[Queries, Keys, Values, Weights]:
        """The inputs that have a derivative."""
        return self.q, self.k, self.v, self.w


class Attended(NamedTuple):
    """The result of a pass: the averages, and if it was asked for, log Σⱼ wⱼ exp(sⱼ).

    Here sⱼ are the logits, and the weights wⱼ are not normalised.
    """

    out: Averages
    log_sum: PerHead | None


def log_of(mass: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Take the logarithm of a mass. Where it is 0 the result is −∞, with a derivative of zero."""
    empty = mass == 0
    return jnp.where(empty, -jnp.inf, jnp.log(jnp.where(empty, 1, mass)))
