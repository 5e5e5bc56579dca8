"""Draws examples from all of 𝒫(Ω) × Ω, for `Task(explore=)`.

They include the extreme inputs that a sampler seldom draws, and on which a model errs the most.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from mtt.measure import Measure, heaviest, unchecked
from mtt.tasks._example import Example, with_parts

Domain = tuple[ArrayLike, ArrayLike]

_OVERHANG = 0.3  # points are drawn this far beyond the unit cube, and clipped onto its faces
_UNEVENNESS = 20.0  # the log-weights' largest spread; 1e-9 of the mass can still rule a softmax
_CLUSTERED = 0.1  # the share of the measures whose atoms form one tight cluster
_BESIDE = 1 / 3  # the share of the queries that lie beside an atom
_RADII = 0.01, 0.5  # the range of a cluster's radius, and of a query's distance from its atom


def corners(domain: Domain, mu: Measure) -> tuple[Float[Array, "*d"], Float[Array, "*d"]]:
    """Return the domain's two corners, and check that they have the measure's dimension."""
    low, high = (jnp.asarray(corner, float) for corner in domain)
    if not {low.size, high.size} <= {1, mu.dim}:
        raise ValueError(f"The domain {domain} does not have the dimension of {mu}.")
    return low, high


def explored_if(
    chosen: Bool[Array, ""], example: Example, domain: Domain, key: PRNGKeyArray
) -> Example:
    """If `chosen`, redraw the atoms, weights and queries. Shapes, times and the condition stay."""
    mu, x = example.mu, example.x
    low, high = corners(domain, mu)
    if example.queries.dim != mu.dim:
        raise ValueError(
            f"explore draws atoms and queries in one domain, but the atoms have dimension "
            f"{mu.dim} and the queries {example.queries.dim}."
        )

    def placed(in_cube: Float[Array, "n d"], otherwise: Float[Array, "n d"]) -> Float[Array, "n d"]:
        points = jnp.clip(low + (high - low) * in_cube, low, high)
        return jnp.where(chosen, points.astype(otherwise.dtype), otherwise)

    atoms, weights, queries = _draw(key, mu.size, example.queries.size, mu.dim)
    weights = jnp.where(chosen, weights.astype(mu.weights.dtype), mu.weights)
    times = mu.times
    if times is not None:  # a dead atom's time may be anything, and it may now come to life
        live_time = heaviest(times[:, None], mu.weights)[0]
        times = jnp.where(chosen & (mu.weights == 0), live_time, times)
    mu = unchecked(placed(atoms, mu.points), weights, times)
    if example.queries_are_atoms:
        return with_parts(example, mu=mu)
    points = placed(queries, example.queries.points)
    return with_parts(example, mu=mu, x=x.with_points(points) if isinstance(x, Measure) else points)


def _draw(
    key: PRNGKeyArray, n: int, m: int, dim: int
) -> tuple[Float[Array, "n d"], Float[Array, " n"], Float[Array, "m d"]]:
    """Draw atoms in the unit cube, their weights, and queries in and around that cube."""
    # All numbers come from two draws, because each call to jax.random is slow to compile.
    uniform = jax.random.uniform(key, (1 + n + m, dim + 4))
    normal = jax.random.normal(jax.random.fold_in(key, 1), (n + m, dim))
    anywhere = (1 + 2 * _OVERHANG) * uniform[:, :dim] - _OVERHANG
    (centre,), atoms, queries = jnp.split(anywhere, [1, 1 + n])
    (of_measure,), _, of_queries = jnp.split(uniform[:, dim:], [1, 1 + n])

    count_draw, cluster_draw, radius_draw, unevenness = of_measure
    count = _log_uniform(count_draw, 1, n + 1).astype(int).clip(1, n)
    cluster = centre + _log_uniform(radius_draw, *_RADII) * (2 * atoms - 1)
    atoms = jnp.where(cluster_draw < _CLUSTERED, cluster, atoms).clip(0, 1)
    log_weights = _UNEVENNESS * unevenness**2 * normal[:n, 0]
    weights = jax.nn.softmax(log_weights, where=jnp.arange(n) < count)

    beside_draw, atom_draw, radius_draw, _ = of_queries.T
    neighbours: Int[Array, " m"] = (atom_draw * count).astype(int)
    beside = atoms[neighbours] + _log_uniform(radius_draw, *_RADII)[:, None] * normal[n:] / 2
    return atoms, weights, jnp.where(beside_draw[:, None] < _BESIDE, beside, queries)


def _log_uniform(uniform: Array, low: float, high: float) -> Array:
    """Map a uniform number in [0, 1) to a log-uniform one in [low, high)."""
    return low * jnp.exp(uniform * math.log(high / low))
