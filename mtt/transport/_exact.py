"""The linear program, solved by POT on the host in float64."""

from typing import TYPE_CHECKING, NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from mtt._util.checks import is_traced
from mtt.measure import Measure

if TYPE_CHECKING:  # POT and SciPy are slow to import, so each function imports them when called
    from scipy.sparse import coo_matrix

Moves = Float[np.ndarray, " moves"]

_HEADROOM = 490  # binary digits above 1, which lets squares use the whole range of float64
_SOLVERS_ROUNDING = 1e-13


class _Atoms(NamedTuple):
    points: Float[np.ndarray, "n d"]
    weights: Float[np.ndarray, " n"]


class _Plan(NamedTuple):
    """It moves mass[k] from atom i[k] to atom j[k]."""

    i: Int[np.ndarray, " moves"]
    j: Int[np.ndarray, " moves"]
    mass: Moves


def exact_wasserstein(mu: Measure, nu: Measure, p: float) -> np.float64:
    """W_p, by sorting on a line and otherwise by the network simplex."""
    if is_traced(mu, nu):
        raise ValueError(
            "exact=True runs on the host, so it cannot be used under jit, vmap or grad. "
            "Leave it out there, or call it in a Python loop."
        )
    x, a = _live_atoms(mu, "mu")
    y, b = _live_atoms(nu, "nu")
    # Only the scale changes, and exactly: a shift by a far atom would round the rest together.
    _, exponent = np.frexp(max(np.abs(x).max(), np.abs(y).max()))
    exponent -= _HEADROOM
    source = _Atoms(np.ldexp(x, -exponent), a)
    target = _Atoms(np.ldexp(y, -exponent), b)
    # Rounding the weights changes the mass S on one side of a cut by at most this, times S(1 − S).
    last_digit = max(float(jnp.finfo(rho.weights.dtype).eps) for rho in (mu, nu))
    rounding = max(2 * last_digit, _SOLVERS_ROUNDING)
    solve = _by_sorting if mu.dim == 1 else _by_simplex
    return np.ldexp(np.float64(solve(source, target, p, rounding)), exponent)


def _by_sorting(source: _Atoms, target: _Atoms, p: float, rounding: float) -> float:
    import ot

    sparse = ot.emd_1d(source.points, target.points, source.weights, target.weights, dense=False)
    sparse = cast("coo_matrix", sparse)
    order = np.lexsort((target.points[sparse.col, 0], source.points[sparse.row, 0]))
    plan = _Plan(sparse.row[order], sparse.col[order], sparse.data[order])
    below = plan.mass.cumsum()
    above = plan.mass[::-1].cumsum()[::-1]
    return _mean_distance(plan, source, target, p, rounding * below * above)


def _by_simplex(source: _Atoms, target: _Atoms, p: float, rounding: float) -> float:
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
        plan = _Plan(i, j, dense[i, j])
        side = _lighter_sides(plan, source, target)
        noise = rounding * side * (1 - side)
        best = min(best, _mean_distance(plan, source, target, p, noise))
        if (best / scale) ** p > 1e-6:
            break
        scale = best
    return best


def _lighter_sides(plan: _Plan, source: _Atoms, target: _Atoms) -> Moves:
    """The moves of a plan form a forest. Each cuts its tree in two: this is the lighter's mass."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import breadth_first_order, connected_components

    weights = np.concatenate([source.weights, target.weights]) / 2
    i = plan.i
    j = plan.j + len(source.weights)
    forest = coo_array((np.ones(len(i)), (i, j)), shape=(len(weights),) * 2).tocsr()
    _, trees = connected_components(forest, directed=False)
    below = weights.copy()  # each atom, with all that hang from it
    for root in np.unique(trees, return_index=True)[1]:
        atoms, parents = breadth_first_order(forest, root, directed=False)
        for atom in atoms[:0:-1]:
            below[parents[atom]] += below[atom]
    cut_off = np.minimum(below[i], below[j])
    return np.minimum(cut_off, np.bincount(trees, weights)[trees[i]] - cut_off)


def _mean_distance(plan: _Plan, source: _Atoms, target: _Atoms, p: float, noise: Moves) -> float:
    """(Σ Pᵢⱼ |xᵢ − yⱼ|^p)^(1/p), where a move of less mass than its `noise` may be rounding."""
    i, j, mass = plan
    distances = np.linalg.norm(source.points[i] - target.points[j], axis=-1)
    # Rounding that crosses a gap which no real move crosses would outweigh all of those.
    longest = distances[mass > noise].max()
    if longest == 0:
        return longest
    counted = distances <= longest
    return longest * (mass[counted] @ (distances[counted] / longest) ** p) ** (1 / p)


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
