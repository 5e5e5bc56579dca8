"""A search for the input at which a model and a target differ most."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from mtt._util import as_key, check_counts
from mtt.measure import Measure
from mtt.theory._ascent import Input
from mtt.theory._comparison import Corners, Map, Question, largest_error


class WorstCase(NamedTuple):
    """A measure `mu` and a query `x`, (d,), at which the Euclidean error is `error`.

    >>> import mtt
    >>> found = mtt.theory.worst_case(lambda mu, x: x, lambda mu, x: 0 * x, 0, 2, steps=0)
    >>> found.x.tolist(), found.error
    ([2.0], 2.0)
    """

    mu: Measure
    x: Float[Array, " d"]
    error: float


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
    that input is returned, with the error ∞. For causal maps, use `worst_causal_case`.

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

    >>> import mtt
    >>> mu, x, error = mtt.theory.worst_case(lambda mu, x: x, lambda mu, x: x * mu.mean(), 0, 3)
    >>> print(f"{mu.mean().item():.3f} {x.item():.3f} {error:.3f}")
    3.000 3.000 6.000
    """
    corners = Corners.for_maps(model, target, low, high)
    check_counts(atoms=atoms, starts=starts)
    check_counts(least=0, steps=steps)

    def decode(state: Input) -> Question:
        """The atoms come first, and then the query."""
        points = corners.place(state.points)
        return Question(Measure(points[:-1], jax.nn.softmax(state.logits)), points[-1:])

    draw = functools.partial(_draw, atoms=atoms, dim=len(corners.low))
    keys = jax.random.split(as_key(seed), starts)
    (mu, (x,), _), error = largest_error(model, target, decode, draw, keys, steps)
    return WorstCase(mu, x, error)


def _draw(key: PRNGKeyArray, atoms: int, dim: int) -> Input:
    """From a tight cluster to atoms all over the cube, and from even weights to a Dirac mass."""
    keys = jax.random.split(key, 4)
    spread, unevenness = jax.random.uniform(keys[0], (2,))
    points = jax.random.uniform(keys[1], (atoms + 1, dim), minval=-0.1, maxval=1.1)
    centre = jax.random.uniform(keys[2], (dim,), minval=-0.1, maxval=1.1)
    clustered = centre + jnp.minimum(2 * spread, 1) * (points[:-1] - centre)
    points = points.at[:-1].set(clustered).clip(0, 1)
    logits = 4 * unevenness * jax.random.normal(keys[3], (atoms,))
    return Input(points, logits)
