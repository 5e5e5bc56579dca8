"""A table's groups as data sets."""

from dataclasses import replace

import numpy as np

from mtt.measure._ragged import Ragged
from mtt.runs._data import Data, Targets
from mtt.runs._plan import Plan, Scale
from mtt.tables._groups import Groups
from mtt.tasks import Dataset


def for_the_network(data: Data, plan: Plan, max_atoms: int) -> Dataset:
    """All the groups, in the network's units."""
    y = data.y
    if isinstance(y, Groups):
        y = scaled(y, plan.y or plan.x)
    elif plan.y is not None:
        y = plan.y(y)
    return Dataset(scaled(data.inputs, plan.x), one_each(data, y), max_atoms=max_atoms, holdout=0)


def for_scoring(data: Data, max_atoms: int | None) -> Dataset:
    """All the groups, held out, in the table's units and precision."""
    return Dataset(data.inputs, one_each(data, data.y), max_atoms=max_atoms, holdout="all")


def scaled(groups: Groups, scale: Scale) -> Groups:
    """In the network's units and precision."""
    with np.errstate(over="ignore"):  # a dead row may lie anywhere
        points = scale(groups.points).astype(np.float32)
    return replace(groups, points=points, shares=groups.shares.astype(np.float32))


def one_each(data: Data, y: Targets) -> Ragged | np.ndarray | list[np.ndarray]:
    """Targets or predictions, with an entry for each group."""
    if isinstance(y, np.ndarray) and data.question.kind == "rows":
        return data.inputs.split(y.reshape(len(y), -1))
    return y
