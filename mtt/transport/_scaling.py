"""Sinkhorn's iteration as matrix scaling, which needs products with K = exp(−reduced / ε) alone:

    v ← b / Kᵀu        u ← a / Kv

A *run* is a fixed number of these, by ott. The potentials here are all in units of ε.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mtt.measure import positive
from mtt.transport._matrix import Columns, Count, Flag, Rows, Scalar, Stored, Streamed, softmin
from mtt.transport._plan import marginal_error
from mtt.transport._sketch import Sketch, sketch

RUN_LENGTH = 30  # iterations between two absorptions
_NEGLIGIBLE = 1e-15

_RAMP = (1, 1.8, 1.8, 1.95)  # over-relaxation in successive runs on a sketch, until one overflows
_MOST_RUNS = 30
_LEAST_CHARGED = 10  # runs. A round's passes take time too, and `max_iterations` should bound that.
_SKETCH_GAIN = 0.02  # a sketch's noise would undo any closer fit


class Run(NamedTuple):
    """How one run moves the potentials, and whether it stays in range. If not, both are 0."""

    df: Rows
    dg: Columns
    in_range: Flag


class Runs(NamedTuple):
    """How several runs move the potentials, and how many they were."""

    df: Rows
    dg: Columns
    runs: Count


def without_negligible(weights: Rows) -> Rows:
    """Drop the atoms that would underflow in ott. Only the log-domain steps see them."""
    return jnp.where(weights < _NEGLIGIBLE, 0, weights)


def run_on_kernel(costs: Stored, a: Rows, b: Columns, epsilon: Scalar, relaxation: Scalar) -> Run:
    """One run, from the scalings u = a and v = b, which stand for the present plan."""
    kernel = _gibbs_kernel(costs, a, b, epsilon)
    return _run(kernel, a, b, u=a, v=b, relaxation=relaxation)


def run_symmetric(costs: Stored, a: Rows, epsilon: Scalar) -> Run:
    """One run of u ← √(u · a / Ku)."""
    kernel = _gibbs_kernel(costs, a, a, epsilon)
    return _run(kernel, a, a, u=a, v=a, relaxation=0.5, parallel=True)


def _gibbs_kernel(costs: Stored, a: Rows, b: Columns, epsilon: Scalar) -> Float[Array, "n m"]:
    """K = exp(−reduced / ε), between live atoms."""
    live = (a[:, None] > 0) & (b > 0)
    return jnp.where(live, jnp.exp(-costs.reduced / epsilon), 0)


def _run(
    kernel: Float[Array, "n m"] | Sketch,
    a: Rows,
    b: Columns,
    *,
    u: Rows,
    v: Columns,
    relaxation: Scalar | float,
    parallel: bool = False,
) -> Run:
    """Bring diag(u) · kernel · diag(v) towards the marginals a and b."""
    from mtt.transport._ott import log_scalings

    log_u, log_v = log_scalings(kernel, (a, b), (u, v), relaxation, RUN_LENGTH, parallel)
    df = jnp.where(u > 0, log_u - jnp.log(u), 0)
    dg = jnp.where(v > 0, log_v - jnp.log(v), 0)
    in_range = jnp.isfinite(df).all() & jnp.isfinite(dg).all()
    return Run(jnp.where(in_range, df, 0), jnp.where(in_range, dg, 0), in_range)


class _Attempt(NamedTuple):
    df: Rows
    dg: Columns
    limit: Count  # on the runs of the next attempt, and 0 if none is needed
    runs: Count


def run_on_sketch(costs: Streamed, a: Rows, b: Columns, epsilon: Scalar, seed: Count) -> Runs:
    """Many runs, for the price of two passes over the costs.

    The sketch is asked to change its marginals as the true plan needs to change its own. So its
    noise slows the solver, but does not move the solution.
    """
    log_plan, row_sums, column_sums = sketch(costs, a, b, epsilon, jax.random.key(seed))
    plan = log_plan.exp()
    a_target = _target_marginal(a, true=row_sums, sketched=plan @ jnp.ones_like(b))
    b_target = _target_marginal(b, true=column_sums, sketched=plan.T @ jnp.ones_like(a))

    def attempt(last: _Attempt) -> _Attempt:
        df, dg, runs = _fit(log_plan, a_target, b_target, last.limit)
        # Potentials can run so far that entries which the sketch lacks come to matter. The true
        # dual objective then falls, and a shorter attempt follows.
        gain = _dual_gain(costs, a, b, epsilon, df, dg)
        noise = 100 * jnp.finfo(a.dtype).eps * (1 + jnp.abs(df) @ a)
        limit = jnp.where(gain < -noise, runs // 3, 0)
        return _Attempt(df, dg, limit, last.runs + runs)

    start = _Attempt(
        df=jnp.zeros_like(a),
        dg=jnp.zeros_like(b),
        limit=jnp.array(_MOST_RUNS),
        runs=jnp.array(0),
    )
    end = jax.lax.while_loop(lambda last: last.limit > 0, attempt, start)
    return Runs(end.df, end.dg, jnp.maximum(end.runs, _LEAST_CHARGED))


def _target_marginal(wanted: Rows, true: Rows, sketched: Rows) -> Rows:
    """The wanted marginal, plus the sketch's error in the present one."""
    marginal = wanted + (sketched - true) * jnp.minimum(wanted / positive(true), 1)
    return jnp.maximum(marginal, 0) / marginal.sum()


def _dual_gain(
    costs: Streamed, a: Rows, b: Columns, epsilon: Scalar, df: Rows, dg: Columns
) -> Scalar:
    """The rise in ⟨f, a⟩ + ⟨g, b⟩, after this move and one exact update of g."""
    moved = costs.absorb(epsilon * df, epsilon * dg)
    update = softmin(moved.T, a, epsilon) / epsilon
    return df @ a + jnp.where(b > 0, dg + update, 0) @ b


class _Fitting(NamedTuple):
    log_plan: Sketch
    df: Rows
    dg: Columns
    streak: Count  # of runs that stayed in range
    runs: Count


def _fit(log_plan: Sketch, a: Rows, b: Columns, limit: Count) -> Runs:
    """Bring exp(log_plan + df ⊕ dg) near the marginals a and b, in at most `limit` runs."""
    u = jnp.sign(a)
    v = jnp.sign(b)

    def error(log_plan: Sketch) -> Scalar:
        return marginal_error(log_plan.exp().T @ u, b)

    goal = _SKETCH_GAIN * error(log_plan)

    def unfinished(fit: _Fitting) -> Flag:
        return (fit.runs < limit) & (error(fit.log_plan) > goal)

    def step(fit: _Fitting) -> _Fitting:
        relaxation = jnp.array(_RAMP, a.dtype).at[fit.streak].get(mode="clip")
        run = _run(fit.log_plan.exp(), a, b, u=u, v=v, relaxation=relaxation)
        return _Fitting(
            log_plan=fit.log_plan.shifted(run.df, run.dg),
            df=fit.df + run.df,
            dg=fit.dg + run.dg,
            streak=jnp.where(run.in_range, fit.streak + 1, 0),
            runs=fit.runs + 1,
        )

    start = _Fitting(
        log_plan,
        df=jnp.zeros_like(a),
        dg=jnp.zeros_like(b),
        streak=jnp.array(0),
        runs=jnp.array(0),
    )
    end = jax.lax.while_loop(unfinished, step, start)
    return Runs(end.df, end.dg, end.runs)
