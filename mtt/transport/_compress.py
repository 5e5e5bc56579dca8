"""Stands a few weighted atoms in for many: k-means, with the W₂ that it costs."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from mtt._jax import quick_if_small, unrounded
from mtt._util import as_key, check_counts, is_one_stream
from mtt.measure import (
    Measure,
    canonical_order,
    check_measure,
    largest,
    padded,
    positive,
    power_of_two,
    sanitise_points,
    sanitised,
    unchecked,
)
from mtt.transport._costs import costs_from, power
from mtt.transport._pair import roomy_unit

Points = Float[Array, "n d"]
Weights = Float[Array, " n"]
Costs = Float[Array, " n"]  # each atom's squared distance from its centre
Centres = Float[Array, "size d"]
Cells = Int[Array, " n"]

_STEPS = 100
_STALLED = 1e-3  # Lloyd stops when a step gains less than this share of W₂²


class Compression(NamedTuple):
    """A small measure, and its distance W₂ from the measure that it stands for."""

    measure: Measure
    cost: Float[Array, ""]


def compress(mu: Measure, size: int, *, key: PRNGKeyArray | int | None = None) -> Compression:
    """A measure of `size` atoms that is near μ in W₂ and has its mean, by weighted k-means.

    It returns (measure, cost), where the cost is W₂(μ, measure) itself, not a bound or a square.
    If μ has no more than `size` distinct live points, the cost is 0 and the spare atoms are dead.
    It works under `jit` and `vmap`, in memory linear in μ's size. Its derivatives hold fixed which
    atoms are merged.

    Args:
        mu: A measure without times.
        size: The number of atoms to return.
        key: A key or an integer, which draws the starting points. The default is 0.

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
    wide = padded(mu) if is_one_stream(key) else mu
    return quantise(wide, key, int(size), _STEPS, _side(mu.size))


@functools.partial(quick_if_small, static_argnums=(2, 3))
@unrounded
def quantise(
    mu: Measure, key: PRNGKeyArray, size: int, steps: int, side: int | None = None
) -> Compression:
    """`compress`, in at most `steps` of Lloyd's steps. `side` is that of μ before any padding."""
    dtype = jnp.result_type(mu.points, jnp.float32)
    mu = sanitised(mu)
    x = mu.points.astype(dtype)
    a = mu.weights.astype(dtype)
    order = canonical_order(x, a)  # or the draws would depend on the order given
    x, a = x[order], a[order]
    # There is no shift, and the scale is a power of 2. So the centres round here just as they do
    # in the result, and one that sits on an atom stays exactly there.
    unit = power_of_two(roomy_unit(largest(x, a).squeeze()))
    x = sanitised(unchecked(x / unit, a, None)).points
    a = a / a.sum()

    fixed_x, fixed_a = jax.lax.stop_gradient((x, a))
    seeds = _kmeans_plus_plus(fixed_x, fixed_a, size, key, _side(mu.size) if side is None else side)
    centres, cells = _lloyd(fixed_x, fixed_a, seeds, steps)
    mass, to_mean = _cell_means(x, a, centres, cells)
    # Sending each atom to its nearest centre is an optimal plan, and stays one if all centres move
    # alike. A last step of Lloyd's would restore the mean too, but not keep the plan optimal.
    shift = jax.lax.stop_gradient(mass @ to_mean)
    centres += shift + (to_mean - jax.lax.stop_gradient(to_mean))
    small = unchecked(unit * centres, mass / mass.sum(), None)
    return Compression(small, _root_mean_square(x - centres[cells], a, unit))


def _root_mean_square(moves: Points, a: Weights, unit: Float[Array, ""]) -> Float[Array, ""]:
    """In the measure's units. The squares are taken in those of the longest move."""
    longest = power_of_two(largest(moves, a).squeeze())
    squares = sanitise_points(moves / longest, a) ** 2
    return unit * longest * power(a @ squares.sum(-1), 0.5)


def _side(count: int) -> int:
    """Of the least square table that holds so many atoms."""
    return math.isqrt(count - 1) + 1


