"""Compresses a measure to a few atoms by weighted k-means."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from mtt._jax import highest_precision
from mtt._util import as_key, check_counts
from mtt.measure import (
    Measure,
    canonical_order,
    check_measure,
    largest,
    positive,
    power_of_two,
    sanitise_points,
    unchecked,
)
from mtt.transport._costs import Point, Points, jit_solver, power, squared_distances_from
from mtt.transport._pair import normalised_atoms, safe_unit

Weights = Float[Array, " n"]
Costs = Float[Array, " n"]  # each atom's squared distance from its centre
Centres = Float[Array, "size d"]
Cells = Int[Array, " n"]  # the index of each atom's centre

_MOST_STEPS = 100
_ROW = 256  # atoms
_STALLED = 1e-3  # Lloyd's algorithm stops when a step gains less than this share of W₂²


class Compression(NamedTuple):
    """A compressed `measure`, and its distance W₂ from the original, as `cost`."""

    measure: Measure
    cost: Float[Array, ""]


def compress(mu: Measure, size: int, *, key: PRNGKeyArray | int | None = None) -> Compression:
    """Approximate a measure by one with fewer atoms, by weighted k-means.

    The result has the mean of μ, and is a local minimum of W₂ from μ. Use it before a call whose
    time is quadratic in the atoms: W₂ to any third measure then changes by at most the returned
    cost. It starts from k-means++ (Arthur and Vassilvitskii, 2007) and takes Lloyd's steps.

    It works under `jit` and `vmap`, in memory linear in the size of μ. Its derivatives hold fixed
    which atoms are merged.

    Args:
        mu: A measure without times.
        size: The number of atoms to return.
        key: A key or an integer seed, which draws the first centres. The default is 0.

    Returns:
        A named tuple `(measure, cost)`. The cost is W₂(μ, measure) itself, not a bound or a square.
        If μ has at most `size` distinct live points, it is 0, and the spare atoms have weight 0.

    >>> import mtt
    >>> small, cost = mtt.compress(mtt.Measure([[0], [2], [100], [102]]), 2)
    >>> sorted(small.points.ravel().tolist()), cost.item()
    ([1.0, 101.0], 1.0)
    """
    check_measure(mu)
    check_counts(size=size)
    if mu.times is not None:
        raise ValueError(
            f"Atoms of different times cannot be merged, got {mu}. "
            "To drop the times, pass mtt.Measure(mu.points, mu.weights)."
        )
    key = as_key(0 if key is None else key, "key")
    return kmeans(mu, key, int(size), _MOST_STEPS)


@jit_solver
@highest_precision
def kmeans(mu: Measure, key: PRNGKeyArray, size: int, steps: int) -> Compression:
    """Run `compress` on checked arguments, with at most `steps` of Lloyd's steps."""
    x, a = normalised_atoms(mu, jnp.result_type(mu.points, jnp.float32))
    order = canonical_order(x, a)  # or the draws would depend on the order given
    x, a = x[order], a[order]
    # There is no shift, and the scale is a power of 2. So the centres round here just as they do
    # in the result, and one that sits on an atom stays exactly there.
    unit = power_of_two(safe_unit(largest(x, a).squeeze()))
    x = sanitise_points(x / unit, a)

    fixed_x, fixed_a = jax.lax.stop_gradient((x, a))
    seeds = _kmeans_plus_plus(fixed_x, fixed_a, size, key)
    centres, cells = _lloyd(fixed_x, fixed_a, seeds, steps)
    mass, to_mean = _cell_means(x, a, centres, cells)
    # Sending each atom to its nearest centre is an optimal plan, and stays one if all centres move
    # alike. A last step of Lloyd's would restore the mean too, but not keep the plan optimal.
    shift = jax.lax.stop_gradient(mass @ to_mean)
    centres += shift + (to_mean - jax.lax.stop_gradient(to_mean))
    small = unchecked(unit * centres, mass / mass.sum(), None)
    return Compression(small, _root_mean_square(x - centres[cells], a, unit))


def _root_mean_square(moves: Points, a: Weights, unit: Float[Array, ""]) -> Float[Array, ""]:
    """Return unit · (Σ aᵢ |moveᵢ|²)^½, with the squares scaled so that none underflows."""
    longest = power_of_two(largest(moves, a).squeeze())
    squares = sanitise_points(moves / longest, a) ** 2
    return unit * longest * power(a @ squares.sum(-1), 0.5)


