"""One round of Sinkhorn's iterations at a fixed ε.

A round takes the potentials found so far out of the cost, so that what ott sees stays in range at
any ε, and can run as matrix products instead of log-sum-exps. Those products are with the kernel
if the costs are stored, and with a sketch of it if they are streamed.
"""

import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mtt.measure._frame import positive
from mtt.transport._matrix import Columns, Matrix, Rows, Scalar, Stored, Streamed
from mtt.transport._sketch import Sketch, sketch

_RUN = 30  # iterations between two absorptions
_OVER_RELAXATION = 1.8
_NEGLIGIBLE = 1e-15  # lighter atoms would underflow in ott, so only the log-domain steps see them

_RAMP = (1, 1.8, 1.8, 1.95)  # over-relaxation in successive runs on a sketch, until one overflows
_MOST_RUNS = 30
_LEAST_CHARGED = 10  # runs. A round's passes take time too, and `max_iterations` should bound that.
_SKETCH_GAIN = 0.02  # a sketch's noise would undo any closer fit


class Solution(NamedTuple):
    """The plan a ⊗ b · exp(−reduced / ε), where reduced = cost − f ⊕ g. Its rows sum to a."""

    f: Rows
    g: Columns
    costs: Matrix
    epsilon: Scalar
    converged: Bool[Array, ""]

    def plan(self, reduced: Columns, mass: Scalar, b: Columns) -> Columns:
        """The row of the plan for an atom of this mass."""
        return jnp.exp(jnp.log(mass) + jnp.log(b) - reduced / self.epsilon)

    def absorb(self, f: Rows, g: Columns) -> "Solution":
        return self._replace(f=self.f + f, g=self.g + g, costs=self.costs.absorb(f, g))


@jax.jit
def softmin(costs: Matrix, b: Columns, epsilon: Scalar) -> Rows:
    """What f lacks for each row of the plan to have its mass."""
    log_b = jnp.log(b)
    return -epsilon * costs.rows(lambda _, reduced: jax.nn.logsumexp(log_b - reduced / epsilon))


def balance(state: Solution, a: Rows, b: Columns) -> Solution:
    """One iteration in the log domain. It also gives dead atoms their potentials."""
    state = state.absorb(jnp.zeros_like(a), softmin(state.costs.T, a, state.epsilon))
    return state.absorb(softmin(state.costs, b, state.epsilon), jnp.zeros_like(b))


def iterate(
    state: Solution, a: Rows, b: Columns, bold: Array, done: Array
) -> tuple[Solution, Array, Any]:
    """A round, whether it stayed in range, and the count of iterations `done` after it.

    A `bold` round over-relaxes, which can overflow far from the solution. On a sketch, each run
    decides that for itself.
    """
    a, b = (jnp.where(weights < _NEGLIGIBLE, 0, weights) for weights in (a, b))
    if isinstance(state.costs, Streamed):
        (f, g, runs), in_range = _on_a_sketch(state.costs, a, b, state.epsilon, done), bold
    else:
        relaxation, runs = jnp.where(bold, _OVER_RELAXATION, 1), 1
        f, g, in_range = _run(_kernel(state.costs, a, b, state.epsilon), (a, b), (a, b), relaxation)
    return state.absorb(state.epsilon * f, state.epsilon * g), in_range, done + runs * _RUN


def average(state: Solution, a: Rows, tolerance: float) -> Solution:
    """Solve from a measure to itself, where each averaged update halves the error, at any ε.

    So few are needed that streamed costs take them in full, with no sketch.
    """
    if isinstance(state.costs, Stored):
        live = jnp.where(a < _NEGLIGIBLE, 0, a)
        kernel = _kernel(state.costs, live, live, state.epsilon)
        f, g, _ = _run(kernel, (live, live), (live, live), 0.5, parallel=True)
        return state.absorb(state.epsilon * f, state.epsilon * g)

    def update(carry: tuple[Solution, Any, Any]) -> tuple[Solution, Any, Any]:
        state, _, count = carry
        lack = softmin(state.costs, a, state.epsilon)
        misplaced = jnp.abs(jnp.exp(jnp.log(a) - lack / state.epsilon) - a).sum()
        return state.absorb(lack / 2, lack / 2), misplaced, count + 1

    start = state, jnp.array(jnp.inf, a.dtype), 0
    return jax.lax.while_loop(lambda c: (c[1] > tolerance) & (c[2] < _RUN), update, start)[0]


