"""W_p and its gradient from an optimal plan, on the host in float64."""

import functools
import importlib.util
from typing import TYPE_CHECKING, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from mtt._jax import is_outermost
from mtt._util import AnyArray, MissingExtra
from mtt.measure import ORDINARY, Measure, saturation
from mtt.transport._optimum import (
    Optimum,
    mean_length,
    optimum,
    powers,
    real_moves,
)
from mtt.transport._simplex import (
    Costs,
    Plan,
    Weights,
    c_transform,
    restricted,
    squared_distances,
    transposed,
)

if TYPE_CHECKING:  # POT and SciPy are slow to import, so each function imports them when called
    from scipy.sparse import coo_matrix

Points = Float[np.ndarray, "atoms d"]
Gradient = tuple[Points, Weights, Points, Weights]  # in x, a, y and b

# Of both measures together. The simplex takes about a minute for so many.
_MOST_ATOMS = 2**15
# Sinkhorn has no gradient to offer for large measures, so the simplex may take some minutes.
_MOST_PAIRS_FOR_A_GRADIENT = 2**30
_MOST_ATOMS_FOR_A_GRADIENT = 2**19  # as even against a few atoms, its time is quadratic
_SOLVERS_ROUNDING = 1e-13
_HEADROOM = 490  # binary digits above 1, which lets squares use the whole range of float64


class Cloud(NamedTuple):
    """A measure on the host, in float64. Its weights sum to 1, and are as precise as `dtype`."""

    points: Points
    weights: Weights
    dtype: np.dtype

    @staticmethod
    def of(points: AnyArray, weights: AnyArray) -> "Cloud":
        masses = np.asarray(weights, np.float64)
        # The last digits of narrower weights are too much mass to forgive.
        dtype = jnp.promote_types(weights.dtype, np.float32)
        return Cloud(np.asarray(points, np.float64), masses / (masses.sum() or 1), dtype)

    @property
    def rounding(self) -> float:
        """Rounding changes the mass S on one side of a cut by at most this, times S(1 − S)."""
        return max(2 * float(np.finfo(self.dtype).eps), _SOLVERS_ROUNDING)

    @property
    def is_live(self) -> Bool[np.ndarray, " atoms"]:
        return self.weights != 0

    @property
    def is_valid(self) -> bool:
        """Whether it has positive mass, and finite live points."""
        points, weights, _ = self.live()
        return bool(weights.size and np.isfinite(points).all() and (weights > 0).all())

    def live(self) -> "Cloud":
        """Without its dead atoms."""
        return Cloud(self.points[self.is_live], self.weights[self.is_live], self.dtype)


@functools.cache
def has_pot() -> bool:
    """mtt depends on POT, but a machine with no network may lack it."""
    return importlib.util.find_spec("ot") is not None


def is_affordable(n: int, m: int, with_gradient: bool = False) -> bool:
    """Whether the default may solve exactly between measures of n and m atoms."""
    if with_gradient:
        fits = n * m <= _MOST_PAIRS_FOR_A_GRADIENT and n + m <= _MOST_ATOMS_FOR_A_GRADIENT
    else:
        fits = n + m <= _MOST_ATOMS
    return fits and has_pot()


def is_plain_call(mu: Measure, nu: Measure) -> bool:
    """Whether no transformation of JAX is under way, and this process holds all the atoms."""
    arrays = [x for x in jax.tree.leaves((mu, nu)) if isinstance(x, jax.Array)]
    return is_outermost() and all(x.is_fully_addressable for x in arrays)


def check_pot() -> None:
    """Refuse `exact=True` without the library that it needs."""
    if not has_pot():
        raise MissingExtra("exact=True needs POT. Leave it out, or run: pip install pot")


def checked_cloud(mu: Measure, name: str) -> Cloud:
    """The measure on the host, unless it has no distance from another."""
    cloud = Cloud.of(mu.points, mu.weights)
    if not cloud.is_valid:
        raise ValueError(
            f"{name} must have finite live points and positive mass, got {mu}. "
            "If a model made it, that model has diverged."
        )
    return cloud


def exact_distance(mu: Cloud, nu: Cloud, p: float) -> np.float64:
    """W_p, by sorting on a line and otherwise by the network simplex."""
    if not (mu.is_valid and nu.is_valid):
        return np.float64(np.nan)
    mu, nu, exponent = with_headroom(mu.live(), nu.live())
    if mu.points.shape[1] == 1:
        distance = _by_sorting(mu, nu, p)
    else:
        distance = np.sqrt(_by_simplex(mu, nu, p).length)
    return np.ldexp(np.float64(distance), exponent)


