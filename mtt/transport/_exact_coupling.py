"""The coupling that solves the linear program, on the host in float64."""

import dataclasses
from typing import final

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mtt._jax.precision import unrounded
from mtt._util.blocks import BLOCK, in_blocks
from mtt._util.checks import float_array
from mtt.measure import Measure
from mtt.transport._costs import distances_from
from mtt.transport._coupling import Coupling, Potentials, balanced, on_points
from mtt.transport._exact import check_solvable, live_atoms, simplex, weights_rounding
from mtt.transport._ground import Cost, Ground, Point, Squared, prepared

Table = Float[np.ndarray, "n m"]
Weights = Float[np.ndarray, " _"]


@final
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


def exact_coupling(mu: Measure, nu: Measure, cost: Cost | None) -> Exact:
    """Solve by the network simplex."""
    check_solvable(mu, nu)
    sources = Measure(*live_atoms(mu, "mu"))
    live_atoms(nu, "nu")
    rounding = weights_rounding(mu, nu)
    with jax.enable_x64():
        mu = mu.with_points(np.asarray(mu.points, np.float64))  # and so all of both
        ground, mu, nu = prepared(mu, nu, cost)
        a, b = np.asarray(mu.weights), np.asarray(nu.weights)
        plan, potentials, spent = _solve(ground, mu, nu, rounding)
        shares = jnp.asarray(plan[a > 0]) / plan[a > 0].sum(1, keepdims=True)
        images = jax.vmap(ground.image, (0, 0, None))(mu.points[a > 0], shares, nu.points)
    return Exact(plan, balanced(*potentials, a, b), spent, sources, np.asarray(images))


def _solve(
    ground: Ground, mu: Measure, nu: Measure, rounding: float
) -> tuple[Table, Potentials, np.float64]:
    from scipy.spatial.distance import cdist

    a, b = np.asarray(mu.weights), np.asarray(nu.weights)
    live = np.ix_(a > 0, b > 0)
    if isinstance(ground, Squared):
        costs = cdist(mu.points, nu.points, "sqeuclidean")
        core = cdist(*ground.shifted(mu.points, nu.points), "sqeuclidean")
    else:
        costs = core = np.asarray(ground.matrix(mu, nu).cost)
    # The simplex resolves costs as shares of the largest, so take off what decides nothing.
    reduced = core[live] - core[live].min(1, keepdims=True)
    column_least = reduced.min(0)
    optimum = simplex(reduced - column_least, a[a > 0], b[b > 0], 1, rounding)
    plan = np.zeros(costs.shape)
    i, j, mass = optimum.plan
    plan[np.flatnonzero(a)[i], np.flatnonzero(b)[j]] = mass

    # The c-transforms reach the dead atoms too.
    f = (core[:, b > 0] - (optimum.unit * optimum.g + column_least)).min(1)
    g = (core[a > 0] - f[a > 0, None]).min(0)
    f = (core - g).min(1)
    _restore_lost_atoms(plan, core - f[:, None] - g, a, b)
    row, column = map(np.asarray, ground.sides(mu.points, nu.points))
    scale = float(ground.unit) ** 2
    return plan, Potentials(scale * f + row, scale * g + column), (plan * costs).sum()


def _restore_lost_atoms(plan: Table, slack: Table, a: Weights, b: Weights) -> None:
    """The simplex may round away a very light atom. Its mass goes where the potentials say."""
    for rows, gaps, own, other in ((plan, slack, a, b), (plan.T, slack.T, b, a)):
        lost = np.flatnonzero((own > 0) & ~rows.any(1))
        partners = np.where(other > 0, gaps[lost], np.inf).argmin(1)
        rows[lost, partners] = own[lost]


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
