"""Stands a few weighted atoms in for many: k-means, with the W₂ that it costs."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mtt._util.checks import as_key, check_counts
from mtt.measure import Measure
from mtt.measure._dead import heaviest, largest
from mtt.measure._frame import positive
from mtt.measure._measure import check_measure, sanitised, unchecked
from mtt.transport._costs import costs_from, power, power_of_two

Points = Float[Array, "n d"]
Weights = Float[Array, " n"]
Centres = Float[Array, "size d"]
Cells = Int[Array, " n"]

_STEPS = 100
_STALLED = 1e-3  # Lloyd stops when a step gains less than this share of W₂²
# As a share of the largest coordinate. A tame dead atom may lie 2²⁰ times as far out as that, and
# its squared distance must stay finite.
_LEAST_UNIT = 2.0**-32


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
    return quantise(mu, as_key(0 if key is None else key, "key"), int(size), _STEPS)


@functools.partial(jax.jit, static_argnums=(2, 3))
def quantise(mu: Measure, key: PRNGKeyArray, size: int, steps: int) -> Compression:
    """`compress`, in at most `steps` of Lloyd's steps."""
    mu, dtype = sanitised(mu), jnp.result_type(mu.points, jnp.float32)
    x, a = mu.points.astype(dtype), mu.weights.astype(dtype)
    # There is no shift, and the scale is a power of 2. So the centres round here just as they do
    # in the result, and one that sits on an atom stays exactly there.
    spread = largest(x - heaviest(x, a), a)
    unit = power_of_two(jnp.maximum(spread, _LEAST_UNIT * largest(x, a)).squeeze())
    x, a = sanitised(unchecked(x / unit, a, None)).points, a / a.sum()

    fixed = jax.lax.stop_gradient((x, a))
    centres, cells = _lloyd(*fixed, _seeds(*fixed, size, key), steps)
    mass, pull = _pull(x, a, centres, cells)
    # Sending each atom to its nearest centre is an optimal plan, and stays one if all centres move
    # alike. A last step of Lloyd's would restore the mean too, but not keep the plan optimal.
    shift = jax.lax.stop_gradient(mass @ pull)
    centres += shift + (pull - jax.lax.stop_gradient(pull))
    cost = power((a * ((x - centres[cells]) ** 2).sum(-1)).sum(), 0.5)
    return Compression(unchecked(unit * centres, mass / mass.sum(), None), unit * cost)


def _seeds(x: Points, a: Weights, size: int, key: PRNGKeyArray) -> Centres:
    """k-means++: draw each atom by its weight times its squared distance from those drawn."""

    def draw(gaps: Weights, key: PRNGKeyArray) -> tuple[Weights, Array]:
        odds = a * jnp.where(gaps == jnp.inf, 1, gaps)
        seed = x[jnp.where(odds.any(), _choose(odds, key), jnp.argmax(a))]
        return jnp.minimum(gaps, costs_from(seed, coordinates)), seed

    coordinates = x.T
    return jax.lax.scan(draw, jnp.full_like(a, jnp.inf), jax.random.split(key, size))[1]


def _choose(odds: Weights, key: PRNGKeyArray) -> Int[Array, ""]:
    """Draw a row of a square table and then an entry, which takes 2√n random numbers, not n."""
    side = math.isqrt(len(odds) - 1) + 1
    table = _in_rows(odds, side)
    noise = jax.random.gumbel(key, (2, side), odds.dtype)
    row = jnp.argmax(jnp.log(table.sum(1)) + noise[0, : len(table)])
    return row * side + jnp.argmax(jnp.log(table[row]) + noise[1])


def _lloyd(x: Points, a: Weights, seeds: Centres, steps: int) -> tuple[Centres, Cells]:
    """Move each centre to its cell's mean, repeatedly. The cells are those of the last centres."""

    def step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, _, centres, _, cost, _ = carry
        cells, gaps = _nearest(x, centres)
        return count + 1, centres, centres + _pull(x, a, centres, cells)[1], cells, a @ gaps, cost

    def gaining(carry: tuple[Array, ...]) -> Array:
        count, *_, cost, before = carry
        return (count < 2) | ((count <= steps) & (cost < (1 - _STALLED) * before))

    unknown = jnp.array(jnp.inf, x.dtype)
    start = jnp.array(0), seeds, seeds, jnp.zeros(len(x), int), unknown, unknown
    _, centres, _, cells, *_ = jax.lax.while_loop(gaining, step, start)
    return centres, cells


def _nearest(x: Points, centres: Centres) -> tuple[Cells, Weights]:
    """Each atom's nearest centre, the first among equals, and its squared distance from it."""

    def offer(k: Array, best: tuple[Cells, Weights]) -> tuple[Cells, Weights]:
        (cells, gaps), offered = best, costs_from(centres[k], coordinates)
        return jnp.where(offered < gaps, k, cells), jnp.minimum(offered, gaps)

    coordinates = x.T
    start = jnp.zeros(len(x), int), jnp.full(len(x), jnp.inf, x.dtype)
    return jax.lax.fori_loop(0, len(centres), offer, start)


def _pull(x: Points, a: Weights, centres: Centres, cells: Cells) -> tuple[Array, Centres]:
    """Each cell's mass, and the step from its centre to its mean."""
    size, terms = len(centres), a[:, None] * jnp.c_[jnp.ones_like(a), x - centres[cells]]
    # Added one by one, a million equal weights would come out 1% off. So add them in runs.
    terms, cells = (_in_rows(array, max(size, 256)) for array in (terms, cells))
    sums = jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=size))(terms, cells).sum(0)
    return sums[:, 0], sums[:, 1:] / positive(sums[:, :1])


def _in_rows(array: Array, width: int) -> Array:
    """Cut the first axis into rows, and fill the last row with zeros."""
    filling = jnp.zeros((-len(array) % width, *array.shape[1:]), array.dtype)
    return jnp.concatenate([array, filling]).reshape(-1, width, *array.shape[1:])