def _kernel(costs: Stored, a: Rows, b: Columns, epsilon: Scalar) -> Float[Array, "n m"]:
    return jnp.where((a[:, None] > 0) & (b > 0), jnp.exp(-costs.reduced / epsilon), 0)


def _run(
    kernel: Array | Sketch,
    marginals: tuple[Rows, Columns],
    start: tuple[Rows, Columns],
    relaxation: Any,
    parallel: bool = False,
) -> tuple[Rows, Columns, Array]:
    """How ott's iterations move f / ε and g / ε, and whether they stay in range. If not, 0."""
    with jax.ensure_compile_time_eval(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "JAXopt is no longer maintained")
        from mtt.transport._ott import log_scalings

    ends = log_scalings(kernel, marginals, start, relaxation, _RUN, parallel)
    f, g = (jnp.where(u > 0, end - jnp.log(u), 0) for u, end in zip(start, ends, strict=True))
    in_range = jnp.isfinite(f).all() & jnp.isfinite(g).all()
    return jnp.where(in_range, f, 0), jnp.where(in_range, g, 0), in_range


def _on_a_sketch(
    costs: Streamed, a: Rows, b: Columns, epsilon: Scalar, seed: Array
) -> tuple[Rows, Columns, Array]:
    """`_run`, many times for the price of two passes over the costs, and how many times.

    The sketch is asked to change its marginals as the true plan needs to change its own. So its
    noise slows the solver, but does not move the solution.
    """

    def aim(wanted: Array, true: Array, sketched: Array) -> Array:
        marginal = wanted + (sketched - true) * jnp.minimum(wanted / positive(true), 1)
        return jnp.maximum(marginal, 0) / marginal.sum()

    logs, sent, arrived = sketch(costs, a, b, epsilon, jax.random.key(seed))
    plan = logs.exp()
    aims = aim(a, sent, plan @ jnp.ones_like(b)), aim(b, arrived, plan.T @ jnp.ones_like(a))

    def attempt(carry: tuple[Rows, Columns, Array, Array]) -> tuple[Rows, Columns, Array, Array]:
        *_, limit, spent = carry
        f, g, runs = _fit(logs, *aims, limit)
        # Potentials can run so far that entries which the sketch lacks come to matter. The true
        # dual objective then falls, and a shorter attempt follows.
        lack = softmin(costs.absorb(epsilon * f, epsilon * g).T, a, epsilon) / epsilon
        gain = f @ a + jnp.where(b > 0, g + lack, 0) @ b
        noise = 100 * jnp.finfo(a.dtype).eps * (1 + jnp.abs(f) @ a)
        return f, g, jnp.where(gain < -noise, runs // 3, 0), spent + runs

    start = jnp.zeros_like(a), jnp.zeros_like(b), jnp.array(_MOST_RUNS), jnp.array(0)
    f, g, _, spent = jax.lax.while_loop(lambda carry: carry[2] > 0, attempt, start)
    return f, g, jnp.maximum(spent, _LEAST_CHARGED)


def _fit(logs: Sketch, a: Rows, b: Columns, limit: Array) -> tuple[Rows, Columns, Array]:
    """Bring exp(logs + f ⊕ g) near the marginals a and b, and count the runs, at most `limit`."""
    ones = jnp.sign(a), jnp.sign(b)

    def misplaced(logs: Sketch) -> Scalar:
        return jnp.abs(logs.exp().T @ ones[0] - b).sum()

    def worthwhile(carry: tuple[Any, ...]) -> Array:
        logs, *_, runs = carry
        return (runs < limit) & (misplaced(logs) > goal)

    def run(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        logs, f, g, streak, runs = carry
        relaxation = jnp.array(_RAMP, a.dtype).at[streak].get(mode="clip")
        df, dg, in_range = _run(logs.exp(), (a, b), ones, relaxation)
        return logs.shifted(df, dg), f + df, g + dg, jnp.where(in_range, streak + 1, 0), runs + 1

    goal = _SKETCH_GAIN * misplaced(logs)
    start = logs, jnp.zeros_like(a), jnp.zeros_like(b), jnp.array(0), jnp.array(0)
    _, f, g, _, runs = jax.lax.while_loop(worthwhile, run, start)
    return f, g, runs
