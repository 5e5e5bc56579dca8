"""The energy distance, whose estimate from samples has no bias in any dimension.

Its three sums each grow with the distance to a far atom, and their difference may not, so floats
would round it away. The value therefore comes from another form. With the atoms z of both
measures, and their signed masses s in μ − ν,

    energy = −Σᵢ sᵢ u(zᵢ)        u(z) = Σₖ sₖ |z − zₖ| = −Σₖ Sₖ (|z − zₖ₊₁| − |z − zₖ|)

where Sₖ = s₁ + … + sₖ is the mass that flows along a path through the atoms. If the path visits
one cluster after another, then between two clusters Sₖ is only what the measures disagree on.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mtt._jax import quick_if_small, unrounded, with_derivative_of
from mtt._util import BLOCK, in_blocks
from mtt.measure import Measure, heaviest, positive, power_of_two
from mtt.transport._costs import costs_from, power
from mtt.transport._line import net_masses, projected
from mtt.transport._matrix import Columns, Rows, Scalar
from mtt.transport._pair import Pair, check_pair, padded_pair
from mtt.transport._warning import warn_if_pairs_are_slow

Points = Float[Array, "atoms d"]

_SHORTEST = 2.0**-40  # of the lengths that matter, so that their squares are still floats


def energy_distance(mu: Measure, nu: Measure, *, unbiased: bool = False) -> Scalar:
    """2 E|x − y| − E|x − x′| − E|y − y′|, for x and x′ from μ, and y and y′ from ν.

    It is zero only if μ = ν, and has the unit of the points. Its memory is linear in the atoms,
    and its gradient is finite where atoms coincide, so it also serves as a loss.

    Args:
        mu: A measure.
        nu: A measure on the same space.
        unbiased: Whether the atoms are independent samples of two laws. No atom is then paired
            with itself, so that the value and its gradient are on average those of the laws. The
            value may be negative. With unequal weights a small bias remains.

    >>> import mtt
    >>> mu, nu = mtt.Measure([[0], [2]]), mtt.Measure([[1], [3]])
    >>> mtt.energy_distance(mu, nu).item(), mtt.energy_distance(mu, nu, unbiased=True).item()
    (1.0, -1.0)
    """
    check_pair(mu, nu)
    if mu.dim > 1:
        larger = max(mu, nu, key=lambda rho: rho.size)  # which is paired with itself
        warn_if_pairs_are_slow("energy_distance", larger, larger, passes=4)
    return _energy_distance(*padded_pair(mu, nu), bool(unbiased))


@unrounded
def self_pairing_bias(mu: Measure) -> Scalar:
    """What `unbiased=True` takes off the energy distance on account of μ."""
    x, a, _, _, unit, _ = Pair.of(mu, mu).with_headroom()
    return unit * _bias(x, a)


@functools.partial(quick_if_small, static_argnums=2)
@unrounded
def _energy_distance(mu: Measure, nu: Measure, unbiased: bool) -> Scalar:
    pair = Pair.of(mu, nu).with_headroom()
    if mu.dim == 1:
        return pair.unit * _on_a_line(pair, unbiased)
    path = _Path.through(jax.lax.stop_gradient(pair))
    if not unbiased:
        # Beside the very largest floats, let the far squares overflow and not the near underflow.
        unit = jnp.minimum(power_of_two(path.cost / _SHORTEST), 1)
        pair = pair._replace(x=pair.x / unit, y=pair.y / unit, unit=pair.unit * unit)
        path = path._replace(z=path.z / unit)
    value = _along(path, jax.lax.stop_gradient(pair), unbiased)
    # No term of the definition's derivative in the points grows with a distance.
    return pair.unit * with_derivative_of(value, _by_definition(pair, unbiased))


def _on_a_line(pair: Pair, unbiased: bool) -> Scalar:
    """Here the second form is 2 ∫ (F − G)², which takes the time of a sort."""
    z, a, b = _united(pair)
    energy = _over_gaps(z, lambda order: 2 * net_masses(a[order], b[order]) ** 2)
    if unbiased:
        return energy - _bias(pair.x, pair.a) - _bias(pair.y, pair.b)
    return energy


def _over_gaps(z: Points, heights: Callable[[Int[Array, " n"]], Rows]) -> Scalar:
    """The integral over a line of a step function, which has `heights(order)` after each atom."""

    def towards(places: Rows) -> Scalar:
        order = jnp.argsort(places)
        return jnp.diff(places[order]) @ heights(order)[:-1]

    # From both ends, so that in the gradient atoms at one place do not push each other apart.
    return jax.vmap(towards)(jnp.stack([z[:, 0], -z[:, 0]])).mean()


def _united(pair: Pair) -> tuple[Points, Rows, Rows]:
    """The atoms of both measures, and their weights in each."""
    a = jnp.r_[pair.a, jnp.zeros_like(pair.b)]
    b = jnp.r_[jnp.zeros_like(pair.a), pair.b]
    return jnp.r_[pair.x, pair.y], a, b


class _Path(NamedTuple):
    """The atoms of both measures in a row, with their weights in each, and the flows Sₖ."""

    z: Points
    a: Rows
    b: Rows
    flows: Rows  # from each atom to the next, and 0 from the last

    @staticmethod
    def through(pair: Pair) -> "_Path":
        """In their order along an oblique line, on which far clusters do not overlap."""
        z, a, b = _united(pair)
        z = jnp.where((a + b == 0)[:, None], heaviest(z, a + b), z)
        line = np.random.default_rng(0).normal(size=z.shape[1])
        order = jnp.lexsort(projected(z, jnp.asarray(line, z.dtype)).T[::-1])
        z, a, b = z[order], a[order], b[order]
        return _Path(z, a, b, net_masses(a, b))

    @property
    def ends(self) -> Points:
        """zₖ₊₁, at which the step from zₖ ends. The last step stays where it is."""
        return jnp.r_[self.z[1:], self.z[-1:]]

    @property
    def cost(self) -> Scalar:
        """Of transport along the path, which bounds the energy."""
        return jnp.abs(self.flows) @ jnp.abs(self.ends - self.z).sum(1)


def _along(path: _Path, pair: Pair, unbiased: bool) -> Scalar:
    """The value, by the second form."""
    z, a, b, flows = path
    starts, ends = z.T, path.ends.T

    def u(point: Float[Array, " d"]) -> Scalar:
        # |w| − |v| = (|w|² − |v|²) / (|w| + |v|), where the numerator need not cancel.
        sums = jnp.sqrt(costs_from(point, starts)) + jnp.sqrt(costs_from(point, ends))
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
    """|w|² − |v|² = ⟨w − v, w + v⟩, for v = start − point and w = end − point."""
    steps = ends - starts

    def add(k: int, total: Rows) -> Rows:
        return total + steps[k] * ((ends[k] - point[k]) + (starts[k] - point[k]))

    return jax.lax.fori_loop(0, len(point), add, jnp.zeros_like(starts[0]), unroll=16)


def _by_definition(pair: Pair, unbiased: bool) -> Scalar:
    x, a, y, b, _, _ = pair
    between = _mean_distance(x, a, y, b)
    within_mu = _mean_distance(x, a, x, a)
    within_nu = _mean_distance(y, b, y, b)
    if unbiased:
        return 2 * between - within_mu / _unlike_pairs(a) - within_nu / _unlike_pairs(b)
    return 2 * between - within_mu - within_nu


def _mean_distance(x: Points, a: Rows, y: Points, b: Columns) -> Scalar:
    """Σᵢⱼ aᵢ bⱼ |xᵢ − yⱼ|."""

    def from_point(point: Float[Array, " d"]) -> Scalar:
        return (b * power(costs_from(point, y.T), 0.5)).sum()

    return (a * in_blocks(from_point, BLOCK // len(y), x)).sum()


def _bias(x: Points, a: Rows) -> Scalar:
    """What E|x − x′| lacks because it pairs each atom with itself."""

    def straddling_pairs(order: Int[Array, " n"]) -> Rows:
        """2 F (1 − F)."""
        above = jnp.append(a[order][:0:-1].cumsum()[::-1], 0)
        return 2 * a[order].cumsum() * above

    if x.shape[1] == 1:
        within = _over_gaps(x, straddling_pairs)
    else:
        within = _mean_distance(x, a, x, a)
    return within * (a @ a) / _unlike_pairs(a)


def _unlike_pairs(a: Rows) -> Scalar:
    """Σ aᵢ aⱼ over i ≠ j, or 1 for a single atom. As 1 − Σ aᵢ² it would cancel."""
    return positive(2 * (a[1:] * a.cumsum()[:-1]).sum())
