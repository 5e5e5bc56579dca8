"""Runs Sinkhorn's iteration on a sparse random sketch of a plan that is too large to store.

At a small ε Sinkhorn needs thousands of iterations, and with streamed costs each would take two
passes over all n × m pairs. A sketch takes two passes to draw, and then hundreds of iterations run
on it in linear time. Between two samples of one law, this saves over 90% of the passes.

To draw the sketch, each row is dealt at random into a few strata, and one entry is drawn from each
stratum in proportion to its mass. So is each column. Where the plan is blurred, this samples it
without bias. Where it is sharp, an entry seldom shares a stratum with a larger one, so even small
entries are kept.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mtt._util import ceil_div
from mtt.measure import positive
from mtt.transport._costs import Columns, Count, Flag, Rows, Scalar
from mtt.transport._sinkhorn._cost_matrix import StreamedCosts, softmin
from mtt.transport._sinkhorn._duality import marginal_error

_STRATA = 16
_RELAXATIONS = (1, 1.8, 1.8, 1.95)  # in successive runs. A run that overflows starts them again.
_MOST_RUNS = 30
_LEAST_RUNS_COUNTED = 10  # the passes take time too, which `max_iterations` should bound
_ERROR_REDUCTION = 0.02  # the sketch's noise would undo any closer fit


class Entries(NamedTuple):
    """A sparse matrix with `_STRATA` entries in each row."""

    values: Float[Array, "strata n"]
    columns: Int[Array, "strata n"]

    def shifted(self, f: Rows, g: Columns) -> "Entries":
        """Add fᵢ + gⱼ to each entry."""
        return Entries(self.values + f + g[self.columns], self.columns)

    def exp(self) -> "Entries":
        """Take the exponential of each entry."""
        return Entries(jnp.exp(self.values), self.columns)


class Sketch(NamedTuple):
    """An n × m sparse matrix: the entries drawn from the rows plus those drawn from the columns."""

    by_row: Entries
    by_column: Entries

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
        """Add fᵢ + gⱼ to each entry."""
        return Sketch(self.by_row.shifted(f, g), self.by_column.shifted(g, f))

    def exp(self) -> "Sketch":
        """Take the exponential of each entry."""
        return Sketch(self.by_row.exp(), self.by_column.exp())


class Update(NamedTuple):
    """The changes in f / ε and g / ε, and the number of runs of ott-jax that they took."""

    df: Rows
    dg: Columns
    runs: Count


def run_on_sketch(
    costs: StreamedCosts, a: Rows, b: Columns, epsilon: Scalar, seed: Count
) -> Update:
    """Draw a sketch of the present plan, and improve the potentials on it.

    The sketch's marginals are changed by as much as those of the true plan need to change. So its
    noise slows the solver, but does not move the solution.
    """
    row_key, column_key = jax.random.split(jax.random.key(seed))
    by_row, row_strata = _draw(costs, a, b, epsilon, row_key)
    by_column, column_strata = _draw(costs.T, b, a, epsilon, column_key)
    log_plan = Sketch(
        by_row=_importance_weighted(by_row, by_column, column_strata),
        by_column=_importance_weighted(by_column, by_row, row_strata),
    )
    a_target = _target_marginal(a, by_row, sketched=log_plan.exp() @ jnp.ones_like(b))
    b_target = _target_marginal(b, by_column, sketched=log_plan.exp().T @ jnp.ones_like(a))

    def attempt(state: tuple[Update, Count]) -> tuple[Update, Count]:
        last, most_runs = state
        df, dg, runs = _scale(log_plan, a_target, b_target, most_runs)
        # The potentials can move so far that entries which the sketch lacks come to matter. The
        # true dual objective then falls, and an attempt with fewer runs follows.
        gain = _dual_gain(costs, a, b, epsilon, df, dg)
        noise = 100 * jnp.finfo(a.dtype).eps * (1 + jnp.abs(df) @ a)
        return Update(df, dg, last.runs + runs), jnp.where(gain < -noise, runs // 3, 0)

    start = _no_update(a, b), jnp.array(_MOST_RUNS)
    update, _ = jax.lax.while_loop(lambda state: state[1] > 0, attempt, start)
    return update._replace(runs=jnp.maximum(update.runs, _LEAST_RUNS_COUNTED))


def _no_update(a: Rows, b: Columns) -> Update:
    return Update(jnp.zeros_like(a), jnp.zeros_like(b), runs=jnp.array(0))


def _target_marginal(wanted: Rows, drawn: Entries, sketched: Rows) -> Rows:
    """Return the wanted marginal, plus the sketch's error in the present one."""
    true = jnp.exp(drawn.values).sum(0)  # the strata's masses add up to the true plan's marginal
    marginal = wanted + (sketched - true) * jnp.minimum(wanted / positive(true), 1)
    return jnp.maximum(marginal, 0) / marginal.sum()


