"""The domain Ω of a search or a compiler, as a box."""

from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float

from mtt._util import check_finite, is_traced, real_array


class Box(NamedTuple):
    """The points between the corners `low` and `high`, in NumPy and float64."""

    low: Float[np.ndarray, " d"]
    high: Float[np.ndarray, " d"]

    @staticmethod
    def between(low: ArrayLike, high: ArrayLike, dim: int = 1, *, flat: bool = False) -> "Box":
        """Check the corners. Numbers give a cube in `dim` dimensions. `flat` allows sides of 0."""
        if is_traced(low, high):
            raise ValueError("low and high must be concrete, so call this outside jit and vmap.")
        low = np.asarray(real_array(low, "low"), float)
        high = np.asarray(real_array(high, "high"), float)
        shape = low.shape or high.shape or (dim,)
        if high.shape not in ((), shape) or len(shape) > 1 or 0 in shape:
            raise ValueError(
                "low and high must be numbers, or points of one dimension d, "
                f"got shapes {low.shape} and {high.shape}."
            )
        check_finite(low=low, high=high)
        low = np.broadcast_to(low, shape)
        high = np.broadcast_to(high, shape)
        empty = low > high if flat else low >= high
        if empty.any():
            i = empty.argmax()
            raise ValueError(
                f"The box is empty: in coordinate {i}, low is {low[i]:g} and high is {high[i]:g}."
            )
        return Box(low, high)

    def from_cube(self, z: Float[np.ndarray, "*n d"]) -> Float[np.ndarray, "*n d"]:
        """Map points from [−1, 1]ᵈ to the box."""
        x = self.low * (1 - z) / 2 + self.high * (1 + z) / 2
        return x.clip(self.low, self.high)

    def to_cube(self, x: Float[np.ndarray, "*n d"]) -> Float[np.ndarray, "*n d"]:
        """Map points from the box to [−1, 1]ᵈ."""
        return (x - self.low) / (self.high - self.low) * 2 - 1
