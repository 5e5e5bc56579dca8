"""scikit-learn's X, as groups."""

from collections.abc import Iterable, Mapping

import numpy as np
from jaxtyping import ArrayLike, Float
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from mtt._util import describe, next_power_of_two, real_array
from mtt.measure import Measure, alike
from mtt.tables import Columns, Groups

Samples = Iterable[Measure | ArrayLike] | Measure
Atoms = tuple[Float[np.ndarray, "n d"], Float[np.ndarray, " n"]]

_WANTED = "X must be a list with an array of shape (atoms, features), or a Measure, for each group"


def groups_of(samples: Samples, padded: bool = False) -> Groups:
    """In float64. If `padded`, the largest size is a power of two, as in any other fold."""
    parts = [_atoms(sample, f"X[{i}]") for i, sample in enumerate(_listed(samples))]
    dim = parts[0][0].shape[1]
    for i, (points, _) in enumerate(parts):
        if points.shape[1] != dim:
            raise ValueError(f"X[0] has {dim} features, but X[{i}] has {points.shape[1]}.")
    if padded:
        largest = max(len(shares) for _, shares in parts)
        points, shares = parts[0]
        missing = next_power_of_two(largest) - len(shares)
        parts[0] = np.pad(points, [(0, missing), (0, 0)], "edge"), np.pad(shares, (0, missing))

    starts = np.cumsum([0, *(len(shares) for _, shares in parts)])
    points, shares = map(np.concatenate, zip(*parts, strict=True))
    columns = Columns(("X",), tuple(f"x{j}" for j in range(dim)), None)
    keys = [(str(i),) for i in range(len(parts))]
    return Groups(starts, points, shares, columns, list(keys), np.arange(len(points)), list(keys))


def groups_for(estimator: BaseEstimator, samples: Samples) -> Groups:
    """The groups, if the estimator was fitted on their dimension."""
    check_is_fitted(estimator)
    groups = groups_of(samples)
    dim = vars(estimator)["n_features_in_"]
    if groups.dim != dim:
        raise ValueError(
            f"X has {groups.dim} features, but {type(estimator).__name__} was fitted on {dim}."
        )
    return groups


def _listed(samples: Samples) -> list[object]:
    if isinstance(samples, Measure):
        samples = alike(samples)
    if isinstance(samples, Mapping):
        samples = samples.values()
    if isinstance(samples, str) or not isinstance(samples, Iterable):
        raise ValueError(f"{_WANTED}, got {describe(samples)}.")
    listed = list(samples)
    if not listed:
        raise ValueError(f"{_WANTED}, and is empty.")
    return listed  # pyright: ignore[reportReturnType]


def _atoms(sample: object, name: str) -> Atoms:
    """A dead atom gets a live one's place."""
    if isinstance(sample, Measure):
        if sample.batch_shape or sample.times is not None:
            raise ValueError(f"{name} must be one measure without times, got {sample}.")
        points, weights = np.asarray(sample.points, float), np.asarray(sample.weights, float)
        points = np.where(weights[:, None] > 0, points, points[weights.argmax()])
    else:
        points = np.asarray(real_array(sample, name), float)
        if points.ndim != 2 or not points.size:
            raise ValueError(f"{_WANTED}, but {name} has the shape {points.shape}.")
        weights = np.ones(len(points))
    if not np.isfinite(points).all():
        row = int(np.isfinite(points).all(1).argmin())
        raise ValueError(f"Row {row} of {name} holds NaN or infinity. Fill it, or remove it.")
    return points, weights / weights.sum()
