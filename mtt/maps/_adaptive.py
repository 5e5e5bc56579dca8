"""Solves ż = v(s, z) for s from 0 to 1, in steps that diffrax takes and sizes.

Each row of z is a point. Only some points *lead*, and choose the steps. The others ride along, and
have their errors checked. A point that misses its tolerance becomes NaN, and the rest go on.

`solve` has no derivative. `retrace` takes the accepted steps again, and has derivatives in both
modes, which a rejected step that overflowed cannot spoil.
"""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mtt._jax import bounded_loop, is_differentiated, largest_along, varying
from mtt.maps import _runge_kutta
from mtt.maps._function import Points
from mtt.maps._runge_kutta import Tableau, Time
from mtt.maps._tolerance import ORDER, Scales, Trial, error_ratios, nudge

Velocity = Callable[[Time, Points], Points]
Path = Float[Array, "stops m d"]

STOPS = 16  # evenly spaced times, on each of which a step ends
MOST_STEPS = 6144  # after so many, a point must make do with steps of `_LATE_STEP`
_LATE_STEP = 2**-10
_CAPACITY = 8192  # leaves room for those late steps


class Roles(NamedTuple):
    """The part that each point plays in choosing the steps."""

    leads: Bool[Array, " m"]
    slack: Float[Array, " m"]  # the multiple of the tolerance beyond which it is given up
    weights: Float[Array, " m"]  # its share in the typical size of a coordinate


class Steps(NamedTuple):
    """The accepted steps. Step i goes from `times[i]` to `times[i + 1]`."""

    times: Float[Array, " capacity"]
    taken: Int[Array, ""]


class Solution(NamedTuple):
    """The points at each stop, the last of which is s = 1, and the steps that led there."""

    path: Path
    given_up: Float[Array, " m"]  # when each point was, or else infinity
    steps: Steps


class _State(NamedTuple):
    """What the loop carries: the points z at time s, and the size h of the next step."""

    solution: Solution
    z: Points
    residue: Points  # what rounding has left out of z, or short steps far from 0 would be lost
    scales: Scales
    s: Time
    h: Time


