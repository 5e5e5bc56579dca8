"""A sparse random stand-in for a plan that is too large to store.

Each row is dealt at random into a few strata, and one entry is drawn from each, in proportion to
its mass. So is each column. Where the plan is blurred, that samples it without bias. Where it is
sharp, an entry seldom shares a stratum with a larger one, so even the weak links are kept.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mtt.transport._matrix import Columns, Rows, Scalar, Streamed

_STRATA = 16


class Draws(NamedTuple):
    """A matrix with the same few entries in each row."""

    values: Float[Array, "strata n"]
    columns: Int[Array, "strata n"]


class Sketch(NamedTuple):
    """The sum of the entries drawn from the rows and of those drawn from the columns."""

    by_row: Draws
    by_column: Draws

    @property
    def shape(self) -> tuple[int, int]:
        return self.by_row.values.shape[1], self.by_column.values.shape[1]

    @property
    def dtype(self) -> jnp.dtype:
        return self.by_row.values.dtype

    @property
    def T(self) -> "Sketch":
        return Sketch(self.by_column, self.by_row)

    def __matmul__(self, v: Columns) -> Rows:
        (values, j), (others, i) = self
        # XLA runs this sum several times faster when it is written out.
        gathered = sum(values[k] * v[j[k]] for k in range(len(j)))
        return jnp.asarray(gathered).at[i].add(others * v)

    def shifted(self, f: Rows, g: Columns) -> "Sketch":
        """Add f ⊕ g to the entries."""
        (values, j), (others, i) = self
        return Sketch(Draws(values + f + g[j], j), Draws(others + g + f[i], i))

    def exp(self) -> "Sketch":
        return Sketch(*(Draws(jnp.exp(values), j) for values, j in self))


def sketch(
    costs: Streamed, a: Rows, b: Columns, epsilon: Scalar, key: PRNGKeyArray
) -> tuple[Sketch, Rows, Columns]:
    """The log of a sketch of a ⊗ b · exp(−reduced / ε), and its true row and column sums."""
    keys = jax.random.split(key)
    by_row, row_strata = _draw(costs, a, b, epsilon, keys[0])
    by_column, column_strata = _draw(costs.T, b, a, epsilon, keys[1])

    def weighted(own: Draws, other: Draws, strata: Array) -> Draws:
        """An entry over its chances of being drawn, each its share of the mass of a stratum."""
        crossing = other.values[strata, own.columns]
        return Draws(-jnp.logaddexp(-own.values, -crossing), own.columns)

    both = weighted(by_row, by_column, column_strata), weighted(by_column, by_row, row_strata)
    return Sketch(*both), jnp.exp(by_row.values).sum(0), jnp.exp(by_column.values).sum(0)


def _draw(
    costs: Streamed, a: Rows, b: Columns, epsilon: Scalar, key: PRNGKeyArray
) -> tuple[Draws, Int[Array, " m"]]:
    """For each row, each stratum's log mass and a column drawn from it; and the columns' strata."""
    n, m, width = len(a), len(b), -(-len(b) // _STRATA)
    noise = jax.random.uniform(key, (2 * _STRATA * width + n,), a.dtype, minval=1e-7)
    order = jnp.argsort(noise[: _STRATA * width])  # those from m on are fillers, of weight zero
    index = jnp.minimum(order, m - 1)
    log_b = jnp.where(order < m, jnp.log(b[index]), -jnp.inf)
    # An entry is drawn as the largest after Gumbel noise. Each row reads its stretch of one tape.
    tape = -jnp.log(-jnp.log(noise[_STRATA * width :]))

    def row(_: Array, reduced: Array, log_a: Array, i: Array) -> tuple[Array, Array]:
        logits = (log_a + log_b - reduced / epsilon).reshape(_STRATA, width)
        noisy = logits + jax.lax.dynamic_slice(tape, (i,), (logits.size,)).reshape(logits.shape)
        top = jnp.maximum(noisy.max(1, keepdims=True), jnp.finfo(a.dtype).min)
        # These are argmax, which XLA would not vectorise, and logsumexp with no second maximum.
        winner = jnp.where(noisy < top, 0, jnp.arange(width, dtype=a.dtype)).max(1)
        return top[:, 0] + jnp.log(jnp.exp(logits - top).sum(1)), winner.astype(int)

    masses, winners = costs.columns_at(index).rows(row, jnp.log(a), jnp.arange(n))
    chosen = jnp.take_along_axis(index.reshape(_STRATA, width), winners.T, 1)
    return Draws(masses.T, chosen), jnp.argsort(order)[:m] // width
