"""Scores each method's predictions, and sets them side by side."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mtt.evaluation import evaluate
from mtt.runs._comparison import Comparison
from mtt.runs._data import Data, Targets
from mtt.runs._plan import Plan
from mtt.runs._populations import MOST_ATOMS, distances, halves, spread_ratio
from mtt.runs._predict import decided
from mtt.runs._tasks import one_each
from mtt.runs._verdict import MODEL, Errors, judged
from mtt.tables import Groups
from mtt.tasks import Dataset


class Score(NamedTuple):
    """One method's figures, and each example's errors on those that decide."""

    figures: dict[str, float]
    errors: Errors


def compare(data: Data, plan: Plan, predicted: dict[str, Targets], notes: list[str]) -> Comparison:
    """`predicted` holds the model's predictions, and those of each baseline."""
    scores = {method: _score(data, plan, y) for method, y in predicted.items()}
    figures = {method: score.figures for method, score in scores.items()}
    errors = {method: score.errors for method, score in scores.items()}
    verdict, reasons = judged(errors, data.families, figures[MODEL].get("spread"))
    floor = {}
    if data.question.kind == "measure":
        two_samples = halves(data.y)
        if two_samples is not None:
            floor = _of_measures(*two_samples, plan).figures
        notes = [*notes, *_on_subsamples(data.y, predicted[MODEL], has_floor=bool(floor))]
    return Comparison(figures, len(data.inputs), [*reasons, *notes], verdict, floor)


def _score(data: Data, plan: Plan, predicted: Targets) -> Score:
    if data.question.kind == "measure":
        return _of_measures(predicted, data.y, plan)
    if data.question.classes is None:
        return _of_numbers(data, plan, predicted)
    return _of_classes(data, predicted)


def _of_measures(predicted: Groups, targets: Groups, plan: Plan) -> Score:
    """Above one dimension, W₁ and W₂ between samples reward a prediction that is too narrow."""
    errors = distances(predicted, targets)
    figures = {name: float(each.mean()) for name, each in errors.items()}
    figures["spread"] = spread_ratio(predicted, targets)
    deciding = "energy"
    if targets.dim == 1:
        deciding = {"w1": "W1", "w2": "W2", "sinkhorn": "W2"}.get(plan.loss, deciding)
    return Score(figures, {deciding: errors[deciding]})


def _of_numbers(data: Data, plan: Plan, predicted: np.ndarray) -> Score:
    names = data.question.targets
    report = evaluate(one_each(data, predicted), _held_out(data))
    kind, power = ("absolute", 1) if plan.loss == "absolute" else ("squared", 2)
    misses = _by_group(data, np.abs(predicted - data.y) ** power)
    score = Score({}, {})
    for name, metrics, column in zip(names, report.by_column, misses.T, strict=True):
        of = f" of {name}" if len(names) > 1 else ""
        score.figures["RMSE" + of] = metrics["rms_error"]
        score.figures["MAE" + of] = metrics["mean_error"]
        score.errors[f"{kind} error{of}"] = column
    return score


def _of_classes(data: Data, predicted: np.ndarray) -> Score:
    guesses = decided(data.question, predicted)
    figures = {"accuracy": evaluate(one_each(data, guesses), _held_out(data))["accuracy"]}
    if data.question.kind == "label":
        figures |= _auc(data.y, predicted)
    return Score(figures, {"accuracy": _by_group(data, 1.0 * (guesses != data.y)[:, None])[:, 0]})


def _auc(classes: Int[np.ndarray, " n"], scores: Float[np.ndarray, "n k"]) -> dict[str, float]:
    """Each class against the rest, as a mean. Groups that are all of one class have none."""
    from sklearn.metrics import roc_auc_score

    present = np.unique(classes)
    if len(present) < 2:
        return {}
    areas = [float(roc_auc_score(classes == c, scores[:, c])) for c in present[present >= 0]]
    return {"AUC": float(np.mean(areas))}


def _held_out(data: Data) -> Dataset:
    return Dataset(data.inputs, one_each(data, data.y), holdout="all")


def _by_group(data: Data, errors: np.ndarray) -> Float[np.ndarray, "groups k"]:
    return data.inputs.mean(errors) if data.question.kind == "rows" else errors


def _on_subsamples(targets: Groups, predicted: Groups, has_floor: bool) -> list[str]:
    if targets.dim == 1 or max(targets.live_sizes.max(), predicted.live_sizes.max()) <= MOST_ATOMS:
        return []
    note = f"Distances are between subsamples of at most {MOST_ATOMS:,} atoms."
    if has_floor:
        return [note]
    some = targets.take(np.arange(min(len(targets), 8)))
    floor = distances(some, some)["W2"].mean()
    return [f"{note} That alone puts a target at a W2 of about {floor:.3g} from itself."]
