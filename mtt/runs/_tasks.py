"""A table's groups as data sets."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mtt.measure import Ragged
from mtt.runs._data import Data, Targets
from mtt.runs._plan import Plan
from mtt.tables import Groups
from mtt.tasks import Dataset


def for_the_network(data: Data, plan: Plan, noise: float) -> Dataset:
    """All the examples, in the network's units. If the plan has noise, they carry this size."""
    y = data.y
    if isinstance(y, Groups):
        y = scaled(y, plan.y or plan.x)
    elif plan.y is not None:
        y = plan.y(y)
    given = None if plan.c is None else plan.c(data.given)
    if plan.noise:
        covariates = {} if given is None else {"covariates": given}
        given = {"noise": np.full(len(data.inputs), noise, float), **covariates}
    inputs = scaled(data.inputs, plan.inputs)
    return Dataset(inputs, one_each(data, y), given, plan.max_atoms, holdout=0)


def scaled(groups: Groups, scale: Callable[[np.ndarray], np.ndarray]) -> Groups:
    """In the network's units and precision."""
    with np.errstate(over="ignore"):  # a dead row may lie anywhere
        points = scale(groups.points).astype(np.float32)
    return replace(groups, points=points, shares=groups.shares.astype(np.float32))


def one_each(data: Data, y: Targets) -> Ragged | np.ndarray | list[np.ndarray]:
    """Targets or predictions, with an entry for each group."""
    if isinstance(y, np.ndarray) and data.question.kind == "rows":
        return data.inputs.split(y.reshape(len(y), -1))
    return y
