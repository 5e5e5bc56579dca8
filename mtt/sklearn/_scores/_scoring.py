"""Scores each method's predictions, and sets them side by side."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import log_softmax
from sklearn.metrics import roc_auc_score

from mtt._util import dense
from mtt.measure import Indices, Ragged
from mtt.sklearn._data._examples import Examples
from mtt.sklearn._maps._moved import Moved, components_of
from mtt.sklearn._maps._reduction import Reduction
from mtt.sklearn._scores._comparison import Comparison
from mtt.sklearn._scores._effects import (
    EFFECT_CORRELATION,
    FEWEST_COLUMNS,
    effect_correlation,
    most_changed,
    predicted_effect,
    true_effect,
)
from mtt.sklearn._scores._populations import (
    MOST_ATOMS,
    MOST_TRANSPORTED,
    as_scored,
    column_spread_ratios,
    distances,
    halves,
    spread_ratio,
)
from mtt.sklearn._scores._verdict import (
    BLEND,
    TRANSFORMER,
    Errors,
    distance_for,
    judged,
    mean_interval,
)

# In the user's units: measures, or else a row of numbers or of logits for each label or atom.
Predictions = Ragged | list[Moved] | np.ndarray

_COLUMN_SPREADS = 0.5, 2
_SPREAD_GROUPS = 50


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
        return _compare_measures(examples, loss, predicted, notes, shares or {}, reduction)

    def score(y: Predictions) -> Score:
        assert isinstance(y, np.ndarray)
        if examples.schema.classes is None:
            return _of_numbers(examples, loss, y)
        return _of_classes(examples, y, np.zeros(examples.count, int) if folds is None else folds)

    return _judged(examples, {name: score(y) for name, y in predicted.items()}, notes, shares or {})


def _judged(
    examples: Examples, scores: dict[str, Score], notes: list[str], shares: dict[str, float]
) -> Comparison:
    figures = {method: score.figures for method, score in scores.items()}
    weights = examples.weights / examples.weights.mean()
    errors = {
        method: {name: weights * each for name, each in score.errors.items()}
        for method, score in scores.items()
    }
    verdict, reasons = judged(errors, examples.families, figures[TRANSFORMER].get("spread"))
    return Comparison(figures, examples.count, [*reasons, *notes], verdict, {}, shares)


def _compare_measures(
    examples: Examples,
    loss: str,
    predicted: dict[str, Predictions],
    notes: list[str],
    shares: dict[str, float],
    reduction: Reduction | None,
) -> Comparison:
    targets = (
        examples.y.dense() if reduction is None else components_of(reduction, examples.y)
    ).ragged()
    measures = {method: as_scored(y, reduction) for method, y in predicted.items()}
    each = {method: distances(y, targets) for method, y in measures.items()}
    if examples.inputs.dim >= FEWEST_COLUMNS:
        for method, y in predicted.items():
            each[method][EFFECT_CORRELATION] = _effect_correlations(examples, y)

    def score(each: Errors, ours: Ragged, true: Ragged) -> Score:
        means = {
            x: float(np.average(values, weights=examples.weights)) for x, values in each.items()
        }
        deciding = distance_for(true.dim, loss)
        return Score(means | {"spread": spread_ratio(ours, true)}, {deciding: each[deciding]})

    used = measures.get(BLEND, measures[TRANSFORMER])
    on_columns = (
        _on_columns(examples, used, targets)
        if reduction is None
        else _on_many_columns(examples, predicted[BLEND])
    )
    notes = [*notes, *on_columns, *_on_subsamples(used, targets)]
    scores = {method: score(each[method], y, targets) for method, y in measures.items()}
    two_samples = halves(targets)
    return replace(
        _judged(examples, scores, notes, shares),
        floor=score(distances(*two_samples), *two_samples).figures if two_samples else {},
        by_group={
            name: {method: {x: float(own[x][i]) for x in own} for method, own in each.items()}
            for i, name in enumerate(examples.y.titles)
        },
        intervals=_intervals(examples, each) if examples.family_count > 1 else {},
    )


def _effect_correlations(
    examples: Examples, predicted: Predictions
) -> Float[np.ndarray, " groups"]:
    assert not isinstance(predicted, np.ndarray)
    inputs, groups = examples.inputs, range(examples.count)
    pairs = (
        (predicted_effect(inputs, predicted, i), true_effect(inputs, examples.y, i)) for i in groups
    )
    return np.array([effect_correlation(*pair) for pair in pairs])


def _intervals(examples: Examples, each: dict[str, Errors]) -> dict[str, dict[str, list[float]]]:
    weights = examples.weights / examples.weights.mean()

    def interval(values: np.ndarray) -> list[float]:
        mean = np.mean(weights * values)
        return list(mean_interval(mean + weights * (values - mean), examples.families)[1:])

    return {method: {x: interval(own[x]) for x in own} for method, own in each.items()}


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


def _on_many_columns(examples: Examples, predicted: Predictions) -> list[str]:
    """The components leave out each column's own noise, which a treatment may change too."""
    assert isinstance(predicted, list)
    ours = true = 0.0
    for i in range(0, examples.count, math.ceil(examples.count / _SPREAD_GROUPS)):
        columns = most_changed(true_effect(examples.inputs, examples.y, i))
        x, weights = examples.y.groups[i]
        true += _total_deviation(dense(x[:, columns]), weights)
        ours += _total_deviation(predicted[i].columns(columns), predicted[i].atoms.weights)
    return [
        "The distances and the spread are measured in the principal components. In the columns "
        f"that change most, the predictions have {ours / (true or 1):.2f} times the true spread."
    ]


def _total_deviation(x: np.ndarray, weights: np.ndarray) -> float:
    return float(np.sqrt(weights @ (x - weights @ x) ** 2).sum())


def _on_subsamples(predicted: Ragged, targets: Ragged) -> list[str]:
    largest = max(targets.live_sizes.max(), predicted.live_sizes.max())
    if targets.dim == 1 or largest <= MOST_TRANSPORTED:
        return []
    return [
        f"W1 and W2 are between subsamples of at most {MOST_TRANSPORTED:,} atoms, and the energy "
        f"distance of at most {MOST_ATOMS:,}. That alone keeps W1 and W2 above 0."
    ]
