"""The linear program, solved by POT on the host in float64."""

from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from jaxtyping import Float, Int

from mtt._util.checks import is_traced
from mtt.measure import Measure

if TYPE_CHECKING:  # POT and SciPy are slow to import, so each function imports them when called
    from scipy.sparse import coo_matrix


class _Atoms(NamedTuple):
    points: Float[np.ndarray, "n d"]
    weights: Float[np.ndarray, " n"]


class _Plan(NamedTuple):
    """It moves mass[k] from atom i[k] to atom j[k]."""

    i: Int[np.ndarray, " moves"]
    j: Int[np.ndarray, " moves"]
    mass: Float[np.ndarray, " moves"]


def exact_wasserstein(mu: Measure, nu: Measure, p: float) -> np.float64:
    """W_p, by sorting on a line and otherwise by the network simplex."""
    if is_traced(mu, nu):
        raise ValueError(
            "exact=True runs on the host, so it cannot be used under jit, vmap or grad. "
            "Leave it out there, or call it in a Python loop."
        )
    x, a = _live_atoms(mu, "mu")
    y, b = _live_atoms(nu, "nu")
    origin = x[0]
    x = x - origin
    y = y - origin
    unit = max(np.abs(x).max(), np.abs(y).max()) or 1.0
    source = _Atoms(x / unit, a)
    target = _Atoms(y / unit, b)
    if mu.dim == 1:
        return np.float64(unit * _by_sorting(source, target, p))
    return np.float64(unit * _by_simplex(source, target, p))


def _by_sorting(source: _Atoms, target: _Atoms, p: float) -> float:
    import ot

    sparse = ot.emd_1d(source.points, target.points, source.weights, target.weights, dense=False)
    sparse = cast("coo_matrix", sparse)
    return _mean_distance(_Plan(sparse.row, sparse.col, sparse.data), source, target, p)


def _by_simplex(source: _Atoms, target: _Atoms, p: float) -> float:
    import ot
    from scipy.spatial.distance import cdist

    # The simplex cannot tell apart costs far below the largest. If those turn out to decide the
    # answer, solve again in units of that answer, with the large costs capped.
    distances = cdist(source.points, target.points)
    best = scale = distances.max()
    while best > 0:
        costs = np.minimum(distances / scale, 1e6 ** (1 / p)) ** p
        dense = np.asarray(ot.emd(source.weights, target.weights, costs, numItermax=2**31 - 1))
        i, j = np.nonzero(dense)
        best = min(best, _mean_distance(_Plan(i, j, dense[i, j]), source, target, p))
        if (best / scale) ** p > 1e-6:
            break
        scale = best
    return best


def _mean_distance(plan: _Plan, source: _Atoms, target: _Atoms, p: float) -> float:
    """(Σ Pᵢⱼ |xᵢ − yⱼ|^p)^(1/p)."""
    i, j, mass = plan
    lighter = np.minimum(source.weights[i], target.weights[j])
    real = mass > 1e-13 * lighter  # the rest is the solver's rounding
    distances = np.linalg.norm(source.points[i[real]] - target.points[j[real]], axis=-1)
    longest = distances.max()
    if longest == 0:
        return longest
    return longest * (mass[real] @ (distances / longest) ** p) ** (1 / p)


def _live_atoms(mu: Measure, name: str) -> _Atoms:
    weights = np.asarray(mu.weights, np.float64)
    live = weights != 0
    points = np.asarray(mu.points, np.float64)[live]
    weights = weights[live]
    if not (weights.size and np.isfinite(points).all() and (weights > 0).all()):
        raise ValueError(
            f"{name} must have finite live points and positive mass, got {mu}. "
            "If a model made it, that model has diverged."
        )
    return _Atoms(points, weights / weights.sum())
