"""Searches for a causal model's largest error, on the contexts of the causal theorem."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from mtt._util import as_key, check_counts, check_motion
from mtt.measure import Measure, safe_norm
from mtt.search._ascent import Candidate, Scalar
from mtt.search._largest_error import Domain, MeasureMap, ModelInput, largest_error

Frame = Float[Array, "tracks d"]

_FASTEST = 1e20  # stands for an infinite speed, which would give NaN between equal times


class WorstCausalCase(NamedTuple):
    """The worst input that `worst_causal_case` found.

    Attributes:
        mu: The measure, with times.
        x: The query, of shape (d,).
        time: The query's time.
        error: The Euclidean distance between the model's output and the target's there.

    >>> import mtt
    >>> zero = lambda mu, x: 0 * x
    >>> found = mtt.theory.worst_causal_case(lambda mu, x, times: x * times, zero, 0, 2, steps=0)
    >>> found.x.tolist(), found.time, found.error
    ([2.0], 1.0, 2.0)
    """

    mu: Measure
    x: Float[Array, " d"]
    time: float
    error: float


class _Places(NamedTuple):
    """The positions and times of a candidate, which all lie in the unit cube."""

    goals: Float[Array, "frames tracks d"]  # where the tracks go, as far as their speed allows
    frame_times: Float[Array, " frames-1"]  # the first frame is at time 0
    x: Float[Array, "1 d"]
    time: Float[Array, " 1"]


class _Logits(NamedTuple):
    frames: Float[Array, " frames"]
    tracks: Float[Array, " tracks"]


def worst_causal_case(
    model: MeasureMap,
    target: MeasureMap,
    low: ArrayLike,
    high: ArrayLike,
    *,
    speed: float = 1.0,
    start_mass: float = 0.1,
    tracks: int = 3,
    frames: int = 4,
    starts: int = 32,
    steps: int = 100,
    seed: int | PRNGKeyArray = 0,
) -> WorstCausalCase:
    """Search for the timed measure and the query at which a causal model is furthest from a target.

    This is `worst_case` for the error |model(μ, x, t) − target(μ, x, t)|. The measure consists of a
    few weighted tracks, each seen at a few times in [0, 1]. The search moves those times too. It
    keeps μ in the class of Theorem 2 of Furuya, de Hoop and Peyré (2025):

        W₂(μ(·|s), μ(·|t)) ≤ C |s − t|        and        μ(time = 0) ≥ σ

    Args:
        model: A causal map, or a function of (mu, x). It gets the query's time if it takes `times`.
        target: The map to compare it with, such as `mtt.tasks.Causal(target)`.
        low: The lower corner of Ω, as for `worst_case`.
        high: The upper corner.
        speed: The bound C. With `math.inf`, the atoms at different times are unrelated.
        start_mass: The least mass σ at time 0.
        tracks: The number of atoms at each time.
        frames: The number of times.
        starts: The number of ascents. Each starts from the worst of 32 random inputs.
        steps: The number of steps in each ascent.
        seed: An integer or a key.

    Returns:
        A named tuple `(mu, x, time, error)`, whose error is a lower bound on the supremum.

    >>> import mtt
    >>> mean = mtt.tasks.KernelIntegral(lambda x, y: y)
    >>> so_far = mtt.tasks.Causal(mean)  # which lags the whole mean by (1 − σ) C at most
    >>> print(f"{mtt.theory.worst_causal_case(so_far, mean, -1, 1, starts=4).error:.2f}")
    0.90
    """
    domain = Domain.for_maps(model, target, low, high)
    check_motion(speed, start_mass)
    check_counts(tracks=tracks, frames=frames, starts=starts)
    check_counts(least=0, steps=steps)
    decode = functools.partial(_decode, domain, min(speed, _FASTEST), start_mass)
    draw = functools.partial(_draw, shape=(frames, tracks, len(domain.low)))
    keys = jax.random.split(as_key(seed), starts)
    (mu, (x,), times), error = largest_error(model, target, decode, draw, keys, steps)
    assert times is not None
    return WorstCausalCase(mu, x, times.item(), error)


def _decode(domain: Domain, speed: float, start_mass: float, candidate: Candidate) -> ModelInput:
    """Build the measure whose tracks move towards their goals as fast as `speed` allows."""
    places: _Places = candidate.points
    logits: _Logits = candidate.logits
    track_weights = jax.nn.softmax(logits.tracks)
    frame_weights = ((1 - start_mass) * jax.nn.softmax(logits.frames)).at[0].add(start_mass)
    times = jnp.r_[0, jnp.sort(places.frame_times)]

    def approach(here: Frame, next_frame: tuple[Frame, Scalar]) -> tuple[Frame, Frame]:
        goal, reach = next_frame
        move = domain.place(goal) - domain.place(here)
        distance = safe_norm((jnp.sqrt(track_weights)[:, None] * move).ravel())  # at least W₂
        too_far = distance > reach
        share = jnp.where(too_far, reach / jnp.where(too_far, distance, 1), 1)
        there = here + share * (goal - here)
        return there, there

    first = places.goals[0]
    _, later = jax.lax.scan(approach, first, (places.goals[1:], speed * jnp.diff(times)))
    mu = Measure(
        domain.place(jnp.vstack([first, jax.lax.collapse(later, 0, 2)])),
        jnp.outer(frame_weights, track_weights).ravel(),
        times=jnp.repeat(times, len(first)),
    )
    return ModelInput(mu, domain.place(places.x), places.time)


def _draw(key: PRNGKeyArray, shape: tuple[int, int, int]) -> Candidate:
    """Draw a random candidate with these numbers of frames, tracks and dimensions."""
    frames, tracks, dim = shape
    keys = jax.random.split(key, 3)
    uniform = functools.partial(jax.random.uniform, minval=-0.1, maxval=1.1)
    points = uniform(keys[0], (frames * tracks + 1, dim)).clip(0, 1)
    unevenness, time, frame_times = jnp.split(uniform(keys[1], (frames + 1,)).clip(0, 1), [1, 2])
    logits = 4 * unevenness * jax.random.normal(keys[2], (frames + tracks,))
    places = _Places(points[1:].reshape(shape), frame_times, points[:1], time)
    return Candidate(places, _Logits(logits[:frames], logits[frames:]))
