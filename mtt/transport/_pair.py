"""Puts two measures in units where their costs are accurate.

A cost comes from a difference of points, which floats give correctly at any offset. So a shift can
only do harm: one that a far atom sets would round the other atoms together.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mtt._util import is_eager, next_power_of_two, padded_size
from mtt.measure import (
    Measure,
    accurate_sum,
    canonical_order,
    centred,
    check_measure,
    finite_gradient,
    largest,
    nearest_in_range,
    padded,
    power_of_two,
    sanitise_points,
    sanitised,
    unchecked,
)

# An ordinary dead atom may lie 2²⁰ times as far out, and its squared distance must stay finite.
_HEADROOM = 2.0**32
_APART = 2.0**-10  # of the spread. Means this far apart make the rounding of a shift harmless.
_SMALL = 256  # atoms


class Pair(NamedTuple):
    """Two measures, in units of `unit`. `gap` is what centring each has taken from W₂²."""

    x: Float[Array, "n d"]
    a: Float[Array, " n"]
    y: Float[Array, "m d"]
    b: Float[Array, " m"]
    unit: Float[Array, ""]
    gap: Float[Array, ""]

    @staticmethod
    def of(mu: Measure, nu: Measure) -> "Pair":
        """In one precision, and shifted towards the origin only so far as no coordinate grows."""
        dtype = jnp.result_type(mu.points, nu.points, jnp.float32)
        x, a = _atoms(mu, dtype)
        y, b = _atoms(nu, dtype)
        origin = nearest_in_range(0.0, jnp.r_[x, y], jnp.r_[a, b])
        return Pair(x - origin, a, y - origin, b, jnp.ones((), dtype), jnp.zeros((), dtype))

    @property
    def radius(self) -> Float[Array, ""]:
        """The largest live coordinate."""
        return jnp.maximum(largest(self.x, self.a), largest(self.y, self.b)).squeeze()

    def ordered(self) -> "Pair":
        """With the atoms in an order of their own, so that a solver's path depends on no other."""
        i = canonical_order(self.x, self.a)
        j = canonical_order(self.y, self.b)
        return self._replace(x=self.x[i], a=self.a[i], y=self.y[j], b=self.b[j])

    def in_units_of(self, length: Float[Array, ""]) -> "Pair":
        """Divided by the power of two above `length`. This comes before any centring."""
        unit = power_of_two(length)
        x = sanitise_points(self.x / unit, self.a)
        y = sanitise_points(self.y / unit, self.b)
        return self._replace(x=x, y=y, unit=self.unit * unit)

    def with_headroom(self) -> "Pair":
        """In units in which no sum overflows, and small points beside huge ones survive."""
        return self.in_units_of(roomy_unit(self.radius))

    def centred(self, only_if: Bool[Array, ""] | bool = True) -> "Pair":
        """Each on its own mean, if those are apart, which spares Sinkhorn the shift. For p = 2.

        The points must be near 1 in size, as the gap is a square.
        """
        x, mu_anchor, mu_correction = centred(unchecked(only_if * self.x, self.a, None))
        y, nu_anchor, nu_correction = centred(unchecked(only_if * self.y, self.b, None))
        shift = (mu_anchor - nu_anchor) + (mu_correction - nu_correction)
        moved = self._replace(x=x, y=y, gap=(shift**2).sum())
        apart = are_apart(shift, moved.radius)
        return jax.tree.map(lambda new, old: jnp.where(apart, new, old), moved, self)


def are_apart(shift: Float[Array, " d"], radius: Float[Array, ""]) -> Bool[Array, ""]:
    """Whether two means differ by so much that centring each measure loses nothing that counts."""
    return jnp.abs(shift).max() > _APART * radius


def check_pair(mu: Measure, nu: Measure) -> None:
    """Refuse anything but two measures on one space."""
    check_measure(mu)
    check_measure(nu, "nu")
    if mu.dim != nu.dim:
        raise ValueError(f"mu and nu must lie in the same space, got {mu} and {nu}.")


def padded_pair(mu: Measure, nu: Measure) -> tuple[Measure, Measure]:
    """Outside `jit`, at few sizes. Small measures get the same one, which makes fewer programs."""
    if not is_eager(mu, nu):
        return mu, nu
    larger = max(mu.size, nu.size)

    def size(rho: Measure) -> int:
        if larger <= _SMALL:
            return padded_size(larger)
        return min(padded_size(rho.size), next_power_of_two(rho.size))  # a few centres stay few

    return padded(mu, size(mu)), padded(nu, size(nu))


def _atoms(mu: Measure, dtype: jnp.dtype) -> tuple[Float[Array, "n d"], Float[Array, " n"]]:
    mu = sanitised(mu.with_points(mu.points.astype(dtype)))
    weights = mu.weights.astype(dtype)
    return mu.points, finite_gradient(weights / accurate_sum(weights), weights == 0)


def roomy_unit(radius: Float[Array, ""]) -> Float[Array, ""]:
    """A length that brings the largest coordinate between 1 and 2³², as little as will do."""
    return jnp.clip(1, radius / _HEADROOM, radius)
