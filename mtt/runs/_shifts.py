"""Baselines that move each population as the training populations moved."""

from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Float

from mtt.runs._kernel_machine import Fitted
from mtt.runs._question import Given
from mtt.tables import Groups

Points = Float[np.ndarray, "n d"]
Matrix = Float[np.ndarray, "d d"]

_MOST_ENTRIES = 2 * 10**7  # in all the linear maps
_RIDGE = 1e-6  # of the mean variance, so that a constant column has an inverse


def fit_shifts(inputs: Groups, targets: Groups, given: Given) -> Fitted:
    """Each example's mean and shift, and if they fit, each condition's map between Gaussians."""
    means = inputs.mean(inputs.points)
    conditions, kinds = np.unique(given, axis=0, return_inverse=True)
    shifts = targets.mean(targets.points) - means
    fitted = {"means": means, "shifts": shifts, "conditions": conditions, "kinds": kinds}

    def gaussian_map(kind: int) -> Matrix:
        members = np.flatnonzero(kinds == kind)
        return _gaussian_map(_covariance(inputs.take(members)), _covariance(targets.take(members)))

    if len(conditions) * inputs.dim**2 <= _MOST_ENTRIES:
        fitted["maps"] = np.stack([gaussian_map(kind) for kind in range(len(conditions))])
    return fitted


def shifted(fitted: Fitted, inputs: Groups, given: Given) -> dict[str, Groups]:
    """Each learns from the examples that have the group's condition, or else the nearest one."""

    def moved(x: Points, mean: np.ndarray, c: np.ndarray) -> dict[str, Points]:
        kinds = _nearest(fitted["conditions"], c)
        alike = kinds[fitted["kinds"]]
        shifts = fitted["shifts"][alike]
        images = {
            "mean shift": x + shifts.mean(0),
            "nearest shift": x + shifts[_nearest(fitted["means"][alike], mean)].mean(0),
        }
        if "maps" in fitted:
            linear = fitted["maps"][kinds].mean(0)
            images["Gaussian transport"] = mean + shifts.mean(0) + (x - mean) @ linear
        return images

    by_group = list(map(moved, inputs.split(inputs.points), inputs.mean(inputs.points), given))
    return {
        name: replace(inputs, points=np.vstack([images[name] for images in by_group]))
        for name in by_group[0]
    }


def _nearest(
    rows: Float[np.ndarray, "n k"], row: Float[np.ndarray, " k"]
) -> Bool[np.ndarray, " n"]:
    """All that tie."""
    distances = np.square(rows - row).sum(1)
    return distances == distances.min()


def _covariance(groups: Groups) -> Matrix:
    """The mean of the groups' own."""
    centred = groups.centred(groups.points)
    return (groups.shares * centred.T) @ centred / len(groups)


def _gaussian_map(before: Matrix, after: Matrix) -> Matrix:
    """A = Σ₀^(−½) (Σ₀^½ Σ₁ Σ₀^½)^½ Σ₀^(−½), which carries N(0, Σ₀) to N(0, Σ₁) optimally."""
    identity = np.eye(len(before))
    unit = before.trace() / len(before)
    if not unit:
        return identity
    before, after = (matrix / unit + _RIDGE * identity for matrix in (before, after))
    root = _root(before)
    inverse = np.linalg.inv(root)
    return inverse @ _root(root @ after @ root) @ inverse


def _root(matrix: Matrix) -> Matrix:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.sqrt(values.clip(0)) @ vectors.T
