"""Keeps the precision of columns that lie far from 0, such as timestamps, in float32."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mtt._util import AnyArray, is_traced, to_jax

_LARGEST = 1e36  # a larger offset is put there, so that float32 can subtract it


class Precise(NamedTuple):
    """Numbers of float64, as the sum of two arrays of JAX."""

    coarse: Float[Array, "..."]
    fine: Float[Array, "..."]

    @classmethod
    def of(cls, x: AnyArray) -> "Precise":
        """Split an array. A traced one has no more precision to keep."""
        if is_traced(x):
            return cls(jnp.asarray(x), jnp.zeros_like(x))
        coarse = to_jax(np.asarray(x))
        fine = np.subtract(x, np.asarray(coarse), out=np.zeros(x.shape), where=np.isfinite(coarse))
        return cls(coarse, to_jax(fine))

    def whole(self) -> AnyArray:
        """Join the parts, in float64 on the host unless they are traced."""
        if is_traced(self):
            return self.coarse + self.fine
        return np.asarray(self.coarse, float) + np.asarray(self.fine, float)


def offsets(x: AnyArray, origin: Precise) -> Array:
    """Subtract the origin, in float64 if the numbers are on the host, and then round."""
    if is_traced(x, origin):
        shifted = x - origin.coarse - origin.fine
        return jnp.where(jnp.isinf(shifted), shifted, shifted.clip(-_LARGEST, _LARGEST))
    shifted = x - origin.whole()
    shifted = np.where(np.isinf(shifted), shifted, shifted.clip(-_LARGEST, _LARGEST))
    return to_jax(shifted, origin.coarse.dtype)


def is_outside(x: Float[AnyArray, "m d"], bounds: Precise) -> Bool[AnyArray, "m d"]:
    """Compare with the bounds at the precision of x, so that float32's 0.1 is on a bound of 0.1."""
    if is_traced(x, bounds):
        low, high = bounds.coarse
        return (x < low) | (x > high)
    exact, rounded = bounds.whole(), np.asarray(bounds.coarse)
    slack = 1e-14 * np.abs(exact)  # the two parts hold 48 bits
    is_beyond = (x < exact[0] - slack[0]) | (x > exact[1] + slack[1])
    return is_beyond & (x != rounded[0]) & (x != rounded[1])
