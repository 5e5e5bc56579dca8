"""Prepares a sample for the network: distinct, whitened atoms, of which some anchor a Gaussian."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mtt.estimation._rounding import Column, blur_at, sorted_columns
from mtt.estimation._whitening import Whitening, whitening
from mtt.measure import Measure, canonical_order, heaviest, unchecked

_GOLDEN = np.uint32(0x9E3779B9)  # 2³² over the golden ratio. Its multiples spread out evenly.
_FARTHEST = 1e6  # a farther atom is put there, so that products of its monomials stay in range
_MOST_MONOMIALS = 2**23  # of all atoms together, which bounds the memory


class Whitened(NamedTuple):
    """The distinct atoms of a sample, in an order that no permutation or affine map changes."""

    mu: Measure  # from the centre outwards, with dead atoms last
    columns: Column
    frame: Whitening


class Context(NamedTuple):
    """A whitened sample, with its anchors."""

    points: Float[Array, "n d"]
    weights: Float[Array, " n"]
    draws: Float[Array, ""]
    anchors: Int[Array, " k"]  # the indices of the atoms that carry a Gaussian, ascending
    masses: Float[Array, " k"]  # the share of the sample that each anchor stands for
    blurs: Float[Array, "k d d"]  # the covariance that hides the rounding around each anchor


def whitened(mu: Measure, draws: Float[Array, ""], columns: Column | None = None) -> Whitened:
    """Merge equal rows, find the whitening, and sort the atoms by their radius in it."""
    mu = _merged(mu)
    columns = sorted_columns(mu, draws) if columns is None else columns
    median = jax.vmap(Column.median)(columns)
    frame = whitening(mu, median, blur_at(columns, median))
    squares = jax.lax.stop_gradient(jnp.square(frame(mu.points)).sum(-1))
    order = jnp.argsort(jnp.where(mu.weights > 0, squares, jnp.inf))
    return Whitened(unchecked(mu.points[order], mu.weights[order], None), columns, frame)


def context_of(sample: Whitened, draws: Float[Array, ""], anchors: int) -> Context:
    """Choose at most this many anchors. A sample that memory could not hold is thinned first."""
    mu, columns, frame = sample
    most_atoms = 2 * _MOST_MONOMIALS // ((mu.dim + 2) * (mu.dim + 3))
    if mu.size > most_atoms:
        kept, weights = _priority_sample(mu.weights, jnp.ones_like(mu.weights), most_atoms)
        draws = 1 / (1 / draws + weights @ weights - mu.weights @ mu.weights)  # variances add
        mu = unchecked(mu.points[kept], weights, None)

    points = frame(mu.points)
    points /= jnp.maximum(1, jnp.abs(points).max(-1, keepdims=True) / _FARTHEST)
    # The tails get more than their share of the anchors, as they would have too few.
    boost = jnp.sqrt(1 + jnp.square(points).mean(-1).clip(max=100))
    chosen, masses = _priority_sample(mu.weights, boost, anchors)

    deviations = jax.vmap(blur_at, (None, 0))(columns, mu.points[chosen])
    roots = frame.matrix * deviations[:, None]
    return Context(points, mu.weights, draws, chosen, masses, roots @ roots.mT)


def _merged(mu: Measure) -> Measure:
    """Give the weight of all equal rows to one of them. Dead atoms move onto a live one."""
    order = canonical_order(mu.points, jnp.sign(mu.weights))
    weights = mu.weights[order]
    points = jnp.where(weights[:, None] > 0, mu.points[order], heaviest(mu.points, mu.weights))
    is_new = jnp.pad((points[1:] != points[:-1]).any(-1), (1, 0), constant_values=True)
    first_equal = jax.lax.cummax(jnp.where(is_new, jnp.arange(mu.size), 0))
    weights = jnp.zeros_like(weights).at[first_equal].add(weights)
    return unchecked(points, weights / weights.sum(), None)


def _priority_sample(
    weights: Float[Array, " n"], boost: Float[Array, " n"], size: int
) -> tuple[Int[Array, " k"], Float[Array, " k"]]:
    """Choose atoms in proportion to weight × boost, and weigh them to stand for all.

    This is the priority sampling of Duffield, Lund and Thorup (2007), on evenly spread numbers in
    place of random ones. If there is room for every live atom, each keeps its weight.
    """
    n = len(weights)
    if n <= size:
        return jnp.arange(n), weights
    uniform = (_GOLDEN * jnp.arange(1, n + 1, dtype=jnp.uint32)).astype(weights.dtype) / 2.0**32
    priorities, chosen = jax.lax.top_k(weights * boost / uniform, size + 1)
    chosen = chosen[:size].sort()
    masses = jnp.maximum(weights[chosen], priorities[size] / boost[chosen])
    return chosen, masses / masses.sum()
