"""One pass for the averages and, if asked, the log-masses: the frame of the kernels."""

import abc
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt.kernels._kernel import Averages, Kernel, Keys, LogMasses, Queries, Times, Values, Weights

PerHead = Float[Array, "*batch m H 1"]  # a number for each query and head

_HEAVY = 2.0**64  # larger weights might add up to more than a float32


class Inputs(NamedTuple):
    """The arguments of `Kernel.average`."""

    q: Queries
    k: Keys
    v: Values
    w: Weights
    times: Times

    @property
    def qkvw(self) -> tuple[Queries, Keys, Values, Weights]:
        """Those that have a derivative."""
        return self.q, self.k, self.v, self.w


class Attended(NamedTuple):
    """The averages, and if it was asked for, log Σⱼ wⱼ exp(sⱼ) with the weights as they came."""

    out: Averages
    log_sum: PerHead | None


class OnePass(Kernel):
    """A kernel that finds the log-mass on its way to the average."""

    @abc.abstractmethod
    def _attend(self, inputs: Inputs, wants_log: bool) -> Attended:
        """The pass."""

    def average(self, q: Queries, k: Keys, v: Values, w: Weights, times: Times) -> Averages:
        return self._attend(Inputs(q, k, v, w, times), wants_log=False).out

    def average_and_log_mass(
        self, q: Queries, k: Keys, v: Values, w: Weights, times: Times
    ) -> tuple[Averages, LogMasses]:
        inputs = Inputs(q, k, v, w, times)
        out, log_sum = self._attend(inputs, wants_log=True)
        assert log_sum is not None
        log_total = self._log_visible_weight(inputs)
        # Where no mass is visible, both logs are −∞.
        log_mass = log_sum - jnp.where(log_total == -jnp.inf, 0, log_total)
        return out, log_mass[..., 0]

    def _log_visible_weight(self, inputs: Inputs) -> Float[Array, "*batch #m 1 1"]:
        """log Σⱼ wⱼ, over the keys that each query sees."""
        unit = jnp.where(inputs.w.max(-1, keepdims=True) > _HEAVY, _HEAVY, 1)
        w = inputs.w / unit
        if inputs.times is None:
            total = w.sum(-1, keepdims=True)
        else:
            total = jnp.vectorize(_weight_until, signature="(n),(m),(n)->(m)")(w, *inputs.times)
        return (log_of(total) + jnp.log(unit))[..., None, None]


def _weight_until(w: Float[Array, " n"], query_times: Array, key_times: Array) -> Array:
    """The weight of the keys whose time is at most each query's."""
    order = jnp.argsort(key_times)
    running = jnp.cumulative_sum(w[order], include_initial=True)
    seen = jnp.searchsorted(key_times[order], query_times, side="right")
    return running[jnp.where(jnp.isnan(query_times), 0, seen)]


def log_of(mass: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The logarithm. Where there is no mass it is −∞, with a derivative of zero."""
    empty = mass == 0
    return jnp.where(empty, -jnp.inf, jnp.log(jnp.where(empty, 1, mass)))
