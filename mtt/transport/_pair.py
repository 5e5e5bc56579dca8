"""Checks two measures, and puts them in units in which their costs are accurate.

A cost comes from a difference of two points, which floats give correctly at any offset. So the
measures are shifted only where that is harmless: a shift by a far atom would round the other atoms
together. They are rescaled only by powers of two, which is exact.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt._util import check_positive, is_traced
from mtt.measure import (
    Measure,
    accurate_sum,
    canonical_order,
    centred,
    check_measure,
    finite_gradient,
    largest,
    nearest_in_range,
    power_of_two,
    sanitise_points,
    sanitised,
    unchecked,
)
from mtt.transport._costs import Columns, Flag, Point, Points, Rows, Scalar

# A dead atom may lie 2²⁰ times as far out as the live ones, and its square must stay finite.
_LARGEST_COORDINATE = 2.0**32
_APART = 2.0**-10  # times the radius. Means this far apart make the rounding of a shift harmless.


class Pair(NamedTuple):
    """The measures Σᵢ aᵢ δ(xᵢ) and Σⱼ bⱼ δ(yⱼ), as plain arrays.

    Attributes:
        unit: The length that the points were divided by.
        mean_gap: The squared distance between the means, if `centred` has taken it out of W₂².
    """

    x: Float[Array, "n d"]
    a: Rows
    y: Float[Array, "m d"]
    b: Columns
    unit: Scalar
    mean_gap: Scalar

    @staticmethod
    def of(mu: Measure, nu: Measure) -> "Pair":
        """Cast both measures to one dtype, and shift them alike so that no coordinate grows."""
        dtype = jnp.result_type(mu.points, nu.points, jnp.float32)
        x, a = normalised_atoms(mu, dtype)
        y, b = normalised_atoms(nu, dtype)
        origin = common_origin(x, a, y, b)
        return Pair(x - origin, a, y - origin, b, jnp.ones((), dtype), jnp.zeros((), dtype))

    @property
    def radius(self) -> Scalar:
        """The largest absolute coordinate of a live atom."""
        return jnp.maximum(largest(self.x, self.a), largest(self.y, self.b)).squeeze()

    def ordered(self) -> "Pair":
        """Sort the atoms, so that a solver's result does not depend on the order they came in."""
        i = canonical_order(self.x, self.a)
        j = canonical_order(self.y, self.b)
        return self._replace(x=self.x[i], a=self.a[i], y=self.y[j], b=self.b[j])

    def in_units_of(self, length: Scalar) -> "Pair":
        """Divide the points by the next power of two above `length`. Call it before `centred`."""
        unit = power_of_two(length)
        x = sanitise_points(self.x / unit, self.a)
        y = sanitise_points(self.y / unit, self.b)
        return self._replace(x=x, y=y, unit=self.unit * unit)

    def in_safe_units(self) -> "Pair":
        """Rescale so that no sum overflows, and small points beside huge ones do not underflow."""
        return self.in_units_of(safe_unit(self.radius))

    def centred(self, only_if: Flag | bool = True) -> "Pair":
        """Centre each measure on its own mean, if the means are apart.

        For the cost |x − y|² this keeps the plan, and lowers its cost by `mean_gap`. Sinkhorn then
        converges sooner. The points must be near 1 in size, because the gap is a square.
        """
        x, mu_mean, mu_correction = centred(unchecked(only_if * self.x, self.a, None))
        y, nu_mean, nu_correction = centred(unchecked(only_if * self.y, self.b, None))
        shift = (mu_mean - nu_mean) + (mu_correction - nu_correction)
        moved = self._replace(x=x, y=y, mean_gap=(shift**2).sum())
        apart = are_apart(shift, moved.radius)
        return jax.tree.map(lambda new, old: jnp.where(apart, new, old), moved, self)


def normalised_atoms(mu: Measure, dtype: jnp.dtype) -> tuple[Points, Rows]:
    """Return the points, with every dead atom at a finite place, and weights that sum to 1."""
    mu = sanitised(mu.with_points(mu.points.astype(dtype)))
    weights = mu.weights.astype(dtype)
    return mu.points, finite_gradient(weights / accurate_sum(weights), weights == 0)


def common_origin(x: Points, a: Rows, y: Points, b: Columns) -> Point:
    """Return the point nearest to 0 in the box around all live atoms."""
    return nearest_in_range(0.0, jnp.r_[x, y], jnp.r_[a, b])


def are_apart(shift: Point, radius: Scalar) -> Flag:
    """Return whether two means differ by enough that each measure can be centred on its own."""
    return jnp.abs(shift).max() > _APART * radius


def safe_unit(radius: Scalar) -> Scalar:
    """Return the length nearest to 1 that puts the largest coordinate between 1 and 2³²."""
    return jnp.clip(1, radius / _LARGEST_COORDINATE, radius)


def check_pair(mu: Measure, nu: Measure) -> None:
    """Raise a `ValueError` unless both are single measures of one dimension."""
    check_measure(mu)
    check_measure(nu, "nu")
    if mu.dim != nu.dim:
        raise ValueError(f"mu and nu must lie in the same space, got {mu} and {nu}.")


def check_order(p: float) -> None:
    """Raise a `ValueError` unless p, the order of W_p, is a finite Python number of at least 1."""
    if is_traced(p):
        raise ValueError("p must be a Python number. Under jit, pass static_argnames='p'.")
    check_positive(p=p)
    if p < 1:
        raise ValueError(f"W_p is a distance for p ≥ 1, got p = {p}.")
