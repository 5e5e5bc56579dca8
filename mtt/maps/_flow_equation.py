"""Writes down the equation of a `Flow`, in which places move and features are carried along."""

import functools
from collections.abc import Hashable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from mtt._jax import on_automatic_axes, split_like, varying
from mtt.maps._base import is_causal
from mtt.maps._containers import rings_of
from mtt.maps._function import Points, Times
from mtt.maps._integration import (
    Equation,
    Particles,
    Solution,
    in_adaptive_steps,
    in_equal_steps,
)
from mtt.maps._runge_kutta import TABLEAUS, Time
from mtt.measure import Geometry, Measure, with_directions

if TYPE_CHECKING:
    from mtt.maps._flow import Flow


def integrate(
    flow: "Flow", mu: Measure, key: PRNGKeyArray | None, queries: Measure | None, keep: bool
) -> Solution:
    """Move the atoms and any queries. The queries come as a measure, so that `jit` pads them."""
    x, times = (None, None) if queries is None else (queries.points, queries.times)
    if flow.steps is not None:
        return _solution(flow, mu, key, x, times, keep)
    # The loops in diffrax do not work on arrays that are split along explicit axes.
    solve = functools.partial(_solution, keep=keep)
    end, path, failure = on_automatic_axes(solve, flow, mu, key, x, times)
    return Solution(jax.tree.map(split_like, Particles(mu.points, x), end), path, failure)


def _solution(
    flow: "Flow", mu: Measure, key: PRNGKeyArray | None, x: Points | None, times: Times, keep: bool
) -> Solution:
    """Write down the equation of the flow, and solve it in equal or in adaptive steps."""
    arrays = jax.tree.leaves((flow, mu.points, x))
    dtype = jnp.result_type(
        *(a for a in arrays if jnp.issubdtype(a.dtype, jnp.floating)), "float32"
    )

    geometry = flow.input_geometry()
    space = geometry.place_dim(mu.dim)
    points = jax.tree.map(lambda rows: rows.astype(dtype), Particles(mu.points, x))

    def places_of(rows: Points) -> Points:
        return rows[:, :space]

    def placed(z: Particles) -> Particles:
        return placed_in(geometry, z, mu.weights)

    def velocity(t: Time, z: Particles) -> Particles:
        z = placed(z)
        atoms, queries = jax.tree.map(_with_features, z, points)
        # One key serves every step, so that dropout picks a single field.
        f, nu = flow._field_at(t, mu.with_points(atoms), key)
        v = Particles(nu.points, None if queries is None else f(queries, times))
        v = jax.tree.map(lambda v: places_of(v).astype(dtype), v)
        return jax.tree.map(geometry.tangent, z, v)

    start = varying(placed(jax.tree.map(places_of, points)), like=(flow, mu, key, times))
    equation = Equation(velocity, placed, start, flow.duration)
    if flow.steps is None or flow.method is None:
        solved = in_adaptive_steps(equation, mu, times, is_causal(flow), keep, _shared_axes(flow))
    else:
        solved = in_equal_steps(equation, mu.weights, flow.steps, TABLEAUS[flow.method], keep)
    end, path, failure = solved
    if path is not None:
        path = jax.vmap(_with_features, (0, None))(path, points.atoms)
    return Solution(jax.tree.map(_with_features, end, points), path, failure)


def _with_features(places: Points, points: Points) -> Points:
    """Follow these places with the features of the points that they came from."""
    space = places.shape[1]
    return places if space == points.shape[1] else jnp.hstack([places, points[:, space:]])


def placed_in(geometry: Geometry, z: Particles, weights: Float[Array, " n"]) -> Particles:
    """Put the places back on their torus or sphere."""
    if geometry.sphere:
        z = z._replace(atoms=with_directions(z.atoms, weights))
    return jax.tree.map(geometry.projected, z)


def _shared_axes(flow: "Flow") -> tuple[Hashable, ...]:
    """Name the axes of a `shard_map` whose devices must take the same steps, as a ring's must."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes) if rings_of(flow) else ()
