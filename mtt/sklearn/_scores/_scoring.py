"""Scores each method's predictions, and sets them side by side."""

import numpy as np
from jaxtyping import Float, Int
from scipy.special import log_softmax
from sklearn.metrics import roc_auc_score

from mtt.measure import Indices
from mtt.sklearn._data._examples import Examples
from mtt.sklearn._maps._reduction import Reduction
from mtt.sklearn._scores._comparison import Comparison
from mtt.sklearn._scores._judging import Predictions, Score, comparison_of
from mtt.sklearn._scores._measures import compare_measures


def compare(
    examples: Examples,
    loss: str,
    predicted: dict[str, Predictions],
    notes: list[str],
    shares: dict[str, float] | None = None,
    folds: Indices | None = None,
    reduction: Reduction | None = None,
) -> Comparison:
    """Score the predictions of each method, for examples in the user's units.

    Args:
        examples: The examples.
        loss: The name of the loss of training, which chooses the figure that decides.
        predicted: The predictions of "transformer", of each other method, and of any "blend".
        notes: What to print below the verdict.
        shares: Each method's share in the blend.
        folds: For out-of-fold predictions, the fold of each example.
        reduction: The components in which distances between measures are measured, if any.
    """
    if examples.schema.kind == "measure":
        return compare_measures(examples, loss, predicted, notes, shares or {}, reduction)

    def score(y: Predictions) -> Score:
        assert isinstance(y, np.ndarray)
        if examples.schema.classes is None:
            return _of_numbers(examples, loss, y)
        return _of_classes(examples, y, np.zeros(examples.count, int) if folds is None else folds)

    return comparison_of(
        examples, {name: score(y) for name, y in predicted.items()}, notes, shares or {}
    )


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
