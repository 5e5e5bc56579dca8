"""Projected gradient ascent over measures, from many random starts."""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

Scalar = Float[Array, ""]

_DRAWS_PER_START = 32
_POINT_RATE = 0.1  # times the domain's side
_WEIGHT_RATE = 0.5  # in log w, fast enough to reach a Dirac mass


class Candidate(NamedTuple):
    """The variables of a search: positions, where the domain has side 1, and log weights."""

    points: PyTree
    logits: PyTree


class Scored(NamedTuple):
    """A candidate and its score, or a batch of them."""

    candidate: Candidate
    score: Float[Array, "*count"]


class SearchSpace(NamedTuple):
    """What a search needs to know about its problem.

    Attributes:
        score: The positive number to maximise.
        draw: Draws a random candidate.
        project: Brings an array of positions back into the domain after a step.
    """

    score: Callable[[Candidate], Scalar]
    draw: Callable[[PRNGKeyArray], Candidate]
    project: Callable[[Array], Array]


def climb(space: SearchSpace, keys: PRNGKeyArray, steps: int) -> Scored:
    """Run an ascent for each key, from the best of many draws. Return the best of each ascent."""

    def run(key: PRNGKeyArray) -> Scored:
        draws = jax.vmap(space.draw)(jax.random.split(key, _DRAWS_PER_START))
        start = highest(Scored(draws, jax.lax.map(space.score, draws)))
        return _ascend(space, start.candidate, steps)

    return jax.vmap(run)(keys)


def highest(batch: Scored) -> Scored:
    """Return the candidate with the highest score. A NaN counts as the highest."""
    index = jnp.argmax(batch.score)
    return jax.tree.map(lambda array: array[index], batch)


def into_cube(points: Array) -> Array:
    """Project onto the unit cube."""
    return points.clip(0, 1)


class _Ascent(NamedTuple):
    candidate: Candidate
    moments: optax.OptState


def _ascend(space: SearchSpace, start: Candidate, steps: int) -> Scored:
    """Run projected Adam on the log of the score, whose scale is then irrelevant."""
    adam = optax.scale_by_adam(b1=0.8, b2=0.9)

    def step(ascent: _Ascent, rate: Scalar) -> tuple[_Ascent, Scored]:
        candidate = ascent.candidate
        value, gradient = jax.value_and_grad(space.score)(candidate)
        log_gradient = jax.tree.map(lambda g: _finite_or_zero(g / value), gradient)
        update, moments = adam.update(log_gradient, ascent.moments)
        update = cast(Candidate, update)
        points = optax.tree.add_scale(candidate.points, rate * _POINT_RATE, update.points)
        logits = optax.tree.add_scale(
            candidate.logits, jnp.sqrt(rate) * _WEIGHT_RATE, update.logits
        )
        moved = Candidate(jax.tree.map(space.project, points), logits)
        return _Ascent(moved, moments), Scored(candidate, value)

    rates = jnp.linspace(1, 0, steps + 1) ** 2
    _, visited = jax.lax.scan(step, _Ascent(start, adam.init(start)), rates)
    return highest(visited)


def _finite_or_zero(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.where(jnp.isfinite(x), x, 0)
