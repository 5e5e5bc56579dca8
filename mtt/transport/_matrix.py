"""The matrix of costs between two clouds: stored if it is small, and otherwise streamed.

Either form also keeps the *reduced* cost, which is the cost less the potentials f ⊕ g that it has
absorbed. The solver reads both through `rows`, and through `T.rows` for the columns.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast, final

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from mtt._util import BLOCK, in_blocks
from mtt.transport._costs import capped_power, cost, costs_from

Rows = Float[Array, " n"]
Columns = Float[Array, " m"]
Scalar = Float[Array, ""]
Flag = Bool[Array, ""]
Count = Int[Array, ""]
_Result = TypeVar("_Result")  # a pytree of arrays, which gains a leading axis of rows

_MOST_STORED = 2**22  # entries
_NARROW = 32  # with so few rows or columns, the matrix is no larger than its sketch would be


def block_size(n: int, m: int) -> int | None:
    """How many entries of an n × m matrix to hold at once, or `None` for all."""
    if n * m <= _MOST_STORED or min(n, m) <= _NARROW:
        return None
    return BLOCK


@final
class Stored(NamedTuple):
    """Costs in memory."""

    cost: Float[Array, "n m"]
    reduced: Float[Array, "n m"]

    @property
    def T(self) -> "Stored":
        return Stored(self.cost.T, self.reduced.T)

    def rows(self, visit: Callable[..., _Result], *arrays: Shaped[Array, "n ..."]) -> _Result:
        """visit(cost, reduced, *entries) for each row, with that row's entries of `arrays`."""
        return jax.vmap(visit)(self.cost, self.reduced, *arrays)

    def absorb(self, f: Rows, g: Columns) -> "Stored":
        return Stored(self.cost, self.reduced - f[:, None] - g)

    def reduced_like(self, other: "Matrix") -> "Stored":
        """These costs, less the potentials that `other`, of the same form, has absorbed."""
        return Stored(self.cost, cast(Stored, other).reduced)


@final
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Streamed:
    """The costs of `cost_matrix`, computed again in each pass, a block at a time.

    ε can fall below the rounding error of a potential, so each is held as a sum of two floats.
    """

    x: Float[Array, "n d"]
    y: Float[Array, "m d"]
    f: Float[Array, "n 2"]
    g: Float[Array, "m 2"]
    scale: Scalar
    cap: Scalar
    exponent: float | None = dataclasses.field(metadata={"static": True})
    block: int = dataclasses.field(metadata={"static": True})

    @property
    def T(self) -> "Streamed":
        return dataclasses.replace(self, x=self.y, y=self.x, f=self.g, g=self.f)

    def rows(self, visit: Callable[..., _Result], *arrays: Shaped[Array, "n ..."]) -> _Result:
        """visit(cost, reduced, *entries) for each row, with that row's entries of `arrays`."""
        coordinates = self.y.T
        g = self.g.T

        def row(x: Float[Array, " d"], f: Float[Array, " 2"], *entries: Array) -> _Result:
            cost = _raised(costs_from(x, coordinates) / self.scale, self.exponent, self.cap)
            reduced = cost - (f[0] + g[0]) - (f[1] + g[1])
            return visit(cost, reduced, *entries)

        return in_blocks(row, self.block // len(self.y), self.x, self.f, *arrays)

    def absorb(self, f: Rows, g: Columns) -> "Streamed":
        return dataclasses.replace(self, f=_kahan_add(self.f, f), g=_kahan_add(self.g, g))

    def reduced_like(self, other: "Matrix") -> "Streamed":
        """These costs, less the potentials that `other`, of the same form, has absorbed."""
        other = cast(Streamed, other)
        return dataclasses.replace(self, f=other.f, g=other.g)

    def columns_at(self, index: Int[Array, " k"]) -> "Streamed":
        return dataclasses.replace(self, y=self.y[index], g=self.g[index])


Matrix = Stored | Streamed


def cost_matrix(
    x: Float[Array, "n d"],
    y: Float[Array, "m d"],
    block: int | None,
    scale: Scalar | float = 1.0,
    exponent: float | None = None,
    cap: Scalar | float = math.inf,
) -> Matrix:
    """min(|x − y|² / scale, cap)^exponent, stored if there is no `block` to stream it by.

    A cap needs an exponent, and with an exponent no live cost may be above 1.
    """
    if block is None:
        costs = _raised(cost(x[:, None], y) / scale, exponent, cap)
        return Stored(costs, costs)
    f = jnp.zeros((len(x), 2), x.dtype)
    g = jnp.zeros((len(y), 2), x.dtype)
    return Streamed(
        x, y, f, g, jnp.asarray(scale, x.dtype), jnp.asarray(cap, x.dtype), exponent, block
    )


@jax.jit
def softmin(costs: Matrix, b: Columns, epsilon: Scalar) -> Rows:
    """−ε log Σⱼ bⱼ exp(−reducedᵢⱼ / ε): what f lacks for each row of the plan to have its mass."""
    log_b = jnp.log(b)

    def row(cost: Columns, reduced: Columns) -> Scalar:
        return jax.nn.logsumexp(log_b - reduced / epsilon)

    return -epsilon * costs.rows(row)


def largest_cost(costs: Matrix, a: Rows, b: Columns) -> Scalar:
    """The largest cost between live atoms, as a constant."""
    peaks = jax.lax.stop_gradient(costs).rows(lambda cost, _: jnp.where(b != 0, cost, 0).max())
    return jnp.where(a != 0, peaks, 0).max()


def _raised(
    ratio: Float[Array, "*shape"], exponent: float | None, cap: Scalar | float
) -> Float[Array, "*shape"]:
    if exponent is None:
        return ratio
    return capped_power(jnp.where(ratio > cap, cap, ratio), exponent)


def _kahan_add(total: Float[Array, "n 2"], term: Rows) -> Float[Array, "n 2"]:
    """Kahan's sum: the second float keeps what the first rounds away."""
    high = total[:, 0]
    low = total[:, 1] + term
    rounded = high + low
    return jnp.stack([rounded, low - (rounded - high)], 1)
