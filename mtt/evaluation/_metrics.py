"""The metrics of predictions against targets, in float64 on the host."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from mtt.evaluation._outcome import Guesses, Measures, Rows
from mtt.measure import Measure
from mtt.transport import has_pot, wasserstein

Metrics = dict[str, float]
Errors = Float[np.ndarray, " count"]

_COVERAGES = 68, 95  # per cent, of the central intervals
_MOST_FOR_OTT = 512  # atoms; above this the linear program is the quicker, while it fits
_MOST_FOR_EXACT = 4096
_BUDGET = 2**30  # entries in the cost matrices of all the large pairs together


class Outcomes(NamedTuple):
    """Predictions beside their targets, for all the examples.

    Rows are those of the live queries. Their weights sum to 1, and give each example an equal part.
    """

    rows: Rows | Guesses | None
    pairs: list[Measures]
    on_domain: Rows | None
    atoms: Int[np.ndarray, " examples"]  # the live ones of each context


class Transport(NamedTuple):
    """The metrics, why any are left out, and the best distance known for each pair solved."""

    metrics: Metrics
    omitted: dict[str, str]
    distances: Errors
    for_ott: Sequence[Measures] = ()  # whose exact figure is known, and whose figure by ott is not


class Figures(NamedTuple):
    """The metrics at one size. ott's takes seconds to compile, so it waits until it is read."""

    ready: Metrics
    for_ott: Sequence[Measures]

    def completed(self, p: float) -> Metrics:
        """All the metrics."""
        if not self.for_ott:
            return self.ready
        by_ott = _by_ott(self.for_ott, p, "wasserstein_ott").metrics
        return self.ready | {name: float(value) for name, value in by_ott.items()}


def unstacked(batch: Measures) -> list[Measures]:
    """Each pair of a batch on the host."""
    count = len(batch.target.points)
    return [jax.tree.map(lambda array, i=i: array[i], batch) for i in range(count)]


def row_metrics(rows: Rows | Guesses) -> tuple[Metrics, Errors]:
    """The metrics, and the error at each query."""
    if isinstance(rows, Guesses):
        return _class_metrics(rows)
    prediction, target, weights = (np.asarray(array, float) for array in rows[:3])
    errors = np.linalg.norm(prediction - target, axis=-1)
    metrics = {"mean_error": float(weights @ errors), "worst_error": float(errors.max())}
    if np.ptp(target, axis=0).any():
        variance = weights @ ((target - weights @ target) ** 2).sum(-1)
        metrics["relative_mse"] = float(weights @ errors**2 / variance)
    if rows.deviation is not None:
        deviation = np.asarray(rows.deviation, float)
        metrics |= _error_bar_metrics(target - prediction, deviation, weights)
    return metrics, errors


def _error_bar_metrics(misses: np.ndarray, deviation: np.ndarray, weights: np.ndarray) -> Metrics:
    """The likelihood is for each query, and the coverage for each of its coordinates."""
    if (deviation <= 0).any():
        raise ValueError(
            f"A predicted deviation is {deviation.min():g}, and each must be positive. "
            "Pass a network's output through jax.nn.softplus, as mtt.ErrorBars does."
        )
    z = misses / deviation
    log_densities = -(z**2 + np.log(2 * np.pi * deviation**2)).sum(-1) / 2
    metrics = {"log_likelihood": weights @ log_densities}
    for percent in _COVERAGES:
        reach = statistics.NormalDist().inv_cdf(0.5 + percent / 200)
        metrics[f"coverage_{percent}"] = weights @ (np.abs(z) <= reach).mean(-1)
    return metrics | {"mean_deviation": weights @ deviation.mean(-1)}


def column_metrics(rows: Rows) -> list[Metrics]:
    """The mean absolute and the root-mean-square error of each coordinate."""
    prediction, target, weights = (np.asarray(array, float) for array in rows[:3])
    columns = np.abs(prediction - target).reshape(len(weights), -1).T
    return [
        {"mean_error": float(weights @ errors), "rms_error": float(np.sqrt(weights @ errors**2))}
        for errors in columns
    ]


def _class_metrics(guesses: Guesses) -> tuple[Metrics, Errors]:
    weights = np.asarray(guesses.weights, float)
    right = np.asarray(guesses.prediction == guesses.target)
    if guesses.cross_entropy is None:
        return {"accuracy": float(weights @ right)}, np.empty(0)
    errors = np.asarray(guesses.cross_entropy, float)
    right = right & ~np.isnan(errors)
    return {"accuracy": float(weights @ right), "cross_entropy": float(weights @ errors)}, errors


def transport_metrics(pairs: list[Measures], p: float, with_ott: bool) -> Transport:
    """W_p between each prediction and its target: exact if that is affordable, and by ott."""
    if not all(_is_finite(mu) for pair in pairs for mu in pair):
        return Transport({}, {"wasserstein": "some predictions are not finite"}, np.empty(0))
    size = max(mu.size for pair in pairs for mu in pair)
    if pairs[0].target.dim == 1:
        size = 0  # a line only needs a sort
    if size > _MOST_FOR_EXACT:
        return _by_ott_alone(pairs, p, f"the exact value is slow above {_MOST_FOR_EXACT} atoms")
    if not has_pot():
        return _by_ott_alone(pairs, p, "the exact value needs POT, which is not installed")

    exact = np.array([wasserstein(mu, nu, p, exact=True) for mu, nu in pairs])
    metrics = {"wasserstein": exact.mean(), "worst_wasserstein": exact.max()}
    if not with_ott:
        return Transport(metrics, {}, exact)
    if size > _MOST_FOR_OTT:
        omitted = {"wasserstein_ott": f"it is slow above {_MOST_FOR_OTT} atoms"}
        return Transport(metrics, omitted, exact)
    return Transport(metrics, {}, exact, for_ott=pairs)


def _is_finite(mu: Measure) -> bool:
    live = np.asarray(mu.weights) != 0
    return bool(np.isfinite(mu.points[live]).all() and np.isfinite(mu.weights).all())


def _by_ott_alone(pairs: list[Measures], p: float, cause: str) -> Transport:
    """Sinkhorn alone, on as many pairs as the budget allows. A mean over fewer has its own name."""
    entries = np.cumsum([mu.size * nu.size for mu, nu in pairs])
    count = max(int(np.searchsorted(entries, _BUDGET, "right")), 1)
    omitted = {"wasserstein": cause}
    name = "wasserstein_ott"
    if count < len(pairs):
        name = "partial_wasserstein_ott"
        omitted["wasserstein_ott"] = f"it is slow, so {name} takes the first {count}"
    return _by_ott(pairs[:count], p, name)._replace(omitted=omitted)


def _by_ott(pairs: Sequence[Measures], p: float, name: str) -> Transport:
    solved = [wasserstein(mu, nu, p, exact=False, return_converged=True) for mu, nu in pairs]
    distances = np.array([value for value, _ in solved])
    metrics = {name: distances.mean()}
    failures = sum(not converged for _, converged in solved)
    if failures:
        metrics["ott_unconverged"] = failures
    return Transport(metrics, {}, distances)
