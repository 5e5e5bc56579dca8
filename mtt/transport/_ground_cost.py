"""The ground cost c(x, y) of a coupling: the squared distance, or a user's function.

Terms in x alone or in y alone change no plan, but can be large enough to round away the rest. So a
solver sees only the *core* of a cost:

    c(x, y) = unit² · core(x, y) + row(x) + column(y)
"""

import dataclasses
from typing import final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mtt._jax import is_outermost, with_derivative_of
from mtt._util import describe, first, float_array, is_traced, written_in_jax
from mtt.measure import Measure, heaviest, largest, power_of_two, unchecked
from mtt.transport._costs import (
    Columns,
    CostFunction,
    Point,
    Points,
    Rows,
    Scalar,
    squared_distance,
)
from mtt.transport._geodesic import GeodesicCost
from mtt.transport._pair import are_apart, common_origin, normalised_atoms
from mtt.transport._sinkhorn._cost_matrix import CostMatrix, StoredCosts, cost_matrix


@final
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SquaredEuclidean:
    """The cost |x − y|². Its core measures x and y from an anchor each, in units of `unit`."""

    source_anchor: Point
    target_anchor: Point
    unit: Scalar

    @staticmethod
    @jax.jit
    def between(mu: Measure, nu: Measure) -> "SquaredEuclidean":
        """Anchor each measure at its mean if the means are apart, and else both at one point."""
        mu, nu = jax.lax.stop_gradient((mu, nu))
        x, a, y, b = mu.points, mu.weights, nu.points, nu.weights

        def radius(mu_anchor: Point, nu_anchor: Point) -> Scalar:
            return jnp.maximum(largest(x - mu_anchor, a), largest(y - nu_anchor, b)).squeeze()

        means = mu.mean(), nu.mean()
        apart = are_apart(means[0] - means[1], radius(*means))
        anchors = [jnp.where(apart, mean, common_origin(x, a, y, b)) for mean in means]
        return SquaredEuclidean(*anchors, unit=power_of_two(radius(*anchors)))

    def costs(self, x: Point, y: Points) -> Columns:
        """Return c(x, yⱼ)."""
        return squared_distance(x, y)

    def cores(self, x: Point, y: Points) -> Columns:
        """Return core(x, yⱼ)."""
        return squared_distance(*self._shifted(x, y))

    def matrix(self, mu: Measure, nu: Measure) -> CostMatrix:
        """Return core(xᵢ, yⱼ) for all pairs of atoms."""
        return cost_matrix(*self._shifted(mu.points, nu.points))

    def separable_terms(self, x: Points, y: Points) -> tuple[Rows, Columns]:
        """Return row(xᵢ) and column(yⱼ)."""
        gap = self.source_anchor - self.target_anchor
        half = gap @ gap / 2
        return half + 2 * (x - self.source_anchor) @ gap, half - 2 * (y - self.target_anchor) @ gap

    def barycentre(self, x: Point, shares: Columns, y: Points) -> Point:
        """Return the image of a point x that sends these shares of its mass to the points y."""
        return self.target_anchor + shares @ (y - self.target_anchor)

    def _shifted(self, x: Array, y: Array) -> tuple[Array, Array]:
        return (x - self.source_anchor) / self.unit, (y - self.target_anchor) / self.unit


@final
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class CustomCost:
    """A user's function of two points, as its own core, with `SquaredEuclidean`'s methods."""

    function: CostFunction

    unit = 1.0

    def costs(self, x: Point, y: Points) -> Columns:
        # Under a derivative, ott's norms take another value at zero.
        values = self._evaluate(*jax.lax.stop_gradient((x, y)))
        return with_derivative_of(values, self._evaluate(x, y))

    cores = costs

    def matrix(self, mu: Measure, nu: Measure) -> StoredCosts:
        row = self._evaluate if is_outermost() else self.costs  # a plain call has no derivative
        costs = jax.vmap(row, (0, None))(mu.points, nu.points)
        _check_finite(costs, mu, nu)
        return StoredCosts.of(costs)

    def separable_terms(self, x: Points, y: Points) -> tuple[Rows, Columns]:
        return jnp.zeros_like(x[:, 0]), jnp.zeros_like(y[:, 0])

    def barycentre(self, x: Point, shares: Columns, y: Points) -> Point:
        if isinstance(self.function, GeodesicCost):
            return self.function.barycentre(x, shares, y)
        from mtt.transport._ott import barycentre

        return barycentre(self.function, x, shares, y)

    def _evaluate(self, x: Point, y: Points) -> Columns:
        def between(x: Point, y: Point) -> Scalar:
            value = float_array(self.function(x, y), "cost(x, y)")
            if value.size != 1:
                raise ValueError(f"cost(x, y) must be one number, got {describe(value)}.")
            return value.reshape(()).astype(x.dtype)

        with written_in_jax("A cost runs", "ott.geometry.costs has the usual ones."):
            return jax.vmap(between, (None, 0))(x, y)


GroundCost = SquaredEuclidean | CustomCost


def ground_cost(
    mu: Measure, nu: Measure, function: CostFunction | None
) -> tuple[GroundCost, Measure, Measure]:
    """Return the cost, and both measures in one dtype, with dead atoms where the cost is finite."""
    dtype = jnp.result_type(mu.points, nu.points, jnp.float32)
    mu, nu = (unchecked(*normalised_atoms(rho, dtype), None) for rho in (mu, nu))
    if function is None:
        return SquaredEuclidean.between(mu, nu), mu, nu
    return CustomCost(function), on_live_points(mu), on_live_points(nu)


def on_live_points(mu: Measure) -> Measure:
    """Move every dead atom onto a live one, as a user's cost may be undefined anywhere else."""
    live_point = heaviest(jax.lax.stop_gradient(mu.points), mu.weights)
    return mu.with_points(jnp.where((mu.weights == 0)[:, None], live_point, mu.points))


def _check_finite(costs: Float[Array, "n m"], mu: Measure, nu: Measure) -> None:
    """Raise a `ValueError` that names two live atoms whose cost is not finite, if there are any."""
    if is_traced(costs, mu, nu):
        return
    bad = ~np.isfinite(costs) & np.outer(mu.weights != 0, nu.weights != 0)
    if bad.any():
        i, j = first(bad)
        raise ValueError(
            f"The cost must be finite, but it is {costs[i, j]} from atom {i} of mu, at "
            f"{mu.points[i]}, to atom {j} of nu, at {nu.points[j]}. If rounding has taken the "
            "argument of an arccos past 1, pass exact=True or enable jax_enable_x64. To forbid a "
            "move, give it a large cost."
        )
