"""A model beside a target, on a box: what the two searches for an error share."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from mtt._jax import unrounded
from mtt._util import (
    check_finite,
    describe,
    float_array,
    takes_queries,
    wants_times,
    written_in_jax,
)
from mtt.maps import Points, Times, as_pytree
from mtt.measure import Measure
from mtt.models import Normal
from mtt.theory._ascent import Input, Landscape, Scalar, Scored, climb, highest, into_cube
from mtt.theory._bounds import input_dim
from mtt.theory._box import Box

Map = Callable[..., ArrayLike | Normal]  # f(mu, x), which may take times= too


class Question(NamedTuple):
    """A measure and one query, with its time if it has one."""

    mu: Measure
    x: Float[Array, "1 d"]
    times: Times = None


class Corners(NamedTuple):
    """Ω, in JAX's float type."""

    low: Float[Array, " d"]
    high: Float[Array, " d"]

    @staticmethod
    def for_maps(model: Map, target: Map, low: ArrayLike, high: ArrayLike) -> "Corners":
        """Checked, along with the maps."""
        for name, f in (("model", model), ("target", target)):
            if not callable(f) or isinstance(f, type) or not takes_queries(f):
                raise ValueError(f"{name} must be called as {name}(mu, x), got {describe(f)}.")
        box = Box.between(low, high, input_dim(model) or 1, flat=True)
        corners = Corners(float_array(box.low, "corner"), float_array(box.high, "corner"))
        check_finite(low=corners.low, high=corners.high)  # again, as rounding may overflow
        return corners

    def place(self, in_cube: Float[Array, "*n d"]) -> Float[Array, "*n d"]:
        """The points of Ω that correspond to those of the unit cube."""
        low, high = self
        points = low * (1 - in_cube) + high * in_cube
        # Only rounding can leave the box, and `clip` would halve the gradient on its faces.
        return jnp.where(points < low, low, jnp.where(points > high, high, points))


@unrounded
def largest_error(
    model: Map,
    target: Map,
    decode: Callable[[Input], Question],
    draw: Callable[[PRNGKeyArray], Input],
    keys: PRNGKeyArray,
    steps: int,
) -> tuple[Question, float]:
    """The worst question that one ascent in the unit cube for each key meets, and its error."""
    timed = wants_times(model), wants_times(target)

    @jax.jit
    def search(model: Map, target: Map, keys: PRNGKeyArray) -> Scored:
        def error(state: Input) -> Scalar:
            mu, x, times = decode(state)
            y = answers(model, mu, x, times if timed[0] else None, "model(mu, x)")
            truth = answers(target, mu, x, times if timed[1] else None, "target(mu, x)")
            return _error(y, truth)

        return highest(climb(Landscape(error, draw, into_cube), keys, steps))

    with written_in_jax("The model and the target run", "The search needs their gradients."):
        state, error = search(as_pytree(model), as_pytree(target), keys)
    found = decode(state)
    if jnp.isnan(error):
        raise ValueError(
            f"The target is not finite at {found.mu} and x = {found.x[0]}, which lie in the box."
        )
    return found, float(error)


def answers(f: Map, mu: Measure, x: Points, times: Times, name: str) -> Array:
    """f(μ, x). Of error bars, the mean counts."""
    y = f(mu, x) if times is None else f(mu, x, times=times)
    return float_array(y.mean if isinstance(y, Normal) else y, name)


def _error(y: Array, truth: Array) -> Scalar:
    """The Euclidean error. It is ∞ if the model is not finite, and NaN if the target is not."""
    if y.size != truth.size:
        raise ValueError(
            f"At one query, the model has shape {y.shape}, but the target has shape {truth.shape}."
        )
    miss = y.ravel() - truth.ravel()
    error = jnp.where(jnp.isfinite(miss).all(), length(miss), jnp.inf)
    return jnp.where(jnp.isfinite(truth).all(), error, jnp.nan)


def length(vector: Float[Array, " size"]) -> Scalar:
    """The Euclidean norm, with no square that leaves the range of the floats."""
    unit = jax.lax.stop_gradient(jnp.abs(vector).max())
    scaled = jnp.where(unit == 0, 1, vector / jnp.where(unit == 0, 1, unit))
    return unit * jnp.linalg.norm(scaled)
