"""Scores predictions that another method made for a data set's held-out examples.

All of it runs on the host, so that predictions and targets in float64 keep their precision.
"""

from collections import OrderedDict
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import PyTree

from mtt._util import describe, real_array
from mtt.evaluation._metrics import Results, Scores
from mtt.evaluation._outcome import MeasurePair, as_rows, on_a_torus
from mtt.evaluation._prediction import Prediction, are_classes, is_float
from mtt.measure import Geometry, Measure, Ragged
from mtt.tasks import Dataset, column_of, one_each, rows_of


def are_predictions(value: object) -> bool:
    """Tell whether this may hold a prediction for each example, and so is no model."""
    kinds = Sequence | np.ndarray | jax.Array | Measure | Ragged
    return isinstance(value, kinds) and not isinstance(value, str) and not callable(value)


def results_of_predictions(
    predictions: object,
    data: Dataset,
    rng: np.random.Generator,
    omitted: dict[str, str],
    geometry: Geometry,
) -> Results:
    """Line the predictions up with the targets, and note in `omitted` what cannot be measured."""
    examples = data.examples
    atoms = examples.mu.live_sizes[data.test]
    if isinstance(examples.y, Ragged):
        omitted["mean_error"] = "the target is a measure, with no value at a point"
        return Results(None, measure_pairs(predictions, data, rng), None, atoms)
    if not isinstance(examples.y, np.ndarray):
        raise ValueError(f"{data} has no array or measure as its targets, to score predictions on.")
    omitted["wasserstein"] = "predictions of numbers or classes are scored as they are"
    rows = examples.queries.live_sizes[data.test] if examples.per_query else None
    return Results(_scores(predictions, data, geometry), [], None, atoms, rows)


def measure_pairs(
    predictions: object, data: Dataset, rng: np.random.Generator
) -> list[MeasurePair]:
    """Pair each predicted measure with its held-out target. `max_atoms` subsamples both."""
    targets = data.examples.y
    predicted = column_of(predictions, len(data.test), "predictions")
    if not isinstance(predicted, Ragged) or predicted.dim != targets.dim:
        raise ValueError(
            f"The targets are measures of dimension {targets.dim}, and so must the predictions "
            f"be, got {describe(predictions)}."
        )

    def one(measures: Ragged, index: int) -> Measure:
        size = int(measures.sizes[index])
        draw = measures.sample(np.array([index]), min(size, data.examples.max_atoms or size), rng)
        return jax.tree.map(lambda array: array[0], measures.batch(draw))

    return [MeasurePair(one(predicted, i), one(targets, j)) for i, j in enumerate(data.test)]


def _scores(predictions: object, data: Dataset, geometry: Geometry) -> Scores:
    """Score arrays, or objects of one kind of `Prediction`, at the live queries of all examples."""
    examples, count = data.examples, len(data.test)
    if examples.per_query:
        rows = examples.queries.rows(data.test)
        weights = examples.queries.shares[rows].astype(float) / count
    else:
        rows = data.test
        weights = np.full(count, 1 / count)
    target = examples.y[rows].reshape(len(rows), -1)

    if isinstance(predictions, Sequence) and any(isinstance(p, Prediction) for p in predictions):
        predicted = _joined_predictions(predictions, target, data)
    else:
        predicted = _joined_arrays(predictions, data).reshape(len(rows), -1)
    is_live = weights > 0
    predicted, target, weights = jax.tree.map(lambda x: x[is_live], (predicted, target, weights))

    if isinstance(predicted, np.ndarray):
        _check_widths(predicted, target)
        if predicted.shape[1] == 1 and not is_float(predicted) and not is_float(target):
            return Scores(predicted[:, 0].astype(int), target[:, 0], weights, OrderedDict())
    return Scores.of(on_a_torus(geometry, as_rows(predicted, target, weights)))


def _joined_arrays(predictions: object, data: Dataset) -> np.ndarray:
    """Join an array for each example, with a row for each query if the targets have that."""
    count = len(data.test)
    if data.examples.per_query:
        entries = one_each(predictions, count, "predictions")
        arrays = [np.asarray(real_array(x, f"predictions[{i}]")) for i, x in enumerate(entries)]
        return rows_of(arrays, data.examples.queries.sizes[data.test], "predictions")
    predicted = column_of(predictions, count, "predictions")
    if not isinstance(predicted, np.ndarray):
        raise ValueError(f"The targets are arrays, but the predictions {describe(predictions)}.")
    return predicted


def _joined_predictions(predictions: Sequence[PyTree], target: np.ndarray, data: Dataset) -> PyTree:
    """Join a `Prediction` for each example into one, whose rows match those of the target."""
    examples, count = data.examples, len(data.test)
    sizes = examples.queries.sizes[data.test] if examples.per_query else np.ones(count, int)
    targets = np.split(target, sizes.cumsum()[:-1])

    def as_array(part: object) -> np.ndarray:
        array = np.asarray(real_array(part, "predictions"))
        return array if examples.per_query else array[None]

    aligned = []
    for entry, y in zip(one_each(predictions, count, "predictions"), targets, strict=True):
        entry = jax.tree.map(as_array, entry, is_leaf=lambda part: isinstance(part, list))
        aligned.append(as_rows(entry, y, np.ones(len(y))).prediction)
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *aligned)


def _check_widths(predicted: np.ndarray, target: np.ndarray) -> None:
    """Check that there is a number for each of the target's, or a logit for each class."""
    width = predicted.shape[1]
    if not are_classes(target, width):
        if predicted.shape != target.shape:
            raise ValueError(
                f"Each target has {target.shape[1]} numbers, but each prediction {width}."
            )
    elif target.min() < 0 or target.max() >= width:
        raise ValueError(
            f"The predictions are logits of {width} classes, but the targets go from "
            f"{target.min()} to {target.max()}. Number the classes from 0."
        )
