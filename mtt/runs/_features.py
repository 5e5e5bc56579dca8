"""What the baselines see of a group."""

import dataclasses

import numpy as np
from jaxtyping import Float

from mtt.runs._data import Targets
from mtt.runs._kernel_machine import Features, Fitted, embedded
from mtt.runs._plan import Plan
from mtt.runs._question import Given
from mtt.tables import Groups

_MOST_CELLS = 512  # in a grid that the groups share
_CONDITION_WEIGHT = 0.25  # beside a histogram or an embedding, whose norm is at most 1


def shared_grid(*parts: Targets) -> Float[np.ndarray, "cells d"] | None:
    """The points that all the measures lie on, if they are few and recur."""
    points = [part.points for part in parts if isinstance(part, Groups)]
    sample = np.vstack([x[np.random.default_rng(0).permutation(len(x))[:100_000]] for x in points])
    grid = np.unique(sample, axis=0)
    return grid if len(grid) <= min(_MOST_CELLS, len(sample) // 4) else None


def histograms(groups: Groups, plan: Plan, grid: np.ndarray) -> Float[np.ndarray, "groups cells"]:
    """Each group's mass on the nearest points of the grid."""
    from scipy.spatial import KDTree

    cells = KDTree(plan.x(grid)).query(plan.x(groups.points))[1]
    flat = np.bincount(groups.owners * len(grid) + cells, groups.shares, len(groups) * len(grid))
    return flat.reshape(len(groups), -1)


def scaled(groups: Groups, plan: Plan) -> Groups:
    """In the network's units, and in float64."""
    return dataclasses.replace(groups, points=plan.x(groups.points))


def covariates(given: Given, plan: Plan) -> Given:
    """In the network's units."""
    return given if plan.c is None else plan.c(given)


def group_features(groups: Groups, given: Given, plan: Plan, fitted: Fitted) -> Features:
    """A group's histogram on the grid, or else its means and deviations. Then its condition."""
    if "grid" in fitted:
        return np.hstack([histograms(groups, plan, fitted["grid"]), covariates(given, plan)])
    x = plan.x(groups.points)
    means = groups.mean(x)
    deviations = np.sqrt(groups.mean(groups.centred(x) ** 2))
    return np.hstack([means, deviations, covariates(given, plan)])


def row_features(groups: Groups, given: Given, plan: Plan, rows: np.ndarray) -> np.ndarray:
    """Each row, and its group's moments and condition."""
    of_groups = group_features(groups, given, plan, {})[groups.owners[rows]]
    return np.hstack([plan.x(groups.points[rows]), of_groups])


def kernel_features(groups: Groups, given: Given, plan: Plan, fitted: Fitted) -> Features:
    """A group's mean embedding, or else its histogram. Then its condition."""
    if "landmarks" in fitted:
        features = embedded(scaled(groups, plan), fitted)
    else:
        features = histograms(groups, plan, fitted["grid"])
    return np.hstack([features, _CONDITION_WEIGHT * covariates(given, plan)])
