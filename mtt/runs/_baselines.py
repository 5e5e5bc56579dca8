"""Simple predictors, fitted to the training groups, for a model to beat."""

import dataclasses

import numpy as np
from jaxtyping import Float

from mtt.runs._data import Data, Question, Targets
from mtt.runs._plan import Plan
from mtt.tables._groups import Groups

Fitted = dict[str, np.ndarray]

_MOST_CELLS = 512  # in a grid that the groups share
_MOST_EXAMPLES = 50_000  # for ridge regression
_MOST_ENTRIES = 2 * 10**7  # in its features and targets
_POOLED_ATOMS = 1024


def fit_baselines(train: Data, plan: Plan) -> Fitted:
    """The arrays that `baselines` predicts from."""
    question, inputs, y = train
    rng = np.random.default_rng(0)
    fitted = {}
    grid = None if question.kind == "rows" else _grid(inputs, y)
    if grid is not None:
        fitted["grid"] = grid
    width = len(question.classes or ()) + len(fitted.get("grid", ())) + 3 * inputs.points.shape[1]
    most = min(_MOST_EXAMPLES, _MOST_ENTRIES // width)
    chosen = rng.permutation(len(inputs))[:most]

    if question.kind == "measure":
        y = y.take(chosen)
        if "grid" in fitted:
            wanted = _histograms(y, plan, fitted["grid"])
            fitted["points"] = fitted["grid"]
            fitted["shares"] = wanted.mean(0)
        else:
            wanted = y.mean(y.points)
            fitted["points"], fitted["shares"] = _pooled(y, rng)
        return fitted | _ridge(_features(inputs.take(chosen), plan, fitted), wanted)

    if question.classes is None:
        fitted["constant"] = train.weights @ y
    else:
        fitted["constant"] = np.bincount(y, train.weights, len(question.classes))
    if question.kind == "label":
        features = _features(inputs.take(chosen), plan, fitted)
        wanted = y[chosen]
        weights = None
    else:
        rows = rng.permutation(np.flatnonzero(inputs.shares))[:most]
        features = _row_features(inputs, plan, rows)
        wanted = y[rows]
        weights = inputs.shares[rows] / inputs.shares[rows].mean()
    if question.classes is not None:
        wanted = wanted[:, None] == np.arange(len(question.classes))
    return fitted | _ridge(features, wanted.astype(float), weights)


def baselines(fitted: Fitted, question: Question, plan: Plan, inputs: Groups) -> dict[str, Targets]:
    """Each baseline's predictions, by name."""
    if question.kind == "rows":
        features = _row_features(inputs, plan, np.arange(len(inputs.points)))
    else:
        features = _features(inputs, plan, fitted)
    ridge = features @ fitted["matrix"] + fitted["bias"]
    if question.classes is not None:
        commonest = np.full(len(ridge), fitted["constant"].argmax())
        return {"ridge regression": ridge.argmax(1), "commonest class": commonest}
    if question.kind != "measure":
        return {
            "ridge regression": ridge,
            "mean target": np.tile(fitted["constant"], (len(ridge), 1)),
        }

    if "grid" in fitted:
        linear = _on_points(inputs, fitted["grid"], np.maximum(ridge, 0))
    else:  # each group moves as a whole, onto the mean that is predicted for it
        shifts = ridge - inputs.mean(inputs.points)
        linear = dataclasses.replace(inputs, points=inputs.points + shifts[inputs.owners])
    pooled = _on_points(inputs, fitted["points"], np.tile(fitted["shares"], (len(inputs), 1)))
    return {"ridge regression": linear, "no change": inputs, "mean target": pooled}


def _grid(*parts: Targets) -> Float[np.ndarray, "cells d"] | None:
    """The points that all the measures lie on, if they are few and recur."""
    points = [part.points for part in parts if isinstance(part, Groups)]
    sample = np.vstack([x[np.random.default_rng(0).permutation(len(x))[:100_000]] for x in points])
    grid = np.unique(sample, axis=0)
    return grid if len(grid) <= min(_MOST_CELLS, len(sample) // 4) else None


def _histograms(groups: Groups, plan: Plan, grid: np.ndarray) -> Float[np.ndarray, "groups cells"]:
    from scipy.spatial import KDTree

    cells = KDTree(plan.x(grid)).query(plan.x(groups.points))[1]
    flat = np.bincount(groups.owners * len(grid) + cells, groups.shares, len(groups) * len(grid))
    return flat.reshape(len(groups), -1)


def _features(groups: Groups, plan: Plan, fitted: Fitted) -> Float[np.ndarray, "groups features"]:
    """A group's histogram on the grid, or else its means and deviations."""
    if "grid" in fitted:
        return _histograms(groups, plan, fitted["grid"])
    x = plan.x(groups.points)
    means = groups.mean(x)
    return np.hstack([means, np.sqrt(groups.mean((x - means[groups.owners]) ** 2))])


def _row_features(groups: Groups, plan: Plan, rows: np.ndarray) -> np.ndarray:
    of_groups = _features(groups, plan, {})[groups.owners[rows]]
    return np.hstack([plan.x(groups.points[rows]), of_groups])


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
