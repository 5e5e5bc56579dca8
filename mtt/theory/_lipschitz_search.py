"""A search for the measure at which a model is steepest."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from mtt._util import (
    as_key,
    check_counts,
    check_positive,
    describe,
    wants_times,
    written_in_jax,
)
from mtt.maps import Model, as_pytree, is_causal, parts_of
from mtt.measure import Measure
from mtt.search import Candidate, Scored, SearchSpace, climb, highest, input_dim, safe_norm
from mtt.theory._lipschitz import Outputs, Predictor, Scalar, outputs_of, spectral_norm

_WHILE_SEARCHING = 4  # iterations. Where the constant is large, one direction stands far out.


class Steepest(NamedTuple):
    """A measure `mu` at which the local Lipschitz constant is `constant`.

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> mu, constant = mtt.theory.worst_lipschitz(mtt.Pointwise(jnp.exp), 1, dim=1, atoms=1)
    >>> print(f"{mu.mean().item():.3f} {constant:.3f}")
    1.000 2.718
    """

    mu: Measure
    constant: float


def worst_lipschitz(
    model: Predictor,
    radius: float,
    *,
    dim: int | None = None,
    atoms: int = 8,
    equal_weights: bool = False,
    starts: int = 8,
    steps: int = 100,
    seed: int | PRNGKeyArray = 0,
) -> Steepest:
    """Search the measures on the ball |y| ≤ `radius` for the largest `lipschitz`.

    The result is a lower bound on the supremum. If the model or its derivative is not finite
    somewhere, that measure is returned, with the constant ∞.

    Args:
        model: As for `lipschitz`. If it needs times, the atoms have 0, 1, 2, ….
        radius: That of the ball, which is centred at the origin.
        dim: The dimension of the points, if the model does not tell it.
        atoms: The number of atoms.
        equal_weights: Whether to keep the weights equal, as those of n tokens are. Otherwise an
            atom can be very light, as one among very many tokens is.
        starts: How many ascents to run. Each starts from the steepest of 32 random measures.
        steps: The length of each ascent.
        seed: An integer or a key.

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> variance = lambda mu: jnp.trace(mu.covariance())  # its constant is twice the deviation
    >>> print(f"{mtt.theory.worst_lipschitz(variance, 3, dim=2, atoms=2).constant:.2f}")
    6.00
    """
    outputs = outputs_of(model)
    if dim is None:
        dim = input_dim(model)
    if dim is None:
        raise ValueError(f"The first layer of {describe(model)} fixes no dimension. Pass dim=.")
    check_positive(radius=radius)
    check_counts(dim=dim, atoms=atoms, starts=starts)
    check_counts(least=0, steps=steps)
    ball = _Ball(atoms, dim, equal_weights, _needs_times(model))
    keys = jax.random.split(as_key(seed), starts)
    with written_in_jax("The model runs", "The search needs its derivatives."):
        candidate, constant = _search(outputs, ball, steps, as_pytree(model), radius, keys)
    return Steepest(ball.decode(candidate, radius), float(constant))


def _needs_times(model: Predictor) -> bool:
    has_positions = any(getattr(part, "positions", None) for part in parts_of(model))
    is_timed_function = not isinstance(model, Model) and wants_times(model)
    return is_causal(model) or has_positions or is_timed_function


class _Ball(NamedTuple):
    """The measures to search."""

    atoms: int
    dim: int
    equal_weights: bool
    timed: bool

    def decode(self, candidate: Candidate, radius: float) -> Measure:
        """Space is folded onto the ball, with |z| = ½ on its surface, so no step can leave it."""
        z = candidate.points
        points = radius * math.pi * jnp.sinc(jax.vmap(safe_norm)(z))[:, None] * z
        weights = None if self.equal_weights else jax.nn.softmax(candidate.logits)
        return Measure(points, weights, times=jnp.arange(self.atoms) if self.timed else None)

    def draw(self, key: PRNGKeyArray) -> Candidate:
        """A cluster of any width, and a few strays. Attention is steepest between the two."""
        keys = jax.random.split(key, 3)
        anywhere = jax.random.ball(keys[0], self.dim, shape=(self.atoms + 1,)) / 2
        centre, points = anywhere[0], anywhere[1:]
        width, strays, unevenness = jax.random.uniform(keys[1], (3,))
        clustered = centre + width**4 * (points - centre)
        is_stray = jnp.arange(self.atoms)[:, None] + 1 <= self.atoms ** (strays**2)
        logits = 4 * unevenness * jax.random.normal(keys[2], (self.atoms,))
        return Candidate(jnp.where(is_stray, points, clustered), logits)


@jax.jit(static_argnames=("outputs", "ball", "steps"))
def _search(
    outputs: Outputs, ball: _Ball, steps: int, model: Predictor, radius: float, keys: PRNGKeyArray
) -> Scored:
    def score(candidate: Candidate, iterations: int | None = _WHILE_SEARCHING) -> Scalar:
        constant = spectral_norm(
            outputs, model, ball.decode(candidate, radius), keys[0], iterations
        )
        return jnp.where(jnp.isnan(constant), jnp.inf, constant)

    ends, _ = climb(SearchSpace(score, ball.draw, project=lambda z: z), keys, steps)
    return highest(Scored(ends, jax.lax.map(lambda end: score(end, None), ends)))
