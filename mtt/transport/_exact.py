"""The linear program, solved by POT on the host in float64."""

import numpy as np

from mtt._checks import is_traced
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
    unit = max(np.abs(x).max(), np.abs(y).max()) or 1.0  # POT's tolerances are absolute
    x, y = x / unit, y / unit
    if mu.dim == 1:
        total = ot.emd2_1d(x, y, a, b, metric="minkowski", p=p)
    else:
        total = ot.emd2(a, b, cdist(x, y) ** p, numItermax=2**31 - 1)
    return np.float64(unit * max(float(total), 0.0) ** (1 / p))  # pyright: ignore[reportArgumentType]


def _live_atoms(mu: Measure, name: str) -> tuple[np.ndarray, np.ndarray]:
    points, weights = np.asarray(mu.points, np.float64), np.asarray(mu.weights, np.float64)
    points, weights = points[weights != 0], weights[weights != 0]
    if not (weights.size and np.isfinite(points).all() and (weights > 0).all()):
        raise ValueError(
            f"{name} must have finite live points and positive mass, got {mu}. "
            "If a model made it, that model has diverged."
        )
    return points, weights / weights.sum()