def _kmeans_plus_plus(x: Points, a: Weights, size: int, key: PRNGKeyArray, side: int) -> Centres:
    """Draw each atom by its weight times its squared distance from those drawn."""
    # The atoms fill a corner of the table, `side` to a row, so that padding changes no draw.
    room = _side(len(a))
    row, column = jnp.divmod(jnp.arange(room**2), room)
    index = row * side + column
    x = x[jnp.minimum(index, len(a) - 1)]
    a = jnp.where((column < side) & (index < len(a)), a[jnp.minimum(index, len(a) - 1)], 0)
    coordinates = x.T

    def draw(costs: Costs, key: PRNGKeyArray) -> tuple[Costs, Float[Array, " d"]]:
        odds = a * jnp.where(costs == jnp.inf, 1, costs)
        index = jnp.where(odds.any(), _choose(odds.reshape(room, room), side, key), jnp.argmax(a))
        seed = x[index]
        return jnp.minimum(costs, costs_from(seed, coordinates)), seed

    _, seeds = jax.lax.scan(draw, jnp.full_like(a, jnp.inf), jax.random.split(key, size))
    return seeds


def _choose(odds: Float[Array, "room room"], side: int, key: PRNGKeyArray) -> Int[Array, ""]:
    """Draw a row of the table and then an entry, which takes 2√n random numbers, not n."""
    room = len(odds)
    noise = jax.random.gumbel(key, (2 * room,), odds.dtype)
    row = jnp.argmax(jnp.log(odds.sum(1)) + noise[:room])
    column = jnp.argmax(jnp.log(odds[row]) + jax.lax.dynamic_slice_in_dim(noise, side, room))
    return row * room + column


class _Lloyd(NamedTuple):
    steps: Int[Array, ""]
    centres: Centres
    next_centres: Centres
    cells: Cells  # of `centres`
    cost: Float[Array, ""]
    previous_cost: Float[Array, ""]


def _lloyd(x: Points, a: Weights, seeds: Centres, steps: int) -> tuple[Centres, Cells]:
    """Move each centre to its cell's mean, repeatedly. The cells are those of the last centres."""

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
    """Each atom's nearest centre, the first among equals, and its squared distance from it."""
    coordinates = x.T

    def compare(k: Int[Array, ""], best: _Assignment) -> _Assignment:
        costs = costs_from(centres[k], coordinates)
        cells = jnp.where(costs < best.costs, k, best.cells)
        return _Assignment(cells, jnp.minimum(costs, best.costs))

    start = _Assignment(jnp.zeros(len(x), int), jnp.full(len(x), jnp.inf, x.dtype))
    return jax.lax.fori_loop(0, len(centres), compare, start)


def _cell_means(
    x: Points, a: Weights, centres: Centres, cells: Cells
) -> tuple[Float[Array, " size"], Centres]:
    """Each cell's mass, and its mean as measured from its centre."""
    terms = a[:, None] * jnp.c_[jnp.ones_like(a), x - centres[cells]]
    sums = _sum_by_cell(terms, cells, len(centres))
    return sums[:, 0], sums[:, 1:] / positive(sums[:, :1])


def _sum_by_cell(terms: Float[Array, "n k"], cells: Cells, size: int) -> Float[Array, "size k"]:
    """`segment_sum`, in runs. Added one by one, a million equal weights would come out 1% off."""
    run = max(size, 256)
    segment_sum = functools.partial(jax.ops.segment_sum, num_segments=size)
    return jax.vmap(segment_sum)(_in_rows(terms, run), _in_rows(cells, run)).sum(0)


def _in_rows(array: Shaped[Array, "n *rest"], width: int) -> Shaped[Array, "rows width *rest"]:
    """Cut the first axis into rows, and fill the last row with zeros."""
    filling = jnp.zeros((-len(array) % width, *array.shape[1:]), array.dtype)
    return jnp.concatenate([array, filling]).reshape(-1, width, *array.shape[1:])
