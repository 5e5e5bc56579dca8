"""Turns a batch of outcomes into figures, on the host."""

import functools
from typing import Any

import jax
import numpy as np

from mtt.evaluation._outcome import Guesses, Measures, Rows
from mtt.measure import Measure
from mtt.measure._measure import sanitised
from mtt.transport import wasserstein

Figures = dict[str, Any]

_MOST_FOR_OTT = 512  # atoms; above this the linear program is the quicker, while it fits
_MOST_FOR_EXACT = 4096
_BUDGET = 2**30  # entries in the cost matrices of all the large pairs together


def row_figures(rows: Rows | Guesses) -> tuple[Figures, np.ndarray]:
    """The figures, and the error at each live query.

    Means weigh the measures equally, and the queries of each by their weights.
    """
    prediction, target = np.asarray(rows.prediction, float), np.asarray(rows.target, float)
    weights = np.asarray(rows.weights, float) / len(target)
    if isinstance(rows, Guesses):
        errors = np.asarray(rows.cross_entropy, float)
        right = (prediction == target) & ~np.isnan(errors)
        figures = {"accuracy": np.vdot(weights, right), "cross_entropy": np.vdot(weights, errors)}
        return figures, errors[weights > 0]
    errors = np.linalg.norm(prediction - target, axis=-1)
    figures = {"mean_error": np.vdot(weights, errors), "worst_error": errors.max()}
    if np.ptp(target, axis=(0, 1)).any():
        mean = np.einsum("cm,cmd->d", weights, target)
        variance = np.vdot(weights, ((target - mean) ** 2).sum(-1))
        figures["relative_mse"] = np.vdot(weights, errors**2) / variance
    return figures, errors[weights > 0]


@functools.partial(jax.jit, static_argnums=1)
def _by_ott(pairs: Measures, p: float) -> Any:
    return jax.lax.map(lambda pair: wasserstein(pair[0], pair[1], p, return_converged=True), pairs)


def transport_figures(
    pairs: Measures, p: float
) -> tuple[Figures, dict[str, str], np.ndarray | None]:
    """The figures, why any are left out, and the best distance known for each pair solved."""
    size = 0 if pairs.target.dim == 1 else max(mu.size for mu in pairs)  # a line only needs a sort
    host: list[Measure] = jax.tree.map(np.asarray, [sanitised(mu) for mu in pairs])
    if not all(np.isfinite(mu.points).all() and np.isfinite(mu.weights).all() for mu in host):
        return {}, {"wasserstein": "some predictions are not finite"}, None
    if size > _MOST_FOR_EXACT:
        return _large_figures(pairs, p)

    exact = np.array([wasserstein(mu, nu, p, exact=True) for mu, nu in zip(*host, strict=True)])  # pyright: ignore
    figures = {"wasserstein": exact.mean(), "worst_wasserstein": exact.max()}
    if size > _MOST_FOR_OTT:
        return figures, {"wasserstein_ott": f"it is slow above {_MOST_FOR_OTT} atoms"}, exact
    return figures | _ott_figures(pairs, p, "wasserstein_ott")[0], {}, exact


def _large_figures(pairs: Measures, p: float) -> tuple[Figures, dict[str, str], np.ndarray]:
    """Sinkhorn alone, on as many pairs as the budget allows. A mean over fewer has its own name."""
    count = max(_BUDGET // (pairs.prediction.size * pairs.target.size), 1)
    omitted = {"wasserstein": f"the exact value is slow above {_MOST_FOR_EXACT} atoms"}
    if count >= pairs.target.batch_shape[0]:
        figures, values = _ott_figures(pairs, p, "wasserstein_ott")
        return figures, omitted, values
    first = Measures(*(mu[:count] for mu in pairs))
    figures, values = _ott_figures(first, p, "partial_wasserstein_ott")
    omitted["wasserstein_ott"] = f"it is slow, so partial_wasserstein_ott takes the first {count}"
    return figures, omitted, values


def _ott_figures(pairs: Measures, p: float, name: str) -> tuple[Figures, np.ndarray]:
    values, converged = map(np.asarray, _by_ott(pairs, p))
    failures = {} if converged.all() else {"ott_unconverged": (~converged).sum()}
    return {name: values.mean()} | failures, values
