"""Entropic transport on a cost matrix: ott-jax's iterations, inside a schedule for ε.

The solver works in rounds. Each takes the potentials found so far out of the cost, so that what
ott sees stays in range at any ε, and can run as matrix products instead of log-sum-exps.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mtt._frame import positive

Cost = Float[Array, "n m"]
Rows = Float[Array, " n"]
Columns = Float[Array, " m"]
Scalar = Float[Array, ""]

_ROUND = 30  # iterations
_OVER_RELAXATION = 1.8
_FIRST_EPSILON = 0.01  # as a share of the largest cost
_ANNEALING = 0.4
_NEGLIGIBLE = 1e-15  # lighter atoms would underflow in ott, so only the log-domain steps see them


class Solution(NamedTuple):
    """The plan a ⊗ b · exp(−reduced / ε), where reduced = cost − f ⊕ g. Its rows sum to a."""

    f: Rows
    g: Columns
    reduced: Cost
    epsilon: Scalar
    converged: Bool[Array, ""]

    def plan(self, a: Rows, b: Columns) -> Cost:
        return jnp.exp(jnp.log(a)[:, None] + jnp.log(b) - self.reduced / self.epsilon)

    def absorb(self, f: Rows, g: Columns) -> "Solution":
        return self._replace(f=self.f + f, g=self.g + g, reduced=self.reduced - f[:, None] - g)


def _balance(state: Solution, a: Rows, b: Columns) -> Solution:
    """One iteration in the log domain. It also gives dead atoms their potentials."""

    def softmin(state: Solution, weights: Array, axis: int) -> Array:
        logits = jnp.expand_dims(jnp.log(weights), 1 - axis) - state.reduced / state.epsilon
        return -state.epsilon * jax.nn.logsumexp(logits, axis)

    state = state.absorb(jnp.zeros_like(a), softmin(state, a, axis=0))
    return state.absorb(softmin(state, b, axis=1), jnp.zeros_like(b))


def _iterate(
    state: Solution, a: Rows, b: Columns, relaxation: Any, parallel: bool = False
) -> tuple[Solution, Array]:
    """One round of ott's iterations, and whether it stayed in range. If not, it is dropped."""
    with jax.ensure_compile_time_eval(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "JAXopt is no longer maintained")
        from ott.geometry.geometry import Geometry  # here, because it takes seconds
        from ott.problems.linear.linear_problem import LinearProblem
        from ott.solvers.linear.acceleration import Momentum
        from ott.solvers.linear.sinkhorn import Sinkhorn

    a, b = (jnp.where(weights < _NEGLIGIBLE, 0, weights) for weights in (a, b))
    kernel = jnp.where((a[:, None] > 0) & (b > 0), jnp.exp(-state.reduced / state.epsilon), 0)
    solver = Sinkhorn(
        lse_mode=False,
        momentum=Momentum(value=relaxation),
        parallel_dual_updates=parallel,
        inner_iterations=_ROUND,
        min_iterations=_ROUND,
        max_iterations=_ROUND,
    )
    out = solver(LinearProblem(Geometry(kernel_matrix=kernel, epsilon=1.0), a, b), init=(a, b))
    f = jnp.where(a > 0, out.f - jnp.log(a), 0)
    g = jnp.where(b > 0, out.g - jnp.log(b), 0)
    usable = jnp.isfinite(f).all() & jnp.isfinite(g).all()
    return state.absorb(*(jnp.where(usable, state.epsilon * h, 0) for h in (f, g))), usable


def _anneal(
    cost: Cost,
    a: Rows,
    b: Columns,
    least: Any,
    judge: Callable[[Solution], tuple[Array, Array]],
    max_iterations: int,
) -> Solution:
    """Run rounds, with ε ≥ `least`. After each, `judge` says (converged, ready for a lower ε)."""

    def unfinished(carry: tuple[Solution, Array, Array, Array]) -> Array:
        state, *_, iterations = carry
        return ~state.converged & (iterations < max_iterations) & jnp.isfinite(state.f @ a)

    def one_round(carry: tuple[Solution, Array, Array, Array]) -> Any:
        state, ready, in_range, iterations = carry
        epsilon = jnp.maximum(least, jnp.where(ready, _ANNEALING, 1) * state.epsilon)
        # Over-relaxation can overflow far from the solution. A plain round then follows.
        relaxation = jnp.where(in_range, _OVER_RELAXATION, 1)
        state, in_range = _iterate(
            _balance(state._replace(epsilon=epsilon), a, b), a, b, relaxation
        )
        state = _balance(state, a, b)
        converged, ready = judge(state)
        return state._replace(converged=converged), ready, in_range, iterations + _ROUND

    # Start from the largest cost, so that outliers find their partners while moves are cheap.
    start = _FIRST_EPSILON * positive(jnp.where((a[:, None] > 0) & (b > 0), cost, 0).max())
    no = jnp.array(False)
    state = Solution(jnp.zeros_like(a), jnp.zeros_like(b), cost, start, no)
    return jax.lax.while_loop(unfinished, one_round, (state, no, ~no, jnp.array(0)))[0]


