"""Finds the step to which each column was rounded, so that tied values do not become spikes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt.measure import Measure

# Gaussians on a grid, with half a step as their standard deviation, add up to within 1.5% of flat.
_DEVIATION = 0.5
# A value that lies this many times farther from its neighbour than that does from the next one is
# not on their grid. It is a point mass, such as a code for "missing".
_OFF_GRID = 3


class Column(NamedTuple):
    """The values of one column in ascending order. Those of dead atoms are infinite."""

    values: Float[Array, " n"]
    mass_up_to: Float[Array, " n"]
    draws: Float[Array, ""]

    @classmethod
    def of(cls, values: Float[Array, " n"], weights: Float[Array, " n"], draws: Array) -> "Column":
        """Sort a column of a sample that holds this many draws."""
        values = jnp.where(weights > 0, values, jnp.inf)
        values, weights = jax.lax.sort_key_val(values, weights)
        return cls(values, weights.cumsum(), draws)

    def median(self) -> Float[Array, ""]:
        """Return the weighted median, which is one of the values."""
        return self.values[(self.mass_up_to < 0.5).sum()]

    def _distinct(self) -> Array:
        """Count the different values."""
        return 1 + ((self.values[1:] > self.values[:-1]) & (self.values[1:] < jnp.inf)).sum()

    def step_at(self, value: Float[Array, ""]) -> Float[Array, ""]:
        """Return the step of the grid around one of the values, or 0 if the column has no ties."""
        below, above = self._below(value), self._above(value)
        gaps = jnp.stack([value - below, above - value])
        further = jnp.stack([below - self._below(below), self._above(above) - above])
        gaps = jnp.concatenate([gaps, _OFF_GRID * further])
        gap = jnp.where(jnp.isfinite(gaps), gaps, jnp.inf).min()
        # If a small share t of the draws are ties, then the step is about 2t times the usual gap.
        return jnp.where(gap < jnp.inf, gap, 0) * jnp.clip(2 * self._ties(), 0, 1)

    def _ties(self) -> Float[Array, ""]:
        """Return the share of the draws that repeat an earlier value."""
        return 1 - (self._distinct() + 0.5) / self.draws  # the half absorbs rounding in `draws`

    def _below(self, value: Float[Array, ""]) -> Float[Array, ""]:
        """Return the next lower value, or −∞."""
        index = jnp.searchsorted(self.values, value, "left")
        return jnp.pad(self.values, (1, 0), constant_values=-jnp.inf)[index]

    def _above(self, value: Float[Array, ""]) -> Float[Array, ""]:
        """Return the next higher value, or ∞."""
        index = jnp.searchsorted(self.values, value, "right")
        return jnp.pad(self.values, (0, 1), constant_values=jnp.inf)[index]


def sorted_columns(mu: Measure, draws: Float[Array, ""]) -> Column:
    """Return all the columns of μ, along a leading axis. They have no gradient."""
    arrays = jax.lax.stop_gradient((mu.points, mu.weights, draws))
    return jax.vmap(Column.of, (1, None, None))(*arrays)


def blur_at(columns: Column, point: Float[Array, " d"]) -> Float[Array, " d"]:
    """Return the standard deviation, in each column, that hides the rounding around a point."""
    return _DEVIATION * jax.vmap(Column.step_at)(columns, jax.lax.stop_gradient(point))