def _kmeans_plus_plus(x: Points, a: Weights, size: int, key: PRNGKeyArray) -> Centres:
    """Draw each centre among the atoms, by weight times squared distance from those before."""
    # A row of atoms is drawn first, and then an atom in it, which avoids a long cumulative sum.
    # The rows have a fixed width and dead atoms come last, so padding changes no draw.
    x, a = _in_rows(x, _ROW), _in_rows(a, _ROW)
    coordinates = jax.lax.collapse(x, 0, 2).T

    def draw(costs: Costs, keys: PRNGKeyArray) -> tuple[Costs, Point]:
        odds = a * jnp.where(costs == jnp.inf, 1, costs).reshape(a.shape)
        row = jax.random.choice(keys[0], len(odds), p=odds.sum(1))
        centre = jax.random.choice(keys[1], x[row], p=odds[row])
        return jnp.minimum(costs, squared_distances_from(centre, coordinates)), centre

    unknown = jnp.full_like(a, jnp.inf).ravel()
    _, centres = jax.lax.scan(draw, unknown, jax.random.split(key, (size, 2)))
    return centres


class _Lloyd(NamedTuple):
    steps: Int[Array, ""]
    centres: Centres
    next_centres: Centres
    cells: Cells  # of `centres`
    cost: Float[Array, ""]
    previous_cost: Float[Array, ""]


def _lloyd(x: Points, a: Weights, seeds: Centres, steps: int) -> tuple[Centres, Cells]:
    """Move each centre to its cell's mean until that stalls. Return the centres and their cells."""

    def step(state: _Lloyd) -> _Lloyd:
        centres = state.next_centres
        cells, costs = _nearest(x, centres)
        _, to_mean = _cell_means(x, a, centres, cells)
        return _Lloyd(
            steps=state.steps + 1,
            centres=centres,
            next_centres=centres + to_mean,
            cells=cells,
            cost=a @ costs,
            previous_cost=state.cost,
        )

    def unfinished(state: _Lloyd) -> Bool[Array, ""]:
        gaining = state.cost < (1 - _STALLED) * state.previous_cost
        return (state.steps < 2) | ((state.steps <= steps) & gaining)

    unknown = jnp.array(jnp.inf, x.dtype)
    start = _Lloyd(
        steps=jnp.array(0),
        centres=seeds,
        next_centres=seeds,
        cells=jnp.zeros(len(x), int),
        cost=unknown,
        previous_cost=unknown,
    )
    end = jax.lax.while_loop(unfinished, step, start)
    return end.centres, end.cells


class _Assignment(NamedTuple):
    cells: Cells
    costs: Costs


def _nearest(x: Points, centres: Centres) -> _Assignment:
    """Find each atom's nearest centre, the first among equals, and the squared distance to it."""
    coordinates = x.T

    def compare(k: Int[Array, ""], best: _Assignment) -> _Assignment:
        costs = squared_distances_from(centres[k], coordinates)
        cells = jnp.where(costs < best.costs, k, best.cells)
        return _Assignment(cells, jnp.minimum(costs, best.costs))

    start = _Assignment(jnp.zeros(len(x), int), jnp.full(len(x), jnp.inf, x.dtype))
    return jax.lax.fori_loop(0, len(centres), compare, start)


def _cell_means(
    x: Points, a: Weights, centres: Centres, cells: Cells
) -> tuple[Float[Array, " size"], Centres]:
    """Return each cell's mass, and the vector from its centre to its mean."""
    terms = a[:, None] * jnp.c_[jnp.ones_like(a), x - centres[cells]]
    sums = _sum_by_cell(terms, cells, len(centres))
    return sums[:, 0], sums[:, 1:] / positive(sums[:, :1])


def _sum_by_cell(terms: Float[Array, "n k"], cells: Cells, size: int) -> Float[Array, "size k"]:
    """Sum by cell, in two levels. Added one by one, a million equal weights would be 1% off."""
    run = max(size, _ROW)
    segment_sum = functools.partial(jax.ops.segment_sum, num_segments=size)
    return jax.vmap(segment_sum)(_in_rows(terms, run), _in_rows(cells, run)).sum(0)


def _in_rows(array: Shaped[Array, "n *rest"], width: int) -> Shaped[Array, "rows width *rest"]:
    """Cut the first axis into rows, and fill the last row with zeros."""
    filling = jnp.zeros((-len(array) % width, *array.shape[1:]), array.dtype)
    return jnp.concatenate([array, filling]).reshape(-1, width, *array.shape[1:])
