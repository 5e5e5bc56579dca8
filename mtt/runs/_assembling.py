"""Joins groups and their targets with their conditions and their relatives."""

from collections.abc import Callable, Iterable

import numpy as np

from mtt.measure import Indices
from mtt.runs._data import Data, Relatives
from mtt.runs._given import covariates
from mtt.runs._question import Question
from mtt.runs._values import numbered, per_group
from mtt.sklearn import Condition, Given
from mtt.tables import Groups, RawTable, fuzzy_keys

_ONE_FAMILY = "A column of related groups has one value for each group."

Conditions = dict[str, tuple[Condition, Given]]
Settle = Callable[[RawTable, Condition], Condition]  # finds its classes, unless they are known


def conditions_of(
    conditions: Iterable[Condition], cells: RawTable, groups: Groups, settle: Settle
) -> Conditions:
    """Return each condition, with its covariates for each group."""
    conditions = [settle(cells, condition) for condition in conditions]
    return {c.name: (c, covariates(cells, c, groups)) for c in conditions}


def relatives_of(question: Question, cells: RawTable, inputs: Groups) -> Relatives | None:
    """Return each group's related value. Those that look alike, as 7 and 7.0 do, become equal."""
    name = question.related
    if name is None or name not in cells.columns:
        return None
    text = cells.text(name)
    values = tuple(text.unique().sort())
    distinct, codes = np.unique(fuzzy_keys((value,) for value in values), return_inverse=True)
    codes = codes.ravel()[numbered(text, values)]
    return distinct[per_group(cells, name, inputs, codes, "value", _ONE_FAMILY)]


def assembled(
    question: Question,
    inputs: Groups,
    y: Groups | np.ndarray,
    given: Conditions,
    relatives: Relatives | None,
    owners: Indices,
) -> Data:
    """Return the examples, with their conditions in the order of the question."""
    in_order = [given[name] for name in question.given_names]
    question = question._replace(given=tuple(condition for condition, _ in in_order))
    values = np.hstack([np.empty((len(owners), 0)), *(values for _, values in in_order)])
    return Data(question, inputs, y, values, relatives, owners)
