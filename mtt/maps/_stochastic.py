"""Solves dZ = v(t, Z) dt + σ dW in equal steps, with diffrax. Import this module late.

A step that is tried and rejected would bias the noise. So where the flow controls its error, it
solves the whole equation again with more steps. The noise depends on the key and the number of
steps alone, so the derivative of a path is exact.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from mtt._jax import bounded_loop, highest_precision, largest_along, varying, with_derivative_of
from mtt.maps._adaptive import MOST_STEPS, STOPS
from mtt.maps._integration import Advance, Equation, Particles, Solution, are_finite
from mtt.maps._runge_kutta import Method
from mtt.measure import nan_if_infinite

# The estimate of the error, over the length of a path. The estimate is of first order and the
# method of second, so this leaves a relative error of about 0.2%.
_TOLERANCE = 0.05
_MOST_GROWTH = 8  # of the number of steps, from one try to the next
_SOLVERS = {None: diffrax.ShARK, "midpoint": diffrax.Midpoint, "euler": diffrax.Euler}


class Diffusion(NamedTuple):
    """The random part of an equation."""

    levels: Float[Array, " d"]  # σ for each column of the state
    key: PRNGKeyArray
    fewest_steps: Float[Array, ""] | float  # that a curved space needs


class _Additive(diffrax.AbstractTerm):
    """The term σ dW, which has its own Brownian motion for each entry of the state."""

    levels: Array
    path: diffrax.UnsafeBrownianPath

    def vf(self, t: Any, y: Any, args: Any) -> Array:
        return self.levels

    def contr(self, t0: Any, t1: Any, **options: Any) -> Any:
        return self.path.evaluate(t0, t1, **options)

    def prod(self, vf: Array, control: Particles) -> Particles:
        return jax.tree.map(lambda increments: vf * increments, control)


def _step(
    equation: Equation,
    diffusion: Diffusion,
    method: Method | None,
    z: Particles,
    index: Int[Array, ""],
    count: Int[Array, ""] | int,
) -> tuple[Particles, Particles]:
    """Take one of `count` steps. Return the move, and the estimate of its error."""
    velocity, _, start, duration = equation
    dtype = start.atoms.dtype
    s, end = (jnp.asarray(i, dtype) / count for i in (index, index + 1))

    # The state is the move, so that a point far from the origin keeps all its digits.
    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def drift(s: Array, move: Particles) -> Particles:
        v = velocity(s * duration, jax.tree.map(jnp.add, z, move))
        return jax.tree.map(lambda v: duration * v, v)

    shapes = jax.tree.map(lambda rows: jax.ShapeDtypeStruct(rows.shape, dtype), z)
    path = diffrax.UnsafeBrownianPath(shapes, diffusion.key, diffrax.SpaceTimeLevyArea)
    levels = (diffusion.levels * jnp.sqrt(jnp.abs(jax.lax.stop_gradient(duration)))).astype(dtype)
    terms = diffrax.MultiTerm(
        diffrax.ODETerm(lambda s, move, _: drift(s, move)), _Additive(levels, path)
    )
    solver: Any = _SOLVERS[method]() if method == "euler" else _SOLVERS[method](scan_kind="lax")
    still = jax.tree.map(jnp.zeros_like, z)
    memory = solver.init(terms, s, end, still, None) if method == "midpoint" else None
    move, error, *_ = solver.step(terms, s, end, still, None, memory, made_jump=False)
    return move, error


def noisy_steps(
    equation: Equation, diffusion: Diffusion, method: Method | None, count: Int[Array, ""] | int
) -> Advance:
    """Return the function that takes one of `count` equal steps."""

    def advance(z: Particles, index: Int[Array, ""]) -> Particles:
        move, _ = _step(equation, diffusion, method, z, index, count)
        return equation.placed(jax.tree.map(jnp.add, z, move))

    return advance


class _Try(NamedTuple):
    """A solution in so many steps, and its largest error over what is allowed."""

    steps: Int[Array, ""]
    path: Particles  # with a leading axis for the stops
    ratio: Float[Array, ""]


@highest_precision  # or an accelerator's rounding would pass for an error of the steps
def in_enough_steps(
    equation: Equation,
    diffusion: Diffusion,
    weights: Float[Array, " n"],
    keep: bool,
    in_step: tuple[Hashable, ...],
) -> Solution:
    """Solve in as many equal steps as the live atoms and the queries need to be accurate."""
    start = equation.start
    stops = STOPS if keep else 1
    at_rest = jax.tree.map(lambda rows: jnp.stack([rows] * stops), start)
    counts = jax.tree.map(lambda rows: jnp.isfinite(rows).all(1), start)
    counts = counts._replace(atoms=counts.atoms & (weights != 0))
    is_judged = jnp.concatenate(jax.tree.leaves(counts)) & are_finite(start.atoms, weights)
    equation = equation._replace(velocity=jax.jit(equation.velocity))  # so that it is traced once

    def step(index: Array, count: Array, path: Particles) -> tuple[Particles, Particles, Particles]:
        """Return the path with this step in it, the move and its error."""
        z = jax.tree.map(lambda rows: rows[-1], path)
        move, error = _step(equation, diffusion, None, z, index, count)
        z = equation.placed(jax.tree.map(jnp.add, z, move))
        is_ahead = (index < count * jnp.arange(1, stops + 1) // stops)[:, None, None]
        return jax.tree.map(lambda z, path: jnp.where(is_ahead, z, path), z, path), move, error

    def solve(last: _Try) -> _Try:
        growth = jnp.clip(jnp.ceil(1.25 * last.ratio), 2, _MOST_GROWTH).astype(int)
        count = jnp.where(last.steps > 0, jnp.minimum(growth * last.steps, MOST_STEPS), fewest)

        def advance(index: Array, state: tuple[Particles, Array, Array]) -> tuple:
            path, lengths, errors = state
            path, move, error = jax.lax.stop_gradient(step(index, count, path))
            return path, lengths + _sizes(move), errors + _sizes(error)

        nothing = jnp.zeros_like(_sizes(start))
        first = jax.lax.stop_gradient(at_rest), nothing, nothing
        path, lengths, errors = jax.lax.fori_loop(0, count, advance, first)
        rounding = count * jnp.finfo(errors.dtype).eps * jax.lax.stop_gradient(_sizes(start))
        ratio = _largest_ratio(errors, lengths + rounding, is_judged)
        return _Try(count, path, largest_along(in_step, ratio))

    fewest = jax.lax.stop_gradient(jnp.clip(diffusion.fewest_steps, STOPS, MOST_STEPS))
    fewest = STOPS * jnp.ceil(fewest / STOPS).astype(int)
    untried = _Try(0 * fewest, at_rest, jnp.full((), jnp.inf, start.atoms.dtype))
    count, path, ratio = jax.lax.while_loop(
        lambda last: (last.ratio > 1) & (last.steps < MOST_STEPS),
        solve,
        varying(jax.lax.stop_gradient(untried)),
    )

    twin = bounded_loop(lambda i, path: step(i, count, path)[0], at_rest, count, MOST_STEPS)
    mark = jnp.where(ratio > 1, jnp.nan, 1).astype(start.atoms.dtype)  # it reaches derivatives too
    path = jax.tree.map(lambda x, y: with_derivative_of(mark * x, mark * y), path, twin)
    path = jax.tree.map(nan_if_infinite, path)
    end = jax.tree.map(lambda rows: rows[-1], path)
    return Solution(end, path.atoms if keep else None, jnp.where(ratio > 1, 1, jnp.inf))


def _sizes(z: Particles) -> Float[Array, "rows d"]:
    return jnp.abs(jnp.concatenate(jax.tree.leaves(z)))


def _largest_ratio(
    errors: Float[Array, "rows d"], lengths: Float[Array, "rows d"], is_judged: Bool[Array, " rows"]
) -> Float[Array, ""]:
    """Judge each coordinate against the length of its path, plus the usual one in its column."""
    lengths = jnp.where(is_judged[:, None], lengths, 0)
    usual = lengths.sum(0) / jnp.maximum(is_judged.sum(), 1)
    allowed = _TOLERANCE * (lengths + usual) / 2 + jnp.finfo(errors.dtype).tiny
    ratios = jnp.where(is_judged[:, None], errors / allowed, 0)
    return jnp.where(jnp.isnan(ratios), jnp.inf, ratios).max()
