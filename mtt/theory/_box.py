"""Ω, as a box."""

from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float

from mtt._util.checks import check_finite, is_traced, real_array


class Box(NamedTuple):
    """The points between two corners."""

    low: Float[np.ndarray, " d"]
    high: Float[np.ndarray, " d"]

    @staticmethod
    def between(low: ArrayLike, high: ArrayLike, dim: int = 1, *, flat: bool = False) -> "Box":
        """A checked box. Two numbers give a cube in `dim` dimensions. A `flat` side may be 0."""
        if is_traced(low, high):
            raise ValueError("low and high must be concrete, so call this outside jit and vmap.")
        low, high = (np.asarray(real_array(*x), float) for x in ((low, "low"), (high, "high")))
        shapes = {low.shape, high.shape} - {()} or {(dim,)}
        if len(shapes) > 1 or len(shape := shapes.pop()) > 1 or 0 in shape:
            raise ValueError(
                "low and high must be numbers, or points of one dimension d, "
                f"got shapes {low.shape} and {high.shape}."
            )
        check_finite(low=low, high=high)
        low, high = np.broadcast_to(low, shape), np.broadcast_to(high, shape)
        if (empty := low > high if flat else low >= high).any():
            i = empty.argmax()
            raise ValueError(
                f"The box is empty: in coordinate {i}, low is {low[i]:g} and high is {high[i]:g}."
            )
        return Box(low, high)

    def from_cube(self, z: Float[np.ndarray, "*n d"]) -> Float[np.ndarray, "*n d"]:
        """The points of the box that correspond to those of [−1, 1]ᵈ."""
        return (self.low * (1 - z) / 2 + self.high * (1 + z) / 2).clip(self.low, self.high)

    def to_cube(self, x: Float[np.ndarray, "*n d"]) -> Float[np.ndarray, "*n d"]:
        """The inverse of `from_cube`."""
        return (x - self.low) / (self.high - self.low) * 2 - 1