def _repair(plan: Cost, cost: Cost, b: Columns) -> Scalar:
    """The cost of making the plan feasible, by spreading each column's excess over the rest."""
    arrived = plan.sum(0)
    excess = plan * jnp.maximum(1 - b / positive(arrived), 0)
    missing = jnp.maximum(b - arrived, 0)
    spread = excess.sum(1) @ cost @ (missing / positive(missing.sum()))
    return jnp.maximum(spread - jnp.vdot(excess, cost), 0)


def entropic(
    cost: Cost, a: Rows, b: Columns, epsilon: Scalar, tolerance: float, max_iterations: int
) -> Solution:
    """Solve at a given ε, until the plan misplaces at most `tolerance` of the mass."""

    def judge(state: Solution) -> tuple[Array, Array]:
        plan = state.plan(a, b)
        met = jnp.abs(plan.sum(0) - b).sum() <= tolerance
        return met & (state.epsilon <= epsilon), met | (
            _repair(plan, cost, b) <= 0.1 * state.epsilon
        )

    return _anneal(cost, a, b, epsilon, judge, max_iterations)


def symmetric(cost: Cost, a: Rows, epsilon: Scalar, tolerance: float) -> Solution:
    """`entropic` from a measure to itself. Averaged updates then need one round, at any ε."""
    state = Solution(jnp.zeros_like(a), jnp.zeros_like(a), cost, epsilon, jnp.array(False))
    state = _balance(_iterate(state, a, a, 0.5, parallel=True)[0], a, a)
    return state._replace(converged=jnp.abs(state.plan(a, a).sum(0) - a).sum() <= tolerance)


def certified(
    cost: Cost,
    a: Rows,
    b: Columns,
    offset: Scalar,
    tolerance: float,
    resolution: float,
    max_iterations: int,
) -> Solution:
    """Lower ε until offset + ⟨plan, cost⟩ is provably within a share `tolerance` of its minimum.

    Feasible potentials bound the minimum from below, and a feasible plan bounds it from above.
    The gap between the two has a part from the blur of ε and a part from the unmet marginal.
    ε falls whenever the first is the larger. The live costs are at most 1, and a value below
    `resolution` counts as 0.
    """
    eps = jnp.finfo(cost.dtype).eps
    rounding = 10 * eps * (a @ cost @ b)  # what the weights' last digits are worth

    def judge(state: Solution) -> tuple[Array, Array]:
        plan = state.plan(a, b)
        value, arrived = jnp.vdot(plan, cost), plan.sum(0)

        # The lower bound: c-transforms make the potentials feasible.
        slack = jnp.where((a[:, None] > 0) & (b > 0), state.reduced, jnp.inf)
        slack -= jnp.where(a > 0, slack.min(1), 0)[:, None]
        lift = jnp.where(b > 0, slack.min(0), 0)
        blur = jnp.where(plan > 0, plan * (slack - lift), 0).sum()
        below = (state.g + lift) @ (arrived - b)

        unmet = jnp.maximum(_repair(plan, cost, b) + jnp.maximum(below, 0) - rounding, 0)
        done = (blur + unmet <= tolerance * (offset + value)) | (offset + value < resolution)
        return done, unmet <= blur

    solution = _anneal(cost, a, b, jnp.finfo(cost.dtype).tiny ** 0.75, judge, max_iterations)
    # The first potentials, of about the first ε in size, left their rounding errors in the cost.
    total = offset + jnp.vdot(solution.plan(a, b), cost)
    resolved = (_FIRST_EPSILON * eps <= tolerance * total) | (total < resolution)
    return solution._replace(converged=solution.converged & resolved)


def envelope(value: Scalar, solution: Solution, cost: Cost, a: Rows, b: Columns) -> Scalar:
    """`value`, with the gradient of an optimum: the plan in the cost, and f and g in a and b."""
    plan = solution.plan(*jax.lax.stop_gradient((a, b)))
    linear = jnp.vdot(plan, cost) + solution.f @ a + solution.g @ b
    return value + (linear - jax.lax.stop_gradient(linear))
