"""The ground cost of a coupling, and the point that a law of destinations stands for.

Terms in x alone or in y alone change no plan. So a solver sees only the *core* of a cost:

    c(x, y) = unit² · core(x, y) + row(x) + column(y)
"""

import dataclasses
from collections.abc import Callable
from typing import final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mtt._util import describe, first, float_array, is_traced, written_in_jax
from mtt.measure import (
    Measure,
    heaviest,
    largest,
    nearest_in_range,
    power_of_two,
    sanitised,
    unchecked,
)
from mtt.transport._costs import cost
from mtt.transport._matrix import Columns, Matrix, Rows, Scalar, Stored, block_size, cost_matrix
from mtt.transport._pair import check_pair

Point = Float[Array, " d"]
Cloud = Float[Array, "m d"]
Cost = Callable[[Point, Point], ArrayLike]


@final
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Squared:
    """|x − y|². The core shifts each measure towards the origin, so far as no coordinate grows."""

    source_anchor: Point
    target_anchor: Point
    unit: Scalar

    @staticmethod
    def between(mu: Measure, nu: Measure) -> "Squared":
        anchors = [nearest_in_range(0.0, rho.points, rho.weights) for rho in (mu, nu)]
        sizes = [
            largest(rho.points - anchor, rho.weights).squeeze()
            for rho, anchor in zip((mu, nu), anchors, strict=True)
        ]
        return Squared(*anchors, unit=power_of_two(jnp.maximum(*sizes)))

    def costs(self, x: Point, y: Cloud) -> Columns:
        return cost(x, y)

    def cores(self, x: Point, y: Cloud) -> Columns:
        return cost(*self.shifted(x, y))

    def matrix(self, mu: Measure, nu: Measure) -> Matrix:
        """Of the core."""
        return cost_matrix(*self.shifted(mu.points, nu.points), block_size(mu.size, nu.size))

    def sides(self, x: Cloud, y: Cloud) -> tuple[Rows, Columns]:
        """row(x) and column(y)."""
        gap = self.source_anchor - self.target_anchor
        half = gap @ gap / 2
        return half + 2 * (x - self.source_anchor) @ gap, half - 2 * (y - self.target_anchor) @ gap

    def image(self, x: Point, shares: Columns, y: Cloud) -> Point:
        return self.target_anchor + shares @ (y - self.target_anchor)

    def shifted(self, x: Array, y: Array) -> tuple[Array, Array]:
        return (x - self.source_anchor) / self.unit, (y - self.target_anchor) / self.unit


@final
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Custom:
    """A function of two points, which is its own core."""

    function: Cost

    unit = 1.0

    def costs(self, x: Point, y: Cloud) -> Columns:
        def between(x: Point, y: Point) -> Scalar:
            value = float_array(self.function(x, y), "cost(x, y)")
            if value.size != 1:
                raise ValueError(f"cost(x, y) must be one number, got {describe(value)}.")
            return value.reshape(()).astype(x.dtype)

        to_each = jax.vmap(between, (None, 0))
        with written_in_jax("A cost runs", "ott.geometry.costs has the usual ones."):
            costs = to_each(x, y)
            # Under a derivative, ott's norms take another value at zero.
            values = to_each(*jax.lax.stop_gradient((x, y)))
        return jax.lax.stop_gradient(values) + (costs - jax.lax.stop_gradient(costs))

    cores = costs

    def matrix(self, mu: Measure, nu: Measure) -> Stored:
        costs = jax.vmap(self.costs, (0, None))(mu.points, nu.points)
        _check_finite(costs, mu, nu)
        return Stored(costs, costs)

    def sides(self, x: Cloud, y: Cloud) -> tuple[Rows, Columns]:
        return jnp.zeros_like(x[:, 0]), jnp.zeros_like(y[:, 0])

    def image(self, x: Point, shares: Columns, y: Cloud) -> Point:
        from mtt.transport._ott import destination

        return destination(self.function, x, shares, y)


Ground = Squared | Custom


def own_cost(mu: Measure, nu: Measure, function: Cost | None) -> Cost | None:
    """The user's cost, once it is checked, or `None` if it is |x − y|²."""
    if function is not None:
        from mtt.transport._ott import is_squared

        if isinstance(function, type) or not callable(function):
            raise ValueError(
                "cost must be a function of two points, or an instance such as "
                f"ott.geometry.costs.Cosine(), got {describe(function)}."
            )
        if not is_squared(function):
            return function
    check_pair(mu, nu)
    return None


def prepared(mu: Measure, nu: Measure, function: Cost | None) -> tuple[Ground, Measure, Measure]:
    """The cost, and the measures in one precision, of mass 1, with their dead atoms harmless."""
    dtype = jnp.result_type(mu.points, nu.points, jnp.float32)
    mu, nu = _normalised(mu, dtype), _normalised(nu, dtype)
    if function is None:
        return Squared.between(mu, nu), mu, nu
    return Custom(function), _on_live_points(mu), _on_live_points(nu)


def _normalised(mu: Measure, dtype: jnp.dtype) -> Measure:
    mu = sanitised(mu.with_points(mu.points.astype(dtype)))
    weights = mu.weights.astype(dtype)
    return unchecked(mu.points, weights / weights.sum(), None)


def _on_live_points(mu: Measure) -> Measure:
    """A user's cost may be undefined wherever a dead atom lies."""
    live_point = heaviest(jax.lax.stop_gradient(mu.points), mu.weights)
    return mu.with_points(jnp.where((mu.weights == 0)[:, None], live_point, mu.points))


def _check_finite(costs: Float[Array, "n m"], mu: Measure, nu: Measure) -> None:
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
