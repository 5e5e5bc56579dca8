"""W_p and its gradient from an optimal plan, on the host in float64."""

from typing import TYPE_CHECKING, NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from mtt._util import AnyArray
from mtt.measure import ORDINARY, Measure, saturation
from mtt.transport._exact._rounding import (
    RepairedPlan,
    mean_length,
    powers,
    real_moves,
    solve_and_repair,
)
from mtt.transport._exact._simplex import (
    LazyMatrix,
    SparsePlan,
    Weights,
    c_transform,
    restricted,
    squared_distances,
    transposed,
)

if TYPE_CHECKING:
    from scipy.sparse import coo_matrix

Points = Float[np.ndarray, "atoms d"]
Gradient = tuple[Points, Weights, Points, Weights]  # in x, a, y and b

_SOLVERS_ROUNDING = 1e-13
_HEADROOM = 490  # binary digits above 1, which lets squares use the whole range of float64


class HostMeasure(NamedTuple):
    """A measure in NumPy and float64. Its weights sum to 1, and were rounded to `dtype`."""

    points: Points
    weights: Weights
    dtype: np.dtype

    @staticmethod
    def of(points: AnyArray, weights: AnyArray) -> "HostMeasure":
        """Copy a measure's arrays to the host."""
        masses = np.asarray(weights, np.float64)
        # The last digits of narrower weights are too much mass to forgive.
        dtype = jnp.promote_types(weights.dtype, np.float32)
        return HostMeasure(np.asarray(points, np.float64), masses / (masses.sum() or 1), dtype)

    @property
    def rounding(self) -> float:
        """The relative precision of the weights: a sum S of them errs by this times S(1 − S)."""
        return max(2 * float(np.finfo(self.dtype).eps), _SOLVERS_ROUNDING)

    @property
    def is_live(self) -> Bool[np.ndarray, " atoms"]:
        """Whether each atom has mass."""
        return self.weights != 0

    @property
    def is_valid(self) -> bool:
        """Whether the measure has positive mass, and finite live points."""
        points, weights, _ = self.live()
        return bool(weights.size and np.isfinite(points).all() and (weights > 0).all())

    def live(self) -> "HostMeasure":
        """Return the measure without its dead atoms."""
        return HostMeasure(self.points[self.is_live], self.weights[self.is_live], self.dtype)


def checked_on_host(mu: Measure, name: str) -> HostMeasure:
    """Copy a measure to the host, and raise a `ValueError` if it is not valid."""
    cloud = HostMeasure.of(mu.points, mu.weights)
    if not cloud.is_valid:
        raise ValueError(
            f"{name} must have finite live points and positive mass, got {mu}. "
            "If a model made it, that model has diverged."
        )
    return cloud


def exact_distance(mu: HostMeasure, nu: HostMeasure, p: float) -> np.float64:
    """Return W_p, by sorting on a line and otherwise by the simplex. Invalid input gives NaN."""
    if not (mu.is_valid and nu.is_valid):
        return np.float64(np.nan)
    mu, nu, exponent = in_safe_units(mu.live(), nu.live())
    if mu.points.shape[1] == 1:
        distance = _by_sorting(mu, nu, p)
    else:
        distance = np.sqrt(_by_simplex(mu, nu, p).length)
    return np.ldexp(np.float64(distance), exponent)


def exact_distance_and_gradient(
    mu: HostMeasure, nu: HostMeasure, p: float
) -> tuple[np.float64, Gradient]:
    """Return W_p, and its gradient in the points and the weights."""
    arrays = mu.points, mu.weights, nu.points, nu.weights
    if not (mu.is_valid and nu.is_valid):
        return np.float64(np.nan), cast(Gradient, tuple(np.nan * array for array in arrays))
    mu, nu, exponent = in_safe_units(mu, nu)
    best = _by_simplex(mu.live(), nu.live(), p)
    distance = np.ldexp(np.sqrt(best.length), exponent)
    if distance == 0:  # the least value, at which 0 is a subgradient
        return np.float64(0), cast(Gradient, tuple(map(np.zeros_like, arrays)))

    in_x, in_y = _gradient_in_points(mu, nu, with_dead_atoms(best.plan, mu, nu), best.length, p)
    # W_p^p = ∫ f dμ + ∫ g dν, where the costs are in units of best.unit^(p / 2).
    costs = powers(squared_distances(mu.points, nu.points), best.unit, p / 2)
    f, g = extended_potentials(costs, best.g, mu, nu)
    slope = distance / p * (best.unit / best.length) ** (p / 2)
    in_a, in_b = _gradient_in_weights(f, slope, mu), _gradient_in_weights(g, slope, nu)
    return distance, (in_x, in_a, in_y, in_b)


