"""A search for the input at which a model and a target differ most."""

import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from mtt._util.checks import (
    as_key,
    check_counts,
    check_finite,
    describe,
    float_array,
    takes_queries,
    written_in_jax,
)
from mtt.maps._base import as_pytree
from mtt.measure import Measure
from mtt.models import Normal
from mtt.theory._bounds import input_dim
from mtt.theory._box import Box

Map = Callable[[Measure, Float[Array, "m d"]], ArrayLike | Normal]
_Scalar = Float[Array, ""]

_DRAWS_PER_START = 32
_POINT_RATE = 0.1  # of the box's side
_WEIGHT_RATE = 0.5  # in log w, fast enough to reach a Dirac mass


class WorstCase(NamedTuple):
    """A measure `mu` and a query `x`, (d,), at which the Euclidean error is `error`.

    >>> found = mtt.theory.worst_case(lambda mu, x: x, lambda mu, x: 0 * x, 0, 2, steps=0)
    >>> found.x.tolist(), found.error
    ([2.0], 2.0)
    """

    mu: Measure
    x: Float[Array, " d"]
    error: float


class _Input(NamedTuple):
    """The atoms and then the query, in the unit cube, and the atoms' log weights."""

    points: Float[Array, "n+1 d"]
    logits: Float[Array, " n"]


class _Scored(NamedTuple):
    """An input and its error, or a batch of them."""

    state: _Input
    error: Float[Array, "*count"]


class _Ascent(NamedTuple):
    state: _Input
    moments: optax.OptState


def worst_case(
    model: Map,
    target: Map,
    low: ArrayLike,
    high: ArrayLike,
    *,
    atoms: int = 8,
    starts: int = 32,
    steps: int = 100,
    seed: int | PRNGKeyArray = 0,
) -> WorstCase:
    """Search 𝒫(Ω) × Ω for the largest |model(μ, x) − target(μ, x)|, by gradient ascent.

    The result is a lower bound on the supremum. If the model's output is not finite somewhere,
    that input is returned, with the error ∞.

    Args:
        model: An in-context map, or a function of (mu, x) with x of shape (m, d). Of error bars,
            the mean counts.
        target: The same, written in JAX.
        low: The lower corner of Ω. Two numbers give a cube in the model's dimension, or an
            interval if the model does not tell its dimension.
        high: The upper corner.
        atoms: The number of atoms. Weights can fade, so this covers smaller measures too.
        starts: How many ascents to run. Each starts from the worst of 32 random inputs.
        steps: The length of each ascent.
        seed: An integer or a key.

    >>> mu, x, error = mtt.theory.worst_case(lambda mu, x: x, lambda mu, x: x * mu.mean(), 0, 3)
    >>> print(f"{mu.mean().item():.3f} {x.item():.3f} {error:.3f}")
    3.000 3.000 6.000
    """
    for name, f in (("model", model), ("target", target)):
        if not callable(f) or isinstance(f, type) or not takes_queries(f):
            raise ValueError(f"{name} must be called as {name}(mu, x), got {describe(f)}.")
    box = Box.between(low, high, input_dim(model) or 1, flat=True)
    check_counts(atoms=atoms, starts=starts)
    check_counts(least=0, steps=steps)
    low = float_array(box.low, "corner")
    high = float_array(box.high, "corner")
    check_finite(low=low, high=high)  # again, in JAX's float type

    def decode(state: _Input) -> tuple[Measure, Float[Array, "1 d"]]:
        points = low * (1 - state.points) + high * state.points
        # Only rounding can leave the box, and `clip` would halve the gradient on its faces.
        points = jnp.where(points < low, low, jnp.where(points > high, high, points))
        return Measure(points[:-1], jax.nn.softmax(state.logits)), points[-1:]

    @jax.jit
    def search(model: Map, target: Map, keys: PRNGKeyArray) -> _Scored:
        def error(state: _Input) -> _Scalar:
            mu, x = decode(state)
            return _error(model, target, mu, x)

        def run(key: PRNGKeyArray) -> _Scored:
            draw = functools.partial(_draw, atoms=atoms, dim=len(low))
            draws = jax.vmap(draw)(jax.random.split(key, _DRAWS_PER_START))
            start = _worst(_Scored(draws, jax.lax.map(error, draws)))
            return _ascend(error, start.state, steps)

        return _worst(jax.vmap(run)(keys))

    model = as_pytree(model)
    target = as_pytree(target)
    with written_in_jax("The model and the target run", "The search needs their gradients."):
        state, error = search(model, target, jax.random.split(as_key(seed), starts))
    mu, (x,) = decode(state)
    if jnp.isnan(error):
        raise ValueError(f"The target is not finite at {mu} and x = {x}, which lie in the box.")
    return WorstCase(mu, x, float(error))


