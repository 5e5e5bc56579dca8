"""The exact coupling, which solves the linear program on the host in float64."""

import dataclasses
from typing import cast, final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mtt._jax import highest_precision
from mtt._util import BLOCK, float_array, in_blocks
from mtt.measure import Measure
from mtt.transport._costs import CostFunction, Point, distances_from
from mtt.transport._coupling import Coupling, Potentials, apply_to_points, balanced
from mtt.transport._exact._distance import (
    HostMeasure,
    Points,
    checked_on_host,
    extended_potentials,
    in_safe_units,
    with_dead_atoms,
)
from mtt.transport._exact._rounding import solve_and_repair
from mtt.transport._exact._simplex import (
    ALL,
    Indices,
    LazyMatrix,
    Matrix,
    SparsePlan,
    Weights,
    c_transform,
    restricted,
    row_blocks,
    squared_distances,
    stored,
    transposed,
)
from mtt.transport._ground_cost import ground_cost
from mtt.transport._sinkhorn._cost_matrix import StoredCosts


@final
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class ExactCoupling(Coupling):
    """A coupling at ε = 0. `_sources` holds the live atoms of μ, and `_images` where they go."""

    _plan: Matrix
    _potentials: Potentials
    _cost: np.float64
    _sources: Measure
    _images: Float[np.ndarray, "live d"]

    @property
    def plan(self) -> Matrix:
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
        return apply_to_points(
            lambda x: _image_of_nearest(self._sources, images, x), x, self._sources.dim
        )

    @property
    def _sizes(self) -> tuple[int, int]:
        n, m = self._plan.shape
        return n, m


def exact_coupling(mu: Measure, nu: Measure, cost: CostFunction | None) -> ExactCoupling:
    """Solve by the network simplex. A `cost` of `None` means |x − y|²."""
    source, target = checked_on_host(mu, "mu"), checked_on_host(nu, "nu")
    if cost is None:
        return _for_squared_distance(source, target)
    with jax.enable_x64():
        # With float64 points, `ground_cost` casts both measures to float64.
        ground, mu, nu = ground_cost(mu.with_points(source.points), nu, cost)
        costs = np.asarray(cast(StoredCosts, ground.matrix(mu, nu)).cost)
        moves, f, g = _solve(stored(costs), source, target)
        plan = _dense(moves, source, target)
        live = source.is_live
        shares = plan[live] / plan[live].sum(1, keepdims=True)
        images = jax.vmap(ground.barycentre, (0, 0, None))(mu.points[live], shares, nu.points)
    plan_cost = np.float64(moves.mass @ costs[moves.i, moves.j])
    potentials = balanced(f, g, source.weights, target.weights)
    return ExactCoupling(plan, potentials, plan_cost, _live_atoms(source), np.asarray(images))


def _for_squared_distance(mu: HostMeasure, nu: HostMeasure) -> ExactCoupling:
    """Solve for the cost |x − y|², in NumPy alone."""
    # No shift of either measure changes the plan, and a long one would round the costs together.
    mu_anchor, nu_anchor = (_nearest_to_origin(rho.live().points) for rho in (mu, nu))
    near_mu = mu._replace(points=mu.points - mu_anchor)
    near_nu = nu._replace(points=nu.points - nu_anchor)
    near_mu, near_nu, exponent = in_safe_units(near_mu, near_nu)
    moves, f, g = _solve(squared_distances(near_mu.points, near_nu.points), mu, nu)

    # |x − y|² = |x′ − y′|² + 2⟨x′, gap⟩ − 2⟨y′, gap⟩ + |gap|², for the shifted points x′ and y′.
    gap = mu_anchor - nu_anchor
    f = np.ldexp(f, 2 * exponent) + 2 * np.ldexp(near_mu.points, exponent) @ gap + gap @ gap
    g = np.ldexp(g, 2 * exponent) - 2 * np.ldexp(near_nu.points, exponent) @ gap
    potentials = balanced(f, g, mu.weights, nu.weights)
    plan_cost = moves.mass @ ((mu.points[moves.i] - nu.points[moves.j]) ** 2).sum(1)

    shares = moves.mass / np.bincount(moves.i, moves.mass)[moves.i]
    images = np.zeros_like(mu.points)
    np.add.at(images, moves.i, shares[:, None] * nu.points[moves.j])
    plan = _dense(moves, mu, nu)
    return ExactCoupling(plan, potentials, plan_cost, _live_atoms(mu), images[mu.is_live])


def _live_atoms(mu: HostMeasure) -> Measure:
    points, weights, _ = mu.live()
    return Measure(points, weights)


def _nearest_to_origin(points: Points) -> Float[np.ndarray, " d"]:
    """Return the point nearest to 0 in the points' box. A shift by it makes no coordinate grow."""
    return np.clip(0, points.min(0), points.max(0))


def _solve(
    costs: LazyMatrix, mu: HostMeasure, nu: HostMeasure
) -> tuple[SparsePlan, Weights, Weights]:
    """Return an optimal plan and its potentials at all atoms, for costs of either sign."""
    a, b = mu.live().weights, nu.live().weights
    live = restricted(costs, np.flatnonzero(mu.is_live), np.flatnonzero(nu.is_live))
    # The simplex resolves costs as shares of the largest, so take off what decides nothing.
    row_least = c_transform(live, np.zeros_like(b), len(a))
    column_least = c_transform(transposed(live), row_least, len(b))

    def reduced(rows: Indices | slice, columns: Indices | slice) -> Matrix:
        return live(rows, columns) - row_least[rows, None] - column_least[columns]

    largest = max(reduced(rows, ALL).max() for rows in row_blocks(len(a), len(b)))
    best = solve_and_repair(reduced, largest, a, b, q=1, rounding=max(mu.rounding, nu.rounding))
    f, g = extended_potentials(costs, best.unit * best.g + column_least, mu, nu)
    f = np.where(mu.is_live, f, c_transform(costs, g, len(f)))  # feasible between dead atoms too
    return with_dead_atoms(best.plan, mu, nu), f, g


def _dense(moves: SparsePlan, mu: HostMeasure, nu: HostMeasure) -> Matrix:
    """Return the plan as an n × m matrix."""
    plan = np.zeros((len(mu.weights), len(nu.weights)))
    plan[moves.i, moves.j] = moves.mass
    return plan


@jax.jit
@highest_precision
def _image_of_nearest(
    sources: Measure, images: Float[Array, "n d"], x: Float[Array, "k d"]
) -> Array:
    """Return the image of the atom nearest to each x. Atoms that tie are averaged by mass."""
    coordinates = sources.points.T.astype(jnp.result_type(sources.points, x))

    def image(x: Point) -> Point:
        distances = distances_from(x, coordinates)
        mass = jnp.where(distances == distances.min(), sources.weights, 0)
        return (mass / mass.sum()) @ images

    return in_blocks(image, BLOCK // sources.size, jax.lax.stop_gradient(x))