def in_safe_units(mu: HostMeasure, nu: HostMeasure) -> tuple[HostMeasure, HostMeasure, int]:
    """Return both measures divided by 2^exponent, so that no square overflows, and the exponent.

    They are not shifted, because a shift by a far atom would round the other atoms together.
    """
    largest_live = max(np.abs(rho.live().points).max() for rho in (mu, nu))

    def sanitised(rho: HostMeasure) -> Points:
        """Move only the far dead atoms, as the derivative in a weight depends on the place."""
        is_ordinary = (np.abs(rho.points) / ORDINARY <= max(largest_live, 1)).all(1, keepdims=True)
        return np.where(is_ordinary, rho.points, rho.points[rho.weights.argmax()])

    x, y = sanitised(mu), sanitised(nu)
    exponent = int(np.frexp(max(np.abs(x).max(), np.abs(y).max()))[1]) - _HEADROOM
    x, y = np.ldexp(x, -exponent), np.ldexp(y, -exponent)
    return mu._replace(points=x), nu._replace(points=y), exponent


def with_dead_atoms(plan: SparsePlan, mu: HostMeasure, nu: HostMeasure) -> SparsePlan:
    """Renumber a plan between the live atoms by their indices among all atoms."""
    return SparsePlan(
        np.flatnonzero(mu.is_live)[plan.i], np.flatnonzero(nu.is_live)[plan.j], plan.mass
    )


def extended_potentials(
    costs: LazyMatrix, live_g: Weights, mu: HostMeasure, nu: HostMeasure
) -> tuple[Weights, Weights]:
    """Extend g to f and g at all atoms, dead ones included, by c-transforms."""
    rows, columns = np.arange(len(mu.weights)), np.arange(len(nu.weights))
    f = c_transform(restricted(costs, rows, columns[nu.is_live]), live_g, len(rows))
    from_live = restricted(costs, rows[mu.is_live], columns)
    g = c_transform(transposed(from_live), f[mu.is_live], len(columns))
    return f, g


def _by_simplex(mu: HostMeasure, nu: HostMeasure, p: float) -> RepairedPlan:
    """Solve for the cost |x − y|^p. The lengths are squared distances, so the result's is W_p²."""
    both = np.concatenate([mu.points, nu.points])
    diagonal = float((np.ptp(both, axis=0) ** 2).sum())
    squares = squared_distances(mu.points, nu.points)
    rounding = max(mu.rounding, nu.rounding)
    return solve_and_repair(squares, diagonal, mu.weights, nu.weights, p / 2, rounding)


def _by_sorting(mu: HostMeasure, nu: HostMeasure, p: float) -> float:
    """Return W_p on a line, without the moves that only the rounding of the weights explains."""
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
    mu: HostMeasure, nu: HostMeasure, plan: SparsePlan, squared_distance: float, p: float
) -> tuple[Points, Points]:
    """Add up the forces: each move pulls on both its ends with mass · (length / W_p)^(p − 1)."""
    steps = (mu.points[plan.i] - nu.points[plan.j]) / np.sqrt(squared_distance)
    lengths = np.linalg.norm(steps, axis=1, keepdims=True)
    directions = steps / np.where(lengths > 0, lengths, 1)
    forces = plan.mass[:, None] * lengths ** (p - 1) * directions
    in_x, in_y = np.zeros_like(mu.points), np.zeros_like(nu.points)
    np.add.at(in_x, plan.i, forces)
    np.add.at(in_y, plan.j, -forces)
    return in_x, in_y


def _gradient_in_weights(potential: Weights, slope: float, mu: HostMeasure) -> Weights:
    """Centre the potential, as the total mass is fixed. At a far dead atom the result saturates."""
    bound = saturation(mu.dtype)
    with np.errstate(over="ignore"):
        return (slope * (potential - mu.weights @ potential)).clip(-bound, bound)
