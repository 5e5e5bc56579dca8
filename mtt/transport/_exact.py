"""The linear program, solved by POT on the host in float64."""

import importlib.util
from typing import TYPE_CHECKING, NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from mtt._util.checks import is_traced
from mtt._util.extras import MissingExtra
from mtt.measure import Measure

if TYPE_CHECKING:  # POT and SciPy are slow to import, so each function imports them when called
    from scipy.sparse import coo_matrix

Moves = Float[np.ndarray, " moves"]
Weights = Float[np.ndarray, " atoms"]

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


class Optimum(NamedTuple):
    """The potential g is that of the costs (length / unit)^p."""

    value: float
    plan: _Plan
    g: Weights
    unit: float


def exact_wasserstein(mu: Measure, nu: Measure, p: float) -> np.float64:
    """W_p, by sorting on a line and otherwise by the network simplex."""
    check_solvable(mu, nu)
    x, a = live_atoms(mu, "mu")
    y, b = live_atoms(nu, "nu")
    # Only the scale changes, and exactly: a shift by a far atom would round the rest together.
    _, exponent = np.frexp(max(np.abs(x).max(), np.abs(y).max()))
    exponent -= _HEADROOM
    source = _Atoms(np.ldexp(x, -exponent), a)
    target = _Atoms(np.ldexp(y, -exponent), b)
    solve = _by_sorting if mu.dim == 1 else _by_simplex
    return np.ldexp(np.float64(solve(source, target, p, weights_rounding(mu, nu))), exponent)


def check_solvable(mu: Measure, nu: Measure) -> None:
    """Refuse measures that the host cannot read."""
    if is_traced(mu, nu):
        raise ValueError(
            "exact=True runs on the host, so it cannot be used under jit, vmap or grad. "
            "Leave it out there, or call it in a Python loop."
        )
    if not has_pot():
        raise MissingExtra("exact=True needs POT. Leave it out, or run: pip install pot")


def has_pot() -> bool:
    """mtt depends on POT, but a machine with no network may lack it."""
    return importlib.util.find_spec("ot") is not None


def weights_rounding(mu: Measure, nu: Measure) -> float:
    """Rounding changes the mass S on one side of a cut by at most this, times S(1 − S)."""
    last_digit = max(float(jnp.finfo(rho.weights.dtype).eps) for rho in (mu, nu))
    return max(2 * last_digit, _SOLVERS_ROUNDING)


def _by_sorting(source: _Atoms, target: _Atoms, p: float, rounding: float) -> float:
    import ot

    sparse = ot.emd_1d(source.points, target.points, source.weights, target.weights, dense=False)
    sparse = cast("coo_matrix", sparse)
    order = np.lexsort((target.points[sparse.col, 0], source.points[sparse.row, 0]))
    plan = _Plan(sparse.row[order], sparse.col[order], sparse.data[order])
    below = plan.mass.cumsum()
    above = plan.mass[::-1].cumsum()[::-1]
    distances = np.abs(source.points[plan.i, 0] - target.points[plan.j, 0])
    counted = _counted(plan, distances, noise=rounding * below * above)
    return _mean_length(plan.mass[counted], distances[counted], p)


def _by_simplex(source: _Atoms, target: _Atoms, p: float, rounding: float) -> float:
    from scipy.spatial.distance import cdist

    distances = cdist(source.points, target.points)
    return simplex(distances, source.weights, target.weights, p, rounding).value


def simplex(
    lengths: Float[np.ndarray, "n m"], a: Weights, b: Weights, p: float, rounding: float
) -> Optimum:
    """The least (Σ Pᵢⱼ lengthᵢⱼ^p)^(1/p), between positive weights."""
    import ot

    def solve(unit: float) -> Optimum:
        costs = np.minimum(lengths / unit, 1e6 ** (1 / p)) ** p
        dense, duals = cast(
            "tuple[np.ndarray, dict[str, np.ndarray]]",
            ot.emd(a, b, costs, numItermax=2**31 - 1, log=True),
        )
        i, j = np.nonzero(dense)
        plan = _Plan(i, j, dense[i, j])
        side = _lighter_sides(plan, a, b)
        counted = _counted(plan, lengths[i, j], noise=rounding * side * (1 - side))
        plan = _Plan(*(array[counted] for array in plan))
        return Optimum(_mean_length(plan.mass, lengths[plan.i, plan.j], p), plan, duals["v"], unit)

    # The simplex cannot tell apart costs far below the largest. If those turn out to decide the
    # answer, solve again in units of that answer, with the large costs capped.
    unit = lengths.max() or 1
    best = solve(unit)
    while best.value > 0 and (best.value / unit) ** p <= 1e-6:
        unit = best.value
        best = min(solve(unit), best, key=lambda optimum: optimum.value)
    return best


def _lighter_sides(plan: _Plan, a: Weights, b: Weights) -> Moves:
    """The moves of a plan form a forest. Each cuts its tree in two: this is the lighter's mass."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import breadth_first_order, connected_components

    weights = np.concatenate([a, b]) / 2
    i = plan.i
    j = plan.j + len(a)
    forest = coo_array((np.ones(len(i)), (i, j)), shape=(len(weights),) * 2).tocsr()
    _, trees = connected_components(forest, directed=False)
    below = weights.copy()  # each atom, with all that hang from it
    for root in np.unique(trees, return_index=True)[1]:
        atoms, parents = breadth_first_order(forest, root, directed=False)
        for atom in atoms[:0:-1]:
            below[parents[atom]] += below[atom]
    cut_off = np.minimum(below[i], below[j])
    return np.minimum(cut_off, np.bincount(trees, weights)[trees[i]] - cut_off)


def _counted(plan: _Plan, lengths: Moves, noise: Moves) -> Bool[np.ndarray, " moves"]:
    """A move of less mass than its `noise` may be rounding."""
    # Rounding that crosses a gap which no real move crosses would outweigh all of those.
    return lengths <= lengths[plan.mass > noise].max()


def _mean_length(mass: Moves, lengths: Moves, p: float) -> float:
    """(Σ mass · length^p)^(1/p)."""
    longest = lengths.max()
    if longest == 0:
        return longest
    return longest * (mass @ (lengths / longest) ** p) ** (1 / p)


def live_atoms(mu: Measure, name: str) -> _Atoms:
    """In float64, and checked."""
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
