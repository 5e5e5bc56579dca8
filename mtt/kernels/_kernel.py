"""`Kernel`, the interface of every way to compute attention."""

import abc
from dataclasses import dataclass
from typing import TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt.kernels._default import by_default
from mtt.kernels._places import expanded
from mtt.kernels._softmax import shift_of
from mtt.kernels._types import (
    Attended,
    Averages,
    Inputs,
    Keys,
    LogMasses,
    Queries,
    Times,
    Values,
    Weights,
    count_until,
    log_of,
)

Tree = TypeVar("Tree")

REMEDY = "Use kernel=None or mtt.kernels.Tiled()."  # for a call that a kernel cannot take
_HEAVY = 2.0**64  # larger weights might add up to more than a float32


class Kernel(abc.ABC):
    """The base class of the ways to compute `mtt.attend`.

    A kernel of your own is a frozen dataclass that implements `average`. This one asks a GPU not
    to round its products:

    >>> import dataclasses
    >>> import jax
    >>> import jax.numpy as jnp
    >>> import mtt
    >>> @dataclasses.dataclass(frozen=True)
    ... class Precise(mtt.kernels.Kernel):
    ...     def average(self, q, k, v, w, times):
    ...         with jax.default_matmul_precision("highest"):
    ...             return mtt.kernels.Tiled().average(q, k, v, w, times)
    >>> zeros, values = jnp.zeros((2, 1, 1)), jnp.array([[[0.0]], [[4.0]]])
    >>> print(f"{mtt.attend(zeros[:1], zeros, values, [1, 3], kernel=Precise()).item():.3f}")
    3.000
    """

    @abc.abstractmethod
    def average(self, q: Queries, k: Keys, v: Values, w: Weights, times: Times) -> Averages:
        """Compute Σⱼ wⱼ exp(⟨q, kⱼ⟩/√k) vⱼ / Σⱼ wⱼ exp(⟨q, kⱼ⟩/√k), for each query and head.

        `mtt.attend` calls it under `jax.jit`, with the kernel as a static argument. The arrays
        are checked and not empty. They share one batch shape, and q, k, v and w share one float
        type of at least 32 bits. A kernel must guarantee that:

        - A key of weight zero changes no value, even if it holds NaN or has the largest logit.
        - A query sees only the keys whose time is at most its own, whatever the others hold.
        - A query that sees no mass gets zero.
        - JAX can batch and differentiate it. At a weight of zero, the derivative is one-sided.

        A call that it cannot take should raise `ValueError`.

        Args:
            q: Queries, (*batch, m, H, k).
            k: Keys, (*batch, n, H, k).
            v: Values, (*batch, n, H, d_head).
            w: The keys' weights, (*batch, n). They are non-negative, and need not sum to 1.
            times: `None`, or the queries' times (*batch, m) and the keys' (*batch, n), in one type.

        Returns:
            The averages, (*batch, m, H, d_head).
        """

    def average_and_log_mass(
        self, q: Queries, k: Keys, v: Values, w: Weights, times: Times
    ) -> tuple[Averages, LogMasses]:
        """Return `average`, and the log-mass log(Σⱼ wⱼ exp(⟨q, kⱼ⟩/√k) / Σⱼ wⱼ) of visible keys.

        The log-mass is −∞ where a query sees no mass. Unless a kernel overrides this method, it
        comes from a second pass, through the default kernel.
        """
        inputs = Inputs(q, k, v[..., :1], w, times)
        log_mass = _log_mass(by_default(inputs, wants_log=True), log_visible_weight(inputs))
        return self.average(q, k, v, w, times), log_mass

    def _receive(self, arrays: Tree) -> Tree:
        """Move the arrays, if need be, to devices that this kernel can take them from."""
        return arrays

    def _with_places(self, space: int) -> "Kernel":
        """Return a kernel for which the first `space` coordinates of q and k are places."""
        return _Expanded(self, space)


