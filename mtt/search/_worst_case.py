"""Searches for the input on which a model and a target differ most."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from mtt._util import as_key, check_counts
from mtt.measure import Measure
from mtt.search._ascent import Candidate
from mtt.search._largest_error import Domain, MeasureMap, ModelInput, largest_error


class WorstCase(NamedTuple):
    """The worst input that `worst_case` found.

    Attributes:
        mu: The measure.
        x: The query, of shape (d,).
        error: The Euclidean distance between the model's output and the target's there.

    >>> import mtt
    >>> found = mtt.theory.worst_case(lambda mu, x: x, lambda mu, x: 0 * x, 0, 2, steps=0)
    >>> found.x.tolist(), found.error
    ([2.0], 2.0)
    """

    mu: Measure
    x: Float[Array, " d"]
    error: float


def worst_case(
    model: MeasureMap,
    target: MeasureMap,
    low: ArrayLike,
    high: ArrayLike,
    *,
    atoms: int = 8,
    starts: int = 32,
    steps: int = 100,
    seed: int | PRNGKeyArray = 0,
) -> WorstCase:
    """Search for the measure and the query at which a model is furthest from a target.

        sup |model(μ, x) − target(μ, x)|,        over x in a box Ω, and μ on Ω

    Universality is a claim about this supremum, which a mean error over random inputs can hide. The
    search is gradient ascent in the atoms, the weights and the query. For causal maps, use
    `worst_causal_case`.

    Args:
        model: An in-context map, or a function of (mu, x) with x of shape (m, d). If it predicts
            error bars, their mean is compared.
        target: The map to compare it with, of the same form and written in JAX.
        low: The lower corner of Ω. Two numbers give a cube in the model's dimension, or an
            interval if the model does not fix one.
        high: The upper corner.
        atoms: The number of atoms. Weights can fade to 0, so this covers smaller measures too.
        starts: The number of ascents. Each starts from the worst of 32 random inputs.
        steps: The number of steps in each ascent.
        seed: An integer or a key.

    Returns:
        A named tuple `(mu, x, error)`, whose error is a lower bound on the supremum. If the
        model's output is not finite somewhere, it is that input, with the error ∞.

    >>> import mtt
    >>> mu, x, error = mtt.theory.worst_case(lambda mu, x: x, lambda mu, x: x * mu.mean(), 0, 3)
    >>> print(f"{mu.mean().item():.3f} {x.item():.3f} {error:.3f}")
    3.000 3.000 6.000
    """
    domain = Domain.for_maps(model, target, low, high)
    check_counts(atoms=atoms, starts=starts)
    check_counts(least=0, steps=steps)

    def decode(candidate: Candidate) -> ModelInput:
        """Read the atoms from the first positions, and the query from the last."""
        points = domain.place(candidate.points)
        return ModelInput(Measure(points[:-1], jax.nn.softmax(candidate.logits)), points[-1:])

    draw = functools.partial(_draw, atoms=atoms, dim=len(domain.low))
    keys = jax.random.split(as_key(seed), starts)
    (mu, (x,), _), error = largest_error(model, target, decode, draw, keys, steps)
    return WorstCase(mu, x, error)


def _draw(key: PRNGKeyArray, atoms: int, dim: int) -> Candidate:
    """Draw atoms that range from a cluster to the whole cube, with weights from even to a Dirac."""
    keys = jax.random.split(key, 4)
    spread, unevenness = jax.random.uniform(keys[0], (2,))
    points = jax.random.uniform(keys[1], (atoms + 1, dim), minval=-0.1, maxval=1.1)
    centre = jax.random.uniform(keys[2], (dim,), minval=-0.1, maxval=1.1)
    clustered = centre + jnp.minimum(2 * spread, 1) * (points[:-1] - centre)
    points = points.at[:-1].set(clustered).clip(0, 1)
    logits = 4 * unevenness * jax.random.normal(keys[3], (atoms,))
    return Candidate(points, logits)
