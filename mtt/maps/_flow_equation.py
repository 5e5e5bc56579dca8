"""Writes down the equation of a `Flow`, in which places move and features are carried along.

The state of a point is its place, followed by its log-mass if the flow has growth.
"""

import functools
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from mtt._jax import on_automatic_axes, split_like, varying
from mtt.kernels import softmax
from mtt.maps._base import fold, is_causal
from mtt.maps._containers import rings_of
from mtt.maps._function import Function, Points, Times
from mtt.maps._integration import (
    Equation,
    Particles,
    Solution,
    in_adaptive_steps,
    in_equal_steps,
    runge_kutta_steps,
)
from mtt.maps._runge_kutta import TABLEAUS, Time
from mtt.measure import Geometry, Measure, columns_of, unchecked, with_directions

if TYPE_CHECKING:
    from mtt.maps._flow import Flow

_MOST_TURN = 0.01  # the variance of the angle by which noise turns a point on a sphere, in a step
_NOISE_KEY = 2**20  # far from the indices that a chain or a network folds in


class Span(NamedTuple):
    """The stretch of time over which a flow runs."""

    start: Time | float
    duration: Time | float


def integrate(
    flow: "Flow",
    mu: Measure,
    key: PRNGKeyArray | None,
    queries: Measure | None,
    span: Span,
    keep: bool,
) -> Solution:
    """Move the atoms and any queries. The queries come as a measure, so that `jit` pads them.

    With growth, each row of the result ends in its log-mass.
    """
    x, times = (None, None) if queries is None else (queries.points, queries.times)
    if flow.steps is not None and flow.noise is None:
        return _solution(flow, mu, key, x, times, span, keep)
    # The loops in diffrax do not work on arrays that are split along explicit axes.
    solve = functools.partial(_solution, keep=keep)
    end, path, failure = on_automatic_axes(
        solve, flow, mu, key, x, times, jax.tree.map(jnp.asarray, span)
    )
    return Solution(jax.tree.map(split_like, Particles(mu.points, x), end), path, failure)


def _solution(
    flow: "Flow",
    mu: Measure,
    key: PRNGKeyArray | None,
    x: Points | None,
    times: Times,
    span: Span,
    keep: bool,
) -> Solution:
    """Write down the equation of the flow, and solve it."""
    arrays = jax.tree.leaves((flow, mu.points, x))
    dtype = jnp.result_type(
        *(a for a in arrays if jnp.issubdtype(a.dtype, jnp.floating)), "float32"
    )
    first_time, duration = (jnp.asarray(t, dtype) for t in span)
    geometry = flow.input_geometry()
    space = geometry.place_dim(mu.dim)
    points = jax.tree.map(lambda rows: rows.astype(dtype), Particles(mu.points, x))

    def places_of(z: Particles) -> Particles:
        return jax.tree.map(lambda rows: rows[:, :space], z)

    def with_features(state: Points, points: Points) -> Points:
        """Put a point's features between its place and any log-mass."""
        return _joined(state[:, :space], points[:, space:], state[:, space:])

    def placed(z: Particles) -> Particles:
        places = placed_in(geometry, places_of(z), mu.weights)
        return jax.tree.map(lambda places, z: _joined(places, z[:, space:]), places, z)

    def velocity(t: Time, z: Particles) -> Particles:
        places = places_of(placed(z))
        atoms, queries = jax.tree.map(with_features, places, points)
        mu_t = mu.with_points(atoms)
        if flow.growth is not None:
            mu_t = with_log_masses(mu_t, z.atoms[:, -1])

        def at_all_points(f: Function, nu: Measure) -> Particles:
            answers = None if queries is None else f(queries[:, : columns_of(f).width], times)
            return jax.tree.map(lambda rows: rows.astype(dtype), Particles(nu.points, answers))

        # One key serves every step, so that dropout picks a single field.
        v = places_of(at_all_points(*flow._field_at(first_time + t, mu_t, key)))
        v = jax.tree.map(geometry.tangent, places, v)
        if flow.growth is None:
            return v
        rates = at_all_points(*flow._growth_at(first_time + t, mu_t, key))
        return jax.tree.map(_joined, v, rates)

    start = places_of(points)
    if flow.growth is not None:
        start = jax.tree.map(lambda rows: _joined(rows, jnp.zeros_like(rows[:, :1])), start)
    start = varying(placed(start), like=(flow, mu, key, times, span))
    equation = Equation(velocity, placed, start, duration)
    if flow.noise is None:
        end, path, failure = _without_noise(flow, equation, mu, times, keep)
    else:
        end, path, failure = _with_noise(flow, equation, mu, key, keep)
    if path is not None:
        path = jax.vmap(with_features, (0, None))(path, points.atoms)
    return Solution(jax.tree.map(with_features, end, points), path, failure)


def _without_noise(
    flow: "Flow", equation: Equation, mu: Measure, times: Times, keep: bool
) -> Solution:
    if flow.steps is None or flow.method is None:
        return in_adaptive_steps(equation, mu, times, is_causal(flow), keep, _shared_axes(flow))
    advance = runge_kutta_steps(equation, TABLEAUS[flow.method], flow.steps)
    return in_equal_steps(advance, equation.start, mu.weights, flow.steps, keep)


def _with_noise(
    flow: "Flow", equation: Equation, mu: Measure, key: PRNGKeyArray | None, keep: bool
) -> Solution:
    from mtt.maps._stochastic import Diffusion, in_enough_steps, noisy_steps

    space = flow.input_geometry().place_dim(mu.dim)
    levels = jnp.broadcast_to(flow.noise_level(), space)
    turn = jnp.square(levels).sum() * jnp.abs(equation.duration) if flow.sphere else 0
    key = fold(key, _NOISE_KEY)
    assert key is not None
    levels = jnp.pad(levels, (0, equation.start.atoms.shape[1] - space))
    diffusion = Diffusion(levels, key, turn / _MOST_TURN)
    if flow.steps is None:
        return in_enough_steps(equation, diffusion, mu.weights, keep, _shared_axes(flow))
    advance = noisy_steps(equation, diffusion, flow.method, flow.steps)
    return in_equal_steps(advance, equation.start, mu.weights, flow.steps, keep)


def with_log_masses(mu: Measure, log_masses: Float[Array, " n"]) -> Measure:
    """Multiply each atom's weight by its mass, and normalise."""
    # A dead atom's mass may have overflowed, as nothing judges its steps.
    log_masses = jnp.where((mu.weights == 0) & ~jnp.isfinite(log_masses), 0, log_masses)
    weights = softmax(log_masses, mu.weights.astype(log_masses.dtype))
    return unchecked(mu.points, weights, mu.times)


def _joined(*columns: Points) -> Points:
    first, *others = (part for part in columns if part.shape[1])
    return jnp.hstack([first, *others]) if others else first


def placed_in(geometry: Geometry, z: Particles, weights: Float[Array, " n"]) -> Particles:
    """Put the places back on their torus or sphere."""
    if geometry.sphere:
        z = z._replace(atoms=with_directions(z.atoms, weights))
    return jax.tree.map(geometry.projected, z)


def _shared_axes(flow: "Flow") -> tuple[Hashable, ...]:
    """Name the axes of a `shard_map` whose devices must take the same steps, as a ring's must."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes) if rings_of(flow) else ()
