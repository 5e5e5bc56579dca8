"""The arrays that go into a pass of attention, and those that come out."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Real

from mtt._util import is_symbolic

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
    def variables(self) -> tuple[Queries, Keys, Values, Weights]:
        """The inputs that have a derivative."""
        return self.q, self.k, self.v, self.w

    def at(self, variables: Sequence[Array]) -> "Inputs":
        """Return the inputs with other variables, and the same times."""
        q, k, v, w = variables
        return Inputs(q, k, v, w, self.times)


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


def widened(array: Float[Array, "*rows _"], size: int) -> Float[Array, "*rows size"]:
    """Pad the last axis with zeros to this size."""
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, size - array.shape[-1])])


def count_until(ordered: Real[Array, " n"], times: Real[Array, " m"]) -> Int[Array, " m"]:
    """Count, for each of the times, the sorted ones that are no later."""
    n = ordered.size
    if not is_symbolic(n):
        return jnp.searchsorted(ordered, times, side="right").astype(jnp.int32)
    # A bisection must know its depth. A stable sort puts each time after the sorted ones it ties.
    order = jnp.argsort(jnp.concatenate([ordered, times]), stable=True)
    return jnp.cumsum(order < n, dtype=jnp.int32)[jnp.argsort(order)[n:]]


def integer_times(times: Times) -> Times:
    """Replace times by their ranks in int32, which hide the same keys from each query."""
    if times is None or times[0].dtype == jnp.int32:
        return times

    rank = jnp.vectorize(count_until, signature="(n),(m)->(m)")
    query_times, key_times = times
    ordered = jnp.sort(key_times)
    query_ranks = jnp.where(jnp.isnan(query_times), 0, rank(ordered, query_times))
    return query_ranks, rank(ordered, key_times)