def _error(model: Map, target: Map, mu: Measure, x: Float[Array, "1 d"]) -> _Scalar:
    """The Euclidean error. It is ∞ if the model is not finite, and NaN if the target is not."""
    answer = model(mu, x)
    y = float_array(answer.mean if isinstance(answer, Normal) else answer, "model(mu, x)")
    truth = float_array(target(mu, x), "target(mu, x)")
    if y.size != truth.size:
        raise ValueError(
            f"At one query, the model has shape {y.shape}, but the target has shape {truth.shape}."
        )
    miss = y.ravel() - truth.ravel()
    unit = jax.lax.stop_gradient(jnp.abs(miss).max())  # so that no square leaves the float range
    error = jnp.where(unit == 0, 0, unit * jnp.linalg.norm(miss / unit))
    error = jnp.where(jnp.isfinite(miss).all(), error, jnp.inf)
    return jnp.where(jnp.isfinite(truth).all(), error, jnp.nan)


def _draw(key: PRNGKeyArray, atoms: int, dim: int) -> _Input:
    """From a tight cluster to atoms all over the cube, and from even weights to a Dirac mass."""
    keys = jax.random.split(key, 4)
    spread, unevenness = jax.random.uniform(keys[0], (2,))
    points = jax.random.uniform(keys[1], (atoms + 1, dim), minval=-0.1, maxval=1.1)
    centre = jax.random.uniform(keys[2], (dim,), minval=-0.1, maxval=1.1)
    clustered = centre + jnp.minimum(2 * spread, 1) * (points[:-1] - centre)
    points = points.at[:-1].set(clustered).clip(0, 1)
    logits = 4 * unevenness * jax.random.normal(keys[3], (atoms,))
    return _Input(points, logits)


def _worst(batch: _Scored) -> _Scored:
    index = jnp.argmax(batch.error)  # which takes a NaN first
    return jax.tree.map(lambda array: array[index], batch)


def _ascend(error: Callable[[_Input], _Scalar], start: _Input, steps: int) -> _Scored:
    """Projected Adam on the logarithm of the error, which has no scale. Returns the best step."""
    adam = optax.scale_by_adam(b1=0.8, b2=0.9)

    def step(ascent: _Ascent, rate: _Scalar) -> tuple[_Ascent, _Scored]:
        state = ascent.state
        value, gradient = jax.value_and_grad(error)(state)
        log_gradient = jax.tree.map(lambda g: _finite_or_zero(g / value), gradient)
        update, moments = adam.update(log_gradient, ascent.moments)
        update = cast(_Input, update)
        points = (state.points + rate * _POINT_RATE * update.points).clip(0, 1)
        logits = state.logits + jnp.sqrt(rate) * _WEIGHT_RATE * update.logits
        return _Ascent(_Input(points, logits), moments), _Scored(state, value)

    rates = jnp.linspace(1, 0, steps + 1, dtype=start.points.dtype) ** 2
    _, visited = jax.lax.scan(step, _Ascent(start, adam.init(start)), rates)
    return _worst(visited)


def _finite_or_zero(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return jnp.where(jnp.isfinite(x), x, 0)
