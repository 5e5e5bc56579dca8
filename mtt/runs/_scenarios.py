"""The conditions to predict under."""

import itertools
from typing import NamedTuple

import numpy as np
import polars as pl

from mtt.runs._given import as_column, covariates
from mtt.runs._question import Question
from mtt.sklearn import Condition, Given, Predictor
from mtt.tables import Groups, RawTable, column_names


class Scenario(NamedTuple):
    """A condition for each group, as covariates and as the columns to write."""

    covariates: Given
    columns: dict[str, pl.Series]


def scenarios(
    question: Question,
    predictor: Predictor,
    cells: RawTable,
    inputs: Groups,
    chosen: dict[str, Given | None],
) -> list[Scenario]:
    """Every combination of the chosen values, beside those that the table holds."""
    # A control's rows say how they were not treated, which is no condition to predict under.
    treatments = () if question.control is None else question.control.treatments
    options: list[list[Given]] = []
    for condition in question.given:
        name = condition.name
        values = chosen.get(name)
        if name in cells.columns and name not in (*chosen, *treatments):
            own = [covariates(cells, condition, inputs)]
        else:
            if values is None:
                values = _all_values(condition, predictor)
            own = [np.broadcast_to(row, (len(inputs), len(row))) for row in values]
        options.append(own)

    def scenario(parts: tuple[Given, ...]) -> Scenario:
        columns = {}
        for condition, values in zip(question.given, parts, strict=True):
            if condition.name in chosen or condition.name not in inputs.columns.group:
                name = column_names.make_unique(condition.name, inputs.columns.names)
                columns[name] = as_column(condition, values)
        given = np.hstack([np.empty((len(inputs), 0)), *parts])
        return Scenario(question.described(given), columns)

    return list(map(scenario, itertools.product(*options)))


def _all_values(condition: Condition, predictor: Predictor) -> Given:
    """Return each class that training saw or that is described, or the only number that it saw."""
    span = dict(predictor.coding.schema.spans).get(condition)
    if span is None:
        return np.eye(condition.width)
    low, high = (ends[span] for ends in predictor.given_ranges)
    if condition.classes is not None:
        return np.eye(condition.width)[np.flatnonzero(high)]
    if low != high:
        raise ValueError(
            f"The run needs a number for {condition.name!r}. Pass --given {condition.name}=VALUE "
            f"(in Python, given={{{condition.name!r}: VALUE}}). A run without a control also "
            "takes it from a column of the table."
        )
    return np.array([low])
