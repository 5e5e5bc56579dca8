"""The cost matrix C between two point clouds: stored if it is small, and otherwise streamed.

Both forms also keep the *reduced* cost Cᵢⱼ − fᵢ − gⱼ, for the potentials that they have absorbed so
far. It is near 0 wherever the plan has mass, so exp(−reduced / ε) stays in range at any ε. Solvers
read both matrices only through `rows`, and through `T.rows` for the columns.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from mtt._util import BLOCK, in_blocks
from mtt.transport._costs import (
    Columns,
    Point,
    Points,
    Rows,
    Scalar,
    capped_power,
    squared_distance,
    squared_distances_from,
)

_Result = TypeVar("_Result")  # a pytree of arrays, which gains a leading axis of rows

_MOST_STORED = 2**22  # entries
_NARROW = 32  # with so few rows or columns, the matrix is no larger than its sketch would be


@final
class StoredCosts(NamedTuple):
    """A cost matrix and its reduced costs, held in memory."""

    cost: Float[Array, "n m"]
    reduced: Float[Array, "n m"]

    @staticmethod
    def of(cost: Float[Array, "n m"]) -> "StoredCosts":
        """Wrap a matrix that has absorbed no potentials yet."""
        return StoredCosts(cost, cost)

    @property
    def T(self) -> "StoredCosts":
        """The costs from ν to μ."""
        return StoredCosts(self.cost.T, self.reduced.T)

    def rows(self, visit: Callable[..., _Result], *arrays: Shaped[Array, "n ..."]) -> _Result:
        """Stack `visit(cost[i], reduced[i], *(array[i] for array in arrays))` over the rows i."""
        return jax.vmap(visit)(self.cost, self.reduced, *arrays)

    def absorb(self, f: Rows, g: Columns) -> "StoredCosts":
        """Subtract fᵢ + gⱼ from the reduced costs."""
        return StoredCosts(self.cost, self.reduced - f[:, None] - g)

    def with_potentials_of(self, other: "CostMatrix") -> "StoredCosts":
        """Take over the potentials that `other`, a copy of these costs, has absorbed."""
        return StoredCosts(self.cost, cast(StoredCosts, other).reduced)


@final
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StreamedCosts:
    """A cost matrix that is recomputed from the points in each pass, a block of rows at a time.

    It has the methods of `StoredCosts`, and the fields are the arguments of `cost_matrix`. ε can
    fall below the rounding error of a potential, so f and g are each held as a sum of two floats.
    """

    x: Float[Array, "n d"]
    y: Float[Array, "m d"]
    f: Float[Array, "n 2"]
    g: Float[Array, "m 2"]
    scale: Scalar
    cap: Scalar
    exponent: float | None = dataclasses.field(metadata={"static": True})

    @property
    def T(self) -> "StreamedCosts":
        return dataclasses.replace(self, x=self.y, y=self.x, f=self.g, g=self.f)

    def rows(self, visit: Callable[..., _Result], *arrays: Shaped[Array, "n ..."]) -> _Result:
        coordinates = self.y.T
        g = self.g.T

        def row(x: Point, f: Float[Array, " 2"], *entries: Array) -> _Result:
            squares = squared_distances_from(x, coordinates)
            cost = _cost_of(squares, self.scale, self.exponent, self.cap)
            reduced = cost - (f[0] + g[0]) - (f[1] + g[1])
            return visit(cost, reduced, *entries)

        return in_blocks(row, BLOCK // len(self.y), self.x, self.f, *arrays)

    def absorb(self, f: Rows, g: Columns) -> "StreamedCosts":
        return dataclasses.replace(self, f=_kahan_add(self.f, f), g=_kahan_add(self.g, g))

    def with_potentials_of(self, other: "CostMatrix") -> "StreamedCosts":
        other = cast(StreamedCosts, other)
        return dataclasses.replace(self, f=other.f, g=other.g)

    def columns_at(self, index: Int[Array, " k"]) -> "StreamedCosts":
        """Select some of the columns."""
        return dataclasses.replace(self, y=self.y[index], g=self.g[index])

    def towards(self, y: Points, g: Columns) -> "StreamedCosts":
        """Replace the columns by other points y, whose potential is g."""
        return dataclasses.replace(self, y=y, g=jnp.stack([g, jnp.zeros_like(g)], 1))


CostMatrix = StoredCosts | StreamedCosts


def cost_matrix(
    x: Points,
    y: Points,
    scale: Scalar | float = 1.0,
    exponent: float | None = None,
    cap: Scalar | float = math.inf,
) -> CostMatrix:
    """Return the costs min(|xᵢ − yⱼ|² / scale, cap)^exponent, in the form that suits their size.

    A cap needs an exponent. With an exponent, no cost between live atoms may exceed 1.
    """
    n, m = len(x), len(y)
    if n * m <= _MOST_STORED or min(n, m) <= _NARROW:
        return StoredCosts.of(_cost_of(squared_distance(x[:, None], y), scale, exponent, cap))
    f = jnp.zeros((n, 2), x.dtype)
    g = jnp.zeros((m, 2), x.dtype)
    scale = jnp.asarray(scale, x.dtype)
    return StreamedCosts(x, y, f, g, scale, jnp.asarray(cap, x.dtype), exponent)


@jax.jit
def softmin(costs: CostMatrix, b: Columns, epsilon: Scalar) -> Rows:
    """Return −ε log Σⱼ bⱼ exp(−reducedᵢⱼ / ε). Added to f, it gives the plan the marginal a."""
    log_b = jnp.log(b)
    return -epsilon * costs.rows(lambda _, reduced: jax.nn.logsumexp(log_b - reduced / epsilon))


def largest_cost(costs: CostMatrix, a: Rows, b: Columns) -> Scalar:
    """Return the largest cost between live atoms, with no gradient."""
    peaks = jax.lax.stop_gradient(costs).rows(lambda cost, _: jnp.where(b != 0, cost, 0).max())
    return jnp.where(a != 0, peaks, 0).max()


def _cost_of(
    squares: Array, scale: Scalar | float, exponent: float | None, cap: Scalar | float
) -> Array:
    """Turn squared distances into the costs of `cost_matrix`."""
    ratio = squares / scale
    if exponent is None:
        return ratio
    return capped_power(jnp.where(ratio > cap, cap, ratio), exponent)


def _kahan_add(total: Float[Array, "n 2"], term: Rows) -> Float[Array, "n 2"]:
    """Add by Kahan's summation, in which the second float keeps what the first rounds away."""
    high = total[:, 0]
    low = total[:, 1] + term
    rounded = high + low
    return jnp.stack([rounded, low - (rounded - high)], 1)
