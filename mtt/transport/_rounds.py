"""Sinkhorn's iteration at a fixed ε, for the cost C between the weights a and b:

    gⱼ ← −ε log Σᵢ aᵢ exp((fᵢ − Cᵢⱼ) / ε)
    fᵢ ← −ε log Σⱼ bⱼ exp((gⱼ − Cᵢⱼ) / ε)

Each update is absorbed into the reduced cost C − f ⊕ g. A softmin of that is the change in a
potential, and its exponential stays in range at any ε. So most iterations can run as matrix
products: with the kernel if the costs are stored, and with a sketch of it if they are streamed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from mtt.transport._matrix import Columns, Count, Flag, Rows, Scalar, Stored, Streamed, softmin
from mtt.transport._plan import Solution, marginal_error
from mtt.transport._scaling import (
    RUN_LENGTH,
    run_on_kernel,
    run_on_sketch,
    run_symmetric,
    without_negligible,
)

_OVER_RELAXATION = 1.8


def sinkhorn_step(state: Solution, a: Rows, b: Columns) -> Solution:
    """g ← softmin(C − f), then f ← softmin(C − g). It also gives dead atoms their potentials."""
    dg = softmin(state.costs.T, a, state.epsilon)
    state = state.absorb(jnp.zeros_like(a), dg)
    df = softmin(state.costs, b, state.epsilon)
    return state.absorb(df, jnp.zeros_like(b))


class Progress(NamedTuple):
    """What one round hands to the next."""

    state: Solution
    in_range: Flag  # whether the last run on the kernel stayed finite
    iterations: Count


def sinkhorn_round(progress: Progress, a: Rows, b: Columns) -> Progress:
    """Many fast steps, between two exact ones."""
    state = sinkhorn_step(progress.state, a, b)
    progress = _fast_steps(progress._replace(state=state), a, b)
    state = sinkhorn_step(progress.state, a, b)
    return progress._replace(state=state)


def _fast_steps(progress: Progress, a: Rows, b: Columns) -> Progress:
    """`sinkhorn_step` many times, as matrix products."""
    state, in_range, iterations = progress
    a = without_negligible(a)
    b = without_negligible(b)
    if isinstance(state.costs, Streamed):
        df, dg, runs = run_on_sketch(state.costs, a, b, state.epsilon, seed=iterations)
    else:
        # Over-relaxing can overflow far from the solution. A round without it then follows.
        relaxation = jnp.where(in_range, _OVER_RELAXATION, 1)
        df, dg, in_range = run_on_kernel(state.costs, a, b, state.epsilon, relaxation)
        runs = 1
    state = state.absorb(state.epsilon * df, state.epsilon * dg)
    return Progress(state, in_range, iterations + runs * RUN_LENGTH)


class _Averaging(NamedTuple):
    state: Solution
    error: Scalar
    iterations: Count | int


def averaged_steps(state: Solution, a: Rows, tolerance: float) -> Solution:
    """f ← ½ (f + softmin(C − f)), from a measure to itself. Each halves the error, at any ε.

    So few are needed that streamed costs take them in full, with no sketch.
    """
    if isinstance(state.costs, Stored):
        df, dg, _ = run_symmetric(state.costs, without_negligible(a), state.epsilon)
        return state.absorb(state.epsilon * df, state.epsilon * dg)

    def unfinished(carry: _Averaging) -> Flag:
        return (carry.error > tolerance) & (carry.iterations < RUN_LENGTH)

    def step(carry: _Averaging) -> _Averaging:
        state = carry.state
        df = softmin(state.costs, a, state.epsilon)
        row_sums = jnp.exp(jnp.log(a) - df / state.epsilon)
        error = marginal_error(row_sums, a)
        return _Averaging(state.absorb(df / 2, df / 2), error, carry.iterations + 1)

    start = _Averaging(state, error=jnp.array(jnp.inf, a.dtype), iterations=0)
    return jax.lax.while_loop(unfinished, step, start).state
