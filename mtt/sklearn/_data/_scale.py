"""The affine change from the user's units to those in which every method works."""

import math
from typing import NamedTuple, final

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

Rows = Float[np.ndarray, "n d"]
PerColumn = Float[np.ndarray, " d"]

_WIDEST = 10  # a scaled column's range, which would be huge if it is nearly always zero


def spread_of(rows: Rows, width: PerColumn | float) -> PerColumn:
    """Return the half-width of a uniform column of the same variance, or 0 for a constant one."""
    spread = np.maximum(math.sqrt(3) * rows.std(0), width / _WIDEST)
    return np.where(np.greater(width, 0), spread, 0)  # rounding leaves a constant some variance


class Scale(NamedTuple):
    """The map x ↦ (x − centre) / spread, under which a uniform column spans [−1, 1]."""

    centre: list[float]
    spread: list[float]

    @classmethod
    def of(cls, rows: Rows, width: PerColumn | None = None, common: int = 0) -> "Scale":
        """Fit the scale. A constant column keeps its unit.

        Args:
            rows: The values, or a sample of them.
            width: Each column's largest value less its smallest, if `rows` is only a sample.
            common: How many leading columns share one spread, which keeps distances.
        """
        spread = spread_of(rows, np.ptp(rows, axis=0) if width is None else width)
        if common:
            spread[:common] = np.sqrt(np.mean(spread[:common] ** 2))
        # Around the median, float32 keeps the digits of a column that spans many powers of ten.
        return cls(np.median(rows, 0).tolist(), np.where(spread > 0, spread, 1).tolist())

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Scale values, in float64."""
        return (values - np.array(self.centre)) / np.array(self.spread)

    def undo(self, values: np.ndarray) -> np.ndarray:
        """Return scaled values to the user's units."""
        return values * np.array(self.spread) + np.array(self.centre)

    def layer(self, undo: bool = False) -> nnx.Linear:
        """Return the same map, or its inverse, as a flax module."""
        size = len(self.centre)
        zero = np.zeros(size)
        linear = nnx.Linear(size, size, rngs=nnx.Rngs(0))
        assert linear.bias is not None
        linear.kernel[...] = jnp.asarray(np.diag(np.power(self.spread, 1 if undo else -1)), "f")
        linear.bias[...] = jnp.asarray(self.undo(zero) if undo else self(zero), "f")
        return linear


@final
class Rescale(nnx.Module):
    """Multiplies every column by one factor, which needs no matrix however many they are."""

    def __init__(self, factor: float) -> None:
        self.factor = factor

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, " d"]:
        """Rescale a point."""
        return self.factor * x