@dataclass(frozen=True)
class _Expanded(Kernel):
    """A kernel that gets the distance between two places as part of its inner product."""

    kernel: Kernel
    space: int

    def average(self, q: Queries, k: Keys, v: Values, w: Weights, times: Times) -> Averages:
        return self.kernel.average(*expanded(Inputs(q, k, v, w, times), self.space))

    def average_and_log_mass(
        self, q: Queries, k: Keys, v: Values, w: Weights, times: Times
    ) -> tuple[Averages, LogMasses]:
        return self.kernel.average_and_log_mass(*expanded(Inputs(q, k, v, w, times), self.space))


class OnePass(Kernel):
    """A kernel that finds the average and the log-mass in one pass, and subtracts places itself."""

    @abc.abstractmethod
    def _attend(self, inputs: Inputs, wants_log: bool, space: int = 0) -> Attended:
        """Run the pass, which returns the log of its sum too if `wants_log`.

        The first `space` coordinates of the queries and of the keys are places.
        """

    def average(self, q: Queries, k: Keys, v: Values, w: Weights, times: Times) -> Averages:
        return self._attend(Inputs(q, k, v, w, times), wants_log=False).out

    def average_and_log_mass(
        self, q: Queries, k: Keys, v: Values, w: Weights, times: Times
    ) -> tuple[Averages, LogMasses]:
        inputs = Inputs(q, k, v, w, times)
        attended = self._attend(inputs, wants_log=True)
        return attended.out, _log_mass(attended, self._log_total(inputs))

    def _log_total(self, inputs: Inputs) -> Float[Array, "*batch #m 1 1"]:
        """Return log Σⱼ wⱼ, over the keys that each query sees."""
        return log_visible_weight(inputs)

    def _with_places(self, space: int) -> Kernel:
        return _Spatial(self, space)


@dataclass(frozen=True)
class _Spatial(OnePass):
    """A `OnePass` kernel, told that `space` coordinates of the queries and keys are places."""

    kernel: OnePass
    space: int

    def _attend(self, inputs: Inputs, wants_log: bool, space: int = 0) -> Attended:
        return self.kernel._attend(inputs, wants_log, self.space + space)

    def _log_total(self, inputs: Inputs) -> Float[Array, "*batch #m 1 1"]:
        return self.kernel._log_total(inputs)


def _log_mass(attended: Attended, log_total: Float[Array, "*batch #m 1 1"]) -> LogMasses:
    """Turn log Σⱼ wⱼ exp(sⱼ) into the log-mass, for which the weights sum to 1."""
    assert attended.log_sum is not None
    # Where no mass is visible, both logs are −∞.
    return (attended.log_sum - shift_of(log_total))[..., 0]


def log_visible_weight(inputs: Inputs) -> Float[Array, "*batch #m 1 1"]:
    """Compute log Σⱼ wⱼ, over the keys that each query sees."""
    unit = jnp.where(inputs.w.max(-1, keepdims=True) > _HEAVY, _HEAVY, 1)
    w = inputs.w / unit
    if inputs.times is None:
        total = w.sum(-1, keepdims=True)
    else:
        total = jnp.vectorize(_weight_until, signature="(n),(m),(n)->(m)")(w, *inputs.times)
    return (log_of(total) + jnp.log(unit))[..., None, None]


def _weight_until(w: Float[Array, " n"], query_times: Array, key_times: Array) -> Array:
    """Sum the weights of the keys whose time is at most each query's."""
    order = jnp.argsort(key_times)
    running = jnp.cumulative_sum(w[order], include_initial=True)
    seen = count_until(key_times[order], query_times)
    return running[jnp.where(jnp.isnan(query_times), 0, seen)]


def check_kernel(kernel: object) -> None:
    """Refuse anything but a kernel or `None`."""
    if kernel is not None and not isinstance(kernel, Kernel):
        raise ValueError(
            f"kernel must be None or a value such as mtt.kernels.Tiled(), got {kernel!r}."
        )
