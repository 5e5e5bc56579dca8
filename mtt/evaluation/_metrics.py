"""Averages the scores of predictions into metrics, in float64 on the host."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from mtt._util import AnyArray
from mtt.evaluation._outcome import MeasurePair, Rows
from mtt.evaluation._places import in_flat_space
from mtt.evaluation._prediction import is_float
from mtt.measure import Geometry, Measure
from mtt.transport import has_pot, wasserstein

Metrics = dict[str, float]
Errors = Float[np.ndarray, " count"]

_MOST_FOR_OTT = 512  # atoms; above this the exact solver is the quicker, while its matrix fits
_MOST_FOR_EXACT = 4096
_BUDGET = 2**30  # entries in the cost matrices of all the large pairs together


class Scores(NamedTuple):
    """What is kept of a prediction at each query. All its logits might not fit in memory."""

    estimate: Shaped[AnyArray, "m *d_out"]
    target: Shaped[AnyArray, "m *d_out"]
    weights: Float[AnyArray, " m"]
    metrics: OrderedDict[str, Shaped[AnyArray, " m"]]  # JAX would sort the keys of a plain dict

    @classmethod
    def of(cls, rows: Rows) -> "Scores":
        """Ask a prediction for its estimate and its own metrics."""
        prediction, target, weights = rows
        metrics = OrderedDict(
            (name, rows.each(values, f"metrics(y)[{name!r}]"))
            for name, values in prediction.metrics(target).items()
        )
        return cls(prediction.estimate(), target, weights, metrics)

    @property
    def are_classes(self) -> bool:
        """Whether the estimates are classes, and not numbers."""
        return not is_float(self.estimate)


class Results(NamedTuple):
    """What was predicted for all the examples, beside the targets.

    The rows are those of the live queries. Their weights sum to 1, equally over the examples.
    """

    scores: Scores | None
    pairs: list[MeasurePair]
    on_domain: Scores | None
    atoms: Int[np.ndarray, " examples"]  # the number of live atoms in each context
    rows: Int[np.ndarray, " examples"] | None = None  # the number of rows that each has in `scores`


class TransportMetrics(NamedTuple):
    """The Wasserstein metrics, why any are left out, and the distance of each pair solved."""

    metrics: Metrics
    omitted: dict[str, str]
    distances: Errors
    for_ott: Sequence[MeasurePair] = ()  # the pairs that ott is to solve later, if anyone asks


class LazyMetrics(NamedTuple):
    """The metrics at one size. ott's takes seconds to compile, so it waits until it is read."""

    ready: Metrics
    for_ott: Sequence[MeasurePair]

    def completed(self, p: float) -> Metrics:
        """Return all the metrics."""
        if not self.for_ott:
            return self.ready
        by_ott = _by_ott(self.for_ott, p, Geometry(), "wasserstein_ott").metrics
        return self.ready | {name: float(value) for name, value in by_ott.items()}


def row_metrics(scores: Scores) -> tuple[Metrics, Errors]:
    """Return the metrics, and the error at each query, which for classes is the cross-entropy."""
    weights = np.asarray(scores.weights, float)
    own = {name: np.asarray(values, float) for name, values in scores.metrics.items()}
    means = {name: float(weights @ values) for name, values in own.items()}
    if scores.are_classes:
        accuracy = float(weights @ np.asarray(scores.estimate == scores.target))
        return {"accuracy": accuracy} | means, own.get("cross_entropy", np.empty(0))

    estimate, target = _as_columns(scores)
    errors = np.linalg.norm(estimate - target, axis=-1)
    metrics = {"mean_error": float(weights @ errors), "worst_error": float(errors.max())}
    if np.ptp(target, axis=0).any():
        variance = weights @ ((target - weights @ target) ** 2).sum(-1)
        metrics["relative_mse"] = float(weights @ errors**2 / variance)
    return metrics | means, errors


def mean_relative_l2(scores: Scores, rows: Int[np.ndarray, " examples"]) -> float | None:
    """Return the mean over the examples of ‖û − u‖ / ‖u‖, or `None` if a target is all zeros."""
    estimate, target = _as_columns(scores)
    example = np.repeat(np.arange(len(rows)), rows)
    errors, sizes = (
        np.bincount(example, np.asarray(scores.weights, float) * np.square(values).sum(1))
        for values in (estimate - target, target)
    )
    return float(np.sqrt(errors / sizes).mean()) if sizes.all() else None


