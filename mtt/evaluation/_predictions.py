"""Lines up predictions that were made elsewhere with a data set's targets."""

from collections.abc import Sequence

import jax
import numpy as np

from mtt._util import describe, real_array
from mtt.evaluation._metrics import Outcomes
from mtt.evaluation._outcome import Guesses, Measures, Rows
from mtt.measure import Measure, Ragged
from mtt.models import Normal
from mtt.tasks import Dataset, column_of, one_each, rows_of


def are_predictions(value: object) -> bool:
    """Whether this may hold a prediction for each example, and so is no model."""
    kinds = Sequence | np.ndarray | jax.Array | Measure | Ragged
    return isinstance(value, kinds) and not isinstance(value, str) and not callable(value)


def outcomes_of_predictions(
    predictions: object, data: Dataset, rng: np.random.Generator, omitted: dict[str, str]
) -> Outcomes:
    """At the precision in which both were given."""
    examples = data._examples
    atoms = examples.mu.live_sizes[data.test]
    if isinstance(examples.y, Ragged):
        omitted["mean_error"] = "the target is a measure, with no value at a point"
        return Outcomes(None, _pairs(predictions, examples.y, data, rng), None, atoms)
    if not isinstance(examples.y, np.ndarray):
        raise ValueError(f"{data} has no array or measure as its targets, to score predictions on.")
    omitted["wasserstein"] = "predictions of numbers or classes are scored as they are"
    if isinstance(predictions, Sequence) and any(isinstance(p, Normal) for p in predictions):
        return Outcomes(_with_error_bars(predictions, examples.y, data), [], None, atoms)
    return Outcomes(_rows(predictions, examples.y, data), [], None, atoms)


def _pairs(
    predictions: object, targets: Ragged, data: Dataset, rng: np.random.Generator
) -> list[Measures]:
    predicted = column_of(predictions, len(data.test), "predictions")
    if not isinstance(predicted, Ragged) or predicted.dim != targets.dim:
        raise ValueError(
            f"The targets are measures of dimension {targets.dim}, and so must the predictions "
            f"be, got {describe(predictions)}."
        )

    def one(measures: Ragged, index: int) -> Measure:
        size = int(measures.sizes[index])
        draw = measures.sample(np.array([index]), min(size, data._examples.max_atoms or size), rng)
        return jax.tree.map(lambda array: array[0], measures.batch(draw))

    return [Measures(one(predicted, i), one(targets, j)) for i, j in enumerate(data.test)]


def _with_error_bars(normals: Sequence[Normal], targets: np.ndarray, data: Dataset) -> Rows:
    means = _rows([mean for mean, _ in normals], targets, data)
    bars = _rows([np.broadcast_to(bar, np.shape(mean)) for mean, bar in normals], targets, data)
    if isinstance(means, Guesses):
        raise ValueError("Error bars are for numbers, and the targets are classes.")
    return means._replace(deviation=bars.prediction)


def _rows(predictions: object, targets: np.ndarray, data: Dataset) -> Rows | Guesses:
    count = len(data.test)
    if data._examples.form.y_has_rows:
        queries = data._examples.queries
        entries = one_each(predictions, count, "predictions")
        arrays = [np.asarray(real_array(x, f"predictions[{i}]")) for i, x in enumerate(entries)]
        predicted = rows_of(arrays, queries.sizes[data.test], "predictions")
        rows = queries.rows(data.test)
        weights = queries.shares[rows].astype(float) / count
    else:
        predicted = column_of(predictions, count, "predictions")
        rows = data.test
        weights = np.full(count, 1 / count)
    if not isinstance(predicted, np.ndarray):
        raise ValueError(f"The targets are arrays, but the predictions {describe(predictions)}.")

    live = weights > 0
    predicted = predicted.reshape(len(rows), -1)[live]
    target = targets[rows].reshape(len(rows), -1)[live]
    weights = weights[live]
    are_classes = target.dtype.kind in "biu" and target.shape[1] == 1
    if are_classes and predicted.shape[1] > 1:
        return _from_logits(predicted, target[:, 0].astype(int), weights)
    if predicted.shape != target.shape:
        raise ValueError(
            f"Each target has {target.shape[1]} numbers, but each prediction {predicted.shape[1]}."
        )
    if are_classes and predicted.dtype.kind in "biu":
        return Guesses(predicted[:, 0].astype(int), target[:, 0].astype(int), weights, None)
    return Rows(predicted, target, weights)


def _from_logits(logits: np.ndarray, classes: np.ndarray, weights: np.ndarray) -> Guesses:
    if classes.min() < 0 or classes.max() >= logits.shape[1]:
        raise ValueError(
            f"The predictions are logits of {logits.shape[1]} classes, but the targets go from "
            f"{classes.min()} to {classes.max()}. Number the classes from 0."
        )
    return jax.tree.map(np.asarray, Guesses.of(Rows(logits, classes, weights)))._replace(
        weights=weights
    )
