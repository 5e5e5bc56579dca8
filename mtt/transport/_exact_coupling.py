"""The coupling that solves the linear program, on the host in float64."""

import dataclasses
from typing import NamedTuple, cast, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mtt._jax import unrounded
from mtt._util import BLOCK, float_array, in_blocks
from mtt.measure import Measure
from mtt.transport._costs import distances_from
from mtt.transport._coupling import Coupling, Potentials, balanced, on_points
from mtt.transport._exact import (
    Cloud,
    Points,
    checked_cloud,
    potentials,
    with_dead_atoms,
    with_headroom,
)
from mtt.transport._ground import Cost, Custom, Ground, Point, prepared
from mtt.transport._optimum import optimum
from mtt.transport._simplex import (
    ALL,
    Atoms,
    Costs,
    Plan,
    Table,
    Weights,
    c_transform,
    restricted,
    row_blocks,
    squared_distances,
    tabulated,
    transposed,
)


@final
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Exact(Coupling):
    """`_sources` and `_images` are the live atoms of μ and where they go."""

    _plan: Table
    _potentials: Potentials
    _cost: np.float64
    _sources: Measure
    _images: Float[np.ndarray, "live d"]

    @property
    def plan(self) -> Table:
        return self._plan

    @property
    def potentials(self) -> Potentials:
        return self._potentials

    @property
    def cost(self) -> Float[np.ndarray, ""]:
        return self._cost  # pyright: ignore[reportReturnType]

    @property
    def epsilon(self) -> Float[np.ndarray, ""]:
        return np.zeros(())

    def map(self, x: ArrayLike) -> Float[Array, "*k d"]:
        images = float_array(self._images, "images")
        return on_points(lambda x: _of_nearest(self._sources, images, x), x, self._sources.dim)

    @property
    def _sizes(self) -> tuple[int, int]:
        n, m = self._plan.shape
        return n, m


class _Solution(NamedTuple):
    plan: Table
    potentials: Potentials
    cost: np.float64
    images: Points  # of the live atoms of μ


def exact_coupling(mu: Measure, nu: Measure, cost: Cost | None) -> Exact:
    """Solve by the network simplex. No `cost` means |x − y|²."""
    source, target = checked_cloud(mu, "mu"), checked_cloud(nu, "nu")
    if cost is None:
        solution = _for_squared_distance(source, target)
    else:
        with jax.enable_x64():
            mu = mu.with_points(source.points)  # and so all of both are in float64
            solution = _for_any_cost(source, target, *prepared(mu, nu, cost))
    f, g = balanced(*solution.potentials, source.weights, target.weights)
    sources = Measure(source.live().points, source.live().weights)
    return Exact(solution.plan, Potentials(f, g), solution.cost, sources, solution.images)


def _for_squared_distance(mu: Cloud, nu: Cloud) -> _Solution:
    # No shift of either measure changes the plan, and a long one would round the costs together.
    mu_anchor, nu_anchor = (_nearest_to_origin(rho.live().points) for rho in (mu, nu))
    near_mu = mu._replace(points=mu.points - mu_anchor)
    near_nu = nu._replace(points=nu.points - nu_anchor)
    near_mu, near_nu, exponent = with_headroom(near_mu, near_nu)
    moves, f, g = _solve(squared_distances(near_mu.points, near_nu.points), mu, nu)

    # |x − y|² = |x′ − y′|² + 2⟨x′, gap⟩ − 2⟨y′, gap⟩ + |gap|², for the shifted points x′ and y′.
    gap = mu_anchor - nu_anchor
    f = np.ldexp(f, 2 * exponent) + 2 * np.ldexp(near_mu.points, exponent) @ gap + gap @ gap
    g = np.ldexp(g, 2 * exponent) - 2 * np.ldexp(near_nu.points, exponent) @ gap
    spent = moves.mass @ ((mu.points[moves.i] - nu.points[moves.j]) ** 2).sum(1)

    shares = moves.mass / np.bincount(moves.i, moves.mass)[moves.i]
    images = np.zeros_like(mu.points)
    np.add.at(images, moves.i, shares[:, None] * nu.points[moves.j])
    return _Solution(_table(moves, mu, nu), Potentials(f, g), spent, images[mu.is_live])


def _nearest_to_origin(points: Points) -> Float[np.ndarray, " d"]:
    """The point of their box by which a shift makes no coordinate grow."""
    return np.clip(0, points.min(0), points.max(0))


def _for_any_cost(
    source: Cloud, target: Cloud, ground: Ground, mu: Measure, nu: Measure
) -> _Solution:
    costs = np.asarray(cast(Custom, ground).matrix(mu, nu).cost)
    moves, f, g = _solve(tabulated(costs), source, target)
    plan = _table(moves, source, target)
    live = source.is_live
    shares = plan[live] / plan[live].sum(1, keepdims=True)
    images = jax.vmap(ground.image, (0, 0, None))(mu.points[live], shares, nu.points)
    spent = np.float64(moves.mass @ costs[moves.i, moves.j])
    return _Solution(plan, Potentials(f, g), spent, np.asarray(images))


def _solve(costs: Costs, mu: Cloud, nu: Cloud) -> tuple[Plan, Weights, Weights]:
    """An optimal plan and its potentials, for costs of either sign between all the atoms."""
    a, b = mu.live().weights, nu.live().weights
    live = restricted(costs, np.flatnonzero(mu.is_live), np.flatnonzero(nu.is_live))
    # The simplex resolves costs as shares of the largest, so take off what decides nothing.
    row_least = c_transform(live, np.zeros_like(b), len(a))
    column_least = c_transform(transposed(live), row_least, len(b))

    def reduced(rows: Atoms | slice, columns: Atoms | slice) -> Table:
        return live(rows, columns) - row_least[rows, None] - column_least[columns]

    largest = max(reduced(rows, ALL).max() for rows in row_blocks(len(a), len(b)))
    best = optimum(reduced, largest, a, b, q=1, rounding=max(mu.rounding, nu.rounding))
    f, g = potentials(costs, best.unit * best.g + column_least, mu, nu)
    f = np.where(mu.is_live, f, c_transform(costs, g, len(f)))  # feasible between dead atoms too
    return with_dead_atoms(best.plan, mu, nu), f, g


def _table(moves: Plan, mu: Cloud, nu: Cloud) -> Table:
    plan = np.zeros((len(mu.weights), len(nu.weights)))
    plan[moves.i, moves.j] = moves.mass
    return plan


@jax.jit
@unrounded
def _of_nearest(sources: Measure, images: Float[Array, "n d"], x: Float[Array, "k d"]) -> Array:
    """The image of the nearest atom. Ties, such as the parts of a split atom, count by mass."""
    coordinates = sources.points.T.astype(jnp.result_type(sources.points, x))

    def image(x: Point) -> Point:
        distances = distances_from(x, coordinates)
        mass = jnp.where(distances == distances.min(), sources.weights, 0)
        return (mass / mass.sum()) @ images

    return in_blocks(image, BLOCK // sources.size, jax.lax.stop_gradient(x))
