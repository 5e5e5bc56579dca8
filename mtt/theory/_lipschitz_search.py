"""Searches for the measure at which a model's local Lipschitz constant is largest."""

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
    written_in_jax,
)
from mtt.maps import Model, as_pytree, is_causal, parts_of
from mtt.measure import Measure, safe_norm
from mtt.search import (
    Candidate,
    Scored,
    SearchSpace,
    Signature,
    climb,
    highest,
    input_dim,
)
from mtt.theory._lipschitz import Predictor, Scalar, check_differentiable, spectral_norm

# Few iterations suffice during the search: where the constant is large, one direction dominates.
_LANCZOS_ITERATIONS = 4


class Steepest(NamedTuple):
    """The measure `mu` that `worst_lipschitz` found, and the Lipschitz `constant` there.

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
    """Search the measures on a ball for the largest local Lipschitz constant.

    It maximises `lipschitz(model, mu)` by gradient ascent in the atoms and the weights. Use it to
    estimate a model's global constant, which random measures can miss by a large factor.

    Args:
        model: A model, as for `lipschitz`. If it needs times, the atoms get 0, 1, 2, ….
        radius: The radius of the ball, which is centred at the origin.
        dim: The dimension of the points, if the model does not fix it.
        atoms: The number of atoms.
        equal_weights: Whether to keep the weights equal, as those of n tokens are. Otherwise an
            atom can become very light, like one token among very many.
        starts: The number of ascents. Each starts from the steepest of 32 random measures.
        steps: The number of steps in each ascent.
        seed: An integer or a key.

    Returns:
        A named tuple `(mu, constant)`, whose constant is a lower bound on the supremum. If the
        model or its derivative is not finite somewhere, it is that measure, with the constant ∞.

    >>> import jax.numpy as jnp
    >>> import mtt
    >>> variance = lambda mu: jnp.trace(mu.covariance())  # its constant is twice the deviation
    >>> print(f"{mtt.theory.worst_lipschitz(variance, 3, dim=2, atoms=2).constant:.2f}")
    6.00
    """
    check_differentiable(model)
    if dim is None:
        dim = input_dim(model)
    if dim is None:
        raise ValueError(f"The first layer of {describe(model)} fixes no dimension. Pass dim=.")
    check_positive(radius=radius)
    check_counts(dim=dim, atoms=atoms, starts=starts)
    check_counts(least=0, steps=steps)
    signature = Signature.of(model)
    ball = _Ball(atoms, dim, equal_weights, _needs_times(model, signature))
    keys = jax.random.split(as_key(seed), starts)
    with written_in_jax("The model runs", "The search needs its derivatives."):
        candidate, constant = _search(signature, ball, steps, as_pytree(model), radius, keys)
    return Steepest(ball.decode(candidate, radius), float(constant))


def _needs_times(model: Predictor, signature: Signature) -> bool:
    """Return whether the model reads times. A `Model` has the parameter even if it does not."""
    has_positions = any(getattr(part, "positions", None) for part in parts_of(model))
    is_timed_function = signature.takes_times and not isinstance(model, Model)
    return is_causal(model) or has_positions or is_timed_function


class _Ball(NamedTuple):
    """The set of measures to search."""

    atoms: int
    dim: int
    equal_weights: bool
    timed: bool

    def decode(self, candidate: Candidate, radius: float) -> Measure:
        """Fold space onto the ball, with |z| = ½ on its surface, so that no step can leave it."""
        z = candidate.points
        points = radius * math.pi * jnp.sinc(jax.vmap(safe_norm)(z))[:, None] * z
        weights = None if self.equal_weights else jax.nn.softmax(candidate.logits)
        return Measure(points, weights, times=jnp.arange(self.atoms) if self.timed else None)

    def draw(self, key: PRNGKeyArray) -> Candidate:
        """Draw a cluster and a few strays, since attention is steepest between the two."""
        keys = jax.random.split(key, 3)
        anywhere = jax.random.ball(keys[0], self.dim, shape=(self.atoms + 1,)) / 2
        centre, points = anywhere[0], anywhere[1:]
        width, strays, unevenness = jax.random.uniform(keys[1], (3,))
        clustered = centre + width**4 * (points - centre)
        is_stray = jnp.arange(self.atoms)[:, None] + 1 <= self.atoms ** (strays**2)
        logits = 4 * unevenness * jax.random.normal(keys[2], (self.atoms,))
        return Candidate(jnp.where(is_stray, points, clustered), logits)


@jax.jit(static_argnames=("signature", "ball", "steps"))
def _search(
    signature: Signature,
    ball: _Ball,
    steps: int,
    model: Predictor,
    radius: float,
    keys: PRNGKeyArray,
) -> Scored:
    """Climb a rough constant from each start, and return the end whose accurate one is largest."""

    def score(candidate: Candidate, iterations: int | None = _LANCZOS_ITERATIONS) -> Scalar:
        constant = spectral_norm(
            signature, model, ball.decode(candidate, radius), keys[0], iterations
        )
        return jnp.where(jnp.isnan(constant), jnp.inf, constant)

    ends, _ = climb(SearchSpace(score, ball.draw, project=lambda z: z), keys, steps)
    return highest(Scored(ends, jax.lax.map(lambda end: score(end, None), ends)))
