"""The linear program, solved by POT on the host in float64."""

from typing import Any

import numpy as np

from mtt._util.checks import is_traced
from mtt.measure import Measure


def exact_wasserstein(mu: Measure, nu: Measure, p: float) -> np.float64:
    """W_p, by sorting on a line and otherwise by the network simplex."""
    if is_traced(mu, nu):
        raise ValueError(
            "exact=True runs on the host, so it cannot be used under jit, vmap or grad. "
            "Leave it out there, or call it in a Python loop."
        )
    import ot  # here, because it is slow to import
    from scipy.spatial.distance import cdist

    (x, a), (y, b) = _live_atoms(mu, "mu"), _live_atoms(nu, "nu")
    x, y = x - x[0], y - x[0]
    unit = max(np.abs(x).max(), np.abs(y).max()) or 1.0
    x, y = x / unit, y / unit

    def length(i: np.ndarray, j: np.ndarray, mass: np.ndarray) -> float:
        """The p-mean of the distances that a plan covers."""
        real = mass > 1e-13 * np.minimum(a[i], b[j])  # the rest is the solver's rounding
        gaps = np.linalg.norm(x[i[real]] - y[j[real]], axis=-1)
        return gaps.max() and gaps.max() * (mass[real] @ (gaps / gaps.max()) ** p) ** (1 / p)

    if mu.dim == 1:
        plan: Any = ot.emd_1d(x, y, a, b, dense=False)
        return np.float64(unit * length(plan.row, plan.col, plan.data))

    # The simplex cannot tell apart costs far below the largest. If those turn out to decide the
    # answer, solve again in units of that answer, with the large costs capped.
    distances = cdist(x, y)
    best = scale = distances.max()
    while best > 0:
        costs = np.minimum(distances / scale, 1e6 ** (1 / p)) ** p
        plan = ot.emd(a, b, costs, numItermax=2**31 - 1)
        best = min(best, length(*np.nonzero(plan), plan[plan != 0]))  # pyright: ignore[reportCallIssue]
        if (best / scale) ** p > 1e-6:
            break
        scale = best
    return np.float64(unit * best)


def _live_atoms(mu: Measure, name: str) -> tuple[np.ndarray, np.ndarray]:
    points, weights = np.asarray(mu.points, np.float64), np.asarray(mu.weights, np.float64)
    points, weights = points[weights != 0], weights[weights != 0]
    if not (weights.size and np.isfinite(points).all() and (weights > 0).all()):
        raise ValueError(
            f"{name} must have finite live points and positive mass, got {mu}. "
            "If a model made it, that model has diverged."
        )
    return points, weights / weights.sum()