def exact_distance_and_gradient(mu: Cloud, nu: Cloud, p: float) -> tuple[np.float64, Gradient]:
    """W_p, and its gradient in the points and the weights."""
    arrays = mu.points, mu.weights, nu.points, nu.weights
    if not (mu.is_valid and nu.is_valid):
        return np.float64(np.nan), cast(Gradient, tuple(np.nan * array for array in arrays))
    mu, nu, exponent = with_headroom(mu, nu)
    best = _by_simplex(mu.live(), nu.live(), p)
    distance = np.ldexp(np.sqrt(best.length), exponent)
    if distance == 0:  # the least value, at which 0 is a subgradient
        return np.float64(0), cast(Gradient, tuple(map(np.zeros_like, arrays)))

    in_x, in_y = _gradient_in_points(mu, nu, with_dead_atoms(best.plan, mu, nu), best.length, p)
    # W_p^p = ∫ f dμ + ∫ g dν, where the costs are in units of best.unit^(p / 2).
    costs = powers(squared_distances(mu.points, nu.points), best.unit, p / 2)
    f, g = potentials(costs, best.g, mu, nu)
    slope = distance / p * (best.unit / best.length) ** (p / 2)
    in_a, in_b = _gradient_in_weights(f, slope, mu), _gradient_in_weights(g, slope, nu)
    return distance, (in_x, in_a, in_y, in_b)


def with_headroom(mu: Cloud, nu: Cloud) -> tuple[Cloud, Cloud, int]:
    """Both measures divided by 2^exponent, and that exponent.

    Only the scale changes, and exactly: a shift by a far atom would round the rest together.
    """
    largest_live = max(np.abs(rho.live().points).max() for rho in (mu, nu))

    def sanitised(rho: Cloud) -> Points:
        """An ordinary dead atom stays, as the derivative in its weight depends on its place."""
        is_ordinary = (np.abs(rho.points) / ORDINARY <= max(largest_live, 1)).all(1, keepdims=True)
        return np.where(is_ordinary, rho.points, rho.points[rho.weights.argmax()])

    x, y = sanitised(mu), sanitised(nu)
    exponent = int(np.frexp(max(np.abs(x).max(), np.abs(y).max()))[1]) - _HEADROOM
    x, y = np.ldexp(x, -exponent), np.ldexp(y, -exponent)
    return mu._replace(points=x), nu._replace(points=y), exponent


def with_dead_atoms(plan: Plan, mu: Cloud, nu: Cloud) -> Plan:
    """A plan between the live atoms, with these numbered as they are among all."""
    return Plan(np.flatnonzero(mu.is_live)[plan.i], np.flatnonzero(nu.is_live)[plan.j], plan.mass)


def potentials(costs: Costs, live_g: Weights, mu: Cloud, nu: Cloud) -> tuple[Weights, Weights]:
    """f and g at all the atoms, by c-transforms. Those of dead atoms are as large as can be."""
    rows, columns = np.arange(len(mu.weights)), np.arange(len(nu.weights))
    f = c_transform(restricted(costs, rows, columns[nu.is_live]), live_g, len(rows))
    from_live = restricted(costs, rows[mu.is_live], columns)
    g = c_transform(transposed(from_live), f[mu.is_live], len(columns))
    return f, g


def _by_simplex(mu: Cloud, nu: Cloud, p: float) -> Optimum:
    """Its length is W_p²."""
    both = np.concatenate([mu.points, nu.points])
    diagonal = float((np.ptp(both, axis=0) ** 2).sum())
    squares = squared_distances(mu.points, nu.points)
    rounding = max(mu.rounding, nu.rounding)
    return optimum(squares, diagonal, mu.weights, nu.weights, p / 2, rounding)


def _by_sorting(mu: Cloud, nu: Cloud, p: float) -> float:
    import ot

    sparse = ot.emd_1d(mu.points, nu.points, mu.weights, nu.weights, dense=False)
    sparse = cast("coo_matrix", sparse)
    x, y = mu.points[sparse.row, 0], nu.points[sparse.col, 0]
    order = np.lexsort((y, x))
    mass = sparse.data[order]
    distances = np.abs(x - y)[order]
    below = mass.cumsum()
    above = mass[::-1].cumsum()[::-1]
    real = real_moves(mass, distances, noise=max(mu.rounding, nu.rounding) * below * above)
    return mean_length(mass[real], distances[real], p)


def _gradient_in_points(
    mu: Cloud, nu: Cloud, plan: Plan, squared_distance: float, p: float
) -> tuple[Points, Points]:
    """Each move pulls its two ends together, with the force mass · (length / W_p)^(p − 1)."""
    steps = (mu.points[plan.i] - nu.points[plan.j]) / np.sqrt(squared_distance)
    lengths = np.linalg.norm(steps, axis=1, keepdims=True)
    directions = steps / np.where(lengths > 0, lengths, 1)
    forces = plan.mass[:, None] * lengths ** (p - 1) * directions
    in_x, in_y = np.zeros_like(mu.points), np.zeros_like(nu.points)
    np.add.at(in_x, plan.i, forces)
    np.add.at(in_y, plan.j, -forces)
    return in_x, in_y


def _gradient_in_weights(potential: Weights, slope: float, mu: Cloud) -> Weights:
    """Only changes that keep the mass count. At a far dead atom, the gradient saturates."""
    bound = saturation(mu.dtype)
    with np.errstate(over="ignore"):
        return (slope * (potential - mu.weights @ potential)).clip(-bound, bound)
