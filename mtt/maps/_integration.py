"""Moves the atoms and the queries of a flow, in equal steps or in steps that control the error."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mtt._jax import highest_precision, largest_along, varying, with_derivative_of
from mtt.maps import _adaptive, _runge_kutta
from mtt.maps._adaptive import STOPS, Path, Roles, Velocity
from mtt.maps._function import Points, Times
from mtt.maps._runge_kutta import Tableau, Time
from mtt.measure import Measure, comparable, heaviest, nan_if_infinite

# Multiples of the tolerance. The steps aim at 1, and an error beyond these is not let through.
_SLACK = 16
_SLACK_OF_DEAD_ATOMS = 1e4  # their places matter only to the derivative in their weights


class Particles(NamedTuple):
    """The places, or the velocities, of all that moves."""

    atoms: Float[Array, "n d"]
    queries: Float[Array, "m d"] | None


class Equation(NamedTuple):
    """The equation ż = velocity(t, z), from `start` at t = 0 to t = `duration`."""

    velocity: Callable[[Time, Particles], Particles]
    placed: Callable[[Particles], Particles]  # puts the places back on their torus or sphere
    start: Particles
    duration: Time


class Solution(NamedTuple):
    """The result of a flow, in which each point that has failed is NaN."""

    end: Particles
    path: Float[Array, "steps n d"] | None  # of the atoms, if it was asked for
    failure: Time  # the share of the duration after which it failed, or else infinity


Advance = Callable[[Particles, Int[Array, ""]], Particles]  # takes the step of this index


def runge_kutta_steps(equation: Equation, tableau: Tableau, steps: int) -> Advance:
    """Return the function that takes one of so many equal steps."""
    velocity, placed, start, duration = equation
    h = duration / steps

    @jax.checkpoint  # pyright: ignore[reportPrivateImportUsage]
    def advance(z: Particles, index: Int[Array, ""]) -> Particles:
        t = h * index.astype(start.atoms.dtype)
        return placed(_runge_kutta.step(velocity, t, z, h, tableau))

    return advance


def in_equal_steps(
    advance: Advance, start: Particles, weights: Float[Array, " n"], steps: int, keep: bool
) -> Solution:
    """Solve an equation in equal steps. It fails if a step leaves the finite numbers."""

    def step(z: Particles, index: Array) -> tuple[Particles, tuple[Array | None, Array]]:
        z = advance(z, index)
        return z, (z.atoms if keep else None, _stays_finite(start, z, weights))

    end, (path, finite) = jax.lax.scan(step, start, jnp.arange(steps))
    end, path = jax.tree.map(nan_if_infinite, (end, path))
    return Solution(end, path, jnp.where(finite.all(), jnp.inf, jnp.argmin(finite) / steps))


@highest_precision  # or an accelerator's rounding would pass for an error of the steps
def in_adaptive_steps(
    equation: Equation,
    mu: Measure,
    query_times: Times,
    causal: bool,
    keep: bool,
    in_step: tuple[Hashable, ...],
) -> Solution:
    """Solve with error control. It fails if a live atom or a query misses the tolerance.

    Under `shard_map`, the devices along the axes `in_step` all take the same steps.
    """
    n = mu.size
    start = _joined(equation.start)
    has_queries = equation.start.queries is not None

    def parted(z: Points) -> Particles:
        return Particles(z[:n], z[n:] if has_queries else None)

    @jax.jit  # so that the field is traced once
    def velocity(s: Time, z: Points) -> Points:
        return equation.duration * _joined(equation.velocity(s * equation.duration, parted(z)))

    def of_each_row(of_atoms: Array) -> Array:
        return jnp.pad(of_atoms, (0, start.shape[0] - n))

    is_dead = of_each_row(mu.weights == 0)
    roles = Roles(
        leads=of_each_row(mu.weights != 0),
        slack=jnp.where(is_dead, _SLACK_OF_DEAD_ATOMS, _SLACK).astype(start.dtype),
        weights=of_each_row(_seen_by_all(mu, causal)),
    )
    is_query = ~is_dead & ~roles.leads if has_queries else None
    stops = STOPS if keep else 1
    path, twin, given_up = _with_a_second_try(velocity, start, roles, is_query, stops, in_step)

    is_lost = given_up < jnp.inf
    is_spoilt = _see_any((roles.leads & is_lost)[:n], mu, query_times, causal, start.shape[0])
    # As a factor, NaN reaches the derivatives too.
    marks = jnp.where(~is_dead & (is_lost | is_spoilt), jnp.nan, 1).astype(start.dtype)[:, None]
    path = with_derivative_of(marks * path, marks * twin)

    def placed(z: Points) -> Particles:
        """Split the rows, and move each dead atom that was given up onto a live one."""
        atoms, queries = parted(z)
        live_point = heaviest(jax.lax.stop_gradient(atoms), mu.weights)
        atoms = jnp.where((is_dead & is_lost)[:n, None], live_point, atoms)
        return equation.placed(Particles(atoms, queries))

    # NaN that came in with the atoms is no failure of the flow.
    failure = jnp.where(~is_dead & are_finite(start[:n], mu.weights), given_up, jnp.inf).min()
    return Solution(placed(path[-1]), jax.vmap(placed)(path).atoms if keep else None, failure)


def _with_a_second_try(
    velocity: Velocity,
    start: Points,
    roles: Roles,
    is_query: Bool[Array, " m"] | None,
    stops: int,
    in_step: tuple[Hashable, ...],
) -> tuple[Path, Path, Float[Array, " m"]]:
    """Return the path, its twin that has derivatives, and the time when each point was given up.

    A query keeps its answer if the steps of the live atoms suit it too. The other queries are
    solved again beside a copy of the atoms, and help to choose those steps. The two tries are a
    loop, so that the field is compiled once.
    """

    def solve(retried: Array, is_first: Array) -> tuple[Array, _adaptive.Solution]:
        is_needed = is_first | largest_along(in_step, retried.any())
        leads = is_needed & (roles.leads | retried)
        solution = _adaptive.solve(velocity, start, roles._replace(leads=leads), stops, in_step)
        if is_query is not None:
            retried |= is_first & is_query & (solution.given_up < jnp.inf)
        return retried, solution

    def retrace(solution: _adaptive.Solution) -> Path:
        """Retrace a try. Riders that were given up stay where they are, as they might overflow."""
        is_out = (~roles.leads & (solution.given_up < jnp.inf))[:, None]

        def of_the_rest(s: Time, z: Points) -> Points:
            return jnp.where(is_out, 0, velocity(s, z))

        return _adaptive.retrace(of_the_rest, start, solution.steps, stops)

    are_first = jnp.array([True] if is_query is None else [True, False])
    nobody = varying(jnp.zeros_like(roles.leads), like=start)
    retried, tries = jax.lax.scan(solve, nobody, are_first)
    twins = jax.lax.map(retrace, tries)
    return (
        jnp.where(retried[:, None], tries.path[-1], tries.path[0]),
        jnp.where(retried[:, None], twins[-1], twins[0]),
        jnp.where(retried, tries.given_up[-1], tries.given_up[0]),
    )


def _joined(z: Particles) -> Points:
    """Put the atoms and the queries in one matrix."""
    return jnp.concatenate(jax.tree.leaves(z))


def _seen_by_all(mu: Measure, causal: bool) -> Float[Array, " n"]:
    """Weigh the atoms that may set the tolerance. In a causal field, only the earliest may."""
    if not causal or mu.times is None:
        return mu.weights
    return jnp.where(mu.times == _earliest(mu.times, mu.weights != 0), mu.weights, 0)


def _see_any(
    atoms: Bool[Array, " n"], mu: Measure, query_times: Times, causal: bool, count: int
) -> Bool[Array, " count"]:
    """Tell for each atom, and then for each query, whether it depends on any of these atoms."""
    if not causal or mu.times is None:
        return jnp.full(count, atoms.any())
    earliest = _earliest(mu.times, atoms)
    all_times = jax.tree.leaves((mu.times, query_times))
    sees = [jnp.greater_equal(*comparable(times, earliest)) for times in all_times]
    return atoms.any() & jnp.concatenate(sees)


def _earliest(times: Array, among: Bool[Array, " n"]) -> Array:
    """Return the earliest of the marked times."""
    return jnp.where(among, times, times[jnp.argmax(among)]).min()


def are_finite(atoms: Points, weights: Float[Array, " n"]) -> Array:
    """Tell whether all live atoms are finite."""
    return (jnp.isfinite(atoms).all(-1) | (weights == 0)).all()


def _stays_finite(start: Particles, now: Particles, weights: Float[Array, " n"]) -> Array:
    """Tell whether all points are still finite, apart from any that NaN in the input explains."""
    finite = are_finite(now.atoms, weights)
    if start.queries is not None and now.queries is not None:
        finite &= (jnp.isfinite(now.queries).all(-1) | ~jnp.isfinite(start.queries).all(-1)).all()
    return finite | ~are_finite(start.atoms, weights)
