"""`Pooled`: a network that labels a measure through log ∫ exp(f) dμ."""

from typing import final

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from mtt.maps import (
    Conditioned,
    InContextMap,
    as_context,
    given_if_taken,
    jit_with_parts,
    query_function,
)
from mtt.measure import Measure
from mtt.sklearn._maps._regression import answer


def log_mean_exp(nu: Measure) -> Float[Array, " k"]:
    """Return log ∫ exp(y) dν(y) for each coordinate: the mean if y is small, else the maximum."""
    top = jnp.where(nu.weights[:, None] > 0, nu.points, -jnp.inf).max(0)
    return top + jnp.log(nu.with_points(jnp.exp(jnp.minimum(nu.points - top, 0))).mean())


@final
class Pooled(InContextMap):
    """The map Γ(μ, x; c) = readout(log ∫ exp(body(μ, y; c)) dμ(y), c), the same at every x.

    Each coordinate of the body has a sharpness β, and is pooled as log ∫ exp(β f) dμ / β.

    Args:
        body: The map of the atoms. It gets the condition if it takes one.
        readout: The linear layer that makes the label.
        sharpness: The βs. An atom of weight w decides a coordinate if it leads by log(1 / w) / β.
        is_pointwise: Whether the body ignores its context, so that time is linear in the atoms.
        c: The condition, which `given` sets.
    """

    def __init__(
        self,
        body: InContextMap,
        readout: nnx.Linear,
        sharpness: Float[Array, " k"],
        is_pointwise: bool,
        c: Float[Array, " covariates"] | None = None,
    ) -> None:
        self.body = body
        self.readout = readout
        self.sharpness = nnx.data(sharpness)
        self.is_pointwise = is_pointwise
        self.c = nnx.data(c)

    def given(self, c: ArrayLike) -> "Pooled":
        body = given_if_taken(self.body, c)
        return Pooled(body, self.readout, self.sharpness, self.is_pointwise, jnp.asarray(c))

    def takes_condition(self) -> bool:
        return self.is_pointwise or self.body.takes_condition()

    @jit_with_parts
    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        mu = as_context(mu)
        nu = as_context(self.body.push(mu, key=key))
        pooled = log_mean_exp(nu.with_points(self.sharpness * nu.points)) / self.sharpness
        label = self.readout(pooled if self.c is None else jnp.hstack([pooled, self.c]))
        f = query_function(answer, mu.dim, None, label, mu)
        return f, mu.with_points(f(mu.points, None))
