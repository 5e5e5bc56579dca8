"""A measure's own coordinates, in which it has mean 0 and spread 1."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt.measure._dead import largest, sanitise_points
from mtt.measure._measure import Measure, centred, sanitised
from mtt.measure._rounding import positive


class Frame(NamedTuple):
    """The change of coordinates x ↦ (x − mean) / scale.

    The mean is kept as anchor + correction, so that it stays accurate far from the origin.
    """

    anchor: Float[Array, " d"]
    correction: Float[Array, " d"]
    scale: Float[Array, "*d"]

    def __call__(self, x: Float[Array, "*m d"]) -> Float[Array, "*m d"]:
        return (x - self.anchor - self.correction) / self.scale

    def extended(self, dim: int) -> "Frame":
        """Extend the frame to this dimension, leaving the further coordinates as they are."""
        further = 0, dim - len(self.anchor)
        scales = jnp.broadcast_to(self.scale, self.anchor.shape)
        return Frame(
            jnp.pad(self.anchor, further),
            jnp.pad(self.correction, further),
            jnp.pad(scales, further, constant_values=1),
        )


def frame(mu: Measure) -> Frame:
    """Return the coordinates in which μ has mean 0 and spread 1.

    The scale is the root mean square of the centred coordinates, and 1 for a Dirac mass.
    """
    mu = sanitised(mu)
    y, anchor, correction = centred(mu)
    unit = positive(largest(y, mu.weights).squeeze())  # so that no square leaves the float range
    squares = sanitise_points(y / unit, mu.weights) ** 2
    variance = mu.with_points(squares).mean().mean()  # over the atoms, then the coordinates
    return Frame(anchor, correction, unit * jnp.sqrt(positive(variance)))
