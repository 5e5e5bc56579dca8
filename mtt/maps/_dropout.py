"""Dropout that keeps a model a function of the measure."""

import numbers
from typing import final

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from mtt._util import describe
from mtt.maps._base import Conditioned, InContextMap, as_context
from mtt.maps._function import Points, Times, query_function
from mtt.measure import Measure, jit


@final
class Dropout(InContextMap):
    """Dropout as an in-context map: zeroes each coordinate with probability `rate`.

    The other coordinates are divided by 1 − rate. The mask is drawn from the key and the atom's
    time, never from its row. So the output still depends on the measure alone, and atoms without
    times share one mask. With no key this is the identity: `fit` passes a key, and `evaluate` does
    not.

    Args:
        rate: The probability of a zero, at least 0 and below 1.

    >>> import jax
    >>> import numpy as np
    >>> import mtt
    >>> mu = mtt.Measure(np.ones((2, 6)), times=[7, 7])
    >>> first, second = mtt.Dropout(0.5).push(mu, key=jax.random.key(0)).points.tolist()
    >>> first == second, set(first)
    (True, {0.0, 2.0})
    """

    def __init__(self, rate: float) -> None:
        check_rate(rate, "rate")
        self.rate = float(rate)

    @jit
    def condition(self, mu: Measure, key: PRNGKeyArray | None = None) -> Conditioned:
        """Fix the masks, which the key decides. With no key, return the identity and μ."""
        mu = as_context(mu)
        key = None if self.rate == 0 else key
        f = query_function(Dropout._answer, mu.dim, self, key)
        return f, mu.with_points(self._answer(key, mu.points, mu.times))

    def _answer(self, key: PRNGKeyArray | None, x: Points, times: Times) -> Points:
        return drop(self.rate, key, x, times)


def check_rate(rate: float, name: str) -> None:
    """Refuse anything but a probability below 1."""
    if not (isinstance(rate, numbers.Real) and 0 <= float(rate) < 1):
        raise ValueError(f"{name} must be a probability in [0, 1), got {describe(rate)}.")


def drop(rate: float, key: PRNGKeyArray | None, x: Points, times: Times) -> Points:
    """Apply dropout to rows, with one mask for each time."""
    if key is None or rate == 0:
        return x

    def kept(time: Array) -> Array:
        # As two float32s, so that the times 3 and 3.0 agree, and large times still differ.
        high = time.astype(jnp.float32)
        low = (time - high.astype(time.dtype)).astype(jnp.float32)
        own = key
        for part in (high, low):
            bits = jax.lax.bitcast_convert_type(jnp.where(part == 0, 0, part), jnp.uint32)
            own = jax.random.fold_in(own, bits)
        return jax.random.bernoulli(own, 1 - rate, x.shape[1:])

    # Adding 0 makes integers of booleans, which `kept` could not subtract.
    times = jnp.zeros(1) if times is None else jax.lax.stop_gradient(times) + 0
    return jnp.where(jax.vmap(kept)(times), x / (1 - rate), 0)