def solve(
    v: Velocity, start: Points, roles: Roles, stops: int, in_step: tuple[Hashable, ...] = ()
) -> Solution:
    """Find the points at `stops` times, 1 or `STOPS`. Devices along `in_step` share their steps."""
    import diffrax

    # Tsit5 has larger coefficients, which magnify the rounding of points far from the origin.
    solver = diffrax.Dopri5(scan_kind="lax")
    controller = diffrax.PIDController(rtol=0, atol=1, norm=jnp.abs)
    term = diffrax.ODETerm(lambda s, move, z: jax.lax.stop_gradient(v(jnp.asarray(s), z + move)))
    zero = jnp.zeros((), start.dtype)
    has_derivative = is_differentiated(v(zero, start))
    start, roles = jax.lax.stop_gradient((start, roles))

    def worst(values: Array) -> Array:
        return largest_along(in_step, values.max())

    def tried(state: _State, end: Time) -> Trial:
        """Try a step. For a derivative, try nudged points too, and take the larger error."""
        z, s = state.z, state.s

        def once(is_nudged: Array, found: tuple[Points, Points]) -> tuple[Points, Points]:
            offset = state.residue + jnp.where(is_nudged, nudge(z, roles.weights, state.scales), 0)
            afresh = varying(solver.init(term, s, end, offset, z), like=z)
            move, error, *_ = solver.step(term, s, end, offset, z, afresh, made_jump=False)
            # The nudge may have left the field's domain.
            error = jnp.where(is_nudged & ~jnp.isfinite(error), 0, jnp.abs(error))
            return jnp.where(is_nudged, found[0], move), jnp.maximum(found[1], error)

        nothing = jnp.zeros_like(z), jnp.zeros_like(z)
        move, error = jax.lax.fori_loop(0, 1 + has_derivative, lambda i, x: once(i > 0, x), nothing)
        return Trial(z, move, error, end - s, ends_the_flow=end == 1)

    def attempt(state: _State) -> _State:
        """Try one step, accept or reject it, and choose the size of the next."""
        (path, given_up, steps), z, residue, scales, s, h = state
        shortest = _shortest_step(s, steps.taken)
        is_shortest = h <= shortest
        h = jnp.maximum(h, shortest)
        end = _end_of_step(s, h)
        h = jnp.minimum(h, end - s)  # rounding may not lengthen it, or rejections might never end
        trial = tried(state, end)
        move = trial.move

        is_left = jnp.isfinite(z).all(1)
        leads = roles.leads & is_left
        ratios = functools.partial(error_ratios, trial, is_shortest, roles.weights, scales)
        ratio = worst(jnp.where(leads, ratios(), 0))
        _, memory = controller.init(term, s, end, zero, h, z, solver.func, ORDER)
        # From 0, so that the next size is not rounded to the precision of s.
        is_accurate, first, last, *_ = controller.adapt_step_size(
            zero, h, zero, zero, None, ratio, ORDER, memory
        )

        # If a leader is given up, the step is tried again, as others may have followed it.
        misses = is_left & (ratios(roles.slack[:, None]) > 1)
        is_taken = is_accurate | (is_shortest & ~worst(misses & leads))
        is_lost = misses & jnp.where(leads, is_shortest, is_taken)

        def if_taken(new: Array, old: Array) -> Array:
            return jnp.where(is_taken, new, old)

        scales = jax.tree.map(if_taken, scales.after(trial, roles.weights), scales)
        residue = if_taken(move - ((z + move) - z), residue)
        z = jnp.where(is_lost[:, None], jnp.nan, if_taken(z + move, z))
        steps = Steps(steps.times.at[steps.taken + 1].set(end), steps.taken + is_taken)
        solution = Solution(_recorded(path, s, z), jnp.where(is_lost, s, given_up), steps)
        return _State(solution, z, residue, scales, if_taken(end, s), jnp.asarray(last - first))

    never = jnp.full(start.shape[0], jnp.inf, start.dtype)
    no_steps = Steps(jnp.zeros(_CAPACITY + 1, start.dtype), jnp.int32(0))
    state = _State(
        Solution(jnp.stack([start] * stops), never, no_steps),
        z=start,
        residue=jnp.zeros_like(start),
        scales=Scales(start, jnp.zeros_like(start), zero),
        s=jnp.where(worst(roles.leads), zero, 1),  # with no leader, there is nothing to solve
        h=zero + 1 / STOPS,
    )
    return jax.lax.while_loop(lambda state: state.s < 1, attempt, varying(state)).solution


def retrace(v: Velocity, start: Points, steps: Steps, stops: int) -> Path:
    """Take the steps of `solve` again, which gives its path up to rounding, with derivatives."""
    import diffrax

    # The last stage lies at the end of the step, and serves only to estimate the error.
    *a, b = (row.tolist() for row in diffrax.Dopri5.tableau.a_lower)

    def advance(i: Int[Array, ""], path: Path) -> Path:
        s = steps.times[i]
        h = jnp.where(i < steps.taken, steps.times[i + 1] - s, 0)
        z = _runge_kutta.step(v, s, path[-1], h, Tableau(a, b))
        return _recorded(path, jnp.where(i < steps.taken, s, 1), z)

    return bounded_loop(advance, jnp.stack([start] * stops), steps.taken, _CAPACITY)


def _shortest_step(s: Time, count: Int[Array, ""]) -> Time:
    """Return the shortest step allowed: the resolution of s, until the steps run out."""
    floats = jnp.finfo(s.dtype)
    resolution = jnp.maximum(2 * floats.eps * s, floats.eps**3)
    return jnp.where(count < MOST_STEPS, resolution, _LATE_STEP)


def _end_of_step(s: Time, h: Time) -> Time:
    """Cut the way to the next stop into equal steps of at most h, and return the first end."""
    stop = (jnp.floor(s * STOPS) + 1) / STOPS
    count = jnp.ceil((stop - s) / h)
    return jnp.where(count > 1, s + (stop - s) / count, stop)


def _recorded(path: Path, s: Time, z: Points) -> Path:
    """Write z into the path at every stop after s."""
    stops = len(path)
    is_ahead = jnp.arange(1, stops + 1) >= jnp.minimum(jnp.floor(s * stops) + 1, stops)
    return jnp.where(is_ahead[:, None, None], z, path)
