"""A sparse random stand-in for a plan that is too large to store.

Each row is dealt at random into a few strata, and one entry is drawn from each, in proportion to
its mass. So is each column. Where the plan is blurred, that samples it without bias. Where it is
sharp, an entry seldom shares a stratum with a larger one, so even the weak links are kept.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mtt._util import ceil_div
from mtt.transport._matrix import Columns, Rows, Scalar, Streamed

_STRATA = 16


class Draws(NamedTuple):
    """A matrix with the same few entries in each row."""

    values: Float[Array, "strata n"]
    columns: Int[Array, "strata n"]

    def shifted(self, f: Rows, g: Columns) -> "Draws":
        """Add f ⊕ g to the entries."""
        return Draws(self.values + f + g[self.columns], self.columns)

    def exp(self) -> "Draws":
        """The exponential of each entry."""
        return Draws(jnp.exp(self.values), self.columns)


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
        values, j = self.by_row
        # XLA runs this sum several times faster when it is written out.
        gathered = sum(values[k] * v[j[k]] for k in range(len(j)))
        values, i = self.by_column
        return jnp.asarray(gathered).at[i].add(values * v)

    def shifted(self, f: Rows, g: Columns) -> "Sketch":
        """Add f ⊕ g to the entries."""
        return Sketch(self.by_row.shifted(f, g), self.by_column.shifted(g, f))

    def exp(self) -> "Sketch":
        """The exponential of each entry that was drawn."""
        return Sketch(self.by_row.exp(), self.by_column.exp())


class SketchedPlan(NamedTuple):
    """The log of a sketch of a plan, and the true plan's marginals."""

    log_plan: Sketch
    row_sums: Rows
    column_sums: Columns


def sketch(
    costs: Streamed, a: Rows, b: Columns, epsilon: Scalar, key: PRNGKeyArray
) -> SketchedPlan:
    """Sketch the plan a ⊗ b · exp(−reduced / ε), in two passes over the costs."""
    row_key, column_key = jax.random.split(key)
    by_row, row_strata = _draw(costs, a, b, epsilon, row_key)
    by_column, column_strata = _draw(costs.T, b, a, epsilon, column_key)
    log_plan = Sketch(
        by_row=_importance_weighted(by_row, by_column, column_strata),
        by_column=_importance_weighted(by_column, by_row, row_strata),
    )
    return SketchedPlan(
        log_plan,
        row_sums=jnp.exp(by_row.values).sum(0),
        column_sums=jnp.exp(by_column.values).sum(0),
    )


def _importance_weighted(own: Draws, other: Draws, strata: Int[Array, " n"]) -> Draws:
    """An entry over its chances of being drawn, each its share of the mass of a stratum.

    For strata of mass r and c, that is P / (P/r + P/c) = 1 / (1/r + 1/c), here in logarithms.
    """
    crossing = other.values[strata, own.columns]
    return Draws(-jnp.logaddexp(-own.values, -crossing), own.columns)


def _draw(
    costs: Streamed, a: Rows, b: Columns, epsilon: Scalar, key: PRNGKeyArray
) -> tuple[Draws, Int[Array, " m"]]:
    """For each row, each stratum's log mass and a column drawn from it; and the columns' strata."""
    n, m = len(a), len(b)
    width = ceil_div(m, _STRATA)
    slots = _STRATA * width
    uniform = jax.random.uniform(key, (2 * slots + n,), a.dtype, minval=1e-7)
    order = jnp.argsort(uniform[:slots])  # those from m on are fillers, of weight zero
    index = jnp.minimum(order, m - 1)
    log_b = jnp.where(order < m, jnp.log(b[index]), -jnp.inf)
    gumbel = -jnp.log(-jnp.log(uniform[slots:]))

    def row(
        cost: Columns, reduced: Columns, log_a: Scalar, i: Int[Array, ""]
    ) -> tuple[Float[Array, " strata"], Int[Array, " strata"]]:
        logits = (log_a + log_b - reduced / epsilon).reshape(_STRATA, width)
        # The rows read overlapping stretches of the noise, which saves drawing n × m numbers.
        noise = jax.lax.dynamic_slice(gumbel, (i,), (slots,))
        return _gumbel_max(logits, noise.reshape(logits.shape))

    log_masses, winners = costs.columns_at(index).rows(row, jnp.log(a), jnp.arange(n))
    chosen = jnp.take_along_axis(index.reshape(_STRATA, width), winners.T, 1)
    strata = jnp.argsort(order)[:m] // width
    return Draws(log_masses.T, chosen), strata


def _gumbel_max(
    logits: Float[Array, "strata width"], noise: Float[Array, "strata width"]
) -> tuple[Float[Array, " strata"], Int[Array, " strata"]]:
    """logsumexp(logits), and argmax(logits + noise), which is a draw from their softmax."""
    noisy = logits + noise
    top = jnp.maximum(noisy.max(1, keepdims=True), jnp.finfo(logits.dtype).min)
    # XLA would not vectorise argmax, and logsumexp would take a second maximum.
    places = jnp.arange(logits.shape[1], dtype=logits.dtype)
    winner = jnp.where(noisy < top, 0, places).max(1)
    log_mass = top[:, 0] + jnp.log(jnp.exp(logits - top).sum(1))
    return log_mass, winner.astype(int)