def _dual_gain(
    costs: StreamedCosts, a: Rows, b: Columns, epsilon: Scalar, df: Rows, dg: Columns
) -> Scalar:
    """Return the rise in (⟨f, a⟩ + ⟨g, b⟩) / ε after this change and one exact update of g."""
    moved = costs.absorb(epsilon * df, epsilon * dg)
    update = softmin(moved.T, a, epsilon) / epsilon
    return df @ a + jnp.where(b > 0, dg + update, 0) @ b


class _Scaling(NamedTuple):
    log_plan: Sketch
    update: Update
    finite_runs: Count  # since the last that overflowed


def _scale(log_plan: Sketch, a: Rows, b: Columns, most_runs: Count) -> Update:
    """Scale the rows and columns of exp(log_plan) until its marginals are near a and b."""
    from mtt.transport._ott import run_sinkhorn

    ones = jnp.sign(a), jnp.sign(b)  # at the live atoms

    def error(log_plan: Sketch) -> Scalar:
        return marginal_error(log_plan.exp().T @ ones[0], b)

    goal = _ERROR_REDUCTION * error(log_plan)

    def unfinished(state: _Scaling) -> Flag:
        return (state.update.runs < most_runs) & (error(state.log_plan) > goal)

    def step(state: _Scaling) -> _Scaling:
        log_plan, total, finite_runs = state
        relaxation = jnp.array(_RELAXATIONS, a.dtype).at[finite_runs].get(mode="clip")
        df, dg, finite = run_sinkhorn(log_plan.exp(), (a, b), ones, relaxation)
        total = Update(total.df + df, total.dg + dg, total.runs + 1)
        return _Scaling(log_plan.shifted(df, dg), total, jnp.where(finite, finite_runs + 1, 0))

    start = _Scaling(log_plan, _no_update(a, b), finite_runs=jnp.array(0))
    return jax.lax.while_loop(unfinished, step, start).update


def _draw(
    costs: StreamedCosts, a: Rows, b: Columns, epsilon: Scalar, key: PRNGKeyArray
) -> tuple[Entries, Int[Array, " m"]]:
    """Draw one column from each stratum of each row.

    Returns:
        The columns drawn, each with the log mass of its stratum, and the stratum of every column.
    """
    n, m = len(a), len(b)
    width = ceil_div(m, _STRATA)
    slots = _STRATA * width
    uniform = jax.random.uniform(key, (2 * slots + n,), a.dtype, minval=1e-7)
    order = jnp.argsort(uniform[:slots])  # those from m on are fillers, of weight zero
    index = jnp.minimum(order, m - 1)
    log_b = jnp.where(order < m, jnp.log(b[index]), -jnp.inf)
    gumbel = -jnp.log(-jnp.log(uniform[slots:]))

    def row(
        cost: Columns, reduced: Columns, log_a: Scalar, i: Count
    ) -> tuple[Float[Array, " strata"], Int[Array, " strata"]]:
        logits = (log_a + log_b - reduced / epsilon).reshape(_STRATA, width)
        # The rows read overlapping stretches of the noise, which saves drawing n × m numbers.
        noise = jax.lax.dynamic_slice(gumbel, (i,), (slots,))
        return _gumbel_max(logits, noise.reshape(logits.shape))

    log_masses, winners = costs.columns_at(index).rows(row, jnp.log(a), jnp.arange(n))
    chosen = jnp.take_along_axis(index.reshape(_STRATA, width), winners.T, 1)
    strata = jnp.argsort(order)[:m] // width
    return Entries(log_masses.T, chosen), strata


def _gumbel_max(
    logits: Float[Array, "strata width"], noise: Float[Array, "strata width"]
) -> tuple[Float[Array, " strata"], Int[Array, " strata"]]:
    """Return logsumexp(logits), and argmax(logits + noise), which is a draw from their softmax."""
    noisy = logits + noise
    top = jnp.maximum(noisy.max(1, keepdims=True), jnp.finfo(logits.dtype).min)
    # XLA would not vectorise argmax, and logsumexp would take a second maximum.
    places = jnp.arange(logits.shape[1], dtype=logits.dtype)
    winner = jnp.where(noisy < top, 0, places).max(1)
    log_mass = top[:, 0] + jnp.log(jnp.exp(logits - top).sum(1))
    return log_mass, winner.astype(int)


def _importance_weighted(own: Entries, other: Entries, strata: Int[Array, " n"]) -> Entries:
    """Divide each entry by its chances of being drawn from its row and from its column.

    If its two strata have the masses r and c, that gives P / (P/r + P/c) = 1 / (1/r + 1/c).
    """
    crossing = other.values[strata, own.columns]
    return Entries(-jnp.logaddexp(-own.values, -crossing), own.columns)
