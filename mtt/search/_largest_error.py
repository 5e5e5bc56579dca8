"""Maximises the error between a model and a target, for `worst_case` and `worst_causal_case`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from mtt._jax import highest_precision
from mtt._util import (
    check_finite,
    describe,
    float_array,
    written_in_jax,
)
from mtt.maps import Times, as_pytree
from mtt.measure import Measure, safe_norm, unchecked
from mtt.search._ascent import Candidate, Scalar, Scored, SearchSpace, climb, highest, into_cube
from mtt.search._box import Box
from mtt.search._models import Signature, input_dim

MeasureMap = Callable[..., PyTree]  # f(mu, x), which may take times= too


class ModelInput(NamedTuple):
    """A measure and one query, with the query's time if it has one."""

    mu: Measure
    x: Float[Array, "1 d"]
    times: Times = None


class Domain(NamedTuple):
    """The box Ω, by its two corners in JAX's float type."""

    low: Float[Array, " d"]
    high: Float[Array, " d"]

    @staticmethod
    def for_maps(
        model: MeasureMap, target: MeasureMap, low: ArrayLike, high: ArrayLike
    ) -> "Domain":
        """Check the two maps and the corners. Numbers give a cube in the model's dimension."""
        for name, f in (("model", model), ("target", target)):
            if not callable(f) or isinstance(f, type) or not Signature.of(f).takes_queries:
                raise ValueError(f"{name} must be called as {name}(mu, x), got {describe(f)}.")
        box = Box.between(low, high, input_dim(model) or 1, flat=True)
        domain = Domain(float_array(box.low, "corner"), float_array(box.high, "corner"))
        check_finite(low=domain.low, high=domain.high)  # again, as rounding may overflow
        return domain

    def place(self, in_cube: Float[Array, "*n d"]) -> Float[Array, "*n d"]:
        """Map points from the unit cube, in which the search runs, to Ω."""
        low, high = self
        points = low * (1 - in_cube) + high * in_cube
        # Only rounding can leave the box, and `clip` would halve the gradient on its faces.
        return jnp.where(points < low, low, jnp.where(points > high, high, points))


@highest_precision
def largest_error(
    model: MeasureMap,
    target: MeasureMap,
    decode: Callable[[Candidate], ModelInput],
    draw: Callable[[PRNGKeyArray], Candidate],
    keys: PRNGKeyArray,
    steps: int,
) -> tuple[ModelInput, float]:
    """Run one ascent for each key, and return the worst input that they meet, with its error.

    `draw` gives a random candidate in the unit cube, and `decode` turns one into an input.
    """
    signatures = Signature.of(model), Signature.of(target)

    @jax.jit
    def search(model: MeasureMap, target: MeasureMap, keys: PRNGKeyArray) -> Scored:
        def error(candidate: Candidate) -> Scalar:
            mu, x, times = decode(candidate)
            queries = unchecked(x, jnp.ones(1), times)
            y = float_array(signatures[0].call(model, mu, queries), "model(mu, x)")
            truth = float_array(signatures[1].call(target, mu, queries), "target(mu, x)")
            return _error(y, truth)

        return highest(climb(SearchSpace(error, draw, into_cube), keys, steps))

    with written_in_jax("The model and the target run", "The search needs their gradients."):
        candidate, error = search(as_pytree(model), as_pytree(target), keys)
    found = decode(candidate)
    if jnp.isnan(error):
        raise ValueError(
            f"The target is not finite at {found.mu} and x = {found.x[0]}, which lie in the box."
        )
    return found, float(error)


def _error(y: Array, truth: Array) -> Scalar:
    """Return the Euclidean error: ∞ if the model is not finite, and NaN if the target is not."""
    if y.size != truth.size:
        raise ValueError(
            f"At one query, the model has shape {y.shape}, but the target has shape {truth.shape}."
        )
    miss = y.ravel() - truth.ravel()
    error = jnp.where(jnp.isfinite(miss).all(), safe_norm(miss), jnp.inf)
    return jnp.where(jnp.isfinite(truth).all(), error, jnp.nan)
