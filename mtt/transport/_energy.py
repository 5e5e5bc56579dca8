"""The energy distance.

Each of the three sums in its definition grows with the distance to a far atom, while their
difference may not, so floats would round it away. Only the gradient therefore comes from the
definition. The value comes from a summation by parts. For the atoms z of both measures, with the
signed masses s of μ − ν,

    energy = −Σᵢ sᵢ u(zᵢ)        u(z) = Σₖ sₖ |z − zₖ| = −Σₖ Sₖ (|z − zₖ₊₁| − |z − zₖ|)

where Sₖ = s₁ + … + sₖ is the mass that flows along a path through the atoms. The path visits one
cluster after another, so between two clusters Sₖ is only the mass on which the measures disagree.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mtt._jax import highest_precision, with_derivative_of
from mtt._util import BLOCK, in_blocks
from mtt.measure import Geometry, Measure, Period, heaviest, positive, power_of_two
from mtt.transport._convergence import warn_if_pairs_are_slow
from mtt.transport._costs import (
    Columns,
    Points,
    Rows,
    Scalar,
    jit_solver,
    power,
    squared_distances_from,
)
from mtt.transport._geodesic import flat_places_in
from mtt.transport._line import net_masses, projected
from mtt.transport._pair import Pair

_SHORTEST = 2.0**-40  # times the path's cost: the shortest length whose square must not underflow


def energy_distance(
    mu: Measure,
    nu: Measure,
    *,
    unbiased: bool = False,
    space: int | None = None,
    period: Period = None,
    sphere: bool = False,
) -> Scalar:
    """Compute the energy distance between two measures.

        E(μ, ν) = 2 E|x − y| − E|x − x′| − E|y − y′|,        for x, x′ ~ μ and y, y′ ~ ν

    It is the squared maximum mean discrepancy for the kernel −|x − y|, and is 0 only if μ = ν. Use
    it with `unbiased=True` to compare small samples in many dimensions, where Wasserstein distances
    favour a prediction that is too narrow. See Székely and Rizzo, "Energy statistics: A class of
    statistics based on distances" (2013).

    It takes linear memory, and quadratic time above one dimension. Its gradient is finite where
    atoms coincide, so it serves as a loss.

    On a torus or on the sphere, |x − y| is the length of the chord, as in `Geometry.embedded`.
    With the length of the shortest path, different measures could be at distance 0.

    Args:
        mu: A measure.
        nu: A measure on the same space.
        unbiased: Whether to treat the atoms as independent samples of two laws. No atom is then
            paired with itself, so the value and its gradient are on average those of the laws, and
            the value may be negative. With unequal weights a small bias remains.
        space: How many leading coordinates are a point's place. Any others are ignored.
        period: The period of the places, if they lie on a torus. See `mtt.Geometry`.
        sphere: Whether the places are directions, on the unit sphere.

    Returns:
        E, in the units of the points.

    >>> import mtt
    >>> mu, nu = mtt.Measure([[0], [2]]), mtt.Measure([[1], [3]])
    >>> mtt.energy_distance(mu, nu).item(), mtt.energy_distance(mu, nu, unbiased=True).item()
    (1.0, -1.0)
    """
    mu, nu = flat_places_in(Geometry(space, period, sphere), mu, nu)
    if mu.dim > 1:
        larger = max(mu, nu, key=lambda rho: rho.size)  # which is paired with itself
        warn_if_pairs_are_slow("energy_distance", larger, larger, passes=4)
    return _energy_distance(mu, nu, bool(unbiased))


@highest_precision
def self_pairing_bias(mu: Measure) -> Scalar:
    """Return what `energy_distance(mu, nu, unbiased=True)` subtracts on account of μ."""
    x, a, _, _, unit, _ = Pair.of(mu, mu).in_safe_units()
    return unit * _bias(x, a)


def energy_of_weighted_sample(mu: Measure, nu: Measure) -> Scalar:
    """Return the unbiased energy distance, in a form that is safe to minimise over μ's weights.

    The usual form divides all pairs of μ by 1 − Σ wᵢ². It then falls without limit if one atom
    takes the weight, and the others fly off. Here each pair is divided by 1 − min(wᵢ, wⱼ). That is
    the same for equal weights, and no atom gains by leaving the range of ν.
    """
    x, a, y, b, unit, _ = Pair.of(mu, nu).in_safe_units()

    def to_others(point: Float[Array, " d"], weight: Scalar) -> Scalar:
        shares = a / positive(1 - jnp.minimum(a, weight))
        return (shares * power(squared_distances_from(point, x.T), 0.5)).sum()

    within_mu = (a * in_blocks(to_others, BLOCK // len(x), x, a)).sum()
    within_nu = _mean_distance(y, b, y, b) / _distinct_pairs(b)
    return unit * (2 * _mean_distance(x, a, y, b) - within_mu - within_nu)


@jit_solver
@highest_precision
def _energy_distance(mu: Measure, nu: Measure, unbiased: bool) -> Scalar:
    pair = Pair.of(mu, nu).in_safe_units()
    if mu.dim == 1:
        return pair.unit * _on_a_line(pair, unbiased)
    path = _Path.through(jax.lax.stop_gradient(pair))
    if not unbiased:
        # Beside the very largest floats, let the far squares overflow and not the near underflow.
        unit = jnp.minimum(power_of_two(path.cost / _SHORTEST), 1)
        pair = pair._replace(x=pair.x / unit, y=pair.y / unit, unit=pair.unit * unit)
        path = path._replace(z=path.z / unit)
    value = _along_path(path, jax.lax.stop_gradient(pair), unbiased)
    # No term of the definition's derivative in the points grows with a distance.
    return pair.unit * with_derivative_of(value, _by_definition(pair, unbiased))


def _on_a_line(pair: Pair, unbiased: bool) -> Scalar:
    """Return the energy distance as 2 ∫ (F − G)², which takes the time of a sort."""
    z, a, b = _all_atoms(pair)
    energy = _step_integral(z, lambda order: 2 * net_masses(a[order], b[order]) ** 2)
    if unbiased:
        return energy - _bias(pair.x, pair.a) - _bias(pair.y, pair.b)
    return energy


def _step_integral(z: Points, heights: Callable[[Int[Array, " n"]], Rows]) -> Scalar:
    """Integrate the step function that has `heights(order)` after each of the sorted atoms."""

    def towards(places: Rows) -> Scalar:
        order = jnp.argsort(places)
        return jnp.diff(places[order]) @ heights(order)[:-1]

    # From both ends, so that in the gradient atoms at one place do not push each other apart.
    return jax.vmap(towards)(jnp.stack([z[:, 0], -z[:, 0]])).mean()


def _all_atoms(pair: Pair) -> tuple[Points, Rows, Rows]:
    """Return the atoms of both measures together, and their weights in μ and in ν."""
    a = jnp.r_[pair.a, jnp.zeros_like(pair.b)]
    b = jnp.r_[jnp.zeros_like(pair.a), pair.b]
    return jnp.r_[pair.x, pair.y], a, b


class _Path(NamedTuple):
    """The atoms of both measures in a sequence, with their weights in each, and the flows Sₖ."""

    z: Points
    a: Rows
    b: Rows
    flows: Rows  # from each atom to the next, and 0 from the last

    @staticmethod
    def through(pair: Pair) -> "_Path":
        """Sort the atoms along an oblique line, on which far clusters do not overlap."""
        z, a, b = _all_atoms(pair)
        z = jnp.where((a + b == 0)[:, None], heaviest(z, a + b), z)
        line = np.random.default_rng(0).normal(size=z.shape[1])
        order = jnp.lexsort(projected(z, jnp.asarray(line, z.dtype)).T[::-1])
        z, a, b = z[order], a[order], b[order]
        return _Path(z, a, b, net_masses(a, b))

    @property
    def ends(self) -> Points:
        """The atom zₖ₊₁ at which each step ends. The last step stays where it is."""
        return jnp.r_[self.z[1:], self.z[-1:]]

    @property
    def cost(self) -> Scalar:
        """The cost of transport along the path, which bounds the energy distance."""
        return jnp.abs(self.flows) @ jnp.abs(self.ends - self.z).sum(1)


def _along_path(path: _Path, pair: Pair, unbiased: bool) -> Scalar:
    """Return the energy distance by the summation by parts."""
    z, a, b, flows = path
    starts, ends = z.T, path.ends.T

    def u(point: Float[Array, " d"]) -> Scalar:
        # |w| − |v| = (|w|² − |v|²) / (|w| + |v|), where the numerator need not cancel.
        sums = jnp.sqrt(squared_distances_from(point, starts)) + jnp.sqrt(
            squared_distances_from(point, ends)
        )
        rises = _differences_of_squares(point, starts, ends) / positive(sums)
        return -jnp.where(jnp.isinf(sums) | (flows == 0), 0, flows * rises).sum()

    energy = -((a - b) * in_blocks(u, BLOCK // len(z), z)).sum()
    if unbiased:
        return energy - _bias(pair.x, pair.a) - _bias(pair.y, pair.b)
    energy = jnp.where(energy < 0, 0, energy)  # which only rounding gives
    return jnp.where(jnp.isfinite(z).all(), energy, jnp.nan)


def _differences_of_squares(
    point: Float[Array, " d"], starts: Float[Array, "d n"], ends: Float[Array, "d n"]
) -> Rows:
    """Return |w|² − |v|² as ⟨w − v, w + v⟩, for v = start − point and w = end − point."""
    steps = ends - starts

    def add(k: int, total: Rows) -> Rows:
        return total + steps[k] * ((ends[k] - point[k]) + (starts[k] - point[k]))

    return jax.lax.fori_loop(0, len(point), add, jnp.zeros_like(starts[0]), unroll=16)


def _by_definition(pair: Pair, unbiased: bool) -> Scalar:
    """Return the energy distance from its three sums."""
    x, a, y, b, _, _ = pair
    between = _mean_distance(x, a, y, b)
    within_mu = _mean_distance(x, a, x, a)
    within_nu = _mean_distance(y, b, y, b)
    if unbiased:
        return 2 * between - within_mu / _distinct_pairs(a) - within_nu / _distinct_pairs(b)
    return 2 * between - within_mu - within_nu


def _mean_distance(x: Points, a: Rows, y: Points, b: Columns) -> Scalar:
    """Return Σᵢⱼ aᵢ bⱼ |xᵢ − yⱼ|, in linear memory."""

    def from_point(point: Float[Array, " d"]) -> Scalar:
        return (b * power(squared_distances_from(point, y.T), 0.5)).sum()

    return (a * in_blocks(from_point, BLOCK // len(y), x)).sum()


def _bias(x: Points, a: Rows) -> Scalar:
    """Return by how much E|x − x′| falls short because it pairs each atom with itself."""

    def straddling_pairs(order: Int[Array, " n"]) -> Rows:
        """Return 2 F (1 − F), the chance that two draws lie on either side of each gap."""
        above = jnp.append(a[order][:0:-1].cumsum()[::-1], 0)
        return 2 * a[order].cumsum() * above

    if x.shape[1] == 1:
        within = _step_integral(x, straddling_pairs)
    else:
        within = _mean_distance(x, a, x, a)
    return within * (a @ a) / _distinct_pairs(a)


def _distinct_pairs(a: Rows) -> Scalar:
    """Return Σ aᵢ aⱼ over i ≠ j, or 1 for a single atom. The form 1 − Σ aᵢ² would cancel."""
    return positive(2 * (a[1:] * a.cumsum()[:-1]).sum())
