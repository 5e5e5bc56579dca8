"""Scores each method's predictions, and sets them side by side."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import log_softmax
from sklearn.metrics import roc_auc_score

from mtt.measure import Indices, Ragged
from mtt.sklearn._data._examples import Examples
from mtt.sklearn._scores._comparison import Comparison
from mtt.sklearn._scores._populations import (
    MOST_ATOMS,
    MOST_TRANSPORTED,
    column_spread_ratios,
    distances,
    halves,
    spread_ratio,
)
from mtt.sklearn._scores._verdict import BLEND, TRANSFORMER, Errors, distance_for, judged

# In the user's units: measures, or else a row of numbers or of logits for each label or atom.
Predictions = Ragged | np.ndarray

_COLUMN_SPREADS = 0.5, 2


class Score(NamedTuple):
    """One method's figures, and each example's errors on those that decide."""

    figures: dict[str, float]
    errors: Errors


def compare(
    examples: Examples,
    loss: str,
    predicted: dict[str, Predictions],
    notes: list[str],
    shares: dict[str, float] | None = None,
    folds: Indices | None = None,
) -> Comparison:
    """Score the predictions of each method, for examples in the user's units.

    Args:
        examples: The examples.
        loss: The name of the loss of training, which chooses the figure that decides.
        predicted: The predictions of "transformer", of each other method, and of any "blend".
        notes: What to print below the verdict.
        shares: Each method's share in the blend.
        folds: For out-of-fold predictions, the fold of each example.
    """
    targets = examples.y.ragged() if examples.schema.kind == "measure" else None

    def score(y: Predictions) -> Score:
        if isinstance(y, Ragged):
            assert targets is not None
            return _of_measures(y, targets, examples.weights, loss)
        if examples.schema.classes is None:
            return _of_numbers(examples, loss, y)
        return _of_classes(examples, y, np.zeros(examples.count, int) if folds is None else folds)

    scores = {method: score(y) for method, y in predicted.items()}
    figures = {method: score.figures for method, score in scores.items()}
    weights = examples.weights / examples.weights.mean()
    errors = {
        method: {name: weights * each for name, each in score.errors.items()}
        for method, score in scores.items()
    }
    verdict, reasons = judged(errors, examples.families, figures[TRANSFORMER].get("spread"))
    floor = {}
    if targets is not None:
        if (two_samples := halves(targets)) is not None:
            floor = _of_measures(*two_samples, examples.weights, loss).figures
        used = predicted.get(BLEND, predicted[TRANSFORMER])
        assert isinstance(used, Ragged)
        notes = [*notes, *_on_columns(examples, used, targets), *_on_subsamples(used, targets)]
    return Comparison(figures, examples.count, [*reasons, *notes], verdict, floor, shares or {})


def _of_measures(predicted: Ragged, targets: Ragged, weights: np.ndarray, loss: str) -> Score:
    errors = distances(predicted, targets)
    figures = {name: float(np.average(each, weights=weights)) for name, each in errors.items()}
    figures["spread"] = spread_ratio(predicted, targets)
    deciding = distance_for(targets.dim, loss)
    return Score(figures, {deciding: errors[deciding]})


def _of_numbers(examples: Examples, loss: str, predicted: np.ndarray) -> Score:
    names, weights = examples.schema.targets, examples.row_weights
    misses = np.where(weights[:, None] > 0, np.abs(predicted - examples.flat_y), 0)
    kind, power = ("absolute", 1) if loss == "absolute" else ("squared", 2)
    by_example = examples.by_example(misses**power)
    score = Score({}, {})
    for name, column, errors in zip(names, misses.T, by_example.T, strict=True):
        of = f" of {name}" if len(names) > 1 else ""
        score.figures["RMSE" + of] = float(np.sqrt(weights @ column**2))
        score.figures["MAE" + of] = float(weights @ column)
        score.errors[f"{kind} error{of}"] = errors
    return score


def _of_classes(examples: Examples, logits: np.ndarray, folds: Indices) -> Score:
    """A class that training never saw is −1. It counts as an error, and has no log loss."""
    y, weights = examples.flat_y, examples.row_weights
    is_wrong = logits.argmax(1) != y
    log_probabilities = log_softmax(logits, 1)
    figures = {"accuracy": float(weights @ ~is_wrong)}
    if examples.schema.kind == "label":
        figures |= _auc(y, log_probabilities, weights, folds)
    of_truth = log_probabilities[np.arange(len(y)), y]
    figures["log loss"] = -float(np.average(of_truth, weights=weights * (y >= 0)))
    return Score(figures, {"accuracy": examples.by_example(1.0 * is_wrong[:, None])[:, 0]})


def _auc(
    classes: Int[np.ndarray, " n"],
    scores: Float[np.ndarray, "n k"],
    weights: Float[np.ndarray, " n"],
    folds: Indices,
) -> dict[str, float]:
    """Return the mean area of each class against the rest, in each fold that has both.

    The scores of two folds come from different models, so they are never ranked together.
    """
    areas = []
    for rows in (folds == fold for fold in np.unique(folds)):
        present = np.unique(classes[rows])
        for c in present[present >= 0] if len(present) > 1 else ():
            areas.append(
                roc_auc_score(classes[rows] == c, scores[rows, c], sample_weight=weights[rows])
            )
    return {"AUC": float(np.mean(areas))} if areas else {}


def _on_columns(examples: Examples, predicted: Ragged, targets: Ragged) -> list[str]:
    """The total spread would hide a column in small units."""
    ratios = column_spread_ratios(predicted, targets)
    low, high = _COLUMN_SPREADS
    return [
        f"In the column {examples.inputs.name_of(j)}, the predictions have {ratios[j]:.2g} times "
        "the true spread."
        for j in np.flatnonzero((ratios < low) | (ratios > high))[:5]
    ]


def _on_subsamples(predicted: Ragged, targets: Ragged) -> list[str]:
    largest = max(targets.live_sizes.max(), predicted.live_sizes.max())
    if targets.dim == 1 or largest <= MOST_TRANSPORTED:
        return []
    return [
        f"W1 and W2 are between subsamples of at most {MOST_TRANSPORTED:,} atoms, and the energy "
        f"distance of at most {MOST_ATOMS:,}. That alone keeps W1 and W2 above 0."
    ]