def column_metrics(scores: Scores) -> list[Metrics]:
    """Return the mean absolute and the root-mean-square error of each coordinate."""
    estimate, target = _as_columns(scores)
    weights = np.asarray(scores.weights, float)
    return [
        {"mean_error": float(weights @ errors), "rms_error": float(np.sqrt(weights @ errors**2))}
        for errors in np.abs(estimate - target).T
    ]


def _as_columns(scores: Scores) -> list[Float[np.ndarray, "m columns"]]:
    """Return the estimates and the targets as tables of float64."""
    return [np.asarray(x, float).reshape(len(x), -1) for x in (scores.estimate, scores.target)]


def transport_metrics(
    pairs: list[MeasurePair], p: float, with_ott: bool, geometry: Geometry
) -> TransportMetrics:
    """Compute W_p between the places of each prediction and its target, and with their features."""
    if not all(_is_finite(mu) for pair in pairs for mu in pair):
        return TransportMetrics({}, {"wasserstein": "some predictions are not finite"}, np.empty(0))
    found = _distances(pairs, p, with_ott and geometry == Geometry(), geometry)
    dim = pairs[0].target.dim
    if geometry.place_dim(dim) == dim or "wasserstein" not in found.metrics:
        return found
    whole = [wasserstein(*in_flat_space(geometry, *pair), p, exact=True) for pair in pairs]
    return found._replace(metrics=found.metrics | {"wasserstein_with_features": np.mean(whole)})


def _distances(
    pairs: list[MeasurePair], p: float, with_ott: bool, geometry: Geometry
) -> TransportMetrics:
    """Compute W_p between the places of each pair, exactly if that is affordable."""
    size = max(mu.size for pair in pairs for mu in pair)
    if pairs[0].target.dim == 1 and not geometry.is_curved:
        size = 0  # a line only needs a sort
    if size > _MOST_FOR_EXACT:
        cause = f"the exact value is slow above {_MOST_FOR_EXACT} atoms"
        return _by_ott_alone(pairs, p, geometry, cause)
    if not has_pot():
        return _by_ott_alone(
            pairs, p, geometry, "the exact value needs POT, which is not installed"
        )

    exact = np.array([wasserstein(*pair, p, exact=True, **vars(geometry)) for pair in pairs])
    metrics = {"wasserstein": exact.mean(), "worst_wasserstein": exact.max()}
    if not with_ott:
        return TransportMetrics(metrics, {}, exact)
    if size > _MOST_FOR_OTT:
        omitted = {"wasserstein_ott": f"it is slow above {_MOST_FOR_OTT} atoms"}
        return TransportMetrics(metrics, omitted, exact)
    return TransportMetrics(metrics, {}, exact, for_ott=pairs)


def _is_finite(mu: Measure) -> bool:
    live = np.asarray(mu.weights) != 0
    return bool(np.isfinite(mu.points[live]).all() and np.isfinite(mu.weights).all())


def _by_ott_alone(
    pairs: list[MeasurePair], p: float, geometry: Geometry, cause: str
) -> TransportMetrics:
    """Run Sinkhorn on as many pairs as the budget allows. A mean over fewer gets its own name."""
    entries = np.cumsum([mu.size * nu.size for mu, nu in pairs])
    count = max(int(np.searchsorted(entries, _BUDGET, "right")), 1)
    omitted = {"wasserstein": cause}
    name = "wasserstein_ott"
    if count < len(pairs):
        name = "partial_wasserstein_ott"
        omitted["wasserstein_ott"] = f"it is slow, so {name} takes the first {count}"
    return _by_ott(pairs[:count], p, geometry, name)._replace(omitted=omitted)


def _by_ott(
    pairs: Sequence[MeasurePair], p: float, geometry: Geometry, name: str
) -> TransportMetrics:
    solved = [
        wasserstein(*pair, p, exact=False, return_converged=True, **vars(geometry))
        for pair in pairs
    ]
    distances = np.array([value for value, _ in solved])
    metrics = {name: distances.mean()}
    failures = sum(not converged for _, converged in solved)
    if failures:
        metrics["ott_unconverged"] = failures
    return TransportMetrics(metrics, {}, distances)
