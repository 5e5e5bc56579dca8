"""Simple predictors, fitted to the training groups, for a model to beat."""

import dataclasses

import numpy as np

from mtt.runs._data import Data, Targets
from mtt.runs._features import (
    covariates,
    group_features,
    histograms,
    kernel_features,
    row_features,
    scaled,
    shared_grid,
)
from mtt.runs._kernel_machine import Fitted, embeddings_to_try, fit_machine, machine
from mtt.runs._plan import Plan
from mtt.runs._question import Question, one_hot
from mtt.runs._shifts import fit_shifts, shifted
from mtt.tables import Groups

_MOST_EXAMPLES = 50_000  # for ridge regression
_MOST_ENTRIES = 2 * 10**7  # in its features and targets
_MOST_SUPPORTS = 2000  # examples, for the baselines that keep them
_POOLED_ATOMS = 1024
_POOLED = "pooled "  # marks the shifts that pass over the conditions that are numbers


def fit_baselines(train: Data, plan: Plan) -> Fitted:
    """The arrays that `baselines` predicts from."""
    question, inputs = train.question, train.inputs
    rng = np.random.default_rng(0)
    fitted = {}
    grid = None if question.kind == "rows" else shared_grid(inputs, train.y)
    if grid is not None:
        fitted["grid"] = grid
    width = len(question.classes or ()) + len(fitted.get("grid", ())) + 3 * inputs.dim
    most = min(_MOST_EXAMPLES, _MOST_ENTRIES // (width + train.given.shape[1]))
    order = rng.permutation(len(inputs))
    if question.kind == "measure":
        return fitted | _for_measures(train.take(order[:most]), plan, fitted, rng)

    if question.classes is None:
        fitted["constant"] = train.weights @ train.y
    else:
        fitted["constant"] = np.bincount(train.y, train.weights, len(question.classes))
    if question.kind == "label":
        return fitted | _for_labels(train.take(order[:most]), plan, fitted, rng)
    rows = rng.permutation(np.flatnonzero(inputs.shares))[:most]
    features = row_features(inputs, train.given, plan, rows)
    weights = inputs.shares[rows] / inputs.shares[rows].mean()
    return fitted | _ridge(features, _as_numbers(question, train.y[rows]), weights)


def _for_labels(train: Data, plan: Plan, fitted: Fitted, rng: np.random.Generator) -> Fitted:
    wanted = _as_numbers(train.question, train.y)
    ridge = _ridge(group_features(train.inputs, train.given, plan, fitted), wanted)
    few = _first(train, _MOST_SUPPORTS)
    embeddings = embeddings_to_try(scaled(few.inputs, plan), rng)
    candidates = [kernel_features(few.inputs, few.given, plan, one) for one in embeddings]
    choice, kernel = fit_machine(candidates, wanted[:_MOST_SUPPORTS], few.families)
    return ridge | kernel | embeddings[choice]


def _for_measures(train: Data, plan: Plan, fitted: Fitted, rng: np.random.Generator) -> Fitted:
    features = group_features(train.inputs, train.given, plan, fitted)
    if "grid" in fitted:
        wanted = histograms(train.y, plan, fitted["grid"])
        few = _first(train, _MOST_SUPPORTS)
        candidates = [kernel_features(few.inputs, few.given, plan, fitted)]
        _, kernel = fit_machine(candidates, wanted[:_MOST_SUPPORTS], few.families)
        return (
            _ridge(features, wanted) | kernel | {"points": fitted["grid"], "shares": wanted.mean(0)}
        )

    points, shares = _pooled(train.y, rng)
    given = covariates(train.given, plan)
    shifts = fit_shifts(train.inputs, train.y, given)
    is_number = train.question.number_columns
    if is_number.any():  # which may not matter, and then only thins out the examples
        pooled = fit_shifts(train.inputs, train.y, given[:, ~is_number])
        shifts |= {_POOLED + name: array for name, array in pooled.items()}
    ridge = _ridge(features, train.y.mean(train.y.points))
    return ridge | shifts | {"points": points, "shares": shares}


def _first(data: Data, count: int) -> Data:
    return data if len(data.inputs) <= count else data.take(np.arange(count))


def _as_numbers(question: Question, y: np.ndarray) -> np.ndarray:
    if question.classes is None:
        return y
    return one_hot(y, question.classes)


def baselines(fitted: Fitted, plan: Plan, data: Data) -> dict[str, Targets]:
    """Each baseline's predictions, by name. A run has those that its folder holds."""
    question, inputs, _, given, _ = data
    if question.kind == "rows":
        features = row_features(inputs, given, plan, np.arange(len(inputs.points)))
    else:
        features = group_features(inputs, given, plan, fitted)
    learned = {"ridge regression": features @ fitted["matrix"] + fitted["bias"]}
    if "supports" in fitted:
        learned["kernel machine"] = machine(kernel_features(inputs, given, plan, fitted), fitted)
    if question.kind == "measure":
        return _measures(learned, fitted, data, plan)

    constant = np.tile(fitted["constant"], (len(features), 1))
    if question.classes is None:
        return learned | {"mean target": constant}
    scores = learned | {"commonest class": _as_numbers(question, constant.argmax(1))}
    if question.kind == "label":
        return scores
    return {name: each.argmax(1) for name, each in scores.items()}


def _measures(
    learned: dict[str, np.ndarray], fitted: Fitted, data: Data, plan: Plan
) -> dict[str, Groups]:
    inputs, given = data.inputs, covariates(data.given, plan)

    def measures(values: np.ndarray) -> Groups:
        if "grid" in fitted:
            return _on_points(inputs, fitted["grid"], np.maximum(values, 0))
        # Each group moves as a whole, onto the mean that is predicted for it.
        shifts = values - inputs.mean(inputs.points)
        return dataclasses.replace(inputs, points=inputs.points + shifts[inputs.owners])

    found = {name: measures(values) for name, values in learned.items()}
    if "shifts" in fitted:
        found |= shifted(fitted, inputs, given)
    if _POOLED + "shifts" in fitted:
        own = {key.removeprefix(_POOLED): fitted[key] for key in fitted if key.startswith(_POOLED)}
        classes = given[:, ~data.question.number_columns]
        found |= {_POOLED + name: nu for name, nu in shifted(own, inputs, classes).items()}
    pooled = _on_points(inputs, fitted["points"], np.tile(fitted["shares"], (len(inputs), 1)))
    return found | {"no change": inputs, "mean target": pooled}


def _ridge(features: np.ndarray, wanted: np.ndarray, weights: np.ndarray | None = None) -> Fitted:
    """With the penalty that does best in leave-one-out validation."""
    from sklearn.linear_model import RidgeCV

    if len(features) < 3:
        return {"matrix": np.zeros((features.shape[1], wanted.shape[1])), "bias": wanted.mean(0)}
    ridge = RidgeCV(np.logspace(-6, 4, 21)).fit(features, wanted, weights)  # pyright: ignore[reportArgumentType]
    matrix = np.asarray(ridge.coef_).reshape(wanted.shape[1], -1).T
    return {"matrix": matrix, "bias": np.reshape(ridge.intercept_, -1)}


def _pooled(targets: Groups, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A sample of the mixture of all the targets."""
    size = min(_POOLED_ATOMS, 4 * int(targets.sizes.max()))
    rows = rng.choice(len(targets.points), size, p=targets.shares / targets.shares.sum())
    return targets.points[rows], np.full(size, 1 / size)


def _on_points(like: Groups, points: np.ndarray, weights: np.ndarray) -> Groups:
    """Measures on the same points, from a row of weights for each."""
    count, size = weights.shape
    weights = np.where(weights.any(1, keepdims=True), weights, 1)
    shares = (weights / weights.sum(1, keepdims=True)).ravel()
    starts = size * np.arange(count + 1)
    order = np.arange(count * size)
    return dataclasses.replace(
        like, starts=starts, points=np.tile(points, (count, 1)), shares=shares, order=order
    )
